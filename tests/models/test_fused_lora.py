"""The fused LoRA layer, against peft's own."""

from copy import deepcopy
from unittest import mock

import peft
import pytest
import torch

import toolkit as tk
from tests.support import models, plain

ROWS = models.rows(6)


def adapted(model, second=False, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", **options))
    if second:
        model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["v_proj"]))
        model.base_model.set_adapter(["default", "second"])
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            weight.data.normal_(std=0.05)  # Much larger adapters make the model amplify rounding errors at random.
    return model


def gradients(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def in_a_run(model, folder, **options):
    """Return the gradients of one batch, and whether peft's own layer took part."""
    settings = tk.Settings(**{"steps": 1, "batch_size": 6, "precision": "fp32", "output_dir": folder} | options)
    run = tk.Run(model, ROWS, tk.CausalLM(), settings)
    layer = peft.tuners.lora.Linear
    for batch in run:
        with mock.patch.object(layer, "forward", autospec=True, side_effect=layer.forward) as own:
            scores = run.backward(batch)
        found = gradients(model)
        run.update(scores)
    return found, own.called


def by_peft(model):
    model = deepcopy(model)
    plain.mean_loss(model, ROWS).backward()
    return gradients(model)


@pytest.mark.filterwarnings("ignore:.*bias")
@pytest.mark.parametrize(
    ("options", "is_fused"),
    [({}, True), ({"second": True}, True), ({"use_dora": True}, False), ({"lora_bias": True}, False)],
)
def test_the_gradients_are_pefts(options, is_fused, tmp_path):
    model = adapted(models.llama(attention_bias=True), **options)
    expected = by_peft(model)
    found, used_peft = in_a_run(model, tmp_path, gradient_checkpointing=True)
    torch.testing.assert_close(found, expected)
    assert used_peft != is_fused


def test_a_hook_on_the_adapter_takes_effect(tmp_path):
    model = adapted(models.llama())
    without = by_peft(model)
    model.base_model.model.model.layers[0].mlp.up_proj.lora_B.default.register_forward_hook(lambda _, __, out: 5 * out)
    expected = by_peft(model)
    assert not torch.allclose(expected, without, atol=1e-4)
    torch.testing.assert_close(in_a_run(model, tmp_path)[0], expected)


@pytest.mark.parametrize("base", [torch.float32, torch.bfloat16])
def test_bf16_rounds_about_as_much_as_in_pefts_layer(base, tmp_path):
    def build():
        model = models.llama()
        for weight in model.parameters():
            weight.data = weight.data.to(base)
        return adapted(model)

    exact = by_peft(build().float())
    fused, used_peft = in_a_run(build(), tmp_path / "fused", precision="bf16")
    pefts, _ = in_a_run(build(), tmp_path / "plain", precision="bf16", fast_paths=False)
    assert not used_peft
    assert 0 < (fused - exact).norm() < 1.25 * (pefts - exact).norm()
