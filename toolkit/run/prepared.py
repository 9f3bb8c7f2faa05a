"""A model and its objective made ready: on the device, checked, and wrapped for autocast and gradient sync."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, DynamoBackend
from torch import nn
from torch.optim import Optimizer

from toolkit.accelerator import create_accelerator, make_current
from toolkit.base import private
from toolkit.base.console import note
from toolkit.base.errors import ToolkitError, is_out_of_memory
from toolkit.base.seeds import seeded
from toolkit.base.tensors import batch_to_device
from toolkit.base.wrappers import find_ddp, in_pass, modes_kept, shards_of
from toolkit.distributed.ddp import settle_buckets
from toolkit.distributed.launcher import launcher_sharding
from toolkit.distributed.ordered_sum import fix_threads
from toolkit.distributed.ranks import on_all
from toolkit.loaders import fetch
from toolkit.loss import as_loss
from toolkit.models.blocks import has_experts, is_stock, layerdrop_of
from toolkit.models.fast_paths import FastPaths
from toolkit.models.fsdp import shard_model
from toolkit.models.placement import asks_to_shard, choose_kernels, should_shard
from toolkit.models.trial import Hooks, settle
from toolkit.precision import DTYPES, precision_of, upcast_weights
from toolkit.run.held import modules_for_the_device, reachable, state_kept
from toolkit.run.objective import Objective, is_built_in
from toolkit.settings.run import Settings
from toolkit.window import BatchInfo


class LossModule(nn.Module):
    """With the loss inside the wrappers, an objective may call any part of the model and still get autocast and
    gradient sync. The user's model itself is never wrapped, so another run can take it as it is."""

    def __init__(self, model: nn.Module, objective: Objective, fast_paths: FastPaths) -> None:
        super().__init__()
        self.model = model
        self.objective = objective
        self.fast_paths = fast_paths
        self.objectives = [item for item in reachable([objective], model) if isinstance(item, Objective)]
        self._frozen_norms = _frozen_norms(model)
        self._modes_in_training: list[bool] = []

    def forward(self, batch: Any, whole_batch: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        with self.lent(whole_batch):
            return in_pass(self.model, partial(self.objective, self.model, batch, **options))

    @contextmanager
    def lent(self, whole_batch: Callable[..., Any] | None = None) -> Iterator[None]:
        """Inside, the objective and any objectives that it holds have `fast_paths`, and a way to the whole batch."""
        for objective in self.objectives:
            objective.fast_paths = self.fast_paths
            objective.over_whole_batch = whole_batch
        try:
            yield
        finally:
            for objective in self.objectives:
                del objective.fast_paths
                del objective.over_whole_batch

    def train(self, mode: bool = True) -> Self:
        """A frozen part of the objective, such as a teacher, stays in the mode that it was given in."""
        parts = self.objective.modules() if isinstance(self.objective, nn.Module) else ()
        frozen = {
            inner for part in parts if part is not self.objective and _is_frozen(part) for inner in part.modules()
        }
        modes = {part: part.training for part in frozen.difference(self.model.modules())}
        super().train(mode)
        for part, training in modes.items():
            part.training = training
        for layer in self._frozen_norms:
            layer.eval()
        return self

    def ensure_training(self, modules: list[nn.Module]) -> None:
        """Before every step, so that a `model.eval()` in the loop does not last. `modules` are all of its own."""
        if [module.training for module in modules] != self._modes_in_training:
            self.train()
            self._modes_in_training = [module.training for module in modules]


def _is_frozen(module: nn.Module) -> bool:
    return {weight.requires_grad for weight in module.parameters()} == {False}


def _frozen_norms(model: nn.Module) -> list[nn.Module]:
    """Layers with running statistics that were left in eval mode on purpose: under a training parent, by themselves
    or within a part with no trainable weights.

    Eval mode alone shows no purpose: `from_pretrained` leaves a whole model in it, and peft wraps that as it is.
    """
    parts = [part for parent in model.modules() if parent.training for part in parent.children() if not part.training]
    found = []
    for part in parts:
        layers = [part] if any(weight.requires_grad for weight in part.parameters()) else part.modules()
        found += [layer for layer in layers if getattr(layer, "track_running_stats", False) and not layer.training]
    return found


@dataclass
class Prepared:
    """`wrapped` is `loss_module` as Accelerate has wrapped it. `state` holds the user's further objects."""

    accelerator: Accelerator
    settings: Settings
    model: nn.Module
    objective: Objective
    fast_paths: FastPaths
    loss_module: LossModule
    wrapped: nn.Module
    state: Collection[Any] = ()

    @contextmanager
    def trial(self) -> Iterator[None]:
        """What runs inside leaves no trace in the generators, the model's buffers, the objective or `state`."""
        weights = [weight for item in self.state if isinstance(item, nn.Module) for weight in item.parameters()]
        held = reachable([self.objective, *self.state, *weights], self.model)
        hooks = Hooks([*self.model.modules(), *(item for item in held if isinstance(item, nn.Module))])
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]  # such as batch norm's statistics
        with seeded(0, self.accelerator.device), state_kept(held), hooks.kept():
            try:
                yield
            finally:
                settle(self.model)
                for buffer, before in buffers:
                    buffer.detach().copy_(before)

    def trial_pass(self, batch: Any) -> None:
        """A forward pass for `trial`, of which DDP knows nothing."""
        self.loss_module(batch_to_device(batch, self.accelerator.device))
        settle(self.model)


def prepare(
    accelerator: Accelerator,
    model: Any,
    objective: Objective,
    settings: Settings,
    data: Any,
    optimizers: Collection[Optimizer] = (),
    state: Collection[Any] = (),
) -> Prepared:
    """It records in `settings` the precision, and what the launcher's config has added to them."""
    _refuse_other_wrappers(accelerator, model)
    fix_threads(settings)
    settings.precision = precision_of(accelerator)
    settings.gradient_checkpointing |= launcher_sharding().checkpoints_activations
    place(accelerator, model, settings, optimizers)

    # The one switch of the fast paths. The objective tries those that suit it as it checks the model.
    fast_paths = FastPaths(model) if settings.fast_paths else FastPaths()
    loss_module = LossModule(model, objective, fast_paths)
    _place_held_modules(accelerator, model, objective, settings)
    with accelerator.autocast(), loss_module.lent():
        objective.check(model, data)

    if settings.gradient_checkpointing:
        _enable_gradient_checkpointing(model)
    prepared = Prepared(accelerator, settings, model, objective, fast_paths, loss_module, loss_module, state)
    prepared.wrapped = _wrap(prepared, data)
    return prepared


def _refuse_other_wrappers(accelerator: Accelerator, model: nn.Module) -> None:
    if find_ddp(model) is not None or private.has_autocast(model):
        raise ToolkitError(
            "The model has been through accelerator.prepare. A Run prepares it itself: pass a plain one."
        )
    if accelerator.state.dynamo_plugin.backend != DynamoBackend.NO:
        raise ToolkitError(
            "The launcher's --dynamo_backend would compile the model so that results depend on where the run was "
            "resumed. Launch with --dynamo_backend no, and use --compile."
        )


def place(accelerator: Accelerator, model: nn.Module, settings: Settings, optimizers: Collection[Optimizer]) -> None:
    """On the device or sharded, in fp32, with the kernels that it will keep."""
    upcast_weights(model, frozen=settings.precision == "fp32")
    if asks_to_shard(settings) and accelerator.num_processes == 1:
        note("there is one process, so nothing is sharded.")
    settings.shard = should_shard(accelerator, settings) or shards_of(model) is not None
    if settings.shard:
        _shard(accelerator, model, settings, optimizers)
    elif not getattr(model, "is_quantized", False):  # its loader has placed it, and some kinds cannot be moved
        model.to(accelerator.device)
    choose_kernels(model, wanted=settings.hub_kernels)


def _place_held_modules(accelerator: Accelerator, model: nn.Module, objective: Objective, settings: Settings) -> None:
    """Such as a teacher. One with no weights, or with any on a device already, is left where it is."""
    models_own = set(model.parameters())
    for module in modules_for_the_device(objective, model):
        devices = {weight.device.type for weight in module.parameters() if weight not in models_own}
        if module is objective or (devices == {"cpu"} and shards_of(module) is None):
            module.to(accelerator.device)
        choose_kernels(module, wanted=settings.hub_kernels)


def _shard(accelerator: Accelerator, model: nn.Module, settings: Settings, optimizers: Collection[Optimizer]) -> None:
    shards = shards_of(model)
    if shards is not None:
        if shards.half_dtype not in (None, DTYPES[settings.precision]):
            note(f"the model was sharded for {shards.half_dtype}, to which its blocks' gradients are still rounded.")
        return
    shard_model(accelerator, model, settings.shard_group_size, optimizers, in_half=settings.fast_paths)


def _enable_gradient_checkpointing(model: Any) -> None:
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise ToolkitError(
            f"{type(model).__name__} does not offer gradient checkpointing. Drop --gradient-checkpointing, or "
            "call torch.utils.checkpoint in its forward."
        )
    model.gradient_checkpointing_enable({"use_reentrant": False})


def _wrap(prepared: Prepared, data: Any) -> nn.Module:
    accelerator = prepared.accelerator
    module = prepared.loss_module
    model = prepared.model
    if shards_of(model) is not None or not any(weight.requires_grad for weight in model.parameters()):
        return accelerator.prepare_model(module, device_placement=False, evaluation_mode=True)  # autocast, no DDP
    given = accelerator.ddp_handler
    # A weight that some batches leave unused works on one process, so it has to work on several.
    if given is None and accelerator.num_processes > 1 and _may_leave_weights_unused(prepared, data):
        accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=True)
        module.idle = nn.Parameter(torch.zeros(1))  # DDP prints a long warning if it seeks unused weights in vain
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


def accelerator_for(settings: Settings, given: Accelerator | None) -> Accelerator:
    if given is None:
        return create_accelerator(settings.precision, threads=settings.threads)
    if settings.precision not in ("auto", precision_of(given)):
        raise ToolkitError(
            f"The settings ask for {settings.precision}, but the Accelerator runs in {precision_of(given)}. "
            "Create it with create_accelerator(settings.precision)."
        )
    make_current(given)
    if settings.threads is not None:
        torch.set_num_threads(settings.threads)
    return given


def shard_mirrors(accelerator: Accelerator, model: nn.Module, objects: Iterable[Any]) -> None:
    """Shard modules with a sharded model's shapes, such as an average of it, so that their weights can be combined."""
    shards = shards_of(model)
    if shards is None:
        return
    shapes = [weight.shape for weight in model.parameters()]
    for item in objects:
        if isinstance(item, nn.Module) and [weight.shape for weight in item.parameters()] == shapes:
            shard_model(accelerator, item, shards.group_size)
