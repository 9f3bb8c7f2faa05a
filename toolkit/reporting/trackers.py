"""Sends rows to Accelerate's trackers. A run folder has one run in each tracker, which every launch continues.

A tracker that fails or hangs loses its own rows, and nothing else.
"""

import os
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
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
MAX_QUEUED_ROWS = 10_000


class Trackers:
    """Logs to the trackers of `--log-with`, and to those that the user has started on the accelerator."""

    def __init__(self, accelerator: Accelerator, settings: Settings, run_folder: Path) -> None:
        for name in settings.log_with:  # Accelerate would skip a missing tracker, and the run would log nowhere.
            if name not in LOGGER_TYPE_TO_CLASS:
                raise ToolkitError(f"--log-with {name} is unknown. Choose from {', '.join(LOGGER_TYPE_TO_CLASS)}.")
            if name not in map(str, get_available_trackers()):
                raise ToolkitError(f"--log-with {name} needs a package that is not installed: pip install {name}")
        self._accelerator = accelerator
        self._settings = settings
        self._folder = run_folder
        self._started: list[_ThreadedTracker] = []
        self._given_up: list[GeneralTracker] = []

    def start(self, steps_done: int) -> None:
        """Start the trackers of `--log-with`, unless they are running."""
        if self._accelerator.is_main_process and not self._started:
            names = dict.fromkeys(self._settings.log_with)
            self._started = [_ThreadedTracker(name, self._settings, self._folder, steps_done) for name in names]

    def log(self, row: LogRow) -> None:
        values = {name: value for name, value in row.items() if name != "step"}
        if "skipped" in values:
            values["skipped"] = 1  # Trackers plot numbers, not reasons.
        # The user's own trackers stay on this thread, because MLflow's active run belongs to a thread.
        own = [tracker for tracker in self._accelerator.trackers if tracker not in self._given_up]
        for tracker in [*self._started, *own]:
            began = time.monotonic()
            try:
                tracker.log(values, step=row["step"])
            except Exception as error:  # Each tracker raises its own kinds of error.
                _note_failure(tracker.name, f"could not log ({type(error).__name__})")
                if time.monotonic() - began > PATIENCE_SECONDS / 10:  # Failing slowly would delay every step.
                    self._given_up.append(tracker)

    def finish(self) -> None:
        while self._started:
            self._started.pop().finish()


def _note_failure(name: str, cause: str) -> None:
    note_once(f"the {name} tracker {cause}. Training goes on, and metrics.jsonl has every row.")


class _ThreadedTracker:
    """Runs one tracker on its own thread, since a client whose server is down may retry for minutes.

    The caller waits for each call, until one fails or is too slow. After that, the caller waits only for `finish`.
    """

    def __init__(self, name: str, settings: Settings, run_folder: Path, steps_done: int) -> None:
        self.name = name
        self._calls: queue.Queue[tuple[str, Callable[[], Any], threading.Event]] = queue.Queue()
        self._keeps_up = True
        self._tracker: Any = None
        threading.Thread(target=self._work, daemon=True).start()
        self._submit("start", partial(self._start, settings, run_folder, steps_done))

    def log(self, values: dict[str, Any], step: int) -> None:
        if self._calls.qsize() < MAX_QUEUED_ROWS:
            self._submit("log", lambda: self._tracker and self._tracker.log(values, step=step))

    def finish(self) -> None:
        self._submit("finish", lambda: self._tracker and self._tracker.finish())

    def _submit(self, action: str, call: Callable[[], Any]) -> None:
        done = threading.Event()
        self._calls.put((action, call, done))
        if (self._keeps_up or action == "finish") and not done.wait(PATIENCE_SECONDS):
            self._keeps_up = False
            _note_failure(self.name, f"did not answer within {PATIENCE_SECONDS} seconds")

    def _work(self) -> None:
        action = ""
        while action != "finish":
            action, call, done = self._calls.get()
            try:
                call()
            except (Exception, SystemExit) as error:
                if self._keeps_up:
                    _note_failure(self.name, f"could not {action} ({first_line(error)})")
                self._keeps_up = False
            done.set()

    def _start(self, settings: Settings, run_folder: Path, steps_done: int) -> None:
        values = values_of(settings, "identity", "schedule", "free")
        config = {name: value if isinstance(value, int | float | str) else str(value) for name, value in values.items()}
        title = run_folder.resolve().name
        folder = run_folder / FOLDER
        folder.mkdir(exist_ok=True)
        run = read_object(folder / RUNS).get(self.name, {})
        if self.name == "wandb":
            self._tracker = _start_wandb(title, folder, config, run)
        elif self.name == "mlflow":
            self._tracker = _start_mlflow(title, config, run)
        else:
            self._tracker = _start_other(self.name, title, folder, config, steps_done)
        if run:
            atomic.write_json(folder / RUNS, read_object(folder / RUNS) | {self.name: run})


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
    import mlflow

    try:
        if run:
            mlflow.get_run(run["id"])
    except mlflow.MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        run.clear()  # This is another store, so a new run begins.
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
