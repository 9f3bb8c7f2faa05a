"""Records in plain Python, and which of their columns plays which part."""

import ast
import datetime
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from toolkit.base.errors import ToolkitError
from toolkit.data.media import Stored

DEEPEST_NESTING = 100
MOST_COLUMNS = 20_000
SURROGATE = re.compile("[\ud800-\udfff]")
ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\d}.]|True|False)(\s+(?=['"\d{TF-]))?""")
INDEX_NAMES = ("id", "idx", "index", "row", "uid", "")

Entry = tuple[str, Any]  # A reader yields the place of a value, and the value as its format gives it.


class Record(NamedTuple):
    """The cells of one item by column name, and `where` it is, such as "train.csv, line 14".

    A sentence from a CoNLL file also has the line of each word in `word_lines`.
    """

    values: dict[str, Any]
    where: str
    word_lines: Sequence[int] = ()


def as_record(entry: Entry, *, files: bool = False) -> Record:
    """Return the entry as a record. A bare string is named `text`, a conversation `messages`, and ids `input_ids`."""
    where, value = entry
    value = to_python(value, where, files=files)
    if isinstance(value, dict):
        check_width(len(value), where)
        values = {name.strip("\ufeff").strip(): item for name, item in value.items()}
        if len(values) < len(value):
            raise ToolkitError(f"{where}: two of the names {list(value)} differ only in spaces. Rename one.")
        return Record(values, where)
    if isinstance(value, str):
        return Record({"text": value}, where)
    if isinstance(value, list) and value:
        types = [type(item) for item in value]
        if types == [str, dict] and "entities" in value[1]:  # This is spaCy's training data.
            return Record({"text": value[0], **value[1]}, where)
        if all(isinstance(item, dict) and ("role" in item or "from" in item) for item in value):
            return Record({"messages": value}, where)
        if set(types) == {int}:
            return Record({"input_ids": value}, where)
    raise ToolkitError(f"{where}: expected a record with named fields, but found {str(value)[:60]}. Fix or remove it.")


def check_width(columns: int, where: object) -> None:
    if columns > MOST_COLUMNS:
        raise ToolkitError(f"{where}: {columns:,} columns, but the limit is {MOST_COLUMNS:,}. Remove the unused ones.")


def to_python(value: Any, where: str, depth: int = 0, *, files: bool = False) -> Any:
    """Convert the value to JSON's types. NaN and other missing values become None, and dates become text.

    With `files`, a cell of `bytes` and a `path`, as on the Hub, becomes `Stored`.
    """
    if isinstance(value, str):
        return as_text(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float | Decimal):
        return float(value) if value == value else None
    if depth >= DEEPEST_NESTING:
        raise ToolkitError(f"{where}: nested more than {DEEPEST_NESTING} levels deep. Flatten or remove it.")
    if isinstance(value, Mapping):
        if files and isinstance(value.get("bytes"), bytes) and value.keys() <= {"bytes", "path"}:
            return Stored.of(value["bytes"], value.get("path"))
        return {str(name): to_python(item, where, depth + 1, files=files) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)
        return items if set(map(type, items)) <= {int} else [to_python(i, where, depth + 1, files=files) for i in items]
    if type(value).__name__ in ("NAType", "NaTType"):  # These are pandas' missing values.
        return None
    if isinstance(value, datetime.date | datetime.time):
        return str(value).removesuffix(" 00:00:00")  # A spreadsheet stores a day as its midnight.
    if isinstance(value, bytes):
        return as_text(value.decode(errors="surrogateescape"))
    if hasattr(value, "getbands"):  # This is a Pillow image.
        return Stored.of_image(value)
    if hasattr(value, "tolist"):  # This covers arrays, tensors and their scalars.
        return to_python(value.tolist(), where, depth + 1, files=files)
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
        """Return the column that the user named or, failing that, a column with a usual name.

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
        """Like `find`, but fall back on the only column that is left `beside` the known ones, or else raise."""
        found = self.find(flag, given, *usual, taken=beside)
        left = self.others(beside)
        if found is None and any(beside) and len(left) == 1:
            return left[0]
        if found is None:
            raise self.unclear(f"cannot tell which column is the {flag[2:].removesuffix('-column')}", flag)
        return found

    def sole(self, flag: str, given: str | None, *usual: str) -> str:
        """Like `require`, but accept the only column of a table that has just one, whatever its name."""
        left = self.others([])
        if len(left) == 1 and not any(match(name, self.first.values) for name in (given or "").split(",")):
            return left[0]
        return self.require(flag, given, *usual)

    def named_pair(self, pairs: Iterable[tuple[str, str]]) -> tuple[str, str] | None:
        """Return the first of `pairs` whose two columns are both present."""
        found = ((match(one, self.first.values), match(other, self.first.values)) for one, other in pairs)
        return next(((one, other) for one, other in found if one is not None and other is not None), None)

    def unclear(self, problem: str, flag: str) -> ToolkitError:
        """Return an error that states the problem, lists the columns, and says to name one with `flag`."""
        names = self.first.values
        table = re.sub(r", (line|row|record) \d+$", "", self.first.where)
        return ToolkitError(f"{table}: {problem}. The columns are {listed(names)}. Name one with {flag}.")

    def present(self, *names: str) -> dict[str, str | None]:
        """Return the column that matches each of the optional `names`, or None."""
        return {name: match(name, self.first.values) for name in names}

    def others(self, taken: Iterable[str | None]) -> list[str]:
        """Return the columns that are not `taken`, without ids and without a CoNLL file's numbered columns."""
        taken = self.named(taken)
        left = (name for name in self.first.values if name not in taken and _plain(name) not in INDEX_NAMES)
        return [name for name in left if not (self.first.word_lines and name.isdigit())]

    def named(self, taken: Iterable[str | None]) -> set[str]:
        """Return the columns that the names in `taken` stand for."""
        return {part for name in taken if name for part in several_columns(name, self.first.values) or [name]}


@dataclass(frozen=True)
class Row:
    """A record as an encoder reads it. `columns` gives the column of each part, such as "text" or "label".

    `classes` has the class names of each part whose column declares them, and `whole` has the record's values with
    the ignored columns too. `get` adds each column that it reads to `used`.
    """

    record: Record
    columns: Mapping[str, str]
    classes: Mapping[str, list[str]] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    whole: Mapping[str, Any] = field(default_factory=dict)

    def get(self, part: str) -> Any:
        """Return the part's value, or None. A part that was not detected is looked up under its own name."""
        column = self.columns.get(part, part)
        values = self.record.values
        if column not in values:
            if joined := several_columns(column, values):
                self.used.update(joined)
                return join_cells(values[name] for name in joined)
            column = match(column, values) or column
        self.used.add(column)
        return values.get(column)

    def require(self, part: str) -> Any:
        value = self.get(part)
        if value is None:
            raise self.error(f"{self.columns.get(part, part)!r} is missing. Fill it in, or remove the row.")
        return value

    def text(self, part: str) -> str:
        """Return the part's value as text, which is empty if the value is missing."""
        value = self.get(part)
        if isinstance(value, list | tuple | Mapping):
            raise self.error(f"{self.columns.get(part, part)!r} should be text, but is {str(value)[:60]}.")
        return as_text(value)

    def error(self, problem: str, word: int | None = None) -> ToolkitError:
        """Return an error that names the record's place or, in a CoNLL file, the line of the given word."""
        where = self.record.where
        lines = self.record.word_lines
        if word is not None and lines:
            where = f"{where.rpartition(', line ')[0]}, line {lines[word]}"
        return ToolkitError(f"{where}: {problem}")


def listed(names: Collection[str]) -> str:
    """Return the first names or values, quoted, for a message."""
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) + ", ..." * (len(names) > 20)


def several_columns(name: str, columns: Collection[str]) -> list[str] | None:
    """Return the columns that a name such as `a,b` stands for, or None. A JSON record may lack some of them."""
    if "," not in name or match(name, columns) is not None:
        return None
    return [found for found in (match(part, columns) for part in name.split(",")) if found is not None] or None


def join_cells(cells: Iterable[Any]) -> str:
    """Join the cells, and the items of a list, with a blank line between them."""
    texts = (join_cells(cell) if isinstance(cell, list) else as_text(cell) for cell in cells)
    return "\n\n".join(text for text in texts if text.strip())


def as_text(value: Any) -> str:
    """Return the value as text. Half of a surrogate pair, which tokenizers refuse, becomes U+FFFD."""
    text = "" if value is None else str(value)
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def as_structure(value: Any) -> Any:
    """Return the list or object that a cell spells out as JSON or as pandas writes it, or else the cell itself."""
    if not isinstance(value, str) or value.strip()[:1] + value.strip()[-1:] not in ("[]", "{}"):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        # NumPy prints no commas between items, and Python would join such strings into one.
        text = ITEM.sub(lambda found: found[1] + ("," if found[2] else ""), value.strip())
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value.strip()


def match(wanted: str, names: Iterable[str]) -> str | None:
    """Return the name that equals `wanted` or, failing that, differs only in case, spaces, hyphens and underscores."""
    plain = _plain(wanted)
    alike = [name for name in names if _plain(name) == plain]
    return wanted if wanted in alike else next(iter(alike), None)


@lru_cache(1 << 17)
def _plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")
