"""Prepared data on disk, keyed by the content that it was made from."""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from toolkit import atomic
from toolkit.errors import ToolkitError
from toolkit.fingerprint import file_fingerprint, fingerprint

CACHE_VERSION = 1  # raise it when the same input would now be read or stored differently
REMEMBER_FROM_BYTES = 1 << 24


def cache_root(cache_dir: str | None) -> Path:
    if cache_dir:
        return Path(cache_dir).expanduser()
    from huggingface_hub.constants import HF_HOME

    return Path(os.environ.get("HF_HOME", HF_HOME)).expanduser() / "toolkit"


def cached(root: Path, kind: str, key: str, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills, built once however many processes or runs ask at the same time."""
    folder = root / f"{kind}-{fingerprint(CACHE_VERSION, key)}"
    if folder.exists():
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{folder.name}.lock"):
            if not folder.exists():
                draft = atomic.start_draft(folder)
                try:
                    build(draft)
                    atomic.publish(folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise ToolkitError(f"Could not write the data cache in {root}: {error}. Give another --cache-dir.") from error
    return folder


def content_key(root: Path, path: Path) -> str:
    """The file's fingerprint. A large file's is remembered until its inode changes, which any edit does."""
    try:
        status = path.stat()
        if status.st_size < REMEMBER_FROM_BYTES:
            return file_fingerprint(path)
        stamp = str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        memo = root / "files" / fingerprint(stamp)
        if memo.exists() and len(key := memo.read_text()) == 32:
            return key
        key = file_fingerprint(path)
    except OSError as error:
        raise ToolkitError(f"Could not read {path}: {error.strerror}.") from error
    with contextlib.suppress(OSError):  # a read-only cache only makes the next start slower
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(key)
    return key
