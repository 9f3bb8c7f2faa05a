"""The flags of `recipes/images.py`."""

from dataclasses import dataclass
from typing import Literal

from toolkit.settings.fields import setting
from toolkit.tasks.classification.settings import ClassSettings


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
