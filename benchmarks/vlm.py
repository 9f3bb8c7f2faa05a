"""Teach SmolVLM to name coloured shapes, and score it before, after, and with the test images shuffled.

    python -m benchmarks.vlm

Every row has the same question, so a right answer can come only from the image. To suit a CPU, the processor's tiles
have 256 pixels and 16 tokens, in place of 512 and 64.
"""

import random
import tempfile
from pathlib import Path
from typing import Any

import transformers
from PIL import Image, ImageDraw

from recipes import vlm

SIDE = 256
COLOURS = "red", "green", "blue", "yellow"
SHAPES = {"triangle": 3, "square": 4, "circle": 60}  # the number of corners
SHARED: dict[str, Any] = {"max_image_size": SIDE, "metric": ["exact_match"], "max_new_tokens": 8, "samples": 0}
TRAINING: dict[str, Any] = {"lora_rank": 8, "learning_rate": 1e-3, "batch_size": 8, "epochs": 1}


def draw_shapes(folder: Path, name: str, count: int, draw: random.Random) -> list[tuple[str, str]]:
    """Return the file and the answer of each picture. Sizes and places are random."""
    rows = []
    for number in range(count):
        colour, shape = COLOURS[number % 4], list(SHAPES)[number % 3]
        radius = draw.randint(40, 100)
        circle = draw.randint(radius, SIDE - radius), draw.randint(radius, SIDE - radius), radius
        image = Image.new("RGB", (SIDE, SIDE), "white")
        ImageDraw.Draw(image).regular_polygon(circle, SHAPES[shape], fill=colour)
        image.save(folder / f"{name}{number}.png")
        rows.append((f"{name}{number}.png", f"{colour} {shape}"))
    return rows


def write_table(path: Path, rows: list[tuple[str, str]]) -> str:
    lines = (f"{file},Name the colour and the shape.,{answer}\n" for file, answer in rows)
    path.write_text("image,question,answer\n" + "".join(lines), encoding="utf-8")
    return str(path)


def run(**values: Any) -> dict[str, Any]:
    settings = vlm.Settings(**SHARED, **values)
    processor = transformers.AutoProcessor.from_pretrained(settings.model)
    processor.image_processor.max_image_size = {"longest_edge": SIDE}
    processor.image_seq_len = 16
    return vlm.main(settings, processor=processor)


def main(folder: Path) -> None:
    draw = random.Random(0)
    train = write_table(folder / "train.csv", draw_shapes(folder, "train", 96, draw))
    rows = draw_shapes(folder, "test", 24, draw)
    files = draw.sample([file for file, _ in rows], len(rows))
    test = write_table(folder / "test.csv", rows)
    shuffled = write_table(folder / "shuffled.csv", [(file, row[1]) for file, row in zip(files, rows, strict=True)])

    before = run(eval_data=[test], eval_only=True, output_dir=str(folder / "before"))
    after = run(data=[train], eval_data=[test, shuffled], output_dir=str(folder / "after"), **TRAINING)
    for name, scores, prefix in (
        ("Before", before, "eval"),
        ("After", after, "eval_test"),
        ("After, with the images shuffled", after, "eval_shuffled"),
    ):
        print(f"| {name} | {scores[f'{prefix}_loss']:.3f} | {scores[f'{prefix}_exact_match']:.0%} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
