"""The names that a run writes in its folder. Anything else there is the user's."""

import re
from pathlib import Path

MARKER = ".toolkit-run.json"
CARD = "README.md"
FILES = ("results.json", "predictions.jsonl", "metrics.jsonl", "config.json", "about.json", "report.html")
PROFILES = ("profile.txt", "profile.trace.json")
EXPORTS = ("model", "adapter", "merged")
FOLDERS = ("checkpoints", "trackers", *EXPORTS)
KEPT = re.compile(r"(.+-)?(predictions|results|report)(-\d+)?\.(jsonl|csv|json|html)")  # also as `set_aside` names them


def without_runs_files(paths: list[Path]) -> list[Path]:
    """Return the `paths` that no run wrote. If runs wrote them all, they were meant, so return them all."""
    folders = {folder for path in paths for folder in path.parents}
    runs = [folder for folder in folders if (folder / MARKER).exists()]
    written = {run / name for run in runs for name in (*FILES, *PROFILES, *FOLDERS)}
    written |= {path for path in paths if path.parent in runs and KEPT.fullmatch(path.name)}
    return [path for path in paths if not written or written.isdisjoint([path, *path.parents])] or paths
