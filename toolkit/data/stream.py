"""Rows from data that is never held, or tokenised, as a whole.

Each epoch takes the pieces in a new order, and fills one buffer after another with their documents. A buffer is
shuffled, tokenised and packed by itself, so a position is a buffer's beginning and a row of it. Every
process reads each buffer, but tokenises only its share, and gets the rest from the others.
"""

import copy
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count, takewhile
from typing import Any, NamedTuple, TypedDict

import numpy as np

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.base.seeds import derive_seed
from toolkit.data.corpus import Corpus, Document, read_with_retries
from toolkit.data.order import shuffled
from toolkit.data.tokens import Splitter, Tokens, batches, join

BUFFER = 16_000_000  # This counts characters, or ready ids.
MOST_DOCUMENTS = 200_000  # Each document in a buffer costs some 500 bytes, however short it is.
SAMPLE = 100_000


class Place(NamedTuple):
    """Where a buffer begins: at a `document` of the `piece` that has this turn in the order of the `epoch`."""

    epoch: int
    piece: int
    document: int


class Cursor(TypedDict):
    """A stream's position, as JSON. It is after `rows` rows of the buffer that begins at `place`.

    `digest` covers that buffer's tokens, and `events` counts what has been dropped up to that buffer's end.
    """

    seed: int
    place: list[int]
    rows: int
    digest: str
    events: dict[str, int]


class Share(NamedTuple):
    """This process's share of the tokenising. `on_all(work)` runs `work` on every process, and returns all results."""

    rank: int = 0
    processes: int = 1
    on_all: Callable[[Callable[[], Any]], list[Any]] = lambda work: [work()]

    def of(self, documents: list[Document]) -> list[Document]:
        """Return this process's stretch of the documents, which has about as many characters as any other's."""
        ends = np.cumsum([len(document.content) for document in documents])
        first, last = np.searchsorted(ends, ends[-1] * np.array([self.rank, self.rank + 1]) // self.processes, "right")
        return documents[first if self.rank else 0 : last]


class Stream:
    """Training data for a `Run`, from a corpus that was loaded with `streaming`. It repeats as often as needed.

    `pack` makes rows of tokens, as `CausalRows` does. `buffer` is the number of characters shuffled together.
    """

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Any,
        pack: Callable[[Tokens], Sequence[Any]],
        *,
        masked: bool = False,
        buffer: int = BUFFER,
    ) -> None:
        assert corpus.pieces, "Load the corpus with streaming=True."
        self.name = corpus.name
        self._pieces = corpus.pieces
        self._pack = pack
        self._size = buffer
        self._splitter = Splitter(copy.deepcopy(tokenizer), masked)  # A thread needs its own tokenizer.
        first = next(batches(corpus.read(Counter()), SAMPLE), [])
        tokens = self._splitter.part((part._replace(content=part.content[:SAMPLE]) for part in first), Counter())
        if not tokens.sizes.size:
            raise ToolkitError(f"{corpus.name} holds no text.")
        self.sample = pack(tokens)  # Trials use these rows, which have typical lengths.
        self.fingerprint = fingerprint(corpus.key, self._splitter.key, buffer, len(self.sample), self.sample[0])

    def rows(self, seed: int, cursor: Cursor | None = None) -> Generator[tuple[Any, Cursor], None, None]:
        """Yield the endless rows after `cursor`, each with the cursor after it. A cursor's seed overrides `seed`."""
        with closing(self.places(seed, cursor, Share())) as places:
            yield from ((rows[row], after) for rows, row, after in places)

    def places(
        self, seed: int, cursor: Cursor | None, share: Share
    ) -> Generator[tuple[Sequence[Any], int, Cursor], None, None]:
        """Like `rows`, but yield each row as its buffer and its index there. Every process must call this in step."""
        seed = cursor["seed"] if cursor else seed
        place = Place(*cursor["place"]) if cursor else Place(0, 0, 0)
        events = Counter(cursor["events"] if cursor else {})
        closed = threading.Event()
        own_parts = _one_ahead(self._own_parts(seed, place, closed, share))
        try:
            while True:
                (place, *others), parts, happened = zip(*share.on_all(own_parts.__next__), strict=True)
                if any(other != place for other in others):
                    raise ToolkitError(f"{self.name} differs between processes. Give all of them the same files.")
                tokens = join(parts)
                if cursor and tokens.fingerprint != cursor["digest"]:
                    raise ToolkitError(f"{self.name} has changed at the run's position. Restore it, or start again.")
                if cursor is None:  # A cursor's events already include those of its buffer.
                    new = sum(happened, Counter[str]())
                    for event in new.keys() - events.keys():
                        note(f"{self.name}: {event}: {new[event]:,} so far. results.json will have the total.")
                    events += new
                rows = self._pack(tokens)
                skip = cursor["rows"] if cursor else 0
                cursor = None
                at = Cursor(seed=seed, place=[*place], rows=0, digest=tokens.fingerprint, events=dict(events))
                order = shuffled(range(skip, len(rows)), len(rows), derive_seed(seed, "rows", *place))
                for done, row in enumerate(order, skip + 1):
                    yield rows, row, at | {"rows": done}
        finally:
            closed.set()

    def _own_parts(self, seed: int, start: Place, closed: threading.Event, share: Share) -> Iterator[Any]:
        """Yield each buffer's place, and this process's tokens and events for it. No buffer spans two epochs."""
        for epoch in count(start.epoch):
            place = start if epoch == start.epoch else Place(epoch, 0, 0)
            events: Counter[str] = Counter()
            documents = []
            size = 0
            for document, after in takewhile(lambda _: not closed.is_set(), self._epoch(seed, place, events)):
                if document is not None:
                    documents.append(_compact(document))
                    size += len(document.content)
                if documents and (size >= self._size or len(documents) >= MOST_DOCUMENTS or document is None):
                    order = shuffled(range(len(documents)), len(documents), derive_seed(seed, "documents", *place))
                    own = takewhile(lambda _: not closed.is_set(), share.of([documents[at] for at in order]))
                    own_events = Counter() if share.rank else events.copy()  # Only rank 0 counts those of reading.
                    yield place, self._splitter.part(own, own_events), own_events
                    documents = []
                    size = 0
                    place = after
                    events.clear()
            if closed.is_set():
                return

    def _epoch(self, seed: int, start: Place, events: Counter[str]) -> Iterator[tuple[Document | None, Place]]:
        """Yield the rest of an epoch's documents and then None, each with the place after it."""
        epoch = start.epoch
        pieces = self._pieces
        for turn in range(start.piece, pieces.count):
            (number,) = shuffled([turn], pieces.count, derive_seed(seed, "pieces", epoch))
            skip = start.document if turn == start.piece else 0
            for done, (document, happened) in enumerate(read_with_retries(pieces.read, number, skip), skip + 1):
                events.update(happened)
                if document is not None:
                    yield document, Place(epoch, turn, done)
        yield None, Place(epoch + 1, 0, 0)


def _compact(document: Document) -> Document:
    """Store ready ids as an array, because a list takes 36 bytes for each."""
    if not isinstance(document.content, str):
        with suppress(OverflowError):  # Tokenising reports such an id.
            return document._replace(content=array("i", document.content))
    return document


def _one_ahead(source: Iterator[Any]) -> Iterator[Any]:
    """Yield the items. While one is in use, a thread makes the next."""
    thread = ThreadPoolExecutor(1)
    try:
        coming = thread.submit(source.__next__)
        while True:
            item = coming.result()
            coming = thread.submit(source.__next__)
            yield item
    finally:
        thread.shutdown(wait=False)
