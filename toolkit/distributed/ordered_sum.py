"""Adding up gradients in a fixed order, so that the sum's bits do not depend on the process count.

Micro-batch i runs on rank i mod W. After each round of passes, the ranks exchange slices of that round's gradients, and
each adds to its own slice in the order of the ranks. That gives the bits of plain accumulation on one process.
"""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor

from toolkit.distributed.ranks import step_group

BUCKET = 2**22  # The number of elements exchanged at once, which bounds the temporary memory.


class OrderedSum:
    """The sum over all ranks of the gradients of weights that are not sharded."""

    def __init__(self, accelerator: Accelerator, weights: Sequence[Tensor]) -> None:
        self.accelerator = accelerator
        self.weights = weights
        self.buckets = list(_buckets(weights))
        self.slices: dict[int, Tensor] = {}  # This rank's slice of each bucket's sum so far.
        self.used: set[Tensor] = set()
        self.sparse: set[Tensor] = set()

    def add_round(self) -> None:
        """Take each weight's gradient on every rank, and add it to the sum."""
        for number, bucket in enumerate(self.buckets):
            parts = [self._take(weight) for weight in bucket]
            parts.append(parts[0].new_zeros(-sum(map(len, parts)) % self.accelerator.num_processes))
            self.slices[number] = add_in_order(self.slices.get(number), exchange_slices(torch.cat(parts)))

    def finish(self) -> None:
        """Give each weight its summed gradient, on every rank. A weight that no pass used gets none."""
        kinds = [[weight in self.used, weight in self.sparse] for weight in self.weights]
        ranks = torch.tensor(kinds, dtype=torch.int32, device="cpu")
        dist.all_reduce(ranks, group=step_group(self.accelerator))
        found = dict(zip(self.weights, ranks.tolist(), strict=True))
        for number, bucket in enumerate(self.buckets):
            sizes = [weight.numel() for weight in bucket]
            total = stack_ranks(self.slices.pop(number)).flatten()[: sum(sizes)]
            for weight, part in zip(bucket, total.split(sizes), strict=True):
                used, sparse = found[weight]
                if used:
                    gradient = torch.empty_like(weight).copy_(part.view_as(weight))  # It has the weight's strides.
                    weight.grad = gradient.to_sparse(1) if sparse else gradient

    def _take(self, weight: Tensor) -> Tensor:
        gradient = weight.grad
        weight.grad = None
        if gradient is None:
            return weight.new_zeros(weight.numel(), device=self.accelerator.device)
        self.used.add(weight)
        if gradient.is_sparse:
            self.sparse.add(weight)
        return gradient.to_dense().flatten().to(self.accelerator.device)


def _buckets(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Group consecutive weights of one dtype, up to `BUCKET` elements in each group."""
    bucket: list[Tensor] = []
    room: float = math.inf
    for weight in weights:
        if bucket and (weight.numel() > room or weight.dtype != bucket[0].dtype):
            yield bucket
            bucket = []
        room = (room if bucket else BUCKET) - weight.numel()
        bucket.append(weight)
    if bucket:
        yield bucket


def exchange_slices(flat: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Return this rank's slice of every rank's `flat`, with shape [ranks, slice]."""
    received = torch.empty_like(flat)
    dist.all_to_all_single(received, flat, group=group)
    return received.view(dist.get_world_size(group), -1)


def stack_ranks(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Return every rank's `tensor`, stacked along a new first dimension."""
    by_rank = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
    dist.all_gather(list(by_rank), tensor, group)
    return by_rank


def add_in_order(total: Tensor | None, by_rank: Tensor) -> Tensor:
    """Add the rows of `by_rank` to `total` one by one, in place."""
    for part in by_rank:
        total = part.clone() if total is None else total.add_(part)
    assert total is not None
    return total
