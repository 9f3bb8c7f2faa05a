"""A run folder on disk: the names that a run writes, its lock, and how its files are told from the user's.

This module does not import torch, so `toolkit report` starts quickly.
"""

import re
import zlib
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
LOCK = ".toolkit-run.lock"
LOCK_SECONDS = 6  # A killed job's loader workers may hold the lock for five more seconds.
HELD_LOCKS: WeakSet[BaseFileLock] = WeakSet()


def checkpoint_paths(run_folder: Path) -> dict[int, Path]:
    """Return the run's checkpoints by step, oldest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in (run_folder / "checkpoints").glob("step-*"))
    return dict(sorted((int(match[1]), run_folder / "checkpoints" / match[0]) for match in matches if match))


def require_checkpoint(name: str) -> Path:
    """Return the folder that --from-checkpoint names, and refuse one that is not a checkpoint."""
    path = Path(name).expanduser()
    if not (path / "manifest.json").exists():
        raise ToolkitError(f"--from-checkpoint {path} is not a checkpoint. Name one, such as RUN/checkpoints/step-N.")
    return path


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


def without_runs_files(paths: list[Path]) -> list[Path]:
    """Return the `paths` that no run wrote. If runs wrote them all, the user meant them, so return all."""
    folders = {folder for path in paths for folder in path.parents}
    runs = [folder for folder in folders if (folder / MARKER).exists()]
    written = {run / name for run in runs for name in (*FILES, *PROFILES, *FOLDERS)}
    written |= {path for path in paths if path.parent in runs and KEPT.fullmatch(path.name)}
    return [path for path in paths if not written or written.isdisjoint([path, *path.parents])] or paths


def sealed(text: str, remark: str) -> str:
    """Append an HTML comment with a checksum, by which `is_sealed` tells whether the file has been edited."""
    content = text.encode(errors="replace")  # The text may quote a file name that is not Unicode.
    return f"{content.decode()}<!-- {remark} {zlib.crc32(content):08x} -->\n"


def is_sealed(path: Path) -> bool:
    content, _, comment = path.read_bytes().rpartition(b"<!-- ")
    return comment.endswith(b" %08x -->\n" % zlib.crc32(content))


def unlink(file: Path, up_to: Path) -> None:
    """Delete a file, and the folders below `up_to` that become empty."""
    file.unlink(missing_ok=True)
    for folder in file.parents:
        if folder == up_to or folder.is_symlink() or not folder.is_dir() or any(folder.iterdir()):
            return
        folder.rmdir()
