"""Resuming a user's own loop, bit for bit, on the layout that it was saved on."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from accelerate import Accelerator, skip_first_batches
from torch.utils.data import DataLoader

from toolkit.base import private
from toolkit.base.console import say
from toolkit.base.errors import ToolkitError, require_local
from toolkit.base.seeds import RandomState
from toolkit.base.wrappers import optimized_weights
from toolkit.checkpoint.best import Best
from toolkit.checkpoint.folder import Checkpoints
from toolkit.checkpoint.recovery import newest_whole
from toolkit.checkpoint.state import State
from toolkit.distributed.ddp import settle_buckets_in_first_pass
from toolkit.distributed.ranks import on_main
from toolkit.distributed.roll_call import Call, roll_call
from toolkit.loaders import LoaderShard, Windows
from toolkit.window import Window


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
    newest = newest_whole(accelerator, path, "or use another folder")
    checkpoints = Checkpoints(accelerator, path, newest.run_id if newest else None, keep_last, keep_every)
    position = _Position()
    if newest is not None:
        if "loop" not in newest.info:
            raise ToolkitError(f"{folder} was written by a Run, not by toolkit.resume. Use another folder.")
        _refuse_change("process count", newest.processes, accelerator.num_processes)
        newest.restore(accelerator, everything, optional=("scaler",))
        position = _Position(**newest.info["loop"])
        say(f"Resumed from {newest.path}")
    for optimizer in everything.optimizers.values():
        optimizer.zero_grad()  # an interrupted cell may have left part of a window's
    if accelerator.num_processes > 1:
        for model in private.prepared(accelerator, "models"):
            settle_buckets_in_first_pass(model)
    return Progress(accelerator, checkpoints, everything, position)


@dataclass
class _Position:
    step: int = 0
    epoch: int = 0
    batches: int = 0  # of this epoch, on each process
    seed: int | None = None
    order: str | None = None
    layout: dict[str, int | None] | None = None
    best_step: int | None = None
    best_score: float | None = None


class Progress:
    """Where a loop stands; made by `resume`. Every process makes every call."""

    def __init__(self, accelerator: Accelerator, checkpoints: Checkpoints, state: State, position: _Position) -> None:
        self._accelerator = accelerator
        self._checkpoints = checkpoints
        self._state = state
        self._position = position
        self._epochs_to_replay = position.epoch
        self._stepped = True
        self._saved_step = position.step
        self._trained_since_save = False
        for optimizer in state.optimizers.values():
            optimizer.register_step_post_hook(self._after_optimizer_step)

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
        accumulation: int = 1,
        epochs: int | None = None,
        *,
        steps: int | None = None,
        presplit: bool = False,
    ) -> Windows:
        """The remaining windows of `accumulation` batches, whose length is how many are left.

        They end after `epochs` or `steps` in all, whichever comes first. With neither, they end with this epoch.
        """
        shard = LoaderShard(self._accelerator, loader, accumulation, presplit=presplit)
        position = self._position
        if epochs is None and steps is None:
            epochs = position.epoch + 1

        def remaining() -> int:
            limits = [] if steps is None else [steps - position.step]
            if epochs is not None:
                done_in_epoch = math.ceil(position.batches / accumulation)
                limits.append((epochs - position.epoch) * shard.windows_per_epoch() - done_in_epoch)
            return max(0, min(limits))

        last_step = math.inf if steps is None else steps
        return Windows(self._windows(shard, math.inf if epochs is None else epochs, last_step), remaining)

    def _windows(self, shard: LoaderShard, epochs: float, steps: float) -> Iterator[Window]:
        position = self._position
        layout = shard.layout()
        for name, saved in (position.layout or {}).items():
            _refuse_change(name, saved, layout[name])
        position.layout = layout
        if position.seed is None:
            position.seed = shard.draw_seed()
        shard.replay(position.seed, self._epochs_to_replay)
        self._epochs_to_replay = 0

        while position.epoch < epochs and position.step < steps:
            shard.set_epoch(position.epoch)
            batches, order = shard.read(position.seed, position.epoch)
            if position.batches:
                if order != position.order:
                    raise ToolkitError(
                        "The loader's order is not the one that was saved, so skipping would repeat some examples and "
                        "lose others. Use the same data and sampler, and seed any generator of the sampler's own."
                    )
                batches = skip_first_batches(batches, position.batches)
            position.order = order
            for window in shard.accumulate(batches):
                position.step += 1
                position.batches += len(window)
                self._stepped = False
                yield window
                if position.step >= steps:
                    return
            if not position.batches:
                raise ToolkitError(
                    f"The loader gave no batches in epoch {position.epoch}. Is it empty, or a used-up iterator?"
                )
            position.epoch += 1
            position.batches = 0

    def save(self, score: float | None = None, *, higher_is_better: bool = False) -> Path:
        """Write a checkpoint, after the update. Rotation keeps the one with the best `score` too."""
        roll_call(self._accelerator, Call.PROGRESS_SAVE)
        weights = optimized_weights(*self._state.optimizers.values())
        updated = self._stepped or self._accelerator.optimizer_step_was_skipped
        if not updated and any(weight.grad is not None and weight.grad.any() for weight in weights):
            raise ToolkitError("This window's gradients are not applied yet. Save after optimizer.step().")
        if self._trained_since_save and self.step == self._saved_step:
            raise ToolkitError(
                f"The weights have been updated, but the position is still step {self.step}, so each save would "
                "replace the last. Take the batches from progress.windows(loader), which counts the steps."
            )
        best = Best(step=self._position.best_step, score=self._position.best_score)
        if score is not None:
            best.observe(self.step, on_main(self._accelerator, lambda: float(score)), higher_is_better)
        loop = asdict(self._position) | {"best_step": best.step, "best_score": best.score}
        path = self._checkpoints.save(self.step, self._state, {"loop": loop}, keep=[best.step])
        self._position.best_step = best.step
        self._position.best_score = best.score
        self._saved_step = self.step
        self._trained_since_save = False
        return path

    @property
    def best(self) -> Path | None:
        """The checkpoint that was saved with the best score."""
        return None if self._position.best_step is None else self._checkpoints.path(self._position.best_step)

    def _after_optimizer_step(self, *_: Any) -> None:
        self._stepped = True
        self._trained_since_save = True


def _accelerator_objects(accelerator: Accelerator) -> dict[str, Any]:
    objects: dict[str, Any] = {"random": RandomState(accelerator.device)}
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
            f"Go back to {saved}, or start again in another folder. A toolkit.Run can resume on another layout."
        )
