"""The `toolkit` command, with a file for each of its subcommands. Only `check` imports torch."""
