"""Tokens per second and peak memory of the recipes' commands, Trainer and TRL, each in its own process and in turns.

    python -m benchmarks.speed.throughput DATA_FOLDER
    python -m benchmarks.speed.throughput DATA_FOLDER --work sft --race toolkit+no-compile trl+keep+micro4

A contender is toolkit, trainer or trl, and then flags, each after a plus sign. The toolkit's are the recipe's own, or
`without=` a fast path that ablation.py names. The peers' are:
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.speed import peers
from benchmarks.speed.command import DEVICE, machine, parser_for, print_head, print_row
from benchmarks.speed.race import race
from benchmarks.speed.trial import Trial
from benchmarks.speed.work import WORK
from toolkit.models.flops import Flops, matmul_rate
from toolkit.precision import DTYPES
from toolkit.run.batches import typical_length

# The best flags that were found for a peer on a CPU. The compiled race adds `blocks` to them.
TUNED = {
    "pretrain-tiny": "trainer+malloc",
    "pretrain-32k": "trainer+malloc",
    "pretrain-long": "trainer+malloc",
    "sft": "trainer+malloc+grouped",
    "lora": "trainer+malloc+grouped",
    "dpo": "trl+malloc+keep+ahead+micro1",
    "classify": "trainer+malloc+grouped",
}
TUNED_IN_FP32 = TUNED | dict.fromkeys(["sft", "lora"], "trainer+malloc+grouped+micro4")
COLUMNS = ["Contender", "Tokens/s", "The first's speed", "Peak MiB", "Share of FLOP/s"]


def by_turn(result: dict[str, Any], trial: Trial, name: str) -> np.ndarray:
    return np.reshape([step[name] for step in result["steps"][trial.warm :]], (trial.turns, -1)).sum(1)


def report(trials: list[Trial], results: list[dict[str, Any]], flops: Flops, peak: float) -> None:
    """Print each contender's median speed, and in brackets the range of the ratios, turn by turn.

    A mean would count the turns in which the heap grows, which can take twice as long and are rare in a real run.
    """
    first_tokens, first_seconds = (by_turn(results[0], trials[0], name) for name in ("tokens", "seconds"))
    first_speed = np.median(first_tokens / first_seconds)
    for trial, result in zip(trials, results, strict=True):
        seconds, tokens, targets = (by_turn(result, trial, name) for name in ("seconds", "tokens", "targets"))
        if "grouped" not in trial.flags and (tokens != first_tokens).any():
            sys.exit(f"{trial.contender} did not get the toolkit's batches, so their times cannot be compared.")
        speed = np.median(tokens / seconds)
        ratios = first_tokens / first_seconds / (tokens / seconds)
        print_row(
            f"`{trial.contender}`",
            f"{speed:,.0f}",
            f"{first_speed / speed:.2f} ({ratios.min():.2f} to {ratios.max():.2f})",
            f"{result['peak_bytes'] / 2**20:,.0f}",
            f"{np.median([*map(flops, tokens, targets)] / seconds) / peak:.0%}",
        )


def prepare(name: str, data: Path, folder: Path, precision: str) -> Flops:
    """Save the recipe's model and examples for the peers, and return the model's cost."""
    model, train, objective, settings, tokenizer = WORK[name].inputs(data, folder, precision)
    examples = [peers.for_peer(train[index]) for index in range(len(train))]
    torch.save((model, examples, tokenizer, settings.batch_size), folder / peers.INPUTS)
    rows_per_example = 2 if "chosen" in train[0] else 1
    return Flops.of(model, typical_length(train, objective) / rows_per_example)


def main() -> None:
    parser = parser_for(f"{__doc__}\n" + "\n".join(f"    {flag:10} {text}" for flag, text in peers.FLAGS.items()))
    parser.add_argument("--work", choices=WORK, nargs="+", default=list(WORK))
    parser.add_argument("--race", nargs="+", action="append", help="Contenders that fit in memory together.")
    parser.add_argument("--turns", type=int, default=8)
    given = parser.parse_args()
    print(machine(given.precision))
    for name in given.work:
        folder = given.results / name
        flops = prepare(name, given.data, folder, given.precision)
        timed = WORK[name].steps_per_turn * (1 if DEVICE.type == "cpu" else 8)
        warm = max(3, 2 * timed)  # The heap grows during the first steps.
        peer = (TUNED_IN_FP32 if given.precision == "fp32" else TUNED)[name]
        uncompiled = ["toolkit+no-compile", "toolkit+no-fast-paths", peer]
        for contenders in given.race or [uncompiled, ["toolkit+compile", f"{peer}+blocks"]]:
            trials = [Trial(name, contender, given.precision, warm, timed, given.turns) for contender in contenders]
            results = race(trials, given.data, folder)
            peak = matmul_rate(DEVICE, DTYPES[given.precision], seconds=3)
            print_head(f"{name}, where matrix products reach {peak / 1e9:,.0f} GFLOP/s", COLUMNS)
            report(trials, results, flops, peak)


if __name__ == "__main__":
    main()
