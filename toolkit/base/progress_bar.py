"""A progress bar for long work, which only the main process shows."""

import sys
import time
from typing import Any

from tqdm.auto import tqdm

from toolkit.base.console import in_notebook, is_main_process, say

SECONDS_BETWEEN_LINES = 10


class ProgressBar:
    """A bar with an ETA on a terminal or in a notebook, and a plain line every few seconds in a log file.

    A `brief` bar shows only once its work has proved slow, and is cleared afterwards.
    """

    def __init__(self, label: str, unit: str, total: int | None = None, done: int = 0, *, brief: bool = False) -> None:
        self.label = label
        self.total = total
        self.done = done
        self._done_at_start = done
        self._started = time.monotonic()
        self._printed = self._started
        self._bar = None
        if is_main_process() and (sys.stderr.isatty() or in_notebook()):
            style: dict[str, Any] = {"dynamic_ncols": True, "smoothing": 0.05, "leave": not brief, "delay": 2 * brief}
            self._bar = tqdm(desc=label, total=total, initial=done, unit=unit, **style)

    def advance(self, amount: int = 1, status: str = "", *, always: bool = False) -> None:
        self.done += amount
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(amount)
        elif always or now - self._printed >= SECONDS_BETWEEN_LINES:
            self._printed = now
            count = f"{self.done:,}"
            eta = ""
            if self.total:
                left = (now - self._started) / max(self.done - self._done_at_start, 1) * (self.total - self.done)
                count = f"{count}/{self.total:,}"
                eta = f"ETA {tqdm.format_interval(left)}"
            say("  ".join(filter(None, [f"{self.label} {count}", status, eta])))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
