"""A step in its two halves: the helpers' `backward` and `update`, and what a run does around them."""

from dataclasses import dataclass
from typing import Any

import torch

from toolkit.base.console import note_once
from toolkit.base.errors import ToolkitError
from toolkit.base.wrappers import all_modules, weights_of
from toolkit.gradients import Update, scale_gradients, update
from toolkit.loss import Scores
from toolkit.reporting.reporter import Reporter
from toolkit.run.average import Average
from toolkit.run.batches import explained
from toolkit.run.optimizers import Optimizers
from toolkit.run.passes import Passes
from toolkit.run.position import Position
from toolkit.run.preemption import Preemption
from toolkit.run.prepared import Prepared
from toolkit.run.schedule import ScheduledOptimizer, last_step_at_peak, learning_rate_factor
from toolkit.window import Window


@dataclass
class Step:
    prepared: Prepared
    position: Position
    passes: Passes
    optimizers: Optimizers
    average: Average
    reporter: Reporter
    preemption: Preemption
    in_loop: bool = False  # outside `for batch in run`, each update is a step
    updates: int = 0  # made so far from the loop's present batch
    _window: Window | None = None  # whose gradients the weights have
    _non_finite: bool = False  # whether any of this step's updates was
    _bad_before: int = 0  # such steps in a row before this one

    def begin(self) -> None:
        """The loop is about to hand out a batch."""
        self.in_loop = True
        self.updates = 0
        self._window = None

    def leave_loop(self) -> None:
        self.in_loop = False
        self.updates = 0

    def backward(self, window: Window, options: dict[str, Any]) -> Scores:
        position = self.position
        is_first = self.updates == 0
        if not isinstance(window, Window) or (position.finished and is_first):
            raise ToolkitError("run.step and run.backward take the batches of `for batch in run`.")
        modules = all_modules(self.prepared.loss_module)
        self.prepared.loss_module.ensure_training(modules)
        self.optimizers.adopt_unfrozen(exports_best=position.exports_best)
        for weight in weights_of(modules) + self.optimizers.weights():
            weight.grad = None
        step = position.step + 1 if is_first else position.step
        for item in self.optimizers.all:
            item.set_lr_factor(learning_rate_factor(position.settings, step, position.total_steps))

        scores = self.passes.backward(window, options, repeat=self.updates)
        self._unscale_gradients()
        self._window = window
        position.awaits_update = is_first
        if position.step == position.first_step:
            self.optimizers.require_all_trained()
        return scores

    def update(self, scores: Scores, name: str | None) -> Update:
        position = self.position
        is_first = self.updates == 0
        if self._window is None or not isinstance(scores, Scores):
            raise ToolkitError("run.update takes the scores that run.backward has just returned.")
        if not is_first and position.step in (position.saved_step, position.best.last_evaluated):
            raise ToolkitError("This step has been saved or evaluated already. Make all of a batch's updates first.")
        chosen = self.optimizers.named(name)
        learning_rate = float(chosen[0].optimizer.param_groups[0]["lr"])

        with self.preemption.held():
            outcome = self._update(chosen, scores)
            if self.in_loop:
                self.updates += 1
            if is_first:
                self._advance(self._window)
                self.reporter.step(position.step, scores, outcome, learning_rate, self._window.tokens)
            elif outcome.skipped:
                note_once(f"a batch's later update was skipped ({outcome.skipped}). results.json counts all such.")
            self._count_skips(outcome, is_first)
        return outcome

    def _update(self, chosen: list[ScheduledOptimizer], scores: Scores) -> Update:
        optimizers = [item.optimizer for item in chosen]
        max_grad_norm = self.position.settings.max_grad_norm
        way_out = "Use a smaller --model, or train fewer of its weights."
        with self.reporter.profile.part("update"), explained("in the optimizer's update", way_out):
            self._scale_gradients()
            outcome = update(self.prepared.accelerator, optimizers, scores, max_grad_norm=max_grad_norm)
            self._unscale_gradients()  # any that are left for another optimizer
            if not outcome.skipped:
                self.average.update()
        for item in chosen:
            item.after_update()
        return outcome

    def _advance(self, window: Window) -> None:
        position = self.position
        position.step += 1
        position.record.cursors = window.cursors
        position.awaits_update = False
        decays = self.optimizers.follow_the_settings and position.settings.schedule == "wsd"
        if decays and position.step == last_step_at_peak(position.settings, position.total_steps):
            position.record.pinned.append(position.step)

    def _count_skips(self, outcome: Update, is_first: bool) -> None:
        """A step counts as not finite if any of its updates was."""
        record = self.position.record
        if is_first:
            self._non_finite = False
            self._bad_before = record.bad_in_a_row
        self._non_finite |= outcome.skipped == "non-finite"
        if outcome.skipped:
            record.skipped[outcome.skipped] = record.skipped.get(outcome.skipped, 0) + 1
        steps = self.position.step - (record.source[1] if record.source else 0)
        if not outcome.skipped and outcome.grad_norm:
            record.idle_steps = 0
        elif is_first and record.idle_steps == steps - 1:
            record.idle_steps = steps
        if self._non_finite:
            record.bad_in_a_row = self._bad_before + 1
        elif not outcome.skipped:
            record.bad_in_a_row = 0
        if record.bad_in_a_row >= self.position.settings.max_skipped:
            raise ToolkitError(
                f"The loss or gradient was not finite for {record.bad_in_a_row} steps in a row, up to step "
                f"{self.position.step}. None of them changed the weights, and the checkpoints are intact. Look at the "
                "data, or go on with a lower --learning-rate and --allow-change."
            )

    def _unscale_gradients(self) -> None:
        """So that in fp16, too, the loop sees the true gradients. The scale is a power of two, so this is exact."""
        self._scale_gradients(power=-1)

    def _scale_gradients(self, power: int = 1) -> None:
        scaler = self.prepared.accelerator.scaler
        if scaler is not None:
            factor = scaler.scale(torch.ones((), device=self.prepared.accelerator.device)) ** power
            weights = set(self.optimizers.weights())
            for device in {weight.device for weight in weights}:
                scale_gradients([weight for weight in weights if weight.device == device], factor.to(device))
