"""Fresh Python processes, told their ranks as torchrun would tell them.

torch elastic is not used: it takes over the caller's signal handlers, which a notebook needs for its interrupts, and
ends all ranks when one does, before the others have saved or told of their errors.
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
    """The GPUs that processes would take, one each; 0 if they would run on the CPU. It initialises none."""
    import torch

    return 0 if device_type() == "cpu" else torch.accelerator.device_count()


class Group:
    """`python arguments` on each rank, with its output in a file in `folder`. Leaving the `with` block ends them."""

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
            if device_count() < size:  # or each process's bare Accelerator() would believe that it is alone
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
        """Each rank's exit status, or None while it runs."""
        return [process.poll() for process in self._processes]

    def interrupt(self) -> None:
        for process in self._processes:
            process.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)

    def kill(self) -> None:
        """With whatever they have started, such as a loader's workers."""
        for process in self._processes:
            if process.poll() is None and os.name == "posix":
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        for process in self._processes:
            process.wait()


def start(arguments: Sequence[str], environment: dict[str, str], log: Path) -> subprocess.Popen[bytes]:
    """In a session of its own, so that it hears no Ctrl-C but those that are passed on."""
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
    """After work that succeeded. A process that never imported torch has no group, and does not import it here."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_initialized():
        distributed.destroy_process_group()
