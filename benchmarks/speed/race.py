"""Contenders taking turns. All are alive at once and one runs at a time, so a machine's drift slows them alike."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.speed.trial import Trial
from toolkit.accelerator import FEW_KERNELS

KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)} | FEW_KERNELS
ENVIRONMENT = dict(os.environ)  # as it was before this process created an Accelerator


def race(trials: list[Trial], data: Path, folder: Path) -> list[dict[str, Any]]:
    """Return each trial's result. The contenders also warm up one at a time, or their threads would starve."""
    results = [folder / f"{trial.contender}-{trial.precision}.json" for trial in trials]

    def wait(line: socket.socket, result: Path) -> None:
        if not line.recv(1) and not result.exists():
            sys.exit(f"{result.stem} failed. Its output is in {result.with_suffix('.log')}.")

    with ExitStack() as running:
        lines = []
        for trial, result in zip(trials, results, strict=True):
            result.unlink(missing_ok=True)
            environment = ENVIRONMENT | (KEEP_FREED_MEMORY if "malloc" in trial.flags else {})
            environment["CUDA_VISIBLE_DEVICES"] = environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
            arguments = [json.dumps(asdict(trial)), str(data), str(folder), str(result)]
            ours, theirs = socket.socketpair()
            with theirs, result.with_suffix(".log").open("w") as log:
                options: dict[str, Any] = {"env": environment, "stdin": theirs, "stdout": log, "stderr": log}
                running.enter_context(subprocess.Popen([sys.executable, "-m", Trial.__module__, *arguments], **options))
            lines.append(running.enter_context(ours))
            wait(ours, result)
        for _ in range(trials[0].turns + 1):  # The last lets each write its result, and end.
            for line, result in zip(lines, results, strict=True):
                line.send(b".")
                wait(line, result)
    return [json.loads(path.read_text()) for path in results]
