"""Choosing a model's kernels once, so that its trials, steps and evaluations compute with the same code.

transformers would fetch kernels from the Hub, and swap them at each change between `train()` and `eval()`.
"""

from typing import Any

from torch import nn

from toolkit.accelerator import leave_out_cudnn_attention
from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.private import SWAPS_KERNELS


def choose_kernels(model: nn.Module, *, wanted: bool) -> None:
    """Give a model that is on its device the Hub's training kernels, or PyTorch's own code, for good.

    Kernels are also taken as wanted for a model that cannot have got them by default: one with a `kernel_config`, or
    one from a version of transformers in which they are opt-in.
    """
    leave_out_cudnn_attention()
    for part in _outermost_models(model):
        is_default = hasattr(part, "reset_kernels") and getattr(part, "kernel_config", None) is None
        if wanted or (part.use_kernels and not is_default):
            _fetch(part)
        elif part.use_kernels:
            part.reset_kernels()
        vars(part)[SWAPS_KERNELS] = False  # which keeps those that it has


def _outermost_models(module: nn.Module) -> list[Any]:
    if hasattr(type(module), "set_use_kernels"):
        return [module]
    return [found for child in module.children() for found in _outermost_models(child)]


def _fetch(model: Any) -> None:
    try:
        from kernels import Mode

        model.set_use_kernels(True, mode=Mode.TRAINING)
    except Exception as error:  # the Hub client and the kernels' loader raise many kinds
        raise ToolkitError(
            f"The Hub's kernels could not be loaded: {first_line(error)} Leave out --hub-kernels, and load a model of "
            "your own with use_kernels=False."
        ) from error
