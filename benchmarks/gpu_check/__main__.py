"""Check the promise, the fast paths and QLoRA's memory on this machine's GPU, and measure the speed beside Trainer's.

It needs no network and no data. It runs in parts, the most important first, and adds each result to one JSON file as
soon as it has it. A check that fails does not stop the others, and makes the exit status 1. A missed target does not.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import platform
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.gpu_check.parts import Check, Outcome, run_part
from toolkit.base import atomic
from toolkit.distributed.launcher import usable_cores
from toolkit.models.flops import matmul_rate
from toolkit.precision import DTYPES, has_native_bf16

WORK = ("lora", "finetune", "pretrain-125m", "pretrain-350m")
PARTS = ("promise", "fast-paths", "qlora", "recipes", *WORK)
CONTENDERS = ("toolkit", "tuned", "trainer")
NEEDS = {"qlora": ["bitsandbytes", "peft"], "recipes": ["datasets", "chardet", "peft"], "lora": ["peft"]}
SPEED_TARGET = 1.2
MFU_TARGETS = {"pretrain-350m": 0.4}
# Dense bf16 TFLOP/s by the data sheets. The first whose words are in the device's name holds.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}
PRELOADED = [f"{__package__}.qlora", "toolkit.run.run", "toolkit.tasks.replies", "transformers.trainer", "peft"]


def parts_for(device: torch.device, precision: str, *, toy: bool, compile: bool) -> dict[str, list[Check]]:
    def check(name: str, function: str, **options: Any) -> Check:
        return Check(name, f"{__package__}.{function}", options)

    precisions = [*(["bf16"] if precision == "bf16" else []), *(["fp16"] if device.type == "cuda" else []), "fp32"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
    gpus = visible.split(",")[:2] if device.type == "cuda" else []
    steps = 4 if toy else 20
    promise = [check(each, "correctness:promise", precision=each, steps=steps) for each in precisions]
    promise.append(check("two processes", "correctness:same_bits", precision=precision, steps=steps, gpus=gpus))
    fast_paths = [check(each, "correctness:fast_paths", precision=each) for each in precisions]
    if device.type == "cuda" and precision == "bf16":
        fast_paths.append(check("waits", "correctness:waits"))
    if compile:
        fast_paths.append(check("compiled", "correctness:fast_paths", precision=precision, compile=True, toy=toy))
    parts = {
        "promise": promise,
        "fast-paths": fast_paths,
        "qlora": [check("8B", "qlora:qlora", precision=precision, toy=toy)],
        "recipes": [check("two recipes", "correctness:recipes", steps=20 if toy else 40, length=32 if toy else 256)],
    }
    options = {"precision": precision, "toy": toy, "compile": compile}
    for work in WORK:
        parts[work] = [check(name, "speed:measure", work=work, contender=name, **options) for name in CONTENDERS]
    return parts


def describe_machine(device: torch.device, precision: str, peak_tflops: float | None) -> dict[str, Any]:
    name = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
    measured = matmul_rate(device, DTYPES[precision]) / 1e12
    if device.type == "cuda":
        torch.cuda.empty_cache()
    stated = peak_tflops or next((peak for words, peak in PEAKS.items() if words in name), None)
    versions = {library: metadata.version(library) for library in ("torch", "transformers", "accelerate")}
    return {
        "device": name,
        "cores": usable_cores(),
        "precision": precision,
        "matrix_product_tflops": measured,
        "peak_tflops": stated or measured,
        "peak_is_measured": stated is None,
        "versions": {"python": platform.python_version()} | versions,
    }


def against_targets(parts: dict[str, dict[str, Outcome]]) -> dict[str, dict[str, Any]]:
    """For each piece of work on which the toolkit and the tuned Trainer have both been measured."""
    found = {}
    for work in WORK:
        ours, tuned, default = (parts.get(work, {}).get(contender, {}) for contender in CONTENDERS)
        if "mfu" not in ours or "mfu" not in tuned:
            continue
        speed, memory = (ours[name] / tuned[name] for name in ("tokens_per_second", "peak_mib"))
        found[work] = {"speed_over_tuned": speed, "memory_over_tuned": memory, "mfu": ours["mfu"]}
        if "mfu" in default:
            found[work]["speed_over_trainer"] = ours["tokens_per_second"] / default["tokens_per_second"]
        found[work]["met"] = speed >= SPEED_TARGET and memory <= 1 and ours["mfu"] >= MFU_TARGETS.get(work, 0)
    return found


def context_for(device: torch.device) -> Any:
    """Forks need not import the libraries again, but some imports start CUDA, which a fork cannot use."""
    context = multiprocessing.get_context("forkserver" if device.type == "cpu" else "spawn")
    context.set_forkserver_preload(PRELOADED)
    return context


def earlier_parts(path: Path, machine: dict[str, Any], toy: bool) -> dict[str, dict[str, Outcome]]:
    """Return the parts that earlier commands have written, if they ran on the same device and libraries."""
    found = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    is_same = all(found.get("machine", {}).get(name) == machine[name] for name in ("device", "versions"))
    return (
        {name: part for name, part in found["parts"].items() if name in PARTS}
        if is_same and found["toy"] == toy
        else {}
    )


def main(words: Sequence[str] | None = None, set_up: Callable[[], None] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.json"), help="Default: %(default)s.")
    parser.add_argument("--minutes", type=float, default=9, help="The limit for each part. Default: %(default)s.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="The parts to run. Default: all.")
    parser.add_argument("--toy", action="store_true", help="Tiny sizes, on a CPU too. The speeds then mean nothing.")
    parser.add_argument("--no-compile", action="store_true", help="Leave every contender uncompiled.")
    parser.add_argument("--peak-tflops", type=float, help="For MFU. Default: the data sheet's if known, else measured.")
    given = parser.parse_args(words)
    if not torch.cuda.is_available() and not given.toy:
        parser.error("this Python's torch sees no CUDA device. Name another with PYTHON=..., or use ARGS=--toy.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = "bf16" if has_native_bf16(device.type) else "fp16" if device.type == "cuda" else "fp32"
    parts = parts_for(device, precision, toy=given.toy, compile=not given.no_compile)
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    machine = describe_machine(device, precision, given.peak_tflops)
    outcomes = earlier_parts(given.output, machine, given.toy)
    given.output.parent.mkdir(parents=True, exist_ok=True)

    def report(part: str, name: str, outcome: Outcome) -> None:
        summary = outcome.get("error", "")
        if "flops_per_second" in outcome:
            outcome["mfu"] = outcome.pop("flops_per_second") / machine["peak_tflops"] / 1e12
            summary = "{tokens_per_second:,.0f} tokens/s, {mfu:.1%} MFU, {peak_mib:,.0f} MiB".format(**outcome)
        outcomes[part][name] = outcome
        results = {"machine": machine, "toy": given.toy, "parts": outcomes, "targets": against_targets(outcomes)}
        atomic.write_json(given.output, results)
        if outcome["status"] != "running":
            print(f"{outcome['status']:8}{outcome['seconds']:4.0f} s  {f'{part}, {name}':28} {summary}", flush=True)

    print(f"Checking {machine['device']}, within {given.minutes:g} minutes for each part", flush=True)
    with TemporaryDirectory() as cache:
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=cache)
        for part in given.only:
            outcomes[part] = {}
            if missing := [name for name in NEEDS.get(part, []) if not importlib.util.find_spec(name)]:
                report(part, "all", {"status": "skipped", "error": f"It needs {' and '.join(missing)}.", "seconds": 0})
                continue
            for name, outcome in run_part(parts[part], 60 * given.minutes, context_for(device), set_up):
                report(part, name, outcome)
    for work, found in ({} if given.toy else against_targets(outcomes)).items():
        figures = "{speed_over_tuned:.2f}x the tuned Trainer, in {memory_over_tuned:.2f}x its memory".format(**found)
        print(f"{'met' if found['met'] else 'missed':7}{work}: {figures}")
    print(f"Wrote {given.output}")
    return int(any(outcome["status"] == "failed" for part in given.only for outcome in outcomes[part].values()))


if __name__ == "__main__":
    sys.exit(main())
