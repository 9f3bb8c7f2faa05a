"""What a `--data` value names: files, folders, globs, a Hub data set, or rows given from Python."""

import glob
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from toolkit.base import private
from toolkit.base.console import note
from toolkit.base.errors import ToolkitError, first_line, similar_path
from toolkit.base.run_files import without_runs_files
from toolkit.data.cache import content_key
from toolkit.data.compression import DESCRIPTIONS, OPENERS, format_suffix, zip_members
from toolkit.data.decoding import is_binary
from toolkit.data.formats.arrow import is_dataset, is_stream
from toolkit.data.formats.rows import CONLL_SUFFIXES, RECORD_SUFFIXES, TABLE_SUFFIXES, is_spreadsheet, read_rows
from toolkit.data.formats.workbook import Sheet, sheets_with_data
from toolkit.settings.fields import InMemory
from toolkit.settings.recipe import RecipeSettings

OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
FILE_SUFFIXES = (".txt", ".md", *RECORD_SUFFIXES, *CONLL_SUFFIXES, *OTHER_SPREADSHEETS, *OPENERS)
OTHER_DATA = (".arrow", ".feather", ".pkl", ".pickle", ".tar", ".tgz", ".7z", ".rar")
DOCUMENTS = (".pdf", ".doc", ".docx", ".odt", ".epub")
TEXT_NAME = re.compile(r"text|content|document|body|code|sentence", re.IGNORECASE)
HUB_NAME = re.compile(r"(?P<name>[^:@#]+)(:(?P<config>[^:@#]+))?(@(?P<split>[^#]+))?(#(?P<revision>.+))?")

Source = Any  # a file's Path, a Sheet, a datasets.Dataset, a DataFrame, a dict of columns or a list of records
Named = tuple[str, Source]  # with the value of --data or --eval-data that named it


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


def locate(
    spec: str, *, tables: bool, streaming: bool = False, cache: Path | None = None
) -> list[Source] | dict[str, Source]:
    """The sources that `spec` names or, for a data set with splits of which it names none, those by name.

    A local path wins over a Hub id. `name:config@split#revision` picks a part of a data set, and `file@name` a sheet
    or a JSON list. From a folder, whatever runs have written there is left out, and so is the `cache`.
    """
    if isinstance(spec, InMemory):
        return _given(spec, streaming)
    path = Path(os.path.expanduser(spec))  # Path.expanduser raises on a name such as ~notes.txt
    if not spec.strip():
        raise ToolkitError("A data source is an empty string. Name a file, a folder or a Hub data set.")
    if path.is_file():
        if problem := _why_unreadable(path):
            raise ToolkitError(f"{path} is {problem}.")
        return [path]
    if path.is_dir():
        return _load_dataset(spec) if _saved_to_disk(path) else _choose(spec, _users_own(walk(path), cache), tables)
    if path.exists():
        raise ToolkitError(f"{spec} is a pipe or a device, and the data is read more than once. Save it to a file.")
    part = re.fullmatch(r"(.+\.(xls[xm]|json))@(.+)", str(path), re.IGNORECASE)
    if part and os.path.isfile(part[1]):
        is_every_sheet = part[3] == "*" and part[2].lower() != "json"
        return (is_every_sheet and sheets_with_data(Path(part[1]))) or [Sheet(Path(part[1]), part[3])]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))
    if matches:
        files = dict.fromkeys(file for match in matches for file in (walk(match) if match.is_dir() else [match]))
        return _choose(spec, _users_own(list(files), cache), tables)
    if spec.endswith(InMemory.ENDING):
        raise ToolkitError(f"{spec} stands for data that was never in a file. Give it again, or name a file.")

    parts = HUB_NAME.fullmatch(spec)
    name = parts["name"] if parts else spec
    is_hub_id = Path(name).suffix.lower() not in FILE_SUFFIXES and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    if not is_hub_id and not os.path.isdir(os.path.expanduser(name)):
        raise ToolkitError(f"There is no file or folder {spec}.{similar_path(spec)}")
    return _load_dataset(spec, streaming)


def source_key(cache: Path, named: Named) -> object:
    """Changes with the content, and not with the path or date."""
    spec, source = named
    if isinstance(source, Path):
        return format_suffix(source), content_key(cache, source)
    if isinstance(source, Sheet):
        return source.title, content_key(cache, source.path)
    if is_dataset(source):
        return private.dataset_fingerprint(source)
    digest = xxhash.xxh3_128()
    for _, row in read_rows(source, spec, None, None, Counter()):
        digest.update(ascii(row).encode())
    return digest.hexdigest()


def short_names(specs: list[str]) -> list[str]:
    """Distinct names for evaluation sets, fit to be part of a metric's name."""
    if len(specs) == 1:
        return [""]
    names = ["" if InMemory.ENDING in spec else Path(spec).name.split(".")[0] for spec in specs]
    stems = ["".join(c if c.isalnum() else "_" for c in name).strip("_") for name in names]
    if all(stems) and len(set(stems)) == len(stems):
        return stems
    return [f"{stem or 'set'}_{number}" for number, stem in enumerate(stems, 1)]


def source_groups(settings: RecipeSettings, *, pairs: bool = False) -> dict[str, list[str]]:
    """The values of `data` that each weight is for, by short name. Without weights, all are one source, named "".

    With `pairs`, one weight may be for two aligned files.
    """
    data = settings.data
    count = len(settings.weights)
    if not count:
        return {"": data}
    if len(data) not in (count, 2 * count if pairs else count):
        raise ToolkitError(f"--weights has {count} values and --data {len(data)}. Give one weight for each source.")
    size = len(data) // count
    return {name: data[size * n : size * (n + 1)] for n, name in enumerate(short_names(data[::size]))}


def some_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


def _given(spec: InMemory, streaming: bool) -> list[Source] | dict[str, Source]:
    rows = spec.rows
    has_splits = isinstance(rows, Mapping) and rows and ("train" in rows or all(map(is_dataset, rows.values())))
    for part in rows.values() if has_splits else [rows]:
        if not hasattr(part, "__len__") and not (streaming and is_stream(part)):
            way_out = "To pretrain on it, set streaming." if is_stream(part) else "Give a Dataset or a list."
            raise ToolkitError(f"{spec} is a stream, and the data is read more than once. {way_out}")
    return dict(rows) if has_splits else [rows]


def walk(folder: Path) -> list[Path]:
    found = []
    seen = set()
    for parent, children, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        visible = (name for name in children if not name.startswith((".", "__MACOSX")))
        children[:] = [name for name in visible if os.path.realpath(Path(parent, name)) not in seen]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)


def _users_own(files: list[Path], cache: Path | None) -> list[Path]:
    folder = os.path.join(os.path.abspath(cache), "") if cache else "\0"
    return without_runs_files([file for file in files if not os.path.abspath(file).startswith(folder)] or files)


def _why_unreadable(path: Path) -> str | None:
    if not path.is_file():
        return "a broken link, or not a regular file"
    suffix = format_suffix(path)
    if suffix == ".zip":
        members = list(zip_members(path))
        return f"an archive of {some_names(members)}. Unpack it" if members else "an empty or broken zip archive"
    if suffix in OTHER_SPREADSHEETS:
        return "a kind of spreadsheet that is not read. Save it as .xlsx or .csv"
    if suffix != ".parquet" and not is_spreadsheet(path) and is_binary(path):
        return "not a text file: it holds NUL bytes, or is a PDF. Save it as text, or give it the suffix of its format"
    return None


def _choose(spec: str, files: list[Path], tables: bool) -> list[Path]:
    """Return a folder's data files. A file that may hold data and cannot be read is refused, not left out."""
    problems = {file: _why_unreadable(file) for file in files if not file.name.startswith("~$")}  # ~$: Excel's lock
    readable = [file for file, problem in problems.items() if not problem]
    converted = {file.with_suffix("") for file in readable}
    unpacked = {(file.name, file.stat().st_size) for file in readable}
    may_hold_data = (*FILE_SUFFIXES, *OTHER_DATA, *(() if tables else DOCUMENTS))
    chosen = []
    for file, problem in problems.items():
        members = zip_members(file) if file.suffix.lower() == ".zip" else {}
        if members and unpacked.issuperset((Path(name).name, size) for name, size in members.items()):
            continue
        is_covered = (not members and file.with_suffix("") in converted) or file.stem.lower() in DESCRIPTIONS
        if not problem:
            chosen.append(file)
        elif file.suffix.lower() in may_hold_data and not is_covered:
            raise ToolkitError(f"{file} is {problem}. To leave it out, move it or name the other files by a pattern.")
    data = [file for file in chosen if file.stem.lower() not in DESCRIPTIONS]
    indexes = {file for file in data if not tables and format_suffix(file) in TABLE_SUFFIXES}
    if len(indexes) <= len(data) / 2:  # among texts, a table with no column of text is an index of them
        chosen = [file for file in chosen if file not in indexes or _has_text_column(file)]
    if (tables and data) or any(format_suffix(file) in RECORD_SUFFIXES for file in chosen):
        chosen = [file for file in chosen if file.stem.lower() not in DESCRIPTIONS]
    if not chosen:
        raise ToolkitError(f"{spec} has no data files: text, JSON, Parquet, CSV or xlsx.")
    skipped = [file.name for file in sorted(set(files) - set(chosen))]
    if skipped:
        note(f"{spec}: files left out since they are not data, or are copies: {len(skipped)} ({some_names(skipped)}).")
    return chosen


def _has_text_column(table: Path) -> bool:
    try:
        _, row = next(read_rows(table, str(table), None, None, Counter()), ("", {}))
    except ToolkitError:
        return False
    return any(map(TEXT_NAME.fullmatch, row))


def _saved_to_disk(path: Path) -> bool:
    has_one_split = (path / "state.json").exists() and (path / "dataset_info.json").exists()
    return has_one_split or (path / "dataset_dict.json").exists()


def _load_dataset(spec: str, streaming: bool = False) -> list[Source] | dict[str, Source]:
    import datasets  # slow to import, and not needed for local files

    parts = None if Path(spec).expanduser().is_dir() else HUB_NAME.fullmatch(spec)
    name, config, split, revision = parts.groupdict().values() if parts else (spec, None, None, None)
    path = Path(name).expanduser()
    if revision and path.is_dir():
        raise ToolkitError(f"{name} is a local folder, which has no revisions. Leave out #{revision}.")
    try:
        if _saved_to_disk(path):
            loaded = datasets.load_from_disk(path)
        else:
            loaded = datasets.load_dataset(
                str(path) if path.is_dir() else name, config, split=split, revision=revision, streaming=streaming
            )
    except Exception as error:  # the Hub client and the format readers raise many kinds
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        what = "could not be loaded"
        if not path.is_dir():
            what = f"is no local file or folder, and {what}"
            reason = f"{first_line(error)[:200]}{similar_path(spec)}"
        raise ToolkitError(f"{spec} {what} as a data set (name:config@split#revision): {reason}") from error
    if not isinstance(loaded, dict):
        if split and _saved_to_disk(path):
            raise ToolkitError(f"{name} was saved without splits. Leave out @{split}.")
        return [loaded]
    if not split or split in loaded:
        return [loaded[split]] if split else dict(loaded)
    raise ToolkitError(f"{spec} has the splits {', '.join(loaded)}. Name one, as in {name}@{next(iter(loaded))}.")
