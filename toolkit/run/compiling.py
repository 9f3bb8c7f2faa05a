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
from torch import Tensor, nn

from toolkit.base import private
from toolkit.base.console import note, say
from toolkit.base.errors import first_line, is_out_of_memory
from toolkit.data.mixture import sample_of
from toolkit.data.order import spread
from toolkit.distributed.ordered_sum import processes_planned_for
from toolkit.distributed.ranks import on_all
from toolkit.loaders import fetch
from toolkit.models.blocks import blocks_of, has_experts, output_layer
from toolkit.models.fast.head import BlockwiseLoss, FusedLoss
from toolkit.models.patching import forward_replaced, is_compiled
from toolkit.precision import DTYPES, precision_of
from toolkit.run.batches import explained
from toolkit.run.feed import Feed
from toolkit.run.objective import is_built_in
from toolkit.run.position import Position
from toolkit.run.prepared import Prepared
from toolkit.run.process_settings import kernel_options

# Dropout draws as it does uncompiled, and no kernel is chosen by timing it.
OPTIONS: dict[str, Any] = {"options": {"fallback_random": True, "deterministic": True}}
if "isolate_recompiles" in inspect.signature(torch.compile).parameters:  # or earlier runs' kernels count to the limit
    OPTIONS["isolate_recompiles"] = True
WORTH = {"cpu": 5e13, "cuda": 2e16}  # a process's FLOPs, from which compiling is expected to win back its time
TRIAL_BATCHES = 6  # several, since a model may take another path where a batch needs no mask


class Compiled:
    """The compiled forward of each transformer block, or of the whole model if it has none, and of its loss.

    Blocks of one class share their kernels. The model is changed only inside `in_use`, so evaluation, generation and
    export see the plain one, and hooks on a block, such as FSDP's, stay outside what is compiled.
    """

    def __init__(self, model: nn.Module, fused_loss: FusedLoss | None) -> None:
        self.model = model
        self._loss = None if fused_loss is None else fused_loss.blockwise
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._is_building = False
        self._failure: str | None = None

    @contextmanager
    def building(self, lengths: list[int]) -> Iterator[None]:
        """What the model runs inside, on examples of `lengths`, is compiled. Call `agree` afterwards."""
        say("Compiling the model. --no-compile skips this.")
        compiled = cache(partial(_compile, dynamic=len(set(lengths)) > 1))
        parts = blocks_of(self.model) or [self.model]
        self._forwards = {}
        self._failure = None
        if is_compiled(self.model) or any("forward" in vars(part) for part in parts):
            self._failure = "it has been compiled or wrapped already."
        else:
            self._forwards = {part: compiled(type(part).forward) for part in parts}
            if self._loss is not None:  # the number of targets always varies
                self._forwards |= {part: _compile(type(part).forward, dynamic=True) for part in self._loss.children()}
        with ExitStack() as building:
            try:
                building.enter_context(_reproducible(lengths))
            except (AttributeError, ImportError) as error:
                self._failure = f"this version of torch lacks a setting that it needs: {first_line(error)}"
            self._is_building = True
            building.callback(setattr, self, "_is_building", False)
            building.enter_context(self.in_use())
            yield

    def try_loss(self, accelerator: Accelerator, tokens: int) -> None:
        """While building: compile both directions of the loss, and drop that if it does not give the plain results."""
        loss = self._loss
        if loss is None or self._failure:
            return
        draw = torch.Generator().manual_seed(0)
        vocabulary = cast(nn.Linear, output_layer(self.model)).out_features
        hidden = torch.randn(tokens, 16, generator=draw).to(accelerator.device, DTYPES[precision_of(accelerator)])
        weight = torch.randn(vocabulary, 16, generator=draw).to(accelerator.device).requires_grad_()
        targets = torch.randint(vocabulary, (tokens,), generator=draw).to(accelerator.device)

        def results(loss: BlockwiseLoss) -> tuple[Tensor, ...]:
            with accelerator.autocast(), torch.enable_grad():
                losses, _ = loss(hidden, weight, None, targets)
            return losses, *torch.autograd.grad(losses, weight, torch.ones_like(losses))

        rounding = max(1e-4, 2 * torch.finfo(hidden.dtype).eps)
        pairs = zip(results(loss), results(BlockwiseLoss(loss.shaping)), strict=True)
        if not all((found - plain).abs().max() <= rounding * plain.abs().max() for found, plain in pairs):
            note("the loss is not compiled, because a trial gave other results.")
            for part in loss.children():
                self._forwards[part] = type(part).forward

    def agree(self, accelerator: Accelerator) -> bool:
        """Whether every process could compile. If one could not, all do without."""
        failure = next(filter(None, on_all(accelerator, lambda: self._failure)), None)
        if failure:
            note(f"the run goes on without compiling the model: {failure}")
            self._forwards = {}
        return not failure

    def in_use(self) -> AbstractContextManager[None]:
        return forward_replaced({part: partial(self._run, part) for part in self._forwards})

    def _run(self, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_building:
            with torch.compiler.set_stance("eager_on_recompile"):
                return self._forwards[part](part, *args, **kwargs)
        if self._failure is None:
            try:
                return self._forwards[part](part, *args, **kwargs)
            except Exception as error:  # the pass has to go on, for other ranks may be gathering weights with this one
                if is_out_of_memory(error):
                    raise
                self._failure = first_line(getattr(error, "inner_exception", error))
        return type(part).forward(part, *args, **kwargs)


def _compile(forward: Callable[..., Any], *, dynamic: bool) -> Callable[..., Any]:
    return torch.compile(forward, dynamic=dynamic, **OPTIONS)


@contextmanager
def _reproducible(lengths: list[int]) -> Iterator[None]:
    # The cache on disk would otherwise answer with kernels that were fitted to another run's shapes.
    tag = f"{torch.compiler.config.cache_key_tag}{lengths}{torch.get_num_threads()}"
    tag += f"{torch.backends.cuda.cudnn_sdp_enabled()}"
    with ExitStack() as patches:
        patches.enter_context(cast(Any, torch.compiler.config).patch("cache_key_tag", tag))
        for module, name, value in private.COMPILER_OPTIONS:
            patches.enter_context(import_module(module).patch(name, value))
        yield


def should_compile(prepared: Prepared, position: Position, flops: float) -> bool:
    """As the settings say; else as before a resume; else if a run of `flops` in all will repay it."""
    accelerator = prepared.accelerator
    model = prepared.model
    chosen = prepared.settings.compile
    if not prepared.settings.fast_paths:
        if chosen:
            note("--no-fast-paths turns --compile off too.")
        return False
    if chosen is None and position.checkpoint and position.resumes:
        chosen = position.checkpoint.info["command"]["free"].get("compile")
    if chosen is not None:
        return chosen
    if not is_built_in(prepared.objective):
        return False  # it may need what compiled code cannot do, such as a second derivative
    if not blocks_of(model) or has_experts(model) or getattr(model, "is_quantized", False) or is_compiled(model):
        return False
    device = accelerator.device.type
    if device == "cpu" and any(isinstance(part, nn.Dropout) and part.p for part in model.modules()):
        return False  # dropout has to draw as it does uncompiled, and such models were no faster
    return flops / processes_planned_for(accelerator, prepared.settings) >= WORTH.get(device, math.inf)


def compile_for(prepared: Prepared, compiled: Compiled, feed: Feed) -> bool:
    """Compile for micro-batches of the present size. False, on every rank, if one ran out of memory on them."""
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
