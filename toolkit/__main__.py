"""`python -m toolkit`, which is the `toolkit` command."""

from toolkit.commands.main import main

main()
