"""A user's own stream or loader, in a user's own loop."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import toolkit as tk
from tests.support.processes import launch, outcomes


class Numbers(IterableDataset):
    """Like most streams, it splits itself among a loader's workers."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.numbers[worker.id :: worker.num_workers] if worker else self.numbers)


def loss_fn(model, numbers):
    return tk.Loss((model(torch.ones(len(numbers), 1))[:, 0] - numbers).square(), predictions=numbers)


def loop(folder, shards, workers=0, presplit=False, stop_after=None):
    """Returns each step's numbers on this rank, the weight, and the evaluation's."""
    accelerator = tk.create_accelerator("fp32")
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    loader = DataLoader(Numbers(shards[accelerator.process_index]), 2, num_workers=workers)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
    progress, steps = tk.resume(accelerator, folder), []
    for window in progress.windows(loader, epochs=2, presplit=presplit):
        tk.update(accelerator, optimizer, tk.backward(accelerator, model, window, loss_fn))
        steps.append(window[0][: window.info[0].real_rows].tolist())
        if progress.step == stop_after:
            progress.save()
            break
    scored = tk.evaluate(accelerator, model, loader, loss_fn, presplit=presplit).predictions
    return steps, next(model.parameters()).item(), sorted(map(int, scored))


def stopped_and_resumed(*arguments):
    return loop(*arguments, stop_after=2), loop(*arguments)


@pytest.mark.parametrize(
    ("shards", "workers", "presplit"),
    [
        ([range(16)] * 2, 0, False),
        ([range(16)] * 2, 2, False),
        ([range(0, 16, 2), range(1, 16, 2)], 2, True),
        ([range(3), range(3, 8)], 0, True),
        ([range(0), range(5)], 0, True),
    ],
)
def test_each_row_counts_once_in_each_epoch_and_all_ranks_end_on_one_step(tmp_path, shards, workers, presplit):
    """D12, H1. The loop is stopped and resumed in its first epoch."""
    before, after = zip(*launch(2, stopped_and_resumed, tmp_path, shards, workers, presplit), strict=True)
    ranks = [first[0] + second[0] for first, second in zip(before, after, strict=True)]
    steps, numbers, weight = [a + b for a, b in zip(*ranks, strict=True)], sorted({*shards[0], *shards[1]}), 0.0
    for epoch in (steps[: len(steps) // 2], steps[len(steps) // 2 :]):
        assert sorted(number for step in epoch for number in step) == numbers
    for step in steps:
        weight -= 0.1 * sum(2 * (weight - number) for number in step) / len(step)
    assert [rank[1:] for rank in after] == [(pytest.approx(weight, rel=1e-6), numbers)] * 2


@pytest.mark.parametrize(
    ("shards", "presplit", "message"),
    [([range(3), range(3, 8)], False, "pass presplit=True"), ([range(8)] * 2, True, "train on the same rows")],
)
def test_a_stream_that_is_split_twice_or_not_at_all_is_refused(tmp_path, shards, presplit, message):
    """D12."""
    assert all(message in failure.message for failure in outcomes(2, loop, tmp_path, shards, 0, presplit))


def shuffled_epochs(folder):
    torch.manual_seed(0)
    accelerator = tk.create_accelerator("fp32")
    _, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(range(12), 3, shuffle=True))
    return [window[0].tolist() for window in tk.resume(accelerator, folder).windows(loader, epochs=2)]


def test_a_shuffled_loader_has_one_order_on_any_process_count(tmp_path):
    first, second = launch(2, shuffled_epochs, tmp_path)
    assert [batch for pair in zip(first, second, strict=True) for batch in pair] == shuffled_epochs(tmp_path)
