"""One small `Run` that the tests vary."""

import os
import signal
from functools import partial

import toolkit as tk
from tests.support import models, plain
from tests.support.scaler import accelerator_in_fp16

TRAIN, VALID = models.rows(23), models.rows(7, seed=1)
DEFAULTS = {"steps": 20, "batch_size": 7, "micro_batch_size": 2, "learning_rate": 3e-3, "precision": "fp32"}
DEFAULTS |= {"warmup": 2, "weight_decay": 0.1, "log_every": 1, "eval_every": 5, "save_every": 4}


def settings(folder, **changes):
    return tk.Settings(output_dir=folder, **DEFAULTS | changes)


class NumberedLM(tk.CausalLM):
    def collate(self, examples):
        return super().collate(examples) | {"ids": [example["id"] for example in examples]}


def train(folder, build=models.llama, dropout=0.0, kill_at=None, **changes):
    """The standard loop. Returns each step's ids on this rank, the final weights and the results."""
    in_fp16 = changes.get("precision") == "fp16"
    accelerator = accelerator_in_fp16(scale=2.0**20, growth_interval=3) if in_fp16 else None
    model = build(dropout=dropout)
    run = tk.Run(model, TRAIN, NumberedLM(), settings(folder, **changes), valid=VALID, accelerator=accelerator)
    ids = {}
    for window in run:
        run.step(window)
        real = [batch for batch, mark in zip(window, window.info, strict=True) if mark.real_rows != 0]
        ids[run.steps_done] = [i for batch in real for i in batch["ids"]]
        if run.every(run.settings.eval_every):
            run.evaluate()
        if run.steps_done == kill_at:
            run._checkpoints.wait()  # so that the test knows which save was the last
            run.accelerator.wait_for_everyone()
            os.kill(os.getpid(), signal.SIGKILL)
        if run.every(run.settings.save_every):
            run.save()
    return ids, plain.weights(model), run.results


train_shallow = partial(train, build=models.shallow)


def global_batches(ranks):
    """{step: sorted ids} over all the ranks' results from `train`."""
    return {step: sorted(i for ids, *_ in ranks for i in ids[step]) for step in ranks[0][0]}


def checkpoints(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in (folder / "checkpoints").iterdir())
