"""The contents of a run folder: the names that a run writes, and how it tells its files from the user's.

Any other file in the folder is the user's. This module does not import torch, so `toolkit report` starts quickly.
"""

import re
import zlib
from pathlib import Path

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
