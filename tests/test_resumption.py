"""A user's own loop, with a model that is no transformer."""

import os
import random
import signal

import numpy as np
import pytest
import torch
from accelerate import DataLoaderConfiguration
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import launch, outcomes
from tests.support.scaler import accelerator_with_scaler


class Noisy(Dataset):
    """Numbered examples, with noise from each global generator."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = torch.rand(4) + random.random() + np.random.rand()
        return {"id": index, "x": noise + torch.arange(4.0) * index / self.size, "y": index % 3}


class Stream(IterableDataset):
    def __init__(self, size):
        self.examples = Noisy(size)

    def __iter__(self):
        return (self.examples[index] for index in random.sample(range(len(self.examples)), len(self.examples)))


class InPlaceShuffle:
    """A batch sampler whose order in each epoch depends on the last one's."""

    def __init__(self, size):
        self.order, self.draw = list(range(size)), random.Random(0)

    def __len__(self):
        return (len(self.order) + 1) // 2

    def __iter__(self):
        self.draw.shuffle(self.order)
        return (self.order[start : start + 2] for start in range(0, len(self.order), 2))


def make_loader(kind, size, batch_size):
    if kind == "stream":
        return DataLoader(Stream(size), batch_size)
    options = {
        "shuffled": {"shuffle": True},
        "seedable": {"shuffle": True},
        "own generator": {"shuffle": True, "generator": torch.Generator().manual_seed(7)},
        "workers": {"shuffle": True, "num_workers": 2},
        "weighted": {"sampler": WeightedRandomSampler(range(1, size + 1), size)},
        "own sampler": {"batch_sampler": InPlaceShuffle(size), "batch_size": 1},
    }[kind]
    return DataLoader(Noisy(size), **{"batch_size": batch_size} | options)


def network():
    torch.manual_seed(0)
    width = 1000 if os.environ.get("WORLD_SIZE") == "3" else 4  # Several of DDP's buckets matter only on three.
    hidden = [nn.Linear(4, 300), nn.Dropout(0.5), nn.Tanh(), nn.Linear(300, width), nn.Linear(width, 300)]
    return nn.Sequential(*hidden, nn.Linear(300, 3))


def loss_fn(model, batch):
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


def loop(folder, stop=None, kind="shuffled", size=12, batch_size=2, accumulation=1, epochs=4, scaled=False, kill=False):
    """Each step's (number, ids, loss, rate), and the weights at the end."""
    random.seed()  # as in a new process
    np.random.seed()
    configuration = DataLoaderConfiguration(use_seedable_sampler=kind == "seedable")
    accelerator = tk.create_accelerator("fp32", dataloader_config=configuration)
    if scaled:
        accelerator = accelerator_with_scaler(growth_interval=2)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = make_loader(kind, size, batch_size)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    torch.manual_seed(100 + accelerator.process_index)
    progress, steps = tk.resume(accelerator, folder), []
    for window in progress.windows(loader, accumulation, epochs):
        scores = tk.backward(accelerator, model, window, loss_fn)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        ids = [i for batch in window for i in batch["id"].tolist()]
        scale = accelerator.scaler.get_scale() if scaled else None
        steps.append((progress.step, ids, scores.loss, scheduler.get_last_lr(), scale))
        if progress.step == stop:
            if kill:
                os.kill(os.getpid(), signal.SIGKILL)
            progress.save()
            break
        if kill and progress.every(3):
            progress.save()
    return steps, plain.weights(model)


def unbroken_and_legs(folder, stops, **options):
    return loop(folder / "unbroken", **options), [loop(folder / "broken", stop, **options) for stop in [*stops, None]]


def assert_resumes(folder, processes, stops, **options):
    """A run stopped at each of `stops` equals an unbroken one, on every rank. Returns the unbroken run's steps."""
    ranks = launch(processes, unbroken_and_legs, folder, stops, **options)
    for (steps, weights), legs in ranks:
        assert [leg_steps[-1][0] for leg_steps, _ in legs[:-1]] == stops
        assert [step for leg_steps, _ in legs for step in leg_steps] == steps
        plain.assert_identical(legs[-1][1], weights)
    return [steps for (steps, _), _ in ranks]


@pytest.mark.parametrize("processes", [1, 3])
def test_resuming_inside_the_second_epoch_is_bit_identical_to_the_end(tmp_path, processes):
    """R1, R2, R6."""
    per_epoch = 6 // processes
    ranks = assert_resumes(tmp_path, processes, [per_epoch + 1])
    ids = [i for step in zip(*ranks, strict=True) for rank in step for i in rank[1]]
    epochs = [tuple(ids[start : start + 12]) for start in range(0, 48, 12)]
    assert all(sorted(epoch) == list(range(12)) for epoch in epochs)
    assert len(set(epochs)) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["shuffled", "stream", "seedable", "own generator", "workers", "weighted", "own sampler"]
)
def test_resuming_again_and_again_never_goes_backwards(tmp_path, kind):
    """R3."""
    assert_resumes(tmp_path, 1, [3, 6, 13], kind=kind, size=20, epochs=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stream", "seedable", "own sampler"])
def test_other_loaders_resume_on_uneven_ranks(tmp_path, kind):
    assert_resumes(tmp_path, 2, [4], kind=kind, size=9, epochs=2)


def test_resuming_works_from_every_step_under_accumulation(tmp_path):
    """R4, R5. Step 3 is the last of an epoch, and step 6 the last of the run."""
    (steps,) = assert_resumes(tmp_path, 1, [1, 2, 3, 4, 5, 6], size=20, accumulation=4, epochs=2)
    assert [len(step[1]) for step in steps] == [8, 8, 4] * 2


def test_the_scaler_resumes(tmp_path):
    (steps,) = assert_resumes(tmp_path, 1, [3], epochs=1, scaled=True)
    assert [step[-1] for step in steps] == [1024, 2048, 2048, 4096, 4096, 8192]


@pytest.mark.slow
def test_a_killed_loop_loses_only_the_steps_since_its_save(tmp_path):
    unbroken = launch(2, loop, tmp_path / "unbroken")
    assert [failure.message for failure in outcomes(2, loop, tmp_path / "killed", 5, kill=True)] == ["-9", "-9"]
    for (steps, weights), expected in zip(launch(2, loop, tmp_path / "killed"), unbroken, strict=True):
        assert steps == expected[0][3:]
        plain.assert_identical(weights, expected[1])


def change_the_layout(folder):
    loop(folder, 1, batch_size=3)
    changes = {
        "batch size was 3 and is now 2": {"batch_size": 2},
        "batches per update was 2 and is now 4": {"accumulation": 2},
        "number of examples was 12 and is now 13": {"size": 13},
        "order is not the one that was saved": {"kind": "weighted"},
    }
    for message, options in changes.items():
        with pytest.raises(tk.ToolkitError, match=message):
            loop(folder, **{"batch_size": 3} | options)


def test_another_layout_is_refused_by_name(tmp_path):
    """R7."""
    launch(2, change_the_layout, tmp_path)
    with pytest.raises(tk.ToolkitError, match="batches per update was 2 and is now 1"):
        loop(tmp_path, batch_size=3)


def masks(folder, workers, stop=None):
    accelerator, objective = tk.create_accelerator("fp32"), tk.MaskedLM(models.WordPieces(), 0.5)
    loader = DataLoader(models.rows(1, lengths=[40]) * 8, 2, collate_fn=objective.collate, num_workers=workers)
    _, loader = accelerator.prepare(models.bert(), loader)
    torch.manual_seed(0)
    progress, found = tk.resume(accelerator, folder), []
    for (batch,) in progress.windows(loader, epochs=2):
        found += map(tuple, (batch["labels"] != -100).tolist())
        if progress.step == stop:
            progress.save()
            break
    return found


@pytest.mark.slow
def test_masks_vary_by_row_and_epoch_but_not_by_workers_or_resume(tmp_path):
    """D6."""
    unbroken = launch(2, masks, tmp_path / "unbroken", workers=2)
    assert len({*unbroken[0], *unbroken[1]}) == 16
    first, second = launch(2, masks, tmp_path / "a", workers=0, stop=1), launch(2, masks, tmp_path / "a", workers=1)
    assert [a + b for a, b in zip(first, second, strict=True)] == unbroken


def start(folder, **options):
    accelerator, model = tk.create_accelerator("fp32"), nn.Linear(4, 3)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    return accelerator, model, optimizer, tk.resume(accelerator, folder, **options)


def test_saving_with_pending_gradients_is_refused(tmp_path):
    """R5."""
    accelerator, model, optimizer, progress = start(tmp_path)
    tk.backward(accelerator, model, next(progress.windows(DataLoader(Noisy(4)), 2)), loss_fn)
    with pytest.raises(tk.ToolkitError, match="not applied yet"):
        progress.save()
    optimizer.step()
    assert progress.save() == tmp_path / "checkpoints" / "step-1"


@pytest.mark.parametrize("higher_is_better", [False, True])
def test_rotation_keeps_the_newest_and_the_best_across_a_restart(tmp_path, higher_is_better):
    """R10."""
    for stop in (5, 10):
        *_, progress = start(tmp_path, keep_last=1)
        for _ in progress.windows(DataLoader(Noisy(10))):
            distance = float("nan") if progress.step == 1 else abs(progress.step - 2)
            progress.save(-distance if higher_is_better else distance, higher_is_better=higher_is_better)
            if progress.step == stop:
                break
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"step-2", "step-10"}
    assert progress.best.name == "step-2"


def test_a_loop_over_epochs_takes_one_at_a_time(tmp_path):
    seen = []
    for _ in range(2):
        *_, progress = start(tmp_path)
        for epoch in range(progress.epoch, 3):
            for (batch,) in progress.windows(DataLoader(Noisy(2))):
                seen.append((epoch, int(batch["id"])))
                if len(seen) == 3:
                    break
            if len(seen) == 3:
                progress.save()
                break
    assert seen == [(epoch, index) for epoch in range(3) for index in range(2)]


def test_a_scheduler_that_would_not_be_saved_is_refused(tmp_path):
    accelerator, model = tk.create_accelerator("fp32"), nn.Linear(4, 3)
    _, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with pytest.raises(tk.ToolkitError, match="scheduler that would not be saved"):
        tk.resume(accelerator, tmp_path)
    assert tk.resume(accelerator, tmp_path, state={"scheduler": scheduler}).step == 0


def test_saving_from_a_loop_that_progress_does_not_count_is_refused(tmp_path):
    accelerator, model, optimizer, progress = start(tmp_path)
    progress.save(1.0)
    for window in tk.windows(accelerator, DataLoader(Noisy(2))):
        tk.update(accelerator, optimizer, tk.backward(accelerator, model, window, loss_fn))
    with pytest.raises(tk.ToolkitError, match=r"still step 0.*progress\.windows"):
        progress.save(2.0)


def test_a_tilde_in_the_folder_means_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert start("~/run")[-1].save() == tmp_path / "run/checkpoints/step-0"


def test_a_cell_that_is_interrupted_after_a_backward_pass_goes_on_with_the_same_objects(tmp_path):
    def cells(folder, *interrupts):
        torch.manual_seed(0)
        accelerator, model = tk.create_accelerator("fp32"), nn.Linear(4, 1)
        parts = model, torch.optim.AdamW(model.parameters()), DataLoader(torch.randn(12, 4), 2, shuffle=True)
        model, optimizer, loader = accelerator.prepare(*parts)
        for interrupt_at in (*interrupts, None):
            progress = tk.resume(accelerator, folder)
            for window in progress.windows(loader, epochs=1):
                tk.backward(accelerator, model, window, lambda model, x: model(x).square()[:, 0])
                if progress.step == interrupt_at:
                    break
                optimizer.step()
                optimizer.zero_grad()
                if progress.every(2):
                    progress.save()
        return plain.weights(model)

    plain.assert_identical(cells(tmp_path / "broken", 4), cells(tmp_path / "unbroken"))
