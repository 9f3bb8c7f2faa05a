"""The run folder: whose it is, what goes into it, and the inputs that it must not delete.

An output is written to a draft, recorded with its digests, and swapped in. A file is ours while it has the digest that
the run's marker records. Any other file is the user's, and is never lost.
"""

import glob
import os
import platform
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from safetensors import SafetensorError

from toolkit.base import atomic
from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import file_fingerprint
from toolkit.base.run_folder import (
    CARD,
    EXPORTS,
    FILES,
    MARKER,
    PROFILES,
    checkpoint_paths,
    lock_folder,
    unlink,
    without_runs_files,
)
from toolkit.checkpoint.folder import SET_ASIDE, Checkpoint, is_ours, newest_whole, users_files
from toolkit.checkpoint.migrate import migrate_marker
from toolkit.checkpoint.saved_settings import read_object
from toolkit.distributed.ranks import on_main
from toolkit.reporting import trackers
from toolkit.reporting.log import each_row, is_training_row
from toolkit.reporting.report import REPORT, keep_if_edited
from toolkit.reporting.samples import THUMBNAILS
from toolkit.settings.fields import flag, values_of
from toolkit.settings.recipe import RecipeSettings
from toolkit.settings.run import Settings, about_training

LIBRARIES = ("accelerate-toolkit", "torch", "accelerate", "transformers", "datasets", "tokenizers", "peft")
START_AGAIN = "start again with --overwrite, or use another --output-dir"


class RunFolder:
    """The folder in --output-dir. `model_name` is where the model was loaded from, which must not be deleted.

    Every process calls `locked`, `check` and `find_newest`. Only the main process calls the other methods.
    """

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
            if create or self.marker.path.exists():
                try:
                    held.callback(lock_folder(self.path, "another --output-dir").release)
                except OSError as error:
                    raise ToolkitError(f"Could not write to --output-dir {self.path}: {error}.") from error
            claim = self.marker.read().get("claim", "")
            if self._claim not in (None, claim):
                raise ToolkitError(f"Another job has used {self.path} meanwhile. Run again, or use another folder.")
            self._claim = claim

        with ExitStack() as held:
            on_main(self.accelerator, acquire)
            yield

    def claim(self) -> None:
        """Tell other jobs that what they have seen of the folder is about to become out of date."""
        self._claim = uuid.uuid4().hex
        self.marker.update(claim=self._claim)

    def find_newest(self) -> Checkpoint | None:
        with self.locked():
            self.check()
            return None if self.settings.overwrite else newest_whole(self.accelerator, self.path, START_AGAIN)

    def holds_training(self) -> bool:
        trained = any(map(is_training_row, each_row(self.path / "metrics.jsonl")))
        return trained or bool(checkpoint_paths(self.path)) or any((self.path / "model").glob("*"))

    def check(self) -> None:
        with self.locked():
            on_main(self.accelerator, self._check)

    def _check(self) -> None:
        """Refuse a folder in which something could be lost."""
        settings = self.settings
        if not self.marker.path.exists():
            for name in (*FILES, *PROFILES, "checkpoints", "model", "adapter_config.json"):
                path = self.path / name
                # Look for the marker again, because another job may have begun meanwhile.
                if (path.is_file() or any(path.glob("*"))) and not self.marker.path.exists():
                    raise ToolkitError(f"{self.path} holds a {name} that no Run wrote. Use another --output-dir.")
        self._check_inputs()
        if settings.overwrite or not self.marker.path.exists():
            return
        was_predicting = read_object(self.path / "config.json").get("predict")
        if was_predicting and (self.path / "predictions.jsonl").exists() and not getattr(settings, "predict", None):
            raise ToolkitError(f"{self.path} holds what --predict wrote. Move that, {START_AGAIN}.")
        atomic.recover(self.path / "checkpoints", "step-*")
        if not checkpoint_paths(self.path) and Output(self.path, "model").is_written():
            raise ToolkitError(f"{self.path} has a model but no checkpoint to resume from. Restore one, {START_AGAIN}.")

    def _check_inputs(self) -> None:
        """Refuse an input among the files that the run replaces. Under --overwrite, those are all of its files."""
        settings = self.settings
        names = [*FILES, *PROFILES, "predictions.csv"]
        if settings.overwrite:
            names += ["checkpoints", *EXPORTS]
        elif isinstance(settings, RecipeSettings) and not settings.eval_only:
            names += ["adapter"]
        replaced = [(self.path / name).resolve() for name in names]
        for name, path in _inputs(settings, self.model_name):
            is_this_run = settings.overwrite and name in ("model", "tokenizer") and path == self.path.resolve()
            if is_this_run or any(map(path.is_relative_to, replaced)):
                raise ToolkitError(f"The run would delete {path}, which {flag(name)} needs. Use another --output-dir.")

    def open(self, *, is_trained: bool = False) -> None:
        """Mark the folder, apply --overwrite, and write `config.json`. Call this under the lock.

        If the run `is_trained` already, the settings that describe its training stay as they were.
        """
        config = values_of(self.settings, "identity", "schedule", "free")
        earlier = read_object(self.path / "config.json") if is_trained else {}
        config |= {name: earlier[name] for name in earlier.keys() & config.keys() & about_training(self.settings)}
        is_unchanged = self.marker.path.exists() and config == read_object(self.path / "config.json")
        if self.settings.overwrite or not is_unchanged:
            self.claim()
        atomic.recover(self.path, "model")
        if self.settings.overwrite:
            self._clear()
        atomic.write_json(self.path / "config.json", config)

    def write_results(self, results: dict[str, Any], scoring: str | None = None) -> None:
        """Write `results.json`. `scoring` is a digest of the settings that the results were measured with."""
        settings = self.settings
        installed = {name: next(iter(metadata.distributions(name=name)), None) for name in LIBRARIES}
        versions = {name: found.version for name, found in installed.items() if found}
        layout = {
            "device": self.accelerator.device.type,
            "processes": self.accelerator.num_processes,
            "sharded": settings.shard,
            "threads": torch.get_num_threads(),
            "micro_batch_size": settings.micro_batch_size,
            "precision": settings.precision,
            "compiled": bool(settings.compile),
        }
        about = {"layout": layout, "versions": {"python": platform.python_version()} | versions}
        self.publish("results.json", [atomic.strict_json(results | about, indent=2)])
        self.marker.update(scoring=scoring)

    def earlier_results(self, step: int, scoring: str | None) -> dict[str, Any]:
        """Return the entries of `results.json`, unless they are for another `step` or another `scoring`."""
        if scoring and self.marker.read().get("scoring") not in (None, scoring):
            return {}
        results = read_object(self.path / "results.json")
        kept = {name: value for name, value in results.items() if name not in ("layout", "versions")}
        return kept if results.get("step") == step else {}

    def publish(self, name: str, lines: Iterable[str]) -> None:
        """Write the file, unless it would be empty. Outside a training run, the earlier one is kept."""
        text = "".join(line + "\n" for line in lines).encode()
        sources = [*getattr(self.settings, "eval_data", ()), *getattr(self.settings, "data", ()), "earlier"]
        source = None if self.holds_training() else sources[0]
        Output(self.path, name).publish(lambda draft: text and (draft / name).write_bytes(text), source=source)

    def begin_training(self) -> None:
        """Take away the results that more training would make out of date."""
        self.claim()
        for name in ("results.json", "predictions.jsonl"):
            self.publish(name, [])

    def _clear(self) -> None:
        for path in [*checkpoint_paths(self.path).values(), *self.path.glob(f"checkpoints/{SET_ASIDE}step-*")]:
            if is_ours(path) and (path.is_symlink() or users_files(path)):
                note(f"{path} is not the toolkit's alone, so it is kept as {atomic.set_aside(path, 'old-').name}.")
            elif is_ours(path):
                atomic.remove(path)
        for name in (*EXPORTS, "results.json", "predictions.jsonl"):
            Output(self.path, name).clear()
        keep_if_edited(self.path / REPORT)
        for name in ("metrics.jsonl", "config.json", "about.json", REPORT, THUMBNAILS, *PROFILES):
            (self.path / name).unlink(missing_ok=True)
        for name in ("events.out.tfevents.*", "hparams.yml"):
            for path in (self.path / trackers.FOLDER).rglob(name):
                path.unlink()
        (self.path / trackers.FOLDER / trackers.RUNS).unlink(missing_ok=True)


def _inputs(settings: Settings, model_name: str) -> Iterator[tuple[str, Path]]:
    """Yield each existing file that a setting names, and any adapter's base, with the setting's name."""
    given = [("model", model_name)]
    for name, value in values_of(settings, "identity", "free").items():
        if name not in ("output_dir", "cache_dir") and value != getattr(Settings, name, None):
            given += [(name, item) for item in (value if isinstance(value, list) else [value])]
    for name, value in given:
        pattern = os.path.expanduser(value) if isinstance(value, str) else ""
        is_pattern = name in ("data", "eval_data", "predict") and not os.path.exists(pattern)
        matches = glob.glob(pattern, recursive=True) if is_pattern else [pattern]
        for path in without_runs_files([Path(match) for match in matches if os.path.exists(match)]):
            yield name, path.resolve()
            if base := base_of_adapter(path):
                yield name, Path(base).resolve()


def base_of_adapter(adapter: Path) -> str | None:
    return read_object(adapter / "adapter_config.json").get("base_model_name_or_path") if adapter.is_dir() else None


class Marker:
    """The hidden file that marks a folder as a run's, and holds what the toolkit has to remember about it."""

    def __init__(self, run_folder: Path) -> None:
        self.path = run_folder / MARKER

    def read(self) -> dict[str, Any]:
        return migrate_marker(read_object(self.path), self.path)

    def update(self, **entries: Any) -> None:
        atomic.write_json(self.path, self.read() | entries)

    def put(self, entry: str, key: str, value: Any) -> None:
        self.update(**{entry: self.read().get(entry, {}) | {key: value}})


class Output:
    """Files that are published together. An export has its own folder, and other outputs lie in the run's folder.

    A folder is updated in place, one whole file at a time, because users link it and keep it in git.
    """

    def __init__(self, run_folder: Path, name: str) -> None:
        self.name = name
        self.path = run_folder / name if name in EXPORTS else run_folder
        self.marker = Marker(run_folder)

    @property
    def draft(self) -> Path:
        folder = self.path.resolve()
        return atomic.draft_of(folder / Path(self.name).stem if folder.exists() else folder)

    def files(self) -> list[str]:
        """Return the names of the published files that still exist, edited or not."""
        return sorted({name for name, _ in self._recorded() if (self.path / name).is_file()})

    def is_written(self) -> bool:
        return any(name != CARD for name in self.files())

    def start(self) -> Path:
        shutil.rmtree(self.draft, ignore_errors=True)
        self.draft.mkdir(parents=True)
        return self.draft

    def publish(self, write: Callable[[Path], Any], *, source: Any = None, is_started: bool = False) -> Path:
        """Publish what `write` puts in the draft. If the draft `is_started`, it keeps the files that it has.

        `source` names the data that the files describe. With it, earlier files are kept, and named after their source.
        """
        draft = self.draft
        try:
            write(draft if is_started else self.start())
            new = _digests(draft, (path.relative_to(draft).as_posix() for path in draft.rglob("*")))
            if self.path.exists():
                earlier_source = self.marker.read().get("sources", {}).get(self.name, "earlier")
                self._swap(new, kept_as=earlier_source if source else None)
            else:
                self._record(new.items())
                atomic.publish(self.path.resolve())
            if source:
                self.marker.put("sources", self.name, re.sub(r"\W+", "_", Path(str(source)).stem)[:40] or "earlier")
        except (OSError, SafetensorError) as error:
            raise ToolkitError(f"Could not write to {self.path}: {error}. Run again; no training is lost.") from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return self.path

    def clear(self) -> None:
        """Delete our files, and rename those that have been edited."""
        self._swap({}, None)

    def _swap(self, new: dict[str, str], kept_as: str | None) -> None:
        """Replace our files by the `new` ones, given by name and digest. With `kept_as`, rename the old ones.

        An edited file stays while the weights do. Beside other weights it may be wrong, so it is renamed.
        """
        recorded = self._recorded()
        present = _digests(self.path, {*new, *self.files()})
        weights = {item for item in new.items() if item[0].endswith(".safetensors")}
        same_weights = weights and weights <= {*recorded, *present.items()}
        self._record({*recorded, *new.items()})  # This comes first, so that a kill leaves no file of ours unlisted.
        for name in sorted(name for name in present | new if present.get(name) != new.get(name)):
            path = self.path / name
            is_edited = name in present and (name, present[name]) not in recorded
            if is_edited and (same_weights or name == CARD):
                note(f"{path} has been edited, so it stays as it is. Delete it to get a new one.")
                continue
            if name in present and (is_edited or kept_as):
                say(f"Kept the earlier {path} as {atomic.set_aside(path, (kept_as or 'edited') + '-').name}")
            if name in new:
                atomic.move(self.draft / name, path)
            else:
                unlink(path, up_to=self.marker.path.parent)
        self._record(new.items())

    def _recorded(self) -> set[tuple[str, str]]:
        return {(name, digest) for name, digest in self.marker.read().get("exports", {}).get(self.name, [])}

    def _record(self, files: Iterable[tuple[str, str]]) -> None:
        self.marker.put("exports", self.name, sorted(files))


def _digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: file_fingerprint(folder / name) for name in names if (folder / name).is_file()}
