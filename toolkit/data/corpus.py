"""Documents to train on and to score. They are read only when the cache lacks what is made from them."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from toolkit.data.cache import cache_root
from toolkit.data.documents import Document, Reader
from toolkit.data.sources import Named, find_sources, short_names, source_key, standard_library, without_scored
from toolkit.errors import ToolkitError
from toolkit.fingerprint import fingerprint
from toolkit.settings import RecipeSettings

HELD_OUT_SHARE = 0.05
MOST_HELD_OUT = 4_000_000  # characters or ids: about a million targets, enough for a steady loss
SHORTEST_PIECE = 2  # of ready ids, one is no target


@dataclass(frozen=True)
class Corpus:
    """`read(events)` yields the documents, and counts in `events` what it drops or alters. `key` changes when
    their content does. `cache` is where things made from them are kept."""

    name: str
    key: str
    cache: Path
    read: Callable[[Counter[str]], Iterator[Document]]


def load_corpora(settings: RecipeSettings) -> tuple[Corpus, dict[str, Corpus]]:
    """The training corpus, and the evaluation corpora by name (a lone one's is "").

    With no `data`, it is Python's standard library. With no `eval_data`, a part is held out.
    """
    reader, root = Reader(settings.text_column, settings.encoding, settings.delimiter), cache_root(settings.cache_dir)
    specs = list(dict.fromkeys(settings.eval_data))
    scored = [[(spec, source) for source in find_sources(spec, evaluation=True)] for spec in specs]
    sources = [(spec, source) for spec in settings.data for source in find_sources(spec)]
    sources = sources or [("", path) for path in standard_library()]
    kept = without_scored(sources, [item for found in scored for item in found], settings.eval_only)
    train = _corpus(", ".join(settings.data) or "Python's standard library", kept, reader, root)
    if not scored:
        train, held_out = hold_out(train)
        return train, {"": held_out}
    corpora = [_corpus(spec, found, reader, root) for spec, found in zip(specs, scored, strict=True)]
    return train, dict(zip(short_names(specs), corpora, strict=True))


def _corpus(name: str, sources: list[Named], reader: Reader, root: Path) -> Corpus:
    def read(events: Counter[str]) -> Iterator[Document]:
        for spec, source in sources:
            yield from reader.read(source, spec, events)

    keys = [source_key(root, named) for named in sources]
    return Corpus(name, fingerprint(keys, reader.column, reader.encoding, reader.delimiter), root, read)


def content_hash(document: Document) -> int:
    return xxhash.xxh3_64_intdigest(str(document.content).encode())


def survey(corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """Each document's hash and size."""
    hashes, sizes = array("Q"), array("q")
    for document in corpus.read(Counter()):
        hashes.append(content_hash(document))
        sizes.append(len(document.content))
    if not sizes:
        raise ToolkitError(f"{corpus.name} holds no text.")
    return np.array(hashes, dtype=np.uint64), np.array(sizes, dtype=np.int64)


def hold_out(corpus: Corpus) -> tuple[Corpus, Corpus]:
    """Split off about 5%, by content alone: not by seed, name or order, and with exact duplicates on one side.

    Whole documents are held out. Where they are too few and large for that, the end of each large one is.
    """

    @cache
    def plan() -> tuple[set[int], float]:
        hashes, sizes = survey(corpus)
        distinct, groups = np.unique(hashes, return_inverse=True)
        target = min(HELD_OUT_SHARE * sizes.sum(), MOST_HELD_OUT)
        chosen, held = set(), 0.0
        for digest, size in zip(distinct, np.bincount(groups, weights=sizes), strict=True):
            if held >= target:
                break
            if held + size <= 2 * target:
                chosen.add(int(digest))
                held += size
        if held >= target / 2:
            return chosen, 0.0
        tail = float(target / sizes.sum())
        if round(tail * sizes.max()) < SHORTEST_PIECE:
            raise ToolkitError(f"{corpus.name} is too little to hold a part out. Give more --data, or --eval-data.")
        return set(), tail

    def part(held_out: bool) -> Corpus:
        def read(events: Counter[str]) -> Iterator[Document]:
            chosen, tail = plan()
            for document in corpus.read(Counter() if held_out else events):  # events are told once
                if (size := round(tail * len(document.content))) >= SHORTEST_PIECE:
                    yield document._replace(content=document.content[-size:] if held_out else document.content[:-size])
                elif (content_hash(document) in chosen) == held_out:
                    yield document

        name = f"the held-out part of {corpus.name}" if held_out else corpus.name
        return replace(corpus, name=name, key=fingerprint(corpus.key, "held out", held_out), read=read)

    return part(False), part(True)
