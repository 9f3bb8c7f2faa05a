"""Running out of memory is real here: the pass asks the allocator for more than any machine has."""

import json

import pytest
import torch

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import launch, outcomes
from tests.support.runs import TRAIN, checkpoints, settings, train
from toolkit.distributed import launcher
from toolkit.reporting.log import each_row


def exhaust(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


def train_short_of_memory(folder, where, fits=2, replace=False, **changes):
    """From step 3 on, the last rank cannot take more than `fits` rows, in its pass number `where`."""
    passes = []

    class Hungry(tk.CausalLM):
        def __call__(self, model, batch):
            loss = super().__call__(model, batch)
            passes.append(run.steps_done)
            if run.steps_done >= 2 and run.accelerator.is_last_process and len(loss.sums) > fits:
                if where == ("forward", passes.count(run.steps_done)) or not fits:
                    exhaust()
                if where == ("backward", passes.count(run.steps_done)):
                    model.model.embed_tokens.weight.register_hook(lambda _: exhaust() if not once.pop() else None)
            return loss

    once = [True] * 999 + [False]
    options = {"steps": 6, "batch_size": 23, "micro_batch_size": 4} | changes
    run = tk.Run(models.llama(), TRAIN, Hungry(), settings(folder, **options))
    for batch in run:
        if replace:
            batch[0]["input_ids"][0, 0] = 5
        run.step(batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "where", "workers"),
    [(1, ("backward", 2), 1), (2, ("forward", 1), 0), (2, ("backward", 1), 0), (2, ("forward", 3), 0)],
)
def test_a_step_that_runs_out_is_redone_in_halves_on_the_same_batch(processes, where, workers, tmp_path):
    launch(processes, train_short_of_memory, tmp_path / "run", where, workers=workers)
    train(tmp_path / "roomy", steps=6, batch_size=23, micro_batch_size=4)
    for name in ("loss", "grad_norm"):
        assert plain.logged(tmp_path / "run", name) == pytest.approx(plain.logged(tmp_path / "roomy", name), abs=1e-5)
    rows = list(each_row(tmp_path / "run/metrics.jsonl"))
    assert [(row["step"], row["micro_batch_size"]) for row in rows if "micro_batch_size" in row] == [(3, 2)]
    assert json.loads((tmp_path / "run/results.json").read_text())["layout"]["micro_batch_size"] == 2


@pytest.mark.parametrize(
    ("processes", "options", "message"),
    [
        (2, {"where": ("backward", 3)}, "in a pass that cannot be redone"),
        (2, {"where": None, "fits": 0}, "on a single example"),
        (1, {"where": ("forward", 1), "replace": True}, "batches that the loop has changed"),
    ],
)
def test_where_it_cannot_be_redone_all_stop_and_the_setting_is_named(processes, options, message, tmp_path):
    *others, last = outcomes(processes, train_short_of_memory, tmp_path, **options)
    assert (last.kind, message in last.message, "--micro-batch-size" in last.message) == ("ToolkitError", True, True)
    assert all(failure.kind != "hang" for failure in others)


def test_the_automatic_size_fits_the_containers_memory_and_is_kept_on_resume_while_it_does(tmp_path, monkeypatch):
    """Each example keeps two activations of 1 MB for the backward pass."""
    monkeypatch.setattr(launcher, "CGROUP", tmp_path)
    data = [torch.ones(250_000, 1)] * 16

    def size_within(megabytes, step):
        (tmp_path / "memory.max").write_text(str(megabytes * 10**6))
        model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Tanh())
        options = settings(tmp_path / "run", batch_size=16, micro_batch_size=None, stop_after=step)
        run = tk.Run(model, data, lambda model, x: model(x).mean((1, 2)), options)
        run.fit()
        return run.settings.micro_batch_size

    assert [size_within(megabytes, step) for step, megabytes in enumerate([20, 1000, 10, 1], 1)] == [4, 4, 2, 1]
    assert checkpoints(tmp_path / "run")[-1] == 4


def test_measuring_memory_leaves_batch_norm_as_it_was(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    options = settings(tmp_path, micro_batch_size=None)
    tk.Run(model, list(torch.randn(8, 3)), lambda model, x: model(x).sum(1), options)
    assert (model[1].num_batches_tracked, model[1].running_mean.any()) == (0, False)


def test_an_activation_with_a_weights_shape_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text(str(30 * 10**6))

    def size_for(length):
        model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Tanh())
        options = settings(tmp_path / str(length), batch_size=12, micro_batch_size=None)
        run = tk.Run(model, [torch.ones(length, 600)] * 12, lambda model, x: model(x).mean((1, 2)), options)
        return run.settings.micro_batch_size

    assert [size_for(length) for length in (299, 300, 301)] == [6, 6, 6]


def test_where_padding_is_skipped_a_few_long_examples_do_not_shrink_every_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text(str(3 * 10**6))

    def size_for(name, lengths):
        options = settings(tmp_path / name, batch_size=16, micro_batch_size=None)
        return tk.Run(
            models.llama(), models.rows(64, lengths=lengths), tk.CausalLM(), options
        ).settings.micro_batch_size

    assert size_for("long", [100, 99] * 32) < 8
    assert size_for("mostly short", [100] + [5] * 63) == 16


def train_with_room_only_for_checkpoints(folder):
    class Hungry(tk.CausalLM):
        def __call__(self, model, batch):
            if run is not None and run.steps_done >= 2 and not model.model.layers[0].gradient_checkpointing:
                exhaust()
            return super().__call__(model, batch)

    run = None
    run = tk.Run(models.llama(dropout=0.3), TRAIN, Hungry(), settings(folder, steps=5, micro_batch_size=1))
    run.fit()


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_example_that_does_not_fit_turns_on_gradient_checkpointing_and_changes_no_loss(tmp_path, processes):
    launch(processes, train_with_room_only_for_checkpoints, tmp_path / "run")
    train(tmp_path / "roomy", dropout=0.3, steps=5, micro_batch_size=1)
    assert plain.logged(tmp_path / "run") == pytest.approx(plain.logged(tmp_path / "roomy"), abs=1e-5)


@pytest.mark.parametrize(("memory", "expected"), [(10**5, True), (10**10, False)])
def test_gradient_checkpointing_is_on_from_the_start_if_no_example_would_fit(tmp_path, monkeypatch, memory, expected):
    monkeypatch.setattr(launcher, "CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text(str(memory))
    run = tk.Run(models.llama(), TRAIN, tk.CausalLM(), settings(tmp_path / "run", micro_batch_size=None))
    assert run.model.model.layers[0].gradient_checkpointing == run.settings.gradient_checkpointing == expected


@pytest.mark.parametrize(("fits", "expected"), [(2, (1, False)), (0, (1, True))])
def test_a_trial_that_runs_out_measures_one_example_and_then_turns_on_checkpointing(tmp_path, fits, expected):
    class Hungry(tk.CausalLM):
        def __call__(self, model, batch):
            if len(batch["input_ids"]) > max(fits, model.model.layers[0].gradient_checkpointing):
                exhaust()
            return super().__call__(model, batch)

    options = settings(tmp_path, micro_batch_size=None, fast_paths=False)
    chosen = tk.Run(models.llama(), TRAIN, Hungry(), options).settings
    assert (chosen.micro_batch_size, chosen.gradient_checkpointing) == expected


def test_what_a_pass_keeps_whatever_its_size_counts_once(tmp_path, monkeypatch):
    """An adapter on experts keeps a sum of their size: here 8 MB, beside 8 MB of weights and 1 MB an example."""
    monkeypatch.setattr(launcher, "CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text(str(int(25e6 / 0.85)))
    model = torch.nn.Linear(1, 1)
    model.experts = torch.nn.Parameter(torch.ones(2, 1000, 1000), requires_grad=False)

    def loss_fn(model, x):
        return model(x).mean((1, 2)) + (model.experts + model.bias).square().mean()

    options = settings(tmp_path / "run", batch_size=16, micro_batch_size=None)
    assert tk.Run(model, [torch.ones(250_000, 1)] * 16, loss_fn, options).settings.micro_batch_size == 4
