"""Scores through the `evaluate` library, in memory."""
