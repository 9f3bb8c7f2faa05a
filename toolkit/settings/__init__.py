"""Settings are dataclasses. They import nothing heavy, so `--help` answers at once."""
