"""Draw the README's picture: a usual Accelerate loop and a `Run`, on one, two and three processes and after a resume.

    pip install matplotlib
    python benchmarks/promise.py

Both train a tiny GPT-2 on the bytes of Python's standard library, in fp32 on the CPU, with the same starting weights,
optimizer, global batch and micro-batch size. Each is compared with its own run on one process. Further experiments
are printed but not drawn: both without dropout, and a `Run` that chooses its own micro-batch size.
"""

import math
import sysconfig
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from torch.utils.data import DataLoader

import toolkit as tk

Rows = list[list[int]]
Losses = dict[int, float]  # by step
Curves = dict[str, Losses]  # by layout

PICTURE = Path(__file__).parents[1] / "docs/images/promise.svg"
ROWS = 1000
ROW_LENGTH = 32
BATCH_SIZE = 24
MICRO_BATCH_SIZE = 4
LEARNING_RATE = 3e-3
DROPOUT = 0.1  # GPT-2's default
STEPS = 60
STOP_AFTER = 30

ONE = "1 process"
RESUMED = "Stopped on 1, resumed on 2"
# For each process count, the layouts that its launch trains, and the step after which each ends.
LAUNCHES = {
    1: {ONE: STEPS, RESUMED: STOP_AFTER},
    2: {"2 processes": STEPS, RESUMED: STEPS},
    3: {"3 processes": STEPS},
}
# The lines get thinner, so that all stay visible where they coincide.
LINES = {ONE: ("#2389d0", 4.2), "2 processes": ("#e69f00", 2.4), "3 processes": ("#009e73", 1.4)}
LINES[RESUMED] = ("#d6457f", 0.9)
INK = "#777c85"  # This grey is legible on a white page and on a dark one.


def read_rows() -> Rows:
    """Return rows of bytes from all over the standard library. They have one length, so a mean of means is right."""
    text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    starts = [row * len(text) // ROWS for row in range(ROWS)]
    return [list(text[start : start + ROW_LENGTH]) for start in starts]


def create_model(dropout: float) -> Any:
    set_seed(0)
    shape = {"vocab_size": 256, "n_positions": ROW_LENGTH, "n_embd": 32, "n_layer": 2, "n_head": 2}
    rates = {"embd_pdrop": dropout, "attn_pdrop": dropout, "resid_pdrop": dropout}
    config = transformers.GPT2Config(**shape, **rates, bos_token_id=0, eos_token_id=0, use_cache=False)
    return transformers.GPT2LMHeadModel(config)


def usual_loop(rows: Rows, folder: Path, last_step: int, *, dropout: float) -> Losses:
    """Train as Accelerate's guides to accumulation and checkpoints show, with its option for a repeatable shuffle."""
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
    accumulation = BATCH_SIZE // (MICRO_BATCH_SIZE * accelerator.num_processes)
    accelerator.gradient_accumulation_steps = accumulation
    model = create_model(dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0)
    dataset: Any = torch.tensor(rows)
    loader: Any = DataLoader(dataset, batch_size=MICRO_BATCH_SIZE, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    step = 0
    if folder.exists():
        accelerator.load_state(folder)
        step = STOP_AFTER
    losses: Losses = {}
    window = []
    model.train()
    while step < last_step:
        epoch, steps_done = divmod(step, math.ceil(len(loader) / accumulation))
        loader.set_epoch(epoch)
        for batch in accelerator.skip_first_batches(loader, steps_done * accumulation) if steps_done else loader:
            with accelerator.accumulate(model):
                loss = model(input_ids=batch, labels=batch).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            window.append(loss.detach())
            if accelerator.sync_gradients:
                step += 1
                losses[step] = accelerator.reduce(torch.stack(window).mean(), "mean").item()
                window.clear()
            if step == last_step:
                break
    accelerator.save_state(folder)
    return losses


def toolkit_loop(
    rows: Rows, folder: Path, last_step: int, *, dropout: float, micro_batch_size: int | None = MICRO_BATCH_SIZE
) -> Losses:
    settings = tk.Settings(
        output_dir=str(folder),
        batch_size=BATCH_SIZE,
        micro_batch_size=micro_batch_size,
        steps=STEPS,
        stop_after=last_step,
        learning_rate=LEARNING_RATE,
        schedule="constant",
        warmup=0,
        weight_decay=0,
    )
    accelerator = tk.create_accelerator("fp32", cpu=True, threads=1)
    examples = [{"input_ids": row} for row in rows]
    run = tk.Run(create_model(dropout), examples, tk.CausalLM(), settings, accelerator=accelerator)
    losses = {}
    for batch in run:
        scores = run.backward(batch)
        run.update(scores)
        losses[run.steps_done] = scores.loss
    return losses


DRAWN = ("Usual loop", "This toolkit")
EXPERIMENTS: dict[str, Callable[[Rows, Path, int], Losses]] = {
    "Usual loop": partial(usual_loop, dropout=DROPOUT),
    "Usual loop, no dropout": partial(usual_loop, dropout=0.0),
    "This toolkit": partial(toolkit_loop, dropout=DROPOUT),
    "This toolkit, no dropout, default micro-batch size": partial(toolkit_loop, dropout=0.0, micro_batch_size=None),
    "This toolkit, default micro-batch size": partial(toolkit_loop, dropout=DROPOUT, micro_batch_size=None),
}


def train_all(rows: Rows, folder: Path, layouts: dict[str, int]) -> dict[str, Curves]:
    """Run every experiment in the layouts of one launch."""
    torch.set_num_threads(1)
    return {
        name: {layout: train(rows, folder / name / layout, last_step) for layout, last_step in layouts.items()}
        for name, train in EXPERIMENTS.items()
    }


def measure() -> dict[str, Curves]:
    rows = read_rows()
    results: dict[str, Curves] = {name: {layout: {} for layout in LINES} for name in EXPERIMENTS}
    with tempfile.TemporaryDirectory() as folder:
        for processes, layouts in LAUNCHES.items():
            for name, curves in tk.launch(train_all, rows, Path(folder), layouts, processes=processes).items():
                for layout, losses in curves.items():
                    results[name][layout] |= losses
    return results


def gaps(curves: Curves, layout: str) -> list[float]:
    """Return each step's loss in that layout, less the loss on one process."""
    return [curves[layout][step] - curves[ONE][step] for step in range(1, STEPS + 1)]


def draw(results: dict[str, Curves], path: Path) -> None:
    """Write an SVG with a column for each loop. It has no background, and large text for a phone's screen."""
    style: Any = dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], INK)
    style |= {"font.size": 11, "axes.spines.top": False, "axes.spines.right": False, "svg.hashsalt": "promise"}
    with plt.rc_context(style):
        figure, axes = plt.subplots(2, 2, figsize=(5.6, 4.4), sharex=True, sharey="row", layout="constrained")
        steps = range(1, STEPS + 1)
        for name, (top, bottom) in zip(DRAWN, axes.T, strict=True):
            curves = results[name]
            for layout, (colour, width) in LINES.items():
                top.plot(steps, [curves[layout][step] for step in steps], color=colour, linewidth=width, label=layout)
                bottom.plot(steps, gaps(curves, layout), color=colour, linewidth=width)
            top.set_title(name, fontweight="bold")
            bottom.set_xlabel("Step")
        axes[0, 0].set_ylabel("Training loss")
        axes[1, 0].set_ylabel("Gap to 1 process")
        figure.legend(handles=axes[0, 0].lines, loc="outside lower center", ncols=2, frameon=False)
        figure.savefig(path, transparent=True, metadata={"Date": None})


def report(results: dict[str, Curves]) -> None:
    print("\nThe largest gap to the loss on one process:")
    for name, curves in results.items():
        largest = [f"{layout}: {max(map(abs, gaps(curves, layout))):.1e}" for layout in LINES if layout != ONE]
        print(f"{name}\n    {'; '.join(largest)}")


if __name__ == "__main__":
    measured = measure()
    report(measured)
    draw(measured, PICTURE)
