"""What `--data` and `--eval-data` name, which of it is trained on and which is scored, and the reader of each."""

import glob
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import xxhash

from toolkit.base import private
from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.fingerprint import fingerprint
from toolkit.base.run_folder import without_runs_files
from toolkit.data import readers
from toolkit.data.cache import cache_root, content_key
from toolkit.data.columns import Entry, Record, as_record, to_python
from toolkit.data.conll import holds_words, is_word_per_line, read_conll
from toolkit.data.files import (
    BINARY_FORMATS,
    FILE_PART,
    FILE_SUFFIXES,
    FORMATS,
    HUB_NAME,
    OTHER_SPREADSHEETS,
    RECORD_SUFFIXES,
    ReadOptions,
    encoding_of,
    format_suffix,
    is_binary,
    is_description,
    name_words,
    require_source,
    split_of,
    without_compression,
    zip_members,
)
from toolkit.data.order import evenly_spaced
from toolkit.data.readers import is_dataset, is_stream
from toolkit.data.spreadsheets import read_delimited, read_workbook, sheet_to_score, sheets_with_data
from toolkit.settings.fields import InMemory
from toolkit.settings.recipe import RecipeSettings

OTHER_DATA = (".arrow", ".feather", ".pkl", ".pickle", ".tar", ".tgz", ".7z", ".rar")
DOCUMENTS = (".pdf", ".doc", ".docx", ".odt", ".epub")
TEXT_COLUMNS = ("text", "content", "document", "body", "code", "sentence")
VALIDATION_SPLITS = ("validation", "valid", "val", "dev")
DATA_SUFFIXES = (".txt", *RECORD_SUFFIXES)
STANDARD_LIBRARY = "Python's standard library"
SIDES = {".src": ".tgt", ".source": ".target"}
SAMPLED_FILES = 16  # A stream's columns are checked in this many files or shards,
SAMPLED_RECORDS = 1000  # and in this many records of each.

# This says what a file holds when its suffix does not. "lines" and "words" have no labels; "corpus" is for pretraining.
Plain = Literal["documents", "table", "conll", "pairs", "lines", "words", "corpus"]


@dataclass(frozen=True, eq=False)
class Source:
    """One file or data set, with the value of `--data` or `--eval-data` that named it as its `spec`.

    `data` is a Path, a `Dataset`, an `IterableDataset`, a DataFrame, a dict of columns or a list of records. `part` is
    the sheet, or the list in a JSON object, that `file@part` names. `files` says to read stored files too.
    """

    spec: str
    data: Any
    part: str | None = None
    files: bool = False

    @property
    def path(self) -> Path | None:
        """This is the path if the source is a whole file, and None otherwise."""
        return self.data if isinstance(self.data, Path) and not self.part else None

    @property
    def name(self) -> str:
        return str(self.path or self.spec)

    @cached_property
    def suffix(self) -> str | None:
        return format_suffix(self.data) if isinstance(self.data, Path) else None

    @property
    def format(self) -> str | None:
        """This is the format that the type or the suffix tells. It is None for a file with an unknown suffix."""
        if self.suffix is not None:
            return FORMATS.get(self.suffix)
        return "stream" if is_stream(self.data) else "dataset" if is_dataset(self.data) else "memory"

    def key(self, cache: Path) -> object:
        """Return a value that changes with the content, and not with the path or the date."""
        if self.suffix is not None:
            return self.part or self.suffix, content_key(cache, self.data)
        if self.format == "dataset":
            return private.dataset_fingerprint(self.data)
        digest = xxhash.xxh3_128()
        for where, value in readers.read_memory(self.data, self.spec):
            digest.update(ascii(to_python(value, where, files=self.files)).encode())
        return digest.hexdigest()

    def identity(self) -> object:
        """Return a value that is equal for two sources that are the same file, sheet or data set."""
        if self.suffix is not None:
            return self.data.resolve(), self.part
        return private.dataset_fingerprint(self.data) if self.format == "dataset" else id(self.data)


@dataclass(frozen=True)
class Table:
    """One file, pair of aligned files, or data set.

    `read(events)` yields its records or, of an `IterableDataset`, a sample. It counts in `events` what it drops or
    guesses. `key` changes with the content and the reading options. `classes` has each `ClassLabel` column's names.
    """

    name: str
    key: str
    read: Callable[[Counter[str]], Iterator[Record]]
    classes: Mapping[str, list[str]] = field(default_factory=dict)
    source: Any = None
    format: str | None = None


def load_tables(
    settings: RecipeSettings, plain: Plain, streaming: bool = False, *, files: bool = False
) -> tuple[list[Table], dict[str, list[Table]]]:
    """Return the training tables, and the evaluation sets by short name. Either may be empty."""
    train, scored = _find_splits(settings, tables=plain != "corpus", streaming=streaming, media=files)
    options = ReadOptions.of(settings)
    cache = cache_root(settings.cache_dir)
    directions: set[tuple[str | None, str | None]] = set()

    def is_side(source: Source) -> bool:
        return plain == "pairs" and _format_of(source, plain, options) == "pairs"

    def tables(sources: list[Source]) -> list[Table]:
        sides = list(filter(is_side, sources))
        pairs = _in_pairs(sides, directions) if len(sides) > 1 else []
        singles = [replace(source, files=files) for source in sources if not (pairs and source in sides)]
        found = [_table(source, plain, options, cache, streaming) for source in singles]
        return found + [_aligned_table(*pair, options.encoding, cache) for pair in pairs]

    sets: list[list[Source]] = []
    for found in scored:
        is_pair = sets and len(sets[-1] + found) == 2 and all(map(is_side, sets[-1] + found))
        if is_pair:  # The two files of a pair come as two values of --eval-data.
            sets[-1] += found
        else:
            sets.append(found)
    names = short_names([found[0].spec for found in sets])
    return tables(train), dict(zip(names, map(tables, sets), strict=True))


def _find_splits(
    settings: RecipeSettings, *, tables: bool, streaming: bool, media: bool
) -> tuple[list[Source], list[list[Source]]]:
    """Return the sources to train on, and the sources of each set to score.

    With no `eval_data`, a folder or data set supplies its own evaluation split. `tables` is false for a corpus.
    """
    predicts = bool(getattr(settings, "predict", None))  # Every record that --predict names gets a prediction.
    has_splits = (tables or settings.folders_have_splits) and not predicts

    def find(spec: str, evaluation: bool) -> tuple[list[Source], list[Source]]:
        """Return the sources that `spec` names for this use, and those that it offers for evaluation beside them."""
        if parts := _parts_of_file(spec):
            return parts, []
        found = _locate(spec, tables, streaming, cache_root(settings.cache_dir), media)
        if isinstance(found, dict):
            own = [Source(f"{spec}@{split}", found[split]) for split in VALIDATION_SPLITS if split in found]
            return [Source(spec, found[_default_split(spec, list(found), evaluation, predicts)])], own[:1]
        splits = _files_by_split(spec, found, tables) if has_splits else {}
        scored = splits.get("validation") or splits.get("test") or []
        chosen = scored if splits and evaluation else splits.get("train", found)
        if not chosen:
            raise ToolkitError(f"--eval-data {spec} has training files, and no validation or test file. Name the file.")
        if len(chosen) < len(found):
            say(f"{spec}: its files are named by split, so this reads {some_names([f.name for f in chosen])}.")
        return [Source(spec, data) for data in chosen], [Source(spec, file) for file in scored]

    def with_sheet(source: Source) -> Source:
        is_workbook = source.path and source.format == "workbook"
        return replace(source, part=sheet_to_score(source.data, predicts)) if is_workbook else source

    scored = []
    for spec in settings.eval_data if tables else dict.fromkeys(settings.eval_data):
        found, _ = find(spec, evaluation=True)
        scored.append([with_sheet(source) for source in found])
    train = [] if settings.data or tables else [Source(STANDARD_LIBRARY, path) for path in standard_library()]
    for spec in settings.data:
        found, own = find(spec, evaluation=False)
        train += found
        if own and has_splits and not settings.eval_data:
            names = some_names([Path(source.name).name for source in own])
            say(f"{spec}: scoring on {names} (--eval-data overrides that).")
            scored.append(own)
    excluded = {source.identity() for found in scored for source in found}
    kept = [source for source in train if source.identity() not in excluded]
    if settings.data and not settings.eval_only and not settings.allow_overlap:
        if not kept:
            raise nothing_left("--data")
        _refuse_trained_tests(kept, ["test"] if settings.eval_data else ["test", "validation"])
    return kept or train, scored


def _parts_of_file(spec: str) -> list[Source]:
    """Return the sheets or the JSON list that a spec such as `book.xlsx@March` names. Any other spec names none."""
    name = os.path.expanduser(spec)
    found = FILE_PART.fullmatch(name)
    if not found or not os.path.isfile(found["file"]) or os.path.exists(name):
        return []
    file = Path(found["file"])
    titles = sheets_with_data(file) if found["workbook"] and found["part"] == "*" else []
    return [Source(spec, file, part) for part in titles or [found["part"]]]


def _default_split(spec: str, splits: list[str], evaluation: bool, predicts: bool) -> str:
    """Return the split to read of a data set whose `spec` names none."""
    if predicts:
        wanted = splits if len(splits) == 1 else []
    else:
        wanted = [split for split in ([*VALIDATION_SPLITS, "test"] if evaluation else ["train"]) if split in splits]
    if not wanted:
        example = f"data[{min(splits)!r}]" if isinstance(spec, InMemory) else f"{spec}@{min(splits)}"
        raise ToolkitError(f"{spec} has the splits {', '.join(splits)}. Name one, as in {example}.")
    return wanted[0]


def standard_library() -> list[Path]:
    """Return the source files of this Python, without its tests and installed packages."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = ("site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "__pycache__")
    found = []
    for folder, children, names in os.walk(root):
        children[:] = [name for name in children if name not in left_out and not name.startswith("config-")]
        found += [Path(folder, name) for name in names if name.endswith(".py") and "sysconfigdata" not in name]
    return sorted(path for path in found if path.stat().st_size)


def _locate(spec: str, tables: bool, streaming: bool, cache: Path, media: bool) -> list[Any] | dict[str, Any]:
    """Return the files or the data set that `spec` names or, for a data set of which it names no split, the splits.

    A local path wins over a Hub id. From a folder, whatever runs have written there is left out, and so is the `cache`.
    """
    if isinstance(spec, InMemory):
        return _in_memory(spec, streaming)
    path = Path(os.path.expanduser(spec))  # Path.expanduser raises on a name such as ~notes.txt.
    require_source(spec)
    if path.is_dir():
        return _load_dataset(spec) if _saved_to_disk(path) else _data_files(spec, walk(path), tables, cache, media)
    if path.exists():
        if problem := _why_unreadable(path):
            raise ToolkitError(f"{path} is {problem}.")
        return [path]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))
    if matches:
        files = dict.fromkeys(file for match in matches for file in (walk(match) if match.is_dir() else [match]))
        return _data_files(spec, list(files), tables, cache, media)
    return _load_dataset(spec, streaming)


def short_names(specs: list[str]) -> list[str]:
    """Return distinct names for several sets, which can be part of a metric's name. A lone set's name is empty."""
    if len(specs) == 1:
        return [""]
    names = ["" if InMemory.ENDING in spec else Path(spec).name.split(".")[0] for spec in specs]
    stems = ["".join(c if c.isalnum() else "_" for c in name).strip("_") for name in names]
    if all(stems) and len(set(stems)) == len(stems):
        return stems
    return [f"{stem or 'set'}_{number}" for number, stem in enumerate(stems, 1)]


def some_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


def _in_memory(spec: InMemory, streaming: bool) -> list[Any] | dict[str, Any]:
    rows = spec.rows
    has_splits = isinstance(rows, Mapping) and rows and ("train" in rows or all(map(is_dataset, rows.values())))
    for part in rows.values() if has_splits else [rows]:
        if not hasattr(part, "__len__") and not (streaming and is_stream(part)):
            raise ToolkitError(f"{spec} is a stream, and the data is read more than once. Give a Dataset or a list.")
    return dict(rows) if has_splits else [rows]


def walk(folder: Path) -> list[Path]:
    """Return the files under the folder that are not hidden, in name order. Links are followed once."""
    found = []
    seen = set()
    for parent, children, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        visible = (name for name in children if not name.startswith((".", "__MACOSX")))
        children[:] = [name for name in visible if os.path.realpath(Path(parent, name)) not in seen]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)


def _why_unreadable(path: Path) -> str | None:
    if not path.is_file():
        return "a broken link, a pipe or a device. Save the data to a regular file"
    suffix = format_suffix(path)
    if suffix == ".zip":
        members = list(zip_members(path))
        return f"an archive of {some_names(members)}. Unpack it" if members else "an empty or broken zip archive"
    if suffix in OTHER_SPREADSHEETS:
        return "a kind of spreadsheet that is not read. Save it as .xlsx or .csv"
    if suffix not in BINARY_FORMATS and is_binary(path):
        return "not a text file: it holds NUL bytes, or is a PDF. Save it as text, or give it the suffix of its format"
    return None


def _data_files(spec: str, files: list[Path], tables: bool, cache: Path, media: bool) -> list[Path]:
    """Return a folder's data files. A file that may hold data and cannot be read is refused, not left out.

    With `media`, the tables name files such as images or clips, so binary files are not reported as left out.
    """
    cached = os.path.join(os.path.abspath(cache), "")
    files = without_runs_files([file for file in files if not os.path.abspath(file).startswith(cached)] or files)
    files = [file for file in files if not file.name.startswith("~$")]  # These are Excel's lock files.
    problems = {file: _why_unreadable(file) for file in files}
    readable = [file for file, problem in problems.items() if not problem]
    converted = {file.with_suffix("") for file in readable}
    unpacked = {(file.name, file.stat().st_size) for file in readable}
    may_hold_data = (*FILE_SUFFIXES, *OTHER_DATA, *(() if tables else DOCUMENTS))
    chosen = []
    for file, problem in problems.items():
        members = zip_members(file) if file.suffix.lower() == ".zip" else {}
        if members and unpacked.issuperset((Path(name).name, size) for name, size in members.items()):
            continue
        is_covered = (not members and file.with_suffix("") in converted) or is_description(file)
        if not problem:
            chosen.append(file)
        elif file.suffix.lower() in may_hold_data and not is_covered:
            raise ToolkitError(f"{file} is {problem}. To leave it out, move it or name the other files by a pattern.")
    data = [file for file in chosen if not is_description(file)]
    indexes = {file for file in data if FORMATS.get(format_suffix(file)) in ("delimited", "workbook")}
    if not tables and len(indexes) <= len(data) / 2:  # Among texts, a table with no column of text is their index.
        chosen = [file for file in chosen if file not in indexes or _has_text_column(file)]
    if (tables and data) or any(format_suffix(file) in RECORD_SUFFIXES for file in chosen):
        chosen = [file for file in chosen if not is_description(file)]
    if not chosen:
        raise ToolkitError(f"{spec} has no data files: text, JSON, Parquet, CSV or xlsx.")
    skipped = [file.name for file in sorted(set(files) - set(chosen)) if not (media and problems[file])]
    if skipped:
        note(f"{spec}: files left out since they are not data, or are copies: {len(skipped)} ({some_names(skipped)}).")
    return chosen


def _has_text_column(table: Path) -> bool:
    entries = _read(Source(str(table), table), FORMATS[format_suffix(table)], ReadOptions(), Counter())
    try:
        _, cells = next(entries, ("", {}))
    except ToolkitError:
        return False
    return any(name.lower() in TEXT_COLUMNS for name in cells)


def _saved_to_disk(path: Path) -> bool:
    has_one_split = (path / "state.json").exists() and (path / "dataset_info.json").exists()
    return has_one_split or (path / "dataset_dict.json").exists()


def _load_dataset(spec: str, streaming: bool = False) -> list[Any] | dict[str, Any]:
    import datasets  # This import is slow, and local files do not need it.

    parts = None if Path(spec).expanduser().is_dir() else HUB_NAME.fullmatch(spec)
    name, config, split, revision = parts.groupdict().values() if parts else (spec, None, None, None)
    name = os.path.expanduser(name)
    path = Path(name)
    if revision and path.is_dir():
        raise ToolkitError(f"{name} is a local folder, which has no revisions. Leave out #{revision}.")
    try:
        if _saved_to_disk(path):
            loaded = datasets.load_from_disk(path)
        else:
            loaded = datasets.load_dataset(name, config, split=split, revision=revision, streaming=streaming)
    except Exception as error:  # The Hub client and the format readers raise many kinds.
        form = "name:config@split#revision"
        raise ToolkitError(f"{spec} could not be loaded as a data set ({form}): {first_line(error)[:400]}") from error
    if not split or not _saved_to_disk(path):
        return dict(loaded) if isinstance(loaded, dict) else [loaded]
    if not isinstance(loaded, dict) or split not in loaded:
        raise ToolkitError(f"{name} was saved with no split {split!r}.")
    return [loaded[split]]


def nothing_left(name: str) -> ToolkitError:
    return ToolkitError(
        f"Every input of {name} is also in the evaluation data, so nothing is left to train on. Give other "
        "--eval-data, or none to hold a part out. To overfit on purpose, add --allow-overlap."
    )


def _split_and_name(folder: Path, file: Path) -> tuple[str | None, str]:
    """Return the split that the path tells, and the name's other words: "wiki txt" for `wiki.train.txt`."""
    parts = file.relative_to(folder).parts if folder in file.parents else (file.name,)
    name = next(filter(split_of, parts), "")
    return split_of(name), " ".join(word for word in name_words(name).split() if not split_of(word))


def _is_split_corpus(folder: Path, files: list[Path]) -> bool:
    """Return whether a folder of documents is laid out by split. The name of a story or a module may hold any word.

    A training file and an evaluation file must be named alike. Most files must tell a split or, if they are not of a
    data format, all of them.
    """
    files = [file for file in files if not is_description(file)]
    told = {file: pair for file in files if (pair := _split_and_name(folder, file))[0]}
    pairs = set(told.values())
    is_paired = any(split != "train" and ("train", name) in pairs for split, name in pairs)
    data_files = sum(format_suffix(file) in DATA_SUFFIXES for file in told)
    return is_paired and (len(told) == len(files) or 2 * data_files > len(files))


def _refuse_trained_tests(train: list[Source], splits: list[str]) -> None:
    """Refuse a file of one of `splits` beside a training file that is named alike, or a `test.csv` beside any other."""
    files = [(Path(os.path.expanduser(source.spec)), source.path) for source in train if source.path]
    told = {file: _split_and_name(folder, file) for folder, file in files}
    trained = {name for split, name in told.values() if split == "train"}
    has_others = any(split not in ("test", "validation") for split, _ in told.values())
    is_listed = {file for folder, file in files if folder == file}
    tests = [
        str(file)
        for file, (split, name) in told.items()
        if split in splits
        and (format_suffix(file) in DATA_SUFFIXES or file in is_listed)
        and (name in trained or (has_others and "." + name.partition(" ")[0] in RECORD_SUFFIXES))
    ]
    if tests:
        raise ToolkitError(
            f"--data has files named for validation or testing beside others: {some_names(tests)}. Name only the "
            "training files, and give these as --eval-data. To train on all of them, add --allow-overlap."
        )


def _files_by_split(spec: str, files: list[Any], tables: bool) -> dict[str, list[Path]]:
    """Return a folder's files by the split that their paths tell, or nothing if `spec` is no folder with splits."""
    folder = Path(os.path.expanduser(spec))
    if not isinstance(files[0], Path) or not os.path.isdir(folder) or not (tables or _is_split_corpus(folder, files)):
        return {}
    splits: dict[str, list[Path]] = {}
    for file in files:
        if split := _split_and_name(folder, file)[0]:
            splits.setdefault(split, []).append(file)
    # One story called night_train.txt does not make a split.
    named = any(re.match(r"train(ing)?\b", str(file.relative_to(folder)), re.I) for file in splits.get("train", []))
    return splits if named or ("train" in splits and len(splits) > 1) else {}


# Opening a source


def _format_of(source: Source, plain: Plain, options: ReadOptions) -> str:
    """Return the format to read the source in, from its type or suffix, or else from `plain` and its content."""
    if source.format not in (None, "delimited", "conll"):
        return source.format
    path = source.data
    if plain == "words" and holds_words(path, options):
        return "conll"
    if source.format == "delimited":
        return "conll" if plain == "conll" and is_word_per_line(path, options) else "delimited"
    if plain == "corpus":
        return "documents"
    if source.format == "conll":
        return "conll"
    if plain != "documents" and readers.holds_json(path, options.encoding):
        return "json"
    if plain in ("lines", "words"):
        is_table = options.delimiter or options.header or readers.has_tabs(path, options.encoding)
        return "delimited" if is_table else "lines"
    return "delimited" if plain == "table" else plain


def _read(source: Source, format: str, options: ReadOptions, events: Counter[str]) -> Iterator[Entry]:
    data = source.data
    match format:
        case "documents":
            return readers.read_documents(data, options.encoding)
        case "lines":
            return readers.read_texts(data, options.encoding)
        case "json":
            return readers.read_json(data, options.encoding, source.part)
        case "delimited":
            return read_delimited(data, options, events)
        case "pairs":
            return _read_lone_side(data, options, events)
        case "workbook":
            return read_workbook(data, source.part, options, events)
        case "parquet":
            return readers.read_parquet(data)
        case "dataset":
            return readers.read_dataset(data, source.spec, files=source.files)
        case "stream":
            shards = (
                readers.read_shard(data, source.spec, shard) for shard in evenly_spaced(data.num_shards, SAMPLED_FILES)
            )
            return (entry for shard in shards for entry in islice(shard, SAMPLED_RECORDS))
        case "memory":
            return readers.read_memory(data, source.spec)
    raise NotImplementedError(f"The format {format!r} has no reader.")


def _table(source: Source, plain: Plain, options: ReadOptions, cache: Path, streaming: bool) -> Table:
    format = _format_of(source, plain, options)

    def read(events: Counter[str]) -> Iterator[Record]:
        _count_guessed_encoding(source, options.encoding, events)
        if format == "conll":
            return read_conll(source.data, options, events, needs_tags=plain != "words")
        return (as_record(entry, files=source.files) for entry in _read(source, format, options, events))

    # A streamed file must not be read whole, so a stream makes its own key.
    key = "" if streaming else fingerprint(source.key(cache), format, options)
    return Table(source.name, key, read, readers.class_names(source.data), source, format)


def _aligned_table(source: Source, target: Source, encoding: str | None, cache: Path) -> Table:
    def read(events: Counter[str]) -> Iterator[Record]:
        _count_guessed_encoding(source, encoding, events)
        _count_guessed_encoding(target, encoding, events)
        return map(as_record, readers.read_aligned(source.data, target.data, encoding))

    return Table(f"{source.name} and {target.name}", fingerprint(source.key(cache), target.key(cache), encoding), read)


def _count_guessed_encoding(source: Source, given: str | None, events: Counter[str]) -> None:
    if not given and source.suffix is not None and source.suffix not in BINARY_FORMATS:
        encoding = encoding_of(source.data)
        if not encoding.startswith("utf"):
            events[f"files read as {encoding} (--encoding overrides that)"] += 1


def _read_lone_side(path: Path, options: ReadOptions, events: Counter[str]) -> Iterator[Entry]:
    """Read a lone text file as a table. Errors mention aligned files, since it is more often one side of a pair."""
    try:
        for where, cells in read_delimited(path, options, events):
            if len(cells) < 2:
                raise ToolkitError(f"{path} has one text on each line, so it is not a table.")
            yield where, cells
    except ToolkitError as error:
        raise ToolkitError(f"{error} For aligned files, name the source file and then the target file.") from error


def _in_pairs(sides: list[Source], directions: set[tuple[str | None, str | None]]) -> list[tuple[Source, Source]]:
    """Pair the files in the order given or, from a folder or a pattern, by suffixes such as .src and .tgt.

    `directions` collects the suffixes of each pair, so that all the sets translate in one direction.
    """
    several = [spec for spec, count in Counter(side.spec for side in sides).items() if count > 1]
    sides = sorted(sides, key=lambda side: side.data) if several else sides
    pairs = list(zip(sides[::2], sides[1::2], strict=False))
    stems = {side: without_compression(side.data).with_suffix("") for side in sides}
    unlike = [(a, b) for a, b in pairs if stems[a] != stems[b]]
    directions |= {(a.suffix, b.suffix) for a, b in pairs}
    is_unordered = several and (unlike or any(SIDES.get(a.suffix or "") != b.suffix for a, b in pairs))
    is_interleaved = len({a.suffix for a, b in unlike if a.suffix == b.suffix}) > 1
    is_reversed = any(a != b and (b, a) in directions for a, b in directions)
    if len(sides) % 2 or is_unordered or is_interleaved or is_reversed:
        names = some_names([side.name for side in sides])
        raise ToolkitError(f"Cannot pair the lines of {names}. Name each source file and then its target file.")
    return pairs
