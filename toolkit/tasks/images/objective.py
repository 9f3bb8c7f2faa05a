"""`Classification` of what the model's own processor makes of each image."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.data.encoder import ORIGIN
from toolkit.settings.finetuning import Task
from toolkit.tasks.classification.objective import Classification

LEAST_AREA = 0.6  # of a crop, as a share of the image
MOST_STRETCH = 4 / 3


class ImageClassification(Classification):
    """For the examples of `ImageEncoder`. `augment` may have "crop" and "flip", which apply in training alone."""

    pads = False

    def __init__(
        self,
        processor: Any,
        labels: Sequence[str],
        task: Task,
        metrics: Sequence[str] = (),
        augment: Sequence[str] = (),
    ) -> None:
        super().__init__(processor, labels, task, metrics)
        self.processor = processor
        self.augmentations = list(augment)

    def augment(self, example: Any, seed: int) -> Any:
        """The image is read later, by the process that runs it."""
        return example | {"seed": seed}

    def augment_for_evaluation(self, example: Any, seed: int) -> Any:
        return example

    def collate_inputs(self, examples: list[Any]) -> dict[str, Tensor]:
        """Each image is shrunk before the next is read, so that only one is in memory at its full size."""
        parts = [self.processor([self.image_of(example)], return_tensors="pt") for example in examples]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def image_of(self, example: Any) -> Any:
        """Return the image as the processor gets it."""
        from PIL import ImageOps

        from toolkit.tasks.images.reading import read_image

        image = read_image(**example[ORIGIN])
        if "seed" in example:
            draw = random.Random(example["seed"])
            if "crop" in self.augmentations:
                image = image.crop(_box(*image.size, draw))
            if "flip" in self.augmentations and draw.random() < 0.5:
                image = ImageOps.mirror(image)
        is_grey = np.shape(getattr(self.processor, "image_mean", ())) == (1,)
        return image.convert("L") if is_grey else image


def _box(width: int, height: int, draw: random.Random) -> tuple[int, int, int, int]:
    side = math.sqrt(draw.uniform(LEAST_AREA, 1))
    stretch = math.sqrt(MOST_STRETCH ** draw.uniform(-1, 1))
    across = max(1, round(width * min(1, side * stretch)))
    down = max(1, round(height * min(1, side / stretch)))
    left = draw.randint(0, width - across)
    top = draw.randint(0, height - down)
    return left, top, left + across, top + down
