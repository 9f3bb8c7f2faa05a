"""Work on a stack of matrices, shared among the ranks so that each matrix is done once."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from toolkit.base.tensors import is_sharded, shard_group


def map_stack(work: Callable[[Tensor], Tensor], stack: Tensor, like: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Return this rank's part of `work(stack)`, where `work` maps each matrix of [n, rows, columns] by itself.

    `stack` holds this rank's parts of tensors that are laid out `like` a weight: sharded, or equal on all of `group`.
    """
    matrices = stack.flatten(0, -3)
    if is_sharded(like) and like.ndim == 2:
        return _from_rows(work, matrices, len(like), shard_group(like))
    if is_sharded(like) or group is None:  # A weight of three dimensions is sharded between its matrices.
        return work(matrices).reshape(stack.shape)
    share = math.ceil(len(matrices) / group.size())
    mine = matrices[group.rank() * share :][:share]
    done = work(F.pad(mine, (0, 0, 0, 0, 0, share - len(mine)))).contiguous()
    results = done.new_empty(group.size(), *done.shape)
    dist.all_gather(list(results), done, group)
    return results.flatten(0, 1)[: len(matrices)].reshape(stack.shape)


def _from_rows(work: Callable[[Tensor], Tensor], stack: Tensor, rows: int, group: dist.ProcessGroup) -> Tensor:
    """Exchange rows so that each rank has some whole matrices, apply `work`, and exchange the results back."""
    ranks = group.size()
    count, own_rows, _ = stack.shape
    share = math.ceil(count / ranks)
    height = math.ceil(rows / ranks)
    padded = F.pad(stack, (0, 0, 0, height - own_rows, 0, share * ranks - count))
    received = _exchange(padded.unflatten(0, (ranks, share)), group)
    done = work(received.transpose(0, 1).flatten(1, 2)[:, :rows])
    by_rank = F.pad(done, (0, 0, 0, height * ranks - rows)).unflatten(1, (ranks, height)).transpose(0, 1)
    return _exchange(by_rank, group).flatten(0, 1)[:count, :own_rows]


def _exchange(by_rank: Tensor, group: dist.ProcessGroup) -> Tensor:
    sent = by_rank.contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received
