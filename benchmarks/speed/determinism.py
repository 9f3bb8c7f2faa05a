"""What --deterministic costs on two processes of one thread each, against a default run on the same.

python -m benchmarks.speed.determinism DATA_FOLDER
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import toolkit as tk
from benchmarks.speed.command import DEVICE, machine, parser_for, print_head, print_row
from benchmarks.speed.work import WORK
from toolkit.models.flops import synchronised_time

WARM_STEPS = 1


def seconds_per_turn(name: str, data: Path, cache: Path, precision: Any, kinds: list[bool]) -> list[float]:
    """Each turn is a new run of the same steps, deterministic or not."""
    work = WORK[name]
    seconds = []
    for deterministic in kinds:
        model, rows, objective, own, _ = work.inputs(data, cache / name, precision)
        accelerator = tk.create_accelerator(precision, threads=1)
        with tempfile.TemporaryDirectory() as folder:
            shared = accelerator.gather_for_metrics([folder], use_gather_object=True)[0]
            settings = replace(own, output_dir=shared, threads=1, compile=False, deterministic=deterministic)
            run = tk.Run(model, rows, objective, settings, accelerator=accelerator)
            times = []
            for batch in run:
                run.step(batch)
                times.append(synchronised_time(DEVICE))
                if run.steps_done == WARM_STEPS + work.steps_per_turn:
                    break
            seconds.append((times[-1] - times[WARM_STEPS - 1]) / work.steps_per_turn)
            del run
            accelerator.wait_for_everyone()
            accelerator.free_memory()
    return seconds


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "--work", choices=[name for name in WORK if name != "dpo"], nargs="+", default=["pretrain-32k", "pretrain-tiny"]
    )
    parser.add_argument("--turns", type=int, default=5, help="Of each kind, in alternation.")
    given = parser.parse_args()
    table = []
    for name in given.work:
        WORK[name].inputs(given.data, given.results / name, given.precision)  # This fills the cache.
        kinds = [False, True] * given.turns
        seconds = tk.launch(seconds_per_turn, name, given.data, given.results, given.precision, kinds, processes=2)
        ratios = [ordered / usual for usual, ordered in zip(seconds[::2], seconds[1::2], strict=True)]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        table.append((name, f"{median(seconds[::2]):.2f}", f"{median(seconds[1::2]):.2f}", spread))
    print_head(machine(given.precision), ["Work", "Seconds a step", "With --deterministic", "Ratio"])
    for row in table:
        print_row(*row)


if __name__ == "__main__":
    main()
