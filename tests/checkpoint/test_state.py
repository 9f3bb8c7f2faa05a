import pickle
from pathlib import Path

import peft
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import toolkit as tk
from tests.support import models, plain
from tests.support.runs import TRAIN, settings
from toolkit.checkpoint.state import State, describe_tensors

IDS = torch.tensor([TRAIN[0]["input_ids"]])


def save(state, folder):
    accelerator = tk.create_accelerator("fp32")
    state.snapshot(accelerator, copy=True).write(accelerator, folder)


def with_lora(model):
    return models.build(
        lambda config: peft.get_peft_model(model, config), peft.LoraConfig(r=2, target_modules=["v_proj"])
    )


def compiled(model, how):
    if how == "blocks":
        layers = model.get_decoder().layers
        layers[0] = torch.compile(layers[0], backend="eager")
    return torch.compile(model, backend="eager") if how == "whole" else model


@pytest.mark.slow
@pytest.mark.parametrize(("lora", "first", "second"), [(False, "whole", "blocks"), (True, None, "whole")])
def test_compiled_and_plain_models_share_checkpoints_and_exports(tmp_path, lora, first, second):
    """R11."""

    def fit(folder, how, stop_after=None):
        model = with_lora(models.llama()) if lora else models.llama()
        rows, chosen = models.rows(4, lengths=[6] * 4), settings(folder, steps=2, stop_after=stop_after)
        from_logits = tk.Objective(tk.CausalLM(), tk.CausalLM().collate)  # as a compiled model is scored
        tk.Run(compiled(model, how), rows, from_logits, chosen).fit()
        return model

    expected = fit(tmp_path / "plain", None)(IDS).logits
    fit(tmp_path / "mixed", first, stop_after=1)
    fit(tmp_path / "mixed", second)
    for step in (1, 2):
        assert not any("_orig_mod" in key for key in describe_tensors(tmp_path / f"mixed/checkpoints/step-{step}"))
    export = tmp_path / "mixed/model"
    loaded = (
        peft.PeftModel.from_pretrained(models.llama(), export) if lora else AutoModelForCausalLM.from_pretrained(export)
    )
    assert torch.equal(loaded(IDS).logits, expected)
    assert not torch.equal(models.llama()(IDS).logits, expected)


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path):
    """R12."""

    def fit(folder, stop_after=None, seed=0):
        model = models.gpt2(seed=seed)
        tk.Run(model, TRAIN, tk.CausalLM(), settings(folder, steps=4, stop_after=stop_after)).fit()
        return model

    fit(tmp_path / "broken", stop_after=2)
    stored = describe_tensors(tmp_path / "broken/checkpoints/step-2")
    assert {"model/transformer.wte.weight", "optimizer/model/transformer.wte.weight/exp_avg"} <= stored.keys()
    assert not any("lm_head" in key for key in stored)
    for model in (fit(tmp_path / "broken", seed=1), AutoModelForCausalLM.from_pretrained(tmp_path / "broken/model")):
        assert model.lm_head.weight is model.transformer.wte.weight
        plain.assert_identical(plain.weights(model), plain.weights(fit(tmp_path / "unbroken")))


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RMSprop", "NAdam", "Adafactor", "Rprop", "AdamW"])
def test_any_optimizer_resumes_with_buffers_loose_weights_and_unused_ones(tmp_path, name):
    def parts(seed):
        torch.manual_seed(seed)
        model, loose = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), nn.Parameter(torch.rand(()))
        model.unused = nn.Parameter(torch.rand(2))
        optimizer = getattr(torch.optim, name)([*model.parameters(), loose], 0.1)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        return model, loose, optimizer, scheduler

    def step(model, loose, optimizer, scheduler):
        optimizer.zero_grad()
        (model(torch.arange(12.0).view(4, 3).sin()).exp().sum() * loose).backward()
        optimizer.step()
        scheduler.step()

    def state(model, _, optimizer, scheduler):
        return State({"model": model, "optimizer": optimizer, "scheduler": scheduler})

    saved, restored = parts(0), parts(1)
    step(*saved), step(*saved)
    save(state(*saved), tmp_path)
    state(*restored).load(tmp_path)
    for _ in range(2):
        step(*saved), step(*restored)
    plain.assert_identical((plain.weights(restored[0]), restored[1]), (plain.weights(saved[0]), saved[1]))


def test_another_model_is_refused_before_any_weight_changes(tmp_path):
    save(State({"model": nn.Linear(3, 4)}), tmp_path)
    model = nn.Linear(5, 4)
    before = plain.weights(model)
    with pytest.raises(tk.ToolkitError, match=r"model/weight is \[4, 3\] there and \[4, 5\] here"):
        State({"model": model}).load(tmp_path)
    plain.assert_identical(plain.weights(model), before)


class Touch:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)

    def state_dict(self):
        return {"self": self}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("name", [".metadata", "state.pt"])
def test_loading_runs_no_code_from_the_files(tmp_path, name):
    state = State({"model": nn.Linear(3, 4)})
    save(state, tmp_path)
    with (tmp_path / name).open("wb") as file:
        (pickle.dump if name == ".metadata" else torch.save)(Touch(tmp_path / "ran"), file)
    with pytest.raises(tk.ToolkitError, match=name):
        state.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_state_that_could_not_be_loaded_again_is_refused_at_once(tmp_path):
    with pytest.raises(tk.ToolkitError, match="'tricky' could not be loaded without running code"):
        State({"tricky": Touch(tmp_path / "ran")})
