"""A run folder as it stands, whether its run is finished, stopped or still going. Imports nothing heavy."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from toolkit.base.errors import ToolkitError
from toolkit.checkpoint.paths import checkpoint_paths
from toolkit.reporting.journal import Journal
from toolkit.reporting.metrics_log import Curves, each_row, format_scores, is_number
from toolkit.settings.direction import is_higher_better

if TYPE_CHECKING:
    import pandas

LOCK = ".toolkit-run.lock"
EARLIER_NAMES = {"reply": "true_reply", "prediction": "generated_reply"}  # predictions.jsonl has both


def history(run_folder: str | os.PathLike[str]) -> "pandas.DataFrame":
    """A run's `metrics.jsonl` with one row for each step, which is the index. What was not logged there is NaN."""
    import pandas

    rows = each_row(SavedRun(run_folder).path / "metrics.jsonl")
    frames = [pandas.DataFrame(chunk) for chunk in iter(lambda: list(islice(rows, 10_000)), [])]
    return pandas.concat(frames or [pandas.DataFrame({"step": []})]).groupby("step").last()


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
        self._unread = [0]

    @cached_property
    def curves(self) -> Curves:
        """The numbers in the log, which is read once, on first use."""
        curves = Curves()
        for row in each_row(self.path / "metrics.jsonl", self._unread):
            curves.add(row)
            if row.get("skipped"):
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
        """The final ones, if any."""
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
        """By label. A value may have several lines."""
        losses = self.curves.points("loss")
        (unread,) = self._unread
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
            "Lines not read": f"{unread:,} in metrics.jsonl, which are no JSON with a step" * bool(unread),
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


def read_object(path: Path) -> dict[str, Any]:
    """A JSON file's entries, or none if there is no file."""
    try:
        values = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise ToolkitError(f"{path} is not valid JSON ({error}). Mend it, or move it away.") from error
    return values if isinstance(values, dict) else {}


def _steps(steps: list[int]) -> str:
    shown = [str(step) for step in steps]
    shown[3:-6] = [f"{len(shown) - 9} more"] if len(shown) > 10 else shown[3:-6]
    return f"step{'s' * (len(steps) > 1)} {', '.join(shown)}" if steps else ""


def _runs_near(path: Path) -> str:
    if not path.is_dir():
        return " Name the folder." if path.exists() else " There is no such folder."
    inside = sorted(str(log.parent) for log in path.glob("*/metrics.jsonl"))
    return f" Did you mean {' or '.join(inside[:3])}?" if inside else ""
