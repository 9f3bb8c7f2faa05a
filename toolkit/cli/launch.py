"""Running a notebook's function on several processes.

They are started afresh, where Accelerate's `notebook_launcher` forks: a fork cannot use a device that its parent has
used, and may hang on its parent's threads.
"""

import codecs
import linecache
import marshal
import os
import pickle
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

import cloudpickle

from toolkit.base.console import in_notebook, interruption, note
from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.run_files import HELD_LOCKS
from toolkit.cli.launch_worker import CALL, outcome_path
from toolkit.distributed.processes import Group, describe_status, device_count
from toolkit.reporting.live import PANELS, Panel

T = TypeVar("T")
GRACE_SECONDS = 2.0  # after a failure, for the other processes to end in good order or tell of theirs


def launch(function: Callable[..., T], /, *args: Any, processes: int, **kwargs: Any) -> T:
    """Call `function(*args, **kwargs)` on that many new processes, and return the main process's result.

    It may be defined in a cell, and gets copies of the variables that it uses. It creates its own `Accelerator` or
    `Run`. An error on any process ends them all, and is raised here. An interrupt is passed on, so a run saves.
    """
    if not callable(function):
        raise ToolkitError("launch takes a function, and then its arguments: launch(train, settings, processes=2).")
    if not isinstance(processes, int) or processes < 1:
        raise ToolkitError(f"processes must be a whole number from 1, not {processes!r}.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ToolkitError("This is one of several launched processes already. Call the function itself.")
    devices = device_count()
    if 0 < devices < processes:
        note(f"there is no GPU for each, so the {processes} processes run on the CPU. Ask for {devices} to avoid that.")
    for lock in list(HELD_LOCKS):  # The processes may go on with a loop that was interrupted here.
        lock.release(force=True)

    with tempfile.TemporaryDirectory(prefix="toolkit-launch-") as name:
        folder = Path(name)
        _write_call(folder / CALL, (function, args, kwargs))
        environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment |= {PANELS: name} if in_notebook() else {}
        with Group(
            ["-m", "toolkit.cli.launch_worker", name, str(os.getpid())], processes, folder, environment
        ) as group:
            relay = _Relay(group.logs, folder)
            try:
                _wait(group, folder, relay)
            except KeyboardInterrupt:
                group.interrupt()
                _wait(group, folder, relay)  # a second interrupt leaves this, and kills them
                failure = next((e for e in _errors(group, folder) if not isinstance(e, KeyboardInterrupt)), None)
                if failure:
                    raise failure from None  # such as that of the save
            else:
                return _result(group, folder)
    raise interruption()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:  # cloudpickle would drop its file's name, and with it a traceback's lines
            return marshal.loads, (marshal.dumps(value),)
        if kind.__module__ in ("accelerate.accelerator", "toolkit.run.run"):
            raise TypeError(f"it uses the notebook's {kind.__name__}, which belongs to one process")
        return super().reducer_override(value)


def _write_call(path: Path, call: tuple[Any, ...]) -> None:
    """The cells' source goes first, for tracebacks. Only entries with no file have no time."""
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
    """Until all have ended or failed, or one has failed and the others have had their time."""
    deadline = float("inf")
    while True:
        statuses = group.statuses()
        failed = [bool(status) or outcome_path(folder, rank, "error").exists() for rank, status in enumerate(statuses)]
        relay()
        if time.monotonic() > deadline or all(f or s is not None for f, s in zip(failed, statuses, strict=True)):
            return
        if any(failed):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.1)


def _result(group: Group, folder: Path) -> Any:
    """A process that died is the cause of the others' errors."""
    for rank, status in enumerate(group.statuses()):
        if status is not None and not any(outcome_path(folder, rank, kind).exists() for kind in ("result", "error")):
            why = " The system may have run out of memory." * (status == -9)
            raise ToolkitError(f"Process {rank} {describe_status(status)} before its function returned.{why}")
    for error in _errors(group, folder):
        raise error
    path = outcome_path(folder, 0, "result")
    if not path.exists():
        raise ToolkitError("A process crashed as it ended, and the main one had not returned by then.")
    return pickle.loads(path.read_bytes())


def _errors(group: Group, folder: Path) -> list[BaseException]:
    """The toolkit's own come last, since they may only tell of another process's."""
    paths = (outcome_path(folder, rank, "error") for rank in range(len(group.logs)))
    errors = [pickle.loads(path.read_bytes()) for path in paths if path.exists()]
    return sorted(errors, key=lambda error: isinstance(error, ToolkitError))


class _Relay:
    """Each call shows what the processes have printed or drawn since the last."""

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
            taken = path.replace(path.with_suffix(".shown"))  # a newer one may be on its way
            self._panels[path].show(taken.read_text(encoding="utf-8"))
