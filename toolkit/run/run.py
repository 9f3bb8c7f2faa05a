"""`Run`: the training loop, and the whole of a step.

A step takes a global batch from `batches.py`, and calls the same `backward` and `update` as a user's own loop.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from toolkit.base.console import interruption, note, note_once, say
from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import derive_seed, seed_all
from toolkit.base.wrappers import all_modules, find_ddp, weights_of
from toolkit.checkpoint.folder import Checkpoints
from toolkit.checkpoint.saved_settings import complete_settings, describe_in_export
from toolkit.checkpoint.state import State
from toolkit.data.mixture import parts_of, sample_of
from toolkit.distributed.ddp import frozen_weights_reduced
from toolkit.distributed.ranks import Call, on_all, on_main, roll_call
from toolkit.gradients import Update, backward, update
from toolkit.loss import Loss, LossFunction, Scores
from toolkit.models.flops import Flops
from toolkit.reporting.log import data_events, format_scores
from toolkit.reporting.report import history
from toolkit.reporting.reporter import Reporter, announce
from toolkit.run.batches import (
    USE_LESS_MEMORY,
    Feed,
    OutOfMemoryGuard,
    Prefetcher,
    explained,
    require_examples,
    typical_length,
    versions_of,
)
from toolkit.run.compiling import Compiled, compile_for, should_compile
from toolkit.run.evaluate import are_same_sets, by_name, final_results, named_sets, score_sets, scoring_digest
from toolkit.run.export import check_export, export
from toolkit.run.folder import RunFolder
from toolkit.run.objective import Objective, as_objective
from toolkit.run.optim import (
    Optimizers,
    exports_best,
    last_step_at_peak,
    place_average,
    swap_weights,
    update_average,
    warmup_steps,
)
from toolkit.run.prepare import accelerator_for, freed_memory_kept, kernel_options, prepare, shard_mirrors
from toolkit.run.resume import Best, best_checkpoint, best_so_far, describe_run, find_start, restore
from toolkit.run.signals import UNFINISHED, Preemption
from toolkit.run.sizing import create_batcher, use_less_memory
from toolkit.run.whole_batch import WholeBatch
from toolkit.settings.fields import Interval
from toolkit.settings.recipe import FinetuneSettings, RecipeSettings
from toolkit.settings.run import Settings
from toolkit.window import Window, on_device

if TYPE_CHECKING:
    import pandas

PREEMPTIONS = (Call.CTRL_C, Call.STOP_SIGNAL, Call.TIME_LIMIT)
BETWEEN_STEPS = {Call.NEXT_STEP, Call.STOP, Call.RUN_EVALUATE, Call.RUN_SAVE, Call.FAILED_SAVE, *PREEMPTIONS}


@dataclass
class _Step:
    """The state of the loop's present step."""

    number: int
    cursors: dict[str, Any]  # where the streams stand after its batch
    versions: list[tuple[Any, int]] = field(default_factory=list)  # These show if the loop has changed the batch.
    replacement: Sequence[Any] | None = None  # what `cut` has put in place of the batch
    window: Window | None = None  # the batch whose gradients the weights hold
    updates: int = 0
    bad_before: int = 0  # how many steps in a row were not finite before this one


class Run:
    """A training run, with its batches, optimizer, evaluations and checkpoints. It resumes by itself.

    Call `fit()`, or write the loop yourself as `for batch in run: run.step(batch)`. `objective` is an `Objective`, or
    a function `loss_fn(model, batch)`.

    `train` and `valid` are lists or indexed data sets of examples. `valid` may be a dict of them by name, and `train`
    may be a `Stream`, or what `mix` returns.
    `optimizer` and `scheduler` replace those that the settings describe. Each may be a dict of several by name.
    `average` is updated after each update, and its weights are the ones that are evaluated and exported.
    `state` names further objects, with `state_dict` and `load_state_dict`, to keep in checkpoints.
    `reuse` is how many steps in a row get each batch. For all but the first, `batch.is_repeat` is true.

    `steps_done` and `total_steps` tell how far the run is. `results` holds the final scores, and is empty until then.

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
        objective = as_objective(objective)
        state = dict(state or {})
        self.settings = settings
        self.accelerator = accelerator
        self.model = model
        self.objective = objective
        self.tokenizer = tokenizer
        self.results: dict[str, Any] = {}

        # Refuse now what would fail after the training. Nothing is written to the folder before `_open`.
        sample = sample_of(train)
        require_examples(sample, "training data")
        self._valid = named_sets(valid)
        if not self._valid and (settings.patience or settings.export == "best"):
            raise ToolkitError("--patience and --export best need evaluation data. Pass valid= to the Run.")
        on_main(accelerator, lambda: check_export(model, settings))
        self._folder = RunFolder(accelerator, settings, getattr(model, "name_or_path", ""))
        newest = self._folder.find_newest()

        # Set up the model, the batches and the optimizers.
        optimizers = by_name(optimizer)
        self._prepared = prepare(accelerator, model, objective, settings, sample, optimizers.values(), state.values())
        batcher = create_batcher(self._prepared, sample, training=True, newest=newest)
        self._feed = Feed(batcher, train, settings, reuse)
        self._optimizers = Optimizers(self._prepared, optimizers, by_name(scheduler))
        self.optimizer: Any = self._optimizers.by_name.get("", self._optimizers.by_name)
        self._average = average
        own = {"model": model, **self._optimizers.state(), "scaler": accelerator.scaler}
        if average is not None:
            place_average(average, self._prepared)
            own["average"] = average
        for name in own.keys() & state.keys():
            raise ToolkitError(f"The Run itself uses the name {name!r} in checkpoints. Use another name in state=.")
        shard_mirrors(accelerator, model, [average, *state.values()])
        self._state = State({name: item for name, item in own.items() if item is not None} | state)

        # Find where to start: at step 0, at the run's newest checkpoint, or at the checkpoint that it branches from.
        self._command = describe_run(self._prepared, self._feed, tokenizer, self._optimizers)
        self._start = start = find_start(accelerator, settings, self._command, newest, self._feed)
        self._record = start.record
        self._feed.data_from = start.record.data_from
        self._feed.total_steps = start.total_steps
        self.steps_done = start.step
        self.total_steps = start.total_steps
        is_pretraining = isinstance(settings, RecipeSettings) and not isinstance(settings, FinetuneSettings)
        if is_pretraining and tokenizer is not None:  # For fine-tuning, `Pretrained` has done this.
            describe_in_export(tokenizer, settings)

        # Compile before loading the checkpoint, so that the compiler sees the same model at every launch.
        length = typical_length(sample, objective)
        flops = Flops.of(model, length)
        tokens_left = (self.total_steps - self.steps_done) * settings.batch_size * length
        settings.compile = should_compile(self._prepared, start, flops(tokens_left, tokens_left))
        self._reporter = Reporter(accelerator, settings, self._folder.path, self.total_steps, flops)
        self._compiled = Compiled(model, self._prepared.fast_paths.fused_loss)
        self._step = _Step(self.steps_done + 1, self._record.cursors)
        self._compile()
        restore(self._prepared, self._command, start, self._state, self._optimizers)

        self._best = best_so_far(accelerator, settings, start, self._valid)
        best_checkpoint(self._folder, self._best, self.steps_done)  # Find any damage before training.
        if self._valid and settings.best_metric != Settings.best_metric:  # Refuse a wrong name before training too.
            with self._prepared.trial():
                Best().observe(0, score_sets(self._prepared, batcher, self._valid, limit=64)[0], settings)

        self._checkpoints = Checkpoints(
            accelerator, self._folder.path, newest, settings.keep_last, settings.keep_every, has_thread=True
        )
        self._saved_step = newest.step if newest else None  # None if the newest checkpoint is out of date
        self._saved_at = time.monotonic()
        self._prefetcher = Prefetcher(accelerator, self._feed)
        self._preemption = Preemption(settings)
        self._stop_requested = False
        self._in_loop = False  # Outside `for batch in run`, every update is a step of its own.
        self._note_idle_settings()
        self._open()

    # The loop

    def __iter__(self) -> Iterator[Window]:
        """Yield each remaining batch, as a list of this process's micro-batches. At the end, evaluate and save.

        On a stop signal or at the time limit, save and raise `SystemExit(75)`. On Ctrl-C, raise `KeyboardInterrupt`.
        """
        self._stop_requested = False
        with self._folder.locked(), self._reporter.training(self.steps_done, finished=self.finished):
            if not self.finished:
                on_main(self.accelerator, self._folder.begin_training)
            with self._preemption.listening():
                calls = {Call.NEXT_STEP}
                last_step = self.settings.stop_after or self.total_steps
                with self._training():
                    while calls == {Call.NEXT_STEP} and not self.finished and self.steps_done < last_step:
                        yield self._next_batch()
                        calls = self._after_step()
                if not self.results:
                    is_unscored = self._valid and self._best.last_evaluated != self.steps_done
                    if self.finished and is_unscored and not calls.intersection(PREEMPTIONS):
                        self._validate()
                        calls |= self._join_requests(self._next_call())
                    self._save_if_missing()
            self._reporter.close_bar()
            preemption = next((call for call in PREEMPTIONS if call in calls), None)
            if preemption is not None or not self.finished:
                cause = f" by {preemption.value}" if preemption else ""
                advice = "Run again, without any --stop-after or --overwrite, to go on."
                say(f"Stopped{cause} after step {self.steps_done} of {self.total_steps}. {advice}")
                if preemption is not None:
                    raise interruption() if preemption == Call.CTRL_C else SystemExit(UNFINISHED)
            elif not self.results:
                self._finish()

    def fit(self) -> dict[str, Any]:
        """Run the standard loop, and export the model. Return the results, which are empty after `stop_after`."""
        for batch in self:
            self.step(batch)
            if self._valid and self.every(self.settings.eval_every):
                self.evaluate()
            if self.every(self.settings.save_every):
                self.save()
        if self.finished:
            self.export()
        return self.results

    def every(self, steps: Interval | None) -> bool:
        """Return true every `steps` steps, or after each "epoch", and at the last step. 0 means never."""
        if not steps:
            return False
        if self.steps_done == self.total_steps:
            return True
        if steps == "epoch":
            return (self.steps_done - self._record.data_from) % self._feed.steps_per_epoch == 0
        return self.steps_done % steps == 0

    def stop(self) -> None:
        """Save and leave the loop after this step, on every process, as `stop_after` would."""
        self._stop_requested = True

    @property
    def finished(self) -> bool:
        """Whether the run has taken its last step, or has run out of patience. It is false after `stop`."""
        patience = self.settings.patience
        is_out_of_patience = bool(patience and self._best.evaluations_since >= patience)
        return self.steps_done >= self.total_steps or is_out_of_patience

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Set the process up for taking steps. On exit, wait for any save."""
        settings = self.settings
        device = self.accelerator.device
        with (
            freed_memory_kept(device) if settings.fast_paths else nullcontext(),
            kernel_options(device, settings),
            self._feed.reading(self.accelerator, self._record.cursors),
            closing(self._prefetcher),
        ):
            self._in_loop = True
            try:
                yield
            except BaseException:
                # A `break` cannot raise a failed save's error. The next save or export does.
                failure = self._checkpoints.failure(wait=True)
                if failure:
                    self._saved_step = None
                    note(f"the last save failed: {failure}")
                raise
            finally:
                self._in_loop = False
                self._step.updates = 0
            self._checkpoints.wait()

    def _next_batch(self) -> Window:
        step = self.steps_done + 1
        batch = self._prefetcher.take(step)
        self._step = _Step(step, self._feed.cursors_after(step), versions_of(batch))
        # This seed is for the user's loop and optimizer. Forward passes have their own seeds.
        seed_all(derive_seed(self.settings.seed, "loop", step), self.accelerator.device)
        return batch

    def _after_step(self) -> set[Call]:
        """Write any checkpoint that is due, and return what the processes want to do next."""
        if not self._step.updates:
            raise ToolkitError("Call run.step(batch), or run.backward and run.update, for each batch of the run.")
        if 0 < 60 * self.settings.save_minutes <= time.monotonic() - self._saved_at:
            self.save()
        self._preemption.after_step()
        calls = self._join_requests(self._next_call())
        keep_every = self.settings.keep_every
        if self.steps_done in self._steps_to_keep() or (keep_every and self.steps_done % keep_every == 0):
            self._save_if_missing()
        return calls

    def _next_call(self) -> Call:
        """Return `NEXT_STEP` if this process can go on, and otherwise its reason to stop."""
        if self._checkpoints.failure():
            return Call.FAILED_SAVE
        if self._preemption.signalled:
            return Call.CTRL_C if self._preemption.interrupted else Call.STOP_SIGNAL
        if self._preemption.out_of_time(self._checkpoints.longest_save) and not self.finished:
            return Call.TIME_LIMIT
        return Call.STOP if self._stop_requested else Call.NEXT_STEP

    def _join_requests(self, own: Call) -> set[Call]:
        """Wait until every process is ready for `own`, and first join the evaluations and saves that others ask for."""
        while True:
            calls = roll_call(self.accelerator, own, BETWEEN_STEPS)
            others = calls - {own}
            if Call.RUN_EVALUATE in others:
                self._validate()
            elif Call.RUN_SAVE in others and own != Call.RUN_EVALUATE:
                self._save()
            else:
                return calls

    # The step

    def step(self, batch: Window) -> Scores:
        """Make one optimizer update, or skip it on every process. Return the global batch's loss and terms."""
        scores = self.backward(batch)
        self.update(scores)
        return scores

    def backward(self, batch: Window, **options: Any) -> Scores:
        """Set each weight's `grad` to the gradient of the global batch's mean loss. `options` go to the objective.

        The gradient is the same on every process. It is not yet clipped, and it is not scaled in fp16.
        """
        is_first = self._step.updates == 0
        if not isinstance(batch, Window) or (self.finished and is_first):
            raise ToolkitError("run.step and run.backward take the batches of `for batch in run`.")
        if (self.objective.needs_cut or self.objective.rows_per_example > 1) and self._step.replacement is None:
            raise ToolkitError("This objective trains on rows that the loop makes. Give run.step what run.cut returns.")
        modules = all_modules(self._prepared.loss_module)
        self._prepared.loss_module.ensure_training(modules)
        self._optimizers.add_unfrozen_weights()
        self._optimizers.set_learning_rates(self.steps_done + is_first, self.total_steps)
        for weight in weights_of(modules) + self._optimizers.weights():
            weight.grad = None

        while (scores := self._try_backward(batch, options)) is None:
            self._cut_smaller(batch)

        self._optimizers.apply_loss_scale(power=-1)
        self._step.window = batch
        if self.steps_done == self._start.step:
            self._optimizers.require_all_trained()
        return scores

    def _try_backward(self, window: Window, options: dict[str, Any]) -> Scores | None:
        """Run each micro-batch forward and backward. If any process runs out of memory, return None on all of them."""
        window.draw = self._step.updates  # Dropout draws anew after each update, and not after each backward.
        model = self._prepared.wrapped  # Calling it on a micro-batch returns the objective's loss.
        guard = OutOfMemoryGuard(self.accelerator, model, self.settings, passes=len(window))
        whole_batch = WholeBatch(self.accelerator, window, options, before_exchange=guard.compare_notes)

        def loss_fn(model: nn.Module, micro_batch: Any) -> Loss:
            loss = whole_batch(model, micro_batch) if self.settings.whole_batch else model(micro_batch, **options)
            guard.after_forward()
            return loss

        paths = self._prepared.fast_paths
        autocasts = self.accelerator.native_amp
        with (
            self._compiled.in_use() if self.settings.compile else paths.without_adapter_casts(autocasts),
            paths.in_training(),
            frozen_weights_reduced(find_ddp(model)),
            guard.catching(),
        ):
            scores = backward(
                self.accelerator,
                model,
                window,
                loss_fn,
                ordered=self.settings.deterministic,
                before_host_sync=self._prefetcher.prefetch,
            )
            whole_batch.require_even_weights()
            return scores
        return None

    def update(self, scores: Scores, optimizer: str | None = None) -> Update:
        """Clip the gradients, and step the optimizer of that name, or all. Return the norm, and any reason to skip.

        A batch may have several updates. They count as one step, which is logged after the first.
        """
        is_first = self._step.updates == 0
        if self._step.window is None:
            raise ToolkitError("Call run.backward before run.update.")
        if not is_first and self.steps_done in (self._saved_step, self._best.last_evaluated):
            raise ToolkitError("This step has been saved or evaluated already. Make all of a batch's updates first.")
        optimizers = self._optimizers.select(optimizer)
        learning_rate = float(optimizers[0].param_groups[0]["lr"])
        remedy = "Use a smaller --model, or train fewer of its weights."
        with self._preemption.deferred():
            with explained("in the optimizer's update", remedy):
                self._optimizers.apply_loss_scale(power=1)
                outcome = update(self.accelerator, optimizers, scores, max_grad_norm=self.settings.max_grad_norm)
                self._optimizers.apply_loss_scale(power=-1)  # Some gradients may be left for another optimizer.
                if self._average is not None and not outcome.skipped:
                    update_average(self._average, self.model)
            self._optimizers.step_schedulers(optimizer)
            if self._in_loop:
                self._step.updates += 1
            if is_first:
                self._count_step()
                self._reporter.step(self.steps_done, scores, outcome, learning_rate, self._step.window.tokens)
            self._count_update(outcome, is_first)
        return outcome

    def _count_step(self) -> None:
        self.steps_done += 1
        self._record.cursors = self._step.cursors
        self._step.bad_before = self._record.bad_in_a_row
        # The last step before a wsd decay is kept, so that a longer run can branch from there.
        decays = self.settings.schedule == "wsd" and self._optimizers.follow_the_settings
        if decays and self.steps_done == last_step_at_peak(self.settings, self.total_steps):
            self._record.pinned.append(self.steps_done)

    def _count_update(self, outcome: Update, is_first: bool) -> None:
        """Count an update that changed nothing, and stop after too many steps in a row that were not finite."""
        record = self._record
        if outcome.skipped:
            record.skipped[outcome.skipped] = record.skipped.get(outcome.skipped, 0) + 1
        if not outcome.skipped and outcome.grad_norm:
            record.idle_steps = 0
        elif is_first and record.idle_steps == self.steps_done - 1 - record.first_step():
            record.idle_steps += 1

        # A step is bad if any of its updates is.
        if outcome.skipped == "non-finite" or record.bad_in_a_row > self._step.bad_before:
            record.bad_in_a_row = self._step.bad_before + 1
        elif not outcome.skipped:
            record.bad_in_a_row = 0
        if record.bad_in_a_row >= self.settings.max_skipped:
            raise ToolkitError(
                f"The loss or gradient was not finite for {record.bad_in_a_row} steps in a row, up to step "
                f"{self.steps_done}. Look at the data, or resume with a lower --learning-rate and --allow-change."
            )

    def examples(self) -> list[Any]:
        """Return the examples of the current batch, over all processes, before they are collated."""
        return self._feed.examples(self._step.number)

    def cut(self, examples: Sequence[Any]) -> Window:
        """Make a batch of `examples`, to pass to `step` instead of the loop's. Every process gives the same list."""
        self._step.replacement = examples
        return self._cut()

    def _cut(self) -> Window:
        (window,) = on_device(self.accelerator, [self._feed.window(self._step.number, self._step.replacement)])
        self._step.versions = versions_of(window)
        return window

    def _cut_smaller(self, batch: Window) -> None:
        """After running out of memory, use less of it from now on, and cut `batch` again in place."""
        before = [(id(tensor), version) for tensor, version in self._step.versions]
        now = [(id(tensor), version) for tensor, version in versions_of(batch)]
        if any(on_all(self.accelerator, lambda: now != before)):
            raise ToolkitError(f"Out of memory, on batches that the loop has changed. {USE_LESS_MEMORY}")
        self._use_less_memory()
        self._compile()  # A resume from here will compile for the new size too.
        self._prefetcher.close()
        smaller = self._cut()
        batch[:] = smaller
        batch.info = smaller.info

    def _use_less_memory(self) -> None:
        examples = len(self._step.replacement or ()) or self.settings.batch_size
        before = min(self._feed.batcher.micro_batch_size, examples)
        size = use_less_memory(self._prepared, before, self._step.number)
        if size == before:
            return
        self._feed.batcher.micro_batch_size = size
        self.settings.micro_batch_size = size
        self._command["free"]["micro_batch_size"] = size
        self._reporter.halved(self._step.number, size)

    def _compile(self) -> None:
        if self.settings.compile and self.steps_done < self.total_steps:
            while not compile_for(self._prepared, self._compiled, self._feed):
                self._use_less_memory()
        self._command["free"]["compile"] = self.settings.compile

    # Evaluating

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """Score and log `valid`, or other data. Until the run has finished, `eval_limit` caps each set's examples.

        Only `valid` decides the best checkpoint and early stopping. If the run has none, the first data that is
        evaluated takes its place. Name other sets, as in `{"test": data}`, to have them logged.
        """
        sets = self._valid if data is None else named_sets(data)
        if not sets:
            raise ToolkitError("There is nothing to evaluate. Pass data here, or valid= to the Run.")
        is_valid = are_same_sets(sets, self._valid)
        self._join_requests(Call.RUN_EVALUATE if is_valid else Call.RUN_EVALUATE_OTHER)
        if not self._valid and not self.results:
            self._valid = sets
            self._best = best_so_far(self.accelerator, self.settings, self._start, sets)
            is_valid = True
        if is_valid:
            return self._validate()

        scores = self._score(sets)
        if "" in sets:
            note_once("run.evaluate did not log these scores. To have them logged, name the set in a dict.")
        else:
            prefixes = tuple(f"eval_{name}_" for name in sets)
            named = {name: score for name, score in scores.items() if name.startswith(prefixes)}
            self._reporter.evaluation(self.steps_done, named)
        return scores

    def _validate(self) -> dict[str, float]:
        """Score the validation data. The first scores at a step are logged, and count for the best and for patience."""
        step = self.steps_done
        in_loop = self._reporter.is_training
        scores = self._score(self._valid)
        # A script that evaluates before or after its loop does so at each launch. An unbroken run would not have here.
        is_between_launches = step == self.settings.stop_after or step == self._start.step != self._record.first_step()
        if self.results or self._best.last_evaluated == step or (is_between_launches and not in_loop):
            return scores

        self._optimizers.step_plateau_schedulers(self._best.observe(step, scores, self.settings))
        is_final = in_loop and step == self.total_steps and not exports_best(self.settings)
        self._reporter.evaluation(step, scores, printed=not is_final)  # The final scores are printed next.
        # A checkpoint of this step lacks the score, so it is written again. Outside the loop, one is written in any
        # case, because these may be the best weights and the next step would change them.
        was_saved = self._saved_step == step
        self._saved_step = None
        if was_saved or not in_loop:
            self._save()
        return scores

    def _score(self, sets: dict[str, Any]) -> dict[str, float]:
        limit = None if self.results else self.settings.eval_limit
        with self._reporter.paused(), self._averaged():
            return score_sets(self._prepared, self._feed.batcher, sets, limit)[0]

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        swap_weights(self.model, self._average)
        try:
            yield
        finally:
            swap_weights(self.model, self._average)

    # Saving and finishing

    def save(self) -> None:
        """Write a checkpoint. If the last step's loss or gradient was not finite, nothing is written."""
        self._join_requests(Call.RUN_SAVE)
        self._save()

    def _save(self) -> None:
        if not self._record.bad_in_a_row and not self.results:
            self._write_checkpoint()

    def _save_if_missing(self) -> None:
        if self._saved_step != self.steps_done:
            self._write_checkpoint()

    def _steps_to_keep(self) -> list[int | None]:
        return [self._best.step, *self._record.pinned]

    def _write_checkpoint(self) -> None:
        if self._in_loop and self._step.window is not None and not self._step.updates:
            raise ToolkitError("This batch's gradients are not applied yet. Save after run.update.")
        info: dict[str, Any] = {"command": self._command, "record": asdict(self._record), "best": asdict(self._best)}
        if exports_best(self.settings):
            info["needs"] = self._best.step

        def add_files(draft: Path) -> None:
            self._reporter.log.flush()  # A checkpoint must never be ahead of the log.
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(draft / "tokenizer")

        keep = None if self._record.bad_in_a_row else self._steps_to_keep()
        background = self._in_loop and self.settings.background_saves
        with self._reporter.paused():
            self._reporter.stream_events(self._feed.stream_events(self._record.cursors))
            self._checkpoints.save(self.steps_done, self._state, info, keep, add_files, background=background)
        self._saved_step = self.steps_done
        self._saved_at = time.monotonic()

    def _finish(self) -> None:
        """Give the model its final weights, which may be the best or the averaged ones, and set `results`."""
        self._record.require_an_update(self.objective)
        step = self.steps_done
        if step < self.total_steps:
            say(f"Stopped early at step {step}: no new best in {self._best.evaluations_since} evaluations.")
        checkpoint = best_checkpoint(self._folder, self._best, step)
        if checkpoint is not None:
            on_all(self.accelerator, lambda: self._state.load_weights(checkpoint.path, only={"model", "average"}))
            step = checkpoint.step
            say(f"Going back to the best weights, of step {step}")
        self.results = self._earlier_results(step) or self._write_results(step)
        swap_weights(self.model, self._average)
        self._average = None

    def _earlier_results(self, step: int) -> dict[str, Any]:
        """Return the results of a run that had finished before, unless they were measured in another way."""
        if self._best is not self._start.best:
            return {}
        # With no sets, the loop has not run in this launch, and so has not named its data.
        scoring = scoring_digest(self.settings) if self._valid else None
        results = on_main(self.accelerator, lambda: self._folder.earlier_results(step, scoring))
        if results:
            say(f"Final  {format_scores({name: results[name] for name in results if name.startswith('eval_')})}")
        return results

    def _write_results(self, step: int) -> dict[str, Any]:
        with self._averaged():
            results = final_results(self._prepared, self._feed.batcher, self._valid, self._folder)
        results |= {
            "step": step,
            "steps_trained": self.steps_done,
            "best_step": self._best.step,
            "stopped_early": self.steps_done < self.total_steps,
            "skipped_steps": sum(self._record.skipped.values()),
        }
        if events := self._feed.stream_events(self._record.cursors):
            results["stream_events"] = events
        on_main(self.accelerator, lambda: self._folder.write_results(results, scoring_digest(self.settings)))
        return results

    def export(self, *, merge: bool = False) -> Path:
        """Write the model as it stands, its tokenizer and a card to `model/`, and upload them if `push_to_hub`.

        After the loop, that is the model that was scored. An adapter is merged in, and also written to `adapter/`, if
        `merge` is true or if `from_pretrained` would not give the trained model from the adapter alone.
        """
        self._join_requests(Call.RUN_EXPORT)
        self._checkpoints.wait()
        step = self.results.get("step", self.steps_done)
        with self._averaged():
            return export(self._folder, self._prepared, self.tokenizer, step, self._state.unfrozen(), merge=merge)

    def log_samples(self, samples: Iterable[str | Mapping[str, Any]]) -> None:
        """Print this step's samples, and keep them for the report. Each is a text, or a dict of its named parts.

        Only the main process has to call this. A second call at one step replaces the samples of the first.
        """
        self._reporter.samples(self.steps_done, samples)

    @property
    def history(self) -> "pandas.DataFrame":
        """Everything that has been logged so far, over all launches, with a row for each step."""
        return history(self._folder.path)

    def _note_idle_settings(self) -> None:
        settings, total = self.settings, self.total_steps
        if self._optimizers.follow_the_settings and warmup_steps(settings, total) > total:
            note(f"--warmup is longer than the run's {total:,} steps, so the learning rate never reaches its peak.")
        interval = self._feed.steps_per_epoch if settings.eval_every == "epoch" else settings.eval_every
        if settings.patience and (total - 1) // (interval or total) <= settings.patience:
            note(f"--patience {settings.patience} cannot stop a run with so few evaluations. Lower --eval-every.")
        if settings.workers and self._feed.is_streamed:
            note("a stream is read without --workers. Only evaluation uses them.")

    def _open(self) -> None:
        """Claim the folder, and say what is about to run."""
        accelerator, settings, feed, start = self.accelerator, self.settings, self._feed, self._start
        with self._folder.locked(create=True):
            on_main(accelerator, lambda: self._folder.open(is_trained=self.finished))
            optimizers = self._optimizers.select(None)
            is_grouped = feed.groups is not None
            lines = announce(accelerator, settings, self.model, optimizers, feed.data, self.total_steps, is_grouped)
            events = data_events(training=parts_of(feed.data), evaluation=self._valid.values())
            events |= feed.stream_events(self._record.cursors)
            last_logged = self.steps_done if start.resumes else -1
            on_main(accelerator, lambda: self._reporter.open(last_logged, {} if self.finished else lines, events))
        if start.checkpoint is not None:
            done = ", where the training has finished. To train anew, add --overwrite" if self.finished else ""
            say(f"{'Resuming' if start.resumes else 'Branching'} from {start.checkpoint.path}{done}")
