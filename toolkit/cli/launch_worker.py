"""One process of a `launch`: `python -m toolkit.cli.launch_worker FOLDER PARENT`."""

import linecache
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import cloudpickle
import psutil

from toolkit.base import atomic
from toolkit.base.errors import ToolkitError, first_line
from toolkit.distributed.processes import leave_process_group

CALL = "call.pickle"


def outcome_path(folder: Path, rank: int, kind: Literal["result", "error"]) -> Path:
    return folder / f"{kind}-{rank}.pickle"


def main(folder: Path, parent: int) -> None:
    rank = int(os.environ.get("RANK", "0"))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    watch = threading.Thread(target=_end_with, args=(parent,), daemon=True)
    watch.start()
    try:
        with (folder / CALL).open("rb") as file:
            linecache.cache.update(pickle.load(file))
            function, args, kwargs = pickle.load(file)
        result = function(*args, **kwargs)
        _write(outcome_path(folder, rank, "result"), _pickled_result(None if rank else result))
    except BaseException as error:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _write(outcome_path(folder, rank, "error"), _pickled_error(error, rank))
        watch.join()  # ending now would break the others' connections, and their errors would hide this one
    else:
        leave_process_group()


def _end_with(parent: int) -> None:
    """A notebook that is restarted must leave no process holding a GPU. A run saves at this signal."""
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
    """With its traceback as a note, which pickling keeps."""
    where = f"On process {rank}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:  # as where its constructor takes other arguments than it keeps
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(where)
    return cloudpickle.dumps(copy)


def _write(path: Path, content: bytes) -> None:
    draft = atomic.draft_of(path)
    draft.write_bytes(content)
    draft.replace(path)


if __name__ == "__main__":
    del __file__  # a cell's classes say that they are from __main__, and caches would take this for their source
    main(Path(sys.argv[1]), int(sys.argv[2]))
