import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest

from toolkit.data.order import cut, evenly_spaced, shuffled, step_examples, steps_per_epoch
from toolkit.window import deal


def epoch_of(number, size, batch_size, seed):
    steps = math.ceil(size / batch_size)
    return [step_examples(number * steps + step, size, batch_size, seed) for step in range(1, steps + 1)]


def test_the_order_is_a_permutation_for_any_size():
    for size in [*range(1, 70), 255, 256, 257, 1023, 1024, 1025, 4097, 65537]:
        assert sorted(shuffled(range(size), size, seed=size)) == list(range(size))


def test_a_place_holds_the_same_example_whatever_is_asked_with_it():
    whole = shuffled(range(1000), 1000, 3)
    assert shuffled([999, 0, 17], 1000, 3) == [whole[999], whole[0], whole[17]]


def test_a_huge_data_set_is_drawn_from_evenly_without_listing_it():
    size = 10**15 + 7
    drawn = shuffled(range(4000), size, 0)
    tenths = Counter(10 * index // size for index in drawn)
    assert len(set(drawn)) == 4000
    assert sorted(tenths) == list(range(10))
    assert all(abs(count - 400) < 4 * math.sqrt(360) for count in tenths.values())


@pytest.mark.parametrize("size", [1000, 4096, 4097])
def test_an_example_says_nothing_of_its_place_or_its_neighbour(size):
    for seed in range(5):
        order = np.array(shuffled(range(size), size, seed))
        assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 4 / math.sqrt(size)
        assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 4 / math.sqrt(size)
        assert abs((np.diff(order) > 0).sum() - size / 2) < 4 * math.sqrt(size / 12)


def test_every_order_of_a_tiny_set_is_as_likely():
    counts = Counter(tuple(shuffled(range(3), 3, seed)) for seed in range(600))
    assert len(counts) == 6
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 20.5  # chi-squared, 5 degrees, p = 0.001


def test_each_epoch_and_seed_has_its_own_order():
    orders = {tuple(epoch_of(epoch, 30, 30, seed)[0]) for epoch in range(6) for seed in range(6)}
    assert len(orders) == 36


def test_an_epoch_holds_each_example_once_in_one_order_for_any_batch_size():
    draw = random.Random(0)
    for _ in range(40):
        size, batch_size, epoch, seed = draw.randint(1, 90), draw.randint(1, 40), draw.randrange(4), draw.randrange(99)
        batches = epoch_of(epoch, size, batch_size, seed)
        seen = [index for batch in batches for index in batch]
        assert sorted(seen) == list(range(size))
        assert [seen] == epoch_of(epoch, size, size, seed)
        assert all(len(batch) == batch_size for batch in batches[:-1])
        assert steps_per_epoch(size, batch_size) == len(batches)


def test_stored_runs_keep_their_order():
    """A change here makes every stopped run resume on other examples."""
    assert step_examples(1, size=10, batch_size=10, seed=0) == [9, 2, 5, 7, 0, 4, 8, 3, 6, 1]
    assert step_examples(2, size=10, batch_size=10, seed=0) == [9, 8, 4, 3, 7, 6, 2, 5, 0, 1]
    assert step_examples(7, size=1_000, batch_size=4, seed=1) == [660, 425, 527, 513]
    assert step_examples(12345, size=1_000_000_000, batch_size=3, seed=42) == [580632542, 178121535, 562486304]


def test_micro_batches_hold_each_example_once_longest_first():
    draw = random.Random(1)
    for _ in range(100):
        lengths, most = [draw.randint(1, 9) for _ in range(draw.randint(1, 30))], draw.randint(1, 12)
        parts = cut(lengths, most)
        places = [place for part in parts for place in part]
        assert sorted(places) == list(range(len(lengths)))
        assert [lengths[place] for place in places] == sorted(lengths, reverse=True)
        assert len(parts) == math.ceil(len(lengths) / most)
        assert max(map(len, parts)) <= most


def test_no_other_way_to_cut_a_batch_costs_less():
    draw = random.Random(2)
    for _ in range(100):
        lengths = [draw.randint(1, 40) for _ in range(draw.randint(1, 8))]
        most, pass_cost, ordered = draw.randint(1, 8), draw.randint(0, 30), sorted(lengths, reverse=True)
        costs = []
        for inner in (c for n in range(len(lengths)) for c in itertools.combinations(range(1, len(lengths)), n)):
            runs = [ordered[start:end] for start, end in itertools.pairwise([0, *inner, len(lengths)])]
            if max(map(len, runs)) <= most:
                costs.append(sum(pass_cost + len(run) * max(run) for run in runs))
        parts = cut(lengths, most, pass_cost)
        assert sorted(place for part in parts for place in part) == list(range(len(lengths)))
        assert max(map(len, parts)) <= most
        assert sum(pass_cost + len(part) * max(lengths[place] for place in part) for part in parts) == min(costs)


def test_equal_lengths_keep_their_order():
    assert cut([2, 5, 2, 5, 2], 2) == [[1, 3], [0, 2], [4]]


def test_each_micro_batch_counts_once_and_every_rank_makes_as_many_passes():
    for processes in range(1, 10):
        for count in range(1, 25):
            by_rank = [deal(range(count), 0, rank, processes) for rank in range(processes)]
            assert sorted(index for passes in by_rank for index, info in passes if not info.is_filler) == list(
                range(count)
            )
            assert {len(passes) for passes in by_rank} == {math.ceil(count / processes)}
            assert all(0 <= index < count for passes in by_rank for index, _ in passes)


def test_a_limited_sample_spans_the_whole_set():
    assert list(evenly_spaced(100, 4)) == [0, 25, 50, 75]
    assert list(evenly_spaced(3, 4)) == list(evenly_spaced(3, None)) == [0, 1, 2]
    assert all(len(set(evenly_spaced(size, 7))) == 7 for size in range(7, 40))
