"""One row of any format, in plain Python, with the place to name in a message."""

import datetime
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from toolkit.base.errors import ToolkitError

LONGEST_TEXT = 1 << 24  # characters in one cell, line or string: some thirty novels
DEEPEST_NESTING = 100
MOST_COLUMNS = 20_000
SURROGATE = re.compile("[\ud800-\udfff]")
MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "function_call", "reasoning_content", "weight"}

Row = tuple[str, Any]  # where it is, and its value as the format gives it


class Record(NamedTuple):
    values: dict[str, Any]  # by the file's own column names, less the spaces around them
    where: str  # such as "train.csv, line 14"
    word_lines: Sequence[int] = ()  # in a CoNLL file, the line of each word


def as_record(row: Row, events: Counter[str]) -> Record:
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
