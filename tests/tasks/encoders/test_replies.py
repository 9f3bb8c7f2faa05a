import json
from pathlib import Path

import pandas as pd
import pytest
import transformers

import toolkit as tk
from tests.support import tasks
from tests.support.text import BOS, EOS, corpus_of, prose

END = 261
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say A"},
    {"role": "assistant", "content": "A"},
    {"role": "user", "content": "Say A twice"},
    {"role": "assistant", "content": "A, and é"},
]
CALL = {"name": "add", "arguments": {"a": 1}}
TOOLS = [{"name": "add", "description": "Adds one", "parameters": {"type": "object", "properties": {}}}]


def examples(data, tokenizer=None, **changes):
    return tasks.encode(tk.ReplyEncoder, tokenizer or tasks.chat_tokenizer(), data, **changes)[1]


def targets(example):
    return [label for label in example["labels"] if label != -100]


def shown(data, tokenizer=None, **changes):
    encoder, found = tasks.encode(tk.ReplyEncoder, tokenizer or tasks.chat_tokenizer(), data, **changes)
    return [encoder.show(example) for example in found]


@pytest.mark.parametrize(
    "template",
    [
        tasks.TURNS,
        tasks.TURNS.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
        tasks.TURNS.partition("{% if add")[0],
        tasks.TURNS.replace("assistant\n{% endif %}", "assistant\n{% else %}{{ eos_token }}{% endif %}"),
        tasks.TURNS.replace("{{ m.content }}", "{{ m.content | trim }}"),
    ],
    ids=["no markers", "markers that leave out the end", "no generation prompt", "EOS after all", "trimming"],
)
def test_targets_are_exactly_the_replies_and_their_ends(template):
    """D2, D3. The first reply is one token, and the question holds it too."""
    tokenizer = tasks.chat_tokenizer(template)
    (example,) = examples([{"messages": CHAT}], tokenizer)
    ids = example["input_ids"]
    assert targets(example) == [*b"A", END, *"A, and é".encode(), END]
    assert all(label in (-100, token) for label, token in zip(example["labels"], ids, strict=True))
    assert example["labels"].index(ord("A")) == len("_ system\nBe brief._\n_user\nSay A_\n_assistant\n")
    assert ids == tokenizer.apply_chat_template(CHAT)["input_ids"][: len(ids)]
    assert ids.count(BOS) == 1


def test_a_template_that_rewrites_earlier_turns_trains_each_reply_after_its_own_prompt():
    rewriting = tasks.TURNS.replace(
        "{{ m.content }}", "{{ '(hm)' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    )
    first, second = shown([{"messages": CHAT[1:]}], tasks.chat_tokenizer(rewriting))
    assert first == "<s><turn>user\nSay A<end>\n<turn>assistant\n⟦(hm)A<end>⟧"
    assert second.endswith("assistant\nA<end>\n<turn>user\nSay A twice<end>\n<turn>assistant\n⟦(hm)A, and é<end>⟧")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<end>", " [end]", "no special token to stop at"),
        ("{{ m.content }}", "{{ m.content }}{{ m.content }}", "renders a reply 2 times"),
        (
            "{{ bos_token }}",
            "{{ '!' if add_generation_prompt }}",
            "line 1: .*generation prompt is not how it begins message 3",
        ),
        ("in messages", "in messages if m.role != 'system'", r"line 1: .*leaves out message 1 \(system\)"),
        ("<turn>{{", "{{ raise_exception('No system') if m.role == 'system' }}<turn>{{", "line 1: .*No system"),
    ],
)
def test_a_template_whose_replies_cannot_be_worked_out_is_refused(old, new, message, tmp_path):
    """D3."""
    file = tasks.write_jsonl(tmp_path / "chat.jsonl", [{"messages": CHAT}])
    with pytest.raises(tk.ToolkitError, match=message):
        examples(file, tasks.chat_tokenizer(tasks.TURNS.replace(old, new)))


def test_a_base_model_gets_a_stated_template_that_stays_with_its_tokenizer(capsys):
    tokenizer = tasks.chat_tokenizer(None)
    assert shown([{"messages": CHAT[:3]}], tokenizer) == [
        "<s>### System\nBe brief.\n\n### User\nSay A\n\n### Assistant\n⟦A</s>⟧"
    ]
    assert "no chat template, so it gets the default" in capsys.readouterr().err
    prompt = tokenizer.apply_chat_template(CHAT[1:2], tokenize=False, add_generation_prompt=True)
    assert prompt == "<s>### User\nSay A\n\n### Assistant\n"


def test_a_templates_date_does_not_change_the_examples():
    dated = tasks.chat_tokenizer("{{ strftime_now('%Y-%m-%d') }}" + tasks.TURNS)
    assert shown([{"messages": CHAT[1:3]}], dated)[0].startswith("2025-01-01<s>")


def test_every_way_of_writing_a_conversation_gives_the_same_example(tmp_path):
    texts = [message["content"] for message in CHAT]
    sharegpt = [{"from": role, "value": text} for role, text in zip(["human", "gpt"] * 2, texts[1:], strict=True)]
    parts = [{"Role": m["role"].upper(), "Content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
    pd.DataFrame([{"messages": CHAT}]).to_csv(tmp_path / "repr.csv")
    pd.DataFrame([{"topic": "a", "chat": json.dumps(CHAT)}]).to_csv(tmp_path / "json.csv", index=False)
    pd.DataFrame([{"messages": CHAT}]).to_parquet(tmp_path / "chat.parquet")
    expected = examples([{"messages": CHAT}])
    for data in ([{"Conversations": sharegpt, "system": texts[0]}], [{"x": parts}], *tmp_path.glob("*.*")):
        assert examples(data) == expected, data

    last_only = examples([{"messages": [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]}])
    assert targets(last_only[0]) == [*texts[4].encode(), END]
    alpaca = {"system": texts[0], "history": [texts[1:3]], "instruction": texts[3], "input": "", "output": texts[4]}
    assert examples([alpaca]) == examples([{"prompt": CHAT[:4], "completion": CHAT[4:]}]) == last_only


def test_alpacas_input_follows_its_instruction_even_if_the_first_record_has_none():
    rows = [{"instruction": "Add", "output": "0"}, {"instruction": "Add", "input": "1 2", "output": "3"}]
    assert shown(rows)[1] == "<s><turn>user\nAdd\n\n1 2<end>\n<turn>assistant\n⟦3<end>⟧"


def test_the_assistant_may_speak_first():
    assert shown([{"messages": CHAT[2:]}])[0].startswith("<s><turn>assistant\n⟦A<end>⟧\n<turn>user")


def test_tool_calls_are_trained_on_and_their_results_are_not_where_the_template_knows_no_tools():
    openai = [CHAT[1], {"role": "assistant", "content": None}, {"role": "tool", "content": "2"}, CHAT[2]]
    openai[1]["tool_calls"] = [{"type": "function", "function": CALL | {"arguments": '{"a": 1}'}}]
    said = {"human": "Say A", "function_call": json.dumps(CALL), "observation": "2", "gpt": "A"}
    sharegpt = {"conversations": [{"from": k, "value": v} for k, v in said.items()], "tools": json.dumps(TOOLS)}
    tokenizer, schema = tasks.chat_tokenizer(), {"type": "function", "function": TOOLS[0]}
    expected = (
        f"<s><turn>user\n<tools>\n{json.dumps(schema)}\n</tools>\n\nSay A<end>\n"
        f"<turn>assistant\n⟦<tool_call>\n{json.dumps(CALL)}\n</tool_call><end>⟧\n"
        "<turn>user\n<tool_response>\n2\n</tool_response><end>\n<turn>assistant\n⟦A<end>⟧"
    )
    assert shown([sharegpt], tokenizer) == shown([{"messages": openai, "tools": [schema]}], tokenizer) == [expected]
    assert expected.startswith(tokenizer.apply_chat_template(openai[:1], [schema], tokenize=False))
    plain = [made.apply_chat_template(CHAT, tokenize=False) for made in (tokenizer, tasks.chat_tokenizer())]
    assert plain[0] == plain[1]


@pytest.mark.parametrize(
    ("family", "end", "after"),
    [
        ("llama3_1", "<|eot_id|>", ""),
        ("qwen2_5", "<|im_end|>", ""),
        ("qwen3", "<|im_end|>", "<think>\n\n</think>\n\n"),
        ("gemma3", "<end_of_turn>", ""),
        ("phi3", "<|end|>", ""),
        ("mistral", "</s>", " "),
        ("cohere", "<|END_OF_TURN_TOKEN|>", ""),
    ],
)
def test_published_templates_give_the_replies(family, end, after):
    from trl import chat_template_utils

    template = (Path(chat_template_utils.__file__).parent / "chat_templates" / f"{family}.jinja").read_text("utf-8")
    tokenizer = tasks.chat_tokenizer(template)
    tokenizer.add_tokens([end], special_tokens=True)
    trained = [token for example in examples([{"messages": CHAT}], tokenizer) for token in targets(example)]
    assert tokenizer.decode(trained) == f"{after}A{end}{after}A, and é{end}"


def test_without_a_template_a_prompt_and_completion_are_joined_with_one_bos_and_one_eos():
    """D2."""
    expected = {"index": 0, "input_ids": [BOS, *b"2+2= 4\n", EOS], "labels": [-100] * 5 + [*b" 4\n", EOS]}
    assert examples([{"Question": "2+2=", "Answer": " 4\n"}], tasks.chat_tokenizer(None)) == [expected]
    assert examples([{"prompt": "<s>2+2=", "completion": " 4\n</s>"}], as_chat=False) == [expected]
    assert examples([{"q": "2+2=", "a": " 4\n"}], prompt_column="Q", completion_column="a", as_chat=False) == [expected]


def test_no_token_spans_the_end_of_a_prompt(tmp_path):
    tokenizer = tk.train_bpe(corpus_of(["say: yes " * 50, prose(200)], tmp_path), 300)
    assert len(tokenizer.tokenize(" yes")) == 1
    (example,) = examples([{"prompt": "say: ", "completion": "yes"}], tokenizer)
    prompt = tokenizer.encode("say: ")
    assert example["input_ids"][: len(prompt)] == prompt
    assert tokenizer.decode(targets(example)) == "yes" + tokenizer.eos_token


def test_each_real_eos_is_a_target_where_it_is_also_the_pad_token():
    """D1."""
    tokenizer = tasks.chat_tokenizer()
    assert tokenizer.pad_token_id == EOS
    rows = examples(
        [{"prompt": "a", "completion": "bcd"}, {"prompt": "a", "completion": "b"}], tokenizer, as_chat=False
    )
    batch = tk.Replies(tokenizer, [EOS]).collate(rows)
    assert batch["shift_labels"].tolist() == [[-100, *b"bcd", EOS, -100], [-100, *b"b", EOS, -100, -100, -100]]


def test_rows_whose_reply_is_cut_off_are_dropped_and_counted(tmp_path, capsys):
    """D4."""
    rows = [{"prompt": "p" * n, "completion": "c" * 8} for n in (2, 40, 10, 15)]
    found = examples(tasks.write_jsonl(tmp_path / "a.jsonl", rows), max_length=16, as_chat=False)
    assert [(example["index"], targets(example)) for example in found] == [(0, [*b"c" * 8, EOS]), (2, [*b"ccccc"])]
    notes = capsys.readouterr().err
    assert "leaves none of the reply: 2 (first: line 2)" in notes
    assert "cut to --max-length 16: 1 (first: line 3)" in notes
    with pytest.raises(tk.ToolkitError, match=r"Nothing is left of the 2 records .* --max-length 16"):
        examples(rows[1::2], max_length=16, as_chat=False)


def test_every_token_of_plain_text_is_a_target_once(tmp_path):
    (tmp_path / "book.txt").write_text(text := prose(40), encoding="utf-8")
    found = examples(tmp_path / "book.txt", max_length=16)
    assert max(len(example["input_ids"]) for example in found) == 16
    assert [token for example in found for token in example["labels"][1:]] == [*text.encode(), EOS]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}]}, "message 1 has the role 'narrator'"),
        ({"messages": [CHAT[1], {"role": "assistant"}]}, "message 2 has no content"),
        ({"messages": [CHAT[1], "hi"]}, "message 2 must have a role"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "message 1 holds more than text"),
        ({"messages": [CHAT[1], {"from": "function_call", "value": "{oops"}]}, "message 2 has a tool call that is not"),
        ({"messages": "hello"}, "'messages' must be a list of messages"),
        ({"text": "hello"}, "'messages' is missing"),
    ],
)
def test_a_broken_record_is_named_by_file_and_line(record, message, tmp_path):
    with pytest.raises(tk.ToolkitError, match=f"chat.jsonl, line 2: {message}"):
        examples(tasks.write_jsonl(tmp_path / "chat.jsonl", [{"messages": CHAT}, record]))


@pytest.mark.hub
def test_smollm2_which_has_no_markers_and_pads_with_eos():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    (example,) = examples([{"messages": CHAT}], tokenizer)
    assert tokenizer.decode(targets(example)) == "A<|im_end|>A, and é<|im_end|>"
    assert example["input_ids"] == tokenizer.apply_chat_template(CHAT)["input_ids"][:-1]
