"""Check that a training script's result does not depend on its layout.

It runs the script for a few steps, in a scratch folder: twice alike, with another micro-batch size, on two processes,
with its own micro-batch size, with --deterministic, killed and resumed, and in bf16.
The exit status is 1 if any but the last disagrees.

    toolkit check my_recipe.py --data train.jsonl

What comes after the script goes to the script, so put the check's own options before it.
"""

import argparse
import shutil
import signal
import sys
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.cli.check.script import LEFT_OUT, Script
from toolkit.cli.copy import recipes

if TYPE_CHECKING:
    from toolkit.cli.check.comparisons import Verdict

FEWEST_STEPS = 7  # to leave some after the kill
COLUMNS = "{:26}{:9}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=8, metavar="N", help="Of each run. Default: 8.")
    parser.add_argument("--tolerance", type=float, default=1e-5, metavar="X", help="For losses. Default: 1e-5.")
    parser.add_argument(
        "--waive",
        action="append",
        default=[],
        metavar="NAME",
        help="Let a known difference pass: of a logged value, such as 'eval_bleu*', or in the comparison repeat, "
        "micro-batch-size, processes, launch, deterministic or resume. May be repeated.",
    )
    parser.add_argument("script", metavar="SCRIPT", help="A Python file, or the name of a shipped recipe.")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="The script's flags.").required = False


def run(script: str, flags: list[str], steps: int, tolerance: float, waive: list[str]) -> None:
    path = Path(script).expanduser()
    path = path if path.is_file() else recipes().get(script, path)
    if not path.is_file():
        raise ToolkitError(f"There is no file {script}. Name a script, or one of {', '.join(recipes())}.")
    if steps < FEWEST_STEPS:
        raise ToolkitError(f"--steps must be at least {FEWEST_STEPS}, so that a run can be killed and resumed.")
    if not 0 <= tolerance < 1:
        raise ToolkitError(f"--tolerance must be at least 0 and below 1, not {tolerance}.")

    scratch = Path(tempfile.mkdtemp(prefix="toolkit-check-"))
    failed = False
    try:
        with _ending_in_order():
            verdicts = _check(Script.inspect(path, flags, scratch), scratch, steps, tolerance, waive)
        failed = not all(verdict.passes for verdict in verdicts)
    finally:
        for folder in [*scratch.glob("*/run/checkpoints"), *scratch.glob("*/run/model")] if failed else [scratch]:
            shutil.rmtree(folder, ignore_errors=True)
    if failed:
        say(f"\n{script} does not pass. Each run's output and metrics are in {scratch}")
        sys.exit(1)
    counts = Counter(verdict.result for verdict in verdicts if verdict.result in ("waived", "skipped"))
    exceptions = " and ".join(f"{count} {result}" for result, count in counts.items())
    say(f"\n{script} passes{f', with {exceptions}' * bool(exceptions)}.")


@contextmanager
def _ending_in_order() -> Iterator[None]:
    """A closed terminal or a CI job's timeout must not leave the script's processes running."""
    with ExitStack() as handlers:
        for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            if signal.getsignal(number) == signal.SIG_DFL:
                handlers.callback(signal.signal, number, signal.signal(number, lambda heard, _: sys.exit(128 + heard)))
        yield


def _check(script: Script, scratch: Path, steps: int, tolerance: float, waived: list[str]) -> list["Verdict"]:
    for name in ("tolerance", "waive"):
        if script.was_given(name) and not script.takes(name):
            raise ToolkitError(f"--{name} is the check's own. Put it before the script.")
    from toolkit.cli.check.comparisons import Check

    check = Check(script, scratch, steps, tolerance, waived)
    verdicts: list[Verdict] = []
    say(f"Running {script.path.name} for {steps} steps{' in fp32' * script.takes('precision')}, in each layout.")
    unused = [f"--{name}" for name in dict.fromkeys([*LEFT_OUT, "output-dir", *check.flags]) if script.was_given(name)]
    unused = [name for name in unused if name != "--micro-batch-size"]  # one comparison is made with it
    if unused:
        own = " Its own --steps goes before the script." * ("--steps" in unused)
        say(f"The check sets or leaves out {', '.join(unused)}.{own}")
    for verdict in check.verdicts():
        if not verdicts:
            say("\n" + COLUMNS.format("Comparison", "Result") + "Detail")
        _print(verdict)
        verdicts.append(verdict)
    return verdicts


def _print(verdict: "Verdict") -> None:
    indent = COLUMNS.format("", "")
    width = max(50, shutil.get_terminal_size((120, 0)).columns - len(indent))
    texts = [verdict.detail, *([f"Look for {verdict.advice}"] if verdict.advice else [])]
    lines = [line for text in texts for line in textwrap.wrap(text, width, break_on_hyphens=False)]
    lines += [f"| {line}" for line in verdict.output.splitlines()]
    say(COLUMNS.format(verdict.comparison, verdict.result) + f"\n{indent}".join(lines))
