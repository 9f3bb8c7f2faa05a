"""The readers of plain text, JSON, Parquet, `datasets` and Python objects.

Each reader yields entries. `columns.as_record` makes a record of an entry.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from toolkit.base.errors import ToolkitError, first_line
from toolkit.data.columns import MOST_COLUMNS, Entry, check_width
from toolkit.data.files import line_chunks, open_seekable, read_lines

LONGEST_DOCUMENT = 1_000_000  # These three limits are in characters.
LONGEST_TEXT_LINE = 1 << 30
LONGEST_JSON = 1 << 28
WRAPPERS = ("data", "rows", "records", "examples", "items", "instances", "samples", "results", "dataset", "train")
TEXT_NAMES = ("text", "sentence", "prompt", "question", "instruction")
MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "function_call", "reasoning_content", "weight"}
DECODER = json.JSONDecoder(strict=False)
NOT_SPACE = re.compile(r"\S")
ROWS_PER_BATCH = 256
MEDIA = ("Image", "Audio", "Video", "Pdf")


def _numbered(values: Iterable[Any], name: object, unit: str = "row", start: int = 1) -> Iterator[Entry]:
    return ((f"{name}, {unit} {number}", value) for number, value in enumerate(values, start))


# Plain text


def read_documents(path: Path, encoding: str | None) -> Iterator[Entry]:
    """Yield the file's text, cut at line ends into documents of at most `LONGEST_DOCUMENT` characters."""
    lines: list[str] = []
    size = 0
    unbroken = 0
    for line in line_chunks(path, encoding, LONGEST_DOCUMENT):
        unbroken = 0 if line.endswith("\n") else unbroken + len(line)
        if unbroken > LONGEST_TEXT_LINE:
            raise ToolkitError(f"{path} has a line of over {LONGEST_TEXT_LINE:,} characters. Split or remove the line.")
        if size + len(line) > LONGEST_DOCUMENT:
            yield str(path), "".join(lines)
            lines = []
            size = 0
        lines.append(line)
        size += len(line)
    yield str(path), "".join(lines)


def read_texts(path: Path, encoding: str | None) -> Iterator[Entry]:
    """Yield every line as a text, blank lines too, so that predictions line up with the file."""
    return _numbered(_bare_lines(path, encoding), path, "line")


def read_aligned(source: Path, target: Path, encoding: str | None) -> Iterator[Entry]:
    """Yield the lines of two aligned files in pairs, after checking that the files are equally long."""
    filled = [bytes(bool(line.strip()) for line in _bare_lines(path, encoding)) for path in (source, target)]
    sources, targets = map(len, filled)
    if sources != targets and filled[0].rfind(1) != filled[1].rfind(1):  # Only blank lines at the end may differ.
        raise ToolkitError(
            f"{source} has {sources:,} lines, but {target} has {targets:,}. Aligned files must have the same number"
            " of lines. Find where they get out of step."
        )
    pairs = zip_longest(_bare_lines(source, encoding), _bare_lines(target, encoding), fillvalue="")
    for where, (left, right) in _numbered(pairs, f"{source} and {target}", "line"):
        if left.strip() or right.strip():
            yield where, {"source": left, "target": right}


def has_tabs(path: Path, encoding: str | None) -> bool:
    """Return whether each of the file's first lines has a tab, as in a table."""
    return all("\t" in line for line in islice(filter(str.strip, _bare_lines(path, encoding)), 100))


def _bare_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield lines without their ends. A stray carriage return is text, unless the file has no other line ends."""
    has_line_feed = next(line_chunks(path, encoding, LONGEST_DOCUMENT, "\n"), "").endswith("\n")
    return (line.rstrip("\r\n") for line in read_lines(path, encoding, newline="\n" if has_line_feed else None))


# JSON


def holds_json(path: Path, encoding: str | None) -> bool:
    """Return whether a file whose suffix does not tell its format begins with a JSON object."""
    lines = filter(str.strip, line_chunks(path, encoding, 4096))
    return bool(re.match(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:', "".join(islice(lines, 4))))


def read_json(path: Path, encoding: str | None, key: str | None) -> Iterator[Entry]:
    """Yield the file's values or, if it has only one, the records inside it. `key` names a list in that object."""
    entries = _json_values(path, encoding)
    first = list(islice(entries, 2))
    whole = first[0][1] if len(first) == 1 else None
    if key is None:
        records = _records_inside(whole, path)
    elif isinstance(whole, dict) and isinstance(whole.get(key), list):
        records = whole[key]
    else:
        raise ToolkitError(f"{path} is not a JSON object with a list under {key!r}.")
    yield from chain(first, entries) if records is None else _numbered(records, path, "record")


def parse_json(where: str, text: str) -> Entry:
    try:
        return where, DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise _invalid_json(where, error) from error


def starts_long_value(line: str) -> bool:
    """Return whether the line is the beginning of a JSON value that goes on in the next line."""
    try:
        DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        return getattr(error, "pos", 0) == len(line)
    return False


def _json_values(path: Path, encoding: str | None) -> Iterator[Entry]:
    first = list(islice(filter(str.strip, read_lines(path, encoding, LONGEST_JSON)), 2))
    lines = read_lines(path, encoding, LONGEST_JSON)
    if len(first) == 2 and starts_long_value(first[0]):
        return _long_values(path, lines)
    return (parse_json(where, line) for where, line in _numbered(lines, path, "line") if line.strip())


def _long_values(path: Path, lines: Iterator[str]) -> Iterator[Entry]:
    """Yield the values of a file in which a value spans lines. The file is held whole."""
    held = []
    size = 0
    for line in lines:
        held.append(line)
        size += len(line)
        if size > LONGEST_JSON:
            raise ToolkitError(
                f"{path} has over {LONGEST_JSON:,} characters, and its first value does not end on the line where it "
                "begins. Save it as JSON lines."
            )
    text = "".join(held)
    del held
    number = 1
    start = end = 0
    while found := NOT_SPACE.search(text, end):
        number += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _invalid_json(f"{path}, line {getattr(error, 'lineno', number)}", error) from error
        yield f"{path}, line {number}", value


def _invalid_json(where: str, error: BaseException) -> ToolkitError:
    return ToolkitError(f"{where}: not valid JSON ({getattr(error, 'msg', first_line(error))}). Fix or remove it.")


def _records_inside(whole: Any, path: Path) -> list[Any] | None:
    """Return the records inside a file's only value, or None if that value may be a record itself."""
    if isinstance(whole, list):
        is_record = whole and (isinstance(whole[0], int) or _is_message(whole[0]))
        return None if is_record else whole
    if not isinstance(whole, dict):
        return None
    if records := _pandas_records(whole):
        return records
    if any(isinstance(whole.get(name), str) for name in TEXT_NAMES):
        return None
    lists = [name for name, value in whole.items() if _all(value, dict) and not {"role", "from"} & value[0].keys()]
    wrappers = [name for name in lists if name.lower() in WRAPPERS] or (lists if len(lists) == len(whole) else [])
    if not wrappers:
        return None
    records = whole[wrappers[0]]
    # A list with other fields, such as the authors, describes the data. One that shares a field may be more of it.
    alike = [name for name in lists if whole[name][0].keys() & records[0].keys()]
    if len(alike) > 1 or len(wrappers) > 1:
        raise ToolkitError(f"{path} has rows under each of {lists}. Name the list to read, as in {path}@{lists[0]}.")
    return records


def _pandas_records(whole: dict[str, Any]) -> list[Any] | None:
    """Return the records of an object in pandas' `split`, `index`, `columns` or `list` layout, in that order."""
    values = list(whole.values())
    columns: Any = whole.get("columns")
    cells: Any = whole.get("data")
    if _all(columns, str | int) and _all(cells, list) and set(map(len, cells)) == {len(columns)}:
        return [dict(zip(columns, row, strict=True)) for row in cells]
    if _all(values, dict) and all(map(str.isdigit, whole)):
        return values
    if _all(values, dict) and all(v.keys() == values[0].keys() for v in values) and all(map(str.isdigit, values[0])):
        return [{name: column[index] for name, column in whole.items()} for index in values[0]]
    texts = [value for name, value in whole.items() if name.strip().lower() in (*TEXT_NAMES, "source")]
    if texts and _all(texts[0], str) and _all(values, list) and len(set(map(len, values))) == 1:
        return list(_by_row(whole))
    return None


def _is_message(value: Any) -> bool:
    """Return whether the value is a turn of a conversation, and not a record that has a `role` among its columns."""
    keys = set(value) if isinstance(value, dict) else set()
    return {"role"} < keys <= MESSAGE_KEYS or keys == {"from", "value"}


def _all(items: Any, kind: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, kind) for item in items)


# Data that is stored by column, or given from Python


def is_dataset(data: Any) -> bool:
    """Return whether this is a `Dataset` or an `IterableDataset`, without importing `datasets`."""
    return hasattr(type(data), "select_columns")


def is_stream(data: Any) -> bool:
    return is_dataset(data) and hasattr(type(data), "num_shards")


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    with open_seekable(path) as stream:
        try:
            file = pq.ParquetFile(stream, thrift_container_size_limit=5 * MOST_COLUMNS)  # This bounds the footer.
            check_width(file.metadata.num_columns, path)
            yield file
        except (pa.ArrowException, OSError) as error:
            reason = f"over the limit of {MOST_COLUMNS:,} columns." if "size limit" in str(error) else first_line(error)
            raise ToolkitError(f"{path} is not a readable Parquet file: {reason}") from error


def read_parquet(path: Path, group: int | None = None) -> Iterator[Entry]:
    """Yield the rows of the file, or of one of its row groups."""
    with open_parquet(path) as file:
        columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        batches = file.iter_batches(ROWS_PER_BATCH, None if group is None else [group], columns)
        before = sum(file.metadata.row_group(earlier).num_rows for earlier in range(group or 0))
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from _from_arrow(_numbered(rows, path, start=before + 1), _parquet_classes(file))


def read_dataset(dataset: Any, name: str, before: int = 0, *, files: bool = False) -> Iterator[Entry]:
    """Yield the rows of a `Dataset`, numbered from `before` + 1. Columns of media are read only as `files`."""
    columns = [column for column, kind in dataset.features.items() if files or type(kind).__name__ not in MEDIA]
    own = dataset.with_format(None).select_columns(columns)
    _leave_undecoded(own.info.features)
    rows = chain.from_iterable(map(_by_row, own.iter(ROWS_PER_BATCH)))
    return _from_arrow(_numbered(rows, name, start=before + 1), class_names(dataset))


def _leave_undecoded(feature: Any) -> None:
    if type(feature).__name__ in MEDIA:
        feature.decode = False
    for part in feature.values() if isinstance(feature, Mapping) else [getattr(feature, "feature", None)]:
        if part is not None:
            _leave_undecoded(part)


def read_shard(stream: Any, name: str, shard: int) -> Iterator[Entry]:
    """Yield the rows of one shard of an `IterableDataset`."""
    part = stream.shard(stream.num_shards, shard).with_format(None)
    try:
        rows = part.decode(False) if part.features else part
        yield from _from_arrow(_numbered(rows, f"{name}, shard {shard}"), class_names(stream))
    except Exception as error:  # The Hub client and the format readers raise many kinds.
        raise ToolkitError(f"Could not read shard {shard} of {name}: {first_line(error)}") from error


def read_memory(data: Any, name: str) -> Iterator[Entry]:
    """Yield the rows of a DataFrame, a dict of columns or a list."""
    if hasattr(data, "itertuples"):
        names = list(data.columns)
        if not data.columns.is_unique:
            raise ToolkitError(f"{name} has two columns named {max(names, key=names.count)!r}. Rename one.")
        rows = (
            # A list that pandas has read from Arrow is an array.
            [_without_nulls(cell) if isinstance(cell, np.ndarray) else cell for cell in row]
            for row in data.itertuples(index=False, name=None)
        )
        return _numbered((dict(zip(names, row, strict=True)) for row in rows), name)
    if isinstance(data, Mapping) and any(isinstance(column, str) for column in data.values()):
        raise ToolkitError(f"{name} must hold columns of equal length. Or give a list with a dict for each row.")
    return _numbered(_by_row(data) if isinstance(data, Mapping) else data, name)


def _by_row(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))


def class_names(data: Any) -> dict[str, list[str]]:
    """Return, by column, the classes that a data set or Parquet file declares, in the order of their ids."""
    if isinstance(data, Path) and data.suffix.lower() == ".parquet":
        with open_parquet(data) as file:
            return _parquet_classes(file)
    return _classes(data.features) if is_dataset(data) and data.features else {}


def _parquet_classes(file: pq.ParquetFile) -> dict[str, list[str]]:
    if b"ClassLabel" not in (file.schema_arrow.metadata or {}).get(b"huggingface", b""):
        return {}
    from datasets import Features  # This import is slow.

    return _classes(Features.from_arrow_schema(file.schema_arrow))


def _classes(features: Mapping[str, Any]) -> dict[str, list[str]]:
    found = {}
    for column, feature in features.items():
        while isinstance(feature, list) or hasattr(feature, "feature"):
            feature = feature[0] if isinstance(feature, list) else feature.feature
        if getattr(feature, "names", None):
            found[column] = feature.names
    return found


def _from_arrow(entries: Iterator[Entry], classes: Mapping[str, list[str]]) -> Iterator[Entry]:
    for where, row in entries:
        row |= {column: _class_name(row[column], names, where) for column, names in classes.items() if column in row}
        yield where, {column: _without_nulls(value) for column, value in row.items()}


def _class_name(label: Any, names: list[str], where: str) -> Any:
    if isinstance(label, list):
        return [_class_name(item, names, where) for item in label]
    if label is None or label < 0:  # A test split withholds its labels in this way.
        return None
    if label >= len(names):
        raise ToolkitError(f"{where}: class number {label}, but only {len(names)} classes have names. Fix the row.")
    return names[label]


def _without_nulls(value: Any) -> Any:
    """Remove the nulls with which Arrow gives every object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim)
    if is_list and not (len(value) and isinstance(value[0], str | int | float)):
        return [_without_nulls(item) for item in value]
    return value
