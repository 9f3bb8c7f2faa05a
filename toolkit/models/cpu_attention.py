"""Attention over sequences that are laid end to end, for a CPU, where PyTorch has no variable-length kernel.

It is one custom op, so compiled code calls it whatever the lengths are. Sequences of about one length are stacked, and
a block of queries at a time goes through two batched products. The backward pass computes each block again, so memory
is linear in the length.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.base import private
from toolkit.precision import HALF

BLOCK = 64  # queries in a block
MOST_SCORES = 2**20  # in a block of a stack, so that they stay in the cache
Index = tuple[slice, slice]  # into the first two dimensions of a stack


class _Stack(NamedTuple):
    """Sequences that are padded to one length, longest first. The tensors are [sequences, key heads, length]."""

    rows: Tensor  # indices into [tokens * key heads]. Padding repeats its sequence's last token.
    is_real: Tensor
    lengths: list[int]

    def take(self, tokens: Tensor, group: int = 1) -> Tensor:
        """Turn [tokens, heads, size] into [sequences * key heads, length, group, size]."""
        taken = tokens.view(-1, group * tokens.shape[2]).index_select(0, self.rows.flatten())
        return taken.view(-1, self.rows.shape[2], group, tokens.shape[2])

    def put(self, values: Tensor, tokens: Tensor) -> None:
        """Do the reverse of `take`. `tokens` has a spare token at its end, which receives the padding."""
        flat = tokens.view(-1, values.numel() // self.rows.numel())
        rows = self.rows.where(self.is_real, len(flat) - 1).flatten()
        flat.index_copy_(0, rows, values.to(flat.dtype).view(len(rows), -1))


@lru_cache(maxsize=4)  # Every layer has the same sequences.
def _stacks(bounds: tuple[int, ...], heads: int, key_heads: int) -> list[_Stack]:
    """Stack the sequences that are over half as long as the stack's first one."""
    spans = sorted(pairwise(bounds), key=lambda span: span[0] - span[1])
    stacks = []
    while spans:
        length = math.ceil((spans[0][1] - spans[0][0]) / 16) * 16  # Each new shape costs a new kernel.
        most = max(1, MOST_SCORES // (heads * min(length, BLOCK) * length))
        lengths = [end - start for start, end in spans[:most] if 2 * (end - start) > length or length == 16]
        starts, ends = torch.tensor(spans[: len(lengths)]).T[:, :, None, None]
        tokens = starts + torch.arange(length)
        rows = tokens.minimum(ends - 1) * key_heads + torch.arange(key_heads)[:, None]
        stacks.append(_Stack(rows, (tokens < ends).expand_as(rows), lengths))
        spans = spans[len(lengths) :]
    return stacks


def _blocks(
    stack: _Stack, query: Tensor, key: Tensor, before: int, after: int, scale: float
) -> Iterator[tuple[Index, Index, Tensor]]:
    """Yield the index of each block's queries, that of the keys that they can see, and the attention weights.

    The weights are [sequences * key heads, queries * group, keys], for the sequences that reach into the block.
    """
    length = query.shape[1]
    lowest = torch.finfo(query.dtype).min / 2
    shifts = query.new_zeros(*query.shape[:3], 1)
    if query.dtype in HALF:
        # The softmax ignores a shift. Shifting each query's own score to zero, inside the product, keeps the scores
        # that matter small, so that they are rounded finely.
        shifts = torch.linalg.vecdot(query, key[:, :, None]).detach()[..., None] * scale
    for start in range(0, length, BLOCK):
        end = min(length, start + BLOCK)
        first = 0 if before < 0 else max(0, start - before)
        last = length if after < 0 else min(length, end + after)
        active = slice(stack.rows.shape[1] * sum(own > start for own in stack.lengths))
        hidden = query.new_full((end - start, last - first), lowest)
        mask = hidden.triu(start - first + after + 1 if after >= 0 else length)
        if before >= 0:
            mask += hidden.tril(start - first - before - 1)
        if after:  # A causal token never sees the padding, which comes last.
            mask = mask.where(stack.is_real.flatten(0, 1)[active, None, first:last], lowest)
        scores = (mask.unsqueeze(-2) - shifts[active, start:end]).flatten(1, 2)
        scores.baddbmm_(query[active, start:end].flatten(1, 2), key[active, first:last].mT, alpha=scale)
        yield (active, slice(start, end)), (active, slice(first, last)), scores.softmax(2)


def _product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=scale)


def _noise(weights: Tensor, dropout: float, generator: torch.Generator) -> Tensor:
    """Return 1 for each weight that is kept, and otherwise 0. `bernoulli_` takes over twice as long."""
    return torch.rand(weights.shape, generator=generator, dtype=torch.float32).ge_(dropout).to(weights.dtype)


def attend(parts: list[Tensor], bounds: Tensor, band: tuple[int, int], scale: float, *, dropout_p: float) -> Tensor:
    """Attend over queries, keys and values of [tokens, heads, size]. The keys and values may have fewer heads.

    `bounds` has each sequence's start, and the end of the last. `band` is how many earlier and later tokens of its
    sequence a token sees, where -1 means all.
    """
    seed = torch.randint(2**31, ()) if dropout_p else torch.zeros((), dtype=torch.long)
    return _attention(*(part.contiguous() for part in parts), bounds, seed, *band, scale, dropout_p)


@torch.library.custom_op("toolkit::attention", mutates_args=())
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    seed: Tensor,
    before: int,
    after: int,
    scale: float,
    dropout: float,
) -> Tensor:
    group = query.shape[1] // key.shape[1]
    generator = torch.Generator().manual_seed(int(seed))
    output = query.new_empty(len(query) + 1, query.shape[1], value.shape[2])
    for stack in _stacks(tuple(bounds.tolist()), query.shape[1], key.shape[1]):
        queries, keys, values = stack.take(query, group), stack.take(key)[:, :, 0], stack.take(value)[:, :, 0]
        outputs = queries.new_empty(*queries.shape[:3], value.shape[2])
        for rows, seen, weights in _blocks(stack, queries, keys, before, after, scale):
            if dropout:
                weights *= _noise(weights, dropout, generator)
            outputs[rows] = _product(weights, values[seen], 1 / (1 - dropout)).unflatten(1, (-1, group))
        stack.put(outputs, output)
    return output[:-1]


def _gradients(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    seed: Tensor,
    before: int,
    after: int,
    scale: float,
    dropout: float,
) -> list[Tensor]:
    group = query.shape[1] // key.shape[1]
    generator = torch.Generator().manual_seed(int(seed))
    wide = torch.promote_types(query.dtype, torch.float32)
    results = [part.new_empty(len(part) + 1, *part.shape[1:]) for part in (query, key, value)]
    for stack in _stacks(tuple(bounds.tolist()), query.shape[1], key.shape[1]):
        queries, keys, values = stack.take(query, group), stack.take(key)[:, :, 0], stack.take(value)[:, :, 0]
        upstreams = stack.take(upstream, group).mul_(stack.is_real.flatten(0, 1)[:, :, None, None])
        query_grad = torch.empty_like(queries)
        key_grad, value_grad = (torch.zeros_like(part, dtype=wide) for part in (keys, values))
        for rows, seen, weights in _blocks(stack, queries, keys, before, after, scale):
            output_grad = upstreams[rows].flatten(1, 2)
            weight_grad = _product(output_grad, values[seen].mT, 1 / (1 - dropout))
            kept = weights
            if dropout:
                noise = _noise(weights, dropout, generator)
                weight_grad *= noise
                kept = noise * weights
            score_grad = private.softmax_backward(weight_grad, weights, 2, weights.dtype)
            query_grad[rows] = _product(score_grad, keys[seen], scale).unflatten(1, (-1, group))
            key_grad[seen] += _product(score_grad.mT, queries[rows].flatten(1, 2), scale)
            value_grad[seen] += _product(kept.mT, output_grad, 1 / (1 - dropout))
        for gradient, result in zip((query_grad, key_grad, value_grad), results, strict=True):
            stack.put(gradient, result)
    return [result[:-1] for result in results]


_gradients_op = torch.library.custom_op("toolkit::attention_backward", _gradients, mutates_args=())


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    gradients: Any = _gradients if torch.is_grad_enabled() else _gradients_op  # for a second derivative
    return *gradients(upstream.contiguous(), *ctx.saved_tensors, *ctx.options), *[None] * 6


_attention.register_autograd(_backward, setup_context=_save)
_attention.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]))
_gradients_op.register_fake(lambda upstream, *inputs: [torch.empty_like(part) for part in inputs[:3]])
