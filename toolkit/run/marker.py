"""Goes when `folder.py` imports `outputs.py`."""

from toolkit.run.outputs import Marker

__all__ = ["Marker"]
