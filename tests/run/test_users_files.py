"""The toolkit removes only files that it wrote, in the folder that was meant, and never an input of the run."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
import transformers

import toolkit as tk
from recipes import pretrain
from tests.support import models, runs, tasks
from tests.support.processes import outcomes
from tests.support.text import prose


def new_run(folder, model=None, **changes):
    settings = runs.settings(folder, **{"steps": 4, "save_every": 1} | changes)
    return tk.Run(model or models.shallow(), runs.TRAIN, tk.CausalLM(), settings)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_copied_runs_config_never_means_the_original(tmp_path):
    new_run(tmp_path / "a").fit()
    shutil.copytree(tmp_path / "a", tmp_path / "c")
    config = ["--config", str(tmp_path / "c/config.json")]
    assert tk.parse_settings(tk.Settings, config).output_dir == str(tmp_path / "c")
    with pytest.raises(tk.ToolkitError, match="Choose one with --output-dir"):
        tk.parse_settings(tk.Settings, [*config, "--overwrite"])
    assert tk.parse_settings(tk.Settings, [*config, "--overwrite", "--output-dir", "d"]).output_dir == "d"
    assert tk.parse_settings(tk.Settings, ["--config", str(tmp_path / "a/config.json"), "--overwrite"]).overwrite


def test_a_resume_keeps_the_checkpoints_that_an_unbroken_run_would(tmp_path):
    new_run(tmp_path, steps=16, keep_every=4, keep_last=5, stop_after=9).fit()
    new_run(tmp_path, steps=16).fit()
    assert runs.checkpoints(tmp_path) == [4, 8, 12, 13, 14, 15, 16]


def test_another_interval_spares_what_the_first_one_kept(tmp_path):
    new_run(tmp_path, steps=10, keep_every=2, keep_last=1, stop_after=4).fit()
    new_run(tmp_path, steps=10, keep_every=5, keep_last=1).fit()
    assert runs.checkpoints(tmp_path) == [2, 4, 5, 10]


def test_overwriting_is_refused_where_it_would_delete_an_input(tmp_path):
    values = tasks.workplace("finetune", tmp_path) | {"steps": 1, "samples": 0}
    run = tmp_path / "run"
    tasks.run("finetune", values)
    tasks.run("finetune", values, model=run / "model", lora_rank=2, output_dir=tmp_path / "lora")
    shutil.copy(values["data"], run / "checkpoints/step-1/mine.jsonl")
    shutil.copy(values["data"], run / "beside.jsonl")
    shutil.copy(values["eval_data"], run / "predictions.jsonl")  # in a form that the recipe reads
    before = contents(run)
    for changes in (
        {"model": tmp_path / "lora/model"},
        {"data": run / "checkpoints/step-1/mine.jsonl"},
        {"data": run / "checkpoints/*/mine.jsonl"},
        {"tokenizer": run / "checkpoints/step-1/tokenizer"},
        {"eval_data": run / "predictions.jsonl"},
    ):
        with pytest.raises(tk.ToolkitError, match="would delete"):
            tasks.run("finetune", values, overwrite=True, **changes)
    with pytest.raises(tk.ToolkitError, match="which --eval-data needs"):
        tasks.run("finetune", values, eval_data=run / "predictions.jsonl")
    with pytest.raises(tk.ToolkitError, match="which --model needs"):
        new_run(run, transformers.AutoModelForCausalLM.from_pretrained(run / "model"), overwrite=True)
    assert contents(run) == before
    tasks.run("finetune", values, overwrite=True, data=run / "beside.jsonl")
    assert (run / "beside.jsonl").exists()


def test_repeating_a_finished_command_leaves_the_export_as_the_user_made_it(tmp_path):
    model = tmp_path / "model"
    new_run(tmp_path).fit()
    (model / ".git/refs/tags").mkdir(parents=True)
    (model / "link").symlink_to("config.json")
    (model / "config.json").write_text(edited := (model / "config.json").read_text() + " ")
    (model / "generation_config.json").unlink()
    inode = (model / "model.safetensors").stat().st_ino

    new_run(tmp_path).fit()
    assert (model / "config.json").read_text() == edited
    assert (model / "model.safetensors").stat().st_ino == inode
    assert (model / "generation_config.json").exists()

    longer = new_run(tmp_path, steps=5, allow_change=True)
    longer.fit()
    assert (model / "edited-config.json").read_text() == edited
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    assert torch.equal(loaded.lm_head.weight, longer.model.lm_head.weight)

    shutil.copy(model / "model.safetensors", model / "backup.safetensors")
    new_run(tmp_path, overwrite=True)
    assert sorted(os.listdir(model)) == [".git", "backup.safetensors", "edited-config.json", "link"]
    assert (model / ".git/refs/tags").is_dir()
    assert (model / "link").is_symlink()


@pytest.mark.parametrize("changes", [{"overwrite": True}, {"steps": 5, "allow_change": True}])
@pytest.mark.parametrize("has_digests", [True, False])
def test_edited_outputs_outlive_more_training_and_no_others_do(has_digests, changes, tmp_path):
    new_run(tmp_path).fit()
    if not has_digests:  # the marker of release bfa5a4a
        (tmp_path / ".toolkit-run.json").write_text(json.dumps({"exported": os.listdir(tmp_path / "model")}))
    edited = [tmp_path / name for name in ("model/config.json", "results.json", "report.html")]
    for path in edited:
        path.write_text(path.read_text() + " ")
        os.utime(path, (path.stat().st_mtime + 60,) * 2)
    texts = {path.with_name(f"edited-{path.name}"): path.read_text() for path in edited}
    new_run(tmp_path, **changes).fit()
    assert {path: path.read_text() for path in tmp_path.rglob("edited-*")} == texts


def test_scoring_another_file_keeps_the_earlier_scores(tmp_path):
    values = tasks.workplace("classify", tmp_path) | {"eval_only": True}
    first = tasks.run("classify", values)
    tasks.run("classify", values, eval_data=values["data"], data=[])
    assert json.loads((tmp_path / "run/valid-results.json").read_text())["eval_loss"] == first["eval_loss"]
    assert len(tasks.read_jsonl(tmp_path / "run/valid-predictions.jsonl")) == 7
    assert len(tasks.read_jsonl(tmp_path / "run/predictions.jsonl")) == 17


def test_merging_keeps_the_adapter_and_can_keep_the_bases_dtype(tmp_path):
    values = tasks.workplace("finetune", tmp_path) | {"steps": 2, "samples": 0, "lora_rank": 2}
    tasks.save_model("finetune", tmp_path / "base", tasks.decoder(eos_token_id=[tasks.EOS, 261]).bfloat16())
    run = tmp_path / "run"
    tasks.run("finetune", values)
    adapter = (run / "model/adapter_model.safetensors").read_bytes()
    tasks.run("finetune", values, merge_adapter=True, merge_dtype="base")
    assert (run / "adapter/adapter_model.safetensors").read_bytes() == adapter
    assert not any((run / "model").glob("adapter*"))
    merged = safetensors.torch.load_file(run / "model/model.safetensors")
    assert {weight.dtype for weight in merged.values()} == {torch.bfloat16}
    tasks.run("finetune", values, merge_adapter=False)
    assert (run / "model/adapter_model.safetensors").read_bytes() == adapter
    assert safetensors.torch.load_file(run / "merged/model.safetensors").keys() == merged.keys()


def test_what_a_user_puts_in_a_checkpoint_outlives_saving_pruning_and_overwriting(tmp_path):
    run = new_run(tmp_path, steps=6, keep_last=1, background_saves=False)
    step = tmp_path / "checkpoints/step-2"
    for batch in run:
        run.step(batch)
        run.save()
        if run.steps_done == 2:
            (step / "nested/empty").mkdir(parents=True)
            (step / "notes.txt").write_text("mine")
            run.save()
    assert runs.checkpoints(tmp_path) == [2, 6]
    assert (step / "notes.txt").read_text() == "mine"
    new_run(tmp_path, overwrite=True).fit()
    old = tmp_path / "checkpoints/old-step-2"
    assert ((old / "notes.txt").read_text(), (old / "nested/empty").is_dir()) == ("mine", True)


def test_a_run_goes_on_where_its_export_and_a_checkpoint_are_links(tmp_path):
    run = tmp_path / "run"
    new_run(run).fit()
    for name in ("model", "checkpoints/step-4"):
        (run / name).rename(tmp_path / os.path.basename(name))
        (run / name).symlink_to(tmp_path / os.path.basename(name))
    checkpoint = contents(tmp_path / "step-4")
    for steps in (4, 8, 9):
        longer = new_run(run, steps=steps, allow_change=True)
        longer.fit()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert torch.equal(loaded.lm_head.weight, longer.model.lm_head.weight)
    new_run(run, overwrite=True).fit()
    assert (run / "model").is_symlink()
    assert contents(tmp_path / "step-4") == checkpoint


def test_a_run_whose_folder_and_cache_lie_in_its_data_resumes(tmp_path, capsys):
    for number in range(30):
        (tmp_path / f"{number}.txt").write_text(prose(40, number))
    values = {"data": tmp_path, "output_dir": tmp_path / "run", "cache_dir": tmp_path / "cache", "precision": "fp32"}
    values |= {"steps": 2, "max_length": 16, "vocab_size": 300}
    pretrain.main(pretrain.Settings(**values, stop_after=1))
    assert pretrain.main(pretrain.Settings(**values))["step"] == 2
    assert "Resuming" in capsys.readouterr().out


def test_a_job_that_was_overtaken_changes_nothing(tmp_path):
    class Overtaken(tk.CausalLM):
        def check(self, model, data):  # between its first look at the folder and its first write
            new_run(tmp_path / "run", seed=1).fit()
            before.update(contents(tmp_path / "run"))

    before = {}
    with pytest.raises(tk.ToolkitError, match="Another job has used"):
        tk.Run(models.shallow(), runs.TRAIN, Overtaken(), runs.settings(tmp_path / "run"))
    assert contents(tmp_path / "run") == before

    waiting = new_run(tmp_path / "other")
    new_run(tmp_path / "other").fit()
    with pytest.raises(tk.ToolkitError, match="Another job has used"):
        waiting.fit()
    assert (tmp_path / "other/results.json").exists()


def as_a_job_of_its_own(folder):
    rank = int(os.environ["RANK"])
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    new_run(folder, seed=rank, steps=2 + rank).fit()
    return rank


@pytest.mark.slow
def test_of_jobs_started_together_one_has_the_folder(tmp_path):
    for attempt in range(3):
        folder = tmp_path / str(attempt)
        results = outcomes(2, as_a_job_of_its_own, folder)
        (winner,) = (result for result in results if isinstance(result, int))
        assert results[1 - winner].kind == "ToolkitError"
        assert json.loads((folder / "config.json").read_text())["seed"] == winner
        assert json.loads((folder / "results.json").read_text())["step"] == len(tk.history(folder)) == 2 + winner


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}, {"lora_rank": 2, "merge_adapter": True}])
def test_a_generation_config_that_transformers_will_not_save_is_exported_as_it_came(tmp_path, lora):
    values = tasks.workplace("finetune", tmp_path) | {"steps": 1, "samples": 0}
    odd = {"pad_token_id": -1, "top_h": 0.4, "temperature": 0.6}
    (tmp_path / "base/generation_config.json").write_text(json.dumps(odd))
    tasks.run("finetune", values, **lora)
    assert json.loads((tmp_path / "run/model/generation_config.json").read_text()).items() >= odd.items()
