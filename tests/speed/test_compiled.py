"""Compiled runs. Kernels are slow to build, so one test builds real ones, and the others run the traced graphs."""

import contextlib
import io
import json
import shutil
from functools import partial

import pytest
import torch
from torch._dynamo import lookup_backend

import toolkit as tk
from tests.support import models, plain, processes, runs
from tests.support.processes import launch
from toolkit.reporting.compare import compare_runs
from toolkit.training.compiling import WORTH

EVEN = models.rows(21, lengths=[8] * 21)  # fixed shapes are much quicker to trace
QUIET = {"steps": 6, "batch_size": 7, "micro_batch_size": 3, "eval_every": 0, "save_every": 0}


def train(folder, kernels=None, worth=None, rows=runs.TRAIN, **changes):
    """The weights, how often compiled code ran in the steps, and the settings. `kernels` is a cache for real ones."""
    uses, real = [], torch.compile

    def backend(graph, inputs, options):
        chosen = torch._TorchCompileInductorWrapper(None, options, None) if kernels else lookup_backend("aot_eager")
        built = chosen(graph, inputs)
        return lambda *args: uses.append(1) or built(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(kernels or f"{folder}-kernels"))
        patch.setitem(WORTH, "cpu", worth or WORTH["cpu"])
        patch.setattr(torch, "compile", partial(real, backend=backend))
        model = models.llama(dropout=0.2)
        run = tk.Run(model, rows, tk.CausalLM(), runs.settings(folder, **QUIET | changes))
        uses.clear()
        with torch._dynamo.config.patch(error_on_recompile=True):
            for batch in run:
                run.step(batch)
    assert not any("forward" in vars(part) for part in model.modules())
    return plain.weights(model), len(uses), run.settings


def test_a_compiled_run_on_ragged_batches_resumes_bit_identically_and_agrees_with_a_plain_one(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "PATIENCE", 5 * processes.PATIENCE)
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
    return [
        train(folder / name, rows=EVEN, compile=True, **{name: True})[1] for name in ("gradient_checkpointing", "shard")
    ]


def test_compiled_blocks_work_on_two_processes(tmp_path):
    assert not train(tmp_path / "plain", rows=EVEN)[1]
    assert all(map(all, launch(2, in_both_layouts, tmp_path)))
    for name in ("gradient_checkpointing", "shard"):
        assert plain.logged(tmp_path / name) == pytest.approx(plain.logged(tmp_path / "plain"), abs=1e-5)


def test_a_run_is_compiled_if_it_is_long_and_stays_as_it_was_when_resumed(tmp_path):
    even = partial(train, rows=EVEN)
    assert even(tmp_path / "short", stop_after=2)[2].compile is False
    assert not even(tmp_path / "short", worth=1)[1]
    assert not even(tmp_path / "refused", worth=1, compile=False)[1]
    assert even(tmp_path / "long", worth=1)[1]
    assert json.loads((tmp_path / "long/config.json").read_text())["compile"] is True


class Positioned(torch.nn.Module):
    """No transformers model, so it is compiled as a whole."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = torch.nn.Embedding(64, 64), torch.nn.Embedding(4, 64)

    def forward(self, input_ids, position_ids=None):
        return self.tokens(input_ids) + (0 if position_ids is None else self.places(position_ids))


class Hungry(tk.CausalLM):
    def check(self, model, data):
        pass

    def __call__(self, model, batch):
        torch.empty(1 << 60 if len(batch["input_ids"]) > 3 else 1, dtype=torch.uint8)
        return super().__call__(model, batch)


def test_a_plain_module_is_compiled_for_a_size_that_fits_and_gets_its_arguments_and_later_hooks(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, *_, **__: graph))
    rows = [row | {"position_ids": [0, 1, 0, 1]} for row in models.rows(8, lengths=[4] * 8)]
    seen = {False: [], True: []}
    for choice, hooked in seen.items():
        model = models.build(lambda _: Positioned(), None)
        options = {"steps": 3, "batch_size": 8, "micro_batch_size": 8, "compile": choice}
        run = tk.Run(model, rows, Hungry(), runs.settings(tmp_path / str(choice), **options))
        for batch in run:
            run.step(batch)
            if run.steps_done == 2:
                model.tokens.register_forward_hook(lambda *_, hooked=hooked: hooked.append(1))
        assert (run.settings.micro_batch_size, run.settings.compile, len(hooked)) == (2, choice, 4)
    assert compare_runs(tmp_path / "False", tmp_path / "True").agrees


def without_a_compiler(folder):
    from torch._inductor import config

    config.cpp.cxx = (str(folder / "no-such-compiler"),)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        return train(folder, f"{folder}-kernels", worth=1, rows=EVEN), said.getvalue()


def test_without_a_compiler_the_run_says_so_once_and_goes_on(tmp_path):
    (((weights, used, settings), said),) = launch(1, without_a_compiler, tmp_path / "run")
    assert (used, settings.compile) == (0, False)
    (line,) = (line for line in said.splitlines() if "compil" in line)
    assert line.startswith("Note: the run goes on without compiling")
    assert "C++ compiler" in line
    plain.assert_identical(weights, train(tmp_path / "plain", rows=EVEN)[0])
