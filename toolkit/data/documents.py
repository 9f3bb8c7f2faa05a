"""The documents of a source, read whole or in numbered pieces that do not depend on one another."""

import io
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.fingerprint import fingerprint
from toolkit.data.columns import SURROGATE, RawRow, join_cells, match, several_columns
from toolkit.data.files import (
    JSON_SUFFIXES,
    OPENERS,
    RECORD_SUFFIXES,
    encoding_of,
    format_suffix,
    open_bytes,
    read_lines,
    text_rows,
)
from toolkit.data.formats.arrow import dataset_rows, is_dataset, is_stream, open_parquet, parquet_rows, stream_rows
from toolkit.data.formats.json_values import DECODER, LONGEST_VALUE, opens_long_value
from toolkit.data.formats.spreadsheets import DETECTED, Layout
from toolkit.data.sources import Named, is_spreadsheet, read_rows, source_key
from toolkit.data.tables import DESELECTED, Selection

TEXT_COLUMNS = ("text", "content", "document", "body", "code", "sentence", "input_ids")
PIECE_BYTES = 1 << 19
PIECE_ROWS = 1024
PEEK_BYTES = 1 << 16
SEEKABLE_ENCODINGS = ("utf-8", "ascii", "cp125", "iso8859")  # in which a line feed always ends a character
WAITS = (1, 2, 4, 8, 15, 30)  # seconds before each new try
NETWORK_LIBRARIES = ("httpx", "httpx2", "httpcore", "aiohttp")

ReadPiece = Callable[[int, Counter[str]], Iterator["Document"]]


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

    def read_rows(self, rows: Iterable[RawRow], events: Counter[str], typed_in: bool = False) -> Iterator[Document]:
        for document in self._from_records(rows, events, typed_in):
            if document.content.strip() if isinstance(document.content, str) else len(document.content) > 1:
                yield document
            else:
                events["empty documents dropped"] += 1

    def _from_records(self, records: Iterable[RawRow], events: Counter[str], typed_in: bool) -> Iterator[Document]:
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


@dataclass(frozen=True)
class Pieces:
    """`read(number, events)` yields a piece's documents. `key` changes with the sources, as far as a glance shows."""

    count: int
    key: str
    read: ReadPiece


def cut_into_pieces(sources: list[Named], reader: Reader, cache: Path) -> Pieces:
    parts = [_pieces_of(named, reader, cache) for named in sources]
    firsts = np.cumsum([0, *(part.count for part in parts)])

    def read(number: int, events: Counter[str]) -> Iterator[Document]:
        part = int(np.searchsorted(firsts, number, side="right")) - 1
        return parts[part].read(number - int(firsts[part]), events)

    options = reader.column, reader.encoding, reader.delimiter, PIECE_BYTES, PIECE_ROWS, *reader.layout.key
    return Pieces(int(firsts[-1]), fingerprint([(part.count, part.key) for part in parts], options), read)


def _pieces_of(named: Named, reader: Reader, cache: Path) -> Pieces:
    spec, source = named
    choose = reader.columns_to_read

    def of_rows(number: int, key: object, rows: Callable[[int], Any]) -> Pieces:
        return Pieces(number, fingerprint(key), lambda piece, events: reader.read_rows(rows(piece), events))

    def selection(piece: int) -> Any:
        places = range(len(source))[piece * PIECE_ROWS : (piece + 1) * PIECE_ROWS]
        return dataset_rows(source.select(places), spec, choose, places.start)

    if is_stream(source):
        shards = of_rows(source.num_shards, None, partial(stream_rows, source, spec))
        first, _ = next(read_with_retries(shards.read, 0), (None, None))
        return Pieces(shards.count, fingerprint(first and first.content), shards.read)
    key = _ends_fingerprint(source) if isinstance(source, Path) else source_key(cache, named)
    if is_dataset(source):
        return of_rows(math.ceil(len(source) / PIECE_ROWS), key, selection)
    if isinstance(source, Path) and source.suffix.lower() == ".parquet":
        with open_parquet(source) as file:
            return of_rows(file.num_row_groups, key, partial(parquet_rows, source, choose))
    if isinstance(source, Path) and source.stat().st_size > PIECE_BYTES and _can_be_cut(source, reader.encoding):
        stretch = partial(_stretch_rows, source, encoding_of(source, reader.encoding))
        return of_rows(math.ceil(source.stat().st_size / PIECE_BYTES), key, stretch)
    return Pieces(1, fingerprint(key), lambda _, events: reader.read(source, spec, events))


def _ends_fingerprint(path: Path) -> str:
    """Return a digest of the size and both ends: enough to tell files apart, at no cost for a large one."""
    with path.open("rb") as file:
        head = file.read(PEEK_BYTES)
        size = file.seek(0, io.SEEK_END)
        file.seek(max(0, size - PEEK_BYTES))
        return fingerprint(size, head, file.read())


def _can_be_cut(path: Path, encoding: str | None) -> bool:
    """Return whether the file is uncompressed text or JSON lines, in which any line can be read by itself."""
    suffix = path.suffix.lower()
    is_table = suffix in RECORD_SUFFIXES and suffix not in JSON_SUFFIXES
    if suffix in OPENERS or is_table or not encoding_of(path, encoding).startswith(SEEKABLE_ENCODINGS):
        return False
    lines = filter(None, map(str.strip, read_lines(path, encoding, LONGEST_VALUE, Counter(), newline="\n")))
    return suffix not in JSON_SUFFIXES or (not opens_long_value(next(lines, ""), path) and any(lines))


def _stretch_rows(path: Path, encoding: str, piece: int) -> Iterator[RawRow]:
    """Yield the records that begin in a piece or, of plain text, one document. Adjoining pieces miss nothing."""
    is_json = path.suffix.lower() in JSON_SUFFIXES
    with open_bytes(path) as file:
        start, end = (_edge(file, number * PIECE_BYTES, is_json) for number in (piece, piece + 1))
        file.seek(start)
        data = file.read(end - start)
    for line in io.BytesIO(data) if is_json else [data]:
        where = f"{path}, from byte {start:,}"
        start = start + len(line)
        try:
            text = line.decode(encoding).removeprefix("\ufeff")
            if not is_json:
                yield where, re.sub("\r\n?", "\n", text)
            elif text.strip():
                yield where, DECODER.decode(text)
        except UnicodeError as error:
            raise ToolkitError(f"{where}: not valid {encoding}. Fix the file, or pass --encoding.") from error
        except (ValueError, RecursionError) as error:
            raise ToolkitError(f"{where}: not valid JSON ({first_line(error)}). Fix or remove that line.") from error


def _edge(file: BinaryIO, at: int, is_json: bool) -> int:
    """The first start of a line from `at` on. In text with none nearby, that of a word, or else of a character."""
    if not at:
        return 0
    file.seek(at - 1)
    ahead = file.readline(LONGEST_VALUE if is_json else PEEK_BYTES)
    if is_json or ahead.endswith(b"\n") or len(ahead) < PEEK_BYTES:
        return at - 1 + len(ahead)
    found = re.search(rb"(?<= )", ahead) or re.search(rb"(?<=.)[^\x80-\xbf]", ahead)
    return at - 1 + (found.start() if found else 1)


def read_with_retries(read: ReadPiece, number: int, skip: int = 0) -> Iterator[tuple[Document | None, Counter[str]]]:
    """A piece's documents after the first `skip`, and then None, each with the events since the one before.

    After an error of the disk or the network, it waits, opens the piece again, and goes on where it was.
    """
    failures = 0
    while True:
        events: Counter[str] = Counter()
        try:
            documents = read(number, events)
            for place in count():
                document = next(documents, None)
                if place >= skip or document is None:
                    yield document, events.copy()
                    skip = skip + 1
                    failures = 0
                events.clear()
                if document is None:
                    return
        except Exception as error:
            if not _may_pass(error):
                raise
            if failures == len(WAITS):
                raise ToolkitError(
                    f"Reading the data failed {failures + 1} times in a row: {first_line(error)} "
                    "Run again to resume from the last checkpoint."
                ) from error
            note(f"reading the data failed, and will be tried again in {WAITS[failures]} s: {first_line(error)}")
            time.sleep(WAITS[failures])
            failures += 1


def _may_pass(error: BaseException | None) -> bool:
    """Decompressors raise OSError for a broken file too, but without an error number."""
    while error is not None:
        from_system = isinstance(error, OSError) and bool(error.errno)
        libraries = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
        if from_system or isinstance(error, ConnectionError | TimeoutError) or libraries & {*NETWORK_LIBRARIES}:
            return True
        error = error.__cause__
    return False
