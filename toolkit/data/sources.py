"""What `--data` and `--eval-data` name, and which of those sources are trained on and which are scored."""

import glob
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash

from toolkit.base import private
from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError, first_line, similar_path
from toolkit.base.run_files import without_runs_files
from toolkit.data.cache import cache_root, content_key
from toolkit.data.columns import RawRow, to_python
from toolkit.data.files import (
    CONLL_SUFFIXES,
    DESCRIPTIONS,
    JSON_SUFFIXES,
    OPENERS,
    RECORD_SUFFIXES,
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    format_suffix,
    is_binary,
    split_of,
    without_split,
    zip_members,
)
from toolkit.data.formats.arrow import Choose, dataset_rows, is_dataset, is_stream, parquet_rows, without_padding_fields
from toolkit.data.formats.json_values import json_rows
from toolkit.data.formats.spreadsheets import (
    DETECTED,
    Layout,
    Sheet,
    delimited_rows,
    sheet_to_score,
    sheets_with_data,
    workbook_rows,
)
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
T = TypeVar("T")
VALIDATION_SPLITS = ("validation", "valid", "val", "dev")
LEAKED = "examples left out of training because their input is also scored"


def read_rows(
    source: Any,
    name: str,
    encoding: str | None,
    delimiter: str | None,
    events: Counter[str],
    choose: Choose | None = None,
    layout: Layout = DETECTED,
) -> Iterator[RawRow]:
    """Yield the rows of a file, a `Dataset`, a DataFrame or a list. A file with no known suffix is read as delimited.

    Formats that store columns apart read only those that `choose` picks.
    """
    source, part = (source.path, source.title) if isinstance(source, Sheet) else (source, None)
    if not isinstance(source, Path):
        return dataset_rows(source, name, choose) if is_dataset(source) else _memory_rows(source, name, events)
    suffix = format_suffix(source)
    if suffix in WORKBOOK_SUFFIXES:
        return workbook_rows(source, part, events, layout)
    if suffix == ".parquet":
        return parquet_rows(source, choose)
    if suffix in JSON_SUFFIXES:
        return json_rows(source, encoding, events, part)
    return delimited_rows(source, encoding, delimiter, events, layout)


def is_spreadsheet(source: Any) -> bool:
    path = source.path if isinstance(source, Sheet) else source
    return isinstance(path, Path) and format_suffix(path) in WORKBOOK_SUFFIXES


def _memory_rows(source: Any, name: str, events: Counter[str]) -> Iterator[RawRow]:
    """Yield the rows of a DataFrame, a dict of columns or a list."""
    rows: Iterable[Any] = source
    if hasattr(source, "itertuples"):
        if not source.columns.is_unique:
            twice = source.columns[source.columns.duplicated()][0]
            raise ToolkitError(f"{name} has two columns named {twice!r}. Rename one.")
        names = list(source.columns)
        rows = (dict(zip(names, map(_cell, row), strict=True)) for row in source.itertuples(index=False, name=None))
    elif isinstance(source, Mapping):
        columns = list(source.values())
        if any(isinstance(c, str) or not hasattr(c, "__len__") or len(c) != len(columns[0]) for c in columns):
            raise ToolkitError(f"{name} must hold columns of equal length. Or give a list with a dict for each row.")
        rows = (dict(zip(source, row, strict=True)) for row in zip(*columns, strict=True))
    for number, row in enumerate(rows, 1):
        where = f"{name}, row {number}"
        yield where, to_python(row, where, events)


def _cell(value: Any) -> Any:
    """A list that pandas has from Arrow is an array."""
    return without_padding_fields(value) if isinstance(value, np.ndarray) else value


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


def find_splits(
    settings: RecipeSettings, specs: list[str], *, tables: bool, streaming: bool = False
) -> tuple[list[Named], list[list[Named]]]:
    """The sources that `specs`, of `--data`, give to train on, and the sources of each set to score, if any.

    With no `eval_data`, a folder or data set supplies its own evaluation split. `tables` is false for documents.
    """
    predicts = bool(getattr(settings, "predict", None))  # Every record that --predict names gets a prediction.
    has_splits = (tables or settings.folders_have_splits) and not predicts

    def find(spec: str, evaluation: bool) -> tuple[list[Named], list[Named]]:
        """The sources that `spec` names for this use, and those that it offers for evaluation beside them."""
        found = locate(spec, tables=tables, streaming=streaming, cache=cache_root(settings.cache_dir))
        if isinstance(found, dict):
            wanted = [*VALIDATION_SPLITS, "test"] if evaluation else ["train"]
            if predicts:
                wanted = list(found) if len(found) == 1 else []
            own = [(f"{spec}@{split}", found[split]) for split in VALIDATION_SPLITS if split in found]
            return [(spec, _pick_split(spec, found, wanted))], own[:1]
        folder = Path(os.path.expanduser(spec))
        is_folder = has_splits and isinstance(found[0], Path) and os.path.isdir(folder)
        splits = by_split(folder, found) if is_folder and (tables or _is_split_corpus(folder, found)) else {}
        if not splits:
            return [(spec, source) for source in found], []
        scored = splits.get("validation") or splits.get("test") or []
        chosen = scored if evaluation else splits["train"]
        if not chosen:
            raise ToolkitError(f"--eval-data {spec} has training files, and no validation or test file. Name the file.")
        if len(chosen) < len(found):
            use = "scoring" if evaluation else "training"
            say(f"{spec}: its files are named by split, so {use} is on {some_names([f.name for f in chosen])} alone.")
        return [(spec, file) for file in chosen], [(spec, file) for file in scored]

    scored = [[(spec, _part(source, predicts)) for _, source in find(spec, True)[0]] for spec in settings.eval_data]
    train = [] if specs or tables else [("", path) for path in standard_library()]
    for spec in specs:
        found, own = find(spec, False)
        train += found
        if own and has_splits and not settings.eval_data:
            names = some_names([Path(source_name(item)).name for item in own])
            say(f"{spec}: scoring on {names} (--eval-data overrides that).")
            scored.append(own)
    excluded = {_identity(source) for found in scored for _, source in found}
    kept = [(spec, source) for spec, source in train if _identity(source) not in excluded]
    if not settings.eval_only and not settings.allow_overlap:
        if train and not kept:
            raise nothing_left("--data")
        _refuse_trained_tests(kept, ["test"] if settings.eval_data else ["test", "validation"])
    if not settings.eval_only and 0 < len(kept) < len(train):
        note(f"files left out of training because --eval-data names them: {len(train) - len(kept)}.")
    return kept if kept or settings.eval_only else train, scored


def sets_to_score(settings: RecipeSettings, by_source: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    """The sets of `--eval-data` by name. Without that flag, each weighted source's own set has the source's name."""
    return {
        name if settings.eval_data else source or name: found
        for source, sets in by_source.items()
        for name, found in sets.items()
    }


def nothing_left(name: str) -> ToolkitError:
    return ToolkitError(
        f"Every input of {name} is also in the evaluation data, so nothing is left to train on. Give other "
        "--eval-data, or none to hold a part out. To overfit on purpose, add --allow-overlap."
    )


def source_name(item: Named) -> str:
    return str(item[1] if isinstance(item[1], Path) else item[0])


def _part(source: Source, predicts: bool) -> Source:
    return sheet_to_score(source, predicts) if isinstance(source, Path) and is_spreadsheet(source) else source


def _split_and_name(folder: Path, file: Path) -> tuple[str | None, str]:
    """The split that a path tells, and what is left of the name that tells it: see `without_split`."""
    parts = file.relative_to(folder).parts if folder in file.parents else (file.name,)
    return next(((split_of(part), without_split(part)) for part in parts if split_of(part)), (None, ""))


def _is_data(file: Path) -> bool:
    return format_suffix(file) in (".txt", *RECORD_SUFFIXES)


def _is_split_corpus(folder: Path, files: list[Path]) -> bool:
    """Whether a folder of documents is laid out by split, since the name of a story or a module may hold any word.

    A training file and an evaluation file must be named alike. Most files must tell a split or, if they are not of a
    data format, all of them.
    """
    files = [file for file in files if file.stem.lower() not in DESCRIPTIONS]
    told = {file: pair for file in files if (pair := _split_and_name(folder, file))[0]}
    pairs = set(told.values())
    is_paired = any(split != "train" and ("train", name) in pairs for split, name in pairs)
    return is_paired and (len(told) == len(files) or 2 * sum(map(_is_data, told)) > len(files))


def _refuse_trained_tests(train: list[Named], splits: list[str]) -> None:
    """Refuse a file of one of `splits` beside a training file that is named alike, or a `test.csv` beside any other."""
    files = [(Path(os.path.expanduser(spec)), file) for spec, file in train if spec and isinstance(file, Path)]
    told = {file: _split_and_name(folder, file) for folder, file in files}
    trained = {name for split, name in told.values() if split == "train"}
    has_others = any(split not in ("test", "validation") for split, _ in told.values())
    is_listed = {file for folder, file in files if folder == file}
    tests = [
        str(file)
        for file, (split, name) in told.items()
        if split in splits
        and (_is_data(file) or file in is_listed)
        and (name in trained or (has_others and "." + name.partition(" ")[0] in RECORD_SUFFIXES))
    ]
    if tests:
        raise ToolkitError(
            f"--data has files named for validation or testing beside others: {some_names(tests)}. Name only the "
            "training files, and give these as --eval-data. To train on all of them, add --allow-overlap."
        )


def _identity(source: Source) -> object:
    if isinstance(source, Path):
        return source.resolve()
    if isinstance(source, Sheet):
        return source.path.resolve(), source.title
    return private.dataset_fingerprint(source) if is_dataset(source) and not is_stream(source) else id(source)


def _pick_split(spec: str, splits: Mapping[str, Source], wanted: list[str]) -> Source:
    for name in wanted:
        if name in splits:
            return splits[name]
    first = next(iter(splits))
    example = f"data[{first!r}]" if isinstance(spec, InMemory) else f"{spec}@{first}"
    raise ToolkitError(f"{spec} has the splits {', '.join(splits)}. Name one, as in {example}.")


def by_split(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """A folder's files by the split that their paths tell, without those that tell none. Empty if it has no splits."""
    splits: dict[str, list[Path]] = {}
    for file in files:
        if split := _split_and_name(folder, file)[0]:
            splits.setdefault(split, []).append(file)
    # One story called night_train.txt does not make a split.
    named = any(re.match(r"train(ing)?\b", str(file.relative_to(folder)), re.I) for file in splits.get("train", []))
    return splits if named or ("train" in splits and len(splits) > 1) else {}
