"""A corpus for pretraining: the documents in a set of tables, and the pieces in which a stream reads them."""

import io
import math
import re
import time
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from toolkit.base.console import note, note_once
from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.fingerprint import fingerprint
from toolkit.data import readers
from toolkit.data.cache import cache_root, cached_value
from toolkit.data.columns import Columns, Entry, Record, Row, as_record, as_text, match, several_columns
from toolkit.data.files import COMPRESSIONS, encoding_of, line_chunks, open_bytes
from toolkit.data.order import evenly_spaced, shuffled
from toolkit.data.selection import Selection, UnusedColumns
from toolkit.data.sources import SAMPLED_FILES, SAMPLED_RECORDS, TEXT_COLUMNS, Table
from toolkit.settings.recipe import RecipeSettings

PIECE_BYTES = 1 << 19
PIECE_ROWS = 1024
PEEK_BYTES = 1 << 16
SEEKABLE_ENCODINGS = ("utf-8", "ascii", "cp125", "iso8859")  # In these, a line feed always ends a character.
WAITS = (1, 2, 4, 8, 15, 30)  # These are the seconds before each new try.
NETWORK_LIBRARIES = ("httpx", "httpx2", "httpcore", "aiohttp")

ReadPiece = Callable[[int, Counter[str]], Iterator["Document"]]


class Document(NamedTuple):
    """A text or a list of ready token ids, and `where` it was read."""

    content: str | Sequence[int]
    where: str


@dataclass(frozen=True)
class Pieces:
    """A stream's pieces. `read(number, events)` yields one piece's documents, and `key` identifies the sources."""

    count: int
    key: str
    read: ReadPiece


@dataclass(frozen=True)
class Corpus:
    """Documents for pretraining.

    `read(events)` yields them, and counts in `events` what it drops or alters. `key` changes with their content, and
    `cache` is the folder for what is made from them. Of a streamed corpus, `read` yields only a sample, and `pieces`
    has all the documents.
    """

    name: str
    key: str
    cache: Path
    read: Callable[[Counter[str]], Iterator[Document]]
    pieces: Pieces | None = None
    weighted: dict[str, "Corpus"] | None = None

    @property
    def sources(self) -> dict[str, "Corpus"]:
        """These are the corpora to mix, by name: the weighted parts, or this corpus alone."""
        return self.weighted or {"": self}

    def filtered(self, key: str, keep: Callable[[Iterator[Document], Counter[str]], Iterator[Document]]) -> "Corpus":
        """Return the corpus with `keep(documents, events)` applied to the sample and to every piece."""
        whole = self.pieces
        pieces = whole and replace(whole, read=lambda number, events: keep(whole.read(number, events), events))
        return replace(self, key=key, read=lambda events: keep(self.read(events), events), pieces=pieces)


def content_hash(document: Document) -> int:
    return xxhash.xxh3_64_intdigest(str(document.content).encode())


def open_corpus(settings: RecipeSettings, selection: Selection, *, streaming: bool, sample: int, check: bool) -> Corpus:
    """Return the selection's documents. With `check`, unused columns of verdicts and of text are refused.

    With `streaming`, the corpus's `read` yields `sample` characters, from pieces that do not depend on the run's seed.
    """
    cache = cache_root(settings.cache_dir)
    tables = selection.tables
    column = settings.text_column
    name = ", ".join(dict.fromkeys(table.source.spec for table in tables))
    if streaming:
        pieces = _cut_into_pieces(selection, settings)
        key = fingerprint(pieces.key, sample, *selection.key)
        corpus = Corpus(name, key, cache, partial(_sample, pieces, sample), pieces)
    else:

        def read(events: Counter[str]) -> Iterator[Document]:
            for table in tables:
                yield from _documents(selection, table, column, table.read(events), events)

        key = fingerprint([table.key for table in tables], column, selection.key)
        corpus = Corpus(name, key, cache, read)
    if check and ("*" not in selection.ignored or "," in (column or "")):
        check_columns = partial(_check_columns, selection, column, name, streaming)
        cached_value(cache, "columns", fingerprint(key, selection.ignored), check_columns)
    return corpus


def _documents(
    selection: Selection, table: Table, column: str | None, records: Iterable[Record], events: Counter[str]
) -> Iterator[Document]:
    """Yield the documents in the selected `records` of the table. `column` is the value of `--text-column`."""
    for row in selection.rows(table, partial(_text_column, table, column), events, records):
        value = row.get("text")
        if value is None and row.used.isdisjoint(row.record.values):
            raise row.error(f"no {row.columns['text']!r}, which the first record has. Fix or remove the record.")
        if value is None or table.format == "workbook":  # A sheet stores a text such as 1984 as a number.
            value = as_text(value)
        content = value if isinstance(value, str) else _token_ids(value, row)
        if content.strip() if isinstance(content, str) else len(content) > 1:
            yield Document(content, row.record.where)
        else:
            events["empty documents dropped"] += 1


def _text_column(table: Table, given: str | None, columns: Columns) -> dict[str, str | None]:
    values = columns.first.values
    if table.format == "documents":
        return {"text": "text"}
    if given and several_columns(given, values):
        return {"text": given}
    for name in [given] if given else [*TEXT_COLUMNS, "input_ids"]:
        if found := match(name, values):
            return {"text": found}
    strings = [name for name, value in values.items() if isinstance(value, str) and name not in table.classes]
    candidates = strings or list(values)
    if given or len(candidates) != 1:
        problem = f"there is no column {given!r}" if given else "cannot tell which column is the text"
        raise columns.unclear(problem, "--text-column")
    if len(values) > 1:
        note_once(f"the text is read from the column {candidates[0]!r}. --text-column names another.")
    return {"text": candidates[0]}


def _token_ids(ids: Any, row: Row) -> list[int]:
    """Check a record's ready token ids, and return them without their padding."""
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int}:
        raise row.error(f"expected text or a list of token ids, but found {str(ids)[:60]}.")
    mask = row.record.values.get("attention_mask")
    if mask is not None and (not isinstance(mask, list) or len(mask) != len(ids)):
        raise row.error(f"the attention_mask is not a list as long as the {len(ids)} ids. Fix the record.")
    return ids if mask is None else [token for token, real in zip(ids, mask, strict=True) if real]


def _check_columns(selection: Selection, column: str | None, name: str, streaming: bool) -> None:
    """Refuse a joined `--text-column` that no record has, and unused columns of verdicts and of text."""

    def detect(table: Table, columns: Columns) -> dict[str, str | None]:
        if column:
            columns.find("--text-column", column)  # This may search every record, so it is done only here.
        return _text_column(table, column, columns)

    unused = UnusedColumns(selection)
    for place in evenly_spaced(len(selection.tables), SAMPLED_FILES if streaming else None):
        table = selection.tables[place]
        if table.format != "documents":
            records = islice(table.read(Counter()), SAMPLED_RECORDS if streaming else None)
            for row in selection.rows(table, partial(detect, table), Counter(), records):
                row.get("text")  # This marks its columns as used.
                unused.add(row)
    unused.check(name)


# Streaming. Stored cursors depend on the pieces, and stored runs on their keys.


def _cut_into_pieces(selection: Selection, settings: RecipeSettings) -> Pieces:
    parts = [_pieces_of(table, selection, settings) for table in selection.tables]
    firsts = [0, *accumulate(part.count for part in parts)]

    def read(number: int, events: Counter[str]) -> Iterator[Document]:
        part = bisect(firsts, number) - 1
        return parts[part].read(number - firsts[part], events)

    options: list[Any] = [settings.text_column, settings.encoding, settings.delimiter, PIECE_BYTES, PIECE_ROWS]
    if settings.header is not None or settings.quoting is not None:
        options += [settings.header, settings.quoting]
    return Pieces(firsts[-1], fingerprint([(part.count, part.key) for part in parts], options), read)


def _pieces_of(table: Table, selection: Selection, settings: RecipeSettings) -> Pieces:
    source = table.source
    data = source.data
    documents = partial(_documents, selection, table, settings.text_column)

    def reading(entries: Callable[[int], Iterator[Entry]]) -> ReadPiece:
        return lambda piece, events: documents(map(as_record, entries(piece)), events)

    def stored_entries(piece: int) -> Iterator[Entry]:
        places = range(len(data))[piece * PIECE_ROWS : (piece + 1) * PIECE_ROWS]
        return readers.read_dataset(data.select(places), source.spec, places.start)

    if table.format == "stream":
        read = reading(partial(readers.read_shard, data, source.spec))
        first, _ = next(read_with_retries(read, 0))
        return Pieces(data.num_shards, fingerprint(first and first.content), read)
    key = fingerprint(_ends_fingerprint(data) if source.path else source.key(cache_root(settings.cache_dir)))
    if table.format == "dataset":
        return Pieces(math.ceil(len(data) / PIECE_ROWS), key, reading(stored_entries))
    is_seekable = source.path and data.suffix.lower() not in COMPRESSIONS
    if is_seekable and table.format == "parquet":
        with readers.open_parquet(data) as file:
            return Pieces(file.num_row_groups, key, reading(partial(readers.read_parquet, data)))
    if is_seekable and data.stat().st_size > PIECE_BYTES and _has_separate_lines(table, settings.encoding):
        read = reading(partial(_read_stretch, data, table.format == "json", encoding_of(data, settings.encoding)))
        return Pieces(math.ceil(data.stat().st_size / PIECE_BYTES), key, read)
    return Pieces(1, key, lambda _, events: documents(table.read(events), events))


def _ends_fingerprint(path: Path) -> str:
    """Return a digest of the size and both ends: enough to tell files apart, at no cost for a large one."""
    with path.open("rb") as file:
        head = file.read(PEEK_BYTES)
        size = file.seek(0, io.SEEK_END)
        file.seek(max(0, size - PEEK_BYTES))
        return fingerprint(size, head, file.read())


def _has_separate_lines(table: Table, encoding: str | None) -> bool:
    """Return whether the file is plain text or JSON lines, in which any line can be read by itself."""
    path = table.source.path
    if table.format not in ("documents", "json") or not encoding_of(path, encoding).startswith(SEEKABLE_ENCODINGS):
        return False
    lines = filter(str.strip, line_chunks(path, encoding, readers.LONGEST_JSON, "\n"))
    return table.format == "documents" or (not readers.starts_long_value(next(lines, "")) and any(lines))


def _read_stretch(path: Path, is_json: bool, encoding: str, piece: int) -> Iterator[Entry]:
    """Yield the records that begin in a piece or, of plain text, one document. Adjoining pieces miss nothing."""
    with open_bytes(path) as file:
        start = _edge(file, piece * PIECE_BYTES, is_json)
        end = _edge(file, (piece + 1) * PIECE_BYTES, is_json)
        file.seek(start)
        data = file.read(end - start)
    for line in io.BytesIO(data) if is_json else [data]:
        where = f"{path}, from byte {start:,}"
        start += len(line)
        try:
            text = line.decode(encoding).removeprefix("\ufeff")
        except UnicodeError as error:
            raise ToolkitError(f"{where}: not valid {encoding}. Fix the file, or pass --encoding.") from error
        if not is_json:
            yield where, re.sub("\r\n?", "\n", text)
        elif text.strip():
            yield readers.parse_json(where, text)


def _edge(file: BinaryIO, at: int, is_json: bool) -> int:
    """Return the first start of a line from `at` on. In text with none nearby, use a word's or a character's."""
    if not at:
        return 0
    file.seek(at - 1)
    ahead = file.readline(readers.LONGEST_JSON if is_json else PEEK_BYTES)
    if is_json or ahead.endswith(b"\n") or len(ahead) < PEEK_BYTES:
        return at - 1 + len(ahead)
    found = re.search(rb"(?<= )", ahead) or re.search(rb"(?<=.)[^\x80-\xbf]", ahead)
    return at - 1 + (found.start() if found else 1)


def read_with_retries(read: ReadPiece, number: int, skip: int = 0) -> Iterator[tuple[Document | None, Counter[str]]]:
    """Yield a piece's documents after the first `skip`, and then None, each with the events since the last.

    After an error of the disk or the network, this waits, opens the piece again, and goes on where it was.
    """
    failures = 0
    while True:
        events: Counter[str] = Counter()
        try:
            for place, document in enumerate(chain(read(number, events), [None])):
                if place >= skip or document is None:
                    yield document, events.copy()
                    skip += 1
                    failures = 0
                events.clear()
            return
        except Exception as error:
            if not _is_temporary(error):
                raise
            if failures == len(WAITS):
                raise ToolkitError(
                    f"Reading the data failed {failures + 1} times in a row: {first_line(error)} "
                    "Run again to resume from the last checkpoint."
                ) from error
            note(f"reading the data failed, and will be tried again in {WAITS[failures]} s: {first_line(error)}")
            time.sleep(WAITS[failures])
            failures += 1


def _is_temporary(error: BaseException | None) -> bool:
    """Return whether the error may be temporary. For a broken file, decompressors raise OSError with no number."""
    while error is not None:
        from_system = isinstance(error, OSError) and bool(error.errno)
        libraries = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
        if from_system or isinstance(error, ConnectionError | TimeoutError) or libraries & {*NETWORK_LIBRARIES}:
            return True
        error = error.__cause__
    return False


def _sample(pieces: Pieces, size: int, events: Counter[str]) -> Iterator[Document]:
    """Yield documents from shuffled pieces, until they hold `size` characters."""
    left = size
    for turn in range(pieces.count):
        (number,) = shuffled([turn], pieces.count, seed=0)
        for document, happened in read_with_retries(pieces.read, number):
            events.update(happened)
            if document and left <= 0:
                events["characters after which the rest of the stream was left unread"] = size
                return
            if document:
                left -= len(document.content)
                yield document
