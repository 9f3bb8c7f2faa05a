"""Creating a plain `Accelerator` that does what the command line asked."""

import os
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import patch_environment

from toolkit.base import private
from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.distributed.launcher import default_threads, device_type, processes_asked_for, require_supported_engine
from toolkit.precision import choose_precision

# In half precision, a CPU caches a kernel for each of the last 1,024 shapes. When lengths vary, these kernels fragment
# the heap, which grows by gigabytes. The two caches read their sizes at the first matrix product.
FEW_KERNELS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}


def create_accelerator(precision: str = "auto", *, threads: int | None = None, **options: Any) -> Accelerator:
    """Return an ordinary `Accelerator`, created with `options`.

    - `precision` is "auto", "fp32", "bf16" or "fp16", and may differ from an earlier call's.
    - Several CPU processes form one group, and each uses `threads`, by default its share of the cores.
    - A prepared scheduler advances once per `step()`, whatever the process count.
    """
    require_supported_engine()
    if "mixed_precision" in options:
        raise ToolkitError('Pass precision="bf16", "fp16" or "fp32" in place of mixed_precision.')
    if threads is not None and threads < 1:
        raise ToolkitError(f"--threads must be at least 1, not {threads}.")

    kind = "cpu" if options.pop("cpu", False) else device_type()
    chosen = choose_precision(precision, kind)
    if kind == "cpu" and chosen != "fp32":
        for name, size in FEW_KERNELS.items():
            os.environ.setdefault(name, size)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        _repair_rank_variables()
    # Accelerate keeps the precision in a process-wide dict. Replacing the dict lets earlier Accelerators keep theirs.
    private.set_accelerator_state({})
    options.setdefault("step_scheduler_with_optimizer", False)
    options |= {"cpu": kind == "cpu", "mixed_precision": "no" if chosen == "fp32" else chosen}
    with patch_environment(accelerate_use_fsdp="false"):  # The toolkit shards by itself, also on a CPU.
        accelerator = Accelerator(**options)

    leave_out_cudnn_attention()
    if threads is not None or accelerator.device.type == "cpu":
        torch.set_num_threads(threads or default_threads(accelerator.num_processes))
    asked = processes_asked_for() if accelerator.num_processes == 1 else 1
    if asked > 1:
        note(
            f"the launcher was asked for {asked} processes but started one. To get {asked}, on CPUs too, use "
            f"`accelerate launch --multi_gpu --num_processes {asked}`, without --cpu."
        )
    return accelerator


def leave_out_cudnn_attention() -> None:
    """Turn off sdpa's cuDNN back end, which has given wrong generations and NaN gradients on H100 and B200.

    It stays off for the process. Back ends that the user has chosen with `sdpa_kernel` are left alone.
    """
    backends = torch.backends.cuda
    if backends.flash_sdp_enabled() and backends.mem_efficient_sdp_enabled() and backends.math_sdp_enabled():
        backends.enable_cudnn_sdp(False)


def make_current(accelerator: Accelerator) -> None:
    """Make Accelerate autocast to this Accelerator's precision. It otherwise uses the newest Accelerator's."""
    private.set_accelerator_state(vars(accelerator.state))


def _repair_rank_variables() -> None:
    """Set the rank variables from the process group. `debug_launcher` gives every process rank 0."""
    rank = str(torch.distributed.get_rank())
    if os.environ.get("RANK") != rank:
        os.environ.update(RANK=rank, LOCAL_RANK=rank)
