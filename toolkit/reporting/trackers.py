"""Sends rows to Accelerate's trackers. A run folder has one run in each tracker, which every launch continues.

A tracker that fails or hangs loses its own rows, and nothing else.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, get_available_trackers

from toolkit.base import atomic
from toolkit.base.console import note_once
from toolkit.base.errors import ToolkitError, first_line
from toolkit.checkpoint.saved_settings import read_object
from toolkit.reporting.log import LogRow
from toolkit.settings.fields import values_of
from toolkit.settings.run import Settings

FOLDER = "trackers"
RUNS = "runs.json"  # holds the id of the folder's run in each tracker
PATIENCE_SECONDS = 15


class Trackers:
    """Logs to the trackers of `--log-with`."""

    def __init__(self, accelerator: Accelerator, settings: Settings, run_folder: Path) -> None:
        installed = [str(name) for name in get_available_trackers()]
        for name in settings.log_with:
            if name not in installed:  # Accelerate would skip it, and the run would log nowhere.
                raise ToolkitError(f"--log-with {name} is unknown or not installed. Installed trackers: {installed}.")
        self._accelerator = accelerator
        self._settings = settings
        self._folder = run_folder
        self._threads: dict[str, ThreadPool] = {}  # one for each tracker, since a hung client cannot be interrupted
        self._started: dict[str, GeneralTracker] = {}
        self._given_up: set[str] = set()

    def start(self, steps_done: int) -> None:
        """Start the trackers of `--log-with`, unless they are running."""
        if self._accelerator.is_main_process and not self._threads:
            self._threads = {name: ThreadPool(1) for name in self._settings.log_with}
            for name in self._threads:
                self._attempt(name, partial(self._start, name, steps_done))

    def log(self, row: LogRow) -> None:
        values = {name: value for name, value in row.items() if name != "step"}
        if "skipped" in values:
            values["skipped"] = 1  # Trackers plot numbers, not reasons.
        for name, tracker in list(self._started.items()):
            self._attempt(name, partial(tracker.log, values, step=row["step"]))

    def finish(self) -> None:
        for name, thread in self._threads.items():
            if name in self._started:
                self._attempt(name, self._started.pop(name).finish)
            thread.close()
        self._threads = {}

    def _attempt(self, name: str, call: Callable[[], Any]) -> None:
        """Wait for a tracker's call. A tracker that fails slowly would delay every step, so it is not called again."""
        if name in self._given_up:
            return
        began = time.monotonic()
        try:
            self._threads[name].apply_async(call).get(PATIENCE_SECONDS)
        except Exception as error:  # Each tracker raises its own kinds of error.
            note_once(f"the {name} tracker failed ({first_line(error)}). Every row is still in metrics.jsonl.")
            if time.monotonic() - began > PATIENCE_SECONDS / 10:
                self._given_up.add(name)

    def _start(self, name: str, steps_done: int) -> None:
        values = values_of(self._settings, "identity", "schedule", "free")
        config = {key: value if isinstance(value, int | float | str) else str(value) for key, value in values.items()}
        title = self._folder.resolve().name
        folder = self._folder / FOLDER
        folder.mkdir(exist_ok=True)
        run = read_object(folder / RUNS).get(name, {})
        if name == "wandb":
            self._started[name] = _start_wandb(title, folder, config, run)
        elif name == "mlflow":
            self._started[name] = _start_mlflow(title, config, run)
        else:
            self._started[name] = _start_other(name, title, folder, config, steps_done)
        if run:
            atomic.write_json(folder / RUNS, read_object(folder / RUNS) | {name: run})


def _start_wandb(title: str, folder: Path, config: dict[str, Any], run: dict[str, str]) -> GeneralTracker:
    """Start wandb, and fill in `run`. wandb prefers arguments to its environment variables, so those are read here."""
    project = os.environ.get("WANDB_PROJECT") or run.get("project", title)
    run_id = os.environ.get("WANDB_RUN_ID") or run.get("id")
    options = {"id": run_id, "resume": "allow"} if run_id else {"name": os.environ.get("WANDB_NAME", title)}
    tracker = LOGGER_TYPE_TO_CLASS["wandb"](project, dir=os.environ.get("WANDB_DIR", folder), **options)
    tracker.start()
    tracker.store_init_configuration(config)
    run.update(project=project, id=tracker.run.id)
    return tracker


def _start_mlflow(title: str, config: dict[str, Any], run: dict[str, str]) -> GeneralTracker:
    """Start MLflow, and fill in `run`. MLflow refuses a parameter that changes, so only the first launch logs them."""
    options = {"run_id": run["id"]} if run else {"run_name": title}
    tracker = LOGGER_TYPE_TO_CLASS["mlflow"](run.get("experiment", title), **options)
    tracker.start()
    if not tracker.active_run.data.params:
        tracker.store_init_configuration(config)
    run.update(experiment=tracker.experiment_name, id=tracker.active_run.info.run_id)
    return tracker


def _start_other(name: str, title: str, folder: Path, config: dict[str, Any], steps_done: int) -> GeneralTracker:
    kind = LOGGER_TYPE_TO_CLASS[name]
    place = [str(folder)] if kind.requires_logging_directory else []
    # TensorBoard then hides what a killed run logged past its checkpoint.
    options = {"purge_step": steps_done + 1} if name == "tensorboard" else {}
    tracker = kind(title, *place, **options)
    tracker.start()
    if not (steps_done and name == "tensorboard"):  # TensorBoard shows each stored config as a separate run.
        tracker.store_init_configuration(config)
    return tracker
