"""Where a run stands. It begins at step 0, at its own newest checkpoint, or at the one that it branches from."""

import math
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from accelerate import Accelerator

from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError
from toolkit.checkpoint.folder import Checkpoint
from toolkit.checkpoint.state import State
from toolkit.data.order import steps_per_epoch
from toolkit.distributed.ranks import on_main
from toolkit.gradients import Update
from toolkit.run import identity
from toolkit.run.schedule import Optimizers, last_step_at_peak, learning_rate_factor
from toolkit.settings.fields import Interval
from toolkit.settings.run import Settings


@dataclass
class Best:
    """`basis` fingerprints what was measured, since only like scores compare."""

    basis: str | None = None
    step: int | None = None
    score: float | None = None
    evaluations_since: int = 0
    last_evaluated: int | None = None

    def observe(self, step: int, score: float, higher_is_better: bool) -> None:
        self.last_evaluated = step
        is_better = self.score is None or (score > self.score if higher_is_better else score < self.score)
        if is_better and math.isfinite(score):
            self.step = step
            self.score = score
            self.evaluations_since = 0
        else:
            self.evaluations_since += 1


@dataclass
class Record:
    """What a checkpoint remembers of the run so far."""

    skipped: dict[str, int] = field(default_factory=dict)
    bad_in_a_row: int = 0
    idle_steps: int = 0  # all the steps so far, if each was skipped or had no gradient; otherwise 0
    pinned: list[int] = field(default_factory=list)  # checkpoints that rotation never deletes
    source: list[Any] | None = None  # the run id and step that it branched from
    data_from: int = 0  # the step after which the data's first epoch began
    cursors: dict[str, Any] = field(default_factory=dict)  # where each stream stands, by its fingerprint


@dataclass
class Position:
    """`command` describes this launch. `checkpoint` is what it began from: the run's own if it `resumes`."""

    settings: Settings
    command: dict[str, Any]
    batches_per_epoch: int
    reuse: int = 1  # steps on each batch
    checkpoint: Checkpoint | None = None
    resumes: bool = False
    record: Record = field(default_factory=Record)
    best: Best = field(default_factory=Best)
    step: int = 0  # the last one that has made an update
    total_steps: int = 0
    saved_step: int | None = None  # that of the newest checkpoint, unless it is out of date
    awaits_update: bool = False  # between a step's first backward pass and its first update
    results: dict[str, Any] = field(default_factory=dict)
    _bad_before: int = 0  # non-finite steps in a row before the present one
    _is_bad: bool = False  # whether any update of the present step was not finite

    @property
    def first_step(self) -> int:
        """Where this launch began."""
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def out_of_patience(self) -> bool:
        return self.best.evaluations_since >= (self.settings.patience or math.inf)

    @property
    def finished(self) -> bool:
        return self.step >= self.total_steps or self.out_of_patience

    @property
    def is_at_an_interruption(self) -> bool:
        """Whether this launch resumed here in the middle of the run, as opposed to starting or branching here."""
        beginning = self.record.source[1] if self.record.source else 0
        return self.step == self.first_step != beginning

    @property
    def exports_best(self) -> bool:
        return (self.settings.export or ("best" if self.settings.patience else "last")) == "best"

    @property
    def steps_to_keep(self) -> list[int | None]:
        return [self.best.step, *self.record.pinned]

    def advance(self, cursors: dict[str, Any], *, follows_schedule: bool) -> None:
        """Move to the next step. The last step before a wsd decay is kept, so that a branch can start there."""
        self.step += 1
        self.record.cursors = cursors
        self.awaits_update = False
        self._bad_before, self._is_bad = self.record.bad_in_a_row, False
        decays = follows_schedule and self.settings.schedule == "wsd"
        if decays and self.step == last_step_at_peak(self.settings, self.total_steps):
            self.record.pinned.append(self.step)

    def count_update(self, outcome: Update, *, is_first: bool) -> None:
        """Count a skipped or idle update, and stop after too many steps in a row that were not finite."""
        record = self.record
        if outcome.skipped:
            record.skipped[outcome.skipped] = record.skipped.get(outcome.skipped, 0) + 1
        if not outcome.skipped and outcome.grad_norm:
            record.idle_steps = 0
        elif is_first and record.idle_steps == self.step - 1 - (record.source[1] if record.source else 0):
            record.idle_steps += 1
        self._is_bad |= outcome.skipped == "non-finite"
        if self._is_bad:
            record.bad_in_a_row = self._bad_before + 1
        elif not outcome.skipped:
            record.bad_in_a_row = 0
        if record.bad_in_a_row >= self.settings.max_skipped:
            raise ToolkitError(
                f"The loss or gradient was not finite for {record.bad_in_a_row} steps in a row, up to step "
                f"{self.step}. None of them changed the weights, and the checkpoints are intact. Look at the "
                "data, or go on with a lower --learning-rate and --allow-change."
            )

    def batch_of(self, step: int) -> int:
        """Which batch of the data's order that step is on. Both count from 1."""
        return (step - self.record.data_from - 1) // self.reuse + 1

    def steps_in(self, interval: Interval) -> int:
        return self.batches_per_epoch * self.reuse if interval == "epoch" else interval

    def is_at(self, interval: Interval) -> bool:
        since = self.step - (self.record.data_from if interval == "epoch" else 0)
        return since % self.steps_in(interval) == 0 or self.step == self.total_steps

    def length_by(self, settings: Settings) -> int:
        """The run's steps, if those were its settings."""
        batches = max(1, math.ceil(round((settings.epochs or 1) * self.batches_per_epoch, 6)))
        return settings.steps or self.record.data_from + batches * self.reuse

    def note_changed_rate(self) -> None:
        """Of a resume with another schedule."""
        then = self.checkpoint.info["command"] if self.checkpoint and self.resumes and self.step else self.command
        if self.finished or all(then[part] == self.command[part] for part in ("schedule", "rates")):
            return
        earlier = copy(self.settings)
        vars(earlier).update(then["schedule"])
        before = then["rates"][0] * learning_rate_factor(earlier, self.step, self.length_by(earlier))
        after = self.command["rates"][0] * learning_rate_factor(self.settings, self.step + 1, self.total_steps)
        note(f"the learning rate was {before:.3g} at step {self.step:,}, and goes on at {after:.3g}.")

    def load(self, accelerator: Accelerator, state: State, optimizers: Optimizers) -> None:
        if self.checkpoint is None:
            return
        then = self.checkpoint.info["command"]
        now = self.command
        length_changed = identity.length_changed(then, now)
        length_changed |= not self.resumes and self.record.data_from == self.step and not self.settings.steps
        optional = ["scaler"]
        if self.settings.allow_change or not self.resumes:
            optional += [item.scheduler_key for item in optimizers.all if item.scheduler is None]
        with ExitStack() as loading:
            for item in optimizers.all:
                rates_changed = then["rates"] != now["rates"]
                options = then.get("options", {}).get(item.name, [])
                loading.enter_context(item.loading(options, rates_changed=rates_changed, length_changed=length_changed))
            self.checkpoint.restore(accelerator, state, tuple(optional))

    def announce(self) -> None:
        if self.checkpoint is not None:
            done = ", where the training has finished" * self.finished
            say(f"{'Resuming' if self.resumes else 'Branching'} from {self.checkpoint.path}{done}")


def find_position(
    accelerator: Accelerator,
    settings: Settings,
    command: dict[str, Any],
    newest: Checkpoint | None,
    examples: int,
    reuse: int,
) -> Position:
    """Refuses a command that does not continue the checkpoint."""
    position = Position(settings, command, steps_per_epoch(examples, settings.batch_size), reuse)
    if newest is not None:
        position.checkpoint = newest
        position.resumes = True
        position.saved_step = newest.step
        position.record = Record(**newest.info["record"])
        position.best = Best(**newest.info["best"])
        on_main(accelerator, lambda: identity.check_source(position.record.source, settings))
        position.step = newest.step
        position.total_steps = position.length_by(settings)
        identity.check_resume(newest.info["command"], command, settings, finished=position.finished)
    elif settings.from_checkpoint:
        source = on_main(accelerator, lambda: identity.branch_point(command, settings))
        source.verify(accelerator, "Give another --from-checkpoint.")
        position.checkpoint = source
        position.record = _record_of_branch(source, command)
    position.step = position.first_step
    position.total_steps = _total_steps(position)
    return position


def _record_of_branch(source: Checkpoint, command: dict[str, Any]) -> Record:
    then = source.info["command"]
    before = Record(**source.info["record"])
    record = Record(source=identity.source_of(source), data_from=before.data_from, cursors=before.cursors)
    if then["data"] != command["data"] or then["identity"]["batch_size"] != command["identity"]["batch_size"]:
        record.data_from = source.step
        note(
            f"the branch has other data or another batch size, so step {source.step + 1:,} begins a first epoch"
            f"{', except of a stream that both have' if record.cursors else ''}. "
            "--epochs counts from there; --steps and the schedule count from the first run's beginning."
        )
    return record


def _total_steps(position: Position) -> int:
    total = position.length_by(position.settings)
    if position.checkpoint and (position.step > total or (position.step == total and not position.resumes)):
        raise ToolkitError(
            f"{position.checkpoint.path} is at step {position.step}, and the run would end at step {total}. "
            "Give more --steps or --epochs: they include what has been trained already."
        )
    return total
