"""The step in its two halves, against plain PyTorch."""

import math
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import toolkit as tk
from tests.support import models, plain, runs
from tests.support.processes import launch
from tests.support.scaler import accelerator_with_scaler

POINTS = list(torch.randn(6, 3, generator=torch.Generator().manual_seed(0)))
WHOLE = {"batch_size": 6, "steps": 4, "warmup": 0, "schedule": "constant", "max_grad_norm": 0}  # each step has all


def two_layers():
    return models.build(lambda _: nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), None)


def error(model, points, target=1.0):
    return (model(points)[:, 0] - target).square()


def clamped_by_the_loop(folder, scaled, **changes):
    model = two_layers()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    accelerator = accelerator_with_scaler(growth_interval=1) if scaled else None
    run = tk.Run(
        model, POINTS, error, runs.settings(folder, **WHOLE | changes), optimizer=optimizer, accelerator=accelerator
    )
    for batch in run:
        scores = run.backward(batch)
        model[2].bias.grad.clamp_(-0.5, 0.5)
        norm = run.update(scores).grad_norm
    return plain.weights(model), norm


@pytest.mark.parametrize(
    ("processes", "scaled", "shard"), [(1, False, False), (1, True, False), (2, False, False), (2, False, True)]
)
def test_the_loop_reads_and_changes_the_true_gradients(tmp_path, processes, scaled, shard):
    model = two_layers()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        error(model, torch.stack(POINTS)).mean().backward()
        model[2].bias.grad.clamp_(-0.5, 0.5)
        optimizer.step()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()
    for found in launch(processes, clamped_by_the_loop, tmp_path, scaled, shard=shard):
        torch.testing.assert_close(found, (plain.weights(model), norm), rtol=1e-5, atol=1e-6)


def two_optimizers(model):
    return {
        "body": torch.optim.Adam(model[0].parameters(), 0.05),
        "head": torch.optim.SGD(model[2].parameters(), 0.1, 0.9),
    }


def in_turns(folder, scaled=False, **changes):
    model = two_layers()
    optimizers = two_optimizers(model)
    options = {
        "optimizer": optimizers,
        "scheduler": {"head": torch.optim.lr_scheduler.ExponentialLR(optimizers["head"], 0.5)},
    }
    accelerator = accelerator_with_scaler(growth_interval=1) if scaled else None
    run = tk.Run(model, POINTS, error, runs.settings(folder, **WHOLE | changes), accelerator=accelerator, **options)
    for batch in run:
        run.update(run.backward(batch, target=-1.0), "head")
        scores = run.backward(batch)
        run.update(scores, "body")
        run.update(scores, "head")
    return plain.weights(model), run.steps_done


@pytest.mark.parametrize(("processes", "scaled"), [(1, True), (2, False)])
def test_several_optimizers_make_several_updates_from_one_batch_and_resume(tmp_path, processes, scaled):
    model = two_layers()
    optimizers = two_optimizers(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers["head"], 0.5)
    for _ in range(4):
        for target, names in [(-1.0, ["head"]), (1.0, ["body", "head"])]:
            model.zero_grad()
            error(model, torch.stack(POINTS), target).mean().backward()
            for name in names:
                optimizers[name].step()
            scheduler.step()
    launch(processes, in_turns, tmp_path, scaled, stop_after=2)
    for found in launch(processes, in_turns, tmp_path, scaled):
        torch.testing.assert_close(found, (plain.weights(model), 4))
    assert list(plain.logged(tmp_path)) == [1, 2, 3, 4]


def test_dropout_draws_anew_after_an_update_and_not_before(tmp_path):
    settings = runs.settings(tmp_path, steps=1, learning_rate=0)
    run = tk.Run(models.llama(dropout=0.5), runs.TRAIN, tk.CausalLM(), settings)
    for batch in run:
        first = run.backward(batch)
        assert run.step(batch).loss == first.loss != run.step(batch).loss


def test_a_checkpoint_never_holds_part_of_a_step(tmp_path):
    run = tk.Run(two_layers(), POINTS, error, runs.settings(tmp_path, **WHOLE))
    batches = iter(run)
    batch = next(batches)
    with pytest.raises(tk.ToolkitError, match=r"Call run.backward before"):
        run.update(None)
    scores = run.backward(batch)
    with pytest.raises(tk.ToolkitError, match=r"not applied yet. Save after run.update"):
        run.save()
    run.update(scores)
    run.save()
    with pytest.raises(tk.ToolkitError, match="Make all of a batch's updates first"):
        run.step(batch)
    batches.close()


def averaged(folder, **changes):
    model = two_layers()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    settings = runs.settings(folder, **WHOLE | {"eval_every": 1} | changes)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return tk.Run(model, POINTS, error, settings, valid=POINTS, optimizer=optimizer, average=average).fit()


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_an_average_is_what_is_scored_and_exported_while_the_model_itself_trains(tmp_path, processes):
    model = two_layers()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    average = None
    losses = {}
    scores = {}
    for step in range(1, 5):
        optimizer.zero_grad()
        loss = error(model, torch.stack(POINTS)).mean()
        loss.backward()
        optimizer.step()
        average = average or deepcopy(model)
        average.load_state_dict(
            {name: (average.state_dict()[name] + new) / 2 for name, new in model.state_dict().items()}
        )
        losses[step] = loss.item()
        scores[step] = error(average, torch.stack(POINTS)).mean().item()
    for stop_after in (2, None, None):
        results, *_ = launch(processes, averaged, tmp_path, stop_after=stop_after, shard=processes > 1)
    assert plain.logged(tmp_path) == pytest.approx(losses, abs=1e-6)
    assert plain.logged(tmp_path, "eval_loss") == pytest.approx(scores, abs=1e-6)
    assert results["eval_loss"] == pytest.approx(scores[4], abs=1e-6)
    torch.testing.assert_close(load_file(tmp_path / "model/model.safetensors"), plain.weights(average))


def test_no_fast_paths_calls_the_plain_model_on_whole_micro_batches(tmp_path, monkeypatch):
    shapes = []
    linear = torch.nn.functional.linear
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda *args: shapes.append((*args[0].shape[:2], len(args[1]))) or linear(*args)
    )
    rows = models.rows(4, lengths=[24, 3, 2, 2])
    for fast in (True, False):
        shapes.clear()
        settings = runs.settings(tmp_path / str(fast), steps=2, micro_batch_size=4, fast_paths=fast, compile=not fast)
        run = tk.Run(models.llama(), rows, tk.CausalLM(), settings)
        shapes.clear()
        run.fit()
        assert ({shape[:2] for shape in shapes} == {(4, 24)}) != fast
        assert ((4, 24, models.VOCABULARY) in shapes) != fast
        assert run.settings.compile is False
    assert plain.logged(tmp_path / "False") == pytest.approx(plain.logged(tmp_path / "True"), abs=1e-5)


def test_a_step_is_not_finite_if_any_of_its_updates_is_not(tmp_path):
    run = tk.Run(two_layers(), POINTS, error, runs.settings(tmp_path, max_skipped=3))
    with pytest.raises(tk.ToolkitError, match="not finite for 3 steps in a row, up to step 3"):
        for batch in run:
            for target in (1.0, math.nan, math.nan, 1.0):
                run.update(run.backward(batch, target=target))
