"""What the launcher and the machine meant, where the environment says it wrongly or not at all."""

import contextlib
import io
import math
import os
from pathlib import Path
from typing import NamedTuple

import psutil

from toolkit.base.errors import ToolkitError

CGROUP = Path("/sys/fs/cgroup")
UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config",
}


class Sharding(NamedTuple):
    """What the launcher's FSDP config asks for."""

    asked: bool = False
    blocks: tuple[str, ...] = ()  # class names
    reshards: bool = True  # whether a block is split again between its forward and its backward pass
    checkpoints_activations: bool = False


def launcher_sharding() -> Sharding:
    if not _is_on("ACCELERATE_USE_FSDP"):
        return Sharding()
    names = os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP", "").replace(",", " ").split()
    reshards = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "").lower() != "false"
    return Sharding(True, tuple(names), reshards, _is_on("FSDP_ACTIVATION_CHECKPOINTING"))


def require_supported_engine() -> None:
    for variable, engine in UNSUPPORTED.items():
        if _is_on(variable):
            raise ToolkitError(f"The launcher asks for {engine}, which is not supported. Launch on DDP or FSDP2.")
    if not launcher_sharding().asked:
        return
    if os.environ.get("FSDP_VERSION") != "2":
        raise ToolkitError("The launcher asks for FSDP1, which is not supported. Set fsdp_version to 2.")
    for name in ("FSDP_OFFLOAD_PARAMS", "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD", "FSDP_IGNORED_MODULES"):
        if _is_on(name):
            raise ToolkitError(f"The launcher sets {name.lower()}, which is not supported. Take it out of its config.")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "none", "off")


def usable_cores() -> int:
    """Physical cores, within the process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, v1
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = (int(word) for name in names for word in (CGROUP / name).read_text().split())
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def usable_memory() -> int:
    """Bytes of main memory, within the container's limit."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, v1
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int((CGROUP / name).read_text()))
    return min(limits)


def default_threads(processes: int) -> int:
    """This process's share of the cores, unless the user set OMP_NUM_THREADS.

    Launchers set that variable to 1 when it is unset, so under a launcher 1 is not taken as a choice.
    """
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    launched = processes > 1 or any(name in os.environ for name in ("ACCELERATE_MIXED_PRECISION", "LOCAL_RANK"))
    if chosen.isdigit() and int(chosen) > (1 if launched else 0):
        return int(chosen)
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", processes)))


def processes_asked_for() -> int:
    """The process count in the parent `accelerate launch` command or its config; 1 if there is none.

    On a CPU the launcher starts one process whatever the count, and leaves no trace of it in the environment.
    """
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return 1
    from accelerate.commands.config.config_args import load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    try:
        words = psutil.Process(os.getppid()).cmdline()
        start = next(i for i, word in enumerate(words) if word.endswith("launch"))
        with contextlib.redirect_stderr(io.StringIO()):
            flags = launch_command_parser().parse_args(words[start + 1 :])
        return int(flags.num_processes or load_config_from_file(flags.config_file).num_processes)
    except (psutil.Error, StopIteration, SystemExit, OSError, ValueError, TypeError):
        return 1


def device_type() -> str:
    import torch  # here, so that --help need not wait for it

    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or _is_on("ACCELERATE_USE_CPU"):
        return "cpu"
    several = int(os.environ.get("WORLD_SIZE", "1")) > 1
    return "cpu" if device.type == "mps" and several else device.type  # MPS has no collectives
