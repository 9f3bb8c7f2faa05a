"""What the built-in tasks share: cutting texts to a length, and a loss whose steps a subclass can override."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from toolkit.data.tokens import enough_of
from toolkit.loss import Loss
from toolkit.models.fast_paths import FastPaths
from toolkit.run.objective import Objective, has_users_code


def tokenize_within(tokenizer: Any, limit: int, texts: Mapping[str, str], **options: Any) -> tuple[Any, bool]:
    """Return the tokenizer's output for `texts`, which are its arguments by name, and whether they had to be cut."""
    options |= {name: enough_of(text, tokenizer, limit) for name, text in texts.items()}
    inputs = tokenizer(verbose=False, **options)
    is_cut = len(inputs["input_ids"]) > limit
    return tokenizer(truncation=True, max_length=limit, **options) if is_cut else inputs, is_cut


class BuiltInObjective(Objective):
    """Its loss is `loss_from_output` of `model_output`. A subclass may call or override either.

    Otherwise nothing needs the whole output, and the loss takes the fast paths.
    """

    pads = True

    def __call__(self, model: Any, batch: Any, **options: Any) -> Loss:
        if options or has_users_code(self, "model_output", "loss_from_output"):
            return self.loss_from_output(model, batch, self.model_output(model, batch, **options))
        return self._fast_loss(model, batch, self.fast_paths.of(model))

    def model_output(self, model: Any, batch: Any, **options: Any) -> Any:
        """What the plain model returns for the batch. `options`, such as `output_hidden_states`, are passed to it."""
        return model(**self._inputs(batch), **options)

    def loss_from_output(self, model: Any, batch: Any, output: Any) -> Loss:
        raise NotImplementedError

    def _fast_loss(self, model: Any, batch: Any, fast_paths: FastPaths) -> Loss:
        return self.loss_from_output(model, batch, fast_paths.call_encoder(model, **self._inputs(batch)))

    def _inputs(self, batch: Any) -> dict[str, Any]:
        return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}

    def _paths_to_try(self, model: nn.Module) -> FastPaths:
        """For `check`."""
        return FastPaths() if has_users_code(self, "model_output", "loss_from_output") else self.fast_paths.of(model)
