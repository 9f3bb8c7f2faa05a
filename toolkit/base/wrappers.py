"""Seeing through DDP, `torch.compile` and Accelerate's wrappers, and changing a model's mode for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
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
