"""Records a few steps for `--profile`, and says where their time went."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path
from typing import Any

import torch

from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError
from toolkit.base.run_files import PROFILES
from toolkit.models.flops import synchronised_time

LAST_STEP = 5
RECORDED_STEPS = 3
SHOWN_OPERATORS = 8
SUMMARY, TRACE = PROFILES


class Profile:
    """Records a launch's third to fifth step, or its last ones if it has fewer. Without a folder, it does nothing."""

    def __init__(self, device: torch.device, folder: Path | None) -> None:
        self.device = device
        self.folder = folder
        self._steps = range(0)
        self._started = 0.0
        self._recorder: Any = None
        self._seconds: dict[str, float] = defaultdict(float)
        self._done: list[int] = []

    @contextmanager
    def over(self, steps: range) -> Iterator[None]:
        """Wrap the training loop, which is about to take `steps`."""
        self._steps = steps[:LAST_STEP][-RECORDED_STEPS:] if self.folder else range(0)
        try:
            yield
        finally:
            if self._steps and self._recorder is None:
                note(f"the loop ended before step {self._steps[0]:,}, so there is no profile.")
            self._finish()

    def before(self, step: int) -> None:
        """Start or stop recording, as `step` begins."""
        if step not in self._steps:
            self._finish()
            return
        if self._recorder is None:
            self._recorder = torch.profiler.profile(acc_events=True)
            self._recorder.start()
            self._started = synchronised_time(self.device)
        self._done.append(step)

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Time a part of a step: "data", "update", "passes", or "forward" inside the passes."""
        if self._recorder is None:
            yield
            return
        started = synchronised_time(self.device)
        with torch.profiler.record_function(name):
            yield
        self._seconds[name] += synchronised_time(self.device) - started

    def _finish(self) -> None:
        if self._recorder is None or self.folder is None:
            return
        whole = synchronised_time(self.device) - self._started
        recorder = self._recorder
        recorder.stop()
        text = self._summary(whole, recorder.key_averages())
        self._steps = range(0)
        self._recorder = None
        self._seconds = defaultdict(float)
        self._done = []
        try:
            (self.folder / SUMMARY).write_text(text + "\n", encoding="utf-8")
            recorder.export_chrome_trace(str(self.folder / TRACE))
        except (OSError, RuntimeError) as error:
            raise ToolkitError(f"Could not write the profile to {self.folder}: {error}") from error
        say(f"{text}\nThe trace is {self.folder / TRACE}")

    def _summary(self, whole: float, events: Any) -> str:
        spent = self._seconds
        count = len(self._done)
        parts = {name: spent[name] for name in ("data", "forward")}
        parts |= {"backward and gradient sync": spent["passes"] - spent["forward"], "update": spent["update"]}
        parts["the rest of the loop"] = whole - sum(parts.values())
        attribute = "self_cpu_time_total" if self.device.type == "cpu" else "self_device_time_total"
        operators = {event.key: getattr(event, attribute) / 1e6 for event in events if event.key not in spent}
        slowest = sorted(operators.items(), key=lambda item: -item[1])[:SHOWN_OPERATORS]

        def line(name: str, seconds: float) -> str:
            return f"  {1000 * seconds / count:9,.1f} ms  {seconds / whole:4.0%}  {name[:80]}"

        title = f"Steps {self._done[0]:,} to {self._done[-1]:,} took {1000 * whole / count:,.1f} ms each:"
        return "\n".join([title, *starmap(line, parts.items()), "The slowest operators:", *starmap(line, slowest)])
