"""Training without padding: a transformer's blocks run on a batch's real tokens, end to end.

Only attention needs to know where a row ends, so it alone gets its rows back, under the model's own mask. Everything
outside the blocks sees the batch as it was.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from toolkit.console import note
from toolkit.precision import full_precision
from toolkit.seeds import seeded
from toolkit.sharding.shards import in_pass
from toolkit.speed.blocks import blocks_of, has_experts
from toolkit.trial import TRIAL_ERRORS, trial
from toolkit.wrappers import forward_replaced, is_compiled

NAME = "toolkit_without_padding"  # of the attention function, and of the argument that transformers hands down to it
Layout = tuple[Tensor, Tensor]  # which of [batch, length] are real, and their places when that is flattened

# For each model that has passed its trial, the layers of which only a row's first token is read.
_passed: WeakKeyDictionary[nn.Module, list[nn.Module]] = WeakKeyDictionary()
_skipping: WeakSet[nn.Module] = WeakSet()


def padding_hint(model: nn.Module, real: Tensor) -> dict[str, Layout]:
    """Further arguments for a call of `model`, whose outputs where `real` is false will not be read."""
    if model not in _skipping or (not _passed[model] and real.all()):
        return {}
    return {NAME: (real, real.flatten().nonzero()[:, 0])}


def call_encoder(model: nn.Module, **inputs: Tensor) -> Any:
    """`model(**inputs)`, for a batch that is padded on the right and has an `attention_mask`."""
    return model(**inputs, **padding_hint(model, inputs["attention_mask"].bool()))


def can_skip_padding(model: nn.Module) -> bool:
    return model in _passed


@contextmanager
def padding_skipped(model: nn.Module) -> Iterator[None]:
    """Inside, the model takes `padding_hint`s. It has to span the backward pass, which may run the blocks again."""
    if model not in _passed:
        yield
        return
    *_, last = blocks = blocks_of(model)
    forwards = {block: partial(_run_block, block.forward, []) for block in blocks}
    if _passed[model] and not getattr(last, "gradient_checkpointing", False):  # whose second run would not match
        forwards[last] = partial(_run_block, partial(type(last).forward, last), _passed[model])  # never compiled
    with _attention_switched(model), forward_replaced(forwards):
        _skipping.add(model)
        try:
            yield
        finally:
            _skipping.discard(model)


def try_skipping_padding(model: nn.Module, *, causal: bool = False) -> None:
    """Find out whether the model gives the same logits without its padding. A causal one is called with no mask."""
    _passed.pop(model, None)
    if not blocks_of(model):
        return
    if getattr(getattr(model, "config", None), "_attn_implementation", None) != "sdpa":
        why = "its attention is not sdpa"
    elif is_compiled(model) or any("forward" in vars(block) for block in blocks_of(model)):
        why = "it has been compiled or wrapped"
    elif has_experts(model) or any(map(_counts_positions, model.modules())):
        why = "its blocks have experts, or look at positions outside attention"
    else:
        from transformers import AttentionInterface, AttentionMaskInterface

        AttentionInterface.register(NAME, _attend)
        AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
        with trial(model) as (_, ids), seeded(0, ids.device):
            why = "" if _passes_trial(model, ids, causal) else "a trial gave other logits"
    if why:
        _passed.pop(model, None)
        note(f"{type(model).__name__} is run on padding too, which is slower, because {why}.")


def _counts_positions(part: nn.Module) -> bool:
    """In ways that a trial may miss: a convolution can start at zero, and Llama 4 scales only distant queries."""
    return isinstance(part, nn.Conv1d) or bool(getattr(part, "attn_temperature_tuning", False))


def _passes_trial(model: Any, ids: Tensor, causal: bool) -> bool:
    real = torch.ones_like(ids, dtype=torch.bool)
    real[0, 5:] = False  # which moves the second row
    if (pad_id := getattr(model.config, "pad_token_id", None)) is not None:
        ids = ids.where(real, max(0, pad_id))  # by which a decoder's classifier finds the last token

    def logits() -> Tensor:
        options = {"use_cache": False} if causal else {"attention_mask": real.long()}
        found = in_pass(model, partial(model, input_ids=ids, **options, **padding_hint(model, real))).logits.float()
        return found[real] if found.ndim == 3 else found

    in_fp32 = all(weight.dtype == torch.float32 for weight in model.parameters())
    try:
        with full_precision() if in_fp32 else nullcontext():
            expected, _passed[model] = _read_at_first_tokens(blocks_of(model)[-1], logits)
            with padding_skipped(model), torch.no_grad():
                found = logits()
    except TRIAL_ERRORS:
        return False
    rounding = 1e-3 if in_fp32 else 3e-2
    return bool((found - expected).abs().max() < rounding * expected.abs().max())  # logits of zero show nothing


def _read_at_first_tokens(block: nn.Module, logits: Callable[[], Tensor]) -> tuple[Tensor, list[nn.Module]]:
    """The logits, and the block's linear layers whose result reaches them at each row's first token alone.

    For a classifier that reads [CLS], that is five sixths of the last block. Other paths have no gradient at all.
    """
    results: list[tuple[nn.Module, Tensor]] = []

    def watch(layer: nn.Module, _inputs: Any, result: Tensor) -> Tensor:
        results.append((layer, result.requires_grad_()))
        return result.clone()

    with ExitStack() as hooks, torch.enable_grad():
        for layer in block.modules():
            if type(layer) is nn.Linear and "forward" not in vars(layer):
                hooks.enter_context(layer.register_forward_hook(watch))
        found = logits()
        if not results or len(dict(results)) < len(results):
            return found.detach(), []
        slopes = torch.autograd.grad(found.square().sum(), list(dict(results).values()), materialize_grads=True)
    read = {layer: slope.any(-1) for layer, slope in zip(dict(results), slopes, strict=True) if slope.ndim == 3}
    return found.detach(), [layer for layer, at in read.items() if at[:, 0].all() and not at[:, 1:].any()]


def _run_block(
    forward: Callable[..., Any], at_first: list[nn.Module], hidden: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if (layout := kwargs.get(NAME)) is None:
        return forward(hidden, *args, **kwargs)
    for name in kwargs.keys() & {"position_ids", "position_embeddings"}:
        kwargs[name] = tree_map_only(Tensor, partial(_joined, layout=layout), kwargs[name])
    forwards = {}
    if at_first:
        lengths = layout[0].sum(1)
        starts = lengths.cumsum(0) - lengths
        forwards = {layer: partial(_at_places, layer, starts) for layer in at_first}
    with forward_replaced(forwards):
        return _in_rows(forward(_joined(hidden, layout), *args, **kwargs), layout)


@contextmanager
def _attention_switched(model: nn.Module) -> Iterator[None]:
    configs = [vars(part)["config"] for part in model.modules() if "config" in vars(part)]
    configs = [config for config in configs if getattr(config, "_attn_implementation", None) == "sdpa"]
    for config in configs:
        config._attn_implementation_internal = NAME
    try:
        yield
    finally:
        for config in configs:
            config._attn_implementation_internal = "sdpa"


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """From [1, heads, tokens, size] to [1, tokens, heads, size]."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if (layout := kwargs.pop(NAME, None)) is None:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    rows = [_in_rows(part.transpose(1, 2), layout).transpose(1, 2) for part in (query, key, value)]
    return _joined(sdpa_attention_forward(module, *rows, *args, **kwargs)[0], layout), None


def _at_places(layer: nn.Module, places: Tensor, hidden: Tensor) -> Tensor:
    result = type(layer).forward(layer, hidden.index_select(1, places))
    return result.new_zeros(*hidden.shape[:2], result.shape[2]).index_copy_(1, places, result)


def _joined(rows: Tensor, layout: Layout) -> Tensor:
    """From [batch or 1, length, ...] to [1, tokens, ...]."""
    real, places = layout
    return rows.expand(*real.shape, *rows.shape[2:]).flatten(0, 1).index_select(0, places)[None]


def _in_rows(joined: Tensor, layout: Layout) -> Tensor:
    """From [1, tokens, ...] to [batch, length, ...], with zeros for padding."""
    real, places = layout
    rows = joined.new_zeros(real.numel(), *joined.shape[2:]).index_copy_(0, places, joined.squeeze(0))
    return rows.unflatten(0, real.shape)
