"""A run's `checkpoints/` folder, in which each `step-N/` is written atomically and has a manifest with checksums."""

import json
import shutil
import time
import uuid
from collections.abc import Callable, Collection
from concurrent import futures
from contextvars import copy_context
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from toolkit.base import atomic
from toolkit.base.console import note, note_once
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import file_fingerprint, fingerprint
from toolkit.base.run_folder import checkpoint_paths
from toolkit.checkpoint.state import State, separate_states
from toolkit.distributed.ranks import SLOW_GROUP, on_all, on_main, require_shared, slow_group

FORMAT_VERSION = 1
SET_ASIDE = "damaged-"
CHANGED = "is missing or has changed since it was saved"
OWN_FILES = ("manifest.json", ".metadata", "state.pt", "*.distcp")


class DamagedManifest(ToolkitError):
    """A checkpoint's manifest is missing or fails its checksum."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's manifest. `files` holds checksums by name, and `info` is the position of the run or loop."""

    path: Path
    run_id: str
    step: int
    processes: int
    files: dict[str, str]
    info: dict[str, Any]

    @staticmethod
    def read(path: Path) -> "Checkpoint":
        try:
            manifest = json.loads((path / "manifest.json").read_text(encoding="utf-8"))
            if manifest["format_version"] > FORMAT_VERSION:
                raise ToolkitError(
                    f"{path} has checkpoint format {manifest['format_version']}, and this version of the toolkit "
                    f"reads up to {FORMAT_VERSION}. Upgrade the toolkit."
                )
            if manifest.pop("checksum") != _checksum(manifest):
                raise ValueError
            return Checkpoint(path, *(manifest[key] for key in ("run_id", "step", "processes", "files", "info")))
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            if not is_ours(path):
                raise ToolkitError(
                    f"{path} is not one of this toolkit's checkpoints. Move it away, or name another folder."
                ) from error
            raise DamagedManifest(f"{path / 'manifest.json'} {CHANGED}") from error

    def restore(self, accelerator: Accelerator, state: State, optional: tuple[str, ...]) -> None:
        """Load `state` on every rank. On another process count, every rank gets the state that rank 0 saved."""
        rank = accelerator.process_index
        if self.processes != accelerator.num_processes:
            rank = 0
            separate = on_main(accelerator, lambda: separate_states(self.path) - {"random"})
            if separate:
                raise ToolkitError(
                    f"The process count was {self.processes} and is now {accelerator.num_processes}, but {self.path} "
                    f"holds separate state for each process in {min(separate)!r}. Resume on {self.processes} processes."
                )
        on_all(accelerator, lambda: state.load(self.path, rank, optional=optional))

    def damage(self, accelerator: Accelerator) -> str | None:
        """Describe a file that fails its checksum, if there is one. Each rank checks a share of the files."""

        def is_changed(name: str) -> bool:
            return not (self.path / name).is_file() or file_fingerprint(self.path / name) != self.files[name]

        found = on_all(accelerator, lambda: next(filter(is_changed, _share(accelerator, self.files)), None))
        name = next(filter(None, found), None)
        if name and not on_main(accelerator, lambda: is_changed(name)):  # A network file system can lag.
            raise ToolkitError(
                f"The processes see {self.path / name} differently. Check their file system, and run again."
            )
        return name and f"{self.path / name} {CHANGED}"

    def verify(self, accelerator: Accelerator, way_out: str) -> None:
        """Raise an error that ends with the remedy `way_out` if a file fails its checksum."""
        problem = self.damage(accelerator)
        if problem:
            raise ToolkitError(f"{problem}. {way_out}")


def _checksum(manifest: dict[str, Any]) -> str:
    """Return a digest of the manifest's values, which does not depend on the file's spacing or line ends."""
    return fingerprint(json.dumps(json.loads(atomic.strict_json(manifest)), sort_keys=True))


def is_ours(path: Path) -> bool:
    """Return whether the folder is a checkpoint or the remains of one, and not someone else's files."""
    return path.is_dir() and (not any(path.iterdir()) or any(any(path.glob(name)) for name in OWN_FILES))


def users_files(path: Path) -> list[Path]:
    """Return the files, links and folders that the user has added to a checkpoint's folder."""
    try:
        own = [path / name for name in ("manifest.json", *Checkpoint.read(path).files)]
    except DamagedManifest:
        own = [file for pattern in (*OWN_FILES, "state-*.pt", "tokenizer/*") for file in path.glob(pattern)]
    folders = {folder for file in own for folder in file.parents if folder.is_relative_to(path) and folder.is_dir()}
    return sorted({entry for folder in folders for entry in folder.iterdir()} - folders - {*own})


def _read_manifests(run_folder: Path) -> tuple[list[Checkpoint], dict[Path, str]]:
    """Return the checkpoints, oldest first, and a message for each one whose manifest is damaged.

    A folder that mixes runs is refused, since rotation would delete the wrong checkpoints.
    """
    found = []
    damaged = {}
    for path in checkpoint_paths(run_folder).values():
        try:
            found.append(Checkpoint.read(path))
        except DamagedManifest as error:
            damaged[path] = str(error)
    for checkpoint in found:
        if checkpoint.run_id != found[0].run_id:
            raise ToolkitError(
                f"{checkpoint.path} and {found[0].path} come from different runs. Move one of them away."
            )
    return found, damaged


def newest_whole(accelerator: Accelerator, run_folder: Path, way_out: str) -> Checkpoint | None:
    """Return the newest checkpoint that passes its checksums, or None if the folder has no checkpoints.

    Damaged checkpoints are moved aside only once a good one is found. Otherwise the next launch would find an empty
    folder and start from nothing.
    """

    def survey() -> tuple[list[Checkpoint], dict[Path, str]]:
        atomic.recover(run_folder / "checkpoints", "step-*")
        return _read_manifests(run_folder)

    found, damaged = on_main(accelerator, survey)
    if found:
        require_shared(accelerator, run_folder)
    for checkpoint in reversed(found):
        problem = checkpoint.damage(accelerator)
        if problem:
            damaged[checkpoint.path] = problem
            continue
        for path, problem in damaged.items():
            renamed = on_main(accelerator, partial(atomic.set_aside, path, SET_ASIDE))
            note(f"{problem}. That checkpoint is now {renamed}, and not used.")
        return checkpoint
    if damaged:
        raise ToolkitError(f"No checkpoint is whole: {'; '.join(damaged.values())}. Restore one, {way_out}.")
    return None


class Checkpoints:
    """Saves one run's checkpoints after its `newest`, and deletes the old ones. Every rank must make every call.

    If `has_thread`, a checkpoint can be written in the background while training goes on.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        run_folder: Path,
        newest: Checkpoint | None,
        keep_last: int,
        keep_every: int | None,
        *,
        has_thread: bool = False,
    ) -> None:
        if keep_last < 1:
            raise ToolkitError(f"keep_last must be at least 1, not {keep_last}.")
        require_shared(accelerator, run_folder)
        self.accelerator = accelerator
        self.run_folder = run_folder
        self.keep_last = keep_last
        self.keep_every = keep_every
        self.run_id = newest.run_id if newest else on_main(accelerator, lambda: uuid.uuid4().hex)
        self.longest_save = 0.0  # In seconds.
        self._pending: futures.Future[None] | None = None
        self._context = copy_context()
        if has_thread:  # The thread has its own process group, so that its messages cannot cross those of the training.
            self._context.run(SLOW_GROUP.set, "background")
            self._context.run(slow_group, accelerator)  # The group must be created while all ranks are still there.

    def path(self, step: int) -> Path:
        return self.run_folder / "checkpoints" / f"step-{step}"

    def save(
        self,
        step: int,
        state: State,
        info: dict[str, Any],
        keep: Collection[int | None] | None,
        add_files: Callable[[Path], object] | None = None,
        *,
        background: bool = False,
    ) -> Path:
        """Write a checkpoint atomically, and delete old ones except the steps in `keep`. With None, delete nothing.

        `add_files(folder)` may write further files. With `background`, this returns once the state is copied.
        """
        self.wait()
        started = time.monotonic()
        path = self.path(step)
        info = deepcopy(info)
        if self.keep_every and step % self.keep_every == 0:
            info["stays"] = True  # It is kept even if a later launch has another `keep_every`.
        on_main(self.accelerator, lambda: self._start_draft(path, add_files))
        snapshot = state.snapshot(self.accelerator, copy=background)

        def write() -> None:
            draft = atomic.draft_of(path)
            try:
                snapshot.write(self.accelerator, draft)
                files = _checksums(self.accelerator, draft)
                on_main(self.accelerator, lambda: self._publish(step, files, info))
            except OSError as error:
                raise ToolkitError(f"Could not write {path}: {error}. Earlier checkpoints are untouched.") from error
            finally:
                if self.accelerator.is_main_process:
                    shutil.rmtree(draft, ignore_errors=True)
            if keep is not None:
                on_main(self.accelerator, lambda: self._rotate(keep))
            self.longest_save = max(self.longest_save, time.monotonic() - started)

        if background:
            threads = futures.ThreadPoolExecutor(1)
            self._pending = threads.submit(self._context.run, write)
            threads.shutdown(wait=False)
        else:
            write()
        return path

    def wait(self) -> None:
        """Wait for any save in the background, and raise its error if it failed."""
        if self._pending is not None:
            futures.wait([self._pending])  # If this is interrupted, the save is still pending.
            pending = self._pending
            self._pending = None
            pending.result()

    def failure(self, *, wait: bool = False) -> BaseException | None:
        """Return the error of a failed save in the background, if any. `wait` still raises it."""
        return self._pending.exception() if self._pending is not None and (wait or self._pending.done()) else None

    def _start_draft(self, path: Path, add_files: Callable[[Path], object] | None) -> None:
        found, _ = _read_manifests(self.run_folder)
        if found and found[-1].run_id != self.run_id:
            raise ToolkitError(f"{found[-1].path} comes from another run. Give each run its own folder.")
        draft = atomic.start_draft(path)
        if add_files is not None:
            add_files(draft)

    def _publish(self, step: int, files: dict[str, str], info: dict[str, Any]) -> None:
        path = self.path(step)
        draft = atomic.draft_of(path)
        manifest = {
            "format_version": FORMAT_VERSION,
            "run_id": self.run_id,
            "step": step,
            "processes": self.accelerator.num_processes,
            "files": files,
            "info": info,
        }
        atomic.write_json(draft / "manifest.json", manifest | {"checksum": _checksum(manifest)})
        for entry in users_files(path) if path.exists() else []:  # They stay when a step is saved again.
            copy = draft / entry.relative_to(path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if entry.is_dir() and not entry.is_symlink():
                shutil.copytree(entry, copy, symlinks=True, dirs_exist_ok=True)
            elif not copy.exists():
                shutil.copy2(entry, copy, follow_symlinks=False)
        atomic.publish(path)

    def _rotate(self, keep: Collection[int | None]) -> None:
        """Delete all but the newest `keep_last` checkpoints, the multiples of `keep_every`, and the steps in `keep`.

        A run may fall back to any of the newest, so the step that each of them `needs` is kept too. So is a checkpoint
        that the user has added files to, or replaced by a link.
        """
        found, _ = _read_manifests(self.run_folder)
        kept = {*keep, *(checkpoint.info.get("needs") for checkpoint in found[-self.keep_last :])}
        kept |= {checkpoint.step for checkpoint in found if checkpoint.info.get("stays")}
        for step, path in list(checkpoint_paths(self.run_folder).items())[: -self.keep_last]:
            if step in kept or (self.keep_every and step % self.keep_every == 0) or path.is_symlink():
                continue
            added = users_files(path)
            if added:
                note_once(f"{path} is not pruned, since it holds {added[0].name}, which the toolkit did not write.")
            else:
                atomic.remove(path)


def _checksums(accelerator: Accelerator, folder: Path) -> dict[str, str]:
    """Return the checksum of every file in `folder`, by its relative path. Each rank reads a share of the files."""

    def listing() -> list[str]:
        return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]

    names = set(chain(*on_all(accelerator, listing)))  # One machine may be slow to see another's files.
    own = _share(accelerator, names)
    shares = on_all(accelerator, lambda: [(name, file_fingerprint(folder / name)) for name in own])
    return dict(sorted(chain(*shares)))


def _share(accelerator: Accelerator, names: Collection[str]) -> list[str]:
    return sorted(names)[accelerator.process_index :: accelerator.num_processes]
