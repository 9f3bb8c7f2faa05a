"""A script's run in each layout, against its run in a first one."""

import math
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any, Literal

from toolkit.base.errors import ToolkitError
from toolkit.base.run_files import MARKER
from toolkit.checkpoint.saved_settings import read_object
from toolkit.cli.check.script import LaunchFailed, Script
from toolkit.distributed.launcher import device_type
from toolkit.distributed.processes import device_count
from toolkit.precision import has_native_bf16
from toolkit.reporting.compare import FINAL, REPEATED, Comparison, Difference, compare_logs, is_tie, weight_gap
from toolkit.reporting.metrics_log import read_rows, series

SAVE_EVERY = 2
EVAL_EVERY = 3
KILLED_AFTER = 5  # a step between two saves, by which one written in the background is whole
EVALUATED = 13  # examples: a prime, so that no batch size or process count divides it
LEAST_SECONDS = 90  # of silence, before a launch counts as hung
SIGN = "time_of_kill"  # put in the log before a resume. Timings are not compared
NAMES = {
    "repeat": "The same command again",
    "micro-batch-size": "Another micro-batch size",
    "processes": "Two processes",
    "launch": "As you would launch it",
    "deterministic": "With --deterministic",
    "resume": "Killed and resumed",
    "bf16": "bf16 against fp32",
}
BY_MICRO_BATCH = "a mean of means, or a loss or score that depends on padding, on its neighbours or on random draws."
LOOK_FOR = {
    "repeat": "a shuffle, split or starting weight that is not seeded. Name a timing with `time` or `seconds`.",
    "micro-batch-size": BY_MICRO_BATCH,
    "processes": "a loss, score, random draw or scheduler that is per process, or a call that one process skips.",
    "launch": BY_MICRO_BATCH,
    "deterministic": "a sum of your own over the processes, or running statistics.",
    "resume": "state that the checkpoint leaves out, or a log that is not cut back to the checkpoint.",
}


@dataclass
class Verdict:
    comparison: str
    result: Literal["agrees", "DIFFERS", "FAILS", "waived", "skipped", "info"]
    detail: str
    advice: str = ""
    output: str = ""

    @property
    def passes(self) -> bool:
        return self.result.islower()


class Check:
    """Each launch gets a folder in `scratch`. `first` is the run that the others are compared with.

    `waived` are comparisons, by their keys, and patterns of logged values, whose differences are no failure.
    """

    def __init__(self, script: Script, scratch: Path, steps: int, tolerance: float, waived: Sequence[str] = ()) -> None:
        self.waived = waived
        self.script = script
        self.scratch = scratch
        self.steps = steps
        self.tolerance = tolerance
        self.size = int(min(2, script.number_given("micro-batch-size")))
        self.flags: dict[str, Any] = {"steps": steps, "precision": "fp32", "micro-batch-size": self.size}
        self.flags |= {"log-every": 1, "save-every": SAVE_EVERY, "eval-every": EVAL_EVERY}
        self.flags |= {"eval-limit": EVALUATED, "final-eval-limit": EVALUATED, "stop-after": steps + 1}
        self._seconds = math.inf  # that the first run took
        self._killed_at = 0
        self._repeats_exactly = True

    def verdicts(self) -> Iterator[Verdict]:
        """Each as soon as it is known."""
        self._launch_first()
        repeat = self._judge("repeat", self._repeat)
        yield repeat
        others = {"micro-batch-size": self._micro_batches, "processes": self._processes, "launch": self._as_launched}
        others |= {"deterministic": self._deterministic, "resume": self._resume, "bf16": self._bf16}
        for key, compare in others.items():
            skipped = Verdict(NAMES[key], "skipped", "two equal runs disagree")
            yield self._judge(key, compare) if repeat.passes else skipped
        if not any("eval_" in name for row in [*self._rows("first"), self._results("first")] for name in row):
            yield Verdict("Evaluation scores", "skipped", "the script logs none whose name begins with eval_")

    def _launch_first(self) -> None:
        started = time.monotonic()
        path = self.script.path
        try:
            self._launch("first")
        except LaunchFailed as failure:
            raise ToolkitError(f"{path} {failure} on one process, before any comparison:\n{failure.output}") from None
        self._seconds = time.monotonic() - started
        losses = series(self._rows("first"), "loss")
        if len(losses) < 2:
            raise ToolkitError(
                f"{path} logged {len(losses)} finite losses in {self.steps} steps, which is too few to compare. It has "
                'to write a line such as {"step": 1, "loss": 2.5} to metrics.jsonl in --output-dir for each step.'
            )

    def _judge(self, key: str, compare: Callable[[str], Verdict]) -> Verdict:
        try:
            verdict = compare(NAMES[key])
        except LaunchFailed as failure:
            verdict = Verdict(NAMES[key], "FAILS", f"it {failure}", output=failure.output)
        if key in self.waived and verdict.result == "DIFFERS":
            return replace(verdict, result="waived")
        return verdict if verdict.passes else replace(verdict, advice=LOOK_FOR[key])

    def _repeat(self, name: str) -> Verdict:
        """This run is the one that is killed, so only its first steps are there to compare."""
        saves = self.script.takes("save-every")
        self._launch("resumed", kill_when=(lambda: self._logged("resumed") >= KILLED_AFTER) if saves else None)
        self._killed_at = self._logged("resumed")
        before = self._killed_at if saves else math.inf
        self._repeats_exactly = self._compare("resumed", 0.0, before=before).agrees
        return self._verdict(name, self._compare("resumed", self.tolerance, before=before))

    def _micro_batches(self, name: str) -> Verdict:
        if not self.script.takes("micro-batch-size"):
            return Verdict(name, "skipped", "the script has no --micro-batch-size")
        saved = read_object(self._folder("first") / "config.json").get("batch_size")
        batch = saved if isinstance(saved, int) else self.script.number_given("batch-size")
        most = max(2, self.script.number_given("micro-batch-size"))
        sizes = [size for size in (3, 1, 2) if size <= most and min(size, batch) != min(self.size, batch)]
        if not sizes:
            return Verdict(name, "skipped", "a batch of one example cannot be cut in another way")
        size = sizes[0]
        try:
            self._launch("micro-batches", {"micro-batch-size": size}, dropout=False)
        except LaunchFailed:
            if len(sizes) == 1:
                raise
            shutil.rmtree(self._folder("micro-batches"), ignore_errors=True)  # it may need a size that divides
            size = sizes[1]
            self._launch("micro-batches", {"micro-batch-size": size}, dropout=False)
        comparison = self._compare("micro-batches", self.tolerance)  # enough, if there was no dropout to turn off
        comparison = comparison if comparison.agrees else self._compare_without_dropout("micro-batches")
        return self._verdict(name, comparison, f"{size} against {self.size}, with no dropout; ")

    def _processes(self, name: str) -> Verdict:
        if device_count() == 1:
            return Verdict(name, "skipped", "there is one GPU. To check on the CPU, set ACCELERATE_USE_CPU=1")
        self._launch("processes", processes=2)
        how = f"in micro-batches of {self.size}; " * self.script.takes("micro-batch-size")
        return self._verdict(name, self._compare("processes", self.tolerance), how)

    def _as_launched(self, name: str) -> Verdict:
        """With the user's own micro-batch size or the default, which may follow the process count."""
        if not self.script.takes("micro-batch-size"):
            return Verdict(name, "skipped", "the script has no --micro-batch-size, so every run was as launched")
        self._launch("as-launched", {"micro-batch-size": None}, dropout=False)
        how = f"its own micro-batch size against {self.size}, with no dropout; "
        verdict = self._verdict(name, self._compare_without_dropout("as-launched"), how)
        if not verdict.passes or device_count() == 1:
            return verdict
        self._launch("as-launched-on-two", {"micro-batch-size": None}, dropout=False, processes=2)
        comparison = compare_logs(self._folder("as-launched"), self._folder("as-launched-on-two"), self.tolerance)
        on_two = self._verdict(name, comparison, "on two processes against one, with no dropout; ")
        return verdict if verdict.result == "waived" and on_two.passes else on_two

    def _deterministic(self, name: str) -> Verdict:
        if not self.script.takes("deterministic") or device_count() == 1:
            why = "there is one GPU" if self.script.takes("deterministic") else "the script has no --deterministic"
            return Verdict(name, "skipped", why)
        if not (self._folder("first") / MARKER).exists():
            return Verdict(name, "skipped", "the script has no Run, which is what makes that promise")
        one = "deterministic"
        two = "deterministic-on-two"
        self._launch(one, {"deterministic": True})
        self._launch(two, {"deterministic": True}, processes=2)
        comparison = compare_logs(self._folder(one), self._folder(two), 0.0)
        gap = weight_gap(self._folder(one), self._folder(two))
        self._free_disk(one, two)
        return self._with_weights(self._verdict(name, comparison, "on two processes against one; "), gap)

    def _with_weights(self, verdict: Verdict, gap: float | None) -> Verdict:
        """Of two runs that have to end on the same bits."""
        if verdict.passes and gap:
            return Verdict(verdict.comparison, "DIFFERS", f"{verdict.detail}, but the last weights differ by {gap:.2g}")
        return replace(
            verdict, detail=verdict.detail + ", and so are the weights" * (verdict.result == "agrees" and gap == 0)
        )

    def _resume(self, name: str) -> Verdict:
        if not self.script.takes("save-every"):
            return Verdict(name, "skipped", "the script has no --save-every")
        how = f"killed after step {self._killed_at}; "
        if self._killed_at >= self._logged("first"):
            if not self.script.takes("stop-after") or self._logged("first") <= KILLED_AFTER:
                return Verdict(name, "skipped", "it ended before it could be killed. Flush each row, or raise --steps")
            shutil.rmtree(self._folder("resumed"))
            self._launch("resumed", {"stop-after": KILLED_AFTER})
            how = f"too quick to kill, so stopped after step {KILLED_AFTER}; "
        log = self._folder("resumed") / "metrics.jsonl"
        log.write_bytes(re.sub(rb'"step"\s*:', f'"{SIGN}": 0, "step":'.encode(), log.read_bytes()))
        self._launch("resumed")
        if not any(SIGN in row for row in self._rows("resumed")):
            return Verdict(name, "FAILS", how + "the next launch began again from the start")

        comparison = self._compare("resumed", 0.0 if self._repeats_exactly else self.tolerance)
        gap = weight_gap(self._folder("first"), self._folder("resumed"))
        verdict = self._verdict(name, comparison, how)
        return self._with_weights(verdict, gap if self._repeats_exactly else None)

    def _bf16(self, name: str) -> Verdict:
        if not self.script.takes("precision"):
            return Verdict(name, "skipped", "the script has no --precision")
        # Emulated, it may be ten times slower. The first steps, before any evaluation, tell most.
        steps = EVAL_EVERY - 1 if self.script.takes("stop-after") and not has_native_bf16(device_type()) else self.steps
        shorter = {"stop-after": steps} if steps < self.steps else {}
        try:
            self._launch("bf16", {"precision": "bf16", **shorter}, slowdown=1)
        except LaunchFailed as failure:
            why = "it is too slow here" if failure.timed_out else f"it {failure}"
            return Verdict(name, "skipped", f"in bf16, {why}", output=failure.output.rpartition("\n")[2])
        if len(series(self._rows("bf16"), "loss")) < min(steps, len(series(self._rows("first"), "loss"))):
            return Verdict(name, "info", "in bf16, some losses are missing or not finite")
        gap = self._compare("bf16", 0.0).loss_gap
        return Verdict(name, "info", f"in {steps} steps, losses differ by up to {gap:.2g}")

    def _compare_without_dropout(self, run: str) -> Comparison:
        if not self._folder("without-dropout").exists():
            self._launch("without-dropout", dropout=False)
        return compare_logs(self._folder("without-dropout"), self._folder(run), self.tolerance)

    def _compare(self, run: str, tolerance: float, before: float = math.inf) -> Comparison:
        return compare_logs(self._folder("first"), self._folder(run), tolerance, before)

    def _verdict(self, name: str, comparison: Comparison, how: str = "") -> Verdict:
        if comparison.agrees:
            gap = comparison.loss_gap
            return Verdict(name, "agrees", how + (f"losses are within {gap:.2g}" if gap else "losses are identical"))
        unwaived = [found for found in comparison.differences if not self._is_waived(found)]
        if not unwaived:
            return Verdict(name, "waived", how + _describe(comparison.differences[0]))
        may_tie = name in (NAMES["micro-batch-size"], NAMES["processes"], NAMES["launch"])
        if may_tie and is_tie(unwaived, self._rows("first")):
            return Verdict(name, "agrees", f"{how}but for what may be a tie at {_describe(unwaived[0])}")
        # Repeated rows are a fault of their own, and must not hide the first value that moved.
        firsts = {found.name == REPEATED: found for found in reversed(unwaived)}.values()
        return Verdict(name, "DIFFERS", how + "; ".join(map(_describe, firsts)))

    def _is_waived(self, difference: Difference) -> bool:
        return any(fnmatchcase(difference.name.removeprefix(FINAL), pattern) for pattern in self.waived)

    def _launch(self, run: str, changes: dict[str, Any] | None = None, slowdown: int = 10, **options: Any) -> None:
        """It has hung if it is silent for `slowdown` times as long as the first run took."""
        seconds = max(LEAST_SECONDS, slowdown * self._seconds)
        flags = {name: value for name, value in (self.flags | (changes or {})).items() if value is not None}
        self.script.launch(self.scratch / run, flags, seconds=seconds, **options)
        if run not in ("first", "resumed") and "deterministic" not in flags:  # whose weights are compared
            self._free_disk(run)

    def _free_disk(self, *runs: str) -> None:
        for run, name in product(runs, ("checkpoints", "model")):
            shutil.rmtree(self._folder(run) / name, ignore_errors=True)

    def _folder(self, run: str) -> Path:
        return self.scratch / run / "run"

    def _rows(self, run: str) -> list[dict[str, Any]]:
        return read_rows(self._folder(run) / "metrics.jsonl")

    def _results(self, run: str) -> dict[str, Any]:
        return read_object(self._folder(run) / "results.json")

    def _logged(self, run: str) -> int:
        return max((row["step"] for row in self._rows(run)), default=0)


def _describe(difference: Difference) -> str:
    if difference.name == REPEATED:
        return f"step {difference.step} is logged twice"
    first, second = ("missing" if value is None else value for value in (difference.first, difference.second))
    if isinstance(first, float) and isinstance(second, float) and f"{first:.7g}" != f"{second:.7g}":
        first = f"{first:.7g}"
        second = f"{second:.7g}"
    return f"step {difference.step}: {difference.name} is {second}, not {first}"
