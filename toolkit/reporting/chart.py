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
WIDE_RANGE = 50  # the ratio of largest to smallest, from which a scale may be logarithmic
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
    """Describes one line. A `marked` curve has a dot on each point, and each of its `resumes` is a dashed line."""

    label: str
    points: Sequence[Point]
    colour: str
    marked: bool = False
    resumes: Sequence[int] = ()


def chart(title: str, curves: Sequence[Curve], steps: Sequence[int], *, may_be_log: bool = False) -> str:
    """Return an `<svg>` element that spans `steps`. Labels are escaped, and the axes take the colour of the text."""
    values = [value for curve in curves for _, value in curve.points] or [0.0]
    first = min(steps)
    last = max(steps)
    x = _Axis(first if last / 10 < first < last else 0, max(last, 1), LEFT, RIGHT, whole=True)
    y = _Axis.around(min(values), max(values), may_be_log)

    caption = "step (values on a log scale)" if y.is_log else "step"
    parts = [_text((LEFT + RIGHT) / 2, HEIGHT - 3, caption, "middle")]
    for tick in y.ticks():
        parts.append(f'<path d="M{LEFT} {y(tick)}H{RIGHT}" stroke="currentColor" opacity=".14"/>')
        parts.append(_text(LEFT - 6, y(tick) + 4, _number(tick), "end"))
    parts += [_text(x(tick), BOTTOM + 16, _number(tick), "middle") for tick in x.ticks()]
    for curve in curves:
        parts += _draw(curve, x, y)
    return (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}" font-size="13" '
        f'font-family="sans-serif" style="width:100%">{"".join(parts)}</svg>'
    )


def legend(curves: Sequence[Curve]) -> str:
    """Return HTML that names each curve, and gives its last value."""
    return " ".join(
        f'<span style="margin-right:1em"><span style="color:{curve.colour}">{"●" if curve.marked else "━"}</span>'
        f"&nbsp;{escape(curve.label)}&nbsp;<b>{_number(curve.points[-1][1], 5)}</b></span>"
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
    is_log: bool = False
    whole: bool = False

    @staticmethod
    def around(low: float, high: float, may_be_log: bool) -> "_Axis":
        low = max(low, -1e300)
        high = min(high, 1e300)
        if may_be_log and low > 1e-300 and high > WIDE_RANGE * low:
            return _Axis(low / 1.2, high * 1.2, BOTTOM, TOP, is_log=True)
        is_flat = high - low <= 1e-5 * abs(high) + 1e-300
        margin = 0.05 * ((abs(high) or 1) if is_flat else high - low)
        return _Axis(max(low - margin, 0) if low >= 0 else low - margin, high + margin, BOTTOM, TOP)

    def __call__(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        low, at, high = (math.log(v) if self.is_log else v for v in (self.low, value, self.high))
        return round(self.start + (at - low) / (high - low) * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        if self.is_log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            ticks = [times * 10.0**power for power in powers for times in ((1, 3) if len(powers) < 6 else (1,))]
            ticks = [tick for tick in ticks if self.low <= tick <= self.high]
            return ticks[:: 1 + len(ticks) // 8]
        least = max((self.high - self.low) / 6, self.whole)
        unit = 10.0 ** math.floor(math.log10(least))
        gap = next(times * unit for times in (1, 2, 5, 10) if times * unit >= least)
        return [number * gap for number in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def _draw(curve: Curve, x: _Axis, y: _Axis) -> list[str]:
    points = curve.points
    label = escape(curve.label)
    line = " ".join(f"{x(step)},{y(value)}" for step, value in points)
    style = 'stroke-width="1.8"' if curve.marked else 'stroke-width="1.3" opacity=".9"'
    parts = [f'<polyline points="{line}" fill="none" stroke="{curve.colour}" stroke-linejoin="round" {style}/>']
    has_dots = len(points) == 1 or (curve.marked and len(points) <= 100)
    for step, value in points if has_dots else ():
        tip = f"<title>{label}, step {step:,}: {value:.5g}</title>"
        parts.append(f'<circle cx="{x(step)}" cy="{y(value)}" r="3" fill="{curve.colour}">{tip}</circle>')
    for step in curve.resumes:
        tip = f"<title>Resumed after step {step:,}</title>"
        parts.append(f'<path d="M{x(step)} {TOP}V{BOTTOM}" stroke="{curve.colour}" stroke-dasharray="3 4">{tip}</path>')
    return parts


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="currentColor" opacity=".75">{text}</text>'


def _number(value: float, digits: int = 6) -> str:
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}" if value == round(value) or digits < 6 else f"{value:,.{digits}g}"
    return f"{value:.{digits}g}"
