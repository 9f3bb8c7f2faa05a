"""Muon, and the kinds of AdamW that PyTorch lacks: one whose bits do not depend on sharding, and one in 8 bits.

Muon omits three known refinements. On tiny models, Polar Express's coefficients and normalising the update by row
changed the loss by less than 0.01, and cautious weight decay had no steady effect.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from toolkit.base import private
from toolkit.base.tensors import is_sharded, local, shard_group

VECTOR = 16  # A CPU's kernel rounds differently on the elements past its last whole vector.
QUINTIC = (3.4445, -4.7750, 2.0315)  # Keller Jordan's Newton-Schulz coefficients
ITERATIONS = 5
MOST_STACKED = 2**26  # This many elements are orthogonalised at once, which bounds the temporary memory.


class AdamW(torch.optim.AdamW):
    """PyTorch's AdamW, padded so that a deterministic run on a CPU gets the same bits however it is sharded."""

    def step(self, closure: Any = None) -> Any:
        if closure or not any(_has_tail(weight) for group in self.param_groups for weight in group["params"]):
            return super().step(closure)
        for group in self.param_groups:
            _adamw_step(self, group, [weight for weight in group["params"] if weight.grad is not None])
        return None


@torch.no_grad()
def _adamw_step(optimizer: Optimizer, group: dict[str, Any], weights: list[Tensor]) -> None:
    """Apply fused AdamW to these weights of one group. Their state has the same form as in PyTorch's AdamW."""
    states = [optimizer.state[weight] for weight in weights]
    rows = []
    padded: list[tuple[Tensor, Tensor]] = []
    for weight, state in zip(weights, states, strict=True):
        # Loading leaves step counts on the CPU; the fused kernel wants them here.
        state["step"] = state["step"].to(weight.device) if "step" in state else local(weight).new_zeros(()).float()
        for name in ("exp_avg", "exp_avg_sq"):
            if name not in state:
                state[name] = torch.zeros_like(weight)
        row = [*map(local, (weight, weight.grad, state["exp_avg"], state["exp_avg_sq"]))]
        if _has_tail(weight):
            copies = [F.pad(tensor.flatten(), (0, -tensor.numel() % VECTOR)) for tensor in row]
            padded += zip(row, copies, strict=True)
            row = copies
        rows.append(row)
    if not rows:
        return
    values, gradients, averages, squares = map(list, zip(*rows, strict=True))
    adamw(
        values,
        gradients,
        averages,
        squares,
        max_exp_avg_sqs=[],
        state_steps=[state["step"] for state in states],
        fused=True,
        amsgrad=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        eps=group.get("eps", 1e-8),
        maximize=False,
    )
    for tensor, copy in padded:
        tensor.copy_(copy[: tensor.numel()].view_as(tensor))


def _has_tail(weight: Tensor) -> bool:
    return torch.are_deterministic_algorithms_enabled() and weight.is_cpu and local(weight).numel() % VECTOR > 0


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push the singular values of each matrix in [n, rows, columns] towards 1, computing in `dtype`."""
    if not torch.are_deterministic_algorithms_enabled() or not len(matrices):
        return _newton_schulz(matrices, dtype)
    # Kernels are chosen by a stack's size and alignment, which follow the process count.
    copies = (matrix.clone(memory_format=torch.contiguous_format) for matrix in matrices)
    return torch.cat([_newton_schulz(matrix[None], dtype) for matrix in copies])


def _newton_schulz(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices  # the Gram matrix is then the smaller one
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    a, b, c = QUINTIC
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Applies orthogonalised Nesterov momentum to groups with `muon=True`, and fused AdamW to the others.

    Matrices of one shape are orthogonalised together, in `dtype`; a 3-D weight is a stack of matrices. The update
    is scaled to AdamW's typical size, so one learning rate serves both. The ranks of `group`, whose gradients
    are the same, share that work. A sharded weight has sharded state, and is whole only on the rank that does it.
    """

    def __init__(
        self,
        groups: Iterable[Any],
        lr: float,
        *,
        betas: tuple[float, float] = (0.9, 0.95),
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        dtype: torch.dtype = torch.float32,
        group: ProcessGroup | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "momentum": momentum, "muon": False}
        super().__init__(groups, defaults)
        self.dtype = dtype
        self.process_group = group

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group["muon"]:
                self._muon(group, weights)
            else:
                _adamw_step(self, group, weights)

    def _muon(self, group: dict[str, Any], weights: list[Tensor]) -> None:
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape, weight.device].append(weight)
        for (shape, _), alike in by_shape.items():
            ranks = self.process_group.size() if self.process_group else 1
            size = ranks * max(1, MOST_STACKED // shape.numel() // ranks)
            for start in range(0, len(alike), size):
                stack = alike[start : start + size]
                gradients = [local(weight.grad) for weight in stack]
                momenta = [self._momentum(weight) for weight in stack]
                private.foreach_lerp_(momenta, gradients, 1 - group["momentum"])
                directions = torch.stack(private.foreach_lerp(gradients, momenta, group["momentum"]))
                updates = _map_stack(partial(orthogonalise, dtype=self.dtype), directions, stack[0], self.process_group)
                # Unless they have the weights' dtype and layout, the update below takes one kernel for each.
                updates = updates.to(directions.dtype).contiguous()
                # An orthogonal matrix has an RMS of 1 / sqrt(its longer side); AdamW's updates have about 0.2.
                step_size = group["lr"] * 0.2 * math.sqrt(max(shape[-2:]))
                parts = [*map(local, stack)]
                private.foreach_mul_(parts, 1 - group["lr"] * group["weight_decay"])
                private.foreach_add_(parts, updates.unbind(), alpha=-step_size)

    def _momentum(self, weight: Tensor) -> Tensor:
        if "momentum" not in self.state[weight]:
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        return local(self.state[weight]["momentum"])


def _map_stack(work: Callable[[Tensor], Tensor], stack: Tensor, like: Tensor, group: ProcessGroup | None) -> Tensor:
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


def _from_rows(work: Callable[[Tensor], Tensor], stack: Tensor, rows: int, group: ProcessGroup) -> Tensor:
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


def _exchange(by_rank: Tensor, group: ProcessGroup) -> Tensor:
    sent = by_rank.contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received


def adamw_8bit(model: nn.Module, groups: Any, learning_rate: float, betas: tuple[float, float]) -> Optimizer:
    """Return bitsandbytes' AdamW with 8-bit moments (Dettmers et al., 2022)."""
    import bitsandbytes

    # Rare tokens make the moments of embeddings unstable in 8 bits.
    in_fp32 = {part.weight for part in model.modules() if isinstance(part, nn.Embedding)}

    class AdamW8bit(bitsandbytes.optim.AdamW8bit):
        def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
            bits = 32 if group["params"][pindex] in in_fp32 else 8
            return super().get_config(gindex, pindex, group) | {"optim_bits": bits}

        def state_dict(self) -> dict[str, Any]:
            return Optimizer.state_dict(self)  # bitsandbytes nests its tensors, where a checkpoint would miss them.

    return AdamW8bit(groups, learning_rate, betas)
