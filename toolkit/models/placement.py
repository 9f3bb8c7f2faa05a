"""Putting a model on its device, whole or sharded, with the kernels that it keeps for the whole run."""

import importlib.util
import io
import logging
import pickle
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import nn

from toolkit.accelerator import leave_out_cudnn_attention
from toolkit.base.console import note
from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.private import SWAPS_KERNELS
from toolkit.distributed.launcher import asks_for_fsdp
from toolkit.distributed.ranks import main_first, on_main
from toolkit.models.fsdp import shard_model
from toolkit.settings.run import Settings

M = TypeVar("M", bound=nn.Module)
PLANNED_PROCESSES = 2  # With --deterministic, no default may depend on the real process count.


def processes_planned_for(accelerator: Accelerator, settings: Settings) -> int:
    """Return the process count on which the default micro-batch size and the choice to compile depend."""
    return PLANNED_PROCESSES if settings.deterministic else accelerator.num_processes


def fix_threads(settings: Settings, earlier: int | None = None) -> None:
    """Use one thread, unless the settings or an `earlier` launch say more. A CPU's rounding depends on threads."""
    if settings.deterministic:
        torch.set_num_threads(settings.threads or earlier or 1)


def asks_to_shard(settings: Settings) -> bool:
    return settings.shard or settings.shard_group_size is not None or asks_for_fsdp()


def should_shard(accelerator: Accelerator, settings: Settings) -> bool:
    return asks_to_shard(settings) and accelerator.num_processes > 1


def build_once(accelerator: Accelerator, settings: Settings, build: Callable[[], M]) -> M:
    """Return the model that `build` makes, on the device. All processes call this, outside `main_first`.

    If the settings shard the model, only the main process builds it, in main memory. The other processes receive the
    model without its weights, and then their shards.
    """
    fix_threads(settings)
    if should_shard(accelerator, settings):
        model = _build_on_main(accelerator, build)
        shard_model(accelerator, model, settings.shard_group_size, in_half=settings.fast_paths)
    else:
        with main_first(accelerator):
            model = build()
        if not getattr(model, "is_quantized", False):
            model.to(accelerator.device)
    choose_kernels(model, wanted=settings.hub_kernels)
    return model


def _build_on_main(accelerator: Accelerator, build: Callable[[], M]) -> M:
    """Return the whole model on the main process, and a copy with weights on `meta` on the others."""
    built: list[M] = []

    def build_and_pickle() -> bytes | None:
        built.append(build())
        buffer = io.BytesIO()
        try:
            _WeightlessPickler(buffer).dump(built[0])
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
            note(f"the model cannot be pickled ({error}), so each process builds a whole one before it is sharded.")
            return None
        return buffer.getvalue()

    pickled = on_main(accelerator, build_and_pickle)
    if built:
        return built.pop()
    return pickle.loads(pickled) if pickled else build()


class _WeightlessPickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, nn.Parameter):
            return _meta_parameter, (item.shape, item.dtype, item.requires_grad)
        return NotImplemented


def _meta_parameter(shape: torch.Size, dtype: torch.dtype, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad)


def import_bitsandbytes() -> None:
    """Import bitsandbytes, if it is installed, before peft or transformers does.

    On some CPUs, its import downloads and runs a kernel from the Hub, which training never uses. Hiding the `kernels`
    package prevents that.
    """
    if "bitsandbytes" in sys.modules or importlib.util.find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It would ask to install `kernels`.
    modules: dict[str, Any] = sys.modules
    kernels = modules.get("kernels")
    modules["kernels"] = None
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels is not None:
            modules["kernels"] = kernels


def choose_kernels(model: Any, *, wanted: bool) -> None:
    """Give a model that is on its device the Hub's training kernels if they are `wanted`, or else PyTorch's own code.

    transformers would swap kernels at each change between `train()` and `eval()`. Choosing them once makes the trials,
    the steps and the evaluations compute with the same code.
    """
    leave_out_cudnn_attention()
    if not hasattr(type(model), "set_use_kernels"):
        for child in model.children():
            choose_kernels(child, wanted=wanted)
        return
    # The user has chosen kernels if there is a kernel_config, or if this version of transformers makes them opt-in.
    is_default = hasattr(model, "reset_kernels") and getattr(model, "kernel_config", None) is None
    if wanted or (model.use_kernels and not is_default):
        try:
            from kernels import Mode

            model.set_use_kernels(True, mode=Mode.TRAINING)
        except Exception as error:  # the Hub client and the kernels' loader raise many kinds
            raise ToolkitError(
                f"The Hub's kernels could not be loaded: {first_line(error)} Leave out --hub-kernels, and load a model "
                "of your own with use_kernels=False."
            ) from error
    elif model.use_kernels:
        model.reset_kernels()
    vars(model)[SWAPS_KERNELS] = False
