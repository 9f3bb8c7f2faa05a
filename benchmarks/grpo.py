"""GRPO on SmolLM2-135M-Instruct: a reward that rises, and a step's time beside TRL's.

    python -m benchmarks.grpo reward
    python -m benchmarks.grpo speed DATA_FOLDER

The first asks for the number after another, and scores on numbers that training never sees. In the second, each
contender samples for GSM8K's questions in its own process, with a reward that tells a group's completions apart.
"""

import argparse
import json
import random
import tempfile
import time
import zlib
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import toolkit as tk
from benchmarks.speed.ablation import leave_out
from benchmarks.speed.command import DEVICE, machine, print_head, print_row
from benchmarks.speed.trial import peak_bytes
from benchmarks.speed.work import SMOLLM
from toolkit.precision import choose_precision

PROMPTS = 4
GROUP = 8
NEW_TOKENS = 48
STEPS = 3  # of which the first warms up
TURNS = 2


def reward(precision: str) -> None:
    from toolkit.recipes import grpo

    rows = [
        {"system": "Be brief.", "question": f"What number comes after {n}?", "answer": n + 1} for n in range(10, 500)
    ]
    random.Random(0).shuffle(rows)
    given: dict[str, Any] = {"data": rows[100:], "eval_data": rows[:100], "answer_pattern": r"\d+"}
    given |= {"max_new_tokens": 14, "batch_size": 4, "steps": 20, "eval_every": 10, "learning_rate": 2e-5}
    given["precision"] = precision
    with tempfile.TemporaryDirectory() as folder:
        before = grpo.main(grpo.Settings(**given, output_dir=f"{folder}/before", eval_only=True))
        grpo.main(grpo.Settings(**given, output_dir=f"{folder}/run"))
        later = tk.history(f"{folder}/run")["eval_reward"].dropna()
    print_head(machine(precision), ["Step", "Held-out reward"])
    for step, value in {0: before["eval_reward"], **later}.items():
        print_row(step, f"{value:.3f}")


def arbitrary(prompt: Any, completion: str) -> float:
    return zlib.crc32(completion.encode()) / 2**32


def with_toolkit(questions: list[str], folder: str, precision: str) -> tuple[list[float], int]:
    """When each step ended, and the peak memory."""
    from toolkit.recipes import grpo

    rows: Any = [{"prompt": question} for question in questions]
    given: dict[str, Any] = {"batch_size": PROMPTS, "group_size": GROUP, "max_new_tokens": NEW_TOKENS, "steps": 100}
    given |= {
        "data": rows,
        "eval_data": rows[:1],
        "allow_overlap": True,
        "reward": [f"{__file__}:arbitrary"],
        "precision": precision,
    }
    base = tk.Pretrained(grpo.Settings(**given, output_dir=folder), "causal")
    encoder = tk.PromptEncoder(base.tokenizer, base.settings)
    train, _ = tk.load_examples(encoder)
    accelerator = tk.create_accelerator(precision)
    model = base.load(accelerator)
    objective = tk.GRPO(base.tokenizer, encoder.stop_ids, base.settings)
    rollouts = tk.Rollouts(accelerator, model, objective)
    run = tk.Run(model, train, objective, base.settings, accelerator=accelerator)
    times = []
    for batch in run:
        rollouts.sample(run.examples(), batch.seed)
        run.step(run.cut(rollouts.examples))
        times.append(time.perf_counter())
        if run.steps_done == STEPS:
            break
    return times, peak_bytes()


def without_sharing(questions: list[str], folder: str, precision: str) -> tuple[list[float], int]:
    leave_out("sharing")
    return with_toolkit(questions, folder, precision)


def with_trl(questions: list[str], folder: str, precision: str) -> tuple[list[float], int]:
    """Without its default of gradient checkpointing, which is slower."""
    import datasets
    import transformers
    import trl

    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    def rewards(prompts: list[Any], completions: list[Any], **_: Any) -> list[float | None]:
        return [arbitrary(None, completion[0]["content"]) for completion in completions]

    options: dict[str, Any] = {"num_generations": GROUP, "max_completion_length": NEW_TOKENS, "max_steps": STEPS}
    options |= {"per_device_train_batch_size": GROUP, "gradient_accumulation_steps": PROMPTS, "report_to": []}
    options |= {"bf16": precision == "bf16", "use_cpu": DEVICE.type == "cpu", "gradient_checkpointing": False}
    data = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in questions])
    config = trl.GRPOConfig(folder, save_strategy="no", **options)
    trl.GRPOTrainer(SMOLLM, rewards, config, data, callbacks=[Clock()]).train()
    return times, peak_bytes()


def speed(data: Path, precision: str) -> None:
    """Every step has the same questions."""
    lines = (data / "gsm8k/train.jsonl").read_bytes().splitlines()[:PROMPTS]
    questions = [json.loads(line)["question"] for line in lines]
    contenders = {"toolkit": with_toolkit, "toolkit without shared prefixes": without_sharing, "TRL": with_trl}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    peaks = {}
    for name, train in [*contenders.items()] * TURNS:
        with tempfile.TemporaryDirectory() as folder:
            times, peaks[name] = tk.launch(train, questions, folder, precision, processes=1)
        seconds[name] += [after - before for before, after in pairwise(times)]
    print_head(machine(precision), ["Contender", "Seconds a step", "Peak MiB"])
    for name, found in seconds.items():
        print_row(name, f"{median(found):.1f} ({min(found):.1f} to {max(found):.1f})", f"{peaks[name] / 2**20:,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["reward", "speed"])
    parser.add_argument("data", type=Path, nargs="?", default=Path(), help="A folder that holds gsm8k/.")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default=choose_precision("auto", DEVICE.type))
    given = parser.parse_args()
    if given.what == "reward":
        reward(given.precision)
    else:
        speed(given.data, given.precision)


if __name__ == "__main__":
    main()
