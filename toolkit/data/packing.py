"""Rows of a fixed length over tokenised documents. Nothing is copied until a row is asked for."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from toolkit.base.fingerprint import fingerprint
from toolkit.data.tokens import CachedTokens, Tokens

Packing = Literal["apart", "joined", "none"]


class _Packed(Sequence[dict[str, Any]]):
    """The documents' positions are laid end to end, less `unused` for each, and that line is cut into rows.

    `_starts` holds where each document begins on the line. Unless it `packs`, each document begins a new row.
    """

    added = 0  # This many special tokens are put around each row.

    def __init__(self, tokens: Tokens, width: int, unused: int, packs: bool, *details: object) -> None:
        self.tokens = tokens
        self.width = width
        self.fingerprint = fingerprint(tokens.fingerprint, width, unused, *details)
        self._starts = tokens.offsets - unused * np.arange(len(tokens.offsets))
        self.events = tokens.info["events"] if isinstance(tokens, CachedTokens) else {}
        self.dropped = sum(count for event, count in self.events.items() if "documents dropped" in event)
        self.token_count = int(self._starts[-1])
        self._first_rows: np.ndarray | None = None
        if not packs:
            rows_per_document = (np.diff(self._starts) + width - 1) // width
            self._first_rows = np.append(0, rows_per_document.cumsum())

    def __len__(self) -> int:
        return math.ceil(self.token_count / self.width) if self._first_rows is None else int(self._first_rows[-1])

    def lengths(self, indices: Sequence[int]) -> list[int]:
        begin, end = self._spans(np.asarray(indices, np.int64))
        return (end - begin + self.added).tolist()

    def _spans(self, rows: Any) -> tuple[Any, Any]:
        """Return where one row, or each of an array of rows, begins and ends on the line."""
        if self._first_rows is None:
            return rows * self.width, np.minimum((rows + 1) * self.width, self.token_count)
        documents = np.searchsorted(self._first_rows, rows, side="right") - 1
        begin = self._starts[documents] + (rows - self._first_rows[documents]) * self.width
        return begin, np.minimum(begin + self.width, self._starts[documents + 1])

    def _segments(self, index: int) -> Iterator[tuple[int, int, int]]:
        """Yield (document, first position in it, number of positions) for each part of row `index`."""
        begin, end = self._spans(range(len(self))[index])
        starts = self._starts
        for document in range(np.searchsorted(starts, begin, side="right") - 1, np.searchsorted(starts, end)):
            first = max(begin, starts[document])
            yield document, int(first - starts[document]), int(min(end, starts[document + 1]) - first)

    def _document(self, number: int) -> np.ndarray:
        return self.tokens.ids[self.tokens.offsets[number] : self.tokens.offsets[number + 1]]


class CausalRows(_Packed):
    """Examples for `CausalLM`, in which every token but a document's first is a target exactly once.

    Targets come already shifted, so none is lost at a row's edge, and none crosses from one document to the next.
    With `packing` "apart", documents share rows but do not see one another; with "joined" they do; with "none",
    each starts a row of its own.
    """

    def __init__(self, tokens: Tokens, max_length: int, packing: Packing = "apart") -> None:
        super().__init__(tokens, max_length, 1, packing != "none", packing)
        self.packing = packing

    def __getitem__(self, index: Any) -> Any:
        inputs = []
        targets = []
        size = 0.0
        for number, first, count in self._segments(index):
            document = self._document(number)
            inputs.append(document[first : first + count])
            targets.append(document[first + 1 : first + 1 + count])
            size += self.tokens.sizes[number] * count / (len(document) - 1)
        row = {
            "input_ids": np.concatenate(inputs, dtype=np.int64),
            "shift_labels": np.concatenate(targets, dtype=np.int64),
        }
        if self.packing == "apart":
            row["position_ids"] = np.concatenate([np.arange(len(part)) for part in inputs])
        return row | {"bytes": float(size)}


class MaskedRows(_Packed):
    """Examples for `MaskedLM`. Each is a stretch of one document between CLS and SEP, so documents stay apart."""

    added = 2

    def __init__(self, tokens: Tokens, max_length: int) -> None:
        super().__init__(tokens, max_length - 2, 2, False)

    def __getitem__(self, index: Any) -> Any:
        ((number, first, count),) = self._segments(index)
        document = self._document(number)
        parts = [document[:1], document[1 + first : 1 + first + count], document[-1:]]
        return {"input_ids": np.concatenate(parts, dtype=np.int64)}
