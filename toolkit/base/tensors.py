"""Working with tensors whose values are not on this host: on a GPU, or sharded over the processes.

Reading a tensor from a GPU stalls the host until all earlier work is done. So a batch's integer tensors, which
determine lengths and the places of targets, keep their originals on the host.

A sharded tensor's rows are split over the processes. The functions for those accept ordinary tensors too.
"""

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
    """Start copying a batch to the device. Unless its tensors are pinned, the host may still wait."""
    if device.type == "cpu":
        return send_to_device(batch, device)
    originals = leaves(batch)
    batch = send_to_device(batch, device, non_blocking=device.type == "cuda")
    for original, moved in zip(originals, leaves(batch), strict=False):
        if isinstance(moved, Tensor) and not moved.is_floating_point() and not moved.is_inference() and original.is_cpu:
            setattr(moved, HOST_COPY, (original, private.write_count(moved)))
    return batch


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a small tensor from the host without waiting for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def on_host(tensor: Tensor) -> Tensor:
    """Return a tensor's values for reading. The host does not wait if it is a batch's unchanged integer tensor."""
    original, version = getattr(tensor, HOST_COPY, (None, None))
    return original if original is not None and version == private.write_count(tensor) else tensor.cpu()


def leaves(item: Any) -> list[Any]:
    """Return the items in a batch's nested mappings, lists and tuples."""
    if isinstance(item, Mapping):
        item = list(item.values())
    return [leaf for part in item for leaf in leaves(part)] if isinstance(item, list | tuple) else [item]


def is_sharded(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"  # Its module is slow to import.


def local(tensor: Any) -> Tensor:
    """Return this process's rows. Writing to them changes the tensor."""
    return getattr(tensor, LOCAL_TENSOR) if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Gather the rows of all processes. Every process must call this."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def shard_group(tensor: Any) -> dist.ProcessGroup:
    """Return the group of processes that together hold one copy of a sharded tensor."""
    return tensor.device_mesh.get_group("shard")


def own_rows(tensor: Any) -> slice:
    """Return the place of this process's rows in the whole tensor."""
    if not is_sharded(tensor):
        return slice(None)
    group = shard_group(tensor)
    first = group.rank() * math.ceil(len(tensor) / group.size())
    return slice(first, first + len(local(tensor)))


def strided(tensor: Tensor, stride: int) -> Tensor:
    """Return `whole(tensor).flatten()[::stride]` without gathering the rest. Every process must call this."""
    if not is_sharded(tensor):
        return tensor.detach().flatten()[::stride]
    before = own_rows(tensor).start * tensor.shape[1:].numel()
    mine = local(tensor).detach().flatten()[-before % stride :: stride]
    sample = mine.new_full((math.ceil(tensor.numel() / stride),), -math.inf, dtype=torch.float32)
    sample[math.ceil(before / stride) :][: len(mine)] = mine
    dist.all_reduce(sample, dist.ReduceOp.MAX)
    return sample.to(tensor.dtype)


def total_norm(tensors: list[Tensor]) -> Tensor:
    """Return the norm of all `tensors` on every process. Those that are not sharded must be equal on all."""
    if torch.are_deterministic_algorithms_enabled():  # This gives the same bits with or without sharding.
        return torch.nn.utils.get_total_norm([torch.linalg.vector_norm(whole(tensor)) for tensor in tensors])
    norm = torch.nn.utils.get_total_norm([tensor for tensor in tensors if not is_sharded(tensor)])
    split = [tensor for tensor in tensors if is_sharded(tensor)]
    if split:
        squared = torch.nn.utils.get_total_norm([local(tensor) for tensor in split]).double().square()
        dist.all_reduce(squared, group=shard_group(split[0]))
        return (squared + norm.double().square()).sqrt().float()
    return norm
