"""A run folder has one run in each tracker, on their offline and file stores."""

import json
import os
import shutil
import threading
from importlib.util import find_spec
from unittest.mock import Mock

import pytest
from accelerate import tracking

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import launch, outcomes
from tests.support.runs import TRAIN, settings
from tests.support.runs import train_shallow as train
from toolkit.reporting import trackers

needs_wandb = pytest.mark.skipif(not find_spec("wandb"), reason="needs wandb")
needs_mlflow = pytest.mark.skipif(not find_spec("mlflow"), reason="needs mlflow")


def train_with_wandb(folder, **changes):
    """The project, id and resumption of each run that it began."""
    import wandb

    began, start = [], wandb.init

    def watched(**options):
        run = start(**options)
        began.append((run.project, run.id, options.get("resume")))
        return run

    wandb.init = watched
    train(folder, steps=4, log_with=["wandb"], **changes)
    return began


@pytest.mark.slow
@needs_wandb
@pytest.mark.parametrize("project", [None, "mine"])
def test_wandb_continues_the_folders_run_in_the_users_project(tmp_path, project):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=str(tmp_path))
    os.environ.update({"WANDB_PROJECT": project} if project else {})
    (((first_project, run_id, _),),) = launch(1, train_with_wandb, tmp_path / "a", stop_after=2)
    assert first_project == (project or "a")
    (tmp_path / "a").rename(tmp_path / "b")
    assert launch(2, train_with_wandb, tmp_path / "b") == [[(first_project, run_id, "allow")], []]
    assert {path.name for path in (tmp_path / "b/trackers").rglob("*.wandb")} == {f"run-{run_id}.wandb"}
    (((_, new_id, _),),) = launch(1, train_with_wandb, tmp_path / "b", overwrite=True)
    assert new_id != run_id


def read_mlflow():
    """Each run's logged losses, by its id."""
    import mlflow

    client = mlflow.MlflowClient()
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    histories = {run.info.run_id: client.get_metric_history(run.info.run_id, "loss") for run in runs}
    return {run_id: {point.step: point.value for point in history} for run_id, history in histories.items()}


@pytest.mark.slow
@needs_mlflow
def test_mlflow_continues_the_folders_run_after_a_kill_and_a_change_of_settings(tmp_path):
    store, folder, options = tmp_path / "store", tmp_path / "run", {"steps": 8, "log_with": ["mlflow"]}
    os.environ.update(MLFLOW_TRACKING_URI=store.as_uri(), MLFLOW_ALLOW_FILE_STORE="true")
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true")
    outcomes(1, train, folder, kill_at=2, **options)  # before any checkpoint
    launch(1, train, folder, stop_after=5, **options)
    launch(1, train, folder, stop_after=7, keep_last=3, **options)
    run_id = json.loads((folder / "trackers/runs.json").read_text())["mlflow"]["id"]
    assert launch(1, read_mlflow) == [{run_id: plain.logged(folder)}]

    shutil.rmtree(store)
    launch(1, train, folder, **options)
    assert [list(losses) for losses in launch(1, read_mlflow)[0].values()] == [[8]]


@pytest.mark.parametrize("fault", ["raises", "hangs"])
@pytest.mark.parametrize(("call", "received"), [("start", []), ("log", [1, 3, 4]), ("finish", [1, 2, 3, 4])])
def test_a_broken_tracker_loses_only_its_own_rows(call, received, fault, tmp_path, monkeypatch, capsys):
    steps, released = [], threading.Event()
    trackers.note_once.cache_clear()

    def attempt(name, step=2):
        if name == call and step == 2:
            released.wait(60 if fault == "hangs" else 0)
            raise ConnectionError("the server is down")

    class Broken(tracking.TensorBoardTracker):
        def start(self):
            attempt("start")

        def store_init_configuration(self, values):
            pass

        def log(self, values, step):
            attempt("log", step)
            steps.extend([step] if "loss" in values else [])

        def finish(self):
            attempt("finish")

    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "tensorboard", Broken)
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 0.2 if fault == "hangs" else 30)
    _, _, results = train(tmp_path, steps=4, log_with=["tensorboard"])
    assert results["steps_trained"] == 4
    assert list(plain.logged(tmp_path)) == [1, 2, 3, 4]
    assert steps == ([1] if (call, fault) == ("log", "hangs") else received)
    assert capsys.readouterr().err.count("the tensorboard tracker") == 1
    released.set()


def test_a_slow_tracker_catches_up(tmp_path, monkeypatch):
    steps, released, finished = [], threading.Event(), threading.Event()

    def log(values, step):
        released.wait(60)
        steps.extend([step] if "loss" in values else [])

    monkeypatch.setattr(trackers, "_start_other", lambda *_: Mock(log=log, finish=finished.set))
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 0.2)
    train(tmp_path, steps=4, log_with=["tensorboard"])
    released.set()
    assert finished.wait(60)
    assert steps == [1, 2, 3, 4]


def test_a_broken_tracker_on_the_users_accelerator_does_not_end_the_training(tmp_path):
    accelerator = tk.create_accelerator("fp32")
    accelerator.trackers.append(Mock(**{"log.side_effect": ConnectionError}))
    run = tk.Run(models.shallow(), TRAIN, tk.CausalLM(), settings(tmp_path, steps=2), accelerator=accelerator)
    assert run.fit()["steps_trained"] == 2
    assert [call.kwargs["step"] for call in accelerator.trackers[0].log.call_args_list] == [1, 2]


@pytest.mark.parametrize(("name", "message"), [("wanbd", "is unknown"), ("aim", "not installed")])
def test_a_tracker_that_cannot_work_is_refused_before_training(name, message, tmp_path):
    with pytest.raises(tk.ToolkitError, match=message):
        train(tmp_path / "run", log_with=[name])
    assert not (tmp_path / "run").exists()
