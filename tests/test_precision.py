import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

import toolkit as tk
from tests.support import models, plain
from tests.support.scaler import accelerator_in_fp16
from toolkit.precision import choose_precision, precision_of

LM = tk.CausalLM()
BATCH = LM.collate(models.rows(3))


def reloaded(dtype, folder):
    models.llama().to(dtype).save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert model.dtype == dtype  # the trap itself
    return model


def test_a_bf16_checkpoint_trains_in_fp32_before_and_after_a_resume(tmp_path):
    """P1."""
    moved = []
    for stop_after in (10, None):
        model = reloaded(torch.bfloat16, tmp_path / "saved")
        settings = tk.Settings(output_dir=tmp_path / "run", steps=20, learning_rate=1e-5, stop_after=stop_after)
        settings.precision, settings.schedule = "bf16", "constant"
        run = tk.Run(model, models.rows(2), LM, settings)
        run.fit()
        moments = [value for state in run.optimizer.state.values() for value in state.values()]
        assert {tensor.dtype for tensor in [*model.parameters(), *moments]} == {torch.float32}
        moved.append((model.model.norm.weight - 1).abs().max().item())
    assert moved == pytest.approx([1e-4, 2e-4], rel=0.05)  # Adam moves a weight by the rate at each step


def test_the_helpers_refuse_half_precision_weights_and_name_the_cure(tmp_path):
    """P1."""
    accelerator, model = tk.create_accelerator("fp32"), reloaded(torch.bfloat16, tmp_path)
    with pytest.raises(tk.ToolkitError, match="upcast_weights"):
        tk.backward(accelerator, model, [BATCH], LM)
    assert tk.backward(accelerator, tk.upcast_weights(model), [BATCH], LM).examples == 3


def test_an_fp16_checkpoint_trains_under_a_scaler(tmp_path):
    """P7."""
    model = reloaded(torch.float16, tmp_path / "saved")
    settings = tk.Settings(output_dir=tmp_path / "run", steps=10, learning_rate=1e-2, log_every=1)
    results = tk.Run(model, models.rows(4), LM, settings, accelerator=accelerator_in_fp16()).fit()
    losses = plain.logged(tmp_path / "run")
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert results["skipped_steps"] == 0
    assert losses[10] < losses[1] - 0.5


def test_upcasting_keeps_ties_and_leaves_frozen_weights_small():
    model = models.gpt2().to(torch.bfloat16)
    model.transformer.h[0].requires_grad_(False)
    tk.upcast_weights(model)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert all(w.dtype == (torch.float32 if w.requires_grad else torch.bfloat16) for w in model.parameters())


@pytest.mark.parametrize("cast", [False, True])
def test_rotary_angles_tell_distant_neighbours_apart(cast):
    """P4."""
    model = tk.upcast_weights(models.llama().to(torch.bfloat16) if cast else models.llama())
    model = tk.create_accelerator("bf16").prepare(model)
    seen = []
    model.model.rotary_emb.register_forward_hook(lambda _module, _inputs, output: seen.append(output[0]))
    model(torch.tensor([[5, 6]]), position_ids=torch.tensor([[256, 257]]))
    angles = torch.tensor([[256.0], [257.0]]).double() * 10000.0 ** -(torch.arange(0, 8, 2).double() / 8)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    torch.testing.assert_close(seen[0][0, :, :4], angles.cos().float(), rtol=0, atol=1e-5)


def test_cross_entropy_of_bf16_logits_is_computed_in_fp32():
    """P5."""
    model, (row,) = models.llama().to(torch.bfloat16), models.rows(1, lengths=[24])
    ids = torch.tensor(row["input_ids"])
    expected = F.cross_entropy(model(ids[None]).logits[0, :-1].double(), ids[1:], reduction="sum")
    sums = LM(model, LM.collate([row])).sums
    assert sums.dtype == torch.float32
    assert sums.item() == pytest.approx(expected.item(), rel=1e-6)


def test_a_users_long_autocast_region_hides_neither_gradients_nor_updates():
    """P6."""
    accelerator, model, inputs = tk.create_accelerator("bf16"), nn.Linear(2, 1), torch.ones(4, 2)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.5))
    losses = []

    def loss_fn(model, batch):
        return model(batch)[:, 0]

    with accelerator.autocast():
        for _ in range(2):
            with torch.no_grad():
                model(inputs)
            losses.append(tk.backward(accelerator, model, [inputs], loss_fn).loss)
            assert all(weight.grad is not None for weight in model.parameters())
            optimizer.step()
            optimizer.zero_grad()
        losses.append(tk.evaluate(accelerator, model, DataLoader(inputs), loss_fn).loss)
    assert losses == [0, -1.5, -3]


class Sensitive(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.part, self.after = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)

    @tk.full_precision
    def decorated(self, inputs, *, scale):
        self.seen = inputs["x"][0].dtype, inputs["index"].dtype, scale.dtype, inputs["name"]
        return self.part(inputs["x"][0] * scale)

    def in_context(self, inputs, *, scale):
        with tk.full_precision(inputs, scale) as (inputs, scale):
            self.seen = inputs["x"][0].dtype, inputs["index"].dtype, scale.dtype, inputs["name"]
            return self.part(inputs["x"][0] * scale)


@pytest.mark.parametrize("method", ["decorated", "in_context"])
def test_a_sensitive_part_runs_in_fp32_inside_autocast(method):
    """P8."""
    model = Sensitive()
    with torch.autocast("cpu", torch.bfloat16):
        hidden = model.before(torch.ones(2, 4))
        inputs = {"x": [hidden], "index": torch.arange(2), "name": "text"}
        precise = getattr(model, method)(inputs, scale=torch.ones((), dtype=torch.bfloat16))
        output = model.after(precise)
    assert model.seen == (torch.float32, torch.int64, torch.float32, "text")
    assert (hidden.dtype, precise.dtype, output.dtype) == (torch.bfloat16, torch.float32, torch.bfloat16)
    assert torch.equal(precise, F.linear(hidden.float(), model.part.weight, model.part.bias))
    output.sum().backward()
    assert all(weight.grad is not None and weight.grad.any() for weight in model.parameters())


def test_one_interpreter_runs_each_precision_in_turn(tmp_path, monkeypatch):
    """N2."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    model, seen = models.llama(), []
    model.lm_head.register_forward_hook(lambda _module, _inputs, output: seen.append(output.dtype))
    for number, precision in enumerate(["bf16", "auto", "fp32", "bf16"]):
        settings = tk.Settings(output_dir=tmp_path / str(number), steps=1, precision=precision)
        run = tk.Run(model, models.rows(2), LM, settings)
        seen.clear()
        run.fit()
        assert set(seen) == {torch.bfloat16 if precision == "bf16" else torch.float32}


def test_a_model_prepared_for_another_precision_is_refused():
    """N2."""
    in_bf16 = tk.create_accelerator("bf16").prepare(models.llama())
    with pytest.raises(tk.ToolkitError, match="would not run in fp32"):
        tk.backward(tk.create_accelerator("fp32"), in_bf16, [BATCH], LM)
    with pytest.raises(tk.ToolkitError, match="would run in fp32, not bf16"):
        tk.backward(tk.create_accelerator("bf16"), models.llama(), [BATCH], LM)


@pytest.mark.parametrize(
    ("device", "native", "expected"),
    [("cpu", True, "bf16"), ("cpu", False, "fp32"), ("cuda", True, "bf16"), ("cuda", False, "fp16")],
)
def test_auto_follows_the_hardware(device, native, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native or including_emulation)
    assert choose_precision("auto", device) == expected


def test_the_launchers_precision_is_honoured_and_an_override_is_told(capsys):
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
    assert tk.create_accelerator().mixed_precision == "bf16"
    assert tk.create_accelerator("fp32").mixed_precision == "no"
    assert "overrides the launcher's mixed_precision bf16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "launcher", "message"),
    [
        ("fp16", "no", "fp16 needs a GPU"),
        ("auto", "fp16", "fp16 needs a GPU"),
        ("auto", "fp8", "fp8 is not supported"),
        ("half", "no", "must be auto"),
    ],
)
def test_a_precision_that_cannot_be_had_is_refused(flag, launcher, message):
    os.environ["ACCELERATE_MIXED_PRECISION"] = launcher
    with pytest.raises(tk.ToolkitError, match=message):
        tk.create_accelerator(flag)


def test_auto_is_fp32_on_mps():
    assert choose_precision("auto", "mps") == "fp32"


def test_a_later_accelerator_leaves_an_earlier_one_its_precision(tmp_path):
    first, second = tk.create_accelerator("bf16"), tk.create_accelerator("fp32")
    assert (precision_of(first), precision_of(second)) == ("bf16", "fp32")
    seen = []

    def loss_fn(model, batch):
        seen.append(model(batch).dtype)
        return model(batch)[:, 0]

    settings = tk.Settings(output_dir=tmp_path, steps=1)
    tk.Run(torch.nn.Linear(1, 1), torch.ones(2, 1), loss_fn, settings, accelerator=first).fit()
    assert set(seen) == {torch.bfloat16}


def test_half_precision_on_a_cpu_keeps_few_kernels_unless_the_user_has_said_how_many(monkeypatch):
    monkeypatch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "500")
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    tk.create_accelerator("fp32", cpu=True)
    assert "LRU_CACHE_CAPACITY" not in os.environ
    tk.create_accelerator("bf16", cpu=True)
    assert (os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"], os.environ["LRU_CACHE_CAPACITY"]) == ("500", "128")
