"""Runs a notebook's function on several processes.

The processes are new ones, which run this module. Accelerate's `notebook_launcher` forks, but a fork cannot use a
device that its parent has used, and may hang on its parent's threads. The call and each process's result or error
pass through files in a temporary folder.
"""

import linecache
import marshal
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import CodeType
from typing import Any, Literal, TextIO, TypeVar

import cloudpickle
import psutil

from toolkit.base.console import in_notebook, interruption, note
from toolkit.base.errors import ToolkitError
from toolkit.base.run_folder import HELD_LOCKS
from toolkit.distributed.processes import Group, describe_status, device_count, leave_process_group
from toolkit.reporting.live import PANELS, Panel

T = TypeVar("T")
ONE_PROCESS_ONLY = {("accelerate.accelerator", "Accelerator"), ("toolkit.run.run", "Run")}
CALL = "call.pickle"
GRACE_SECONDS = 2.0  # the time that the other processes get, after one has failed, to end or to report their own errors


def launch(function: Callable[..., T], /, *args: Any, processes: int, **kwargs: Any) -> T:
    """Call `function(*args, **kwargs)` on `processes` new processes, and return the main process's result.

    The function may be defined in a cell, and gets copies of the variables that it uses. It must create its own
    `Accelerator` or `Run`. An error on any process ends them all, and is raised here. An interrupt is passed on, so
    that a run can save.
    """
    if processes < 1:
        raise ToolkitError(f"processes must be at least 1, not {processes}.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ToolkitError("This process is already one of several. Call the function directly.")
    devices = device_count()
    if 0 < devices < processes:
        note(f"there are too few GPUs for {processes} processes, so they run on the CPU. Pass processes={devices}.")
    for lock in list(HELD_LOCKS):  # The processes may go on with a loop that was interrupted here.
        lock.release(force=True)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="toolkit-launch-")))
        # Tracebacks need the cells' source. A cell's entry has no modification time, because it has no file.
        cells = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
        with (folder / CALL).open("wb") as file:
            _Pickler(file).dump((cells, function, args, kwargs))
        arguments = ["-m", "toolkit.cli.launch", str(folder), str(os.getpid())]
        environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if in_notebook():
            environment[PANELS] = str(folder)
        group = stack.enter_context(Group(arguments, processes, folder, environment))
        logs = [stack.enter_context(log.open(encoding="utf-8", errors="replace", newline="")) for log in group.logs]
        panels: dict[Path, Panel] = defaultdict(Panel)
        try:
            _wait(group, folder, logs, panels)
        except KeyboardInterrupt:
            group.interrupt()
            _wait(group, folder, logs, panels)  # A second interrupt leaves the block, which kills the processes.
            for error in _errors(group, folder):
                if not isinstance(error, KeyboardInterrupt):  # The save may have failed.
                    raise error from None
        else:
            return _result(group, folder)
    raise interruption()


def _outcome(folder: Path, rank: int, kind: Literal["result", "error"]) -> Path:
    return folder / f"{kind}-{rank}.pickle"


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:  # cloudpickle would drop its file's name, and with it a traceback's lines
            return marshal.loads, (marshal.dumps(value),)
        if (kind.__module__, kind.__name__) in ONE_PROCESS_ONLY:
            raise ToolkitError(f"The function uses the notebook's {kind.__name__}. Create that inside the function.")
        return super().reducer_override(value)


def _wait(group: Group, folder: Path, logs: Sequence[TextIO], panels: dict[Path, Panel]) -> None:
    """Show the processes' output until all have ended or failed, or until `GRACE_SECONDS` after a failure."""
    deadline = float("inf")
    while True:
        statuses = group.statuses()
        failed = [bool(status) or _outcome(folder, rank, "error").exists() for rank, status in enumerate(statuses)]
        for text in filter(None, (log.read() for log in logs)):
            print(text, end="", flush=True)
        for path in sorted(folder.glob("*.html")):
            taken = path.replace(path.with_suffix(".shown"))  # A newer panel may be written while this one is read.
            panels[path].show(taken.read_text(encoding="utf-8"))
        working = [rank for rank, status in enumerate(statuses) if status is None and not failed[rank]]
        if not working or time.monotonic() > deadline:
            return
        if any(failed):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.1)


def _result(group: Group, folder: Path) -> Any:
    """Return the main process's result, or raise the failure. A dead process explains the others' errors."""
    for rank, status in enumerate(group.statuses()):
        if status is not None and not any(_outcome(folder, rank, kind).exists() for kind in ("result", "error")):
            raise ToolkitError(f"Process {rank} {describe_status(status)} before its function returned.")
    for error in _errors(group, folder):
        raise error
    return pickle.loads(_outcome(folder, 0, "result").read_bytes())


def _errors(group: Group, folder: Path) -> list[BaseException]:
    """Return the errors. A `ToolkitError` comes last, since it may only say that another process has failed."""
    paths = (_outcome(folder, rank, "error") for rank in range(len(group.logs)))
    errors = [pickle.loads(path.read_bytes()) for path in paths if path.exists()]
    return sorted(errors, key=lambda error: isinstance(error, ToolkitError))


def _work(folder: Path, parent: int) -> None:
    """Be one of the launched processes: make the call that is in `folder`, and leave its outcome there."""
    rank = int(os.environ.get("RANK", "0"))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    watch = threading.Thread(target=_end_with, args=(parent,), daemon=True)
    watch.start()
    try:
        cells, function, args, kwargs = pickle.loads((folder / CALL).read_bytes())
        linecache.cache.update(cells)
        result = function(*args, **kwargs)
        _write(_outcome(folder, rank, "result"), cloudpickle.dumps(None if rank else result))
    except BaseException as error:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _write(_outcome(folder, rank, "error"), _pickled_error(error, rank))
        watch.join()  # Exiting now would break the others' connections, and their errors would hide this one.
    else:
        leave_process_group()


def _end_with(parent: int) -> None:
    """End this process when the notebook ends, so that it does not hold a GPU. A run saves at this signal."""
    with suppress(psutil.NoSuchProcess):
        psutil.Process(parent).wait()
    os.kill(os.getpid(), signal.SIGTERM)


def _pickled_error(error: BaseException, rank: int) -> bytes:
    """Pickle an error with its traceback as a note, because pickling keeps notes but not tracebacks."""
    where = f"On process {rank}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:  # An error cannot be unpickled if its constructor takes other arguments than it stores.
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(where)
    return cloudpickle.dumps(copy)


def _write(path: Path, content: bytes) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(content)
    draft.replace(path)


if __name__ == "__main__":
    del __file__  # A cell's classes claim to be from __main__, and caches would take this file for their source.
    _work(Path(sys.argv[1]), int(sys.argv[2]))
