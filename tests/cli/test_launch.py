"""`tk.launch`. tests/test_notebooks.py calls it from a real kernel."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from accelerate import Accelerator

import toolkit as tk

pytestmark = pytest.mark.usefixtures("quick_processes")


class Odd(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_a_closure_runs_on_each_process_and_the_main_ones_result_and_all_output_come_back(capsys):
    offset = torch.tensor([10])

    def gather(scale, *, word):
        accelerator = Accelerator()
        print(word, accelerator.process_index)
        return accelerator.process_index, accelerator.gather(offset + scale * accelerator.process_index).tolist()

    assert tk.launch(gather, 2, word="naïve", processes=3) == (0, [10, 12, 14])
    assert {f"naïve {rank}" for rank in range(3)} <= set(capsys.readouterr().out.splitlines())
    assert tk.launch(gather, 2, word="", processes=1) == (0, [10])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "kind", "message"),
    [
        (lambda: {}["key"], KeyError, r"(?s)On process 1:.*\{\}\[\"key\"\]"),
        (lambda: (_ for _ in ()).throw(Odd(1, 2)), RuntimeError, "Odd: 1 and 2"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), tk.ToolkitError, "Process 1 was killed by SIGKILL"),
    ],
)
@pytest.mark.parametrize("waiting", ["in a collective", "in main_first"])
def test_the_real_error_is_raised_and_not_what_it_causes_in_the_others(failure, kind, message, waiting):
    def work():
        accelerator = tk.create_accelerator()
        if waiting == "in main_first":
            with tk.main_first(accelerator):
                return accelerator.is_main_process or failure()
        return accelerator.wait_for_everyone() if accelerator.is_main_process else failure()

    with pytest.raises(kind, match=message):
        tk.launch(work, processes=2)


def test_what_cannot_travel_is_named():
    accelerator, lock = tk.create_accelerator(), threading.Lock()
    with pytest.raises(tk.ToolkitError, match="uses the notebook's Accelerator"):
        tk.launch(lambda: accelerator.device, processes=2)
    with pytest.raises(TypeError, match=r"cannot pickle.*lock"):
        tk.launch(lambda: lock.locked(), processes=2)
    with pytest.raises(TypeError, match=r"cannot pickle.*generator"):
        tk.launch(lambda: (n for n in ()), processes=1)


def test_an_encoder_from_a_cell_is_not_cached_under_the_workers_own_source():
    def keys():
        from toolkit.data.examples import _code_print

        return [_code_print(type("FromACell", (tk.Encoder,), {"__module__": "__main__"})) for _ in range(2)]

    first, second = tk.launch(keys, processes=1)
    assert first != second


def test_no_process_outlives_a_parent_that_is_killed(tmp_path):
    code = f"""
import os, pathlib, signal, time, toolkit.cli.launch as functions
functions.device_count = lambda: 0  # which spares importing torch
def work(parent):
    pathlib.Path({str(tmp_path / "pid")!r}).write_text(str(os.getpid()))
    os.kill(parent, signal.SIGKILL)
    time.sleep(600)
functions.launch(work, os.getpid(), processes=1)
"""
    assert subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}).returncode == -9
    deadline = time.monotonic() + 60
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if (child := psutil.Process(int((tmp_path / "pid").read_text()))).status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(child.pid)
            time.sleep(0.05)
