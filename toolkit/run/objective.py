"""`Objective`: how a task collates its examples and scores a batch. `LossModule` is how a run calls it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from toolkit.base.errors import ToolkitError
from toolkit.base.wrappers import in_pass
from toolkit.loss import LossFunction, Scores
from toolkit.models.fast_paths import FastPaths
from toolkit.run.whole_batch import evaluate_on

Collate = Callable[[list[Any]], Any]


class Objective:
    """Tells a `Run` how to collate examples and compute their loss.

    Subclass it and write `__call__`, or wrap two functions as `Objective(loss_fn, collate)`.

    Set `pads` if `collate` pads to the longest example, and no example's loss depends on the others in its batch.
    A micro-batch is then cut further wherever the padding that this saves costs more than another pass.

    With a `group_key(example)`, such as an image's shape, a micro-batch holds examples of only one key. If
    `whole_groups` is set too, it holds all of the data's examples of that key, and `batch_size` counts groups.
    """

    pads = False
    group_key: Callable[[Any], Any] | None = None
    whole_groups = False
    rows_per_example = 1  # how many rows the loop makes of each example with `run.cut`, for the micro-batch size
    needs_cut = False  # whether the loop must make the rows with `run.cut`, even if it makes one of each example
    no_gradient_hint = ""  # the likely cause and its remedy, for a run in which every gradient was zero
    # A Run sets these two only while it is calling the objective.
    fast_paths = FastPaths()
    over_whole_batch: Callable[..., Tensor] | None = None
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
        """Return a `Loss`, or one loss per example. A `Run` calls this under autocast, with `backward`'s options."""
        if self._loss_fn is None:
            raise NotImplementedError("Define __call__(model, batch), or pass loss_fn.")
        return self._loss_fn(model, batch, **options)

    def whole_batch(self, function: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        """In `__call__`, apply `function` to the whole global batch, and return these examples' values, [batch].

        Each of `rows` has a row for each example of this micro-batch, such as its embedding. `function` gets those of
        the whole batch, in fp32 and padded with zeros to one shape, and returns a value for each example. The result
        may be scaled and added to the loss, which then has the whole batch's exact gradient. For that, a `Run` calls
        the objective twice for each micro-batch, unless each process has only one. Elsewhere, the batch is `rows`.
        """
        return (self.over_whole_batch or evaluate_on)(function, *rows)

    def collate(self, examples: list[Any]) -> Any:
        """Return one micro-batch, by default the stacked examples. The examples must not be changed."""
        return default_collate(examples) if self._collate is None else self._collate(examples)

    def augment(self, example: Any, seed: int) -> Any:
        """Return a noised copy of a training example. `seed` belongs to this example and step, in any layout."""
        return example

    def augment_for_evaluation(self, example: Any, seed: int) -> Any:
        """Return a noised copy of an example that is scored. `seed` is the same in every evaluation."""
        return example

    def length(self, example: Any) -> int:
        """Return the example's number of real tokens, for sorting and for throughput, or 1 if it has none."""
        if not isinstance(example, Mapping) or "input_ids" not in example:
            return 1
        mask = example.get("attention_mask")
        return len(example["input_ids"]) if mask is None else int(torch.as_tensor(mask).sum())

    def metrics(self, scores: Scores) -> dict[str, float]:
        """Return further evaluation scores, from a whole set's means and predictions."""
        return {}

    def details(self, predictions: Any) -> dict[str, Any]:
        """Return further entries for `results.json`, such as scores by class, from the final predictions."""
        return {}

    def describe(self, example: Any, prediction: Any) -> dict[str, Any] | None:
        """Return the example's line in `predictions.jsonl`. `prediction` is a dict if the loss gave one."""
        return None

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        """Return what `toolkit.predict` writes for each of these unlabelled examples, as JSON values."""
        raise ToolkitError(f"{type(self).__name__} cannot predict. Define predict(model, examples).")

    def check(self, model: nn.Module, data: Any) -> None:
        """Raise `ToolkitError`, before training, if this model cannot be trained correctly on this data."""

    def exporting(self, model: Any) -> AbstractContextManager[None]:
        """Return a context in which the main process exports the unsharded `model`. It may change the model."""
        return nullcontext()


def as_objective(objective: Objective | LossFunction) -> Objective:
    return objective if isinstance(objective, Objective) else Objective(objective)


def has_users_code(objective: Objective, *names: str) -> bool:
    """Return whether any of the objective's functions of these names comes from outside the toolkit."""
    functions = filter(None, (getattr(objective, name, None) for name in names))
    return not all(getattr(function, "__module__", "").startswith("toolkit.") for function in functions)


def is_built_in(objective: Objective) -> bool:
    """Return whether only the toolkit's own code calls the model. A `loss=` formula does not call it."""
    is_wrapper = vars(objective).get("_loss_fn") is not None
    return not is_wrapper and not has_users_code(
        objective, "__call__", "model_inputs", "model_output", "loss_from_output"
    )


class LossModule(nn.Module):
    """A model together with its objective. Calling it on a micro-batch returns the loss.

    Accelerate wraps this module, so an objective may call any part of the model and still get autocast and gradient
    sync. The user's model itself is never wrapped, so another run can take it as it is. `inner` has the further
    objectives that the objective holds.
    """

    def __init__(
        self, model: nn.Module, objective: Objective, fast_paths: FastPaths, inner: Sequence[Objective] = ()
    ) -> None:
        super().__init__()
        self.model = model
        self.objective = objective
        self.fast_paths = fast_paths
        self._objectives = [objective, *inner]
        self._frozen_norms = _frozen_norms(model)
        self._modes_in_training: list[bool] = []

    def forward(self, batch: Any, over_whole_batch: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        with self.attach(over_whole_batch):
            return in_pass(self.model, partial(self.objective, self.model, batch, **options))

    @contextmanager
    def attach(self, over_whole_batch: Callable[..., Any] | None = None) -> Iterator[None]:
        """Give the objectives the model's fast paths, and access to the whole batch."""
        for objective in self._objectives:
            objective.fast_paths = self.fast_paths
            objective.over_whole_batch = over_whole_batch
        try:
            yield
        finally:
            for objective in self._objectives:
                del objective.fast_paths
                del objective.over_whole_batch

    def train(self, mode: bool = True) -> Self:
        """Set the mode, except of frozen norms and of the objective's frozen parts, such as a teacher."""
        frozen: set[nn.Module] = set()
        if isinstance(self.objective, nn.Module):
            for part in self.objective.modules():
                if part is not self.objective and {weight.requires_grad for weight in part.parameters()} == {False}:
                    frozen.update(part.modules())
        modes = {part: part.training for part in frozen.difference(self.model.modules())}
        super().train(mode)
        for part, training in modes.items():
            part.training = training
        for layer in self._frozen_norms:
            layer.eval()
        return self

    def ensure_training(self, modules: list[nn.Module]) -> None:
        """Undo any `model.eval()` in the user's loop. `modules` lists all of this module's submodules."""
        if [module.training for module in modules] != self._modes_in_training:
            self.train()
            self._modes_in_training = [module.training for module in modules]


def _frozen_norms(model: nn.Module) -> list[nn.Module]:
    """Return the layers with running statistics that were left in eval mode on purpose.

    Such a layer is under a parent in train mode, by itself or within a part that has no trainable weights. Eval mode
    alone shows no purpose: `from_pretrained` leaves a whole model in it, and peft wraps that model as it is.
    """
    parts = [part for parent in model.modules() if parent.training for part in parent.children() if not part.training]
    found = []
    for part in parts:
        layers = [part] if any(weight.requires_grad for weight in part.parameters()) else part.modules()
        found += [layer for layer in layers if getattr(layer, "track_running_stats", False) and not layer.training]
    return found
