"""Writing predictions for unlabelled records, a chunk at a time."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from toolkit.base import atomic
from toolkit.base.console import say
from toolkit.base.progress_bar import ProgressBar
from toolkit.base.wrappers import evaluation_mode
from toolkit.distributed.ranks import on_all, on_main
from toolkit.models.fsdp import gathered
from toolkit.run.batches import cut_examples, explained
from toolkit.run.evaluate import EVALUATION_CHUNK, named_sets
from toolkit.run.folder import Output, RunFolder
from toolkit.run.objective import Objective
from toolkit.run.prepare import accelerator_for, deterministic_kernels, place
from toolkit.run.probes import check_predictions
from toolkit.run.sizing import generation_size
from toolkit.settings.recipe import FinetuneSettings

LINES = "predictions.jsonl"
TABLE = "predictions.csv"
FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NUMBER = re.compile(r"-\d+([.,]\d+)?", re.ASCII)


def predict(
    model: nn.Module,
    data: Any,
    objective: Objective,
    settings: FinetuneSettings,
    *,
    accelerator: Accelerator | None = None,
) -> dict[str, Any]:
    """Write `predictions.jsonl`: a line for each record, in order, with its columns and what `objective.predict` says.

    `data` is what `load_examples` gives under `predict`. Return the file's `path`, and its number of `records`.
    """
    accelerator = accelerator_for(settings, accelerator)
    settings = replace(settings)
    sets = named_sets(data)
    total = sum(map(len, sets.values()))
    folder = RunFolder(accelerator, settings)
    while on_main(accelerator, folder.holds_training) or on_main(accelerator, (folder.path / "results.json").exists):
        # A run's own files stay as they are, and an --overwrite in its command was meant for the training.
        settings = replace(settings, output_dir=str(folder.path / "predict"), overwrite=False)
        folder = RunFolder(accelerator, settings)
    folder.check()
    path = folder.path / LINES
    output = Output(folder.path, LINES)

    place(accelerator, model, settings)
    first = [example["input"] for examples in sets.values() for example in islice(examples, 64)]
    check_predictions(accelerator, model, objective, settings, [given for given in first if given is not None])
    size = settings.micro_batch_size or settings.batch_size

    def append(lines: Iterator[dict[str, Any]]) -> None:
        with (output.draft / LINES).open("a", encoding="utf-8") as file:
            file.writelines(atomic.strict_json(line) + "\n" for line in lines)

    def finish(draft: Path) -> None:
        (draft / LINES).touch()
        if settings.predict_format == "csv":
            _write_csv(draft / LINES, draft / TABLE)

    with (
        folder.locked(create=True),
        closing(ProgressBar("predicting", "record", total)) as progress,
        deterministic_kernels(settings.deterministic),
        gathered(model),
        evaluation_mode(model),
        torch.no_grad(),
        accelerator.autocast(),
    ):
        on_main(accelerator, folder.open)
        on_main(accelerator, output.start)
        for name, examples in sets.items():
            rest = iter(examples)
            while chunk := list(islice(rest, max(EVALUATION_CHUNK, size * 64))):
                inputs = [example["input"] for example in chunk]
                found = _predict_chunk(accelerator, model, objective, settings, inputs, size)
                on_main(accelerator, partial(append, map(partial(_line, name), chunk, found)))
                progress.advance(len(chunk))
        on_main(accelerator, lambda: output.publish(finish, source=[*settings.predict, "earlier"][0], is_started=True))
    say(f"Wrote {total:,} predictions to {path}")
    return {"path": str(path), "records": total}


def _predict_chunk(
    accelerator: Accelerator, model: nn.Module, objective: Any, settings: FinetuneSettings, inputs: list[Any], size: int
) -> list[dict[str, Any]]:
    """Return a prediction for each input. The processes take turns at batches that do not depend on their number."""
    usable = [at for at, given in enumerate(inputs) if given is not None]
    examples = [inputs[at] for at in usable]
    lengths = list(map(objective.length, examples))
    if hasattr(objective, "generates_in_evaluation"):  # Such an objective always generates in order to predict.
        tokens = max(lengths, default=0) + objective.max_new_tokens
        size = generation_size(accelerator, model, settings, size, tokens, training=False)
    batches = cut_examples(objective, examples, lengths, size)

    def own_share() -> dict[int, dict[str, Any]]:
        found: dict[int, dict[str, Any]] = {}
        with explained("while predicting"):
            for batch in batches[accelerator.process_index :: accelerator.num_processes]:
                places = [usable[number] for number in batch]
                found |= zip(places, objective.predict(model, [inputs[at] for at in places]), strict=True)
        return found

    found = {at: line for share in on_all(accelerator, own_share) for at, line in share.items()}
    return [found.get(at, {"prediction": None}) for at in range(len(inputs))]


def _line(set_name: str, example: dict[str, Any], predicted: dict[str, Any]) -> dict[str, Any]:
    """Return a record's line. A column whose name is needed for the prediction becomes `input_<name>`."""
    origin = {"set": set_name} if set_name else {}
    record = dict(example["record"])
    for name in record.keys() & {*predicted, *origin}:
        free = name
        while free in record:
            free = f"input_{free}"
        record[free] = record.pop(name)
    return origin | {"index": example["index"]} | record | predicted


def _write_csv(source: Path, path: Path) -> None:
    """Write a table that is safe to open in a spreadsheet. Each probability gets a column, and lists become JSON."""
    columns: dict[str, None] = {}
    for row in _rows(source):
        columns |= dict.fromkeys(row)
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the byte order mark to read UTF-8.
        writer = csv.writer(file)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(name)) for name in columns] for row in _rows(source))


def _rows(source: Path) -> Iterator[dict[str, Any]]:
    with source.open("rb") as lines:
        for row in map(json.loads, lines):
            by_class = row.pop("probabilities") if isinstance(row.get("probabilities"), dict) else {}
            yield row | {f"probabilities.{name}": value for name, value in by_class.items()}


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    would_run = isinstance(value, str) and FORMULA.match(value) and not NUMBER.fullmatch(value)
    return f"'{value}" if would_run else value
