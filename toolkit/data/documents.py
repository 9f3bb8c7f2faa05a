"""Documents from one file or one Hub data set."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from toolkit.data.text_files import format_suffix, read_lines
from toolkit.errors import ToolkitError, first_line

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
RECORD_SUFFIXES = (*JSON_SUFFIXES, ".parquet")
TEXT_COLUMNS = ("text", "content", "document", "body", "code", "sentence", "input_ids")
LONGEST_TEXT_DOCUMENT = 1_000_000  # characters; bounds the memory that one huge text file takes
LONGEST_RECORD = 1 << 28
SURROGATE = re.compile("[\ud800-\udfff]")


class Document(NamedTuple):
    content: str | list[int]  # text, or ready token ids
    where: str


@dataclass(frozen=True)
class Reader:
    """Its methods count what they drop, cut or alter in `events`, under the words to tell the user."""

    column: str | None = None
    encoding: str | None = None

    def read(self, source: Any, name: str, events: Counter[str]) -> Iterator[Document]:
        """`source` is a file's path, or a `datasets.Dataset`."""
        if not isinstance(source, Path):
            column = self._column(source.select(range(min(1, len(source)))).to_list(), source.column_names, name)
            rows = source.with_format(None).select_columns(_with_mask(column, source.column_names))
            documents = self._from_records(((f"{name}, row {n}", row) for n, row in enumerate(rows, 1)), events)
        elif format_suffix(source) == ".parquet":
            documents = self._from_records(self._parquet_records(source), events)
        elif format_suffix(source) in JSON_SUFFIXES:
            documents = self._from_records(self._json_records(source, events), events)
        else:
            documents = self._from_text(source, events)
        for document in documents:
            if document.content.strip() if isinstance(document.content, str) else len(document.content) > 1:
                yield document
            else:
                events["empty documents dropped"] += 1

    def _from_text(self, path: Path, events: Counter[str]) -> Iterator[Document]:
        lines: list[str] = []
        size = 0
        for line in read_lines(path, self.encoding, LONGEST_TEXT_DOCUMENT, lambda event: events.update([event])):
            if size + len(line) > LONGEST_TEXT_DOCUMENT:
                events[f"cuts made in text files, to keep documents within {LONGEST_TEXT_DOCUMENT:,} characters"] += 1
                yield Document("".join(lines), str(path))
                lines, size = [], 0
            lines.append(line)
            size += len(line)
        yield Document("".join(lines), str(path))

    def _json_records(self, path: Path, events: Counter[str]) -> Iterator[tuple[str, Any]]:
        """JSON lines, one array, or indented objects one after another, whatever the suffix says."""
        lines = enumerate(read_lines(path, self.encoding, LONGEST_RECORD, lambda event: events.update([event])), 1)
        first = True
        for number, line in lines:
            if not line.strip():
                continue
            if first and _opens_long_value(line.strip(), path):
                yield from _whole_json(path, "\n" * (number - 1) + line, (rest for _, rest in lines))
                return
            first = False
            if len(line) >= LONGEST_RECORD:
                raise ToolkitError(f"{path}, line {number}: over {LONGEST_RECORD:,} characters. Split the record.")
            try:
                yield f"{path}, line {number}", json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", first_line(error))
                raise ToolkitError(f"{path}, line {number}: not valid JSON ({reason}). Mend or remove it.") from error

    def _parquet_records(self, path: Path) -> Iterator[tuple[str, Any]]:
        try:
            file = pq.ParquetFile(path)
            first: list[Any] = next((batch.to_pylist() for batch in file.iter_batches(batch_size=1)), [])
            column = self._column(first, file.schema_arrow.names, str(path))
            batches = file.iter_batches(256, columns=_with_mask(column, file.schema_arrow.names))
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        except (pa.ArrowException, OSError) as error:
            raise ToolkitError(f"{path} is not a readable Parquet file: {first_line(error)}") from error

    def _from_records(self, records: Iterable[tuple[str, Any]], events: Counter[str]) -> Iterator[Document]:
        column = None
        for where, record in records:
            value = record
            if isinstance(record, Mapping):
                column = column or self._column([record], list(record), where)
                key = column if column in record else _match(column, record)
                if key is None:
                    raise ToolkitError(f"{where}: no {column!r}, which the first record has. Mend or remove it.")
                value = record[key]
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

    def _column(self, sample: list[Any], columns: list[str], where: str) -> str:
        for wanted in [self.column] if self.column else TEXT_COLUMNS:
            if (found := _match(wanted, columns)) is not None:
                return found
        strings = [name for record in sample for name in columns if isinstance(record[name], str)]
        if self.column is None and (len(strings) == 1 or len(columns) == 1):
            return (strings or columns)[0]
        problem = f"no column {self.column!r}" if self.column else "cannot tell which column holds the text"
        way_out = (
            f"Name one of {', '.join(map(repr, columns))} with --text-column" if columns else "The record is empty"
        )
        raise ToolkitError(f"{where}: {problem}. {way_out}.")


def _opens_long_value(line: str, path: Path) -> bool:
    """In a file named as JSON lines, a first record that breaks off is a broken one."""
    unfinished = line.startswith("{") and not line.endswith("}") and format_suffix(path) == ".json"
    row_of_ids = line.endswith("]") and re.match(r"\[\s*\d", line)
    return (line.startswith("[") and not row_of_ids) or line == "{" or unfinished


def _match(wanted: str, columns: Iterable[str]) -> str | None:
    alike = [name for name in columns if name.strip().lower() == wanted.strip().lower()]
    return wanted if wanted in alike else next(iter(alike), None)


def _with_mask(column: str, columns: list[str]) -> list[str]:
    return [name for name in columns if name in (column, "attention_mask")]


def _without_padding(ids: list[int], record: Any, where: str) -> list[int]:
    mask = record.get("attention_mask") if isinstance(record, Mapping) else None
    if mask is None:
        return ids
    if not isinstance(mask, list) or len(mask) != len(ids):
        raise ToolkitError(f"{where}: the attention_mask is not a list as long as the {len(ids)} ids. Mend it.")
    return [token for token, real in zip(ids, mask, strict=True) if real]


def _whole_json(path: Path, text: str, rest: Iterable[str]) -> Iterator[tuple[str, Any]]:
    pieces, size = [text], len(text)
    for piece in rest:
        pieces.append(piece)
        size += len(piece)
        if size >= LONGEST_RECORD:
            break
    if size >= LONGEST_RECORD:
        raise ToolkitError(f"{path} is one JSON value of over {LONGEST_RECORD:,} characters. Save it as JSON lines.")
    text, decoder, end, number = "".join(pieces), json.JSONDecoder(strict=False), 0, 0
    while start := re.compile(r"\S").search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            line, reason = getattr(error, "lineno", 1), getattr(error, "msg", first_line(error))
            raise ToolkitError(f"{path}, line {line}: not valid JSON ({reason}). Mend it.") from error
        is_array = isinstance(value, list) and not (value and isinstance(value[0], int))
        for record in value if is_array else [value]:
            number += 1
            yield f"{path}, record {number}", record
