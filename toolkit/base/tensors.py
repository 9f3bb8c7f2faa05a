"""Reading tensors that are on a GPU or sharded over the processes."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor

from toolkit.base import private
from toolkit.base.private import LOCAL_TENSOR

HOST_COPY = "_toolkit_host_copy"


def batch_to_device(batch: Any, device: torch.device) -> Any:
    """Its tensors should be pinned, or the host may wait all the same."""
    if device.type == "cpu":
        return send_to_device(batch, device)
    originals = leaves(batch)
    batch = send_to_device(batch, device, non_blocking=device.type == "cuda")
    for original, moved in zip(originals, leaves(batch), strict=False):
        if isinstance(moved, Tensor) and not moved.is_floating_point() and not moved.is_inference() and original.is_cpu:
            setattr(moved, HOST_COPY, (original, private.write_count(moved)))
    return batch


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """For a small tensor that has just been made on the host."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def on_host(tensor: Tensor) -> Tensor:
    """Its values, to be read. The host waits only if it is not a batch's own tensor, or has been written to since."""
    original, version = getattr(tensor, HOST_COPY, (None, None))
    return original if original is not None and version == private.write_count(tensor) else tensor.cpu()


def leaves(item: Any) -> list[Any]:
    """What a batch holds, at any depth."""
    if isinstance(item, Mapping):
        item = list(item.values())
    return [leaf for part in item for leaf in leaves(part)] if isinstance(item, list | tuple) else [item]


def is_sharded(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"  # whose module is slow to import


def local(tensor: Any) -> Tensor:
    """This rank's rows. Writing to them changes the tensor."""
    return getattr(tensor, LOCAL_TENSOR) if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Every rank's rows. All ranks call it."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def shard_group(tensor: Any) -> dist.ProcessGroup:
    """The ranks that hold one copy of a split tensor between them."""
    return tensor.device_mesh.get_group("shard")


def own_rows(tensor: Any) -> slice:
    """Where this rank's rows stand in the whole."""
    if not is_sharded(tensor):
        return slice(None)
    group = shard_group(tensor)
    first = group.rank() * math.ceil(len(tensor) / group.size())
    return slice(first, first + len(local(tensor)))


def copy_on_cpu(tensor: Any) -> Tensor:
    if not is_sharded(tensor):
        return tensor.to("cpu", copy=True)
    copy = tensor.detach()
    setattr(copy, LOCAL_TENSOR, local(tensor).to("cpu", copy=True))
    return copy


def strided(tensor: Tensor, stride: int) -> Tensor:
    """`whole(tensor).flatten()[::stride]`, without gathering the rest. All ranks call it."""
    if not is_sharded(tensor):
        return tensor.detach().flatten()[::stride]
    before = own_rows(tensor).start * tensor.shape[1:].numel()
    mine = local(tensor).detach().flatten()[-before % stride :: stride]
    sample = mine.new_full((math.ceil(tensor.numel() / stride),), -math.inf, dtype=torch.float32)
    sample[math.ceil(before / stride) :][: len(mine)] = mine
    dist.all_reduce(sample, dist.ReduceOp.MAX)
    return sample.to(tensor.dtype)


def total_norm(tensors: list[Tensor]) -> Tensor:
    """The same on every rank. Ordinary tensors are taken to be equal on all, and count once."""
    if torch.are_deterministic_algorithms_enabled():  # the same bits, sharded or not
        return torch.nn.utils.get_total_norm([torch.linalg.vector_norm(whole(tensor)) for tensor in tensors])
    norm = torch.nn.utils.get_total_norm([tensor for tensor in tensors if not is_sharded(tensor)])
    split = [tensor for tensor in tensors if is_sharded(tensor)]
    if split:
        squared = torch.nn.utils.get_total_norm([local(tensor) for tensor in split]).double().square()
        dist.all_reduce(squared, group=shard_group(split[0]))
        return (squared + norm.double().square()).sqrt().float()
    return norm
