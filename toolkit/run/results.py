"""The end of a run: going back to the best weights, and the final scores."""

from typing import Any

from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.checkpoint.folder import Checkpoint
from toolkit.distributed.ranks import on_all, on_main
from toolkit.reporting.metrics_log import format_scores
from toolkit.run.evaluator import Evaluator
from toolkit.run.folder import RunFolder
from toolkit.run.objective import Objective
from toolkit.run.position import Position
from toolkit.run.saver import Saver
from toolkit.run.validation import Evaluation

# The settings that say how to score, as opposed to what to train.
SCORING = ("final_eval_limit", "metric", "max_new_tokens", "num_beams")
SKIPS = {
    "non-finite": "The loss or its gradient was NaN or infinite. Check the data, or try --precision fp32.",
    "no targets": "The batches had nothing to predict. Check the examples' labels.",
    "overflow": "The gradients overflowed in fp16. Give more --steps, or another --precision.",
}


def conclude(folder: RunFolder, evaluator: Evaluator, saver: Saver) -> dict[str, Any]:
    """Returns the results. Those of a run that had finished before stay, unless they were measured another way."""
    accelerator = folder.accelerator
    position = evaluator.position
    _require_an_update(position, evaluator.prepared.objective)
    stopped_early = position.step < position.total_steps
    if stopped_early:
        say(f"Stopped early at step {position.step}: no new best in {position.best.evaluations_since} evaluations.")
    step = position.step
    best = best_checkpoint(folder, position)
    if best is not None:
        on_all(accelerator, lambda: saver.state.load_weights(best.path, only={"model", "average"}))
        step = best.step
        say(f"Going back to the best weights, of step {step}")
    evaluator.average.adopt()

    pattern = getattr(position.settings, "answer_pattern", None)
    scoring = fingerprint([getattr(position.settings, name, None) for name in SCORING] + [pattern] * bool(pattern))
    # With no sets, the run had finished before, and its loop never got to name the data.
    earlier = on_main(accelerator, lambda: folder.earlier_results(step, scoring if evaluator.sets else None))
    if earlier and not evaluator.has_new_basis:
        say(f"Final  {format_scores({name: value for name, value in earlier.items() if name.startswith('eval_')})}")
        note(
            "the run had finished, so its results stay as they are. To train anew, as with another loss, add "
            "--overwrite or use another --output-dir. To score again, delete results.json."
        )
        return earlier

    skipped = position.record.skipped
    results = _final_scores(folder, evaluator) | {
        "step": step,
        "steps_trained": position.step,
        "best_step": position.best.step,
        "stopped_early": stopped_early,
        "skipped_steps": sum(skipped.values()),
    }
    if skipped:
        note("steps skipped: " + ", ".join(f"{count} ({why})" for why, count in skipped.items()) + ".")
    events = saver.feed.stream_events()
    if events:
        results["stream_events"] = events
    on_main(accelerator, lambda: folder.write_results(results, scoring))
    return results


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


def _final_scores(folder: RunFolder, evaluator: Evaluator) -> dict[str, Any]:
    if not evaluator.sets:
        return {}
    final = evaluator.final()
    say(f"Final  {format_scores(final.scores)}")
    return write_evaluation(folder, final, evaluator.prepared.objective, evaluator.sets)


def write_evaluation(
    folder: RunFolder, final: Evaluation, objective: Objective, sets: dict[str, Any]
) -> dict[str, Any]:
    """Write its predictions, and return its entries for `results.json`."""
    on_main(folder.accelerator, lambda: folder.write_predictions(final.lines(objective, sets)))
    return final.scores | on_main(folder.accelerator, lambda: final.details(objective))


def best_checkpoint(folder: RunFolder, position: Position) -> Checkpoint | None:
    """The checkpoint, verified, to go back to if the run ended here. None if it would keep its weights."""
    if not position.exports_best or position.best.step in (None, position.step):
        return None
    path = folder.path / "checkpoints" / f"step-{position.best.step}"
    way_out = "Put the best checkpoint back, or run again with --export last."

    def read() -> Checkpoint:
        if not (path / "manifest.json").exists():
            raise ToolkitError(f"{path} is missing, and held the weights to export. {way_out}")
        return Checkpoint.read(path)

    checkpoint = on_main(folder.accelerator, read)
    checkpoint.verify(folder.accelerator, way_out)
    return checkpoint
