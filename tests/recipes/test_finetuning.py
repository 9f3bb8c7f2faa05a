"""What all the fine-tuning recipes promise."""

import json
import os
import shutil

import pandas as pd
import peft
import pytest
import safetensors.torch
import torch
import transformers

import toolkit as tk
from tests.support import plain, tasks
from tests.support.processes import ROOT, accelerate_launch, launch
from tests.support.tasks import load, logits
from toolkit.checkpoint.state import describe_tensors

every_recipe = pytest.mark.parametrize("name", tasks.RECIPES)


def scores(results):
    return {key: value for key, value in results.items() if key.startswith("eval_")}


def run_all(name, values, legs):
    return [tasks.run(name, values, **leg) for leg in legs]


@pytest.mark.parametrize(
    ("name", "lora_rank"), [*((name, None) for name in tasks.RECIPES), ("finetune", 2), ("classify", 2)]
)
def test_a_resumed_run_is_bit_identical(name, lora_rank, tmp_path):
    values = tasks.workplace(name, tmp_path) | {"lora_rank": lora_rank, "dropout": 0.2}
    before = (tmp_path / "base/model.safetensors").read_bytes()
    expected = tasks.run(name, values, output_dir=tmp_path / "unbroken")
    assert tasks.run(name, values, stop_after=3) == {}
    assert tasks.run(name, values, cache_dir=tmp_path / "another cache") == expected
    assert plain.logged(tmp_path / "run") == plain.logged(tmp_path / "unbroken")
    (weights,) = (tmp_path / "run/model").glob("*.safetensors")
    for file in (f"model/{weights.name}", "predictions.jsonl"):
        assert (tmp_path / "run" / file).read_bytes() == (tmp_path / "unbroken" / file).read_bytes()
    assert (tmp_path / "base/model.safetensors").read_bytes() == before


@pytest.mark.slow
@every_recipe
def test_process_count_and_micro_batch_size_do_not_change_the_run(name, tmp_path):
    """With the same micro-batch size, dropout is the same too."""
    values = tasks.workplace(name, tmp_path)
    legs = {"dropout": {"dropout": 0.2, "lora_rank": 2}, "cut": {"dropout": 0, "micro_batch_size": 5}}
    expected = run_all(name, values, [leg | {"output_dir": tmp_path / f"one-{n}"} for n, leg in legs.items()])
    legs["cut"]["micro_batch_size"] = 1
    dropout, cut = (
        leg | {"output_dir": tmp_path / f"many-{n}", "cache_dir": tmp_path / "c"} for n, leg in legs.items()
    )
    on_two = launch(2, run_all, name, values, [dropout | {"stop_after": 3}, cut])
    on_three = launch(3, tasks.run, name, values, **dropout)
    for ranks, wanted in zip((on_three, [results[1] for results in on_two]), expected, strict=True):
        for found in ranks:
            assert scores(found) == pytest.approx(scores(wanted), rel=1e-5, abs=1e-5)
    for leg in legs:
        one, many = tmp_path / f"one-{leg}", tmp_path / f"many-{leg}"
        assert plain.logged(many) == pytest.approx(plain.logged(one), abs=1e-5)
        lines = [tasks.read_jsonl(folder / "predictions.jsonl") for folder in (one, many)]
        assert [line["index"] for line in lines[1]] == list(range(7))
        assert [line.get("prediction") for line in lines[1]] == [line.get("prediction") for line in lines[0]]


@pytest.mark.slow
@every_recipe
def test_sharding_changes_neither_the_run_nor_its_export(name, tmp_path):
    """Whole, as an adapter with a new token, and merged. Each run is resumed from an unsharded step."""
    values = tasks.workplace(name, tmp_path) | {"dropout": 0.2, "steps": 4}
    adapter = {"lora_rank": 2, "add_tokens": ["ka"]}
    legs = {"whole": {}, "merged": adapter}
    if name in ("finetune", "classify"):  # One has new token rows beside its adapter, and the other a new head.
        legs["adapter"] = adapter | {"adapter_only": True}
    expected = run_all(name, values, [leg | {"output_dir": tmp_path / f"one-{n}"} for n, leg in legs.items()])
    split = [leg | {"output_dir": tmp_path / f"split-{n}"} for n, leg in legs.items()]
    run_all(name, values, [leg | {"stop_after": 1} for leg in split[1:]])
    found = launch(3 if name == "classify" else 2, run_all, name, values | {"shard": True}, split)[0]
    for leg, results, wanted in zip(legs, found, expected, strict=True):
        assert scores(results) == pytest.approx(scores(wanted), rel=1e-5, abs=1e-5)
        one, many = tmp_path / f"one-{leg}", tmp_path / f"split-{leg}"
        assert plain.logged(many) == pytest.approx(plain.logged(one), abs=1e-5)
        assert sorted(os.listdir(many / "model")) == sorted(os.listdir(one / "model"))
        exports = [logits(name, load(name, folder / "model")) for folder in (many, one)]
        torch.testing.assert_close(*exports, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["classify", "preference"])
def test_weighted_sources_are_trained_on_and_scored_apart(name, tmp_path, capsys):
    values, rows = tasks.workplace(name, tmp_path), tasks.records(name, 40)
    values |= {"data": [rows[:30], rows[30:]], "eval_data": [], "weights": [1, 3]}
    tasks.run(name, values, preview=True)
    assert "Training set_2: " in capsys.readouterr().out
    results = tasks.run(name, values)
    assert results["eval_examples"] == results["eval_set_1_examples"] + results["eval_set_2_examples"]
    assert "set_2: 75.0% of the examples" in capsys.readouterr().out
    assert list(plain.logged(tmp_path / "run", "loss_set_2")) == list(range(1, 7))


@pytest.mark.slow
@every_recipe
def test_an_adapter_its_merge_and_the_trained_model_agree(name, tmp_path):
    """With a new token, and a head whose first layer is new too."""
    values = tasks.workplace(name, tmp_path) | {"lora_rank": 2, "add_tokens": ["ka"], "steps": 3}
    trained = tasks.run(name, values, adapter_only=True)
    adapter = shutil.copytree(tmp_path / "run/model", tmp_path / "adapter")
    assert tasks.run(name, values, adapter_only=False) == trained
    merged = tmp_path / "run/model"
    assert not (merged / "adapter_config.json").exists()
    ids = transformers.AutoTokenizer.from_pretrained(adapter).encode("ka ka lo")
    assert ids.count(262) == 2
    torch.testing.assert_close(logits(name, load(name, adapter), ids), logits(name, load(name, merged), ids))

    rescoring = values | {"lora_rank": None, "eval_only": True, "output_dir": tmp_path / "scored"}
    if name == "preference":  # the reference has the new token's first embedding
        rescoring["reference_model"] = tmp_path / "base"
    for folder in (adapter, merged):
        assert scores(tasks.run(name, rescoring, model=folder)) == pytest.approx(scores(trained), rel=1e-5, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["finetune", "classify"])
def test_an_adapters_checkpoint_holds_only_what_trains(name, tmp_path):
    tasks.run(name, tasks.workplace(name, tmp_path), lora_rank=2)
    stored = describe_tensors(tmp_path / "run/checkpoints/step-6")
    weights = {key.removeprefix("model/") for key in stored if key.startswith("model/")}
    with_moments = {key.split("/")[2] for key in stored if key.endswith("/exp_avg")}
    assert weights == with_moments
    beside = "trainable_tokens_delta" if name == "finetune" else "classifier.modules_to_save"  # the rows of <end>
    assert all("lora_" in key or beside in key for key in weights)


def test_an_adapter_does_not_resume_on_other_frozen_weights(tmp_path):
    values = tasks.workplace("finetune", tmp_path) | {"lora_rank": 2}
    tasks.run("finetune", values, stop_after=2)
    other = tasks.decoder()
    other.lm_head.weight.data *= 2
    other.save_pretrained(tmp_path / "base")
    with pytest.raises(tk.ToolkitError, match="other frozen weights"):
        tasks.run("finetune", values, allow_change=True)


@pytest.mark.parametrize("name", ["finetune", "classify"])
def test_frozen_weights_stay_in_bf16_while_those_that_train_are_fp32(name, tmp_path, monkeypatch):
    values = tasks.workplace(name, tmp_path) | {"lora_rank": 2, "precision": "bf16", "add_tokens": ["ka"]}
    tasks.save_model(name, tmp_path / "base", (tasks.decoder() if name == "finetune" else tasks.encoder()).bfloat16())
    loaded, original = [], tk.Pretrained.load
    monkeypatch.setattr(
        tk.Pretrained, "load", lambda *args, **more: loaded.append(original(*args, **more)) or loaded[-1]
    )
    tasks.run(name, values, steps=2, stop_after=1)
    tasks.run(name, values, steps=2, merge_adapter=True)
    kinds = {(weight.requires_grad, weight.dtype) for weight in loaded[-1].parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    merged = safetensors.torch.load_file(tmp_path / "run/model/model.safetensors")
    assert {weight.dtype for weight in merged.values()} == {torch.float32}


def test_a_model_that_the_user_has_wrapped_is_taken_as_it_is(tmp_path):
    values = tasks.workplace("finetune", tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(values.pop("model"))
    model = peft.get_peft_model(base, peft.IA3Config(task_type="CAUSAL_LM"))
    before = {key: weight.clone() for key, weight in model.named_parameters()}
    values["data"] = pd.DataFrame(tasks.records("finetune", 17))
    tasks.finetune.main(tasks.finetune.Settings(**values), model)
    changed = {key for key, weight in model.named_parameters() if not torch.equal(weight, before[key])}
    assert changed == {key for key in before if "ia3" in key}
    torch.testing.assert_close(logits("finetune", load("finetune", tmp_path / "run/model")), logits("finetune", model))
    with pytest.raises(tk.ToolkitError, match="has an adapter already"):
        tasks.finetune.main(tasks.finetune.Settings(**values | {"lora_rank": 4}), model)
    with pytest.raises(tk.ToolkitError, match="without peft's wrapper"):
        tasks.finetune.main(tasks.finetune.Settings(**values), base)


def test_an_exported_adapter_is_the_start_and_the_reference_of_preference_tuning(tmp_path):
    tasks.run("finetune", tasks.workplace("finetune", tmp_path), lora_rank=2, output_dir=tmp_path / "first")
    values = tasks.workplace("preference", tmp_path) | {"model": tmp_path / "first/adapter", "learning_rate": 0}
    for lora_rank in (None, 2):
        folder = tmp_path / f"then-{lora_rank}"
        results = tasks.run("preference", values, steps=1, lora_rank=lora_rank, output_dir=folder)
        assert results["eval_reward_margin"] == pytest.approx(0, abs=1e-5)
        assert (folder / "adapter").exists() == bool(lora_rank)
        first, then = (logits("finetune", load("finetune", path / "model")) for path in (tmp_path / "first", folder))
        torch.testing.assert_close(then, first)


@every_recipe
def test_preview_shows_examples_and_needs_no_weights(name, tmp_path, capsys):
    values = tasks.workplace(name, tmp_path)
    (tmp_path / "base/model.safetensors").unlink()
    assert tasks.run(name, values, preview=True) == {}
    shown = capsys.readouterr().out
    assert shown.count("\nRecord ") == 3
    assert shown.count("⟧") >= 6
    assert "Training: 17 examples" in shown
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("finetune", {"lora_rank": 2, "lora_targets": ["q_proj", "v_prj"]}, "no layer 'v_prj'. It has down_proj"),
        ("finetune", {"lora_alpha": 4}, "--lora-alpha does nothing without --lora-rank"),
        ("finetune", {"merge_adapter": True}, "no adapter to merge"),
        ("finetune", {"data": [], "eval_data": []}, "There is no data"),
        ("finetune", {"chat_template": "missing.jinja"}, "no such file or folder"),
        ("classify", {"max_length": 513}, "more than the model's 512 positions"),
        ("classify", {"metric": ["no/such_metric"]}, "Could not load --metric no/such_metric"),
        ("seq2seq", {"source_language": "en"}, "no language codes"),
        ("preference", {"eval_only": True}, "--reference-model"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(name, changes, message, tmp_path):
    with pytest.raises(tk.ToolkitError, match=message):
        tasks.run(name, tasks.workplace(name, tmp_path), **changes)
    assert not (tmp_path / "run").exists()


def test_a_limited_final_evaluation_has_the_full_ones_lines_for_the_examples_that_it_takes(tmp_path):
    values = tasks.workplace("tag", tmp_path) | {"steps": 1}
    assert tasks.run("tag", values, final_eval_limit=3)["eval_examples"] == 3
    few = tasks.read_jsonl(tmp_path / "run/predictions.jsonl")
    assert tasks.run("tag", values)["eval_examples"] == 7
    assert few == tasks.read_jsonl(tmp_path / "run/predictions.jsonl")[:5:2]


def test_a_model_of_the_wrong_kind_is_refused(tmp_path):
    values = tasks.workplace("seq2seq", tmp_path) | {"model": tasks.save_model("tag", tmp_path / "encoder")}
    with pytest.raises(tk.ToolkitError, match="is a distilbert, which has no seq2seq head"):
        tasks.run("seq2seq", values)


@pytest.mark.slow
def test_a_copy_runs_on_two_processes_from_a_config_and_says_everything_once(tmp_path):
    values = tasks.workplace("classify", tmp_path) | {"lora_rank": 2}
    (tmp_path / "settings.json").write_text(json.dumps(values, default=str))
    copy = shutil.copy(ROOT / "recipes/classify.py", tmp_path / "mine.py")
    finished = accelerate_launch(copy, "--config", "settings.json", processes=2, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    said = finished.stdout + finished.stderr
    assert [said.count(text) for text in ("with 3 labels", "To use the model", "Final", "Warning")] == [1, 1, 1, 0]
    classify = transformers.pipeline("text-classification", str(tmp_path / "run/model"), device="cpu")
    for line in tasks.read_jsonl(tmp_path / "run/predictions.jsonl"):
        assert classify(line["text"]) == [
            {"label": line["prediction"], "score": pytest.approx(line["probability"], abs=1e-5)}
        ]


@pytest.mark.hub
@every_recipe
def test_the_default_model_learns_and_its_export_loads(name, tmp_path):
    rows = tasks.records(name, 8)
    values = {
        "data": rows,
        "eval_data": rows[:4],
        "allow_overlap": True,
        "steps": 4,
        "output_dir": tmp_path,
        "eval_every": 1,
    }
    tasks.run(name, values, **{"max_new_tokens": 8} if name in ("finetune", "seq2seq") else {})
    losses = plain.logged(tmp_path, "eval_loss")
    assert losses[4] < losses[1]
    assert logits(name, load(name, tmp_path / "model")).isfinite().all()
