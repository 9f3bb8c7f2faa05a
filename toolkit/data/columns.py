"""Records in plain Python, and which of their columns plays which part."""

import ast
import datetime
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from toolkit.base.errors import ToolkitError

LONGEST_TEXT = 1 << 24  # characters in one cell, line or string: some thirty novels
DEEPEST_NESTING = 100
MOST_COLUMNS = 20_000
SURROGATE = re.compile("[\ud800-\udfff]")
MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "function_call", "reasoning_content", "weight"}

RawRow = tuple[str, Any]  # where it is, and its value as the format gives it
INDEX_NAMES = ("id", "idx", "index", "row", "uid", "")


class Record(NamedTuple):
    values: dict[str, Any]  # by the file's own column names, less the spaces around them
    where: str  # such as "train.csv, line 14"
    word_lines: Sequence[int] = ()  # in a CoNLL file, the line of each word


def as_record(row: RawRow, events: Counter[str]) -> Record:
    """A bare string gets the name `text`, a conversation `messages`, and a list of integers `input_ids`."""
    where, value = row
    check_width(len(value) if isinstance(value, dict) else 1, where)
    value = to_python(value, where, events)
    if isinstance(value, dict):
        values = {name.strip("\ufeff").strip(): item for name, item in value.items()}
        if len(values) < len(value):
            raise ToolkitError(f"{where}: two of the names {list(value)} differ only in spaces. Rename one.")
        return Record(values, where)
    if isinstance(value, str):
        return Record({"text": value}, where)
    if isinstance(value, list) and value:
        if [*map(type, value)] == [str, dict] and "entities" in value[1]:  # spaCy's training data
            return Record({"text": value[0], **value[1]}, where)
        if all(isinstance(item, dict) and ("role" in item or "from" in item) for item in value):
            return Record({"messages": value}, where)
        if set(map(type, value)) == {int}:
            return Record({"input_ids": value}, where)
    raise ToolkitError(f"{where}: expected a record with named fields, but found {str(value)[:60]}. Fix or remove it.")


def check_width(columns: int, where: object) -> None:
    if columns > MOST_COLUMNS:
        raise ToolkitError(f"{where}: {columns:,} columns, but the limit is {MOST_COLUMNS:,}. Remove the unused ones.")


def is_message(value: Any) -> bool:
    """One turn of a conversation, as opposed to a table's row that has a `role` among its columns."""
    return isinstance(value, dict) and (
        ("role" in value and len(value) > 1 and value.keys() <= MESSAGE_KEYS) or value.keys() == {"from", "value"}
    )


def to_python(value: Any, where: str, events: Counter[str], depth: int = 0) -> Any:
    """The value in JSON's types. NaN and its like become None, and dates become text."""
    if isinstance(value, str):
        if len(value) > LONGEST_TEXT:
            raise ToolkitError(f"{where}: a text of over {LONGEST_TEXT:,} characters. Split or remove it.")
        if not value.isascii() and SURROGATE.search(value):
            events["texts in which broken Unicode escapes were replaced"] += 1
            return SURROGATE.sub("\ufffd", value)
        return str(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float | Decimal):
        return float(value) if value == value else None
    if depth >= DEEPEST_NESTING:
        raise ToolkitError(f"{where}: nested more than {DEEPEST_NESTING} levels deep. Flatten or remove it.")
    if isinstance(value, Mapping):
        return {str(name): to_python(item, where, events, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)
        return items if set(map(type, items)) <= {int} else [to_python(i, where, events, depth + 1) for i in items]
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values, known without importing it
        return None
    if isinstance(value, datetime.date | datetime.time):
        return str(value).removesuffix(" 00:00:00")  # a spreadsheet stores a day as its midnight
    if isinstance(value, bytes):
        return to_python(value.decode(errors="surrogateescape"), where, events)
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        return to_python(value.tolist(), where, events, depth + 1)
    return str(value)


class Columns:
    """The columns of a table's first record. Names match in any letter case, and with spaces for underscores.

    A name such as `a,b` stands for the texts of those columns, joined. `all_names` returns the columns of every
    record, since a JSON record may lack some.
    """

    def __init__(self, first: Record, all_names: Callable[[], Collection[str]] = tuple) -> None:
        self.first = first
        self.all_names = all_names

    def find(self, flag: str, given: str | None, *usual: str, taken: Iterable[str | None] = ()) -> str | None:
        """The column that the user named or, failing that, one with a usual name.

        Each of `usual` is a rank of names, separated by spaces. Two matches of the same rank are ambiguous.
        """
        taken = self.named(taken)
        names = [name for name in self.first.values if name not in taken]
        if given is not None:
            for read_names in (self.first.values.keys, self.all_names):
                known = read_names()
                if match(given, known) is not None or len(several_columns(given, known) or []) > given.count(","):
                    return match(given, known) or given
            raise self.unclear(f"there is no column {given!r}", flag)
        for rank in usual:
            matches = [name for name in names if _plain(name) in rank.split()]
            if len(matches) > 1:
                raise self.unclear(f"{' and '.join(map(repr, matches))} could each be the one meant", flag)
            if matches:
                return matches[0]
        return None

    def require(self, flag: str, given: str | None, *usual: str, beside: Sequence[str | None] = ()) -> str:
        """Like `find`. Where the columns `beside` it are known and only one is left, that is the one."""
        found = self.find(flag, given, *usual, taken=beside)
        left = self.others(beside)
        if found is None and any(beside) and len(left) == 1:
            return left[0]
        if found is None:
            raise self.unclear(f"cannot tell which column is the {flag[2:].removesuffix('-column')}", flag)
        return found

    def sole(self, flag: str, given: str | None, *usual: str) -> str:
        """Like `require`, for the input of a table that may have nothing else."""
        left = self.others([])
        if len(left) == 1 and not any(match(name, self.first.values) for name in (given or "").split(",")):
            return left[0]
        return self.require(flag, given, *usual)

    def named_pair(self, pairs: Iterable[tuple[str, str]]) -> tuple[str, str] | None:
        """The first of `pairs` of which both columns are here."""
        found = ((match(one, self.first.values), match(other, self.first.values)) for one, other in pairs)
        return next(((one, other) for one, other in found if one is not None and other is not None), None)

    def unclear(self, problem: str, flag: str) -> ToolkitError:
        listed = ", ".join(repr(name[:40]) for name in list(self.first.values)[:30])
        table = re.sub(r", (line|row|record) \d+$", "", self.first.where)
        headless = ", or give --no-header if those are data" if any(" " in name for name in self.first.values) else ""
        if all(map(str.isdigit, self.first.values)) and not self.first.word_lines:
            headless = ", or give --header if the first row names them"
        return ToolkitError(f"{table}: {problem}. The columns are {listed}. Name one with {flag}{headless}.")

    def present(self, *names: str) -> dict[str, str | None]:
        """Optional columns, which go by one name alone."""
        return {name: match(name, self.first.values) for name in names}

    def others(self, taken: Iterable[str | None]) -> list[str]:
        """The columns that are not `taken`, less ids and a CoNLL file's columns by number."""
        taken = self.named(taken)
        left = (name for name in self.first.values if name not in taken and _plain(name) not in INDEX_NAMES)
        return [name for name in left if not (self.first.word_lines and name.isdigit())]

    def named(self, taken: Iterable[str | None]) -> set[str]:
        """The columns that the names in `taken` stand for."""
        return {part for name in taken if name for part in several_columns(name, self.first.values) or [name]}


@dataclass(frozen=True)
class Row:
    """A record, with its columns under the names of their parts."""

    record: Record
    columns: Mapping[str, str]
    classes: Mapping[str, list[str]] = field(default_factory=dict)  # by part, where the data numbers its classes
    used: set[str] = field(default_factory=set)  # `get` adds each column that it reads.
    whole: Mapping[str, Any] = field(default_factory=dict)  # The record's values with the ignored columns too.

    def get(self, part: str) -> Any:
        """None where the record lacks it. A part that was not detected is looked up under its own name."""
        column = self.columns.get(part, part)
        values = self.record.values
        joined = None if column in values else several_columns(column, values)
        names = joined or [column if column in values else match(column, values) or column]
        self.used.update(names)
        return join_cells(values[name] for name in joined) if joined else values.get(names[0])

    def require(self, part: str) -> Any:
        value = self.get(part)
        if value is None:
            raise self.error(f"{self.columns.get(part, part)!r} is missing. Fill it in, or remove the row.")
        return value

    def text(self, part: str) -> str:
        """A cell as text, which is empty where there is none."""
        value = self.get(part)
        if isinstance(value, list | tuple | Mapping):
            raise self.error(f"{self.columns.get(part, part)!r} should be text, but is {str(value)[:60]}.")
        return as_text(value)

    def error(self, problem: str, word: int | None = None) -> ToolkitError:
        where = self.record.where
        lines = self.record.word_lines
        if word is not None and lines:
            where = f"{where.rpartition(', line ')[0]}, line {lines[word]}"
        return ToolkitError(f"{where}: {problem}")


def several_columns(name: str, columns: Collection[str]) -> list[str] | None:
    """The columns that `a,b` stands for. In JSON, a record may lack some."""
    if "," not in name or match(name, columns) is not None:
        return None
    return [found for found in (match(part, columns) for part in name.split(",")) if found is not None] or None


def join_cells(cells: Iterable[Any]) -> str:
    """With a blank line between them, and between the items of a list."""
    texts = (join_cells(cell) if isinstance(cell, list) else as_text(cell) for cell in cells)
    return "\n\n".join(text for text in texts if text.strip())


def as_text(value: Any) -> str:
    """Half of a surrogate pair, which JSON can hold and tokenizers cannot, becomes U+FFFD."""
    return "" if value is None else SURROGATE.sub("\ufffd", str(value))


def as_structure(value: Any) -> Any:
    """The list or object that a cell spells out as JSON or as pandas writes it; any other value as it is."""
    if not isinstance(value, str) or value.strip()[:1] + value.strip()[-1:] not in ("[]", "{}"):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        return _python_literal(value.strip())


def _python_literal(text: str) -> Any:
    # NumPy prints no commas between items, and Python would join such strings into one.
    strings = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
    separated = re.sub(
        rf"""({strings}|[\d}}.]|True|False)(\s+(?=['"\d{{TF-]))?""", lambda m: m[1] + ("," if m[2] else ""), text
    )
    try:
        return ast.literal_eval(separated)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def match(wanted: str, names: Iterable[str]) -> str | None:
    plain = _plain(wanted)
    alike = [name for name in names if _plain(name) == plain]
    return wanted if wanted in alike else next(iter(alike), None)


@lru_cache(1 << 17)
def _plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")
