"""Starting new Python processes, with the environment variables that torchrun would give them.

Torch elastic is not used. It takes over the caller's signal handlers, which a notebook needs for its interrupts. It
also ends all ranks when one ends, before the others have saved or reported their errors.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from toolkit.distributed.launcher import device_type, usable_cores


def device_count() -> int:
    """Return the number of GPUs, or 0 if processes would run on the CPU. No GPU is initialised."""
    import torch

    return 0 if device_type() == "cpu" else torch.accelerator.device_count()


class Group:
    """Runs `python arguments` on each rank, with a log file in `folder`. Leaving the `with` block kills the ranks."""

    def __init__(
        self, arguments: Sequence[str], size: int, folder: Path, environment: Mapping[str, str] | None = None
    ) -> None:
        self.logs = [folder / f"process-{rank}.log" for rank in range(size)]
        self._processes: list[subprocess.Popen[bytes]] = []
        shared = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", **(environment or {})}
        if size > 1:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            shared |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
            shared.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // size)))
            if device_count() < size:  # Otherwise a bare Accelerator() would take each process to be alone.
                shared["ACCELERATE_USE_CPU"] = "true"
        try:
            for rank, log in enumerate(self.logs):
                own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if size > 1 else {}
                self._processes.append(start(arguments, shared | own, log))
        except BaseException:
            self.kill()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def statuses(self) -> list[int | None]:
        """Return each rank's exit status, or None while it runs."""
        return [process.poll() for process in self._processes]

    def interrupt(self) -> None:
        for process in self._processes:
            process.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)

    def kill(self) -> None:
        """Kill the processes and their children, such as a loader's workers."""
        for process in self._processes:
            if process.poll() is None and os.name == "posix":
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        for process in self._processes:
            process.wait()


def start(arguments: Sequence[str], environment: dict[str, str], log: Path) -> subprocess.Popen[bytes]:
    """Start Python in a session of its own, so that it gets Ctrl-C only when the caller passes that on."""
    with log.open("wb") as output:
        command = [sys.executable, *arguments]
        nothing = subprocess.DEVNULL
        return subprocess.Popen(
            command, env=environment, stdin=nothing, stdout=output, stderr=output, start_new_session=True
        )


def describe_status(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def leave_process_group() -> None:
    """Destroy the process group, if there is one, without importing torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_initialized():
        distributed.destroy_process_group()
