"""What a user of a release ran, through its public names alone. Paths are relative to the stored folder."""

import runpy
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import toolkit as tk

RECIPES = ("pretrain", "finetune", "classify", "tag", "seq2seq", "preference", "embed", "distill", "grpo", "images")
STEPS, STOP = 8, 4
COMMON = f"--steps {STEPS} --batch-size 5 --micro-batch-size 2 --learning-rate 3e-3 --precision fp32"
COMMON += " --log-every 1 --eval-every 4 --keep-last 1"
OWN = {
    "pretrain": "--pretrained --max-length 24",
    "finetune": "--max-new-tokens 4 --samples 1",
    "seq2seq": "--max-new-tokens 4",
    "tag": "--max-length 32",
    "distill": "--teacher distill/teacher --max-new-tokens 4 --samples 1",
    "grpo": "--reward grpo/rewards.py:low --group-size 3 --max-new-tokens 6 --samples 1",
    "images": "--data images/train --eval-data images/valid",
}
# name: (recipe, processes, flags). Most of these lean on a default that has changed since.
STORED_RUNS = {
    "muon-stream": ("pretrain", 1, "--optimizer muon --streaming --shuffle-buffer 400"),
    "lora": ("finetune", 1, "--lora-rank 2"),
    "sharded": ("pretrain", 2, "--optimizer adamw --shard"),
    "folder": ("pretrain", 1, "--data splits --no-pretrained --init zero"),
    "completions": ("finetune", 1, "--data completions.jsonl"),
    "prices": ("classify", 1, "--data prices.jsonl --eval-data prices-valid.jsonl"),
    "flipped": ("images", 1, ""),
}


def run_recipe(name, output_dir, flags="", recipes="recipes"):
    """By default, the release's own file, as a script."""
    flags = f"{OWN.get(name, '')} {flags}" + " --dropout 0" * (name != "images")
    if "--data" not in flags:
        flags += f" --data {name}/train.jsonl --eval-data {name}/valid.jsonl"
    sys.argv = [f"{recipes}/{name}.py", *f"--model {name}/base --output-dir {output_dir} {COMMON} {flags}".split()]
    runpy.run_path(sys.argv[0], run_name="__main__")


def loop_with_dropout(folder, stop_after=None):
    """For two processes, one of which runs short at the end of each epoch. Returns the loss of each step it took."""
    accelerator = tk.create_accelerator("fp32")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 1))
    loader = DataLoader(torch.randn(13, 3), batch_size=2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.05), loader)
    torch.manual_seed(accelerator.process_index)
    progress = tk.resume(accelerator, folder)
    losses = {}
    for window in progress.windows(loader, accumulation=2 // accelerator.num_processes, epochs=2):
        scores = tk.backward(accelerator, model, window, lambda model, rows: (model(rows)[:, 0] - rows.sum(1)).square())
        tk.update(accelerator, optimizer, scores)
        losses[progress.step] = scores.loss
        if progress.step == stop_after:
            progress.save()
    return losses


def own_loop(folder, stop_after=None):
    """A loop on the helpers. Returns the loss of each step that it took."""
    accelerator = tk.create_accelerator("fp32")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    loader = DataLoader(TensorDataset(torch.randn(11, 3), torch.randn(11)), batch_size=2, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    def loss_fn(model, batch):
        return (model(batch[0])[:, 0] - batch[1]).square()

    progress = tk.resume(accelerator, folder)
    losses = {}
    for window in progress.windows(loader, accumulation=2, epochs=3):
        scores = tk.backward(accelerator, model, window, loss_fn)
        tk.update(accelerator, optimizer, scores, max_grad_norm=1.0, scheduler=scheduler)
        losses[progress.step] = scores.loss
        if progress.step == stop_after:
            progress.save(scores.loss)
            break
    return losses
