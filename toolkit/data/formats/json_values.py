"""JSON lines, one array, or indented objects one after another, whatever the suffix says.

`json` parses every value. This only finds where each begins, since no parser tells a record's line, which errors name.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from toolkit.base.errors import ToolkitError, first_line
from toolkit.data.columns import DEEPEST_NESTING, RawRow
from toolkit.data.files import format_suffix, read_lines

LONGEST_VALUE = 1 << 28  # characters in one line, or in a file that is one value
WRAPPERS = ("data", "rows", "records", "examples", "items", "instances", "samples", "results", "dataset", "train")
TEXT_NAMES = ("text", "sentence", "prompt", "question", "instruction", "source")
MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "function_call", "reasoning_content", "weight"}
DECODER = json.JSONDecoder(strict=False)
SPACE = re.compile(r"\s*")


def holds_json(path: Path, encoding: str | None) -> bool:
    """Return whether a file whose suffix does not tell its format begins with a JSON object."""
    lines = (line for line in read_lines(path, encoding, 4096, Counter()) if line.strip())
    return bool(re.match(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:', "".join(islice(lines, 4))))


def json_rows(path: Path, encoding: str | None, events: Counter[str], key: str | None = None) -> Iterator[RawRow]:
    """Yield the file's records or, with `key`, those in that list of the file's only object."""
    rows = _values(path, read_lines(path, encoding, LONGEST_VALUE, events))
    first = list(islice(rows, 2))
    whole = first[0][1] if len(first) == 1 and isinstance(first[0][1], dict) else {}
    inside = whole.get(key) if key else _unwrapped(whole, path)
    if isinstance(inside, list):
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(inside, 1))
    elif key:
        raise ToolkitError(f"{path} is not a JSON object with a list under {key!r}.")
    else:
        yield from chain(first, rows)


def _values(path: Path, lines: Iterator[str]) -> Iterator[RawRow]:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for place, (number, line) in enumerate(filled):
        if not place and opens_long_value(line.strip(), path):
            yield from _long_values(path, _joined(path, chain(["\n" * (number - 1), line], lines)))
        elif len(line) >= LONGEST_VALUE:
            raise ToolkitError(f"{path}, line {number}: over {LONGEST_VALUE:,} characters. Split the record.")
        else:
            yield parsed(f"{path}, line {number}", line)


def parsed(where: str, line: str) -> RawRow:
    try:
        return where, DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        raise _invalid(where, error) from error


def opens_long_value(line: str, path: Path) -> bool:
    """Return whether a file's first line opens an array or an indented object, and is not a line of JSON lines."""
    if line.startswith("["):
        return not (line.endswith("]") and _is_one_record(line, 0))
    unfinished = line.startswith("{") and not line.endswith("}") and format_suffix(path) == ".json"
    return line == "{" or unfinished


def _is_one_record(text: str, start: int) -> bool:
    """Return whether the array at `start` is a row of token ids or a conversation, and not a list of records."""
    try:
        item, _ = DECODER.raw_decode(text, _skip_space(text, start + 1))
    except (ValueError, RecursionError):
        return False
    return isinstance(item, int) or _is_message(item)


def _is_message(value: Any) -> bool:
    """Return whether the value is a turn of a conversation, and not a row that has a `role` among its columns."""
    keys = set(value) if isinstance(value, dict) else set()
    return {"role"} < keys <= MESSAGE_KEYS or keys == {"from", "value"}


def _joined(path: Path, lines: Iterable[str]) -> str:
    pieces = []
    size = 0
    for line in lines:
        pieces.append(line)
        size += len(line)
        if size >= LONGEST_VALUE:
            raise ToolkitError(f"{path} is one JSON value of over {LONGEST_VALUE:,} characters. Save it as JSON lines.")
    return "".join(pieces)


def _long_values(path: Path, text: str) -> Iterator[RawRow]:
    """Yield the values in `text`. An array's items are decoded one by one, which gives the line of each."""
    line = 1
    counted = 0
    number = 0
    in_array = False
    at = _skip_space(text, 0)
    try:
        while at < len(text) or in_array:
            if text.startswith("]", at) and in_array:
                in_array = False
                at = _skip_space(text, at + 1)
            elif text.startswith("[", at) and not in_array and not _is_one_record(text, at):
                if number and text.startswith('"', _skip_space(text, at + 1)):
                    raise ToolkitError(f"{path} has several lists of texts. Make each an object with named fields.")
                in_array = True
                at = _skip_space(text, at + 1)
            else:
                breaks = text.count("\n", counted, at)
                line = line + breaks
                counted = at
                number = number + 1
                value, end = DECODER.raw_decode(text, at)
                yield f"{path}, line {line}" + (f", record {number}" if number > 1 and not breaks else ""), value
                at = _skip_space(text, end)
                if in_array and text.startswith(",", at):
                    at = _skip_space(text, at + 1)
                elif in_array and not text.startswith("]", at):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
    except (ValueError, RecursionError) as error:
        raise _invalid(f"{path}, line {getattr(error, 'lineno', line)}", error) from error


def _skip_space(text: str, at: int) -> int:
    return SPACE.match(text, at).end()  # type: ignore[union-attr]


def _invalid(where: str, error: BaseException) -> ToolkitError:
    too_deep = isinstance(error, RecursionError)
    reason = f"nested more than {DEEPEST_NESTING} levels deep" if too_deep else getattr(error, "msg", first_line(error))
    return ToolkitError(f"{where}: not valid JSON ({reason}). Fix or remove it.")


def _unwrapped(whole: dict[str, Any], path: Path) -> list[Any] | None:
    """Return the rows inside a file's only object, or None if that object may be a record itself."""
    values = list(whole.values())
    columns: Any = whole.get("columns")
    cells: Any = whole.get("data")
    texts = [value for name, value in whole.items() if name.strip().lower() in TEXT_NAMES]
    lists = [name for name, value in whole.items() if _all(value, dict) and not {"role", "from"} & value[0].keys()]

    if _all(columns, str | int) and _all(cells, list) and set(map(len, cells)) == {len(columns)}:
        return [dict(zip(columns, row, strict=True)) for row in cells]  # pandas: orient="split"
    if _all(values, dict) and all(map(str.isdigit, whole)):  # orient="index"
        return values
    if _all(values, dict) and all(v.keys() == values[0].keys() for v in values) and all(map(str.isdigit, values[0])):
        return [{name: column[index] for name, column in whole.items()} for index in values[0]]  # pandas' default
    if texts and _all(texts[0], str) and _all(values, list) and len(set(map(len, values))) == 1:
        return [dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True)]
    if any(isinstance(whole.get(name), str) for name in TEXT_NAMES[:-1]):
        return None
    wrappers = [name for name in lists if name.lower() in WRAPPERS] or (lists if len(lists) == len(whole) else [])
    # A list with other fields, such as the authors, describes the data. One that shares a field may be more of it.
    alike = [name for name in lists if wrappers and whole[name][0].keys() & whole[wrappers[0]][0].keys()]
    if len(alike) > 1 or len(wrappers) > 1:
        raise ToolkitError(f"{path} has rows under each of {lists}. Name the list to read, as in {path}@{lists[0]}.")
    return whole[wrappers[0]] if wrappers else None


def _all(items: Any, kind: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, kind) for item in items)
