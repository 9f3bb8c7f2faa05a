"""A run's optimizers: creating one from the settings, scheduling the learning rate, and averaging the weights."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel

from toolkit.base import private, private_run
from toolkit.base.errors import ToolkitError, require_extra
from toolkit.base.fingerprint import fingerprint
from toolkit.base.tensors import is_sharded, local
from toolkit.base.wrappers import optimized_weights, unwrap_optimizer, unwrap_scheduler
from toolkit.distributed.stacks import map_stack
from toolkit.gradients import scale_gradients
from toolkit.models.blocks import output_layer
from toolkit.precision import DTYPES, HALF, upcast_weights
from toolkit.run.held import modules_for_the_device
from toolkit.run.prepare import Prepared
from toolkit.settings.run import Settings

UNFROZEN = "unfrozen"  # This key marks a parameter group that the run has added, as opposed to the user.
USE_SCHEDULE = "Change it back, or leave out scheduler= and use --schedule."
VECTOR = 16  # A CPU's kernel rounds differently on the elements past its last whole vector.
QUINTIC = (3.4445, -4.7750, 2.0315)  # Keller Jordan's Newton-Schulz coefficients
ITERATIONS = 5
MOST_STACKED = 2**26  # This many elements are orthogonalised at once, which bounds the temporary memory.


def create_optimizer(
    model: nn.Module, settings: Settings, dtype: torch.dtype = torch.float32, group: ProcessGroup | None = None
) -> Optimizer:
    """Return the optimizer that the settings describe. Muon computes in `dtype`, and shares its work in `group`."""
    groups = _parameter_groups(model, settings, {weight for weight in model.parameters() if weight.requires_grad})
    rate = settings.learning_rate
    if settings.optimizer == "muon":
        return Muon(groups, rate, betas=settings.betas, momentum=settings.muon_momentum, dtype=dtype, group=group)
    if settings.optimizer == "adamw8bit":
        require_extra("bitsandbytes", "bitsandbytes", "--optimizer adamw8bit")
        if settings.shard:
            raise ToolkitError("Moments in 8 bits cannot be sharded. Leave out --shard, or use --optimizer adamw.")
        return adamw_8bit(model, groups, rate, settings.betas)
    kind = AdamW if settings.deterministic else torch.optim.AdamW
    return kind(groups, rate, betas=settings.betas, fused=True)


def _parameter_groups(model: nn.Module, settings: Settings, weights: set[Tensor]) -> list[dict[str, Any]]:
    """Sort these weights into groups by their options. Weight decay spares norms and biases."""
    hidden = _hidden_matrices(model) if settings.optimizer == "muon" else set()
    ratio = settings.embedding_lr_ratio
    tables = {part.weight for part in model.modules() if isinstance(part, nn.Embedding)}
    by_options: dict[tuple[bool, bool], list[Tensor]] = {}
    embeddings = []
    for path, weight in model.named_parameters():
        if weight not in weights:
            continue
        parent, _, name = path.rpartition(".")
        owner = model.get_submodule(parent)
        decays = weight.ndim > 1 and "bias" not in name and "norm" not in type(owner).__name__.lower()
        if ratio != 1 and weight in tables:
            embeddings.append(weight)
        else:
            by_options.setdefault((decays, decays and weight in hidden), []).append(weight)

    groups: list[dict[str, Any]] = []
    for (decays, uses_muon), members in by_options.items():
        groups.append({"params": members, "weight_decay": settings.weight_decay if decays else 0.0})
        if uses_muon:
            groups[-1]["muon"] = True
    if embeddings:  # They come last, because the first group's rate is the one that is logged.
        rate = settings.learning_rate * ratio
        groups.append({"params": embeddings, "lr": rate, "weight_decay": settings.weight_decay / ratio})
    return groups


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Return the matrices and the stacks of expert matrices, without the embeddings and the output layer."""
    edges: list[nn.Module] = [part for part in model.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
    head = output_layer(model)
    edges += [head] if head is not None else [part for part in model.modules() if isinstance(part, nn.Linear)][-1:]
    matrices: set[Tensor] = set()
    for name, weight in model.named_parameters():
        if (weight.ndim == 2 or (weight.ndim == 3 and "experts" in name)) and min(weight.shape[-2:]) > 1:
            matrices.add(weight)
    return matrices - {weight for part in edges for weight in part.parameters()}


# The schedule


def warmup_steps(settings: Settings, total: int) -> int:
    return round(settings.warmup * total if settings.warmup < 1 else settings.warmup)


def last_step_at_peak(settings: Settings, total: int) -> int:
    """Return the step after which the decay begins."""
    if settings.schedule == "constant":
        return total
    stable = total - round(settings.decay_share * total) if settings.schedule == "wsd" else 0
    return max(stable, warmup_steps(settings, total))


def learning_rate_factor(settings: Settings, step: int, total: int) -> float:
    """Return the share of the peak rate that `step` uses. Steps count from 1, and none has a rate of zero."""
    warmup = warmup_steps(settings, total)
    peak = last_step_at_peak(settings, total)
    if step <= warmup:
        return step / warmup
    if step <= peak:
        return 1.0
    gone = (step - 1 - peak) / (total - peak)
    left = (1 + math.cos(math.pi * gone)) / 2 if settings.schedule == "cosine" else 1 - gone
    return settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left


def exports_best(settings: Settings) -> bool:
    """Return whether a run ends by going back to its best weights."""
    return settings.export == "best" if settings.export else bool(settings.patience)


class Optimizers:
    """A run's optimizers and schedulers by name. A lone one has the name "".

    If the user gives no optimizer, the settings describe one. An optimizer with no scheduler follows their schedule.
    """

    def __init__(self, prepared: Prepared, optimizers: dict[str, Optimizer], schedulers: dict[str, Any]) -> None:
        self.accelerator = prepared.accelerator
        self.settings = prepared.settings
        self.model = model = prepared.model
        self.by_name = {name: unwrap_optimizer(optimizer) for name, optimizer in optimizers.items()}
        self.schedulers = {name: unwrap_scheduler(item) for name, item in schedulers.items() if item is not None}
        for name, scheduler in self.schedulers.items():
            optimizer = self.by_name.get(name)
            if optimizer is None or unwrap_optimizer(getattr(scheduler, "optimizer", optimizer)) is not optimizer:
                raise ToolkitError("A scheduler needs its own optimizer. Pass that as optimizer=, by the same name.")

        self._is_users = bool(optimizers)
        if not optimizers:
            group = torch.distributed.group.WORLD if self.accelerator.num_processes > 1 else None
            self.by_name[""] = create_optimizer(model, self.settings, DTYPES[self.settings.precision], group)
        for optimizer in self.by_name.values():
            self.accelerator.prepare_optimizer(optimizer)  # This moves any state to the device.
        self.follow_the_settings = bool(self.by_name.keys() - self.schedulers.keys())
        self._frozen = [weight for weight in model.parameters() if not weight.requires_grad]
        self._held = modules_for_the_device(prepared.objective, model)

    def select(self, name: str | None) -> list[Optimizer]:
        return list(self.by_name.values()) if name is None else [self.by_name[name]]

    def weights(self) -> list[Tensor]:
        return optimized_weights(*self.by_name.values())

    # In a step

    def set_learning_rates(self, step: int, total: int) -> None:
        factor = learning_rate_factor(self.settings, step, total)
        for name, optimizer in self.by_name.items():
            if name not in self.schedulers:
                for group in optimizer.param_groups:
                    group["lr"] = _peak_rate(group) * factor

    def step_schedulers(self, name: str | None) -> None:
        """Advance the scheduler of that name, or all of them, after an update."""
        for own_name, scheduler in self.schedulers.items():
            if name in (None, own_name) and not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()

    def step_plateau_schedulers(self, score: float) -> None:
        for scheduler in self.schedulers.values():
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(score)

    def apply_loss_scale(self, power: int) -> None:
        """Multiply the gradients by a power of fp16's loss scale. That is exact, and lets the loop see true values."""
        scaler = self.accelerator.scaler
        if scaler is not None:
            factor = scaler.scale(torch.ones((), device=self.accelerator.device)) ** power
            weights = set(self.weights())
            for device in {weight.device for weight in weights}:
                scale_gradients([weight for weight in weights if weight.device == device], factor.to(device))

    def require_all_trained(self) -> None:
        """After a backward pass, refuse a module in the objective, such as a projection, that nothing trains."""
        for module in self._held:
            with_gradients = {weight for weight in module.parameters() if weight.grad is not None}
            if with_gradients - {*self.weights(), *self.model.parameters()}:
                raise ToolkitError(
                    f"The objective's {type(module).__name__} would never be trained. Make it part of the model, add "
                    "it to an optimizer= of your own, or freeze it with requires_grad_(False)."
                )

    def add_unfrozen_weights(self) -> None:
        """Start to train, in fp32, the weights that the loop has unfrozen."""
        unfrozen = [weight for weight in self._frozen if weight.requires_grad]
        if not unfrozen:
            return
        if any(is_sharded(weight) and weight.dtype in HALF for weight in unfrozen):
            raise ToolkitError("A sharded weight cannot be unfrozen in half precision. Load the model in fp32.")
        if exports_best(self.settings) and hasattr(self.model, "peft_config"):
            raise ToolkitError("An adapter's earlier checkpoints lack the unfrozen weights. Use --export last.")
        upcast_weights(self.model)
        trained = set(self.weights())
        new = [weight for weight in unfrozen if weight not in trained]
        optimizer, *others = self.by_name.values()
        if new and others:
            raise ToolkitError("An unfrozen weight is in none of the optimizers. Add it to one with add_param_group.")
        if self._is_users:  # A scheduler has a rate only for the groups that it began with.
            optimizer.param_groups[0]["params"] += new
        else:
            for group in _parameter_groups(self.model, self.settings, set(new)):
                optimizer.add_param_group(group | {UNFROZEN: True})
        self._frozen = [weight for weight in self._frozen if not weight.requires_grad]

    # In checkpoints

    def state(self) -> dict[str, Any]:
        """Return the optimizers and schedulers by their names in checkpoints. A missing scheduler is None."""
        suffixes = {name: f"_{name}" if name else "" for name in self.by_name}
        optimizers = {f"optimizer{suffix}": self.by_name[name] for name, suffix in suffixes.items()}
        return optimizers | {f"scheduler{suffix}": self.schedulers.get(name) for name, suffix in suffixes.items()}

    def peak_rates(self) -> list[float]:
        return [_peak_rate(group) for optimizer in self.by_name.values() for group in optimizer.param_groups]

    def option_digests(self) -> dict[str, list[dict[str, str]]]:
        """Return a digest of each group's options, by which a resume finds those that the user has changed."""
        digests = {}
        for name, optimizer in self.by_name.items():
            keys = optimizer.defaults.keys() - {"lr"}
            digests[name] = [{key: fingerprint(group.get(key)) for key in keys} for group in optimizer.param_groups]
        return digests

    @contextmanager
    def keeping_options(self, saved: dict[str, list[dict[str, str]]], *, length_changed: bool) -> Iterator[None]:
        """Load a checkpoint in this context. Afterwards, the options that this launch has chosen are put back.

        In the user's optimizer, those are the peak rates, and the options whose digests differ from the `saved` ones.
        """
        given = {name: [dict(group) for group in item.param_groups] for name, item in self.by_name.items()}
        digests = self.option_digests()
        schedules = {name: deepcopy(scheduler.state_dict()) for name, scheduler in self.schedulers.items()}
        yield
        for name, optimizer in self.by_name.items():
            then = dict(enumerate(saved.get(name, [])))
            for number, group in enumerate(optimizer.param_groups):
                if number < len(given[name]):
                    options = given[name][number]
                    changed = {key for key, _ in then.get(number, {}).items() - digests[name][number].items()}
                    kept = {"initial_lr", *changed} if self._is_users else options.keys() - {"params"}
                    group.update({key: options[key] for key in kept if key in options})
                elif group.get(UNFROZEN):
                    (options,) = _parameter_groups(self.model, self.settings, set(group["params"]))
                    group.update(optimizer.defaults | options, initial_lr=options.get("lr", optimizer.defaults["lr"]))
        for name, scheduler in self.schedulers.items():
            reverted = ", ".join(_reverted_options(schedules[name], scheduler.state_dict()))
            # In a user's own class or function, options cannot be told from state.
            is_torchs = type(scheduler).__module__.startswith("torch.") and "lr_lambdas" not in str(schedules[name])
            if reverted and (length_changed or is_torchs):
                what = "run's length" if length_changed else "scheduler's options"
                raise ToolkitError(
                    f"The {what} cannot change here: the scheduler would keep its saved {reverted}. {USE_SCHEDULE}"
                )


def _reverted_options(given: Any, loaded: Any, name: str = "state") -> list[str]:
    """Return the names of a scheduler's options, at any depth, that loading has changed."""
    if isinstance(given, Mapping) and isinstance(loaded, Mapping) and all(isinstance(key, str) for key in given):
        parts = [(given[key], loaded.get(key), key) for key in given.keys() - private_run.SCHEDULER_POSITION]
    elif isinstance(given, list) and isinstance(loaded, list) and len(given) == len(loaded):
        parts = [(first, second, name) for first, second in zip(given, loaded, strict=True)]
    else:
        return [] if fingerprint(given) == fingerprint(loaded) else [name]
    return sorted({found for part in parts for found in _reverted_options(*part)})


def _peak_rate(group: dict[str, Any]) -> float:
    return float(group.setdefault("initial_lr", group["lr"]))


# A running average of the weights


def place_average(average: AveragedModel, prepared: Prepared) -> None:
    _match_dtypes(average, prepared.model)
    if not prepared.settings.shard:
        average.module.to(prepared.accelerator.device)  # Its count stays on the host, where reading it costs no wait.


def update_average(average: AveragedModel, model: nn.Module) -> None:
    _match_dtypes(average, model)
    average.update_parameters(model)


@torch.no_grad()
def swap_weights(model: nn.Module, average: AveragedModel | None) -> None:
    if average is None:
        return
    _match_dtypes(average, model)
    for own, averaged in zip(_tensors(model), _tensors(average.module), strict=True):
        before = local(own).clone()
        local(own).copy_(local(averaged))
        local(averaged).copy_(before)


def _match_dtypes(average: AveragedModel, model: nn.Module) -> None:
    """Follow the model, in which a weight is upcast when the loop unfreezes it."""
    for own, averaged in zip(_tensors(model), _tensors(average.module), strict=True):
        if averaged.dtype != own.dtype:
            averaged.data = averaged.data.to(own.dtype)


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


# The optimizers that PyTorch does not provide in the form that we need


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
                private_run.foreach_lerp_(momenta, gradients, 1 - group["momentum"])
                directions = torch.stack(private_run.foreach_lerp(gradients, momenta, group["momentum"]))
                updates = map_stack(partial(orthogonalise, dtype=self.dtype), directions, stack[0], self.process_group)
                # Unless they have the weights' dtype and layout, the update below takes one kernel for each.
                updates = updates.to(directions.dtype).contiguous()
                # An orthogonal matrix has an RMS of 1 / sqrt(its longer side); AdamW's updates have about 0.2.
                step_size = group["lr"] * 0.2 * math.sqrt(max(shape[-2:]))
                parts = [*map(local, stack)]
                private.foreach_mul_(parts, 1 - group["lr"] * group["weight_decay"])
                private_run.foreach_add_(parts, updates.unbind(), alpha=-step_size)

    def _momentum(self, weight: Tensor) -> Tensor:
        if "momentum" not in self.state[weight]:
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        return local(self.state[weight]["momentum"])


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
