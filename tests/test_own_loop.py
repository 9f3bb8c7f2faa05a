"""The whole promise in a user's own loop. Each launch runs many scenarios."""

import copy
import gc
import pickle
import random
from functools import partial

import pytest
import torch
from accelerate import DataLoaderConfiguration
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils import data
from torch.utils.data import DataLoader

import toolkit as tk
from tests.support import plain
from tests.support.processes import launch, outcomes, start_server
from tests.support.scaler import accelerator_with_scaler

ROWS = torch.randn(23, 4, generator=torch.Generator().manual_seed(0))


def network(dropout=0.0):
    return nn.Sequential(nn.Linear(4, 16), nn.Dropout(dropout), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 4))


def squared(model, rows):
    return (model(rows) - rows.flip(1)).square().sum(1)


def denoising(model, rows):
    noise = torch.randn_like(rows) + random.random()
    return (model(rows + noise) - noise).square().sum(1)


def refusal(work, *args, **kwargs):
    with pytest.raises(tk.ToolkitError) as caught:
        work(*args, **kwargs)
    return str(caught.value)


class Shuffled(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS[torch.randperm(len(ROWS))])


class HardExamples:
    """It fixes an epoch's order from the weights at its start, and each batch's size from the latest level."""

    def __init__(self):
        self.weights, self.level = torch.ones(len(ROWS)), 0

    def __iter__(self):
        for rows in torch.multinomial(self.weights, 22, replacement=True).split(2):
            yield rows[: 1 + self.level % 2].tolist()

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


LOADERS = {
    "in order": lambda: DataLoader(ROWS, 2),
    "shuffled": lambda: DataLoader(ROWS, 2, shuffle=True),
    "drop_last": lambda: DataLoader(ROWS, 2, shuffle=True, drop_last=True),
    "split_batches": lambda: DataLoader(ROWS, 6, shuffle=True),
    "weighted": lambda: DataLoader(ROWS, 2, sampler=data.WeightedRandomSampler(range(1, 24), 23)),
    "stream": lambda: DataLoader(Shuffled(), 2),
    "reacting": lambda: DataLoader(ROWS, batch_sampler=HardExamples(), num_workers=1),
    "sharded": lambda: DataLoader(ROWS, 2, shuffle=True),
    "sharded or not": lambda: DataLoader(ROWS, 2, shuffle=True),
}


def noisy_loop(folder, kind, stop):
    """Returns the training and validation losses, and the averaged model's output at the end."""
    configuration = DataLoaderConfiguration(split_batches=kind == "split_batches")
    accelerator = tk.create_accelerator("fp32", dataloader_config=configuration)
    torch.manual_seed(0)
    model, loader = network(0.3), LOADERS[kind]()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    objects = model, average, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9), loader
    state = {"sampler": loader.batch_sampler} if kind == "reacting" else {}
    shards = kind == "sharded" or (kind == "sharded or not" and accelerator.num_processes != 2)
    model, average, optimizer, scheduler, loader = (
        tk.shard(accelerator, *objects) if shards else accelerator.prepare(*objects)
    )
    assert hasattr(next(model.parameters()), "full_tensor") == (shards and accelerator.num_processes > 1)
    torch.rand(3)  # as a loop does that fixes the noise of its samples
    progress, losses = tk.resume(accelerator, folder / kind, state=state), []
    for window in progress.windows(loader, batches_per_update=5 if kind != "split_batches" else 1, epochs=3):
        scores = tk.backward(accelerator, model, window, denoising)
        tk.update(accelerator, optimizer, scores, scheduler=scheduler, max_grad_norm=1.0)
        accelerator.unwrap_model(average).update_parameters(model)
        for sampler in state.values():
            sampler.level += 1
            sampler.weights[progress.step] = 20.0
        losses.append(scores.loss)
        if progress.every(5):
            losses.append(tk.evaluate(accelerator, model, DataLoader(ROWS, 6), denoising).loss)
        if progress.step == stop:
            progress.save()
            return losses
    with torch.no_grad():
        return losses + average.eval()(ROWS[:1])[0].tolist()


def noisy_loops(folder, kinds, stop=None):
    return {kind: noisy_loop(folder, kind, stop) for kind in kinds}


USUAL = ["shuffled", "stream", "sharded or not"]


@pytest.mark.parametrize("kinds", [USUAL, pytest.param(sorted(LOADERS.keys() - USUAL), marks=pytest.mark.slow)])
def test_a_loop_stopped_on_three_processes_and_on_two_ends_on_one_like_an_unbroken_one(tmp_path, kinds):
    (unbroken,) = launch(1, noisy_loops, tmp_path / "unbroken", kinds)
    stops = [(3, 2), (2, 7), (1, None)]
    legs = [launch(count, noisy_loops, tmp_path / "broken", kinds, stop) for count, stop in stops]
    for kind, expected in unbroken.items():
        assert len(expected) >= 9 + 1 + 4
        assert [loss for leg in legs for loss in leg[-1][kind]] == pytest.approx(expected, abs=1e-5), kind


def plain_updates(batches_per_update):
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for rows in ROWS.split(2 * batches_per_update):
        squared(model, rows).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.9
    return plain.weights(model)


def check_updates_against_plain_pytorch(prepare):
    for batches_per_update in (1, 5):
        accelerator = tk.create_accelerator("fp32", step_scheduler_with_optimizer=True)  # as in a bare Accelerator
        torch.manual_seed(0)
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        objects = model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9), DataLoader(ROWS, 2)
        model, optimizer, scheduler, loader = prepare(accelerator, *objects)
        windows = tk.windows(accelerator, loader, batches_per_update=batches_per_update)
        assert len(windows) == len(ROWS.split(2 * batches_per_update))
        for window in windows:
            tk.backward(accelerator, model, window, squared)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        torch.testing.assert_close(plain.weights(model), plain_updates(batches_per_update), rtol=0, atol=1e-5)


def check_adversaries_against_plain_pytorch(prepare):
    """The critic's loss detaches the generator or does not, and the two are separate modules or one."""

    def critic_loss(generator, critic, rows, detach):
        fake = generator(rows).detach() if detach else generator(rows)
        return (critic(torch.cat([fake, rows])) * torch.tensor([1, -1]).repeat_interleave(len(rows))[:, None]).sum(1)

    for detach, through_update in [(True, True), (False, False)]:
        accelerator = tk.create_accelerator("fp32")
        torch.manual_seed(0)
        expected = network(), network()
        models = copy.deepcopy(expected)
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
        generator, critic, *optimizers = prepare(accelerator, *models, *optimizers)
        losses = [
            lambda generator, critic, rows: -critic(generator(rows)).sum(1),
            lambda generator, critic, rows, d=detach: critic_loss(generator, critic, rows, d).view(2, -1).sum(0),
        ]
        windows = tk.windows(accelerator, DataLoader(ROWS, 2), batches_per_update=4)
        for window, rows in zip(windows, ROWS.split(8), strict=True):
            for model, optimizer, loss, twin in zip((generator, critic), optimizers, losses, expected, strict=True):
                scores = tk.backward(accelerator, model, window, lambda _, x, f=loss, m=(generator, critic): f(*m, x))
                if through_update:
                    tk.update(accelerator, optimizer, scores)
                else:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=False)
                twin.zero_grad()
                loss(*expected, rows).mean().backward()
                torch.optim.SGD(twin.parameters(), 0.1).step()
        for model, twin in zip((generator, critic), expected, strict=True):
            torch.testing.assert_close(plain.weights(model), plain.weights(twin), rtol=0, atol=1e-5)


def draws():
    """What each real pass draws: in two epochs of windows, each used twice; from plain lists; and in evaluations."""
    accelerator = tk.create_accelerator("fp32")
    torch.manual_seed(0)
    model, loader = accelerator.prepare(nn.Linear(1, 1), DataLoader(torch.arange(7.0)[:, None], shuffle=True))

    def loss_fn(model, batch):
        noise = torch.rand(1)
        return tk.Loss(model(batch)[:, 0], terms={"noise": noise * batch[0], "squared": noise**2}, predictions=noise)

    found = []
    for _ in range(2):
        for window in tk.windows(accelerator, loader, batches_per_update=4):
            found += [tk.backward(accelerator, model, window, loss_fn).terms["noise"] for _ in range(2)]
    for _ in range(2):
        terms = tk.backward(accelerator, model, [torch.ones(1, 1)] * (6 // accelerator.num_processes), loss_fn).terms
        assert terms["squared"] - terms["noise"] ** 2 > 1e-3  # the variance between the passes
        found.append(terms["noise"])
    first, second = (tk.evaluate(accelerator, model, loader, loss_fn).predictions for _ in range(2))
    assert first == second
    return found + [float(noise) for noise in first]


class Curriculum(data.Sampler):
    level = 0

    def __iter__(self):
        return (self.level for _ in range(12))


class OwnBatches(data.BatchSampler):
    pass


def check_samplers():
    accelerator = tk.create_accelerator("fp32")
    sampler, seen = Curriculum(), []
    for window in tk.windows(accelerator, DataLoader(range(9), sampler=sampler), batches_per_update=3):
        seen.append({int(batch) for batch, info in zip(window, window.info, strict=True) if not info.is_filler})
        sampler.level += 1
    assert seen == [{0}, {1}, {2}, {3}]

    def scored(**options):
        loader = DataLoader(range(7), **{"batch_size": 2} | options)
        scores = tk.evaluate(accelerator, nn.Identity(), loader, lambda _, ids: tk.Loss(ids * 1.0, predictions=ids))
        return [int(row) for row in scores.predictions]

    assert scored(sampler=data.WeightedRandomSampler([9, 1, 1, 1, 1, 1, 1], 20)) == list(range(7))
    assert scored(sampler=data.RandomSampler(range(7), replacement=True)) == list(range(7))
    assert scored(sampler=data.SubsetRandomSampler([1, 4, 6])) == [1, 4, 6]
    assert "row 1 scored twice" in refusal(scored, sampler=[0, 1, 2, 3, 4, 1])
    some = data.WeightedRandomSampler([1] * 7, 4, replacement=False)
    assert "only some of the rows" in refusal(scored, batch_size=1, batch_sampler=OwnBatches(some, 2, False))
    assert "no weight" in refusal(scored, sampler=data.WeightedRandomSampler([0, 1, 1, 1, 1, 1, 1], 7))

    model = accelerator.prepare(nn.Linear(4, 4))
    if accelerator.num_processes > 1:
        sampler.level = 0
        windows = tk.windows(accelerator, DataLoader(ROWS, sampler=sampler))
        tk.backward(accelerator, model, next(windows), squared)
        sampler.level = accelerator.process_index
        assert "different data" in refusal(tk.backward, accelerator, model, next(windows), squared)


def check_other_accumulation_is_refused():
    accelerator = tk.create_accelerator("fp32", gradient_accumulation_steps=2)
    model = accelerator.prepare(network())
    with accelerator.accumulate(model):
        assert "accelerator.accumulate" in refusal(tk.backward, accelerator, model, [ROWS], squared)
    if accelerator.num_processes > 1:
        with accelerator.no_sync(model):
            assert "no_sync" in refusal(tk.backward, accelerator, model, [ROWS], squared)
    assert tk.backward(accelerator, model, [ROWS], squared).loss == pytest.approx(squared(model, ROWS).mean().item())


def check_sharding_by_itself():
    accelerator, model = tk.create_accelerator("fp32"), network()
    earlier = torch.optim.SGD(model.parameters(), 0.1)
    assert accelerator.prepare(tk.shard(accelerator, model)) is model
    assert "in place of" in refusal(tk.shard, accelerator, model)
    tk.backward(accelerator, model, [ROWS], squared)
    if accelerator.num_processes > 1:
        assert "before sharding" in refusal(earlier.step)


def scenarios():
    for prepare in (lambda accelerator, *objects: accelerator.prepare(*objects), tk.shard):
        check_updates_against_plain_pytorch(prepare)
        check_adversaries_against_plain_pytorch(prepare)
    check_samplers()
    check_sharding_by_itself()
    check_other_accumulation_is_refused()
    return draws()


def test_updates_samplers_and_noise_are_right_on_any_process_count():
    (one,), three = (launch(processes, scenarios) for processes in (1, 3))
    assert len(set(one)) == len(one) == 17
    assert three == [pytest.approx(one, abs=1e-6)] * 3


def two_models():
    accelerator = tk.create_accelerator("fp32")
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    for model in (first, second):
        nn.init.ones_(model.weight)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (first, second)]

    def backward(model, factor):
        return tk.backward(accelerator, model, [torch.ones(1, 1)], lambda _, x: factor * second(first(x))[0])

    accelerator.prepare(first, second, *optimizers)
    return accelerator, first, second, optimizers, backward


def test_two_optimizers_can_share_one_loss_or_have_one_each():
    accelerator, first, second, optimizers, backward = two_models()
    scores = backward(first, 1)
    assert [tk.update(accelerator, optimizer, scores).grad_norm for optimizer in optimizers] == [1, 1]

    accelerator, first, second, optimizers, backward = two_models()
    backward(first, 1)
    tk.update(accelerator, optimizers, backward(second, 2))
    assert [first.weight.item(), second.weight.item()] == pytest.approx([0.7, 0.7])

    accelerator, first, second, optimizers, backward = two_models()
    both = nn.ModuleList([first, second])
    tk.update(accelerator, optimizers[0], backward(both, 1))
    assert tk.update(accelerator, optimizers[1], backward(both, 2)).grad_norm == pytest.approx(2 * 0.9)

    accelerator, first, second, optimizers, backward = two_models()
    backward(first, 1), backward(second, 2)
    assert "also from another model's" in refusal(optimizers[1].step)


def test_a_step_that_the_scaler_skips_leaves_nothing_for_the_other_model():
    accelerator = accelerator_with_scaler()
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (first, second)]
    first, second, *optimizers = accelerator.prepare(first, second, *optimizers)
    tk.backward(accelerator, first, [torch.ones(1, 1)], lambda model, x: second(model(x))[0] * torch.inf)
    optimizers[0].step()
    optimizers[0].zero_grad()
    scores = tk.backward(accelerator, second, [torch.zeros(1, 1)], lambda model, x: model(x)[0])
    assert tk.update(accelerator, optimizers[1], scores).grad_norm == 1


def test_an_optimizer_that_steps_less_often_keeps_the_gradients_of_the_same_loss():
    accelerator, first, second, optimizers, _ = two_models()
    both = nn.Sequential(first, second)

    def loss_fn(model, x):
        return model(x)[0]

    for _ in range(2):
        tk.update(accelerator, optimizers[0], tk.backward(accelerator, both, [torch.ones(1, 1)], loss_fn))
    assert pickle.loads(pickle.dumps(second.weight.grad)).item() == pytest.approx(1 + 0.9)


SCHEDULES = {
    "none": lambda optimizer, length: None,
    "cosine": lambda optimizer, length: lr_scheduler.CosineAnnealingLR(optimizer, length, eta_min=0.01),
    "lambda": lambda optimizer, length: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / length),
    "one cycle": lambda optimizer, length: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], length),
    "in turn": lambda optimizer, length: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, length // 5)], [2]
    ),
}


@pytest.mark.parametrize("schedule", [*SCHEDULES, "by hand", "plateau"])
def test_a_resumed_loop_follows_the_scripts_new_rate_and_schedule(tmp_path, schedule):
    def rates(steps, rate, length, decay, resumes=True):
        accelerator, model = tk.create_accelerator("fp32"), nn.Linear(1, 1)
        optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay)
        scheduler = SCHEDULES.get(schedule, SCHEDULES["none"])(optimizer, length)
        if schedule == "plateau":
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
        accelerator.prepare(model, optimizer)
        state = {"scheduler": scheduler} if scheduler else {}
        progress = tk.resume(accelerator, tmp_path, state=state) if resumes else None
        found = []
        for _ in progress.windows(DataLoader(ROWS), steps=steps) if resumes else range(steps):
            found.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]))
            optimizer.step()
            if scheduler:
                scheduler.step(*[1.0] * (schedule == "plateau"))
            elif schedule == "by hand":
                optimizer.param_groups[0]["lr"] *= 0.5
        if resumes:
            progress.save()
        return found

    first, second, third = (0.1, 10, 0.0), (0.3, 10, 0.2), (0.3, 20, 0.2)
    for start, stop, options in [(0, 3, first), (3, 4, first), (4, 6, second), (6, 7, second), (7, 9, third)]:
        expected = rates(stop, *options, resumes=False)[start:]
        assert rates(stop, *options) == [pytest.approx(pair) for pair in expected]


def test_a_new_rate_lasts_when_a_notebook_resumes_with_the_same_objects(tmp_path):
    def prepared(rate):
        accelerator, model = tk.create_accelerator("fp32"), nn.Linear(1, 1)
        return accelerator, accelerator.prepare(model, torch.optim.SGD(model.parameters(), rate))[1]

    tk.resume(prepared(0.1)[0], tmp_path).save()
    accelerator, optimizer = prepared(0.3)
    for _ in range(2):  # The cell is interrupted before it saves.
        tk.resume(accelerator, tmp_path)
        assert optimizer.param_groups[0]["lr"] == 0.3
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.05
    tk.resume(accelerator, tmp_path)
    assert optimizer.param_groups[0]["lr"] == 0.05


def try_folder(folder):
    from toolkit.base import run_folder

    run_folder.LOCK_SECONDS = 0.1
    accelerator = tk.create_accelerator("fp32")
    accelerator.prepare(nn.Linear(1, 1))
    progress = tk.resume(accelerator, folder)
    next(progress.windows(DataLoader(ROWS)))
    progress.save()


def test_a_folder_takes_one_launch_at_a_time(tmp_path, quick_processes):
    start_server()
    accelerator, model = tk.create_accelerator("fp32"), nn.Linear(1, 1)
    accelerator.prepare(model)
    progress = tk.resume(accelerator, tmp_path)
    assert all("Another job is running" in failure.message for failure in outcomes(2, try_folder, tmp_path))
    tk.launch(try_folder, tmp_path, processes=1)  # which is handed the folder
    assert "Another job has trained" in refusal(progress.save)
    assert tk.resume(accelerator, tmp_path).step == 1
    del progress
    gc.collect()  # for the refusal's traceback
    launch(1, try_folder, tmp_path)


class Workers(data.Dataset):
    epoch = 0

    def __len__(self):
        return 8

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.worker, self.epoch, torch.rand(()).item()


class WorkersStream(Workers, data.IterableDataset):
    def __iter__(self):
        return (self[index] for index in range(4))


def start_worker(log, worker):
    data.get_worker_info().dataset.worker = worker
    with log.open("a") as file:
        file.write("x")


def epochs_of_workers(folder):
    found = {}
    for kind in (Workers, WorkersStream):
        for persistent in (False, True):
            accelerator = tk.create_accelerator("fp32")
            torch.manual_seed(0)
            log = folder / f"{kind.__name__}-{persistent}-{accelerator.process_index}"
            start = partial(start_worker, log)
            loader = DataLoader(kind(), num_workers=2, persistent_workers=persistent, worker_init_fn=start)
            _, loader = accelerator.prepare(nn.Linear(1, 1), loader)
            rows = found[kind.__name__, persistent] = []
            progress = tk.resume(accelerator, folder)
            for (batch,) in progress.windows(loader, epochs=3):
                rows.append([column.item() for column in batch])
                if progress.step == 2:
                    tk.evaluate(accelerator, nn.Identity(), loader, lambda _, batch: batch[2])
    return found


@pytest.mark.slow
def test_persistent_workers_start_once_and_give_the_same_batches(tmp_path):
    for found in launch(2, epochs_of_workers, tmp_path):
        for kind in ("Workers", "WorkersStream"):
            restarted, persistent = found[kind, False], found[kind, True]
            assert (tmp_path / f"{kind}-True-0").read_text() == "xxxx"  # two for training, and two for evaluation
            assert [row[1] for row in persistent] == [0] * 4 + [1] * 4 + [2] * 4
            assert persistent == restarted
