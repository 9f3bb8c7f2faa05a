"""Starting processes on this machine, for `launch` in notebooks and for `toolkit check`."""
