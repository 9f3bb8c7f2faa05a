"""The precision of the forward pass, and the parts that stay in fp32.

`accelerator.prepare` builds autocast into a model's `forward`. This module chooses the dtype, keeps the trainable
weights in fp32, and turns autocast off where it does harm.
"""

import functools
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Literal, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from torch import nn

from toolkit.base import private
from toolkit.base.console import note
from toolkit.base.errors import ToolkitError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HALF = (torch.bfloat16, torch.float16)

M = TypeVar("M", bound=nn.Module)


def has_native_bf16(device_type: str) -> bool:
    """Return whether the hardware computes in bf16. Emulated bf16 is slower than fp32."""
    if device_type == "cpu":
        features = torch.cpu.get_capabilities()
        return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    if device_type in ("cuda", "xpu"):
        return bool(torch.get_device_module(device_type).is_bf16_supported(including_emulation=False))
    return False


def choose_precision(requested: str, device_type: str) -> str:
    """Resolve "auto" from the launcher and then the hardware, and refuse what the device cannot do."""
    # The launcher writes "no" when nothing was asked, so "no" cannot be taken as a choice.
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if requested == "auto" and launcher == "no":
        if has_native_bf16(device_type):
            return "bf16"
        return "fp32" if device_type in ("cpu", "mps") else "fp16"

    chosen = launcher if requested == "auto" else requested
    if chosen not in DTYPES:
        raise ToolkitError(f"Precision {chosen} is not supported. --precision must be auto, fp32, bf16 or fp16.")
    if launcher not in ("no", chosen):
        note(f"--precision {chosen} overrides the launcher's mixed_precision {launcher}.")
    if chosen == "fp16" and device_type == "cpu":
        raise ToolkitError("fp16 needs a GPU. On a CPU, use --precision bf16 or fp32.")
    if chosen == "bf16" and device_type != "mps" and not has_native_bf16(device_type):
        note("this device has no native bf16, so it is emulated, which is slower than fp32.")
    return chosen


def precision_of(accelerator: Accelerator) -> Literal["fp32", "bf16", "fp16"]:
    """Return the precision that forward passes really use."""
    return accelerator.mixed_precision if accelerator.native_amp else "fp32"


def upcast_weights(model: M, *, frozen: bool = False) -> M:
    """Upcast trainable weights to fp32 in place, and frozen ones too if `frozen`. Ties are kept.

    In bf16, 1.0 + 0.001 is 1.0, so small updates vanish. Rotary frequencies that a cast has rounded are rebuilt.
    """
    for module in model.modules():
        weights = list(module.parameters(recurse=False))
        for weight in weights:
            if weight.dtype in HALF and (frozen or weight.requires_grad):
                weight.data = weight.data.float()
                weight.grad = None
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.dtype in HALF and name.endswith("inv_freq"):
                setattr(module, name, _rotary_frequencies(module, name).to(buffer.device))
            elif buffer.dtype in HALF and (frozen or any(weight.requires_grad for weight in weights)):
                setattr(module, name, buffer.float())
    return model


def _rotary_frequencies(module: nn.Module, name: str) -> torch.Tensor:
    try:
        return type(module)(module.config).get_buffer(name).float()
    except (AttributeError, TypeError) as error:
        raise ToolkitError(
            f"{type(module).__name__}.{name} was cast to half precision, which blurs distant positions, and cannot "
            "be rebuilt. Create the model in fp32, without .half() or .to(torch.bfloat16)."
        ) from error


def full_precision(*values: Any) -> Any:
    """Run a sensitive part in fp32 inside an autocast region.

    As a decorator, it upcasts the function's half-precision arguments, nested ones too. As a context, it upcasts
    the values that it is given: `with full_precision(q, k) as (q, k):`. Other dtypes pass untouched, gradients
    flow back through the casts, and results stay fp32.
    """
    if len(values) == 1 and callable(values[0]):
        return _FullPrecision(())(values[0])
    return _FullPrecision(values)


class _FullPrecision(ExitStack):
    def __init__(self, values: tuple[Any, ...]) -> None:
        super().__init__()
        self.values = values

    def __enter__(self) -> Any:
        for device_type in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device_type):
                self.enter_context(torch.autocast(device_type, enabled=False))
        values = convert_to_fp32(self.values)
        return values[0] if len(values) == 1 else values

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(function, nn.Module):
            raise ToolkitError("full_precision wraps functions. Write module.forward = full_precision(module.forward).")

        @functools.wraps(function)
        def in_fp32(*args: Any, **kwargs: Any) -> Any:
            with _FullPrecision((args, kwargs)) as (args, kwargs):
                return function(*args, **kwargs)

        return in_fp32


def require_fp32_weights(model: nn.Module, weights: list[nn.Parameter]) -> None:
    """Refuse the model if any of its trainable `weights` is in half precision."""
    for weight in weights:
        if weight.requires_grad and weight.dtype in HALF:
            name = next(name for name, other in model.named_parameters() if other is weight)
            raise ToolkitError(
                f"The trainable weight {name} is {weight.dtype}, in which small updates round to nothing. "
                "Call toolkit.upcast_weights(model) before creating the optimizer."
            )


def require_prepared_precision(accelerator: Accelerator, modules: Iterable[nn.Module]) -> None:
    """Refuse a model that was prepared for another precision, since `prepare` cannot be undone."""
    autocasts = any(map(private.has_autocast, modules))
    if accelerator.native_amp and not autocasts:
        raise ToolkitError(
            f"The model would run in fp32, not {accelerator.mixed_precision}: this Accelerator has not prepared it. "
            "Pass what accelerator.prepare returns, and create the model anew if an earlier Accelerator prepared it."
        )
    if autocasts and not accelerator.native_amp:
        raise ToolkitError(
            "The model would not run in fp32: an earlier Accelerator prepared it for mixed precision. "
            "Create the model anew, load its state_dict, and prepare that."
        )
