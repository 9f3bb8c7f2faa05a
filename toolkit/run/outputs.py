"""Publishing a run's outputs: write them to a draft, record their digests, and swap them in.

A file is ours while it has the digest that the run's marker records. Any other file is the user's, and is never lost.
"""

import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from toolkit.base import atomic, run_files
from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import file_fingerprint
from toolkit.base.run_files import CARD, EXPORTS, MARKER
from toolkit.checkpoint.migrate import migrate_marker
from toolkit.checkpoint.saved_settings import read_object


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
        """Return an empty draft."""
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
                run_files.unlink(path, up_to=self.marker.path.parent)
        self._record(new.items())

    def _recorded(self) -> set[tuple[str, str]]:
        return {(name, digest) for name, digest in self.marker.read().get("exports", {}).get(self.name, [])}

    def _record(self, files: Iterable[tuple[str, str]]) -> None:
        self.marker.put("exports", self.name, sorted(files))


def _digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: file_fingerprint(folder / name) for name in names if (folder / name).is_file()}
