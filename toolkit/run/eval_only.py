"""Scoring a model without training it."""

from dataclasses import replace
from typing import Any

from accelerate import Accelerator
from torch import nn

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.distributed.ranks import on_main
from toolkit.loss import LossFunction
from toolkit.reporting.metrics_log import format_scores
from toolkit.reporting.reporter import show_samples, write_report
from toolkit.reporting.saved_run import Journal, data_events
from toolkit.reporting.summary import describe_model
from toolkit.run.batches import Batcher, automatic_micro_batch_size, typical_length
from toolkit.run.evaluator import write_evaluation
from toolkit.run.folder import RunFolder
from toolkit.run.objective import Objective, as_objective
from toolkit.run.prepared import accelerator_for, prepare
from toolkit.run.probes import check_independence, evaluation_needs_augment
from toolkit.run.process_settings import deterministic_kernels
from toolkit.run.validation import named_sets, score_sets
from toolkit.settings.run import Settings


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
    if on_main(accelerator, folder.holds_training):  # whose own results stay as they are
        settings = replace(settings, output_dir=str(folder.path / "eval"), overwrite=False)
        folder = RunFolder(accelerator, settings)
    first = next(iter(sets.values()))

    with folder.locked():
        on_main(accelerator, lambda: folder.inspect(settings))
    prepared = prepare(accelerator, model, objective, settings, first)
    check_independence(prepared, first, training=False)
    size = automatic_micro_batch_size(accelerator, model, settings, typical_length(first, objective))
    settings.micro_batch_size = settings.micro_batch_size or size
    batcher = Batcher.create(prepared)
    batcher.augments_evaluation = evaluation_needs_augment(prepared, first)
    with folder.locked(create=True):
        on_main(accelerator, folder.claim)
        on_main(accelerator, folder.open)
        with deterministic_kernels(settings.deterministic):
            evaluation = score_sets(accelerator, prepared.wrapped, batcher, sets, settings.final_eval_limit)
        results = write_evaluation(folder, evaluation, objective, sets)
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
