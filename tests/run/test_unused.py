"""DDP looks for unused weights only where there may be some."""

import pytest
import torch

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import launch
from tests.support.runs import TRAIN, settings
from toolkit.base.wrappers import find_ddp


def with_spare_weight():
    model = models.llama()
    model.spare = torch.nn.Parameter(torch.ones(3))
    return model


def own_loss(model, batch):
    return tk.CausalLM()(model, batch)


def searches(folder):
    cases = {"stock": (models.llama, tk.CausalLM()), "spare": (with_spare_weight, tk.CausalLM())}
    cases |= {"experts": (models.mixtral, tk.CausalLM())}
    cases |= {"own loss": (models.llama, tk.Objective(own_loss, tk.CausalLM().collate))}
    found = {}
    for name, (build, objective) in cases.items():
        run = tk.Run(build(), TRAIN, objective, settings(folder / name, steps=2))
        run.fit()
        found[name] = find_ddp(run._prepared.wrapped).find_unused_parameters
    return found


def test_only_a_stock_model_that_uses_every_weight_is_spared_the_search(tmp_path):
    assert launch(2, searches, tmp_path) == [{"stock": False, "spare": True, "experts": True, "own loss": True}] * 2


def freeze_midway(folder):
    model = models.llama()
    run = tk.Run(model, TRAIN, tk.CausalLM(), settings(folder, steps=6))
    kept = []
    for batch in run:
        model.model.layers[0].requires_grad_(run.steps_done not in (2, 3))
        run.step(batch)
        kept.append(model.model.layers[0].mlp.up_proj.weight.sum().item())
    return kept


def test_a_layer_may_be_frozen_and_thawed_inside_the_loop(tmp_path):
    freeze_midway(tmp_path / "one")
    for kept in launch(2, freeze_midway, tmp_path / "two"):
        assert kept[0] != kept[1] == kept[2] == kept[3] != kept[4]
    assert plain.logged(tmp_path / "two") == pytest.approx(plain.logged(tmp_path / "one"), abs=1e-5)
