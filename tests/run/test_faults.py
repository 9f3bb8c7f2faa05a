"""Real signals to real processes, the clock, a full disk and a second job."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import ROOT, launch, launch_command, outcomes
from tests.support.runs import TRAIN, VALID, checkpoints, settings
from tests.support.runs import train_shallow as train
from toolkit.run.signals import ignore_signals
from toolkit.settings.run import seconds_in


def train_with(folder, trouble, *arguments, **changes):
    """`trouble(run, *arguments)` happens inside step 6's forward pass, on the last rank."""
    fired = []

    class Troubled(tk.CausalLM):
        def __call__(self, model, batch):
            if run.steps_done == 5 and model.training and run.accelerator.is_last_process and not fired:
                run._checkpoints.wait()  # so that the trouble does not meet step 5's save
                fired.append(trouble(run, *arguments))
            return super().__call__(model, batch)

    run = tk.Run(models.shallow(dropout=0.2), TRAIN, Troubled(), settings(folder, **changes), valid=VALID)
    return run.fit()


def signal_self(run, number):
    for process in [*multiprocessing.active_children(), psutil.Process()]:
        os.kill(process.pid, number)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "processes", "workers", "ending"),
    [
        (signal.SIGTERM, 1, 1, ("SystemExit", "75")),
        (signal.SIGUSR1, 2, 0, ("SystemExit", "75")),
        (signal.SIGINT, 3, 0, ("KeyboardInterrupt", "")),
    ],
)
def test_a_signal_to_one_rank_makes_all_finish_the_step_save_and_exit(number, processes, workers, ending, tmp_path):
    failures = outcomes(processes, train_with, tmp_path / "run", signal_self, number, steps=10, workers=workers)
    assert [(failure.kind, failure.message) for failure in failures] == [ending] * processes
    assert checkpoints(tmp_path / "run")[-1] == 6
    assert not (tmp_path / "run/results.json").exists()
    for name in ("run", "unbroken"):
        launch(processes, train_with, tmp_path / name, id, steps=10)
    plain.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_signal_in_the_last_step_leaves_only_the_results_to_the_next_launch(tmp_path):
    (failure,) = outcomes(1, train_with, tmp_path / "run", signal_self, signal.SIGTERM, steps=6, eval_every=0)
    assert (failure.message, (tmp_path / "run/results.json").exists()) == ("75", False)
    resumed, unbroken = (train(tmp_path / name, dropout=0.2, steps=6, eval_every=0) for name in ("run", "unbroken"))
    assert (resumed[0], resumed[2]) == ({}, unbroken[2])
    plain.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def interrupt_twice(run, pause):
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(pause)


@pytest.mark.parametrize(("pause", "saved"), [(0, 6), (1.1, 5)])
def test_a_second_ctrl_c_stops_at_once_unless_it_is_the_launchers_echo(pause, saved, tmp_path):
    assert outcomes(1, train_with, tmp_path, interrupt_twice, pause)[0].kind == "KeyboardInterrupt"
    assert checkpoints(tmp_path)[-1] == saved


def test_a_second_ctrl_c_never_leaves_half_an_update_for_the_loop_to_go_on_from(tmp_path, monkeypatch):
    monkeypatch.setattr("toolkit.run.signals.ECHO_SECONDS", 0)
    run = tk.Run(models.shallow(dropout=0.2), TRAIN, tk.CausalLM(), settings(tmp_path / "run", steps=5), valid=VALID)
    run.optimizer.register_step_post_hook(lambda *_: interrupt_twice(run, 0.01) if run.steps_done == 2 else None)
    with pytest.raises(KeyboardInterrupt):
        run.fit()
    assert run.steps_done == 3
    run.fit()
    _, weights, _ = train(tmp_path / "unbroken", dropout=0.2, steps=5)
    plain.assert_identical(plain.weights(run.model), weights)


def test_the_users_handlers_and_the_folder_are_given_back_however_the_loop_ends(tmp_path):
    before = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    run = tk.Run(models.shallow(), TRAIN, tk.CausalLM(), settings(tmp_path, steps=2))
    for batch in run:
        run.step(batch)
        assert signal.getsignal(signal.SIGTERM) != before[0]
        break
    assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)] == before
    assert launch(1, train, tmp_path, steps=2)[0][2]["steps_trained"] == 2


ENDLESS = """
import sys, torch, toolkit as tk

settings = tk.Settings(output_dir=sys.argv[1], steps=10**7, save_every=0, log_every=1, precision="fp32", threads=1)
tk.Run(torch.nn.Linear(1, 1), [torch.ones(1)] * 64, lambda model, x: model(x)[:, 0] ** 2, settings).fit()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("number", "processes"), [(signal.SIGTERM, 2), (signal.SIGUSR1, 1)])
def test_a_signal_to_the_launcher_saves_the_last_step(number, processes, tmp_path):
    (tmp_path / "endless.py").write_text(ENDLESS)
    command, environment = launch_command(tmp_path / "endless.py", tmp_path / "run", processes=processes)
    with (tmp_path / "output").open("w") as output:
        launcher = psutil.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT)
    log, ranks = tmp_path / "run/metrics.jsonl", []
    try:
        while launcher.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.05)
        ranks = launcher.children()
        launcher.send_signal(number)
        assert launcher.wait(60) != 0
        while any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks):
            assert time.time() - launcher.create_time() < 300, "the ranks never stopped"
            time.sleep(0.05)
    finally:
        for process in [launcher, *ranks]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    last = max(plain.logged(tmp_path / "run"))
    assert checkpoints(tmp_path / "run") == [last]
    assert f"Stopped by a stop signal after step {last} " in (tmp_path / "output").read_text()


def jump_clock(run, seconds):
    real = time.monotonic
    time.monotonic = lambda: real() + seconds


@pytest.mark.slow
def test_one_ranks_clock_makes_all_save_by_default_and_changes_nothing(tmp_path):
    options = {"steps": 10, "save_every": 0, "eval_every": 0, "keep_last": 9}
    launch(2, train_with, tmp_path / "late", jump_clock, 15 * 60, **options)
    launch(2, train_with, tmp_path / "never", jump_clock, 15 * 60, save_minutes=0, **options)
    assert [checkpoints(tmp_path / name) for name in ("late", "never")] == [[6, 10], [10]]
    plain.assert_same_run(tmp_path / "late", tmp_path / "never")


@pytest.mark.slow
@pytest.mark.parametrize(("minutes", "stops"), [(15, False), (21, True)])
def test_the_time_limit_leaves_room_for_steps_twice_as_slow_as_the_slowest(minutes, stops, tmp_path):
    results = outcomes(2, train_with, tmp_path, jump_clock, 60 * minutes, steps=8, time_limit="1h")
    assert [getattr(result, "message", None) for result in results] == ["75" if stops else None] * 2
    assert checkpoints(tmp_path)[-1] == (6 if stops else 8)


def test_durations_are_read_with_their_units():
    assert [*map(seconds_in, ["90m", "1h 30m", "1.5H", "1:30:00", "1-01:30:00"])] == [5400] * 4 + [91800]
    for wrong in ("90", "1:30", "0s", "soon"):
        with pytest.raises(tk.ToolkitError, match="--time-limit must be a time"):
            tk.Settings(time_limit=wrong)


def fill_disk(run, room):
    """From now on, no file of this process can grow past `room` bytes."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))


def train_on_a_full_disk(folder, room, **changes):
    try:
        return train_with(folder, fill_disk, room, **changes)
    finally:
        fill_disk(None, resource.RLIM_INFINITY)


@pytest.mark.slow
@pytest.mark.parametrize(("room", "what"), [(20_000, "checkpoints/"), (10, "metrics.jsonl")])
def test_a_full_disk_is_named_and_the_earlier_checkpoints_stay(room, what, tmp_path):
    (failure,) = outcomes(1, train_on_a_full_disk, tmp_path / "run", room, steps=10, keep_last=1)
    assert (failure.kind, what in failure.message, "too large" in failure.message) == ("ToolkitError", True, True)
    assert checkpoints(tmp_path / "run") == [5]
    for name in ("run", "unbroken"):
        train(tmp_path / name, dropout=0.2, steps=10, keep_last=1)
    plain.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def export_on_a_full_disk(folder):
    run = tk.Run(models.shallow(), TRAIN, tk.CausalLM(), settings(folder, steps=1))
    run.fit()
    fill_disk(run, 5000)
    try:
        run.export()
    finally:
        fill_disk(run, resource.RLIM_INFINITY)


def test_an_export_that_does_not_fit_keeps_the_earlier_one(tmp_path):
    (failure,) = outcomes(1, export_on_a_full_disk, tmp_path)
    assert (failure.kind, "no training is lost" in failure.message) == ("ToolkitError", True)
    assert (tmp_path / "model/model.safetensors").stat().st_size > 5000
    assert not list(tmp_path.glob(".*draft"))


def start_second_job(run, found):
    found += outcomes(1, train, run.settings.output_dir, overwrite=True)


@pytest.mark.slow
def test_a_second_job_in_the_folder_is_refused_and_disturbs_nothing(tmp_path):
    train_with(tmp_path, start_second_job, found := [], steps=8)
    assert (found[0].kind, "Another job is running" in found[0].message) == ("ToolkitError", True)
    assert list(plain.logged(tmp_path)) == list(range(1, 9))


def fail(run):
    raise ZeroDivisionError


def test_an_error_on_one_rank_ends_all_of_them(tmp_path):
    kinds = [failure.kind for failure in outcomes(3, train_with, tmp_path, fail)]
    assert kinds[-1] == "ZeroDivisionError"
    assert "hang" not in kinds


def save_and_break_on_a_full_disk(folder):
    run = tk.Run(models.shallow(), TRAIN, tk.CausalLM(), settings(folder))
    for batch in run:
        run.step(batch)
        fill_disk(run, 20_000)
        run.save()
        break
    fill_disk(run, resource.RLIM_INFINITY)
    run.export()


def test_a_save_that_fails_behind_a_break_is_raised_by_the_next_call(tmp_path):
    (failure,) = outcomes(1, save_and_break_on_a_full_disk, tmp_path)
    assert (failure.kind, "step-1" in failure.message) == ("ToolkitError", True)


def end_a_worker(method):
    """Whether it lives after a stranger's SIGTERM, and after its parent's."""
    options = {"num_workers": 1, "worker_init_fn": ignore_signals, "multiprocessing_context": method}
    multiprocessing.set_forkserver_preload([])  # The loader's server needs none of the tests' imports.
    batches = iter(torch.utils.data.DataLoader(range(9), **options))
    next(batches)
    (worker,) = multiprocessing.active_children()
    subprocess.run([sys.executable, "-c", f"import os; os.kill({worker.pid}, {int(signal.SIGTERM)})"], check=True)
    worker.join(1)
    survived = worker.is_alive()
    worker.terminate()
    worker.join(20)
    return survived, worker.is_alive()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_loaders_worker_obeys_its_parent_alone_however_it_was_started(method):
    assert launch(1, end_a_worker, method) == [(True, False)]
