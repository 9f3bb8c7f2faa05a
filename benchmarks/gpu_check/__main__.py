"""Check the promise and the fast paths on this machine's GPU, and measure the speed beside Trainer's.

It needs no network and no data, and writes one JSON file, again after each part. A part that fails does not stop the
others, and makes the exit status 1. A missed target of speed does not.
"""

import argparse
import importlib.util
import os
import platform
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.parts import Part, run_parts
from toolkit.base import atomic
from toolkit.distributed.launcher import usable_cores
from toolkit.models.flops import matmul_rate
from toolkit.precision import DTYPES, has_native_bf16

WORK = ("pretrain-125m", "pretrain-350m", "finetune", "lora")
CONTENDERS = ("toolkit", "tuned", "trainer")
SPEED_TARGET = 1.2
MFU_TARGETS = {"pretrain-350m": 0.4}
# Dense bf16 TFLOP/s by the data sheets. The first whose words are in the device's name holds.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}
MEMORY_PER_PART = 6 * 2**30  # while they run together


def parts_for(device: torch.device, precision: str, *, toy: bool, compile: bool) -> list[Part]:
    def check(name: str, function: str, **options: Any) -> Part:
        return Part(name, f"{__package__}.correctness:{function}", options)

    precisions = ["fp32", *(["bf16"] if precision == "bf16" else []), *(["fp16"] if device.type == "cuda" else [])]
    parts = [check(f"fast paths, compiled, {precision}", "fast_paths", precision=precision, compile=True)] * compile
    if all(map(importlib.util.find_spec, ["datasets", "chardet"])):
        parts += [check("recipes", "recipes", steps=4 if toy else 40, length=32 if toy else 256)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
    gpus = visible.split(",")[:2] if device.type == "cuda" else []
    parts += [check("same bits on two processes", "same_bits", precision=precision, steps=4 if toy else 20, gpus=gpus)]
    for each in precisions:
        parts += [check(f"promise, {each}", "promise", precision=each, steps=4 if toy else 20)]
        parts += [check(f"fast paths, {each}", "fast_paths", precision=each)]
    if device.type == "cuda" and precision == "bf16":
        parts += [check("waits", "waits")]
    for work in WORK:
        for contender in CONTENDERS:
            options = {"work": work, "contender": contender, "precision": precision, "toy": toy, "compile": compile}
            parts.append(Part(f"{work}, {contender}", f"{__package__}.speed:measure", options))
    if importlib.util.find_spec("bitsandbytes"):
        options = {"work": "qlora", "contender": "toolkit", "precision": precision, "toy": toy, "compile": False}
        parts.append(Part("qlora, toolkit", f"{__package__}.speed:measure", options))
    return parts


def describe_machine(device: torch.device, precision: str, peak_tflops: float | None) -> dict[str, Any]:
    name = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
    measured = matmul_rate(device, DTYPES[precision]) / 1e12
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


def against_targets(parts: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """For each piece of work on which the toolkit and the tuned Trainer have both been measured."""
    found = {}
    for work in WORK:
        ours, tuned, default = (parts.get(f"{work}, {contender}", {}) for contender in CONTENDERS)
        if "mfu" not in ours or "mfu" not in tuned:
            continue
        speed, memory = (ours[name] / tuned[name] for name in ("tokens_per_second", "peak_mib"))
        found[work] = {"speed_over_tuned": speed, "memory_over_tuned": memory, "mfu": ours["mfu"]}
        if "mfu" in default:
            found[work]["speed_over_trainer"] = ours["tokens_per_second"] / default["tokens_per_second"]
        found[work]["met"] = speed >= SPEED_TARGET and memory <= 1 and ours["mfu"] >= MFU_TARGETS.get(work, 0)
    return found


def main(words: Sequence[str] | None = None, **how_to_start: Any) -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.json"), help="Default: %(default)s.")
    parser.add_argument("--minutes", type=float, default=7.5, help="For all the parts. Default: %(default)s.")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="WORD", help="Parts with one of these in their name."
    )
    parser.add_argument("--toy", action="store_true", help="Tiny sizes, on a CPU too. The speeds then mean nothing.")
    parser.add_argument("--no-compile", action="store_true", help="Leave every contender uncompiled.")
    parser.add_argument("--peak-tflops", type=float, help="For MFU. Default: the data sheet's if known, else measured.")
    given = parser.parse_args(words)
    if not torch.cuda.is_available() and not given.toy:
        parser.error("this Python's torch sees no CUDA device. Name another with PYTHON=..., or use ARGS=--toy.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = "bf16" if has_native_bf16(device.type) else "fp16" if device.type == "cuda" else "fp32"
    parts = parts_for(device, precision, toy=given.toy, compile=not given.no_compile)
    parts = [part for part in parts if any(word in part.name for word in given.only)]
    if not parts:
        parser.error("no part has any word of --only in its name.")
    at_once = usable_cores()
    if device.type == "cuda":
        at_once = max(1, min(at_once, torch.cuda.get_device_properties(device).total_memory // MEMORY_PER_PART))
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the parts keep the cores busy between them
    machine = describe_machine(device, precision, given.peak_tflops)
    outcomes: dict[str, dict[str, Any]] = {}
    given.output.parent.mkdir(parents=True, exist_ok=True)

    def report(name: str, outcome: dict[str, Any]) -> None:
        summary = outcome.get("error", "")
        if "flops_per_second" in outcome:
            outcome["mfu"] = outcome.pop("flops_per_second") / machine["peak_tflops"] / 1e12
            summary = "{tokens_per_second:,.0f} tokens/s, {mfu:.1%} MFU, {peak_mib:,.0f} MiB".format(**outcome)
        outcomes[name] = outcome
        print(f"{outcome['status']:7}{outcome['seconds']:5.0f} s  {name:28} {summary}", flush=True)
        results = {"machine": machine, "toy": given.toy, "parts": outcomes, "targets": against_targets(outcomes)}
        atomic.write_json(given.output, results)

    print(f"{len(parts)} parts on {machine['device']}, within {given.minutes:g} minutes", flush=True)
    run_parts(parts, report, at_once=at_once, seconds=60 * given.minutes, **how_to_start)
    for work, found in ({} if given.toy else against_targets(outcomes)).items():
        figures = "{speed_over_tuned:.2f}x the tuned Trainer, in {memory_over_tuned:.2f}x its memory".format(**found)
        print(f"{'met' if found['met'] else 'missed':7}{work}: {figures}")
    print(f"Wrote {given.output}")
    return int(any(outcome["status"] == "failed" for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
