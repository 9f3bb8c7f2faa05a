"""`Run`: the helpers put together around a global batch."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from toolkit.checkpoint.folder import Checkpoint, Checkpoints
from toolkit.checkpoint.state import State
from toolkit.console import note, say
from toolkit.data.order import steps_per_epoch
from toolkit.errors import ToolkitError
from toolkit.fingerprint import fingerprint
from toolkit.gradients import backward, update
from toolkit.loss import LossFunction, Scores
from toolkit.objectives.objective import Objective
from toolkit.precision import precision_of
from toolkit.ranks import on_all, on_main
from toolkit.reporting.reporter import Reporter, format_scores
from toolkit.reporting.summary import announce
from toolkit.roll_call import Call, roll_call
from toolkit.seeds import derive_seed, seed_all
from toolkit.settings import Settings
from toolkit.training import identity
from toolkit.training.batches import Batcher, automatic_micro_batch_size, require_examples, typical_length
from toolkit.training.export import export_model
from toolkit.training.optim import Optimization
from toolkit.training.prepared import accelerator_for, as_objective, call, prepare
from toolkit.training.run_folder import RunFolder
from toolkit.training.validation import Best, Evaluation, named_sets, score_sets, watched_score
from toolkit.window import Window, read_windows

JOINABLE: tuple[Call, ...] = ("the run's next step", "run.stop", "run.evaluate()", "run.save")


@dataclass
class _Record:
    """What a checkpoint remembers of the run so far."""

    skipped: dict[str, int] = field(default_factory=dict)
    bad_in_a_row: int = 0
    pinned: list[int] = field(default_factory=list)  # checkpoints that rotation never deletes


class Run:
    """A training run whose result depends on its settings, and not on its layout. It resumes by itself.

    `train` and `valid` are lists or indexed data sets of examples; `valid` may be a dict of them by name.
    `optimizer` and `scheduler` replace those that the settings describe. `state` names further objects, with
    `state_dict` and `load_state_dict`, to keep in checkpoints.

    Every process makes every call, with one exception: after `step`, a single process may call `evaluate()`, `save()`
    or `stop()`, and the others join in.
    """

    def __init__(
        self,
        model: nn.Module,
        train: Any,
        objective: Objective | LossFunction,
        settings: Settings | None = None,
        *,
        valid: Any = None,
        tokenizer: Any = None,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        state: Mapping[str, Any] | None = None,
        accelerator: Accelerator | None = None,
    ) -> None:
        self.settings = settings = replace(settings or Settings())
        self.accelerator = accelerator = accelerator_for(settings, accelerator)
        self.model, self.tokenizer, self.objective = model, tokenizer, as_objective(objective)
        require_examples(train, "training data")
        self._train, self._valid, self._valid_sets = train, valid, named_sets(valid)
        if valid is None and (settings.patience or settings.export == "best"):
            raise ToolkitError("--patience and --export best need evaluation data. Pass valid= to the Run.")
        per_epoch = steps_per_epoch(len(train), settings.batch_size)
        self.total_steps = settings.steps or max(1, math.ceil(round((settings.epochs or 1) * per_epoch, 6)))
        self.steps_done = 0
        self.results: dict[str, Any] = {}

        self._folder = RunFolder(settings.output_dir)
        newest = on_main(accelerator, lambda: self._folder.inspect(settings.overwrite))
        length = typical_length(train, self.objective)
        settings.precision = precision_of(accelerator)
        settings.micro_batch_size = (
            settings.micro_batch_size
            or (newest and newest.info["command"]["free"]["micro_batch_size"])
            or automatic_micro_batch_size(accelerator, settings.batch_size, length)
        )
        self._batcher = Batcher.create(accelerator, self.objective, settings)
        self._module = prepare(accelerator, model, self.objective, settings, train)
        self._optimization = Optimization(accelerator, model, settings, self.total_steps, optimizer, scheduler)
        self.optimizer = self._optimization.optimizer
        self._state = self._collect_state(state or {})
        self._command = identity.describe_run(settings, model, self._agreed_data(), tokenizer, self._optimization.peaks)

        self._record, self._best = _Record(), Best()
        self._saved_step: int | None = None
        self._stopping = False
        self._final: tuple[str, Evaluation] | None = None  # weights that were scored in full, and their scores
        self._reporter = Reporter(accelerator, settings, self._folder.path, self.total_steps)
        start = self._restore(newest)
        if valid is not None:
            self._watch(valid)
            if settings.best_metric != Settings.best_metric:  # find a wrong name now, not hours in
                watched_score(self._score(self._valid_sets, limit=64).scores, settings)

        # Everything has been checked. Only now does the folder change.
        on_main(accelerator, lambda: self._folder.open(settings))
        on_main(accelerator, lambda: self._reporter.log.cut_after(newest.step if newest else -1))
        run_id = newest.run_id if newest else None
        self._checkpoints = Checkpoints(accelerator, self._folder.path, run_id, settings.keep_last, settings.keep_every)
        announce(accelerator, settings, model, self.optimizer, train, length, self.total_steps)
        if start is not None:
            say(f"{'Resuming' if newest else 'Branching'} from {start.path}")

    def __iter__(self) -> Iterator[Window]:
        """This process's part of each remaining batch. When they run out, the run evaluates and saves."""
        if not self.finished:
            on_main(self.accelerator, self._folder.drop_results)
        loader = self._batcher.training(self._train, self.settings, self.total_steps)
        batches = read_windows(self.accelerator, loader, skip=self.steps_done)
        self._stopping = False
        with self._reporter.training(self.steps_done):
            while not self.finished and self.steps_done < (self.settings.stop_after or math.inf):
                batch, step = next(batches), self.steps_done + 1
                # For whatever the user's loop or optimizer draws. Forward passes have their own seeds.
                seed_all(derive_seed(self.settings.seed, "loop", step), self.accelerator.device)
                yield batch
                if self.steps_done != step:
                    raise ToolkitError("Call run.step(batch) exactly once for each batch of the run.")
                stops = "run.stop" in self._meet("run.stop" if self._stopping else "the run's next step")
                if step in self._steps_to_keep() or self.every(self.settings.keep_every):
                    self._save_if_needed()
                if stops:
                    break
            self._end()

    def step(self, batch: Window) -> Scores:
        """One optimizer update, or one skipped on every process. Returns the global batch's loss and terms."""
        step, record = self.steps_done + 1, self._record
        if not isinstance(batch, Window) or self.finished:
            raise ToolkitError("run.step takes the batches of `for batch in run`, each once.")
        self._module.zero_grad()
        rate = self._optimization.set_rate(step)
        scores = backward(self.accelerator, self._module, batch, call)
        outcome = update(self.accelerator, self.optimizer, scores, max_grad_norm=self.settings.max_grad_norm)
        self._optimization.after_step()
        self.steps_done = step

        if outcome.skipped:
            record.skipped[outcome.skipped] = record.skipped.get(outcome.skipped, 0) + 1
        if outcome.skipped in (None, "non-finite"):
            record.bad_in_a_row = record.bad_in_a_row + 1 if outcome.skipped else 0
        if step == self._optimization.last_step_before_decay:
            record.pinned.append(step)
        self._reporter.step(step, scores, outcome, rate, batch.tokens)
        if record.bad_in_a_row >= self.settings.max_skipped:
            raise ToolkitError(
                f"The loss or gradient was not finite for {record.bad_in_a_row} steps in a row, up to step {step}. "
                "None of them changed the weights, and the checkpoints are intact. Look at the data, or go on with "
                "a lower --learning-rate and --allow-change."
            )
        return scores

    def every(self, steps: int | None) -> bool:
        """True at each multiple of `steps`, and at the last step. Never for 0 or None."""
        return bool(steps and (self.steps_done % steps == 0 or self.steps_done == self.total_steps))

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """Score and log `valid`, or other data; mid-run, at most `eval_limit` examples of each set.

        Only `valid` decides the best checkpoint and early stopping. If the run has none, the first data evaluated
        before its end takes that place. Name other sets, as in `{"test": data}`, to have them logged.
        """
        if self._valid is None and data is None:
            raise ToolkitError("There is nothing to evaluate. Pass data here, or valid= to the Run.")
        self._meet("run.evaluate()" if data is None or data is self._valid else "run.evaluate(data)")
        return self._evaluate(data)

    def save(self) -> None:
        """Write a checkpoint, unless the last step was not finite: the last good one is then worth more."""
        self._meet("run.save")
        self._save()

    def stop(self) -> None:
        """Save and leave the loop after this step, on every process, as `stop_after` would."""
        self._stopping = True

    def fit(self) -> dict[str, Any]:
        """The standard loop, then the export. Returns the results, which are empty after `stop_after`."""
        for batch in self:
            self.step(batch)
            if self._valid is not None and self.every(self.settings.eval_every):
                self.evaluate()
            if self.every(self.settings.save_every):
                self.save()
        if self.finished:
            self.export()
        return self.results

    def export(self, *, merge: bool = False) -> Path:
        """Write the model as it stands, and its tokenizer, to `model/`. After the loop, that is what was scored.

        Of a peft model, the adapter is written or, if `merge`, the whole model with the adapter merged in.
        """
        self._meet("run.export")
        path = on_main(
            self.accelerator,
            lambda: self._folder.write_model(
                lambda draft: export_model(self.model, self.tokenizer, draft, merge=merge)
            ),
        )
        say(f"Exported the model to {path}")
        return path

    @property
    def finished(self) -> bool:
        """Whether the run has taken its last step, or ran out of patience. False after `stop` or `stop_after`."""
        return self.steps_done >= self.total_steps or self._out_of_patience()

    def _meet(self, mine: Call) -> set[Call]:
        """Wait until every rank is ready for `mine`, joining the evaluations and saves that others ask for first."""
        while True:
            calls = roll_call(self.accelerator, mine, JOINABLE)
            if "run.evaluate()" in calls - {mine}:
                self._evaluate()
            elif "run.save" in calls - {mine} and mine != "run.evaluate()":
                self._save()
            else:
                return calls

    def _evaluate(self, data: Any = None) -> dict[str, float]:
        if self._valid is None and not self.results:
            self._watch(data)
        watched = data is None or data is self._valid
        limit = None if self.results else self.settings.eval_limit
        evaluation = self._score(self._valid_sets if watched else named_sets(data), limit)
        scores = evaluation.scores
        if watched and not self.results and self._best.last_evaluated != self.steps_done:
            self._best.observe(self.steps_done, scores, self.settings)
            self._optimization.after_evaluation(watched_score(scores, self.settings))
            self._reporter.evaluation(self.steps_done, scores)
            if self.finished and all(len(part) <= (limit or math.inf) for part in self._valid_sets.values()):
                self._final = self._weights_print(), evaluation
            # A checkpoint of this step now lacks the evaluation. Before the loop, no later moment can save a best.
            was_saved, self._saved_step = self._saved_step == self.steps_done, None
            if was_saved or not self._reporter.is_training:
                self._save()
        elif not watched and isinstance(data, Mapping):
            named = tuple(f"eval_{name}_" for name in data)
            self._reporter.evaluation(self.steps_done, {k: v for k, v in scores.items() if k.startswith(named)})
        return scores

    def _save(self) -> None:
        if not self._record.bad_in_a_row and not self.results:
            self._write_checkpoint()

    def _out_of_patience(self) -> bool:
        return self._best.evaluations_since >= (self.settings.patience or math.inf)

    def _collect_state(self, extra: Mapping[str, Any]) -> State:
        own = {"model": self.model, "optimizer": self.optimizer}
        own |= {"scheduler": self._optimization.scheduler, "scaler": self.accelerator.scaler}
        for name in own.keys() & extra.keys():
            raise ToolkitError(f"The name {name!r} in state= is taken by the Run's own. Rename it.")
        return State({name: item for name, item in own.items() if item is not None} | dict(extra))

    def _agreed_data(self) -> str:
        first, *others = on_all(self.accelerator, lambda: identity.data_fingerprint(self._train))
        if any(other != first for other in others):
            raise ToolkitError(
                "The training data differs between processes. Give each the whole data, and seed any random split: "
                "the Run deals it out."
            )
        return first

    def _restore(self, newest: Checkpoint | None) -> Checkpoint | None:
        """Load this run's newest checkpoint or, failing that, the one that it branches from."""
        start = newest
        if newest is not None:
            identity.check_resume(newest.info["command"], self._command, self.settings)
            self._record, self._best = _Record(**newest.info["record"]), Best(**newest.info["best"])
            self._saved_step = newest.step
        elif self.settings.from_checkpoint:
            start = on_main(self.accelerator, lambda: identity.branch_point(self._command, self.settings))
        if start is None:
            return None
        if start.step > self.total_steps or (start.step == self.total_steps and newest is None):
            raise ToolkitError(
                f"{start.path} is at step {start.step}, and the run would end at step {self.total_steps}. "
                "Give more --steps or --epochs: they count from the very beginning."
            )
        changed = start.info["command"]["rates"] != self._command["rates"]
        with self._optimization.loading(rates_changed=changed):
            start.restore(self.accelerator, self._state, optional=("scaler",))
        self.steps_done = start.step
        return start

    def _watch(self, data: Any) -> None:
        self._valid, self._valid_sets, settings = data, named_sets(data), self.settings
        prints = on_main(self.accelerator, lambda: [identity.data_fingerprint(s) for s in self._valid_sets.values()])
        basis = fingerprint(prints, settings.eval_limit, settings.best_metric, settings.higher_is_better)
        if self._best.basis != basis:
            if self._best.step is not None:
                note("the evaluation data, limit or metric has changed, so the search for the best starts afresh.")
                self._record.pinned.append(self._best.step)
            self._best = Best(basis)

    def _score(self, sets: dict[str, Any], limit: int | None) -> Evaluation:
        with self._reporter.paused():
            return score_sets(self.accelerator, self._module, self._batcher, sets, limit)

    def _weights_print(self) -> str:
        return on_main(self.accelerator, lambda: fingerprint(self.model.state_dict()))

    def _steps_to_keep(self) -> list[int | None]:
        return [self._best.step, *self._record.pinned]

    def _save_if_needed(self) -> None:
        if self._saved_step != self.steps_done:
            self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        info = {"command": self._command, "record": asdict(self._record), "best": asdict(self._best)}

        def add_files(draft: Path) -> None:
            self._reporter.log.flush()  # a checkpoint must never be ahead of the log
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(draft / "tokenizer")

        with self._reporter.paused():
            self._checkpoints.save(self.steps_done, self._state, info, add_files)
            self._saved_step = self.steps_done
            if not self._record.bad_in_a_row:
                self._checkpoints.rotate(keep=self._steps_to_keep())

    def _end(self) -> None:
        if self.results:
            return
        scores: dict[str, Any] = {}
        if self.finished and self._valid is not None and self._best.last_evaluated != self.steps_done:
            self._evaluate()
        self._save_if_needed()
        self._reporter.close_bar()
        if not self.finished:
            flag = "" if self._stopping or not self.settings.stop_after else " without --stop-after"
            say(f"Stopped after step {self.steps_done} of {self.total_steps}. Run again{flag} to go on.")
            return

        stopped_early, scored_step = self.steps_done < self.total_steps, self.steps_done
        if stopped_early:
            say(f"Stopped early at step {self.steps_done}: no new best in {self._best.evaluations_since} evaluations.")
        export = self.settings.export or ("best" if self.settings.patience else "last")
        if export == "best" and self._best.step not in (None, self.steps_done):
            assert self._best.step is not None
            scored_step, path = self._best.step, self._checkpoints.path(self._best.step)
            on_all(self.accelerator, lambda: State({"model": self.model}).load_weights(path))
            say(f"Going back to the best weights, of step {scored_step}")
        if self._valid is not None:
            known = self._final is not None and self._final[0] == self._weights_print()
            final = self._final[1] if self._final and known else self._score(self._valid_sets, limit=None)
            say(f"Final  {format_scores(final.scores)}")
            on_main(
                self.accelerator, lambda: self._folder.write_predictions(final.lines(self.objective, self._valid_sets))
            )
            scores = final.scores | on_main(self.accelerator, lambda: final.details(self.objective))
        if self._record.skipped:
            note("steps skipped: " + ", ".join(f"{count} ({why})" for why, count in self._record.skipped.items()) + ".")
        self.results = scores | {
            "step": scored_step,
            "steps_trained": self.steps_done,
            "best_step": self._best.step,
            "stopped_early": stopped_early,
            "skipped_steps": sum(self._record.skipped.values()),
        }
        on_main(self.accelerator, lambda: self._folder.write_results(self.results, self.accelerator, self.settings))
