"""Reads run folders, and reports on them as a summary, a ranking and one HTML page. Nothing heavy is imported.

A run may be finished, stopped or still going. The page has no scripts and nothing to fetch.
"""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from filelock import FileLock, Timeout

from toolkit.base import atomic
from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.run_folder import LOCK, checkpoint_paths, is_sealed, sealed
from toolkit.checkpoint.saved_settings import read_object
from toolkit.reporting.chart import COLOURS, Curve, Curves, chart, legend
from toolkit.reporting.log import Journal, each_row, format_scores, is_number, is_score, shown_scores
from toolkit.reporting.samples import THUMBNAILS, each_prediction, shown_predictions
from toolkit.settings.fields import flag
from toolkit.settings.run import is_higher_better

if TYPE_CHECKING:
    import pandas

REPORT = "report.html"
SIGNATURE = b'<meta name="generator" content="accelerate-toolkit">'
REMARK = "Once this report is edited, a new one does not replace it."
TITLES = {"loss": "Loss", "learning_rate": "Learning rate", "grad_norm": "Gradient norm"}
TITLES |= {"tokens_per_second": "Tokens per second"}
SHOWN_SAMPLE_STEPS = 5
SHOWN_LABELS = 20
SHOWN_SCORES = 3  # in a ranking, beside the score that it ranks by
SHOWN_CHARACTERS = 1000  # in one cell


class SavedRun:
    """Reads the files of a run folder. A script of the user's own may have written only `metrics.jsonl`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = path = Path(folder).expanduser()
        if not any((path / name).is_file() for name in ("metrics.jsonl", "results.json")):
            raise ToolkitError(f"{path} is not a run folder: it has no metrics.jsonl. Name a run's --output-dir.")
        self.name = path.resolve().name
        self.settings = read_object(path / "config.json")
        self.results = read_object(path / "results.json")
        self.scores = {
            name: score for name, score in self.results.items() if name.startswith("eval_") and is_number(score)
        }
        self.journal = Journal.read(path)
        self.journal.events |= self.results.get("stream_events", {})
        self.resumes = sorted(set(self.journal.starts))[1:]
        self._skipped: Counter[str] = Counter()

    @cached_property
    def curves(self) -> Curves:
        """The numbers in the log, which is read once, on first use."""
        curves = Curves()
        for row in each_row(self.path / "metrics.jsonl"):
            curves.add(row)
            if row.get("skipped"):
                self._skipped[str(row["skipped"])] += 1
        return curves

    @property
    def last_step(self) -> int:
        return max(self.curves.get("step", [0]))

    @cached_property
    def is_running(self) -> bool:
        """Whether a training loop holds the folder's lock."""
        try:
            if (self.path / LOCK).exists():
                with FileLock(self.path.resolve() / LOCK, timeout=0):
                    pass
        except OSError as error:  # Any error other than a timeout means that the folder is read-only.
            return isinstance(error, Timeout)
        return False

    def progress(self) -> str:
        """Return the last step, and the length of the run if it is known."""
        step = max([self.last_step, *checkpoint_paths(self.path)])
        total = self.journal.total_steps
        if total:
            return f"{step:,} of {total:,}"
        return f"{step:,}" if step else ""

    def summary(self) -> dict[str, str]:
        """Return the summary's texts by their labels. A text may have several lines."""
        losses = self.curves.points("loss")
        events = [
            f"{data}: {event}: {count:,}"
            for data, counts in self.journal.events.items()
            for event, count in counts.items()
        ]
        dropped = [line for line in events if " dropped" in line and "files in which" not in line]
        lines = {
            "State": self._state(),
            "Step": self.progress(),
            "Loss": f"{losses[-1][1]:.5g} at step {losses[-1][0]:,}" if losses else "",
            "Best score": self._best_score(),
            "Final scores": format_scores(self.scores),
            "Checkpoints": _list_steps(list(checkpoint_paths(self.path))) or "none",
            "Resumed after": _list_steps(self.resumes),
            "Rows dropped": "\n".join(dropped) or ("none" if self.journal.lines else "not recorded"),
            "Data notes": "\n".join(line for line in events if line not in dropped),
            "Steps skipped": ", ".join(f"{count:,} ({why})" for why, count in self._skipped.items()) or "none",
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

    def _best_score(self) -> str:
        name = str(self.settings.get("best_metric") or "eval_loss")
        name = f"eval_{name}" if f"eval_{name}" in self.curves else name
        scores = self.curves.get(name)
        if not scores:
            return ""
        pick = max if is_higher_better(name, self.settings.get("higher_is_better")) else min
        best = self.results.get("best_step")
        step = best if best in scores else pick(scores, key=scores.__getitem__)
        return f"{name} {scores[step]:.5g} at step {step:,}"


def _list_steps(steps: list[int]) -> str:
    words = [str(step) for step in steps]
    if len(words) > 10:
        words[3:-6] = [f"{len(words) - 9} more"]
    return f"{'steps' if len(words) > 1 else 'step'} {', '.join(words)}" if words else ""


def history(run_folder: str | os.PathLike[str]) -> "pandas.DataFrame":
    """Return a run's `metrics.jsonl` as a table that is indexed by step. A value that a step did not log is NaN."""
    import pandas

    rows = each_row(SavedRun(run_folder).path / "metrics.jsonl")
    frames = []
    while chunk := list(islice(rows, 10_000)):  # A long log would take far more memory as one list of dicts.
        frames.append(pandas.DataFrame(chunk).set_index("step"))
    return pandas.concat(frames or [pandas.DataFrame()]).rename_axis("step").groupby("step").last()


def ranking(runs: Sequence[SavedRun], by: str | None = None) -> list[list[str]]:
    """Return a header and a row for each run, ranked by the score `by` or else by the first run's `best_metric`.

    A run that has not finished is ranked by its latest evaluation, and a run that lacks the score comes last.
    """
    scores = [_latest_scores(run) for run in runs]
    known = list(dict.fromkeys(name for found in scores for name in found))
    wanted = by or str(runs[0].settings.get("best_metric") or "eval_loss")
    score = next((name for name in (f"eval_{wanted}", wanted) if name in known), "loss")
    if by and score == "loss" and by != "loss":
        raise ToolkitError(f"No run has the score {by}. They have {', '.join(known) or 'none'}.")
    direction = None if by or score == "loss" else runs[0].settings.get("higher_is_better")
    sign = -1 if is_higher_better(score, direction) else 1
    others = [name for name in known if name not in (score, "loss", "eval_perplexity")][:SHOWN_SCORES]
    differing = {name: values for name, values in _settings(runs).items() if len(set(values)) > 1}
    for name in ("--output-dir", "--cache-dir"):
        differing.pop(name, None)

    names = _names(runs)
    rows = [["run", score, *others, "step", *differing]]
    for at in sorted(range(len(runs)), key=lambda at: sign * scores[at].get(score, sign * math.inf)):
        figures = [f"{scores[at][name]:.5g}" if name in scores[at] else "" for name in (score, *others)]
        rows.append([names[at], *figures, runs[at].progress(), *(values[at] for values in differing.values())])
    return rows


def _latest_scores(run: SavedRun) -> dict[str, float]:
    """Return the last training loss, with the final scores or else the latest scores in the log."""
    latest = {name: points[max(points)] for name, points in run.curves.items()}
    scores = run.scores or {name: value for name, value in latest.items() if name.startswith("eval_")}
    loss = {"loss": latest["loss"]} if "loss" in latest else {}
    return {name: value for name, value in (loss | scores).items() if is_score(name)}


def _settings(runs: Sequence[SavedRun]) -> dict[str, list[str]]:
    return _table([{flag(n): value for n, value in run.settings.items() if value not in (None, [])} for run in runs])


def _names(runs: Sequence[SavedRun]) -> list[str]:
    names = [run.name for run in runs]
    return names if len(set(names)) == len(names) else [str(run.path) for run in runs]


def write_page(runs: Sequence[SavedRun], path: Path, by: str | None = None) -> None:
    """Write the page. It replaces an earlier report that has not been edited, and no other file."""
    text = sealed(_render(runs, by), REMARK)
    if path.exists() and SIGNATURE not in path.read_bytes():
        raise ToolkitError(f"{path} is not a report of the toolkit's, so it was not replaced.")
    keep_if_edited(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    atomic.write_text(path, text)


def keep_if_edited(path: Path) -> None:
    """Rename a report that the user has edited, so that a new report does not replace it."""
    if path.is_file() and REMARK.encode() in path.read_bytes() and not is_sealed(path):
        note(f"{path} had been edited. Your version is now {atomic.set_aside(path, 'edited-').name}.")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))


def _render(runs: Sequence[SavedRun], by: str | None) -> str:
    head, *rows = ranking(runs, by)
    summary = _table([run.summary() for run in runs], missing="")
    if len(runs) == 1:
        summary.pop("Final scores", None)  # The page begins with them.
    return _template().render(
        names=_names(runs),
        colours=list(islice(cycle(COLOURS), len(runs))),
        ranking={"head": head, "rows": rows},
        scores=_scores(runs[0]),
        summary=summary,
        charts=list(_charts(runs)),
        any_resumes=any(run.resumes for run in runs),
        details=[_details(run) for run in runs],
        shared={name: values[:1] for name, values in _settings(runs).items() if len(set(values)) == 1},
    )


def _scores(run: SavedRun) -> dict[str, Any]:
    """Return the final scores, or else the latest, with a table of each named set's. The task's own come first."""
    logged = {name: points[max(points)] for name, points in run.curves.items() if name.startswith("eval_")}
    values = {name.removeprefix("eval_"): value for name, value in (run.scores or logged).items()}
    sets = [name.removesuffix("_examples") for name in values if name.endswith("_examples")]
    sets = [name for name in sets if f"{name}_loss" in values]
    pooled = [name for name in values if not sets or f"{sets[0]}_{name}" in values]
    shown = shown_scores({f"eval_{name}": values[name] for name in pooled})
    names = sorted((name.removeprefix("eval_") for name in shown), key=_is_secondary)
    rows = [{"set": own} | {name: values.get(f"{own}_{name}", "") for name in [*names, "examples"]} for own in sets]
    return {
        "is_final": bool(run.scores),
        "step": run.results.get("step") or max(run.curves.get("eval_loss", [0])),
        "examples": values.get("examples"),
        "overall": {name: _cell(values[name]) for name in names},
        "by_set": _records(rows),
    }


def _is_secondary(name: str) -> bool:
    return name.endswith(("loss", "perplexity")) or not is_score(f"_{name}")


def _charts(runs: Sequence[SavedRun]) -> Iterator[dict[str, Any]]:
    """Yield a chart for each logged value, with a curve for each run. A single run has both losses in one chart."""
    logged = dict.fromkeys(name for run in runs for name in run.curves)
    scores = [name for name in logged if name.startswith("eval_") and is_score(name)]
    others = [name for name in logged if not name.startswith("eval_") and name not in ("step", "micro_batch_size")]
    steps = [step for run in runs for step in run.curves.get("step", ())]
    is_single = len(runs) == 1
    leading = ["loss", *sorted((name for name in scores if name != "eval_loss"), key=_is_secondary)[:2]]
    leading += [] if is_single else ["eval_loss"]
    for name in dict.fromkeys([*leading, *scores, *TITLES, *others]):
        curves = [
            Curve(name if is_single else label, run.curves.points(name), colour, name in scores, run.resumes)
            for run, label, colour in zip(runs, _names(runs), cycle(COLOURS))
        ]
        if is_single and name == "loss":
            curves.append(Curve("eval_loss", runs[0].curves.points("eval_loss"), COLOURS[1], marked=True))
        is_shown_already = is_single and name in scores and (name == "eval_loss" or len(curves[0].points) == 1)
        if any(curve.points for curve in curves) and not is_shown_already:
            title = TITLES.get(name, name)
            drawing = chart(title, curves, steps, may_be_log=name.endswith(("loss", "perplexity", "grad_norm")))
            yield {"title": title, "drawing": drawing, "legend": legend(curves), "leads": name in leading}


def _details(run: SavedRun) -> dict[str, Any]:
    """Return the tables that the page shows for each run separately."""
    samples = sorted(run.journal.samples.items(), key=lambda item: -int(item[0]))[:SHOWN_SAMPLE_STEPS]
    per_class = run.results.get("per_class")
    classes = [
        {"label": name} | (scores if isinstance(scores, dict) else {"score": scores})
        for name, scores in (per_class.items() if isinstance(per_class, dict) else ())
    ]
    heading, shown = shown_predictions(run.path)
    thumbnails = read_object(run.path / THUMBNAILS)
    lines = [{"": Thumbnails(thumbnails.get(json.dumps(line), []))} | _by_word(line) for _, line in shown]
    return {
        "samples": {step: _records(list(map(_with_thumbnails, records))) for step, records in samples if records},
        "confusion": _confusion(each_prediction(run.path)),
        "per_class": _records(classes),
        "heading": heading,
        "predictions": _records(lines),
    }


class Thumbnails(list[str]):
    """A cell of JPEG images in base64. Every other cell is drawn as text."""


def _with_thumbnails(sample: dict[str, Any]) -> dict[str, Any]:
    return {name: Thumbnails(part) if isinstance(part, list) else part for name, part in sample.items()}


def _by_word(line: dict[str, Any]) -> dict[str, Any]:
    """Replace a tagger's three parallel lists by the sentence, and the words whose tags are wrong."""
    lists = [line.get(name, "") for name in ("tokens", "tags", "prediction")]
    if not all(isinstance(items, list) for items in lists):
        return line
    wrong = [f"{word}: {true} → {found}" for word, true, found in zip(*lists, strict=False) if true != found]
    rest = {name: line[name] for name in line if name not in ("tokens", "tags", "prediction", "predicted_spans")}
    return {**rest, "text": line.get("text") or _as_text(lists[0]), "true → predicted": "\n".join(wrong) or "all right"}


def _confusion(predictions: Iterable[dict[str, Any]]) -> dict[str, Any] | None:
    """Count how often each label or tag was predicted as each other one. Return None for other predictions.

    Of many labels, the most confused are kept, and the last count in each row is for all the rest.
    """
    pairs: Counter[tuple[str, str]] = Counter()
    for line in predictions:
        if isinstance(line.get("label"), str) and isinstance(line.get("prediction"), str):
            pairs[line["label"], line["prediction"]] += 1
        elif isinstance(line.get("tags"), list) and isinstance(line.get("prediction"), list):
            pairs.update(zip(map(str, line["tags"]), map(str, line["prediction"]), strict=False))
        else:
            return None
    mistakes_first = sorted(pairs, key=lambda pair: (pair[0] == pair[1], -pairs[pair], pair))
    every = list(dict.fromkeys(label for pair in mistakes_first for label in pair))
    kept = sorted(every[:SHOWN_LABELS])
    rest = every[SHOWN_LABELS:]
    columns = [[label] for label in kept] + ([rest] if rest else [])
    counts = [[sum(pairs[true, predicted] for predicted in column) for column in columns] for true in kept]
    return {"labels": kept, "counts": counts, "label_count": len(every)} if pairs else None


def _records(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the head and rows of a table of records, or nothing if there are none. Unused columns are left out."""
    cells = [(name, value) for record in records for name, value in record.items()]
    used = {name for name, value in cells if value or name not in ("", "truncated", "expected")}
    head = list(dict.fromkeys(name for name, _ in cells if name in used))
    rows = [[_cell(record.get(name, "")) for name in head] for record in records]
    return {"head": head, "rows": rows} if records else {}


def _cell(value: Any) -> str | Thumbnails:
    if isinstance(value, Thumbnails):
        return value
    if isinstance(value, dict):
        value = "\n".join(f"{name}: {_cell(item)}" for name, item in value.items())
    elif isinstance(value, list):
        value = ", ".join(str(_cell(item)) for item in value)
    text = f"{value:.4g}" if isinstance(value, float) else _as_text(value)
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def _table(columns: list[dict[str, Any]], missing: str = "(unset)") -> dict[str, list[str]]:
    """Return each name that any column has, with every column's value for it."""
    names = dict.fromkeys(name for column in sorted(columns, key=len, reverse=True) for name in column)
    return {name: [_as_text(column.get(name, missing)) for column in columns] for name in names}


def _as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return " ".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
