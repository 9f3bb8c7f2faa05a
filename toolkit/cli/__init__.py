"""This package starts work: it has a recipe's flags, the `toolkit` command, and `launch` for notebooks."""
