"""Atomic writes. A killed process leaves the old file or folder, or the new one, and never a part of either."""

import json
import math
import os
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any


def strict_json(value: Any, indent: int | None = None) -> str:
    """Return JSON that any parser reads. NaN and infinity become null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def write_text(path: Path, text: str | Iterable[str]) -> None:
    with draft_of(path).open("w", encoding="utf-8", newline="") as file:
        file.writelines([text] if isinstance(text, str) else text)
    move(draft_of(path), path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, strict_json(value, indent=2) + "\n")


def draft_of(path: Path) -> Path:
    """Return the hidden path at which `path` is written until it is complete."""
    return path.with_name(f".{path.name}.draft")


def start_draft(folder: Path) -> Path:
    """Create an empty draft of `folder`, for `publish`."""
    draft = draft_of(folder)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    return draft


def publish(folder: Path) -> None:
    """Flush the draft of `folder` to disk and put it in place. An older `folder` is deleted only after that."""
    draft = draft_of(folder)
    replaced = folder.with_name(f".{folder.name}.replaced")
    for path in [*draft.rglob("*"), draft]:
        _flush(path)
    if folder.exists():
        _discard(replaced)
        folder.rename(replaced)
    draft.rename(folder)
    _flush(folder.parent)
    _discard(replaced)


def move(file: Path, path: Path) -> None:
    """Flush a finished file to disk and rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _flush(file)
    file.replace(path)


def set_aside(path: Path, prefix: str) -> Path:
    """Rename `path` to a free name that begins with `prefix`."""
    names = (prefix + path.stem + f"-{number}" * (number > 1) + path.suffix for number in count(1))
    return path.rename(next(free for free in map(path.with_name, names) if not os.path.lexists(free)))


def remove(folder: Path) -> None:
    """Delete `folder` without ever leaving a part of it under its name."""
    draft = draft_of(folder)
    shutil.rmtree(draft, ignore_errors=True)
    folder.rename(draft)
    shutil.rmtree(draft)


def recover(parent: Path, pattern: str) -> None:
    """Clean up after a killed `publish` or `remove` of the folders in `parent` that match `pattern`."""
    for replaced in parent.glob(f".{pattern}.replaced"):
        folder = parent / replaced.name[1:].removesuffix(".replaced")
        if folder.exists():
            _discard(replaced)
        else:
            replaced.rename(folder)
    for draft in parent.glob(f".{pattern}.draft"):
        _discard(draft)


def _discard(folder: Path) -> None:
    """Delete a folder. If it is a link, delete only the link."""
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder, ignore_errors=True)


def _flush(path: Path) -> None:
    if os.name == "posix" and not path.is_symlink():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
