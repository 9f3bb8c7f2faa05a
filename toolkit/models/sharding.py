"""Building a model so that, if it is sharded, no process but the main one has to hold all of it."""

import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import nn

from toolkit.base.console import note
from toolkit.distributed.launcher import launcher_sharding
from toolkit.distributed.ordered_sum import fix_threads
from toolkit.distributed.ranks import main_first, on_main
from toolkit.models.fsdp import shard_model
from toolkit.models.hub_kernels import choose_kernels
from toolkit.settings.run import Settings

M = TypeVar("M", bound=nn.Module)


def asks_to_shard(settings: Settings) -> bool:
    return settings.shard or settings.shard_group_size is not None or launcher_sharding().asked


def should_shard(accelerator: Accelerator, settings: Settings) -> bool:
    return asks_to_shard(settings) and accelerator.num_processes > 1


def build_once(accelerator: Accelerator, settings: Settings, build: Callable[[], M]) -> M:
    """The model that `build` makes, on the device. All ranks call it, outside `main_first`.

    If the settings shard it, only the main process builds it, in main memory. The others get it without its weights,
    and then their shares of those.
    """
    fix_threads(settings)
    if should_shard(accelerator, settings):
        model = _build_sharded(accelerator, settings, build)
    else:
        with main_first(accelerator):
            model = build()
        if not getattr(model, "is_quantized", False):
            model.to(accelerator.device)
    choose_kernels(model, wanted=settings.hub_kernels)
    return model


def _build_sharded(accelerator: Accelerator, settings: Settings, build: Callable[[], M]) -> M:
    built: list[M] = []

    def outline() -> bytes | None:
        built.append(build())
        buffer = io.BytesIO()
        try:
            _Outliner(buffer).dump(built[0])
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
            note(f"the model cannot be pickled ({error}), so each process builds a whole one before it is sharded.")
            return None
        return buffer.getvalue()

    pickled = on_main(accelerator, outline)
    model = built.pop() if built else pickle.loads(pickled) if pickled else build()
    shard_model(accelerator, model, settings.shard_group_size, in_half=settings.fast_paths)
    return model


class _Outliner(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, nn.Parameter):
            return _placeholder, (item.shape, item.dtype, item.requires_grad)
        return NotImplemented


def _placeholder(shape: torch.Size, dtype: torch.dtype, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad)
