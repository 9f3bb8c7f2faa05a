"""A second causal model that is only run: a teacher, or a reference."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import torch
from torch import nn

from toolkit.distributed.shards import in_pass
from toolkit.models.fast.paths import FastPaths
from toolkit.tasks.causal_lm.objective import forward

T = TypeVar("T")


def frozen_paths(model: nn.Module, like: FastPaths) -> FastPaths:
    """Freeze it, and try on it the fast paths of the model that trains, which are `like`."""
    model.eval().requires_grad_(False)
    paths = FastPaths(None if like.model is None else model)
    paths.try_fused_loss(forward)
    if like.unpadding is not None:
        paths.try_unpadding(causal=True, prefixes=like.unpadding.shares_prefixes)
    return paths


def run_frozen(model: nn.Module, paths: FastPaths, like: FastPaths, work: Callable[[], T]) -> T:
    """`work` runs it. It skips padding whenever the model that trains does."""
    with torch.no_grad(), paths.in_training() if like.unpadding_now() else nullcontext():
        return in_pass(model, work)
