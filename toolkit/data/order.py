"""Which examples make up step n, and how they are cut into micro-batches. Every function here is pure."""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise

import numpy as np

from toolkit.base.seeds import derive_seed

ROUNDS = 8


def shuffled(places: Sequence[int], size: int, seed: int) -> list[int]:
    """Return what a random permutation of range(size) holds at `places`, without building the permutation.

    A Feistel network permutes the integers below a power of four; those that land past `size` go round again.
    Memory does not grow with the data, and the order does not depend on any library's generator.
    """
    half = np.uint64(max(3, math.ceil((size - 1).bit_length() / 2)))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_seed(seed, number)) for number in range(ROUNDS)]
    values = np.array(places, dtype=np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():
        left = values[pending] >> half
        right = values[pending] & mask
        for key in keys:
            left, right = right, left ^ (_mix(right + key) & mask)
        values[pending] = (left << half) | right
        pending = values >= size
    return values.tolist()


def _mix(x: np.ndarray) -> np.ndarray:
    """Scramble the bits with SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def steps_per_epoch(size: int, batch_size: int) -> int:
    return math.ceil(size / batch_size)


def step_examples(step: int, size: int, batch_size: int, seed: int) -> list[int]:
    """Return the examples of a step, counted from 1. An epoch holds each once, so its last batch may be short."""
    epoch, batch = divmod(step - 1, steps_per_epoch(size, batch_size))
    places = range(batch * batch_size, min((batch + 1) * batch_size, size))
    return shuffled(places, size, derive_seed(seed, "order", epoch))


def cut(lengths: Sequence[int], micro_batch_size: int, pass_cost: int | None = None) -> list[list[int]]:
    """Return micro-batches as places in `lengths`, with the longest examples first so that little padding is needed.

    All but the last hold `micro_batch_size` examples. If the cost of a pass is given in tokens, they may hold fewer,
    and the cuts are those that cost least in total.
    """
    order = sorted(range(len(lengths)), key=lambda place: -lengths[place])
    starts = list(range(0, len(order), micro_batch_size))
    if pass_cost is not None and len(set(lengths)) > 1:
        starts = _cheapest_starts([lengths[place] for place in order], micro_batch_size, pass_cost)
    return [order[start:end] for start, end in pairwise([*starts, len(order)])]


def _cheapest_starts(lengths: list[int], most: int, pass_cost: int) -> list[int]:
    """Return where each micro-batch starts, by dynamic programming.

    `costs[i]` is the least that the examples from i on can cost, and `ends[i]` is where their first pass then ends.
    """
    count = len(lengths)
    costs = np.zeros(count + 1, dtype=np.int64)
    ends = [count] * count
    for start in reversed(range(count)):
        sizes = np.arange(min(most, count - start), 0, -1)  # Of equally good sizes, the largest wins.
        options = sizes * lengths[start] + costs[start + sizes]
        costs[start] = pass_cost + options.min()
        ends[start] = start + int(sizes[options.argmin()])
    starts = [0]
    while ends[starts[-1]] < count:
        starts.append(ends[starts[-1]])
    return starts


def by_key(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return the places of each key, in the order in which the keys first appear."""
    places: dict[Hashable, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    return list(places.values())


def evenly_spaced(size: int, limit: int | None) -> Sequence[int]:
    """Return at most `limit` indices, evenly spaced, since a data set's first rows are seldom typical of it."""
    return range(size) if limit is None or size <= limit else [place * size // limit for place in range(limit)]
