"""A run's optimizers and their learning rates: the settings' schedule, or the user's scheduler."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from toolkit.base import private
from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.base.tensors import is_sharded
from toolkit.base.wrappers import optimized_weights, unwrap_optimizer, unwrap_scheduler
from toolkit.precision import DTYPES, HALF, upcast_weights
from toolkit.run.held import modules_for_the_device
from toolkit.run.objective import Objective
from toolkit.run.optim import create_optimizer, parameter_groups
from toolkit.run.prepared import Prepared
from toolkit.settings.run import Settings

ADDED = "unfrozen"  # marks a parameter group that the run has added, as opposed to the user


def warmup_steps(settings: Settings, total: int) -> int:
    return round(settings.warmup * total if settings.warmup < 1 else settings.warmup)


def last_step_at_peak(settings: Settings, total: int) -> int:
    """The step after which the decay begins."""
    if settings.schedule == "constant":
        return total
    stable = total - round(settings.decay_share * total) if settings.schedule == "wsd" else 0
    return max(stable, warmup_steps(settings, total))


def learning_rate_factor(settings: Settings, step: int, total: int) -> float:
    """The share of the peak rate that step `step` (from 1) uses. No step is wasted on a rate of zero."""
    warmup = warmup_steps(settings, total)
    peak = last_step_at_peak(settings, total)
    if step <= warmup:
        return step / warmup
    if step <= peak:
        return 1.0
    gone = (step - 1 - peak) / (total - peak)
    left = (1 + math.cos(math.pi * gone)) / 2 if settings.schedule == "cosine" else 1 - gone
    return settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left


class ScheduledOptimizer:
    """`name` is "" for a run's only one. `new_groups` puts weights in groups, if the settings made the optimizer."""

    def __init__(
        self,
        name: str,
        optimizer: Optimizer,
        scheduler: Any,
        new_groups: Callable[[set[Tensor]], list[dict[str, Any]]] | None = None,
    ) -> None:
        self.name = name
        self.optimizer = unwrap_optimizer(optimizer)
        self.scheduler = unwrap_scheduler(scheduler)
        self.optimizer_key = f"optimizer_{name}" if name else "optimizer"  # in checkpoints
        self.scheduler_key = f"scheduler_{name}" if name else "scheduler"
        self._new_groups = new_groups

    def peak_rates(self) -> list[float]:
        return [float(group.setdefault("initial_lr", group["lr"])) for group in self.optimizer.param_groups]

    def options(self) -> list[dict[str, str]]:
        """Return a digest of each group's options, by which a resume tells those that the user has changed."""
        names = self.optimizer.defaults.keys() - {"lr"}
        return [{name: fingerprint(group.get(name)) for name in names} for group in self.optimizer.param_groups]

    def set_lr_factor(self, factor: float) -> None:
        """Set each group's learning rate to that share of its peak, unless a scheduler sets it."""
        if self.scheduler is None:
            for group, peak in zip(self.optimizer.param_groups, self.peak_rates(), strict=True):
                group["lr"] = peak * factor

    def add(self, weights: Sequence[Tensor]) -> None:
        if self._new_groups is not None:
            for group in self._new_groups(set(weights)):
                self.optimizer.add_param_group(group | {ADDED: True})
        else:  # a scheduler has one rate for each of the groups that it began with
            self.optimizer.param_groups[0]["params"] += weights
            note("newly trainable weights have joined the optimizer's first group. add_param_group gives them another.")

    def after_update(self) -> None:
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            with warnings.catch_warnings():  # a skipped first step advances the schedule on purpose
                warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step")
                self.scheduler.step()

    def after_evaluation(self, score: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(score)

    @contextmanager
    def loading(
        self, first_options: list[dict[str, str]], *, rates_changed: bool, length_changed: bool
    ) -> Iterator[None]:
        """Around loading a checkpoint, which would put the saved hyperparameters over the settings' own."""
        if rates_changed and self.scheduler is not None:
            raise ToolkitError(
                "The learning rate cannot change here: the scheduler's saved state holds the old one. Change it "
                "back, or leave out scheduler= and use --schedule."
            )
        given = [dict(group) for group in self.optimizer.param_groups]
        changed = [
            [name for name in then if then[name] != now.get(name)]
            for then, now in zip(first_options, self.options(), strict=False)
        ]
        schedule = None if self.scheduler is None else deepcopy(self.scheduler.state_dict())
        yield
        if self._new_groups is None:
            for group, wanted, names in zip(
                self.optimizer.param_groups, given, chain(changed, repeat([])), strict=False
            ):
                group.update({name: wanted[name] for name in ("initial_lr", *names) if name in wanted})
        else:
            self._keep_settings(self._new_groups, given)
        if schedule is not None:
            self._check_scheduler(schedule, length_changed)

    def _keep_settings(self, new_groups: Callable[[set[Tensor]], list[Any]], given: list[dict[str, Any]]) -> None:
        """A group that the user has added keeps its own."""
        for number, group in enumerate(self.optimizer.param_groups):
            if number < len(given):
                group.update(given[number], params=group["params"])
            elif group.get(ADDED):
                (options,) = new_groups(set(group["params"]))
                group.update(self.optimizer.defaults | options, initial_lr=options.get("lr", given[0]["initial_lr"]))

    def _check_scheduler(self, given: dict[str, Any], length_changed: bool) -> None:
        reverted = ", ".join(_reverted(given, self.scheduler.state_dict()))
        # In a user's own class or function, options and state look alike.
        is_torchs = type(self.scheduler).__module__.startswith("torch.") and "lr_lambdas" not in str(given)
        if reverted and (length_changed or is_torchs):
            what = "run's length" if length_changed else "scheduler's options"
            raise ToolkitError(
                f"The {what} cannot change here: the scheduler would go on with its saved {reverted}. "
                "Change it back, or leave out scheduler= and use --schedule."
            )


def _reverted(given: Any, loaded: Any, name: str = "state") -> list[str]:
    """The names of the options, at any depth, that loading has changed."""
    if isinstance(given, Mapping) and isinstance(loaded, Mapping) and all(isinstance(key, str) for key in given):
        parts = [(given[key], loaded.get(key), key) for key in given.keys() - private.SCHEDULER_POSITION]
    elif isinstance(given, list) and isinstance(loaded, list) and len(given) == len(loaded):
        parts = [(first, second, name) for first, second in zip(given, loaded, strict=True)]
    else:
        return [] if fingerprint(given) == fingerprint(loaded) else [name]
    return sorted({found for part in parts for found in _reverted(*part)})


class Optimizers:
    """`optimizers` and `schedulers` are the user's, by name. With no optimizer, the settings describe one."""

    def __init__(self, prepared: Prepared, optimizers: dict[str, Optimizer], schedulers: dict[str, Any]) -> None:
        settings = prepared.settings
        model = prepared.model
        self.model = model
        if not any(weight.requires_grad for weight in model.parameters()):
            raise ToolkitError("The model has no trainable weights. Set requires_grad on those to train.")
        for name, scheduler in schedulers.items():
            own = getattr(unwrap_scheduler(scheduler), "optimizer", optimizers.get(name))
            if name not in optimizers or unwrap_optimizer(own) is not unwrap_optimizer(optimizers[name]):
                raise ToolkitError(
                    "A scheduler needs its own optimizer. Pass that too, as optimizer=, by the same name."
                )

        self.all = [ScheduledOptimizer(name, item, schedulers.get(name)) for name, item in optimizers.items()]
        if not optimizers:
            group = torch.distributed.group.WORLD if prepared.accelerator.num_processes > 1 else None
            optimizer = create_optimizer(model, settings, DTYPES[settings.precision], group)
            self.all = [ScheduledOptimizer("", optimizer, None, partial(parameter_groups, model, settings))]
        for item in self.all:
            prepared.accelerator.prepare_optimizer(item.optimizer)  # moves any state; `update` does the stepping
        _require_trained(prepared.objective, {*model.parameters(), *self.weights()})
        self._frozen = [weight for weight in model.parameters() if not weight.requires_grad]
        self._held = modules_for_the_device(prepared.objective, model)

    def named(self, name: str | None) -> list[ScheduledOptimizer]:
        """That one, or all."""
        found = [item for item in self.all if name in (None, item.name)]
        if not found:
            raise ToolkitError(f"The run has no optimizer {name!r}. Give it a dict of them by name, as optimizer=.")
        return found

    def weights(self) -> list[Tensor]:
        return optimized_weights(*(item.optimizer for item in self.all))

    def peak_rates(self) -> list[float]:
        return [rate for item in self.all for rate in item.peak_rates()]

    def options(self) -> dict[str, list[dict[str, str]]]:
        return {item.name: item.options() for item in self.all}

    def state(self) -> dict[str, Any]:
        """By their names in checkpoints."""
        objects = {item.optimizer_key: item.optimizer for item in self.all}
        return objects | {item.scheduler_key: item.scheduler for item in self.all}

    @property
    def follow_the_settings(self) -> bool:
        """Whether the settings' schedule sets any rate."""
        return any(item.scheduler is None for item in self.all)

    def require_all_trained(self) -> None:
        """After a backward pass, refuse a module in the objective, such as a projection, that nothing trains."""
        for module in self._held:
            with_gradients = {weight for weight in module.parameters() if weight.grad is not None}
            if with_gradients - {*self.weights(), *self.model.parameters()}:
                raise _never_trained(type(module).__name__)

    def adopt_unfrozen(self, *, exports_best: bool) -> None:
        """Have the weights that the loop has unfrozen trained too, in fp32."""
        unfrozen = [weight for weight in self._frozen if weight.requires_grad]
        if not unfrozen:
            return
        if any(is_sharded(weight) and weight.dtype in HALF for weight in unfrozen):
            raise ToolkitError("A sharded weight cannot be unfrozen in half precision. Load the model in fp32.")
        if exports_best and hasattr(self.model, "peft_config"):
            raise ToolkitError(
                "An adapter's checkpoints leave out frozen weights, so the run could not go back to one from before "
                "they were unfrozen. Use --export last."
            )
        upcast_weights(self.model)
        trained = set(self.weights())
        new = [weight for weight in unfrozen if weight not in trained]
        if new and len(self.all) > 1:
            raise ToolkitError("An unfrozen weight is in none of the optimizers. Add it to one with add_param_group.")
        if new:
            self.all[0].add(new)
        self._frozen = [weight for weight in self._frozen if not weight.requires_grad]


def _require_trained(objective: Objective, known: set[Tensor]) -> None:
    """Refuse an objective that is a module with trainable weights which nothing would train."""
    for part in (objective, vars(objective).get("_loss_fn")):
        for name, weight in part.named_parameters() if isinstance(part, nn.Module) else ():
            if weight.requires_grad and weight not in known:
                raise _never_trained(f"weight {name!r}")


def _never_trained(what: str) -> ToolkitError:
    return ToolkitError(
        f"The objective's {what} would never be trained. Make it part of the model, add it to an optimizer= of your "
        "own, or freeze it with requires_grad_(False)."
    )
