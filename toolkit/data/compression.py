"""The bytes of a file that may be compressed.

fsspec is not used: it takes a zip archive's first member, which may be a README, and needs a further package for zstd.
"""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import pyarrow as pa

from toolkit.base.errors import ToolkitError

OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path, _mode: io.BufferedReader(pa.input_stream(str(path), compression="zstd")),
    ".zip": lambda path, _mode: _open_member(path),
}
UNREADABLE = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)
DESCRIPTIONS = ("readme", "license", "licence", "dataset_info", "dataset_infos")


def format_suffix(path: Path) -> str:
    """`.jsonl` for `a.jsonl`, for `a.JSONL.gz`, and for a zip archive that holds such a file."""
    if path.suffix.lower() == ".zip":
        members = zip_members(path)
        return Path(*members).suffix.lower() if len(members) == 1 else ".zip"
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def zip_members(path: Path) -> dict[str, int]:
    """Return the size of each data file in an archive, by name. A broken archive has none."""
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {item.filename: item.file_size for item in archive.infolist()}
    except UNREADABLE:
        return {}
    sizes = {name: size for name, size in sizes.items() if not re.search(r"(^|/)(\.|__MACOSX)|/$", name)}
    return {name: size for name, size in sizes.items() if Path(name).stem.lower() not in DESCRIPTIONS} or sizes


def _open_member(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:  # the file stays open until the member is closed
            return archive.open(min(zip_members(path)))
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise ToolkitError(f"Could not read {path}: it is encrypted, or packed in a rare way. Unpack it.") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open the file, unpacked. An error in opening or reading it becomes a `ToolkitError`."""
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except UNREADABLE as error:
        raise ToolkitError(f"Could not read {path}: {error}.") from error


@contextmanager
def open_seekable(path: Path) -> Iterator[Any]:
    """For formats that are read from their end: a compressed file is unpacked into a temporary one."""
    is_packed = path.suffix.lower() in OPENERS
    with open_bytes(path) as file, tempfile.TemporaryFile() if is_packed else nullcontext(file) as seekable:
        if is_packed:
            shutil.copyfileobj(file, seekable)
        yield seekable
