"""Class weights, freezing, epochs as intervals, and scoring generations."""

import json

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers

import toolkit as tk
from tests.support import plain, tasks
from toolkit.tasks.generation import is_exact

STILL = {"learning_rate": 0, "dropout": 0, "steps": 1, "batch_size": 32}


def logits_of(name, folder, texts):
    model, tokenizer = (
        tasks.load(name, folder / "run/model"),
        transformers.AutoTokenizer.from_pretrained(folder / "base"),
    )
    return [tasks.logits(name, model, tokenizer.encode(text))[0] for text in texts]


@pytest.mark.parametrize(
    ("given", "weights"), [("balanced", [17 / 6, 17 / 36, 17 / 9]), ("1,2,0.5", [1, 2, 0.5]), (["B=4"], [1, 4, 1])]
)
def test_class_weights_give_torchs_weighted_mean_in_training_alone(given, weights, tmp_path):
    rows = [
        row | {"label": label} for row, label in zip(tasks.records("classify", 17), "aaccc" + "b" * 12, strict=True)
    ]
    values = tasks.workplace("classify", tmp_path) | STILL | {"data": rows, "eval_data": rows, "allow_overlap": True}
    results = tasks.run("classify", values, class_weights=given)
    logits = torch.stack(logits_of("classify", tmp_path, [row["text"] for row in rows]))
    targets = torch.tensor(["abc".index(row["label"]) for row in rows])
    expected = F.cross_entropy(logits, targets, torch.tensor(weights, dtype=torch.float32))
    assert plain.logged(tmp_path / "run")[1] == pytest.approx(expected.item(), rel=1e-5)
    assert results["eval_loss"] == pytest.approx(F.cross_entropy(logits, targets).item(), rel=1e-5)


def test_with_several_labels_balanced_weights_are_torchs_pos_weight(tmp_path):
    rows = [row | {"label": ["a"] * (n < 2) + ["b"] * (n > 0)} for n, row in enumerate(tasks.records("classify", 8))]
    tasks.run(
        "classify",
        tasks.workplace("classify", tmp_path) | STILL,
        data=rows,
        eval_data=rows,
        allow_overlap=True,
        class_weights="balanced",
    )
    logits = torch.stack(logits_of("classify", tmp_path, [row["text"] for row in rows]))
    targets = torch.tensor([[float(name in row["label"]) for name in "ab"] for row in rows])
    expected = F.binary_cross_entropy_with_logits(logits, targets, pos_weight=torch.tensor([6 / 2, 1 / 7]))
    assert plain.logged(tmp_path / "run")[1] == pytest.approx(expected.item(), rel=1e-5)


def test_class_weights_apply_to_each_word(tmp_path):
    rows = [{"tokens": list("abcd"[:n]), "tags": ["O", "B-X", "I-X", "O"][:n]} for n in (2, 3, 4)]
    tasks.run(
        "tag",
        tasks.workplace("tag", tmp_path) | STILL,
        data=rows,
        eval_data=rows,
        allow_overlap=True,
        class_weights="O=0.1",
    )
    found = logits_of("tag", tmp_path, [" ".join(row["tokens"]) for row in rows])
    logits = torch.cat([one[[1, 2, 4, 6][: len(row["tags"])]] for one, row in zip(found, rows, strict=True)])
    targets = torch.tensor([["B-X", "I-X", "O"].index(tag) for row in rows for tag in row["tags"]])
    expected = F.cross_entropy(logits, targets, torch.tensor([1, 1, 0.1]))
    assert plain.logged(tmp_path / "run")[1] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"class_weights": "1,2"}, "2 values for 3 labels"),
        ({"class_weights": "nope=2"}, "no label 'nope'"),
        ({"class_weights": ["1", "-2", "1"]}, "not '-2'"),
        ({"freeze": ["layer.7"]}, "layer.7 matches no weight"),
        ({"freeze": ["*"]}, "no (trainable )?weights"),
        ({"eval_every": "often"}, "whole number or epoch"),
    ],
)
def test_a_mistake_is_named(changes, message, tmp_path):
    with pytest.raises(tk.ToolkitError, match=message):
        tasks.run("classify", tasks.workplace("classify", tmp_path) | changes)


def test_frozen_weights_stay_as_they_were_and_all_others_train(tmp_path):
    values = tasks.workplace("finetune", tmp_path) | {"freeze": ["embed_*", "layers.0"]}
    tasks.run("finetune", values, stop_after=2)
    tasks.run("finetune", values)
    before, after = (
        safetensors.torch.load_file(tmp_path / part / "model.safetensors") for part in ("base", "run/model")
    )
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {name for name in before if "embed_tokens" in name or ".0." in name}


def test_each_epoch_is_evaluated_and_saved(tmp_path):
    """17 examples make 4 steps."""
    values = tasks.workplace("classify", tmp_path) | {"steps": 10, "keep_last": 9}
    tasks.run("classify", values, eval_every="epoch", save_every="epoch")
    assert list(plain.logged(tmp_path / "run", "eval_loss")) == [4, 8, 10]
    assert {path.name for path in (tmp_path / "run/checkpoints").iterdir()} == {"step-4", "step-8", "step-10"}


def test_a_changed_schedule_is_noted_and_takes_effect(tmp_path, capsys):
    values = tasks.workplace("classify", tmp_path) | {"warmup": 0}
    tasks.run("classify", values, stop_after=4)
    tasks.run("classify", values, steps=12, allow_change=True)
    rates = plain.logged(tmp_path / "run", "learning_rate")
    assert "and is now 12" in capsys.readouterr().err
    assert rates[5] > rates[4]


@pytest.mark.parametrize(
    ("generated", "true", "pattern", "expected"),
    [
        ("So 3 + 4.\n#### 1,007.\nNext", "4 + 3\n#### 1007", "####", True),
        ("#### 7", "7", "####", True),
        ("7", "#### 7", "####", False),
        ("#### 70", "#### 7", "####", False),
        ("Answer:  A", "Answer: B", r"Answer:\s*", False),
        ("answer: A", "Answer: B", "[Aa]nswer:", False),
        ("#### 3", "#### 4", "(?m)^#+ *", False),
        ("first 3, then 12", "12", r"\d+", True),
        (r"\boxed{a} or \boxed{b}", r"it is \boxed{b}", r"\\boxed\{(.*?)\}", True),
        (" yes\n", "yes", None, True),
        ("Yes", "yes", None, False),
    ],
)
def test_exact_match_compares_the_answers(generated, true, pattern, expected):
    assert is_exact(generated, true, pattern) == expected


METRICS = """
def longer(predictions, references):
    return sum(len(one) > len(other) for one, other in zip(predictions, references))

def gap(reference, prediction, scale=1):
    return scale * (len(prediction) - len(reference))

def unclear(a, b):
    return 0
"""


def test_generations_are_scored_by_plain_functions_and_sampled_without_training(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(METRICS)
    values = tasks.workplace("finetune", tmp_path) | {"eval_only": True, "samples": 2}
    metrics = [f"{tmp_path}/mine.py:longer", f"{tmp_path}/mine.py:gap,scale=2", "exact_match"]
    results = tasks.run("finetune", values, metric=metrics)
    lines = tasks.read_jsonl(tmp_path / "run/predictions.jsonl")
    assert [line["true_reply"] for line in lines] == [
        row["messages"][-1]["content"].strip() for row in tasks.read_jsonl(values["eval_data"])
    ]
    gaps = [len(line["generated_reply"]) - len(line["true_reply"]) for line in lines]
    assert (results["eval_longer"], results["eval_exact_match"]) == (sum(gap > 0 for gap in gaps), 0)
    assert results["eval_gap"] == pytest.approx(2 * sum(gaps) / 7)
    assert capsys.readouterr().out.count("\nSample: ") == 2
    assert len(json.loads((tmp_path / "run/about.json").read_text())["samples"]["0"]) == 2
    for name, message in (("unclear", "must name its arguments"), ("longr", "has no function")):
        with pytest.raises(tk.ToolkitError, match=message):
            tasks.run("finetune", values, metric=f"{tmp_path}/mine.py:{name}")


@pytest.mark.parametrize("name", ["finetune", "seq2seq"])
def test_an_answer_pattern_scores_what_it_picks_out(name, tmp_path):
    source, target = ("prompt", "completion") if name == "finetune" else ("source", "target")
    rows = [{source: "ka", target: "x = 7"}] * 4
    scored = [{source: "ka", target: text} for text in ("so y = 7.", "7", "x = 8", "x = 77")]
    values = tasks.workplace(name, tmp_path) | {"data": rows, "eval_data": scored, "dropout": 0, "steps": 40}
    values["micro_batch_size"] = 4
    assert (
        tasks.run(name, values, answer_pattern="=", learning_rate=0.03, allow_overlap=True)["eval_exact_match"] == 0.5
    )
    assert [line["true_answer"] for line in tasks.read_jsonl(tmp_path / "run/predictions.jsonl")] == [
        "7",
        "7",
        "8",
        "77",
    ]


def test_a_pattern_that_would_make_every_answer_right_is_refused(tmp_path):
    rows = [{"prompt": f"{n}?", "completion": f"the answer is {n}"} for n in range(6)]
    with pytest.raises(tk.ToolkitError, match="finds 'the answer is' in every"):
        tasks.run(
            "finetune",
            tasks.workplace("finetune", tmp_path),
            data=rows,
            eval_data=rows,
            allow_overlap=True,
            answer_pattern="[Tt]he answer is",
        )
