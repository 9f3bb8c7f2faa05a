"""Tokens per second and peak memory of the toolkit, Trainer and TRL, each in its own process and in turns.

    python -m benchmarks.speed.throughput DATA_FOLDER
    python -m benchmarks.speed.throughput DATA_FOLDER --work sft --against toolkit+compile=false trl+keep+micro4

A contender is toolkit, trainer or trl, and then flags, each after a plus sign. The toolkit's are its settings, or
`without=` a fast path that ablation.py names. The peers' are:
"""

import json
import sys
from statistics import mean, median
from typing import Any

import numpy as np

from benchmarks.speed.command import DEVICE, machine, parser_for, print_head, print_row
from benchmarks.speed.peers import FLAGS
from benchmarks.speed.race import race
from benchmarks.speed.trial import Trial
from benchmarks.speed.work import WORK
from toolkit.models.flops import Flops, matmul_rate
from toolkit.precision import DTYPES

# The peers as they come, and with the best flags that were found for them on a CPU.
# The toolkit takes turns with the first list. The others do not fit in 23 GB beside them, and run after.
FINETUNING = ["trainer+malloc+blocks+grouped+micro4", "trl+malloc+keep+flat+micro4"]
HEATS = {
    "pretrain-50k": [["trainer", "trainer+malloc+blocks+micro2"]],
    "pretrain-4k": [["trainer", "trainer+malloc+blocks", "toolkit+optimizer=muon"]],
    "pretrain-qwen": [["trainer", "trainer+malloc+blocks"]],
    "sft": [FINETUNING, ["trainer"]],
    "lora": [[*FINETUNING, "toolkit+micro_batch_size=2"], ["trl"]],
    "dpo": [["trl+malloc+keep+ahead+micro1"], ["trl"]],
    "classify": [["trainer", "trainer+malloc+rebalance+micro16", "trainer+malloc+grouped"]],
}
COLUMNS = ["Contender", "Tokens/s", "Toolkit's speed", "Peak MiB", "Toolkit's memory", "Share of FLOP/s", "Warm-up s"]


def by_turn(result: dict[str, Any], trial: Trial, name: str) -> np.ndarray:
    return np.reshape([step[name] for step in result["steps"][trial.warm :]], (trial.turns, -1)).sum(1)


def report(trials: list[Trial], results: list[dict[str, Any]], flops: Flops, peak: float) -> None:
    """Medians over the turns, with their range. Warm-up is what set-up and the first steps took beyond steady time."""

    def spread(values: np.ndarray, form: str) -> str:
        return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    our_tokens = by_turn(results[0], trials[0], "tokens")
    ours = our_tokens / by_turn(results[0], trials[0], "seconds")
    for trial, result in zip(trials, results, strict=True):
        seconds, tokens, targets = (by_turn(result, trial, name) for name in ("seconds", "tokens", "targets"))
        if "grouped" not in trial.flags and (tokens != our_tokens).any():
            sys.exit(f"{trial.contender} did not get the toolkit's batches, so their times cannot be compared.")
        speeds = tokens / seconds
        memory = result["peak_bytes"]
        warm_up = sum(step["seconds"] - step["tokens"] / median(speeds) for step in result["steps"][: trial.warm])
        print_row(
            f"`{trial.contender}`",
            spread(speeds, ",.0f"),
            spread(ours / speeds, ".2f"),
            f"{memory / 2**20:,.0f}",
            f"{results[0]['peak_bytes'] / memory:.2f}",
            f"{median(map(flops, tokens / seconds, targets / seconds)) / peak:.0%}",
            f"{max(0, warm_up):.0f}",
        )
    losses = ", ".join(f"{result['first_loss']:.4f}" for result in results)
    print(f"\nThe first step's losses were {losses}. The toolkit chose {results[0]['chosen']}.")


def main() -> None:
    parser = parser_for(f"{__doc__}\n" + "\n".join(f"    {flag:10} {meaning}" for flag, meaning in FLAGS.items()))
    parser.add_argument("--work", choices=WORK, nargs="+", default=list(WORK))
    parser.add_argument("--against", nargs="+", help="Contenders, which have to fit in memory together.")
    parser.add_argument("--turns", type=int, help="Default: 3 to 9, by the work.")
    given = parser.parse_args()
    print(machine(given.precision))
    for name in given.work:
        work = WORK[name]
        more = 1 if DEVICE.type == "cpu" else 8
        steps = (work.warm_steps * more, work.steps_per_turn * more)
        turns = given.turns or work.turns
        first, *later = [given.against] if given.against else HEATS[name]
        trials = []
        results = []
        for heat in [["toolkit", *first], *later]:
            trials += [Trial(name, contender, given.precision, *steps, turns=turns) for contender in heat]
            results += race(trials[-len(heat) :], given.data, given.results)
        peak = matmul_rate(DEVICE, DTYPES[given.precision], seconds=3)
        rows = json.loads((given.results / f"{name}.json").read_text())["train"]
        flops = Flops.of(work.model(), mean(len(row.get("chosen", row)["input_ids"]) for row in rows))
        print_head(f"{name}, where matrix products reach {peak / 1e9:,.0f} GFLOP/s", COLUMNS)
        report(trials, results, flops, peak)


if __name__ == "__main__":
    main()
