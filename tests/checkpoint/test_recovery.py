import json
import os
import shutil

import pytest

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import launch
from tests.support.runs import TRAIN, settings
from tests.support.runs import train_shallow as train
from toolkit.base.run_folder import checkpoint_paths
from toolkit.checkpoint import folder as checkpoint_folder


def truncate(folder):
    file = folder / "__0_0.distcp"
    file.write_bytes(file.read_bytes()[:100])
    return file


def remove_manifest(folder):
    (file := folder / "manifest.json").unlink()
    return file


def tear_manifest(folder):
    (file := folder / "manifest.json").write_text('{"format_version": 1, "run_')
    return file


def alter_manifest(folder):
    file = folder / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"step": 9}))
    return file


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()
    return folder / "manifest.json"


@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_and_set_aside_and_the_one_before_it_is_used(tmp_path, capsys):
    options = {"steps": 10, "dropout": 0.2}
    _, expected, same = train(tmp_path / "unbroken", **options)
    train(tmp_path / "stopped", stop_after=8, **options)
    for damage in (truncate, tear_manifest, alter_manifest, empty):
        folder = shutil.copytree(tmp_path / "stopped", tmp_path / damage.__name__)
        file = damage(folder / "checkpoints/step-8")
        ids, weights, results = train(folder, **options)
        assert min(ids) == 6  # step 5 was saved as the best
        assert f"{file} is missing or has changed" in capsys.readouterr().err
        assert (folder / "checkpoints/damaged-step-8").is_dir()
        plain.assert_identical(weights, expected)
        assert (results, plain.logged(folder)) == (same, plain.logged(tmp_path / "unbroken"))


@pytest.mark.slow
def test_every_rank_falls_back_when_one_finds_the_damage_and_a_second_fall_keeps_the_first(tmp_path):
    for _ in range(2):
        launch(2, train, tmp_path, stop_after=8, eval_every=0)
        truncate(tmp_path / "checkpoints/step-8")
    assert [list(ids) for ids, *_ in launch(2, train, tmp_path, stop_after=6, eval_every=0)] == [[5, 6]] * 2
    assert sorted(path.name for path in tmp_path.glob("checkpoints/dam*")) == ["damaged-step-8", "damaged-step-8-2"]


def test_with_no_whole_checkpoint_the_run_stops_every_time_until_it_is_overwritten(tmp_path):
    train(tmp_path, stop_after=8, eval_every=0)
    truncate(tmp_path / "checkpoints/step-4")
    remove_manifest(tmp_path / "checkpoints/step-8")
    for _ in range(2):
        with pytest.raises(tk.ToolkitError, match=r"No checkpoint is whole: .*step-8.*step-4.*--overwrite"):
            train(tmp_path)
    assert len(plain.logged(tmp_path)) == 8
    train(tmp_path, overwrite=True, stop_after=1)
    assert list(checkpoint_paths(tmp_path)) == [1]


def test_a_manifest_saved_with_other_spacing_is_whole(tmp_path):
    train(tmp_path, stop_after=3)
    file = tmp_path / "checkpoints/step-3/manifest.json"
    file.write_bytes(json.dumps(json.loads(file.read_text()), indent=8, sort_keys=True).replace("\n", "\r\n").encode())
    assert list(train(tmp_path, stop_after=4)[0]) == [4]


def test_a_branch_from_a_damaged_checkpoint_is_refused(tmp_path):
    train(tmp_path / "first", stop_after=4)
    truncate(source := tmp_path / "first/checkpoints/step-4")
    with pytest.raises(tk.ToolkitError, match="Give another --from-checkpoint"):
        train(tmp_path / "branch", from_checkpoint=source)


def test_the_best_of_the_checkpoint_before_is_still_there_to_fall_back_on(tmp_path):
    def fit(**changes):
        scores = {1: 2.0, 2: 3.0, 3: 1.0, 4: 5.0}

        class Scripted(tk.CausalLM):
            def metrics(self, _):
                return {"error": scores[run.steps_done]} if run else {"error": 0}

        options = {"steps": 4, "eval_every": 1, "save_every": 1, "export": "best", "best_metric": "error"}
        run = None
        run = tk.Run(models.shallow(), TRAIN, Scripted(), settings(tmp_path, **options | changes), valid=TRAIN[:2])
        return run.fit()

    fit(stop_after=3)
    (tmp_path / "checkpoints/step-3/state.pt").unlink()
    assert fit()["best_step"] == 3


def resume_with_a_lagging_rank(folder):
    if os.environ["RANK"] == "1":
        checkpoint_folder.file_fingerprint = lambda _file: "stale"
    with pytest.raises(tk.ToolkitError, match="differently"):
        train(folder)


@pytest.mark.slow
def test_a_file_that_only_one_process_sees_as_damaged_costs_no_checkpoint(tmp_path):
    train(tmp_path, stop_after=3)
    launch(2, resume_with_a_lagging_rank, tmp_path)
    assert list(checkpoint_paths(tmp_path)) == [3]
