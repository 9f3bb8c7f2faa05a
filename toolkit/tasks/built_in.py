"""What the built-in tasks share: truncating texts, and a loss whose steps a user can replace."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.base.errors import ToolkitError
from toolkit.base.wrappers import unwrap
from toolkit.data.padding import IGNORED, unpadded
from toolkit.data.tokens import pretruncate
from toolkit.loss import Loss, Scores
from toolkit.models.fast_paths import FastPaths
from toolkit.models.lm_loss import Scored
from toolkit.run.objective import Objective, has_users_code

Formula = Callable[..., Any]  # A loss on tensors, which a recipe passes as `loss=`.
CROSS_ENTROPY = "_cross_entropy"  # This term keeps perplexity right under any formula. A run does not report it.
OTHER_INPUTS = {"pixel_values", "pixel_values_videos", "input_features", "input_values", "inputs_embeds"}


def tokenize_within(tokenizer: Any, limit: int, texts: Mapping[str, str], **options: Any) -> tuple[Any, bool]:
    """Return the tokenizer's output for `texts`, which are its arguments by name, and whether they were truncated."""
    options |= {name: pretruncate(text, tokenizer, limit) for name, text in texts.items()}
    inputs = tokenizer(verbose=False, **options)
    if len(inputs["input_ids"]) <= limit:
        return inputs, False
    return tokenizer(truncation=True, max_length=limit, **options), True


class BuiltInObjective(Objective):
    """An objective whose loss is `loss_from_output` of `model_output`. A subclass may call or override either.

    If it overrides neither, nothing needs the model's whole output, and the loss takes the fast paths.
    """

    pads = True

    def __call__(self, model: Any, batch: Any, **options: Any) -> Loss:
        if options or has_users_code(self, "model_output", "loss_from_output"):
            return self.loss_from_output(model, batch, self.model_output(model, batch, **options))
        return self._fast_loss(model, batch, self.fast_paths.of(model))

    def model_output(self, model: Any, batch: Any, **options: Any) -> Any:
        """Return the plain model's output for the batch. `options`, such as `output_hidden_states`, go to the model."""
        return FastPaths().call_encoder(model, **self._inputs(batch), **options)

    def loss_from_output(self, model: Any, batch: Any, output: Any) -> Loss:
        """Return the batch's loss, given what `model_output` returned."""
        raise NotImplementedError

    def _fast_loss(self, model: Any, batch: Any, fast_paths: FastPaths) -> Loss:
        return self.loss_from_output(model, batch, fast_paths.call_encoder(model, **self._inputs(batch)))

    def _inputs(self, batch: Any) -> dict[str, Any]:
        return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}

    def _paths_to_try(self, model: nn.Module) -> FastPaths:
        """Return the fast paths that `check` may switch on. There are none if a subclass reads the whole output."""
        return FastPaths() if has_users_code(self, "model_output", "loss_from_output") else self.fast_paths.of(model)


class LanguageObjective(BuiltInObjective):
    """An objective that predicts tokens. A task defines `_forward` and `_loss`, which serve every path.

    `loss(cross_entropy, is_target)` replaces the formula. Both arguments are [batch, length], and the cross-entropy is
    0 where there is no target. The function returns a `Loss`, or one value for each example.
    """

    _formula: Formula | None = None
    _model_inputs = OTHER_INPUTS  # `check` adds the arguments of the model's `forward`.

    def __init__(self, *, loss: Formula | None = None, group_key: Any = None, whole_groups: bool = False) -> None:
        super().__init__(group_key=group_key, whole_groups=whole_groups)
        self._formula = loss

    def model_output(self, model: Any, batch: Any, **options: Any) -> Any:
        return self._forward(model, batch, FastPaths(), **batch.get("model_inputs", {}), **options)

    def loss_from_output(self, model: Any, batch: Any, output: Any) -> Loss:
        return self._loss(model, batch, FastPaths(), lambda: output)

    def _fast_loss(self, model: Any, batch: Any, fast_paths: FastPaths) -> Loss:
        run_model = partial(self._forward, model, batch, fast_paths, **batch.get("model_inputs", {}))
        return self._loss(model, batch, fast_paths, run_model)

    def _forward(self, model: Any, batch: Any, fast_paths: FastPaths, **options: Any) -> Any:
        """Run the model on the batch."""
        raise NotImplementedError

    def _loss(self, model: Any, batch: Any, fast_paths: FastPaths, run_model: Callable[[], Any]) -> Loss:
        """Return the batch's loss. The model has not run yet, so that the fused loss can intercept its output layer."""
        raise NotImplementedError

    def _token_loss(self, model: Any, scored: Scored, targets: Tensor) -> Loss:
        """Apply the formula to each target's cross-entropy."""
        if self._formula is None:
            return Loss(scored.sums, scored.counts)
        terms = {} if model.training else {CROSS_ENTROPY: scored.sums}
        return with_terms(self._formula(scored.losses, targets != IGNORED), terms, scored.counts)

    def metrics(self, scores: Scores) -> dict[str, float]:
        cross_entropy = scores.terms.get(CROSS_ENTROPY, scores.loss)
        return {"perplexity": math.inf if cross_entropy > 700 else math.exp(cross_entropy)}

    def check(self, model: Any, data: Any) -> None:
        inner = model.get_base_model() if hasattr(model, "get_base_model") else unwrap(model)
        self._model_inputs = OTHER_INPUTS | {*inspect.signature(type(inner).forward).parameters}

    def _fields(self, example: Any, *optional: str) -> dict[str, Tensor]:
        """Return the example's `input_ids` and `optional` fields, unpadded. Refuse any other input of the model."""
        row = unpadded(example, *optional)
        for name in (self._model_inputs & example.keys()) - row.keys() - {"attention_mask"}:
            is_empty = example[name] is None or (name.endswith("type_ids") and not any(example[name]))
            is_handled = has_users_code(self, "collate") and has_users_code(self, "model_output", "__call__")
            if not is_empty and not is_handled:
                raise ToolkitError(
                    f"An example has {name}, which {type(self).__name__} does not pass to the model. Remove the field, "
                    "or pass it on in a subclass's collate and model_output."
                )
        return row


def with_terms(result: Loss | Tensor, terms: Mapping[str, Any], counts: Tensor | None = None) -> Loss:
    """Return a formula's result as a `Loss` that also reports `terms`.

    The terms are averaged over `counts`, or else over the examples, whichever counts the formula has chosen.
    """
    loss = result if isinstance(result, Loss) else Loss(result)
    if counts is not loss.counts:
        terms = {name: (sums, torch.ones_like(sums) if counts is None else counts) for name, sums in terms.items()}
    return loss._replace(terms={**(loss.terms or {}), **terms})
