"""One contender on one piece of work, in a process of its own."""

import json
import os
import resource
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import toolkit as tk
from benchmarks.speed import peers
from benchmarks.speed.ablation import leave_out
from benchmarks.speed.command import DEVICE
from benchmarks.speed.work import WORK, Examples
from toolkit.models.flops import synchronised_time
from toolkit.models.presets import init_at_zero


@dataclass(frozen=True)
class Trial:
    """`contender` is toolkit, trainer or trl, and then any flags, each after a plus sign.

    After `warm` steps, it takes `turns` turns of `timed` steps. With a `learning_rate`, that is a whole run, which is
    scored at its end.
    """

    work: str
    contender: str
    precision: str
    warm: int
    timed: int
    learning_rate: float | None = None
    turns: int = 1

    @property
    def name(self) -> str:
        return self.contender.split("+")[0]

    @property
    def flags(self) -> set[str]:
        return set(self.contender.split("+")[1:])

    @property
    def init(self) -> Any:
        """The toolkit starts a whole run as it starts a preset, unless it is told otherwise."""
        is_own = self.learning_rate and self.name == "toolkit" and "init=stock" not in self.flags
        return "zero" if is_own else "stock"

    @property
    def steps(self) -> int:
        return self.warm + self.timed * self.turns


@dataclass
class Clock:
    """It starts before the trainer is created, so the first step includes setting up and compiling."""

    trial: Trial
    steps: list[dict[str, float]] = field(default_factory=list)
    last: float = field(default_factory=time.perf_counter)

    def tick(self, tokens: int, targets: float) -> None:
        self.steps.append({"seconds": synchronised_time(DEVICE) - self.last, "tokens": tokens, "targets": targets})
        if len(self.steps) in range(self.trial.warm, self.trial.steps + 1, self.trial.timed):
            os.write(0, b".")  # standard input is a socket, on which the next turn is given
            if not os.read(0, 1):
                sys.exit("The benchmark has ended.")
        self.last = time.perf_counter()


def with_toolkit(trial: Trial, model: Any, sets: dict[str, Examples], folder: str) -> dict[str, Any]:
    """It plans the whole run, as a recipe would, and is left after the timed steps."""
    from toolkit.recipes import pretrain

    work = WORK[trial.work]
    steps = trial.steps
    given: dict[str, Any] = {
        "output_dir": folder,
        "batch_size": work.batch_size,
        "precision": trial.precision,
        "seed": peers.SEED,
    }
    settings: Any = tk.RecipeSettings(epochs=work.epochs, learning_rate=5e-5, cache_dir=folder, **given)
    if trial.learning_rate:
        settings = pretrain.Settings(init=trial.init, steps=steps, learning_rate=trial.learning_rate, **given)
    for name, _, value in (flag.partition("=") for flag in trial.flags):
        if name == "without":
            leave_out(value)
        else:
            setattr(settings, name, value if value.isalpha() and value not in ("true", "false") else json.loads(value))
    objective = work.objective()
    train = sets["train"]
    clock = Clock(trial)
    losses = []
    if work.source == "preference":
        train = tk.with_reference(tk.create_accelerator(trial.precision), model, train, settings)
    run = tk.Run(model, train, objective, settings)
    for batch in run:
        scores = run.step(batch)
        targets = scores.count
        if work.source == "preference":  # whose loss counts pairs
            targets = sum(int((part["shift_labels"] >= 0).sum()) for part in batch)
        clock.tick(batch.tokens, targets)
        losses.append(scores.loss)
        if run.steps_done == steps:
            break
    chosen = {name: getattr(run.settings, name) for name in ("micro_batch_size", "compile", "optimizer")}
    return {"steps": clock.steps, "first_loss": losses[0], "chosen": chosen}


def with_peer(trial: Trial, model: Any, sets: dict[str, Examples], folder: str) -> dict[str, Any]:
    work = WORK[trial.work]
    steps = trial.steps
    options: dict[str, Any] = {"output_dir": folder, "max_steps": steps, "learning_rate": 5e-5}
    options |= {"bf16": trial.precision == "bf16", "fp16": trial.precision == "fp16"}
    if trial.learning_rate:  # the schedule, decay and betas of --init stock
        options |= {"learning_rate": trial.learning_rate, "weight_decay": 0.1, "adam_beta2": 0.95}
        options |= {"warmup_steps": 0.05, "lr_scheduler_type": "warmup_stable_decay"}
        options["lr_scheduler_kwargs"] = {"num_decay_steps": steps // 5, "decay_type": "linear"}
    examples = peers.arranged(sets["train"], work.batch_size, [trial.warm] + [trial.timed] * trial.turns, trial.flags)
    create = peers.trainer_for(trial.name, trial.flags, work, model, examples, **options)
    clock = Clock(trial)
    trainer = create()
    peers.count_steps(trainer, clock.tick)
    trainer.train()
    return {"steps": clock.steps, "first_loss": trainer.state.log_history[0]["loss"]}


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    status = Path("/proc/self/status")  # whose peak, unlike getrusage's, is not inherited from the parent
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@torch.no_grad()
def held_out_loss(model: Any, rows: Examples) -> float:
    """By the model's own loss, for every contender. Rows have one length, so their means may be averaged."""
    ids = torch.tensor([row["input_ids"] for row in rows], device=model.device)
    with torch.compiler.set_stance("force_eager"):
        return sum(model.eval()(part, labels=part).loss.item() * len(part) for part in ids.split(8)) / len(ids)


def main(trial: Trial, examples: Path, path: Path) -> None:
    work = WORK[trial.work]
    model = init_at_zero(work.model(tied=False)) if trial.init == "zero" else work.model()
    sets = json.loads(examples.read_text())
    with tempfile.TemporaryDirectory() as folder:
        result = (with_toolkit if trial.name == "toolkit" else with_peer)(trial, model, sets, folder)
    result |= {"peak_bytes": peak_bytes(), "threads": torch.get_num_threads()}
    if trial.learning_rate:
        result["held_out_loss"] = held_out_loss(model, sets["valid"])
    path.write_text(json.dumps(result))


if __name__ == "__main__":
    main(Trial(**json.loads(sys.argv[1])), Path(sys.argv[2]), Path(sys.argv[3]))
