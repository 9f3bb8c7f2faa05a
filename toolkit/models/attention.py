"""Variable-length attention over a batch's real tokens, with no dense mask, for transformers' `AttentionInterface`.

The bounds of a batch's sequences are worked out on the host, so the host never waits for the device.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.base import private_run
from toolkit.base.tensors import to_device
from toolkit.precision import HALF

NAME = "toolkit_varlen"  # names the attention function, and the argument that transformers hands down to it
BANDS = "toolkit_varlen_bands"  # names the same function while a model builds `Band`s in place of its masks
FLASH = "toolkit_flash"  # names the argument that allows the flash kernel
LARGEST_HEAD = 256


@dataclass(frozen=True, eq=False)
class Sequences:
    """Maps a [batch, length] batch to its real tokens, laid end to end, and back. The tensors are on the device.

    A causal model computes the same values for a prefix that several rows share. Such tokens can be held once, and
    repeated only for attention.
    """

    ids: Tensor  # [batch, length]: each token's sequence, and -1 for padding
    places: Tensor | None  # [tokens]: the real tokens' indices in the flattened batch, or None if all are real
    cu_seqlens: Tensor  # [sequences + 1], int32: where each sequence begins, and where the last one ends
    lengths: list[int]
    is_packed: bool  # whether any row holds several sequences
    distinct: Tensor | None = None  # [held]: which of the real tokens are held, or None if all are
    sources: Tensor | None = None  # [tokens]: each real token's index among the held tokens
    _shared: dict[Tensor, Tensor] = field(default_factory=dict)

    @staticmethod
    def of(
        real: Tensor, position_ids: Tensor | None, device: torch.device, tokens: Tensor | None = None
    ) -> "Sequences":
        """Find the sequences from tensors on the host. One begins with each row, and wherever `position_ids` jump.

        If the rows' `tokens` are given, shared prefixes are held once.
        """
        begins = torch.zeros_like(real)
        if position_ids is not None:
            begins[:, 1:] = position_ids.diff() != 1
        begins = real & (begins | (real.cumsum(1) == 1))
        ids = (begins.flatten().cumsum(0) - 1).view_as(real)
        lengths = ids[real].bincount()
        distinct = sources = None
        if tokens is not None:
            indices = first_copies(tokens, real).unique(return_inverse=True)
            distinct, sources = (to_device(index, device) for index in indices)
        return Sequences(
            ids=to_device(ids.where(real, -1), device),
            places=None if real.all() else to_device(real.flatten().nonzero()[:, 0], device),
            cu_seqlens=to_device(F.pad(lengths.cumsum(0), (1, 0)).int(), device),
            lengths=lengths.tolist(),
            is_packed=bool(begins.sum(1).max() > 1),
            distinct=distinct,
            sources=sources,
        )

    def once(self, tokens: Tensor) -> Tensor:
        """Drop the repeats of shared prefixes: [1, tokens, ...] becomes [1, held, ...]."""
        return tokens if self.distinct is None else _take(tokens.squeeze(0), self.distinct).unsqueeze(0)

    def repeated(self, held: Tensor) -> Tensor:
        """Repeat the shared prefixes: [1, held, ...] becomes [1, tokens, ...]."""
        return held if self.sources is None else _take(held.squeeze(0), self.sources).unsqueeze(0)

    def unpad(self, rows: Tensor) -> Tensor:
        """Turn [batch or 1, length, ...] into [1, held, ...]."""
        flat = rows.expand(*self.ids.shape, *rows.shape[2:]).flatten(0, 1)
        if self.places is not None:
            flat = _take(flat, self.places)
        return self.once(flat.unsqueeze(0))

    def unpad_shared(self, rows: Tensor) -> Tensor:
        """Unpad a tensor that every block is given, such as the position embeddings, and cache the result."""
        if rows.requires_grad:
            return self.unpad(rows)
        if rows not in self._shared:
            self._shared[rows] = self.unpad(rows)
        return self._shared[rows]

    def pad(self, held: Tensor) -> Tensor:
        """Turn [1, held, ...] into [batch, length, ...], with zeros for padding."""
        flat = self.repeated(held).squeeze(0)
        if self.places is not None:
            flat = flat.new_zeros(self.ids.numel(), *flat.shape[1:]).index_copy_(0, self.places, flat)
        return flat.unflatten(0, self.ids.shape)

    def mark_varying(self, *unpadded: Tensor) -> None:
        """Tell the compiler that batches of one shape can hold any number of sequences and of real tokens."""
        indices = [index for index in (self.places, self.distinct, self.sources) if index is not None]
        for index in (self.cu_seqlens, *indices):
            private_run.mark_dynamic(index, 0)
        for tensor in unpadded if indices else ():
            private_run.mark_dynamic(tensor, 1)

    def flash_arguments(self) -> dict[str, Any]:
        """Return the arguments that transformers' own flash attention takes in place of a mask."""
        longest = self.ids.shape[1]
        bounds = {"cu_seq_lens_q": self.cu_seqlens, "cu_seq_lens_k": self.cu_seqlens}
        return bounds | {"max_length_q": longest, "max_length_k": longest}


def _take(tokens: Tensor, index: Tensor) -> Tensor:
    if not tokens.is_cpu:
        return tokens.index_select(0, index)
    # Compiled for a CPU, the gradient of index_select is summed by atomic adds, slowly and in no fixed order.
    return tokens.gather(0, index.view(-1, *[1] * (tokens.ndim - 1)).expand(-1, *tokens.shape[1:]))


def first_copies(tokens: Tensor, real: Tensor) -> Tensor:
    """Return an index among the real tokens for each of them. Tokens whose rows agree up to there get the same."""
    rows = tokens.where(real, -1)
    order = torch.tensor(sorted(range(len(rows)), key=rows.tolist().__getitem__))
    repeats = (rows[order] == rows[order].roll(1, 0)).cummin(1).values
    leaders = torch.arange(len(rows))[:, None].where(~repeats, 0).cummax(0).values
    places = (real.flatten().cumsum(0) - 1).view_as(real)
    return places[order].gather(0, leaders)[order.argsort()][real]


class Band(NamedTuple):
    """A mask, as the number of tokens of its sequence that a token sees before and after itself. -1 means all."""

    before: int
    after: int

    def mask(self, length: int, device: torch.device) -> Tensor:
        seen = torch.ones(length, length, dtype=torch.bool, device=device)
        seen = seen if self.before < 0 else seen.triu(-self.before)
        return seen if self.after < 0 else seen.tril(self.after)


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    for name, mask_function in {NAME: AttentionMaskInterface()["sdpa"], BANDS: band_of}.items():
        AttentionInterface.register(name, attend)
        AttentionMaskInterface.register(name, mask_function)


def band_of(
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    config: Any = None,
    **_: Any,
) -> Band:
    """Return a `Band` where transformers asks for a mask. The model passes it to the layers that use that mask.

    transformers allows a skip only for a plain causal or bidirectional mask, within any sliding window of `local_size`.
    """
    if allow_is_bidirectional_skip:
        return Band(local_size or -1, local_size or -1)
    if allow_is_causal_skip and not getattr(config, "attention_chunk_size", None):
        return Band((local_size or 0) - 1, 0)
    raise ValueError("The model's mask is more than a sliding window.")


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attend over [1, heads, tokens, size], and return [1, tokens, heads, size]. Without `Sequences`, call sdpa."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if NAME not in kwargs:
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **kwargs)
    if kwargs.get("position_bias") is not None:
        raise ValueError("The model adds a bias to its attention scores.")
    sequences = kwargs[NAME]
    band = attention_mask
    parts = [part.transpose(1, 2) for part in (query, key, value)]
    device = query.device.type
    size = query.shape[3]
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    suits_flash = dtype in HALF and not dropout and size == value.shape[3] and size % 8 == 0 and size <= LARGEST_HEAD
    if kwargs[FLASH] and suits_flash:
        parts = [sequences.repeated(part).to(dtype) for part in parts]
        return sequences.once(flash(parts, sequences, band, scaling)), None
    sdpa = partial(_sdpa, module, dropout=dropout, scaling=scaling)
    # Many small calls would starve a GPU, cannot be compiled, and so would draw other dropout than a compiled run.
    if device == "cpu" and not dropout and not torch.compiler.is_compiling():
        return sequences.once(_by_sequence(sdpa, [*map(sequences.repeated, parts)], sequences, band)), None
    return _in_rows(sdpa, parts, sequences, band), None


def flash(parts: list[Tensor], sequences: Sequences, band: Band, scaling: float | None) -> Tensor:
    """Call PyTorch's variable-length kernel on queries, keys and values of [1, tokens, heads, size]."""
    from torch.nn.attention import varlen  # here, so that its absence fails only the trial

    query, key, value = (part.squeeze(0).contiguous() for part in parts)
    bounds = sequences.cu_seqlens
    longest = sequences.ids.shape[1]  # a bound will do, and this one gives compiled code no new number to guard on
    options: dict[str, Any] = {"scale": scaling, "window_size": (band.before, band.after)}
    if "enable_gqa" in (
        varlen.varlen_attn.__kwdefaults__ or {}
    ):  # older versions take grouped keys without this option
        options["enable_gqa"] = True
    output: Any = varlen.varlen_attn(query, key, value, bounds, bounds, longest, longest, **options)
    return output.unsqueeze(0)


def _by_sequence(sdpa: Any, parts: list[Tensor], sequences: Sequences, band: Band) -> Tensor:
    """Make one call for each sequence, or for each run of sequences of one length."""
    shapes = [(len(list(run)), length) for length, run in groupby(sequences.lengths)]
    pieces = [part.squeeze(0).split([count * length for count, length in shapes]) for part in parts]
    outputs = []
    for shape, *piece in zip(shapes, *pieces, strict=True):
        mask = band.mask(shape[1], piece[0].device) if 0 <= band.before < shape[1] - 1 else None
        outputs.append(sdpa([part.unflatten(0, shape) for part in piece], mask, band).flatten(0, 1))
    return torch.cat(outputs).unsqueeze(0)


def _in_rows(sdpa: Any, parts: list[Tensor], sequences: Sequences, band: Band) -> Tensor:
    """Make one call on the padded rows. Padding comes last, so a causal token needs no mask against it."""
    ids = sequences.ids
    mask = None
    if sequences.is_packed or band.before >= 0:
        mask = (ids[:, None, :, None] == ids[:, None, None, :]) & band.mask(ids.shape[1], ids.device)
    elif band.after and sequences.places is not None:
        mask = ids[:, None, None, :] >= 0
    return sequences.unpad(sdpa([sequences.pad(part) for part in parts], mask, band))


def _sdpa(module: nn.Module, parts: list[Tensor], mask: Tensor | None, band: Band, **options: Any) -> Tensor:
    """Call transformers' sdpa on queries, keys and values of [batch, length, heads, size]."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    query, key, value = (part.transpose(1, 2) for part in parts)
    return sdpa_attention_forward(module, query, key, value, mask, is_causal=band.after == 0, **options)[0]
