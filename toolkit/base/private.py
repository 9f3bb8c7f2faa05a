"""The private names of dependencies that the helpers use. `tests/test_private.py` pins each of them."""

from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_any, tree_leaves, tree_map_only

__all__ = ["tree_any", "tree_leaves", "tree_map_only"]

# Accelerate


def prepared(accelerator: Any, kind: str) -> list[Any]:
    """Return the Accelerator's list of "models" (unwrapped), "optimizers", "schedulers" or "custom_objects"."""
    return getattr(accelerator, f"_{kind}")


def has_autocast(module: nn.Module) -> bool:
    """Return whether an Accelerator has built autocast into the module's `forward`."""
    return "_original_forward" in vars(module)


def set_accelerator_state(state: dict[str, Any]) -> None:
    """Replace the process-wide dict in which Accelerate keeps the precision."""
    import_module("accelerate.state").AcceleratorState._shared_state = state


# PyTorch: modules and tensors

PARAMETERS = "_parameters"
SUBMODULES = "_modules"
COMPILED_ORIGINAL = "_orig_mod"  # The submodule inside torch.compile's wrapper.
foreach_mul_ = torch._foreach_mul_


def write_count(item: Any) -> int:
    """Return how often a tensor has been written to, or 0 for anything else."""
    return getattr(item, "_version", 0)


# PyTorch: process groups and DDP


def training_timeout(device: torch.device) -> timedelta:
    """Return the timeout of the default process group."""
    world: Any = torch.distributed.group.WORLD
    try:
        return world._get_backend(device).options._timeout
    except (AttributeError, RuntimeError):
        return torch.distributed.default_pg_timeout


def running_ddp() -> DistributedDataParallel | None:
    """Return the DDP wrapper whose forward pass is running, if any."""
    return DistributedDataParallel._get_active_ddp_module()


def has_final_buckets(ddp: DistributedDataParallel) -> bool:
    return ddp._has_rebuilt_buckets


def rebuild_buckets(ddp: DistributedDataParallel) -> None:
    """Regroup DDP's gradient buckets in the order of the last backward pass."""
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()


def reduced_weights(ddp: DistributedDataParallel) -> list[Tensor]:
    """Return the weights whose gradients DDP averages: those that were trainable when it was created."""
    if "reduced_weights" not in vars(ddp):  # They never change, and are costly to find.
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
        vars(ddp)["reduced_weights"] = [weight for bucket in buckets for weight in bucket.parameters()]
    return vars(ddp)["reduced_weights"]


# PyTorch: FSDP2

LOCAL_TENSOR = "_local_tensor"  # A DTensor's rows. Unlike to_local(), this has no gradient function.


# transformers and datasets

SWAPS_KERNELS = "_use_kernels"  # Whether a change of a model's mode picks Hub kernels again.
