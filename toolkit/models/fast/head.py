"""Scoring a language model's targets without its logits, where a trial shows that the result is the same.

The model is called as usual, but its output layer only hands over its input. That layer and the cross-entropy are then
computed together, at the positions that have a target, a block of the vocabulary at a time. Only the logits are kept,
in the dtype of their product, and each direction makes one pass over a block, which compiles to one kernel. Cutting
the vocabulary, and not the tokens, also writes each row of the weight's gradient only once.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from toolkit.base.console import note
from toolkit.base.private import FORWARD_HOOKS
from toolkit.base.tensors import is_sharded
from toolkit.base.wrappers import in_pass, shards_of, unwrap
from toolkit.data.padding import IGNORED
from toolkit.models.blocks import output_layer
from toolkit.models.cross_entropy import Scored, at_places, target_places
from toolkit.models.patching import forward_replaced, is_compiled
from toolkit.models.trial import TRIAL_ERRORS, Hooks, set_training, trial
from toolkit.precision import full_precision

# In logits, by device. Blocks past the kept ones are computed again in the backward pass, which costs a third more.
CPU_BLOCK = 2**22
CPU_KEPT = 2**28
GPU_BLOCK = 2**27
GPU_KEPT = 2**30
ALIGNMENT = 256
SMALL = 2.0**-12
LARGE = 2.0**20  # logits that no cap bends, and that every cap does


class Shaping(NamedTuple):
    """What a model does to its output layer's result: cap * tanh(scale * x / cap), or without a cap scale * x."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh_() * self.cap

    def over(self, temperature: float) -> "Shaping":
        return Shaping(self.scale / temperature, None if self.cap is None else self.cap / temperature)

    def cap_derivative(self, shaped: Tensor) -> Tensor | float:
        return 1.0 if self.cap is None else 1 - (shaped / self.cap).square()


class _Normaliser(nn.Module):
    def forward(self, logits: Tensor, shaping: Shaping) -> tuple[Tensor, Tensor]:
        """Each token's largest logit in the block, and its sum of exp(logit - largest)."""
        shaped = shaping(logits)
        largest = shaped.amax(1)
        return largest, (shaped - largest[:, None]).exp_().sum(1)


class _Gradient(nn.Module):
    def forward(self, logits: Tensor, shaping: Shaping, largest: Tensor, factor: Tensor) -> Tensor:
        """Of every logit but the target's. It is rounded only when an fp16 scaler's factor is in it."""
        shaped = shaping(logits)
        gradient = (shaped - largest[:, None]).exp_().mul_(factor[:, None])
        if shaping.cap is not None:
            gradient *= shaping.cap_derivative(shaped)
        return gradient.to(logits.dtype)


class BlockwiseLoss(nn.Module):
    """Its children are the two passes over a block, and are compiled as a model's blocks are."""

    def __init__(self, shaping: Shaping) -> None:
        super().__init__()
        self.shaping = shaping
        self.normaliser = _Normaliser()
        self.gradient = _Gradient()

    def forward(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *, guess: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Each token's loss in fp32 and, if `guess`, its likeliest id. Products are made in the dtype of `hidden`.

        `hidden` is [tokens, width], `weight` [vocabulary, width] and `targets` [tokens].
        """
        with full_precision():
            return _CrossEntropy.apply(hidden, weight, bias, targets, self, torch.is_grad_enabled(), guess)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        loss: BlockwiseLoss,
        keeps: bool,
        guess: bool,
    ) -> tuple[Tensor, Tensor | None]:
        size, most_kept = (CPU_BLOCK, CPU_KEPT) if hidden.is_cpu else (GPU_BLOCK, GPU_KEPT)
        width = max(1, size // max(1, len(hidden)) // ALIGNMENT) * ALIGNMENT
        blocks = [slice(start, start + width) for start in range(0, len(weight), width)]
        target_logits = hidden.new_zeros(len(hidden), 1)
        normalisers = []
        guesses = []
        kept = []
        for block in blocks:
            logits = _logits(hidden, weight, bias, block)
            columns, inside = _target_columns(targets, block, logits)
            target_logits = logits.gather(1, columns).where(inside, target_logits)
            normalisers.append(loss.normaliser(logits, loss.shaping))
            if guess:
                guesses.append(logits.argmax(1) + block.start)
            if keeps and block.stop * len(hidden) <= most_kept:
                kept.append(logits)
        block_largest, block_sums = (torch.stack(column) for column in zip(*normalisers, strict=True))
        largest = block_largest.amax(0)
        sums = (block_sums * (block_largest - largest).exp()).sum(0)
        target_logits = loss.shaping(target_logits[:, 0])
        losses = largest - target_logits + sums.log()
        at_target = torch.expm1(-losses) * loss.shaping.cap_derivative(target_logits)  # its probability, less 1
        ctx.blocks = blocks
        ctx.loss = loss
        ctx.save_for_backward(hidden, weight, bias, targets, largest, sums, at_target, *kept)
        return losses, torch.stack(guesses).gather(0, block_largest.argmax(0)[None])[0] if guess else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, largest, sums, at_target, *kept = ctx.saved_tensors
        upstream = upstream * ctx.loss.shaping.scale
        factor = upstream / sums
        at_target = (upstream * at_target).to(hidden.dtype)[:, None]
        hidden_grad = torch.zeros_like(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32))
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        with full_precision():
            for number, block in enumerate(ctx.blocks):
                logits = kept[number] if number < len(kept) else _logits(hidden, weight, bias, block)
                gradient = ctx.loss.gradient(logits, ctx.loss.shaping, largest, factor)
                columns, inside = _target_columns(targets, block, gradient)
                gradient.scatter_(1, columns, at_target.where(inside, gradient.gather(1, columns)))
                hidden_grad += gradient @ weight[block].to(hidden.dtype)
                if weight_grad is not None:
                    weight_grad[block] = gradient.T @ hidden
                if bias_grad is not None:
                    bias_grad[block] = gradient.sum(0, dtype=bias_grad.dtype)
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, None, None, None, None


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, block: slice) -> Tensor:
    offset = None if bias is None else bias[block].to(hidden.dtype)
    return F.linear(hidden, weight[block].to(hidden.dtype), offset)


def _target_columns(targets: Tensor, block: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's column in the block, or the nearest, and whether it is in the block at all. Both [tokens, 1]."""
    columns = targets[:, None] - block.start
    nearest = columns.clamp(0, logits.shape[1] - 1)
    return nearest, nearest == columns


class FusedLoss:
    def __init__(self, model: nn.Module, layer: nn.Linear, shaping: Shaping) -> None:
        self.model = model
        self.layer = layer
        self.blockwise = BlockwiseLoss(shaping)
        self._hooks = _hooks_around(model, layer)

    @staticmethod
    def if_exact(model: nn.Module, call: Callable[[Any, Tensor], Any]) -> "FusedLoss | None":
        """Find out whether the loss can do without this model's logits. `call(model, ids)` runs it."""
        layer = _plain_layer(model)
        if is_compiled(model):
            why = "it has been compiled already"
        elif layer is None or _hooks_around(model, layer):
            why = "its get_output_embeddings() gives no plain Linear layer, or a hook reads the logits"
        else:
            why = "its logits are more than a scaled or capped result of its output layer"
            with trial(model) as (_, ids):
                find_shaping = partial(in_pass, model, partial(_shaping, layer, partial(call, model, ids), ids))
                in_evaluation = find_shaping()
                set_training(model)
                in_training = find_shaping()
            if in_training is not None and in_training == in_evaluation:
                return FusedLoss(model, layer, in_training)
        note(f"the loss uses all the logits of {type(unwrap(model)).__name__}, which is slower, because {why}.")
        return None

    def applies(self) -> bool:
        """The loop may have added a hook, or replaced the layer."""
        return not self._hooks and _plain_layer(self.model) is self.layer

    def score(self, run_model: Callable[[], Any], targets: Tensor, *, accuracy: bool, temperature: float) -> Scored:
        layer = self.layer
        places, wanted = target_places(targets, len(layer.weight))
        output, hidden = self.hidden_states(run_model)
        hidden = hidden.index_select(0, places)
        blockwise = self.blockwise if temperature == 1 else BlockwiseLoss(self.blockwise.shaping.over(temperature))
        losses, guesses = blockwise(hidden, layer.weight, layer.bias, wanted, guess=accuracy)
        losses = at_places(losses, places, targets)
        correct = None if guesses is None else at_places(guesses == wanted, places, targets).sum(1)
        return Scored(output, losses.sum(1), (targets != IGNORED).sum(1), correct, losses)

    def hidden_states(self, run_model: Callable[[], Any]) -> tuple[Any, Tensor]:
        """The model's output, without logits, and what they would be made from: [batch * length, width]."""
        with _intercepted(self.layer) as inputs:
            output = run_model()
        return output, inputs[0].flatten(0, 1)

    def projection(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """From hidden states of that dtype to fp32 logits. It outlasts the pass of a sharded model."""
        is_passing = shards_of(self.model) is not None
        weight = self.layer.weight.to(dtype, copy=is_passing)
        bias = None if self.layer.bias is None else self.layer.bias.to(dtype, copy=is_passing)
        return lambda hidden: self.blockwise.shaping(F.linear(hidden, weight, bias))


def _plain_layer(model: Any) -> nn.Linear | None:
    """The output layer, unless an adapter, quantisation or a hook has a say in its result."""
    layer = output_layer(model)
    if type(layer) is not nn.Linear or not (type(layer.weight) is nn.Parameter or is_sharded(layer.weight)):
        return None
    return None if any(vars(layer)[kind] for kind in FORWARD_HOOKS) or "forward" in vars(layer) else layer


def _hooks_around(model: nn.Module, layer: nn.Linear) -> Hooks:
    """On the layer, and on the modules that it is a part of."""
    path = next(name for name, part in model.named_modules() if part is layer).split(".")
    return Hooks(model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1))


@contextmanager
def _intercepted(layer: nn.Linear, result: Tensor | None = None) -> Iterator[list[Tensor]]:
    """Yields the layer's inputs, in the dtype that it would have multiplied in. It returns `result`, or no logits."""
    inputs = []

    def forward(hidden: Tensor) -> Tensor:
        device = hidden.device.type
        inputs.append(hidden.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else hidden)
        return hidden.new_empty(len(hidden), 0, len(layer.weight)) if result is None else result.clone()

    with forward_replaced({layer: forward}):
        yield inputs


def _shaping(layer: nn.Linear, call: Callable[[], Any], ids: Tensor) -> Shaping | None:
    """Have the output layer return known numbers, and see what the model makes of them."""
    given = torch.linspace(-40, 40, len(layer.weight), device=ids.device).repeat(1, 3, 1)
    given[0, 0] = SMALL
    given[0, 1] = LARGE
    try:
        with torch.enable_grad(), _intercepted(layer, given) as inputs:
            logits = call().logits
        with torch.no_grad(), _intercepted(layer):
            call()
    except TRIAL_ERRORS:  # it needs its logits, or their shape
        return None
    once_per_position = [hidden.shape[:-1] for hidden in inputs] == [ids.shape]
    # Logits that need a gradient have met a weight after the layer, which may do nothing now but will be trained.
    if not once_per_position or logits.shape != given.shape or logits.requires_grad or is_sharded(layer.weight):
        return None
    scale = logits[0, 0, 0].item() / SMALL
    most = logits[0, 1, 0].item()
    shaping = Shaping(scale, None if math.isclose(most, scale * LARGE, rel_tol=1e-5) else most)
    return shaping if torch.allclose(shaping(given), logits.float(), rtol=1e-5, atol=1e-7) else None
