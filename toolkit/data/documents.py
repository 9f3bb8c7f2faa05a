"""Documents from one file or one data set."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.base.errors import ToolkitError
from toolkit.data.columns import join_cells, match, several_columns
from toolkit.data.compression import format_suffix
from toolkit.data.formats.header import DETECTED, Layout
from toolkit.data.formats.rows import RECORD_SUFFIXES, is_spreadsheet, read_rows
from toolkit.data.formats.text import text_rows
from toolkit.data.records import SURROGATE, Row
from toolkit.data.selection import DESELECTED, Selection

TEXT_COLUMNS = ("text", "content", "document", "body", "code", "sentence", "input_ids")


class Document(NamedTuple):
    content: str | Sequence[int]  # text, or ready token ids
    where: str


def up_to(documents: Iterable[Document], size: int) -> Iterator[Document]:
    """The first documents, until they have `size` characters or ids."""
    for document in documents:
        yield document
        size = size - len(document.content)
        if size <= 0:
            return


@dataclass(frozen=True)
class Reader:
    """Its methods count what they drop, cut or alter in `events`, under the words to tell the user."""

    column: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    layout: Layout = DETECTED
    selection: Selection = field(default_factory=Selection)

    def read(self, source: Any, name: str, events: Counter[str]) -> Iterator[Document]:
        """`source` is a file's path, a `datasets.Dataset`, a DataFrame or a list of records."""
        suffix = format_suffix(source) if isinstance(source, Path) else None
        if suffix is None or suffix in RECORD_SUFFIXES:
            rows = read_rows(source, name, self.encoding, self.delimiter, events, self.columns_to_read, self.layout)
            return self.read_rows(rows, events, typed_in=is_spreadsheet(source))
        return self.read_rows(text_rows(source, self.encoding, events), events)

    def read_rows(self, rows: Iterable[Row], events: Counter[str], typed_in: bool = False) -> Iterator[Document]:
        for document in self._from_records(rows, events, typed_in):
            if document.content.strip() if isinstance(document.content, str) else len(document.content) > 1:
                yield document
            else:
                events["empty documents dropped"] += 1

    def _from_records(self, records: Iterable[Row], events: Counter[str], typed_in: bool) -> Iterator[Document]:
        """`typed_in` is for a spreadsheet, which stores a text such as 1984 as a number."""
        column = None
        for where, record in records:
            if not self.selection.keeps(record if isinstance(record, Mapping) else {}):
                events[DESELECTED] += 1
                continue
            value = record
            joined = several_columns(self.column or "", record) if isinstance(record, Mapping) else None
            if joined:
                value = join_cells(record[name] for name in joined)
            elif isinstance(record, Mapping):
                column = column or self._column([record], list(record), where)
                key = column if column in record else match(column, record)
                if key is None:
                    raise ToolkitError(f"{where}: no {column!r}, which the first record has. Mend or remove it.")
                value = str(record[key]) if typed_in and record[key] is not None else record[key]
                if self.column is None and key.strip().lower() not in TEXT_COLUMNS:
                    events[f"records read from {key!r}, the only column of text (--text-column overrides that)"] += 1
            if value is None or isinstance(value, str):
                text, replaced = SURROGATE.subn("\ufffd", value or "")
                if replaced:
                    events["documents in which broken Unicode escapes were replaced"] += 1
                yield Document(text, where)
            elif isinstance(value, list) and set(map(type, value)) <= {int}:
                yield Document(_without_padding(value, record, where), where)
            else:
                raise ToolkitError(f"{where}: expected text or a list of token ids, but found {str(value)[:60]}.")

    def text_columns(self, sample: list[Any], columns: list[str], where: str) -> list[str]:
        return several_columns(self.column or "", columns) or [self._column(sample, columns, where)]

    def columns_to_read(self, sample: list[Any], columns: list[str], where: str) -> list[str]:
        selecting = [part for name in self.selection.wanted for part in (name, name.partition(".")[0])]
        wanted = [*self.text_columns(sample, columns, where), "attention_mask"]
        return [name for name in columns if name in wanted or match(name, selecting)]

    def _column(self, sample: list[Any], columns: list[str], where: str) -> str:
        columns = list(self.selection.visible(dict.fromkeys(columns)))
        for wanted in [self.column] if self.column else TEXT_COLUMNS:
            found = match(wanted, columns)
            if found is not None:
                return found
        strings = [name for record in sample for name in columns if isinstance(record[name], str)]
        if self.column is None and (len(strings) == 1 or len(columns) == 1):
            return (strings or columns)[0]
        problem = f"no column {self.column!r}" if self.column else "cannot tell which column holds the text"
        way_out = (
            f"Name one of {', '.join(map(repr, columns))} with --text-column, or several as a,b"
            if columns
            else "The record is empty"
        )
        raise ToolkitError(f"{where}: {problem}. {way_out}.")


def _without_padding(ids: list[int], record: Any, where: str) -> list[int]:
    mask = record.get("attention_mask") if isinstance(record, Mapping) else None
    if mask is None:
        return ids
    if not isinstance(mask, list) or len(mask) != len(ids):
        raise ToolkitError(f"{where}: the attention_mask is not a list as long as the {len(ids)} ids. Mend it.")
    return [token for token, real in zip(ids, mask, strict=True) if real]
