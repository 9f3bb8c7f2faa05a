"""One file per task: how to collate its examples, and how to score a batch."""
