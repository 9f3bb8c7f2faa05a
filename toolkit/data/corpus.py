"""The corpora for pretraining: loading them, holding a part out, and keeping what is scored out of training."""

import re
import sys
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.data.cache import cache_root, cached_value
from toolkit.data.columns import Columns, Record, Row
from toolkit.data.documents import Document, Pieces, Reader, cut_into_pieces, read_with_retries, up_to
from toolkit.data.files import RECORD_SUFFIXES, format_suffix
from toolkit.data.formats.arrow import class_names, is_stream, stream_rows
from toolkit.data.formats.spreadsheets import Layout
from toolkit.data.order import shuffled, spread
from toolkit.data.sources import (
    LEAKED,
    Named,
    find_splits,
    nothing_left,
    read_rows,
    sets_to_score,
    short_names,
    source_groups,
    source_key,
    source_name,
)
from toolkit.data.tables import Selection, Table, UnusedColumns
from toolkit.settings.recipe import RecipeSettings

HELD_OUT_SHARE = 0.05
MOST_HELD_OUT = 4_000_000  # characters or ids: about a million targets, enough for a steady loss
SHORTEST_PIECE = 2  # of ready ids, one is no target
TEXT_FILE = re.compile(r"\.txt(\.\w+)?(,|$)", re.IGNORECASE)  # in a document's `where`
ROW_WORDS = 5  # A shorter line, such as a heading, may recur by chance.
STREAM_SAMPLE = 32_000_000  # characters, from which a tokenizer is trained and a part held out
CHECKED_FILES = 16  # A stream's columns are checked in this many files or shards,
CHECKED_RECORDS = 1000  # and in this many records of each.


@dataclass(frozen=True)
class Corpus:
    """`read(events)` yields the documents, and counts in `events` what it drops or alters. `key` changes when
    their content does. `cache` is where things made from them are kept."""

    name: str
    key: str
    cache: Path
    read: Callable[[Counter[str]], Iterator[Document]]
    pieces: Pieces | None = None  # all of a streamed corpus, of which `read` yields only a sample
    weighted: dict[str, "Corpus"] | None = None

    @property
    def sources(self) -> dict[str, "Corpus"]:
        """What to mix, by name: its weighted parts, or itself alone."""
        return self.weighted or {"": self}

    def filtered(self, key: str, keep: Callable[[Iterator[Document], Counter[str]], Iterator[Document]]) -> "Corpus":
        """The documents that `keep(documents, events)` yields, of the sample and of every piece."""
        whole = self.pieces
        pieces = whole and replace(whole, read=lambda number, events: keep(whole.read(number, events), events))
        return replace(self, key=key, read=lambda events: keep(self.read(events), events), pieces=pieces)


def content_hash(document: Document) -> int:
    return xxhash.xxh3_64_intdigest(str(document.content).encode())


def survey(corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """Each document's hash and size."""
    hashes = array("Q")
    sizes = array("q")
    for document in corpus.read(Counter()):
        hashes.append(content_hash(document))
        sizes.append(len(document.content))
    if not sizes:
        raise ToolkitError(f"{corpus.name} holds no text.")
    return np.array(hashes, dtype=np.uint64), np.array(sizes, dtype=np.int64)


def _words_hash(content: str | Sequence[int], folds: bool) -> int:
    """A hash that ignores spacing and, if `folds`, the case and accents that an uncased tokenizer would remove."""
    text = str(content)
    if folds:
        text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).casefold()
    return xxhash.xxh3_64_intdigest(" ".join(text.split()).encode())


def without_scored(corpus: Corpus, scored: Sequence[Corpus], *, folds: bool) -> Corpus:
    """The corpus without the documents and the rows of `scored`. Its key stays the same if it has none of them."""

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


class Plan:
    """What is held out of a corpus. It is worked out when first needed."""

    def __init__(self, corpus: Corpus, *, folds: bool = False) -> None:
        self.corpus = corpus
        self.folds = folds

    @cached_property
    def choice(self) -> tuple[set[int], set[int], float]:
        """The documents' hashes, by content and by words; and the share of each that is held out, 0 for all."""
        corpus = self.corpus
        plan = partial(_plan, corpus, self.folds)
        key = fingerprint(corpus.key, self.folds)  # A stream needs its plan at every start.
        chosen, by_words, tail = cached_value(corpus.cache, "plan", key, plan) if corpus.pieces else plan()
        return set(chosen), set(by_words), tail


def hold_out(corpus: Corpus, plan: Plan | None = None, avoided: Sequence[Plan] = ()) -> tuple[Corpus, Corpus]:
    """Split off about 5%, by content alone: not by seed, name or order, and with exact duplicates on one side.

    Whole documents are held out. Where they are too few and large for that, the end of each large one is.
    Of a stream, they are chosen from its sample, and passed over wherever they come.
    Nor is anything trained on that has the words of what one of the plans `avoided` holds out.
    """
    own = plan or Plan(corpus)

    def held_out(_: Counter[str]) -> Iterator[Document]:  # events are told once, by the other part
        chosen, _by_words, tail = own.choice
        for document in corpus.read(Counter()):
            if content_hash(document) in chosen:
                yield document._replace(content=document.content[-round(tail * len(document.content)) :])

    def rest(documents: Iterator[Document], events: Counter[str]) -> Iterator[Document]:
        chosen, _, own_tail = own.choice
        others = [other.choice for other in avoided]
        for document in documents:
            words = _words_hash(document.content, own.folds) if others else None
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

    key = fingerprint(corpus.key, "held out", False, *(other.corpus.key for other in avoided), *["folds"] * own.folds)
    name = f"the held-out part of {corpus.name}"
    return corpus.filtered(key, rest), Corpus(name, fingerprint(corpus.key, "held out", True), corpus.cache, held_out)


def _plan(corpus: Corpus, folds: bool) -> tuple[list[int], list[int], float]:
    words = array("Q")

    def read(events: Counter[str]) -> Iterator[Document]:
        for document in corpus.read(events):
            words.append(_words_hash(document.content, folds))
            yield document

    hashes, sizes = survey(replace(corpus, read=read))
    distinct, groups = np.unique(hashes, return_inverse=True)
    target = min(HELD_OUT_SHARE * sizes.sum(), MOST_HELD_OUT)
    chosen = []
    held = 0.0
    for digest, size in zip(distinct, np.bincount(groups, weights=sizes), strict=True):
        if held >= target:
            break
        if held + size <= 2 * target:
            chosen.append(int(digest))
            held += size
    if held >= target / 2:
        return chosen, np.array(words)[np.isin(hashes, np.array(chosen, np.uint64))].tolist(), 0.0
    tail = float(target / sizes.sum())
    large = np.round(tail * sizes) >= SHORTEST_PIECE
    if not large.any():
        raise ToolkitError(f"{corpus.name} is too little to hold a part out. Give more --data, or --eval-data.")
    return hashes[large].tolist(), np.array(words)[large].tolist(), tail


def load_corpora(settings: RecipeSettings, *, streaming: bool = False) -> tuple[Corpus, dict[str, Corpus]]:
    """The training corpus, and the evaluation corpora by name (a lone one's is "").

    With no `data`, it is Python's standard library. With no `eval_data`, a part is held out, of each source if they
    have `weights`. With `streaming`, nothing is downloaded or read whole.
    """
    settings = copy(settings)
    settings.eval_data = list(dict.fromkeys(settings.eval_data))
    groups = source_groups(settings)
    found = {name: find_splits(settings, group, tables=False, streaming=streaming) for name, group in groups.items()}
    own_sets = {
        name: dict(zip(short_names([sources[0][0] for sources in scored]), scored, strict=True))
        for name, (_, scored) in found.items()
    }
    to_score = sets_to_score(settings, own_sets)
    root = cache_root(settings.cache_dir)
    plain = Reader(settings.text_column, settings.encoding, settings.delimiter, Layout.of(settings))

    # Each set has its name, its sources, and the characters that a stream reads of it ahead of training.
    scores_all = settings.eval_only and not settings.scores_held_out
    sample = sys.maxsize if scores_all else STREAM_SAMPLE
    sets = [(", ".join(groups[name]) or "Python's standard library", found[name][0], sample) for name in groups]
    sets += [(sources[0][0], sources, MOST_HELD_OUT) for sources in to_score.values()]
    tables = [[_table(named, plain) for named in sources] for _, sources, _ in sets]
    corpora = []
    for place, selection in enumerate(Selection.of(settings).fit(tables)):
        name, sources, size = sets[place]
        reader = replace(plain, selection=selection)
        corpora.append(
            _streamed(name, sources, reader, root, size) if streaming else _corpus(name, sources, reader, root)
        )
        if place >= len(groups) or not (settings.eval_only and to_score):
            _check_columns(corpora[-1], tables[place], reader)
    parts = dict(zip(groups, corpora, strict=False))
    scored = dict(zip(to_score, corpora[len(groups) :], strict=True))

    folds = settings.held_out_by == "tokens"
    plans = {name: Plan(part, folds=folds) for name, part in parts.items() if not own_sets[name]}
    avoided = [] if settings.held_out_by == "text" else list(plans.values())
    valid = {}
    for name in parts:
        if name in plans and scores_all:
            valid[name] = parts[name]
        elif name in plans:
            parts[name], valid[name] = hold_out(parts[name], plans[name], avoided)
    for name in parts if scored and not (settings.eval_only or settings.allow_overlap) else ():
        parts[name] = without_scored(parts[name], [*valid.values(), *scored.values()], folds=folds)
    return parts[""] if len(parts) == 1 else _together(parts), valid | scored


def _table(named: Named, reader: Reader) -> Table:
    """The source's records with all their columns. Plain text has none, and a Hub stream gives only a sample."""
    source = named[1]
    name = source_name(named)

    def read(events: Counter[str]) -> Iterator[Record]:
        if isinstance(source, Path) and format_suffix(source) not in RECORD_SUFFIXES:
            return
        if is_stream(source):
            shards = (stream_rows(source, name, shard) for shard in spread(source.num_shards, CHECKED_FILES))
            rows: Iterator[Any] = chain.from_iterable(islice(shard, CHECKED_RECORDS) for shard in shards)
        else:
            rows = read_rows(source, name, reader.encoding, reader.delimiter, events, layout=reader.layout)
        yield from (Record(dict(row), where) for where, row in rows if isinstance(row, Mapping))

    return Table(name, "", read, class_names(source))


def _check_columns(corpus: Corpus, tables: list[Table], reader: Reader) -> None:
    """Refuse a --text-column that no record has, and unused columns of verdicts and of text."""
    files, records = (CHECKED_FILES, CHECKED_RECORDS) if corpus.pieces else (None, None)

    def check() -> None:
        unused = UnusedColumns(reader.selection)
        for place in spread(len(tables), files):
            table = tables[place]
            column = None
            for record in islice(table.read(Counter()), records):
                if column is None:
                    given = Columns(record, partial(reader.selection.names, table)).find("--text-column", reader.column)
                    column = given or reader.text_columns([record.values], list(record.values), record.where)[0]
                if reader.selection.keeps(record.values):
                    row = Row(record, {"text": column})
                    row.get("text")  # This marks its columns as used.
                    unused.add(row)
        unused.check(corpus.name)

    if "*" not in reader.selection.ignored or "," in (reader.column or ""):
        cached_value(corpus.cache, "columns", corpus.key, check)


def _corpus(name: str, sources: list[Named], reader: Reader, root: Path) -> Corpus:
    def read(events: Counter[str]) -> Iterator[Document]:
        for spec, source in sources:
            yield from reader.read(source, spec, events)

    keys = [source_key(root, named) for named in sources]
    options = reader.column, reader.encoding, reader.delimiter, *reader.layout.key, *reader.selection.key
    return Corpus(name, fingerprint(keys, *options), root, read)


def _streamed(name: str, sources: list[Named], reader: Reader, root: Path, sample: int) -> Corpus:
    """Its sample is `sample` characters of pieces that are drawn without the run's seed."""
    pieces = cut_into_pieces(sources, reader, root)

    def everything(events: Counter[str]) -> Iterator[Document]:
        for turn in range(pieces.count):
            for document, happened in read_with_retries(pieces.read, *shuffled([turn], pieces.count, seed=0)):
                events.update(happened)
                yield from [document] if document else []

    def read(events: Counter[str]) -> Iterator[Document]:
        documents = everything(events)
        yield from up_to(documents, sample)
        if next(documents, None):
            events["characters after which the rest of the stream was left unread"] = sample

    return Corpus(name, fingerprint(pieces.key, sample, *reader.selection.key), root, read, pieces)


def _together(parts: dict[str, Corpus]) -> Corpus:
    first = next(iter(parts.values()))
    keys = [part.key for part in parts.values()]
    if len(set(keys)) < len(keys):
        raise ToolkitError("Two of the sources in --data are the same. Name it once, with the sum of their --weights.")

    def read(events: Counter[str]) -> Iterator[Document]:
        return chain.from_iterable(part.read(events) for part in parts.values())

    return Corpus(", ".join(part.name for part in parts.values()), fingerprint(keys), first.cache, read, weighted=parts)
