"""Stopping a run in good order, on a signal or at its time limit. Neither changes the run's result."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil

from toolkit.base.console import in_notebook
from toolkit.settings.run import Settings, seconds_in

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]
UNFINISHED = 75  # This is EX_TEMPFAIL in sysexits.h, which means "try again later".
LAUNCHER_VARIABLES = ("ACCELERATE_MIXED_PRECISION", "TORCHELASTIC_RUN_ID")
ECHO_SECONDS = 1.0  # A launcher passes on the Ctrl-C that the terminal has already sent.
LAST_SAVE_SHARE = 0.02  # This share of the time limit is kept for a save whose cost is not known yet.


class Preemption:
    """Watches one process's signals and clock. The processes share what they have seen after each step."""

    def __init__(self, settings: Settings) -> None:
        self._limit = seconds_in(settings.time_limit) if settings.time_limit else None
        # A job's clock runs from the process's start. A notebook's kernel may be days old.
        age = 0 if in_notebook() else time.time() - psutil.Process().create_time()
        self._began = time.monotonic() - age
        self._launcher = os.getppid() if any(name in os.environ for name in LAUNCHER_VARIABLES) else None
        self._signal: int | None = None
        self._signalled_at = time.monotonic()
        self._stepped_at = time.monotonic()
        self._longest_step = 0.0
        self._defers = False
        self._has_deferred = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Make a signal only ask for a stop. A second Ctrl-C still interrupts at once."""
        self._signal = None
        self._stepped_at = time.monotonic()
        with ExitStack() as handlers:
            for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
                handlers.callback(signal.signal, number, signal.signal(number, self._handle) or signal.SIG_DFL)
            yield

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Make even a second Ctrl-C wait until exit, so that a notebook never goes on from half an update."""
        self._defers = True
        self._has_deferred = False
        try:
            yield
        finally:
            self._defers = False
        if self._has_deferred:
            raise KeyboardInterrupt

    def _handle(self, number: int, _frame: Any) -> None:
        if self._signal is None:
            self._signal = number
            self._signalled_at = time.monotonic()
            again = " Interrupt again to stop at once." if number == signal.SIGINT else ""
            with suppress(OSError):  # `print` could be in the middle of a write, and the pipe may be gone.
                os.write(2, f"\n{signal.Signals(number).name}: saving after this step.{again}\n".encode())
        elif number == self._signal == signal.SIGINT and time.monotonic() - self._signalled_at > ECHO_SECONDS:
            if not self._defers:
                raise KeyboardInterrupt
            self._has_deferred = True

    def after_step(self) -> None:
        """Time the step, together with everything else that the loop did, such as an evaluation."""
        now = time.monotonic()
        self._longest_step = max(self._longest_step, now - self._stepped_at)
        self._stepped_at = now

    @property
    def interrupted(self) -> bool:
        return self._signal == signal.SIGINT

    @property
    def signalled(self) -> bool:
        """Whether a signal has come, or the launcher has died. SIGUSR1 kills a launcher, and is not passed on."""
        return self._signal is not None or self._launcher not in (None, os.getppid())

    def out_of_time(self, longest_save: float) -> bool:
        """Return whether another step and a save, each twice as slow as the slowest so far, would pass the limit."""
        if self._limit is None:
            return False
        needed = 2 * self._longest_step + max(2 * longest_save, LAST_SAVE_SHARE * self._limit)
        return time.monotonic() - self._began + needed >= self._limit


def ignore_signals(_worker: int) -> None:
    """Make a loader's worker ignore stop signals, because its death would end the step.

    It still obeys its parent, which ends any workers when it exits. Only Linux tells who sent a signal.
    """

    def obey_parent() -> None:
        parent = multiprocessing.parent_process()  # not os.getppid(), which may be a fork server
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != (parent and parent.pid):
            pass
        os._exit(0)

    for number in set(SIGNALS) - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_parent, daemon=True).start()
