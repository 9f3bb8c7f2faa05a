"""Picks the reader for a source, and reads the rows that are given from Python."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.base.errors import ToolkitError
from toolkit.data.compression import format_suffix
from toolkit.data.formats.arrow import Choose, dataset_rows, is_dataset, parquet_rows, without_padding_fields
from toolkit.data.formats.delimited import delimited_rows
from toolkit.data.formats.header import DETECTED, Layout
from toolkit.data.formats.json_values import json_rows
from toolkit.data.formats.workbook import Sheet, workbook_rows
from toolkit.data.records import Row, to_python

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITED_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *WORKBOOK_SUFFIXES)
RECORD_SUFFIXES = (*JSON_SUFFIXES, ".parquet", *TABLE_SUFFIXES)


def read_rows(
    source: Any,
    name: str,
    encoding: str | None,
    delimiter: str | None,
    events: Counter[str],
    choose: Choose | None = None,
    layout: Layout = DETECTED,
) -> Iterator[Row]:
    """Yield the rows of a file, a `Dataset`, a DataFrame or a list. A file with no known suffix is read as delimited.

    Formats that store columns apart read only those that `choose` picks.
    """
    source, part = (source.path, source.title) if isinstance(source, Sheet) else (source, None)
    if not isinstance(source, Path):
        return dataset_rows(source, name, choose) if is_dataset(source) else _memory_rows(source, name, events)
    suffix = format_suffix(source)
    if suffix in WORKBOOK_SUFFIXES:
        return workbook_rows(source, part, events, layout)
    if suffix == ".parquet":
        return parquet_rows(source, choose)
    if suffix in JSON_SUFFIXES:
        return json_rows(source, encoding, events, part)
    return delimited_rows(source, encoding, delimiter, events, layout)


def is_spreadsheet(source: Any) -> bool:
    path = source.path if isinstance(source, Sheet) else source
    return isinstance(path, Path) and format_suffix(path) in WORKBOOK_SUFFIXES


def _memory_rows(source: Any, name: str, events: Counter[str]) -> Iterator[Row]:
    """Yield the rows of a DataFrame, a dict of columns or a list."""
    rows: Iterable[Any] = source
    if hasattr(source, "itertuples"):
        if not source.columns.is_unique:
            twice = source.columns[source.columns.duplicated()][0]
            raise ToolkitError(f"{name} has two columns named {twice!r}. Rename one.")
        names = list(source.columns)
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
    """A list that pandas has from Arrow is an array."""
    return without_padding_fields(value) if isinstance(value, np.ndarray) else value
