"""Draws curves as SVG line charts. A chart takes milliseconds, so a notebook can redraw it while a run trains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby

from toolkit.reporting.log import LogRow, is_number

Point = tuple[int, float]

COLOURS = ("#2389d0", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31", "#888888")  # colour-blind safe
WIDTH = 480
HEIGHT = 260
# These are the edges of the plot.
LEFT = 64
RIGHT = WIDTH - 24
TOP = 10
BOTTOM = HEIGHT - 36
MAX_POINTS = 800  # in a drawn curve, which is about two for each pixel


class Curves(dict[str, dict[int, float]]):
    """Holds each logged number by its name and step. Curves are thinned as they grow, so their memory is bounded."""

    def add(self, row: LogRow) -> None:
        for name, value in row.items():
            if is_number(value):
                self.setdefault(name, {})[row["step"]] = value
                if len(self[name]) > 10 * MAX_POINTS:
                    self[name] = dict(self.points(name))

    def points(self, name: str) -> list[Point]:
        """Return a curve to draw. A long curve keeps its ends and the extremes of each range, so that spikes stay."""
        points = sorted(self.get(name, {}).items())
        if len(points) <= MAX_POINTS:
            return points
        width = 2 * (points[-1][0] - points[0][0]) / MAX_POINTS
        kept = {points[0], points[-1]}
        for _, group in groupby(points, lambda point: point[0] // width):
            by_value = sorted(group, key=lambda point: point[1])
            kept |= {by_value[0], by_value[-1]}
        return sorted(kept)


@dataclass
class Curve:
    """Describes one line. A `marked` curve has a dot on each point."""

    label: str
    points: Sequence[Point]
    colour: str
    marked: bool = False


def chart(title: str, curves: Sequence[Curve], last_step: int) -> str:
    """Return an `<svg>` element for steps up to `last_step`. The axes take the colour of the text."""
    values = [value for curve in curves for _, value in curve.points] or [0.0]
    x = _Axis(0, max(last_step, 1), LEFT, RIGHT, whole=True)
    low = min(values)
    high = max(values)
    is_flat = high - low <= 1e-5 * abs(high) + 1e-300
    margin = 0.05 * ((abs(high) or 1) if is_flat else high - low)
    y = _Axis(low - margin, high + margin, BOTTOM, TOP)

    parts = [_text((LEFT + RIGHT) / 2, HEIGHT - 3, "step", "middle")]
    for tick in y.ticks():
        parts.append(f'<path d="M{LEFT} {y(tick)}H{RIGHT}" stroke="currentColor" opacity=".14"/>')
        parts.append(_text(LEFT - 6, y(tick) + 4, f"{tick:,g}", "end"))
    parts += [_text(x(tick), BOTTOM + 16, f"{tick:,.0f}", "middle") for tick in x.ticks()]
    for curve in curves:
        line = " ".join(f"{x(step)},{y(value)}" for step, value in curve.points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{curve.colour}" stroke-width="1.5"/>')
        has_dots = len(curve.points) == 1 or (curve.marked and len(curve.points) <= 100)
        for step, value in curve.points if has_dots else ():
            tip = f"<title>{escape(curve.label)}, step {step:,}: {value:.5g}</title>"
            parts.append(f'<circle cx="{x(step)}" cy="{y(value)}" r="3" fill="{curve.colour}">{tip}</circle>')
    return (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}" font-size="13" '
        f'font-family="sans-serif" style="width:100%">{"".join(parts)}</svg>'
    )


def legend(curves: Sequence[Curve]) -> str:
    """Return HTML that names each curve, and gives its last value."""
    return " ".join(
        f'<span style="margin-right:1em"><span style="color:{curve.colour}">{"●" if curve.marked else "━"}</span>'
        f"&nbsp;{escape(curve.label)}&nbsp;<b>{curve.points[-1][1]:,.5g}</b></span>"
        for curve in curves
        if curve.points
    )


@dataclass
class _Axis:
    """Maps values from `low` to `high` onto the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    whole: bool = False

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        least = max((self.high - self.low) / 6, self.whole)
        unit = 10.0 ** math.floor(math.log10(least))
        gap = next(times * unit for times in (1, 2, 5, 10) if times * unit >= least)
        return [number * gap for number in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="currentColor" opacity=".75">{text}</text>'
