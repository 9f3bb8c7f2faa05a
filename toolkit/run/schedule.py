"""The learning rate: the settings' schedule as a function of the step, or the user's scheduler."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain, repeat
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from toolkit.base import private
from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.base.wrappers import unwrap_optimizer, unwrap_scheduler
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
