"""Image classification: examples from folders or tables, reading the files, and augmentation."""

import glob
import math
import os
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import transformers
from accelerate import Accelerator
from torch import Tensor, nn

from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError, first_line, require_extra
from toolkit.base.fingerprint import fingerprint
from toolkit.base.run_folder import without_runs_files
from toolkit.data.columns import Columns, Record, Row
from toolkit.data.examples import ORIGIN, Encoded, Tell
from toolkit.data.files import RECORD_SUFFIXES, format_suffix, split_of
from toolkit.data.media import Stored, find_file, open_file
from toolkit.data.sources import Table, short_names, some_names, walk
from toolkit.models import heads, lora
from toolkit.models.loading import loading
from toolkit.models.pretrained import Pretrained
from toolkit.settings.recipe import FinetuneSettings
from toolkit.settings.tasks import ImageSettings, Task
from toolkit.tasks.built_in import Formula
from toolkit.tasks.classification import Classification, LabelEncoder, default_loss

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".jp2"}
SUFFIXES |= {".avif", ".heic", ".heif", ".pnm", ".pbm", ".tga", ".psd", ".jxl", ".exr", ".svg", ".dcm", ".dng", ".cr2"}
PATH_NAMES = "image", "path image_path img_path filepath file_path", "file file_name filename image_name img"
PRETRAINING_LABELS = 1000  # A head with this many labels is replaced, even if it has all of the data's.
LEAST_AREA = 0.6  # A crop keeps at least this share of the image.
MOST_STRETCH = 4 / 3  # A crop changes the aspect ratio by at most this factor.


class PretrainedVision(Pretrained):
    """`Pretrained` for a transformers or timm image classifier, which has a `processor` in place of a tokenizer."""

    def __init__(self, settings: ImageSettings, model: Any = None, processor: Any = None) -> None:
        require_extra("PIL", "pillow", "Reading images")
        super().__init__(settings, "images", model, processor)
        self.processor = self.tokenizer
        if model is None and self.config.model_type == "timm_wrapper":  # Its config does not name the model's class.
            self.labels = heads.known_labels(self.config, trained=True) or None

    def load(self, accelerator: Accelerator, *args: Any, **options: Any) -> Any:
        """Return the model. Batch norm keeps its statistics, so that the result does not depend on the layout."""
        model = super().load(accelerator, *args, **options).train()
        for part in model.modules():
            if getattr(part, "track_running_stats", False) and not self.settings.train_batch_norm:
                part.eval()  # A Run keeps each module's mode.
        return model

    def _load_tokenizer(self, settings: FinetuneSettings) -> Any:
        with loading("--model", self._source) as source:
            return transformers.AutoImageProcessor.from_pretrained(source, revision=self._revision)

    def _prepare_for_text(self, outline: Any, head: Any) -> None:
        """An image model has no tokenizer to prepare."""

    def _extend(self, model: Any, in_full: list[str], stop_ids: Sequence[int]) -> Any:
        """Add any adapter. In a model with no linear layers, it adapts the convolutions."""
        if not self.settings.lora_rank or self.settings.eval_only:
            return model
        layers = {name: part for name, part in model.named_modules() if name not in in_full}
        targets = self.settings.lora_targets
        only_excludes = all(target.startswith("!") for target in targets)
        if only_excludes and not any(isinstance(part, nn.Linear) for part in layers.values()):
            convolutions = [name for name, part in layers.items() if isinstance(part, nn.Conv2d) and part.groups == 1]
            targets = [*convolutions, *targets]
        return lora.adapt(model, replace(self.settings, lora_targets=targets), None, in_full, [], self._revision)


class ImageEncoder(LabelEncoder):
    """Makes examples that have the `image`'s name, a digest of its file, and a `label`.

    Each file is decoded once, to check it. After `load_examples`, `task` says which kind of label the data has, and
    `labels` names the head's outputs.
    """

    settings: ImageSettings
    file_parts = ("image",)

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
        """Return one source's tables by split. A source with no splits has the split ""."""
        folders = _folder_tables(spec, self.settings)
        if folders:
            return {split: [table] for split, table in folders.items()}
        train, scored = super().tables(replace(settings, data=[spec], eval_data=[], weights=[]))
        found = {"": train, "validation": scored.get("", [])}
        return {split: tables for split, tables in found.items() if tables}

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        image = self.detect_input(columns)
        return {**image, **self.label_columns(columns, image["image"])}

    def detect_input(self, columns: Columns) -> Mapping[str, str | None]:
        named = columns.find("--image-column", self.settings.image_column, *PATH_NAMES)
        paths = [name for name, value in columns.first.values.items() if _is_image(value)]
        return {"image": named or (paths[0] if len(paths) == 1 else columns.sole("--image-column", None))}

    def adopt(self, facts: dict[str, Any]) -> None:
        is_pretrained = len(self.known or ()) >= max(PRETRAINING_LABELS, len(facts["format"]["counts"]) + 1)
        if is_pretrained and not self.settings.eval_only:
            self.known = None
        super().adopt(facts)

    def without_label(self, row: Row, tell: Tell) -> Encoded | None:
        image = self.encode_input(row, tell)
        if image is None:
            return None
        digest = image[ORIGIN]["path"]["digest"]
        return Encoded(image | {"digest": digest}, digest)

    def file_cells(self, row: Row) -> list[Any]:
        is_from_folder = Path(row.record.where).suffix.lower() in SUFFIXES
        return [os.path.abspath(row.record.where) if is_from_folder else row.get("image") or ""]

    def encode_input(self, row: Row, tell: Tell) -> dict[str, Any] | None:
        settings = self.settings
        (cell,) = self.file_cells(row)
        try:
            file = find_file(row.record.where, cell)
            read_image(file, settings.pixel_range, strict=settings.strict_images)
        except OSError as error:
            if settings.skip_broken:
                tell("images dropped because they cannot be read")
                return None
            problem = f"cannot read {str(cell)[:300]}: {first_line(error)}"
            raise row.error(f"{problem}. Fix it, or give --skip-broken.") from error
        name = row.text("image") if cell != row.get("image") else file["name"]
        return {"image": name, ORIGIN: {"path": file, "pixel_range": settings.pixel_range}}

    def length(self, example: Mapping[str, Any]) -> int:
        return 1

    def show(self, example: Mapping[str, Any]) -> str:
        return f"{example['image']} {self.show_label(example)}"


def _is_image(cell: Any) -> bool:
    return isinstance(cell, Stored) or Path(str(cell)).suffix.lower() in SUFFIXES


def _folder_tables(spec: str, settings: ImageSettings) -> dict[str, Table]:
    """Read `[split/]class/image` into a table for each split. The result is empty if `spec` names no images."""
    root = Path(os.path.expanduser(spec))
    images = _find_images(root, settings)
    if not images:
        return {}
    names = {file: file.relative_to(root).as_posix() if root.is_dir() else str(file) for file in images}
    if settings.predict:
        return {"": _table(spec, [Record({"image": name}, str(file)) for file, name in names.items()])}

    folders = {file: Path(names[file]).parts[:-1] if root.is_dir() else file.absolute().parts[-2:-1] for file in images}
    splits = {parts[0]: split_of(parts[0]) for parts in folders.values() if len(parts) > 1}
    has_splits = "train" in splits.values() or bool(splits and all(splits.values()))
    records: dict[str, list[Record]] = {}
    for file, parts in folders.items():
        split = split_of(parts[0]) if has_splits and parts else ""
        inner = parts[1:] if has_splits else parts
        if split is None:
            raise ToolkitError(f"{root / parts[0]} is beside a folder of training images, but is no split. Move it.")
        if not inner and split != "test":  # Test images often come without labels.
            raise ToolkitError(f"{file} is in no class's folder. Move it into one, or give a table of labels.")
        if len(inner) > 1 and not settings.label_folder:
            raise ToolkitError(
                f"The class of {file} could be {inner[0]!r} or {inner[-1]!r}. Give --label-folder outer or inner."
            )
        if inner:
            label = inner[-1 if settings.label_folder == "inner" else 0]
            records.setdefault(split, []).append(Record({"image": names[file], "label": label}, str(file)))
    classes = sorted({record.values["label"] for found in records.values() for record in found})
    if len(set(map(split_of, classes)) - {None}) > 1 and not settings.label_names:  # One class may be called train.
        raise ToolkitError(
            f"{spec}: the folders {some_names(classes)} look like splits, not classes. Give a table of paths and "
            "labels, or list the classes with --label-names."
        )
    places = {split: root / name for name, split in splits.items() if has_splits}
    return {split: _table(str(places.get(split, spec)), found) for split, found in records.items()}


def _find_images(root: Path, settings: ImageSettings) -> list[Path]:
    """Return the images that a folder, a file name or a pattern stands for."""
    if not root.is_dir():
        matches = [root] if root.is_file() else map(Path, sorted(glob.glob(str(root), recursive=True)))
        return [file for file in matches if file.suffix.lower() in SUFFIXES]
    files = without_runs_files(walk(root))
    images = [file for file in files if file.suffix.lower() in SUFFIXES]
    others = sorted(set(files) - set(images))
    if images and others:
        tables = [file for file in others if format_suffix(file) in RECORD_SUFFIXES and file.suffix != ".json"]
        if tables and not settings.predict and not settings.label_folder:
            raise ToolkitError(
                f"{tables[0]} may hold the labels. Give that file as the data, or --label-folder outer or inner to "
                "take the labels from the folders' names."
            )
        note(f"{root}: other files than images, left out: {len(others):,} ({some_names([f.name for f in others])}).")
    return images


def _table(name: str, records: list[Record]) -> Table:
    key = fingerprint([(os.path.abspath(record.where), record.values) for record in records])
    return Table(name, key, lambda _events: iter(records))


class ImageClassification(Classification):
    """`Classification` for the examples of `ImageEncoder`. `augment` may list "crop" and "flip", for training only."""

    pads = False

    def __init__(
        self,
        processor: Any,
        labels: Sequence[str],
        task: Task,
        metrics: Sequence[str] = (),
        augment: Sequence[str] = (),
        *,
        loss: Formula = default_loss,
    ) -> None:
        super().__init__(processor, labels, task, metrics, loss=loss)
        self.processor = processor
        self.augmentations = list(augment)

    def augment(self, example: Any, seed: int) -> Any:
        """Only record the seed, because the image is read later, by the process that needs it."""
        return example | {"seed": seed}

    def collate_inputs(self, examples: list[Any]) -> dict[str, Tensor]:
        """Process one image at a time, so that only one is in memory at its full size."""
        parts = [self.processor([self.image_of(example)], return_tensors="pt") for example in examples]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def images_in(self, example: Any) -> list[Any]:
        """Return the images that the report shows beside the example."""
        return [read_image(**example[ORIGIN])]

    def image_of(self, example: Any) -> Any:
        """Return the image as the processor gets it."""
        image = read_image(**example[ORIGIN])
        if "seed" in example:
            draw = random.Random(example["seed"])
            if "crop" in self.augmentations:
                image = image.crop(_random_box(image.width, image.height, draw))
            if "flip" in self.augmentations and draw.random() < 0.5:
                image = image.transpose(0)  # FLIP_LEFT_RIGHT
        is_grey = np.shape(getattr(self.processor, "image_mean", ())) == (1,)
        return image.convert("L") if is_grey else image


def _random_box(width: int, height: int, draw: random.Random) -> tuple[int, int, int, int]:
    side = math.sqrt(draw.uniform(LEAST_AREA, 1))
    stretch = math.sqrt(MOST_STRETCH ** draw.uniform(-1, 1))
    across = max(1, round(width * min(1, side * stretch)))
    down = max(1, round(height * min(1, side / stretch)))
    left = draw.randint(0, width - across)
    top = draw.randint(0, height - down)
    return left, top, left + across, top + down


def read_image(
    path: str | Path | Mapping[str, str], pixel_range: Sequence[float] | None = None, *, strict: bool = False
) -> Any:
    """Return the image in RGB: upright, by the colour profile of a CMYK file, and on white where it is transparent.

    `path` may be one of `Encoder.files`. `pixel_range` has the values of black and white in an image of more than
    8 bits. `strict` refuses an image that would lose most of its content. A broken file raises `OSError`.
    """
    require_extra("PIL", "pillow", "Reading images")
    from PIL import Image, ImageCms, UnidentifiedImageError

    try:
        with open_file(path) if isinstance(path, Mapping) else open(path, "rb") as stream:
            return _decode(stream, path["name"] if isinstance(path, Mapping) else path, pixel_range, strict)
    except UnidentifiedImageError as error:
        raise OSError("it is not an image in a format that Pillow reads") from error
    except (ValueError, SyntaxError, EOFError, Image.DecompressionBombError, ImageCms.PyCMSError) as error:
        raise OSError(first_line(error)) from error


def _decode(stream: BinaryIO, path: str | Path, pixel_range: Sequence[float] | None, strict: bool) -> Any:
    from PIL import Image, ImageCms, ImageOps

    with Image.open(stream) as file:
        has_16_bits = any(re.search(";16[BLN]", str(tile[3])) for tile in file.tile)
        if strict and file.format == "TIFF" and getattr(file, "n_frames", 1) > 1:
            raise ToolkitError(f"{path} holds several images. Save the one to use as a file of its own.")
        image: Any = file
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these modes at 255.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        black, white = pixel_range or (0, 1 if image.mode == "F" else 65535)
        is_outside = image.mode == "I" or values.min() < black or values.max() > white
        if black == white or (not pixel_range and (is_outside or (strict and np.ptp(values) < white / 4))):
            raise ToolkitError(
                f"{path} has pixel values from {values.min():g} to {values.max():g}, for which black and white are "
                "not clear. Give --pixel-range BLACK WHITE for all images, such as 0 4095 for 12 bits."
            )
        image = Image.fromarray(((values - black) / (white - black) * 255).round().clip(0, 255).astype(np.uint8))
    elif strict and has_16_bits:
        uses_whole_range = list(pixel_range) == [0, 65535] if pixel_range else np.ptp(image.convert("RGB")) >= 64
        if not uses_whole_range:
            raise ToolkitError(
                f"{path} has 16-bit colour, of which only the upper 8 bits can be read. Convert the images to 8 bits, "
                "or give --pixel-range 0 65535 if they use that whole range."
            )
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        profile = ImageCms.ImageCmsProfile(BytesIO(image.info["icc_profile"]))
        image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer)
        if strict and np.min(image) == 255 and np.ptp(layer.getchannel("A")):
            raise ToolkitError(f"{path} is white on a transparent background, so it is blank. Give it a background.")
    return image if image.mode == "RGB" else image.convert("RGB")
