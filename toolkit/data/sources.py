"""What a `--data` value names: files, folders, globs or a Hub data set."""

import glob
import os
import re
import sysconfig
from pathlib import Path
from typing import Any

from toolkit.console import note
from toolkit.data.documents import RECORD_SUFFIXES
from toolkit.data.text_files import OPENERS, format_suffix, is_binary
from toolkit.errors import ToolkitError

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls")
HUB_NAME = re.compile(r"(?P<name>[^:@]+)(:(?P<config>[^:@]+))?(@(?P<split>.+))?")

Source = Any  # a file's Path, or a datasets.Dataset


def standard_library() -> list[Path]:
    """The source files of this Python, without its tests and installed packages."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = ("site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "__pycache__")
    found = []
    for folder, children, names in os.walk(root):
        children[:] = [name for name in children if name not in left_out and not name.startswith("config-")]
        found += [Path(folder, name) for name in names if name.endswith(".py") and "sysconfigdata" not in name]
    if not found:
        raise ToolkitError(f"This Python has no source files in {root} to train on. Give --data.")
    return sorted(path for path in found if path.stat().st_size)


def find_sources(spec: str, *, evaluation: bool = False) -> list[Source]:
    """A local path wins over a Hub id. `name:config@split` picks a part of a data set."""
    path = Path(os.path.expanduser(spec))  # Path.expanduser raises on a name such as ~notes.txt
    if not spec.strip():
        raise ToolkitError("A data source is an empty string. Name a file, a folder or a Hub data set.")
    if path.is_file():
        if problem := _why_unreadable(path):
            raise ToolkitError(f"{path} is {problem}. Use text files, JSON lines or Parquet.")
        return [path]
    if path.is_dir():
        return [_load_dataset(spec, evaluation)] if _saved_to_disk(path) else _choose(spec, _walk(path))
    if path.exists():
        raise ToolkitError(f"{spec} is a pipe or a device, and the data is read more than once. Save it to a file.")
    if matches := sorted(map(Path, glob.glob(str(path), recursive=True))):
        return _choose(spec, list(dict.fromkeys(file for m in matches for file in (_walk(m) if m.is_dir() else [m]))))

    parts = HUB_NAME.fullmatch(spec)
    name = parts["name"] if parts else spec
    is_file_name = Path(name).suffix.lower() in (".txt", ".md", *RECORD_SUFFIXES, *TABLE_SUFFIXES, *OPENERS)
    if not os.path.isdir(os.path.expanduser(name)) and (
        is_file_name or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    ):
        raise ToolkitError(f"There is no file or folder {spec}.")
    return [_load_dataset(spec, evaluation)]


def _walk(folder: Path) -> list[Path]:
    found, seen = [], set()
    for parent, children, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        visible = (name for name in children if not name.startswith((".", "__MACOSX")))
        children[:] = [name for name in visible if os.path.realpath(Path(parent, name)) not in seen]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)


def _why_unreadable(path: Path) -> str | None:
    if not path.is_file():
        return "a broken link, or not a regular file"
    if format_suffix(path) in TABLE_SUFFIXES:
        return "a table, which is not read as text"
    binary = format_suffix(path) != ".parquet" and is_binary(path)
    return "not a text file: it holds NUL bytes, or is a PDF" if binary else None


def _choose(spec: str, files: list[Path]) -> list[Path]:
    """Leave out what is not text and, next to data files, a data set's description."""
    has_records = any(format_suffix(file) in RECORD_SUFFIXES for file in files)
    descriptions = ("readme", "license", "licence", "dataset_info", "dataset_infos") if has_records else ()
    chosen = [file for file in files if file.stem.lower() not in descriptions and not _why_unreadable(file)]
    if not chosen:
        raise ToolkitError(f"{spec} has no text, JSON or Parquet files.")
    if skipped := sorted(set(files) - set(chosen)):
        examples = ", ".join(file.name for file in skipped[:3]) + (", ..." if len(skipped) > 3 else "")
        note(f"{spec}: files left out as not text, tables or descriptions: {len(skipped)} ({examples}).")
    return chosen


def _saved_to_disk(path: Path) -> bool:
    return (path / "dataset_dict.json").exists() or all(
        (path / n).exists() for n in ("state.json", "dataset_info.json")
    )


def _load_dataset(spec: str, evaluation: bool) -> Any:
    import datasets  # slow to import, and not needed for local files

    parts = None if Path(spec).expanduser().is_dir() else HUB_NAME.fullmatch(spec)
    name, config, split = parts.group("name", "config", "split") if parts else (spec, None, None)
    path = Path(name).expanduser()
    try:
        if _saved_to_disk(path):
            loaded = datasets.load_from_disk(path)
        else:
            loaded = datasets.load_dataset(str(path) if path.is_dir() else name, config, split=split)
    except Exception as error:  # the Hub client and the format readers raise many kinds
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        what = "could not be loaded" if path.is_dir() else "is no local file or folder, and could not be loaded"
        raise ToolkitError(f"{spec} {what} as a data set (name:config@split): {reason}") from error
    if not isinstance(loaded, dict):
        if split and _saved_to_disk(path):
            raise ToolkitError(f"{name} was saved without splits. Leave out @{split}.")
        return loaded
    for wanted in [split] if split else ["validation", "valid", "dev", "test"] if evaluation else ["train"]:
        if wanted in loaded:
            return loaded[wanted]
    raise ToolkitError(f"{spec} has the splits {', '.join(loaded)}. Name one, as in {name}@{next(iter(loaded))}.")
