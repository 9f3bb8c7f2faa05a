"""The corpora for pretraining: their documents, the pieces that a stream reads, and the part that is held out."""

import io
import math
import re
import sys
import time
import unicodedata
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.fingerprint import fingerprint
from toolkit.data.cache import cache_root, cached_value
from toolkit.data.columns import Columns, RawRow, Record, Row, as_text, match, several_columns
from toolkit.data.files import FORMATS, OPENERS, RECORD_SUFFIXES, ReadOptions, encoding_of, open_bytes, read_lines
from toolkit.data.formats.arrow import dataset_rows, is_dataset, is_stream, open_parquet, parquet_rows, stream_rows
from toolkit.data.formats.json_values import LONGEST_VALUE, opens_long_value, parsed
from toolkit.data.order import shuffled, spread
from toolkit.data.sources import LEAKED, SAMPLED_FILES, SAMPLED_RECORDS, nothing_left
from toolkit.data.tables import BARE, Selection, Table, UnusedColumns, as_document_record, load_tables, select_sets
from toolkit.settings.recipe import RecipeSettings

TEXT_COLUMNS = ("text", "content", "document", "body", "code", "sentence", "input_ids")
PIECE_BYTES = 1 << 19
PIECE_ROWS = 1024
PEEK_BYTES = 1 << 16
SEEKABLE_ENCODINGS = ("utf-8", "ascii", "cp125", "iso8859")  # in which a line feed always ends a character
WAITS = (1, 2, 4, 8, 15, 30)  # seconds before each new try
NETWORK_LIBRARIES = ("httpx", "httpx2", "httpcore", "aiohttp")
HELD_OUT_SHARE = 0.05
MOST_HELD_OUT = 4_000_000  # characters or ids: about a million targets, enough for a steady loss
SHORTEST_PIECE = 2  # of ready ids, one is no target
TEXT_FILE = re.compile(r"\.txt(\.\w+)?(,|$)", re.IGNORECASE)  # in a document's `where`
ROW_WORDS = 5  # A shorter line, such as a heading, may recur by chance.
STREAM_SAMPLE = 32_000_000  # characters, from which a tokenizer is trained and a part held out

ReadPiece = Callable[[int, Counter[str]], Iterator["Document"]]


class Document(NamedTuple):
    content: str | Sequence[int]  # text, or ready token ids
    where: str


@dataclass(frozen=True)
class Reader:
    """Reads documents from the `--text-column` of a selection's tables."""

    selection: Selection
    column: str | None

    def read(self, table: Table, events: Counter[str], records: Iterable[Record] | None = None) -> Iterator[Document]:
        """Yield the documents of the table, or of some of its `records`. `events` counts what is dropped or altered."""
        is_sheet = table.source.format == "workbook"  # A sheet stores a text such as 1984 as a number.
        for row in self.selection.rows(table, partial(self._detect, table), events, records):
            column = row.columns["text"]
            value = row.get("text")
            if value is None and row.used.isdisjoint(row.record.values):
                raise row.error(f"no {column!r}, which the first record has. Fix or remove the record.")
            if self.column is None and column.strip().lower() not in (BARE, *TEXT_COLUMNS):
                events[f"records read from {column!r}, the only column of text (--text-column overrides that)"] += 1
            if value is None or isinstance(value, str) or is_sheet:
                content: Any = as_text(value)
                if isinstance(value, str) and content != value:
                    events["documents in which broken Unicode escapes were replaced"] += 1
            else:
                content = _token_ids(value, row)
            if content.strip() if isinstance(content, str) else len(content) > 1:
                yield Document(content, row.record.where)
            else:
                events["empty documents dropped"] += 1

    def check_columns(self, name: str, *, streaming: bool) -> None:
        """Refuse a joined `--text-column` that no record has, and unused columns of verdicts and of text."""
        unused = UnusedColumns(self.selection)
        tables = self.selection.tables
        for table in (tables[place] for place in spread(len(tables), SAMPLED_FILES if streaming else None)):
            if table.source.suffix in (None, *RECORD_SUFFIXES):  # Plain text has no columns.
                records = islice(table.read(Counter()), SAMPLED_RECORDS if streaming else None)
                for row in self.selection.rows(table, partial(self._detect, table, strict=True), Counter(), records):
                    row.get("text")  # This marks its columns as used.
                    unused.add(row)
        unused.check(name)

    def _detect(self, table: Table, columns: Columns, strict: bool = False) -> dict[str, str | None]:
        """Find the column of text. Only if `strict` are further records searched for each column of `a,b`."""
        values = columns.first.values
        if self.column and several_columns(self.column, values):
            return {"text": columns.find("--text-column", self.column) if strict else self.column}
        names = [BARE, self.column] if self.column else [BARE, *TEXT_COLUMNS]
        found = next(filter(None, (match(name, values) for name in names)), None)
        strings = [name for name, value in values.items() if isinstance(value, str) and name not in table.classes]
        if found is None and (self.column or 1 not in (len(strings), len(values))):
            problem = f"there is no column {self.column!r}" if self.column else "cannot tell which column is the text"
            raise columns.unclear(problem, "--text-column")
        return {"text": found or (strings or list(values))[0]}


def _token_ids(ids: Any, row: Row) -> list[int]:
    """Check a record's ready token ids, and return them without their padding."""
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int}:
        raise row.error(f"expected text or a list of token ids, but found {str(ids)[:60]}.")
    mask = row.record.values.get("attention_mask")
    if mask is not None and (not isinstance(mask, list) or len(mask) != len(ids)):
        raise row.error(f"the attention_mask is not a list as long as the {len(ids)} ids. Fix the record.")
    return ids if mask is None else [token for token, real in zip(ids, mask, strict=True) if real]


@dataclass(frozen=True)
class Pieces:
    """A stream's pieces. `read(number, events)` yields one piece's documents, and `key` identifies the sources."""

    count: int
    key: str
    read: ReadPiece


def cut_into_pieces(reader: Reader, options: ReadOptions, cache: Path) -> Pieces:
    parts = [_pieces_of(table, reader, options.encoding, cache) for table in reader.selection.tables]
    firsts = [0, *accumulate(part.count for part in parts)]

    def read(number: int, events: Counter[str]) -> Iterator[Document]:
        part = bisect(firsts, number) - 1
        return parts[part].read(number - firsts[part], events)

    key = reader.column, *options.key[:2], PIECE_BYTES, PIECE_ROWS, *options.key[2:]
    return Pieces(firsts[-1], fingerprint([(part.count, part.key) for part in parts], key), read)


def _pieces_of(table: Table, reader: Reader, encoding: str | None, cache: Path) -> Pieces:
    source = table.source
    data, path = source.data, source.path

    def of_rows(rows: Callable[[int], Iterator[RawRow]]) -> ReadPiece:
        return lambda piece, events: reader.read(table, events, map(as_document_record, rows(piece)))

    def stored_rows(piece: int) -> Iterator[RawRow]:
        places = range(len(data))[piece * PIECE_ROWS : (piece + 1) * PIECE_ROWS]
        return dataset_rows(data.select(places), source.spec, places.start)

    if is_stream(data):
        read = of_rows(partial(stream_rows, data, source.spec))
        first, _ = next(read_with_retries(read, 0))
        return Pieces(data.num_shards, fingerprint(first and first.content), read)
    key = fingerprint(_ends_fingerprint(path) if path else source.key(cache))
    if is_dataset(data):
        return Pieces(math.ceil(len(data) / PIECE_ROWS), key, of_rows(stored_rows))
    if path and path.suffix.lower() == ".parquet":
        with open_parquet(path) as file:
            return Pieces(file.num_row_groups, key, of_rows(partial(parquet_rows, path)))
    if path and path.stat().st_size > PIECE_BYTES and _can_be_cut(path, encoding):
        read = of_rows(partial(_stretch_rows, path, encoding_of(path, encoding)))
        return Pieces(math.ceil(path.stat().st_size / PIECE_BYTES), key, read)
    return Pieces(1, key, lambda _, events: reader.read(table, events))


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
    is_json = FORMATS.get(suffix) == "json"
    is_whole = suffix in OPENERS or FORMATS.get(suffix) in ("delimited", "workbook")
    if is_whole or not encoding_of(path, encoding).startswith(SEEKABLE_ENCODINGS):
        return False
    lines = filter(None, map(str.strip, read_lines(path, encoding, LONGEST_VALUE, Counter(), newline="\n")))
    return not is_json or (not opens_long_value(next(lines, ""), path) and any(lines))


def _stretch_rows(path: Path, encoding: str, piece: int) -> Iterator[RawRow]:
    """Yield the records that begin in a piece or, of plain text, one document. Adjoining pieces miss nothing."""
    is_json = FORMATS.get(path.suffix.lower()) == "json"
    with open_bytes(path) as file:
        start, end = (_edge(file, number * PIECE_BYTES, is_json) for number in (piece, piece + 1))
        file.seek(start)
        data = file.read(end - start)
    for line in io.BytesIO(data) if is_json else [data]:
        where = f"{path}, from byte {start:,}"
        start = start + len(line)
        try:
            text = line.decode(encoding).removeprefix("\ufeff")
        except UnicodeError as error:
            raise ToolkitError(f"{where}: not valid {encoding}. Fix the file, or pass --encoding.") from error
        if text.strip() or not is_json:
            yield parsed(where, text) if is_json else (where, re.sub("\r\n?", "\n", text))


def _edge(file: BinaryIO, at: int, is_json: bool) -> int:
    """Return the first start of a line from `at` on. In text with none nearby, use a word's or a character's."""
    if not at:
        return 0
    file.seek(at - 1)
    ahead = file.readline(LONGEST_VALUE if is_json else PEEK_BYTES)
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
                    skip = skip + 1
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


@dataclass(frozen=True)
class Corpus:
    """Documents for pretraining.

    `read(events)` yields them, and counts in `events` what it drops or alters. `key` changes with their content, and
    `cache` is the folder for what is made from them.
    """

    name: str
    key: str
    cache: Path
    read: Callable[[Counter[str]], Iterator[Document]]
    pieces: Pieces | None = None  # all of a streamed corpus, of which `read` yields only a sample
    weighted: dict[str, "Corpus"] | None = None

    @property
    def sources(self) -> dict[str, "Corpus"]:
        """The corpora to mix, by name: the weighted parts, or this corpus alone."""
        return self.weighted or {"": self}

    def filtered(self, key: str, keep: Callable[[Iterator[Document], Counter[str]], Iterator[Document]]) -> "Corpus":
        """Return the corpus with `keep(documents, events)` applied to the sample and to every piece."""
        whole = self.pieces
        pieces = whole and replace(whole, read=lambda number, events: keep(whole.read(number, events), events))
        return replace(self, key=key, read=lambda events: keep(self.read(events), events), pieces=pieces)


def content_hash(document: Document) -> int:
    return xxhash.xxh3_64_intdigest(str(document.content).encode())


def _words_hash(content: str | Sequence[int], folds: bool) -> int:
    """Return a hash that ignores spacing and, if `folds`, the case and accents that an uncased tokenizer removes."""
    text = str(content)
    if folds:
        text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).casefold()
    return xxhash.xxh3_64_intdigest(" ".join(text.split()).encode())


def without_scored(corpus: Corpus, scored: Sequence[Corpus], *, folds: bool) -> Corpus:
    """Return the corpus without the documents and lines of `scored`. The key changes only if any are removed."""

    def rows(document: Document) -> list[str]:
        """A .txt file often has one example on each line."""
        return str(document.content).splitlines(keepends=True) if TEXT_FILE.search(document.where) else []

    hashes = set()
    for document in chain.from_iterable(part.read(Counter()) for part in scored):
        lines = (line for line in rows(document) if len(line.split()) >= ROW_WORDS)
        hashes |= {_words_hash(text, folds) for text in (document.content, *lines)}

    def keep(documents: Iterator[Document], events: Counter[str]) -> Iterator[Document]:
        for document in documents:
            lines = rows(document)
            kept = [line for line in lines if _words_hash(line, folds) not in hashes]
            if _words_hash(document.content, folds) in hashes:
                events[LEAKED] += 1
            elif len(kept) == len(lines):
                yield document
            else:
                events[LEAKED] += len(lines) - len(kept)
                yield from [document._replace(content="".join(kept))] if "".join(kept).strip() else []

    def count() -> list[int]:
        events: Counter[str] = Counter()
        return [sum(1 for _ in keep(corpus.read(events), events)), events[LEAKED]]

    key = fingerprint(corpus.key, [part.key for part in scored], folds)
    kept, leaked = cached_value(corpus.cache, "leaks", key, count)
    if leaked and not kept:
        raise nothing_left(corpus.name)
    return corpus.filtered(key if leaked else corpus.key, keep)


@dataclass(frozen=True)
class Plan:
    """Chooses about 5% of a corpus to hold out, by content alone, so that exact duplicates fall on one side.

    Whole documents are held out. Where they are too few and large for that, the end of each large document is.
    A stream's documents are chosen from its sample.
    """

    corpus: Corpus
    folds: bool = False

    @cached_property
    def choice(self) -> tuple[set[int], set[int], float]:
        """The chosen documents' hashes by content and by words, and the share of each that is held out, 0 for all."""
        corpus = self.corpus
        key = fingerprint(corpus.key, self.folds)  # A stream needs its plan at every start.
        chosen, words, tail = cached_value(corpus.cache, "plan", key, self._choose) if corpus.pieces else self._choose()
        return set(chosen), set(words), tail

    def split(self, avoided: Sequence["Plan"] = ()) -> tuple[Corpus, Corpus]:
        """Return the part to train on and the held-out part. Nothing that `avoided` holds out is trained on either."""
        corpus = self.corpus

        def held_out(_: Counter[str]) -> Iterator[Document]:  # events are told once, by the other part
            chosen, _by_words, tail = self.choice
            for document in corpus.read(Counter()):
                if content_hash(document) in chosen:
                    yield document._replace(content=document.content[-round(tail * len(document.content)) :])

        def rest(documents: Iterator[Document], events: Counter[str]) -> Iterator[Document]:
            chosen, _, own_tail = self.choice
            others = [other.choice for other in avoided]
            for document in documents:
                words = _words_hash(document.content, self.folds) if others else None
                tails = [tail for _, by_words, tail in others if words in by_words]
                if content_hash(document) in chosen:
                    tails.append(own_tail)
                elif tails:
                    events["documents kept from training, since a held-out one has the same words"] += 1
                if not tails:
                    yield document
                elif all(tails):
                    size = max(1, round(max(tails) * len(document.content)))
                    yield document._replace(content=document.content[:-size])

        rules = *(other.corpus.key for other in avoided), *["folds"] * self.folds
        train = corpus.filtered(fingerprint(corpus.key, "held out", False, *rules), rest)
        key = fingerprint(corpus.key, "held out", True)
        return train, Corpus(f"the held-out part of {corpus.name}", key, corpus.cache, held_out)

    def _choose(self) -> tuple[list[int], list[int], float]:
        corpus = self.corpus
        found = ((content_hash(d), _words_hash(d.content, self.folds), len(d.content)) for d in corpus.read(Counter()))
        hashes, words, sizes = np.fromiter(found, (np.uint64, 3)).T
        if not len(sizes):
            raise ToolkitError(f"{corpus.name} holds no text.")
        distinct, groups = np.unique(hashes, return_inverse=True)
        target = min(HELD_OUT_SHARE * sizes.sum(), MOST_HELD_OUT)
        chosen = []
        held = 0.0
        for digest, size in zip(distinct, np.bincount(groups, weights=sizes.astype(float)), strict=True):
            if held < target and held + size <= 2 * target:
                chosen.append(int(digest))
                held += size
        if held >= target / 2:
            return chosen, words[np.isin(hashes, np.array(chosen, np.uint64))].tolist(), 0.0
        tail = float(target / sizes.sum())
        large = np.round(tail * sizes) >= SHORTEST_PIECE
        if not large.any():
            raise ToolkitError(f"{corpus.name} is too small to hold a part out. Give more --data, or --eval-data.")
        return hashes[large].tolist(), words[large].tolist(), tail


def load_corpora(settings: RecipeSettings, *, streaming: bool = False) -> tuple[Corpus, dict[str, Corpus]]:
    """Return the training corpus, and the evaluation corpora by name. A lone evaluation corpus is named "".

    With no `data`, the corpus is Python's standard library. With no `eval_data`, a part is held out, of each source if
    they have `weights`. With `streaming`, nothing is downloaded or read whole.
    """
    sources, sets, unscored = select_sets(settings, partial(load_tables, plain="corpus", streaming=streaming))
    scores_all = settings.eval_only and not settings.scores_held_out
    load = partial(_corpus, settings, streaming)
    size = sys.maxsize if scores_all else STREAM_SAMPLE
    parts = {name: load(own, size, name in unscored or not settings.eval_only) for name, own in sources.items()}
    scored = {name: load(own, MOST_HELD_OUT, True) for name, own in sets.items()}

    folds = settings.held_out_by == "tokens"
    plans = {name: Plan(parts[name], folds) for name in unscored}
    valid = {name: parts[name] for name in unscored}
    for name in () if scores_all else unscored:
        parts[name], valid[name] = plans[name].split([] if settings.held_out_by == "text" else [*plans.values()])
    for name in parts if scored and not (settings.eval_only or settings.allow_overlap) else ():
        parts[name] = without_scored(parts[name], [*valid.values(), *scored.values()], folds=folds)
    if len(parts) == 1:
        return parts[""], valid | scored

    def read(events: Counter[str]) -> Iterator[Document]:
        return chain.from_iterable(part.read(events) for part in parts.values())

    keys = [part.key for part in parts.values()]
    if len(set(keys)) < len(keys):
        raise ToolkitError("Two of the sources in --data are the same. Name it once, with the sum of their --weights.")
    name = ", ".join(part.name for part in parts.values())
    return Corpus(name, fingerprint(keys), cache_root(settings.cache_dir), read, weighted=parts), valid | scored


def _corpus(settings: RecipeSettings, streaming: bool, selection: Selection, sample: int, is_used: bool) -> Corpus:
    """Return the selection's documents, with their columns checked if the corpus `is_used`.

    A stream's sample is `sample` characters, from pieces that are drawn without the run's seed.
    """
    reader = Reader(selection, settings.text_column)
    options = ReadOptions.of(settings)
    cache = cache_root(settings.cache_dir)
    name = ", ".join(dict.fromkeys(table.source.spec for table in selection.tables))
    if streaming:
        pieces = cut_into_pieces(reader, options, cache)
        key = fingerprint(pieces.key, sample, *selection.key)
        corpus = Corpus(name, key, cache, partial(_sample, pieces, sample), pieces)
    else:
        keys = [table.source.key(cache) for table in selection.tables]
        key = fingerprint(keys, reader.column, *options.key, *selection.key)
        corpus = Corpus(name, key, cache, lambda events: (d for t in selection.tables for d in reader.read(t, events)))
    if is_used and ("*" not in selection.ignored or "," in (reader.column or "")):
        check = partial(reader.check_columns, name, streaming=streaming)
        cached_value(cache, "columns", fingerprint(key, selection.ignored), check)
    return corpus


def _sample(pieces: Pieces, size: int, events: Counter[str]) -> Iterator[Document]:
    left = size
    for turn in range(pieces.count):
        for document, happened in read_with_retries(pieces.read, *shuffled([turn], pieces.count, seed=0)):
            events.update(happened)
            if document and left <= 0:
                events["characters after which the rest of the stream was left unread"] = size
                return
            if document:
                left -= len(document.content)
                yield document
