"""What a run sets up: options of the process, and DDP's search for unused weights."""

import ctypes
import os
import platform

import pytest
import torch

import toolkit as tk
from tests.support import models, plain, runs
from tests.support.processes import launch
from toolkit.base.wrappers import find_ddp


def is_mapped_apart():
    """Whether glibc gives a large block a mapping of its own, which `free` returns to the system."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    block = libc.malloc(2**29)
    flags = ctypes.c_size_t.from_address(block - ctypes.sizeof(ctypes.c_size_t)).value
    libc.free(block)
    return bool(flags & 2)


def before_during_and_after(folder, environment):
    os.environ.update(environment)
    run = tk.Run(models.llama(), runs.TRAIN, tk.CausalLM(), runs.settings(folder, steps=1))
    seen = [is_mapped_apart()]
    for batch in run:
        run.step(batch)
        seen.append(is_mapped_apart())
    return [*seen, is_mapped_apart()]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc")
@pytest.mark.parametrize("environment", [{}, {"MALLOC_TRIM_THRESHOLD_": "131072"}])
def test_freed_memory_is_kept_only_during_the_steps_and_if_the_user_has_not_chosen(tmp_path, environment):
    assert launch(1, before_during_and_after, tmp_path, environment) == [[True, bool(environment), True]]


def test_tf32_on_a_cpu_is_noted(tmp_path, capsys):
    runs.train(tmp_path, steps=1, tf32=True)
    assert "--tf32 is for NVIDIA GPUs" in capsys.readouterr().err


def test_an_operator_with_no_deterministic_kernel_is_named(tmp_path):
    def loss_fn(model, batch):
        return model(batch.clone().put_(torch.tensor([0]), torch.ones(1)))[:, 0]

    run = tk.Run(torch.nn.Linear(1, 1), torch.ones(2, 1), loss_fn, runs.settings(tmp_path, deterministic=True))
    with pytest.raises(RuntimeError, match="put_ does not have a deterministic"):
        run.fit()
    assert not torch.are_deterministic_algorithms_enabled()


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
        run = tk.Run(build(), runs.TRAIN, objective, runs.settings(folder / name, steps=2))
        run.fit()
        found[name] = find_ddp(run._prepared.wrapped).find_unused_parameters
    return found


def test_only_a_stock_model_that_uses_every_weight_is_spared_the_search(tmp_path):
    assert launch(2, searches, tmp_path) == [{"stock": False, "spare": True, "experts": True, "own loss": True}] * 2


def freeze_midway(folder):
    model = models.llama()
    run = tk.Run(model, runs.TRAIN, tk.CausalLM(), runs.settings(folder, steps=6))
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
