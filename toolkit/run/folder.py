"""The run folder: whose it is, what goes into it, and the inputs that it must not delete.

Every process calls `locked`, `check` and `find_newest`. Only the main process calls the other methods.
"""

import glob
import os
import platform
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from toolkit.base import atomic, run_files
from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.run_files import EXPORTS, FILES, PROFILES, without_runs_files
from toolkit.base.run_folder import checkpoint_paths, lock_folder
from toolkit.checkpoint.folder import SET_ASIDE, Checkpoint, is_ours, newest_whole, own_files, users_files
from toolkit.checkpoint.saved_settings import read_object
from toolkit.distributed.ranks import on_main
from toolkit.reporting import trackers
from toolkit.reporting.log import each_row, is_training_row
from toolkit.reporting.report import REPORT, keep_if_edited
from toolkit.run.outputs import Marker, Output
from toolkit.settings.fields import flag, values_of
from toolkit.settings.recipe import RecipeSettings
from toolkit.settings.run import Settings, is_about_training

LIBRARIES = ("accelerate-toolkit", "torch", "accelerate", "transformers", "datasets", "tokenizers", "peft")


class RunFolder:
    """The folder in --output-dir. `model_name` is where the model was loaded from, which must not be deleted."""

    def __init__(self, accelerator: Accelerator, settings: Settings, model_name: str = "") -> None:
        self.accelerator = accelerator
        self.settings = settings
        self.model_name = model_name
        self.path = Path(settings.output_dir).expanduser()
        self.marker = Marker(self.path)
        self._claim: str | None = None  # the claim in the marker, as this job last saw it

    @contextmanager
    def locked(self, *, create: bool = False) -> Iterator[None]:
        """Keep other jobs out of a folder that is a run's or, with `create`, is about to be.

        The system releases the lock however a process ends. It is an error if another job has used the folder since
        this job last held the lock.
        """

        def acquire() -> None:
            try:
                if create or self.marker.path.exists():
                    held.callback(lock_folder(self.path, "another --output-dir").release)
            except OSError as error:
                raise self._unwritable(error) from error
            claim = self.marker.read().get("claim", "")
            if self._claim not in (None, claim):
                raise ToolkitError(
                    f"Another job has used {self.path} since this one began. Run again, or use another --output-dir."
                )
            self._claim = claim

        with ExitStack() as held:
            on_main(self.accelerator, acquire)
            yield

    def claim(self) -> None:
        """Tell other jobs that what they have seen of the folder is about to become out of date."""
        self._claim = uuid.uuid4().hex
        self.marker.update(claim=self._claim)

    def find_newest(self) -> Checkpoint | None:
        """Check the folder, and return the checkpoint to resume from, if there is one."""
        with self.locked():
            on_main(self.accelerator, self._check)
            if self.settings.overwrite:
                return None
            return newest_whole(self.accelerator, self.path, start_again(self.settings))

    def holds_training(self) -> bool:
        trained = any(map(is_training_row, each_row(self.path / "metrics.jsonl")))
        return trained or bool(checkpoint_paths(self.path)) or any((self.path / "model").glob("*"))

    def check(self) -> None:
        """Refuse a folder in which something could be lost."""
        with self.locked():
            on_main(self.accelerator, self._check)

    def _check(self) -> None:
        settings = self.settings
        for path in (self.path, self.path / "model"):
            if path.exists() and not path.is_dir():
                raise ToolkitError(f"{path} is a file, where the run needs a folder. Use another --output-dir.")
        if not self.marker.path.exists():
            for name in (*FILES, *PROFILES, "checkpoints", "model", "adapter_config.json"):
                path = self.path / name
                # Look for the marker again, because another job may have begun meanwhile.
                if (path.is_file() or any(path.glob("*"))) and not self.marker.path.exists():
                    raise ToolkitError(f"{self.path} holds a {name} that no Run wrote. Use another --output-dir.")
        source = _input_at_risk(settings, self.model_name, overwrite=settings.overwrite)
        if source:
            cause = "--overwrite" if settings.overwrite else "The run"
            raise ToolkitError(f"{cause} would delete {source}. Use another --output-dir.")
        if settings.overwrite or not self.marker.path.exists():
            return
        was_predicting = read_object(self.path / "config.json").get("predict")
        if was_predicting and (self.path / "predictions.jsonl").exists() and not getattr(settings, "predict", None):
            raise ToolkitError(f"{self.path} holds what --predict wrote. Move that, {start_again(settings)}.")
        atomic.recover(self.path / "checkpoints", "step-*")
        if checkpoint_paths(self.path):
            return
        if Output(self.path, "model").is_written():
            raise ToolkitError(
                f"{self.path} holds a trained model but no checkpoint to resume from. Put one back, "
                f"{start_again(settings)}."
            )
        last = max((row["step"] for row in each_row(self.path / "metrics.jsonl")), default=0)
        if last:
            note(f"{self.path} got to step {last:,} but has no checkpoint, so the run starts again.")

    def open(self, *, is_trained: bool = False) -> None:
        """Mark the folder, apply --overwrite, and write `config.json`. Call this under the lock.

        If the run `is_trained` already, the settings that describe its training stay as they were.
        """
        config = values_of(self.settings, "identity", "schedule", "free")
        earlier = read_object(self.path / "config.json") if is_trained else {}
        config |= {name: earlier[name] for name in earlier.keys() & config.keys() if is_about_training(name)}
        try:
            is_unchanged = self.marker.path.exists() and config == read_object(self.path / "config.json")
            if self.settings.overwrite or not is_unchanged:
                self.claim()
            atomic.recover(self.path, "model")
            if self.settings.overwrite:
                self._clear()
            atomic.write_json(self.path / "config.json", config)
        except OSError as error:
            raise self._unwritable(error) from error

    def _unwritable(self, error: Exception) -> ToolkitError:
        return ToolkitError(f"Could not write to --output-dir {self.path}: {error}.")

    def write_results(self, results: dict[str, Any], scoring: str | None = None) -> None:
        """Write `results.json`. `scoring` is a digest of the settings that the results were measured with."""
        accelerator = self.accelerator
        settings = self.settings
        installed = {name: next(iter(metadata.distributions(name=name)), None) for name in LIBRARIES}
        versions = {name: found.version for name, found in installed.items() if found}
        layout = {
            "device": accelerator.device.type,
            "processes": accelerator.num_processes,
            "sharded": settings.shard,
            "threads": torch.get_num_threads(),
            "micro_batch_size": settings.micro_batch_size,
            "precision": settings.precision,
            "compiled": bool(settings.compile),
        }
        about = {"layout": layout, "versions": {"python": platform.python_version()} | versions}
        self._publish("results.json", [atomic.strict_json(results | about, indent=2)])
        self.marker.update(scoring=scoring)

    def earlier_results(self, step: int, scoring: str | None) -> dict[str, Any]:
        """Return the entries of `results.json`, unless they are for another `step` or another `scoring`."""
        if scoring and self.marker.read().get("scoring") not in (None, scoring):
            return {}
        results = read_object(self.path / "results.json")
        kept = {name: value for name, value in results.items() if name not in ("layout", "versions")}
        return kept if results.get("step") == step else {}

    def write_predictions(self, lines: Iterable[dict[str, Any]]) -> None:
        self._publish("predictions.jsonl", map(atomic.strict_json, lines))

    def _publish(self, name: str, lines: Iterable[str]) -> None:
        """Write the file, unless it would be empty. Outside a training run, the earlier one is kept."""
        text = "".join(line + "\n" for line in lines).encode()
        sources = [*getattr(self.settings, "eval_data", ()), *getattr(self.settings, "data", ()), "earlier"]
        source = None if self.holds_training() else sources[0]
        Output(self.path, name).publish(lambda draft: text and (draft / name).write_bytes(text), source=source)

    def begin_training(self) -> None:
        """Take away the results that more training would make out of date."""
        self.claim()
        for name in ("results.json", "predictions.jsonl"):
            self._publish(name, [])

    def _clear(self) -> None:
        _remove_checkpoints(self.path)
        for name in (*EXPORTS, "results.json", "predictions.jsonl"):
            Output(self.path, name).clear()
        keep_if_edited(self.path / REPORT)
        for name in ("metrics.jsonl", "config.json", "about.json", REPORT, *PROFILES):
            (self.path / name).unlink(missing_ok=True)
        for name in ("events.out.tfevents.*", "hparams.yml"):
            for path in (self.path / trackers.FOLDER).rglob(name):
                path.unlink()
        (self.path / trackers.FOLDER / trackers.RUNS).unlink(missing_ok=True)


def start_again(settings: Settings) -> str:
    """Return the last remedies for a refusal. They leave out --overwrite if it would delete an input."""
    if _input_at_risk(settings, overwrite=True):
        return "or use another --output-dir"
    return "start again with --overwrite, or use another --output-dir"


def _input_at_risk(settings: Settings, model_name: str = "", *, overwrite: bool) -> str | None:
    """Describe an input that this run would delete or replace, or return None if there is none."""
    folder = Path(settings.output_dir).expanduser()
    names = [*FILES, *PROFILES, "predictions.csv"]
    if overwrite:
        names += ["checkpoints", *EXPORTS]
    elif isinstance(settings, RecipeSettings) and not settings.eval_only:
        names += ["adapter"]
    replaced = [(folder / name).resolve() for name in names]
    for words, path in _inputs(settings, model_name):
        holds_the_run = overwrite and words.startswith(("--model", "--tokenizer")) and path == folder.resolve()
        if holds_the_run or any(map(path.is_relative_to, replaced)):
            return words
    return None


def _inputs(settings: Settings, model_name: str) -> Iterator[tuple[str, Path]]:
    """Yield a description and the path of each existing file that a setting names, and of any adapter's base."""
    given = [("the model's source,", model_name)]
    for name, value in values_of(settings, "identity", "free").items():
        if name not in ("output_dir", "cache_dir") and value != getattr(Settings, name, None):
            given += [(flag(name), item) for item in (value if isinstance(value, list) else [value])]
    for label, name in reversed(given):
        if not isinstance(name, str) or not name:
            continue
        pattern = os.path.expanduser(name)
        is_pattern = label in ("--data", "--eval-data", "--predict") and not os.path.exists(pattern)
        matches = glob.glob(pattern, recursive=True) if is_pattern else [pattern]
        for path in without_runs_files([Path(match) for match in matches if os.path.exists(match)]):
            yield f"{label} {name}", path.resolve()
            base = base_of_adapter(path)
            if base and os.path.exists(base):
                yield f"{base}, the base of {label} {name}", Path(base).resolve()


def base_of_adapter(adapter: Path) -> str | None:
    return read_object(adapter / "adapter_config.json").get("base_model_name_or_path") if adapter.is_dir() else None


def _remove_checkpoints(run_folder: Path) -> None:
    """Delete the run's checkpoints, whole or damaged. A link, and whatever the user put in one, is moved aside."""
    for path in [*checkpoint_paths(run_folder).values(), *(run_folder / "checkpoints").glob(f"{SET_ASIDE}step-*")]:
        if not is_ours(path):
            continue
        if not path.is_symlink() and not users_files(path):
            atomic.remove(path)
            continue
        renamed = atomic.set_aside(path, "old-")
        for file in [] if renamed.is_symlink() else own_files(renamed):
            run_files.unlink(file, up_to=renamed)
        note(f"the files in {path} that the toolkit did not write are now in {renamed}.")
