"""The examples that a report shows: samples, a few predictions, and thumbnails of their images."""

import base64
import heapq
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from toolkit.base import atomic
from toolkit.base.console import say
from toolkit.reporting.log import is_number

THUMBNAILS = ".toolkit-thumbnails.json"
THUMBNAIL_SIZE = (160, 160)
SHOWN_PREDICTIONS = 8

Line = dict[str, Any]


def show_samples(samples: Iterable[str | Mapping[str, Any]]) -> list[Line]:
    """Print the samples, and return them as the journal keeps them. Images become a list of thumbnails."""
    kept = []
    for sample in [samples] if isinstance(samples, str | Mapping) else samples:
        parts = sample if isinstance(sample, Mapping) else {"sample": sample}
        kept.append({str(name): _thumbnails(part) or str(part) for name, part in parts.items()})
        texts = {name: text for name, text in kept[-1].items() if text and isinstance(text, str)}
        say("".join(f"\n{name.capitalize() + ':':9} {text}" for name, text in texts.items()))
    return kept


def _thumbnails(value: Any) -> list[str]:
    """Return a small JPEG in base64 for a Pillow image, or for each of a list of them. It has no metadata."""
    found = []
    for image in value if isinstance(value, list) else [value]:
        if hasattr(image, "thumbnail"):
            small = image.convert("RGB")
            small.thumbnail(THUMBNAIL_SIZE)
            small.info.clear()
            small.save(file := io.BytesIO(), "JPEG", quality=85)
            found.append(base64.b64encode(file.getvalue()).decode())
    return found


def each_prediction(run_folder: Path) -> Iterator[Line]:
    if (run_folder / "predictions.jsonl").exists():
        with (run_folder / "predictions.jsonl").open("rb") as lines:
            yield from map(json.loads, filter(bytes.strip, lines))


def shown_predictions(run_folder: Path) -> tuple[str, list[tuple[int, Line]]]:
    """Return a heading, and the lines of `predictions.jsonl` to show under it, with their numbers from 0."""
    first = list(islice(enumerate(each_prediction(run_folder)), SHOWN_PREDICTIONS))
    columns = first[0][1] if first else {}
    lines = enumerate(each_prediction(run_folder))
    mistakes = ((at, line) for at, line in lines if line.get("prediction") != line.get("label", line.get("tags")))
    if "label" in columns and ("probability" in columns or "probabilities" in columns):
        found = "most confident mistakes", heapq.nlargest(SHOWN_PREDICTIONS, mistakes, lambda at: _confidence(at[1]))
    elif "tags" in columns or isinstance(columns.get("label"), str):
        found = "first mistakes", list(islice(mistakes, SHOWN_PREDICTIONS))
    else:
        found = "", []
    return found if found[1] else ("first evaluation examples", first)


def _confidence(line: Line) -> float:
    """Return the predicted label's probability or, with several labels, the largest error in a probability."""
    if isinstance(line.get("probabilities"), dict) and isinstance(line.get("label"), list):
        errors = (abs((value or 0) - (name in line["label"])) for name, value in line["probabilities"].items())
        return max(errors, default=0.0)
    return line["probability"] if is_number(line.get("probability")) else 0.0


def write_thumbnails(run_folder: Path, images_of_line: Callable[[int], list[Any]]) -> None:
    """Keep thumbnails for the predictions that are shown, so that the report can be drawn without the data.

    They are stored under the whole line, so they never appear beside another prediction.
    """
    _, shown = shown_predictions(run_folder)
    found = {json.dumps(line): _thumbnails(images_of_line(number)) for number, line in shown}
    atomic.write_json(run_folder / THUMBNAILS, found)
