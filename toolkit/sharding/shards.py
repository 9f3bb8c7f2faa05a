"""A model split over the ranks by `fully_shard`, block by block."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils._pytree import tree_any, tree_map_only

from toolkit.errors import ToolkitError
from toolkit.launcher import launcher_sharding
from toolkit.precision import precision_of, upcast_weights
from toolkit.ranks import patient_group
from toolkit.sharding.tensors import is_split
from toolkit.wrappers import unwrap

T = TypeVar("T")
ATTRIBUTE = "_toolkit_shards"


class Shards(nn.Module):
    """FSDP's root, around the model. It holds the weights outside the blocks, such as the embeddings and the head.

    Those are whole during `shards(work)`, which may therefore call any part of the model. A block's are whole only
    while it runs, so every rank must run the same blocks in the same order.
    """

    def __init__(self, accelerator: Accelerator, model: nn.Module, blocks: list[nn.Module], reshards: bool) -> None:
        super().__init__()
        self.model, self._group = model, patient_group(accelerator)
        self.checks_order = False
        self.blocks: list[Any] = blocks
        self.reshards, self.is_open = reshards, False
        self._watched: set[Tensor] = set()
        self._used: set[str] = set()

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
            dist.all_reduce(ends := torch.tensor([block, -block], device="cpu"), dist.ReduceOp.MAX, self._group)
            if ends.sum():
                raise ToolkitError(
                    "The processes ran different blocks of the model, which --shard cannot do. Name the classes that "
                    "every pass runs, as in model._no_split_modules = ['Layer'], or leave out --shard."
                )

    def refresh(self) -> None:
        """Find the root's weights again. `model.to()` moves them without the root, which would train on stale ones."""
        self._apply(lambda tensor: tensor, recurse=False)

    def settle(self) -> None:
        """Split everything again, after passes that no backward pass has followed."""
        self.reset_iter_state()  # type: ignore[operator]

    def after_backward(self) -> None:
        """Do as DDP does: a weight that no rank used has no gradient, and running statistics are rank 0's."""
        weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        device = next(iter(weights.values())).device
        used = torch.tensor([name in self._used for name in weights], dtype=torch.int32, device=device)
        dist.all_reduce(used)
        for weight, ranks in zip(weights.values(), used.tolist(), strict=True):
            weight.grad = weight.grad if ranks else None
        self._used.clear()
        for layer in self.model.modules():
            for buffer in layer.buffers(recurse=False) if getattr(layer, "track_running_stats", False) else ():
                dist.broadcast(buffer, 0)

    def watch(self, places: dict[str, tuple[nn.Module, str]], *_: Any) -> None:
        """As a unit begins to run: notice which of its gathered weights get a gradient."""
        for name, (owner, key) in places.items():
            weight = owner.get_parameter(key)
            if weight.requires_grad and weight not in self._watched:
                self._watched.add(weight)
                weight.register_post_accumulate_grad_hook(partial(self._note_use, name))

    def _note_use(self, name: str, _weight: Tensor) -> None:
        self._used.add(name)


def shards_of(model: nn.Module) -> Shards | None:
    """The root that `model`, or a model inside it, was sharded under."""
    if not dist.is_available() or not dist.is_initialized():
        return None
    inner = unwrap(model)
    parts = (unwrap(part) for part in (inner, *inner.children()))
    return next(filter(None, (vars(part).get(ATTRIBUTE) for part in parts)), None)


def in_pass(model: nn.Module, work: Callable[[], T]) -> T:
    """Run `work`, which calls the model or its parts. If that is sharded, all ranks must do the same work."""
    shards = shards_of(model)
    if shards is None or shards.is_open:
        return work()
    shards.refresh()
    result = shards(work)
    if not torch.is_grad_enabled():
        shards.settle()
    return result


def shard(accelerator: Accelerator, model: nn.Module) -> None:
    """Split the main process's weights over the ranks, in place. Other ranks' weights may be on the meta device.

    No device ever holds more than its share, one block, and the weights outside the blocks.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = unwrap(model)
    if shards_of(model) is not None:
        return
    _require_shardable(model)
    upcast_weights(model, frozen=precision_of(accelerator) == "fp32")
    options = launcher_sharding()
    shards: Any = Shards(accelerator, model, _blocks(model, options.blocks), options.reshards)
    shards.checks_order = bool(options.blocks) or not hasattr(model, "save_pretrained")  # whose layers all run
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    names = {weight: name for name, weight in model.named_parameters()}
    for buffer in model.buffers():
        _take_from_main(buffer, accelerator.device)
    for unit in [*shards.blocks, shards]:
        own = {key: weight for key, weight in unit.named_parameters() if not is_split(weight)}
        for weight in own.values():
            _take_from_main(weight, accelerator.device)
        scalars = {weight for weight in own.values() if not weight.ndim}
        places = {names.pop(weight): (unit, key) for key, weight in own.items()}  # `pop` lets the whole one go
        unit.register_forward_hook(_without_views)
        fully_shard(
            unit, mesh=mesh, reshard_after_forward=shards.reshards and unit is not shards, ignored_params=scalars
        )
        unit.register_forward_pre_hook(partial(shards.watch, places))
        unit.register_forward_hook(_drop_casts)
    for number, block in enumerate(shards.blocks):
        block.register_forward_pre_hook(partial(shards.agree, number), prepend=True)
    shards.set_reduce_scatter_unused_params(True)  # ranks may use different ones, and must send alike
    shards._get_fsdp_state()._lazy_init()  # or a block that ran first would take itself for the root
    vars(model)[ATTRIBUTE] = shards  # not as a submodule, which would make a cycle


def _without_views(_unit: nn.Module, _inputs: Any, output: Any) -> Any:
    """An in-place operation on a view would drop the hook that gathers the weights for the backward pass."""

    def is_view(item: Any) -> bool:
        return isinstance(item, Tensor) and item.requires_grad and item._base is not None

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
    classes = {*named} or {name for part in model.modules() for name in getattr(part, "_no_split_modules", None) or ()}
    if unknown := {*named} - {type(part).__name__ for part in model.modules()}:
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

    everywhere, found = uses(model), {block: uses(block) for block in outermost(model)}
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
        if isinstance(rate := getattr(part, "layerdrop", None), float) and rate > 0:
            raise ToolkitError(
                f"The model skips layers at random (layerdrop is {rate}), and under --shard every process must run the "
                "same ones. Set that to 0 in its config, or leave out --shard."
            )
