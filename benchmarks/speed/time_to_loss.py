"""How soon the toolkit, with Muon and --init zero, reaches the held-out loss that Trainer reaches with AdamW.

    python -m benchmarks.speed.time_to_loss DATA_FOLDER

Every trial is a whole run with its own decay, since a loss from the middle of a schedule says little.
"""

import math
from functools import partial

from benchmarks.speed.command import machine, parser_for, print_head, print_row
from benchmarks.speed.race import race
from benchmarks.speed.trial import Trial
from toolkit.models.presets import rate_for

WORK = "pretrain-4k"
RATE = rate_for(width=256, tokens_per_step=8 * 256)
SHARES = (0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.7, 1.0)  # of Trainer's steps


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=500, help="Trainer's.")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 2e-3, 4e-3], help="Trainer's learning rates.")
    parser.add_argument("--rate", type=float, default=RATE, help="The toolkit's. Default: by the presets' rule.")
    parser.add_argument("--shares", type=float, nargs="+", default=SHARES, help="The toolkit's steps, over Trainer's.")
    given = parser.parse_args()

    def run(contender: str, steps: int, rate: float) -> tuple[float, float]:
        (result,) = race([Trial(WORK, contender, given.precision, 0, steps, rate)], given.data, given.results)
        loss = result["held_out_loss"]
        seconds = sum(step["seconds"] for step in result["steps"])
        print_row(contender, f"{steps:,}", f"{rate:g}", f"{loss:.3f}", f"{seconds:,.0f}")
        return loss if math.isfinite(loss) else math.inf, seconds

    print_head(machine(given.precision), ["Contender", "Steps", "Learning rate", "Held-out loss", "Seconds"])
    goal, theirs = min(map(partial(run, "trainer", given.steps), given.rates))
    for share in sorted(given.shares):
        loss, ours = run("toolkit", round(share * given.steps), given.rate)
        if loss <= goal:
            print(f"\nThe toolkit reached {goal:.3f} {theirs / ours:.2f}x sooner.")
            return
    print(f"\nThe toolkit did not reach {goal:.3f}.")


if __name__ == "__main__":
    main()
