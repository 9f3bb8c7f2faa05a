"""Where generation stops, and how its answers are compared."""

import pytest
import torch
import transformers

import toolkit as tk
from tests.support import tasks
from tests.support.text import EOS
from toolkit.tasks.generation import is_exact

OLD_BOXED = r"boxed\{(.*?)\}"


@pytest.mark.parametrize(
    ("generated", "true", "expected"),
    [
        ("11", "11.0", True),
        ("1200", "1,200.00", True),
        ("1{,}200.", "+1200", True),
        ("\u22120.50", "-.5", True),
        ("0.0000001", "1e-07", True),
        ("-11", "11", False),
        ("12345678901234567890123456789012", "12345678901234567890123456789013", False),
        ("7", "007", False),
        ("1.2.0", "1.2", False),
        ("12", "1,2", False),
        ("1_0", "10", False),
        ("nan", "nan", True),
        ("inf", "Infinity", False),
    ],
)
def test_numbers_match_by_their_exact_value(generated, true, expected):
    assert is_exact(generated, true, None) == expected
    assert is_exact(f"So\n#### {generated}\n", f"#### {true}", "####") == expected
    assert is_exact(f"So $\\boxed{{{generated}}}$.", true, "boxed") == expected


@pytest.mark.parametrize(("generated", "expected"), [("It is 1200.", True), ("1,200", True), ("It is 5.00", False)])
def test_a_pattern_never_takes_a_part_of_a_number(generated, expected):
    assert is_exact(generated, "1,200.00", r"-?\d+") == expected


@pytest.mark.parametrize("pattern", ["boxed", OLD_BOXED, r"\\boxed{([^}]*)}"])
def test_a_boxed_answer_runs_to_its_balancing_brace(pattern):
    answers = [r"\frac{1}{2}", r"\frac{1}{3}", r"\{1\}, 2", r"\{1\}, 3", r"\left\{ x^{2} \right. y"]
    for said in answers:
        reply = f"Not \\boxed{{0}} but $\\boxed{{{said}}}$ \\text{{m}}."
        assert [true for true in answers if is_exact(reply, f"$\\boxed{{{true}}}$", pattern)] == [said]
        assert is_exact(reply, said, pattern)
    assert not is_exact(r"\boxed{\frac{1}{2}", r"\boxed{\frac{1}{2}}", pattern)


def greedy(name, folder, prompt, count):
    """Return the tokens that the saved model writes if nothing stops it, by a plain loop."""
    model = tasks.load(name, folder).eval()
    ids = []
    for _ in range(count):
        inputs = {"input_ids": torch.tensor([prompt + ids])}
        if name == "seq2seq":
            start = model.config.decoder_start_token_id
            inputs = {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([[start, *ids]])}
        ids.append(model(**inputs).logits[0, -1].argmax().item())
    return ids


def list_eos(folder, **entries):
    config = transformers.GenerationConfig.from_pretrained(folder)
    config.update(**entries)
    config.save_pretrained(folder)


@pytest.mark.parametrize("name", ["finetune", "grpo", "seq2seq"])
def test_generation_stops_at_every_listed_eos_and_is_counted_where_it_does_not(name, tmp_path):
    values = tasks.workplace(name, tmp_path) | {"eval_only": True, "data": [], "max_new_tokens": 6}
    values["eval_data"] = [{"prompt": "ka", "completion": "x"}]
    values |= {"reward": []} if name == "grpo" else {"metric": "exact_match"}
    base = values["model"]
    if name == "seq2seq":
        model = tasks.encoder_decoder()
        torch.nn.init.normal_(model.decoder.final_layer_norm.weight)  # or it repeats its start token
        tasks.save_model(name, base, model)
        list_eos(base, forced_eos_token_id=EOS)
    else:
        values["as_chat"] = False
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    ids = greedy(name, base, tokenizer.encode("ka"), 5)
    key = "prediction" if name == "seq2seq" else "generated_reply"

    assert tasks.run(name, values)["eval_truncated"] == 1
    assert tasks.read_jsonl(tmp_path / "run/predictions.jsonl")[0]["truncated"] is True

    list_eos(base, eos_token_id=[EOS, ids[3]])
    expected = tokenizer.decode(ids[: ids.index(ids[3])], skip_special_tokens=name == "seq2seq").strip()
    assert tasks.run(name, values, output_dir=tmp_path / "stopped")["eval_truncated"] == 0
    (line,) = tasks.read_jsonl(tmp_path / "stopped/predictions.jsonl")
    assert (line[key], line["truncated"]) == (expected, False)
    tasks.run(name, values, predict=[{"prompt": "ka"}], eval_data=[], output_dir=tmp_path / "new")
    (line,) = tasks.read_jsonl(tmp_path / "new/predictions.jsonl")
    assert (line["prediction"], line["truncated"]) == (expected, False)


def test_a_true_reply_that_max_length_cuts_is_compared_whole(tmp_path):
    rows = [{"prompt": "a", "completion": "b" * count + " #### 7"} for count in (2, 40)]
    values = tasks.workplace("finetune", tmp_path) | {"eval_only": True, "eval_data": rows, "data": []}
    assert tasks.run("finetune", values, answer_pattern="####", max_length=32)["eval_truncated_references"] == 0
    lines = tasks.read_jsonl(tmp_path / "run/predictions.jsonl")
    assert [(line["true_reply"], line["true_answer"]) for line in lines] == [(row["completion"], "7") for row in rows]


def test_the_part_of_a_reply_that_is_cut_off_is_no_part_of_the_datas_identity():
    def fingerprint(end):
        rows = [{"prompt": "a", "completion": "b" * 40 + end}]
        settings = tk.ReplySettings(eval_data=rows, eval_only=True, max_length=32)
        return tk.load_examples(tk.ReplyEncoder(tasks.chat_tokenizer(), settings))[1][""].fingerprint

    assert fingerprint("c") == fingerprint("d")


@pytest.mark.parametrize("code", ["raise SystemExit(0)", "def score(prediction, reference):\n    raise SystemExit(0)"])
def test_a_metric_that_exits_is_an_error(code, tmp_path):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(tk.ToolkitError, match=r"--metric.* raised SystemExit"):
        tasks.run("finetune", tasks.workplace("finetune", tmp_path), metric=f"{tmp_path}/mine.py:score")
