"""A step's forward and backward passes, redone in smaller micro-batches if they run out of memory."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import nn

from toolkit.data.mixture import sample_of
from toolkit.data.order import spread
from toolkit.errors import ToolkitError
from toolkit.loaders import fetch
from toolkit.loss import Scores
from toolkit.ranks import on_all
from toolkit.reporting.reporter import Reporter
from toolkit.seeds import seeded
from toolkit.speed.compiled import Compiled, is_worth_compiling
from toolkit.speed.padding import padding_skipped
from toolkit.speed.process import freed_memory_kept, tf32_allowed
from toolkit.speed.profile import Profile
from toolkit.training.feed import Feed
from toolkit.training.memory import WAY_OUT, explained, try_backward
from toolkit.training.prepared import trial_pass
from toolkit.training.start import Start
from toolkit.window import Window
from toolkit.wrappers import unwrap

TRIAL_BATCHES = 6


@dataclass
class Passes:
    accelerator: Accelerator
    module: nn.Module
    feed: Feed
    start: Start
    reporter: Reporter
    steps_done: Callable[[], int]
    _as_cut: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.model = unwrap(self.module).get_submodule("model")
        self.compiled = Compiled(self.accelerator, self.model)
        records = self.start.settings.profile and self.accelerator.is_main_process
        self.profile = Profile(self.accelerator.device, self.reporter.log.path.parent if records else None)

    @contextmanager
    def tuned(self, steps: range) -> Iterator[None]:
        """Around a loop over `steps`."""
        device = self.accelerator.device
        with freed_memory_kept(device), tf32_allowed(device, self.start.settings.tf32), self.profile.over(steps):
            yield

    def compile(self, flops: float) -> None:
        """If the settings say so. Else as before a resume, or else if a run of `flops` will repay it."""
        settings, checkpoint = self.start.settings, self.start.checkpoint
        if settings.compile is None and checkpoint and self.start.resumes:
            settings.compile = checkpoint.info["command"]["free"].get("compile")
        if settings.compile is None:
            settings.compile = is_worth_compiling(self.accelerator, self.model, flops)
        if settings.compile and self.steps_done() < self.feed.total_steps:
            self._build()
        self.start.command["free"]["compile"] = settings.compile

    def _build(self) -> None:
        """On several micro-batches, since a model may take another path where one needs no mask."""
        sample, settings, device = sample_of(self.feed.data), self.start.settings, self.accelerator.device
        size = min(self.feed.batcher.micro_batch_size, settings.batch_size)
        batcher = replace(self.feed.batcher, rank=0, processes=1, pass_cost=None)
        places = list(spread(len(sample), TRIAL_BATCHES * size))
        count = max(1, len(places) // size)

        def passes() -> None:
            for number in range(count):
                (batch,) = batcher.window(sample, places[number::count][:size], seed=0)
                with padding_skipped(self.model):
                    trial_pass(self.module, send_to_device(batch, device))

        with seeded(0, device), tf32_allowed(device, settings.tf32), explained("on a trial batch"):
            lengths = [batcher.objective.length(example) for example in fetch(sample, places)]
            settings.compile = self.compiled.build(passes, lengths)

    def windows(self) -> Generator[Window, None, None]:
        """From the next step on. Those that were cut ahead of time are dropped if the micro-batch size changes."""
        while True:
            size = self.feed.batcher.micro_batch_size
            with closing(self.feed.windows(self.accelerator, self.steps_done())) as windows:
                while size == self.feed.batcher.micro_batch_size:
                    with self.profile.part("data"):
                        window = next(windows)
                        self._as_cut = window.contents()
                    yield window

    def backward(self, window: Window) -> Scores:
        """Out of memory, halve the micro-batch size for good, and redo the step on the same examples."""
        batcher, settings, step = self.feed.batcher, self.start.settings, self.steps_done() + 1
        while (scores := self._try(window)) is None:
            size = min(batcher.micro_batch_size, settings.batch_size)
            if size == 1 or any(on_all(self.accelerator, partial(window.differs_from, self._as_cut))):
                why = "on a single example" if size == 1 else "on batches that the loop has changed"
                raise ToolkitError(f"Out of memory in step {step}, {why}. {WAY_OUT}")
            size = batcher.micro_batch_size = settings.micro_batch_size = (size + 1) // 2
            self.start.command["free"]["micro_batch_size"] = size
            self.reporter.halved(step, size)
            if settings.compile:  # for the new size, as a resume from here will
                self._build()
            with closing(self.windows()) as windows:
                window = next(windows)
        return scores

    def _try(self, window: Window) -> Scores | None:
        with self.profile.part("passes"), self.compiled.in_use(), padding_skipped(self.model):
            return try_backward(self.accelerator, self.module, window, self.profile)
