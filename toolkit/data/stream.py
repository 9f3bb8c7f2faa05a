"""Rows from data that is never held, or tokenised, as a whole.

Each epoch takes the pieces in a new order, and fills one buffer after another with their documents. A buffer is
shuffled, tokenised and packed by itself, so a position is a buffer's beginning and a row of it. Every
process reads each buffer, but tokenises only its share, and gets the rest from the others.
"""

import copy
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any, NamedTuple, TypedDict, TypeVar

import numpy as np

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.base.seeds import derive_seed
from toolkit.data.corpus import Corpus
from toolkit.data.documents import Document, read_with_retries, up_to
from toolkit.data.order import shuffled
from toolkit.data.tokens import Part, Splitter, Tokens, join

T = TypeVar("T")
BUFFER = 16_000_000  # characters, or ready ids
MOST_DOCUMENTS = 200_000  # in a buffer: each costs some 500 bytes, however short it is
SAMPLE = 100_000


class Place(NamedTuple):
    epoch: int
    piece: int  # in the epoch's order
    document: int  # in the piece


class Cursor(TypedDict):
    """Where a stream stands, as JSON: after `rows` rows of the buffer that begins at `place`."""

    seed: int
    place: list[int]
    rows: int
    digest: str  # of that buffer's tokens
    events: dict[str, int]  # what has been dropped or altered, up to that buffer's end


class Share(NamedTuple):
    """`on_all(work)` runs it on every process, and returns all their results."""

    rank: int = 0
    processes: int = 1
    on_all: Callable[[Callable[[], Any]], list[Any]] = lambda work: [work()]

    def of(self, documents: list[Document]) -> list[Document]:
        """This process's stretch of them, of about as many characters as any other's."""
        ends = np.cumsum([len(document.content) for document in documents])
        first, last = np.searchsorted(ends, ends[-1] * np.array([self.rank, self.rank + 1]) // self.processes, "right")
        return documents[first if self.rank else 0 : last]


class _OwnPart(NamedTuple):
    place: Place
    tokens: Part
    events: Counter[str]


@dataclass
class _Buffer:
    place: Place
    rows: Sequence[Any]
    digest: str
    events: Counter[str]


class Stream:
    """Training data for a `Run`, from a corpus that was loaded with `streaming`. It goes round as often as needed.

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
        if corpus.pieces is None:
            raise ToolkitError("The corpus cannot be streamed. Load it with load_corpora(settings, streaming=True).")
        self.name = corpus.name
        self._pieces = corpus.pieces
        self._pack = pack
        self._size = buffer
        self._splitter = Splitter(copy.deepcopy(tokenizer), masked)  # its own, since it works in a thread
        first = [part._replace(content=part.content[:SAMPLE]) for part in up_to(corpus.read(Counter()), SAMPLE)]
        tokens = self._splitter.hold(first, Counter())
        if not tokens.sizes.size:
            raise ToolkitError(f"{corpus.name} holds no text.")
        self.sample = pack(tokens)  # for trials, and for typical lengths
        self.fingerprint = fingerprint(corpus.key, self._splitter.key, buffer, len(self.sample), self.sample[0])

    def rows(self, seed: int, cursor: Cursor | None = None) -> Generator[tuple[Any, Cursor], None, None]:
        """The endless rows after `cursor`, whose own seed then holds, each with the cursor after it."""
        with closing(self.places(seed, cursor, Share())) as places:
            yield from ((rows[row], after) for rows, row, after in places)

    def places(
        self, seed: int, cursor: Cursor | None, share: Share
    ) -> Generator[tuple[Sequence[Any], int, Cursor], None, None]:
        """Like `rows`, with each as its buffer's rows and its index there. All the processes take them alike."""
        seed, place = (cursor["seed"], Place(*cursor["place"])) if cursor else (seed, Place(0, 0, 0))
        events = Counter(cursor["events"] if cursor else {})
        epoch = place.epoch
        closed = threading.Event()
        own_parts = _one_ahead(self._own_parts(seed, place, closed, share))
        try:
            while True:
                buffer = self._joined(share.on_all(own_parts.__next__))
                if cursor is not None and buffer.digest != cursor["digest"]:
                    raise ToolkitError(f"{self.name} has changed where the run had got to. Restore it, or start again.")
                if cursor is None:
                    for event in buffer.events.keys() - events.keys():
                        note(
                            f"{self.name}: {event}: {buffer.events[event]:,} so far. results.json will have the total."
                        )
                    events += buffer.events
                if epoch == 0 and buffer.place.epoch:
                    epoch = buffer.place.epoch
                    note(f"{self.name} has been read to its end, and is now repeated in a new order.")
                size = len(buffer.rows)
                skip = cursor["rows"] if cursor else 0
                cursor = None
                at = Cursor(seed=seed, place=[*buffer.place], rows=0, digest=buffer.digest, events=dict(events))
                order = shuffled(range(skip, size), size, derive_seed(seed, "rows", *buffer.place))
                for done, row in enumerate(order, skip + 1):
                    yield buffer.rows, row, at | {"rows": done}
        finally:
            closed.set()

    def _joined(self, parts: list[_OwnPart]) -> _Buffer:
        if len({part.place for part in parts}) > 1:
            raise ToolkitError(f"{self.name} differs between processes. Give all of them the same files.")
        tokens = join(part.tokens for part in parts)
        events = sum((part.events for part in parts), Counter[str]())
        return _Buffer(parts[0].place, self._pack(tokens), tokens.fingerprint, events)

    def _own_parts(self, seed: int, start: Place, closed: threading.Event, share: Share) -> Iterator[_OwnPart]:
        """Of each buffer. None spans two epochs, so each epoch has every document once."""
        for epoch in count(start.epoch):
            place = start if epoch == start.epoch else Place(epoch, 0, 0)
            events: Counter[str] = Counter()
            documents = []
            size = 0
            is_empty = not (place.piece or place.document)
            for document, after in takewhile(lambda _: not closed.is_set(), self._epoch(seed, place, events)):
                if document is not None:
                    documents.append(_compact(document))
                    size += len(document.content)
                if documents and (size >= self._size or len(documents) >= MOST_DOCUMENTS or document is None):
                    order = shuffled(range(len(documents)), len(documents), derive_seed(seed, "documents", *place))
                    own = takewhile(lambda _: not closed.is_set(), share.of([documents[at] for at in order]))
                    own_events = Counter() if share.rank else events.copy()  # those of reading are every process's
                    yield _OwnPart(place, self._splitter.part(own, own_events), own_events)
                    documents = []
                    size = 0
                    place = after
                    is_empty = False
                    events.clear()
            if closed.is_set():
                return
            if is_empty:
                raise ToolkitError(f"{self.name} holds no text.")

    def _epoch(self, seed: int, start: Place, events: Counter[str]) -> Iterator[tuple[Document | None, Place]]:
        """The rest of an epoch's documents and then None, each with the place after it."""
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
    """A list of ids takes 36 bytes for each."""
    if not isinstance(document.content, str):
        with suppress(OverflowError):  # tokenising names such an id
            return document._replace(content=array("i", document.content))
    return document


def _one_ahead(items: Iterable[T]) -> Iterator[T]:
    """While one item is in use, a thread makes the next."""
    source = iter(items)
    thread = ThreadPoolExecutor(1)
    try:
        coming = thread.submit(source.__next__)
        while True:
            item = coming.result()
            coming = thread.submit(source.__next__)
            yield item
    finally:
        thread.shutdown(wait=False)
