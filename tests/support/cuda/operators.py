"""CUDA kernels for ATen's operators: each runs the CPU's kernel on the same memory, under CUDA's rules."""

import sys
import traceback
import warnings
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path

import torch

from tests.support.cuda.memory import CPU_KERNELS, as_cpu, as_cuda, is_pinned, point_at

waits = []  # "operator at file:line", each time that the host would have waited for the device
sync_debug = {"mode": "default"}
generator = torch.Generator()

# These only describe memory, so the CPU's kernel does for any device.
VIEWS = {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
COPIES = {"_to_copy", "copy_"}
INDEXING = {"index", "index_put_", "_index_put_impl_"}
# Generic code would send these on to kernels that only a real build has.
ALSO = ("_to_copy", "copy_", "convolution", "_foreach_", "_local_scalar_dense")
HUGE = 2048  # a product with no shorter side is the measurement of the device's rate, and is not computed
_library = torch.library.Library("aten", "IMPL")


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings(action="ignore"):  # that kernels are being replaced
        for full_name in torch._C._dispatch_get_all_op_names():
            namespace, _, name = full_name.partition("::")
            if namespace != "aten":
                continue
            if has_kernel(full_name, "CompositeImplicitAutograd") and not has_kernel(full_name, "CUDA"):
                continue  # it is made of other operators
            if has_kernel(full_name, "CPU") or name.startswith(ALSO):
                _library.impl(name, partial(_run, *name.partition(".")[::2]), "CUDA")


def record_wait(name):
    stack = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    callers = ((Path(file), line) for file, line in stack if "/torch/" not in file)
    places = (f"{name} at {file.name}:{line}" for file, line in callers if file.parent != Path(__file__).parent)
    waits.append(next(places, name))
    if sync_debug["mode"] == "warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


def _run(name, overload, /, *args, **kwargs):
    operator, draws, reads_data = _look_up(name, overload)
    if name in VIEWS:
        return operator.redispatch(CPU_KERNELS, *args, **kwargs)
    flat = (item for given in (*args, *kwargs.values()) for item in (given if type(given) is list else [given]))
    on_host = [item for item in flat if isinstance(item, torch.Tensor) and item.is_cpu and item.ndim]
    if on_host and name not in COPIES | INDEXING:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda:0 and cpu")
    leaves_device = name == "_to_copy" and (kwargs.get("device") or args[0].device).type == "cpu"
    if _would_wait(name, args, kwargs, on_host, leaves_device) or (reads_data and kwargs.get("output_size") is None):
        record_wait(name)

    originals = {}

    def lower(item):
        if isinstance(item, torch.Generator):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if isinstance(item, torch.device):
            return torch.device("cpu")
        if not torch.is_tensor(item):
            return item
        may_grow = not item.numel() or name == "resize_"
        lowered = item if item.is_cpu else as_cpu(item).clone() if may_grow else as_cpu(item)
        originals[id(lowered)] = item
        return lowered

    def lift(item):
        if not torch.is_tensor(item) or leaves_device:
            return item
        original = originals.get(id(item))
        if original is None:
            return as_cuda(item)
        if original.is_cuda and original.shape != item.shape:
            point_at(original, as_cuda(item).untyped_storage(), like=item)
        return original

    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        args = _map(lower, args)
        kwargs = {key: _map(lower, value) for key, value in kwargs.items() if key != "pin_memory"}
        if name == "mm" and min(*args[0].shape, *args[1].shape) >= HUGE:
            return lift(kwargs["out"])
        if name == "histc":  # of integers, which only CUDA's kernel takes
            return lift(operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype))
        if name in ("_softmax", "_log_softmax") and args[2]:  # from half to float, which only CUDA's kernels do
            return lift(operator(args[0].float(), args[1], False))
        if name in ("_softmax_backward_data", "_log_softmax_backward_data"):
            return lift(operator(*args[:3], args[0].dtype).to(args[3]))
        with _drawing_on_device() if draws else nullcontext():
            return _map(lift, operator(*_with_tensors(name, operator, args), **kwargs))


def _would_wait(name, args, kwargs, on_host, leaves_device):
    if name in COPIES:
        source = args[name == "copy_"]
        target_is_cuda = args[0].is_cuda if name == "copy_" else not leaves_device
        if not torch.is_tensor(source) or source.is_cuda == target_is_cuda or (source.is_cpu and not source.ndim):
            return False
        non_blocking = kwargs.get("non_blocking") or (name == "copy_" and args[2:] and args[2])
        return not non_blocking or (source.is_cpu and not is_pinned(source))
    return name in INDEXING and (on_host or any(index is not None and index.dtype == torch.bool for index in args[1]))


@cache
def _look_up(name, overload):
    """The operator, whether it draws random numbers, and whether the host needs its data to go on."""
    operator = getattr(getattr(torch.ops.aten, name), overload or "default")
    reads_data = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
    return operator, torch.Tag.nondeterministic_seeded in operator.tags, reads_data and name not in INDEXING


def _map(function, item):
    """Several times as fast as torch's `tree_map`."""
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)([_map(function, part) for part in item])
    return function(item)


def _with_tensors(name, operator, args):
    """A number that torch had wrapped in a tensor reaches a Python kernel as a number again."""
    if torch._C._should_allow_numbers_as_tensors(name):
        return args
    like = next(filter(torch.is_tensor, args), None)
    return [
        torch.tensor(value, dtype=torch.result_type(like, value))
        if isinstance(value, int | float) and isinstance(declared.type, torch.TensorType)
        else value
        for value, declared in zip(args, operator._schema.arguments, strict=False)
    ]


@contextmanager
def _drawing_on_device():
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)
