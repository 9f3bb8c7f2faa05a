"""Check that a training script's result does not depend on its layout.

The script runs for a few steps in a scratch folder: twice in the same way, with another micro-batch size, on two
processes, with its own micro-batch size, with --deterministic, and killed and resumed. Each comparison shows its first
difference. The exit status is 1 if any comparison fails.

    toolkit check my_recipe.py --data train.jsonl

Everything after the script goes to the script, so put the check's own options before it.
"""

import argparse
import math
import re
import runpy
import shutil
import signal
import sys
import tempfile
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.base.run_folder import MARKER, checkpoint_paths
from toolkit.checkpoint.saved_settings import read_object
from toolkit.cli.copy import recipes
from toolkit.distributed.processes import Group, describe_status, device_count
from toolkit.reporting.log import each_row, is_number

SAVE_EVERY = 2
EVAL_EVERY = 3
KILL_AFTER = 5  # a step between two saves, by which a save in the background has finished
EVAL_EXAMPLES = 13  # a prime, so that no batch size or process count divides it
MIN_PATIENCE = 90  # seconds without output before a launch counts as hung
# These flags of a real run are not passed on.
LEFT_OUT = ("epochs", "time-limit", "overwrite", "from-checkpoint", "log-with", "push-to-hub", "profile", "tf32")
# A logged value with one of these words in its name describes the machine, so it is not compared.
MACHINE_WORDS = {"time", "timestamp", "runtime", "elapsed", "second", "seconds", "sec", "secs", "ms", "dt", "duration"}
MACHINE_WORDS |= {"eta", "speed", "throughput", "mfu", "memory", "mem"}


class Skipped(Exception):
    """Says why a comparison cannot be made."""


@dataclass
class Comparison:
    """Holds the first difference in each logged value, by the value's name, and the largest absolute differences."""

    differences: dict[str, str]
    loss_gap: float
    weight_gap: float | None = None

    @property
    def agrees(self) -> bool:
        return not self.differences


def compare_runs(first: Path, second: Path, tolerance: float = 0.0, before: float = math.inf) -> Comparison:
    """Compare the logs and final scores of two run folders, for the steps `before` the given one.

    If whole runs are compared with no tolerance, their last weights are compared too.
    """
    expected = _logged_values(first)
    found = _logged_values(second)
    comparison = Comparison({}, 0.0)
    for step, name in sorted(expected | found, key=lambda key: key[0]):
        if step >= before:
            break
        ours, theirs = expected[step, name], found[step, name]
        if len(ours) != len(theirs):
            text = f"step {step}: the number of values for {name} is {len(theirs)}, not {len(ours)}"
            comparison.differences.setdefault(name, text)
        for a, b in zip(ours, theirs, strict=False):
            if not _is_close(name, a, b, tolerance):
                comparison.differences.setdefault(name, f"step {step}: {name} is {b}, not {a}")
            if name.endswith("loss") and is_number(a) and is_number(b):
                comparison.loss_gap = max(comparison.loss_gap, abs(a - b))
    if tolerance == 0 and before == math.inf:
        comparison.weight_gap = _weight_gap(first, second)
    if comparison.weight_gap:
        comparison.differences["weights"] = f"the last weights differ by {comparison.weight_gap:.2g}"
    return comparison


def _logged_values(folder: Path) -> dict[tuple[int, str], list[Any]]:
    """Return a run's values by step and name. The scores in `results.json` count as values of the last step."""
    rows = list(each_row(folder / "metrics.jsonl"))
    if not rows:
        raise ToolkitError(f"{folder} has no rows in metrics.jsonl, so there is nothing to compare.")
    scores = {name: value for name, value in read_object(folder / "results.json").items() if name.startswith("eval_")}
    values = defaultdict(list)
    for row in [*rows, {"step": _last_step(folder), **scores}]:
        for name, value in row.items():
            if name != "step" and MACHINE_WORDS.isdisjoint(re.split(r"[\W_]", name)):
                values[row["step"], name].append(value)
    return values


def _is_close(name: str, a: Any, b: Any, tolerance: float) -> bool:
    are_integers = isinstance(a, int) and isinstance(b, int)
    if are_integers or name == "learning_rate" or not (is_number(a) and is_number(b)):
        return a == b or str(a) == str(b) == "nan"
    # Above 10, fp32 has too few digits for an absolute tolerance. A norm or perplexity magnifies a loss's rounding.
    relative = tolerance / 10 if name.endswith("loss") else tolerance * 10
    return math.isclose(a, b, rel_tol=relative, abs_tol=tolerance)


def _weight_gap(first: Path, second: Path) -> float | None:
    """Return the largest difference in the last checkpoints and the exports, or None if there are none to read."""
    a, b = _last_weights(first), _last_weights(second)
    if a.keys() != b.keys() or any(a[name].shape != b[name].shape for name in a):
        return math.inf
    gaps = ((a[name].double() - b[name].double()).abs()[a[name] != b[name]] for name in a)
    return max((gap.nan_to_num(math.inf).max().item() for gap in gaps if gap.numel()), default=0.0) if a else None


def _last_weights(folder: Path) -> dict[str, Any]:
    import safetensors.torch
    import torch

    from toolkit.checkpoint.state import describe_tensors, read_tensors

    weights = {}
    checkpoints = checkpoint_paths(folder)
    if checkpoints and (last := checkpoints[max(checkpoints)]).joinpath(".metadata").exists():
        stored = describe_tensors(last)
        weights = {name: torch.empty_like(stored[name], device="cpu") for name in stored if name.startswith("model/")}
        read_tensors(last, weights)
    for path in (folder / "model").glob("*.safetensors"):
        weights |= {f"{path.name}/{name}": weight for name, weight in safetensors.torch.load_file(path).items()}
    return weights


def _last_step(folder: Path) -> int:
    return max((row["step"] for row in each_row(folder / "metrics.jsonl")), default=0)


class Script:
    """Launches a training script, which is known only by its `--help` and by the files that it writes."""

    def __init__(self, path: Path, words: Sequence[str], scratch: Path) -> None:
        self.path = path
        self.scratch = scratch
        self.patience = math.inf  # seconds that a launch may go without output
        self.given: list[tuple[str, list[str]]] = [("", [])]  # each flag's name, with its words as they were typed
        for word in words:
            name = word[2:].partition("=")[0]
            if word.startswith("--") and " " not in name:
                self.given.append((name.replace("_", "-"), []))
            self.given[-1][1].append(word)

        # The other flags limit the harm if the script ignores --help and trains.
        self._run("help", [str(path), "--help", "--output-dir", str(scratch / "help/run"), "--steps", "1"])
        self.help = (scratch / "help/process-0.log").read_text(encoding="utf-8", errors="replace")
        if not (self.spelling("output-dir") and self.spelling("steps")):
            raise ToolkitError(
                f"The check needs --output-dir and --steps, but {path} --help does not list both. A script that ends "
                "with toolkit.run_command(main, Settings) has all the common flags."
            )

    def spelling(self, name: str) -> str | None:
        """Return a flag as the script spells it, with dashes or underscores, or None if the script lacks it."""
        found = re.search(rf"(?<![\w-])--{name.replace('-', '[-_]')}(?![\w-])", self.help)
        return found[0] if found else None

    def number_given(self, name: str) -> float:
        """Return the whole number that the user gave for a flag, or infinity if there is none."""
        values = [words[-1].rpartition("=")[2] for flag, words in self.given if flag == name]
        return int(values[-1]) if values and values[-1].isdigit() else math.inf

    def train(
        self, name: str, flags: dict[str, Any], *, processes: int = 1, dropout: bool = True, kill: bool = False
    ) -> Path:
        """Train in a run folder of the given name, and return the folder.

        The `flags` that the script has replace the user's. A flag's value is True for a switch, and None to keep the
        user's. With `kill`, the script is killed once it has logged step `KILL_AFTER`.
        """
        folder = self.scratch / name / "run"
        flags = {flag: value for flag, value in flags.items() if value is not None} | {"output-dir": folder}
        arguments = [str(self.path)]
        if not dropout:
            arguments = ["-m", "toolkit.cli.check", str(self.path)]
            flags["dropout"] = 0
        arguments += [word for flag, words in self.given if flag not in (*flags, *LEFT_OUT) for word in words]
        # A config file or the script's defaults may also ask to overwrite, upload or track.
        flags |= {"no-overwrite": True, "no-push-to-hub": True, "no-tf32": True}
        if re.search(r"--log[-_]with \[", self.help):
            flags["log-with"] = True
        for flag, value in flags.items():
            if spelling := self.spelling(flag):
                arguments += [spelling] if value is True else [spelling, str(value)]
        self._run(name, arguments, processes, kill)
        return folder

    def _run(self, name: str, arguments: list[str], processes: int = 1, kill: bool = False) -> None:
        folder = self.scratch / name
        folder.mkdir(exist_ok=True)
        with Group(arguments, processes, folder) as group:
            while None in group.statuses() and not any(group.statuses()):
                if kill and _last_step(folder / "run") >= KILL_AFTER:
                    return
                if time.time() - group.logs[0].stat().st_mtime > self.patience:
                    raise ToolkitError(f"It printed nothing for {self.patience:.0f} s\n{_tail(group.logs[0])}")
                time.sleep(0.002 if kill else 0.05)
            for log, status in zip(group.logs, group.statuses(), strict=True):
                if status:
                    raise ToolkitError(f"{self.path} {describe_status(status)}:\n{_tail(log)}")


def _tail(log: Path) -> str:
    return "\n".join(log.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-12:])


class Check:
    """Runs a script in a first layout. Each public method runs it in another layout, and compares the two."""

    def __init__(self, script: Script, steps: int, tolerance: float) -> None:
        self.script = script
        self.steps = steps
        self.tolerance = tolerance
        self.size = int(min(2, script.number_given("micro-batch-size")))
        self.flags: dict[str, Any] = {
            "steps": steps,
            "stop-after": steps + 1,
            "precision": "fp32",
            "micro-batch-size": self.size,
            "log-every": 1,
            "save-every": SAVE_EVERY,
            "eval-every": EVAL_EVERY,
            "eval-limit": EVAL_EXAMPLES,
            "final-eval-limit": EVAL_EXAMPLES,
        }
        started = time.monotonic()
        self.first = script.train("first", self.flags)
        script.patience = max(MIN_PATIENCE, 10 * (time.monotonic() - started))
        losses = sum(is_number(row.get("loss")) for row in each_row(self.first / "metrics.jsonl"))
        if losses < 2:
            raise ToolkitError(
                f"{script.path} logged {losses} finite losses in {steps} steps, which is too few. "
                'It has to train, and write a line such as {"step": 1, "loss": 2.5} to metrics.jsonl for each step.'
            )

    def repeat(self) -> tuple[str, Comparison]:
        return "", self._compare_until_killed(self.tolerance)

    def micro_batch_size(self) -> tuple[str, Comparison]:
        self._require("micro-batch-size")
        batch_size = read_object(self.first / "config.json").get("batch_size") or self.script.number_given("batch-size")
        can_take_three = min(batch_size, self.script.number_given("micro-batch-size")) >= 3
        size = 3 if can_take_three else {1: 2, 2: 1}[self.size]
        try:
            other = self.script.train("micro-batch-size", self.flags | {"micro-batch-size": size}, dropout=False)
        except ToolkitError as error:
            if self.size == 1 and "--micro-batch-size 1" in str(error):
                raise Skipped("this model runs only one example at a time") from error
            if size != 3:
                raise
            size = 1  # The script may need a size that divides its batch size.
            other = self.script.train("micro-batch-size-1", self.flags | {"micro-batch-size": size}, dropout=False)
        return f"{size} against {self.size}, with no dropout", compare_runs(self._no_dropout, other, self.tolerance)

    def processes(self) -> tuple[str, Comparison]:
        self._require_two_devices()
        return "", compare_runs(self.first, self.script.train("processes", self.flags, processes=2), self.tolerance)

    def launch(self) -> tuple[str, Comparison]:
        """Use the user's micro-batch size or the script's default, on two processes if that is possible."""
        self._require("micro-batch-size")
        processes = 1 if device_count() == 1 else 2
        other = self.script.train("launch", self.flags | {"micro-batch-size": None}, processes=processes, dropout=False)
        return "its own micro-batch size, with no dropout", compare_runs(self._no_dropout, other, self.tolerance)

    def deterministic(self) -> tuple[str, Comparison]:
        self._require_two_devices()
        if not (self.script.spelling("deterministic") and (self.first / MARKER).exists()):
            raise Skipped("only a script with a Run and --deterministic promises identical bits")
        flags = self.flags | {"deterministic": True}
        one = self.script.train("deterministic", flags)
        two = self.script.train("deterministic-on-two", flags, processes=2)
        return "two processes against one", compare_runs(one, two)

    def resume(self) -> tuple[str, Comparison]:
        self._require("save-every")
        step = _last_step(self._killed)
        if step >= _last_step(self.first):
            raise Skipped("it ended before it could be killed. Flush each row of the log, or raise --steps")
        # Without --deterministic, two equal runs on a GPU already differ by rounding.
        tolerance = 0.0 if self._compare_until_killed(0.0).agrees else self.tolerance

        # A script that starts again gives the right losses too, so mark its rows to see whether they survive.
        log = self._killed / "metrics.jsonl"
        log.write_bytes(re.sub(rb'"step"\s*:', b'"time_of_kill": 0, "step":', log.read_bytes()))
        resumed = self.script.train("killed", self.flags)
        if b"time_of_kill" not in log.read_bytes():
            raise ToolkitError(f"After the kill at step {step}, it began again from the start.")
        return f"killed after step {step}", compare_runs(self.first, resumed, tolerance)

    @cached_property
    def _no_dropout(self) -> Path:
        """The first layout without dropout, whose masks depend on how a batch is cut."""
        return self.script.train("no-dropout", self.flags, dropout=False)

    @cached_property
    def _killed(self) -> Path:
        """A second run in the first layout. If it is too quick to kill, it stops itself before its last step."""
        can_resume = bool(self.script.spelling("save-every"))
        return self.script.train("killed", self.flags | {"stop-after": self.steps - 1}, kill=can_resume)

    def _compare_until_killed(self, tolerance: float) -> Comparison:
        return compare_runs(self.first, self._killed, tolerance, before=_last_step(self._killed))

    def _require(self, flag: str) -> None:
        if not self.script.spelling(flag):
            raise Skipped(f"the script has no --{flag}")

    def _require_two_devices(self) -> None:
        if device_count() == 1:
            raise Skipped("there is only one GPU. To check on the CPU, set ACCELERATE_USE_CPU=1")


# Each key is the name that --waive takes.
COMPARISONS: dict[str, tuple[str, Callable[[Check], tuple[str, Comparison]]]] = {
    "repeat": ("The same command again", Check.repeat),
    "micro-batch-size": ("Another micro-batch size", Check.micro_batch_size),
    "processes": ("Two processes", Check.processes),
    "launch": ("As you would launch it", Check.launch),
    "deterministic": ("With --deterministic", Check.deterministic),
    "resume": ("Killed and resumed", Check.resume),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=8, metavar="N", help="Steps in each run. Default: 8.")
    parser.add_argument("--tolerance", type=float, default=1e-5, metavar="X", help="Loss tolerance. Default: 1e-5.")
    parser.add_argument(
        "--waive",
        action="append",
        default=[],
        metavar="NAME",
        help=f"Let a logged value, such as 'eval_bleu*', or a comparison differ: {', '.join(COMPARISONS)}.",
    )
    parser.add_argument("script", metavar="SCRIPT", help="A Python file, or the name of a shipped recipe.")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="The script's flags.").required = False


def run(script: str, flags: list[str], steps: int, tolerance: float, waive: list[str]) -> None:
    path = Path(script).expanduser()
    if not path.is_file() and script not in recipes():
        raise ToolkitError(f"There is no file {script}. Name a script, or one of {', '.join(recipes())}.")
    if steps < KILL_AFTER + 2:
        raise ToolkitError(f"--steps must be at least {KILL_AFTER + 2}, so that a run can be killed and resumed.")

    say(f"Running {script} for {steps} steps in each layout.\n")
    scratch = Path(tempfile.mkdtemp(prefix="toolkit-check-"))
    # Like Ctrl-C, a CI timeout then ends the script's processes too.
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        check = Check(Script(path if path.is_file() else recipes()[script], flags, scratch), steps, tolerance)
        passes = _print_comparisons(check, waive)
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
        _delete_weights(scratch)
    if not passes:
        say(f"\n{script} does not pass. Each run's output and metrics are in {scratch}")
        sys.exit(1)
    shutil.rmtree(scratch, ignore_errors=True)
    say(f"\n{script} passes.")


def _print_comparisons(check: Check, waived: list[str]) -> bool:
    """Print each comparison as soon as it is known, and return whether none of them failed."""
    _print_row("Comparison", "Result", "Detail")
    failed = set()
    for key, (title, compare) in COMPARISONS.items():
        try:
            if "repeat" in failed:
                raise Skipped("two equal runs disagree")
            result, detail = _judge(*compare(check), ["*"] if key in waived else waived)
        except Skipped as reason:
            result, detail = "skipped", str(reason)
        except ToolkitError as failure:
            result, detail = "FAILS", str(failure)
        if result in ("DIFFERS", "FAILS"):
            failed.add(key)
        _print_row(title, result, detail)
        _delete_weights(check.script.scratch, keep=("first", "killed", "no-dropout"))
    if not any("eval_" in name for _, name in _logged_values(check.first)):
        _print_row("Evaluation scores", "skipped", "the script logs no value whose name begins with eval_")
    return not failed


def _judge(what: str, comparison: Comparison, waived: list[str]) -> tuple[str, str]:
    """Return a row's result and detail, which is the first difference that matches none of the `waived` patterns."""
    prefix = f"{what}; " if what else ""
    for name, difference in comparison.differences.items():
        if not any(fnmatchcase(name, pattern) for pattern in waived):
            return "DIFFERS", prefix + difference
    if comparison.differences:
        return "waived", prefix + next(iter(comparison.differences.values()))
    losses = f"within {comparison.loss_gap:.2g}" if comparison.loss_gap else "identical"
    weights = ", and so are the weights" if comparison.weight_gap == 0 else ""
    return "agrees", f"{prefix}losses are {losses}{weights}"


def _print_row(title: str, result: str, detail: str) -> None:
    say(f"{title:26}{result:9}{textwrap.indent(detail, ' ' * 35).lstrip()}")


def _delete_weights(scratch: Path, keep: Sequence[str] = ()) -> None:
    for folder in [*scratch.glob("*/run/checkpoints"), *scratch.glob("*/run/model")]:
        if folder.parent.parent.name not in keep:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    # Run the script in `sys.argv[1]` with PyTorch's dropout turned off, also where no --dropout flag reaches.
    from toolkit.models.trial import without_dropout

    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)  # as Python sets it for a script
    with without_dropout():
        runpy.run_path(sys.argv[0], run_name="__main__")
