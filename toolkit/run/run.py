"""`Run`: the helpers put together around a global batch. This file has the loop and the whole step."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from toolkit.base.console import interruption, note, say
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.base.seeds import derive_seed, seed_all
from toolkit.base.wrappers import all_modules, weights_of
from toolkit.checkpoint.folder import Checkpoints
from toolkit.checkpoint.saved_settings import complete_settings, describe_in_export
from toolkit.checkpoint.state import State
from toolkit.data.mixture import Mixture, is_streamed, parts_of, sample_of
from toolkit.distributed.ranks import Call, on_main, roll_call
from toolkit.gradients import Update, scale_gradients, update
from toolkit.loss import LossFunction, Scores
from toolkit.models.flops import Flops
from toolkit.reporting.reporter import Reporter
from toolkit.reporting.saved_run import data_events, history
from toolkit.reporting.summary import announce
from toolkit.run import hub, identity
from toolkit.run.average import Average
from toolkit.run.batches import (
    Batcher,
    choose_micro_batch_size,
    explained,
    require_examples,
    typical_length,
    whole_groups,
)
from toolkit.run.compiling import should_compile
from toolkit.run.evaluator import Evaluator
from toolkit.run.export import export, rehearse_export
from toolkit.run.feed import Feed
from toolkit.run.folder import RunFolder, weights_key
from toolkit.run.objective import Objective, as_objective
from toolkit.run.passes import Passes
from toolkit.run.position import find_position
from toolkit.run.preemption import UNFINISHED, Preemption
from toolkit.run.prepared import Prepared, accelerator_for, prepare, shard_mirrors
from toolkit.run.probes import check_independence, evaluation_needs_augment
from toolkit.run.process_settings import freed_memory_kept, kernel_options
from toolkit.run.schedule import Optimizers, learning_rate_factor, warmup_steps
from toolkit.run.validation import best_metric_of, by_name, named_sets
from toolkit.settings.fields import Interval
from toolkit.settings.finetuning import FinetuneSettings
from toolkit.settings.recipe import RecipeSettings
from toolkit.settings.run import Settings
from toolkit.window import Window

if TYPE_CHECKING:
    import pandas

PREEMPTIONS = (Call.CTRL_C, Call.STOP_SIGNAL, Call.TIME_LIMIT)
BETWEEN_STEPS = {Call.NEXT_STEP, Call.STOP, Call.RUN_EVALUATE, Call.RUN_SAVE, Call.FAILED_SAVE, *PREEMPTIONS}


class Run:
    """A training run whose result depends on its settings, and not on its layout. It resumes by itself.

    `train` and `valid` are lists or indexed data sets of examples; `valid` may be a dict of them by name.
    `train` may also be a `Stream`, or what `mix` returns.
    `optimizer` and `scheduler` replace those that the settings describe, and may be dicts of several by name.
    `average` is updated after each update, and its weights are the ones evaluated and exported.
    `state` names further objects, with `state_dict` and `load_state_dict`, to keep in checkpoints.
    `reuse` is how many steps in a row get each batch. For all but the first, `batch.is_repeat` is true.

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
        optimizer: Optimizer | Mapping[str, Optimizer] | None = None,
        scheduler: Any = None,
        average: AveragedModel | None = None,
        state: Mapping[str, Any] | None = None,
        reuse: int = 1,
        accelerator: Accelerator | None = None,
    ) -> None:
        settings = replace(complete_settings(settings or Settings(), fixed=["precision"] if accelerator else []))
        accelerator = accelerator_for(settings, accelerator)
        self.settings = settings
        self.accelerator = accelerator
        self.model = model
        self.tokenizer = tokenizer
        self.objective = objective = as_objective(objective)

        # Everything is checked, and what the settings leave open is filled in, before the folder changes.
        _check_data(settings, train, valid, reuse)
        on_main(accelerator, lambda: hub.require_upload(settings))
        self._folder = RunFolder(accelerator, settings, getattr(model, "name_or_path", ""))
        newest = self._folder.find_newest()
        on_main(accelerator, lambda: rehearse_export(model, tokenizer, settings))

        sample = sample_of(train)
        if objective.whole_groups and (is_streamed(train) or isinstance(train, Mixture)):
            raise ToolkitError("whole_groups needs one indexed data set, not a stream or a mixture.")
        groups = whole_groups(train, objective)
        extra = dict(state or {})
        self._prepared = prepare(
            accelerator, model, objective, settings, sample, by_name(optimizer).values(), extra.values()
        )
        self._prepared.loss_module.ensure_training(all_modules(self._prepared.loss_module))
        check_independence(self._prepared, sample)
        if settings.micro_batch_size is None:
            settings.micro_batch_size = choose_micro_batch_size(self._prepared, sample, newest)
        self._optimizers = Optimizers(self._prepared, by_name(optimizer), by_name(scheduler))
        self._average = Average(self._prepared, average)
        self._state = _collect_state(self._prepared, self._optimizers, average, extra)
        optimizers = {item.name: item.optimizer for item in self._optimizers.all}
        self.optimizer: Any = optimizers.get("", optimizers)

        data = identity.agreed_fingerprint(accelerator, train, "training data")
        data = data if groups is None else fingerprint(data, groups)
        command = identity.describe_run(settings, model, data, tokenizer, self._optimizers.peak_rates())
        command["options"] = self._optimizers.options()
        command["weights"] = on_main(accelerator, lambda: weights_key(settings))
        self._position = position = find_position(accelerator, settings, command, newest, len(groups or sample), reuse)
        if (
            isinstance(settings, RecipeSettings)
            and not isinstance(settings, FinetuneSettings)
            and tokenizer is not None
        ):
            describe_in_export(tokenizer, settings)  # `Pretrained` has done that for fine-tuning

        self._feed = Feed(Batcher.create(self._prepared), train, position, groups)
        self._feed.batcher.augments_evaluation = evaluation_needs_augment(self._prepared, sample)
        length = typical_length(sample, objective)
        flops = Flops.of(model, length)
        tokens_left = (position.total_steps - position.step) * settings.batch_size * length
        settings.compile = should_compile(self._prepared, position, flops(tokens_left, tokens_left))
        self._reporter = Reporter(accelerator, settings, self._folder.path, position.total_steps, flops)
        self._passes = Passes(self._prepared, self._feed, self._reporter)
        self._passes.compile()  # before loading, so that it sees the same model at every launch
        position.load(accelerator, self._state, self._optimizers)
        self._evaluator = Evaluator(self._prepared, self._feed, self._average, self._reporter, self._folder)
        if valid is not None:
            self._evaluator.set_validation_data(valid)
            self._evaluator.check()

        run_id = newest.run_id if newest else None
        self._checkpoints = Checkpoints(accelerator, self._folder.path, run_id, settings.keep_last, settings.keep_every)
        self._preemption = Preemption(settings)
        self._saved_at = time.monotonic()
        self._stop_requested = False
        self._in_loop = False  # outside `for batch in run`, each update is a step
        self._saves_in_background = False
        self._updates = 0  # made so far from the loop's present batch
        self._window: Window | None = None  # the batch whose gradients the weights hold
        self._open(length)

    # The loop

    def __iter__(self) -> Iterator[Window]:
        """Each remaining batch, as a list of this process's micro-batches. At the end, the run evaluates and saves.

        On a stop signal or at the time limit, it saves and raises `SystemExit(75)`; on Ctrl-C, `KeyboardInterrupt`.
        """
        position = self._position
        self._stop_requested = False
        with self._folder.locked(), self._reporter.training(position.step, finished=position.finished):
            if not position.finished:
                on_main(self.accelerator, self._folder.begin_training)
            with self._preemption.listening():
                calls = {Call.NEXT_STEP}
                with self._training() as last_step:
                    while calls == {Call.NEXT_STEP} and not position.finished and position.step < last_step:
                        self._reporter.profile.before(position.step + 1)
                        batch = self._passes.next_window()
                        # This seed is for the user's loop and optimizer. Forward passes have their own seeds.
                        seed_all(derive_seed(self.settings.seed, "loop", position.step + 1), self.accelerator.device)
                        self._in_loop, self._updates, self._window = True, 0, None
                        yield batch
                        calls = self._after_step()
                if not self.results:
                    is_unscored = self._evaluator.sets and position.best.last_evaluated != position.step
                    if position.finished and is_unscored and not calls.intersection(PREEMPTIONS):
                        self._validate()
                        calls |= self._join_requests(self._next_call())
                    self._save_if_missing()
            self._reporter.close_bar()
            self._end(calls)

    def fit(self) -> dict[str, Any]:
        """The standard loop, then the export. Returns the results, which are empty after `stop_after`."""
        for batch in self:
            self.step(batch)
            if self._evaluator.sets and self.every(self.settings.eval_every):
                self.evaluate()
            if self.every(self.settings.save_every):
                self.save()
        if self.finished:
            self.export()
        return self.results

    def every(self, steps: Interval | None) -> bool:
        """True at each multiple of `steps`, or each end of an "epoch", and at the last step. Never for 0 or None."""
        return bool(steps and self._position.is_at(steps))

    def stop(self) -> None:
        """Save and leave the loop after this step, on every process, as `stop_after` would."""
        self._stop_requested = True

    @contextmanager
    def _training(self) -> Iterator[int]:
        """Set the process up for taking steps, and yield this launch's last step. Saves are complete afterwards."""
        settings = self.settings
        device = self.accelerator.device
        last_step = min(self.total_steps, settings.stop_after or self.total_steps)
        self._saves_in_background = settings.background_saves
        self._saved_at = time.monotonic()
        with (
            freed_memory_kept(device) if settings.fast_paths else nullcontext(),
            kernel_options(device, settings),
            self._reporter.profile.over(range(self.steps_done + 1, last_step + 1)),
            closing(self._passes.prefetcher),
        ):
            try:
                yield last_step
            except (
                BaseException
            ):  # a `break` too, through which nothing can be raised: the next save or export raises it
                failure = self._checkpoints.failure(wait=True)
                if failure:
                    self._position.saved_step = None
                    note(f"the last save failed: {failure}")
                raise
            finally:
                self._in_loop, self._updates, self._saves_in_background = False, 0, False
            self._checkpoints.wait()

    def _after_step(self) -> set[Call]:
        """Write any checkpoint that is due, and return what the ranks want to do next."""
        if not self._updates:
            raise ToolkitError("Call run.step(batch), or run.backward and run.update, for each batch of the run.")
        if 0 < 60 * self.settings.save_minutes <= time.monotonic() - self._saved_at:
            self.save()
        self._preemption.after_step()
        calls = self._join_requests(self._next_call())
        keep_every = self.settings.keep_every
        if self.steps_done in self._position.steps_to_keep or (keep_every and self.steps_done % keep_every == 0):
            self._save_if_missing()
        return calls

    def _next_call(self) -> Call:
        """Return whether this rank can go on, and otherwise why not."""
        if self._checkpoints.failure():
            return Call.FAILED_SAVE
        if self._preemption.signalled:
            return Call.CTRL_C if self._preemption.interrupted else Call.STOP_SIGNAL
        if self._preemption.out_of_time(self._checkpoints.longest_save) and not self.finished:
            return Call.TIME_LIMIT
        return Call.STOP if self._stop_requested else Call.NEXT_STEP

    def _join_requests(self, own: Call) -> set[Call]:
        """Wait until every rank is ready for `own`, first joining the evaluations and saves that others ask for."""
        while True:
            calls = roll_call(self.accelerator, own, BETWEEN_STEPS)
            others = calls - {own}
            if Call.RUN_EVALUATE in others:
                self._validate()
            elif Call.RUN_SAVE in others and own != Call.RUN_EVALUATE:
                self._save()
            else:
                return calls

    def _end(self, calls: set[Call]) -> None:
        cause = next((call for call in PREEMPTIONS if call in calls), None)
        if cause is None and self.finished:
            self.results = self.results or self._evaluator.conclude(self._state, self._feed.stream_events())
            return
        flags = ["--stop-after"] * (self.steps_done >= (self.settings.stop_after or math.inf))
        flags += ["--overwrite"] * self.settings.overwrite
        advice = " and".join(f" without {flag}" for flag in flags)
        by = f" by {cause.value}" if cause else ""
        say(f"Stopped{by} after step {self.steps_done} of {self.total_steps}. Run again{advice} to go on.")
        if cause is not None:
            raise interruption() if cause == Call.CTRL_C else SystemExit(UNFINISHED)

    # The step

    def step(self, batch: Window) -> Scores:
        """One optimizer update, or one skipped on every process. Returns the global batch's loss and terms."""
        scores = self.backward(batch)
        self.update(scores)
        return scores

    def backward(self, batch: Window, **options: Any) -> Scores:
        """Set each weight's `grad` to the gradient of the global batch's mean loss. `options` go to the objective.

        It is the same on every process, not yet clipped, and not scaled in fp16.
        """
        position = self._position
        is_first = self._updates == 0
        if not isinstance(batch, Window) or (position.finished and is_first):
            raise ToolkitError("run.step and run.backward take the batches of `for batch in run`.")
        modules = all_modules(self._prepared.loss_module)
        self._prepared.loss_module.ensure_training(modules)
        self._optimizers.adopt_unfrozen(exports_best=position.exports_best)
        for weight in weights_of(modules) + self._optimizers.weights():
            weight.grad = None
        step = position.step + 1 if is_first else position.step
        for item in self._optimizers.all:
            item.set_lr_factor(learning_rate_factor(self.settings, step, position.total_steps))
        scores = self._passes.backward(batch, options, repeat=self._updates)
        self._scale_gradients(power=-1)
        self._window = batch
        position.awaits_update = is_first
        if position.step == position.first_step:
            self._optimizers.require_all_trained()
        return scores

    def update(self, scores: Scores, optimizer: str | None = None) -> Update:
        """Clip the gradients and step the optimizer of that name, or all. Returns the norm, and any reason to skip.

        A batch may have several updates. They are one step, whose log and `steps_done` follow the first.
        """
        position = self._position
        is_first = self._updates == 0
        if self._window is None or not isinstance(scores, Scores):
            raise ToolkitError("run.update takes the scores that run.backward has just returned.")
        if not is_first and position.step in (position.saved_step, position.best.last_evaluated):
            raise ToolkitError("This step has been saved or evaluated already. Make all of a batch's updates first.")
        chosen = self._optimizers.named(optimizer)
        optimizers = [item.optimizer for item in chosen]
        learning_rate = float(optimizers[0].param_groups[0]["lr"])
        way_out = "Use a smaller --model, or train fewer of its weights."
        with self._preemption.held():
            with self._reporter.profile.part("update"), explained("in the optimizer's update", way_out):
                self._scale_gradients(power=1)
                outcome = update(self.accelerator, optimizers, scores, max_grad_norm=self.settings.max_grad_norm)
                self._scale_gradients(power=-1)  # any that are left for another optimizer
                if not outcome.skipped:
                    self._average.update()
            for item in chosen:
                item.after_update()
            self._updates += self._in_loop
            if is_first:
                position.advance(self._window.cursors, follows_schedule=self._optimizers.follow_the_settings)
                self._reporter.step(position.step, scores, outcome, learning_rate, self._window.tokens)
            position.count_update(outcome, is_first=is_first)
        return outcome

    def examples(self) -> list[Any]:
        """Those of the loop's present batch, over all processes, as the data has them."""
        return self._passes.examples()

    def cut(self, examples: Sequence[Any]) -> Window:
        """A batch of other examples, to take the place of the loop's present one. Every process gives the same."""
        return self._passes.cut(examples)

    def _scale_gradients(self, power: int) -> None:
        """Apply or undo fp16's loss scale, which is exact, so that the loop sees the true gradients."""
        scaler = self.accelerator.scaler
        if scaler is not None:
            factor = scaler.scale(torch.ones((), device=self.accelerator.device)) ** power
            weights = set(self._optimizers.weights())
            for device in {weight.device for weight in weights}:
                scale_gradients([weight for weight in weights if weight.device == device], factor.to(device))

    # Evaluating, saving and exporting

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """Score and log `valid`, or other data; mid-run, at most `eval_limit` examples of each set.

        Only `valid` decides the best checkpoint and early stopping. If the run has none, the first data evaluated
        before its end takes that place. Name other sets, as in `{"test": data}`, to have them logged.
        """
        evaluator = self._evaluator
        if data is None and not evaluator.sets:
            raise ToolkitError("There is nothing to evaluate. Pass data here, or valid= to the Run.")
        is_validation = data is None or evaluator.is_validation_data(data)
        self._join_requests(Call.RUN_EVALUATE if is_validation else Call.RUN_EVALUATE_OTHER)
        if not evaluator.sets and not self.results:
            evaluator.set_validation_data(data)
            is_validation = True
        return self._validate() if is_validation else evaluator.score_other(data)

    def _validate(self) -> dict[str, float]:
        """Score the validation data. The first time at a step, that is logged, and counts for the best and patience."""
        position = self._position
        in_loop = self._reporter.is_training
        is_repeat = bool(self.results) or position.best.last_evaluated == position.step
        # A script that evaluates before or after its loop does so at each launch. An unbroken run would not have here.
        is_between_launches = position.step == self.settings.stop_after or position.is_at_an_interruption
        if is_repeat or (is_between_launches and not in_loop):
            return self._evaluator.score(self._evaluator.sets).scores
        scores = self._evaluator.score_and_track_best()
        for optimizer in self._optimizers.all:
            optimizer.after_evaluation(best_metric_of(scores, self.settings))
        # Any checkpoint of this step lacks the score, so it is written again. Outside the loop, one is written now
        # in any case, since these may be the best weights and the next step would change them.
        was_saved = position.saved_step == position.step
        position.saved_step = None
        if was_saved or not in_loop:
            self._save()
        return scores

    def save(self) -> None:
        """Write a checkpoint, unless the last step was not finite: the last good one is then worth more."""
        self._join_requests(Call.RUN_SAVE)
        self._save()

    def _save(self) -> None:
        if not self._position.record.bad_in_a_row and not self.results:
            self._write_checkpoint()

    def _save_if_missing(self) -> None:
        if self._position.saved_step != self._position.step:
            self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        position = self._position
        if position.awaits_update:
            raise ToolkitError("This batch's gradients are not applied yet. Save after run.update.")
        info: dict[str, Any] = {
            "command": position.command,
            "record": asdict(position.record),
            "best": asdict(position.best),
        }
        if position.exports_best:
            info["needs"] = position.best.step

        def add_files(draft: Path) -> None:
            self._reporter.log.flush()  # a checkpoint must never be ahead of the log
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(draft / "tokenizer")

        keep = None if position.record.bad_in_a_row else position.steps_to_keep
        with self._reporter.paused():
            self._reporter.stream_events(self._feed.stream_events())
            self._checkpoints.save(
                position.step, self._state, info, keep, add_files, background=self._saves_in_background
            )
        position.saved_step = position.step
        self._saved_at = time.monotonic()

    def export(self, *, merge: bool = False) -> Path:
        """Write the model as it stands, its tokenizer and a card to `model/`, and upload that if `push_to_hub`.

        After the loop, that is the model that was scored. An adapter is merged in, and also written to `adapter/`, if
        `merge` is true or if `from_pretrained` would not give the trained model from the adapter alone.
        """
        self._join_requests(Call.RUN_EXPORT)
        self._checkpoints.wait()
        step = self.results.get("step", self.steps_done)
        with self._average.in_model():
            options: dict[str, Any] = {"merge": merge, "unfrozen": self._state.unfrozen()}
            return export(self._folder, self.model, self.objective, self.tokenizer, step, **options)

    # Reporting

    def log_samples(self, samples: Iterable[str | Mapping[str, Any]]) -> None:
        """Print this step's samples, and keep them for the report. Each is a text, or a dict of its named parts.

        Only the main process has to call this. A second call at one step replaces the first's.
        """
        self._reporter.samples(self.steps_done, samples)

    @property
    def history(self) -> "pandas.DataFrame":
        """What has been logged so far, over all launches, with a row for each step."""
        return history(self._folder.path)

    @property
    def finished(self) -> bool:
        """Whether the run has taken its last step, or ran out of patience. False after `stop` or `stop_after`."""
        return self._position.finished

    @property
    def steps_done(self) -> int:
        return self._position.step

    @property
    def total_steps(self) -> int:
        return self._position.total_steps

    @property
    def results(self) -> dict[str, Any]:
        """What `results.json` holds. Empty until the run has finished."""
        return self._position.results

    @results.setter
    def results(self, results: dict[str, Any]) -> None:
        self._position.results = results

    def _open(self, length: float) -> None:
        """Claim the folder, and say what is about to run. `length` is that of a typical example."""
        accelerator, settings, position, feed = self.accelerator, self.settings, self._position, self._feed
        total = position.total_steps
        warmup = warmup_steps(settings, total)
        if self._optimizers.follow_the_settings and warmup > total:
            note(f"--warmup is {warmup:,} steps and the run {total:,}, so the rate never reaches its peak.")
        with self._folder.locked(create=True):
            on_main(accelerator, lambda: self._folder.open(is_trained=position.finished))
            optimizers = [item.optimizer for item in self._optimizers.all]
            data_from = position.record.data_from
            sizes = length, total, data_from, position.reuse, len(feed.groups or ())
            lines = announce(accelerator, settings, self.model, optimizers, feed.data, *sizes)
            events = data_events(training=parts_of(feed.data), evaluation=self._evaluator.sets.values())
            events |= feed.stream_events()
            last_logged = position.step if position.resumes else -1
            on_main(accelerator, lambda: self._reporter.open(last_logged, {} if position.finished else lines, events))
        position.announce()
        if self._optimizers.follow_the_settings:
            position.note_changed_rate()


def _check_data(settings: Settings, train: Any, valid: Any, reuse: int) -> None:
    require_examples(sample_of(train), "training data")
    if is_streamed(train) and not settings.steps:
        raise ToolkitError("A stream's length is not known, and the schedule needs one. Give --steps.")
    if is_streamed(train) and "epoch" in (settings.eval_every, settings.save_every):
        raise ToolkitError("A stream's length is not known. Give --eval-every and --save-every in steps.")
    if reuse < 1 or (reuse > 1 and is_streamed(train)):
        raise ToolkitError(f"reuse must be at least 1, and 1 for a stream, not {reuse}.")
    if is_streamed(train) and settings.workers:
        note("--workers is not used for a stream, which a thread reads ahead.")
    if not named_sets(valid) and (settings.patience or settings.export == "best"):
        raise ToolkitError("--patience and --export best need evaluation data. Pass valid= to the Run.")


def _collect_state(
    prepared: Prepared, optimizers: Optimizers, average: AveragedModel | None, extra: Mapping[str, Any]
) -> State:
    own = {"model": prepared.model, **optimizers.state(), "scaler": prepared.accelerator.scaler}
    if average is not None:
        own["average"] = average
    for name in own.keys() & extra.keys():
        raise ToolkitError(f"The name {name!r} in state= is taken by the Run's own. Rename it.")
    shard_mirrors(prepared.accelerator, prepared.model, [average, *extra.values()])
    return State({name: item for name, item in own.items() if item is not None} | dict(extra))
