"""`metrics.jsonl`, in which each step appears at most once per kind of row."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from toolkit.base import atomic

Row = dict[str, Any]
Point = tuple[int, float]

MOST_POINTS = 800  # in a drawn curve: about two to a pixel


def each_row(path: Path, unread: list[int] | None = None) -> Iterator[Row]:
    """Yield the log's rows, without a line that a kill has torn. `unread[0]` counts the other lines left out."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict) and is_number(row.get("step")):
                yield row
            elif unread and line.strip() and line.endswith(b"\n"):
                unread[0] += 1


def read_rows(path: Path) -> list[Row]:
    """Return all the rows of a short log."""
    return list(each_row(path))


def is_training_row(row: Row) -> bool:
    return "loss" in row


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def is_score(name: str) -> bool:
    """Return whether `name` is a score, and not the size of what was scored."""
    return not name.endswith(("_examples", "_count"))


def series(rows: Iterable[Row], name: str) -> list[Point]:
    """Return (step, value) wherever `name` is finite, in order of step."""
    return sorted({row["step"]: row[name] for row in rows if is_number(row.get(name))}.items())


def format_scores(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {scores[name]:.5g}" for name in filter(is_score, scores))


def thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Keep the ends of a long curve, and the lowest and highest point of each range of steps, so that spikes stay."""
    if len(points) <= MOST_POINTS:
        return points
    width = 2 * (points[-1][0] - points[0][0]) / MOST_POINTS
    ranges = (list(group) for _, group in groupby(points, lambda point: point[0] // width))
    kept = {pick(group, key=lambda point: point[1]) for group in ranges for pick in (min, max)}
    return sorted(kept | {points[0], points[-1]})


class Curves(dict[str, dict[int, float]]):
    """Each logged number by its name and step. Curves are thinned as they grow, so their memory is bounded."""

    def add(self, row: Row) -> None:
        for name, value in row.items():
            if is_number(value):
                self.setdefault(name, {})[row["step"]] = value
                if len(self[name]) > 10 * MOST_POINTS:
                    self[name] = dict(self.points(name))

    def points(self, name: str) -> Sequence[Point]:
        return thinned(sorted(self.get(name, {}).items()))


class MetricsLog:
    """Writes the log. It holds one row in memory at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_evaluated: int | None = None

    def cut_after(self, step: int) -> None:
        """Drop the rows past a checkpoint, which the resumed run will write again."""
        self._last_evaluated = None
        self._rewrite(row for row in each_row(self.path) if row["step"] <= step)

    def add(self, row: Row) -> None:
        """Append a row. A step's second evaluation is merged into its first."""
        if is_training_row(row) or row["step"] != self._last_evaluated:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(self._line(row))
        else:
            rows = each_row(self.path)
            self._rewrite(old | row if old["step"] == row["step"] and not is_training_row(old) else old for old in rows)

    def flush(self) -> None:
        with self.path.open("a") as file:
            os.fsync(file.fileno())

    def _line(self, row: Row) -> str:
        if not is_training_row(row):
            self._last_evaluated = row["step"]
        return atomic.strict_json(row) + "\n"

    def _rewrite(self, rows: Iterable[Row]) -> None:
        atomic.write_text(self.path, map(self._line, rows))
