"""The tables of `--data` and `--eval-data`: their records, the rows that `--where` selects, and unused columns."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any, Literal

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.data.cache import cache_root
from toolkit.data.columns import Columns, RawRow, Record, Row, as_record, as_structure, listed, match
from toolkit.data.files import ReadOptions, has_tabs, line_rows, paired_rows, split_of, text_rows, unpacked
from toolkit.data.formats.arrow import class_names
from toolkit.data.formats.conll import conll_records, holds_words, is_word_per_line
from toolkit.data.formats.json_values import holds_json, json_rows
from toolkit.data.sources import Source, find_splits, short_names
from toolkit.settings.recipe import RecipeSettings

# What a file holds when its suffix does not tell. "lines" and "words" are unlabelled, and "corpus" is for pretraining.
Plain = Literal["documents", "table", "conll", "pairs", "lines", "words", "corpus"]
Detect = Callable[[Columns], Mapping[str, str | None]]
READERS = {"documents": text_rows, "json": json_rows, "lines": line_rows}
SIDES = {".src": ".tgt", ".source": ".target"}
BARE = "<plain text>"  # In a corpus, this is the column of a text or a list of ids that has no name.
DESELECTED = "records left out by --where"
MOST_VALUES = 12  # A column with more values than this holds no verdict words.
INPUT_FLAGS = {"prompt": "--prompt-column", "instruction": "--prompt-column", "source": "--source-column"}
INPUT_FLAGS |= {"text": "--text-column", "anchor": "--anchor-column"}
OUTPUT_PARTS = {"completion", "messages", "chosen", "target", "positive", "answer"}
YES = {"1", "yes", "y", "t"}
NO = {"0", "-1", "no", "n", "f"}


def _any_word(words: str) -> re.Pattern[str]:
    """Return a pattern that finds one of `words`, or its plural, in a name whose words are separated by spaces."""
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
class Table:
    """One file, pair of aligned files, or data set.

    `read(events)` yields its records, and counts in `events` what it drops or alters. `key` changes with the content
    and the reading options.
    """

    name: str
    key: str
    read: Callable[[Counter[str]], Iterator[Record]]
    classes: Mapping[str, list[str]] = field(default_factory=dict)  # The names of each ClassLabel column's classes.
    source: Any = None


def load_tables(
    settings: RecipeSettings, plain: Plain, streaming: bool = False
) -> tuple[list[Table], dict[str, list[Table]]]:
    """Return the training tables, and the evaluation sets by short name. Either may be empty."""
    train, scored = find_splits(settings, tables=plain != "corpus", streaming=streaming)
    options = ReadOptions.of(settings)
    cache = cache_root(settings.cache_dir)
    directions: set[tuple[str | None, str | None]] = set()

    def is_side(source: Source) -> bool:
        return plain == "pairs" and _kind(source, plain, options) == "pairs"

    def tables(sources: list[Source]) -> list[Table]:
        sides = list(filter(is_side, sources))
        pairs = _in_pairs(sides, directions) if len(sides) > 1 else []
        singles = [_table(source, plain, options, cache) for source in sources if not (pairs and source in sides)]
        return singles + [_aligned_table(*pair, options.encoding, cache) for pair in pairs]

    sets: list[list[Source]] = []
    for found in scored:  # The two files of a pair come as two values of --eval-data.
        is_pair = sets and len(sets[-1] + found) == 2 and all(map(is_side, sets[-1] + found))
        sets.append(sets.pop() + found if is_pair else found)
    return tables(train), dict(zip(short_names([found[0].spec for found in sets]), map(tables, sets), strict=True))


def _kind(source: Source, plain: Plain, options: ReadOptions) -> str:
    """Return how to read the source: as "conll", "pairs", one of `READERS`, or a "table" in its own format."""
    path = source.path
    if path is None or source.format not in (None, "delimited", "conll"):
        return "table"
    if plain == "words" and holds_words(path, options):
        return "conll"
    if source.format == "delimited":
        return "conll" if plain == "conll" and is_word_per_line(path, options) else "table"
    if plain == "corpus":
        return "documents"
    if source.format == "conll":
        return "conll"
    if plain != "documents" and holds_json(path, options.encoding):
        return "json"
    if plain in ("lines", "words"):
        return "table" if options.delimiter or options.header or has_tabs(path, options.encoding) else "lines"
    return plain


def _table(source: Source, plain: Plain, options: ReadOptions, cache: Path) -> Table:
    kind = _kind(source, plain, options)

    def read(events: Counter[str]) -> Iterator[Record]:
        if kind == "conll":
            return conll_records(source.data, options, events, needs_tags=plain != "words")
        rows = READERS[kind](source.data, options.encoding, events) if kind in READERS else source.rows(options, events)
        if plain == "corpus":
            return map(as_document_record, rows)
        return (as_record(row, events) for row in (_as_pairs(source.name, rows) if kind == "pairs" else rows))

    # A corpus makes its own key, because a streamed file must not be read whole.
    key = "" if plain == "corpus" else fingerprint(source.key(cache), kind, options.key)
    return Table(source.name, key, read, class_names(source.data), source)


def as_document_record(row: RawRow) -> Record:
    """Return a corpus's row as a record. Its values are not converted, so the limits of `to_python` do not apply."""
    where, value = row
    return Record(value if isinstance(value, dict) else {BARE: value}, where)


def _aligned_table(source: Source, target: Source, encoding: str | None, cache: Path) -> Table:
    def read(events: Counter[str]) -> Iterator[Record]:
        return (as_record(row, events) for row in paired_rows(source.data, target.data, encoding, events))

    return Table(f"{source.name} and {target.name}", fingerprint(source.key(cache), target.key(cache), encoding), read)


def _as_pairs(name: str, rows: Iterator[RawRow]) -> Iterator[RawRow]:
    """Yield the rows of a lone text file. Errors mention aligned files, since it is more often one side of a pair."""
    try:
        for where, row in rows:
            if len(row) < 2:
                raise ToolkitError(f"{name} has one text on each line, so it is not a table.")
            yield where, row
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
    unlike = [(a, b) for a, b in pairs if len({unpacked(side.data).with_suffix("") for side in (a, b)}) > 1]
    if several and (unlike or any(SIDES.get(a.suffix or "") != b.suffix for a, b in pairs)):
        raise ToolkitError(f"{several[0]} does not tell which file is the source and which the target. {advice}")
    if len({a.suffix for a, b in unlike if a.suffix == b.suffix}) > 1:
        raise ToolkitError(f"{sides[0].name} and {sides[1].name} are not a pair. {advice}")
    for a, b in pairs:
        if a.suffix != b.suffix and (b.suffix, a.suffix) in directions:
            raise ToolkitError(f"{a.name} and {b.name} are in the other order than an earlier pair. Swap one pair.")
        directions.add((a.suffix, b.suffix))
    return pairs


@dataclass(frozen=True)
class Selection:
    """A set of tables, with the values that `--where` wants in each column and the patterns of `--ignore-columns`."""

    tables: list[Table]
    wanted: Mapping[str, list[str]]
    ignored: list[str]

    @property
    def key(self) -> list[Any]:
        """The conditions' part in a digest. It is empty when every row and column is read, as stored streams expect."""
        return [] if not self.wanted and set(self.ignored) <= {"*"} else [self.wanted, self.ignored]

    def rows(self, table: Table, detect: Detect, events: Counter[str], records: Any = None) -> Iterator[Row]:
        """Yield the selected rows of the table, or of some of its `records`. `detect` finds the first row's columns."""
        columns = None
        for whole in table.read(events) if records is None else records:
            if not self.keeps(table, whole.values):
                events[DESELECTED] += 1
                continue
            record = whole._replace(values=self._visible(whole.values)) if self.ignored else whole
            if columns is None:
                found = Columns(record, lambda: {name for row in _cells([table]) for name in self._visible(row)})
                columns = {part: name for part, name in detect(found).items() if name is not None}
                classes = {part: table.classes[name] for part, name in columns.items() if name in table.classes}
                used = found.named(columns.values())
            yield Row(record, columns, classes, used, whole.values)

    def keeps(self, table: Table, values: Mapping[str, Any]) -> bool:
        for column, wanted in self.wanted.items():
            cell = _cell(values, column)
            if names := table.classes.get(match(column, table.classes) or ""):
                # A class is given by its name or, failing that, by its id. A stream's cells are ids.
                by_id = {str(number): name for number, name in enumerate(names)}
                cell = by_id.get(str(cell)) if isinstance(cell, int) else cell
                wanted = [value if match(value, names) else by_id.get(_comparable(value), value) for value in wanted]
            if _comparable(cell) not in map(_comparable, wanted):
                return False
        return True

    def _visible(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the record without the columns that `--ignore-columns` names exactly. A pattern hides no column."""
        return {name: value for name, value in values.items() if not match(name, self.ignored)}


def select_sets(
    settings: RecipeSettings, load: Callable[[Any], tuple[list[Table], dict[str, list[Table]]]], *, pairs: bool = False
) -> tuple[dict[str, Selection], dict[str, Selection], list[str]]:
    """Return the training sources and the evaluation sets by name, and the names of the sources that have no such set.

    Without `weights`, all of `data` is one source, named "". With `pairs`, one weight may be for two aligned files.
    `load(settings)` returns one source's tables, as `load_tables` does.
    """
    data, count = settings.data, len(settings.weights)
    if count and len(data) not in (count, 2 * count if pairs else count):
        raise ToolkitError(f"--weights has {count} values and --data {len(data)}. Give one weight for each source.")
    size = len(data) // (count or 1)
    train: dict[str, list[Table]] = {}
    scored: dict[str, list[Table]] = {}
    unscored = []
    for place, source in enumerate(short_names(data[::size]) if count else [""]):
        tables, sets = load(replace(settings, data=data[size * place : size * (place + 1)]))
        train |= {source: tables} if tables else {}
        scored |= {name if settings.eval_data else source or name: found for name, found in sets.items()}
        unscored += [] if sets else [source]
    selections = iter(select(settings, [*train.values(), *scored.values()]))
    return {name: next(selections) for name in train}, {name: next(selections) for name in scored}, unscored


def select(settings: RecipeSettings, sets: list[list[Table]], *, is_optional: bool = False) -> list[Selection]:
    """Check the conditions of `--where` against the data, and return each set with those that apply to it.

    A set that lacks a column is read whole. Some set must have the column, unless `is_optional`.
    """
    wanted: dict[str, list[str]] = {}
    for condition in settings.where:
        column, equals, value = condition.partition("=")
        if not (column.strip() and equals) or column[-1] in "!<>" or value.startswith("="):
            raise ToolkitError(f"--where takes COLUMN=VALUE, as in --where answer=accept, not {condition!r}.")
        wanted.setdefault(match(column, wanted) or column.strip(), []).append(value)
    names = settings.ignore_columns
    ignored = list(dict.fromkeys(chain(names, *(name.split(",") for name in names))))
    selections = [Selection(own, {c: wanted[c] for c in wanted if _has_column(own, c)}, ignored) for own in sets]
    for column in () if is_optional else wanted:
        having = [table for selection in selections if column in selection.wanted for table in selection.tables]
        if not having:
            raise _no_column(sets[0][0], column)
        for value in wanted[column]:
            _require_rows(Selection(having, {column: [value]}, ignored))
    for selection in selections:
        if selection.wanted:
            _require_rows(selection)
        for column in wanted.keys() - selection.wanted.keys():
            note(f"{selection.tables[0].name} has no column {column!r}, so --where {column}=... does not apply to it.")
    return selections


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
        used = [value for name, value in cells.items() if name in row.used]
        unused = {name: value for name, value in cells.items() if name not in row.used}
        for name, value in _flat(unused).items():
            shown = "" if isinstance(value, Mapping) else _comparable(value)[:40]
            if shown and len(self.values[name]) <= MOST_VALUES:
                self.values[name].add(shown)
        for name, value in unused.items():
            texts = list(_strings(as_structure(value)))
            self.filled[name] += bool(texts)
            if texts and _is_text(name, texts) and not _repeats(texts, used):
                self.texts[name] += 1
                self.first_text.setdefault(name, row.record.where)

    def check(self, name: str) -> None:
        """Raise an error if an unused column holds verdicts or text. `name` is what the message calls the data."""
        parts = self.parts
        problems = {}
        for column, values in self.values.items():
            if _is_verdict(_spaced(column), values, parts):
                good = [value for value in values if not _is_bad(column, value)]
                way_in = shlex.quote(f"{column}={good[0] if len(good) == 1 < len(values) <= 3 else 'VALUE'}")
                problems[column] = (
                    f"{name}: the column {column!r} looks like a verdict on each row ({listed(sorted(values))}), but "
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
        if columns := [column for column in problems if not self._is_settled(column)][:MOST_VALUES]:
            way_out = f"To leave such a column unused instead, give --ignore-columns {shlex.join(columns)}"
            raise ToolkitError("\n".join([*(problems[column] for column in columns), way_out]))

    def _is_settled(self, column: str) -> bool:
        names = column.lower(), column.lower().partition(".")[0]
        is_ignored = any(fnmatchcase(name, pattern.lower()) for name in names for pattern in self.selection.ignored)
        return is_ignored or match(column, [*self.selection.wanted, *self.selection.ignored]) is not None


def _is_verdict(name: str, values: set[str], parts: Collection[str]) -> bool:
    """Return whether an unused column with these values says that some of the rows should not be learnt."""
    if "split" in name.split() and {"train"} < set(map(split_of, values)) - {None}:
        return True
    is_pair = bool(OUTPUT_PARTS & set(parts))  # Each row says that an output fits an input, which a grade can deny.
    is_grade = is_pair and bool(GRADE_NAME.search(name))
    explains_preference = is_grade and "chosen" in parts and re.search("chosen|rejected", name)
    if explains_preference or (not is_pair and CLASS_NAME.search(name)):  # A text may have further classifications.
        return False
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
    """Return whether a cell holds text: a sentence, or 5 words. A name like `context` needs 2, and `source` 20."""
    name = _spaced(name)
    is_metadata = METADATA_NAME.search(name)
    if CONTEXT_NAME.search(name) and not is_metadata:
        return _word_count(" ".join(texts[:9])) >= 2
    longest = max(texts, key=len).strip()
    return _word_count(longest) >= (20 if is_metadata else 3 if longest.endswith((*".?!", "。")) else 5)


def _word_count(text: str) -> int:
    """Count the words, but not numbers. In Chinese, Japanese and Thai, two characters count as a word."""
    return len(re.findall(r"[\u0e00-\u0e7f\u3040-\u9fff]{2}|(?<!\S)\S{0,9}?[^\W\d_]", text[:1000]))


def _repeats(texts: list[str], used: list[Any]) -> bool:
    """Return whether the texts only repeat a part of the used cells, or are all of those put together."""
    own = ["".join(text.split()) for text in texts]
    seen = ["".join(text.split()) for text in _strings([as_structure(cell) for cell in used])]
    whole = "".join(seen)
    return all(text in whole for text in own) or (len(seen) > 1 and all(text in own[0] for text in seen))


def _strings(value: Any) -> Iterator[str]:
    """Yield the texts in a cell, at any depth, without the roles of messages."""
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key not in ("role", "from")]
    if isinstance(value, list | tuple):
        yield from chain.from_iterable(map(_strings, value))
    elif isinstance(value, str) and value.strip():
        yield value


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record's cells, and the fields of its objects under names such as `meta.language`."""
    nested = ((name, _flat(value)) for name, value in values.items() if isinstance(value, Mapping))
    return {f"{name}.{key}": item for name, inner in nested for key, item in inner.items()} | dict(values)


def _cell(values: Mapping[str, Any], column: str) -> Any:
    cells = values if column in values else _flat(values)
    return cells[column] if column in cells else cells.get(match(column, cells) or column)


def _comparable(value: Any) -> str:
    """Return the value in a form that ignores case and outer spaces, and in which true, 1 and 1.0 are equal."""
    text = "" if value is None else str(value).strip().casefold()
    if re.fullmatch(r"-?\d+\.\d+", text):
        return text.rstrip("0").removesuffix(".")
    return {"true": "1", "false": "0"}.get(text, text)


def _spaced(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z\d])", " ", name).strip().lower()


def _cells(tables: Sequence[Table]) -> Iterator[dict[str, Any]]:
    """Yield the values of each record. Plain text has no columns, so it is not read to its end."""
    for table in tables:
        yield from takewhile(lambda values: BARE not in values, (record.values for record in table.read(Counter())))


def _has_column(tables: Sequence[Table], column: str) -> bool:
    """Return whether the tables of a set have the column. It is an error if only some of them do."""
    lacking = [table for table in tables if not any(match(column, _flat(row)) for row in _cells([table]))]
    if 0 < len(lacking) < len(tables):
        raise _no_column(lacking[0], column)
    return len(lacking) < len(tables)


def _no_column(table: Table, column: str) -> ToolkitError:
    names = dict.fromkeys(name for row in islice(_cells([table]), 1000) for name in _flat(row))
    return ToolkitError(f"{table.name} has no column {column!r} for --where. It has {listed(names) or 'plain text'}.")


def _require_rows(selection: Selection) -> None:
    tables, wanted = selection.tables, selection.wanted
    if not any(selection.keeps(table, row) for table in tables for row in _cells([table])):
        conditions = shlex.join(f"{column}={value}" for column, values in wanted.items() for value in values)
        lines = [f"No row of {tables[0].name} matches --where {conditions}."]
        for column in wanted:
            found = Counter(str(_cell(row, column))[:40] for row in islice(_cells(tables), 100_000))
            lines.append(f"The values of {column!r} are {listed(dict(found.most_common()))}.")
        raise ToolkitError(" ".join(lines))
