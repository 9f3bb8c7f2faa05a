"""A run's optimizers: creating one from the settings, scheduling the learning rate, and averaging the weights."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel

from toolkit.base import private
from toolkit.base.errors import ToolkitError, require_extra
from toolkit.base.fingerprint import fingerprint
from toolkit.base.tensors import is_sharded, local
from toolkit.base.wrappers import optimized_weights, unwrap_optimizer, unwrap_scheduler
from toolkit.gradients import scale_gradients
from toolkit.models.blocks import output_layer
from toolkit.models.placement import import_bitsandbytes
from toolkit.precision import DTYPES, HALF, upcast_weights
from toolkit.run.held import modules_for_the_device
from toolkit.run.muon import AdamW, Muon, adamw_8bit
from toolkit.run.prepare import Prepared
from toolkit.settings.run import Settings

UNFROZEN = "unfrozen"  # This key marks a parameter group that the run has added, as opposed to the user.
USE_SCHEDULE = "Change it back, or leave out scheduler= and use --schedule."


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
        import_bitsandbytes()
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
            if not any(weight.requires_grad for weight in model.parameters()):
                raise ToolkitError("The model has no trainable weights. Check --freeze, or set requires_grad.")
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
        parts = [(given[key], loaded.get(key), key) for key in given.keys() - private.SCHEDULER_POSITION]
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
