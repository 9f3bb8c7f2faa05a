"""Scoring evaluation sets, during a run or with `score_model`, and keeping track of a run's best score."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from typing import Any

from accelerate import Accelerator
from torch import nn

from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.base.progress_bar import ProgressBar
from toolkit.data.order import spread
from toolkit.data.packing import MaskedRows
from toolkit.distributed.ranks import on_main
from toolkit.evaluation import gather_totals
from toolkit.loss import Loss, LossFunction, Scores, Totals
from toolkit.reporting.log import Journal, data_events, format_scores
from toolkit.reporting.reporter import describe_model, show_samples, write_report
from toolkit.run.batches import Batcher, EvaluationWindows, evaluation_chunks, explained, require_examples
from toolkit.run.folder import RunFolder
from toolkit.run.objective import Objective, as_objective
from toolkit.run.prepare import Prepared, accelerator_for, deterministic_kernels, prepare
from toolkit.run.resume import Best, agreed_fingerprint, data_fingerprint
from toolkit.run.sizing import create_batcher
from toolkit.run.whole_batch import WholeBatch
from toolkit.settings.run import Settings, direction_key, is_direction_known, is_higher_better
from toolkit.window import Window

ACCURACIES = ("accuracy", "exact_match", "reward_accuracy", "reward_exact_match")
SCORING_SETTINGS = ("final_eval_limit", "metric", "max_new_tokens", "num_beams")


def score_model(
    model: nn.Module,
    data: Any,
    objective: Objective | LossFunction,
    settings: Settings,
    *,
    accelerator: Accelerator | None = None,
) -> dict[str, Any]:
    """Score one set, or a dict of them, as a `Run` would at its end, and write `results.json`."""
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
        evaluation = score_sets(prepared, batcher, sets, settings.final_eval_limit)
        results = write_predictions(folder, evaluation, objective)
        on_main(accelerator, lambda: folder.write_results(results))
        lines = {"Model": describe_model(model), "Data": f"{results['eval_examples']:,} examples"}
        journal = Journal(lines=lines, events=data_events(evaluation=sets.values()))
        if getattr(settings, "samples", 0) and hasattr(objective, "samples"):
            with accelerator.autocast():
                journal.samples["0"] = show_samples(objective.samples(model, first, vars(settings)["samples"]))
        on_main(accelerator, lambda: write_report(folder.path, journal))
    say(format_scores(evaluation.scores))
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


@dataclass
class Evaluation:
    """The outcome of scoring at most `limit` examples of each of the `sets`.

    `scores` has `eval_<metric>` over all sets together, and `eval_<name>_<metric>` for each named set. `predictions`
    has each set's predictions in the set's order, or None.
    """

    sets: dict[str, Any]
    limit: int | None
    scores: dict[str, float]
    predictions: dict[str, Any]


def score_sets(prepared: Prepared, batcher: Batcher, sets: dict[str, Any], limit: int | None) -> Evaluation:
    accelerator = prepared.accelerator
    settings = prepared.settings
    pooled = Totals()
    predictions = {}
    named = {}
    with deterministic_kernels(settings.deterministic):
        for name, data in sets.items():
            totals, predictions[name] = score_set(
                accelerator, prepared.wrapped, batcher, data, limit, settings.batch_size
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
        return Evaluation(sets, limit, on_main(accelerator, measure), predictions)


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
    windows = batcher.loader(EvaluationWindows(batcher, data, evaluation_chunks(data, batcher.objective, limit)))
    with closing(ProgressBar("scoring", "example", total, brief=True)) as progress, explained("in an evaluation"):

        def loss_fn_for(window: Window) -> LossFunction:
            whole_batch = WholeBatch(accelerator, window, batch_size=batch_size)

            def loss_fn(module: nn.Module, batch: Any) -> Loss:
                loss = whole_batch(module, batch)
                progress.advance(min(batcher.micro_batch_size * batcher.processes, total - progress.done))
                return loss

            return loss_fn

        return gather_totals(accelerator, module, windows, loss_fn_for)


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
        missed = sum(data.dropped * len(spread(len(data), limit)) / len(data) for data in prepared_sets)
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


def write_predictions(folder: RunFolder, evaluation: Evaluation, objective: Objective) -> dict[str, Any]:
    """Write `predictions.jsonl`, and return the evaluation's entries for `results.json`."""

    def write() -> dict[str, Any]:
        folder.write_predictions(_prediction_lines(evaluation, objective))
        pooled = reduce(_join, evaluation.predictions.values(), None)
        return {} if pooled is None else objective.details(pooled)

    return evaluation.scores | on_main(folder.accelerator, write)


def _prediction_lines(evaluation: Evaluation, objective: Objective) -> Iterator[dict[str, Any]]:
    for name, predictions in evaluation.predictions.items():
        if predictions is None:
            continue
        data = evaluation.sets[name]
        for number, index in enumerate(sorted(chain(*evaluation_chunks(data, objective, evaluation.limit)))):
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
            yield line | description


class Validation:
    """A run's validation data, and its best score so far. `sets` is empty until the run has such data."""

    def __init__(self, accelerator: Accelerator, settings: Settings, best: Best) -> None:
        self.accelerator = accelerator
        self.settings = settings
        self.best = best
        self.sets: dict[str, Any] = {}
        self._fingerprints: dict[str, str] = {}
        self._has_changed = False  # whether the data, limit or metric differs from the checkpoint's

    def set_data(self, data: Any, pinned: list[int]) -> None:
        """Adopt `data`. If earlier scores measured something else, forget them, and add their best step to `pinned`."""
        settings = self.settings
        self.sets = named_sets(data)
        for name, examples in self.sets.items():
            self._fingerprints[name] = agreed_fingerprint(self.accelerator, examples, "evaluation data")
        direction = direction_key(settings.best_metric, settings.higher_is_better)
        basis = fingerprint(list(self._fingerprints.values()), settings.eval_limit, settings.best_metric, direction)
        if self.best.basis != basis:
            if self.best.step is not None:
                note("the evaluation data, limit or metric has changed, so the search for the best starts afresh.")
                pinned.append(self.best.step)
            self.best = Best(basis)
            self._has_changed = True

    def matches(self, data: Any) -> bool:
        """Return whether `data` is the validation data, or has the same content. One process alone may ask."""
        sets = named_sets(data)

        def is_same(name: str) -> bool:
            given, own = sets[name], self.sets[name]
            return given is own or (len(given) == len(own) and data_fingerprint(given) == self._fingerprints[name])

        return sets.keys() == self.sets.keys() and all(map(is_same, sets))

    def check_best_metric(self, scores: dict[str, float], *, resumes: bool) -> None:
        """Refuse a --best-metric that is not among these scores, or whose direction is not known."""
        settings = self.settings
        self._best_metric_of(scores)
        if settings.higher_is_better is None and not is_direction_known(settings.best_metric) and not resumes:
            raise ToolkitError(
                f"The name {settings.best_metric} does not tell whether a higher score is better. Add "
                "--higher-is-better or --no-higher-is-better."
            )

    def observe(self, step: int, scores: dict[str, float]) -> float:
        """Record that step's scores, which may be a new best. Return the score that decides."""
        best = self.best
        score = self._best_metric_of(scores)
        higher = is_higher_better(self.settings.best_metric, self.settings.higher_is_better)
        best.last_evaluated = step
        best.evaluations_since += 1
        if math.isfinite(score) and (best.score is None or (score > best.score if higher else score < best.score)):
            best.step = step
            best.score = score
            best.evaluations_since = 0
        return score

    def _best_metric_of(self, scores: dict[str, float]) -> float:
        metric = self.settings.best_metric
        for name in (metric, f"eval_{metric}"):
            if name in scores:
                return scores[name]
        raise ToolkitError(f"--best-metric {metric} is not among the scores: {', '.join(scores)}.")

    def covers_the_final_examples(self) -> bool:
        """Return whether an evaluation during the run scores the same examples as the final evaluation."""
        most = max(map(len, self.sets.values()))
        return min(most, self.settings.eval_limit or most) == min(most, self.settings.final_eval_limit or most)

    def scoring_digest(self) -> str:
        """Return a digest of the settings that say how to score, as opposed to what to train."""
        values = [getattr(self.settings, name, None) for name in SCORING_SETTINGS]
        pattern = getattr(self.settings, "answer_pattern", None)
        return fingerprint([*values, pattern] if pattern else values)

    def earlier_results(self, folder: RunFolder, step: int) -> dict[str, Any]:
        """Return the results of a run that had finished before, unless they were measured in another way."""
        # With no sets, the loop has not run in this launch, and so has not named its data.
        scoring = self.scoring_digest() if self.sets else None
        results = on_main(self.accelerator, lambda: folder.earlier_results(step, scoring))
        if not results or self._has_changed:
            return {}
        say(f"Final  {format_scores({name: value for name, value in results.items() if name.startswith('eval_')})}")
        note(
            "the run had finished, so its results stay as they are. To train anew, as with another loss, add "
            "--overwrite or use another --output-dir. To score again, delete results.json."
        )
        return results
