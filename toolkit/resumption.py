"""Saving a user's own loop, and resuming it on any number of processes."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from toolkit.base import private
from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError, require_local
from toolkit.base.fingerprint import fingerprint
from toolkit.base.private import SCHEDULER_POSITION
from toolkit.base.run_folder import checkpoint_paths, lock_folder
from toolkit.base.seeds import RandomState, derive_seed, seeded
from toolkit.base.wrappers import optimized_weights, reshard, unwrap_optimizer
from toolkit.checkpoint.folder import Checkpoint, Checkpoints, newest_whole
from toolkit.checkpoint.state import State
from toolkit.distributed.ddp import settle_buckets_in_first_pass
from toolkit.distributed.ranks import Call, on_all, on_main, require_joined, roll_call
from toolkit.loaders import Cursor, LoaderShard, Windows
from toolkit.window import Window, draw_seed, on_device

# These are the names, in a checkpoint, of the kinds of object that an Accelerator keeps.
PREPARED = {
    "model": "models",
    "optimizer": "optimizers",
    "prepared_scheduler": "schedulers",
    "registered": "custom_objects",
}


def resume(
    accelerator: Accelerator,
    folder: str | os.PathLike[str],
    *,
    state: Mapping[str, Any] | None = None,
    keep_last: int = 2,
    keep_every: int | None = None,
) -> "Progress":
    """Load the newest undamaged checkpoint in `folder`, if there is one, and return the loop's position.

    Call it after `accelerator.prepare`, just before the loop. It covers what was prepared or registered for
    checkpointing, the fp16 scaler, each process's random generators, and the objects named in `state`.
    Optimizer and scheduler options that the script has changed are kept. The folder is locked while the result lives.
    """
    everything = _collect_state(accelerator, state or {})
    require_local("The folder", folder)
    path = Path(folder).expanduser()
    locks = []

    def lock() -> None:
        with suppress(OSError):  # A read-only folder can still be loaded.
            locks.append(lock_folder(path, "another folder"))

    require_joined(accelerator)
    on_main(accelerator, lock)
    newest = newest_whole(accelerator, path, "or use another folder")
    checkpoints = Checkpoints(accelerator, path, newest, keep_last, keep_every)
    reshard(everything.modules.values())

    notes = everything.others["loop_notes"]
    script = {name: _ScriptOptions(item, everything.others) for name, item in everything.optimizers.items()}
    position = _Position()
    if newest is not None:
        position = _restore(accelerator, newest, everything)
        for name, options in script.items():
            options.apply_changes(notes.options.get(name))
    notes.options = {name: options.values for name, options in script.items()}

    for optimizer in everything.optimizers.values():
        optimizer.zero_grad()  # An interrupted notebook cell may have left gradients.
    if accelerator.num_processes > 1:
        for model in private.prepared(accelerator, "models"):
            settle_buckets_in_first_pass(model)
    return Progress(accelerator, checkpoints, everything, position, locks)


@dataclass
class _Position(Cursor):
    """Where the loop stands. A checkpoint's manifest holds these fields."""

    step: int = 0
    layout: dict[str, int | None] | None = None
    processes: int | None = None  # The process count when the last window was handed out.
    best_step: int | None = None
    best_score: float | None = None


@dataclass
class _Notes:
    """The earlier values that a checkpoint records beside the live objects."""

    options: dict[str, Any] = field(default_factory=dict)  # Each optimizer's options, as the script set them.
    samplers: dict[str, Any] = field(default_factory=dict)  # Each sampler's state at the start of the epoch.

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _collect_state(accelerator: Accelerator, extra: Mapping[str, Any]) -> State:
    objects: dict[str, Any] = {"random": RandomState(accelerator.device), "loop_notes": _Notes()}
    if accelerator.scaler is not None:
        objects["scaler"] = accelerator.scaler
    for name, kind in PREPARED.items():
        for index, item in enumerate(private.prepared(accelerator, kind)):
            objects[f"{name}_{index}" if index else name] = item
    for name in objects.keys() & extra.keys():
        raise ToolkitError(f"The name {name!r} in state= is taken by something that is saved anyway. Rename it.")

    state = State({**objects, **extra})
    if not state.modules:
        raise ToolkitError("There is no model to save. Call toolkit.resume after accelerator.prepare.")
    is_scheduled = any("initial_lr" in item.param_groups[0] for item in state.optimizers.values())
    if is_scheduled and not any(hasattr(item, "optimizer") for item in state.others.values()):
        raise ToolkitError(
            "The optimizer has a scheduler that would not be saved. Prepare it, or pass state={'scheduler': scheduler}."
        )
    return state


def _restore(accelerator: Accelerator, newest: Checkpoint, state: State) -> _Position:
    if "loop" not in newest.info:
        raise ToolkitError(f"{newest.path} was written by a Run, not by toolkit.resume. Use another folder.")
    loop = newest.info["loop"]
    if loop.keys() != asdict(_Position()).keys():
        from toolkit.checkpoint.migrate import migrate_loop

        loop = migrate_loop(loop, newest.processes)
    position = _Position(**loop)

    rank = accelerator.process_index
    generators = state.others["random"]
    before = on_all(accelerator, lambda: {kind: fingerprint(item) for kind, item in generators.state_dict().items()})
    newest.restore(accelerator, state, optional=("scaler", "loop_notes"))
    if newest.processes != accelerator.num_processes:
        # Every process now has the main process's generators. Those that the script seeded apart must differ again.
        with seeded(derive_seed(position.seed or 0, position.step, rank), accelerator.device):
            own = {kind: new for kind, new in generators.state_dict().items() if before[rank][kind] != before[0][kind]}
        generators.load_state_dict(generators.state_dict() | own)
        if position.noise_seed is None:
            position.noise_seed = draw_seed(accelerator)
    say(f"Resumed from {newest.path}")
    return position


@dataclass
class _Updates:
    """Whether an optimizer has stepped. This is apart from `Progress`, so that a hook does not keep the lock."""

    in_window: bool = True
    since_save: bool = False

    def record(self, *_: Any) -> None:
        self.in_window = True
        self.since_save = True


class Progress:
    """The position of a loop, which `resume` returns. Every process must make every call."""

    def __init__(
        self, accelerator: Accelerator, checkpoints: Checkpoints, state: State, position: _Position, locks: list[Any]
    ) -> None:
        self._accelerator = accelerator
        self._checkpoints = checkpoints
        self._state = state
        self._position = position
        self._locks = locks  # Only the main process has one. It is released with the last reference to it.
        self._must_replay = True
        self._saved_step = position.step
        self._updates = _Updates()
        for optimizer in state.optimizers.values():
            optimizer.register_step_post_hook(self._updates.record)

    @property
    def step(self) -> int:
        """The number of windows handed out, over all epochs and restarts."""
        return self._position.step

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0."""
        return self._position.epoch

    @property
    def best(self) -> Path | None:
        """The checkpoint that was saved with the best score."""
        return None if self._position.best_step is None else self._checkpoints.path(self._position.best_step)

    def every(self, steps: int) -> bool:
        """Return whether the current step is a multiple of `steps`."""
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

    def save(self, score: float | None = None, *, higher_is_better: bool = False) -> Path:
        """Write a checkpoint. Call it after the update. The checkpoint with the best `score` is never deleted."""
        roll_call(self._accelerator, Call.PROGRESS_SAVE)
        self._keep_lock()
        reshard(self._state.modules.values())
        weights = optimized_weights(*self._state.optimizers.values())
        is_updated = self._updates.in_window or self._accelerator.optimizer_step_was_skipped
        if not is_updated and any(weight.grad is not None and weight.grad.any() for weight in weights):
            raise ToolkitError("This window's gradients are not applied yet. Save after optimizer.step().")
        if self._updates.since_save and self.step == self._saved_step:
            raise ToolkitError(
                f"The weights have been updated, but the position is still step {self.step}, so each save would "
                "replace the last. Take the batches from progress.windows(loader), which counts the steps."
            )

        saved = self._position
        score = on_main(self._accelerator, lambda: math.nan if score is None else float(score))
        sign = -1 if higher_is_better else 1
        if math.isfinite(score) and (saved.best_score is None or sign * score < sign * saved.best_score):
            saved = replace(saved, best_step=self.step, best_score=score)
        path = self._checkpoints.save(self.step, self._state, {"loop": asdict(saved)}, keep=[saved.best_step])
        self._position.best_step = saved.best_step
        self._position.best_score = saved.best_score
        self._saved_step = self.step
        self._updates.since_save = False
        return path

    def _windows(self, shard: LoaderShard, epochs: float, steps: float) -> Iterator[Window]:
        position = self._position
        self._keep_lock()
        processes = self._accelerator.num_processes
        if position.processes and shard.follows_process_count:
            _refuse_change("process count", position.processes, processes)
        layout = shard.layout()
        for name, saved in (position.layout or {}).items():
            _refuse_change(name, saved, layout[name])
        position.layout = layout
        position.processes = processes
        if position.seed is None:
            position.seed, position.noise_seed = shard.draw_seeds()

        while position.epoch < epochs and position.step < steps:
            for window in on_device(self._accelerator, self._rest_of_epoch(shard)):
                position.step += 1
                self._updates.in_window = False
                yield window
                if position.step >= steps:
                    return
            if not position.windows:
                raise ToolkitError(
                    f"The loader gave no batches in epoch {position.epoch}. Is it empty, or a used-up iterator?"
                )
            position.epoch += 1
            position.windows = 0

    def _rest_of_epoch(self, shard: LoaderShard) -> Iterator[Window]:
        """Skip to the saved position. A stateful sampler is rewound to the start of the epoch while it is skipped."""
        position = self._position
        notes = self._state.others["loop_notes"]
        sources = [shard.dataset] if shard.is_stream else shard.samplers
        parts = {id(part) for source in sources for part in (source, *getattr(source, "__dict__", {}).values())}
        stateful = {name: item for name, item in self._state.others.items() if id(item) in parts}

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
        """Take the lock again if `toolkit.launch` has released it, and refuse a folder in which another job trained."""
        folder = self._checkpoints.run_folder

        def lock() -> None:
            self._locks = [item if item.is_locked else lock_folder(folder, "another folder") for item in self._locks]
            if max(checkpoint_paths(folder), default=0) > self._saved_step:
                raise ToolkitError(f"Another job has trained in {folder} meanwhile. Call toolkit.resume again.")

        on_main(self._accelerator, lock)


def _refuse_change(name: str, saved: int | None, now: int | None) -> None:
    if saved != now:
        raise ToolkitError(
            f"The {name} was {saved} and is now {now}, which would change what the saved position means. "
            f"Go back to {saved}, or start again in another folder. To change the process count, give "
            "progress.windows batches_per_update= in place of accumulation=."
        )


NOT_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable")
# A notebook may resume with objects that have trained, so these remember what the script gave each object.
_FIRST_OPTIONS = WeakIdKeyDictionary()
_LAST_RATES = WeakIdKeyDictionary()


class _ScriptOptions:
    """The options that the script gave an optimizer and its schedulers, read before a checkpoint overwrites them.

    Checkpoints record these values. An option that differs from the record is one that the user has changed.
    """

    def __init__(self, optimizer: Optimizer, objects: dict[str, Any]) -> None:
        self.optimizer = optimizer
        self.schedulers = {
            name: item for name, item in objects.items() if unwrap_optimizer(getattr(item, "optimizer", 0)) is optimizer
        }
        groups = [{key: group[key] for key in group if key not in NOT_OPTIONS} for group in optimizer.param_groups]
        self.values: dict[str, Any] = {"groups": _FIRST_OPTIONS.setdefault(optimizer, deepcopy(groups))}
        self.values["schedulers"] = {
            name: _FIRST_OPTIONS.setdefault(item, deepcopy(item.state_dict())) for name, item in self.schedulers.items()
        }

        if optimizer not in _LAST_RATES:
            _record_rates(optimizer)
            optimizer.register_step_post_hook(_record_rates)
        # With no scheduler, a rate that has changed since the last step was set between two notebook cells.
        pairs = [] if self.schedulers else zip(groups, _LAST_RATES[optimizer], strict=False)
        self.new_rates = {index: group["lr"] for index, (group, last) in enumerate(pairs) if group.get("lr") != last}

    def apply_changes(self, recorded: dict[str, Any] | None) -> None:
        """Put the options that differ from the checkpoint's record in place of those that were just loaded."""
        recorded = recorded or self._infer_record()
        changes = self._change_groups(recorded["groups"])
        for name, scheduler in self.schedulers.items():
            if _differ(self.values["schedulers"][name], recorded["schedulers"].get(name)) or _has_new_lambda(scheduler):
                changes.add("lr schedule")
        if any("lr" in change for change in changes):
            self._reschedule()
        if changes:
            say(f"Using the script's new {', '.join(sorted(changes))} in place of the checkpoint's.")
        for index, rate in self.new_rates.items():
            self.optimizer.param_groups[index]["lr"] = rate
        _record_rates(self.optimizer)

    def _infer_record(self) -> dict[str, Any]:
        """Stand in for a missing record. Only a scheduler's `initial_lr` shows what the script's rate used to be."""
        record = deepcopy(self.values)
        for loaded, group in zip(self.optimizer.param_groups, record["groups"], strict=False):
            if "initial_lr" in loaded:
                group["initial_lr"] = loaded["initial_lr"]
            elif loaded.get("lr") != group.get("lr"):
                note(f"the learning rate goes on from the saved {loaded['lr']}. To change it, set it after resuming.")
        return record

    def _change_groups(self, recorded: list[dict[str, Any]]) -> set[str]:
        """Set the optimizer's changed options, and return their names."""
        changes = set()
        for group, new, old in zip(self.optimizer.param_groups, self.values["groups"], recorded, strict=False):
            for key in old.keys() & new.keys():
                if not _differ(new[key], old[key]):
                    continue
                changes.add(key)
                if key == "lr" and old[key] and _differ(group[key], old[key]):  # The loop has moved the rate.
                    group[key] = group[key] * new[key] / old[key]
                else:
                    group[key] = deepcopy(new[key])
        return changes

    def _reschedule(self) -> None:
        """Start each schedule again with the script's options, and step it to the saved position."""
        if any(not isinstance(item, ReduceLROnPlateau) for item in self.schedulers.values()):
            for group, options in zip(self.optimizer.param_groups, self.values["groups"], strict=False):
                group["lr"] = deepcopy(options["lr"])
        for name, scheduler in self.schedulers.items():
            saved = scheduler.state_dict()
            fresh = deepcopy(self.values["schedulers"][name])
            if isinstance(scheduler, ReduceLROnPlateau):  # It cannot be stepped without the scores that it saw.
                position = {key: saved[key] for key in SCHEDULER_POSITION & saved.keys()}
                scheduler.load_state_dict(fresh | position)
                continue
            if "last_epoch" not in saved:
                raise ToolkitError(
                    f"The script has changed the learning rate or its schedule, but a {type(scheduler).__name__} does "
                    "not count its steps. Go back to the earlier values, and change them after toolkit.resume."
                )
            scheduler.load_state_dict(fresh)
            with warnings.catch_warnings(action="ignore"):  # PyTorch warns of stepping before the optimizer.
                for _ in range(int(saved["last_epoch"]) - scheduler.last_epoch):
                    scheduler.step()


def _record_rates(optimizer: Optimizer, *_: Any) -> None:
    _LAST_RATES[optimizer] = [group.get("lr") for group in optimizer.param_groups]


def _differ(first: Any, second: Any) -> bool:
    return fingerprint(first) != fingerprint(second)


def _has_new_lambda(scheduler: Any) -> bool:
    """Return whether a `LambdaLR` no longer gives the saved rates. Its state leaves out its functions."""
    if not isinstance(scheduler, LambdaLR):
        return False
    rates = zip(scheduler.base_lrs, scheduler.lr_lambdas, scheduler.get_last_lr(), strict=False)
    return any(base * factor(scheduler.last_epoch) != saved for base, factor, saved in rates)
