"""A table is a source that is ready to be read as records. This chooses each source's reader."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.data import readers
from toolkit.data.cache import cache_root
from toolkit.data.columns import Entry, Record, as_record
from toolkit.data.conll import holds_words, is_word_per_line, read_conll
from toolkit.data.files import ReadOptions, encoding_of, without_compression
from toolkit.data.order import spread
from toolkit.data.sources import Source, find_splits, short_names
from toolkit.data.spreadsheets import read_delimited, read_workbook
from toolkit.settings.recipe import RecipeSettings

# This says what a file holds when its suffix does not. "lines" and "words" have no labels; "corpus" is for pretraining.
Plain = Literal["documents", "table", "conll", "pairs", "lines", "words", "corpus"]
SIDES = {".src": ".tgt", ".source": ".target"}
SAMPLED_FILES = 16  # A stream's columns are checked in this many files or shards,
SAMPLED_RECORDS = 1000  # and in this many records of each.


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
    settings: RecipeSettings, plain: Plain, streaming: bool = False
) -> tuple[list[Table], dict[str, list[Table]]]:
    """Return the training tables, and the evaluation sets by short name. Either may be empty."""
    train, scored = find_splits(settings, tables=plain != "corpus", streaming=streaming)
    options = ReadOptions.of(settings)
    cache = cache_root(settings.cache_dir)
    directions: set[tuple[str | None, str | None]] = set()

    def is_side(source: Source) -> bool:
        return plain == "pairs" and _format_of(source, plain, options) == "pairs"

    def tables(sources: list[Source]) -> list[Table]:
        sides = list(filter(is_side, sources))
        pairs = _in_pairs(sides, directions) if len(sides) > 1 else []
        singles = [source for source in sources if not (pairs and source in sides)]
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
            return readers.read_dataset(data, source.spec)
        case "stream":
            shards = (readers.read_shard(data, source.spec, shard) for shard in spread(data.num_shards, SAMPLED_FILES))
            return (entry for shard in shards for entry in islice(shard, SAMPLED_RECORDS))
        case _:
            return readers.read_memory(data, source.spec)


def _table(source: Source, plain: Plain, options: ReadOptions, cache: Path, streaming: bool) -> Table:
    format = _format_of(source, plain, options)

    def read(events: Counter[str]) -> Iterator[Record]:
        _count_guessed_encoding(source, options.encoding, events)
        if format == "conll":
            return read_conll(source.data, options, events, needs_tags=plain != "words")
        return map(as_record, _read(source, format, options, events))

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
    if not given and source.format in (None, "json", "delimited", "conll"):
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
    advice = "Name each source file and then its target file."
    if len(sides) % 2:
        raise ToolkitError(f"{len(sides)} text files cannot be paired. {advice}")
    several = [spec for spec, count in Counter(side.spec for side in sides).items() if count > 1]
    sides = sorted(sides, key=lambda side: side.data) if several else sides
    pairs = list(zip(sides[::2], sides[1::2], strict=True))
    unlike = [
        (a, b)
        for a, b in pairs
        if without_compression(a.data).with_suffix("") != without_compression(b.data).with_suffix("")
    ]
    if several and (unlike or any(SIDES.get(a.suffix or "") != b.suffix for a, b in pairs)):
        raise ToolkitError(f"{several[0]} does not tell which file is the source and which the target. {advice}")
    if len({a.suffix for a, b in unlike if a.suffix == b.suffix}) > 1:
        raise ToolkitError(f"{sides[0].name} and {sides[1].name} are not a pair. {advice}")
    for a, b in pairs:
        if a.suffix != b.suffix and (b.suffix, a.suffix) in directions:
            raise ToolkitError(f"{a.name} and {b.name} are in the other order than an earlier pair. Swap one pair.")
        directions.add((a.suffix, b.suffix))
    return pairs
