"""Finding a run folder's checkpoints, and locking the folder. This module does not import torch."""

import re
from pathlib import Path
from weakref import WeakSet

from filelock import BaseFileLock, FileLock, Timeout

from toolkit.base.errors import ToolkitError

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
