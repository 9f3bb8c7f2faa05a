"""What the launcher asks for, and which device, cores and memory the machine offers."""

import contextlib
import io
import math
import os
from pathlib import Path
from typing import Any

import psutil

from toolkit.base.errors import ToolkitError

CGROUP = Path("/sys/fs/cgroup")
UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config",
}


def asks_for_fsdp() -> bool:
    return is_switched_on("ACCELERATE_USE_FSDP")


def asks_for_activation_checkpointing() -> bool:
    return asks_for_fsdp() and is_switched_on("FSDP_ACTIVATION_CHECKPOINTING")


def require_supported_engine() -> None:
    for variable, engine in UNSUPPORTED.items():
        if is_switched_on(variable):
            raise ToolkitError(f"The launcher asks for {engine}, which is not supported. Launch on DDP or FSDP2.")
    if not asks_for_fsdp():
        return
    if os.environ.get("FSDP_VERSION") != "2":
        raise ToolkitError("The launcher asks for FSDP1, which is not supported. Set fsdp_version to 2.")
    for name in ("FSDP_OFFLOAD_PARAMS", "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD", "FSDP_IGNORED_MODULES"):
        if is_switched_on(name):
            raise ToolkitError(f"The launcher sets {name.lower()}, which is not supported. Take it out of its config.")


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "none", "off")


def processes_asked_for() -> int:
    """Return the process count in the parent `accelerate launch` command or its config, or 1 if there is none.

    On a CPU, the launcher starts one process whatever the count, and leaves no trace of the count in the environment.
    """
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return 1
    from accelerate.commands.config.config_args import load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    try:
        words = psutil.Process(os.getppid()).cmdline()
        start = next(index for index, word in enumerate(words) if word.endswith("launch"))
        with contextlib.redirect_stderr(io.StringIO()):
            flags = launch_command_parser().parse_args(words[start + 1 :])
        return int(flags.num_processes or load_config_from_file(flags.config_file).num_processes)
    except (psutil.Error, StopIteration, SystemExit, OSError, ValueError, TypeError):
        return 1


def usable_cores() -> int:
    """Return the number of physical cores, within the process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # These are cgroup v2 and v1.
        with contextlib.suppress(OSError, ValueError):  # The file may be missing, or say "max".
            quota, period = (int(word) for name in names for word in (CGROUP / name).read_text().split())
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def usable_memory(device: Any, processes: int) -> float:
    """Return the bytes of a GPU's memory, or this process's share of main memory within the container's limit."""
    import torch

    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # These are cgroup v2 and v1.
        with contextlib.suppress(OSError, ValueError):  # The file may be missing, or say "max".
            limits.append(int((CGROUP / name).read_text()))
    return min(limits) / int(os.environ.get("LOCAL_WORLD_SIZE", processes))


def default_threads(processes: int) -> int:
    """Return this process's share of the cores, unless the user set OMP_NUM_THREADS.

    Launchers set that variable to 1 when it is unset, so under a launcher 1 is not taken as a choice.
    """
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    launched = processes > 1 or any(name in os.environ for name in ("ACCELERATE_MIXED_PRECISION", "LOCAL_RANK"))
    if chosen.isdigit() and int(chosen) > (1 if launched else 0):
        return int(chosen)
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", processes)))


def device_type() -> str:
    import torch  # `--help` imports this module, and should not wait for torch.

    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or is_switched_on("ACCELERATE_USE_CPU"):
        return "cpu"
    several = int(os.environ.get("WORLD_SIZE", "1")) > 1
    return "cpu" if device.type == "mps" and several else device.type  # MPS has no collectives.
