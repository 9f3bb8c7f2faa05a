"""Where generation stops, and how its answers are compared."""

from functools import partial

import pytest
import torch
import transformers

import toolkit as tk
from tests.support import plain, tasks
from tests.support.text import EOS
from toolkit.run import sizing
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


@pytest.mark.parametrize("name", ["finetune", "grpo"])
def test_generation_takes_as_many_rows_as_their_cache_allows_and_gives_the_same_replies(name, tmp_path, monkeypatch):
    sizes, generate = [], transformers.LlamaForCausalLM.generate

    def watched(model, **inputs):
        sizes.append(len(inputs["input_ids"]))
        return generate(model, **inputs)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", watched)
    monkeypatch.setattr(sizing, "_fast_size", lambda *_: 1)  # as if training had room for only one example
    monkeypatch.setattr("toolkit.run.predict.check_predictions", lambda *_: None)  # whose trial takes two rows
    rows = [{"prompt": "k" * count, "completion": "x", "letter": "k"} for count in range(1, 7)]
    values = tasks.workplace(name, tmp_path) | {"eval_data": rows, "max_new_tokens": 6, "samples": 0, "as_chat": False}
    values |= {"steps": 1, "batch_size": 6, "micro_batch_size": None, "gradient_checkpointing": True}
    values |= {"metric": "exact_match"} if name == "finetune" else {}

    def replies_within(memory):
        monkeypatch.setattr(sizing, "usable_memory", lambda *_: memory)
        folder, largest = tmp_path / str(memory), []
        for changes in ({}, {"predict": [{"prompt": row["prompt"]} for row in rows], "eval_data": []}):
            sizes.clear()
            tasks.run(name, values | changes, output_dir=folder / str(len(largest)))
            largest.append(max(sizes))
        scored, predicted = (tasks.read_jsonl(folder / part / "predictions.jsonl") for part in "01")
        texts = [line["generated_reply"] for line in scored] + [line["prediction"] for line in predicted]
        return largest, texts, plain.logged(folder / "0")

    roomy, texts, losses = replies_within(10**10)
    assert roomy == [6, 6]
    assert replies_within(10**4) == ([1, 1], texts, pytest.approx(losses, abs=1e-6))


def test_the_generation_size_follows_the_cache_of_an_8b_model(monkeypatch):
    shape = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape), dtype=torch.bfloat16)
    weights = 2 * model.num_parameters()
    row = 1000 * (2 * 32 * 8 * 128 + sizing.BLOCK_ACTIVATIONS * 4096) * 2
    memory = (weights + 10.5 * row / sizing.GENERATION_SHARE) / sizing.USABLE_SHARE
    monkeypatch.setattr(sizing, "usable_memory", lambda *_: memory)
    size = partial(sizing.generation_size, tk.create_accelerator("fp32"), model, tk.Settings(), 64)
    assert [size(1000, training=False), size(2000, training=False), size(1000, training=True)] == [10, 5, 1]
    assert sizing.generation_size(None, model, tk.Settings(deterministic=True), 64, 2000, training=True) == 64
