"""Compiling a model's blocks so that no result depends on where the run was resumed.

The compiler fits its kernels to the first shapes that it sees. So everything is compiled before the first step, on
batches that are the same at every launch, and a later batch that fits none of that runs uncompiled.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any, cast

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from toolkit.base import private_run
from toolkit.base.console import note, say
from toolkit.base.errors import first_line, is_out_of_memory
from toolkit.distributed.ranks import on_all
from toolkit.models.blocks import blocks_of, forward_replaced, has_experts, is_compiled
from toolkit.models.lm_loss import BlockwiseLoss, FusedLoss
from toolkit.models.trial import is_close
from toolkit.precision import DTYPES, precision_of

# Dropout draws as it does uncompiled, and no kernel is chosen by timing it.
OPTIONS: dict[str, Any] = {"options": {"fallback_random": True, "deterministic": True}}
if "isolate_recompiles" in inspect.signature(torch.compile).parameters:  # or earlier runs' kernels count to the limit
    OPTIONS["isolate_recompiles"] = True
WORTH = {"cpu": 5e13, "cuda": 2e16}  # compiling wins back its time if a process has this many FLOPs to do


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
        compiled = cache(partial(_compile, dynamic=len(set(lengths)) > 1))
        parts = blocks_of(self.model) or [self.model]
        self._forwards = {}
        self._failure = None
        if is_compiled(self.model) or any("forward" in vars(part) for part in parts):
            self._failure = "it has been compiled or wrapped already."
        else:
            self._forwards = {part: compiled(type(part).forward) for part in parts}
            if self._fused_loss is not None:
                for part in self._fused_loss.blockwise.children():
                    self._forwards[part] = _compile(type(part).forward, dynamic=True)  # the number of targets varies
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
        """Compile both directions of the loss while `building`. Leave it uncompiled if its results change."""
        if self._fused_loss is None or self._failure:
            return
        loss = self._fused_loss.blockwise
        draw = torch.Generator().manual_seed(0)
        vocabulary = self._fused_loss.layer.out_features
        hidden = torch.randn(tokens, 16, generator=draw).to(accelerator.device, DTYPES[precision_of(accelerator)])
        weight = torch.randn(vocabulary, 16, generator=draw).to(accelerator.device).requires_grad_()
        targets = torch.randint(vocabulary, (tokens,), generator=draw).to(accelerator.device)

        def results(loss: BlockwiseLoss) -> tuple[Tensor, ...]:
            with accelerator.autocast(), torch.enable_grad():
                losses, _ = loss(hidden, weight, None, targets)
            return losses, *torch.autograd.grad(losses, weight, torch.ones_like(losses))

        rounding = max(1e-4, 2 * torch.finfo(hidden.dtype).eps)
        pairs = zip(results(loss), results(BlockwiseLoss(loss.transform)), strict=True)
        if not all(is_close(found, plain, rounding) for found, plain in pairs):
            note("the loss is not compiled, because a trial gave other results.")
            for part in loss.children():
                self._forwards[part] = type(part).forward

    def agree(self, accelerator: Accelerator) -> bool:
        """Return whether every process could compile. If one could not, none uses compiled code."""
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
            except Exception as error:  # the pass has to go on, since other processes may be gathering weights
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
        for module, name, value in private_run.COMPILER_OPTIONS:
            patches.enter_context(import_module(module).patch(name, value))
        yield


def is_worth_compiling(model: nn.Module, device: torch.device, flops: float) -> bool:
    """Return whether compiling is expected to shorten a run in which each process has `flops` to do."""
    if not blocks_of(model) or has_experts(model) or getattr(model, "is_quantized", False) or is_compiled(model):
        return False
    if device.type == "cpu" and any(isinstance(part, nn.Dropout) and part.p for part in model.modules()):
        return False  # dropout has to draw as it does uncompiled, and such models were no faster
    return flops >= WORTH.get(device.type, math.inf)
