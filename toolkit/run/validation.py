"""Scoring named evaluation sets."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any

from accelerate import Accelerator
from torch import nn

from toolkit.base.errors import ToolkitError
from toolkit.base.progress_bar import ProgressBar
from toolkit.data.order import spread
from toolkit.data.packing import MaskedRows
from toolkit.distributed.ranks import on_main
from toolkit.evaluation import gather_totals
from toolkit.loss import Loss, LossFunction, Scores, Totals
from toolkit.run.batches import Batcher, explained, require_examples, scored_chunks
from toolkit.run.objective import Objective
from toolkit.run.whole_batch import WholeBatch
from toolkit.settings.run import Settings
from toolkit.window import Window

ACCURACIES = ("accuracy", "exact_match", "reward_accuracy", "reward_exact_match")


def by_name(given: Any) -> dict[str, Any]:
    """One item, or a dict of them by name, as a dict. A lone item's name is ""."""
    if given is None:
        return {}
    return dict(given) if isinstance(given, Mapping) else {"": given}


def named_sets(data: Any) -> dict[str, Any]:
    sets = by_name(data)
    for name, examples in sets.items():
        require_examples(examples, f"evaluation set {name!r}" if name else "evaluation data")
    return sets


@dataclass
class Evaluation:
    """`scores` has `eval_<metric>` over all the sets' examples together, and `eval_<name>_<metric>` for each named
    set. `predictions` has each set's, in its order, or None. `limit` is the most examples scored of each."""

    scores: dict[str, float]
    predictions: dict[str, Any]
    limit: int | None

    def details(self, objective: Objective) -> dict[str, Any]:
        pooled = reduce(_join, self.predictions.values(), None)
        return {} if pooled is None else objective.details(pooled)

    def lines(self, objective: Objective, sets: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The lines of `predictions.jsonl`, for an evaluation of `sets`."""
        for name, predictions in self.predictions.items():
            chunks = [] if predictions is None else scored_chunks(sets[name], objective, self.limit)
            for number, place in enumerate(sorted(chain(*chunks))):
                if isinstance(predictions, dict):
                    prediction = {key: column[number] for key, column in predictions.items()}
                else:
                    prediction = predictions[number]
                example = sets[name][place]
                line = objective.describe(example, prediction)
                if line is None:
                    break
                own = example if isinstance(example, Mapping) else {}
                origin = {"index": own.get("index", place)} | ({"id": own["id"]} if "id" in own else {})
                yield ({"set": name} if name else {}) | origin | line


def score_sets(
    accelerator: Accelerator, module: nn.Module, batcher: Batcher, sets: dict[str, Any], limit: int | None
) -> Evaluation:
    pooled = Totals()
    predictions = {}
    scores = {}
    for name, data in sets.items():
        totals, predictions[name] = score_set(accelerator, module, batcher, data, limit)
        if name:
            scores[f"eval_{name}"] = totals.scores(predictions[name]), [data]
        pooled.merge(totals.pairs)
    scores = {"eval": (pooled.scores(reduce(_join, predictions.values(), None)), list(sets.values()))} | scores

    def measure() -> dict[str, float]:  # on one process, so that all agree even where a metric draws at random
        return {
            f"{prefix}_{name}": value
            for prefix, (part, members) in scores.items()
            for name, value in _with_dropped(_values(part, batcher.objective), members, limit).items()
        }

    return Evaluation(on_main(accelerator, measure), predictions, limit)


def score_set(
    accelerator: Accelerator, module: nn.Module, batcher: Batcher, data: Any, limit: int | None = None
) -> tuple[Totals, Any]:
    total = min(len(data), limit or len(data))
    with closing(ProgressBar("scoring", "example", total, brief=True)) as progress, explained("in an evaluation"):

        def loss_fn_for(window: Window) -> LossFunction:
            whole_batch = WholeBatch(accelerator, window, batch_size=batcher.batch_size)

            def counted(module: nn.Module, batch: Any) -> Loss:
                loss = whole_batch(module, batch)
                progress.advance(min(batcher.micro_batch_size * batcher.processes, total - progress.done))
                return loss

            return counted

        return gather_totals(accelerator, module, batcher.evaluation(data, limit), loss_fn_for)


def _values(scores: Scores, objective: Objective) -> dict[str, float]:
    metrics = {name: value if type(value) is int else float(value) for name, value in objective.metrics(scores).items()}
    count = int(scores.count) if scores.count.is_integer() else scores.count
    return {"loss": scores.loss, **metrics, **scores.terms, "examples": scores.examples, "count": count}


def _with_dropped(values: dict[str, float], sets: list[Any], limit: int | None) -> dict[str, float]:
    """Add the number of rows that were dropped from `sets`, and count those rows as wrong in each accuracy.

    A set that is scored in part, under `limit`, is charged the same share of its dropped rows.
    """
    known = [data for data in sets if type(data).__module__.startswith("toolkit.") and hasattr(data, "dropped")]
    if not known:
        return values
    missed = sum(data.dropped * len(spread(len(data), limit)) / len(data) for data in known)
    # A masked model's accuracy is over tokens, of which the empty documents that it drops have none.
    names = [] if isinstance(known[0], MaskedRows) else [name for name in ACCURACIES if name in values]
    share = values["examples"] / (values["examples"] + missed)
    return values | {name: values[name] * share for name in names} | {"dropped": sum(data.dropped for data in known)}


def _join(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    return {name: first[name] + second[name] for name in first} if isinstance(first, dict) else first + second


def best_metric_of(scores: dict[str, float], settings: Settings) -> float:
    for name in (settings.best_metric, f"eval_{settings.best_metric}"):
        if name in scores:
            return scores[name]
    raise ToolkitError(f"--best-metric {settings.best_metric} is not among the scores: {', '.join(scores)}.")
