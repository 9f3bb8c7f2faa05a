"""Which rows are read: those that `--where` selects. A column that is left unused must not change what they mean."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain, islice
from typing import Any

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.data.columns import Columns, Record, Row, as_structure, listed, match
from toolkit.data.files import split_of
from toolkit.data.sources import Table
from toolkit.settings.recipe import RecipeSettings

Detect = Callable[[Columns], Mapping[str, str | None]]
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
class Selection:
    """A set of tables, with the values that `--where` wants in each column and the patterns of `--ignore-columns`."""

    tables: list[Table]
    wanted: Mapping[str, list[str]]
    ignored: list[str]

    @property
    def key(self) -> list[Any]:
        """This is the conditions' part in a digest. Stored streams expect none when every row and column is read."""
        return [] if not self.wanted and set(self.ignored) <= {"*"} else [self.wanted, self.ignored]

    def rows(
        self, table: Table, detect: Detect, events: Counter[str], records: Iterable[Record] | None = None
    ) -> Iterator[Row]:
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
        """Return whether a record with these values meets every condition."""
        for column, wanted in self.wanted.items():
            if names := table.classes.get(match(column, table.classes) or ""):
                # A class is given by its name or, failing that, by its id.
                by_id = {str(number): name for number, name in enumerate(names)}
                wanted = [value if match(value, names) else by_id.get(_comparable(value), value) for value in wanted]
            if _comparable(_cell(values, column)) not in map(_comparable, wanted):
                return False
        return True

    def _visible(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the record without the columns that `--ignore-columns` names exactly. A pattern hides no column."""
        return {name: value for name, value in values.items() if not match(name, self.ignored)}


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
    selections = []
    for tables in sets:
        applicable = {column: values for column, values in wanted.items() if _has_column(tables, column)}
        selections.append(Selection(tables, applicable, ignored))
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


def _has_column(tables: Sequence[Table], column: str) -> bool:
    """Return whether the tables of a set have the column. It is an error if only some of them do."""
    lacking = [table for table in tables if not any(match(column, _flat(row)) for row in _cells([table]))]
    if 0 < len(lacking) < len(tables):
        raise _no_column(lacking[0], column)
    return len(lacking) < len(tables)


def _no_column(table: Table, column: str) -> ToolkitError:
    names = dict.fromkeys(name for row in islice(_cells([table]), 1000) for name in _flat(row))
    return ToolkitError(f"{table.name} has no column {column!r} for --where. It has {listed(names) or 'no records'}.")


def _require_rows(selection: Selection) -> None:
    if not any(selection.keeps(table, row) for table in selection.tables for row in _cells([table])):
        conditions = shlex.join(f"{column}={value}" for column, values in selection.wanted.items() for value in values)
        raise ToolkitError(f"No row of {selection.tables[0].name} matches --where {conditions}.")


def _cells(tables: Sequence[Table]) -> Iterator[dict[str, Any]]:
    """Yield the values of each record. Plain text has only one column, so it is not read to its end."""
    for table in tables:
        records = islice(table.read(Counter()), 1 if table.format == "documents" else None)
        yield from (record.values for record in records)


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


class UnusedColumns:
    """This looks at the unused cells of each selected row. `check` then refuses columns of verdicts and of text."""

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


def _spaced(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z\d])", " ", name).strip().lower()
