import pytest

import toolkit as tk
from tests.support import plain
from tests.support.runs import train
from toolkit.reporting.compare import Difference, compare_runs, is_tie


def test_equal_runs_agree_and_rounding_needs_a_tolerance(tmp_path):
    for name, micro_batch_size in (("a", 2), ("b", 2), ("c", 7)):
        train(tmp_path / name, steps=8, micro_batch_size=micro_batch_size)
    same = compare_runs(tmp_path / "a", tmp_path / "b")
    assert (same.agrees, same.loss_gap, same.weight_gap) == (True, 0, 0)
    assert not compare_runs(tmp_path / "a", tmp_path / "c").agrees
    assert compare_runs(tmp_path / "a", tmp_path / "c", tolerance=1e-5).agrees


def test_the_first_difference_and_the_largest_gaps_are_found(tmp_path):
    (_, a, _), (_, b, _) = train(tmp_path / "a", steps=4), train(tmp_path / "b", steps=4, schedule="constant")
    comparison = compare_runs(tmp_path / "a", tmp_path / "b", tolerance=1e-5)
    first = comparison.differences[0]
    assert (first.step, first.name, first.first, first.second) == (4, "learning_rate", 1.5e-3, 3e-3)
    losses = [plain.logged(tmp_path / name, "eval_loss")[4] for name in "ab"]
    assert comparison.loss_gap == abs(losses[0] - losses[1])
    assert comparison.weight_gap == pytest.approx(max((a[name] - b[name]).abs().max().item() for name in a))


@pytest.mark.parametrize("steps", [[1], [1, 2, 2]])
def test_a_missing_or_repeated_step_is_a_difference(tmp_path, steps):
    for name, logged in (("a", [1, 2]), ("b", steps)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.jsonl").write_text("".join(f'{{"step": {n}, "loss": 1.0}}\n' for n in logged))
    assert [difference.step for difference in compare_runs(tmp_path / "a", tmp_path / "b").differences] == [2]


def test_nothing_to_compare_is_no_agreement(tmp_path):
    with pytest.raises(tk.ToolkitError, match="nothing to compare"):
        compare_runs(tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("moved", "tie"),
    [
        ([(2, "eval_f1")], True),
        ([(3, "eval_f1"), (3, "the final eval_f1")], True),
        ([(3, "the final eval_f1")], False),
        ([(1, "eval_f1"), (2, "eval_f1")], False),
        ([(2, "eval_f1"), (2, "eval_loss")], False),
        ([(2, "eval_examples")], False),
        ([(3, "eval_once")], False),
    ],
)
def test_only_a_score_that_jumps_at_one_step_of_several_passes_for_a_tie(moved, tie):
    rows = [{"step": step, "eval_f1": 0.5, "eval_loss": 1.0, "eval_examples": 9} for step in (1, 2, 3)]
    rows[-1]["eval_once"] = 0.5
    assert is_tie([Difference(step, name, 0.5, 0.6) for step, name in moved], rows) == tie
