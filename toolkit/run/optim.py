"""The optimizers that the settings describe: AdamW, or Muon for hidden matrices with AdamW for the rest."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from toolkit.base import private
from toolkit.base.errors import ToolkitError, require_extra
from toolkit.base.tensors import local
from toolkit.distributed.stacks import map_stack
from toolkit.models.blocks import output_layer
from toolkit.settings.run import Settings

VECTOR = 16  # a CPU's kernel rounds otherwise on the elements past its last whole vector
QUINTIC = (3.4445, -4.7750, 2.0315)  # Keller Jordan's Newton-Schulz coefficients
ITERATIONS = 5
MOST_STACKED = 2**26  # elements orthogonalised at once, which bounds the temporary memory


def create_optimizer(
    model: nn.Module, settings: Settings, dtype: torch.dtype = torch.float32, group: ProcessGroup | None = None
) -> Optimizer:
    """AdamW, or Muon orthogonalising in `dtype` over the ranks of `group`. Decay spares norms and biases."""
    groups = parameter_groups(model, settings, {weight for weight in model.parameters() if weight.requires_grad})
    if settings.optimizer == "muon":
        rate = settings.learning_rate
        return Muon(groups, rate, betas=settings.betas, momentum=settings.muon_momentum, dtype=dtype, group=group)
    if settings.optimizer == "adamw8bit":
        require_extra("bitsandbytes", "bitsandbytes", "--optimizer adamw8bit")
        if settings.shard:
            raise ToolkitError("Moments in 8 bits cannot be sharded. Leave out --shard, or use --optimizer adamw.")
        from toolkit.run.adamw8bit import AdamW8bit

        return AdamW8bit(model, groups, settings.learning_rate, settings.betas)
    kind = AdamW if settings.deterministic else torch.optim.AdamW
    return kind(groups, settings.learning_rate, betas=settings.betas, fused=True)


def parameter_groups(model: nn.Module, settings: Settings, weights: set[Tensor]) -> list[dict[str, Any]]:
    """For those of the model's weights."""
    hidden = _hidden_matrices(model) if settings.optimizer == "muon" else set()
    groups: dict[tuple[bool, bool], list[Tensor]] = {}
    ratio = settings.embedding_lr_ratio
    tables = {part.weight for part in model.modules() if isinstance(part, nn.Embedding) and ratio != 1}
    embeddings = []
    for path, weight in model.named_parameters():
        if weight not in weights:
            continue
        parent, _, name = path.rpartition(".")
        owner = model.get_submodule(parent)
        if getattr(owner, "sparse", False) is True:
            raise ToolkitError(
                f"{path} has sparse gradients, which --optimizer {settings.optimizer} cannot take. Create the "
                "embedding with sparse=False, or pass an optimizer= that can, such as SparseAdam or SGD."
            )
        decays = weight.ndim > 1 and "bias" not in name and "norm" not in type(owner).__name__.lower()
        if weight in tables:
            embeddings.append(weight)
        else:
            groups.setdefault((decays, decays and weight in hidden), []).append(weight)
    found = [
        {"params": members, "weight_decay": settings.weight_decay if decays else 0.0} | ({"muon": True} if muon else {})
        for (decays, muon), members in groups.items()
    ]
    own = {"params": embeddings, "lr": settings.learning_rate * ratio, "weight_decay": settings.weight_decay / ratio}
    return [*found, own] if embeddings else found  # last, since the first group's rate is the one that is logged


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Matrices and stacks of expert matrices, without the embeddings and the output layer."""
    head = output_layer(model)
    edges: list[nn.Module] = [
        module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)
    ]
    edges += [head] if head is not None else [m for m in model.modules() if isinstance(m, nn.Linear)][-1:]
    matrices = {w for name, w in model.named_parameters() if w.ndim == 2 or (w.ndim == 3 and "experts" in name)}
    matrices -= {weight for module in edges for weight in module.parameters()}
    return {weight for weight in matrices if min(weight.shape[-2:]) > 1}


class AdamW(torch.optim.AdamW):
    """It is torch's own, except on a CPU with deterministic algorithms."""

    def step(self, closure: Any = None) -> Any:
        if closure or not any(_has_tail(weight) for group in self.param_groups for weight in group["params"]):
            return super().step(closure)
        for group in self.param_groups:
            adamw_step(self, group, [weight for weight in group["params"] if weight.grad is not None])
        return None


@torch.no_grad()
def adamw_step(optimizer: Optimizer, group: dict[str, Any], weights: list[Tensor]) -> None:
    """Of those weights of one group. Their state has the form of torch's."""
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
    """Groups with `muon=True` get orthogonalised Nesterov momentum; the others get fused AdamW.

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
                adamw_step(self, group, weights)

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
                momenta = [*map(local, self._slots(stack, "momentum"))]
                private.foreach_lerp_(momenta, gradients, 1 - group["momentum"])
                directions = torch.stack(private.foreach_lerp(gradients, momenta, group["momentum"]))
                updates = map_stack(partial(orthogonalise, dtype=self.dtype), directions, stack[0], self.process_group)
                # In their weights' dtype and layout, or the update below would take one kernel for each.
                updates = updates.to(directions.dtype).contiguous()
                # An orthogonal matrix has an RMS of 1 / sqrt(its longer side); AdamW's updates have about 0.2.
                step_size = group["lr"] * 0.2 * math.sqrt(max(shape[-2:]))
                parts = [*map(local, stack)]
                private.foreach_mul_(parts, 1 - group["lr"] * group["weight_decay"])
                private.foreach_add_(parts, updates.unbind(), alpha=-step_size)

    def _slots(self, weights: list[Tensor], name: str) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]
