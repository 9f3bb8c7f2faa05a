"""A run's evaluations: its validation data, and which step was best."""

from collections.abc import Mapping
from typing import Any

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.checkpoint.best import Best
from toolkit.reporting.reporter import Reporter
from toolkit.run.average import Average
from toolkit.run.feed import Feed
from toolkit.run.identity import agreed_fingerprint, data_fingerprint, weights_fingerprint
from toolkit.run.prepared import Prepared
from toolkit.run.process_settings import deterministic_kernels
from toolkit.run.validation import Evaluation, best_metric_of, named_sets, score_sets
from toolkit.settings.direction import direction_key, is_direction_known, is_higher_better
from toolkit.settings.run import Settings


class Evaluator:
    """`sets` are the validation data, which decide the best step and early stopping. There may be none yet."""

    def __init__(self, prepared: Prepared, feed: Feed, average: Average, reporter: Reporter) -> None:
        self.prepared = prepared
        self.accelerator = prepared.accelerator
        self.settings = prepared.settings
        self.position = feed.position
        self.batcher = feed.batcher
        self.average = average
        self.reporter = reporter
        self.sets: dict[str, Any] = {}
        self.has_new_basis = False  # whether the data, limit or metric is another than the checkpoint's
        self._fingerprints: dict[str, str] = {}
        self._final: tuple[str, Evaluation] | None = None  # weights that need no final scoring, and their scores
        self._told_of_unnamed = False

    def set_validation_data(self, data: Any) -> None:
        settings = self.settings
        position = self.position
        self.sets = named_sets(data)
        for name, examples in self.sets.items():
            self._fingerprints[name] = agreed_fingerprint(self.accelerator, examples, "evaluation data")
        measured = list(self._fingerprints.values())
        direction = direction_key(settings.best_metric, settings.higher_is_better)
        basis = fingerprint(measured, settings.eval_limit, settings.best_metric, direction)
        if position.best.basis != basis:
            if position.best.step is not None:
                note("the evaluation data, limit or metric has changed, so the search for the best starts afresh.")
                position.record.pinned.append(position.best.step)
            position.best = Best(basis)
            self.has_new_basis = True

    def check(self) -> None:
        """Before training, find what would go wrong hours in, or in silence."""
        settings = self.settings
        if self.sets and settings.best_metric != Settings.best_metric:
            with self.prepared.trial():
                best_metric_of(self._score(self.sets, limit=64).scores, settings)
            is_unknown = settings.higher_is_better is None and not is_direction_known(settings.best_metric)
            if is_unknown and not self.position.resumes:
                raise ToolkitError(
                    f"Its name does not tell whether a higher {settings.best_metric} is better. Add "
                    "--higher-is-better or --no-higher-is-better."
                )
        total = self.position.total_steps
        before_the_end = (total - 1) // self.position.steps_in(settings.eval_every) if settings.eval_every else 0
        if settings.patience and before_the_end <= settings.patience:
            note(
                f"--patience {settings.patience} cannot stop this run: with --eval-every {settings.eval_every}, it has "
                f"{before_the_end} evaluations before the last of its {total:,} steps. Evaluate more often."
            )

    def is_validation_data(self, data: Any) -> bool:
        """Whether it is that, or equal to it. One rank alone may ask."""
        sets = named_sets(data)

        def same(name: str) -> bool:
            given = sets[name]
            mine = self.sets[name]
            return given is mine or (len(given) == len(mine) and data_fingerprint(given) == self._fingerprints[name])

        return sets.keys() == self.sets.keys() and all(map(same, sets))

    def score(self, sets: dict[str, Any]) -> Evaluation:
        """Mid-run, on at most `eval_limit` examples of each set."""
        return self._score(sets, None if self.position.results else self.settings.eval_limit)

    def score_other(self, data: Any) -> dict[str, float]:
        """Score data other than the validation data, and log it if it has a name."""
        step = self.position.step
        scores = self.score(named_sets(data)).scores
        if isinstance(data, Mapping):
            named = tuple(f"eval_{name}_" for name in data)
            self.reporter.evaluation(step, {key: value for key, value in scores.items() if key.startswith(named)})
        elif not self._told_of_unnamed:
            self._told_of_unnamed = True
            note('run.evaluate scored other data than the run\'s own, and did not log it. Name it: {"test": data}.')
        return scores

    def score_and_track_best(self) -> dict[str, float]:
        """The evaluation that counts for this step: it is logged, and may be a new best."""
        settings = self.settings
        position = self.position
        evaluation = self.score(self.sets)
        higher = is_higher_better(settings.best_metric, settings.higher_is_better)
        position.best.observe(position.step, best_metric_of(evaluation.scores, settings), higher)
        self.reporter.evaluation(position.step, evaluation.scores)
        most = max(map(len, self.sets.values()))
        if position.finished and min(most, settings.eval_limit or most) == min(most, settings.final_eval_limit or most):
            self._final = (self._weights(), evaluation)
        return evaluation.scores

    def final(self) -> Evaluation:
        """In full. The last step's is used again, if that was of the same weights and examples."""
        if self._final is not None and self._final[0] == self._weights():
            return self._final[1]
        return self._score(self.sets, self.settings.final_eval_limit)

    def _score(self, sets: dict[str, Any], limit: int | None) -> Evaluation:
        with self.reporter.paused(), deterministic_kernels(self.settings.deterministic), self.average.in_model():
            return score_sets(self.accelerator, self.prepared.wrapped, self.batcher, sets, limit)

    def _weights(self) -> str:
        with self.average.in_model():
            return weights_fingerprint(self.accelerator, self.prepared.model)
