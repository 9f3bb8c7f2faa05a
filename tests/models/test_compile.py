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
from tests.support import cuda, models, plain, processes, runs
from tests.support.processes import launch
from toolkit.run.compiling import WORTH

EVEN = models.rows(21, lengths=[8] * 21)  # fixed shapes are much quicker to trace
QUIET = {"steps": 6, "batch_size": 7, "micro_batch_size": 3, "eval_every": 0, "save_every": 0}


def train(folder, kernels=None, worth=None, rows=runs.TRAIN, last=None, **changes):
    """The weights, how often compiled code ran in the steps, and the settings.

    `kernels` is a cache for real ones. `last` replaces the last batch.
    """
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
                is_last = run.steps_done + 1 == run.total_steps
                run.step(run.cut(last) if last and is_last else batch)
    assert not any("forward" in vars(part) for part in model.modules())
    return plain.weights(model), len(uses), run.settings


@pytest.mark.slow
def test_a_compiled_run_on_ragged_batches_resumes_bit_identically_and_agrees_with_a_plain_one(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "PATIENCE", 5 * processes.PATIENCE)
    unbroken, broken, kernels = tmp_path / "unbroken", tmp_path / "broken", tmp_path / "kernels"
    long = models.rows(3, lengths=[1500, 1400, 1300])  # Inductor would guard on 4,096 tokens.
    ((expected, used, _),) = launch(1, train, unbroken, kernels, last=long, compile=True, keep_every=5, threads=2)
    shutil.copytree(unbroken, broken, ignore=shutil.ignore_patterns("step-6"))
    for graphs in ("fxgraph", "aotautograd"):  # so that the code is generated anew, as on another machine
        shutil.rmtree(kernels / graphs, ignore_errors=True)
    ((found, used_again, _),) = launch(1, train, broken, kernels, last=long, threads=2)
    assert 3 == used_again < used  # two blocks and the loss
    plain.assert_identical(found, expected)
    assert plain.logged(broken) == plain.logged(unbroken)
    train(tmp_path / "plain", last=long)
    assert plain.logged(unbroken) == pytest.approx(plain.logged(tmp_path / "plain"), abs=1e-5)


def in_both_layouts(folder):
    return [
        train(folder / name, rows=EVEN, compile=True, **{name: True})[1] for name in ("gradient_checkpointing", "shard")
    ]


@pytest.mark.slow
def test_compiled_blocks_work_on_two_processes(tmp_path):
    assert not train(tmp_path / "plain", rows=EVEN)[1]
    assert all(map(all, launch(2, in_both_layouts, tmp_path)))
    for name in ("gradient_checkpointing", "shard"):
        assert plain.logged(tmp_path / name) == pytest.approx(plain.logged(tmp_path / "plain"), abs=1e-5)


@pytest.mark.slow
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
    plain.assert_same_run(tmp_path / "False", tmp_path / "True")


def without_a_compiler(folder):
    from torch._inductor import config

    config.cpp.cxx = (str(folder / "no-such-compiler"),)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        return train(folder, f"{folder}-kernels", worth=1, rows=EVEN), said.getvalue()


@pytest.mark.slow
def test_without_a_compiler_the_run_says_so_once_and_goes_on(tmp_path):
    (((weights, used, settings), said),) = launch(1, without_a_compiler, tmp_path / "run")
    assert (used, settings.compile) == (0, False)
    (line,) = (line for line in said.splitlines() if "compil" in line)
    assert line.startswith("Note: the run goes on without compiling")
    assert "C++ compiler" in line
    plain.assert_identical(weights, train(tmp_path / "plain", rows=EVEN)[0])


class Sensitive(torch.nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return super().forward(x)


def test_a_compiled_fp32_region_gets_fp32_gradients_in_a_bf16_run(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=traced))
    data = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    model, expected = (models.build(lambda _: Sensitive(16, 16), None) for _ in range(2))
    chosen = runs.settings(
        tmp_path, steps=1, batch_size=8, micro_batch_size=8, precision="bf16", compile=True, warmup=0
    )
    chosen.max_grad_norm = 0
    run = tk.Run(
        model, data, lambda m, x: m(x).square().sum(1), chosen, optimizer=torch.optim.SGD(model.parameters(), 1)
    )
    run.fit()
    assert run.settings.compile
    expected(data).square().sum(1).mean().backward()
    torch.testing.assert_close(model.weight, expected.weight - expected.weight.grad)


def traced(graph, inputs, options):
    return lookup_backend("aot_eager")(graph, inputs)


def train_with_flash_attention(folder, rows, **changes):
    """The losses, and how often each step ran compiled code. The CPU stands in for a GPU with a flash kernel."""
    cuda.attention.install("CPU")
    uses, counts = [], []

    def backend(*arguments, **options):
        built = traced(*arguments, **options)
        return lambda *args: uses.append(1) or built(*args)

    class Flashing(tk.CausalLM):
        def check(self, model, data):
            super().check(model, data)
            self.fast_paths.unpadding.flash = True

    torch.compile = partial(torch.compile, backend=backend)
    options = {"steps": 4, "batch_size": 3, "micro_batch_size": 3, "precision": "bf16"} | changes
    run = tk.Run(models.llama(), rows, Flashing(), runs.settings(folder, **options))
    for batch in run:
        uses.clear(), cuda.attention.calls.clear()
        run.step(batch)
        counts.append((len(uses), len(cuda.attention.calls)))
    return plain.logged(folder), counts


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ragged", "packed", "padded by the user", "one system prompt"])
def test_flash_attention_and_the_loss_stay_compiled_whatever_sequences_a_batch_holds(tmp_path, kind):
    is_ragged = kind in ("ragged", "one system prompt")
    rows = models.rows(42, lengths=[10 + n % 7 for n in range(42)] if is_ragged else [12] * 42)
    for row in rows if kind == "one system prompt" else ():
        row["input_ids"][:4] = [5, 6, 7, 8]
    for number, row in enumerate(() if is_ragged else rows):
        row |= {"position_ids": [place % (2 + number % 9) for place in range(12)], "shift_labels": row["input_ids"]}
        if kind == "padded by the user":
            row["shift_labels"] = row["input_ids"][: 3 + number % 8] + [-100] * (9 - number % 8)
    ((losses, counts),) = launch(1, train_with_flash_attention, tmp_path / "compiled", rows, compile=True)
    ((expected, _),) = launch(1, train_with_flash_attention, tmp_path / "plain", rows)
    assert counts == [(3, 2)] * 4  # two blocks and the loss
    assert losses == pytest.approx(expected, abs=1e-5)
