"""What was written against a release keeps working, and what it stored still opens. `record.py` wrote the folders."""

import importlib
import json
import runpy
import tarfile
from pathlib import Path

import pytest

import toolkit as tk
from tests.release import programs
from tests.support import plain, tasks
from tests.support.processes import ROOT, launch
from toolkit.checkpoint.migrate import IMPLIED

FIRST, RELEASE = "bfa5a4a", "41bfb07"  # both write version 1 of the checkpoint format
STORED = [(FIRST, name) for name in ("muon-stream", "lora", "sharded")]
STORED += [(RELEASE, name) for name in programs.STORED_RUNS]


def released_losses(commit, run, name="loss"):
    losses = json.loads((Path(__file__).parent / commit / "losses.json").read_text())
    return {int(step): loss for step, loss in losses[run][name].items()}


@pytest.fixture
def files(commit, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / commit / "files.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_released_losses(folder, commit, run):
    for name in ("loss", "eval_loss"):
        assert plain.logged(folder, name) == pytest.approx(released_losses(commit, run, name), abs=1e-5)


def command(recipe, *flags):
    module = importlib.import_module(f"recipes.{recipe}")
    return module.main(tk.parse_settings(module.Settings, [*map(str, flags)]))


@pytest.mark.parametrize("commit", [RELEASE])
@pytest.mark.parametrize("name", programs.RECIPES)
def test_a_released_recipe_runs_unedited_to_the_same_losses(files, commit, name):
    upgrade = {"images": "--augment crop flip", "preference": "--no-as-chat"}  # as the changelog says
    upgrade |= dict.fromkeys(["pretrain", "embed"], "--allow-overlap")  # One of their scored rows is in train.jsonl.
    launch(1, programs.run_recipe, name, "run", upgrade.get(name, ""))
    assert_released_losses(files / "run", commit, name)
    assert (files / "run/model/model.safetensors").exists()


@pytest.mark.parametrize(("commit", "name"), STORED)
def test_a_stored_run_resumes_to_the_losses_that_the_release_would_have_reached(files, commit, name):
    recipe, processes, flags = programs.STORED_RUNS[name]
    folder = files / "stored" / name
    assert list(tk.history(folder).index) == list(range(1, programs.STOP + 1))
    launch(processes, programs.run_recipe, recipe, folder, f"{flags} --stop-after 6", ROOT / "recipes")
    command(recipe, "--output-dir", folder)  # the run now describes itself in today's terms
    assert json.loads((folder / "about.json").read_text())["starts"] == [0, programs.STOP, 6]
    assert_released_losses(folder, commit, name)


@pytest.mark.parametrize("commit", [RELEASE])
def test_a_stored_run_resumes_from_python_with_the_recipe_of_its_release(files, commit):
    recipe = runpy.run_path("recipes/pretrain.py")
    stored = json.loads((files / "stored/folder/config.json").read_text())
    recipe["main"](recipe["Settings"](**stored | {"stop_after": None}))
    assert_released_losses(files / "stored/folder", commit, "folder")


@pytest.mark.parametrize(("commit", "name"), STORED)
def test_a_stored_config_is_read_whole(files, name):
    path = files / "stored" / name / "config.json"
    module = importlib.import_module(f"recipes.{programs.STORED_RUNS[name][0]}")
    settings = tk.parse_settings(module.Settings, ["--config", str(path)])
    stored = json.loads(path.read_text())
    assert stored.pop("verdict_column", None) is None  # which --where has replaced
    assert json.loads(json.dumps({key: getattr(settings, key) for key in stored})) == stored


@pytest.mark.parametrize("commit", [RELEASE])
def test_a_stored_export_scores_as_it_did(files):
    before = json.loads((files / "stored/finished/results.json").read_text())
    after = command("finetune", "--output-dir", "stored/finished", "--eval-only")
    assert after["eval_loss"] == pytest.approx(before["eval_loss"], abs=1e-6)
    command("finetune", "--output-dir", "stored/finished", "--predict", "completions.jsonl")
    assert len(tasks.read_jsonl(files / "stored/finished/predict/predictions.jsonl")) == 31


@pytest.mark.parametrize("commit", [FIRST, RELEASE])
def test_a_stored_checkpoint_of_the_helpers_resumes_to_the_same_losses(files, commit):
    expected = {step: loss for step, loss in released_losses(commit, "helpers").items() if step > programs.STOP}
    assert programs.own_loop("stored/helpers") == pytest.approx(expected, abs=1e-6)


def test_a_checkpoint_of_the_helpers_with_dropout_resumes_on_two_processes_or_one(tmp_path):
    """The release's `loop_with_dropout(folder, 2)` wrote the archive, with the losses that it returned."""
    with tarfile.open(Path(__file__).parent / RELEASE / "dropout.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = {int(step): loss for step, loss in json.loads((tmp_path / "losses.json").read_text()).items()}
    del expected[1], expected[2]
    assert launch(2, programs.loop_with_dropout, tmp_path) == [pytest.approx(expected, abs=1e-6)] * 2
    assert list(programs.loop_with_dropout(tmp_path)) == list(expected)


@pytest.mark.parametrize(
    ("fact", "task", "pair"), [("detects_rerankers", "regression", None), ("strict_labels", "binary", "p")]
)
def test_only_one_fact_makes_an_earlier_run_read_a_rerankers_data_as_the_release_did(fact, task, pair):
    rows = [{"query": f"q{label}", "passage": "p", "label": label} for label in (0, 1)]
    changes = {fact: IMPLIED[fact], "ignore_columns": ["*"]}
    encoder, examples = tasks.encode(tk.ClassificationEncoder, tasks.tokenizer(), rows, ["score"], **changes)
    assert (encoder.task, examples[0].get("text_pair")) == (task, pair)
