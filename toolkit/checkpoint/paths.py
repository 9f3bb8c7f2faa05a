"""Where a run's checkpoints are. Imports nothing heavy, so a report answers at once."""

import re
from pathlib import Path


def checkpoint_paths(run_folder: Path) -> dict[int, Path]:
    """The run's checkpoints by step, oldest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in (run_folder / "checkpoints").glob("step-*"))
    return dict(sorted((int(match[1]), run_folder / "checkpoints" / match[0]) for match in matches if match))
