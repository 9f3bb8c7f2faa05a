"""Seeing through DDP, `torch.compile` and Accelerate's wrappers, and changing a model's mode for a while."""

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
    """The module under any DDP and compile wrappers, which are left as they are."""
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
    """`model.modules()` in another order, and several times as fast, since it builds no names."""
    found = [model]
    for module in found:
        children = vars(module)[SUBMODULES]
        if children:
            found += [child for child in children.values() if child is not None]
    return found


def weights_of(modules: list[nn.Module]) -> list[nn.Parameter]:
    """Those that the modules own directly, each once."""
    by_id = {id(weight): weight for module in modules for weight in vars(module)[PARAMETERS].values()}
    return [weight for weight in by_id.values() if weight is not None]


def optimized_weights(*optimizers: torch.optim.Optimizer) -> list[Any]:
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


def plain_name(name: str) -> str:
    """A parameter's name as it would be had no part of the model been compiled."""
    return name.replace(f"{COMPILED_ORIGINAL}.", "")


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    with modes_kept(model):
        model.eval()
        torch.clear_autocast_cache()
        try:
            yield
        finally:
            torch.clear_autocast_cache()


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Inside, a change of mode swaps no kernel. Afterwards each submodule is in its own mode again."""
    modes = [(module, module.training) for module in model.modules()]
    swapping = [module for module, _ in modes if vars(module).get(SWAPS_KERNELS)]
    for module in swapping:
        vars(module)[SWAPS_KERNELS] = False
    try:
        yield
    finally:
        for module, training in modes:  # parents first. A module's own `train` may do more than set the flag
            if module.training != training:
                module.train(training)
        for module in swapping:
            vars(module)[SWAPS_KERNELS] = True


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
