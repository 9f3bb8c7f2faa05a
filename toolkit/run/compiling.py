"""Compiling a model's blocks so that no result depends on where the run was resumed.

The compiler fits its kernels to the first shapes that it sees. So everything is compiled before the first step, on
batches that are the same at every launch, and a later batch that fits none of that runs uncompiled.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any, cast

import torch
from accelerate import Accelerator
from torch import nn

from toolkit.base import private
from toolkit.base.console import note, say
from toolkit.base.errors import first_line, is_out_of_memory
from toolkit.data.mixture import sample_of
from toolkit.data.order import evenly_spaced
from toolkit.distributed.ranks import on_all
from toolkit.models.blocks import blocks_of, has_experts, is_compiled, patch_forward
from toolkit.models.lm_loss import FusedLoss
from toolkit.models.placement import processes_planned_for
from toolkit.precision import DTYPES
from toolkit.run.batches import Feed, explained
from toolkit.run.objective import is_built_in
from toolkit.run.prepare import Prepared, kernel_options
from toolkit.run.resume import Start
from toolkit.window import fetch

# Dropout draws as it does uncompiled, and no kernel is chosen by timing it.
OPTIONS: dict[str, Any] = {"options": {"fallback_random": True, "deterministic": True}}
if "isolate_recompiles" in inspect.signature(torch.compile).parameters:  # or earlier runs' kernels count to the limit
    OPTIONS["isolate_recompiles"] = True
WORTH = {"cpu": 5e13, "cuda": 2e16}  # compiling wins back its time if a process has this many FLOPs to do
TRIAL_BATCHES = 6  # several, since a model may take another path where a batch needs no mask


class Compiled:
    """Holds the compiled `forward` of each transformer block, or of the whole model if it has none, and of the loss.

    Blocks of one class share their kernels. The model is changed only inside `in_use`, so evaluation, generation and
    export see the plain one, and hooks on a block, such as FSDP's, stay outside what is compiled.
    """

    def __init__(self, model: nn.Module, fused_loss: FusedLoss | None) -> None:
        self.model = model
        self._fused_loss = fused_loss
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._is_building = False
        self._failure: str | None = None

    @contextmanager
    def building(self, lengths: list[int]) -> Iterator[None]:
        """Compile whatever the model runs inside this context, on examples of these `lengths`. Then call `agree`."""
        say("Compiling the model. --no-compile skips this.")
        compiled = cache(partial(torch.compile, dynamic=len(set(lengths)) > 1, **OPTIONS))
        parts = blocks_of(self.model) or [self.model]
        self._forwards = {}
        self._failure = None
        if is_compiled(self.model) or any("forward" in vars(part) for part in parts):
            self._failure = "it has been compiled or wrapped already."
        else:
            self._forwards = {part: compiled(type(part).forward) for part in parts}
            if self._fused_loss is not None:
                part = self._fused_loss.blockwise.softmax
                self._forwards[part] = compiled(type(part).forward, dynamic=True)  # the number of targets varies
        self._is_building = True
        try:
            with _reproducible(lengths), self.in_use():
                yield
        finally:
            self._is_building = False

    def agree(self, accelerator: Accelerator) -> bool:
        """Return whether every process could compile. If one could not, none uses compiled code."""
        failure = next(filter(None, on_all(accelerator, lambda: self._failure)), None)
        if failure:
            note(f"the run goes on without compiling the model: {failure}")
            self._forwards = {}
        return not failure

    def in_use(self) -> AbstractContextManager[None]:
        return patch_forward({part: partial(self._run, part) for part in self._forwards})

    def _run(self, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_building:
            with torch.compiler.set_stance("eager_on_recompile"):
                return self._forwards[part](part, *args, **kwargs)
        if self._failure is None:
            try:
                return self._forwards[part](part, *args, **kwargs)
            except Exception as error:  # the pass has to go on, since other processes may be gathering weights
                if is_out_of_memory(error):
                    raise
                self._failure = first_line(getattr(error, "inner_exception", error))
        return type(part).forward(part, *args, **kwargs)


@contextmanager
def _reproducible(lengths: list[int]) -> Iterator[None]:
    # The cache on disk would otherwise answer with kernels that were fitted to another run's shapes.
    tag = f"{torch.compiler.config.cache_key_tag}{lengths}{torch.get_num_threads()}"
    tag += f"{torch.backends.cuda.cudnn_sdp_enabled()}"
    with ExitStack() as patches:
        patches.enter_context(cast(Any, torch.compiler.config).patch("cache_key_tag", tag))
        patches.enter_context(private.without_cascade_sums())
        for module, name, value in private.COMPILER_OPTIONS:
            patches.enter_context(import_module(module).patch(name, value))
        yield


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
    model = prepared.model
    device = accelerator.device.type
    if not blocks_of(model) or has_experts(model) or getattr(model, "is_quantized", False) or is_compiled(model):
        return False
    if device == "cpu" and any(isinstance(part, nn.Dropout) and part.p for part in model.modules()):
        return False  # dropout has to draw as it does uncompiled, and such models were no faster
    return flops / processes_planned_for(accelerator, prepared.settings) >= WORTH.get(device, math.inf)


def compile_for(prepared: Prepared, compiled: Compiled, feed: Feed) -> bool:
    """Compile for micro-batches of the present size. Return False on every process if one ran out of memory."""
    accelerator = prepared.accelerator
    settings = prepared.settings
    sample = sample_of(feed.data)
    size = min(feed.batcher.micro_batch_size, settings.batch_size)
    batcher = replace(feed.batcher, rank=0, processes=1, pass_cost=None)
    places = list(evenly_spaced(len(sample), TRIAL_BATCHES * size))
    count = max(1, len(places) // size)

    def attempt() -> bool:
        lengths = [batcher.objective.length(example) for example in fetch(sample, places)]
        try:
            with compiled.building(lengths), prepared.fast_paths.in_training():
                _run_loss(prepared, tokens=max(2, size * max(lengths)))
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


def _run_loss(prepared: Prepared, tokens: int) -> None:
    """Run any fused loss in both directions, since a trial pass goes only forward."""
    loss = prepared.fast_paths.fused_loss
    if loss is None:
        return
    device = prepared.accelerator.device
    hidden = torch.zeros(tokens, 16, device=device, dtype=DTYPES[prepared.settings.precision])
    weight = torch.zeros(loss.layer.out_features, 16, device=device, requires_grad=True)
    with prepared.accelerator.autocast(), torch.enable_grad():
        losses, _ = loss.blockwise(hidden, weight, None, torch.zeros(tokens, dtype=torch.long, device=device))
    losses.backward(torch.ones_like(losses))
