"""Settings of the whole process, which last only while a run takes its steps."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.utils import deterministic

from toolkit.base.errors import ToolkitError
from toolkit.settings.run import Settings

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4
KEEPING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
USUAL = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}  # where glibc's own tuning ends up


@contextmanager
def freed_memory_kept(device: torch.device) -> Iterator[None]:
    """glibc gives large freed tensors back to the system, and the next step then pays a page fault for every 4 KB.

    A user who has tuned the allocator in the environment is left alone.
    """
    tuned = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    tuned |= "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if tuned or device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option in KEEPING.items():
        libc.mallopt(*option)
    try:
        yield
    finally:
        for option in USUAL.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)


@contextmanager
def kernel_options(device: torch.device, settings: Settings) -> Iterator[None]:
    with ExitStack() as undo, deterministic_kernels(settings.deterministic):
        if settings.tf32 and device.type == "cuda":
            # torch has an old and a new switch, and reading the old one raises unless they agree. Writing it sets both.
            products = torch.backends.cuda.matmul
            undo.callback(setattr, products, "fp32_precision", products.fp32_precision)
            undo.callback(setattr, products, "allow_tf32", products.fp32_precision == "tf32")
            products.allow_tf32 = True
        yield


@contextmanager
def deterministic_kernels(wanted: bool) -> Iterator[None]:
    with ExitStack() as undo:
        if wanted:
            was_on = torch.are_deterministic_algorithms_enabled()
            only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
            torch.use_deterministic_algorithms(True)
            # Benchmarking chooses kernels by timing them. Filling costs a pass over each new tensor.
            for holder, name in (torch.backends.cudnn, "benchmark"), (deterministic, "fill_uninitialized_memory"):
                undo.callback(setattr, holder, name, getattr(holder, name))
                setattr(holder, name, False)
            undo.enter_context(nondeterminism_explained())
        yield


@contextmanager
def nondeterminism_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        operator, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise ToolkitError(f"{operator} has no deterministic kernel. Avoid it, or drop --deterministic.") from error
