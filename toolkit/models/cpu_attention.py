"""Attention over sequences that are laid end to end, for a CPU, where PyTorch has no variable-length kernel.

It is one custom op, so compiled code calls it whatever the lengths are. Sequences of about one length are stacked, and
a block of queries at a time goes through two batched products. A fixed number of attention weights for each token is
kept for the backward pass, which computes the rest again. So memory is linear in the length.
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

BLOCK_BYTES = 256  # A block has 64 queries in fp32, and 128 in half precision, where each product costs more to set up.
MOST_SCORES = 2**20  # in a block of a stack, so that they stay in the cache
MOST_WIDTHS = 8  # Key counts are rounded up to about this many values, since the kernel cache holds few shapes.
KEPT = 256  # The backward pass reuses this many attention weights for each token and head.


class _Block(NamedTuple):
    """Some queries of the first `rows` of a stack, and the keys that they can see."""

    offset: int  # where the stack begins among the stacked tokens
    rows: int
    length: int
    query_places: slice
    key_places: slice
    band: Tensor  # [queries, 1, keys]: the mask that is added to the scores
    real_keys: Tensor | None  # [rows, 1, 1, keys], or None if no real query can see padding

    def queries(self, stacked: Tensor) -> Tensor:
        """View [stacked tokens, group, size] as [rows, queries * group, size]."""
        return self._stack(stacked)[:, self.query_places].flatten(1, 2)

    def keys(self, stacked: Tensor) -> Tensor:
        return self._stack(stacked)[:, self.key_places, 0]

    def _stack(self, stacked: Tensor) -> Tensor:
        return stacked.narrow(0, self.offset, self.rows * self.length).unflatten(0, (self.rows, self.length))


class _Plan(NamedTuple):
    """Sequences that are padded and stacked, longest first. A stack has a row for each sequence and key head."""

    sources: Tensor  # each stacked token's index in [tokens * key heads]. Padding repeats its sequence's last token.
    places: Tensor  # [tokens, key heads]: the reverse of that
    padding: Tensor  # the stacked tokens that are padding
    blocks: list[_Block]

    def stack(self, tokens: Tensor) -> Tensor:
        """Turn [tokens, heads, size] into [stacked tokens, group, size]. A group of heads shares one key head."""
        return tokens.reshape(self.places.numel(), -1, tokens.shape[2]).index_select(0, self.sources)

    def unstack(self, stacked: Tensor) -> Tensor:
        return stacked.index_select(0, self.places.flatten()).view(len(self.places), -1, stacked.shape[2])


@lru_cache(maxsize=4)  # Every layer has the same sequences.
def _plan(bounds: tuple[int, ...], heads: int, key_heads: int, band: tuple[int, int], dtype: torch.dtype) -> _Plan:
    """Stack the sequences that are over half as long as the stack's first one."""
    spans = sorted(pairwise(bounds), key=lambda span: span[0] - span[1])
    source = torch.zeros(0, dtype=torch.long)
    real = torch.zeros(0, dtype=torch.bool)
    blocks: list[_Block] = []
    while spans:
        length = math.ceil((spans[0][1] - spans[0][0]) / 16) * 16
        most = max(1, MOST_SCORES // (heads * min(length, BLOCK_BYTES // dtype.itemsize) * length))
        alike = [(start, end) for start, end in spans[:most] if 2 * (end - start) > length or length == 16]
        spans = spans[len(alike) :]
        starts, ends = torch.tensor(alike).T[:, :, None, None]
        tokens = starts + torch.arange(length)
        rows = tokens.minimum(ends - 1) * key_heads + torch.arange(key_heads)[:, None]
        is_real = (tokens < ends).expand_as(rows).flatten(0, 1)
        blocks += _blocks(len(source), is_real, *band, dtype)
        source, real = torch.cat([source, rows.flatten()]), torch.cat([real, is_real.flatten()])
    places = real.nonzero()[source[real].argsort()].view(-1, key_heads)
    return _Plan(source, places, (~real).nonzero()[:, 0], blocks)


def _blocks(offset: int, is_real: Tensor, before: int, after: int, dtype: torch.dtype) -> Iterator[_Block]:
    """Cut a stack into blocks. `is_real` is [rows, length]."""
    length = is_real.shape[1]
    size = BLOCK_BYTES // dtype.itemsize
    widest = length if min(before, after) < 0 else min(length, before + size + after)
    unit = size * math.ceil(widest / size / MOST_WIDTHS)
    ahead = torch.arange(-length, length) - torch.arange(size)[:, None, None]
    is_hidden = ((before >= 0) & (ahead < -before)) | ((after >= 0) & (ahead > after))
    bands = is_hidden.to(dtype) * (torch.finfo(dtype).min / 2)  # Each block's band is a view of this.
    for start in range(0, length, size):
        first = 0 if before < 0 else max(0, start - before)
        last = length if after < 0 else min(length, first + math.ceil((start + size + after - first) / unit) * unit)
        rows = int(is_real[:, start].sum())
        band = bands[: length - start, :, length - start + first : length - start + last]
        real_keys = is_real[:rows, None, None, first:last] if after else None
        yield _Block(offset, rows, length, slice(start, start + size), slice(first, last), band, real_keys)


def _blocks_with_room(plan: _Plan, kept: Tensor, group: int) -> Iterator[tuple[_Block, Tensor | None]]:
    """Yield each block with the part of `kept` that is for its weights, or None if there is no room left."""
    for block in plan.blocks:
        shape = block.rows, len(block.band) * group, block.band.shape[2]
        size = math.prod(shape)
        yield block, kept[:size].view(shape) if size <= len(kept) else None
        kept = kept[size:]


def _shifts(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """Return each query's own score. The softmax ignores a shift by it, which lets half precision round finely."""
    if query.dtype not in HALF:
        return query.new_zeros(*query.shape[:2], 1)
    return torch.linalg.vecdot(query, key).detach()[..., None] * scale


def _scores(block: _Block, query: Tensor, key: Tensor, shifts: Tensor, scale: float) -> Tensor:
    """Return the masked scores, [rows, queries * group, keys]. They are shifted before the product is rounded."""
    mask = block.band
    if block.real_keys is not None:
        mask = mask.where(block.real_keys, torch.finfo(mask.dtype).min / 2)
    scores = (mask - block.queries(shifts).unflatten(1, (len(block.band), -1))).flatten(1, 2)
    return scores.baddbmm_(block.queries(query), block.keys(key).contiguous().mT, alpha=scale)


def _product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=scale)


def _noise(weights: Tensor, dropout: float, generator: torch.Generator) -> Tensor:
    """Return 0 for each weight that is dropped, and otherwise 1. `bernoulli_` takes over twice as long."""
    return torch.rand(weights.shape, generator=generator, dtype=torch.float32).ge_(dropout).to(weights.dtype)


def attend(parts: list[Tensor], bounds: Tensor, band: tuple[int, int], scale: float, *, dropout_p: float) -> Tensor:
    """Attend over queries, keys and values of [tokens, heads, size]. The keys and values may have fewer heads.

    `bounds` has each sequence's start, and the end of the last. `band` is how many earlier and later tokens of its
    sequence a token sees, where -1 means all.
    """
    seed = torch.randint(2**31, ()) if dropout_p else torch.zeros((), dtype=torch.long)
    return _attention(*parts, bounds, seed, *band, scale, dropout_p)[0]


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
) -> tuple[Tensor, Tensor]:
    plan = _plan(tuple(bounds.tolist()), query.shape[1], key.shape[1], (before, after), query.dtype)
    generator = torch.Generator().manual_seed(int(seed))
    kept = query.new_empty(len(query) * query.shape[1] * KEPT)
    query, key, value = map(plan.stack, (query, key, value))
    shifts = _shifts(query, key, scale)
    output = query.new_empty(*query.shape[:2], value.shape[2])
    for block, room in _blocks_with_room(plan, kept, query.shape[1]):
        weights = torch.softmax(_scores(block, query, key, shifts, scale), 2, out=room)
        if dropout:
            weights = weights * _noise(weights, dropout, generator)
        block.queries(output).copy_(_product(weights, block.keys(value), 1 / (1 - dropout)))
    return plan.unstack(output), kept


def _gradients(
    upstream: Tensor,
    kept: Tensor,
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
    plan = _plan(tuple(bounds.tolist()), query.shape[1], key.shape[1], (before, after), query.dtype)
    generator = torch.Generator().manual_seed(int(seed))
    query, key, value, upstream = map(plan.stack, (query, key, value, upstream))
    upstream.index_fill_(0, plan.padding, 0)
    shifts = _shifts(query, key, scale)
    wide = torch.promote_types(query.dtype, torch.float32)
    query_grad = torch.empty_like(query)
    key_grad, value_grad = (torch.zeros_like(part, dtype=wide) for part in (key, value))
    for block, room in _blocks_with_room(plan, kept, query.shape[1]):
        weights = _scores(block, query, key, shifts, scale).softmax(2) if room is None else room
        output_grad = block.queries(upstream).contiguous()
        weight_grad = _product(output_grad, block.keys(value).contiguous().mT, 1 / (1 - dropout))
        after_dropout = weights
        if dropout:
            noise = _noise(weights, dropout, generator)
            weight_grad *= noise
            after_dropout = noise * weights
        score_grad = private.softmax_backward(weight_grad, weights, 2, weights.dtype)
        block.queries(query_grad).copy_(_product(score_grad, block.keys(key), scale))
        block.keys(key_grad).add_(_product(score_grad.mT, block.queries(query), scale))
        block.keys(value_grad).add_(_product(after_dropout.mT, output_grad, 1 / (1 - dropout)))
    return [plan.unstack(gradient.to(query.dtype)) for gradient in (query_grad, key_grad, value_grad)]


_gradients_op = torch.library.custom_op("toolkit::attention_backward", _gradients, mutates_args=())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:5])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[5:]


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    kept, *inputs = ctx.saved_tensors
    if torch.is_grad_enabled():  # A second derivative needs the weights as functions of the inputs.
        return *_gradients(upstream, kept[:0], *inputs, *ctx.options), *[None] * 6
    return *_gradients_op(upstream, kept, *inputs, *ctx.options), *[None] * 6


@_attention.register_fake
def _shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads = query.shape[:2]
    return query.new_empty(tokens, heads, value.shape[2]), query.new_empty(tokens * heads * KEPT)


_attention.register_autograd(_backward, setup_context=_save)
_gradients_op.register_fake(lambda upstream, kept, *inputs: [part.new_empty(part.shape) for part in inputs[:3]])
