"""Heads with one output: a regression works in the labels' units, and a reranker keeps its head."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import toolkit as tk
from tests.support import plain, tasks
from tests.support.processes import launch

PRICES = {"aaaa": 2e5, "bbbb": 3e5, "cccc": 4e5, "dddd": 5e5}


def houses(numbers, unit=1.0, shift=0.0):
    return [
        {"text": f"{kind} {n}", "label": (price + n + 0.5) * unit + shift}
        for n in numbers
        for kind, price in PRICES.items()
    ]


def workplace(tmp_path, **units):
    data = {"data": houses(range(10, 20), **units), "eval_data": houses([20, 21], **units)}
    return tasks.workplace("classify", tmp_path) | data | {"dropout": 0, "batch_size": 8, "micro_batch_size": 8}


def predictions(folder, name="prediction"):
    return np.array([line[name] for line in tasks.read_jsonl(folder / "predictions.jsonl")])


def piped(folder, inputs):
    return np.array(
        [found["score"] for found in transformers.pipeline("text-classification", str(folder), device="cpu")(inputs)]
    )


@pytest.mark.parametrize(("base", "lora_rank"), [(tasks.encoder, None), (tasks.encoder, 2), (tasks.decoder, None)])
def test_prices_are_learnt_and_every_use_of_the_export_is_in_their_units(base, lora_rank, tmp_path):
    values = workplace(tmp_path) | {"lora_rank": lora_rank, "learning_rate": 0.01}
    tasks.save_model("classify", values["model"], base())
    results = tasks.run("classify", values, steps=60, eval_every=20, export="best", merge_adapter=bool(lora_rank))
    true = np.array([row["label"] for row in values["eval_data"]])
    said = piped(tmp_path / "run/model", [row["text"] for row in values["eval_data"]])
    assert np.mean((said - true) ** 2) < true.var() / 4
    assert results["eval_loss"] == pytest.approx(np.mean((said - true) ** 2), rel=1e-3)
    np.testing.assert_allclose(predictions(tmp_path / "run"), said, rtol=1e-5)

    values["model"] = tmp_path / "run" / ("adapter" if lora_rank else "model")
    uses = {"scored": {"eval_only": True}, "predicted": {"predict": values["eval_data"]}}
    uses["further"] = {"data": houses(range(5), unit=1.5), "learning_rate": 0, "steps": 1}
    for name, changes in uses.items():
        tasks.run("classify", values, output_dir=tmp_path / name, **changes)
        np.testing.assert_allclose(predictions(tmp_path / name), said, rtol=1e-5)


def test_a_run_does_not_depend_on_the_unit_or_on_an_export_and_a_resume_in_between(tmp_path):
    tasks.run("classify", workplace(tmp_path, unit=1e-9, shift=0.002), output_dir=tmp_path / "small")
    tasks.run("classify", workplace(tmp_path), output_dir=tmp_path / "whole")
    tasks.run("classify", workplace(tmp_path), stop_after=3)
    tasks.run("classify", workplace(tmp_path))
    assert plain.logged(tmp_path / "run") == plain.logged(tmp_path / "whole")
    assert plain.logged(tmp_path / "small") == pytest.approx(plain.logged(tmp_path / "run"), rel=1e-4)


def test_a_head_for_other_units_is_rescaled_and_half_precision_keeps_small_differences(tmp_path):
    tasks.run("classify", workplace(tmp_path), steps=30, learning_rate=0.01, output_dir=tmp_path / "prices")
    years = workplace(tmp_path, unit=1e-5, shift=2015) | {"model": tmp_path / "prices/model"}
    assert tasks.run("classify", years, steps=30)["eval_loss"] < 0.25
    years |= {"model": tmp_path / "run/model", "precision": "bf16", "output_dir": tmp_path / "half"}
    launch(1, tasks.run, "classify", years, eval_only=True)
    np.testing.assert_allclose(predictions(tmp_path / "half"), predictions(tmp_path / "run"), atol=0.2)


def test_a_head_without_a_bias_is_refused_for_labels_far_from_zero(tmp_path):
    values = workplace(tmp_path, unit=1e-5, shift=2015)
    tasks.save_model("classify", values["model"], tasks.decoder())
    with pytest.raises(tk.ToolkitError, match="--no-standardize"):
        tasks.run("classify", values)


@pytest.mark.slow
def test_a_sharded_regression_exports_the_same_model(tmp_path):
    values = workplace(tmp_path) | {"micro_batch_size": 4}
    tasks.run("classify", values, output_dir=tmp_path / "first")
    values["model"] = tmp_path / "first/model"
    tasks.run("classify", values)
    launch(2, tasks.run, "classify", values, shard=True, output_dir=tmp_path / "two")
    said = piped(tmp_path / "two/model", [row["text"] for row in values["eval_data"]])
    np.testing.assert_allclose(said, predictions(tmp_path / "run"), rtol=1e-4)


def test_an_image_regression_exports_in_its_labels_units(tmp_path):
    values = tasks.workplace("images", tmp_path)
    for part in ("data", "eval_data"):
        values[part] = [
            {"image": str(file), "label": 1000.5 * len(file.parent.name)} for file in sorted(values[part].glob("*/*"))
        ]
    assert tasks.run("images", values, steps=40, learning_rate=0.01)["eval_loss"] < 400**2
    score = transformers.pipeline("image-classification", str(tmp_path / "run/model"), device="cpu")
    said = [score(row["image"], function_to_apply="none")[0]["score"] for row in values["eval_data"]]
    np.testing.assert_allclose(said, predictions(tmp_path / "run"), rtol=1e-5)


def test_a_reranker_keeps_its_head_and_scores_alike_wherever_it_is_loaded(tmp_path):
    from sentence_transformers import CrossEncoder

    raw = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    base = tasks.encoder(
        transformers.DistilBertForSequenceClassification,
        num_labels=1,
        dropout=0,
        seq_classif_dropout=0,
        attention_dropout=0,
        **raw,
    )
    rows = [{"text": f"q{n}", "text_pair": "ab"[n % 2] * n, "label": n % 2} for n in range(1, 17)]
    values = tasks.workplace("classify", tmp_path) | {"data": rows[:10], "eval_data": rows[10:], "batch_size": 10}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tasks.save_model("classify", values["model"], base))
    tasks.run("classify", values)
    logits = torch.cat([base(**tokenizer(r["text"], r["text_pair"], return_tensors="pt")).logits[0] for r in rows[:10]])
    expected = F.binary_cross_entropy_with_logits(logits, torch.tensor([1.0, 0.0] * 5))
    assert plain.logged(tmp_path / "run")[1] == pytest.approx(expected.item(), rel=1e-5)

    export = tmp_path / "run/model"
    pairs = [{"text": row["text"], "text_pair": row["text_pair"]} for row in rows[10:]]
    tasks.run("classify", {"model": export, "precision": "fp32"}, predict=pairs, output_dir=tmp_path / "out")
    crossed = CrossEncoder(str(export), device="cpu").predict([tuple(pair.values()) for pair in pairs])
    for found in (piped(export, pairs), crossed, predictions(tmp_path / "out", "score")):
        np.testing.assert_allclose(found, predictions(tmp_path / "run", "score"), atol=1e-5)

    named = [row | {"label": ["bad", "good"][row["label"]]} for row in rows]
    values |= {"data": named[:10], "eval_data": named[10:], "output_dir": tmp_path / "named"}
    with pytest.raises(tk.ToolkitError, match="--task binary --label-names"):
        tasks.run("classify", values)
    tasks.run("classify", values, task="binary", label_names=["bad", "good"])
    assert plain.logged(tmp_path / "named") == plain.logged(tmp_path / "run")
