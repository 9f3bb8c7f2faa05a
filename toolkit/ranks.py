"""Slow work between ranks: nobody times out, and an error on one rank is raised on all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist
from accelerate import Accelerator

from toolkit.errors import ToolkitError

T = TypeVar("T")

_patient_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def patient_group(accelerator: Accelerator) -> dist.ProcessGroup | None:
    """A CPU group that waits as long as its peers live. The training group keeps its own, short timeout."""
    if accelerator.num_processes == 1:
        return None
    if dist.group.WORLD not in _patient_groups:
        _patient_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timedelta(days=14))
    return _patient_groups[dist.group.WORLD]


def on_all(accelerator: Accelerator, work: Callable[[], T]) -> list[T]:
    """Run `work` on every rank, and return every rank's result."""
    patient_group(accelerator)  # made now, while the ranks are still together
    try:
        result = work()
    except Exception as error:
        _meet(accelerator, error=error)
        raise
    return _meet(accelerator, result)


def on_main(accelerator: Accelerator, work: Callable[[], T]) -> T:
    """Run `work` on the main process, and return its result on every rank."""
    results: list[Any] = on_all(accelerator, lambda: work() if accelerator.is_main_process else None)
    return results[0]


@contextmanager
def main_first(accelerator: Accelerator) -> Iterator[None]:
    """Run the block on the main process and then on the others, which find its downloads and caches.

    Unlike `accelerator.main_process_first()`, the wait has no timeout, and a failure ends every rank at once.
    The block must not communicate between ranks.
    """
    patient_group(accelerator)
    if not accelerator.is_main_process:
        _meet(accelerator)
    try:
        yield
    except Exception as error:
        _meet(accelerator, error=error)
        raise
    if accelerator.is_main_process:
        _meet(accelerator)
    _meet(accelerator)


def _meet(accelerator: Accelerator, result: Any = None, error: Exception | None = None) -> list[Any]:
    """Exchange results. Ranks that did not fail raise the first failure; one that did re-raises its own."""
    if accelerator.num_processes == 1:
        return [result]
    failure = None
    if isinstance(error, ToolkitError):
        failure = str(error)
    elif error is not None:
        failure = f"Process {accelerator.process_index} failed with {type(error).__name__}: {error}"
    outcomes: list[Any] = [None] * accelerator.num_processes
    dist.all_gather_object(outcomes, (result, failure), group=patient_group(accelerator))
    failures = [message for _, message in outcomes if message is not None]
    if failures and error is None:
        raise ToolkitError(failures[0])
    return [value for value, _ in outcomes]
