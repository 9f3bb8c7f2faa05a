"""Setting up for a run: the Accelerator, the model's device and wrappers, and the options of the process."""

import ctypes
import os
import platform
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, DynamoBackend
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import deterministic
from torch.utils.checkpoint import checkpoint

from toolkit.accelerator import create_accelerator, make_current
from toolkit.base import private
from toolkit.base.errors import ToolkitError, is_out_of_memory
from toolkit.base.seeds import seeded
from toolkit.base.tensors import batch_to_device
from toolkit.base.wrappers import all_modules, find_ddp, modes_kept, reshard, shards_of
from toolkit.distributed.ddp import settle_buckets
from toolkit.distributed.launcher import asks_for_activation_checkpointing
from toolkit.distributed.ranks import on_all
from toolkit.loss import as_loss
from toolkit.models.blocks import has_experts, is_stock, layerdrop_of
from toolkit.models.fast_paths import FastPaths
from toolkit.models.fsdp import shard_model
from toolkit.models.placement import choose_kernels, fix_threads, should_shard
from toolkit.models.trial import Hooks
from toolkit.precision import precision_of, upcast_weights
from toolkit.run.held import modules_for_the_device, reachable, state_kept
from toolkit.run.objective import LossModule, Objective, is_built_in
from toolkit.settings.run import Settings
from toolkit.window import BatchInfo, fetch

# glibc's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_MMAP_MAX, each with its value in a run and its usual value.
MALLOC_OPTIONS = {-1: (-1, 2**26), -3: (2**25, 2**25), -4: (0, 65536)}


def accelerator_for(settings: Settings, given: Accelerator | None) -> Accelerator:
    """Return the `given` Accelerator if it suits the settings, or create one."""
    if given is None:
        return create_accelerator(settings.precision, threads=settings.threads)
    if settings.precision not in ("auto", precision_of(given)):
        raise ToolkitError(f"The settings ask for {settings.precision}, but the Accelerator has {precision_of(given)}.")
    make_current(given)
    if settings.threads is not None:
        torch.set_num_threads(settings.threads)
    return given


@dataclass
class Prepared:
    """A model and an objective that are ready to run.

    `wrapped` is `loss_module` as Accelerate has wrapped it. `state` holds the user's further objects.
    """

    accelerator: Accelerator
    settings: Settings
    model: nn.Module
    objective: Objective
    fast_paths: FastPaths
    loss_module: LossModule
    wrapped: nn.Module
    state: Collection[Any] = ()
    training: bool = True
    generated_at_once: int = 1  # An evaluation that generates may take this many examples, if that is more than a pass.

    @contextmanager
    def trial(self) -> Iterator[None]:
        """On exit, restore the random generators, the model's buffers and hooks, the objective and `state`."""
        weights = [weight for item in self.state if isinstance(item, nn.Module) for weight in item.parameters()]
        held = reachable([self.objective, *self.state, *weights], self.model)
        hooks = Hooks([*self.model.modules(), *(item for item in held if isinstance(item, nn.Module))])
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]  # such as batch norm's statistics
        with seeded(0, self.accelerator.device), state_kept(held), hooks.kept():
            try:
                yield
            finally:
                reshard([self.model])
                for buffer, before in buffers:
                    buffer.detach().copy_(before)

    def trial_pass(self, batch: Any) -> None:
        """Run a forward pass that bypasses DDP. Call it inside `trial`."""
        self.loss_module(batch_to_device(batch, self.accelerator.device))
        reshard([self.model])


def prepare(
    accelerator: Accelerator,
    model: Any,
    objective: Objective,
    settings: Settings,
    data: Any,
    optimizers: Collection[Optimizer] = (),
    state: Collection[Any] = (),
    *,
    training: bool = True,
) -> Prepared:
    """Place the model, have the objective check it on `data`, and wrap both for autocast and gradient sync.

    This fills in the precision in `settings`, and what the launcher's config adds to them.
    """
    if find_ddp(model) is not None or private.has_autocast(model):
        raise ToolkitError("The model has been through accelerator.prepare. Give the Run a plain one.")
    if accelerator.state.dynamo_plugin.backend != DynamoBackend.NO:
        raise ToolkitError("A Run compiles the model itself. Launch with --dynamo_backend no, and use --compile.")
    settings.gradient_checkpointing |= asks_for_activation_checkpointing()
    place(accelerator, model, settings, optimizers)

    # This is the only switch for the fast paths. The objective tries those that suit it when it checks the model.
    fast_paths = FastPaths(model) if settings.fast_paths else FastPaths()
    inner = [item for item in reachable([objective], model) if isinstance(item, Objective) and item is not objective]
    loss_module = LossModule(model, objective, fast_paths, inner)
    _place_held_modules(accelerator, model, objective, settings)
    with accelerator.autocast(), loss_module.attach():
        objective.check(model, data)

    if settings.gradient_checkpointing and not enable_gradient_checkpointing(model):
        raise ToolkitError(f"{type(model).__name__} does not offer --gradient-checkpointing.")
    prepared = Prepared(accelerator, settings, model, objective, fast_paths, loss_module, loss_module, state, training)
    prepared.wrapped = _wrap(prepared, data)
    if training:
        loss_module.ensure_training(all_modules(loss_module))
    return prepared


def place(
    accelerator: Accelerator, model: nn.Module, settings: Settings, optimizers: Collection[Optimizer] = ()
) -> None:
    """Put the model on the device, or shard it, with trainable weights in fp32 and the kernels that it will keep."""
    fix_threads(settings)
    settings.precision = precision_of(accelerator)
    upcast_weights(model, frozen=settings.precision == "fp32")
    is_sharded = shards_of(model) is not None
    settings.shard = should_shard(accelerator, settings) or is_sharded
    if settings.shard and not is_sharded:
        shard_model(accelerator, model, settings.shard_group_size, optimizers, in_half=settings.fast_paths)
    elif not is_sharded and not getattr(model, "is_quantized", False):  # Some quantised weights cannot be moved.
        model.to(accelerator.device)
    choose_kernels(model, wanted=settings.hub_kernels)
    if accelerator.device.type == "cuda" and hasattr(model, "save_pretrained"):
        _avoid_slow_kernels(accelerator.device)


def _avoid_slow_kernels(device: torch.device) -> None:
    """Change two choices of kernel in transformers, for the rest of the process."""
    from transformers.integrations import moe, sdpa_attention

    # Only the flash kernel and the quadratic one take grouped keys. Repeated keys suit the memory-efficient one.
    if not torch.backends.cuda.is_flash_attention_available() or torch.cuda.get_device_capability(device) < (8, 0):
        sdpa_attention.use_gqa_in_sdpa = lambda *_: False
    multiply = getattr(moe, private.EXPERTS_PRODUCT)
    if not isinstance(multiply, partial):
        setattr(moe, private.EXPERTS_PRODUCT, partial(_autocast_experts, multiply))


def _autocast_experts(multiply: Callable[..., Tensor], tokens: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """Multiply by fp32 experts in autocast's dtype. The backward pass casts them again, so no copy is kept."""
    is_aligned = weight.shape[1] % 8 == weight.shape[2] % 8 == 0  # The kernel takes rows of a multiple of 16 bytes.
    if not (weight.is_cuda and torch.is_autocast_enabled("cuda") and weight.dtype == torch.float32 and is_aligned):
        return multiply(tokens, weight, offs)
    tokens = tokens.to(torch.get_autocast_dtype("cuda"))
    return checkpoint(lambda rows, own: multiply(rows, own.to(rows.dtype), offs), tokens, weight, use_reentrant=False)


def _place_held_modules(accelerator: Accelerator, model: nn.Module, objective: Objective, settings: Settings) -> None:
    """Move the objective's modules, such as a teacher, unless they have no weights or are on a device already."""
    models_own = set(model.parameters())
    for module in modules_for_the_device(objective, model):
        devices = {weight.device.type for weight in module.parameters() if weight not in models_own}
        if module is objective or (devices == {"cpu"} and shards_of(module) is None):
            module.to(accelerator.device)
        choose_kernels(module, wanted=settings.hub_kernels)


def enable_gradient_checkpointing(model: Any) -> bool:
    """Turn on gradient checkpointing. Return False if the model does not offer it."""
    if not getattr(model, "supports_gradient_checkpointing", False):
        return False
    # Newer versions of transformers have renamed the method, and warn about the old name.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    return True


def _wrap(prepared: Prepared, data: Any) -> nn.Module:
    """Return the loss module with autocast, and with DDP unless the model is sharded or frozen."""
    accelerator = prepared.accelerator
    module = prepared.loss_module
    model = prepared.model
    if shards_of(model) is not None or not any(weight.requires_grad for weight in model.parameters()):
        return accelerator.prepare_model(module, device_placement=False, evaluation_mode=True)
    given = accelerator.ddp_handler
    # A weight that some batches leave unused works on one process, so it has to work on several.
    if given is None and accelerator.num_processes > 1 and _may_leave_weights_unused(prepared, data):
        accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=True)
        module.idle = nn.Parameter(torch.zeros(1))  # DDP prints a long warning if it seeks unused weights in vain.
    try:
        wrapped = accelerator.prepare_model(module)
    finally:
        accelerator.ddp_handler = given
    ddp = find_ddp(wrapped)
    if ddp is not None:
        settle_buckets(ddp)
    return wrapped


def _may_leave_weights_unused(prepared: Prepared, data: Any) -> bool:
    """Return False only if no code chooses by the batch, and a trial pass gives every trainable weight a gradient.

    DDP has to be told to look for unused weights, which costs every step a wait.
    """
    model = prepared.model
    objective = prepared.objective
    if not is_built_in(objective) or not is_stock(model) or has_experts(model) or layerdrop_of(model):
        return True

    def leaves_some() -> bool:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        batch = objective.collate([objective.augment(example, 0) for example in fetch(data, [0])])
        batch = batch_to_device(batch, prepared.accelerator.device)
        try:
            with prepared.accelerator.autocast():
                loss = as_loss(prepared.loss_module(batch), batch, BatchInfo())
            return any(found is None for found in torch.autograd.grad(loss.sums.sum(), weights, allow_unused=True))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return True

    with prepared.trial(), modes_kept(model), torch.enable_grad():
        model.train()
        return any(on_all(prepared.accelerator, leaves_some))


def shard_mirrors(accelerator: Accelerator, model: nn.Module, objects: Iterable[Any]) -> None:
    """Shard modules with a sharded model's shapes, such as an average of it, so that their weights can be combined."""
    shards = shards_of(model)
    if shards is None:
        return
    shapes = [weight.shape for weight in model.parameters()]
    for item in objects:
        if isinstance(item, nn.Module) and [weight.shape for weight in item.parameters()] == shapes:
            shard_model(accelerator, item, shards.group_size)


# Options of the whole process, which last only while a run works


@contextmanager
def freed_memory_kept(device: torch.device) -> Iterator[None]:
    """Stop glibc from giving freed tensors back to the system, which costs the next step a page fault for every 4 KB.

    If the user has tuned the allocator in the environment, it is left alone.
    """
    is_tuned = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    with ExitStack() as undo:
        if device.type == "cpu" and platform.libc_ver()[0] == "glibc" and not is_tuned:
            libc = ctypes.CDLL(None)
            undo.callback(libc.malloc_trim, 0)
            for option, (keeping, usual) in MALLOC_OPTIONS.items():
                undo.callback(libc.mallopt, option, usual)
                libc.mallopt(option, keeping)
        yield


@contextmanager
def kernel_options(device: torch.device, settings: Settings) -> Iterator[None]:
    """Apply --deterministic and --tf32, and restore the earlier options on exit."""
    with ExitStack() as undo, deterministic_kernels(settings.deterministic):
        if settings.tf32 and device.type == "cuda":
            # torch has an old and a new switch, and reading the old one raises unless they agree. Writing it sets both.
            products = torch.backends.cuda.matmul
            undo.callback(setattr, products, "fp32_precision", products.fp32_precision)
            undo.callback(setattr, products, "allow_tf32", products.fp32_precision == "tf32")
            products.allow_tf32 = True
        yield


@contextmanager
def deterministic_kernels(wanted: bool) -> Iterator[None]:
    with ExitStack() as undo:
        if wanted:
            was_on = torch.are_deterministic_algorithms_enabled()
            only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
            torch.use_deterministic_algorithms(True)
            # Benchmarking chooses kernels by timing them. Filling costs a pass over each new tensor.
            for holder, name in (torch.backends.cudnn, "benchmark"), (deterministic, "fill_uninitialized_memory"):
                undo.callback(setattr, holder, name, getattr(holder, name))
                setattr(holder, name, False)
        yield
