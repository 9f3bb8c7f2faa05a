"""Saving a user's own loop, and resuming it on any number of processes."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from toolkit.base import private
from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError, require_local
from toolkit.base.fingerprint import fingerprint
from toolkit.base.run_files import checkpoint_paths, lock_folder
from toolkit.base.seeds import RandomState, derive_seed, seeded
from toolkit.base.wrappers import optimized_weights, settle_all, unwrap_optimizer
from toolkit.checkpoint.folder import Checkpoint, Checkpoints, newest_whole
from toolkit.checkpoint.state import State
from toolkit.distributed.ddp import settle_buckets_in_first_pass
from toolkit.distributed.ranks import Call, on_all, on_main, roll_call
from toolkit.loaders import Cursor, LoaderShard, Windows
from toolkit.window import Window, draw_seed, on_device

NOT_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable")
STEPPED_AT = "_toolkit_rates"


def resume(
    accelerator: Accelerator,
    folder: str | os.PathLike[str],
    *,
    state: Mapping[str, Any] | None = None,
    keep_last: int = 2,
    keep_every: int | None = None,
) -> "Progress":
    """Load the newest whole checkpoint in `folder`, if there is one, and return the loop's position.

    Call it after `accelerator.prepare`, just before the loop. It covers what was prepared or registered for
    checkpointing, the fp16 scaler, each process's random generators, and the objects named in `state`.
    Optimizer and scheduler options that the script has changed are kept. The folder is locked while the result lives.
    """
    objects = _accelerator_objects(accelerator)
    for name in objects.keys() & (state or {}).keys():
        raise ToolkitError(f"The name {name!r} in state= is taken by something that is saved anyway. Rename it.")
    everything = State(objects | dict(state or {}))
    if not everything.modules:
        raise ToolkitError("There is no model to save. Call toolkit.resume after accelerator.prepare.")
    scheduled = any("initial_lr" in item.param_groups[0] for item in everything.optimizers.values())
    if scheduled and not any(hasattr(item, "optimizer") for item in everything.others.values()):
        raise ToolkitError(
            "The optimizer has a scheduler that would not be saved. Prepare it, or pass state={'scheduler': scheduler}."
        )

    require_local("The folder", folder)
    path = Path(folder).expanduser()
    locks = []

    def lock() -> None:
        with suppress(OSError):  # A folder that cannot be written can still be loaded.
            locks.append(lock_folder(path, "another folder"))

    on_main(accelerator, lock)
    newest = newest_whole(accelerator, path, "or use another folder")
    checkpoints = Checkpoints(accelerator, path, newest.run_id if newest else None, keep_last, keep_every)
    settle_all(everything.modules.values())
    script = {name: _script_options(item, everything.others) for name, item in everything.optimizers.items()}
    position = _Position() if newest is None else _restore(accelerator, newest, everything)
    notes = everything.others["loop_notes"]
    for name, optimizer in everything.optimizers.items():
        if newest is not None:
            script[name] = _follow_script(optimizer, everything.others, script[name], notes.options.get(name))
    notes.options = script
    for optimizer in everything.optimizers.values():
        optimizer.zero_grad()  # an interrupted cell may have left part of a window's
    if accelerator.num_processes > 1:
        for model in private.prepared(accelerator, "models"):
            settle_buckets_in_first_pass(model)
    return Progress(accelerator, checkpoints, everything, position, locks)


@dataclass
class _Position(Cursor):
    step: int = 0
    layout: dict[str, int | None] | None = None
    processes: int | None = None  # when the last window was handed out
    best_step: int | None = None
    best_score: float | None = None


@dataclass
class _Notes:
    """What a checkpoint records beside the live objects."""

    options: dict[str, Any] = field(default_factory=dict)  # of each optimizer, as the script set them
    samplers: dict[str, Any] = field(default_factory=dict)  # the state of each, as the epoch began

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _restore(accelerator: Accelerator, newest: Checkpoint, state: State) -> _Position:
    if "loop" not in newest.info:
        raise ToolkitError(f"{newest.path} was written by a Run, not by toolkit.resume. Use another folder.")
    loop = newest.info["loop"]
    if loop.keys() != asdict(_Position()).keys():
        from toolkit.checkpoint.migrate import migrate_loop

        loop = migrate_loop(loop, newest.processes)
    position = _Position(**loop)
    generators = state.others["random"]
    before = on_all(accelerator, lambda: {kind: fingerprint(item) for kind, item in generators.state_dict().items()})
    newest.restore(accelerator, state, optional=("scaler", "loop_notes"))
    if newest.processes != accelerator.num_processes:
        # All now have the main process's generators. Those that the script had seeded apart are set apart again.
        rank = accelerator.process_index
        with seeded(derive_seed(position.seed or 0, position.step, rank), accelerator.device):
            own = {kind: new for kind, new in generators.state_dict().items() if before[rank][kind] != before[0][kind]}
        generators.load_state_dict(generators.state_dict() | own)
        if position.noise_seed is None:
            position.noise_seed = draw_seed(accelerator)
    say(f"Resumed from {newest.path}")
    return position


class Progress:
    """Where a loop stands; made by `resume`. Every process makes every call."""

    def __init__(
        self, accelerator: Accelerator, checkpoints: Checkpoints, state: State, position: _Position, locks: list[Any]
    ) -> None:
        self._accelerator = accelerator
        self._checkpoints = checkpoints
        self._state = state
        self._position = position
        self._locks = locks  # On the main process. The lock ends with the last reference to it.
        self._must_replay = True
        self._saved_step = position.step
        self._updated = updated = {"window"}  # An optimizer has stepped since the last "window", or "save".
        for optimizer in state.optimizers.values():
            optimizer.register_step_post_hook(lambda *_: updated.update(["window", "save"]))

    @property
    def step(self) -> int:
        """The number of windows handed out, over all epochs and restarts."""
        return self._position.step

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._position.epoch

    def every(self, steps: int) -> bool:
        """True at each multiple of `steps`."""
        return self.step % steps == 0

    def windows(
        self,
        loader: DataLoader[Any],
        accumulation: int | None = None,
        epochs: int | None = None,
        *,
        batches_per_update: int | None = None,
        steps: int | None = None,
        presplit: bool = False,
    ) -> Windows:
        """Return the remaining windows, as `toolkit.windows` makes them. Their length is how many are left.

        They end after `epochs` or `steps` in all, whichever comes first. With neither, they end with this epoch.
        """
        shard = LoaderShard(self._accelerator, loader, accumulation, batches_per_update, presplit=presplit)
        position = self._position
        if epochs is None and steps is None:
            epochs = position.epoch + 1

        def remaining() -> int:
            limits = [] if steps is None else [steps - position.step]
            if epochs is not None:
                limits.append((epochs - position.epoch) * shard.windows_per_epoch() - position.windows)
            return max(0, min(limits))

        last_step = math.inf if steps is None else steps
        return Windows(self._windows(shard, math.inf if epochs is None else epochs, last_step), remaining)

    def _windows(self, shard: LoaderShard, epochs: float, steps: float) -> Iterator[Window]:
        position = self._position
        self._keep_lock()
        processes = self._accelerator.num_processes
        if position.processes and shard.follows_process_count:
            _refuse_change("process count", position.processes, processes)
        layout = shard.layout()
        for name, saved in (position.layout or {}).items():
            _refuse_change(name, saved, layout[name])
        position.layout, position.processes = layout, processes
        if position.seed is None:
            position.seed, position.noise_seed = shard.draw_seeds()

        while position.epoch < epochs and position.step < steps:
            for window in on_device(self._accelerator, self._rest_of_epoch(shard)):
                position.step += 1
                self._updated.discard("window")
                yield window
                if position.step >= steps:
                    return
            if not position.windows:
                raise ToolkitError(
                    f"The loader gave no batches in epoch {position.epoch}. Is it empty, or a used-up iterator?"
                )
            position.epoch += 1
            position.windows, position.order_length = 0, 1

    def _rest_of_epoch(self, shard: LoaderShard) -> Iterator[Window]:
        """A sampler's saved state is wound back to the start of the epoch while its batches are skipped."""
        position, notes = self._position, self._state.others["loop_notes"]
        sources = [shard.dataset] if shard.is_stream else shard.samplers
        held = {id(part) for source in sources for part in (source, *getattr(source, "__dict__", {}).values())}
        stateful = {name: item for name, item in self._state.others.items() if id(item) in held}

        def states() -> dict[str, Any]:
            return {name: deepcopy(item.state_dict()) for name, item in stateful.items()}

        def load(saved: dict[str, Any]) -> None:
            for name in stateful.keys() & saved.keys():
                stateful[name].load_state_dict(deepcopy(saved[name]))

        now = states()
        if self._must_replay:
            self._must_replay = False
            shard.replay(position)
            load(now)
        shard.set_epoch(position.epoch)
        if not position.windows:
            notes.samplers = states()
            return shard.read(position, is_stateful=bool(stateful))
        load(notes.samplers)
        windows = shard.read(position, is_stateful=bool(stateful))
        load(now)
        return windows

    def _keep_lock(self) -> None:
        """Take the lock again if `toolkit.launch` has handed the folder over, and refuse if it has moved on."""
        folder = self._checkpoints.run_folder

        def lock() -> None:
            self._locks = [item if item.is_locked else lock_folder(folder, "another folder") for item in self._locks]
            if max(checkpoint_paths(folder), default=0) > self._saved_step:
                raise ToolkitError(f"Another job has trained in {folder} meanwhile. Call toolkit.resume again.")

        on_main(self._accelerator, lock)

    def save(self, score: float | None = None, *, higher_is_better: bool = False) -> Path:
        """Write a checkpoint, after the update. Rotation keeps the one with the best `score` too."""
        roll_call(self._accelerator, Call.PROGRESS_SAVE)
        self._keep_lock()
        settle_all(self._state.modules.values())
        weights = optimized_weights(*self._state.optimizers.values())
        updated = "window" in self._updated or self._accelerator.optimizer_step_was_skipped
        if not updated and any(weight.grad is not None and weight.grad.any() for weight in weights):
            raise ToolkitError("This window's gradients are not applied yet. Save after optimizer.step().")
        if "save" in self._updated and self.step == self._saved_step:
            raise ToolkitError(
                f"The weights have been updated, but the position is still step {self.step}, so each save would "
                "replace the last. Take the batches from progress.windows(loader), which counts the steps."
            )
        best = {"best_step": self._position.best_step, "best_score": self._position.best_score}
        score = on_main(self._accelerator, lambda: math.nan if score is None else float(score))
        sign = -1 if higher_is_better else 1
        if math.isfinite(score) and (best["best_score"] is None or sign * score < sign * best["best_score"]):
            best = {"best_step": self.step, "best_score": score}
        loop: Any = asdict(self._position) | best
        path = self._checkpoints.save(self.step, self._state, {"loop": loop}, keep=[loop["best_step"]])
        vars(self._position).update(best)
        self._saved_step = self.step
        self._updated.discard("save")
        return path

    @property
    def best(self) -> Path | None:
        """The checkpoint that was saved with the best score."""
        return None if self._position.best_step is None else self._checkpoints.path(self._position.best_step)


def _accelerator_objects(accelerator: Accelerator) -> dict[str, Any]:
    objects: dict[str, Any] = {"random": RandomState(accelerator.device), "loop_notes": _Notes()}
    if accelerator.scaler is not None:
        objects["scaler"] = accelerator.scaler
    kinds = {
        "model": "models",
        "optimizer": "optimizers",
        "prepared_scheduler": "schedulers",
        "registered": "custom_objects",
    }
    for name, kind in kinds.items():
        for index, item in enumerate(private.prepared(accelerator, kind)):
            objects[f"{name}_{index}" if index else name] = item
    return objects


def _refuse_change(name: str, saved: int | None, now: int | None) -> None:
    if saved != now:
        raise ToolkitError(
            f"The {name} was {saved} and is now {now}, which would change what the saved position means. "
            f"Go back to {saved}, or start again in another folder. To change the process count, give "
            "progress.windows batches_per_update= in place of accumulation=."
        )


def _script_options(optimizer: Optimizer, objects: dict[str, Any]) -> dict[str, Any]:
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


def _follow_script(optimizer: Optimizer, objects: dict[str, Any], now: Any, before: Any) -> dict[str, Any]:
    """After loading, apply the `_script_options` that differ from those of the launch `before`. Return those to record.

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
            scheduler.load_state_dict(fresh | {key: saved[key] for key in private.SCHEDULER_POSITION & saved.keys()})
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
