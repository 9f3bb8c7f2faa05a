"""Putting a run's parts together. Everything is checked before its folder changes."""

from collections.abc import Mapping
from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.wrappers import all_modules
from toolkit.checkpoint.saved_settings import describe_in_export
from toolkit.data.mixture import is_streamed, parts_of, sample_of
from toolkit.distributed.ranks import on_main
from toolkit.models.flops import Flops
from toolkit.reporting.journal import data_events
from toolkit.reporting.reporter import Reporter
from toolkit.reporting.summary import announce
from toolkit.run import hub, identity
from toolkit.run.average import Average
from toolkit.run.batches import Batcher, choose_micro_batch_size, require_examples, typical_length
from toolkit.run.compiling import should_compile
from toolkit.run.evaluator import Evaluator
from toolkit.run.export import rehearse_export
from toolkit.run.feed import Feed
from toolkit.run.folder import RunFolder
from toolkit.run.independence import check_independence, evaluation_needs_augment
from toolkit.run.inputs import weights_key
from toolkit.run.loop import Loop
from toolkit.run.objective import Objective
from toolkit.run.optimizers import Optimizers
from toolkit.run.passes import Passes
from toolkit.run.position import find_position
from toolkit.run.preemption import Preemption
from toolkit.run.prepared import prepare
from toolkit.run.results import best_checkpoint
from toolkit.run.saver import Saver, collect_state
from toolkit.run.schedule import warmup_steps
from toolkit.run.step import Step
from toolkit.run.validation import named_sets
from toolkit.settings.finetuning import FinetuneSettings
from toolkit.settings.recipe import RecipeSettings
from toolkit.settings.run import Settings


def set_up(
    accelerator: Accelerator,
    settings: Settings,
    model: nn.Module,
    objective: Objective,
    *,
    train: Any,
    valid: Any,
    tokenizer: Any,
    given_optimizers: dict[str, Optimizer],
    schedulers: dict[str, Any],
    averaged: AveragedModel | None,
    extra_state: Mapping[str, Any],
    reuse: int,
) -> Loop:
    """The loop, at the step from which it is to go on. What the settings leave open is filled in."""
    _check_data(settings, train, valid, reuse)
    on_main(accelerator, lambda: hub.require_upload(settings))
    folder = RunFolder(accelerator, settings, getattr(model, "name_or_path", ""))
    newest = folder.find_newest()
    on_main(accelerator, lambda: rehearse_export(model, tokenizer, settings))
    sample = sample_of(train)

    prepared = prepare(accelerator, model, objective, settings, sample, given_optimizers.values(), extra_state.values())
    prepared.loss_module.ensure_training(all_modules(prepared.loss_module))
    check_independence(prepared, sample)
    if settings.micro_batch_size is None:
        settings.micro_batch_size = choose_micro_batch_size(prepared, sample, newest)
    optimizers = Optimizers(prepared, given_optimizers, schedulers)
    average = Average(prepared, averaged)
    state = collect_state(prepared, optimizers, average, extra_state)

    data = identity.agreed_fingerprint(accelerator, train, "training data")
    command = identity.describe_run(settings, model, data, tokenizer, optimizers.peak_rates())
    command["options"] = optimizers.options()
    command["weights"] = on_main(accelerator, lambda: weights_key(settings))
    position = find_position(accelerator, settings, command, newest, len(sample), reuse)
    if isinstance(settings, RecipeSettings) and not isinstance(settings, FinetuneSettings) and tokenizer is not None:
        describe_in_export(tokenizer, settings)  # `Pretrained` has done that for fine-tuning
    feed = Feed(Batcher.create(prepared), train, position)
    feed.batcher.augments_evaluation = evaluation_needs_augment(prepared, sample)

    length = typical_length(sample, objective)
    flops = Flops.of(model, length)
    tokens_left = (position.total_steps - position.step) * settings.batch_size * length
    settings.compile = should_compile(prepared, position, flops(tokens_left, tokens_left))
    reporter = Reporter(accelerator, settings, folder.path, position.total_steps, flops)
    passes = Passes(prepared, feed, reporter)
    passes.compile()  # before loading, so that it sees the same model at every launch
    position.load(accelerator, state, optimizers)

    evaluator = Evaluator(prepared, feed, average, reporter)
    if valid is not None:
        evaluator.set_validation_data(valid)
        evaluator.check()
        best_checkpoint(folder, position)  # miss it now, not after the training

    step = Step(prepared, position, passes, optimizers, average, reporter, Preemption(settings))
    loop = Loop(folder, step, evaluator, Saver(folder, feed, state, tokenizer, reporter))
    _open(loop, length)
    return loop


def _check_data(settings: Settings, train: Any, valid: Any, reuse: int) -> None:
    require_examples(sample_of(train), "training data")
    if is_streamed(train) and not settings.steps:
        raise ToolkitError("A stream's length is not known, and the schedule needs one. Give --steps.")
    if is_streamed(train) and "epoch" in (settings.eval_every, settings.save_every):
        raise ToolkitError("A stream's length is not known. Give --eval-every and --save-every in steps.")
    if reuse < 1 or (reuse > 1 and is_streamed(train)):
        raise ToolkitError(f"reuse must be at least 1, and 1 for a stream, not {reuse}.")
    if is_streamed(train) and settings.workers:
        note("--workers is not used for a stream, which a thread reads ahead.")
    if not named_sets(valid) and (settings.patience or settings.export == "best"):
        raise ToolkitError("--patience and --export best need evaluation data. Pass valid= to the Run.")


def _open(loop: Loop, length: float) -> None:
    """Claim the folder, and say what is about to run. `length` is that of a typical example."""
    accelerator = loop.accelerator
    settings = loop.settings
    position = loop.position
    feed = loop.step.passes.feed
    total = position.total_steps
    warmup = warmup_steps(settings, total)
    if loop.step.optimizers.follow_the_settings and warmup > total:
        note(f"--warmup is {warmup:,} steps and the run {total:,}, so the rate never reaches its peak.")
    with loop.folder.locked(create=True):
        on_main(accelerator, lambda: loop.folder.open(is_trained=position.finished))
        model = loop.step.prepared.model
        optimizers = [item.optimizer for item in loop.step.optimizers.all]
        data_from = position.record.data_from
        lines = announce(accelerator, settings, model, optimizers, feed.data, length, total, data_from, position.reuse)
        events = data_events(training=parts_of(feed.data), evaluation=loop.evaluator.sets.values())
        events |= feed.stream_events()
        last_logged = position.step if position.resumes else -1
        on_main(accelerator, lambda: loop.reporter.open(last_logged, {} if position.finished else lines, events))
    position.announce()
    if loop.step.optimizers.follow_the_settings:
        position.note_changed_rate()
