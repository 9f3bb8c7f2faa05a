"""A loss that compares examples is that of the whole batch, in any layout."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import launch, outcomes
from tests.support.runs import TRAIN, settings

POINTS = list(torch.randn(11, 2, 6, generator=torch.Generator().manual_seed(0)))
LAYOUTS = [(1, 11, False), (1, 3, False), (2, 6, False), (3, 2, False), (3, 6, False), (2, 2, True)]


class Towers(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.layers = nn.Sequential(nn.Linear(6, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 4))
        self.scale = nn.Parameter(torch.tensor([2.0]))

    def contrast(self, left, right):
        logits = self.scale * left @ right.T
        return F.cross_entropy(logits, torch.arange(len(left)), reduction="none")


class Contrastive(tk.Objective):
    """Two calls, a weight inside the function, and a term of each example's own."""

    def __call__(self, model, batch):
        left, right = model.layers(batch).unbind(1)
        both = self.whole_batch(model.contrast, left, right) + 0.5 * self.whole_batch(model.contrast, right, left)
        return both + left.square().sum(1)


def plain_loss(model, points):
    left, right = model.layers(torch.stack(points)).unbind(1)
    return model.contrast(left, right) + 0.5 * model.contrast(right, left) + left.square().sum(1)


def first_step(folder, build, data, objective, **changes):
    model = build()
    run = tk.Run(model, data, objective, settings(folder, batch_size=len(data), **changes))
    scores = run.backward(next(iter(run)))
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    return scores, {name: getattr(found, "full_tensor", found.clone)() for name, found in gradients.items()}


@pytest.mark.parametrize(("processes", "size", "shard"), LAYOUTS)
def test_loss_and_gradient_are_those_of_one_whole_batch(tmp_path, processes, size, shard):
    model = Towers()
    expected = plain_loss(model, POINTS).mean()
    expected.backward()
    layout = {"micro_batch_size": size, "shard": shard}
    for scores, gradients in launch(processes, first_step, tmp_path, Towers, POINTS, Contrastive(), **layout):
        assert scores.loss == pytest.approx(expected.item(), abs=1e-6)
        assert scores.examples == len(POINTS)
        torch.testing.assert_close(gradients, plain.gradients(model), rtol=0, atol=1e-6)


class Watched(Contrastive):
    def __call__(self, model, batch):
        outputs = []
        with model.layers.register_forward_hook(lambda *call: outputs.append(call[2].detach())):
            loss = super().__call__(model, batch)
        self.seen += outputs
        return loss


@pytest.mark.parametrize(("size", "runs"), [(11, 1), (4, 2)])
def test_one_micro_batch_runs_once_and_several_twice_with_the_same_dropout(tmp_path, size, runs):
    objective = Watched()
    objective.seen = []
    first_step(tmp_path, lambda: Towers(dropout=0.5), POINTS, objective, micro_batch_size=size)
    passes = -(-len(POINTS) // size)
    assert len(objective.seen) == runs * passes
    plain.assert_identical(objective.seen[:passes], objective.seen[-passes:])


def test_a_batchs_second_update_draws_other_dropout_and_the_same_in_both_runs(tmp_path):
    objective = Watched()
    objective.seen = []
    chosen = settings(tmp_path, batch_size=len(POINTS), micro_batch_size=4, steps=1, learning_rate=0)
    run = tk.Run(Towers(dropout=0.5), POINTS, objective, chosen)
    for batch in run:
        assert run.step(batch).loss != run.step(batch).loss
    plain.assert_identical(objective.seen[-6:-3], objective.seen[-3:])


def evaluation_loss(folder, size):
    chosen = settings(folder, batch_size=4, micro_batch_size=size)
    return tk.score_model(Towers(), POINTS, Contrastive(), chosen)["eval_loss"]


@pytest.mark.parametrize(("processes", "size"), [(1, 11), (3, 2)])
def test_an_evaluation_compares_each_run_of_batch_size_examples(tmp_path, processes, size):
    expected = torch.cat([plain_loss(Towers(), POINTS[start : start + 4]) for start in (0, 4, 8)]).mean().item()
    assert launch(processes, evaluation_loss, tmp_path, size) == pytest.approx([expected] * processes, abs=1e-6)


def test_without_the_mechanism_each_micro_batch_stands_alone(tmp_path):
    scores, _ = first_step(tmp_path, Towers, POINTS, Contrastive(), micro_batch_size=1, whole_batch=False)
    expected = torch.cat([plain_loss(Towers(), [point]) for point in POINTS]).mean()
    assert scores.loss == pytest.approx(expected.item(), abs=1e-6)


class Faulty(tk.Objective):
    def __init__(self, fault):
        self.fault = fault

    def __call__(self, model, batch):
        left, right = model.layers(batch).unbind(1)
        if self.fault == "weights":
            return self.whole_batch(model.contrast, left, right) * batch[:, 0, 0]
        if self.fault == "mask":
            mask = batch[:, 0, 0] > 0
            return self.whole_batch(lambda *rows: model.contrast(*rows[:2]) * rows[2], left, right, mask) * mask
        if self.fault == "mean":
            return self.whole_batch(model.contrast, left, right) / len(batch)
        if self.fault == "scalar":
            return self.whole_batch(lambda *rows: model.contrast(*rows).mean(), left, right)
        if self.fault == "rows":
            return self.whole_batch(model.contrast, left[:1], right[:1])
        return self.whole_batch(model.contrast, left, right) if len(batch) == 6 else left.sum(1)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("weights", "one weight for all"),
        ("mask", "one weight for all"),
        ("scalar", "one value for each"),
        ("rows", "one row for"),
        ("some", "alike"),
    ],
)
def test_a_use_that_would_give_a_wrong_gradient_is_refused(tmp_path, fault, words):
    with pytest.raises(tk.ToolkitError, match=words):
        first_step(tmp_path, Towers, POINTS, Faulty(fault), micro_batch_size=6)


def test_weights_that_differ_between_processes_are_refused_on_all(tmp_path):
    for failure in outcomes(2, first_step, tmp_path, Towers, POINTS, Faulty("mean"), micro_batch_size=6):
        assert "one weight for all" in failure.message


def test_processes_that_disagree_on_calling_it_get_an_error_and_do_not_hang(tmp_path):
    for failure in outcomes(2, first_step, tmp_path, Towers, POINTS, Faulty("some"), micro_batch_size=6):
        assert "went different ways" in failure.message


class RunsOutOnce(Contrastive):
    def __call__(self, model, batch):
        if torch.is_grad_enabled() and len(batch) > 2 and torch.distributed.get_rank() == 1:
            raise torch.OutOfMemoryError("out of memory")
        return super().__call__(model, batch)


def test_a_process_that_runs_out_of_memory_has_all_redo_the_step(tmp_path):
    expected = plain_loss(Towers(), POINTS).mean().item()
    for scores, _ in launch(2, first_step, tmp_path, Towers, POINTS, RunsOutOnce(), micro_batch_size=3):
        assert scores.loss == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("processes", "size", "shard"), [(1, 1, False), (1, 9, False), (3, 2, False), (2, 3, True)])
def test_experts_are_balanced_over_the_whole_batchs_real_tokens(tmp_path, processes, size, shard):
    """A row of one token has no target, and no part in it."""
    rows = TRAIN[:9]
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    model = models.mixtral()
    output = model(ids, attention_mask=ids > 0, labels=ids.where(ids > 0, -100), output_router_logits=True)
    output.loss.backward()
    layout = {"micro_batch_size": size, "shard": shard}
    rows = [*rows, {"input_ids": [7]}]
    for scores, gradients in launch(processes, first_step, tmp_path, models.mixtral, rows, tk.CausalLM(), **layout):
        assert scores.terms["penalty"] == pytest.approx(0.5 * output.aux_loss.item(), abs=1e-6)
        torch.testing.assert_close(gradients, plain.gradients(model), rtol=0, atol=1e-6)
