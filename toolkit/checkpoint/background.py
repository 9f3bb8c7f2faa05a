"""Writing a `Run`'s checkpoints in a thread while training goes on."""

import time
from collections.abc import Callable, Collection
from concurrent import futures
from contextvars import copy_context
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from toolkit.checkpoint.folder import Checkpoints
from toolkit.checkpoint.state import State
from toolkit.distributed.ranks import SLOW_GROUP, slow_group


class BackgroundCheckpoints(Checkpoints):
    """Checkpoints that can be written in a thread, one at a time. Every rank must make every call."""

    def __init__(
        self, accelerator: Accelerator, run_folder: Path, run_id: str | None, keep_last: int, keep_every: int | None
    ) -> None:
        super().__init__(accelerator, run_folder, run_id, keep_last, keep_every)
        self.longest_save = 0.0  # In seconds.
        self._pending: futures.Future[None] | None = None
        # The thread has its own process group, so that its messages cannot cross those of the training.
        self._context = copy_context()
        self._context.run(SLOW_GROUP.set, "background")
        self._context.run(slow_group, accelerator)  # The group must be created while all ranks are still there.

    def save(
        self,
        step: int,
        state: State,
        info: dict[str, Any],
        keep: Collection[int | None] | None,
        add_files: Callable[[Path], object] | None = None,
        *,
        background: bool = False,
    ) -> Path:
        """Write a checkpoint. With `background`, return once the state is copied, and let `wait` raise any failure."""
        self.wait()
        started = time.monotonic()
        write = self._start_save(step, state, info, keep, add_files, copy=background)

        def timed_write() -> None:
            write()
            self.longest_save = max(self.longest_save, time.monotonic() - started)

        if background:
            threads = futures.ThreadPoolExecutor(1)
            self._pending = threads.submit(self._context.run, timed_write)
            threads.shutdown(wait=False)
        else:
            timed_write()
        return self.path(step)

    def wait(self) -> None:
        """Wait for any save in the background, and raise its error if it failed."""
        if self._pending is not None:
            futures.wait([self._pending])  # If this is interrupted, the save is still pending.
            pending = self._pending
            self._pending = None
            pending.result()

    def failure(self, *, wait: bool = False) -> BaseException | None:
        """Return the error of a failed save in the background, if any. `wait` still raises it."""
        return self._pending.exception() if self._pending is not None and (wait or self._pending.done()) else None
