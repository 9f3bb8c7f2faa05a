"""Settings of the whole process, which last only while a run takes its steps."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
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
def tf32_allowed(device: torch.device, wanted: bool) -> Iterator[None]:
    if not wanted or device.type != "cuda":
        yield
        return
    products = torch.backends.cuda.matmul
    before, products.allow_tf32 = products.allow_tf32, True
    try:
        yield
    finally:
        products.allow_tf32 = before
