"""Every recipe for a causal model gives it the same prompt, in training and in predicting."""

import pytest

import toolkit as tk
from tests.support import tasks
from tests.tasks.encoders.test_templates import published

ASKED = "<s><turn>user\nWhere?<end>\n<turn>assistant\n"
QUESTION = {"role": "user", "content": "Where?"}
BEGUN = [QUESTION, {"role": "assistant", "content": "In the "}]
RECIPES = {
    "finetune": (tk.ReplyEncoder, tk.ReplySettings, {"completion": "attic"}),
    "preference": (tk.PreferenceEncoder, tk.PreferenceSettings, {"chosen": "attic", "rejected": "shed"}),
    "grpo": (tk.PromptEncoder, tk.GRPOSettings, {"answer": "attic"}),
}


def read(name, record, tokenizer=None, *, predict=False, **changes):
    """Return the text before the reply, and the reply if the recipe trains on one."""
    kind, settings, answers = RECIPES[name]
    tokenizer = tokenizer or tasks.chat_tokenizer()
    data = {"predict": [record]} if predict else {"eval_data": [answers | record], "preview": True}
    (example,) = tk.load_examples(kind(tokenizer, settings(max_length=512, **data, **changes)))[1][""]
    example = example.get("input") or example.get("chosen") or example
    reply = [label for label in example.get("labels", []) if label != -100]
    return tokenizer.decode(example["input_ids"][: len(example["input_ids"]) - len(reply)]), tokenizer.decode(reply)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(
    ("record", "changes", "expected", "end"),
    [
        ({"prompt": "Where?"}, {}, ASKED, "<end>"),
        ({"prompt": "Where?"}, {"as_chat": False}, "<s>Where?", "</s>"),
        ({"prompt": ASKED}, {}, ASKED, "<end>"),
        ({"prompt": ASKED}, {"as_chat": False}, ASKED, "</s>"),
        ({"prompt": ASKED.removeprefix("<s>") + "In the "}, {}, ASKED + "In the ", "<end>"),
        ({"prompt": [{"role": "user", "content": ASKED}]}, {}, ASKED, "<end>"),
        ({"instruction": ASKED, "input": ""}, {}, ASKED, "<end>"),
        ({"prompt": "Is <turn>user a token?"}, {}, ASKED.replace("Where?", "Is <turn>user a token?"), "<end>"),
        ({"prompt": BEGUN}, {}, ASKED + "In the ", "<end>"),
        ({"prompt": BEGUN}, {"last_reply": "drop"}, ASKED, "<end>"),
        ({"prompt": [QUESTION, {"role": "assistant", "content": ""}]}, {}, ASKED, "<end>"),
        (
            {"prompt": "Where?", "history": [["Where?", "Up."]]},
            {"as_chat": False},
            f"{ASKED}Up.<end>\n{ASKED[3:]}",
            "<end>",
        ),
    ],
)
def test_a_prompt_is_rendered_once_and_a_begun_reply_is_continued(name, record, changes, expected, end):
    assert read(name, record, **changes) == (expected, "" if name == "grpo" else f"attic{end}")
    assert read(name, record, predict=True, **changes)[0] == expected


@pytest.mark.parametrize("name", RECIPES)
def test_without_a_template_a_prompt_stays_plain(name):
    assert read(name, {"prompt": "Where?"}, tasks.chat_tokenizer(None))[0] == "<s>Where?"


@pytest.mark.parametrize("prompt", ["Where?", ASKED])
@pytest.mark.parametrize("end", ["<end>\n", "</s>"])
def test_a_reply_that_spells_out_its_end_ends_once(prompt, end):
    assert read("finetune", {"prompt": prompt, "completion": f"attic{end}"}) == (ASKED, "attic<end>")


@pytest.mark.parametrize("family", ["qwen3", "llama3", "gptoss", "deepseek_r1_distill"])
def test_a_begun_reply_is_rendered_as_transformers_continues_it(family):
    tokenizer = published(family)
    messages = [QUESTION, {"role": "assistant", "content": "In the"}]
    expected = tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True)
    assert read("grpo", {"prompt": messages}, tokenizer, max_new_tokens=4)[0][-120:] == expected[-120:]
    thinking = [QUESTION, {"role": "assistant", "content": "<think>"}]
    assert read("grpo", {"prompt": thinking}, tokenizer, max_new_tokens=4)[0].count("<think>") == 1


@pytest.mark.parametrize("name", ["preference", "grpo"])
def test_the_last_message_of_a_whole_conversation_needs_a_flag_except_in_predicting(name):
    with pytest.raises(tk.ToolkitError, match=r"row 1: .*--last-reply"):
        read(name, {"messages": BEGUN})
    assert read(name, {"messages": BEGUN}, last_reply="continue")[0] == ASKED + "In the "
    assert read(name, {"messages": BEGUN}, predict=True)[0] == ASKED


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "<|im_start|>user\nWhere?<|im_end|>\n<|im_start|>assistant\n"}, "--no-as-chat"),
        ({"prompt": ASKED, "system": "Be brief."}, "already rendered"),
        ({"prompt": ASKED, "completion": [{"role": "assistant", "tool_calls": [{"name": "f"}]}]}, "one plain text"),
    ],
)
def test_a_rendered_prompt_that_cannot_be_used_as_it_is_is_refused(record, message):
    with pytest.raises(tk.ToolkitError, match=message):
        read("finetune", record)


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        (tk.PreferenceSettings, {"text_column": "a"}),
        (tk.GRPOSettings, {"metric": "exact_match"}),
        (tk.ReplySettings, {"text_column": "a", "prompt_column": "b"}),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(settings, changes):
    with pytest.raises(tk.ToolkitError, match=next(iter(changes)).replace("_", "-")):
        settings(**changes)
