"""`report.html`: one page on one run or on several, with no scripts and nothing to fetch."""

import heapq
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import jinja2

from toolkit.base import atomic
from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.reporting.chart import COLOURS, Curve, chart, legend
from toolkit.reporting.metrics_log import is_number, is_score
from toolkit.reporting.saved_run import EARLIER_NAMES, SavedRun
from toolkit.settings.fields import flag
from toolkit.settings.run import is_higher_better

FILE = "report.html"
SIGNATURE = b'<meta name="generator" content="accelerate-toolkit">'
REMARK = "Once this report is edited, a new one does not replace it."
TITLES = {"learning_rate": "Learning rate", "grad_norm": "Gradient norm", "tokens_per_second": "Tokens per second"}
SHOWN_PREDICTIONS = 8
SHOWN_SAMPLE_STEPS = 5
MOST_LABELS = 20
OTHER_SCORES = 3
NOT_COMPARED = ("--output-dir", "--cache-dir")
LONGEST_TEXT = 2000  # characters of one cell


def write_page(runs: Sequence[SavedRun], path: Path, by: str | None = None) -> None:
    """Write the page. It replaces an earlier report that has not been edited, and no other file."""
    text = atomic.sealed(_render(runs, by), REMARK)
    try:
        if path.exists():
            with path.open("rb") as earlier:
                if SIGNATURE not in earlier.read(500):
                    raise ToolkitError(f"{path} is not a report of the toolkit's, so it was not replaced.")
        keep_if_edited(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(path, text)
    except OSError as error:
        raise ToolkitError(f"Could not write {path}: {error.strerror}.") from error


def keep_if_edited(path: Path) -> None:
    if path.is_file() and REMARK.encode() in path.read_bytes() and not atomic.is_sealed(path):
        note(f"{path} had been edited. Your version is now {atomic.set_aside(path, 'edited-').name}.")


def ranking(runs: Sequence[SavedRun], by: str | None = None) -> list[list[str]]:
    """Return a header and a row for each run, ranked by `by` or else by the first run's `best_metric`.

    A run that has not finished is ranked by its latest evaluation, and one that has none comes last.
    """
    names = _names(runs)
    first = runs[0].settings
    scores = [_scores(run) for run in runs]
    known = list(dict.fromkeys(name for found in scores for name in found))
    wanted = by or str(first.get("best_metric") or "eval_loss")
    score = next((name for name in (f"eval_{wanted}", wanted) if name in known), None)
    if score is None and by:
        raise ToolkitError(f"No run has the score {by}. They have {', '.join(known) or 'none'}.")
    score = score or ("loss" if "loss" in known else wanted)
    chosen = first.get("higher_is_better") if by is None and score != "loss" else None
    sign = -1 if is_higher_better(score, chosen) else 1
    others = [name for name in known if name not in (score, "loss", "eval_perplexity")][:OTHER_SCORES]

    differing = {name: row for name, row in _settings(runs).items() if len(set(row)) > 1 and name not in NOT_COMPARED}
    rows = [["run", score, *others, "step", *differing]]
    for at in sorted(range(len(runs)), key=lambda at: (score not in scores[at], sign * scores[at].get(score, 0))):
        figures = [f"{scores[at][name]:.5g}" if name in scores[at] else "" for name in (score, *others)]
        rows.append([names[at], *figures, _step(runs[at]), *(values[at] for values in differing.values())])
    return rows


def _scores(run: SavedRun) -> dict[str, float]:
    latest = {name: points[max(points)] for name, points in run.curves.items() if name.startswith("eval_")}
    losses = {"loss": run.curves.points("loss")[-1][1]} if "loss" in run.curves else {}
    return {name: value for name, value in (losses | (run.scores or latest)).items() if is_score(name)}


def _step(run: SavedRun) -> str:
    if run.results:
        return f"{run.results['step']:,}" if isinstance(run.results.get("step"), int) else ""
    total = run.journal.total_steps
    return f"{run.last_step:,}" + (f" of {total:,}" if total else "")


def _settings(runs: Sequence[SavedRun]) -> dict[str, list[str]]:
    return _table([{flag(n): value for n, value in run.settings.items() if value not in (None, [])} for run in runs])


def _names(runs: Sequence[SavedRun]) -> list[str]:
    names = [run.name for run in runs]
    return names if len(set(names)) == len(names) else [str(run.path) for run in runs]


def _render(runs: Sequence[SavedRun], by: str | None = None) -> str:
    names = _names(runs)
    head, *rows = ranking(runs, by)
    colours = list(islice(cycle(COLOURS), len(runs)))
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}
    source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, **options).from_string(source)
    return template.render(
        names=names,
        colours=colours,
        summary=_table([run.summary() for run in runs], missing=""),
        charts=list(_charts(runs, names, colours)),
        any_resumes=any(run.resumes for run in runs),
        details=[_details(run) for run in runs],
        ranking={"head": head, "rows": rows},
        shared={name: values[:1] for name, values in _settings(runs).items() if len(set(values)) == 1},
        versions=_table([run.results.get("versions", {}) for run in runs], missing=""),
    )


def _charts(runs: Sequence[SavedRun], names: list[str], colours: list[str]) -> Iterator[dict[str, str]]:
    logged = dict.fromkeys(name for run in runs for name in run.curves)
    scores = [name for name in logged if name.startswith("eval_") and is_score(name)]
    others = [name for name in logged if not name.startswith("eval_") and name not in ("step", "micro_batch_size")]
    steps = [step for run in runs for step in run.curves.get("step", ())]
    for key in dict.fromkeys(["loss", *scores, *TITLES, *others]):
        labels = names if len(runs) > 1 else [key]
        curves = [
            Curve(label, run.curves.points(key), colour, key in scores, run.resumes)
            for run, label, colour in zip(runs, labels, colours, strict=True)
        ]
        if len(runs) == 1 and key == "loss":
            curves.append(Curve("eval_loss", runs[0].curves.points("eval_loss"), COLOURS[1], marked=True))
        if any(curve.points for curve in curves) and not (len(runs) == 1 and key == "eval_loss"):
            title = "Loss" if key == "loss" else TITLES.get(key, key)
            may_be_log = key.endswith(("loss", "perplexity", "grad_norm"))
            drawing = chart(title, curves, steps, may_be_log=may_be_log)
            yield {"title": title, "drawing": drawing, "legend": legend(curves)}


def _details(run: SavedRun) -> dict[str, Any]:
    """Return what the page shows for each run separately. For a classifier, the predictions shown are mistakes."""
    samples = sorted(run.journal.samples.items(), key=lambda item: -int(item[0]))[:SHOWN_SAMPLE_STEPS]
    scores = run.results.get("per_class")
    classes = scores.items() if isinstance(scores, dict) else ()
    table = _confusion(run.predictions())
    first = next(run.predictions(), {})
    has_labels = bool(table) or {"probabilities", "label"} <= first.keys()
    is_ranked = has_labels and not first.keys().isdisjoint({"probability", "probabilities"})
    lines = (line for line in run.predictions() if not has_labels or _is_mistake(line))
    shown = heapq.nlargest(SHOWN_PREDICTIONS, lines, _confidence) if is_ranked else islice(lines, SHOWN_PREDICTIONS)
    twice = [old for old, new in EARLIER_NAMES.items() if new in first]
    return {
        "samples": {step: _records(records) for step, records in samples if records},
        "confusion": table,
        "per_class": _records(
            [{"label": name} | (row if isinstance(row, dict) else {"score": row}) for name, row in classes]
        ),
        "heading": "most confident mistakes" if is_ranked else "first mistakes" if has_labels else "first predictions",
        "predictions": _records([{name: line[name] for name in line if name not in twice} for line in shown]),
    }


def _confusion(predictions: Iterable[dict[str, Any]]) -> dict[str, Any] | None:
    """Count how often each label or tag was predicted as each other one. Of many labels, the most confused are kept,
    and the last count in each row is for all the rest."""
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
    kept = sorted(every[:MOST_LABELS])
    rest = every[MOST_LABELS:]
    columns = [[label] for label in kept] + [rest] * bool(rest)
    counts = [[sum(pairs[true, predicted] for predicted in column) for column in columns] for true in kept]
    return {"labels": kept, "counts": counts, "label_count": len(every)} if pairs else None


def _is_mistake(line: dict[str, Any]) -> bool:
    return line.get("prediction") != line.get("label", line.get("tags"))


def _confidence(line: dict[str, Any]) -> float:
    """Return the predicted label's probability or, with several labels, the largest error in a probability."""
    if isinstance(line.get("probabilities"), dict) and isinstance(line.get("label"), list):
        errors = (abs((value or 0) - (name in line["label"])) for name, value in line["probabilities"].items())
        return max(errors, default=0.0)
    return line["probability"] if is_number(line.get("probability")) else 0.0


def _records(records: list[dict[str, Any]]) -> dict[str, Any]:
    """A table's head and rows, or nothing if there are no records."""
    head = list(dict.fromkeys(name for record in records for name in record))
    rows = [[_cell(record.get(name, "")) for name in head] for record in records]
    return {"head": head, "rows": rows} if records else {}


def _cell(value: Any) -> str:
    text = f"{value:.4g}" if is_number(value) and isinstance(value, float) else _as_text(value)
    return text if len(text) <= LONGEST_TEXT else f"{text[: LONGEST_TEXT // 2]} […] {text[-LONGEST_TEXT // 2 :]}"


def _table(columns: list[dict[str, Any]], missing: str = "(unset)") -> dict[str, list[str]]:
    """Each name that any column has, with every column's value."""
    names = dict.fromkeys(name for column in sorted(columns, key=len, reverse=True) for name in column)
    return {name: [_as_text(column.get(name, missing)) for column in columns] for name in names}


def _as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return " ".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
