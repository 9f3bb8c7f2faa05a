"""`Run`: the helpers put together around a global batch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from toolkit.base.errors import ToolkitError
from toolkit.checkpoint.saved_settings import complete_settings
from toolkit.distributed.roll_call import Call
from toolkit.gradients import Update
from toolkit.loss import LossFunction, Scores
from toolkit.reporting.saved_run import history
from toolkit.run.export import export
from toolkit.run.objective import Objective, as_objective
from toolkit.run.prepared import accelerator_for
from toolkit.run.setup import set_up
from toolkit.run.validation import by_name
from toolkit.settings.fields import Interval
from toolkit.settings.run import Settings
from toolkit.window import Window

if TYPE_CHECKING:
    import pandas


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
        self.settings = replace(complete_settings(settings or Settings(), fixed=["precision"] if accelerator else []))
        self.accelerator = accelerator_for(self.settings, accelerator)
        self.model = model
        self.tokenizer = tokenizer
        self.objective = as_objective(objective)
        self._loop = set_up(
            self.accelerator,
            self.settings,
            model,
            self.objective,
            train=train,
            valid=valid,
            tokenizer=tokenizer,
            given_optimizers=by_name(optimizer),
            schedulers=by_name(scheduler),
            averaged=average,
            extra_state=state or {},
            reuse=reuse,
        )
        optimizers = {item.name: item.optimizer for item in self._loop.step.optimizers.all}
        self.optimizer: Any = optimizers.get("", optimizers)

    def __iter__(self) -> Iterator[Window]:
        """Each remaining batch, as a list of this process's micro-batches. At the end, the run evaluates and saves.

        On a stop signal or at the time limit, it saves and raises `SystemExit(75)`; on Ctrl-C, `KeyboardInterrupt`.
        """
        return self._loop.batches()

    def examples(self) -> list[Any]:
        """Those of the loop's present batch, over all processes, as the data has them."""
        return self._loop.step.passes.examples()

    def cut(self, examples: Sequence[Any]) -> Window:
        """A batch of other examples, to take the place of the loop's present one. Every process gives the same."""
        return self._loop.step.passes.cut(examples)

    def step(self, batch: Window) -> Scores:
        """One optimizer update, or one skipped on every process. Returns the global batch's loss and terms."""
        scores = self.backward(batch)
        self.update(scores)
        return scores

    def backward(self, batch: Window, **options: Any) -> Scores:
        """Set each weight's `grad` to the gradient of the global batch's mean loss. `options` go to the objective.

        It is the same on every process, not yet clipped, and not scaled in fp16.
        """
        return self._loop.step.backward(batch, options)

    def update(self, scores: Scores, optimizer: str | None = None) -> Update:
        """Clip the gradients and step the optimizer of that name, or all. Returns the norm, and any reason to skip.

        A batch may have several updates. They are one step, whose log and `steps_done` follow the first.
        """
        return self._loop.step.update(scores, optimizer)

    def every(self, steps: Interval | None) -> bool:
        """True at each multiple of `steps`, or each end of an "epoch", and at the last step. Never for 0 or None."""
        return bool(steps and self._loop.position.is_at(steps))

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """Score and log `valid`, or other data; mid-run, at most `eval_limit` examples of each set.

        Only `valid` decides the best checkpoint and early stopping. If the run has none, the first data evaluated
        before its end takes that place. Name other sets, as in `{"test": data}`, to have them logged.
        """
        evaluator = self._loop.evaluator
        if data is None and not evaluator.sets:
            raise ToolkitError("There is nothing to evaluate. Pass data here, or valid= to the Run.")
        is_validation = data is None or evaluator.is_validation_data(data)
        self._loop.sync_and_join_requests(Call.RUN_EVALUATE if is_validation else Call.RUN_EVALUATE_OTHER)
        if not evaluator.sets and not self.results:
            evaluator.set_validation_data(data)
            is_validation = True
        return self._loop.evaluate() if is_validation else evaluator.score_other(data)

    def save(self) -> None:
        """Write a checkpoint, unless the last step was not finite: the last good one is then worth more."""
        self._loop.sync_and_join_requests(Call.RUN_SAVE)
        self._loop.saver.save()

    def stop(self) -> None:
        """Save and leave the loop after this step, on every process, as `stop_after` would."""
        self._loop.stop_requested = True

    def fit(self) -> dict[str, Any]:
        """The standard loop, then the export. Returns the results, which are empty after `stop_after`."""
        for batch in self:
            self.step(batch)
            if self._loop.evaluator.sets and self.every(self.settings.eval_every):
                self.evaluate()
            if self.every(self.settings.save_every):
                self.save()
        if self.finished:
            self.export()
        return self.results

    def export(self, *, merge: bool = False) -> Path:
        """Write the model as it stands, its tokenizer and a card to `model/`, and upload that if `push_to_hub`.

        After the loop, that is the model that was scored. An adapter is merged in, and also written to `adapter/`, if
        `merge` is true or if `from_pretrained` would not give the trained model from the adapter alone.
        """
        self._loop.sync_and_join_requests(Call.RUN_EXPORT)
        self._loop.saver.checkpoints.wait()
        step = self.results.get("step", self.steps_done)
        with self._loop.step.average.in_model():
            options: dict[str, Any] = {"merge": merge, "unfrozen": self._loop.saver.state.unfrozen()}
            return export(self._loop.folder, self.model, self.objective, self.tokenizer, step, **options)

    def log_samples(self, samples: Iterable[str | Mapping[str, Any]]) -> None:
        """Print this step's samples, and keep them for the report. Each is a text, or a dict of its named parts.

        Only the main process has to call this. A second call at one step replaces the first's.
        """
        self._loop.reporter.samples(self.steps_done, samples)

    @property
    def history(self) -> "pandas.DataFrame":
        """What has been logged so far, over all launches, with a row for each step."""
        return history(self._loop.folder.path)

    @property
    def finished(self) -> bool:
        """Whether the run has taken its last step, or ran out of patience. False after `stop` or `stop_after`."""
        return self._loop.position.finished

    @property
    def steps_done(self) -> int:
        return self._loop.position.step

    @property
    def total_steps(self) -> int:
        return self._loop.position.total_steps

    @property
    def results(self) -> dict[str, Any]:
        """What `results.json` holds. Empty until the run has finished."""
        return self._loop.position.results

    @results.setter
    def results(self, results: dict[str, Any]) -> None:
        self._loop.position.results = results
