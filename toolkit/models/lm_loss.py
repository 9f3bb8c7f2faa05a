"""The cross-entropy of a language model's targets, from its logits or fused with its output layer.

For the fused loss, the model is called as usual, but its output layer only hands over its input. That layer and the
cross-entropy are then computed together, at the positions that have a target, one block of the vocabulary at a time.
Each block takes one softmax, which is a fused kernel even uncompiled, and only that is kept for the backward pass.
Cutting the vocabulary, and not the tokens, writes each row of the weight's gradient only once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from toolkit.base.errors import ToolkitError
from toolkit.base.private import FORWARD_HOOKS
from toolkit.base.tensors import is_sharded, on_host, to_device
from toolkit.base.wrappers import shards_of
from toolkit.data.padding import IGNORED
from toolkit.models.blocks import output_layer, patch_forward
from toolkit.models.trial import Hooks
from toolkit.precision import HALF, full_precision

# The logits in one block, and the most that are kept for the backward pass. The rest are computed again.
CPU_BLOCK = 2**23
CPU_HALF_BLOCK = 2**20  # In half precision, a block is copied to fp32 and back, so it has to fit in the cache.
CPU_KEPT = 2**28
GPU_BLOCK = 2**27
GPU_KEPT = 2**30
ALIGNMENT = 256
FP16_UNIT = 2.0**14  # Probabilities are kept times this, since fp16 would lose the small ones.


class Scored(NamedTuple):
    """The cross-entropy of a batch's targets."""

    output: Any  # the model's output, whose logits a fused loss leaves empty
    sums: Tensor  # [batch]: each row's summed loss
    counts: Tensor  # [batch]: each row's number of targets
    correct: Tensor | None  # [batch]: how many of the targets were the likeliest token, if that was asked for
    losses: Tensor  # [batch, length]: each target's loss, with 0 where there is no target


def score_logits(output: Any, targets: Tensor, *, accuracy: bool = False, temperature: float = 1.0) -> Scored:
    """Score `targets`, [batch, length], which are already shifted. `output` is the logits, or has them."""
    logits = getattr(output, "logits", output)
    correct = (logits.argmax(-1) == targets).sum(1) if accuracy else None
    logits = logits.float() if temperature == 1 else logits.float() / temperature
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="none")
    losses = losses.view_as(targets)
    return Scored(output, losses.sum(1), (targets != IGNORED).sum(1), correct, losses)


def target_indices(targets: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Return the index and the id of each target in the flattened batch. Both are found on the host."""
    labels = on_host(targets).flatten()
    places = (labels != IGNORED).nonzero()[:, 0]
    wanted = labels[places]
    unknown = wanted[(wanted < 0) | (wanted >= vocabulary)]
    if len(unknown):
        raise ToolkitError(f"A label is {int(unknown[0])}, but the model has {vocabulary:,} tokens.")
    places, wanted = to_device(torch.stack([places, wanted]), targets.device)
    return places, wanted


def scatter_to_targets(values: Tensor, places: Tensor, targets: Tensor) -> Tensor:
    """Return a tensor in the shape of `targets`, with `values` at the flat indices `places` and zeros elsewhere."""
    return values.new_zeros(targets.numel()).index_copy(0, places, values).view(targets.shape)


class LazyLogits(NamedTuple):
    """Logits that are computed a few rows at a time. `project(rows[indices])` gives them in fp32."""

    output: Any  # the model's output
    rows: Tensor  # one for each position of the flattened batch
    project: Callable[[Tensor], Tensor]
    vocabulary: int

    @staticmethod
    def of(output: Any) -> "LazyLogits":
        """Wrap logits that have been computed already."""
        logits = getattr(output, "logits", output)
        return LazyLogits(output, logits.flatten(0, 1), Tensor.float, logits.shape[-1])


class FusedLoss:
    """Scores targets without the model's logits. `fast_paths.py` finds out whether a model allows that."""

    def __init__(self, model: nn.Module, layer: nn.Linear, transform: "LogitTransform") -> None:
        self.model = model
        self.layer = layer
        self.blockwise = BlockwiseLoss(transform)
        self._hooks = hooks_around(model, layer)

    def applies(self) -> bool:
        """Return False if the output layer was replaced, or a user's hook on it or around it expects the logits."""
        return not self._hooks and plain_output_layer(self.model) is self.layer

    def score(self, run_model: Callable[[], Any], targets: Tensor, *, accuracy: bool, temperature: float) -> Scored:
        """Return the same as `score_logits(run_model(), targets)`."""
        places, wanted = target_indices(targets, len(self.layer.weight))
        output, hidden = self._hidden_states(run_model)
        hidden = hidden.index_select(0, places)
        blockwise = self.blockwise
        if temperature != 1:
            blockwise = BlockwiseLoss(blockwise.transform.divided_by(temperature))
        losses, guesses = blockwise(hidden, self.layer.weight, self.layer.bias, wanted, guess=accuracy)
        losses = scatter_to_targets(losses, places, targets)
        correct = None if guesses is None else scatter_to_targets(guesses == wanted, places, targets).sum(1)
        return Scored(output, losses.sum(1), (targets != IGNORED).sum(1), correct, losses)

    def lazy_logits(self, run_model: Callable[[], Any]) -> LazyLogits:
        output, hidden = self._hidden_states(run_model)
        must_copy = shards_of(self.model) is not None  # gathered weights are freed when the model's pass ends
        weight = self.layer.weight.to(hidden.dtype, copy=must_copy)
        bias = None if self.layer.bias is None else self.layer.bias.to(hidden.dtype, copy=must_copy)
        transform = self.blockwise.transform
        return LazyLogits(output, hidden, lambda rows: transform(F.linear(rows, weight, bias)), len(weight))

    def _hidden_states(self, run_model: Callable[[], Any]) -> tuple[Any, Tensor]:
        """Return the model's output without logits, and the output layer's input, [batch * length, width]."""
        with intercepted(self.layer) as inputs:
            output = run_model()
        return output, inputs[0].flatten(0, 1)


def plain_output_layer(model: Any) -> nn.Linear | None:
    """Return the output layer, unless an adapter, quantisation or a hook affects its result."""
    layer = output_layer(model)
    if type(layer) is not nn.Linear or not (type(layer.weight) is nn.Parameter or is_sharded(layer.weight)):
        return None
    return None if any(vars(layer)[kind] for kind in FORWARD_HOOKS) or "forward" in vars(layer) else layer


def hooks_around(model: nn.Module, layer: nn.Linear) -> Hooks:
    """Return the user's hooks on the layer, and on the modules that contain it."""
    return Hooks(part for part in model.modules() if layer in part.modules())


@contextmanager
def intercepted(layer: nn.Linear, result: Tensor | None = None) -> Iterator[list[Tensor]]:
    """Make the layer return `result`, or no logits. Yield its inputs, in the dtype that it would have computed in."""
    inputs = []

    def forward(hidden: Tensor) -> Tensor:
        device = hidden.device.type
        inputs.append(hidden.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else hidden)
        return hidden.new_empty(len(hidden), 0, len(layer.weight)) if result is None else result.clone()

    with patch_forward({layer: forward}):
        yield inputs


class LogitTransform(NamedTuple):
    """A model turns its output layer's result x into `cap * tanh(scale * x / cap)`, or `scale * x` without a cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh_() * self.cap

    def divided_by(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, None if self.cap is None else self.cap / temperature)

    def cap_derivative(self, shaped: Tensor) -> Tensor | float:
        return 1.0 if self.cap is None else 1 - (shaped / self.cap).square()


class _Softmax(nn.Module):
    def forward(self, logits: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor, Tensor]:
        """Return each token's largest logit in the block, its sum of exp(logit - largest), and that sum's gradient.

        The gradient is that of the sum's logarithm, which without a cap is the softmax. It has the dtype of `logits`.
        """
        shaped = transform(logits)
        slopes = shaped.softmax(1)
        sums = 1 / slopes.amax(1)
        if transform.cap is not None:
            slopes *= transform.cap_derivative(shaped)
        if logits.dtype == torch.float16:
            slopes *= FP16_UNIT
        return shaped.amax(1), sums, slopes.to(logits.dtype)


class BlockwiseLoss(nn.Module):
    """A linear layer and its cross-entropy. The pass over a block is a submodule, so that it can be compiled."""

    def __init__(self, transform: LogitTransform) -> None:
        super().__init__()
        self.transform = transform
        self.softmax = _Softmax()

    def forward(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *, guess: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Return each token's loss in fp32 and, if `guess` is set, its likeliest id.

        `hidden` is [tokens, width], `weight` [vocabulary, width] and `targets` [tokens]. The matrix products are
        computed in the dtype of `hidden`.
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
        cpu_block = CPU_HALF_BLOCK if hidden.dtype in HALF else CPU_BLOCK
        size, most_kept = (cpu_block, CPU_KEPT) if hidden.is_cpu else (GPU_BLOCK, GPU_KEPT)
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
            *normaliser, slopes = loss.softmax(logits, loss.transform)
            normalisers.append(normaliser)
            if guess:
                guesses.append(logits.argmax(1) + block.start)
            if keeps and block.stop * len(hidden) <= most_kept:
                kept.append(slopes)
        block_largest, block_sums = (torch.stack(column) for column in zip(*normalisers, strict=True))
        largest = block_largest.amax(0)
        block_sums = block_sums * (block_largest - largest).exp()
        sums = block_sums.sum(0)
        target_logits = loss.transform(target_logits[:, 0])
        losses = largest - target_logits + sums.log()
        at_target = torch.expm1(-losses) * loss.transform.cap_derivative(target_logits)  # its probability, less 1
        ctx.blocks = blocks
        ctx.loss = loss
        shares = block_sums / sums  # [blocks, tokens]: the probability of each whole block
        ctx.save_for_backward(hidden, weight, bias, targets, shares, at_target, *kept)
        return losses, torch.stack(guesses).gather(0, block_largest.argmax(0)[None])[0] if guess else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, shares, at_target, *kept = ctx.saved_tensors
        upstream = upstream * ctx.loss.transform.scale
        at_target = (upstream * at_target).to(hidden.dtype)[:, None]
        hidden_grad = torch.zeros_like(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32))
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        with full_precision():
            for number, block in enumerate(ctx.blocks):
                if number < len(kept):
                    slopes = kept[number]
                else:
                    slopes = ctx.loss.softmax(_logits(hidden, weight, bias, block), ctx.loss.transform)[2]
                factor = (upstream * shares[number])[:, None]
                factor = factor / FP16_UNIT if slopes.dtype == torch.float16 else factor.to(slopes.dtype)
                gradient = (slopes * factor).to(slopes.dtype)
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
    """Return each target's nearest column in the block, and whether it is in the block. Both are [tokens, 1]."""
    columns = targets[:, None] - block.start
    nearest = columns.clamp(0, logits.shape[1] - 1)
    return nearest, nearest == columns
