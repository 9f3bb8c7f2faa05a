"""A run's evaluations: its validation data, its best step, and its final results."""

from collections.abc import Mapping
from typing import Any

from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.checkpoint.folder import Checkpoint
from toolkit.checkpoint.state import State
from toolkit.distributed.ranks import on_all, on_main
from toolkit.reporting.metrics_log import format_scores
from toolkit.reporting.reporter import Reporter
from toolkit.run.average import Average
from toolkit.run.feed import Feed
from toolkit.run.folder import RunFolder
from toolkit.run.identity import agreed_fingerprint, data_fingerprint, weights_fingerprint
from toolkit.run.objective import Objective
from toolkit.run.position import Best, Position
from toolkit.run.prepared import Prepared
from toolkit.run.process_settings import deterministic_kernels
from toolkit.run.validation import Evaluation, best_metric_of, named_sets, score_sets
from toolkit.settings.direction import direction_key, is_direction_known, is_higher_better
from toolkit.settings.run import Settings

# The settings that say how to score, as opposed to what to train.
SCORING = ("final_eval_limit", "metric", "max_new_tokens", "num_beams")
SKIPS = {
    "non-finite": "The loss or its gradient was NaN or infinite. Check the data, or try --precision fp32.",
    "no targets": "The batches had nothing to predict. Check the examples' labels.",
    "overflow": "The gradients overflowed in fp16. Give more --steps, or another --precision.",
}


class Evaluator:
    """`sets` are the validation data, which decide the best step and early stopping. There may be none yet."""

    def __init__(self, prepared: Prepared, feed: Feed, average: Average, reporter: Reporter, folder: RunFolder) -> None:
        self.folder = folder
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
        self._best_checkpoint()  # miss it now, not after the training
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

    def conclude(self, state: State, stream_events: dict[str, Any]) -> dict[str, Any]:
        """Go back to any best weights, and return the results.

        Those of a run that had finished before stay, unless they were measured another way.
        """
        accelerator, folder = self.accelerator, self.folder
        position = self.position
        _require_an_update(position, self.prepared.objective)
        stopped_early = position.step < position.total_steps
        if stopped_early:
            say(f"Stopped early at step {position.step}: no new best in {position.best.evaluations_since} evaluations.")
        step = position.step
        best = self._best_checkpoint()
        if best is not None:
            on_all(accelerator, lambda: state.load_weights(best.path, only={"model", "average"}))
            step = best.step
            say(f"Going back to the best weights, of step {step}")
        self.average.adopt()

        pattern = getattr(position.settings, "answer_pattern", None)
        scoring = fingerprint([getattr(position.settings, name, None) for name in SCORING] + [pattern] * bool(pattern))
        # With no sets, the run had finished before, and its loop never got to name the data.
        earlier = on_main(accelerator, lambda: folder.earlier_results(step, scoring if self.sets else None))
        if earlier and not self.has_new_basis:
            say(f"Final  {format_scores({name: value for name, value in earlier.items() if name.startswith('eval_')})}")
            note(
                "the run had finished, so its results stay as they are. To train anew, as with another loss, add "
                "--overwrite or use another --output-dir. To score again, delete results.json."
            )
            return earlier

        skipped = position.record.skipped
        results = self._final_scores() | {
            "step": step,
            "steps_trained": position.step,
            "best_step": position.best.step,
            "stopped_early": stopped_early,
            "skipped_steps": sum(skipped.values()),
        }
        if skipped:
            note("steps skipped: " + ", ".join(f"{count} ({why})" for why, count in skipped.items()) + ".")
        if stream_events:
            results["stream_events"] = stream_events
        on_main(accelerator, lambda: folder.write_results(results, scoring))
        return results

    def _best_checkpoint(self) -> Checkpoint | None:
        """The checkpoint, verified, to go back to if the run ended here. None if it would keep its weights."""
        position = self.position
        if not position.exports_best or position.best.step in (None, position.step):
            return None
        path = self.folder.path / "checkpoints" / f"step-{position.best.step}"
        way_out = "Put the best checkpoint back, or run again with --export last."

        def read() -> Checkpoint:
            if not (path / "manifest.json").exists():
                raise ToolkitError(f"{path} is missing, and held the weights to export. {way_out}")
            return Checkpoint.read(path)

        checkpoint = on_main(self.accelerator, read)
        checkpoint.verify(self.accelerator, way_out)
        return checkpoint

    def _final_scores(self) -> dict[str, Any]:
        """Score every example. The last step's evaluation is used again if it had the same weights and examples."""
        if not self.sets:
            return {}
        is_known = self._final is not None and self._final[0] == self._weights()
        final = self._final[1] if self._final and is_known else self._score(self.sets, self.settings.final_eval_limit)
        say(f"Final  {format_scores(final.scores)}")
        return write_evaluation(self.folder, final, self.prepared.objective, self.sets)

    def _score(self, sets: dict[str, Any], limit: int | None) -> Evaluation:
        with self.reporter.paused(), deterministic_kernels(self.settings.deterministic), self.average.in_model():
            return score_sets(self.accelerator, self.prepared.wrapped, self.batcher, sets, limit)

    def _weights(self) -> str:
        with self.average.in_model():
            return weights_fingerprint(self.accelerator, self.prepared.model)


def _require_an_update(position: Position, objective: Objective) -> None:
    record = position.record
    if not record.idle_steps:
        return
    causes = [f"{count:,} were skipped ({why}). {SKIPS[why]}" for why, count in record.skipped.items()]
    without_gradient = record.idle_steps - sum(record.skipped.values())
    if without_gradient > 0:
        causes.append(f"{without_gradient:,} had a gradient of zero. {objective.no_gradient_hint}".strip())
    raise ToolkitError(
        f"None of the {record.idle_steps:,} steps trained the model, so there is nothing to export. {' '.join(causes)}"
    )


def write_evaluation(
    folder: RunFolder, final: Evaluation, objective: Objective, sets: dict[str, Any]
) -> dict[str, Any]:
    """Write its predictions, and return its entries for `results.json`."""
    on_main(folder.accelerator, lambda: folder.write_predictions(final.lines(objective, sets)))
    return final.scores | on_main(folder.accelerator, lambda: final.details(objective))
