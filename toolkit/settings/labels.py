"""The flags of `classify.py`, `tag.py` and `images.py`."""

from dataclasses import dataclass
from typing import Literal

from toolkit.settings.fields import setting
from toolkit.settings.finetuning import LabelSettings, Task


@dataclass(kw_only=True)
class ClassSettings(LabelSettings):
    """The settings of any task that gives an input one label, several labels or a number."""

    label_column: str | None = setting(None, "The column of labels, or several of 0 and 1: a,b,c. Default: detected.")
    label_separator: str | None = setting(None, "What separates several labels in one cell. Default: detected.")
    decimal_mark: Literal["point", "comma"] | None = setting(None, "The mark before decimals. Default: detected.")
    drop_labels: list[str] = setting([], "Leave out rows with one of these labels, or with none; '' for only those.")
    keep_labels: list[str] = setting([], "Labels such as NA or -1 that are real, and do not stand for a missing one.")
    task: Task | None = setting(None, "binary has one output, as a reranker has. Default: detected.", kind="identity")
    standardize: bool = setting(True, "Train a regression on targets of mean 0 and variance 1.", kind="identity")


@dataclass(kw_only=True)
class ClassifySettings(ClassSettings):
    text_pair_column: str | None = setting(None, "The column of each pair's second text. Default: detected.")


@dataclass(kw_only=True)
class TagSettings(LabelSettings):
    label_column: str | None = setting(None, "The column of tags; in CoNLL, its number. Default: detected.")
    outside_tag: list[str] = setting([], "Tags of words in no span, to read as O. Add O if the rest are entities.")


@dataclass(kw_only=True)
class ImageSettings(ClassSettings):
    UNUSED = ("max_length", "tokenizer", "add_tokens", "special_tokens", "text_column")

    image_column: str | None = setting(None, "In a table, the column of paths. Default: detected.")
    label_folder: Literal["outer", "inner"] | None = setting(None, "Which of an image's folders names its class.")
    pixel_range: tuple[float, float] | None = setting(
        None, "The values of black and white in images of more than 8 bits, such as 0 4095.", kind="identity"
    )
    augment: list[Literal["crop", "flip", "none"]] = setting(
        ["crop"], "What is done to each training image at random. flip mirrors it.", kind="identity"
    )
    train_batch_norm: bool = setting(
        False, "Update batch norm's statistics, by micro-batch: the result then depends on the layout.", kind="identity"
    )
    skip_broken: bool = setting(False, "Leave out images that cannot be read, and count them.")
