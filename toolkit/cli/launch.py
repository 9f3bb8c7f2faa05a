"""Runs a notebook's function on several processes.

The processes are new ones, which run this module. Accelerate's `notebook_launcher` forks, but a fork cannot use a
device that its parent has used, and may hang on its parent's threads. The call and each process's result or error
pass through files in a temporary folder.
"""

import codecs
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
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any, Literal, TypeVar

import cloudpickle
import psutil

from toolkit.base.console import in_notebook, interruption, note
from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.run_files import HELD_LOCKS
from toolkit.distributed.processes import Group, describe_status, device_count, leave_process_group
from toolkit.reporting.live import PANELS, Panel

T = TypeVar("T")
ONE_PROCESS_ONLY = {("accelerate.accelerator", "Accelerator"), ("toolkit.run.run", "Run")}
CALL = "call.pickle"
GRACE_SECONDS = 2.0  # the time that the other processes get, after one has failed, to end or to report their own errors


def launch(function: Callable[..., T], /, *args: Any, processes: int, **kwargs: Any) -> T:
    """Call `function(*args, **kwargs)` on that many new processes, and return the main process's result.

    The function may be defined in a cell, and gets copies of the variables that it uses. It must create its own
    `Accelerator` or `Run`. An error on any process ends them all, and is raised here. An interrupt is passed on, so
    that a run can save.
    """
    if not callable(function):
        raise ToolkitError("launch takes a function, and then its arguments: launch(train, settings, processes=2).")
    if not isinstance(processes, int) or processes < 1:
        raise ToolkitError(f"processes must be a whole number from 1, not {processes!r}.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ToolkitError("This process is already one of several. Call the function directly.")
    devices = device_count()
    if 0 < devices < processes:
        note(f"there are too few GPUs for {processes} processes, so they run on the CPU. Pass processes={devices}.")
    for lock in list(HELD_LOCKS):  # The processes may go on with a loop that was interrupted here.
        lock.release(force=True)

    with tempfile.TemporaryDirectory(prefix="toolkit-launch-") as name:
        folder = Path(name)
        _write_call(folder / CALL, (function, args, kwargs))
        environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if in_notebook():
            environment[PANELS] = name
        with Group(["-m", "toolkit.cli.launch", name, str(os.getpid())], processes, folder, environment) as group:
            relay = _Relay(group.logs, folder)
            try:
                _wait(group, folder, relay)
            except KeyboardInterrupt:
                group.interrupt()
                _wait(group, folder, relay)  # A second interrupt leaves the block, which kills the processes.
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
            raise TypeError(f"it uses the notebook's {kind.__name__}, which belongs to one process")
        return super().reducer_override(value)


def _write_call(path: Path, call: tuple[Any, ...]) -> None:
    """Pickle the source of the notebook's cells, for tracebacks, and then the call."""
    # A cell's entry has no modification time, because it has no file.
    cells = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
    with path.open("wb") as file:
        pickle.dump(cells, file)
        try:
            _Pickler(file).dump(call)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise ToolkitError(
                f"The function cannot be sent to other processes: {first_line(error)}. Create that inside the function."
            ) from error


def _wait(group: Group, folder: Path, relay: "_Relay") -> None:
    """Wait until every process has ended or failed, or until `GRACE_SECONDS` after the first failure."""
    deadline = float("inf")
    while True:
        statuses = group.statuses()
        failed = [bool(status) or _outcome(folder, rank, "error").exists() for rank, status in enumerate(statuses)]
        relay()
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
            why = " The system may have run out of memory." if status == -9 else ""
            raise ToolkitError(f"Process {rank} {describe_status(status)} before its function returned.{why}")
    for error in _errors(group, folder):
        raise error
    path = _outcome(folder, 0, "result")
    if not path.exists():
        raise ToolkitError("A process crashed as it ended, and the main one had not returned by then.")
    return pickle.loads(path.read_bytes())


def _errors(group: Group, folder: Path) -> list[BaseException]:
    """Return the errors. A `ToolkitError` comes last, since it may only say that another process has failed."""
    paths = (_outcome(folder, rank, "error") for rank in range(len(group.logs)))
    errors = [pickle.loads(path.read_bytes()) for path in paths if path.exists()]
    return sorted(errors, key=lambda error: isinstance(error, ToolkitError))


class _Relay:
    """Shows, at each call, what the processes have printed or drawn since the last call."""

    def __init__(self, logs: list[Path], folder: Path) -> None:
        self._folder = folder
        self._read = dict.fromkeys(logs, 0)
        self._decoders = {log: codecs.getincrementaldecoder("utf-8")("replace") for log in logs}
        self._panels: dict[Path, Panel] = defaultdict(Panel)

    def __call__(self) -> None:
        for log, decoder in self._decoders.items():
            with log.open("rb") as file:
                file.seek(self._read[log])
                text = decoder.decode(file.read())
                self._read[log] = file.tell()
            print(text, end="", flush=bool(text))
        for path in sorted(self._folder.glob("*.html")):
            taken = path.replace(path.with_suffix(".shown"))  # A newer panel may be written while this one is read.
            self._panels[path].show(taken.read_text(encoding="utf-8"))


def _work(folder: Path, parent: int) -> None:
    """Be one of the launched processes: make the call that is in `folder`, and leave its outcome there."""
    rank = int(os.environ.get("RANK", "0"))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    watch = threading.Thread(target=_end_with, args=(parent,), daemon=True)
    watch.start()
    try:
        with (folder / CALL).open("rb") as file:
            linecache.cache.update(pickle.load(file))
            function, args, kwargs = pickle.load(file)
        result = function(*args, **kwargs)
        _write(_outcome(folder, rank, "result"), _pickled_result(None if rank else result))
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


def _pickled_result(result: Any) -> bytes:
    try:
        if type(result).__name__ == "DistributedDataParallel":
            raise TypeError("DDP's wrapper belongs to its process group")
        return cloudpickle.dumps(result)
    except Exception as error:
        raise ToolkitError(
            f"The function has finished, but its result cannot be sent back: {first_line(error)}. Return plain values, "
            "such as run.results or a state_dict."
        ) from error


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
