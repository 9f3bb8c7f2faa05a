"""The fast paths of one model, and the trials that decide whether it may take them.

An objective asks for the paths that suit it in its `check`, and then computes through `FastPaths`. A path that fails
its trial is left out with a note, and the plain computation takes its place. The paths themselves are in `lm_loss.py`,
`unpadding.py` and `attention.py`.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.base.console import note
from toolkit.base.errors import first_line
from toolkit.base.tensors import is_sharded, on_host
from toolkit.base.wrappers import in_pass, unwrap
from toolkit.models.attention import Band, Sequences, flash
from toolkit.models.blocks import attention_of, blocks_of, is_compiled, is_stock
from toolkit.models.lm_loss import (
    FusedLoss,
    LazyLogits,
    LogitTransform,
    Scored,
    hooks_around,
    intercepted,
    plain_output_layer,
    score_logits,
)
from toolkit.models.trial import TRIAL_ERRORS, depends, is_close, precisely, set_training, trial, zeros_filled
from toolkit.models.unpadding import Unpadding, flash_bounds
from toolkit.precision import full_precision

T = TypeVar("T")
SMALL_LOGIT = 2.0**-12  # no soft cap changes this logit
LARGE_LOGIT = 2.0**20  # every soft cap does change this one


@dataclass
class FastPaths:
    """Without a `model`, every path is off: nothing is tried, and every method computes the plain way."""

    model: nn.Module | None = None
    fused_loss: FusedLoss | None = None
    unpadding: Unpadding | None = None
    ready_mask: bool = False  # whether an encoder-decoder takes its mask in the shape that sdpa does

    def of(self, model: nn.Module) -> "FastPaths":
        """Return these paths if they belong to `model`. Any other model, such as a teacher, gets none."""
        return self if model is self.model else FastPaths()

    def try_fused_loss(self, call: Callable[[Any, Tensor], Any]) -> None:
        """Turn on the fused loss if it gives the model's own results. `call(model, ids)` runs the model."""
        self.fused_loss = self._try("the loss uses all the logits of {}", partial(find_fused_loss, call=call))

    def try_unpadding(self, **options: Any) -> None:
        """Turn on unpadding if it gives the model's own results. `options` are those of `find_unpadding`."""
        if self.model is None or not blocks_of(self.model):
            return
        self.unpadding = self._try("{} is run on padding too", partial(find_unpadding, **options))
        device = next(self.model.parameters()).device
        can_flash = attention_of(self.model) == "sdpa" and device.type == "cuda" and torch.is_autocast_enabled("cuda")
        if self.unpadding is not None and can_flash:
            dtype = torch.get_autocast_dtype("cuda")
            self.unpadding.flash = bool(
                self._try("attention runs on padded rows", lambda *_: check_flash(device, dtype))
            )

    def _try(self, fallback: str, find: Callable[[Any, Tensor], T]) -> T | None:
        """Return `find(model, ids)` from a trial. If it fails, note the `fallback` and the reason, and return None."""
        if self.model is None:
            return None
        with trial(self.model) as (_, ids):
            try:
                if is_compiled(self.model):
                    raise Unsuitable("the model has been compiled already")
                return find(self.model, ids)
            except Unsuitable as error:
                reason = str(error)
            except (*TRIAL_ERRORS, ImportError) as error:
                reason = f"a trial failed: {first_line(error).rstrip('.')}"
        note(f"{fallback.format(type(unwrap(self.model)).__name__)}, which is slower, because {reason}.")
        return None

    def in_training(self) -> AbstractContextManager[None]:
        """Return the context in which a step's forward and backward passes run."""
        return nullcontext() if self.unpadding is None else self.unpadding.in_use()

    def unpadding_now(self) -> Unpadding | None:
        """Return the unpadding if it can be used for the next pass."""
        return self.unpadding if self.unpadding is not None and self.unpadding.applies() else None

    def call_encoder(self, model: nn.Module, **inputs: Tensor) -> Any:
        """Return `model(**inputs)`, for a batch that is padded on the right and has an `attention_mask`."""
        unpadding = self.unpadding_now()
        if unpadding is None:
            return model(**inputs)
        return unpadding.call(on_host(inputs["attention_mask"]).bool(), **inputs)

    def score_targets(
        self, run_model: Callable[[], Any], targets: Tensor, *, accuracy: bool = False, temperature: float = 1.0
    ) -> Scored:
        """Score `targets`, [batch, length], under the logits of `run_model()`."""
        if self.fused_loss is None or not self.fused_loss.applies():
            return score_logits(run_model(), targets, accuracy=accuracy, temperature=temperature)
        return self.fused_loss.score(run_model, targets, accuracy=accuracy, temperature=temperature)

    def lazy_logits(self, run_model: Callable[[], Any]) -> LazyLogits:
        """Return the logits of `run_model()` in a form that can be computed a few rows at a time."""
        if self.fused_loss is None or not self.fused_loss.applies():
            return LazyLogits.of(run_model())
        return self.fused_loss.lazy_logits(run_model)


class Unsuitable(Exception):
    """A trial raises this with the reason why the model cannot take a fast path."""


def find_fused_loss(model: nn.Module, ids: Tensor, call: Callable[[Any, Tensor], Any]) -> FusedLoss:
    """Return the fused loss, if the model's logits are its output layer's result, at most scaled or capped."""
    layer = plain_output_layer(model)
    if layer is None or hooks_around(model, layer):
        raise Unsuitable("its get_output_embeddings() gives no plain Linear layer, or a hook reads the logits")
    find_transform = partial(_find_transform, layer, partial(call, model, ids), ids)
    in_evaluation = in_pass(model, find_transform)
    set_training(model)
    in_training = in_pass(model, find_transform)
    if in_training is None or in_training != in_evaluation:
        raise Unsuitable("its logits are more than a scaled or capped result of its output layer")
    return FusedLoss(model, layer, in_training)


def _find_transform(layer: nn.Linear, call: Callable[[], Any], ids: Tensor) -> LogitTransform | None:
    """Make the output layer return known numbers, and see what the model turns them into."""
    given = torch.linspace(-40, 40, len(layer.weight), device=ids.device).repeat(1, 3, 1)
    given[0, 0] = SMALL_LOGIT
    given[0, 1] = LARGE_LOGIT
    try:
        with torch.enable_grad(), intercepted(layer, given) as inputs:
            logits = call().logits
        with torch.no_grad(), intercepted(layer):
            call()
    except TRIAL_ERRORS:  # the model needs its logits, or their shape
        return None
    once_per_position = [hidden.shape[:-1] for hidden in inputs] == [ids.shape]
    # Logits that need a gradient have met a weight after the layer, which may do nothing now but will be trained.
    if not once_per_position or logits.shape != given.shape or logits.requires_grad or is_sharded(layer.weight):
        return None
    scale = logits[0, 0, 0].item() / SMALL_LOGIT
    largest = logits[0, 1, 0].item()
    transform = LogitTransform(scale, None if math.isclose(largest, scale * LARGE_LOGIT, rel_tol=1e-5) else largest)
    return transform if torch.allclose(transform(given), logits.float(), rtol=1e-5, atol=1e-7) else None


def find_unpadding(
    model: Any, ids: Tensor, *, causal: bool = False, packed: bool = False, prefixes: bool = False, **options: Any
) -> Unpadding:
    """Return the unpadding, if it gives the plain model's logits and keeps the examples apart.

    A `causal` model is called without a mask. `packed` rows hold several documents. With `prefixes`, a prefix that
    rows share is run once. `options` are passed to the model.
    """
    if attention_of(model) != "sdpa" and "flash" not in attention_of(model):
        raise Unsuitable("its attention is neither sdpa nor flash")
    if any("forward" in vars(block) for block in blocks_of(model)):
        raise Unsuitable("its blocks have been wrapped")
    if any(map(_depends_on_positions, model.modules())):
        raise Unsuitable("its blocks look at positions outside attention")
    unpadding = Unpadding(model, shares_prefixes=prefixes and attention_of(model) == "sdpa")
    if unpadding.is_observed():
        raise Unsuitable("a hook or its config asks for its hidden states")

    real = torch.ones(ids.shape, dtype=torch.bool)
    real[0, 5:] = False  # padding in the first row moves the second row
    mask = real.to(ids.device)
    pad_id = getattr(model.config, "pad_token_id", None)
    if pad_id is not None:  # a decoder's classifier finds the last token by this id
        ids = ids.where(mask, max(0, pad_id))
    if unpadding.shares_prefixes:
        ids[1, :2] = ids[0, :2]
    inputs: dict[str, Any] = {"input_ids": ids, **options}
    inputs |= {"use_cache": False} if causal else {"attention_mask": mask.long()}
    if packed:
        inputs["position_ids"] = torch.arange(8, device=ids.device).repeat(2, 1) % 3

    def logits(call: Callable[..., Any], rows: Any = slice(None)) -> Tensor:
        output = in_pass(model, partial(call, **inputs))
        found = (output.logits if hasattr(output, "logits") else output.last_hidden_state)[rows].float()
        return found[mask[rows]] if found.ndim == 3 else found

    def plain() -> Tensor:
        return logits(partial(model, **flash_bounds(model, inputs.get("position_ids"))))

    def agrees(tolerance: float) -> bool:
        expected = plain()
        with unpadding.in_use():
            return is_close(logits(partial(unpadding.call, real)), expected, tolerance)

    def leaks_into(row: int) -> bool | None:
        others = ~mask
        others[1 - row, 2:] = True  # the rows may share their first two tokens
        with unpadding.in_use():
            return depends(model, ids, partial(logits, partial(unpadding.call, real), [row]), others)

    with zeros_filled(model):
        if is_stock(model) and not causal:  # other code may use more of the last block's result than the logits do
            unpadding.first_token_layers = read_at_first_tokens(unpadding.blocks[-1], plain)
        if not precisely(model, agrees) or leaks_into(0) or leaks_into(1):
            raise Unsuitable("a trial gave other logits, or let one example change another")
    return unpadding


def _depends_on_positions(part: nn.Module) -> bool:
    """Return whether the module uses positions in a way that a trial could miss.

    A convolution can start at zero, Llama 4 scales only distant queries, and an expert may have a capacity.
    """
    names = ("attn_temperature_tuning", "expert_capacity", "capacity_factor")
    return isinstance(part, nn.Conv1d) or any(vars(part).get(name) for name in names)


def read_at_first_tokens(block: nn.Module, logits: Callable[[], Tensor]) -> list[nn.Module]:
    """Return the block's linear layers whose result reaches the logits only at each row's first token.

    For a classifier that reads only [CLS], those are five sixths of the last block.
    """
    layers: list[nn.Module] = []
    results: list[Tensor] = []

    def watch(layer: nn.Module, _inputs: Any, result: Tensor) -> Tensor:
        layers.append(layer)
        results.append(result.requires_grad_())
        return result.clone()

    with ExitStack() as hooks, torch.enable_grad():
        for layer in block.modules():
            if type(layer) is nn.Linear and "forward" not in vars(layer):
                hooks.enter_context(layer.register_forward_hook(watch))
        total = logits().square().sum()
    if not layers or len(set(layers)) < len(layers):  # a layer that runs twice may be read elsewhere too
        return []
    gradients = torch.autograd.grad(total, results, materialize_grads=True)
    read = {layer: gradient.any(-1) for layer, gradient in zip(layers, gradients, strict=True)}
    return [layer for layer, at in read.items() if at.ndim == 2 and at[:, 0].all() and not at[:, 1:].any()]


@cache
def check_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Return True if the flash kernel gives the results and the gradients of plain attention in fp32."""
    position_ids = torch.cat([torch.arange(length) for length in (5, 1, 130)])[None]
    sequences = Sequences.of(torch.ones_like(position_ids, dtype=torch.bool), position_ids, device)
    same_sequence = sequences.ids.mT == sequences.ids
    draw = torch.Generator().manual_seed(0)
    *parts, upstream = (torch.randn(1, 136, heads, 64, generator=draw).to(device, dtype) for heads in (4, 2, 2, 4))
    parts = [part.requires_grad_() for part in parts]

    def with_gradients(output: Tensor) -> Tensor:
        gradients = torch.autograd.grad(output, parts, upstream.to(output.dtype))
        return torch.cat([item.float().flatten() for item in (output, *gradients)])

    with full_precision(), torch.enable_grad():
        for band in (Band(-1, 0), Band(-1, -1), Band(3, 0), Band(3, 3)):
            query, key, value = (part.float().transpose(1, 2) for part in parts)
            mask = same_sequence & band.mask(136, device)
            plain = F.scaled_dot_product_attention(query, key, value, mask, scale=0.1, enable_gqa=True)
            expected = with_gradients(plain.transpose(1, 2))
            if not is_close(with_gradients(flash(parts, sequences, band, 0.1)), expected, 2e-2):
                raise Unsuitable("the flash kernel gave other results in a trial")
    return True
