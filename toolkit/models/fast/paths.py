"""The fast paths that one model takes. Each is tried against the plain computation first, and falls back with a note.

`run/prepared.py` switches them on, unless `--no-fast-paths` is given.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from toolkit.base.tensors import on_host
from toolkit.models.cross_entropy import Scored, score_logits
from toolkit.models.fast.head import FusedLoss
from toolkit.models.fast.padding import Unpadding


@dataclass
class FastPaths:
    """With no model, they are all off: nothing is tried, and every method computes the plain way."""

    model: nn.Module | None = None
    fused_loss: FusedLoss | None = None
    unpadding: Unpadding | None = None
    ready_mask: bool = False  # whether an encoder-decoder takes its mask in the shape that sdpa does

    def of(self, model: nn.Module) -> "FastPaths":
        """These, if they are that model's. Another, such as a teacher, has none."""
        return self if model is self.model else FastPaths()

    def try_fused_loss(self, call: Callable[[Any, Tensor], Any]) -> None:
        """`call(model, ids)` runs the model."""
        if self.model is not None:
            self.fused_loss = FusedLoss.if_exact(self.model, call)

    def try_unpadding(self, **options: Any) -> None:
        if self.model is not None:
            self.unpadding = Unpadding.if_exact(self.model, **options)

    def in_training(self) -> AbstractContextManager[None]:
        """Around a step's forward and backward passes."""
        return nullcontext() if self.unpadding is None else self.unpadding.in_use()

    def unpadding_now(self) -> Unpadding | None:
        return self.unpadding if self.unpadding is not None and self.unpadding.applies() else None

    def call_encoder(self, model: nn.Module, **inputs: Tensor) -> Any:
        """`model(**inputs)`, for a batch that is padded on the right and has an `attention_mask`."""
        unpadding = self.unpadding_now()
        if unpadding is None:
            return model(**inputs)
        return unpadding.call(on_host(inputs["attention_mask"]).bool(), **inputs)

    def score_targets(
        self, run_model: Callable[[], Any], targets: Tensor, *, accuracy: bool = False, temperature: float = 1.0
    ) -> Scored:
        """`run_model()` gives logits for each of `targets`, [batch, length]. A fused loss leaves those empty."""
        if self.fused_loss is None or not self.fused_loss.applies():
            return score_logits(run_model(), targets, accuracy=accuracy, temperature=temperature)
        return self.fused_loss.score(run_model, targets, accuracy=accuracy, temperature=temperature)

    def lazy_logits(self, run_model: Callable[[], Any]) -> "LazyLogits":
        if self.fused_loss is None or not self.fused_loss.applies():
            return LazyLogits.of(run_model())
        output, hidden = self.fused_loss.hidden_states(run_model)
        return LazyLogits(output, hidden, self.fused_loss.projection(hidden.dtype), len(self.fused_loss.layer.weight))


class LazyLogits(NamedTuple):
    """`project` turns any of `rows`, one for each position of the batch, into fp32 logits over the vocabulary."""

    output: Any  # the model's
    rows: Tensor
    project: Callable[[Tensor], Tensor]
    vocabulary: int

    @staticmethod
    def of(output: Any) -> "LazyLogits":
        """From logits that have been made already."""
        logits = getattr(output, "logits", output)
        return LazyLogits(output, logits.flatten(0, 1), Tensor.float, logits.shape[-1])
