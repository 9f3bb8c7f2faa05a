"""Rows stored by column: Parquet files, and `datasets` data sets."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from toolkit.base.errors import ToolkitError, first_line
from toolkit.data.compression import open_seekable
from toolkit.data.records import Row, check_width

ROWS_PER_BATCH = 256

Choose = Callable[[list[Any], list[str], str], list[str]]  # (first row if any, all columns, where) -> those to read


def is_dataset(source: Any) -> bool:
    return hasattr(type(source), "select_columns")


def is_stream(source: Any) -> bool:
    """Whether it is an `IterableDataset` of `datasets`."""
    return is_dataset(source) and hasattr(type(source), "num_shards")


def row_groups(path: Path) -> int:
    try:
        return pq.read_metadata(path).num_row_groups
    except (pa.ArrowException, OSError) as error:
        raise ToolkitError(f"{path} is not a readable Parquet file: {first_line(error)}") from error


def parquet_rows(path: Path, choose: Choose | None, group: int | None = None) -> Iterator[Row]:
    """The rows of the file, or of one of its row groups."""
    groups = None if group is None else [group]
    try:
        with open_seekable(path) as stream:
            file = pq.ParquetFile(stream)
            check_width(file.metadata.num_columns, path)
            columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            if choose:
                first: list[Any] = next((batch.to_pylist() for batch in file.iter_batches(1, groups)), [])
                columns = choose(first, columns, str(path))
            rows = chain.from_iterable(
                batch.to_pylist() for batch in file.iter_batches(ROWS_PER_BATCH, groups, columns)
            )
            before = sum(file.metadata.row_group(earlier).num_rows for earlier in range(group or 0))
            yield from _numbered(rows, str(path), _saved_features(file.schema_arrow, columns), before)
    except (pa.ArrowException, OSError) as error:
        raise ToolkitError(f"{path} is not a readable Parquet file: {first_line(error)}") from error


def stream_rows(stream: Any, name: str, shard: int) -> Iterator[Row]:
    """The rows of one shard of an `IterableDataset`."""
    part = stream.shard(stream.num_shards, shard).with_format(None)
    try:
        yield from _numbered(part.decode(False) if part.features else part, f"{name}, shard {shard}", {})
    except Exception as error:  # the Hub client and the format readers raise many kinds
        raise ToolkitError(f"Could not read shard {shard} of {name}: {first_line(error)}") from error


def dataset_rows(
    dataset: Any, name: str, events: Counter[str], choose: Choose | None, before: int = 0
) -> Iterator[Row]:
    dataset = dataset.with_format(None)
    if choose:
        columns = choose(dataset.select(range(min(1, len(dataset)))).to_list(), dataset.column_names, name)
    else:
        media = [n for n, kind in dataset.features.items() if type(kind).__name__ in ("Image", "Audio", "Video", "Pdf")]
        events.update(f"columns of media left out ({column!r})" for column in media)
        columns = [column for column in dataset.column_names if column not in media]
    dataset = dataset.select_columns(columns)
    batches = (zip(*(batch[column] for column in columns), strict=True) for batch in dataset.iter(ROWS_PER_BATCH))
    rows = (dict(zip(columns, cells, strict=True)) for cells in chain.from_iterable(batches))
    return _numbered(rows, name, dataset.features, before)


def class_names(source: Any) -> dict[str, list[str]]:
    """By column, the classes that a data set or Parquet file declares, in the order of their ids."""
    features = source.features if is_dataset(source) else {}
    if isinstance(source, Path) and source.suffix.lower() == ".parquet":
        with suppress(pa.ArrowException, OSError):  # reading its rows says what is wrong
            schema = pq.read_schema(source)
            features = _saved_features(schema, schema.names)
    return _classes_by_column(features)


def _classes_by_column(features: Mapping[str, Any]) -> dict[str, list[str]]:
    found = {column: _class_names(feature) for column, feature in features.items()}
    return {column: names for column, names in found.items() if names}


def _saved_features(schema: pa.Schema, columns: list[str]) -> dict[str, Any]:
    """A file that `datasets` wrote carries its class names."""
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    from datasets import Features  # slow to import

    return {name: feature for name, feature in Features.from_arrow_schema(schema).items() if name in columns}


def _numbered(rows: Iterable[dict[str, Any]], name: str, features: Mapping[str, Any], before: int = 0) -> Iterator[Row]:
    classes = _classes_by_column(features)
    for number, row in enumerate(rows, before + 1):
        where = f"{name}, row {number}"
        for column, names in classes.items():
            row[column] = _named(row[column], names, where)
        yield where, {column: without_padding_fields(value) for column, value in row.items()}


def without_padding_fields(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_padding_fields(item) for key, item in value.items() if item is not None}
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim)
    if is_list and not (len(value) and isinstance(value[0], str | int | float)):
        return [without_padding_fields(item) for item in value]
    return value


def _class_names(feature: Any) -> list[str] | None:
    """Of a `ClassLabel`, or of lists of them."""
    while isinstance(feature, list) or hasattr(feature, "feature"):
        feature = feature[0] if isinstance(feature, list) else feature.feature
    return getattr(feature, "names", None)


def _named(label: Any, names: list[str], where: str) -> Any:
    if isinstance(label, list):
        return [_named(item, names, where) for item in label]
    if label is None or label < 0:  # how a test split withholds its labels
        return None
    if label >= len(names):
        raise ToolkitError(f"{where}: class number {label}, but only {len(names)} classes have names. Fix it.")
    return names[label]
