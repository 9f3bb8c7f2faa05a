"""Bringing a plain loop over to the helpers."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import launch

ROWS = models.rows(11)


def collate(rows):
    labels = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True, -100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def own_loss(model, batch):
    return tk.Loss.from_mean(model(**batch).loss, (batch["labels"][:, 1:] != -100).sum())


def with_the_models_own_loss():
    accelerator = tk.create_accelerator("fp32")
    model, loader = accelerator.prepare(models.llama(), DataLoader(ROWS, 2, collate_fn=collate))
    (window,) = tk.windows(accelerator, loader, accumulation=6)
    scores = tk.backward(accelerator, model, window, own_loss)
    scored = tk.evaluate(accelerator, model, loader, own_loss)
    return plain.gradients(model), scores.loss, scored.loss, scores.examples, scored.examples


@pytest.mark.parametrize("processes", [1, 4])
def test_a_models_own_mean_loss_is_weighted_by_its_count(processes):
    model = models.llama()
    loss = plain.mean_loss(model, ROWS)
    loss.backward()
    for found in launch(processes, with_the_models_own_loss):
        torch.testing.assert_close(
            found, (plain.gradients(model), loss.item(), loss.item(), 11, 11), rtol=1e-5, atol=1e-6
        )


def test_a_mean_over_no_targets_counts_for_nothing():
    accelerator = tk.create_accelerator("fp32")
    model = models.llama()
    empty = collate(ROWS[:1]) | {"labels": torch.full((1, len(ROWS[0]["input_ids"])), -100)}
    scores = tk.backward(accelerator, model, [empty, collate(ROWS)], own_loss)
    expected = models.llama()
    loss = plain.mean_loss(expected, ROWS)
    loss.backward()
    assert scores.loss == pytest.approx(loss.item())
    torch.testing.assert_close(plain.gradients(model), plain.gradients(expected))


@pytest.mark.parametrize(("mean", "count"), [(None, 2), (torch.ones(2), 2), (torch.ones(()), torch.ones(2))])
def test_from_mean_refuses_what_is_not_one_mean_and_one_count(mean, count):
    with pytest.raises(tk.ToolkitError, match="from_mean takes"):
        tk.Loss.from_mean(mean, count)


def lengths(folder, limits):
    """For each launch's limits: the length that the windows claim, how many there are, and the step after them."""
    found = []
    for limit in limits:
        accelerator = tk.create_accelerator("fp32")
        accelerator.prepare(nn.Linear(1, 1))
        progress = tk.resume(accelerator, folder)
        windows = progress.windows(DataLoader(range(21), 2), accumulation=2, **limit)
        found.append((len(windows), sum(1 for _ in windows), progress.step))
        progress.save()
    return found


@pytest.mark.parametrize(("processes", "per_epoch"), [(1, 6), (2, 3)])
def test_windows_know_how_many_are_left_and_end_after_so_many_steps(tmp_path, processes, per_epoch):
    limits = [{"steps": 2}, {"steps": 7}, {"steps": 7}, {"epochs": 3, "steps": 100}]
    last = 3 * per_epoch
    assert launch(processes, lengths, tmp_path, limits)[0] == [
        (2, 2, 2),
        (5, 5, 7),
        (0, 0, 7),
        (last - 7, last - 7, last),
    ]


def test_a_streams_windows_have_a_length_only_with_steps(tmp_path):
    class Numbers(IterableDataset):
        def __iter__(self):
            return iter(range(5))

    accelerator = tk.create_accelerator("fp32")
    accelerator.prepare(nn.Linear(1, 1))
    progress = tk.resume(accelerator, tmp_path)
    assert len(progress.windows(DataLoader(Numbers()), steps=8)) == 8
    with pytest.raises(TypeError, match="steps="):
        len(progress.windows(DataLoader(Numbers())))
    assert len(list(progress.windows(DataLoader(Numbers())))) == 5


def test_windows_honour_the_samplers_epoch_and_move_it_on():
    accelerator = tk.create_accelerator("fp32")
    sampler = DistributedSampler(range(20), num_replicas=1, rank=0)
    sampler.set_epoch(7)
    loader = DataLoader(range(20), 20, sampler=sampler)
    for epoch in (7, 8):
        ((batch,),) = tk.windows(accelerator, loader)
        assert batch.tolist() == torch.randperm(20, generator=torch.Generator().manual_seed(epoch)).tolist()


@pytest.mark.parametrize("owner", ["loader", "sampler"])
def test_a_loaders_own_generator_fixes_the_order(owner):
    def order(own_seed, global_seed):
        torch.manual_seed(global_seed)
        generator = torch.Generator().manual_seed(own_seed)
        if owner == "loader":
            loader = DataLoader(range(20), 20, shuffle=True, generator=generator)
        else:
            loader = DataLoader(range(20), 20, sampler=torch.utils.data.RandomSampler(range(20), generator=generator))
        ((batch,),) = tk.windows(tk.create_accelerator("fp32"), loader)
        return batch.tolist()

    assert order(1, 0) == order(1, 5) != order(2, 0)
