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
LEFT_OUT = ("_dropped", "_truncated")  # counts of the examples that could not be scored in full


def each_line(path: Path) -> Iterator[tuple[str, Row | None]]:
    """Yield each line of the log with its row, or with None if it is no row. A kill may have torn the last line."""
    with (path if path.exists() else Path(os.devnull)).open(encoding="utf-8-sig", errors="replace") as lines:
        for line in lines:
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            yield line, row if isinstance(row, dict) and is_number(row.get("step")) else None


def each_row(path: Path) -> Iterator[Row]:
    return (row for _, row in each_line(path) if row)


def read_rows(path: Path) -> list[Row]:
    """Return all the rows of a short log."""
    return list(each_row(path))


def is_training_row(row: Row) -> bool:
    return "loss" in row


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and math.isfinite(value)


def is_score(name: str) -> bool:
    """Return whether `name` is a score, and not a count of examples."""
    return not name.endswith(("_examples", "_count", *LEFT_OUT))


def series(rows: Iterable[Row], name: str) -> list[Point]:
    """Return (step, value) wherever `name` is finite, in order of step."""
    return sorted({row["step"]: row[name] for row in rows if is_number(row.get(name))}.items())


def shown_scores(scores: Mapping[str, float]) -> dict[str, str]:
    kept = (name for name, value in scores.items() if is_score(name) or (value and name.endswith(LEFT_OUT)))
    return {name: f"{scores[name]:.5g}" for name in kept}


def format_scores(scores: Mapping[str, float]) -> str:
    return "  ".join(map(" ".join, shown_scores(scores).items()))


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
        self._last_evaluated: int | None = None  # the step that may have an evaluation in the log already

    def cut_after(self, step: int) -> None:
        """Drop the rows past a checkpoint, which the resumed run will write again."""
        self._last_evaluated = step
        kept = (line for line, row in each_line(self.path) if row and row["step"] <= step and line.endswith("\n"))
        atomic.write_text(self.path, kept)

    def add(self, row: Row) -> None:
        """Append a row. A step's second evaluation is merged into its first."""
        if not is_training_row(row):
            if row["step"] == self._last_evaluated:
                atomic.write_text(self.path, self._merged(row))
                return
            self._last_evaluated = row["step"]
        with self.path.open("a", encoding="utf-8") as file:
            file.write(atomic.strict_json(row) + "\n")

    def flush(self) -> None:
        with self.path.open("a") as file:
            os.fsync(file.fileno())

    def _merged(self, row: Row) -> Iterator[str]:
        for line, old in each_line(self.path):
            if old and old["step"] == row["step"] and not is_training_row(old):
                row = old | row
            else:
                yield line
        yield atomic.strict_json(row) + "\n"
