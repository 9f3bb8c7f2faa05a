"""Kill a pretraining run at random moments, and check that it ends exactly as an unbroken run does.

    python benchmarks/kills.py --kills 100 --processes 2
    python benchmarks/kills.py --kills 100 --processes 1 2 3 4 --data speeches/ --steps 1000 --deterministic

Each launch draws one of the process counts, and the unbroken run takes the first. Without --data, the run is a toy.
Further flags, such as --shard or --streaming, go to the recipe.
"""

import argparse
import hashlib
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import toolkit as tk
from toolkit.cli.check import compare_runs
from toolkit.distributed.processes import free_port
from toolkit.reporting.log import each_row

CONTEXT = multiprocessing.get_context("forkserver")  # which imports torch once, not at every start
LOADED = ["toolkit.run.run", "toolkit.models.loading", "transformers.models.qwen3.modeling_qwen3"]
FLAGS = (
    "--max-length 32 --batch-size 4 --micro-batch-size 2 --vocab-size 300 --dropout 0.1 --precision fp32 --threads 1"
)
INTERVALS = "--log-every 1 --save-every 2 --eval-every 9 --eval-limit 8"
INTERVALS_ON_DATA = "--log-every 1 --save-every 4"
STEPS_PER_KILL = 4
PATIENCE = 3600  # seconds


def rank_main(environment: dict[str, str], flags: list[str], output: Path) -> None:
    os.environ.update(environment)
    sys.stdout = sys.stderr = output.open("a", buffering=1)
    from toolkit.recipes import pretrain

    pretrain.main(tk.parse_settings(pretrain.Settings, flags))


def start(folder: Path, flags: list[str], processes: int) -> list[Any]:
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(processes)}
    ranks = []
    for rank in map(str, range(processes)):
        own = group | {"RANK": rank, "LOCAL_RANK": rank} if processes > 1 else {}
        arguments = {"ACCELERATE_USE_CPU": "true"} | own, [*flags, f"--output-dir={folder}"], folder.with_suffix(".log")
        ranks.append(CONTEXT.Process(target=rank_main, args=arguments))
        ranks[-1].start()
    return ranks


def wait(ranks: list[Any], until: Callable[[], object] = bool) -> None:
    """Until the condition holds, or every rank has ended."""
    deadline = time.monotonic() + PATIENCE
    while any(rank.is_alive() for rank in ranks) and not until():
        if time.monotonic() > deadline:
            for rank in ranks:
                rank.kill()
            raise TimeoutError("The run hangs.")
        time.sleep(0.001)


def finish(folder: Path, ranks: list[Any]) -> None:
    wait(ranks)
    if any(rank.exitcode for rank in ranks):
        raise RuntimeError(folder.with_suffix(".log").read_text()[-3000:])


def kill_once(folder: Path, flags: list[str], processes: int, aim: str, step: int, draw: random.Random) -> str:
    """Start the run and kill it, in training not before `step`. Returns what its files show that it was doing."""
    began = time.time()
    ranks = start(folder, flags, processes)

    def is_new(pattern: str) -> bool:
        try:
            return any(path.stat().st_mtime > began for path in folder.glob(pattern))
        except FileNotFoundError:  # renamed just now
            return False

    signs = {"export": ".model.draft", "save": "checkpoints/.step-*.draft", "training": "metrics.jsonl"}
    while aim in ("save", "training") and any(rank.is_alive() for rank in ranks):
        if max((row["step"] for row in each_row(folder / "metrics.jsonl")), default=0) >= step:
            break
        time.sleep(0.1)
    if aim != "start":
        wait(ranks, lambda: is_new(signs[aim]))
    time.sleep(draw.uniform(0, {"export": 0.005, "save": 0.1, "training": 0.6, "start": 1.0}[aim]))
    # One rank alone only once the group has formed: the others must then end by themselves.
    victims = [draw.choice(ranks)] if aim == "training" else ranks
    for rank in victims:
        rank.kill()
    wait(ranks)
    if all(rank.exitcode != -9 for rank in victims):
        if any(rank.exitcode for rank in ranks):
            raise RuntimeError(folder.with_suffix(".log").read_text()[-3000:])
        return "missed"
    return next((doing for doing, sign in signs.items() if is_new(sign)), "start")


def toy_flags(place: Path, draw: random.Random) -> list[str]:
    words = ["".join(draw.choices("abcdefgh", k=draw.randint(1, 6))) for _ in range(200)]
    documents = (" ".join(draw.choices(words, k=draw.randint(3, 40))) for _ in range(300))
    (place / "text.jsonl").write_text("".join(f'{{"text": "{document}"}}\n' for document in documents))
    return [*FLAGS.split(), *INTERVALS.split(), f"--data={place / 'text.jsonl'}"]


def kill_often(
    place: Path,
    kills: int,
    processes: Sequence[int],
    seed: int,
    more: list[str],
    data: Path | None = None,
    steps: int | None = None,
) -> Counter[str]:
    """Leaves the runs `unbroken` and `killed` in `place`, and returns how many kills hit what."""
    draw = random.Random(seed)
    hits = Counter[str]()
    steps = steps or STEPS_PER_KILL * kills
    flags = [*INTERVALS_ON_DATA.split(), f"--data={data}"] if data else toy_flags(place, draw)
    flags += [f"--steps={steps}", f"--cache-dir={place / 'cache'}", *more]

    unbroken = start(place / "unbroken", flags, processes[0])
    while hits.total() - hits["missed"] < kills:
        done = hits.total() - hits["missed"]
        last = done >= kills - max(1, kills // 20) or hits["missed"]
        aim = "export" if last else draw.choices(["start", "training", "save"], [1, 4, 5])[0]
        hits[kill_once(place / "killed", flags, draw.choice(processes), aim, steps * done // kills, draw)] += 1
    finish(place / "killed", start(place / "killed", flags, draw.choice(processes)))
    finish(place / "unbroken", unbroken)
    return hits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"--kills": 100, "--steps": None, "--seed": 0}.items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--processes", type=int, nargs="+", default=[2])
    parser.add_argument("--data", type=Path, help="Train the tiny preset on this.")
    given, more = parser.parse_known_args()
    CONTEXT.set_forkserver_preload(LOADED)
    with tempfile.TemporaryDirectory() as folder:
        hits = kill_often(Path(folder), given.kills, given.processes, given.seed, more, given.data, given.steps)
        runs = Path(folder, "killed"), Path(folder, "unbroken")
        comparison = compare_runs(*runs)
        hashes = {hashlib.sha256((run / "model/model.safetensors").read_bytes()).hexdigest() for run in runs}
    print("Kills during: " + ", ".join(f"{doing} {count}" for doing, count in hits.most_common()))
    print(f"Largest gap in loss {comparison.loss_gap}, in weights {comparison.weight_gap}; SHA-256: {hashes}")
    sys.exit(not (comparison.agrees and len(hashes) == 1))


if __name__ == "__main__":
    main()
