"""Reaching the objects inside the wrappers of DDP, FSDP, `torch.compile` and Accelerate, and switching their mode."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from toolkit.base.private import COMPILED_ORIGINAL, PARAMETERS, SUBMODULES, SWAPS_KERNELS


def unwrap(model: nn.Module) -> nn.Module:
    """Return the module inside any DDP and compile wrappers, without changing the wrappers."""
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    original = vars(model)[SUBMODULES].get(COMPILED_ORIGINAL)
    return model if original is None else unwrap(original)


def find_ddp(model: nn.Module) -> DistributedDataParallel | None:
    inner = vars(model)[SUBMODULES].get(COMPILED_ORIGINAL, model)
    return inner if isinstance(inner, DistributedDataParallel) else None


def unwrap_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def unwrap_scheduler(scheduler: Any) -> Any:
    return scheduler.scheduler if isinstance(scheduler, AcceleratedScheduler) else scheduler


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Return `model.modules()` in another order. This builds no names, so it is several times as fast."""
    found = [model]
    for module in found:
        children = vars(module)[SUBMODULES]
        if children:
            found += [child for child in children.values() if child is not None]
    return found


def weights_of(modules: list[nn.Module]) -> list[nn.Parameter]:
    """Return the weights that the modules own directly, each once."""
    by_id = {id(weight): weight for module in modules for weight in vars(module)[PARAMETERS].values()}
    return [weight for weight in by_id.values() if weight is not None]


def optimized_weights(*optimizers: torch.optim.Optimizer) -> list[Any]:
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


def plain_name(name: str) -> str:
    """Return the name that a parameter would have if no part of the model were compiled."""
    return name.replace(f"{COMPILED_ORIGINAL}.", "")


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in evaluation mode inside the block."""
    with modes_kept(model):
        model.eval()
        torch.clear_autocast_cache()
        try:
            yield
        finally:
            torch.clear_autocast_cache()


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Restore each submodule's training mode on exit. Inside the block, a change of mode swaps no Hub kernel."""
    modes = [(module, module.training) for module in model.modules()]
    swapping = [module for module, _ in modes if vars(module).get(SWAPS_KERNELS)]
    for module in swapping:
        vars(module)[SWAPS_KERNELS] = False
    try:
        yield
    finally:
        for module, training in modes:  # Parents come first. A module's `train` may do more than set the flag.
            if module.training != training:
                module.train(training)
        for module in swapping:
            vars(module)[SWAPS_KERNELS] = True


T = TypeVar("T")
SHARDS = "_toolkit_shards"  # This attribute of a sharded model holds its FSDP root. See `models/fsdp.py`.
REPLACED = "_toolkit_replaced"  # This attribute marks a weight that sharding has replaced.


def shards_of(model: nn.Module) -> Any:
    """Return the `Shards` root of a sharded model, or of a sharded child of `model`, or else None."""
    if not dist.is_available() or not dist.is_initialized():
        return None
    inner = unwrap(model)
    parts = (unwrap(part) for part in (inner, *inner.children()))
    return next(filter(None, (vars(part).get(SHARDS) for part in parts)), None)


def in_pass(model: nn.Module, work: Callable[[], T]) -> T:
    """Run `work`, which calls the model or its parts. If the model is sharded, every process must do the same work."""
    shards = shards_of(model)
    if shards is None or shards.is_open:
        return work()
    shards.refresh()
    result = shards(work)
    if not torch.is_grad_enabled():
        shards.settle()
    return result


def call_loss(loss_fn: Callable[[Any, Any], T], model: nn.Module, batch: Any) -> T:
    """Return `loss_fn(model, batch)`. For a sharded model, the whole function runs as one forward pass."""
    is_sharded = SHARDS in vars(unwrap(model))  # A module that only contains a sharded one opens its own pass.
    return in_pass(model, lambda: loss_fn(model, batch)) if is_sharded else loss_fn(model, batch)


def reshard(models: Iterable[nn.Module]) -> None:
    """Shard the weights of any sharded models again, after forward passes that had no backward pass."""
    for shards in filter(None, map(shards_of, models)):
        shards.settle()
