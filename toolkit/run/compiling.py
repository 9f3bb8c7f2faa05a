"""Whether a run compiles its model, and the batches that it is compiled on."""

from dataclasses import replace

from toolkit.base.console import note
from toolkit.base.errors import is_out_of_memory
from toolkit.data.mixture import sample_of
from toolkit.data.order import spread
from toolkit.distributed.ranks import on_all
from toolkit.loaders import fetch
from toolkit.models.compile import Compiled, is_worth_compiling
from toolkit.models.placement import processes_planned_for
from toolkit.run.batches import Feed, explained
from toolkit.run.objective import is_built_in
from toolkit.run.prepare import Prepared, kernel_options
from toolkit.run.resume import Start

TRIAL_BATCHES = 6  # several, since a model may take another path where a batch needs no mask


def should_compile(prepared: Prepared, start: Start, flops: float) -> bool:
    """Follow the settings, or else the run that is resumed. Otherwise compile if a run of `flops` will repay it."""
    accelerator = prepared.accelerator
    chosen = prepared.settings.compile
    if not prepared.settings.fast_paths:
        if chosen:
            note("--no-fast-paths turns --compile off too.")
        return False
    if chosen is None and start.checkpoint and start.resumes:
        chosen = start.checkpoint.info["command"]["free"].get("compile")
    if chosen is not None:
        return chosen
    if not is_built_in(prepared.objective):
        return False  # it may need what compiled code cannot do, such as a second derivative
    share = flops / processes_planned_for(accelerator, prepared.settings)
    return is_worth_compiling(prepared.model, accelerator.device, share)


def compile_for(prepared: Prepared, compiled: Compiled, feed: Feed) -> bool:
    """Compile for micro-batches of the present size. Return False on every process if one ran out of memory."""
    accelerator = prepared.accelerator
    settings = prepared.settings
    sample = sample_of(feed.data)
    size = min(feed.batcher.micro_batch_size, settings.batch_size)
    batcher = replace(feed.batcher, rank=0, processes=1, pass_cost=None)
    places = list(spread(len(sample), TRIAL_BATCHES * size))
    count = max(1, len(places) // size)

    def attempt() -> bool:
        lengths = [batcher.objective.length(example) for example in fetch(sample, places)]
        try:
            with compiled.building(lengths), prepared.fast_paths.in_training():
                compiled.try_loss(accelerator, tokens=max(2, size * max(lengths)))
                for number in range(count):
                    chosen = feed.groups[number % len(feed.groups)] if feed.groups else places[number::count][:size]
                    for batch in batcher.window(sample, chosen, seed=0):
                        prepared.trial_pass(batch)
        except (RuntimeError, MemoryError) as error:
            if settings.shard or not is_out_of_memory(error):
                raise
            return False
        return True

    with prepared.trial(), kernel_options(accelerator.device, settings), explained("on a trial batch"):
        fits = all(on_all(accelerator, attempt))
    if fits:
        settings.compile = compiled.agree(accelerator)
    return fits
