"""Before they communicate, ranks say which call they are in. One that is alone in its call would wait for ever."""

import sys
from contextlib import suppress
from datetime import timedelta
from typing import Literal, get_args

import torch
import torch.distributed as dist
from accelerate import Accelerator

from toolkit.errors import ToolkitError
from toolkit.ranks import patient_group

Call = Literal[
    "a new epoch",
    "a batch of its own",
    "the end of its stream",
    "backward",
    "evaluate",
    "progress.save",
    "the run's next step",
    "run.stop",
    "a stop signal",
    "Ctrl-C",
    "the time limit",
    "a failed save",
    "the last backward pass",
    "the end of its memory",
    "run.evaluate()",
    "run.evaluate(data)",
    "run.save",
    "run.export",
]
CALLS: tuple[Call, ...] = get_args(Call)
# Ranks wait in these whenever one of them is busy with work of its own, so a long wait there says nothing.
ROUTINE: tuple[Call, ...] = ("a new epoch", "backward", "the last backward pass", "the run's next step")
ROUTINE += ("a batch of its own", "the end of its stream")
LONG_WAIT = timedelta(minutes=1)


def roll_call(accelerator: Accelerator, mine: Call, compatible: tuple[Call, ...] = ()) -> set[Call]:
    """The calls that the ranks are in. All of them raise unless those are one, or all among `compatible`.

    It is a few bytes between CPUs, so no device waits for it.
    """
    if accelerator.num_processes == 1:
        return {mine}
    callers = torch.tensor([accelerator.process_index if call == mine else -1 for call in CALLS], device="cpu")
    work = dist.all_reduce(callers, dist.ReduceOp.MAX, patient_group(accelerator), async_op=True)
    _wait(work, accelerator.process_index, mine)
    present = {call: rank for call, rank in zip(CALLS, callers.tolist(), strict=True) if rank >= 0}
    if len(present) > 1 and not present.keys() <= set(compatible):
        places = " while ".join(f"process {rank} reached {call}" for call, rank in present.items())
        raise ToolkitError(
            f"The processes went different ways: {places}. Make the call on every process. To share a decision, "
            "use accelerator.set_trigger() and accelerator.check_trigger()."
        )
    return set(present)


def _wait(work: dist.Work, rank: int, mine: Call) -> None:
    if mine not in ROUTINE:
        with suppress(RuntimeError):  # only this wait times out; a real failure is raised again below
            work.wait(LONG_WAIT)
        if not work.is_completed():
            print(  # not `note`: this may be any process
                f"Note: process {rank} is still waiting for the others in {mine}. If they are at a barrier, such as "
                "wait_for_everyone(), they will never come: make the call on every process.",
                file=sys.stderr,
            )
    try:
        work.wait()
    except RuntimeError as error:
        raise ToolkitError(
            f"Process {rank} reached {mine}, but another process has ended. If that one failed, see its error. "
            "Otherwise make the call on every process."
        ) from error
