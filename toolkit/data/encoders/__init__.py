"""One file per task: which columns it reads, and how a record becomes examples."""
