"""Training without padding: a transformer's blocks run on a batch's real tokens, laid end to end.

Only attention needs to know where a sequence ends, and the bounds are worked out on the host, which never waits for the
device. Everything outside the blocks sees the padded batch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import varlen

from toolkit.base import private
from toolkit.base.tensors import on_host, to_device
from toolkit.models import cpu_attention
from toolkit.models.blocks import (
    attention_configs,
    attention_of,
    blocks_of,
    layerdrop_of,
    patch_forward,
    use_attention,
)
from toolkit.models.trial import Hooks
from toolkit.precision import HALF

NAME = "toolkit_varlen"  # names the attention function, and the argument that transformers hands down to it
BANDS = "toolkit_varlen_bands"  # names the same function while a model builds `Band`s in place of its masks
FLASH = "toolkit_flash"  # names the argument that allows the flash kernel
NO_MASK = "toolkit_no_mask"  # transformers builds no mask for an attention function that it does not know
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
            indices = shared_prefix_indices(tokens, real).unique(return_inverse=True)
            distinct, sources = (to_device(index, device) for index in indices)
        return Sequences(
            ids=to_device(ids.where(real, -1), device),
            places=None if real.all() else to_device(real.flatten().nonzero()[:, 0], device),
            cu_seqlens=to_device(F.pad(lengths.cumsum(0), (1, 0)).int(), device),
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
            private.mark_dynamic(index, 0)
        for tensor in unpadded if indices else ():
            private.mark_dynamic(tensor, 1)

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


def shared_prefix_indices(tokens: Tensor, real: Tensor) -> Tensor:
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


class Unpadding:
    """Runs one model without padding. `fast_paths.py` finds out whether the model allows that."""

    def __init__(self, model: Any, *, shares_prefixes: bool) -> None:
        self.model = model
        self.blocks = blocks_of(model)
        self.configs = attention_configs(model)
        self.shares_prefixes = shares_prefixes and attention_of(model) == "sdpa"
        self.flash = False  # whether attention may use PyTorch's variable-length kernel
        self._skips_layers = bool(layerdrop_of(model))
        self._hooks = Hooks(part for part in model.modules() if not isinstance(part, nn.Embedding))
        self._any_hooks = Hooks(model.modules())  # a hook on the embeddings may treat equal rows differently
        self._attention = attention_of(model) if "flash" in attention_of(model) else NAME
        self._is_in_use = False
        _register()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Patch the blocks for `call`. The context has to span the backward pass, which may run them again."""
        # A hook on a block, such as FSDP's, has to see padded rows.
        has_hooks = any(vars(block)[kind] for block in self.blocks for kind in private.FORWARD_HOOKS)
        pads_again = has_hooks or self._skips_layers
        forwards = {
            block: partial(self._run_block, block.forward, pads_again or block is self.blocks[-1])
            for block in self.blocks
        }
        with use_attention(self.configs, self._attention), patch_forward(forwards):
            self._is_in_use = True
            try:
                yield
            finally:
                self._is_in_use = False

    def applies(self) -> bool:
        return self._is_in_use and not self.is_observed()

    def is_observed(self) -> bool:
        """Return whether a user's hook or the config asks for hidden states, which have to be the plain model's."""
        return bool(self._hooks or getattr(self.model.config, "output_hidden_states", False))

    def call(self, real: Tensor, **inputs: Any) -> Any:
        """Return `model(**inputs)`, which is valid where `real` is true.

        `real` is a [batch, length] tensor on the host, and may be false only at the ends of rows.
        """
        device = inputs["input_ids"].device
        position_ids = on_host(inputs["position_ids"]) if "position_ids" in inputs else None
        shares = self.shares_prefixes and position_ids is None and not self._any_hooks
        sequences = Sequences.of(real, position_ids, device, on_host(inputs["input_ids"]) if shares else None)
        is_dense = sequences.places is None and not sequences.is_packed and not shares
        if is_dense and device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
            return self.model(**inputs)  # In fp32, PyTorch's own kernel is as fast, and on long rows faster.
        inputs[NAME] = sequences
        is_routed = inputs.get("output_router_logits", getattr(self.model.config, "output_router_logits", False))
        if is_routed:  # the model's own balancing loss takes a mask for the tokens that its routers got
            inputs["attention_mask"] = sequences.unpad(to_device(real, device))
        elif "attention_mask" not in inputs:  # without one, transformers would read the position ids from the device
            inputs["attention_mask"] = to_device(real, device)
        with use_attention(self.configs, BANDS if self._attention == NAME else NO_MASK):
            output = self.model(**inputs)
        if is_routed:
            output.router_logits = tuple(sequences.pad(held.flatten(0, -2)[None]) for held in output.router_logits)
        return output

    def _run_block(
        self, forward: Callable[..., Any], pads_again: bool, hidden: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        sequences = kwargs.get(NAME)
        if sequences is None:
            return forward(hidden, *args, **kwargs)
        if hidden.shape[:2] == sequences.ids.shape:
            hidden = sequences.unpad(hidden)
        names = [name for name in ("position_ids", "position_embeddings") if kwargs.get(name) is not None]
        positions = private.tree_map_only(Tensor, sequences.unpad_shared, {name: kwargs[name] for name in names})
        sequences.mark_varying(hidden, *private.tree_leaves(positions))
        kwargs |= positions
        kwargs |= {FLASH: self.flash} if self._attention == NAME else sequences.flash_arguments()
        with use_attention(self.configs, self._attention):
            hidden = forward(hidden, *args, **kwargs)
        return sequences.pad(hidden) if pads_again else hidden


def _register() -> None:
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
    if device == "cpu":
        parts = [sequences.repeated(part.to(dtype))[0] for part in parts]
        output = cpu_attention.attend(parts, sequences.cu_seqlens, band, scaling or size**-0.5, dropout_p=dropout)
        return sequences.once(output[None]), None
    return _in_rows(parts, sequences, band, dropout_p=dropout, scale=scaling), None


def flash(parts: list[Tensor], sequences: Sequences, band: Band, scaling: float | None) -> Tensor:
    """Call PyTorch's variable-length kernel on queries, keys and values of [1, tokens, heads, size]."""
    query, key, value = (part.squeeze(0).contiguous() for part in parts)
    bounds = sequences.cu_seqlens
    longest = sequences.ids.shape[1]  # a bound will do, and this one gives compiled code no new number to guard on
    options: dict[str, Any] = {"scale": scaling, "window_size": (band.before, band.after)}
    if "enable_gqa" in (varlen.varlen_attn.__kwdefaults__ or {}):  # older versions need no option for grouped keys
        options["enable_gqa"] = True
    output: Any = varlen.varlen_attn(query, key, value, bounds, bounds, longest, longest, **options)
    return output.unsqueeze(0)


def _in_rows(parts: list[Tensor], sequences: Sequences, band: Band, **options: Any) -> Tensor:
    """Call sdpa on the padded rows. Padding comes last, so a causal token needs no mask against it."""
    ids = sequences.ids
    mask = None
    if sequences.is_packed or band.before >= 0:
        mask = (ids[:, None, :, None] == ids[:, None, None, :]) & band.mask(ids.shape[1], ids.device)
    elif band.after and sequences.places is not None:
        mask = ids[:, None, None, :] >= 0
    query, key, value = (sequences.pad(part).transpose(1, 2) for part in parts)
    groups = query.shape[1] // key.shape[1]
    if groups > 1:  # The memory-efficient kernel refuses grouped keys, and the quadratic one would run.
        key, value = (part.repeat_interleave(groups, 1) for part in (key, value))
    is_causal = mask is None and band.after == 0
    output = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, is_causal=is_causal, **options)
    return sequences.unpad(output.transpose(1, 2).contiguous())


def flash_bounds(model: nn.Module, position_ids: Tensor | None) -> dict[str, Any]:
    """Return the bounds of packed rows for transformers' flash attention, which finds them only in a batch of one."""
    if position_ids is None or "flash" not in attention_of(model):
        return {}
    everything = torch.ones(position_ids.shape, dtype=torch.bool)
    return Sequences.of(everything, on_host(position_ids), position_ids.device).flash_arguments()
