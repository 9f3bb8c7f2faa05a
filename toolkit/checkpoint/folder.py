"""A run's `checkpoints/` folder, in which each `step-N/` is whole or absent."""

import json
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from toolkit.base import atomic
from toolkit.base.console import note, note_once
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import file_fingerprint, fingerprint
from toolkit.base.run_files import checkpoint_paths
from toolkit.checkpoint.state import State, separate_states
from toolkit.distributed.ranks import background_context, in_background, on_all, on_main, require_shared

FORMAT_VERSION = 1
SET_ASIDE = "damaged-"
OWN_FILES = ("manifest.json", ".metadata", "state.pt", "*.distcp")


class DamagedManifest(ToolkitError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's manifest. `info` is the position and bookkeeping of whoever wrote it, as JSON."""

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
            raise DamagedManifest(_changed(path / "manifest.json") + ".") from error
        except OSError as error:  # no permission, say, which is no reason to pass over it
            raise ToolkitError(f"Could not read {path}: {error}.") from error

    def restore(self, accelerator: Accelerator, state: State, optional: tuple[str, ...] = ()) -> None:
        """Load `state` on every rank, from files that have been checked. Another process count gets rank 0's."""
        is_same = self.processes == accelerator.num_processes
        separate = [] if is_same else on_main(accelerator, lambda: sorted(separate_states(self.path) - {"random"}))
        if separate:
            raise ToolkitError(
                f"The process count was {self.processes} and is now {accelerator.num_processes}, but {self.path} holds "
                f"separate state for each process in {separate[0]!r}. Resume on {self.processes} processes."
            )
        on_all(accelerator, lambda: state.load(self.path, accelerator.process_index * is_same, optional=optional))

    def damage(self, accelerator: Accelerator) -> str | None:
        """What is wrong, if a file fails its checksum. Each rank checks a share of them, and all get the answer."""

        def first_changed(names: list[str]) -> str | None:
            changed = (
                n for n in names if not (self.path / n).is_file() or file_fingerprint(self.path / n) != self.files[n]
            )
            return next(changed, None)

        name = next(filter(None, on_all(accelerator, lambda: first_changed(_share(accelerator, self.files)))), None)
        if name and not on_main(accelerator, lambda: first_changed([name])):
            raise ToolkitError(
                f"The processes see {self.path / name} differently. Check their file system, and run again."
            )
        return name and _changed(self.path / name)

    def verify(self, accelerator: Accelerator, way_out: str) -> None:
        problem = self.damage(accelerator)
        if problem:
            raise ToolkitError(f"{problem}. {way_out}")


def _changed(file: Path) -> str:
    return f"{file} is missing or has changed since it was saved"


def _checksum(manifest: dict[str, Any]) -> str:
    """Of the values as JSON gives them back, so that spacing and line ends do not matter."""
    return fingerprint(json.dumps(json.loads(atomic.strict_json(manifest)), sort_keys=True))


def is_ours(path: Path) -> bool:
    """Whether the folder is a checkpoint or what is left of one, as opposed to someone else's files."""
    return path.is_dir() and (not any(path.iterdir()) or any(any(path.glob(name)) for name in OWN_FILES))


def own_files(path: Path) -> list[Path]:
    """What the toolkit wrote in a checkpoint's folder."""
    try:
        return [path / name for name in ("manifest.json", *Checkpoint.read(path).files)]
    except DamagedManifest:
        return [file for pattern in (*OWN_FILES, "state-*.pt", "tokenizer/*") for file in path.glob(pattern)]


def users_files(path: Path) -> list[Path]:
    """What else is there: files, links and whole folders."""
    own = own_files(path)
    folders = {folder for file in own for folder in file.parents if folder.is_relative_to(path) and folder.is_dir()}
    return sorted({entry for folder in folders for entry in folder.iterdir()} - folders - {*own})


def _copy_users_files(path: Path, draft: Path) -> None:
    for entry in users_files(path):
        copy = draft / entry.relative_to(path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, copy, symlinks=True, dirs_exist_ok=True)
        elif not copy.exists():
            shutil.copy2(entry, copy, follow_symlinks=False)


def read_manifests(run_folder: Path) -> tuple[list[Checkpoint], dict[Path, str]]:
    """The checkpoints, oldest first, and what is wrong with those whose manifest is damaged.

    Refuses a folder that mixes runs, since rotation would then delete the wrong ones.
    """
    found = []
    damaged = {}
    for path in checkpoint_paths(run_folder).values():
        try:
            found.append(Checkpoint.read(path))
        except DamagedManifest:
            damaged[path] = _changed(path / "manifest.json")
    for checkpoint in found:
        if checkpoint.run_id != found[0].run_id:
            raise ToolkitError(
                f"{checkpoint.path} and {found[0].path} come from different runs. Move one of them away."
            )
    return found, damaged


def newest_whole(accelerator: Accelerator, run_folder: Path, way_out: str) -> Checkpoint | None:
    """The newest checkpoint that passes its checksums; None if the folder has no checkpoints.

    Damaged ones are named and moved aside, but only once a whole one is found: otherwise the next launch would
    find an empty folder, and start from nothing.
    """

    def survey() -> tuple[list[Checkpoint], dict[Path, str]]:
        atomic.recover(run_folder / "checkpoints", "step-*")
        return read_manifests(run_folder)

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
    """Saves one run's checkpoints and rotates them. Every rank makes every call."""

    def __init__(
        self, accelerator: Accelerator, run_folder: Path, run_id: str | None, keep_last: int, keep_every: int | None
    ) -> None:
        if keep_last < 1:
            raise ToolkitError(f"keep_last must be at least 1, not {keep_last}.")
        require_shared(accelerator, run_folder)
        background_context(accelerator)
        self.accelerator = accelerator
        self.run_folder = run_folder
        self.keep_last = keep_last
        self.keep_every = keep_every
        self.run_id = run_id or on_main(accelerator, lambda: uuid.uuid4().hex)
        self.longest_save = 0.0  # seconds
        self._pending: futures.Future[None] | None = None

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
        """Write a draft, give it its name only when every rank has finished, and then rotate unless `keep` is None.

        In the `background`, it returns once the state has been copied, and `wait` raises any failure.
        """
        self.wait()
        accelerator = self.accelerator
        path = self.path(step)
        started = time.monotonic()
        draft = atomic.draft_of(path)
        info = deepcopy(info)
        if self.keep_every and step % self.keep_every == 0:
            info["stays"] = True  # whatever a later launch keeps

        def begin() -> None:
            found, _ = read_manifests(self.run_folder)
            if found and found[-1].run_id != self.run_id:
                raise ToolkitError(f"{found[-1].path} comes from another run. Give each run its own folder.")
            atomic.start_draft(path)
            if add_files is not None:
                add_files(draft)

        def listing() -> list[str]:
            return [file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file()]

        def checksums(names: set[str]) -> dict[str, str]:
            return {name: file_fingerprint(draft / name) for name in _share(accelerator, names)}

        def finish(shares: list[dict[str, str]]) -> None:
            files = dict(sorted(item for share in shares for item in share.items()))
            manifest = {"format_version": FORMAT_VERSION, "run_id": self.run_id, "step": step}
            manifest |= {"processes": accelerator.num_processes, "files": files, "info": info}
            atomic.write_json(draft / "manifest.json", manifest | {"checksum": _checksum(manifest)})
            if path.exists():
                _copy_users_files(path, draft)
            atomic.publish(path)

        def write() -> None:
            with self._drafting(path):
                snapshot.write(accelerator, draft)
                names = set().union(*on_all(accelerator, listing))  # a machine may be slow to see the others' files
                shares = on_all(accelerator, lambda: checksums(names))
                on_main(accelerator, lambda: finish(shares))
            if keep is not None:
                self._rotate(keep)
            self.longest_save = max(self.longest_save, time.monotonic() - started)

        with self._drafting(path):
            on_main(accelerator, begin)
            snapshot = state.snapshot(accelerator, copy=background)
        if background:
            self._pending = in_background(accelerator, write)
        else:
            write()
        return path

    def wait(self) -> None:
        """Until any save in the background is whole."""
        if self._pending is not None:
            futures.wait([self._pending])  # if this is interrupted, the save is still pending
            pending = self._pending
            self._pending = None
            pending.result()

    def failure(self, *, wait: bool = False) -> BaseException | None:
        """Why a save in the background has failed, if one has. `wait` still raises it."""
        return self._pending.exception() if self._pending is not None and (wait or self._pending.done()) else None

    @contextmanager
    def _drafting(self, path: Path) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.accelerator.is_main_process:
                shutil.rmtree(atomic.draft_of(path), ignore_errors=True)
            if isinstance(error, OSError):
                raise ToolkitError(f"Could not write {path}: {error}. Earlier checkpoints are untouched.") from error
            raise

    def _rotate(self, keep: Collection[int | None]) -> None:
        """Delete all but the newest `keep_last`, the multiples of `keep_every`, and the steps in `keep`.

        A step that the info of one of the newest `needs` stays too, since a run may fall back to that one. So does
        one that the user has added to, or put a link in the place of.
        """

        def delete() -> None:
            found, _ = read_manifests(self.run_folder)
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

        on_main(self.accelerator, delete)


def _share(accelerator: Accelerator, names: Collection[str]) -> list[str]:
    return sorted(names)[accelerator.process_index :: accelerator.num_processes]
