"""Loading and calling a user's function, which is named as `file.py:function`."""

import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from numbers import Number
from pathlib import Path
from typing import Any

from toolkit.base.errors import ToolkitError, similar_path

GRACE_SECONDS = 10.0  # Interrupted code has this long to stop, before its process is ended.


class _Timeout(BaseException):
    """Interrupts the user's code. It is not an `Exception`, so that the usual handlers let it pass."""


def load_function(option: str, spec: str) -> Callable[..., Any]:
    """Return the function. Its file is run once, and may import its neighbours. `option` is the flag, for messages."""
    source, _, name = spec.rpartition(":")
    path = Path(source).expanduser().resolve()
    if not source.endswith(".py"):
        raise ToolkitError(f"{option} {spec} does not name a function. Write it as file.py:function.")
    if not path.is_file():
        raise ToolkitError(f"{option} {spec}: there is no file {source}.{similar_path(source)}")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    with users_code(f"{option}: loading {source}"):
        names = _run_file(path, path.read_bytes())
    if not callable(names.get(name)):
        own = [key for key, value in names.items() if getattr(value, "__module__", None) == names["__name__"]]
        raise ToolkitError(f"{option}: {source} has no function {name!r}. It defines: {', '.join(own) or 'none'}.")
    return names[name]


@lru_cache(16)
def _run_file(path: Path, _content: bytes) -> dict[str, Any]:
    return runpy.run_path(str(path), run_name=f"_{path.stem}")


def is_number(value: Any) -> bool:
    """Return whether `value` is one number, of Python, NumPy or torch."""
    return isinstance(value, Number) or (getattr(value, "ndim", 1) == 0 and not isinstance(value, str))


@contextmanager
def users_code(subject: str, way_out: str = "") -> Iterator[None]:
    """Turn whatever the block raises into a `ToolkitError` about `subject`. That includes `sys.exit`, even with 0."""
    try:
        yield
    except (Exception, SystemExit) as error:
        problem = " ".join(f"{type(error).__name__}: {error}".split())[:400].rstrip(".")
        raise ToolkitError(f"{subject} raised {problem}. {way_out}".strip()) from error


@contextmanager
def time_limit(seconds: float, message: str) -> Iterator[None]:
    """Raise `ToolkitError(message)` if the block takes longer than `seconds`. With 0, there is no limit.

    The block stays in its thread, since it may use signals or thread-local state. An alarm interrupts it. If it
    survives the alarm, or is outside the main thread and gets none, its process prints the message and ends.
    """
    expired = threading.Event()

    def interrupt(*_: Any) -> None:
        expired.set()
        raise _Timeout

    def end_process() -> None:
        os.write(2, f"Error: {message}\n".encode(errors="replace"))
        os._exit(1)

    with suppress(_Timeout), ExitStack() as undo:
        if seconds:
            watchdog = threading.Timer(seconds + GRACE_SECONDS, end_process)
            watchdog.start()
            undo.callback(watchdog.cancel)
        if seconds and hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread():
            old_handler = signal.signal(signal.SIGALRM, interrupt) or signal.SIG_DFL
            undo.callback(signal.signal, signal.SIGALRM, old_handler)
            old_timer = signal.setitimer(signal.ITIMER_REAL, seconds)
            undo.callback(signal.setitimer, signal.ITIMER_REAL, *old_timer)
        yield
    if expired.is_set():  # The block may have caught the interruption.
        raise ToolkitError(message)
