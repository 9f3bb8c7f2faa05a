"""The one thing that differs between tasks."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from toolkit.base.errors import ToolkitError, first_line
from toolkit.loss import LossFunction, Scores
from toolkit.models.fast_paths import FastPaths
from toolkit.run.whole_batch import evaluate_on

Collate = Callable[[list[Any]], Any]


class Objective:
    """Subclass it and write `__call__`, or wrap functions: `Objective(loss_fn, collate)`.

    Set `pads` if `collate` pads to the longest example, and no example's loss depends on the others in its batch.
    A micro-batch is then cut further wherever the padding that this saves costs more than another pass.

    With a `group_key(example)`, such as an image's shape, a micro-batch holds examples of only one key. If
    `whole_groups` is set too, it holds all of the data's examples of that key, and `batch_size` counts groups.
    """

    pads = False
    group_key: Callable[[Any], Any] | None = None
    whole_groups = False
    rows_per_example = 1  # that the loop makes of each, with `run.cut`. The default micro-batch size allows for it
    no_gradient_hint = ""  # the likely cause and its remedy, for a run in which every gradient was zero
    fast_paths = FastPaths()  # empty, except while a Run is calling the objective
    over_whole_batch: Callable[..., Tensor] | None = None  # likewise
    _loss_fn: LossFunction | None = None
    _collate: Collate | None = None

    def __init__(
        self,
        loss_fn: LossFunction | None = None,
        collate: Collate | None = None,
        *,
        group_key: Callable[[Any], Any] | None = None,
        whole_groups: bool = False,
    ) -> None:
        self._loss_fn = loss_fn
        self._collate = collate
        if group_key is not None:
            self.group_key = group_key
        if whole_groups:
            self.whole_groups = True

    def __call__(self, model: Any, batch: Any, **options: Any) -> Any:
        """A `Loss`, or one loss per example. A `Run` calls this under autocast, with any options of `run.backward`."""
        if self._loss_fn is None:
            raise ToolkitError(f"{type(self).__name__} has no loss. Define __call__(model, batch), or pass loss_fn.")
        return self._loss_fn(model, batch, **options)

    def whole_batch(self, function: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        """For `__call__`: these examples' values, [batch], of a function of all the examples in the global batch.

        Each of `rows` has a row for each example of this micro-batch, such as its embedding. `function` gets those of
        the whole batch, in fp32 and padded with zeros to one shape, and returns a value for each example. The result
        may be scaled and added to the loss, which then has the whole batch's exact gradient. For that, a `Run` calls
        the objective twice for each micro-batch, unless each process has only one. Elsewhere, the batch is `rows`.
        """
        return (self.over_whole_batch or evaluate_on)(function, *rows)

    def collate(self, examples: list[Any]) -> Any:
        """One micro-batch, leaving the examples as they are."""
        if self._collate is not None:
            return self._collate(examples)
        try:
            return default_collate(examples)
        except (RuntimeError, TypeError) as error:
            raise ToolkitError(
                f"The examples cannot be stacked ({first_line(error)}). Pad them: Objective(loss_fn, collate=...)."
            ) from error

    def augment(self, example: Any, seed: int) -> Any:
        """A noised copy of a training example. `seed` belongs to this example and step, whatever the layout."""
        return example

    def augment_for_evaluation(self, example: Any, seed: int) -> Any:
        """The same for an example that is scored. `seed` is the same in every evaluation."""
        return example

    def length(self, example: Any) -> int:
        """The example's real tokens, for sorting and for throughput; 1 if it has none."""
        if not isinstance(example, Mapping) or "input_ids" not in example:
            return 1
        mask = example.get("attention_mask")
        return len(example["input_ids"]) if mask is None else int(torch.as_tensor(mask).sum())

    def metrics(self, scores: Scores) -> dict[str, float]:
        """Further evaluation scores, from a whole set's means and predictions."""
        return {}

    def details(self, predictions: Any) -> dict[str, Any]:
        """Further entries for `results.json`, such as scores by class, from the final evaluation's predictions."""
        return {}

    def describe(self, example: Any, prediction: Any) -> dict[str, Any] | None:
        """The example's line in `predictions.jsonl`, after its index. Predictions in a dict come under their keys."""
        return None

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        """For `toolkit.predict`: what to write for each of these unlabelled examples, as JSON values."""
        raise ToolkitError(f"{type(self).__name__} cannot predict. Define predict(model, examples).")

    def check(self, model: nn.Module, data: Any) -> None:
        """Before training: raise `ToolkitError` if this model cannot be trained rightly on this data."""

    def exporting(self, model: Any) -> AbstractContextManager[None]:
        """The main process exports the unsharded `model` inside this context, which may change it for that long."""
        return nullcontext()


def as_objective(objective: Objective | LossFunction) -> Objective:
    if isinstance(objective, type) or not callable(objective):
        raise ToolkitError("The objective must be an instance, such as CausalLM(), or a function of (model, batch).")
    return objective if isinstance(objective, Objective) else Objective(objective)


def has_users_code(objective: Objective, *names: str) -> bool:
    """Whether any of these methods or functions of the objective is there, and is not the toolkit's own."""
    functions = filter(None, (getattr(objective, name, None) for name in names))
    return not all(getattr(function, "__module__", "").startswith("toolkit.") for function in functions)


def is_built_in(objective: Objective) -> bool:
    """Whether its loss is one of the toolkit's own."""
    is_wrapper = vars(objective).get("_loss_fn") is not None
    return not is_wrapper and not has_users_code(objective, "__call__", "model_output", "loss_from_output")
