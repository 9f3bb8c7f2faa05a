"""Rows that are stored by column or given from Python: Parquet files, data sets, DataFrames and lists."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from toolkit.base.errors import ToolkitError, first_line
from toolkit.data.columns import MOST_COLUMNS, RawRow, check_width, to_python
from toolkit.data.files import open_seekable

ROWS_PER_BATCH = 256
MEDIA = ("Image", "Audio", "Video", "Pdf")


def is_dataset(source: Any) -> bool:
    return hasattr(type(source), "select_columns")


def is_stream(source: Any) -> bool:
    """Return whether the source is an `IterableDataset` of `datasets`."""
    return is_dataset(source) and hasattr(type(source), "num_shards")


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    with open_seekable(path) as stream:
        try:
            file = pq.ParquetFile(stream, thrift_container_size_limit=5 * MOST_COLUMNS)  # bounds the footer
            check_width(file.metadata.num_columns, path)
            yield file
        except (pa.ArrowException, OSError) as error:
            reason = f"over the limit of {MOST_COLUMNS:,} columns." if "size limit" in str(error) else first_line(error)
            raise ToolkitError(f"{path} is not a readable Parquet file: {reason}") from error


def parquet_rows(path: Path, group: int | None = None) -> Iterator[RawRow]:
    """Yield the rows of the file, or of one of its row groups."""
    groups = None if group is None else [group]
    with open_parquet(path) as file:
        columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(ROWS_PER_BATCH, groups, columns))
        before = sum(file.metadata.row_group(earlier).num_rows for earlier in range(group or 0))
        yield from _numbered(rows, str(path), _saved_classes(file.schema_arrow), before)


def stream_rows(stream: Any, name: str, shard: int) -> Iterator[RawRow]:
    """Yield the rows of one shard of an `IterableDataset`."""
    part = stream.shard(stream.num_shards, shard).with_format(None)
    try:
        yield from _numbered(part.decode(False) if part.features else part, f"{name}, shard {shard}", {})
    except Exception as error:  # the Hub client and the format readers raise many kinds
        raise ToolkitError(f"Could not read shard {shard} of {name}: {first_line(error)}") from error


def dataset_rows(dataset: Any, name: str, before: int = 0) -> Iterator[RawRow]:
    """Yield the rows of a `Dataset` without its columns of media, and number them from `before` + 1."""
    columns = [column for column, kind in dataset.features.items() if type(kind).__name__ not in MEDIA]
    batches = dataset.with_format(None).select_columns(columns).iter(ROWS_PER_BATCH)
    rows = (dict(zip(batch, cells, strict=True)) for batch in batches for cells in zip(*batch.values(), strict=True))
    return _numbered(rows, name, _classes(dataset.features), before)


def memory_rows(source: Any, name: str, events: Counter[str]) -> Iterator[RawRow]:
    """Yield the rows of a DataFrame, a dict of columns or a list."""
    rows: Iterable[Any] = source
    if hasattr(source, "itertuples"):
        names = list(source.columns)
        if not source.columns.is_unique:
            raise ToolkitError(f"{name} has two columns named {max(names, key=names.count)!r}. Rename one.")
        rows = (dict(zip(names, map(_cell, row), strict=True)) for row in source.itertuples(index=False, name=None))
    elif isinstance(source, Mapping):
        columns = list(source.values())
        if any(isinstance(c, str) or not hasattr(c, "__len__") or len(c) != len(columns[0]) for c in columns):
            raise ToolkitError(f"{name} must hold columns of equal length. Or give a list with a dict for each row.")
        rows = (dict(zip(source, row, strict=True)) for row in zip(*columns, strict=True))
    for number, row in enumerate(rows, 1):
        where = f"{name}, row {number}"
        yield where, to_python(row, where, events)


def _cell(value: Any) -> Any:
    """A list that pandas has read from Arrow is an array."""
    return _without_nulls(value) if isinstance(value, np.ndarray) else value


def class_names(source: Any) -> dict[str, list[str]]:
    """Return, by column, the classes that a data set or Parquet file declares, in the order of their ids."""
    if isinstance(source, Path) and source.suffix.lower() == ".parquet":
        with open_parquet(source) as file:
            return _saved_classes(file.schema_arrow)
    return _classes((is_dataset(source) and source.features) or {})  # A stream's features may be unknown.


def _classes(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the names of each column of `ClassLabel`, or of lists of them."""
    found = {}
    for column, feature in features.items():
        while isinstance(feature, list) or hasattr(feature, "feature"):
            feature = feature[0] if isinstance(feature, list) else feature.feature
        if getattr(feature, "names", None):
            found[column] = feature.names
    return found


def _saved_classes(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names that `datasets` saved in a Parquet file."""
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    from datasets import Features  # slow to import

    return _classes(Features.from_arrow_schema(schema))


def _numbered(
    rows: Iterable[dict[str, Any]], name: str, classes: Mapping[str, Any], before: int = 0
) -> Iterator[RawRow]:
    for number, row in enumerate(rows, before + 1):
        where = f"{name}, row {number}"
        row |= {column: _named(row[column], names, where) for column, names in classes.items() if column in row}
        yield where, {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Remove the nulls with which Arrow gives every object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim)
    if is_list and not (len(value) and isinstance(value[0], str | int | float)):
        return [_without_nulls(item) for item in value]
    return value


def _named(label: Any, names: list[str], where: str) -> Any:
    if isinstance(label, list):
        return [_named(item, names, where) for item in label]
    if label is None or label < 0:  # how a test split withholds its labels
        return None
    if label >= len(names):
        raise ToolkitError(f"{where}: class number {label}, but only {len(names)} classes have names. Fix it.")
    return names[label]
