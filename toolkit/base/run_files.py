"""The contents of a run folder: the names that a run writes, its checkpoints and its lock.

Any other file in the folder is the user's. This module does not import torch, so `toolkit report` starts quickly.
"""

import re
from pathlib import Path
from weakref import WeakSet

from filelock import BaseFileLock, FileLock, Timeout

from toolkit.base.errors import ToolkitError

MARKER = ".toolkit-run.json"
CARD = "README.md"
FILES = ("results.json", "predictions.jsonl", "metrics.jsonl", "config.json", "about.json", "report.html")
PROFILES = ("profile.txt", "profile.trace.json")
EXPORTS = ("model", "adapter", "merged")
FOLDERS = ("checkpoints", "trackers", *EXPORTS)
# This also matches the names that `atomic.set_aside` gives.
KEPT = re.compile(r"(.+-)?(predictions|results|report)(-\d+)?\.(jsonl|csv|json|html)")


def without_runs_files(paths: list[Path]) -> list[Path]:
    """Return the `paths` that no run wrote. If runs wrote them all, the user meant them, so return all."""
    folders = {folder for path in paths for folder in path.parents}
    runs = [folder for folder in folders if (folder / MARKER).exists()]
    written = {run / name for run in runs for name in (*FILES, *PROFILES, *FOLDERS)}
    written |= {path for path in paths if path.parent in runs and KEPT.fullmatch(path.name)}
    return [path for path in paths if not written or written.isdisjoint([path, *path.parents])] or paths


LOCK = ".toolkit-run.lock"
LOCK_SECONDS = 6  # A killed job's loader workers may hold the lock for five more seconds.
HELD_LOCKS: WeakSet[BaseFileLock] = WeakSet()


def checkpoint_paths(run_folder: Path) -> dict[int, Path]:
    """Return the run's checkpoints by step, oldest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in (run_folder / "checkpoints").glob("step-*"))
    return dict(sorted((int(match[1]), run_folder / "checkpoints" / match[0]) for match in matches if match))


def lock_folder(run_folder: Path, alternative: str) -> BaseFileLock:
    """Keep other processes out of the folder until the lock is released or dropped, or this process ends."""
    run_folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(run_folder.resolve() / LOCK, is_singleton=True, thread_local=False)
    if not (run_folder / LOCK).exists():  # The folder has been deleted under an earlier holder in this process.
        lock.release(force=True)
    try:
        lock.acquire(timeout=LOCK_SECONDS)
    except Timeout as error:
        raise ToolkitError(
            f"Another job is running in {run_folder}. Wait for it or stop it, or use {alternative}."
        ) from error
    HELD_LOCKS.add(lock)
    return lock
