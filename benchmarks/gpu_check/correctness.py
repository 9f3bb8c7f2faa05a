"""The promise and the fast paths, on tiny models. Expected values come from plain PyTorch, a document at a time."""

import io
import json
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import toolkit as tk
from toolkit.cli.check import compare_runs
from toolkit.precision import DTYPES
from toolkit.run import compiling

VOCABULARY = 512
ROW = 48
MOST_WAITS = 2  # in a bf16 step
ROOT = Path(__file__).parents[2]


def decoder(dropout: float = 0.0) -> Any:
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "attention_dropout": dropout}
    config = transformers.Qwen3Config(vocab_size=VOCABULARY, initializer_range=0.1, **shape, **heads)
    return transformers.Qwen3ForCausalLM(config)


def mixture() -> Any:
    """Every token goes to both experts, so that rounding cannot change a route."""
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "initializer_range": 0.1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
    config = transformers.MixtralConfig(vocab_size=VOCABULARY, **shape, **heads, **experts)
    return transformers.MixtralForCausalLM(config)


def classifier() -> Any:
    torch.manual_seed(0)
    shape = {"dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 2, "initializer_range": 0.1}
    rates = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.0)
    config = transformers.DistilBertConfig(vocab_size=VOCABULARY, **shape, **rates)
    return transformers.DistilBertForSequenceClassification(config)


def documents(count: int) -> list[dict[str, Any]]:
    """Each pair fills a row."""
    draw = random.Random(0)
    firsts = [draw.randint(2, ROW - 2) for _ in range(count // 2)]
    lengths = [length for first in firsts for length in (first, ROW - first)]
    return [{"input_ids": draw.choices(range(1, VOCABULARY), k=length), "label": length % 2} for length in lengths]


def packed(examples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = []
    for first, second in list(pairwise(example["input_ids"] for example in examples))[::2]:
        rows.append({"input_ids": first + second, "position_ids": [*range(len(first)), *range(len(second))]})
    return rows


def plain_loss(model: Any, examples: list[dict[str, Any]], precision: str = "fp32") -> Tensor:
    losses = []
    for example in examples:
        ids = torch.tensor(example["input_ids"], device=model.device)
        with torch.autocast(model.device.type, DTYPES[precision], enabled=precision != "fp32"):
            logits = model(ids[None]).logits[0].float()
        if logits.ndim == 1:
            losses.append(-logits.log_softmax(0)[example["label"], None])
        else:
            losses.append(F.cross_entropy(logits[:-1], ids[1:], reduction="none"))
    return torch.cat(losses).mean()


def weights_of(model: Any) -> Tensor:
    return torch.cat([weight.detach().flatten().cpu() for weight in model.parameters()])


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


@contextmanager
def counting_compiled_calls(counts: list[int]) -> Iterator[None]:
    """Appends how often compiled code ran inside. A batch that fits no kernel runs uncompiled in silence."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    counts.append(sum(event.name.startswith("Torch-Compiled Region") for event in profile.events()))


def promise(folder: Path, precision: str, steps: int) -> dict[str, Any]:
    """A resume is bit-identical, each example is scored once and, in fp32, the micro-batch size changes no loss."""
    train = packed(documents(40))
    valid = documents(6)

    def fit(name: str, dropout: float = 0.0, **options: Any) -> tuple[Any, tk.Run]:
        given = {"output_dir": folder / name, "steps": steps, "batch_size": 4, "micro_batch_size": 2, "log_every": 1}
        given |= {"precision": precision, "deterministic": True, "learning_rate": 1e-3} | options
        model = decoder(dropout)
        run = tk.Run(model, train, tk.CausalLM(), tk.Settings(**given), valid=valid)  # type: ignore[arg-type]
        run.fit()
        return model, run

    findings = {}
    for optimizer, dropout in (("adamw", 0.2), ("muon", 0.0)):  # with dropout, attention takes another kernel
        model, run = fit(optimizer, dropout, optimizer=optimizer)
        fit(f"{optimizer} resumed", dropout, optimizer=optimizer, stop_after=steps // 2)
        resumed, _ = fit(f"{optimizer} resumed", dropout, optimizer=optimizer)
        require(run.results["skipped_steps"] < steps, "Every step was skipped.")
        require(torch.equal(weights_of(resumed), weights_of(model)), f"A resumed {optimizer} run has other weights.")

    expected = plain_loss(model.eval(), valid).item()
    findings["score_error"] = abs(run.results["eval_loss"] - expected) / expected
    require(run.results["eval_examples"] == len(valid), "Not every example was scored once.")
    require(findings["score_error"] < max(1e-5, torch.finfo(DTYPES[precision]).eps), f"The score is off: {findings}")
    if precision == "fp32":
        _, other = fit("whole", optimizer="muon", micro_batch_size=4)
        findings["layout_difference"] = float((other.history["loss"] - run.history["loss"]).abs().max())
        require(findings["layout_difference"] < 1e-5, f"The micro-batch size changes the losses: {findings}")
    return findings


def same_bits(folder: Path, precision: str, steps: int, gpus: list[str]) -> dict[str, Any]:
    """With `deterministic`, two processes, and then two with shards, end on the weights and losses of one."""
    if len(gpus) == 1:
        return {"status": "skipped", "error": "It takes two GPUs."}
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)  # The other checks see one.
    tk.launch(_whole_and_then_sharded, folder / "two", precision, steps, processes=2)
    _deterministic_run(folder / "one", precision, steps)
    comparison = compare_runs(folder / "one", folder / "two")
    findings = {"loss_gap": comparison.loss_gap, "weight_gap": comparison.weight_gap}
    require(comparison.agrees and comparison.weight_gap == 0, f"The process count changes the bits: {findings}")
    return findings


def _whole_and_then_sharded(folder: Path, precision: str, steps: int) -> None:
    _deterministic_run(folder, precision, steps, stop_after=steps // 2)
    _deterministic_run(folder, precision, steps, shard=True)


def _deterministic_run(folder: Path, precision: Any, steps: int, **options: Any) -> None:
    options |= {"batch_size": 10, "micro_batch_size": 2, "log_every": 1, "optimizer": "muon", "deterministic": True}
    settings = tk.Settings(output_dir=str(folder), steps=steps, precision=precision, **options)
    tk.Run(decoder(dropout=0.2), packed(documents(40)), tk.CausalLM(), settings, valid=documents(6)).fit()


def fast_paths(folder: Path, precision: str, compile: bool = False, toy: bool = False) -> dict[str, Any]:
    """One step's gradient is as near to the plain one in fp32 as the plain one in this precision is, within 2x."""
    examples = documents(8)
    findings = {}
    labelling = tk.Classification(SimpleNamespace(pad_token_id=0), ["even", "odd"], "single_label")
    cases: dict[str, Any] = {
        "packed": (decoder, packed(examples), tk.CausalLM()),
        "ragged": (decoder, examples, tk.CausalLM()),
    }
    if toy:  # The code is traced, but no kernel is built, which would take longer than all the other checks.
        compiling.OPTIONS.clear()
        compiling.OPTIONS["backend"] = "aot_eager"
        del cases["packed"]
    if not compile:
        cases |= {"encoder": (classifier, examples, labelling), "experts": (mixture, examples, tk.CausalLM())}
    for name, (build, rows, objective) in cases.items():
        accelerator = tk.create_accelerator(precision)
        model = build()
        if accelerator.scaler is not None:
            accelerator.scaler = torch.amp.GradScaler(init_scale=256)  # at which the first step is not skipped
        settings = tk.Settings(output_dir=str(folder / name), steps=1, warmup=0, max_grad_norm=0, compile=compile)
        with redirect_stderr(io.StringIO()) as notes:
            optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
            settings.batch_size = settings.micro_batch_size = len(rows)
            run = tk.Run(model, rows, objective, settings, optimizer=optimizer, accelerator=accelerator)
            calls = [0]
            for batch in run:
                with counting_compiled_calls(calls) if compile else nullcontext():
                    run.step(batch)
        require(not compile or calls[-1] >= 3, f"Of two blocks and the loss, {calls[-1]} ran compiled.")
        lost = [line for line in notes.getvalue().splitlines() if line.startswith("Note:") and "emulated" not in line]
        require(not lost, f"A fast path was not taken. {' '.join(lost)}")

        exact, usual = (_plain_gradient(build().to(accelerator.device), examples, each) for each in ("fp32", precision))
        found = weights_of(build()) - weights_of(model)
        errors = [float((gradient - exact).norm() / exact.norm()) for gradient in (found, usual)]
        findings[name] = {"gradient_error": errors[0], "plain_gradient_error": errors[1]}
        require(errors[0] < min(0.1, 2 * errors[1] + 1e-5), f"The {name} gradient is off: {findings[name]}")
    return findings


def _plain_gradient(model: Any, examples: list[dict[str, Any]], precision: str) -> Tensor:
    gradients = torch.autograd.grad(256 * plain_loss(model, examples, precision), list(model.parameters()))
    return torch.cat([gradient.flatten().cpu() for gradient in gradients]) / 256


def waits(folder: Path) -> dict[str, Any]:
    """How often the host waits for the device in a bf16 step of four micro-batches, by CUDA's own count."""
    findings = {}
    for name, rows in {"packed": packed(documents(48)), "ragged": documents(24)}.items():
        settings = tk.Settings(
            output_dir=str(folder / name), steps=3, batch_size=8, micro_batch_size=2, precision="bf16"
        )
        run = tk.Run(decoder(), rows, tk.CausalLM(), settings)
        for batch in run:
            with warnings.catch_warnings(record=True, action="always") as caught:
                torch.cuda.set_sync_debug_mode("warn")
                run.step(batch)
                torch.cuda.set_sync_debug_mode("default")
            if run.steps_done == 2:
                places = [
                    f"{item.filename}:{item.lineno}" for item in caught if "called a synchronizing" in str(item.message)
                ]
        findings[name] = len(places)
        require(0 < len(places) <= MOST_WAITS, f"A step on {name} rows waited at {places}.")
    return findings


def recipes(folder: Path, steps: int, length: int) -> dict[str, Any]:
    """`pretrain.py` on this project's manual, and `finetune.py` with LoRA on what that exports."""
    from recipes import finetune, pretrain

    common: dict[str, Any] = {"steps": steps, "max_length": length, "batch_size": 4, "final_eval_limit": 8}
    given: dict[str, Any] = {
        "data": [str(ROOT / "docs/**/*.md")],
        "vocab_size": VOCABULARY,
        "output_dir": str(folder / "pretrain"),
    }
    pretrain.main(pretrain.Settings(**common | given))

    words = (ROOT / "README.md").read_text(encoding="utf-8").split()
    pairs = [{"prompt": words[n], "completion": " " + " ".join(words[n + 1 : n + 2 + n % 3])} for n in range(300)]
    (folder / "pairs.json").write_text(json.dumps(pairs))
    given = {
        "data": [str(folder / "pairs.json")],
        "model": str(folder / "pretrain/model"),
        "output_dir": str(folder / "finetune"),
    }
    finetune.main(finetune.Settings(**common | given, lora_rank=4, samples=1, max_new_tokens=4))

    results = {name: json.loads((folder / name / "results.json").read_text()) for name in ("pretrain", "finetune")}
    first = float(tk.history(folder / "pretrain")["loss"].iloc[0])
    require(results["pretrain"]["eval_loss"] < first, "Pretraining did not lower the loss.")
    require(all(found["skipped_steps"] < steps for found in results.values()), "Every step was skipped.")
    return {name: {"eval_loss": found["eval_loss"], **found["layout"]} for name, found in results.items()}
