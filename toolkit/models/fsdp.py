"""Splitting a model over the processes with FSDP2, block by block, for the helpers and `Run` alike."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator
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
from toolkit.base.wrappers import ATTRIBUTE, REPLACED, in_pass, shards_of, unwrap
from toolkit.distributed.launcher import launcher_sharding
from toolkit.distributed.ranks import step_group
from toolkit.models.blocks import is_stock, layerdrop_of
from toolkit.precision import DTYPES, precision_of, upcast_weights

T = TypeVar("T")
LINEAR = ("Linear", "Conv1D")  # the second is GPT-2's


def shard(accelerator: Accelerator, *objects: Any, group_size: int | None = None) -> Any:
    """Do as `accelerator.prepare(*objects)` does, but split each model's weights over the processes with FSDP2.

    Models are changed in place, and the optimizers among `objects` are given the new weights. With a `group_size`,
    each run of so many processes holds one copy between them. On one process, nothing is split.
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
        accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)  # autocast, and no DDP
    others = [item for item in objects if not isinstance(item, nn.Module)]
    prepared = iter(accelerator.prepare(*others, None, None))  # It returns a tuple only for two or more.
    result = tuple(item if isinstance(item, nn.Module) else next(prepared) for item in objects)
    return result if len(result) > 1 else result[0]


def _open_pass_in_forward(model: nn.Module) -> None:
    """Let the loop call the model anywhere, such as in another model's loss function."""
    forward = model.forward
    vars(model)["forward"] = wraps(forward)(lambda *args, **kwargs: in_pass(model, partial(forward, *args, **kwargs)))


class Shards(nn.Module):
    """FSDP's root, around the model. It holds the weights outside the blocks, such as the embeddings and the head.

    Those are whole during `shards(work)`, which may therefore call any part of the model. A block's are whole only
    while it runs, so every rank must run the same blocks in the same order.
    """

    def __init__(self, accelerator: Accelerator, model: nn.Module, blocks: list[nn.Module], reshards: bool) -> None:
        super().__init__()
        self.model = model
        self._group = step_group(accelerator)
        self.checks_order = False
        self.group_size = accelerator.num_processes
        self.replicas: dist.ProcessGroup | None = None  # the ranks that hold the same shards as this one
        self.half_dtype: torch.dtype | None = None  # in which blocks are gathered, if any are
        self.hooks: set[int] = set()  # the ids of the forward hooks that sharding has added
        self.blocks: list[Any] = blocks
        self.reshards = reshards
        self.is_open = False
        self._watched: set[Tensor] = set()
        self._used: set[str] = set()
        self._ordered_sums: list[Any] = []
        self.running_norms = [layer for layer in model.modules() if getattr(layer, "track_running_stats", False)]
        self.places: dict[str, tuple[nn.Module, str]] = {}  # by name: the module that owns the weight, and its key

    def forward(self, work: Callable[[], T]) -> T:
        self.is_open = True
        try:
            result = work()
            self.agree(-1)
            return result
        finally:
            self.is_open = False

    def agree(self, block: int, *_: Any) -> None:
        """Refuse ranks that are about to gather different blocks, which would get parts of each other's."""
        if self.checks_order and self.is_open:
            ends = torch.tensor([block, -block], device="cpu")
            dist.all_reduce(ends, dist.ReduceOp.MAX, self._group)
            if ends.sum():
                raise ToolkitError(
                    "The processes ran different blocks of the model, which --shard cannot do. Name the classes that "
                    "every pass runs, as in model._no_split_modules = ['Layer'], or leave out --shard."
                )

    def refresh(self) -> None:
        """Find the root's weights again. `model.to()` moves them without the root, which would train on stale ones."""
        private.fsdp_refresh(self)

    def settle(self) -> None:
        """Split everything again, after passes that no backward pass has followed."""
        private.fsdp_reset_iteration(self)

    def before_backward(self, ordered: bool) -> bool:
        """Whether gradients are summed in order. Once they have been, they always are."""
        if ordered and not self._ordered_sums:
            from toolkit.distributed.ordered_sum import OrderedReduceScatter

            for unit in [*self.blocks, self]:
                self._ordered_sums.append(OrderedReduceScatter(self.replicas))
                unit.set_custom_reduce_scatter(self._ordered_sums[-1])  # type: ignore[operator]
        for ordered_sum in self._ordered_sums:
            ordered_sum.clear()
        return bool(self._ordered_sums)

    def after_backward(self) -> None:
        """Do as DDP does: a weight that no rank used has no gradient, and running statistics are rank 0's."""
        for ordered_sum in self._ordered_sums:
            ordered_sum.finish()
        used = torch.tensor([name in self._used for name in self.places], dtype=torch.int32, device="cpu")
        dist.all_reduce(used, group=self._group)
        for name, ranks in zip(self.places, used.tolist(), strict=True):
            if not ranks:
                getattr(*self.places[name]).grad = None
        self._used.clear()
        for layer in self.running_norms:
            for buffer in layer.buffers(recurse=False):
                dist.broadcast(buffer, 0)

    def watch(self, names: list[str], *_: Any) -> None:
        """As a unit begins to run: notice which of its gathered weights get a gradient."""
        for name in names:
            weight = getattr(*self.places[name])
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
    """Split the main process's weights over the ranks, in place. Other ranks' weights may be on the meta device.

    No device ever holds more than its share, one block, and the weights outside the blocks. With a `group_size`,
    each run of so many ranks holds a copy between them. `in_half` lets blocks be gathered in the run's precision.
    Sharding replaces the weights, so `optimizers` are given the new ones.
    """
    from torch.distributed.fsdp import fully_shard

    model = unwrap(model)
    if shards_of(model) is not None:
        return
    _require_shardable(model)
    if any(optimizer.state for optimizer in optimizers):
        raise ToolkitError("The optimizer has state for whole weights already. To shard, pass a new one.")
    upcast_weights(model, frozen=precision_of(accelerator) == "fp32")
    options = launcher_sharding()
    shards: Any = Shards(accelerator, model, _blocks(model, options.blocks), options.reshards)
    shards.checks_order = bool(options.blocks) or not hasattr(model, "save_pretrained")  # whose layers all run
    mesh = _mesh(accelerator, group_size or accelerator.num_processes)
    shards.group_size = mesh.size(-1)
    shards.replicas = mesh.get_group("replicate") if mesh.ndim > 1 else None
    in_half &= accelerator.native_amp
    halved = [block for block in shards.blocks if in_half and _is_cast_whole(block)]
    shards.half_dtype = DTYPES[precision_of(accelerator)] if halved else None
    shards.fp32_parts = nn.ModuleList(part for block in halved for part in _norms_of(block))
    names = {weight: name for name, weight in model.named_parameters()}
    slots = [
        (group["params"], index, names[weight])
        for optimizer in optimizers
        for group in optimizer.param_groups
        for index, weight in enumerate(group["params"])
        if weight in names
    ]
    for name in names.values():
        owner, _, key = name.rpartition(".")
        shards.places[name] = model.get_submodule(owner), key
    for buffer in model.buffers():
        _take_from_main(buffer, accelerator.device)
    for unit in [*shards.blocks, shards]:
        earlier_hooks = _hook_ids(unit)
        for_root = set(shards.fp32_parts.parameters()) if unit in halved else set()
        own = [weight for weight in unit.parameters() if not is_sharded(weight) and weight not in for_root]
        for weight in own:
            _take_from_main(weight, accelerator.device)
        ignored = for_root | {weight for weight in own if not weight.ndim}
        for weight in set(own) - ignored:
            setattr(weight, REPLACED, True)
        own_names = [names.pop(weight) for weight in own]  # `pop` lets the whole one go
        unit.register_forward_hook(_without_views)
        fully_shard(
            unit,
            mesh=mesh,
            reshard_after_forward=shards.reshards and unit is not shards,
            ignored_params=ignored,
            **(_half_options(shards.half_dtype) if unit in halved else {}),
        )
        unit.register_forward_pre_hook(partial(shards.watch, own_names))
        unit.register_forward_hook(_drop_casts)
        if unit in halved:
            _upcast_outside_autocast(unit, shards.half_dtype)
        if unit is not shards:
            unit.register_forward_pre_hook(partial(shards.agree, shards.blocks.index(unit)), prepend=True)
        shards.hooks |= _hook_ids(unit) - earlier_hooks
    private.fsdp_reduce_unused_weights(shards, shards.blocks)  # ranks may use different ones, and must send alike
    _initialise(shards)
    for weights, index, name in slots:
        weights[index] = model.get_parameter(name)
    vars(model)[ATTRIBUTE] = shards  # not as a submodule, which would make a cycle


def _initialise(shards: Shards) -> None:
    """Or a block that ran first would take itself for the root.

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
    """An in-place operation on a view would drop the hook that gathers the weights for the backward pass."""

    def is_view(item: Any) -> bool:
        return isinstance(item, Tensor) and item.requires_grad and private.viewed_tensor(item) is not None

    return tree_map_only(is_view, torch.clone, output) if tree_any(is_view, output) else output


def _drop_casts(*_: Any) -> None:
    torch.clear_autocast_cache()  # it would keep a half-precision copy of every block


def _take_from_main(tensor: Tensor, device: torch.device) -> None:
    """In place, so that ties last."""
    if tensor.is_meta:
        empty = torch.empty_like(tensor, device=device)
        torch.utils.swap_tensors(tensor, nn.Parameter(empty, tensor.requires_grad))
    tensor.data = tensor.data.to(device).contiguous()
    dist.broadcast(tensor.data, 0)


def _blocks(model: nn.Module, named: tuple[str, ...]) -> list[nn.Module]:
    """The outermost modules of the `named` classes, or of those that the model names; else the items of its lists.

    One that shares a weight with anything outside it is no block, and stays with the root.
    """
    classes = {*named} or {name for part in model.modules() for name in getattr(part, BLOCK_CLASSES, None) or ()}
    unknown = {*named} - {type(part).__name__ for part in model.modules()}
    if unknown:
        raise ToolkitError(
            f"The launcher's fsdp_transformer_layer_cls_to_wrap names {min(unknown)}, which is not used."
        )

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
    """Its innermost modules whose weights are all vectors."""
    leaves = (part for part in block.modules() if not any(True for _ in part.children()))
    return [part for part in leaves if {weight.ndim for weight in part.parameters()} == {1}]


def _is_cast_whole(block: nn.Module) -> bool:
    """Whether it is a layer from transformers whose weights, but for its norms, are all those of linear layers.

    Autocast would round those weights anyway, so gathering them in half precision halves the traffic and changes no
    result. The norms are left to the root, in fp32.
    """
    owners = {part for part in block.modules() if any(True for _ in part.parameters(recurse=False))}
    others = owners - set(_norms_of(block))
    is_from_transformers = type(block).__module__.startswith("transformers.") and is_stock(block)
    return is_from_transformers and bool(others) and all(type(part).__name__ in LINEAR for part in others)


def _half_options(dtype: torch.dtype) -> dict[str, Any]:
    """For `fully_shard`."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    return {"mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)}


def _upcast_outside_autocast(block: nn.Module, dtype: torch.dtype) -> None:
    """Have a sharded block gather its exact weights too for a pass in another precision, such as a trial in fp32."""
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
            rounded[part, key] = getattr(part, key)
            vars(part)[PARAMETERS][key] = _with_gradient_of(whole(weight), rounded[part, key])

    def restore(*_: Any) -> None:
        while rounded:
            (part, key), weight = rounded.popitem()
            vars(part)[PARAMETERS][key] = weight

    block.register_forward_pre_hook(upcast)
    block.register_forward_hook(restore, prepend=True, always_call=True)


def _with_gradient_of(exact: Tensor, rounded: Tensor) -> Tensor:
    return exact + (rounded - rounded.detach())


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Inside, a sharded model is whole on every rank, and each may use it as it likes without gradients: to generate,
    say. All ranks enter. To change a weight, change it alike on all. Any other model is left as it is."""
    shards: Any = shards_of(model)
    if shards is None or not any(map(is_sharded, model.parameters())):
        yield
        return
    in_pass = shards.is_open
    if not in_pass:
        shards.refresh()
    for block in shards.blocks:
        block.reshard()
    with ExitStack() as undo, torch.no_grad():

        def override(holder: Any, name: str, value: Any) -> None:
            undo.callback(setattr, holder, name, getattr(holder, name, False))
            setattr(holder, name, value)

        # FSDP itself would gather them rounded.
        wholes = {w: nn.Parameter(whole(w), w.requires_grad) for w in model.parameters() if is_sharded(w)}
        override(shards, "is_open", True)
        for part in shards.modules():
            override(
                part, PARAMETERS, {key: wholes.get(weight, weight) for key, weight in vars(part)[PARAMETERS].items()}
            )
            override(part, FSDP_MARK, False)  # or `generate` would wait for the others at each token
            override(part, STATE_DICT_HOOKS, {})  # which would split the weights again
            for name in FORWARD_HOOKS:
                override(
                    part, name, {key: hook for key, hook in getattr(part, name).items() if key not in shards.hooks}
                )
        undo.enter_context(model.register_state_dict_post_hook(_on_cpu))
        yield
        if not in_pass:
            for weight, full in wholes.items():
                local(weight).copy_(full[own_rows(weight)])


def _on_cpu(_model: nn.Module, entries: dict[str, Any], *_: Any) -> None:
    """So that a state dict which outlasts `gathered` does not keep the whole model on the device."""
    entries.update({name: item.to("cpu", copy=True) for name, item in entries.items() if torch.is_tensor(item)})


def whole_on_main(accelerator: Accelerator, model: nn.Module) -> nn.Module:
    """On the main process, a sharded model as a plain one in main memory. Otherwise `model`. All ranks call it."""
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

    for part in model.modules():  # FSDP's hooks and state stay behind
        for name, value in vars(part).items():
            if name.endswith("_hooks") or name.startswith(FSDP_STATE_PREFIX):
                stand_ins[id(value)] = type(value)()
    classes = {block: type(block) for block in shards.blocks}
    try:
        for block, sharded in classes.items():
            block.__class__ = sharded.__bases__[-1]  # the sharded one refuses to be copied
        plain = copy.deepcopy(unwrap(model), stand_ins)
    finally:
        for block, sharded in classes.items():
            block.__class__ = sharded
    del vars(plain)[ATTRIBUTE]
    return plain.cpu()
