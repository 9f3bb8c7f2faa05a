"""An output layer and its cross-entropy in one, a block of the vocabulary at a time.

The plain computation passes over four arrays of [tokens, vocabulary]. Here a block is done with while it is still in
the cache. Cutting the vocabulary, and not the tokens, also writes each row of the weight's gradient only once.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from toolkit.precision import full_precision

# In logits, by device. Blocks past the kept ones are computed again in the backward pass, which costs a third more.
CPU_BLOCK, CPU_KEPT = 2**22, 2**28
GPU_BLOCK, GPU_KEPT = 2**27, 2**30
ALIGNMENT = 256


class Shaping(NamedTuple):
    """What a model does to its output layer's result: cap * tanh(scale * x / cap), or without a cap scale * x."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh_().mul_(self.cap)


def cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, shaping: Shaping, *, guess: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Each token's loss in fp32 and, if `guess`, its likeliest id. Products are made in the dtype of `hidden`.

    `hidden` is [tokens, width], `weight` [vocabulary, width] and `targets` [tokens].
    """
    keeps = torch.is_grad_enabled() and shaping.cap is None  # a cap's slope needs the logits, which are not kept
    with full_precision():
        return _CrossEntropy.apply(hidden, weight, bias, targets, shaping, keeps, guess)


class _CrossEntropy(torch.autograd.Function):
    """A softmax over the whole vocabulary is each block's own softmax, times that block's share of the total."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        shaping: Shaping,
        keeps: bool,
        guess: bool,
    ) -> tuple[Tensor, Tensor | None]:
        size, most_kept = (CPU_BLOCK, CPU_KEPT) if hidden.is_cpu else (GPU_BLOCK, GPU_KEPT)
        width = max(1, size // max(1, len(hidden)) // ALIGNMENT) * ALIGNMENT
        blocks = [slice(start, start + width) for start in range(0, len(weight), width)]
        wanted, tops, top_chances, guesses, kept = hidden.new_zeros(len(hidden), dtype=torch.float32), [], [], [], []
        for block in blocks:
            logits = _logits(hidden, weight, bias, block, shaping)
            chances = logits.softmax(1)
            places, inside = _places(targets, block, logits)
            wanted = logits.gather(1, places)[:, 0].where(inside, wanted)
            tops.append(logits.amax(1))
            top_chances.append(chances.amax(1))
            if guess:
                guesses.append(logits.argmax(1) + block.start)
            if keeps and block.stop * len(hidden) <= most_kept:
                kept.append(chances)
        top = torch.stack(tops)
        totals = top - wanted - torch.stack(top_chances).log()  # each block's log-sum-exp, less the target's logit
        losses = totals.logsumexp(0)
        ctx.blocks, ctx.shaping = blocks, shaping
        ctx.save_for_backward(hidden, weight, bias, targets, (totals - losses).exp(), *kept)
        return losses, torch.stack(guesses).gather(0, top.argmax(0)[None])[0] if guess else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, shares, *kept = ctx.saved_tensors
        shaping, upstream = ctx.shaping, upstream * ctx.shaping.scale
        of_hidden = torch.zeros_like(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32))
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        of_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        with full_precision():
            for number, block in enumerate(ctx.blocks):
                if number >= len(kept):
                    logits = _logits(hidden, weight, bias, block, shaping)
                chances = kept[number] if number < len(kept) else logits.softmax(1)
                slopes = chances * (shares[number] * upstream)[:, None]
                places, inside = _places(targets, block, slopes)
                slopes.scatter_add_(1, places, -(upstream * inside)[:, None])
                if shaping.cap is not None:
                    slopes *= 1 - (logits / shaping.cap).square()
                if of_bias is not None:
                    of_bias[block] = slopes.sum(0)
                slopes = slopes.to(hidden.dtype)  # only now, when an fp16 scaler's factor is in them
                of_hidden += slopes @ weight[block].to(hidden.dtype)
                if of_weight is not None:
                    of_weight[block] = slopes.T @ hidden
        return of_hidden.to(hidden.dtype), of_weight, of_bias, None, None, None, None


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, block: slice, shaping: Shaping) -> Tensor:
    offset = None if bias is None else bias[block].to(hidden.dtype)
    return shaping(F.linear(hidden, weight[block].to(hidden.dtype), offset))


def _places(targets: Tensor, block: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's column in the block, [tokens, 1], and whether it is in the block at all."""
    columns = targets - block.start
    nearest = columns.clamp(0, logits.shape[1] - 1)
    return nearest[:, None], nearest == columns
