import errno
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest

import toolkit as tk
import toolkit.checkpoint.folder
from tests.support import models, plain
from tests.support.processes import launch, outcomes
from tests.support.runs import TRAIN, checkpoints, settings
from tests.support.runs import train_shallow as train
from toolkit.base.run_folder import checkpoint_paths


def train_with_saboteur(folder, how=None):
    """The save of step 8 fails on rank 1, after the weights are written."""
    checksum = toolkit.checkpoint.folder.file_fingerprint

    def failing(file):
        if ".step-8.draft" in file.parts and os.environ["RANK"] == "1" and how:
            assert list(Path(folder).glob("checkpoints/.step-8.draft/*.distcp"))
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, "No space left on device")
        return checksum(file)

    toolkit.checkpoint.folder.file_fingerprint = failing
    model = models.shallow()
    run = tk.Run(model, TRAIN, tk.CausalLM(), settings(folder, steps=10, keep_last=1))
    start = run.steps_done
    run.fit()
    return start, plain.weights(model)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "disk full"])
def test_a_save_that_fails_on_one_rank_is_absent_and_the_last_one_is_used(tmp_path, how):
    """R9, R10."""
    failures = outcomes(2, train_with_saboteur, tmp_path / "broken", how)
    assert [failure.kind for failure in failures] == [
        "ToolkitError",
        "exit" if how == "killed" else "ToolkitError",
    ] or (
        how == "killed" and failures[0].kind == "RuntimeError"  # if it was in the middle of a backward pass
    )
    assert how == "killed" or all("No space left" in failure.message for failure in failures)
    assert list(checkpoint_paths(tmp_path / "broken")) == [4]

    expected = launch(2, train_with_saboteur, tmp_path / "unbroken")[0][1]
    for start, weights in launch(2, train_with_saboteur, tmp_path / "broken"):
        assert start == 4
        plain.assert_identical(weights, expected)
    assert checkpoints(tmp_path / "broken") == [10]


@pytest.mark.parametrize("stale", ["another run's", "not a checkpoint"])
def test_a_stale_folder_is_refused_and_nothing_is_deleted(tmp_path, stale):
    """R10."""
    train(tmp_path / "run", stop_after=4, keep_last=1)
    train(tmp_path / "other", stop_after=4)
    intruder = shutil.move(tmp_path / "other/checkpoints/step-4", tmp_path / "run/checkpoints/step-1000")
    if stale == "not a checkpoint":
        shutil.rmtree(intruder)
        Path(intruder).mkdir()
        Path(intruder, "weights.bin").write_text("someone else's")
    with pytest.raises(tk.ToolkitError, match="step-1000"):
        train(tmp_path / "run", keep_last=1)
    assert checkpoints(tmp_path / "run") == [4, 1000]


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "state.pt"])
def test_an_altered_file_is_named_and_never_loaded(tmp_path, name):
    train(tmp_path, stop_after=4)
    file = tmp_path / "checkpoints/step-4" / name
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(tk.ToolkitError, match=f"{name} is missing or has changed"):
        train(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    train(tmp_path, stop_after=1)
    manifest = tmp_path / "checkpoints/step-1/manifest.json"
    assert json.loads(manifest.read_text())["format_version"] == 1
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(tk.ToolkitError, match="Upgrade the toolkit"):
        train(tmp_path)


def test_a_run_folder_can_be_moved(tmp_path):
    train(tmp_path / "here", stop_after=3, steps=6)
    (tmp_path / "here").rename(tmp_path / "there [1]")
    ids, weights, _ = train(tmp_path / "there [1]", steps=6)
    assert list(ids) == [4, 5, 6]
    plain.assert_identical(weights, train(tmp_path / "unbroken", steps=6)[1])


@pytest.mark.slow
@pytest.mark.parametrize("background", [True, False])
def test_training_goes_on_while_a_checkpoint_of_the_earlier_step_is_written(background, tmp_path, monkeypatch):
    may_write, write = threading.Event(), toolkit.checkpoint.state.write_tensors
    monkeypatch.setattr(toolkit.checkpoint.state, "write_tensors", lambda *args: may_write.wait(60) and write(*args))
    if not background:
        may_write.set()
    run = tk.Run(models.shallow(), TRAIN, tk.CausalLM(), settings(tmp_path / "run", background_saves=background))
    for batch in run:
        run.step(batch)
        if run.steps_done == 2:
            run.save()
        if run.steps_done == 5:
            assert list(checkpoint_paths(tmp_path / "run")) == ([] if background else [2])
            may_write.set()
            break
    resumed, unbroken = (train(tmp_path / name, stop_after=4) for name in ("run", "unbroken"))
    assert min(resumed[0]) == 3
    plain.assert_identical(resumed[1], unbroken[1])
