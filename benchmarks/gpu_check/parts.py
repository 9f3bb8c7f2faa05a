"""Running the checks of one part, each in a process of its own, so that a crash or a hang costs that check alone."""

import importlib
import inspect
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

LOG_TAIL = 3000  # characters of a failed check's output
Outcome = dict[str, Any]


@dataclass
class Check:
    """`function` is "module:name". It takes a folder and `options`, and returns its findings or yields them in turn."""

    name: str
    function: str
    options: dict[str, Any] = field(default_factory=dict)


def run_part(
    checks: list[Check], seconds: float, context: Any, set_up: Callable[[], None] | None = None
) -> Iterator[tuple[str, Outcome]]:
    """Yield a check's name and its outcome so far, whenever that changes. All end within `seconds`."""
    deadline = time.monotonic() + seconds
    for number, check in enumerate(checks):
        share = min(1, 2 / (1 + len(checks) - number))  # A check that hangs leaves time for the rest.
        for outcome in _run(check, share * (deadline - time.monotonic()), context, set_up):
            yield check.name, outcome


def _run(check: Check, seconds: float, context: Any, set_up: Callable[[], None] | None) -> Iterator[Outcome]:
    started = time.monotonic()
    outcome: Outcome = {"status": "running"}
    with TemporaryDirectory() as folder:
        log = Path(folder, "output.log")
        log.touch()
        line, theirs = context.Pipe()
        process = context.Process(target=_work, args=(check, log, theirs, set_up))
        process.start()
        theirs.close()
        try:
            while outcome["status"] == "running":
                try:
                    has_news = line.poll(max(0, started + seconds - time.monotonic()))
                    outcome |= line.recv() if has_news else {"status": "failed", "error": "It ran out of time."}
                except (EOFError, ConnectionError):
                    process.join(5)
                    outcome |= {"status": "failed", "error": f"Its process ended with status {process.exitcode}."}
                if outcome["status"] == "failed":
                    outcome["output"] = log.read_text(errors="replace")[-LOG_TAIL:]
                yield outcome | {"seconds": round(time.monotonic() - started, 1)}
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the compiler's workers
            process.kill()
            process.join()


def _work(check: Check, log: Path, line: Connection, set_up: Callable[[], None] | None) -> None:
    os.setsid()
    output = os.open(log, os.O_WRONLY)
    os.dup2(output, 1)
    os.dup2(output, 2)
    try:
        if set_up is not None:
            set_up()
        module, _, name = check.function.partition(":")
        findings = getattr(importlib.import_module(module), name)(log.parent, **check.options)
        if inspect.isgenerator(findings):
            for news in findings:
                line.send(news)
            findings = {}
        line.send({"status": "passed"} | findings)
    except BaseException as error:
        traceback.print_exc()
        line.send({"status": "failed", "error": f"{type(error).__name__}: {error}"[:500]})
