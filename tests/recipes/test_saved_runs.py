"""A saved run describes itself, and every command loads a model in the same way."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import toolkit as tk
from recipes import finetune, pretrain
from tests.support import plain, tasks
from tests.support.text import prose


def command(module, values, *more):
    """Run a recipe as its command line would."""
    flags = [word for name, value in values.items() for word in (f"--{name}", *map(str, as_list(value)))]
    return module.main(tk.parse_settings(module.Settings, [*flags, *map(str, more)]))


def as_list(value):
    return value if isinstance(value, list) else [] if value is True else [value]


def config(folder):
    return json.loads((folder / "config.json").read_text())


def pretraining(folder, **changes):
    texts = tasks.write_jsonl(folder / "texts.jsonl", [{"text": prose(9, number)} for number in range(40)])
    values = {"model": tasks.save_model("finetune", folder / "base"), "data": texts, "output_dir": folder / "run"}
    return values | {"steps": 2, "batch_size": 4, "max_length": 24, "precision": "fp32"} | changes


def rewrite_weights(folder, change):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file(change(weights), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("name", "lora"),
    [*((name, {"lora_rank": 2}) for name in tasks.EVERY_RECIPE), ("finetune", {}), ("classify", {}), ("embed", {})],
)
def test_a_finished_runs_own_command_scores_and_predicts_with_its_model(tmp_path, name, lora):
    module = tasks.EVERY_RECIPE[name]
    values = tasks.workplace(name, tmp_path) | lora | {"steps": 2, "learning_rate": 3e-2}
    trained = command(module, values)
    scored = command(module, values, "--eval-only")
    # Perplexity is exp(eval_loss), so at 500 it turns the loss's last bit into 2e-4.
    for score in (key for key in trained if key.startswith("eval_") and key != "eval_perplexity"):
        assert scored[score] == pytest.approx(trained[score], abs=1e-4), score
    own = command(module, values, "--predict", values["eval_data"])
    export = {"model": tmp_path / "run/model", "output_dir": tmp_path / "out", "micro_batch_size": 2} | lora
    named = command(module, export, "--predict", values["eval_data"])
    assert Path(own["path"]).read_text() == Path(named["path"]).read_text()
    assert json.loads((tmp_path / "run/results.json").read_text())["step"] == 2


def test_a_command_that_means_a_trained_model_never_uses_its_base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = tasks.workplace("finetune", Path()) | {"steps": 2, "samples": 0, "predict": []}
    tasks.run("finetune", values, stop_after=1)
    values["predict"] = tmp_path / "valid.jsonl"
    with pytest.raises(tk.ToolkitError, match="--from-checkpoint"):
        tasks.run("finetune", values, from_checkpoint="run/checkpoints/step-1", output_dir="out")
    with pytest.raises(tk.ToolkitError, match="has not finished"):
        tasks.run("finetune", values)
    shutil.rmtree("run/checkpoints")  # as it was before its first save
    with pytest.raises(tk.ToolkitError, match="has not finished"):
        tasks.run("finetune", values)
    monkeypatch.chdir("base")
    with pytest.raises(tk.ToolkitError, match="Leave out --model"):
        tasks.run("finetune", values, model="../base", output_dir="../run")


def test_a_runs_config_stands_for_its_trained_model(tmp_path):
    values = tasks.workplace("finetune", tmp_path) | {"steps": 2, "samples": 0}
    trained = tasks.run("finetune", values)
    scoring = {"config": tmp_path / "run/config.json", "output_dir": tmp_path / "out", "eval_only": True}
    assert command(finetune, scoring)["eval_loss"] == pytest.approx(trained["eval_loss"], abs=1e-6)
    other = tasks.write_jsonl(tmp_path / "other.jsonl", tasks.records("finetune", 4, seed=2))
    assert command(finetune, scoring, "--data", other)["eval_examples"] == 4
    assert command(finetune, scoring, "--model", values["model"])["eval_loss"] > trained["eval_loss"]


def test_a_preference_run_is_scored_against_its_base_unless_another_reference_is_given(tmp_path):
    donor = tasks.chat_tokenizer(tasks.TURNS.replace("<turn>", "<role>"))
    donor.add_tokens(["<role>"], special_tokens=True)
    donor.save_pretrained(tmp_path / "donor")
    values = tasks.workplace("preference", tmp_path) | {"steps": 2, "beta": 0.5, "chat_template": tmp_path / "donor"}
    trained = pytest.approx(tasks.run("preference", values)["eval_loss"], abs=1e-5)
    assert tasks.run("preference", values, eval_only=True)["eval_loss"] == trained
    export = {"model": tmp_path / "run/model", "eval_data": values["eval_data"], "output_dir": tmp_path / "out"}
    assert tasks.run("preference", export, eval_only=True, reference_model=values["model"])["eval_loss"] == trained
    against_itself = tasks.run("preference", values, eval_only=True, reference_model=export["model"])
    assert against_itself["eval_loss"] == pytest.approx(math.log(2), abs=1e-4)


def test_an_export_ignores_the_columns_that_its_run_ignored(tmp_path):
    rows = [
        {"text": prose(3, -at), "review": row["text"], "label": row["label"]}
        for at, row in enumerate(tasks.records("classify", 9), 1)
    ]
    values = tasks.workplace("classify", tmp_path) | {"steps": 2, "data": rows, "allow_overlap": True}
    values["eval_data"] = tasks.write_jsonl(tmp_path / "valid.jsonl", rows)
    trained = tasks.run("classify", values, ignore_columns=["text"])
    export = {"model": tmp_path / "run/model", "output_dir": tmp_path / "out"}
    scored = tasks.run("classify", export, eval_only=True, data=values["eval_data"])
    assert scored["eval_loss"] == pytest.approx(trained["eval_loss"], abs=1e-5)
    predicted = tasks.read_jsonl(Path(tasks.run("classify", export, predict=values["eval_data"])["path"]))
    for line, row, own in zip(predicted, rows, tasks.read_jsonl(tmp_path / "run/predictions.jsonl"), strict=True):
        assert row.items() <= line.items()
        assert line["probabilities"][own["prediction"]] == pytest.approx(own["probability"], abs=1e-5)


def test_training_keeps_the_scores_of_an_earlier_baseline(tmp_path):
    values = tasks.workplace("classify", tmp_path) | {"steps": 2}
    baseline = tasks.run("classify", values, eval_only=True)
    tasks.run("classify", values)
    assert json.loads((tmp_path / "run/valid-results.json").read_text())["eval_loss"] == baseline["eval_loss"]


def test_a_base_without_a_head_does_not_predict(tmp_path):
    values = tasks.workplace("classify", tmp_path)
    with pytest.raises(tk.ToolkitError, match="train"):
        tasks.run("classify", values, predict=values["eval_data"])


@pytest.mark.parametrize("as_chat", [True, False])
def test_a_moved_export_is_scored_as_it_was_trained_unless_a_flag_says_otherwise(tmp_path, as_chat):
    rows = [{"prompt": prose(2, number), "completion": prose(6, -number)} for number in range(1, 13)]
    values = tasks.workplace("finetune", tmp_path) | {"steps": 2, "samples": 0, "max_length": 48}
    values |= {"data": rows[:8], "eval_data": tasks.write_jsonl(tmp_path / "valid.jsonl", rows[8:])}
    trained = tasks.run("finetune", values, as_chat=as_chat)
    export = shutil.move(tmp_path / "run/model", tmp_path / "moved")
    scoring = {"model": export, "eval_data": values["eval_data"], "output_dir": tmp_path / "out", "samples": 0}
    assert command(finetune, scoring, "--eval-only")["eval_loss"] == pytest.approx(trained["eval_loss"], abs=1e-6)
    other = command(finetune, scoring, "--eval-only", "--no-as-chat" if as_chat else "--as-chat")
    assert other["eval_loss"] != pytest.approx(trained["eval_loss"], abs=1e-3)


def test_a_resume_takes_what_it_is_not_given_from_the_run(tmp_path):
    values = tasks.workplace("classify", tmp_path) | {"max_grad_norm": 0.01, "weight_decay": 0.5, "keep_last": 3}
    tasks.run("classify", values | {"output_dir": tmp_path / "unbroken"})
    tasks.run("classify", values, stop_after=3)
    tasks.run("classify", {"output_dir": tmp_path / "run"})
    plain.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_flag_wins_over_the_run_even_if_it_equals_the_default(tmp_path):
    module = tasks.RECIPES["classify"]
    values = tasks.workplace("classify", tmp_path) | {"max_grad_norm": 0.01, "keep_last": 3, "keep_every": 2}
    command(module, values, "--stop-after", 1)
    again = {"output_dir": tmp_path / "run", "max_grad_norm": 1.0, "keep_last": 2, "keep_every": "none"}
    command(module, again, "--stop-after", 2)
    assert [config(tmp_path / "run")[name] for name in ("max_grad_norm", "keep_last", "keep_every")] == [1, 2, None]


def test_a_branch_takes_its_settings_from_its_source(tmp_path):
    values = tasks.workplace("classify", tmp_path) | {"max_grad_norm": 0.01, "keep_every": 3}
    tasks.run("classify", values)
    source = tmp_path / "run/checkpoints/step-3"
    tasks.run("classify", {"output_dir": tmp_path / "branch", "from_checkpoint": source, "micro_batch_size": 2})
    assert plain.logged(tmp_path / "branch")[6] == plain.logged(tmp_path / "run")[6]


def test_a_finished_runs_config_describes_the_training_that_happened(tmp_path):
    values = tasks.workplace("classify", tmp_path)
    tasks.run("classify", values)
    before = config(tmp_path / "run")
    for change in ({"max_grad_norm": 0.1}, {"learning_rate": 1.0, "allow_change": True}):
        with pytest.raises(tk.ToolkitError, match="has finished"):
            tasks.run("classify", values | change)
    tasks.run("classify", values, micro_batch_size=1, precision="bf16", log_every=7)
    assert config(tmp_path / "run") == before


def test_pretraining_keeps_or_drops_trained_weights_only_when_told_to(tmp_path):
    values = pretraining(tmp_path, learning_rate=0)
    with pytest.raises(tk.ToolkitError, match=r"--pretrained.*--no-pretrained"):
        command(pretrain, values)
    base = plain.weights(tasks.decoder())
    for flag, is_kept in (("--pretrained", True), ("--no-pretrained", False)):
        command(pretrain, values, flag, "--overwrite")
        exported = tasks.load("finetune", tmp_path / "run/model").lm_head.weight
        assert torch.equal(exported, base["lm_head.weight"]) == is_kept


@pytest.mark.parametrize("objective", ["causal", "mlm"])
def test_a_pretrained_export_scores_as_it_did_in_its_run(tmp_path, objective):
    values = pretraining(tmp_path, model="tiny", vocab_size=300, objective=objective, mask_probability=0.4)
    trained = command(pretrain, values)
    assert command(pretrain, values, "--eval-only")["eval_loss"] == pytest.approx(trained["eval_loss"], abs=1e-5)
    valid = tasks.write_jsonl(tmp_path / "valid.jsonl", [{"text": prose(30, "other")}])
    in_run = command(pretrain, {"output_dir": tmp_path / "run", "eval_data": valid}, "--eval-only")
    export = shutil.move(tmp_path / "run/model", tmp_path / "moved")
    moved = command(pretrain, {"model": export, "eval_data": valid, "output_dir": tmp_path / "out"}, "--eval-only")
    assert moved["eval_loss"] == pytest.approx(in_run["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_weights_saved_from_a_wrapper_load_and_are_exported_under_plain_names(tmp_path, prefix):
    values = pretraining(tmp_path, learning_rate=0)
    before = safetensors.torch.load_file(tmp_path / "base/model.safetensors")
    before = {name: weight.clone() for name, weight in before.items()}
    rewrite_weights(tmp_path / "base", lambda weights: {prefix + name: weight for name, weight in weights.items()})
    command(pretrain, values, "--pretrained")
    plain.assert_identical(safetensors.torch.load_file(tmp_path / "run/model/model.safetensors"), before)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("finetune", lambda weights: {f"net.{name}": weight for name, weight in weights.items()}),
        ("finetune", lambda weights: {name: weight for name, weight in weights.items() if "lm_head" not in name}),
        ("finetune", lambda weights: weights | {"model.norm.weight": torch.ones(3)}),
        ("classify", lambda weights: {name: weight for name, weight in weights.items() if "layer.1" not in name}),
    ],
)
def test_missing_weights_outside_a_new_head_are_refused(tmp_path, name, change):
    values = tasks.workplace(name, tmp_path)
    rewrite_weights(tmp_path / "base", change)
    with pytest.raises(tk.ToolkitError, match="lacks"):
        tasks.run(name, values)


def test_an_adapter_with_missing_weights_is_refused(tmp_path):
    values = tasks.workplace("finetune", tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_model.safetensors"
    weights = safetensors.torch.load_file(path)
    safetensors.torch.save_file({name.replace("layers", "blocks"): w.clone() for name, w in weights.items()}, path)
    with pytest.raises(tk.ToolkitError, match="missing"):
        tasks.run("finetune", values, model=tmp_path / "adapter")


@pytest.mark.parametrize(
    ("tied", "more"), [(True, {}), (True, {"add_tokens": ["<new>"]}), (False, {"add_tokens": ["<new>"]})]
)
def test_lora_can_adapt_the_embeddings(tmp_path, tied, more):
    values = tasks.workplace("finetune", tmp_path) | {"samples": 0} | more
    tasks.save_model("finetune", tmp_path / "base", tasks.decoder(tie_word_embeddings=tied))
    trained = tasks.run("finetune", values, lora_rank=4, lora_targets=["embed_tokens"])
    scoring = {"model": tmp_path / "run/model", "eval_data": values["eval_data"], "output_dir": tmp_path / "out"}
    scored = tasks.run("finetune", scoring, eval_only=True, samples=0)
    assert scored["eval_loss"] == pytest.approx(trained["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "merge_adapter": True}])
def test_a_multimodal_model_tuned_on_text_keeps_its_vision_tower(tmp_path, lora):
    text = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8} | tasks.IDS
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    base = transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    )
    values = tasks.workplace("finetune", tmp_path) | {"steps": 2} | lora
    tasks.save_model("finetune", tmp_path / "base", base)
    tasks.run("finetune", values)
    exported = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "run/model")
    plain.assert_identical(exported.model.visual.state_dict(), base.model.visual.state_dict())
    assert not torch.equal(tasks.logits("finetune", exported), tasks.logits("finetune", base))


@pytest.mark.parametrize(("factor", "cause"), [(0.0, "gradient of zero"), (float("nan"), "non-finite")])
def test_a_run_that_never_updates_a_weight_is_an_error(tmp_path, factor, cause):
    settings = tk.Settings(output_dir=tmp_path, steps=3, batch_size=2)
    for _ in range(2):  # running it again does not make it a success
        run = tk.Run(torch.nn.Linear(1, 1), list(torch.ones(4, 1)), lambda model, x: model(x)[:, 0] * factor, settings)
        with pytest.raises(tk.ToolkitError, match=f"None of the 3 steps.*{cause}"):
            run.fit()
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("name", ["output_dir", "cache_dir", "from_checkpoint"])
def test_a_url_is_refused_as_a_folder(name):
    with pytest.raises(tk.ToolkitError, match="is a URL"):
        tk.RecipeSettings(**{name: "s3://bucket/run"})


def test_an_export_from_before_more_training_does_not_predict(tmp_path, monkeypatch):
    values = tasks.workplace("classify", tmp_path) | {"steps": 2}
    tasks.run("classify", values)
    monkeypatch.setattr(tk.Run, "export", lambda *_, **__: None)  # as if it were killed there
    tasks.run("classify", values, steps=3, allow_change=True)
    with pytest.raises(tk.ToolkitError, match="has not finished"):
        tasks.run("classify", values, steps=3, predict=[{"text": "ka"}])


def test_a_runs_own_overwrite_deletes_no_earlier_predictions(tmp_path):
    values = tasks.workplace("classify", tmp_path) | {"steps": 2, "overwrite": True}
    tasks.run("classify", values)
    for month in ("may", "june"):
        tasks.run("classify", values, predict=tasks.write_jsonl(tmp_path / f"{month}.jsonl", [{"text": month}]))
    assert tasks.read_jsonl(tmp_path / "run/predict/may-predictions.jsonl")[0]["text"] == "may"


def test_an_export_keeps_how_its_data_was_read_and_a_run_keeps_its_reward(tmp_path):
    values = tasks.workplace("grpo", tmp_path) | {"steps": 2, "last_reply": "drop", "beta": 0.1}
    tasks.run("grpo", values)
    scoring = tasks.grpo.Settings(model=tmp_path / "run/model", eval_only=True, output_dir=tmp_path / "scored")
    assert tk.complete_settings(scoring).last_reply == "drop"
    with pytest.raises(tk.ToolkitError, match="--reference-model was"):
        tasks.run("grpo", values, reference_model=tmp_path / "run/model")
