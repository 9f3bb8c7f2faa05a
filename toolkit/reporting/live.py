"""Redraws a progress bar and a loss curve in a notebook's cell while the run trains."""

import os
import time
from html import escape
from pathlib import Path
from typing import Any

from tqdm import tqdm

from toolkit.base import atomic
from toolkit.base.console import in_notebook
from toolkit.reporting.chart import COLOURS, Curve, Curves, chart, legend

PANELS = "TOOLKIT_PANELS"  # names the folder in which a launched process leaves panels, for the notebook to show
SECONDS_BETWEEN_DRAWINGS = 0.5
DRAWING_SHARE = 0.01  # the largest share of the run's time that drawing may take


def can_show_panels() -> bool:
    return in_notebook() or PANELS in os.environ


class Panel:
    """Holds a place in the cell's output whose HTML can be replaced."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._name = f"{time.time_ns()}.html"

    def show(self, html: str) -> None:
        if not in_notebook():
            atomic.write_text(Path(os.environ[PANELS], self._name), html)
            return
        from IPython.display import HTML, display

        if self._handle is None:
            self._handle = display(HTML(html), display_id=True)
        else:
            self._handle.update(HTML(html))


class LiveCurve:
    """Draws `curves`, which begin with what earlier launches logged. The caller adds each new step to them."""

    def __init__(self, total: int, done: int, curves: Curves) -> None:
        self.total = total
        self.done = done
        self._first = done
        self._status = ""
        self.curves = curves
        self._panel = Panel()
        self._started = time.monotonic()
        self._due = 0.0
        self._draw()

    def advance(self, amount: int = 1, status: str = "", *, always: bool = False) -> None:
        self.done += amount
        self._status = status
        if always or time.monotonic() >= self._due:
            self._draw()

    def close(self) -> None:
        self._draw(closing=True)

    def _draw(self, *, closing: bool = False) -> None:
        began = time.monotonic()
        taken = self.done - self._first
        clock = tqdm.format_interval(began - self._started)
        if taken and not closing:
            clock += f", ETA {tqdm.format_interval((began - self._started) / taken * (self.total - self.done))}"
        curves = [
            Curve("loss", self.curves.points("loss"), COLOURS[0], resumes=[self._first] if self._first else []),
            Curve("eval_loss", self.curves.points("eval_loss"), COLOURS[1], marked=True),
        ]
        steps = [self._first, self.total, *self.curves.get("step", ())]
        self._panel.show(
            f'<div style="max-width:560px"><progress value="{self.done}" max="{self.total}" style="width:100%">'
            f'</progress><div style="white-space:pre-wrap">step {self.done:,}/{self.total:,}  {escape(self._status)}  '
            f"{clock}</div>{chart('Loss', curves, steps, may_be_log=True)}{legend(curves)}</div>"
        )
        self._due = began + max(SECONDS_BETWEEN_DRAWINGS, (time.monotonic() - began) / DRAWING_SHARE)
