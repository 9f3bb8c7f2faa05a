"""Compiled runs. Kernels are slow to build, so one test builds real ones, and the others run the traced graphs."""

import contextlib
import io
import json
import shutil
from functools import partial

import pytest
import torch

import toolkit as tk
from tests.support import models, plain, runs
from tests.support.processes import launch
from toolkit.speed import compiled

QUIET = {"steps": 6, "batch_size": 7, "micro_batch_size": 3, "eval_every": 0, "save_every": 0}


def train(folder, kernels=None, worth=None, **changes):
    """The weights, how often compiled code ran in the steps, and the settings. `kernels` is a cache for real ones."""
    uses, real = [], torch.compile

    def backend(graph, inputs, options):
        built = torch._TorchCompileInductorWrapper(None, options, None)(graph, inputs) if kernels else graph
        return lambda *args: uses.append(1) or built(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(kernels or f"{folder}-kernels"))
        patch.setattr(compiled, "CPU_WORTH", worth or compiled.CPU_WORTH)
        patch.setattr(torch, "compile", partial(real, backend=backend))
        model = models.llama(dropout=0.2)
        run = tk.Run(model, runs.TRAIN, tk.CausalLM(), runs.settings(folder, **QUIET | changes))
        uses.clear()
        patch.setattr(torch._dynamo.config, "error_on_recompile", True)
        for batch in run:
            run.step(batch)
    assert not any("forward" in vars(part) for part in model.modules())
    return plain.weights(model), len(uses), run.settings


def test_a_compiled_run_on_ragged_batches_resumes_bit_identically_and_agrees_with_a_plain_one(tmp_path):
    unbroken, broken, kernels = tmp_path / "unbroken", tmp_path / "broken", tmp_path / "kernels"
    ((expected, used, _),) = launch(1, train, unbroken, kernels, compile=True, keep_every=3, threads=2)
    shutil.copytree(unbroken, broken, ignore=shutil.ignore_patterns("step-6"))
    for graphs in ("fxgraph", "aotautograd"):  # so that the code is generated anew, as on another machine
        shutil.rmtree(kernels / graphs, ignore_errors=True)
    ((found, used_again, _),) = launch(1, train, broken, kernels, threads=2)
    assert 0 < used_again < used
    plain.assert_identical(found, expected)
    assert plain.logged(broken) == plain.logged(unbroken)
    train(tmp_path / "plain")
    assert plain.logged(unbroken) == pytest.approx(plain.logged(tmp_path / "plain"), abs=1e-5)


def in_both_layouts(folder):
    return [train(folder / name, compile=True, **{name: True})[1] for name in ("gradient_checkpointing", "shard")]


def test_compiled_blocks_work_on_two_processes(tmp_path):
    assert not train(tmp_path / "plain")[1]
    assert all(map(all, launch(2, in_both_layouts, tmp_path)))
    for name in ("gradient_checkpointing", "shard"):
        assert plain.logged(tmp_path / name) == pytest.approx(plain.logged(tmp_path / "plain"), abs=1e-5)


def test_a_run_is_compiled_if_it_is_long_and_stays_as_it_was_when_resumed(tmp_path):
    assert train(tmp_path / "short", stop_after=2)[2].compile is False
    assert not train(tmp_path / "short", worth=1)[1]
    assert not train(tmp_path / "refused", worth=1, compile=False)[1]
    assert train(tmp_path / "long", worth=1)[1]
    assert json.loads((tmp_path / "long/config.json").read_text())["compile"] is True


def without_a_compiler(folder):
    from torch._inductor import config

    config.cpp.cxx = (str(folder / "no-such-compiler"),)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        return train(folder, f"{folder}-kernels", worth=1), said.getvalue()


def test_without_a_compiler_the_run_says_so_once_and_goes_on(tmp_path):
    (((weights, used, settings), said),) = launch(1, without_a_compiler, tmp_path / "run")
    assert (used, settings.compile) == (0, False)
    (line,) = (line for line in said.splitlines() if "compil" in line)
    assert line.startswith("Note: the model runs uncompiled")
    assert "C++ compiler" in line
    plain.assert_identical(weights, train(tmp_path / "plain")[0])
