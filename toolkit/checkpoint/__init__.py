"""Checkpoints: `folder` publishes and rotates them, `state` names what is in them, `tensors` stores it."""
