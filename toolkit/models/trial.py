"""Tools for trials, which run a model on a tiny batch to find out what it does. They replace lists of architectures.

A trial must not take rounding for a finding. It either compares values that were computed `in_fp32`, or asks with
`depends` whether a gradient is exactly zero, which holds in any precision.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.base import private
from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.seeds import seeded
from toolkit.base.tensors import local
from toolkit.base.wrappers import evaluation_mode, in_pass, reshard, shards_of, unwrap
from toolkit.models import cpu_attention
from toolkit.models.blocks import attention_configs, attention_of, layers_in_4_bits, use_attention
from toolkit.precision import HALF, full_precision

T = TypeVar("T")
TRIAL_ERRORS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError)
DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
LIBRARIES = ("torch.distributed.", "torch.nn.utils.", "transformers.", "peft.", "accelerate.", "toolkit.")


@contextmanager
def trial(model: nn.Module) -> Iterator[tuple[Any, Tensor]]:
    """Yield the unwrapped model in evaluation mode, and token ids for it, [2, 8]."""
    inner = unwrap(model)
    device = next(inner.parameters(), torch.empty(0)).device
    # Every embedding table can take these ids. The lowest ids are avoided, because they are often padding.
    smallest = min((getattr(table, "num_embeddings", 8) for table in _embeddings_of(inner)), default=2)
    input_ids = torch.tensor([[7, 4, 6, 5, 4, 7, 5, 6], [5, 7, 4, 6, 6, 5, 7, 4]], device=device) % smallest
    try:
        with evaluation_mode(inner), seeded(0, device):
            yield inner, input_ids
    except TRIAL_ERRORS as error:
        raise ToolkitError(f"{type(inner).__name__} failed on a trial batch: {first_line(error)}") from error
    reshard([inner])
    if shards_of(inner) is not None:
        inner.zero_grad()


@contextmanager
def in_fp32(*models: nn.Module) -> Iterator[None]:
    """Run the models in fp32, with no gradients, autocast or TF32, and with sdpa in place of a flash attention.

    A half-precision weight is upcast each time that it is read, so no second copy of a model is held. A model whose
    kernels cannot work in fp32 raises one of `TRIAL_ERRORS`.
    """
    backends: Any = torch.backends
    with ExitStack() as stack, full_precision(), torch.no_grad():
        for switch in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul):
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "ieee"
        for model in models:
            quantized = layers_in_4_bits(model).values()
            if getattr(model, "is_quantized", False) and not quantized:
                raise TypeError("Its quantised layers compute in half precision.")
            for layer in quantized:
                stack.enter_context(patch.multiple(layer, compute_dtype=torch.float32, compute_type_is_set=True))
            if "flash" in attention_of(model):
                stack.enter_context(use_attention(attention_configs(model), "sdpa"))
            stack.callback(reshard, [model])
            for part in model.modules():
                for kind in (private.PARAMETERS, private.BUFFERS):
                    if any(getattr(tensor, "dtype", None) in HALF for tensor in vars(part)[kind].values()):
                        stack.enter_context(_read_in_fp32(part, kind))
        yield


def precisely(model: nn.Module, compare: Callable[[float], T]) -> T:
    """Call `compare(tolerance)` in fp32. Kernels that take only half precision get a tolerance that suits them."""
    with suppress(*TRIAL_ERRORS), in_fp32(model):
        return compare(1e-3)
    with torch.no_grad():
        return compare(3e-2)


def is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Compare relative to the largest expected value. The result is False for NaN, and if every value is zero."""
    return bool((found - expected).abs().max() < tolerance * expected.abs().max())


class _Upcasting(dict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        tensor = super().__getitem__(name)
        is_half = type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in HALF  # neither sharded nor quantised
        if not is_half:
            return tensor
        copy = nn.Parameter(tensor.float(), requires_grad=False)
        vars(copy)["upcast_from"] = tensor
        return copy

    def __setitem__(self, name: str, tensor: Any) -> None:
        """Store the original in place of a copy. peft takes an adapted expert's weight out, and puts it back."""
        super().__setitem__(name, getattr(tensor, "upcast_from", tensor))


@contextmanager
def _read_in_fp32(module: nn.Module, kind: str) -> Iterator[None]:
    table = vars(module)[kind]
    vars(module)[kind] = _Upcasting(table)
    try:
        yield
    finally:
        table.update(vars(module)[kind].items())  # FSDP replaces weights as it gathers and splits them
        vars(module)[kind] = table


def depends(model: nn.Module, ids: Tensor, read: Callable[[], Tensor], source: Any) -> bool | None:
    """Return whether `read()`, which runs the model on `ids`, changes with the tokens `ids[source]`.

    A masked path has a gradient of exactly zero, so even the weakest leak shows, on untrained weights too. The result
    is None for a model with no table of embeddings.
    """
    embedded: list[Tensor] = []

    def watch(_module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not inputs or not torch.equal(inputs[0], ids):  # a table of positions, say
            return output
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with ExitStack() as hooks, torch.enable_grad():
        for table in _embeddings_of(model):
            hooks.enter_context(table.register_forward_hook(watch))
        found = read()
        if not embedded:
            return None
        gradients = torch.autograd.grad(found.square().sum(), embedded, materialize_grads=True)
    return any(gradient[source].nan_to_num(0, 0, 0).any() for gradient in gradients)


@contextmanager
def fill_zero_weights(model: nn.Module) -> Iterator[None]:
    """Fill the rows of trainable matrices that are still zero, since they hide what the trained model will do.

    An embedding's row for padding is left alone, because it stays zero unless an output layer shares it.
    """
    draw = torch.Generator().manual_seed(0)
    with ExitStack() as stack:
        for part in model.modules():
            for weight in part.parameters(recurse=False):
                if weight.requires_grad and weight.ndim > 1:
                    matrix = local(weight).detach()
                    rows = (~matrix.flatten(1).any(1)).nonzero()[:, 0]
                    if len(rows) and (len(rows) == len(matrix) or not isinstance(part, nn.Embedding)):
                        matrix[rows] = (torch.randn(len(rows), *matrix.shape[1:], generator=draw) / 50).to(matrix)
                        stack.callback(matrix.index_fill_, 0, rows, 0)
        yield


@contextmanager
def without_dropout() -> Iterator[None]:
    """Turn off PyTorch's dropout in the whole process, whatever the models' rates and modes are."""

    def keep_all(input: Tensor, *_: Any, **__: Any) -> Tensor:
        return input.clone()

    def attend(attention: Any, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4:
            return attention(*args[:4], 0.0, *args[5:], **kwargs)
        return attention(*args, **kwargs | {"dropout_p": 0.0})

    functions: dict[str, Any] = dict.fromkeys(DROPOUTS, keep_all)
    functions["scaled_dot_product_attention"] = partial(attend, F.scaled_dot_product_attention)
    zero_rate = property(lambda _: 0.0, lambda *_: None)  # a recurrent layer's kernel draws its own masks
    with (
        patch.multiple(F, **functions),
        patch.object(cpu_attention, "attend", partial(attend, cpu_attention.attend)),
        patch.object(nn.RNNBase, "dropout", zero_rate, create=True),
    ):
        yield


def is_random_in_training(model: nn.Module, call: Callable[[Any, Tensor], Any]) -> bool:
    """Return whether the model uses dropout, or any other noise. `call(model, ids)` runs it."""
    with trial(model) as (_, ids), torch.no_grad():
        set_training(model)
        with seeded(0, ids.device):
            first = torch.rand(4, device=ids.device)
        in_pass(model, partial(call, model, ids))
        return not torch.equal(first, torch.rand(4, device=ids.device))


def set_training(model: nn.Module) -> None:
    """Switch to train mode inside a trial, except for batch norm, which would keep a trace of the trial."""
    for part in model.modules():
        part.training = not getattr(part, "track_running_stats", False)


def _embeddings_of(model: Any) -> list[nn.Module]:
    if hasattr(model, "get_input_embeddings"):
        with suppress(NotImplementedError):
            return [model.get_input_embeddings()]
    return [module for module in model.modules() if isinstance(module, nn.Embedding)]


class Hooks:
    """Is true whenever these modules have a hook of the user's. Hooks from libraries, such as FSDP's, do not count.

    A user's hook has to see what the plain model computes, so a fast path gives way to it.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables = private.hook_tables(modules)

    def __bool__(self) -> bool:
        return any(_is_users(hook) for table in filter(None, self._tables) for hook in table.values())

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Remove on exit the hooks that the user's code has added inside."""
        before = {key for table in self._tables for key in table}
        try:
            yield
        finally:
            for table in self._tables:
                for key in table.keys() - before:
                    if _is_users(table[key]):
                        del table[key]


def _is_users(hook: Any) -> bool:
    return not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(LIBRARIES)
