"""One contender on one piece of work, in a process of its own."""

import json
import os
import resource
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import toolkit as tk
from benchmarks.speed import peers
from benchmarks.speed.ablation import leave_out
from benchmarks.speed.command import DEVICE
from benchmarks.speed.work import WORK
from toolkit.models.flops import synchronised_time


@dataclass(frozen=True)
class Trial:
    """`contender` is toolkit, trainer or trl, and then any flags, each after a plus sign.

    After `warm` steps, it takes `turns` turns of `timed` steps.
    """

    work: str
    contender: str
    precision: str
    warm: int
    timed: int
    turns: int = 1

    @property
    def name(self) -> str:
        return self.contender.split("+")[0]

    @property
    def flags(self) -> set[str]:
        return set(self.contender.split("+")[1:])

    @property
    def steps(self) -> int:
        return self.warm + self.timed * self.turns


class Finished(BaseException):
    """Leaves a contender's loop after its last timed step."""


@dataclass
class Clock:
    """Times each step, and waits for the contender's next turn."""

    trial: Trial
    steps: list[dict[str, float]] = field(default_factory=list)
    last: float = field(default_factory=time.perf_counter)

    def tick(self, tokens: int, targets: float) -> None:
        seconds = synchronised_time(DEVICE) - self.last
        self.steps.append({"seconds": seconds, "tokens": tokens, "targets": targets})
        if len(self.steps) == self.trial.warm:
            torch.compiler.set_stance("eager_on_recompile")  # No contender is charged for compiling.
        if len(self.steps) in range(self.trial.warm, self.trial.steps + 1, self.trial.timed):
            os.write(0, b".")  # standard input is a socket, on which the next turn is given
            if not os.read(0, 1):
                sys.exit("The benchmark has ended.")
        if len(self.steps) == self.trial.steps:
            raise Finished
        self.last = time.perf_counter()


def with_toolkit(trial: Trial, clock: Clock, data: Path, folder: Path, output: str) -> None:
    """Run the recipe's own command. Only its `run.step` is watched."""
    flags = ["--precision", trial.precision, "--output-dir", output, "--eval-every", "0", "--save-every", "0"]
    for flag in trial.flags:
        if flag.startswith("without="):
            leave_out(flag.removeprefix("without="))
        else:
            flags.append(f"--{flag}")
    step = tk.Run.step

    def timed(run: tk.Run, batch: Any) -> None:
        scores = step(run, batch)
        targets = scores.count
        if "shift_labels" in batch[0]:  # DPO's loss counts pairs.
            targets = sum(int((part["shift_labels"] >= 0).sum()) for part in batch)
        clock.tick(batch.tokens, targets)

    with mock.patch.object(tk.Run, "step", timed):
        WORK[trial.work].run(data, folder, *flags)


def with_peer(trial: Trial, clock: Clock, folder: Path, output: str) -> None:
    """Train the model that the recipe loaded, on the examples that it prepared."""
    model, examples, tokenizer, batch_size = torch.load(folder / peers.INPUTS, weights_only=False)
    options: dict[str, Any] = {"output_dir": output, "max_steps": trial.steps, "learning_rate": 2e-5}
    options |= {"bf16": trial.precision == "bf16", "fp16": trial.precision == "fp16"}
    examples = peers.arranged(examples, batch_size, [trial.warm] + [trial.timed] * trial.turns, trial.flags)
    trainer = peers.trainer_for(trial.name, trial.flags, model, examples, tokenizer, batch_size, **options)
    peers.count_steps(trainer, clock.tick)
    trainer.train()


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    status = Path("/proc/self/status")  # whose peak, unlike getrusage's, is not inherited from the parent
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(trial: Trial, data: Path, folder: Path, result: Path) -> None:
    clock = Clock(trial)
    with tempfile.TemporaryDirectory() as output, suppress(Finished):
        if trial.name == "toolkit":
            with_toolkit(trial, clock, data, folder, output)
        else:
            with_peer(trial, clock, folder, output)
    result.write_text(json.dumps({"steps": clock.steps, "peak_bytes": peak_bytes()}))


if __name__ == "__main__":
    main(Trial(**json.loads(sys.argv[1])), *map(Path, sys.argv[2:]))
