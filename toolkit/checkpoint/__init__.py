"""Checkpoints. `folder` publishes, checks and rotates them, and `state` writes and reads their contents."""
