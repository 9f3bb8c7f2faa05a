"""A run's first lines."""

import math
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from toolkit.base.console import note, say
from toolkit.base.wrappers import unwrap
from toolkit.data.mixture import Mixture, is_streamed
from toolkit.data.order import steps_per_epoch
from toolkit.settings.run import Settings


def announce(
    accelerator: Accelerator,
    settings: Settings,
    model: nn.Module,
    optimizers: list[torch.optim.Optimizer],
    data: Any,
    typical_length: float,
    steps: int,
    data_from: int,
    reuse: int,
    groups: int,
) -> dict[str, str]:
    """Print the device, model, data and batch, and return those lines by their labels. `groups` are kept whole."""
    lines: dict[str, str] = {}

    def tell(label: str, text: str) -> None:
        lines[label] = f"{lines[label]}\n{text}" if label in lines else text
        say(f"{label:8}{text}")

    device = accelerator.device
    processes = accelerator.num_processes
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    threads = f" of {_count(torch.get_num_threads(), 'thread', 'threads')}" if device.type == "cpu" else ""
    extras = ", sharded" * settings.shard + ", compiled" * bool(settings.compile)
    tell("Device", f"{name}, {_count(processes, 'process', 'processes')}{threads}, {settings.precision}{extras}")

    if settings.tf32 and device.type != "cuda":
        note("--tf32 is for NVIDIA GPUs, and has no effect here.")

    kinds = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
    tell("Model", f"{describe_model(model)}, {kinds}")

    mixed = isinstance(data, Mixture)
    endless = mixed or is_streamed(data)
    batch = settings.batch_size if endless else min(settings.batch_size, groups or len(data))
    micro = 1 if groups else settings.micro_batch_size or 1
    for name, part in data.sources.items() if mixed else ():
        taken = data.taken((steps - data_from) // reuse * batch)[name]
        epochs = "" if is_streamed(part) else f", {taken / len(part):.3g} epochs"
        tell("Data", f"{name}: {float(data.shares[name]):.1%} of the examples, from {_size(part, 1)}{epochs}")
    if not mixed:
        tell("Data", _size(data, typical_length))

    passes = ""
    if not endless:
        after = f" after step {data_from:,}" if data_from else ""
        passes = f" ({(steps - data_from) / reuse / steps_per_epoch(groups or len(data), batch):.3g} epochs{after})"
    cuts = "whole groups" if groups else f"in micro-batches of up to {min(micro, batch):,}"
    tell("Batch", f"{batch:,} {cuts}, for {steps:,} steps{passes}")
    busy = math.ceil(batch / micro)
    if busy < processes:
        way_out = f"Lower --micro-batch-size to {batch // processes}" if batch >= processes else "Raise --batch-size"
        note(f"only {busy} of the {processes} processes have work in each step. {way_out} to use them all.")
    return lines


def describe_model(model: nn.Module) -> str:
    total = sum(weight.numel() for weight in model.parameters())
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    frozen = f" ({trainable:,} trainable)" if trainable != total else ""
    return f"{type(unwrap(model)).__name__}, {total:,} parameters{frozen}"


def _size(data: Any, typical_length: float) -> str:
    if is_streamed(data):
        return "a stream"
    if isinstance(getattr(data, "token_count", None), int):
        tokens = f", {data.token_count:,} tokens" * (data.token_count > len(data))
    else:
        tokens = f", about {round(typical_length * len(data)):,} tokens" if typical_length > 1 else ""
    return _count(len(data), "example", "examples") + tokens


def _count(number: int, one: str, several: str) -> str:
    return f"{number:,} {one if number == 1 else several}"
