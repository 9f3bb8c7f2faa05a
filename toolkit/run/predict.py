"""Predicting for unlabelled records, a chunk at a time, into a file or into a DataFrame."""

import csv
import json
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice, repeat, starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from accelerate import Accelerator
from torch import nn

from toolkit.base import atomic
from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.base.progress_bar import ProgressBar
from toolkit.base.wrappers import evaluation_mode
from toolkit.checkpoint.saved_settings import read_run
from toolkit.distributed.ranks import on_all, on_main
from toolkit.models.fsdp import gathered
from toolkit.run.batches import cut_examples, explained
from toolkit.run.evaluate import EVALUATION_CHUNK, named_sets
from toolkit.run.folder import Output, RunFolder
from toolkit.run.objective import Objective
from toolkit.run.prepare import accelerator_for, deterministic_kernels, place
from toolkit.run.probes import check_predictions
from toolkit.run.sizing import generation_size
from toolkit.settings.fields import InMemory
from toolkit.settings.recipe import FinetuneSettings

if TYPE_CHECKING:
    import pandas

Chunk = Iterator[tuple[str, dict[str, Any], dict[str, Any]]]  # each record's set, example and prediction

LINES = "predictions.jsonl"
TABLE = "predictions.csv"
FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NUMBER = re.compile(r"-\d+([.,]\d+)?", re.ASCII)


def predict_with(recipe: Any, run: str | os.PathLike[str], data: Any, **settings: Any) -> "pandas.DataFrame":
    """Return what `--predict` would add to each row of `data`, in order, and write no files.

    For example, `tk.predict_with(classify, "runs/classify", ["Great!", "Never again."])`.

    `recipe` is a recipe's module, and `run` is the folder of its finished run, or any `--model`. `data` is a list, a
    Dataset, or a DataFrame or Series, whose index the result keeps. The `settings` replace those of the run.
    """
    import pandas

    if not issubclass(recipe.Settings, FinetuneSettings):
        raise ToolkitError("This recipe does not predict. To continue texts with a pretrained model, pass finetune.")
    if isinstance(data, str | bytes) or not hasattr(data, "__len__"):
        raise ToolkitError(f"Expected a list or a DataFrame, but got {data!r:.60}. Put a single input in a list.")
    if isinstance(data, list) and any(isinstance(row, dict) and row.keys() == {"role", "content"} for row in data):
        raise ToolkitError("These are the messages of one conversation. Put a single input in a list, as [messages].")
    with TemporaryDirectory(prefix="toolkit-predict-", ignore_cleanup_errors=True) as scratch:
        is_run = read_run(Path(run).expanduser(), if_begun=True)
        values: dict[str, Any] = {"output_dir": run} if is_run else {"model": run, "output_dir": scratch}
        values |= {"cache_dir": scratch, "predict": InMemory.of(data), "returns_predictions": True}
        found = recipe.main(recipe.Settings(**values | settings))["predictions"]
    index = data.index[list(found)] if isinstance(data, pandas.DataFrame | pandas.Series) else list(found)
    return pandas.DataFrame(list(found.values()), index=index)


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
    if settings.returns_predictions:
        with _predicting(accelerator, model, sets, objective, settings) as chunks:
            return {"predictions": {example["index"]: found for chunk in chunks for _, example, found in chunk}}

    total = sum(map(len, sets.values()))
    folder = RunFolder(accelerator, settings)
    while on_main(accelerator, folder.holds_training) or on_main(accelerator, (folder.path / "results.json").exists):
        # A run's own files stay as they are, and an --overwrite in its command was meant for the training.
        settings = replace(settings, output_dir=str(folder.path / "predict"), overwrite=False)
        folder = RunFolder(accelerator, settings)
    folder.check()
    path = folder.path / LINES
    output = Output(folder.path, LINES)

    def append(lines: Iterator[dict[str, Any]]) -> None:
        with (output.draft / LINES).open("a", encoding="utf-8") as file:
            file.writelines(atomic.strict_json(line) + "\n" for line in lines)

    def finish(draft: Path) -> None:
        (draft / LINES).touch()
        if settings.predict_format == "csv":
            _write_csv(draft / LINES, draft / TABLE)

    with _predicting(accelerator, model, sets, objective, settings) as chunks, folder.locked(create=True):
        on_main(accelerator, folder.open)
        on_main(accelerator, output.start)
        for chunk in chunks:
            on_main(accelerator, partial(append, starmap(_line, chunk)))
        on_main(accelerator, lambda: output.publish(finish, source=[*settings.predict, "earlier"][0], is_started=True))
    say(f"Wrote {total:,} predictions to {path}" + (f" and {TABLE}" if settings.predict_format == "csv" else ""))
    return {"path": str(path), "records": total}


@contextmanager
def _predicting(
    accelerator: Accelerator, model: nn.Module, sets: dict[str, Any], objective: Objective, settings: FinetuneSettings
) -> Iterator[Iterator[Chunk]]:
    """Make the model ready, and give the chunks, each of which is predicted as it is taken."""
    place(accelerator, model, settings)
    first = [example["input"] for examples in sets.values() for example in islice(examples, 64)]
    check_predictions(accelerator, model, objective, settings, [given for given in first if given is not None])
    size = settings.micro_batch_size or settings.batch_size

    def chunks() -> Iterator[Chunk]:
        for name, examples in sets.items():
            rest = iter(examples)
            while chunk := list(islice(rest, max(EVALUATION_CHUNK, size * 64))):
                inputs = [example["input"] for example in chunk]
                found = _predict_chunk(accelerator, model, objective, settings, inputs, size)
                progress.advance(len(chunk))
                yield zip(repeat(name), chunk, found)

    with (
        closing(ProgressBar("predicting", "record", sum(map(len, sets.values())))) as progress,
        deterministic_kernels(settings.deterministic),
        gathered(model),
        evaluation_mode(model),
        torch.no_grad(),
        accelerator.autocast(),
    ):
        yield chunks()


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
