"""Redraws a progress bar and a loss curve in a notebook's cell while the run trains."""

import time
from html import escape

from tqdm import tqdm

from toolkit.reporting.chart import COLOURS, Curve, Curves, chart, legend

SECONDS_BETWEEN_DRAWINGS = 1.0


class LiveCurve:
    """Draws `curves`, which begin with what earlier launches logged. The caller adds each new step to them."""

    def __init__(self, total: int, done: int, curves: Curves) -> None:
        from IPython.display import display

        self.total = total
        self.done = done
        self.curves = curves
        self._first = done
        self._status = ""
        self._started = time.monotonic()
        self._due = 0.0
        self._display = display(self, display_id=True)

    def advance(self, amount: int = 1, status: str = "", *, always: bool = False) -> None:
        self.done += amount
        now = time.monotonic()
        left = (now - self._started) / (self.done - self._first) * (self.total - self.done)
        self._status = f"{status}  ETA {tqdm.format_interval(left)}"
        if always or now >= self._due:
            self._due = now + SECONDS_BETWEEN_DRAWINGS
            self._display.update(self)

    def close(self) -> None:
        self._display.update(self)

    def _repr_html_(self) -> str:
        curves = [
            Curve("loss", self.curves.points("loss"), COLOURS[0]),
            Curve("eval_loss", self.curves.points("eval_loss"), COLOURS[1], marked=True),
        ]
        return (
            f'<div style="max-width:560px"><progress value="{self.done}" max="{self.total}" style="width:100%">'
            f'</progress><div style="white-space:pre-wrap">step {self.done:,}/{self.total:,}  {escape(self._status)}'
            f"</div>{chart('Loss', curves, self.total)}{legend(curves)}</div>"
        )
