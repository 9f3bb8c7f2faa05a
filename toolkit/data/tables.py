"""The records of `--data` and `--eval-data`, for recipes that learn from examples."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.data.cache import cache_root
from toolkit.data.compression import OPENERS, format_suffix
from toolkit.data.formats.arrow import class_names
from toolkit.data.formats.conll import conll_records, holds_words, is_word_per_line
from toolkit.data.formats.header import Layout
from toolkit.data.formats.json_values import holds_json, json_rows
from toolkit.data.formats.rows import CONLL_SUFFIXES, DELIMITED_SUFFIXES, RECORD_SUFFIXES, read_rows
from toolkit.data.formats.text import has_tabs, line_rows, paired_rows, text_rows
from toolkit.data.records import Record, Row, as_record
from toolkit.data.sources import Named, Source, short_names, source_key
from toolkit.data.splits import find_splits, source_name
from toolkit.settings.recipe import RecipeSettings

Plain = Literal["documents", "table", "conll", "pairs", "lines", "words"]  # the last two are unlabelled
READERS = {"documents": text_rows, "json": json_rows, "lines": line_rows}
SIDES = {".src": ".tgt", ".source": ".target"}


@dataclass(frozen=True)
class Table:
    """One file, pair of aligned files, or data set. `read(events)` streams its records, as often as it is called, and
    counts in `events` what it drops, alters or guesses. `key` changes with the content and the reading options."""

    name: str
    key: str
    read: Callable[[Counter[str]], Iterator[Record]]
    classes: Mapping[str, list[str]] = field(default_factory=dict)  # by column, where the source numbers its classes


def load_tables(settings: RecipeSettings, plain: Plain) -> tuple[list[Table], dict[str, list[Table]]]:
    """The training tables, and the evaluation sets by short name (a lone one's is ""). Either may be empty.

    `plain` says what a file holds when its suffix does not. With no `eval_data`, a folder or data set in `data`
    supplies its own evaluation split, if it has one.
    """
    train, scored = find_splits(settings, settings.data, tables=True)
    maker = _Maker(settings, plain)
    tables = maker.tables(train)
    sets: list[list[Named]] = []
    for found in scored:  # the two files of a pair come as two values of --eval-data
        if sets and len(sets[-1] + found) == 2 and all(maker.is_side(source) for _, source in sets[-1] + found):
            found = sets.pop() + found
        sets.append(found)
    return tables, dict(zip(short_names([found[0][0] for found in sets]), map(maker.tables, sets), strict=True))


class _Maker:
    """Makes tables of sources, and sees to it that all pairs of files run in one direction."""

    def __init__(self, settings: RecipeSettings, plain: Plain) -> None:
        self.plain = plain
        self.encoding = settings.encoding
        self.delimiter = settings.delimiter
        self.layout = Layout.of(settings)
        self.root = cache_root(settings.cache_dir)
        self.directions: set[tuple[str, str]] = set()

    def tables(self, sources: list[Named]) -> list[Table]:
        sides = [item for item in sources if self.is_side(item[1])]
        if len(sides) < 2:
            return [self._single(item) for item in sources]
        others = [self._single(item) for item in sources if not self.is_side(item[1])]
        return others + [self._pair(*pair) for pair in _in_pairs(sides)]

    def is_side(self, source: Source) -> bool:
        return self.plain == "pairs" and isinstance(source, Path) and self._kind(source) == "pairs"

    def _kind(self, path: Path) -> str:
        suffix = format_suffix(path)
        if self.plain == "conll" and suffix in DELIMITED_SUFFIXES:
            return "conll" if is_word_per_line(path, self.encoding, self.delimiter) else suffix
        may_be_words = suffix in DELIMITED_SUFFIXES or suffix not in RECORD_SUFFIXES
        if self.plain == "words" and may_be_words and holds_words(path, self.encoding, self.delimiter):
            return "conll"
        if suffix in CONLL_SUFFIXES:
            return "conll"
        if suffix in RECORD_SUFFIXES:
            return suffix
        if self.plain != "documents" and holds_json(path, self.encoding):
            return "json"
        if self.plain in ("lines", "words"):
            return "table" if self.delimiter or self.layout.header or has_tabs(path, self.encoding) else "lines"
        return self.plain

    def _single(self, item: Named) -> Table:
        name = source_name(item)
        source = item[1]
        kind = self._kind(source) if isinstance(source, Path) else ""

        def read(events: Counter[str]) -> Iterator[Record]:
            if kind == "conll":
                return conll_records(
                    source, self.encoding, self.delimiter, events, self.layout.header, self.plain != "words"
                )
            if kind in READERS:
                rows = READERS[kind](source, self.encoding, events)
            else:
                rows = read_rows(source, name, self.encoding, self.delimiter, events, layout=self.layout)
            return (as_record(row, events) for row in (_as_pairs(name, rows) if kind == "pairs" else rows))

        key = fingerprint(source_key(self.root, item), kind, self.encoding, self.delimiter, *self.layout.key)
        return Table(name, key, read, class_names(source))

    def _pair(self, source: Path, target: Path) -> Table:
        direction = format_suffix(source), format_suffix(target)
        if direction[0] != direction[1] and direction[::-1] in self.directions:
            raise ToolkitError(f"{source} and {target} are in the other order than an earlier pair. Swap one pair.")
        self.directions.add(direction)

        def read(events: Counter[str]) -> Iterator[Record]:
            return (as_record(row, events) for row in paired_rows(source, target, self.encoding, events))

        keys = [source_key(self.root, (str(path), path)) for path in (source, target)]
        return Table(f"{source} and {target}", fingerprint(keys, "aligned", self.encoding), read)


def _as_pairs(name: str, rows: Iterator[Row]) -> Iterator[Row]:
    """A lone text file is more often one side of a pair than a table."""
    try:
        for where, row in rows:
            if len(row) < 2:
                raise ToolkitError(f"{name} has one text on each line, so it is not a table.")
            yield where, row
    except ToolkitError as error:
        raise ToolkitError(f"{error} For aligned files, name the source file and then the target file.") from error


def _in_pairs(sides: list[Named]) -> list[tuple[Path, Path]]:
    """By the order in which they were named or, from a folder or a pattern, by suffixes such as .src and .tgt."""
    files = [file for _, file in sides]
    if len(files) % 2:
        raise ToolkitError(f"{len(files)} text files cannot be paired. Name each source file and then its target file.")
    several = [spec for spec, count in Counter(spec for spec, _ in sides).items() if count > 1]
    files = sorted(files) if several else files
    pairs = list(zip(files[::2], files[1::2], strict=True))
    if several and any(SIDES.get(format_suffix(a)) != format_suffix(b) or _stem(a) != _stem(b) for a, b in pairs):
        raise ToolkitError(
            f"{several[0]} does not tell which file is the source and which the target. Name them in that order, as"
            f" in {files[0]} {files[1]}."
        )
    if len({format_suffix(a) for a, b in pairs if format_suffix(a) == format_suffix(b) and _stem(a) != _stem(b)}) > 1:
        raise ToolkitError(f"{files[0]} and {files[1]} are not a pair. Name each source file and then its target file.")
    return pairs


def _stem(path: Path) -> Path:
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).with_suffix("")
