"""Whether two run folders hold the same run."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from toolkit.checkpoint.folder import checkpoint_paths
from toolkit.checkpoint.tensors import describe_tensors, read_tensors
from toolkit.errors import ToolkitError
from toolkit.reporting.metrics_log import is_training_row, read_rows

TIMINGS = {"tokens_per_second", "mfu"}


@dataclass(frozen=True)
class Difference:
    """A logged value that differs. A side that lacks the row or the value is None."""

    step: int
    name: str
    first: Any
    second: Any

    def __str__(self) -> str:
        return f"step {self.step}: {self.name} is {self.first} in the first run and {self.second} in the second"


@dataclass(frozen=True)
class Comparison:
    """`differences` is in order of step. `weight_gap` is the largest absolute difference between the weights of
    the runs' last common checkpoint, or None if they have none."""

    differences: list[Difference]
    loss_gap: float
    weight_gap: float | None

    @property
    def agrees(self) -> bool:
        """Every logged value is within the tolerance."""
        return not self.differences

    def __str__(self) -> str:
        verdict = "The logs agree" if self.agrees else f"The logs first differ at {self.differences[0]}"
        weights = "" if self.weight_gap is None else f", and weights by {self.weight_gap:.3g}"
        return f"{verdict}. Losses differ by at most {self.loss_gap:.3g}{weights}."


def compare_runs(first: str | os.PathLike[str], second: str | os.PathLike[str], tolerance: float = 0.0) -> Comparison:
    """Compare every logged value but timings. Losses must be within `tolerance`; other numbers within it, or
    within ten times it relatively, since a norm or a perplexity magnifies a loss's rounding."""
    (a, repeats_a), (b, repeats_b) = _values(Path(first)), _values(Path(second))
    differences = [Difference(step, "a repeated row", True, False) for step in repeats_a]
    differences += [Difference(step, "a repeated row", False, True) for step in repeats_b]
    gaps = [0.0]
    for step, name in sorted(a.keys() | b.keys(), key=_in_order_of_cause):
        x, y = a.get((step, name)), b.get((step, name))
        same = x == y and ((step, name) in a) == ((step, name) in b)
        if isinstance(x, int | float) and isinstance(y, int | float):
            if name.endswith("loss"):
                gaps.append(abs(x - y))
                same = gaps[-1] <= tolerance
            elif name != "learning_rate" and not name.endswith(("_examples", "_count")):
                same = math.isclose(x, y, rel_tol=10 * tolerance, abs_tol=tolerance)
        if not same:
            differences.append(Difference(step, name, x, y))
    differences.sort(key=lambda difference: difference.step)
    return Comparison(differences, max(gaps), _weight_gap(Path(first), Path(second)))


def _in_order_of_cause(key: tuple[int, str]) -> tuple[Any, ...]:
    """Within a step, the loss comes first and the evaluation last."""
    step, name = key
    return step, name.startswith("eval_"), not name.endswith("loss"), name


def _values(folder: Path) -> tuple[dict[tuple[int, str], Any], list[int]]:
    rows = read_rows(folder / "metrics.jsonl")
    if not rows:
        raise ToolkitError(f"{folder} has no rows in metrics.jsonl, so there is nothing to compare.")
    values, seen, repeats = {}, set(), []
    for row in rows:
        if (row["step"], is_training_row(row)) in seen:
            repeats.append(row["step"])
        seen.add((row["step"], is_training_row(row)))
        values.update({(row["step"], name): row[name] for name in row.keys() - TIMINGS - {"step"}})
    return values, repeats


def _weight_gap(first: Path, second: Path) -> float | None:
    paths = checkpoint_paths(first), checkpoint_paths(second)
    step = max(paths[0].keys() & paths[1].keys(), default=None)
    if step is None or not all((side[step] / ".metadata").exists() for side in paths):
        return None
    a, b = (_weights(side[step]) for side in paths)
    if {name: tensor.shape for name, tensor in a.items()} != {name: tensor.shape for name, tensor in b.items()}:
        return math.inf
    gaps = ((a[name].double() - b[name].double()).abs().masked_fill(a[name] == b[name], 0) for name in a)
    return max((gap.nan_to_num(math.inf).max().item() for gap in gaps if gap.numel()), default=0.0)


def _weights(path: Path) -> dict[str, torch.Tensor]:
    stored = describe_tensors(path)
    weights = {name: torch.empty_like(like, device="cpu") for name, like in stored.items() if name.startswith("model/")}
    read_tensors(path, weights)
    return weights
