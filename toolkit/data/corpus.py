"""A corpus, the part of it that is held out, and keeping what is scored from training."""

import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
import xxhash

from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.data.cache import cached_value
from toolkit.data.documents import Document
from toolkit.data.pieces import Pieces
from toolkit.data.splits import LEAKED, nothing_left

HELD_OUT_SHARE = 0.05
MOST_HELD_OUT = 4_000_000  # characters or ids: about a million targets, enough for a steady loss
SHORTEST_PIECE = 2  # of ready ids, one is no target
TEXT_FILE = re.compile(r"\.txt(\.\w+)?(,|$)", re.IGNORECASE)  # in a document's `where`
ROW_WORDS = 5  # A shorter line, such as a heading, may recur by chance.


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
