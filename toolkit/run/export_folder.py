"""Goes when `folder.py` imports `outputs.py`."""

from toolkit.run.outputs import Output as ExportFolder

__all__ = ["ExportFolder"]
