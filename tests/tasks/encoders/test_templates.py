"""Every chat template that TRL ships, with a tokenizer in which its markers are special."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest

import toolkit as tk
from tests.support import tasks
from tests.support.tasks import INPUTS

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
FAMILIES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
MARKER = re.compile(r"<[|\uff5c][^<>\s'\"]*>|<\w+\|>|</?(?:think|assistant|user)>|<\w+_of_\w+>|\[/?[A-Z_]+\]")
TEXTS = ["Which port?", "Oban is fine.", "And after?", "Then Wick."]
CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, TEXTS, strict=True)]
COMMON = {"deepseekv3", "gemma3", "glm4moe", "gptoss", "llama3_1", "mistral", "phi4", "qwen2_5", "qwen3", "smollm2"}
every_family = pytest.mark.parametrize(
    "family", [pytest.param(family, marks=[] if family in COMMON else [pytest.mark.slow]) for family in FAMILIES]
)


def published(family):
    template = (FOLDER / f"{family}.jinja").read_text("utf-8")
    tokenizer = tasks.chat_tokenizer(template)
    tokenizer.add_tokens(sorted({*MARKER.findall(template)}), special_tokens=True)
    return tokenizer


def replies(tokenizer, data, **changes):
    """The encoder; and for each reply, the text before it and its ids."""
    encoder, examples = tasks.encode(tk.ReplyEncoder, tokenizer, data, max_length=8192, **changes)
    found = []
    for example in examples:
        labels = example["labels"]
        for is_target, places in groupby(range(len(labels)), lambda place, labels=labels: labels[place] != -100):
            first, *rest = places
            if is_target:
                found.append((tokenizer.decode(example["input_ids"][:first]), labels[first : first + 1 + len(rest)]))
    return encoder, found


def trained(tokenizer, data, **changes):
    return [tokenizer.decode(ids) for _, ids in replies(tokenizer, data, **changes)[1]]


def text_only(family):
    tokenizer = published(family)
    try:
        takes_strings = TEXTS[1] in tokenizer.apply_chat_template(CHAT[:2], tokenize=False)
    except Exception:
        takes_strings = False
    if not takes_strings:
        pytest.skip("it takes only lists of images and texts")
    return tokenizer


def without_dates(text):
    return re.sub(r"\d{4}-\d\d-\d\d|\d+ \w+ \d{4}|\w+ \d+, \d{4}", "", text)


@every_family
def test_each_reply_follows_its_generation_prompt_and_ends_with_a_stop_token(family):
    """The same holds where the data has the prompt already rendered."""
    tokenizer = text_only(family)
    encoder, found = replies(tokenizer, [{"messages": CHAT[:2]}, {"messages": CHAT}])
    for place, (prompt, ids) in zip((1, 1, 3), found, strict=True):
        text = tokenizer.decode(ids)
        expected = tokenizer.apply_chat_template(CHAT[:place], tokenize=False, add_generation_prompt=True)
        assert without_dates(prompt).startswith(without_dates(expected))
        assert [part for part in TEXTS if part in text] == [TEXTS[place]]
        assert ids[-1] in encoder.stop_ids
        assert not {*ids[:-1]} & {*encoder.stop_ids}
        assert "</think>" in text or not prompt.rstrip().endswith("<think>")

    for messages in (CHAT[:1], CHAT[:3]):
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        _, ((prompt, ids),) = replies(tokenizer, [{"prompt": text, "completion": TEXTS[1]}])
        assert prompt == text
        assert tokenizer.decode(ids).startswith(TEXTS[1])
        assert ids[-1] in encoder.stop_ids


@every_family
def test_a_call_and_the_reply_after_its_result_are_trained_and_end_with_a_stop_token(family):
    tokenizer = text_only(family)
    encoder, found = replies(tokenizer, tasks.read_jsonl(INPUTS / "tool-round-trip.jsonl")[:1])
    call, answer = (tokenizer.decode(ids) for _, ids in found)
    assert "Oban" in call
    assert "noon" not in call
    assert answer.count("noon") == 1
    assert all(ids[-1] in encoder.stop_ids for _, ids in found)


def test_a_template_that_wants_arguments_as_a_string_keeps_its_own_format():
    tokenizer = published("deepseekv3")
    template = tokenizer.chat_template
    call = trained(tokenizer, INPUTS / "tool-round-trip.jsonl")[0]
    assert '{"port": "Oban"}' in call
    assert "<tool_call>" not in call
    assert tokenizer.chat_template.endswith(template)


@pytest.mark.parametrize(("family", "stop"), [("gptoss", "<|call|>"), ("glm4moe", "<|observation|>")])
def test_the_export_stops_after_a_call(family, stop):
    tokenizer = published(family)
    encoder, _ = replies(tokenizer, INPUTS / "tool-round-trip.jsonl")
    model = tasks.decoder()
    tk.stop_generation_at(model, encoder.stop_ids)
    assert tokenizer.convert_tokens_to_ids(stop) in model.generation_config.eos_token_id
