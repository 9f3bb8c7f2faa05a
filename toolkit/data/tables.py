"""The tables of `--data` and `--eval-data`: their records, the rows that `--where` selects, and unused columns."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.data.cache import cache_root
from toolkit.data.columns import RawRow, Record, Row, as_record, as_structure, match
from toolkit.data.files import (
    CONLL_SUFFIXES,
    DELIMITED_SUFFIXES,
    OPENERS,
    RECORD_SUFFIXES,
    format_suffix,
    has_tabs,
    line_rows,
    paired_rows,
    split_of,
    text_rows,
)
from toolkit.data.formats.arrow import class_names
from toolkit.data.formats.conll import conll_records, holds_words, is_word_per_line
from toolkit.data.formats.json_values import holds_json, json_rows
from toolkit.data.formats.spreadsheets import Layout
from toolkit.data.sources import Named, Source, find_splits, read_rows, short_names, source_key, source_name
from toolkit.settings.recipe import RecipeSettings

Plain = Literal["documents", "table", "conll", "pairs", "lines", "words"]  # the last two are unlabelled
READERS = {"documents": text_rows, "json": json_rows, "lines": line_rows}
SIDES = {".src": ".tgt", ".source": ".target"}

DESELECTED = "records left out by --where"
MOST_VALUES = 12  # A column with more values than this holds no verdict words, and a message lists no more.
INPUT_FLAGS = {"prompt": "--prompt-column", "instruction": "--prompt-column", "source": "--source-column"}
INPUT_FLAGS |= {"text": "--text-column", "anchor": "--anchor-column"}
OUTPUT_PARTS = {"completion", "messages", "chosen", "target", "positive", "answer"}
YES = {"1", "yes", "y", "t"}
NO = {"0", "-1", "no", "n", "f"}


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


def _as_pairs(name: str, rows: Iterator[RawRow]) -> Iterator[RawRow]:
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


def _any_word(words: str) -> re.Pattern[str]:
    """A pattern that finds one of `words`, or its plural, in a name whose words are separated by spaces."""
    return re.compile(rf"\b({'|'.join(words.split())})s?\b")


GOOD_NAME = _any_word("verdict accept(ed)? approved? keep include valid correct desirable kto good ok usable passed")
BAD_NAME = _any_word("reject(ed)? discard(ed)? excluded? skip drop ignore invalid incorrect wrong bad deleted flagged")
GRADE_NAME = _any_word(
    "label score rating reward quality grade star vote rank similarity sim relevance relevant relatedness duplicate "
    "match paraphrase entailment helpful(ness)? correctness feedback verdict judge?ment preference thumb liked"
)
BAD_VALUE = _any_word(
    "reject(ed)? ignored? discard(ed)? declined denied excluded? skip(ped)? drop(ped)? deleted bad poor wrong "
    "incorrect invalid fail(ed|ure)? undesirable unhelpful unsafe disliked? downvoted? thumbs?.?down irrelevant "
    "contradiction contradict refute mismatch no[nt]?.?(duplicate|entailment|match|paraphrase|relevant|equivalent|ok)"
)
CLASS_NAME = re.compile(r"(label|class|category|sentiment|intent|topic|emotion)s?( text| name| str)?$")
CONTEXT_NAME = _any_word("context passage paragraph document background evidence input choice option")
METADATA_NAME = _any_word(
    "id idx index uid hash url link path file(name)? date time(stamp)? created updated source dataset author user "
    "name publisher licen[cs]e address location meta(data)? category topic domain type kind genre section tag keyword "
    "label turn fold version count num level difficulty has"
)


@dataclass(frozen=True)
class Selection:
    """`wanted` has the values that each column may hold. `ignored` has the names and patterns of unused columns."""

    wanted: Mapping[str, list[str]] = field(default_factory=dict)
    ignored: Sequence[str] = ()
    classes: Mapping[str, list[str]] = field(default_factory=dict)  # The class names of each ClassLabel column.

    @staticmethod
    def of(settings: RecipeSettings) -> "Selection":
        wanted: dict[str, list[str]] = {}
        for condition in settings.where:
            column, equals, value = condition.partition("=")
            if not (column.strip() and equals) or column[-1] in "!<>" or value.startswith("="):
                raise ToolkitError(f"--where takes COLUMN=VALUE, as in --where answer=accept, not {condition!r}.")
            wanted.setdefault(match(column, wanted) or column.strip(), []).append(value)
        names = settings.ignore_columns
        return Selection(wanted, list(dict.fromkeys(chain(names, *(name.split(",") for name in names)))))

    @property
    def key(self) -> list[Any]:
        """What to add to a cache key. It is empty when every row and column is read, as stored streams expect."""
        return [] if not self.wanted and set(self.ignored) <= {"*"} else [self.wanted, self.ignored]

    def keeps(self, values: Mapping[str, Any]) -> bool:
        return all(self.holds(values, column, wanted) for column, wanted in self.wanted.items())

    def visible(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The record without the columns that `--ignore-columns` names exactly. A pattern hides no column."""
        return {name: value for name, value in values.items() if not self.ignored or not match(name, self.ignored)}

    def names(self, table: Table) -> set[str]:
        """The visible columns of all the table's records."""
        return {name for row in _rows([table]) for name in self.visible(row)}

    def fit(self, sets: Sequence[Sequence[Table]], *, is_optional: bool = False) -> list["Selection"]:
        """Check the conditions against the data, and return those that apply to each set of tables.

        A set that lacks a column is read whole. Some set must have the column, unless `is_optional`.
        """
        fitted = []
        for tables in sets:
            wanted = {column: values for column, values in self.wanted.items() if _has_column(tables, column)}
            classes = {column: names for table in tables for column, names in table.classes.items()}
            fitted.append(replace(self, wanted=wanted, classes=classes))
        for column, values in self.wanted.items():
            having = [(own, tables) for own, tables in zip(fitted, sets, strict=True) if column in own.wanted]
            if not having and not is_optional:
                raise _no_column(next(chain(*sets)), column)
            for value in values if having and not is_optional else ():
                if not any(own.holds(row, column, [value]) for own, tables in having for row in _rows(tables)):
                    raise _no_rows(having[0][1], {column: [value]})
        for own, tables in zip(fitted, sets, strict=True):
            if own.wanted and not any(map(own.keeps, _rows(tables))):
                raise _no_rows(tables, own.wanted)
            for column in self.wanted.keys() - own.wanted.keys() if tables else ():
                note(f"{tables[0].name} has no column {column!r}, so --where {column}=... does not apply to it.")
        return fitted

    def holds(self, values: Mapping[str, Any], column: str, wanted: list[str]) -> bool:
        cell = _cell(values, column)
        names = self.classes.get(match(column, self.classes) or "", [])
        if names:  # A class is given by its name or, failing that, by its id. A stream's cells are ids.
            by_id = {str(number): name for number, name in enumerate(names)}
            cell = by_id.get(str(cell)) if isinstance(cell, int) else cell
            wanted = [value if match(value, names) else by_id.get(_comparable(value), value) for value in wanted]
        return _comparable(cell) in map(_comparable, wanted)


class UnusedColumns:
    """Looks at the unused cells of each selected row. `check` then refuses columns of verdicts and of text."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.values: dict[str, set[str]] = defaultdict(set)
        self.filled: Counter[str] = Counter()
        self.texts: Counter[str] = Counter()
        self.first_text: dict[str, str] = {}
        self.parts: dict[str, str] = {}

    def add(self, row: Row) -> None:
        """Call this after the row has been encoded, when `row.used` has every column that was read."""
        if "*" in self.selection.ignored:
            return
        self.parts |= row.columns
        cells = row.record.values
        unused = {name: value for name, value in cells.items() if name not in row.used}
        for name, value in _flat(unused).items():
            shown = "" if isinstance(value, Mapping) else _comparable(value)[:40]
            if shown and len(self.values[name]) <= MOST_VALUES:
                self.values[name].add(shown)
        for name, value in unused.items():
            texts = list(_strings(as_structure(value)))
            self.filled[name] += bool(texts)
            if (
                texts
                and _is_text(name, texts)
                and not _repeats(texts, [cells[key] for key in cells if key in row.used])
            ):
                self.texts[name] += 1
                self.first_text.setdefault(name, row.record.where)

    def check(self, name: str) -> None:
        """`name` is what a message calls the data."""
        parts = self.parts
        problems = {}
        for column, values in self.values.items():
            if _is_verdict(_spaced(column), values, parts):
                good = [value for value in values if not _is_bad(column, value)]
                way_in = shlex.quote(f"{column}={good[0] if len(good) == 1 < len(values) <= 3 else 'VALUE'}")
                problems[column] = (
                    f"{name}: the column {column!r} looks like a verdict on each row ({_listed(sorted(values))}), but "
                    f"all rows would be used alike. Select the rows to use, as in --where {way_in}."
                )
        part = next((part for part in INPUT_FLAGS if part in parts and "pair" not in parts), None)
        for column, count in self.texts.items():
            if CONTEXT_NAME.search(_spaced(column)) or 2 * count >= self.filled[column]:
                way_in = f"{INPUT_FLAGS[part]} {shlex.quote(f'{column},{parts[part]}')}" if part else ""
                problems[column] = (
                    f"{self.first_text[column]}: the column {column!r} holds text that the model would not see. "
                    + (f"Join it into the input with {way_in}." if way_in else "Move it into the input.")
                )
        columns = [column for column in problems if not self._is_settled(column)]
        if columns := columns[:MOST_VALUES]:
            way_out = f"Or, to go on without using that, give --ignore-columns {shlex.join(columns)}"
            raise ToolkitError("\n".join([*(problems[column] for column in columns), way_out]))

    def _is_settled(self, column: str) -> bool:
        names = column.lower(), column.lower().partition(".")[0]
        is_ignored = any(fnmatchcase(name, pattern.lower()) for name in names for pattern in self.selection.ignored)
        return is_ignored or match(column, [*self.selection.wanted, *self.selection.ignored]) is not None


def _is_verdict(name: str, values: set[str], parts: Collection[str]) -> bool:
    """Whether an unused column with these values says that some of the rows should not be learnt."""
    if "split" in name.split() and {"train"} < set(map(split_of, values)) - {None}:
        return True
    is_pair = bool(OUTPUT_PARTS & set(parts))  # Each row says that an output fits an input, which a grade can deny.
    is_grade = is_pair and bool(GRADE_NAME.search(name))
    if (is_grade and "chosen" in parts and re.search("chosen|rejected", name)) or (
        not is_pair and CLASS_NAME.search(name)
    ):
        return False  # The column only explains the preference, or is another classification of the text.
    if len(values) <= MOST_VALUES and any(BAD_VALUE.fullmatch(_spaced(value)) or value == "👎" for value in values):
        return True
    if values <= YES | NO:
        if GOOD_NAME.search(name) or BAD_NAME.search(name) or is_grade:
            return any(_is_bad(name, value) for value in values)
        return is_pair and bool(values & YES and values & NO) and not METADATA_NAME.search(name)
    if "anchor" in parts:
        return is_grade or (len(values) <= MOST_VALUES and any("negative" in value for value in values))
    are_numbers = all(re.fullmatch(r"-?\d[\d.,/e+-]*", value) for value in values)
    return is_grade and len(values) > 1 and (are_numbers or bool(values & {"negative", "low"}))


def _is_bad(name: str, value: str) -> bool:
    return value in (YES if BAD_NAME.search(_spaced(name)) else NO) or bool(BAD_VALUE.fullmatch(_spaced(value)))


def _is_text(name: str, texts: list[str]) -> bool:
    """Text is a sentence, or five words. Two are enough under a name like `context`, and `source` needs twenty."""
    name = _spaced(name)
    is_metadata = METADATA_NAME.search(name)
    if CONTEXT_NAME.search(name) and not is_metadata:
        return _word_count(" ".join(texts[:9])) >= 2
    longest = max(texts, key=len).strip()
    return _word_count(longest) >= (20 if is_metadata else 3 if longest.endswith((*".?!", "。")) else 5)


def _word_count(text: str) -> int:
    """Numbers do not count. In Chinese, Japanese and Thai, two characters count as a word."""
    return len(re.findall(r"[\u0e00-\u0e7f\u3040-\u9fff]{2}|(?<!\S)\S{0,9}?[^\W\d_]", text[:1000]))


def _repeats(texts: list[str], used: list[Any]) -> bool:
    """Whether the texts only repeat a part of the used cells, or are all of those put together."""
    own = ["".join(text.split()) for text in texts]
    seen = ["".join(text.split()) for text in _strings([as_structure(cell) for cell in used])]
    whole = "".join(seen)
    return all(text in whole for text in own) or (len(seen) > 1 and all(text in own[0] for text in seen))


def _strings(value: Any) -> Iterator[str]:
    """The texts in a cell, at any depth, without the roles of messages."""
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key not in ("role", "from")]
    if isinstance(value, list | tuple):
        yield from chain.from_iterable(map(_strings, value))
    elif isinstance(value, str) and value.strip():
        yield value


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    """The record's cells, and the fields of its objects under names such as `meta.language`."""
    nested = ((name, _flat(value)) for name, value in values.items() if isinstance(value, Mapping))
    return {f"{name}.{key}": item for name, inner in nested for key, item in inner.items()} | dict(values)


def _cell(values: Mapping[str, Any], column: str) -> Any:
    cells = values if column in values else _flat(values)
    return cells[column] if column in cells else cells.get(match(column, cells) or column)


def _comparable(value: Any) -> str:
    """The value in a form that ignores case and outer spaces, and in which true, 1 and 1.0 are equal."""
    text = "" if value is None else str(value).strip().casefold()
    if re.fullmatch(r"-?\d+\.\d+", text):
        return text.rstrip("0").removesuffix(".")
    return {"true": "1", "false": "0"}.get(text, text)


def _spaced(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z\d])", " ", name).strip().lower()


def _rows(tables: Sequence[Table]) -> Iterator[dict[str, Any]]:
    return (record.values for table in tables for record in table.read(Counter()))


def _has_column(tables: Sequence[Table], column: str) -> bool:
    """Either all the tables of a set have the column, or none does."""
    lacking = [table for table in tables if not any(match(column, _flat(row)) for row in _rows([table]))]
    if 0 < len(lacking) < len(tables):
        raise _no_column(lacking[0], column)
    return len(lacking) < len(tables)


def _no_column(table: Table, column: str) -> ToolkitError:
    names = dict.fromkeys(name for row in islice(_rows([table]), 1000) for name in _flat(row))
    listed = _listed(list(names)) or "only plain text"
    return ToolkitError(f"{table.name} has no column {column!r} for --where. It has {listed}.")


def _no_rows(tables: Sequence[Table], wanted: Mapping[str, list[str]]) -> ToolkitError:
    conditions = shlex.join(f"{column}={value}" for column, values in wanted.items() for value in values)
    lines = [f"No row of {tables[0].name} matches --where {conditions}."]
    for column in wanted:
        found = Counter(str(_cell(row, column))[:40] for row in islice(_rows(tables), 100_000))
        lines.append(f"The values of {column!r} are {_listed([value for value, _ in found.most_common()])}.")
    return ToolkitError(" ".join(lines))


def _listed(values: list[str]) -> str:
    return ", ".join(map(repr, values[:MOST_VALUES])) + ", ..." * (len(values) > MOST_VALUES)
