"""A step's forward and backward passes, redone in smaller micro-batches if they run out of memory."""

import gc
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from toolkit.base import private
from toolkit.base.errors import ToolkitError, is_out_of_memory
from toolkit.base.tensors import leaves
from toolkit.base.wrappers import find_ddp
from toolkit.distributed.ddp import frozen_weights_reduced
from toolkit.distributed.ranks import Call, on_all, roll_call
from toolkit.gradients import backward
from toolkit.loss import Loss, Scores
from toolkit.models.compile import Compiled
from toolkit.reporting.reporter import Reporter
from toolkit.run.batches import WAY_OUT, explained, require_examples
from toolkit.run.compiling import compile_for
from toolkit.run.feed import Feed, Prefetcher
from toolkit.run.prepared import Prepared
from toolkit.run.process_settings import nondeterminism_explained
from toolkit.run.whole_batch import WholeBatch
from toolkit.window import Window, on_device

OUTCOMES = {Call.WHOLE_BATCH, Call.LAST_BACKWARD, Call.OUT_OF_MEMORY}


class Passes:
    def __init__(self, prepared: Prepared, feed: Feed, reporter: Reporter) -> None:
        self.prepared = prepared
        self.feed = feed
        self.reporter = reporter
        self.prefetcher = Prefetcher(prepared.accelerator, feed)
        self._compiled = Compiled(prepared.model, prepared.fast_paths.fused_loss)
        self._done = 0  # the step before the present window's
        self._cursors: dict[str, Any] = {}  # where the streams stood then
        self._cursors_after: dict[str, Any] = {}
        self._examples: Sequence[Any] | None = None  # that the loop has put in place of the step's own
        self._as_taken: list[tuple[Any, int]] = []

    def compile(self) -> None:
        """If the settings ask for it, and there are steps left to take."""
        position = self.feed.position
        while position.settings.compile and position.step < position.total_steps:
            if compile_for(self.prepared, self._compiled, self.feed):
                break
            self._halve(position.step + 1)
        position.command["free"]["compile"] = position.settings.compile

    def next_window(self) -> Window:
        self._done = self.feed.position.step
        self._cursors = self.feed.position.record.cursors
        self._examples = None
        return self._take()

    def examples(self) -> list[Any]:
        return self.feed.examples(self._done + 1)

    def cut(self, examples: Sequence[Any]) -> Window:
        require_examples(examples, "batch given to run.cut")
        self._examples = examples
        return self._take()

    def backward(self, window: Window, options: dict[str, Any], repeat: int) -> Scores:
        """Out of memory, halve the micro-batch size for good, and cut the window's examples anew.

        Each `repeat` above 0 draws other dropout.
        """
        if self.prepared.objective.rows_per_example > 1 and self._examples is None:
            raise ToolkitError("This objective trains on rows that the loop makes. Give run.step what run.cut returns.")
        while True:
            with (
                self.reporter.profile.part("passes"),
                self._compiled.in_use(),
                self.prepared.fast_paths.in_training(),
                frozen_weights_reduced(find_ddp(self.prepared.wrapped)),
                nondeterminism_explained(),
            ):
                scores = self._try_backward(window.reseeded(repeat), options)
            if scores is not None:
                return scores
            self._cut_smaller(window)

    def _try_backward(self, window: Window, options: dict[str, Any]) -> Scores | None:
        """`backward`; or None on every rank, with no gradients left, if one ran out of memory and it can be retried.

        It can until gradients are exchanged, so under DDP the ranks compare notes just before the last backward pass.
        """
        accelerator = self.prepared.accelerator
        settings = self.prepared.settings
        ddp = find_ddp(self.prepared.wrapped)
        # Shards are exchanged from the start, and a scaler has the ranks exchange counts after their first pass.
        can_retry = not settings.shard and (ddp is None or accelerator.scaler is None)
        can_retry &= not settings.deterministic  # whose bits another size would change
        passes = 0

        def check_ranks(own: Call) -> None:
            if Call.OUT_OF_MEMORY in roll_call(accelerator, own, {own, Call.OUT_OF_MEMORY}):
                raise _AnotherRankRanOut

        whole_batch = WholeBatch(accelerator, window, options, before_exchange=partial(check_ranks, Call.WHOLE_BATCH))

        def forward_then_check_ranks(module: nn.Module, micro_batch: Any) -> Loss:
            nonlocal passes, can_retry
            with self.reporter.profile.part("forward"):
                loss = whole_batch(module, micro_batch) if settings.whole_batch else module(micro_batch, **options)
            passes += 1
            if ddp is not None and can_retry and passes == len(window):
                check_ranks(Call.LAST_BACKWARD)
                can_retry = False
            return loss

        with explained(f"on process {accelerator.process_index}, in a pass that cannot be redone"):
            try:
                scores = backward(
                    accelerator,
                    self.prepared.wrapped,
                    window,
                    forward_then_check_ranks,
                    ordered=settings.deterministic,
                    before_host_sync=self.prefetcher.prefetch,
                )
                whole_batch.require_even_weights()
                return scores
            except _AnotherRankRanOut:
                pass
            except (RuntimeError, MemoryError) as error:
                if not can_retry or not is_out_of_memory(error):
                    raise
                roll_call(accelerator, Call.OUT_OF_MEMORY, OUTCOMES)
        if ddp is not None:  # its state follows the last pass, and the ranks got to different ones
            private.reset_reducer(ddp)
            ddp.require_forward_param_sync = True
        return None

    def _cut_smaller(self, window: Window) -> None:
        accelerator = self.prepared.accelerator
        gc.collect()
        if accelerator.device.type != "cpu":
            torch.get_device_module(accelerator.device).empty_cache()
        then = [(id(leaf), writes) for leaf, writes in self._as_taken]
        now = [(id(leaf), writes) for leaf, writes in _contents(window)]
        if any(on_all(accelerator, lambda: now != then)):
            raise ToolkitError(
                f"Out of memory in step {self._done + 1}, on batches that the loop has changed. {WAY_OUT}"
            )
        self._halve(self._done + 1)
        self.compile()  # for the new size, as a resume from here will
        smaller = self._take()
        window[:] = smaller
        window.info = smaller.info

    def _take(self) -> Window:
        with self.reporter.profile.part("data"):
            if self._examples is None:
                window = self.prefetcher.take(self._done, self._cursors)
                self._cursors_after = window.cursors
            else:
                places = range(len(self._examples))
                window = self.feed.batcher.window(self._examples, places, self.feed.seed_of(self._done + 1))
                (window,) = on_device(self.prepared.accelerator, [window])
                window.cursors = self._cursors_after
            self._as_taken = _contents(window)
        return window

    def _halve(self, step: int) -> None:
        settings = self.prepared.settings
        size = min(self.feed.batcher.micro_batch_size, len(self._examples or ()) or settings.batch_size)
        if self.prepared.objective.whole_groups:
            raise ToolkitError(f"Out of memory in step {step}, on a group that is kept whole. Use smaller groups.")
        if size == 1:
            raise ToolkitError(f"Out of memory in step {step}, on a single example. {WAY_OUT}")
        if settings.deterministic:
            raise ToolkitError(f"Out of memory in step {step}, where --deterministic keeps the size. {WAY_OUT}")
        size = (size + 1) // 2
        self.feed.batcher.micro_batch_size = size
        settings.micro_batch_size = size
        self.feed.position.command["free"]["micro_batch_size"] = size
        self.reporter.halved(step, size)


def _contents(window: Window) -> list[tuple[Any, int]]:
    return [(leaf, private.write_count(leaf)) for leaf in leaves(window)]


class _AnotherRankRanOut(Exception):
    pass
