import math

import pytest
import torch
from torch import nn

import toolkit as tk
from tests.support import models
from toolkit.run import muon
from toolkit.run.optim import create_optimizer, learning_rate_factor


def names_where(model, optimizer, option):
    chosen = {weight for group in optimizer.param_groups if group.get(option) for weight in group["params"]}
    return {name for name, weight in model.named_parameters() if weight in chosen}


def test_adamw_is_fused_and_decay_spares_norms_and_biases():
    model = models.gpt2()
    optimizer = create_optimizer(model, tk.Settings())
    every = {name for name, _ in model.named_parameters()}
    assert names_where(model, optimizer, "fused") == every
    assert names_where(model, optimizer, "weight_decay") == {n for n in every if "ln_" not in n and "bias" not in n}


@pytest.mark.parametrize(
    ("build", "hidden"), [(models.llama, ["proj"]), (models.gpt2, [".c_"]), (models.mixtral, ["proj", "gate"])]
)
def test_muon_takes_the_hidden_matrices_and_leaves_embeddings_and_head(build, hidden):
    model = build()
    expected = {n for n, _ in model.named_parameters() if any(word in n for word in hidden) and "bias" not in n}
    assert names_where(model, create_optimizer(model, tk.Settings(optimizer="muon")), "muon") == expected


def moved(make_optimizer, shapes, steps=3):
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    optimizer = make_optimizer(weights)
    for _ in range(steps):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimizer.step()
    return [weight.detach() for weight in weights]


def ours(dtype=torch.float32):
    return lambda weights: muon.Muon([{"params": weights, "muon": True}], 1.0, weight_decay=0.1, dtype=dtype)


SHAPES = [(32, 64), (64, 32), (32, 64), (48, 48)]


def test_muon_agrees_with_pytorchs_to_bf16s_rounding():
    theirs = moved(lambda weights: torch.optim.Muon(weights, 1.0, 0.1, adjust_lr_fn="match_rms_adamw"), SHAPES)
    for found, expected in zip(moved(ours(torch.bfloat16), SHAPES), theirs, strict=True):
        assert (found - expected).norm() < 0.03 * expected.norm()


def test_muons_step_is_about_as_large_as_adamws():
    """An orthogonal matrix with AdamW's RMS of 0.2 has singular values of 0.2 x sqrt(64). The iteration does not
    converge to 1: it keeps them between the quintic's turning values, 0.68 and 1.21."""
    for update in moved(ours(), SHAPES[:2], steps=1):
        relative = torch.linalg.svdvals(update) / 1.6
        assert 0.68 < relative.min() <= relative.max() < 1.21


def test_batching_and_stacked_experts_do_not_change_muons_update(monkeypatch):
    together, (stacked,) = moved(ours(), [(16, 32)] * 3), moved(ours(), [(3, 16, 32)])
    monkeypatch.setattr(muon, "MOST_STACKED", 1)
    torch.testing.assert_close(together, moved(ours(), [(16, 32)] * 3))
    torch.testing.assert_close(torch.stack(together), stacked)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_muon_orthogonalises_in_the_runs_precision(tmp_path, precision):
    settings = tk.Settings(output_dir=tmp_path, optimizer="muon", precision=precision)
    run = tk.Run(models.llama(), models.rows(2), tk.CausalLM(), settings)
    assert run.optimizer.dtype == {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]


@pytest.mark.parametrize(
    ("options", "after_warm_up"),
    [
        ({"schedule": "constant"}, [1] * 8),
        ({"schedule": "linear"}, [n / 8 for n in range(8, 0, -1)]),
        ({"schedule": "linear", "min_lr_ratio": 0.2}, [1 - 0.1 * n for n in range(8)]),
        ({"schedule": "cosine"}, [math.cos(math.pi * n / 16) ** 2 for n in range(8)]),
        ({"schedule": "wsd"}, [1] * 7 + [0.5]),
    ],
)
@pytest.mark.parametrize("warmup", [2, 0.2])
def test_schedules_warm_up_and_waste_no_step_on_a_rate_of_zero(options, after_warm_up, warmup):
    settings = tk.Settings(warmup=warmup, **options)
    assert [learning_rate_factor(settings, step, 10) for step in range(1, 11)] == pytest.approx(
        [0.5, 1, *after_warm_up]
    )
