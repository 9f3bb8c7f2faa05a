"""The private names of dependencies that only `Run`, sharding and the models use. `tests/test_private.py` pins them."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

# PyTorch: modules and tensors

BUFFERS = "_buffers"
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
STATE_DICT_HOOKS = "_state_dict_pre_hooks"
foreach_add_ = torch._foreach_add_
foreach_lerp = torch._foreach_lerp
foreach_lerp_ = torch._foreach_lerp_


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
    ("torch.fx.experimental._config", "use_duck_shape", False),  # Sizes that are equal by chance may differ later.
]


def mark_dynamic(tensor: Tensor, dimension: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


# PyTorch: process groups and DDP


def reset_reducer(ddp: DistributedDataParallel) -> None:
    ddp.reducer._reset_state()


# PyTorch: FSDP2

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

ATTENTION = "_attn_implementation_internal"  # Setting this on a config leaves its sub-configs alone.
BLOCK_CLASSES = "_no_split_modules"
HAS_ADAPTER = "_hf_peft_config_loaded"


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
