"""The toolkit against Trainer and TRL on the same work. docs/performance.md gives the commands and the method."""
