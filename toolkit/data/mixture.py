"""Several data sets read as one: mixed by weight, or picked from for one step."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, groupby
from typing import Any

from torch.utils.data import TensorDataset

from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import derive_seed
from toolkit.data.order import shuffled
from toolkit.data.stream import Stream


def mix(sources: Mapping[str, Any], weights: Sequence[float]) -> Any:
    """Return training data that draws from named data sets or streams, in the proportions of `weights`.

    Each source goes through epochs of its own, and has its loss logged as `loss_<name>`. A lone source is returned.
    """
    if len(sources) == 1 and len(weights) <= 1:
        return next(iter(sources.values()))
    return Mixture(sources, weights)


def parts_of(data: Any) -> list[Any]:
    """Return a mixture's sources, or else the data itself in a list."""
    return list(data.sources.values()) if isinstance(data, Mixture) else [data]


def is_streamed(data: Any) -> bool:
    return any(isinstance(part, Stream) for part in parts_of(data))


def sample_of(data: Any) -> Any:
    """Return examples that can be indexed: all of them, or a stream's first few."""
    return data.sample if isinstance(data, Stream) else data


class Mixture:
    """Weighted sources, indexed end to end. Which examples a step takes is a function of the step alone."""

    def __init__(self, sources: Mapping[str, Any], weights: Sequence[float | Fraction]) -> None:
        if len(weights) != len(sources) or not all(0 < weight < math.inf for weight in weights):
            raise ToolkitError(f"Give one weight above 0 for each of the {len(sources)} sources, not {list(weights)}.")
        self.sources = dict(sources)
        self._names = list(sources)
        exact = [Fraction(str(weight)) for weight in weights]
        self.shares = {name: weight / sum(exact) for name, weight in zip(sources, exact, strict=True)}
        self._firsts = [0, *accumulate(len(sample_of(part)) for part in sources.values())]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Any:
        part = bisect_right(self._firsts, range(len(self))[index]) - 1
        return sample_of(self.sources[self._names[part]])[index - self._firsts[part]]

    def taken(self, total: int) -> dict[str, int]:
        """Return how many of the first `total` examples each source gives.

        Each source takes its share of what the earlier sources left. So no count ever falls as the total grows, and
        each is off by less than the number of sources.
        """
        counts = {}
        rest = Fraction(1)
        for name, share in self.shares.items():
            counts[name] = math.floor(total * share / rest + Fraction(1, 2))
            total -= counts[name]
            rest -= share
        return counts

    def turns(self, step: int, batch_size: int) -> dict[str, range]:
        """Return the places in each source's endless order for step `step`, which counts from 1."""
        before = self.taken((step - 1) * batch_size)
        after = self.taken(step * batch_size)
        return {name: range(before[name], after[name]) for name in self.sources}

    def indices(self, name: str, places: range, seed: int) -> list[int]:
        """Return the indices of the examples that stand at `places` in an indexed source's order."""
        size = len(self.sources[name])
        found = []
        for epoch, part in groupby(places, lambda place: place // size):
            found += shuffled([p % size for p in part], size, derive_seed(seed, "mix", self._names.index(name), epoch))
        return found


def is_plain(data: Any) -> bool:
    """Return whether the examples are stored, in memory or in Arrow, and no code of the user's makes them."""
    is_plain_arrow = type(data).__module__.startswith("datasets.") and data.format["type"] != "custom"
    return type(data) in (list, tuple, TensorDataset) or is_plain_arrow


def stored_lengths(data: Any, indices: Sequence[int]) -> list[int] | None:
    """Return the examples' numbers of tokens, if the data is the toolkit's own and knows them without reading."""
    is_own = type(data).__module__.startswith("toolkit.") and hasattr(data, "lengths")
    return data.lengths(indices) if is_own else None


class Picks:
    """A step's examples from several data sets, by their places, so that a process reads only those that it runs."""

    def __init__(self) -> None:
        self._places: list[tuple[Any, int]] = []
        self._lengths: list[Any] = []

    def add(self, data: Any, indices: Sequence[int]) -> None:
        self._places += [(data, index) for index in indices]
        self._lengths += stored_lengths(data, indices) or [None] * len(indices)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, place: int) -> Any:
        data, index = self._places[place]
        return data[index]

    def lengths(self, indices: Sequence[int]) -> list[int] | None:
        return None if None in self._lengths else [self._lengths[place] for place in indices]
