"""QLoRA and 8-bit AdamW, on bitsandbytes' own kernels."""

import sys

import bitsandbytes
import peft
import pytest
import torch
import transformers

import toolkit as tk
from tests.support import models, tasks
from toolkit.checkpoint.state import describe_tensors
from toolkit.run import export

WIDE = {"llama": lambda: tasks.decoder(hidden_size=64, intermediate_size=128)}
WIDE["gpt2"] = lambda: models.gpt2(n_embd=64, n_positions=256, **tasks.IDS)


def workplace(folder, kind="llama"):
    values = tasks.workplace("finetune", folder) | {"quantize": "nf4", "lora_rank": 2, "add_tokens": ["ka"]}
    tasks.save_model("finetune", folder / "base", WIDE[kind]())
    return values


@pytest.mark.parametrize("kind", WIDE)
def test_the_adapter_and_its_merge_are_the_model_that_was_trained(kind, tmp_path):
    values = workplace(tmp_path, kind)
    trained = tasks.run("finetune", values, merge_adapter=True)["eval_loss"]
    scoring = values | {"lora_rank": None, "add_tokens": [], "eval_only": True, "output_dir": tmp_path / "scored"}
    adapter, merged = tmp_path / "run/adapter", tmp_path / "run/model"
    assert tasks.run("finetune", scoring, model=adapter)["eval_loss"] == pytest.approx(trained, abs=1e-5)
    assert tasks.run("finetune", scoring, model=merged, quantize=None)["eval_loss"] == pytest.approx(trained, abs=1e-5)
    assert tasks.run("finetune", scoring, model=adapter, quantize=None)["eval_loss"] != pytest.approx(trained, abs=1e-4)
    assert not hasattr(transformers.AutoConfig.from_pretrained(merged), "quantization_config")


def test_the_frozen_weights_are_in_4_bits_and_the_adapter_loads_in_plain_peft(tmp_path):
    values = workplace(tmp_path) | {"add_tokens": []}
    base = tk.Pretrained(tasks.finetune.Settings(**values), "causal")
    model = base.load(tk.create_accelerator("fp32"))
    packed = [weight for weight in model.parameters() if isinstance(weight, bitsandbytes.nn.Params4bit)]
    assert sum(weight.nbytes for weight in packed) == 2 * (4 * 64 * 64 + 3 * 64 * 128) / 2
    tasks.run("finetune", values)
    plain = transformers.AutoModelForCausalLM.from_pretrained(values["model"])
    assert tasks.logits("finetune", peft.PeftModel.from_pretrained(plain, tmp_path / "run/adapter")).isfinite().all()
    assert (
        tasks.run(
            "finetune",
            {},
            model=tmp_path / "run/model",
            predict=[{"prompt": "ka"}],
            max_new_tokens=2,
            output_dir=tmp_path / "out",
        )["records"]
        == 1
    )


def test_8_bit_moments_are_stored_so_and_train_like_adamw(tmp_path):
    values = workplace(tmp_path) | {"quantize": None, "lora_rank": None}
    expected = tasks.run("finetune", values, output_dir=tmp_path / "plain")["eval_loss"]
    tasks.run("finetune", values, optimizer="adamw8bit", stop_after=3)
    found = tasks.run("finetune", values, optimizer="adamw8bit")
    assert found == tasks.run("finetune", values, optimizer="adamw8bit", output_dir=tmp_path / "unbroken")
    assert found["eval_loss"] == pytest.approx(expected, rel=0.01)
    stored = describe_tensors(tmp_path / "run/checkpoints/step-6")
    kinds = {key.split("/")[2]: like.dtype for key, like in stored.items() if key.endswith("/state1")}
    assert kinds["model.layers.0.mlp.up_proj.weight"] == torch.uint8
    assert kinds["model.embed_tokens.weight"] == torch.float32


def test_a_missing_extra_is_named_with_its_install_command(tmp_path, monkeypatch):
    values = workplace(tmp_path)
    with pytest.raises(tk.ToolkitError, match="Add --lora-rank"):
        tasks.run("finetune", values, lora_rank=None)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    for changes in ({}, {"quantize": None, "optimizer": "adamw8bit"}):
        with pytest.raises(tk.ToolkitError, match="pip install bitsandbytes"):
            tasks.run("finetune", values | changes)


def test_experts_that_do_not_fit_are_refused_before_any_weight_is_read(tmp_path):
    values = workplace(tmp_path) | {"add_tokens": []}
    shape = {"hidden_size": 8192, "intermediate_size": 32768, "num_local_experts": 64, "num_hidden_layers": 16}
    transformers.MixtralConfig(**shape).save_pretrained(values["model"])
    base = tk.Pretrained(tasks.finetune.Settings(**values), "causal")
    with pytest.raises(tk.ToolkitError, match=f"take {4 * 3 * 8192 * 32768 * 64 * 16 / 2**30:,.1f} GiB"):
        base.load(tk.create_accelerator("fp32"))


def test_a_host_that_cannot_merge_exports_the_adapter_unless_a_merge_is_needed_or_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "usable_memory", lambda *_: 10**5)
    values = workplace(tmp_path) | {"add_tokens": [], "steps": 1}
    base = tasks.decoder(
        hidden_size=64, intermediate_size=128, eos_token_id=[257, 261]
    )  # It stops as a chat model does.
    tasks.save_model("finetune", tmp_path / "base", base)
    for changes in ({"merge_adapter": True}, {"add_tokens": ["ka"]}):
        with pytest.raises(tk.ToolkitError, match="Pass --adapter-only"):
            tasks.run("finetune", values | changes)
    trained = tasks.run("finetune", values)["eval_loss"]
    assert (tmp_path / "run/model/adapter_config.json").exists()
    given = {"model": tmp_path / "run/model", "eval_data": values["eval_data"], "output_dir": tmp_path / "scored"}
    assert tasks.run("finetune", given, eval_only=True)["eval_loss"] == pytest.approx(trained, abs=1e-5)
