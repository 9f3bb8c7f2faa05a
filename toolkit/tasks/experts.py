"""The balancing loss of a mixture of experts (Fedus et al., 2021), over the real tokens of the whole batch.

A model's own balancing loss covers one micro-batch and its padding, so it would depend on the layout.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.base.wrappers import in_pass, unwrap
from toolkit.models.trial import precisely, trial


def balancing_weight(model: Any) -> float:
    """Return the weight that a mixture of experts gives its balancing loss, or 0 for any other model."""
    inner = unwrap(model)
    config: Any = getattr(inner, "config", None)
    holders = [config.get_text_config() if hasattr(config, "get_text_config") else config, inner]
    weights = (getattr(holder, name, None) for holder in holders for name in ("router_aux_loss_coef", "aux_loss_coef"))
    return next((weight for weight in weights if weight is not None), 0.0)


def routing(output: Any, real: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Return how often each expert was among the `top_k`, and its summed probability. Both are [batch, experts].

    The sums are over all layers, and over the tokens where `real`, [batch, length], is true.
    """
    assignments = []
    probabilities = []
    for logits in output.router_logits:
        layer = logits.view(*real.shape, -1).softmax(-1, dtype=torch.float32)
        is_chosen = torch.zeros_like(layer).scatter(-1, layer.topk(top_k).indices, 1.0)
        assignments.append(is_chosen.where(real[..., None], 0).sum(1))
        probabilities.append(layer.where(real[..., None], 0).sum(1))
    return torch.stack(assignments).sum(0), torch.stack(probabilities).sum(0)


def balancing_loss(assignments: Tensor, probabilities: Tensor, counts: Tensor) -> Tensor:
    """Return the balancing loss of all these rows together, times each row's count of targets."""
    decisions = probabilities.detach().sum().clamp(min=1)  # This is the number of tokens times the number of layers.
    return assignments.shape[1] * (assignments.sum(0) / decisions * probabilities.sum(0) / decisions).sum() * counts


def experts_per_token(model: nn.Module, forward: Callable[..., Any]) -> int | None:
    """Return the `top_k` with which `balancing_loss` equals the model's own on a trial batch, if there is one."""
    if not balancing_weight(model):
        return None

    def find(tolerance: float) -> int | None:
        output = in_pass(inner, lambda: forward(inner, ids, output_router_logits=True))
        own = getattr(output, "aux_loss", None)
        layers = getattr(output, "router_logits", None) or [None]
        by_token = all(isinstance(logits, Tensor) and logits.shape[:-1].numel() == ids.numel() for logits in layers)
        if not isinstance(own, Tensor) or not by_token:
            return None
        real = torch.ones_like(ids, dtype=torch.bool)

        def gap(top_k: int) -> float:
            return float((balancing_loss(*routing(output, real, top_k), ids.new_ones(1)) / own - 1).abs())

        best = min(range(1, min(layers[0].shape[-1], 64) + 1), key=gap)
        return best if gap(best) < tolerance else None

    with trial(model) as (inner, ids):
        return precisely(inner, find)
