"""An emulated CUDA device, so that the toolkit's CUDA branches run where there is no GPU.

Its tensors are in main memory and hold real values. It has CUDA's autocast rules and fp16 scaler, refuses mixed
devices, and records each place where the host would wait for a real one. It shows nothing about kernels, memory
or speed.
"""

import os
import sys

import pytest
import torch

from tests.support import processes
from tests.support.cuda import attention, collectives, operators, runtime
from tests.support.cuda.collectives import traffic
from tests.support.cuda.operators import waits
from toolkit.reporting import reporter

__all__ = ["emulate", "launch", "traffic", "waits"]


def emulate():
    """Give this process the device, for good."""
    os.environ.pop("ACCELERATE_USE_CPU", None)
    if "LOCAL_RANK" in os.environ:  # each rank is a machine with one GPU
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    sys.modules["bitsandbytes"] = None  # whose CUDA kernels are real ones, and which peft would import
    runtime.install()
    operators.install()
    attention.install("CUDA")
    collectives.install()


def launch(count, function, *args, **kwargs):
    """`processes.launch`, with a device for each process."""
    if count > 1 and torch.version.cuda:
        pytest.skip("in a CUDA build of torch, gloo and DDP call the real driver")
    runtime.build()
    return processes.launch(count, _on_device, function, *args, **kwargs)


def _on_device(function, *args, **kwargs):
    emulate()
    reporter.matmul_rate = lambda *_: 1e12  # Timing the emulated device takes a second, and says nothing.
    return function(*args, **kwargs)
