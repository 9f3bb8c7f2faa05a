"""The options that a script gives its optimizer and schedulers, which a resume must not undo if they change."""

import warnings
from copy import deepcopy
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.base.private import SCHEDULER_POSITION
from toolkit.base.wrappers import unwrap_optimizer

NOT_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable")
STEPPED_AT = "_toolkit_rates"


def script_options(optimizer: Optimizer, objects: dict[str, Any]) -> dict[str, Any]:
    """Return the options of the optimizer, and of its schedulers among `objects`, before a checkpoint is loaded."""
    groups = [{key: group[key] for key in group if key not in NOT_OPTIONS} for group in optimizer.param_groups]
    schedulers = {name: item.state_dict() for name, item in _schedulers(optimizer, objects).items()}
    if STEPPED_AT not in vars(optimizer):
        _record_rates(optimizer)
        optimizer.register_step_post_hook(_record_rates)
        return deepcopy({"groups": groups, "schedulers": schedulers})
    # A notebook resumes with objects that have trained. Only a rate that was set since the last step is the script's.
    pairs = [] if schedulers else zip(groups, vars(optimizer)[STEPPED_AT], strict=False)
    return {"rates": {place: group["lr"] for place, (group, last) in enumerate(pairs) if group.get("lr") != last}}


def _record_rates(optimizer: Optimizer, *_: Any) -> None:
    vars(optimizer)[STEPPED_AT] = [group.get("lr") for group in optimizer.param_groups]


def follow_script(optimizer: Optimizer, objects: dict[str, Any], now: Any, before: Any) -> dict[str, Any]:
    """After loading, apply the `script_options` that differ from those of the launch `before`. Return those to record.

    A schedule is stepped from its start to where it stood. A rate that the loop itself has moved is scaled.
    """
    schedulers = _schedulers(optimizer, objects)
    if "rates" in now:
        for place, rate in now["rates"].items():
            optimizer.param_groups[place]["lr"] = rate
        _record_rates(optimizer)
        return before
    if (
        before is None or "rates" in before
    ):  # They were not recorded. Only a scheduler tells what the rate was at first.
        before = deepcopy(now)
        for group, first in zip(optimizer.param_groups, before["groups"], strict=False):
            if "initial_lr" in group:
                first["initial_lr"] = group["initial_lr"]
            elif group.get("lr") != first.get("lr"):
                note(f"the learning rate goes on from the saved {group['lr']}. To change it, set it after resuming.")
    changes = []
    for group, new, old in zip(optimizer.param_groups, now["groups"], before["groups"], strict=False):
        keys = [key for key in old.keys() & new.keys() if fingerprint(new[key]) != fingerprint(old[key])]
        for key in keys:
            has_moved = fingerprint(group[key]) != fingerprint(old[key])
            group[key] = group[key] * new[key] / old[key] if has_moved and key == "lr" and old[key] else new[key]
        changes += keys
    saved = before["schedulers"]
    changes += [name for name in schedulers if fingerprint(now["schedulers"][name]) != fingerprint(saved.get(name))]
    if any("lr" in key or key in schedulers for key in changes):
        _reschedule(optimizer, schedulers, now)
    if changes:
        say(f"Using the script's new {', '.join(sorted(set(changes)))} in place of the checkpoint's.")
    _record_rates(optimizer)
    return now


def _reschedule(optimizer: Optimizer, schedulers: dict[str, Any], script: dict[str, Any]) -> None:
    if any(not isinstance(item, ReduceLROnPlateau) for item in schedulers.values()):
        for group, options in zip(optimizer.param_groups, script["groups"], strict=False):
            group["lr"] = deepcopy(options["lr"])
    for name, scheduler in schedulers.items():
        saved, fresh = scheduler.state_dict(), deepcopy(script["schedulers"][name])
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.load_state_dict(fresh | {key: saved[key] for key in SCHEDULER_POSITION & saved.keys()})
            continue
        if "last_epoch" not in saved:
            raise ToolkitError(
                f"The script has changed the learning rate or its schedule, but a {type(scheduler).__name__} does not "
                "tell how often it has stepped. Go back to the earlier values, and change them after toolkit.resume."
            )
        scheduler.load_state_dict(fresh)
        with warnings.catch_warnings(action="ignore"):  # about stepping before the optimizer
            for _ in range(int(saved["last_epoch"]) - scheduler.last_epoch):
                scheduler.step()


def _schedulers(optimizer: Optimizer, objects: dict[str, Any]) -> dict[str, Any]:
    return {
        name: item for name, item in objects.items() if unwrap_optimizer(getattr(item, "optimizer", 0)) is optimizer
    }
