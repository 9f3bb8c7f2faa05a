import contextlib
import io
import os
import time
from datetime import timedelta

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import toolkit as tk
from tests.support.processes import accelerate_launch, launch, outcomes
from toolkit.distributed import ranks


def loss_fn(model, batch):
    return model(batch)[:, 0]


def loop(folder, call, shared):
    accelerator, loader = tk.create_accelerator("fp32"), DataLoader(torch.ones(6, 1))
    model = accelerator.prepare(nn.Linear(1, 1))
    progress, found = tk.resume(accelerator, folder), []
    for window in progress.windows(loader):
        tk.backward(accelerator, model, window, loss_fn)
        wanted = accelerator.is_main_process and progress.step == 2
        if shared and wanted:
            accelerator.set_trigger()
        if accelerator.check_trigger() if shared else wanted:
            found.append(
                tk.evaluate(accelerator, model, loader, loss_fn).examples if call == "evaluate" else progress.save()
            )
    return found


@pytest.mark.parametrize("call", ["evaluate", "progress.save"])
def test_a_helper_called_on_one_rank_is_an_error_on_all_and_no_deadlock(tmp_path, call):
    """H2."""
    for failure in outcomes(2, loop, tmp_path, call, shared=False):
        assert failure.kind == "ToolkitError"
        assert f"process 1 reached backward while process 0 reached {call}" in failure.message


def test_the_way_out_that_the_error_names_works(tmp_path):
    """H2."""
    assert launch(2, loop, tmp_path, "evaluate", shared=True) == [[6], [6]]


def export_alone(folder):
    run = tk.Run(nn.Linear(1, 1), torch.ones(2, 1), loss_fn, tk.Settings(output_dir=folder, precision="fp32"))
    if run.accelerator.is_main_process:
        run.export()


def test_a_call_after_the_other_ranks_have_ended_is_named(tmp_path):
    failure, _ = outcomes(2, export_alone, tmp_path)
    assert failure.kind == "ToolkitError"
    assert "reached run.export, but another process has ended" in failure.message


def come_late():
    accelerator, ranks.LONG_WAIT = tk.create_accelerator("fp32"), timedelta(seconds=0.1)
    ranks.roll_call(accelerator, ranks.Call.BACKWARD)
    time.sleep(3 if accelerator.is_main_process else 0)
    with contextlib.redirect_stderr(io.StringIO()) as told:
        return ranks.roll_call(accelerator, ranks.Call.RUN_SAVE), told.getvalue()


@pytest.mark.slow
def test_a_rank_that_waits_long_says_so_and_goes_on_waiting():
    _, (calls, told) = launch(2, come_late)
    assert calls == {ranks.Call.RUN_SAVE}
    assert "process 1 is still waiting for the others in run.save" in told


STUCK = """
import sys, time, torch, toolkit as tk
from datetime import timedelta
from accelerate import InitProcessGroupKwargs

def main(settings):
    patience = InitProcessGroupKwargs(backend="gloo", timeout=timedelta(seconds=8))
    accelerator = tk.create_accelerator("fp32", kwargs_handlers=[patience])
    run = tk.Run(torch.nn.Linear(1, 1), torch.ones(8, 1), lambda m, x: m(x)[:, 0], settings, accelerator=accelerator)
    for batch in run:
        run.step(batch)
        if run.steps_done == 2 and accelerator.process_index == 1:
            time.sleep(800)

tk.run_command(main, tk.Settings)
"""


@pytest.mark.slow
def test_a_stuck_rank_is_named_after_the_training_timeout_and_the_job_fails(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "1"  # the stuck one hears a signal only as a wish to save
    ended = accelerate_launch(tmp_path / "stuck.py", "--steps", 5, "--output-dir", tmp_path / "run", processes=3)
    assert ended.returncode != 0
    assert "waited 8 s in the run's next step for process 1. " in ended.stderr
