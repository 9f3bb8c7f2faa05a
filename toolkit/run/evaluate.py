"""Scoring evaluation sets, during a run or with `score_model`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from operator import getitem
from typing import Any

from accelerate import Accelerator
from torch import nn

from toolkit.base import atomic
from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.base.progress_bar import ProgressBar
from toolkit.base.seeds import derive_seed
from toolkit.data.order import evenly_spaced
from toolkit.data.packing import MaskedRows
from toolkit.distributed.ranks import on_main
from toolkit.evaluation import gather_totals
from toolkit.loss import Loss, LossFunction, Scores, Totals
from toolkit.reporting.log import Journal, data_events, format_scores
from toolkit.reporting.reporter import describe_model, write_report
from toolkit.reporting.samples import show_samples, write_thumbnails
from toolkit.run.batches import Batcher, explained, require_examples, whole_groups
from toolkit.run.folder import RunFolder
from toolkit.run.objective import Objective, as_objective
from toolkit.run.prepare import Prepared, accelerator_for, deterministic_kernels, prepare
from toolkit.run.resume import data_fingerprint
from toolkit.run.sizing import create_batcher, generation_size
from toolkit.run.whole_batch import WholeBatch
from toolkit.settings.run import Settings
from toolkit.window import Window

ACCURACIES = ("accuracy", "exact_match", "reward_accuracy", "reward_exact_match")
SCORING_SETTINGS = ("final_eval_limit", "metric", "max_new_tokens", "num_beams")
EVALUATION_CHUNK = 1024  # An evaluation sorts this many examples at a time by length.


def score_model(
    model: nn.Module,
    data: Any,
    objective: Objective | LossFunction,
    settings: Settings,
    *,
    accelerator: Accelerator | None = None,
) -> dict[str, Any]:
    """Evaluate a model on a data set, or a dict of them, without training. Write and return the scores."""
    if getattr(settings, "predict", None):
        raise ToolkitError("This script scores where it should predict. Under --predict, have it call toolkit.predict.")
    settings = replace(settings)
    accelerator = accelerator_for(settings, accelerator)
    objective = as_objective(objective)
    sets = named_sets(data)
    if not sets:
        raise ToolkitError("There is nothing to score. Give --eval-data.")
    folder = RunFolder(accelerator, settings)
    if on_main(accelerator, folder.holds_training):  # The run's own results stay as they are.
        settings = replace(settings, output_dir=str(folder.path / "eval"), overwrite=False)
        folder = RunFolder(accelerator, settings)
    folder.check()

    first = next(iter(sets.values()))
    prepared = prepare(accelerator, model, objective, settings, first, training=False)
    batcher = create_batcher(prepared, first, training=False)
    with folder.locked(create=True):
        on_main(accelerator, folder.claim)
        on_main(accelerator, folder.open)
        results = final_results(prepared, batcher, sets, folder)
        on_main(accelerator, lambda: folder.write_results(results))
        lines = {"Model": describe_model(model), "Data": f"{results['eval_examples']:,} examples"}
        journal = Journal(lines=lines, events=data_events(evaluation=sets.values()))
        if getattr(settings, "samples", 0) and hasattr(objective, "samples"):
            with accelerator.autocast():
                journal.samples["0"] = show_samples(objective.samples(model, first, vars(settings)["samples"]))
        on_main(accelerator, lambda: write_report(folder.path, journal))
    say(f"Wrote the scores to {folder.path / 'results.json'}")
    return results


def by_name(given: Any) -> dict[str, Any]:
    """Return one item, or a dict of items by name, as a dict. A lone item has the name ""."""
    if given is None:
        return {}
    return dict(given) if isinstance(given, Mapping) else {"": given}


def named_sets(data: Any) -> dict[str, Any]:
    sets = by_name(data)
    for name, examples in sets.items():
        require_examples(examples, f"evaluation set {name!r}" if name else "evaluation data")
    return sets


def are_same_sets(first: dict[str, Any], second: dict[str, Any]) -> bool:
    def is_same(name: str) -> bool:
        one, other = first[name], second[name]
        return one is other or (len(one) == len(other) and data_fingerprint(one) == data_fingerprint(other))

    return first.keys() == second.keys() and all(map(is_same, first))


def scoring_digest(settings: Settings) -> str:
    """Return a digest of the settings that say how to score, as opposed to what to train."""
    values = [getattr(settings, name, None) for name in SCORING_SETTINGS]
    pattern = getattr(settings, "answer_pattern", None)
    return fingerprint([*values, pattern] if pattern else values)


def score_sets(
    prepared: Prepared, batcher: Batcher, sets: dict[str, Any], limit: int | None
) -> tuple[dict[str, float], dict[str, Any]]:
    """Return the scores of at most `limit` examples of each set, and each set's predictions in order, or None.

    The scores are `eval_<metric>` over all sets together, and `eval_<name>_<metric>` for each named set.
    """
    accelerator = prepared.accelerator
    settings = prepared.settings
    pooled = Totals()
    predictions = {}
    named = {}
    with deterministic_kernels(settings.deterministic):
        for name, data in sets.items():
            sized = _sized_for_generation(prepared, batcher, data, limit)
            totals, predictions[name] = score_set(
                accelerator, prepared.wrapped, sized, data, limit, settings.batch_size
            )
            pooled.merge(totals.pairs)
            if name:
                named[name] = totals.scores(predictions[name])

        def measure() -> dict[str, float]:
            overall = pooled.scores(reduce(_join, predictions.values(), None))
            scores = _metrics("eval", overall, prepared.objective, list(sets.values()), limit)
            for name, own in named.items():
                scores |= _metrics(f"eval_{name}", own, prepared.objective, [sets[name]], limit)
            return scores

        # One process computes the metrics, so that all agree even where a metric draws at random.
        return on_main(accelerator, measure), predictions


def _sized_for_generation(prepared: Prepared, batcher: Batcher, data: Any, limit: int | None) -> Batcher:
    """If the objective generates, return a batcher that goes by its cache, and not by the memory of training."""
    objective: Any = prepared.objective
    if not getattr(objective, "generates_in_evaluation", False):
        return batcher
    longest = max(objective.length(data[index]) for index in chain(*_chunks(data, objective, limit)))
    tokens = longest + objective.max_new_tokens
    wanted = max(batcher.micro_batch_size, prepared.generated_at_once)
    size = generation_size(
        prepared.accelerator, prepared.model, prepared.settings, wanted, tokens, training=prepared.training
    )
    return replace(batcher, micro_batch_size=size, pass_cost=None)


def score_set(
    accelerator: Accelerator,
    module: nn.Module,
    batcher: Batcher,
    data: Any,
    limit: int | None = None,
    batch_size: int | None = None,
) -> tuple[Totals, Any]:
    """Return the totals and predictions of one set. A loss over the whole batch sees `batch_size` examples at once."""
    total = min(len(data), limit or len(data))
    chunks = list(enumerate(_chunks(data, batcher.objective, limit)))
    windows = batcher.load(partial(_window, batcher, data), chunks)
    with closing(ProgressBar("scoring", "example", total, brief=True)) as progress, explained("in an evaluation"):

        def loss_fn_for(window: Window) -> LossFunction:
            whole_batch = WholeBatch(accelerator, window, batch_size=batch_size)

            def loss_fn(module: nn.Module, batch: Any) -> Loss:
                loss = whole_batch(module, batch)
                progress.advance(min(batcher.micro_batch_size * batcher.processes, total - progress.done))
                return loss

            return loss_fn

        return gather_totals(accelerator, module, windows, loss_fn_for)


def _chunks(data: Any, objective: Objective, limit: int | None) -> list[Sequence[int]]:
    """Return the indices to score, in chunks. A `limit` takes evenly spaced examples, or evenly spaced groups."""
    groups = whole_groups(data, objective)
    if groups is None:
        indices = evenly_spaced(len(data), limit)
        return [indices[start : start + EVALUATION_CHUNK] for start in range(0, len(indices), EVALUATION_CHUNK)]
    group_limit = limit and max(1, limit * len(groups) // len(data))
    chosen = [groups[number] for number in evenly_spaced(len(groups), group_limit)]
    per_chunk = max(1, EVALUATION_CHUNK * len(groups) // len(data))
    return [list(chain(*chosen[start : start + per_chunk])) for start in range(0, len(chosen), per_chunk)]


def _window(batcher: Batcher, data: Any, chunk: tuple[int, Sequence[int]]) -> Window:
    number, indices = chunk  # The seed is fixed, so all evaluations see the same noise.
    return batcher.window(data, indices, derive_seed("evaluation", number), training=False)


def _metrics(prefix: str, scores: Scores, objective: Objective, sets: list[Any], limit: int | None) -> dict[str, float]:
    metrics = {name: value if type(value) is int else float(value) for name, value in objective.metrics(scores).items()}
    count = int(scores.count) if scores.count.is_integer() else scores.count
    # A term whose name begins with an underscore is only an input of `metrics`.
    terms = {name: value for name, value in scores.terms.items() if not name.startswith("_")}
    values = {"loss": scores.loss, **metrics, **terms, "examples": scores.examples, "count": count}

    # Rows that were dropped when the data was prepared count as wrong in an accuracy.
    prepared_sets = [data for data in sets if type(data).__module__.startswith("toolkit.") and hasattr(data, "dropped")]
    if prepared_sets:
        values["dropped"] = sum(data.dropped for data in prepared_sets)
        # A set that is scored in part is charged the same share of its dropped rows.
        missed = sum(data.dropped * len(evenly_spaced(len(data), limit)) / len(data) for data in prepared_sets)
        # A masked model's accuracy is over tokens, and the empty documents that it drops have none.
        if not isinstance(prepared_sets[0], MaskedRows):
            for name in values.keys() & ACCURACIES:
                values[name] *= scores.examples / (scores.examples + missed)
    return {f"{prefix}_{name}": value for name, value in values.items()}


def _join(first: Any, second: Any) -> Any:
    """Concatenate the predictions of two sets. Each is a list, a dict of lists, or None."""
    if first is None or second is None:
        return second if first is None else first
    return {name: first[name] + second[name] for name in first} if isinstance(first, dict) else first + second


def final_results(prepared: Prepared, batcher: Batcher, sets: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """Score the sets, write `predictions.jsonl`, and return the entries for `results.json`."""
    if not sets:
        return {}
    limit = prepared.settings.final_eval_limit
    scores, predictions = score_sets(prepared, batcher, sets, limit)
    say(f"Final  {format_scores(scores)}")

    def write() -> dict[str, Any]:
        lines = list(_prediction_lines(prepared.objective, sets, limit, predictions))
        folder.publish("predictions.jsonl", (text for text, _, _ in lines))
        if images_in := getattr(prepared.objective, "images_in", None):
            examples = [(data, index) for _, data, index in lines]
            write_thumbnails(folder.path, lambda number: images_in(getitem(*examples[number])))
        pooled = reduce(_join, predictions.values(), None)
        return {} if pooled is None else prepared.objective.details(pooled)

    return scores | on_main(folder.accelerator, write)


def _prediction_lines(objective: Objective, sets: dict[str, Any], limit: int | None, by_set: Any) -> Iterator[Any]:
    """Yield each line of `predictions.jsonl` as text, with its set and its example's place in the set."""
    for name, predictions in by_set.items():
        if predictions is None:
            continue
        data = sets[name]
        for number, index in enumerate(sorted(chain(*_chunks(data, objective, limit)))):
            if isinstance(predictions, dict):
                prediction = {key: column[number] for key, column in predictions.items()}
            else:
                prediction = predictions[number]
            example = data[index]
            description = objective.describe(example, prediction)
            if description is None:
                break
            line: dict[str, Any] = {"set": name, "index": index} if name else {"index": index}
            if isinstance(example, Mapping):
                line |= {key: example[key] for key in ("index", "id") if key in example}
            yield atomic.strict_json(line | description), data, index
