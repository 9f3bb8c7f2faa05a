"""Carries out what a recipe's command asks for: a preview, predictions, scores or training."""

from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self

from torch import nn

from toolkit.accelerator import create_accelerator
from toolkit.checkpoint.saved_settings import complete_settings
from toolkit.data.examples import Encoder
from toolkit.data.pipeline import load_examples
from toolkit.distributed.ranks import main_first
from toolkit.loss import LossFunction
from toolkit.run.evaluate import score_model
from toolkit.run.objective import Objective, as_objective
from toolkit.run.predict import predict
from toolkit.run.run import Run
from toolkit.settings.recipe import RecipeSettings


class _Done(BaseException):
    """Leaves a job's `with` block early. A recipe's own `except Exception` does not catch it."""


class Job:
    """A `with` block around a recipe, which ends as soon as the command's work is done.

    The block is written for training. `--preview` and `--prepare-only` leave it once the data is ready, and `--predict`
    and `--eval-only` leave it at `start`. Until the data is ready, the main process runs first, so that the others
    find its downloads and caches.

    `settings` are completed from the run or export that they name. If the caller passes a `model` of its own, they do
    not replace it. Afterwards, `results` holds the final scores. It is empty if the run is not finished.
    """

    def __init__(self, settings: RecipeSettings, model: nn.Module | None = None) -> None:
        self.settings: Any = complete_settings(settings, fixed=[] if model is None else ["model"])
        self.accelerator = create_accelerator(self.settings.precision, threads=self.settings.threads)
        self.results: dict[str, Any] = {}
        self._main_first = ExitStack()
        self._run: Run | None = None

    def __enter__(self) -> Self:
        self._main_first.enter_context(main_first(self.accelerator))
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self._main_first.__exit__(kind, error, traceback)
        if self._run is not None:
            self.results, self._run = self._run.results, None
        return isinstance(error, _Done)

    def load_examples(self, encoder: Encoder) -> tuple[Any, dict[str, Any]]:
        """Return the training examples and the evaluation sets. Under `--preview` or `--prepare-only`, end the job."""
        self.settings = encoder.settings
        examples = load_examples(encoder)
        self.data_is_ready()
        return examples

    def data_is_ready(self) -> None:
        """Let the waiting processes start, or end a `--prepare-only` job. `load_examples` calls this for you."""
        self._main_first.close()
        if self.settings.prepare_only or getattr(self.settings, "preview", False):
            raise _Done

    def predict_if_asked(self, model: nn.Module, inputs: Any, objective: Objective | LossFunction) -> None:
        """Under `--predict`, write the predictions and end the job. `start` calls this too."""
        self.data_is_ready()
        if getattr(self.settings, "predict", None):
            self.results = predict(model, inputs, as_objective(objective), self.settings, accelerator=self.accelerator)
            raise _Done

    def start(
        self, model: nn.Module, train: Any, objective: Objective | LossFunction, *, valid: Any = None, **options: Any
    ) -> Run:
        """Return `Run(model, train, objective, ...)`, unless the command is to predict or to score `valid`."""
        self.predict_if_asked(model, valid, objective)
        if self.settings.eval_only:
            self.results = score_model(model, valid, objective, self.settings, accelerator=self.accelerator)
            raise _Done
        self._run = Run(model, train, objective, self.settings, valid=valid, accelerator=self.accelerator, **options)
        return self._run
