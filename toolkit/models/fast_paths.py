"""The fast paths of one model, and the trials that decide whether it may take them.

An objective asks for the paths that suit it in its `check`, and then computes through `FastPaths`. A path that fails
its trial is left out with a note, and the plain computation takes its place. The paths themselves are in `lm_loss.py`
and `attention.py`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.base.console import note
from toolkit.base.tensors import is_sharded, on_host
from toolkit.base.wrappers import in_pass, unwrap
from toolkit.models.attention import Band, Sequences, Unpadding, flash, flash_bounds
from toolkit.models.blocks import attention_of, blocks_of, is_compiled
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
from toolkit.models.trial import TRIAL_ERRORS, depends, fill_zero_weights, is_close, precisely, set_training, trial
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
        self.fused_loss = self._try("the loss without the logits", partial(find_fused_loss, call=call))

    def try_unpadding(self, **options: Any) -> None:
        """Turn on unpadding if it gives the model's own results. `options` are those of `find_unpadding`."""
        if self.model is None or not blocks_of(self.model):
            return
        self.unpadding = self._try("the pass without padding", partial(find_unpadding, **options))
        device = next(self.model.parameters()).device
        can_flash = attention_of(self.model) == "sdpa" and device.type == "cuda" and torch.is_autocast_enabled("cuda")
        if self.unpadding is not None and can_flash:
            self.unpadding.flash = bool(self._try("the flash kernel", lambda *_: flash_works(device)))

    def _try(self, path: str, find: Callable[[Any, Tensor], T | None]) -> T | None:
        """Return `find(model, ids)` from a trial. If that finds nothing or fails, note it and return None."""
        if self.model is None:
            return None
        found = None
        with trial(self.model) as (inner, ids), suppress(*TRIAL_ERRORS):
            found = None if is_compiled(self.model) else find(self.model, ids)
        if not found:
            note(f"{path} does not suit this {type(inner).__name__}, so the slower, plain computation is used.")
        return found

    def in_training(self) -> AbstractContextManager[None]:
        """Return the context in which a step's forward and backward passes run."""
        return nullcontext() if self.unpadding is None else self.unpadding.in_use()

    @contextmanager
    def without_adapter_casts(self, autocasts: bool) -> Iterator[None]:
        """If the run `autocasts`, turn off peft's cast of an adapter's input to fp32, which autocast would undo."""
        layers = self._lora_layers if autocasts else []
        for layer in layers:
            layer.cast_input_dtype_enabled = False
        try:
            yield
        finally:
            for layer in layers:
                layer.cast_input_dtype_enabled = True

    @cached_property
    def _lora_layers(self) -> list[Any]:
        if self.model is None or not hasattr(self.model, "peft_config"):
            return []
        from peft.tuners.lora import Linear

        return [part for part in self.model.modules() if type(part) is Linear and part.cast_input_dtype_enabled]

    def active_unpadding(self) -> Unpadding | None:
        """Return the unpadding if it can be used for the next pass."""
        return self.unpadding if self.unpadding is not None and self.unpadding.applies() else None

    def call_encoder(self, model: nn.Module, **inputs: Tensor) -> Any:
        """Return `model(**inputs)`, for a batch that is padded on the right and has an `attention_mask`."""
        unpadding = self.active_unpadding()
        with without_cache(model):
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


def without_cache(model: nn.Module) -> AbstractContextManager[Any]:
    """Return a context in which a decoder builds no key-value cache, which takes memory and makes the host wait.

    It changes the config for that long, because not every head takes `use_cache` as an argument.
    """
    config: Any = getattr(unwrap(model), "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else None
    return patch.object(config, "use_cache", False) if getattr(config, "use_cache", False) else nullcontext()


def find_fused_loss(model: nn.Module, ids: Tensor, call: Callable[[Any, Tensor], Any]) -> FusedLoss | None:
    """Return the fused loss, if the model's logits are its output layer's result, at most scaled or capped."""
    layer = plain_output_layer(model)
    if layer is None or hooks_around(model, layer):
        return None
    find_transform = partial(_find_transform, layer, partial(call, model, ids), ids)
    in_evaluation = in_pass(model, find_transform)
    set_training(model)
    in_training = in_pass(model, find_transform)
    return FusedLoss(model, layer, in_training) if in_training and in_training == in_evaluation else None


def _find_transform(layer: nn.Linear, call: Callable[[], Any], ids: Tensor) -> LogitTransform | None:
    """Make the output layer return known numbers, and see what the model turns them into."""
    given = torch.linspace(-40, 40, len(layer.weight), device=ids.device).repeat(1, 3, 1)
    given[0, 0] = SMALL_LOGIT
    given[0, 1] = LARGE_LOGIT
    with torch.enable_grad(), intercepted(layer, given) as inputs:
        logits = call().logits
    with torch.no_grad(), intercepted(layer):
        call()  # this raises if the model needs its logits, or their shape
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
) -> Unpadding | None:
    """Return the unpadding, if it gives the plain model's logits and keeps the examples apart.

    A `causal` model is called without a mask. `packed` rows hold several documents. With `prefixes`, a prefix that
    rows share is run once. `options` are passed to the model.
    """
    unpadding = Unpadding(model, shares_prefixes=prefixes)
    is_wrapped = any("forward" in vars(block) for block in unpadding.blocks)
    takes_bounds = attention_of(model) == "sdpa" or "flash" in attention_of(model)
    if not takes_bounds or is_wrapped or unpadding.is_observed() or _uses_positions(model):
        return None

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

    def agrees(tolerance: float) -> bool:
        expected = logits(partial(model, **flash_bounds(model, inputs.get("position_ids"))))
        with unpadding.in_use():
            return is_close(logits(partial(unpadding.call, real)), expected, tolerance)

    def leaks_into(row: int) -> bool | None:
        others = ~mask
        others[1 - row, 2:] = True  # the rows may share their first two tokens
        with unpadding.in_use():
            return depends(model, ids, partial(logits, partial(unpadding.call, real), [row]), others)

    with fill_zero_weights(model), without_cache(model):
        return unpadding if precisely(model, agrees) and not leaks_into(0) and not leaks_into(1) else None


def _uses_positions(model: nn.Module) -> bool:
    """Return whether the model uses positions in a way that a trial could miss.

    A convolution can start at zero, Llama 4 scales only distant queries, and an expert may have a capacity.
    """
    names = ("attn_temperature_tuning", "expert_capacity", "capacity_factor")
    return any(isinstance(part, nn.Conv1d) or any(map(vars(part).get, names)) for part in model.modules())


def flash_works(device: torch.device) -> bool:
    """Return whether the flash kernel, in autocast's dtype, gives plain attention's results and gradients."""
    position_ids = torch.cat([torch.arange(length) for length in (5, 1, 130)])[None]
    sequences = Sequences.of(torch.ones_like(position_ids, dtype=torch.bool), position_ids, device)
    dtype = torch.get_autocast_dtype("cuda")
    *parts, upstream = (torch.randn(1, 136, heads, 64).to(device, dtype).requires_grad_() for heads in (4, 2, 2, 4))

    def with_gradients(output: Tensor) -> Tensor:
        gradients = torch.autograd.grad(output, parts, upstream.to(output.dtype))
        return torch.cat([item.float().flatten() for item in (output, *gradients)])

    def agrees(band: Band) -> bool:
        query, key, value = (part.float().transpose(1, 2) for part in parts)
        mask = (sequences.ids.mT == sequences.ids) & band.mask(136, device)
        plain = F.scaled_dot_product_attention(query, key, value, mask, scale=0.1, enable_gqa=True).transpose(1, 2)
        return is_close(with_gradients(flash(parts, sequences, band, 0.1)), with_gradients(plain), 2e-2)

    with full_precision(), torch.enable_grad():
        return all(map(agrees, [Band(-1, 0), Band(-1, -1), Band(3, 0), Band(3, 3)]))
