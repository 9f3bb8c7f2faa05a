"""How many steps the toolkit takes to reach the held-out loss of Trainer with AdamW, and of its own --init stock.

    python -m benchmarks.speed.time_to_loss DATA_FOLDER

The model is the `tiny` preset. Every run has its own decay, since a loss from the middle of a schedule says little.
Nothing is timed here, so a `Run` computes Trainer's updates too, which is quicker. A test checks that they are the
same. `throughput.py --work pretrain-tiny` measures the seconds that a step takes.
"""

import json
import math
import tempfile
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

import toolkit as tk
from benchmarks.speed.command import machine, parser_for, print_head, print_row
from benchmarks.speed.work import Examples, text_rows
from toolkit.models.induction import add_induction_circuit
from toolkit.models.presets import init_at_zero, preset_config
from toolkit.recipes import pretrain

TINY = tk.PRESETS["tiny"]
FIRST_RATE = 2e-3  # The search for Trainer's rate starts here, and doubles or halves.
LENGTHS = [round(100 * 1.5**power) for power in range(-2, 12)]  # of the toolkit's runs
WORTH_COMPILING = 300  # Runs with more steps than this are compiled, to save time.


def train(contender: str, rows: dict[str, Examples], rate: float | None = None, **given: Any) -> Any:
    """Return a finished run of "trainer", or of the toolkit with --init "zero" or "stock". `given` are settings."""
    config = preset_config(TINY, masked=False, max_length=None)
    config.update({"vocab_size": TINY.vocab_size, "tie_word_embeddings": contender != "zero"})
    transformers.set_seed(given["seed"])
    model = transformers.AutoModelForCausalLM.from_config(config)
    own: dict[str, Any] = {}
    if contender == "zero":
        add_induction_circuit(init_at_zero(model))
    if contender == "trainer":  # with the schedule, decay and betas of --init stock
        groups = [{"params": [weight for weight in model.parameters() if weight.ndim == ndim]} for ndim in (2, 1)]
        groups[1]["weight_decay"] = 0  # type: ignore[assignment]
        own["optimizer"] = torch.optim.AdamW(groups, rate or FIRST_RATE, (0.9, 0.95), weight_decay=0.1, fused=True)
        steps = given["steps"]
        own["scheduler"] = transformers.get_wsd_schedule(
            own["optimizer"], math.ceil(steps / 20), steps // 5, steps, decay_type="linear"
        )
    settings = pretrain.Settings(init="zero" if contender == "zero" else "stock", eval_limit=8, **given)
    run = tk.Run(model, rows["train"], tk.CausalLM(), settings, valid=rows["valid"], **own)
    for batch in run:
        run.step(batch)
    return run


@dataclass
class Text:
    """Runs on one text. Each returns its held-out loss, and is kept in `folder`, so that it is made only once."""

    name: str
    data: list[str]
    precision: str
    folder: Path

    @cached_property
    def rows(self) -> dict[str, Examples]:
        return text_rows(self.data, TINY.vocab_size, TINY.max_length)

    def loss(self, contender: str, seed: int, steps: int, rate: float | None = None) -> float:
        path = self.folder / f"{self.name}-{self.precision}-{contender}-seed{seed}-steps{steps}-rate{rate}.json"
        if not path.exists():
            with tempfile.TemporaryDirectory() as output:
                settings = {"seed": seed, "steps": steps, "precision": self.precision, "output_dir": output}
                run = train(contender, self.rows, rate, compile=steps > WORTH_COMPILING, **settings)
            path.write_text(json.dumps(run.results["eval_loss"]))
        loss = json.loads(path.read_text())
        return loss if math.isfinite(loss) else math.inf


def best_rate(loss_at: Callable[[float], float]) -> float:
    """Return a rate whose loss is below those of half and of twice that rate."""
    rate = FIRST_RATE
    while (best := min(rate, rate / 2, rate * 2, key=loss_at)) != rate:
        rate = best
    return rate


def steps_to_reach(goal: float, loss_after: Callable[[int], float], guess: float) -> float:
    """Find two lengths whose losses lie on either side of `goal`, and interpolate in the logarithm of the length."""
    place = bisect(LENGTHS, guess)
    while loss_after(LENGTHS[place - 1]) <= goal:
        place -= 1
    while loss_after(LENGTHS[place]) > goal:
        place += 1
    short, long = LENGTHS[place - 1 : place + 1]
    return short * (long / short) ** ((loss_after(short) - goal) / (loss_after(short) - loss_after(long)))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[500, 2000], help="The lengths of Trainer's runs.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="The first also chooses the rate.")
    parser.add_argument("--texts", choices=["speeches", "code"], nargs="+", default=["speeches", "code"])
    given = parser.parse_args()
    given.results.mkdir(parents=True, exist_ok=True)

    table = []
    for name in given.texts:
        text = Text(name, [str(given.data / "sotu")] if name == "speeches" else [], given.precision, given.results)
        for peer, steps in [*(("trainer", steps) for steps in given.steps), ("stock", TINY.steps or 0)]:
            rate = best_rate(partial(text.loss, peer, given.seeds[0], steps)) if peer == "trainer" else None
            goals = {seed: text.loss(peer, seed, steps, rate) for seed in given.seeds}
            guess = steps / (3 if peer == "trainer" else 1.4)
            ratios = [steps / steps_to_reach(goals[seed], partial(text.loss, "zero", seed), guess) for seed in goals]
            losses = ", ".join(f"{goal:.3f}" for goal in goals.values())
            fewer = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            table.append([name, peer, f"{steps:,}", rate or TINY.learning_rate, losses, fewer])

    print_head(machine(given.precision), ["Text", "Peer", "Steps", "Rate", "Its losses", "Times fewer steps"])
    for row in table:
        print_row(*row)


if __name__ == "__main__":
    main()
