"""Before they communicate, ranks say which call they are in. One that is alone in its call would wait for ever."""

import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from enum import Enum

import torch
import torch.distributed as dist
from accelerate import Accelerator

from toolkit.base.errors import ToolkitError
from toolkit.distributed.ranks import step_group, training_timeout


class Call(Enum):
    """Where a rank is, or why it wants to stop. The values are for messages."""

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


# Ranks wait in these whenever one of them is busy with work of its own, so a long wait there says nothing.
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


def roll_call(accelerator: Accelerator, own: Call, compatible: Collection[Call] = (), digest: int = 0) -> set[Call]:
    """The calls that the ranks are in. All of them raise unless those are one, or all among `compatible`.

    It is a few bytes between CPUs, so no device waits for it. A rank that does not come within the training group's
    timeout is named in an error. The ranks must also agree on the `digest` of the data that they have drawn.
    """
    if accelerator.num_processes == 1:
        return {own}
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
    rank = accelerator.process_index
    if not _ends_within(work, SHORT_WAIT):
        store = step_group(accelerator).get_group_store()
        timeout = training_timeout(accelerator)
        with suppress(RuntimeError):  # the store's host may have ended
            store.set(f"waiting/{rank}", "")
        if not _ends_within(work, min(LONG_WAIT, timeout)) and own not in ROUTINE:
            print(  # not `note`: this may be any process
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
    """Whether it succeeds or fails. Only this wait times out, and not the work."""
    if time > timedelta(0):  # to torch, zero is for ever
        with suppress(RuntimeError):
            work.wait(time)
    return work.is_completed()


def _missing(store: dist.Store, processes: int) -> str:
    """The ranks that are not waiting too. They are looked up in a thread, since the store's host may be frozen."""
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
