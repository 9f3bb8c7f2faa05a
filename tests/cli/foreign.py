"""A script that uses nothing of the toolkit, with some of the common flags and other habits."""

import argparse
import json
import time
from pathlib import Path

import torch
from accelerate import Accelerator

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", type=Path, required=True)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--micro_batch_size", type=int, default=2)
parser.add_argument("--save_every", type=int, default=100)
parser.add_argument("--fault", default="")
flags = parser.parse_args()
if 4 % flags.micro_batch_size:
    parser.error("--micro_batch_size must divide 4")

accelerator, folder = Accelerator(), flags.output_dir
folder.mkdir(exist_ok=True)
weight, rows = 0.0, []
if (folder / "state.json").exists() and flags.fault != "no resume":
    weight, rows = json.loads((folder / "state.json").read_text())
if accelerator.is_main_process and flags.fault != "uncut log":
    (folder / "metrics.jsonl").touch()
    kept = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)[: len(rows)]
    (folder / "metrics.jsonl").write_text("".join(kept))

for step in range(len(rows) + 1, flags.steps + 1):
    parts = torch.randn(4, generator=torch.Generator().manual_seed(step)).split(flags.micro_batch_size)
    mine = torch.cat(parts[accelerator.process_index :: accelerator.num_processes]) - weight
    loss, gradient = (accelerator.reduce(torch.stack([mine.square().sum(), mine.sum()])) / 4).tolist()
    weight += 0.1 * gradient
    rows.append({"step": step, "loss": loss, "elapsed_seconds": time.time()})
    if accelerator.is_main_process:
        with (folder / "metrics.jsonl").open("a") as log:
            print(json.dumps(rows[-1]), file=log)
        if step % flags.save_every == 0:
            (folder / "draft").write_text(json.dumps([weight, rows]))
            (folder / "draft").replace(folder / "state.json")
    if step == 5 and not (folder / "waited").exists() and folder.parent.name == "killed":
        (folder / "waited").touch()
        time.sleep(60)  # so that the kill falls between two saves, however busy the machine is
