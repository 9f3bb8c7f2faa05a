"""Prepared data on disk, keyed by the content that it was made from."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from toolkit.base import atomic
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import file_fingerprint, fingerprint

CACHE_VERSION = 6  # Raise this when the same input would now be read or stored differently.
LARGE_FILE_BYTES = 1 << 24  # A file of this size is not read again at every start.
SEAL = "seal"


def cache_root(cache_dir: str | None) -> Path:
    if cache_dir:
        return Path(cache_dir).expanduser()
    from huggingface_hub.constants import HF_HOME

    return Path(os.environ.get("HF_HOME", HF_HOME)).expanduser() / "toolkit"


def cached(root: Path, kind: str, key: str, build: Callable[[Path], None]) -> Path:
    """Return the folder that `build` fills. It is built once, however many processes or runs ask at the same time.

    A folder that has since lost or changed a file is built again.
    """
    folder = root / f"{kind}-{fingerprint(CACHE_VERSION, key)}"
    if _is_intact(folder):
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{folder.name}.lock"):
            if not _is_intact(folder):
                draft = atomic.start_draft(folder)
                try:
                    build(draft)
                    (draft / SEAL).write_bytes(_seal(draft))
                    atomic.publish(folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise ToolkitError(f"Could not write the data cache in {root}: {error}. Give another --cache-dir.") from error
    return folder


def cached_value(root: Path, kind: str, key: str, compute: Callable[[], Any]) -> Any:
    """Return the JSON value that `compute` returns, which is computed once."""
    folder = cached(root, kind, key, lambda draft: atomic.write_json(draft / "value.json", compute()))
    return json.loads((folder / "value.json").read_text(encoding="utf-8"))


def _seal(folder: Path) -> bytes:
    """Return a digest of the small files' content and the large files' sizes."""
    sizes = {path: path.stat().st_size for path in folder.glob("[!.]*") if path.name != SEAL}
    files = {path.name: file_fingerprint(path) if size < LARGE_FILE_BYTES else size for path, size in sizes.items()}
    return fingerprint(files).encode()


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / SEAL).read_bytes() == _seal(folder)
    except OSError:
        return False


def content_key(root: Path, path: Path) -> str:
    """Return the file's fingerprint. That of a large file is cached until an edit moves its change time."""
    try:
        status = path.stat()
        stamp = str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if status.st_size >= LARGE_FILE_BYTES:
            with contextlib.suppress(ToolkitError):  # A read-only cache only makes each start slower.
                return cached_value(root, "file", fingerprint(stamp), lambda: file_fingerprint(path))
        return file_fingerprint(path)
    except OSError as error:
        raise ToolkitError(f"Could not read {path}: {error.strerror}.") from error
