"""A step's forward and backward passes, redone in smaller micro-batches if they run out of memory."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from accelerate import Accelerator
from torch import nn

from toolkit.errors import ToolkitError
from toolkit.loss import Scores
from toolkit.ranks import on_all
from toolkit.reporting.reporter import Reporter
from toolkit.training.feed import Feed
from toolkit.training.memory import WAY_OUT, try_backward
from toolkit.training.start import Start
from toolkit.window import Window


@dataclass
class Passes:
    accelerator: Accelerator
    module: nn.Module
    feed: Feed
    start: Start
    reporter: Reporter
    steps_done: Callable[[], int]
    _as_cut: list[Any] = field(default_factory=list)

    def windows(self) -> Generator[Window, None, None]:
        """From the next step on. Those that were cut ahead of time are dropped if the micro-batch size changes."""
        while True:
            size = self.feed.batcher.micro_batch_size
            with closing(self.feed.windows(self.accelerator, self.steps_done())) as windows:
                while size == self.feed.batcher.micro_batch_size:
                    window = next(windows)
                    self._as_cut = window.contents()
                    yield window

    def backward(self, window: Window) -> Scores:
        """Out of memory, halve the micro-batch size for good, and redo the step on the same examples."""
        batcher, settings, step = self.feed.batcher, self.start.settings, self.steps_done() + 1
        while (scores := try_backward(self.accelerator, self.module, window)) is None:
            size = min(batcher.micro_batch_size, settings.batch_size)
            if size == 1 or any(on_all(self.accelerator, partial(window.differs_from, self._as_cut))):
                why = "on a single example" if size == 1 else "on batches that the loop has changed"
                raise ToolkitError(f"Out of memory in step {step}, {why}. {WAY_OUT}")
            size = batcher.micro_batch_size = settings.micro_batch_size = (size + 1) // 2
            self.start.command["free"]["micro_batch_size"] = size
            self.reporter.halved(step, size)
            with closing(self.windows()) as windows:
                window = next(windows)
        return scores
