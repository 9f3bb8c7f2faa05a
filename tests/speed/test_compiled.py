"""Compiled runs. Kernels are slow to build, so one test builds real ones, and the others run the traced graphs."""

import contextlib
import io
import json
import os

import pytest
import torch

import toolkit as tk
from tests.support import models, plain, runs
from tests.support.processes import launch
from toolkit.speed import compiled

QUIET = {"steps": 6, "batch_size": 7, "micro_batch_size": 3, "eval_every": 0, "save_every": 0}


def train(folder, backend=None, environment=None, worth=None, **changes):
    """The weights, how often a compiled graph ran in the steps, and the settings."""
    os.environ.update(environment or {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "CPU_WORTH", worth or compiled.CPU_WORTH)
        if backend:
            real = torch.compile
            patch.setattr(torch, "compile", lambda *args, options, **more: real(*args, backend=backend, **more))
        model = models.llama(dropout=0.2)
        run = tk.Run(model, runs.TRAIN, tk.CausalLM(), runs.settings(folder, **QUIET | changes))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch.profiler.profile(acc_events=True) as profile:
        for batch in run:
            run.step(batch)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs, "compiled after the run had begun"
    assert not any("forward" in vars(part) for part in model.modules())
    return plain.weights(model), sum(event.name == "CompiledFunction" for event in profile.events()), run.settings


def test_a_compiled_run_on_ragged_batches_resumes_bit_identically_and_agrees_with_a_plain_one(tmp_path):
    """The resumed leg starts with an empty cache of kernels, as it would on another machine."""
    first, second = ({"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / name), "OMP_NUM_THREADS": "2"} for name in "ab")
    ((expected, used, _),) = launch(1, train, tmp_path / "unbroken", environment=first, compile=True)
    launch(1, train, tmp_path / "broken", environment=first, compile=True, stop_after=3)
    ((found, _, _),) = launch(1, train, tmp_path / "broken", environment=second)
    assert used
    plain.assert_identical(found, expected)
    assert plain.logged(tmp_path / "broken") == plain.logged(tmp_path / "unbroken")
    train(tmp_path / "plain")
    assert plain.logged(tmp_path / "unbroken") == pytest.approx(plain.logged(tmp_path / "plain"), abs=1e-5)


@pytest.mark.parametrize("layout", [{"gradient_checkpointing": True}, {"shard": True}])
def test_compiled_blocks_work_on_two_processes(tmp_path, layout):
    _, unused, _ = train(tmp_path / "plain")
    ranks = launch(2, train, tmp_path / "compiled", "aot_eager", compile=True, **layout)
    assert not unused
    assert all(used for _, used, _ in ranks)
    assert plain.logged(tmp_path / "compiled") == pytest.approx(plain.logged(tmp_path / "plain"), abs=1e-5)


def test_a_run_is_compiled_if_it_is_long_and_stays_so_when_resumed(tmp_path):
    assert train(tmp_path / "short", "aot_eager")[2].compile is False
    assert train(tmp_path / "refused", "aot_eager", worth=1, compile=False)[1] == 0
    assert train(tmp_path / "long", "aot_eager", worth=1, stop_after=2)[1]
    assert json.loads((tmp_path / "long/config.json").read_text())["compile"] is True
    assert train(tmp_path / "long", "aot_eager")[1]
    assert train(tmp_path / "short", "aot_eager", worth=1, steps=8, allow_change=True)[2].compile is False


def without_a_compiler(folder):
    from torch._inductor import config

    config.cpp.cxx = (str(folder / "no-such-compiler"),)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        return train(folder, environment={"TORCHINDUCTOR_CACHE_DIR": f"{folder}-cache"}, worth=1), said.getvalue()


def test_without_a_compiler_the_run_says_so_once_and_goes_on(tmp_path):
    (((weights, used, settings), said),) = launch(1, without_a_compiler, tmp_path / "run")
    assert (used, settings.compile) == (0, False)
    (line,) = (line for line in said.splitlines() if "compil" in line)
    assert line.startswith("Note: the model runs uncompiled")
    assert "C++ compiler" in line
    plain.assert_identical(weights, train(tmp_path / "plain")[0])
