"""The private names of dependencies that the toolkit uses. `tests/test_private.py` pins each of them."""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from datetime import timedelta
from importlib import import_module
from typing import Any
from unittest.mock import patch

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
BUFFERS = "_buffers"
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
STATE_DICT_HOOKS = "_state_dict_pre_hooks"
foreach_add_ = torch._foreach_add_
foreach_lerp = torch._foreach_lerp
foreach_lerp_ = torch._foreach_lerp_
softmax_backward = torch._softmax_backward_data


def write_count(item: Any) -> int:
    """Return how often a tensor has been written to, or 0 for anything else."""
    return getattr(item, "_version", 0)


def hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    """Return the live dicts of all forward and backward hooks on these modules, including the global hooks."""
    kinds = FORWARD_HOOKS + BACKWARD_HOOKS
    tables = [getattr(nn.modules.module, f"_global{kind}") for kind in kinds]
    return tables + [vars(module)[kind] for module in modules for kind in kinds]


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def viewed_tensor(tensor: Tensor) -> Tensor | None:
    return tensor._base


# PyTorch's schedulers change these entries as they step. The rest of their state is their options.
SCHEDULER_POSITION = {"last_epoch", "_step_count", "_last_lr", "T_cur", "T_i", "best", "num_bad_epochs"}
SCHEDULER_POSITION |= {"cooldown_counter", "_is_initial"}


# PyTorch: the compiler

COMPILER_OPTIONS = [
    ("torch._dynamo.config", "skip_nnmodule_hook_guards", False),  # A hook that is added later must still run.
    ("torch._dynamo.config", "skip_fwd_side_effects_in_bwd_under_checkpoint", True),  # Checkpointing needs this.
    ("torch._functorch.config", "force_non_lazy_backward_lowering", True),  # Failures then show at once.
    ("torch._functorch.config", "backward_pass_autocast", "off"),  # Otherwise fp32 regions would be rounded.
    ("torch._inductor.config", "triton.mix_order_reduction", False),  # It guards on the number of tokens.
    ("torch.fx.experimental._config", "use_duck_shape", False),  # Sizes that are equal by chance may differ later.
]


def without_cascade_sums() -> AbstractContextManager[Any]:
    """Make Inductor use one CPU kernel for sums of any length. It would otherwise guard on 4,096 terms."""
    target = "torch._inductor.codegen.cpp.CppKernel.need_use_acc_helper"
    return patch(target, lambda _kernel, reduction, *_: reduction == "welford_reduce")


def mark_dynamic(tensor: Tensor, dimension: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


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


def reset_reducer(ddp: DistributedDataParallel) -> None:
    ddp.reducer._reset_state()


# PyTorch: FSDP2

LOCAL_TENSOR = "_local_tensor"  # A DTensor's rows. Unlike to_local(), this has no gradient function.
FSDP_MARK = "_is_fsdp_managed_module"
FSDP_STATE_PREFIX = "__composable_api"


def fsdp_initialise(root: Any) -> None:
    root._get_fsdp_state()._lazy_init()


def fsdp_refresh(root: Any) -> None:
    root._apply(lambda tensor: tensor, recurse=False)


def fsdp_reset_iteration(root: Any) -> None:
    if hasattr(root, "reset_iter_state"):  # Torch 2.13 added this.
        root.reset_iter_state()
        return
    state = root._get_fsdp_state()
    state._root_post_backward_final_callback()  # With no gradients, this only reshards and cleans up.
    state._state_ctx.iter_forward_root = None


def fsdp_reduce_unused_weights(root: Any, blocks: Iterable[Any]) -> None:
    """Make a weight that has no gradient send zeros."""
    if hasattr(root, "set_reduce_scatter_unused_params"):  # Torch 2.13 added this.
        root.set_reduce_scatter_unused_params(True)
        return
    for unit in [*blocks, root]:
        group = unit._get_fsdp_state()._fsdp_param_group
        if group is not None:
            group.post_backward = _sending_zeros(group)


def _sending_zeros(group: Any) -> Callable[..., None]:
    def post_backward(*_: Any) -> None:
        if group._training_state.name == "PRE_BACKWARD":
            for weight in (item.unsharded_param for item in group.fsdp_params):
                if weight.requires_grad and weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
        type(group).post_backward(group)

    return post_backward


# transformers and datasets

SWAPS_KERNELS = "_use_kernels"  # Whether a change of a model's mode picks Hub kernels again.
ATTENTION = "_attn_implementation_internal"  # Setting this on a config leaves its sub-configs alone.
BLOCK_CLASSES = "_no_split_modules"
HAS_ADAPTER = "_hf_peft_config_loaded"
EXPERTS_PRODUCT = "_grouped_mm"  # This function of `integrations.moe` multiplies each token by its expert.


def auto_class_takes(auto_class: Any, config: Any) -> bool:
    return type(config) in auto_class._model_mapping


def dataset_fingerprint(dataset: Any) -> str:
    return dataset._fingerprint


def file_if_any(model: str, name: str, revision: str | None) -> str | None:
    """Return the path of a file in a model's folder or Hub repository, or None if there is no such file."""
    from transformers.utils import cached_file

    return cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)


def forget_renamings(model: Any, patterns: Collection[str]) -> bool:
    """Keep `save_pretrained` from undoing these entries of the model's `key_mapping`. Return whether any was used."""
    conversions = getattr(model, "_weight_conversions", None) or []
    before = len(conversions)
    conversions[:] = [item for item in conversions if item.source_patterns[0] not in patterns]
    return len(conversions) < before
