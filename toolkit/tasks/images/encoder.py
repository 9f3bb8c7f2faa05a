"""Images with a label, several labels or a number, from a folder for each class or from a table of paths."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.fingerprint import file_fingerprint, fingerprint
from toolkit.base.run_files import without_runs_files
from toolkit.data.columns import Columns, Row
from toolkit.data.compression import format_suffix
from toolkit.data.encoder import ORIGIN, Encoded, Tell
from toolkit.data.formats.rows import RECORD_SUFFIXES
from toolkit.data.records import Record
from toolkit.data.sources import short_names, some_names, walk
from toolkit.data.split_names import split_of
from toolkit.data.tables import Table
from toolkit.settings.finetuning import FinetuneSettings
from toolkit.tasks.classification.encoder import LABEL_NAMES, ClassEncoder
from toolkit.tasks.images.settings import ImageSettings

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".jp2"}
SUFFIXES |= {".avif", ".heic", ".heif"}
PATH_NAMES = "image", "path image_path img_path filepath file_path", "file file_name filename image_name img"
PRETRAINING_LABELS = 1000  # a head with so many is not kept for a few of them


class ImageEncoder(ClassEncoder):
    """Examples have the `image`'s name, a digest of its file, and a `label`. Each file is decoded once, to check it.

    After `load_examples`, `task` says what kind the labels are, and `labels` holds their names.
    """

    settings: ImageSettings

    def __init__(self, settings: ImageSettings, known: Sequence[str] | None = None) -> None:
        self.settings = settings
        self.known = known
        self.tokenizer = None
        self.cut_event = ""

    def tables(self, settings: FinetuneSettings) -> tuple[list[Table], dict[str, list[Table]]]:
        train: list[Table] = []
        scored: list[tuple[str, list[Table]]] = []
        for spec in settings.data:
            found = self._splits(settings, spec)
            if not found.keys() & {"train", ""}:
                raise ToolkitError(f"{spec} has folders of evaluation images, and none named train. Name one of them.")
            train += found.get("train") or found[""]
            own = found.get("validation") or found.get("test")
            if own and not settings.eval_data:
                say(f"{spec}: scoring on {own[0].name} (--eval-data overrides that).")
                scored.append((spec, own))
        for spec in settings.eval_data:
            found = self._splits(settings, spec)
            scored.append((spec, next(found[split] for split in ("validation", "test", "train", "") if split in found)))
        return train, dict(zip(short_names([spec for spec, _ in scored]), (part for _, part in scored), strict=True))

    def _splits(self, settings: FinetuneSettings, spec: str) -> dict[str, list[Table]]:
        folders = _folder_tables(spec, self.settings)
        if folders:
            return {split: [table] for split, table in folders.items()}
        train, scored = super().tables(replace(settings, data=[spec], eval_data=[], weights=[]))
        found = {"": train, "validation": scored.get("", [])}
        return {split: [*map(self._keyed_by_files, tables)] for split, tables in found.items() if tables}

    def _keyed_by_files(self, table: Table) -> Table:
        first = next(table.read(Counter()), None)
        columns: Any = self.detect_input(Columns(first)) if first else {}
        paths = (_path(Row(record, columns)) for record in table.read(Counter()))
        return replace(table, key=fingerprint(table.key, _files_key(paths)))

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        image = self.detect_input(columns)
        given = self.settings.label_column
        flags = self.flag_columns(columns)
        if flags:
            return {**image, **flags}
        return {**image, "label": columns.require("--label-column", given, *LABEL_NAMES, beside=[image["image"]])}

    def detect_input(self, columns: Columns) -> Mapping[str, str | None]:
        named = columns.find("--image-column", self.settings.image_column, *PATH_NAMES)
        paths = [name for name, value in columns.first.values.items() if Path(str(value)).suffix.lower() in SUFFIXES]
        return {"image": named or (paths[0] if len(paths) == 1 else columns.sole("--image-column", None))}

    def adopt(self, facts: dict[str, Any]) -> None:
        is_pretrained = len(self.known or ()) >= max(PRETRAINING_LABELS, len(facts["reading"]["counts"]) + 1)
        if is_pretrained and not self.settings.eval_only:
            self.known = None
        super().adopt(facts)

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        labelled = self.encode_label(row, tell)
        image = self.encode_input(row, tell) if labelled else None
        if labelled and image:
            label, classes = labelled
            digest = file_fingerprint(Path(image[ORIGIN]["path"]))
            yield Encoded(image | {"digest": digest} | label, digest, classes)

    def encode_input(self, row: Row, tell: Tell) -> dict[str, Any] | None:
        from toolkit.tasks.images.reading import UNREADABLE, read_image

        path = _path(row)
        settings = self.settings
        origin: dict[str, Any] = {"path": str(path.absolute()), "pixel_range": settings.pixel_range}
        try:
            read_image(**origin, strict=settings.strict_labels)
        except UNREADABLE as error:
            if settings.skip_broken:
                tell("images dropped because they cannot be read")
                return None
            which = "this image" if row.record.where == str(path) else str(path)
            reason = getattr(error, "strerror", None) or first_line(error)
            raise row.error(f"cannot read {which}: {reason}. Fix or remove it, or give --skip-broken.") from error
        return {"image": row.text("image"), ORIGIN: origin}

    def length(self, example: Mapping[str, Any]) -> int:
        return 1

    def show(self, example: Mapping[str, Any]) -> str:
        return f"{example['image']} {self.show_label(example)}"


def _path(row: Row) -> Path:
    """Find a row's file: beside its table, from the working directory, or in `train/` or `images/` for `train.csv`."""
    if Path(row.record.where).suffix.lower() in SUFFIXES:
        return Path(row.record.where)
    if not isinstance(row.get("image"), str | None):
        raise row.error(f"{row.columns['image']!r} must hold paths. Save the images as files.")
    given = os.path.expanduser(row.text("image").strip())
    table = Path(re.sub(r", (line|row|record) \d+$", "", row.record.where))
    folder = table.parent
    places = [folder / given, folder / given.replace("\\", "/"), Path(given)]
    places += [folder / table.name.partition(".")[0] / given, folder / "images" / given]
    return next(filter(os.path.isfile, places), places[0])


def _folder_tables(spec: str, settings: ImageSettings) -> dict[str, Table]:
    """Read `[split/]class/image` into a table for each split, or one named "". Empty if `spec` names no images."""
    root = Path(os.path.expanduser(spec))
    matches = [] if root.is_dir() else [root] if root.is_file() else sorted(glob.glob(str(root), recursive=True))
    files = without_runs_files(walk(root)) if root.is_dir() else [*map(Path, matches)]
    images = [file for file in files if file.suffix.lower() in SUFFIXES]
    if not images:
        return {}
    others = sorted({*files} - {*images}) if root.is_dir() else []
    tables = [file for file in others if format_suffix(file) in RECORD_SUFFIXES and file.suffix != ".json"]
    if tables and not settings.predict and not settings.label_folder:
        raise ToolkitError(
            f"{tables[0]} may hold the labels. Give that file as the data, or --label-folder outer or inner to take "
            "the labels from the folders' names."
        )
    if others:
        note(f"{spec}: files left out as no images: {len(others):,} ({some_names([file.name for file in others])}).")
    names = {file: file.relative_to(root).as_posix() if root.is_dir() else str(file) for file in images}
    if settings.predict:
        return {"": _table(spec, [Record({"image": name}, str(file)) for file, name in names.items()])}

    folders = {
        file: file.relative_to(root).parts[:-1] if root.is_dir() else (file.absolute().parent.name,) for file in images
    }
    splits = {parts[0]: split_of(parts[0]) for parts in folders.values() if len(parts) > 1}
    has_splits = "train" in splits.values() or bool(splits and all(splits.values()))
    records: dict[str, list[Record]] = {}
    for file, parts in folders.items():
        split = split_of(parts[0]) if has_splits and parts else ""
        inner = parts[1:] if has_splits else parts
        if split is None:
            raise ToolkitError(f"{root / parts[0]} is beside a folder of training images, but is no split. Move it.")
        if not inner and split != "test":  # test images often come without labels
            raise ToolkitError(
                f"{file} is in no class's folder. Move it into one, or give a table of paths and labels."
            )
        if len(inner) > 1 and not settings.label_folder:
            raise ToolkitError(
                f"The class of {file} could be {inner[0]!r} or {inner[-1]!r}. Give --label-folder outer or inner."
            )
        if inner:
            label = inner[-1 if settings.label_folder == "inner" else 0]
            records.setdefault(split, []).append(Record({"image": names[file], "label": label}, str(file)))
    classes = sorted({record.values["label"] for found in records.values() for record in found})
    if len({*map(split_of, classes)} - {None}) > 1 and not settings.label_names:  # one class may be called train
        raise ToolkitError(
            f"{spec}: the folders {some_names(classes)} look like splits, not classes. Give a table of paths and "
            "labels, or list the classes with --label-names."
        )
    places = {split: root / name for name, split in splits.items() if has_splits}
    return {split: _table(str(places.get(split, spec)), found) for split, found in records.items()}


def _table(name: str, records: list[Record]) -> Table:
    key = fingerprint(_files_key(Path(record.where) for record in records), [record.values for record in records])
    return Table(name, key, lambda _events: iter(records))


def _files_key(paths: Iterable[Path]) -> str:
    """Return a key that changes if a file is moved, replaced or edited."""
    key = ""
    for path in paths:
        stat = path.stat() if os.path.isfile(path) else None
        key = fingerprint(key, str(path.absolute()), stat and (stat.st_size, stat.st_mtime_ns))
    return key
