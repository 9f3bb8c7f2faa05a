"""Compiling a model's blocks so that no result depends on where the run was resumed.

The compiler fits its kernels to the first shapes that it sees. So everything is compiled before the first step, on
batches that are the same at every launch, and a later batch that fits none of that runs uncompiled.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from toolkit.console import note, say
from toolkit.errors import first_line
from toolkit.ranks import on_all
from toolkit.speed.blocks import blocks_of, has_experts
from toolkit.wrappers import forward_replaced, unwrap

# The work of one process, in FLOPs, from which compiling is expected to win back its time.
CPU_WORTH, GPU_WORTH = 5e13, 2e16
# Dropout draws as it does uncompiled, and no kernel is chosen by timing it.
OPTIONS: dict[str, Any] = {"fallback_random": True, "deterministic": True}


def is_worth_compiling(accelerator: Accelerator, model: nn.Module, flops: float) -> bool:
    """For a run of `flops` in all. Quantised layers and the routing of experts would mostly run uncompiled."""
    device = accelerator.device.type
    if not blocks_of(model) or has_experts(model) or getattr(model, "is_quantized", False):
        return False
    if device == "cpu" and any(isinstance(part, nn.Dropout) and part.p for part in model.modules()):
        return False  # dropout cannot be fused if it is to draw as it does uncompiled, and little is left to gain
    return flops / accelerator.num_processes >= {"cpu": CPU_WORTH, "cuda": GPU_WORTH}.get(device, math.inf)


class Compiled:
    """The compiled forward of each transformer block, or of the whole model if it has none.

    Blocks of one class share their kernels. The model is changed only inside `in_use`, so evaluation, generation and
    export see the plain one, and hooks on a block, such as FSDP's, stay outside what is compiled.
    """

    def __init__(self, accelerator: Accelerator, model: nn.Module) -> None:
        self.accelerator, self.model = accelerator, model
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._is_building = False
        self._failure: str | None = None

    def build(self, trial_passes: Callable[[], object], lengths: list[int]) -> bool:
        """Compile what `trial_passes` runs, on examples of `lengths`. If a process cannot, all do without."""
        say("Compiling the model. --no-compile skips this.")

        @cache
        def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
            dynamic = len(set(lengths)) > 1
            return torch.compile(function, dynamic=dynamic, options=OPTIONS, isolate_recompiles=True)

        self._forwards = {
            part: partial(self._run, part, compiled(type(part).forward))
            for part in blocks_of(self.model) or [unwrap(self.model)]
            if "forward" not in vars(part)
        }
        self._is_building, self._failure = True, None
        try:
            with _reproducible(lengths), self.in_use():
                trial_passes()
        finally:
            self._is_building = False
        if failure := next(filter(None, on_all(self.accelerator, lambda: self._failure)), None):
            note(f"the model runs uncompiled, because compiling failed: {failure}")
            self._forwards = {}
        return bool(self._forwards)

    def in_use(self) -> AbstractContextManager[None]:
        return forward_replaced(self._forwards)

    def _run(self, part: nn.Module, compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_building:
            with torch.compiler.set_stance("eager_on_recompile"):
                return compiled(part, *args, **kwargs)
        if self._failure is None:
            try:
                return compiled(part, *args, **kwargs)
            except Exception as error:  # the pass has to go on, for other ranks may be gathering weights with this one
                self._failure = first_line(error)
        return type(part).forward(part, *args, **kwargs)


@contextmanager
def _reproducible(lengths: list[int]) -> Iterator[None]:
    import torch._functorch.config
    import torch.fx.experimental._config

    # The cache on disk would otherwise answer with kernels that were fitted to another run's shapes.
    tag = f"{torch.compiler.config.cache_key_tag}{lengths}{torch.get_num_threads()}"
    with ExitStack() as patches:
        for config, name, value in [
            (torch.compiler.config, "cache_key_tag", tag),
            (torch._functorch.config, "force_non_lazy_backward_lowering", True),  # so that it can fail only now
            (torch.fx.experimental._config, "use_duck_shape", False),  # sizes that are equal by chance stay free
        ]:
            patches.enter_context(config.patch(name, value))  # type: ignore[attr-defined]
        yield
