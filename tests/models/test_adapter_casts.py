"""A run in mixed precision spares peft's cast of an adapter's input, which autocast would undo."""

import peft
import pytest
import torch

import toolkit as tk
from tests.support import models

ROWS = models.rows(6)


def adapted(base, **options):
    model = models.llama()
    for weight in model.parameters():
        weight.data = weight.data.to(base)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def one_step(model, folder):
    """Return the gradients of one batch, and the dtype in which an adapter got its input."""
    settings = tk.Settings(steps=1, batch_size=6, precision="bf16", output_dir=folder)
    run = tk.Run(model, ROWS, tk.CausalLM(), settings)
    dtypes = []
    adapter = model.base_model.model.model.layers[0].mlp.down_proj.lora_A.default
    for batch in run:
        with adapter.register_forward_pre_hook(lambda _, inputs: dtypes.append(inputs[0].dtype)):
            scores = run.backward(batch)
        gradients = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
        run.update(scores)
    return gradients, dtypes[0]


@pytest.mark.parametrize("base", [torch.float32, torch.bfloat16])
def test_the_gradients_are_exactly_those_with_the_cast(base, tmp_path, monkeypatch):
    model = adapted(base)
    found, dtype = one_step(model, tmp_path / "without")
    assert dtype == torch.bfloat16
    assert model(input_ids=torch.tensor([[4, 5]])).logits.isfinite().all()  # Without autocast, it needs the cast.

    monkeypatch.setattr(peft.tuners.lora.Linear, "_cast_input_dtype", lambda _, inputs, dtype: inputs.to(dtype))
    expected, dtype = one_step(adapted(base), tmp_path / "with")
    assert dtype == torch.float32
    assert torch.equal(found, expected)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_dropout": 0.1}])
def test_other_kinds_of_adapter_train_without_the_cast(options, tmp_path):
    gradients, _ = one_step(adapted(torch.bfloat16, **options), tmp_path)
    assert gradients.isfinite().all()
    assert gradients.any()
