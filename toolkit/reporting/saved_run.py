"""Reading a run folder, whether its run is finished, stopped or still going. Nothing heavy is imported."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from toolkit.base import atomic
from toolkit.base.errors import ToolkitError
from toolkit.base.run_files import LOCK, checkpoint_paths
from toolkit.checkpoint.saved_settings import read_object
from toolkit.reporting.metrics_log import Curves, each_line, each_row, format_scores, is_number
from toolkit.settings.run import is_higher_better

if TYPE_CHECKING:
    import pandas

JOURNAL = "about.json"
EARLIER_NAMES = {"reply": "true_reply", "prediction": "generated_reply"}  # predictions.jsonl has both


@dataclass
class Journal:
    """`about.json`: what a report needs to know about a run, beyond its settings, log and results."""

    total_steps: int | None = None
    lines: dict[str, str] = field(default_factory=dict)  # the run's first lines, by their label
    events: dict[str, dict[str, int]] = field(default_factory=dict)  # what was dropped or altered, in which data
    starts: list[int] = field(default_factory=list)  # the steps after which the loop began, or began again
    samples: dict[str, list[dict[str, str]]] = field(default_factory=dict)  # by step

    @staticmethod
    def read(run_folder: Path) -> "Journal":
        """Return an empty journal if the file is missing or damaged, since no result depends on it."""
        try:
            saved = json.loads((run_folder / JOURNAL).read_bytes())
            return Journal(**{item.name: saved[item.name] for item in fields(Journal) if item.name in saved})
        except (OSError, ValueError, TypeError):
            return Journal()

    def write(self, run_folder: Path) -> None:
        atomic.write_json(run_folder / JOURNAL, asdict(self))

    def cut_after(self, step: int) -> None:
        """Forget what came after a checkpoint, as the log does."""
        self.starts = [start for start in self.starts if start <= step]
        self.samples = {at: samples for at, samples in self.samples.items() if int(at) <= step}


def data_events(**kinds: Iterable[Any]) -> dict[str, dict[str, int]]:
    """Add up the `events` of the toolkit's own data sets, for each kind of data."""
    found: dict[str, Counter[str]] = {f"{kind} data": Counter() for kind in kinds}
    for total, sets in zip(found.values(), kinds.values(), strict=True):
        for data in sets:
            if type(data).__module__.startswith("toolkit."):
                total.update(getattr(data, "events", {}))
    return {kind: dict(total) for kind, total in found.items() if total}


def history(run_folder: str | os.PathLike[str]) -> "pandas.DataFrame":
    """A run's `metrics.jsonl` with one row for each step, which is the index. What was not logged there is NaN."""
    import pandas

    rows = each_row(SavedRun(run_folder).path / "metrics.jsonl")
    steps = ({k: v for row in same for k, v in row.items()} for _, same in groupby(rows, lambda row: row["step"]))
    chunks = iter(lambda: list(islice(steps, 10_000)), [])
    frame = pandas.concat([pandas.DataFrame(chunk).set_index("step") for chunk in chunks] or [pandas.DataFrame()])
    frame.index.name = "step"
    return frame if frame.index.is_monotonic_increasing else frame.groupby("step").last()


class SavedRun:
    """The files of a run folder. A script of the user's own may have written only `metrics.jsonl`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = path = Path(folder).expanduser()
        if not any((path / name).is_file() for name in ("metrics.jsonl", "results.json")):
            raise ToolkitError(f"{path} is not a run folder: it has no metrics.jsonl.{_runs_near(path)}")
        self.settings = read_object(path / "config.json")
        self.results = read_object(path / "results.json")
        self.journal = Journal.read(path)
        self._skipped: Counter[str] = Counter()
        self._unread = 0

    @cached_property
    def curves(self) -> Curves:
        """The numbers in the log, which is read once, on first use."""
        curves = Curves()
        for line, row in each_line(self.path / "metrics.jsonl"):
            self._unread += row is None and line.endswith("\n") and not line.isspace()
            curves.add(row or {})
            if row and row.get("skipped"):
                self._skipped[str(row["skipped"])] += 1
        return curves

    @property
    def last_step(self) -> int:
        return max(self.curves.get("step", [0]))

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def resumes(self) -> list[int]:
        return sorted(set(self.journal.starts))[1:]

    @property
    def scores(self) -> dict[str, float]:
        """The final scores, if the run has any."""
        return {name: value for name, value in self.results.items() if name.startswith("eval_") and is_number(value)}

    @cached_property
    def is_running(self) -> bool:
        """A run holds its folder's lock for as long as its loop lasts."""
        try:
            if (self.path / LOCK).exists():
                with FileLock(self.path.resolve() / LOCK, timeout=0):
                    pass
        except OSError as error:  # any but a timeout means that the folder is only ours to read
            return isinstance(error, Timeout)
        return False

    def predictions(self) -> Iterator[dict[str, Any]]:
        try:
            with (self.path / "predictions.jsonl").open("rb") as lines:
                yield from (line for line in map(json.loads, filter(bytes.strip, lines)) if isinstance(line, dict))
        except FileNotFoundError:
            return
        except (OSError, ValueError) as error:
            raise ToolkitError(f"Could not read {self.path / 'predictions.jsonl'}: {error}.") from error

    def summary(self) -> dict[str, str]:
        """Return the summary's texts by their labels. A text may have several lines."""
        losses = self.curves.points("loss")
        total = self.journal.total_steps
        saved = list(checkpoint_paths(self.path))
        step = max([self.last_step, *saved])
        kinds = self.journal.events.items()
        events = [f"{kind}: {event}: {count:,}" for kind, counts in kinds for event, count in counts.items()]
        dropped = [line for line in events if " dropped" in line and "files in which" not in line]
        lines = {
            "State": self._state(),
            "Step": f"{step:,}" + (f" of {total:,}" if total else "") if step or total else "",
            "Loss": f"{losses[-1][1]:.5g} at step {losses[-1][0]:,}" if losses else "",
            "Best score": self._best(),
            "Final scores": format_scores(self.scores),
            "Checkpoints": _steps(saved) or "none",
            "Resumed after": _steps(self.resumes),
            "Rows dropped": "\n".join(dropped) or ("none" if self.journal.lines else "not recorded"),
            "Data notes": "\n".join(line for line in events if line not in dropped),
            "Steps skipped": ", ".join(f"{count:,} ({why})" for why, count in self._skipped.items()) or "none",
            "Lines not read": f"{self._unread:,} in metrics.jsonl, which are not JSON with a step" * bool(self._unread),
        }
        return {label: text for label, text in (lines | self.journal.lines).items() if text}

    def _state(self) -> str:
        if self.results and not self.curves:
            return "scored, with no training"
        if self.results:
            return "finished, by early stopping" if self.results.get("stopped_early") else "finished"
        if self.is_running:
            return "running"
        return "stopped before its end" if self.journal.total_steps else "running or stopped: it has no results.json"

    def _best(self) -> str:
        name = str(self.settings.get("best_metric") or "eval_loss")
        name = f"eval_{name}" if f"eval_{name}" in self.curves else name
        scores = self.curves.get(name)
        if not scores:
            return ""
        pick = max if is_higher_better(name, self.settings.get("higher_is_better")) else min
        best = self.results.get("best_step")
        step = best if best in scores else pick(scores, key=scores.__getitem__)
        return f"{name} {scores[step]:.5g} at step {step:,}"


def _steps(steps: list[int]) -> str:
    shown = [str(step) for step in steps]
    shown[3:-6] = [f"{len(shown) - 9} more"] if len(shown) > 10 else shown[3:-6]
    return f"step{'s' * (len(steps) > 1)} {', '.join(shown)}" if steps else ""


def _runs_near(path: Path) -> str:
    if not path.is_dir():
        return " Name the folder." if path.exists() else " There is no such folder."
    inside = sorted(str(log.parent) for log in path.glob("*/metrics.jsonl"))
    return f" Did you mean {' or '.join(inside[:3])}?" if inside else ""
