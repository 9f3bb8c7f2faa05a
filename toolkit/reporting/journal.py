"""Goes when its importers use `saved_run.py`."""

from toolkit.reporting.saved_run import Journal, data_events

__all__ = ["Journal", "data_events"]
