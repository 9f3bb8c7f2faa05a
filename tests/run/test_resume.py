"""Running a command on a folder that is in use: resuming, changing, branching and starting again."""

import copy
import dataclasses
import json
import shutil

import datasets
import pytest
import torch
from torch.optim import lr_scheduler

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import launch
from tests.support.runs import TRAIN, VALID, NumberedLM, checkpoints, settings
from tests.support.runs import train_shallow as train


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_refused_resume_names_the_setting_and_the_way_out_and_touches_nothing(tmp_path):
    train(tmp_path, stop_after=2)
    before = contents(tmp_path)
    for changes, message in [
        ({"seed": 1}, "--seed was 0 and is now 1.*--overwrite"),
        ({"batch_size": 8, "allow_change": True}, "--batch-size was 7 and is now 8"),
        ({"optimizer": "muon"}, "--optimizer was adamw and is now muon"),
        ({"dropout": 0.1}, "attention_dropout was 0.0 and is now 0.1"),
        ({"steps": 30}, "--steps was 20 and is now 30.*--allow-change"),
        ({"learning_rate": 1e-3}, "--learning-rate was 0.003 and is now 0.001.*--allow-change"),
        ({"steps": 1, "allow_change": True}, "at step 2, and the run would end at step 1"),
    ]:
        with pytest.raises(tk.ToolkitError, match=message):
            train(tmp_path, **changes)
        assert contents(tmp_path) == before, changes


@pytest.mark.parametrize("container", [list, datasets.Dataset.from_list])
def test_data_is_known_by_its_content(tmp_path, container):
    def start(rows):
        return tk.Run(models.shallow(), container(rows), tk.CausalLM(), settings(tmp_path, stop_after=1))

    start(TRAIN).fit()
    rows = copy.deepcopy(TRAIN)
    assert start(rows).steps_done == 1
    rows[17]["input_ids"][1] ^= 1
    with pytest.raises(tk.ToolkitError, match=r"training data .* has changed"):
        start(rows)


def test_an_allowed_change_takes_effect(tmp_path):
    train(tmp_path, steps=4, schedule="constant")
    train(tmp_path, steps=6, schedule="constant", learning_rate=1e-3, allow_change=True)
    assert list(plain.logged(tmp_path, "learning_rate").values()) == [1.5e-3, 3e-3, 3e-3, 3e-3, 1e-3, 1e-3]
    assert train(tmp_path, steps=6, schedule="constant", learning_rate=1e-3)[2]["steps_trained"] == 6


def test_a_free_setting_takes_effect_and_is_told(tmp_path, capsys):
    train(tmp_path, stop_after=2)
    run = tk.Run(models.shallow(), TRAIN, tk.CausalLM(), settings(tmp_path, weight_decay=0.5))
    assert [group["weight_decay"] for group in run.optimizer.param_groups] == [0.5, 0.0]
    assert "--weight-decay was 0.1 and is now 0.5" in capsys.readouterr().err


def micro_batch_size(folder):
    run = tk.Run(models.shallow(), TRAIN, tk.CausalLM(), settings(folder, micro_batch_size=None, stop_after=1))
    run.fit()
    return run.settings.micro_batch_size


def test_an_automatic_micro_batch_size_is_kept_on_resume(tmp_path):
    assert launch(2, micro_batch_size, tmp_path / "a") == [4, 4]
    assert (micro_batch_size(tmp_path / "a"), micro_batch_size(tmp_path / "b")) == (4, 7)


def test_running_a_finished_run_again_changes_nothing(tmp_path):
    _, weights, results = train(tmp_path, steps=6)
    before = contents(tmp_path)
    ids, again, results_again = train(tmp_path, steps=6)
    assert (ids, results_again) == ({}, results)
    plain.assert_identical(again, weights)
    assert contents(tmp_path) == before


def test_a_branch_from_before_the_decay_equals_a_run_that_was_longer_from_the_start(tmp_path):
    options = {"schedule": "wsd", "dropout": 0.2, "keep_last": 1}
    train(tmp_path / "short", steps=10, **options)
    options |= {"steps": 15, "from_checkpoint": tmp_path / "short/checkpoints/step-8"}
    before = contents(tmp_path / "short")
    assert list(train(tmp_path / "branch", stop_after=10, **options)[0]) == [9, 10]
    assert contents(tmp_path / "short") == before
    shutil.rmtree(tmp_path / "short")
    branch = train(tmp_path / "branch", **options)
    plain.assert_identical(branch[1], train(tmp_path / "long", **options | {"from_checkpoint": None})[1])


def test_a_branch_needs_a_checkpoint_of_the_same_model(tmp_path):
    train(tmp_path / "a", stop_after=2)
    with pytest.raises(tk.ToolkitError, match="not a checkpoint"):
        train(tmp_path / "b", from_checkpoint=tmp_path / "a")
    with pytest.raises(tk.ToolkitError, match="holds another model"):
        train(tmp_path / "b", build=models.gpt2, from_checkpoint=tmp_path / "a/checkpoints/step-2")


def test_overwrite_starts_again_and_removes_only_what_the_toolkit_wrote(tmp_path):
    tk.Run(models.shallow(), TRAIN, tk.CausalLM(), settings(tmp_path, steps=8)).fit()
    mine = [tmp_path / "notes.txt", tmp_path / "model/README.md", tmp_path / "checkpoints/keep.txt"]
    for path in mine:
        path.write_text("mine")
    run = tk.Run(models.gpt2(), TRAIN, tk.CausalLM(), settings(tmp_path, steps=2, seed=1, overwrite=True))
    assert not (tmp_path / "model/model.safetensors").exists()
    run.fit()
    assert [path.read_text() for path in mine] == ["mine"] * 3
    mine[2].unlink()
    assert (list(plain.logged(tmp_path)), checkpoints(tmp_path)) == ([1, 2], [2])


@pytest.mark.parametrize("overwrite", [False, True])
def test_someone_elses_folder_is_refused(tmp_path, overwrite):
    models.shallow().save_pretrained(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(tk.ToolkitError, match=r"config\.json that no Run wrote"):
        train(tmp_path, overwrite=overwrite)
    assert contents(tmp_path) == before


def test_a_trained_model_without_checkpoints_is_not_trained_over(tmp_path):
    tk.Run(models.shallow(), TRAIN, tk.CausalLM(), settings(tmp_path, steps=1)).fit()
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(tk.ToolkitError, match="no checkpoint to resume from"):
        train(tmp_path)


def test_scoring_never_writes_over_a_runs_results(tmp_path):
    train(tmp_path, steps=1)
    before = contents(tmp_path)
    scores = tk.score_model(models.shallow(), VALID, tk.CausalLM(), settings(tmp_path, overwrite=True))
    assert json.loads((tmp_path / "eval/results.json").read_text())["eval_loss"] == scores["eval_loss"]
    assert before.items() <= contents(tmp_path).items()


def test_the_advice_after_a_stop_does_not_lead_to_overwriting_the_work(tmp_path, capsys):
    train(tmp_path, overwrite=True, stop_after=1)
    assert "without any --stop-after or --overwrite" in capsys.readouterr().out


@pytest.mark.parametrize("source", [{"model": "model"}, {"tokenizer": "checkpoints/step-1"}])
def test_overwrite_never_deletes_what_the_run_starts_from(tmp_path, source):
    def start(**changes):
        paths = {name: tmp_path / place for name, place in source.items()}
        tk.Run(models.shallow(), TRAIN, tk.CausalLM(), tk.RecipeSettings(output_dir=tmp_path, **paths | changes))

    tk.Run(models.shallow(), TRAIN, tk.CausalLM(), settings(tmp_path, steps=1)).fit()
    before = contents(tmp_path)
    with pytest.raises(tk.ToolkitError, match=f"would delete .* which --{next(iter(source))} needs"):
        start(overwrite=True)
    assert contents(tmp_path) == before


def test_a_branch_resumes_only_from_its_own_source_wherever_that_now_is(tmp_path):
    train(tmp_path / "a", stop_after=2, keep_every=1)
    train(tmp_path / "b", stop_after=3, from_checkpoint=tmp_path / "a/checkpoints/step-1")
    with pytest.raises(tk.ToolkitError, match="did not begin from"):
        train(tmp_path / "b", from_checkpoint=tmp_path / "a/checkpoints/step-2")
    moved = (tmp_path / "a/checkpoints/step-1").rename(tmp_path / "moved")
    assert list(train(tmp_path / "b", stop_after=4, from_checkpoint=moved)[0]) == [4]


@pytest.mark.parametrize(("rows", "batch_size"), [(TRAIN[:20], 7), (TRAIN, 8)])
def test_a_branch_sees_all_of_new_data_once_per_epoch_across_a_resume(tmp_path, rows, batch_size):
    train(tmp_path / "a", stop_after=2)
    seen, branch = [], {"from_checkpoint": tmp_path / "a/checkpoints/step-2", "batch_size": batch_size}
    for stop_after in (3, None):
        chosen = settings(tmp_path / "b", steps=None, epochs=1, stop_after=stop_after, **branch)
        run = tk.Run(models.shallow(), rows, NumberedLM(), chosen)
        for window in run:
            run.step(window)
            seen += [i for batch in window for i in batch["ids"]]
    assert (sorted(seen), run.steps_done) == (sorted(row["id"] for row in rows), 5)


SCHEDULERS = {
    "cosine": lr_scheduler.CosineAnnealingLR,
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps),
    "stairs": lambda optimizer, _: lr_scheduler.StepLR(optimizer, 2),
}


def with_own_optimizer(folder, scheduler=None, decay=0.0, steps=4, **changes):
    model = models.shallow()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=decay)
    own = {"optimizer": optimizer, "scheduler": scheduler and SCHEDULERS[scheduler](optimizer, steps)}
    return tk.Run(model, TRAIN, tk.CausalLM(), settings(folder, steps=steps, **changes), **own).fit()


@pytest.mark.parametrize("scheduler", ["cosine", "one cycle"])
def test_a_scheduler_that_would_keep_its_old_length_is_refused_and_the_way_out_works(tmp_path, scheduler):
    with_own_optimizer(tmp_path, scheduler, stop_after=2)
    with pytest.raises(tk.ToolkitError, match=r"length cannot change.*(T_max|total_steps).*leave out scheduler="):
        with_own_optimizer(tmp_path, scheduler, steps=6, allow_change=True)
    assert with_own_optimizer(tmp_path, steps=6, allow_change=True)["steps_trained"] == 6


def test_a_scheduler_without_a_length_lets_the_run_grow(tmp_path):
    with_own_optimizer(tmp_path, "stairs", stop_after=2)
    assert with_own_optimizer(tmp_path, "stairs", steps=6, allow_change=True)["steps_trained"] == 6


def test_a_resume_takes_the_options_that_the_user_changed_and_keeps_those_that_the_loop_did(tmp_path):
    def start(decay):
        model = models.shallow()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=decay)
        return tk.Run(model, TRAIN, tk.CausalLM(), settings(tmp_path, stop_after=1), optimizer=optimizer)

    run = start(0.0)
    for batch in run:
        run.step(batch)
        run.optimizer.param_groups[0]["eps"] = 1e-3
    (group,) = start(0.5).optimizer.param_groups
    assert (group["weight_decay"], group["eps"]) == (0.5, 1e-3)


def test_a_resume_refuses_other_options_for_a_scheduler(tmp_path):
    with_own_optimizer(tmp_path, "stairs", stop_after=1)
    model = models.shallow()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    with pytest.raises(tk.ToolkitError, match="saved step_size"):
        tk.Run(
            model,
            TRAIN,
            tk.CausalLM(),
            settings(tmp_path, steps=4),
            optimizer=optimizer,
            scheduler=lr_scheduler.StepLR(optimizer, 3),
        )


def test_a_recipes_own_flag_is_noted_when_it_changes_and_a_finished_run_keeps_its_value(tmp_path, capsys):
    @dataclasses.dataclass(kw_only=True)
    class Settings(tk.Settings):
        gamma: float = 1.0

    def fit(**changes):
        chosen = Settings(output_dir=tmp_path, steps=2, batch_size=4, **changes)
        tk.Run(models.shallow(), models.rows(8), tk.CausalLM(), chosen).fit()
        return "".join(capsys.readouterr())

    fit(stop_after=1)
    assert "--gamma was 1.0 and is now 2.0" in fit(gamma=2.0)
    assert "To train anew, add --overwrite" in fit(gamma=3.0)
    assert json.loads((tmp_path / "config.json").read_text())["gamma"] == 2.0
