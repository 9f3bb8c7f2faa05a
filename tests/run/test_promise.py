"""A run's result depends on its settings, not on its layout: each row of the table in the README."""

import math
from functools import partial

import pytest
import torch

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import launch, outcomes
from tests.support.runs import TRAIN, VALID, checkpoints, global_batches, settings, train
from tests.support.scaler import accelerator_in_fp16

OPTIMIZERS = ["adamw", "muon"]
# AdamW's first update magnifies the rounding of a gradient that is near its epsilon. Seed 0 has one of 8e-8, and then
# even a plain loop is over 1e-5 from fp64. With this seed the smallest is 2e-6.
WELL_CONDITIONED = partial(models.llama, seed=2)


def plain_muon(weight, momentum, rate):
    momentum.lerp_(weight.grad, 0.05)
    x = weight.grad.lerp(momentum, 0.95)
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    weight.mul_(1 - rate * 0.1).sub_(rate * 0.2 * math.sqrt(max(weight.shape)) * x)


def plain_run(batches, optimizer):
    """The same settings as one loop on one process, with no batching: its losses, norms and evaluations."""
    model = WELL_CONDITIONED()
    named = dict(model.named_parameters())
    momenta = {w: torch.zeros_like(w) for name, w in named.items() if optimizer == "muon" and "proj" in name}
    groups = [
        {"params": [w for w in named.values() if w.ndim == 2 and w not in momenta], "weight_decay": 0.1},
        {"params": [w for w in named.values() if w.ndim == 1], "weight_decay": 0.0},
    ]
    adamw, found = torch.optim.AdamW(groups), {"loss": {}, "grad_norm": {}, "learning_rate": {}, "eval_loss": {}}
    for step, ids in batches.items():
        rate = 3e-3 * (step / 2 if step <= 2 else (21 - step) / 18)
        model.zero_grad()
        loss = plain.mean_loss(model, [TRAIN[i] for i in ids])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in adamw.param_groups:
            group["lr"] = rate
        adamw.step()
        with torch.no_grad():
            for weight, momentum in momenta.items():
                plain_muon(weight, momentum, rate)
        found["loss"][step], found["grad_norm"][step], found["learning_rate"][step] = loss.item(), norm.item(), rate
        if step % 5 == 0:
            found["eval_loss"][step] = plain.mean_loss(model, VALID).item()
    return found


@pytest.fixture(scope="module")
def batches_of_another_layout(tmp_path_factory):
    return global_batches(launch(1, train, tmp_path_factory.mktemp("other"), micro_batch_size=5, save_every=20))


@pytest.mark.parametrize(
    ("optimizer", "processes", "micro_batch_size"),
    [("adamw", 1, 7), ("muon", 1, 1), ("adamw", 2, 3), ("muon", 3, 2), ("adamw", 3, 7)],
)
def test_any_layout_follows_a_plain_loop(tmp_path, optimizer, processes, micro_batch_size, batches_of_another_layout):
    """L1, L2, L3, L10. Batches of 7, 7, 7 and 2 divide by nothing, and the last layout leaves two ranks idle."""
    options = {"optimizer": optimizer, "micro_batch_size": micro_batch_size, "save_every": 20}
    ranks = launch(processes, train, tmp_path, build=WELL_CONDITIONED, **options)
    batches = global_batches(ranks)
    assert batches == batches_of_another_layout
    for first in range(1, 21, 4):
        assert sorted(i for step in range(first, first + 4) for i in batches[step]) == list(range(23))

    for name, expected in plain_run(batches, optimizer).items():
        tolerance = {"rel": 1e-12} if name == "learning_rate" else {"abs": 1e-5}
        assert plain.logged(tmp_path, name) == pytest.approx(expected, **tolerance), name
    for _, weights, results in ranks:
        plain.assert_identical(weights, ranks[0][1])
        assert results == ranks[0][2]


@pytest.mark.slow
def test_dropout_is_the_same_on_any_process_count(tmp_path):
    options = {"build": models.gpt2, "save_every": 20}
    train(tmp_path / "none", **options)
    for processes in (1, 2, 3):
        launch(processes, train, tmp_path / str(processes), dropout=0.3, **options)
        assert plain.logged(tmp_path / str(processes)) == pytest.approx(plain.logged(tmp_path / "1"), abs=1e-5)
    assert plain.logged(tmp_path / "none") != pytest.approx(plain.logged(tmp_path / "1"), abs=1e-3)


def train_masked(folder, **changes):
    objective = tk.MaskedLM(models.WordPieces(), 0.4)
    return tk.Run(models.bert(), TRAIN, objective, settings(folder, **changes), valid=VALID).fit()


@pytest.mark.slow
def test_masking_noise_is_the_same_in_any_layout(tmp_path):
    """D6."""
    train_masked(tmp_path / "one", micro_batch_size=7)
    launch(2, train_masked, tmp_path / "many", workers=2, stop_after=6)
    launch(3, train_masked, tmp_path / "many", micro_batch_size=1)
    for name in ("loss", "eval_loss", "eval_count"):
        assert plain.logged(tmp_path / "many", name) == pytest.approx(plain.logged(tmp_path / "one", name), abs=1e-5)


@pytest.mark.parametrize(
    ("processes", "optimizer", "precision"),
    [
        (2, "muon", "bf16"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(3, "adamw", "fp32"), (2, "adamw", "fp16")]),
    ],
)
def test_stopped_and_killed_runs_end_bit_identical(tmp_path, processes, optimizer, precision):
    """R1-R6, R12, R15. It stops inside an epoch, is killed past a save on an epoch's edge, and stops again."""
    options = {"build": models.gpt2, "dropout": 0.5, "optimizer": optimizer, "precision": precision, "steps": 14}
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    expected = launch(processes, train, unbroken, **options)

    assert list(launch(processes, train, broken, stop_after=5, **options)[0][0]) == [1, 2, 3, 4, 5]
    assert {failure.message for failure in outcomes(processes, train, broken, kill_at=10, **options)} == {"-9"}
    assert list(launch(processes, train, broken, stop_after=11, **options)[0][0]) == [9, 10, 11]
    for (_, weights, results), rank in zip(launch(processes, train, broken, **options), expected, strict=True):
        plain.assert_identical(weights, rank[1])
        assert results == rank[2]
    for name in ("loss", "grad_norm", "learning_rate", "eval_loss", "skipped"):
        assert plain.logged(broken, name) == plain.logged(unbroken, name)
    assert list(plain.logged(broken)) == list(range(1, 15))
    assert checkpoints(broken)[-1] == 14
    assert bool(plain.logged(broken, "skipped")) == (precision == "fp16")  # the scaler did have to back off


@pytest.mark.slow
def test_a_run_resumes_on_any_process_count(tmp_path):
    """R7. Muon leaves some weights to AdamW, so this covers both."""
    options = {"optimizer": "muon", "batch_size": 6}
    expected, batches = global_batches([train(tmp_path / "unbroken", **options)]), {}
    for processes, micro_batch_size, stop_after in [(2, 3, 6), (3, 2, 13), (1, 6, None)]:
        layout = {"micro_batch_size": micro_batch_size, "stop_after": stop_after}
        batches |= global_batches(launch(processes, train, tmp_path / "moved", **options, **layout))
    assert batches == expected
    assert plain.logged(tmp_path / "moved", "learning_rate") == plain.logged(tmp_path / "unbroken", "learning_rate")
    assert plain.logged(tmp_path / "moved") == pytest.approx(plain.logged(tmp_path / "unbroken"), abs=1e-5)


def score(folder, precision, micro_batch_size):
    accelerator = accelerator_in_fp16() if precision == "fp16" else None
    chosen = settings(folder, precision=precision, micro_batch_size=micro_batch_size)
    return tk.score_model(
        models.llama(), {"a": VALID[:1], "b": VALID[1:]}, tk.CausalLM(), chosen, accelerator=accelerator
    )


@pytest.mark.parametrize(
    ("precision", "rounding", "processes", "micro_batch_size"),
    [("fp32", 1e-6, 1, 32), ("fp32", 1e-6, 3, 2), ("bf16", 2**-8, 2, 1), ("fp16", 2**-11, 2, 2)],
)
def test_evaluation_scores_each_example_once_in_any_layout(tmp_path, precision, rounding, processes, micro_batch_size):
    """L4, L5."""
    for scores in launch(processes, score, tmp_path, precision, micro_batch_size):
        for prefix, examples in {"eval": VALID, "eval_a": VALID[:1], "eval_b": VALID[1:]}.items():
            assert scores[f"{prefix}_examples"] == len(examples)
            assert scores[f"{prefix}_count"] == sum(len(example["input_ids"]) - 1 for example in examples)
            expected = plain.mean_loss(models.llama(), examples).item()
            assert scores[f"{prefix}_loss"] == pytest.approx(expected, rel=rounding)


@pytest.mark.slow
def test_gradient_checkpointing_and_evaluating_change_nothing(tmp_path):
    """L12."""
    options = {"build": models.gpt2, "dropout": 0.3, "steps": 6}
    expected = launch(2, train, tmp_path / "plain", eval_every=0, **options)
    found = launch(2, train, tmp_path / "busy", eval_every=1, gradient_checkpointing=True, **options)
    plain.assert_identical(found[0][1], expected[0][1])
    assert plain.logged(tmp_path / "busy") == plain.logged(tmp_path / "plain")
