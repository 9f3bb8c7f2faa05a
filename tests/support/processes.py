"""Real processes in a gloo group, set up as torchrun sets them up.

They are forked from a server that has only imported the libraries, so new ones cost a fraction of a second, where
a launch from the command line costs ten. `accelerate_launch` is for tests of the launcher itself.
"""

import contextlib
import faulthandler
import multiprocessing.forkserver
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from toolkit.distributed.processes import free_port

ROOT = Path(__file__).parents[2]
PATIENCE = float(os.environ.get("TOOLKIT_TEST_PATIENCE", 90))  # seconds, before a process counts as hung
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload", __name__])


@dataclass
class Failure:
    """How a process ended without a result. `kind` is an exception's class name, "exit" or "hang"."""

    kind: str
    message: str
    trace: str = ""


def launch(processes, function, *args, **kwargs):
    """What `function` returns on each rank of `processes` new processes. It must be a module's own function."""
    results = outcomes(processes, function, *args, **kwargs)
    for rank, result in enumerate(results):
        assert not isinstance(result, Failure), f"rank {rank}: {result.kind}: {result.message}\n{result.trace}"
    return results


def start_server():
    """Start the server in the checkout's folder, from which it imports the tests' own modules."""
    with contextlib.chdir(ROOT):
        multiprocessing.forkserver.ensure_running()


def outcomes(processes, function, *args, **kwargs):
    """Like `launch`, with a `Failure` in place of the result of each rank that failed."""
    start_server()
    environment = os.environ | {"TOOLKIT_TEST_PATIENCE": str(PATIENCE)}  # which a test may have raised
    if processes > 1:
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        environment |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    with tempfile.TemporaryDirectory() as folder:
        files, workers = [Path(folder, str(rank)) for rank in range(processes)], []
        for rank, file in enumerate(files):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if processes > 1 else {}
            call = pickle.dumps((function, args, kwargs))
            workers.append(CONTEXT.Process(target=_work, args=(environment | own, call, file)))
            workers[-1].start()
        deadline, results = time.monotonic() + PATIENCE, []
        for worker, file in zip(workers, files, strict=True):
            worker.join(max(0, deadline - time.monotonic()))
            if worker.is_alive():
                worker.kill()
                results.append(Failure("hang", "still running at the deadline"))
            else:
                results.append(
                    pickle.loads(file.read_bytes()) if file.exists() else Failure("exit", f"{worker.exitcode}")
                )
        return results


def accelerate_launch(*arguments, processes=1, flags=(), cwd=ROOT):
    """The finished `accelerate launch` command, with its output as text."""
    command, environment = launch_command(*arguments, processes=processes, flags=flags)
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)


def launch_command(*arguments, processes=1, flags=()):
    several = ["--multi_gpu", "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", processes]
    command += [*(several if processes > 1 else []), *flags, *arguments]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    if environment.pop("ACCELERATE_USE_CPU", None):
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return list(map(str, command)), environment


def _work(environment, call, file):
    os.environ.clear()
    os.environ.update(environment)
    faulthandler.dump_traceback_later(
        float(environment["TOOLKIT_TEST_PATIENCE"]) - 2, file=sys.__stderr__
    )  # where it hangs
    multiprocessing.set_start_method("fork", force=True)  # for loaders' workers, as in a launched script
    torch.set_num_threads(1)
    torch.seed()  # forks would otherwise share the server's generators, which separate processes do not
    np.random.seed()
    try:
        function, args, kwargs = pickle.loads(call)
        result = function(*args, **kwargs)
    except BaseException as error:
        result = Failure(type(error).__name__, str(error), traceback.format_exc())
    file.write_bytes(pickle.dumps(result))
