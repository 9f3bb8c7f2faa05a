"""Workarounds for DDP, so that a loop can freeze weights and a resumed run rounds like an unbroken one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from toolkit.base import private


@contextmanager
def frozen_weights_reduced(ddp: DistributedDataParallel | None) -> Iterator[None]:
    """Give the weights that the loop has frozen a throwaway gradient, since DDP waits for them."""
    expected = [] if ddp is None or ddp.find_unused_parameters else private.reduced_weights(ddp)
    frozen = [weight for weight in expected if not weight.requires_grad]
    for weight in frozen:
        weight.requires_grad_(True)
    try:
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)
            weight.grad = None


def settle_buckets(ddp: DistributedDataParallel) -> None:
    """Make DDP choose its final gradient buckets now, from a backward pass of zeros.

    DDP regroups its buckets after the first backward pass. On three or more processes that changes the order of
    summation, so the first step after a resume would round differently from the same step of an unbroken run.
    """
    if ddp.find_unused_parameters or ddp.static_graph or private.has_final_buckets(ddp):
        return
    if any(getattr(module, "sparse", False) for module in ddp.modules()):
        return  # Their buckets accept no dense gradient.
    reduced = set(private.reduced_weights(ddp))
    weights = [weight for weight in ddp.parameters() if weight in reduced]
    with torch.enable_grad(), frozen_weights_reduced(ddp):
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        (torch.stack([weight.sum() for weight in weights]).sum() * 0).backward()
    for weight in weights:
        weight.grad = None
    private.rebuild_buckets(ddp)


def settle_buckets_in_first_pass(module: nn.Module) -> None:
    """Call `settle_buckets` when the module first runs. An Accelerator keeps no DDP wrappers."""

    @torch.compiler.disable
    def settle(*_: Any) -> None:
        ddp = private.running_ddp()
        if ddp is not None and torch.is_grad_enabled():
            hook.remove()
            settle_buckets(ddp)

    hook = module.register_forward_pre_hook(settle)
