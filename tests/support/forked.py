"""Lets the toolkit's own `Group` take its processes from the tests' server, and so skip the imports."""

import multiprocessing
import os
import runpy
import sys

import numpy as np
import torch

from tests.support.processes import CONTEXT, start_server


class Forked:
    """A real process, with as much of `Popen` as a `Group` uses."""

    def __init__(self, arguments, environment, log):
        start_server()
        log.write_bytes(b"")
        self._process = CONTEXT.Process(target=_python, args=(list(arguments), environment, log))
        self._process.start()
        self.pid, self.kill, self.wait = self._process.pid, self._process.kill, self._process.join

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)


def _python(arguments, environment, log):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = open(output, "w", 1, encoding="utf-8")  # noqa: SIM115
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    torch.seed()
    np.random.seed()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.modules.pop(sys.argv[0], None)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")
