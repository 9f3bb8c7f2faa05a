"""Sharding a model over the processes with FSDP2, block by block, and gathering it again to generate or export."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.base import private
from toolkit.base.errors import ToolkitError
from toolkit.base.private import (
    BLOCK_CLASSES,
    FORWARD_HOOKS,
    FSDP_MARK,
    FSDP_STATE_PREFIX,
    PARAMETERS,
    STATE_DICT_HOOKS,
    tree_any,
    tree_map_only,
)
from toolkit.base.tensors import is_sharded, local, own_rows, whole
from toolkit.base.wrappers import REPLACED, SHARDS, in_pass, shards_of, unwrap
from toolkit.distributed.ordered_sum import add_in_order, exchange_slices, stack_ranks
from toolkit.distributed.ranks import step_group
from toolkit.models.blocks import is_stock, layerdrop_of
from toolkit.precision import DTYPES, precision_of, upcast_weights

T = TypeVar("T")
LINEAR = ("Linear", "Conv1D")  # Conv1D is GPT-2's linear layer.


def shard(accelerator: Accelerator, *objects: Any, group_size: int | None = None) -> Any:
    """Do as `accelerator.prepare(*objects)` does, but split each model's weights over the processes with FSDP2.

    Models are changed in place, and the optimizers among `objects` are given the new weights. With a `group_size`,
    each group of that many processes holds one copy. On one process, nothing is split.
    """
    models = [item for item in objects if isinstance(item, nn.Module)]
    optimizers = [item for item in objects if isinstance(item, Optimizer)]
    if accelerator.distributed_type == "FSDP":
        raise ToolkitError("This Accelerator would shard by itself. Create it with toolkit.create_accelerator.")
    if not models or any(unwrap(model) in private.prepared(accelerator, "models") for model in models):
        raise ToolkitError("Call toolkit.shard in place of accelerator.prepare, with the model and its optimizer.")
    if accelerator.num_processes == 1:
        return accelerator.prepare(*(upcast_weights(item) if isinstance(item, nn.Module) else item for item in objects))
    for model in models:
        shard_model(accelerator, model, group_size, optimizers)
        _open_pass_in_forward(unwrap(model))
        accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)  # This adds no DDP.
    others = [item for item in objects if not isinstance(item, nn.Module)]
    prepared = iter(accelerator.prepare(*others, None, None))  # It returns a tuple only for two or more.
    result = tuple(item if isinstance(item, nn.Module) else next(prepared) for item in objects)
    return result if len(result) > 1 else result[0]


def _open_pass_in_forward(model: nn.Module) -> None:
    """Let the loop call the model anywhere, such as in another model's loss function."""
    forward = model.forward
    vars(model)["forward"] = wraps(forward)(lambda *args, **kwargs: in_pass(model, partial(forward, *args, **kwargs)))


class OrderedReduceScatter:
    """The ordered sum for one FSDP2 unit, which calls this in place of its reduce-scatter.

    FSDP would add a whole round's sum to the earlier ones. So FSDP is handed zeros, and keeps the first of those
    tensors as the unit's gradients, into which `finish` writes the sum. `replicas` are the ranks that hold the same
    shard.
    """

    def __init__(self, replicas: dist.ProcessGroup | None) -> None:
        self.replicas = replicas
        self.clear()

    def clear(self) -> None:
        self.total: Tensor | None = None
        self.gradients: Tensor | None = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any) -> None:
        by_rank = exchange_slices(input_tensor, group)
        if self.replicas is not None:
            by_rank = stack_ranks(by_rank, self.replicas).flatten(0, 1)
        self.total = add_in_order(self.total, by_rank)
        output_tensor.zero_()
        if self.gradients is None:
            self.gradients = output_tensor

    def finish(self) -> None:
        if self.gradients is not None and self.total is not None:
            self.gradients.copy_(self.total)
        self.clear()


class Shards(nn.Module):
    """The FSDP root around a model. It holds the weights outside the blocks, such as the embeddings and the head.

    Those weights are gathered during `shards(work)`, so `work` may call any part of the model. A block's weights are
    gathered only while it runs, so every rank must run the same blocks in the same order.
    """

    def __init__(self, accelerator: Accelerator, model: nn.Module, mesh: Any, in_half: bool) -> None:
        super().__init__()
        named = os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP", "").replace(",", " ").split()
        self.model = model
        self.blocks: list[Any] = _blocks(model, named)
        self.reshards = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "").lower() != "false"
        self.group_size = mesh.size(-1)
        self.is_open = False  # Whether a pass is running.
        self.hooks: set[int] = set()  # The ids of the forward hooks that sharding has added.

        # These blocks are gathered in half precision. Their norms belong to the root, which gathers them in fp32.
        self.halved = [block for block in self.blocks if in_half and _can_gather_in_half(block)]
        self.half_dtype = DTYPES[precision_of(accelerator)] if self.halved else None
        self.fp32_parts = nn.ModuleList(part for block in self.halved for part in _norms_of(block))

        self._group = step_group(accelerator)
        self._replicas = mesh.get_group("replicate") if mesh.ndim > 1 else None  # These ranks hold the same shards.
        # A transformers model runs all of its own layers.
        self._checks_order = bool(named) or not hasattr(model, "save_pretrained")
        self._ordered_sums: list[OrderedReduceScatter] = []
        self._running_norms = [layer for layer in model.modules() if getattr(layer, "track_running_stats", False)]
        self._watched: set[Tensor] = set()
        self._used: set[str] = set()
        self._places: dict[str, tuple[nn.Module, str]] = {}  # Each weight's module and key, by the weight's name.
        for name in dict(model.named_parameters()):
            owner, _, key = name.rpartition(".")
            self._places[name] = model.get_submodule(owner), key

    def forward(self, work: Callable[[], T]) -> T:
        self.is_open = True
        try:
            result = work()
            self.agree(-1)
            return result
        finally:
            self.is_open = False

    def agree(self, block: int, *_: Any) -> None:
        """Refuse ranks that are about to gather different blocks, since they would get each other's shards."""
        if self._checks_order and self.is_open:
            ends = torch.tensor([block, -block], device="cpu")
            dist.all_reduce(ends, dist.ReduceOp.MAX, self._group)
            if ends.sum():
                raise ToolkitError(
                    "The processes ran different blocks of the model, which --shard cannot do. Name the classes that "
                    "every pass runs, as in model._no_split_modules = ['Layer'], or leave out --shard."
                )

    def refresh(self) -> None:
        """Find the root's weights again. `model.to()` replaces them without telling the root."""
        private.fsdp_refresh(self)

    def settle(self) -> None:
        """Shard everything again, after forward passes that had no backward pass."""
        private.fsdp_reset_iteration(self)

    def before_backward(self, ordered: bool) -> bool:
        """Set up ordered sums if asked, and return whether they are in use. They cannot be turned off again."""
        if ordered and not self._ordered_sums:
            for unit in [*self.blocks, self]:
                self._ordered_sums.append(OrderedReduceScatter(self._replicas))
                unit.set_custom_reduce_scatter(self._ordered_sums[-1])  # type: ignore[operator]
        for ordered_sum in self._ordered_sums:
            ordered_sum.clear()
        return bool(self._ordered_sums)

    def after_backward(self) -> None:
        """Match DDP: a weight that no rank used gets no gradient, and running statistics are rank 0's."""
        for ordered_sum in self._ordered_sums:
            ordered_sum.finish()
        used = torch.tensor([name in self._used for name in self._places], dtype=torch.int32, device="cpu")
        dist.all_reduce(used, group=self._group)
        for name, ranks in zip(self._places, used.tolist(), strict=True):
            if not ranks:
                getattr(*self._places[name]).grad = None
        self._used.clear()
        for layer in self._running_norms:
            for buffer in layer.buffers(recurse=False):
                dist.broadcast(buffer, 0)

    def watch(self, names: list[str], *_: Any) -> None:
        """Record which of a unit's gathered weights get a gradient. This runs before the unit's forward pass."""
        for name in names:
            weight = getattr(*self._places[name])
            if weight.requires_grad and weight not in self._watched:
                self._watched.add(weight)
                weight.register_post_accumulate_grad_hook(partial(self._note_use, name))

    def _note_use(self, name: str, _weight: Tensor) -> None:
        self._used.add(name)


def shard_model(
    accelerator: Accelerator,
    model: nn.Module,
    group_size: int | None = None,
    optimizers: Collection[Optimizer] = (),
    *,
    in_half: bool = True,
) -> None:
    """Shard the main process's weights over the ranks, in place. Other ranks' weights may be on the meta device.

    No device ever holds more than its share, one block, and the weights outside the blocks. With a `group_size`, each
    group of that many ranks holds one copy. `in_half` lets blocks be gathered in the run's precision. Sharding replaces
    the weights, so `optimizers` are given the new ones.
    """
    model = unwrap(model)
    if shards_of(model) is not None:
        return
    _require_shardable(model)
    if any(optimizer.state for optimizer in optimizers):
        raise ToolkitError("The optimizer has state for whole weights already. To shard, pass a new one.")
    upcast_weights(model, frozen=precision_of(accelerator) == "fp32")
    mesh = _mesh(accelerator, group_size or accelerator.num_processes)
    shards = Shards(accelerator, model, mesh, in_half and accelerator.native_amp)

    names = {weight: name for name, weight in model.named_parameters()}
    slots = [
        (group["params"], index, names[weight])
        for optimizer in optimizers
        for group in optimizer.param_groups
        for index, weight in enumerate(group["params"])
        if weight in names
    ]
    for buffer in model.buffers():
        _take_from_main(buffer, accelerator.device)
    for unit in [*shards.blocks, shards]:
        earlier_hooks = _hook_ids(unit)
        _shard_unit(shards, unit, mesh, names, accelerator.device)
        shards.hooks |= _hook_ids(unit) - earlier_hooks
    # Ranks may use different weights, but must send alike.
    private.fsdp_reduce_unused_weights(shards, shards.blocks)
    _initialise(shards)
    for weights, index, name in slots:
        weights[index] = model.get_parameter(name)
    vars(model)[SHARDS] = shards  # As a submodule, it would make a cycle.


def _shard_unit(shards: Shards, unit: nn.Module, mesh: Any, names: dict[Any, str], device: torch.device) -> None:
    """Shard a block or the root. Its weights are removed from `names`, so that their memory can be freed."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # This import is slow.

    half_dtype = shards.half_dtype if unit in shards.halved else None
    for_root = set(shards.fp32_parts.parameters()) if half_dtype else set()
    own = [weight for weight in unit.parameters() if not is_sharded(weight) and weight not in for_root]
    for weight in own:
        _take_from_main(weight, device)
    ignored = for_root | {weight for weight in own if not weight.ndim}
    for weight in set(own) - ignored:
        setattr(weight, REPLACED, True)
    own_names = [names.pop(weight) for weight in own]

    policy = MixedPrecisionPolicy()
    if half_dtype:
        policy = MixedPrecisionPolicy(half_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    reshards = shards.reshards and unit is not shards
    unit.register_forward_hook(_without_views)
    fully_shard(unit, mesh=mesh, reshard_after_forward=reshards, ignored_params=ignored, mp_policy=policy)
    unit.register_forward_pre_hook(partial(shards.watch, own_names))
    unit.register_forward_hook(_drop_casts)
    if half_dtype:
        _upcast_outside_autocast(unit, half_dtype)
    if unit is not shards:
        unit.register_forward_pre_hook(partial(shards.agree, shards.blocks.index(unit)), prepend=True)


def _initialise(shards: Shards) -> None:
    """Initialise the root now. Otherwise a block that ran first would take itself for the root.

    FSDP takes the dtype of gradients from the weights that are trainable now, and the loop may unfreeze others.
    """
    frozen = [weight for weight in shards.parameters() if weight.dtype == torch.float32 and not weight.requires_grad]
    for weight in frozen:
        weight.requires_grad_(True)
    private.fsdp_initialise(shards)
    for weight in frozen:
        weight.requires_grad_(False)


def _hook_ids(module: nn.Module) -> set[int]:
    return {key for kind in FORWARD_HOOKS for key in vars(module)[kind]}


def _mesh(accelerator: Accelerator, group_size: int) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    device = accelerator.device.type
    processes = accelerator.num_processes
    if group_size >= processes:
        return init_device_mesh(device, (processes,), mesh_dim_names=("shard",))
    if processes % group_size:
        raise ToolkitError(f"--shard-group-size {group_size} does not divide the {processes} processes into groups.")
    return init_device_mesh(device, (processes // group_size, group_size), mesh_dim_names=("replicate", "shard"))


def _without_views(_unit: nn.Module, _inputs: Any, output: Any) -> Any:
    """Copy outputs that are views. An in-place operation on a view would drop FSDP's backward hook."""

    def is_view(item: Any) -> bool:
        return isinstance(item, Tensor) and item.requires_grad and private.viewed_tensor(item) is not None

    return tree_map_only(is_view, torch.clone, output) if tree_any(is_view, output) else output


def _drop_casts(*_: Any) -> None:
    torch.clear_autocast_cache()  # The cache would keep a half-precision copy of every block.


def _take_from_main(tensor: Tensor, device: torch.device) -> None:
    """Overwrite a tensor with the main process's values. This happens in place, so tied weights stay tied."""
    if tensor.is_meta:
        empty = torch.empty_like(tensor, device=device)
        torch.utils.swap_tensors(tensor, nn.Parameter(empty, tensor.requires_grad))
    tensor.data = tensor.data.to(device).contiguous()
    dist.broadcast(tensor.data, 0)


def _blocks(model: nn.Module, named: list[str]) -> list[nn.Module]:
    """Return the modules that are gathered one at a time.

    These are the outermost modules of the `named` classes, or of the classes that the model names, or else the items of
    its lists. A module that shares a weight with anything outside it stays with the root.
    """
    unknown = {*named} - {type(part).__name__ for part in model.modules()}
    if unknown:
        raise ToolkitError(f"fsdp_transformer_layer_cls_to_wrap names {min(unknown)}, which is not in the model.")
    classes = {*named} or {name for part in model.modules() for name in getattr(part, BLOCK_CLASSES, None) or ()}

    def outermost(parent: nn.Module) -> Iterator[nn.Module]:
        for part in parent.children():
            is_item = isinstance(parent, nn.ModuleList | nn.Sequential)
            is_list = isinstance(part, nn.ModuleList | nn.ModuleDict)
            chosen = type(part).__name__ in classes if classes else is_item and not is_list
            yield from [part] if chosen else outermost(part)

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(weight for part in module.modules() for weight in part.parameters(recurse=False))

    everywhere = uses(model)
    found = {block: uses(block) for block in outermost(model)}
    shared = Counter(weight for weights in found.values() for weight in weights)
    return [
        block
        for block, weights in found.items()
        if weights and all(everywhere[w] == count and shared[w] == 1 for w, count in weights.items())
    ]


def _require_shardable(model: nn.Module) -> None:
    if getattr(model, "is_quantized", False):
        raise ToolkitError("Quantised weights cannot be sharded. Leave out --shard.")
    for name, weight in model.named_parameters():
        if weight.requires_grad and not weight.ndim:
            raise ToolkitError(f"{name} is a scalar, which cannot be sharded. Give it the shape [1], or drop --shard.")
    for name, part in model.named_modules():
        if getattr(part, "sparse", False) is True:
            raise ToolkitError(f"{name} has sparse gradients, which cannot be sharded. Leave out --shard.")
    rate = layerdrop_of(model)
    if rate:
        raise ToolkitError(
            f"The model skips layers at random (layerdrop is {rate}), and under --shard every process must run the "
            "same ones. Set that to 0 in its config, or leave out --shard."
        )


def _norms_of(block: nn.Module) -> list[nn.Module]:
    """Return the block's innermost modules whose weights are all vectors."""
    leaves = (part for part in block.modules() if not any(True for _ in part.children()))
    return [part for part in leaves if {weight.ndim for weight in part.parameters()} == {1}]


def _can_gather_in_half(block: nn.Module) -> bool:
    """Return whether a block comes from transformers, and has weights only in linear layers and norms.

    Autocast would round a linear layer's weights anyway, so gathering them in half precision halves the traffic and
    changes no result.
    """
    owners = {part for part in block.modules() if any(True for _ in part.parameters(recurse=False))}
    others = owners - set(_norms_of(block))
    is_from_transformers = type(block).__module__.startswith("transformers.") and is_stock(block)
    return is_from_transformers and bool(others) and all(type(part).__name__ in LINEAR for part in others)


def _upcast_outside_autocast(block: nn.Module, dtype: torch.dtype) -> None:
    """Make a block gather its exact weights for a pass in another precision, such as a trial in fp32."""
    places = [
        (part, key) for part in block.modules() if type(part).__name__ in LINEAR for key in vars(part)[PARAMETERS]
    ]
    split = {place: getattr(*place) for place in places if getattr(*place) is not None}
    rounded: dict[tuple[nn.Module, str], Any] = {}

    def upcast(*_: Any) -> None:
        device = next(iter(split.values())).device.type
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == dtype:
            return
        for (part, key), weight in split.items():
            half = getattr(part, key)
            rounded[part, key] = half
            vars(part)[PARAMETERS][key] = whole(weight) + (half - half.detach())  # The gradient still goes to FSDP.

    def restore(*_: Any) -> None:
        while rounded:
            (part, key), weight = rounded.popitem()
            vars(part)[PARAMETERS][key] = weight

    block.register_forward_pre_hook(upcast)
    block.register_forward_hook(restore, prepend=True, always_call=True)


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Gather a sharded model on every process inside the block. A model that is not sharded is left as it is.

    Every process must enter the block. Each may then use the model by itself without gradients, for example to
    generate. To change a weight, change it alike on all processes.
    """
    shards: Any = shards_of(model)
    if shards is None or not any(map(is_sharded, model.parameters())):
        yield
        return
    was_open = shards.is_open
    if not was_open:
        shards.refresh()
    for block in shards.blocks:
        block.reshard()
    with ExitStack() as undo, torch.no_grad():

        def override(holder: Any, name: str, value: Any) -> None:
            undo.callback(setattr, holder, name, getattr(holder, name, False))
            setattr(holder, name, value)

        # FSDP itself would gather some weights in half precision.
        wholes = {w: nn.Parameter(whole(w), w.requires_grad) for w in model.parameters() if is_sharded(w)}
        override(shards, "is_open", True)
        for part in shards.modules():
            weights = {key: wholes.get(weight, weight) for key, weight in vars(part)[PARAMETERS].items()}
            override(part, PARAMETERS, weights)
            override(part, FSDP_MARK, False)  # Otherwise `generate` would wait for the others at each token.
            override(part, STATE_DICT_HOOKS, {})  # These hooks would shard the weights again.
            for name in FORWARD_HOOKS:
                hooks = {key: hook for key, hook in getattr(part, name).items() if key not in shards.hooks}
                override(part, name, hooks)
        undo.enter_context(model.register_state_dict_post_hook(_on_cpu))
        yield
        if not was_open:
            for weight, full in wholes.items():
                local(weight).copy_(full[own_rows(weight)])


def _on_cpu(_model: nn.Module, entries: dict[str, Any], *_: Any) -> None:
    """Move a state dict to the CPU, so that it does not keep the whole model on the device after `gathered`."""
    entries.update({name: item.to("cpu", copy=True) for name, item in entries.items() if torch.is_tensor(item)})


def whole_on_main(accelerator: Accelerator, model: nn.Module) -> nn.Module:
    """Return an unsharded CPU copy of a sharded model on the main process, and `model` in all other cases.

    Every process must call this.
    """
    shards = shards_of(model)
    if shards is None:
        return model
    stand_ins: dict[int, Any] = {id(shards): None}
    for weight in model.parameters():
        full = whole(weight)
        if accelerator.is_main_process:
            stand_ins[id(weight)] = nn.Parameter(full.detach().cpu(), weight.requires_grad)
    if not accelerator.is_main_process:
        return model

    for part in model.modules():  # FSDP's hooks and state are not copied.
        for name, value in vars(part).items():
            if name.endswith("_hooks") or name.startswith(FSDP_STATE_PREFIX):
                stand_ins[id(value)] = type(value)()
    classes = {block: type(block) for block in shards.blocks}
    try:
        for block, sharded in classes.items():
            block.__class__ = sharded.__bases__[-1]  # FSDP's class refuses to be copied.
        plain = copy.deepcopy(unwrap(model), stand_ins)
    finally:
        for block, sharded in classes.items():
            block.__class__ = sharded
    del vars(plain)[SHARDS]
    return plain.cpu()
