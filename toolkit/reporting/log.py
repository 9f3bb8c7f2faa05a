"""What a run records as it goes: `metrics.jsonl`, and `about.json` for its report. Nothing heavy is imported.

Each step has at most one training row and one evaluation row in the log. The log is always read one row at a time.
"""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from toolkit.base import atomic

LogRow = dict[str, Any]

JOURNAL = "about.json"
# These endings mark counts of the examples that could not be scored in full.
INCOMPLETE = ("_dropped", "_truncated", "_truncated_references")


def each_line(path: Path) -> Iterator[tuple[str, LogRow | None]]:
    """Yield each line of the log with its row, or with None if it is no row. A kill may have torn the last line."""
    if not path.exists():
        return
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line in lines:
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            yield line, row if isinstance(row, dict) and is_number(row.get("step")) else None


def each_row(path: Path) -> Iterator[LogRow]:
    return (row for _, row in each_line(path) if row)


def is_training_row(row: LogRow) -> bool:
    return "loss" in row


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and math.isfinite(value)


def is_score(name: str) -> bool:
    """Return whether `name` is a score, and not a count of examples."""
    return not name.endswith(("_examples", "_count", *INCOMPLETE))


def shown_scores(scores: Mapping[str, float]) -> dict[str, str]:
    """Return the scores as text. The counts of dropped and truncated examples are shown only if they are above 0."""
    names = [name for name, value in scores.items() if is_score(name) or (value and name.endswith(INCOMPLETE))]
    return {name: f"{scores[name]:.5g}" for name in names}


def format_scores(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {text}" for name, text in shown_scores(scores).items())


class MetricsLog:
    """Writes `metrics.jsonl`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_evaluated: int | None = None  # the step that may have an evaluation in the log already

    def cut_after(self, step: int) -> None:
        """Drop the rows past a checkpoint, which the resumed run will write again."""
        self._last_evaluated = step
        kept = (line for line, row in each_line(self.path) if row and row["step"] <= step and line.endswith("\n"))
        atomic.write_text(self.path, kept)

    def add(self, row: LogRow) -> None:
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

    def _merged(self, row: LogRow) -> Iterator[str]:
        for line, old in each_line(self.path):
            if old and old["step"] == row["step"] and not is_training_row(old):
                row = old | row
            else:
                yield line
        yield atomic.strict_json(row) + "\n"


@dataclass
class Journal:
    """Holds what a report needs to know about a run, beyond its settings, log and results."""

    total_steps: int | None = None
    lines: dict[str, str] = field(default_factory=dict)  # the run's first lines, by their label
    events: dict[str, dict[str, int]] = field(default_factory=dict)  # what was dropped or altered, in which data
    starts: list[int] = field(default_factory=list)  # the steps after which the loop began, or began again
    samples: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by step

    @staticmethod
    def read(run_folder: Path) -> "Journal":
        """Return an empty journal if the file is missing or damaged, since no result depends on it."""
        try:
            saved = json.loads((run_folder / JOURNAL).read_bytes())
            return Journal(**{item.name: saved[item.name] for item in fields(Journal) if item.name in saved})
        except (OSError, ValueError, TypeError):
            return Journal()


def data_events(**kinds: Iterable[Any]) -> dict[str, dict[str, int]]:
    """Add up the `events` of the toolkit's own data sets, for each kind of data."""
    found: dict[str, Counter[str]] = {f"{kind} data": Counter() for kind in kinds}
    for total, sets in zip(found.values(), kinds.values(), strict=True):
        for data in sets:
            if type(data).__module__.startswith("toolkit."):
                total.update(getattr(data, "events", {}))
    return {kind: dict(total) for kind, total in found.items() if total}
