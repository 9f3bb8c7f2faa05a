"""Before they communicate, ranks say which call they are in. One that is alone in its call would wait for ever."""

from typing import Literal, get_args

import torch
import torch.distributed as dist
from accelerate import Accelerator

from toolkit.errors import ToolkitError
from toolkit.ranks import patient_group

Call = Literal[
    "a new epoch",
    "backward",
    "evaluate",
    "progress.save",
    "the run's next step",
    "run.stop",
    "run.evaluate()",
    "run.evaluate(data)",
    "run.save",
    "run.export",
]
CALLS: tuple[Call, ...] = get_args(Call)


def roll_call(accelerator: Accelerator, mine: Call, compatible: tuple[Call, ...] = ()) -> set[Call]:
    """The calls that the ranks are in. All of them raise unless those are one, or all among `compatible`.

    It is a few bytes between CPUs, so no device waits for it.
    """
    if accelerator.num_processes == 1:
        return {mine}
    callers = torch.tensor([accelerator.process_index if call == mine else -1 for call in CALLS], device="cpu")
    dist.all_reduce(callers, dist.ReduceOp.MAX, patient_group(accelerator))
    present = {call: rank for call, rank in zip(CALLS, callers.tolist(), strict=True) if rank >= 0}
    if len(present) > 1 and not present.keys() <= set(compatible):
        places = " while ".join(f"process {rank} reached {call}" for call, rank in present.items())
        raise ToolkitError(
            f"The processes went different ways: {places}. Make the call on every process. To share a decision, "
            "use accelerator.set_trigger() and accelerator.check_trigger()."
        )
    return set(present)
