"""Finding and running the FSDP root of a model, which `models/fsdp.py` may have sharded."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from toolkit.base.wrappers import unwrap

T = TypeVar("T")
ATTRIBUTE = "_toolkit_shards"
REPLACED = "_toolkit_replaced"  # of a whole weight, whose place a sharded one has taken


def shards_of(model: nn.Module) -> Any:
    """The root that `model`, or a model inside it, was sharded under."""
    if not dist.is_available() or not dist.is_initialized():
        return None
    inner = unwrap(model)
    parts = (unwrap(part) for part in (inner, *inner.children()))
    return next(filter(None, (vars(part).get(ATTRIBUTE) for part in parts)), None)


def in_pass(model: nn.Module, work: Callable[[], T]) -> T:
    """Run `work`, which calls the model or its parts. If that is sharded, all ranks must do the same work."""
    shards = shards_of(model)
    if shards is None or shards.is_open:
        return work()
    shards.refresh()
    result = shards(work)
    if not torch.is_grad_enabled():
        shards.settle()
    return result


def in_own_pass(model: nn.Module, loss_fn: Callable[[Any, Any], T], batch: Any) -> T:
    """Call a loss function. A module that only holds a sharded model opens the pass in its own `forward`."""
    is_sharded = ATTRIBUTE in vars(unwrap(model))
    return in_pass(model, lambda: loss_fn(model, batch)) if is_sharded else loss_fn(model, batch)


def settle_all(models: Iterable[nn.Module]) -> None:
    """Split the weights of any sharded models again, after forward passes that no backward pass has followed."""
    for shards in filter(None, map(shards_of, models)):
        shards.settle()
