"""Keeping the processes in step.

`on_main`, `on_all` and `main_first` are for slow work: they never time out, and an error on one rank is raised on all.
`roll_call` is for each step: it turns a call that only some ranks make into an error, where it would otherwise hang.
"""

import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from accelerate import Accelerator

from toolkit.base import private
from toolkit.base.errors import ToolkitError

T = TypeVar("T")
SHARING_SECONDS = 90.0  # NFS may show a new file a minute late.
SLOW_TIMEOUT = timedelta(days=14)
TIMEOUT_MARGIN = timedelta(seconds=10)  # This lets a rank say what it waited for before its group breaks.

SLOW_GROUP = ContextVar("slow_group", default="slow")  # A thread names a group of its own here.
# As in torch, groups belong to the process and not to an Accelerator. They end with the default group.
_groups: WeakKeyDictionary[Any, dict[str, dist.ProcessGroup]] = WeakKeyDictionary()


def slow_group(accelerator: Accelerator) -> dist.ProcessGroup | None:
    """Return a CPU group that waits as long as its peers live, or None on one process."""
    if accelerator.num_processes == 1:
        return None
    groups = _cpu_groups(accelerator)
    name = SLOW_GROUP.get()
    if name not in groups:
        groups[name] = dist.new_group(backend="gloo", timeout=SLOW_TIMEOUT)
    return groups[name]


def step_group(accelerator: Accelerator) -> dist.ProcessGroup:
    """Return a CPU group for small messages within a step. No device waits for it, and it times out."""
    return _cpu_groups(accelerator)["step"]


def _cpu_groups(accelerator: Accelerator) -> dict[str, dist.ProcessGroup]:
    """Return the CPU groups. They are created together, since all ranks must create groups in the same order."""
    groups = _groups.setdefault(dist.group.WORLD, {})
    if not groups:
        groups["slow"] = dist.new_group(backend="gloo", timeout=SLOW_TIMEOUT)
        timeout = private.training_timeout(accelerator.device) + TIMEOUT_MARGIN
        groups["step"] = dist.new_group(backend="gloo", timeout=timeout)
    return groups


def on_all(accelerator: Accelerator, work: Callable[[], T]) -> list[T]:
    """Run `work` on every rank, and return every rank's result."""
    slow_group(accelerator)  # The group must be created while the ranks are still together.
    try:
        result = work()
    except Exception as error:
        _all_gather(accelerator, error=error)
        raise
    return _all_gather(accelerator, result)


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
    slow_group(accelerator)
    if not accelerator.is_main_process:
        _all_gather(accelerator)
    try:
        yield
    except Exception as error:
        _all_gather(accelerator, error=error)
        raise
    if accelerator.is_main_process:
        _all_gather(accelerator)
    _all_gather(accelerator)


def require_shared(accelerator: Accelerator, folder: Path) -> None:
    """Refuse a folder that is not shared by all machines, since each would keep a part of a checkpoint."""
    if accelerator.num_processes == 1:
        return

    def leave_marker() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        marker = folder / f".shared-{uuid.uuid4().hex}"
        marker.touch()
        return marker.name

    def look() -> None:
        deadline = time.monotonic() + SHARING_SECONDS
        while not any(folder.glob(f"{name}*")):  # NFS caches a failed look-up, so list the folder.
            if time.monotonic() > deadline:
                raise ToolkitError(
                    f"Process {accelerator.process_index} does not see what the first writes to {folder}. "
                    "Put the run on a file system that all machines share."
                )
            time.sleep(0.1)

    name = on_main(accelerator, leave_marker)
    try:
        on_all(accelerator, look)
    finally:
        (folder / name).unlink(missing_ok=True)


def _all_gather(accelerator: Accelerator, result: Any = None, error: Exception | None = None) -> list[Any]:
    """Exchange results. If some ranks pass an `error`, the other ranks raise the first of those."""
    if accelerator.num_processes == 1:
        return [result]
    failure = None
    if isinstance(error, ToolkitError):
        failure = str(error)
    elif error is not None:
        failure = f"Process {accelerator.process_index} failed with {type(error).__name__}: {error}"
    outcomes: list[Any] = [None] * accelerator.num_processes
    try:
        dist.all_gather_object(outcomes, (result, failure), group=slow_group(accelerator))
    except RuntimeError as lost:
        raise error or ToolkitError("Another process has ended. If it failed, see its error.") from lost
    failures = [message for _, message in outcomes if message is not None]
    if failures and error is None:
        raise ToolkitError(failures[0])
    return [value for value, _ in outcomes]


class Call(Enum):
    """The call that a rank is in, or its reason to stop. The values appear in messages."""

    NEW_EPOCH = "a new epoch"
    OWN_BATCH = "a batch of its own"
    END_OF_STREAM = "the end of its stream"
    BACKWARD = "backward"
    EVALUATE = "evaluate"
    PROGRESS_SAVE = "progress.save"
    NEXT_STEP = "the run's next step"
    STOP = "run.stop"
    STOP_SIGNAL = "a stop signal"
    CTRL_C = "Ctrl-C"
    TIME_LIMIT = "the time limit"
    FAILED_SAVE = "a failed save"
    WHOLE_BATCH = "whole_batch"
    LAST_BACKWARD = "the last backward pass"
    OUT_OF_MEMORY = "the end of its memory"
    RUN_EVALUATE = "run.evaluate()"
    RUN_EVALUATE_OTHER = "run.evaluate(data)"
    RUN_SAVE = "run.save"
    RUN_EXPORT = "run.export"


# Ranks wait in these calls whenever another rank is busy, so a long wait there is not worth a note.
ROUTINE = {Call.NEW_EPOCH, Call.OWN_BATCH, Call.END_OF_STREAM, Call.BACKWARD, Call.LAST_BACKWARD, Call.NEXT_STEP}
ROUTINE |= {Call.WHOLE_BATCH}
SHORT_WAIT = timedelta(seconds=1)
LONG_WAIT = timedelta(minutes=1)
STORE_SECONDS = 5
DIFFERENT_DATA = (
    "The loader gives different data on different processes, so sharding it would lose some. Give every process the "
    "whole data, seed any random split, sampler or stream alike on all of them, and update a sampler with the same "
    "values on all. For a stream that is split by process on purpose, pass presplit=True."
)


def require_joined(accelerator: Accelerator) -> None:
    """Refuse an Accelerator that takes itself for alone, though the launcher has started several processes."""
    if accelerator.num_processes == 1 and "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ToolkitError(
            "The launcher started several processes, but this Accelerator has not joined them, so each would train "
            "alone. Create it with toolkit.create_accelerator(), or with Accelerator(cpu=True)."
        )


def roll_call(accelerator: Accelerator, own: Call, compatible: Collection[Call] = (), digest: int = 0) -> set[Call]:
    """Return the calls that the ranks are in. Raise on all ranks if those differ and are not all `compatible`.

    The ranks exchange a few bytes between CPUs, so no device waits. They must also agree on the `digest` of the data
    that they have drawn. A rank that does not arrive within the training group's timeout is named in an error.
    """
    if accelerator.num_processes == 1:
        require_joined(accelerator)
        return {own}
    # One maximum gives the highest digest, the lowest digest, and a rank for each call that any rank is in.
    answer = [digest, -digest, *(accelerator.process_index if call == own else -1 for call in Call)]
    answers = torch.tensor(answer, device="cpu")
    work = dist.all_reduce(answers, dist.ReduceOp.MAX, step_group(accelerator), async_op=True)
    _wait(accelerator, work, own)
    highest, negated_lowest, *callers = answers.tolist()
    present = {call: rank for call, rank in zip(Call, callers, strict=True) if rank >= 0}
    if len(present) > 1 and not present.keys() <= set(compatible):
        places = " while ".join(f"process {rank} reached {call.value}" for call, rank in present.items())
        raise ToolkitError(
            f"The processes went different ways: {places}. Make the call on every process. To share a decision, "
            "use accelerator.set_trigger() and accelerator.check_trigger()."
        )
    if highest != -negated_lowest:
        raise ToolkitError(DIFFERENT_DATA)
    return set(present)


def _wait(accelerator: Accelerator, work: dist.Work, own: Call) -> None:
    """Wait for a roll call. A rank that has to wait says so in the store, so that a timeout can name the others."""
    rank = accelerator.process_index
    if not _ends_within(work, SHORT_WAIT):
        store = step_group(accelerator).get_group_store()
        timeout = private.training_timeout(accelerator.device)
        with suppress(RuntimeError):  # The store's host may have ended.
            store.set(f"waiting/{rank}", "")
        if not _ends_within(work, min(LONG_WAIT, timeout)) and own not in ROUTINE:
            print(  # `note` would print only on the main process.
                f"Note: process {rank} is still waiting for the others in {own.value}. If they are at a barrier, "
                "such as wait_for_everyone(), they will never come: make the call on every process.",
                file=sys.stderr,
            )
        if not _ends_within(work, timeout - LONG_WAIT):
            raise ToolkitError(
                f"Process {rank} waited {timeout.total_seconds():,.0f} s in {own.value} for "
                f"{_missing(store, accelerator.num_processes)}. If work on one process takes that long, pass "
                "create_accelerator a longer timeout, in kwargs_handlers=[InitProcessGroupKwargs(timeout=...)]."
            )
        with suppress(RuntimeError):
            store.delete_key(f"waiting/{rank}")
    try:
        work.wait()
    except RuntimeError as error:
        raise ToolkitError(
            f"Process {rank} reached {own.value}, but another process has ended. If that one failed, see its error. "
            "Otherwise make the call on every process."
        ) from error


def _ends_within(work: dist.Work, time: timedelta) -> bool:
    """Return whether `work` succeeds or fails within `time`. If it does not, it keeps running."""
    if time > timedelta(0):  # To torch, zero means no limit.
        with suppress(RuntimeError):
            work.wait(time)
    return work.is_completed()


def _missing(store: dist.Store, processes: int) -> str:
    """Name the ranks that are not waiting. The look-up runs in a thread, since the store's host may be frozen."""
    answers = []

    def look_up() -> None:
        with suppress(RuntimeError):
            answers.append([rank for rank in range(processes) if not store.check([f"waiting/{rank}"])])

    thread = threading.Thread(target=look_up, daemon=True)
    thread.start()
    thread.join(STORE_SECONDS)
    if not answers:
        return "the others, and the machine of process 0 does not answer"
    return ", ".join(f"process {rank}" for rank in answers[0]) or "processes that are waiting too"
