import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import toolkit as tk
from tests.support import models, plain, tasks
from tests.support.processes import launch, outcomes
from tests.support.runs import TRAIN, VALID, settings
from tests.support.runs import train_shallow as train


@pytest.mark.slow
def test_after_a_crash_each_step_is_logged_once_in_the_file_and_in_tensorboard(tmp_path):
    """The run saves at step 4, is killed at step 6 in the middle of a line, and resumes to step 8."""
    options, broken = {"steps": 8, "dropout": 0.2, "log_with": ["tensorboard"]}, tmp_path / "broken"
    launch(2, train, tmp_path / "unbroken", **options)
    outcomes(2, train, broken, kill_at=6, **options)
    assert list(plain.logged(broken)) == [1, 2, 3, 4, 5, 6]
    with (broken / "metrics.jsonl").open("a") as log:
        log.write('{"step": 7, "lo')
    launch(2, train, broken, **options)

    events = EventAccumulator(str(broken / "trackers" / "broken")).Reload()
    for name, steps in (("loss", [*range(1, 9)]), ("eval_loss", [5, 8])):
        expected = plain.logged(tmp_path / "unbroken", name)
        assert plain.logged(broken, name) == expected
        assert [event.step for event in events.Scalars(name)] == steps
        assert [event.value for event in events.Scalars(name)] == pytest.approx(list(expected.values()))


def test_a_steps_evaluations_share_one_row_also_across_a_resume(tmp_path):
    for name in ("first", "second"):
        run = tk.Run(models.shallow(), TRAIN, tk.CausalLM(), settings(tmp_path, steps=2), valid=VALID)
        run.fit()
        run.evaluate({name: VALID[:3]})
    rows = tasks.read_jsonl(tmp_path / "metrics.jsonl")
    assert [row["step"] for row in rows] == [1, 2, 2]
    assert {"eval_loss", "eval_first_loss", "eval_second_loss"} <= rows[-1].keys()


def test_a_crash_before_the_first_save_starts_the_log_again(tmp_path):
    outcomes(1, train, tmp_path, kill_at=3, steps=4)
    train(tmp_path, steps=4)
    assert list(plain.logged(tmp_path)) == [1, 2, 3, 4]
