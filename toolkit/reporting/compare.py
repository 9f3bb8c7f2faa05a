"""Whether two run folders hold the same run."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from toolkit.base.errors import ToolkitError
from toolkit.base.run_files import checkpoint_paths
from toolkit.checkpoint.saved_settings import read_object
from toolkit.checkpoint.state import describe_tensors, read_tensors
from toolkit.reporting.metrics_log import Row, is_number, is_score, is_training_row, read_rows, series

REPEATED = "a repeated row"
DEPENDS = "the result depends on the micro-batch size, because"  # how a run's note on that begins
FINAL = "the final "  # before the name of a score in results.json
# A value with one of these words in its name describes the machine, and not the run.
MEASURES = {"time", "timestamp", "runtime", "elapsed", "second", "seconds", "sec", "ms", "eta", "speed", "throughput"}
MEASURES |= {"secs", "dt", "duration", "mfu", "memory", "mem"}
LARGE_LOSS = 10.0  # above it, fp32 has too few digits for an absolute tolerance


@dataclass(frozen=True)
class Difference:
    """A logged value on either side. A side that lacks the row or the value is None."""

    step: int
    name: str
    first: Any
    second: Any

    def is_within(self, tolerance: float) -> bool:
        """A loss may move by `tolerance`. Other numbers may move by that, or by ten times it relatively, since a norm
        or a perplexity magnifies a loss's rounding. Rates and integers may not move."""
        x = self.first
        y = self.second
        whole = isinstance(x, int) and isinstance(y, int)
        if whole or self.name == "learning_rate" or not (is_number(x) and is_number(y)):
            return x == y or str(x) == str(y) == "nan"
        relative = tolerance / LARGE_LOSS if self.name.endswith("loss") else 10 * tolerance
        return math.isclose(x, y, rel_tol=relative, abs_tol=tolerance)


@dataclass(frozen=True)
class Comparison:
    """`differences` is in order of step. The gaps are the largest absolute differences."""

    differences: list[Difference]
    loss_gap: float
    weight_gap: float | None = None

    @property
    def agrees(self) -> bool:
        """Every logged value is within the tolerance."""
        return not self.differences


def compare_runs(first: str | os.PathLike[str], second: str | os.PathLike[str], tolerance: float = 0.0) -> Comparison:
    a = Path(first)
    b = Path(second)
    return replace(compare_logs(a, b, tolerance), weight_gap=weight_gap(a, b))


def compare_logs(first: Path, second: Path, tolerance: float, before: float = math.inf) -> Comparison:
    """Every value in `metrics.jsonl` but timings, and the scores in `results.json`, of the steps `before` one."""
    (a, repeats_a) = _values(first)
    (b, repeats_b) = _values(second)
    keys = sorted((key for key in a.keys() | b.keys() if key[0] < before), key=_in_order_of_cause)
    pairs = [Difference(*key, a.get(key), b.get(key)) for key in keys]
    differences = [Difference(step, REPEATED, True, False) for step in repeats_a - repeats_b if step < before]
    differences += [Difference(step, REPEATED, False, True) for step in repeats_b - repeats_a if step < before]
    for key, pair in zip(keys, pairs, strict=True):
        if not pair.is_within(tolerance) or (key in a) != (key in b):
            differences.append(pair)
    losses = [pair for pair in pairs if pair.name.endswith("loss") and is_number(pair.first) and is_number(pair.second)]
    gap = max((abs(pair.first - pair.second) for pair in losses), default=0.0)
    return Comparison(sorted(differences, key=lambda difference: difference.step), gap)


def is_tie(differences: list[Difference], rows: list[Row]) -> bool:
    """Whether they may all come of rounding that turned one close prediction: they are in scores such as an accuracy,
    at one step, and the same scores agree at two or more other steps of `rows`."""
    names = {found.name for found in differences if not found.name.startswith(FINAL)}

    def may_jump(found: Difference) -> bool:
        name = found.name.removeprefix(FINAL)
        is_smooth = name.endswith(("loss", "grad_norm", "learning_rate")) or not is_score(name)
        return name in names and not is_smooth and len(series(rows, name)) > 2 and is_number(found.second)

    return len({found.step for found in differences}) == 1 and all(map(may_jump, differences))


def weight_gap(first: Path, second: Path) -> float | None:
    """Over the last checkpoint that both have and the export. None if they have neither in a form that is known."""
    paths = checkpoint_paths(first), checkpoint_paths(second)
    step = max(paths[0].keys() & paths[1].keys(), default=None)
    gaps = []
    if step is not None and all((side[step] / ".metadata").exists() for side in paths):
        gaps.append(_gap(_weights(side[step]) for side in paths))
    for path in (first / "model").glob("*.safetensors"):
        other = second / "model" / path.name
        if other.exists():
            gaps.append(_gap(map(safetensors.torch.load_file, (path, other))))
    return max(gaps, default=None)


def _in_order_of_cause(key: tuple[int, str]) -> tuple[Any, ...]:
    """Within a step, the loss comes first and the evaluation last, with its size before its scores."""
    step, name = key
    return step, name.startswith(FINAL), "eval_" in name, is_score(name), not name.endswith("loss"), name


def _values(folder: Path) -> tuple[dict[tuple[int, str], Any], Counter[int]]:
    rows = read_rows(folder / "metrics.jsonl")
    if not rows:
        raise ToolkitError(f"{folder} has no rows in metrics.jsonl, so there is nothing to compare.")
    kinds = Counter((row["step"], is_training_row(row)) for row in rows)
    repeats = Counter(step for (step, _), count in kinds.items() for _ in range(count - 1))
    values = {(row["step"], name): value for row in rows for name, value in row.items() if name != "step"}
    last = max(row["step"] for row in rows)
    results = read_object(folder / "results.json")
    values |= {(last, FINAL + name): value for name, value in results.items() if name.startswith("eval_")}
    return {key: value for key, value in values.items() if MEASURES.isdisjoint(re.split(r"[\W_]", key[1]))}, repeats


def _gap(sides: Iterable[dict[str, torch.Tensor]]) -> float:
    a, b = sides
    if {name: tensor.shape for name, tensor in a.items()} != {name: tensor.shape for name, tensor in b.items()}:
        return math.inf
    gaps = ((a[name].double() - b[name].double()).abs().masked_fill(a[name] == b[name], 0) for name in a)
    return max((gap.nan_to_num(math.inf).max().item() for gap in gaps if gap.numel()), default=0.0)


def _weights(path: Path) -> dict[str, torch.Tensor]:
    stored = describe_tensors(path)
    weights = {name: torch.empty_like(like, device="cpu") for name, like in stored.items() if name.startswith("model/")}
    read_tensors(path, weights)
    return weights
