"""Pin the checkout as a release: `python -m tests.release.record COMMIT`. What it writes is never edited again."""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.release import programs
from tests.support import plain, tasks
from tests.support.processes import ROOT, launch, start_server
from tests.support.text import prose


def write_inputs():
    shutil.copytree(ROOT / "recipes", "recipes", ignore=shutil.ignore_patterns("__*"))
    for name in programs.RECIPES:
        tasks.save_model(name, Path(name, "base"), tasks.writer() if name == "grpo" else None)
        for seed, (part, count) in enumerate([("train", 23), ("valid", 5)]):
            if name == "images":
                tasks.write_images(Path(name, part), count, seed)
                continue
            texts = [{"text": prose(1 + number % 7, f"{seed} {number}")} for number in range(count)]
            rows = texts if name == "pretrain" else tasks.records(name, count, seed)
            tasks.write_jsonl(Path(name, f"{part}.jsonl"), rows)
    tasks.save_model("distill", Path("distill/teacher"), tasks.decoder(initializer_range=0.4))
    Path("grpo/rewards.py").write_text(tasks.REWARDS)
    shutil.copytree("pretrain", "splits", ignore=shutil.ignore_patterns("base"))
    completions = [{"prompt": prose(3, n), "completion": prose(2, -n), "kto_tag": n % 4 > 0} for n in range(31)]
    tasks.write_jsonl(Path("completions.jsonl"), completions)
    prices = [{"text": prose(3, n), "context": prose(9, -n), "label": 3 + n / 7} for n in range(25)]
    tasks.write_jsonl(Path("prices.jsonl"), prices)
    tasks.write_jsonl(Path("prices-valid.jsonl"), prices[:5])


def unbroken_losses(recipe, processes=1, flags=""):
    launch(processes, programs.run_recipe, recipe, "unbroken", flags)
    losses = {name: plain.logged(Path("unbroken"), name) for name in ("loss", "eval_loss")}
    shutil.rmtree("unbroken")
    return losses


def record(commit):
    target = Path(__file__).parent / commit
    target.mkdir()
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as cache:
        os.environ.update(HF_HOME=cache, HF_HUB_OFFLINE="1", ACCELERATE_USE_CPU="true", GLOO_SOCKET_IFNAME="lo")
        start_server()
        os.chdir(work)
        write_inputs()
        losses = {name: unbroken_losses(name) for name in programs.RECIPES}
        for name, (recipe, processes, flags) in programs.STORED_RUNS.items():
            losses[name] = unbroken_losses(recipe, processes, flags)
            launch(processes, programs.run_recipe, recipe, f"stored/{name}", f"{flags} --stop-after {programs.STOP}")
        losses["helpers"] = {"loss": launch(1, programs.own_loop, "unbroken")[0]}
        launch(1, programs.own_loop, "stored/helpers", programs.STOP)
        launch(1, programs.run_recipe, "finetune", "stored/finished", "--data completions.jsonl --as-chat")
        with tarfile.open(target / "files.tar.xz", "w:xz") as archive:
            for name in sorted({*os.listdir()} - {"unbroken"}):
                archive.add(name)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in losses.items())
    (target / "losses.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(sys.argv[1])
