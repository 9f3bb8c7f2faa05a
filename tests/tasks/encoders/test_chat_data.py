"""What is trained on is the user's text, or it is refused."""

import json

import datasets
import pandas as pd
import pytest

import toolkit as tk
from tests.support import tasks
from tests.support.tasks import INPUTS
from tests.tasks.encoders.test_replies import shown
from tests.tasks.encoders.test_templates import published, trained

QUESTION = {"role": "user", "content": "Q"}


def reply(**entries):
    return [{"messages": [QUESTION, {"role": "assistant", "content": "A"} | entries]}]


def test_tool_calls_stored_by_column_gain_no_keys():
    expected = shown(INPUTS / "tool-calls.jsonl", max_length=1024)
    parquet = INPUTS / "tool-calls.parquet"
    dataset = datasets.Dataset.from_list(tasks.read_jsonl(INPUTS / "tool-calls.jsonl"))
    assert "null" not in "".join(expected)
    for data in (parquet, dataset, pd.read_parquet(parquet)):
        assert shown(data, max_length=1024) == expected


def test_a_null_argument_in_json_stays():
    (text,) = shown(reply(tool_calls=[{"name": "f", "arguments": {"unit": None}}]))
    assert '{"unit": null}' in text


def test_arguments_are_decoded_however_often_they_were_encoded():
    assert '"arguments": {"port": "Oban"}' in shown(INPUTS / "arguments-encoded-twice.jsonl")[0]
    thrice = json.dumps(json.dumps(json.dumps({"a": "b"})))
    assert '"arguments": {"a": "b"}' in shown(reply(tool_calls=[{"name": "f", "arguments": thrice}]))[0]


@pytest.mark.parametrize(("form", "thought"), [("field", "Add it"), ("inline", "Add it"), ("part", "Add one")])
@pytest.mark.parametrize("family", ["qwen3", "deepseek_r1_distill", "gemma4_v10", "llama3", "deepseekv3_v2"])
def test_reasoning_is_trained_on_or_refused(form, thought, family):
    file = INPUTS / f"reasoning-{form}.jsonl"
    is_shown = family != "deepseekv3_v2" and (family != "llama3" or form == "inline")
    assert (thought in trained(published(family), file, drop_reasoning=not is_shown)[0]) == is_shown
    if not is_shown:
        with pytest.raises(tk.ToolkitError, match=r"line 1: .*--drop-reasoning"):
            trained(published(family), file)


def test_replies_that_are_marked_not_to_be_learnt_are_not(capsys):
    assert trained(tasks.chat_tokenizer(), INPUTS / "message-loss-flags.jsonl") == ["0.<end>", "4.<end>", "6.<end>"]
    for mark in ({"train": "false"}, {"masked": True}, {"weight": "0"}):
        assert len(shown(reply(**mark) + reply())) == 1
    assert "is not read" not in capsys.readouterr().err


def test_a_key_that_has_no_effect_is_named_and_a_weight_or_an_image_is_refused(capsys):
    for entries, message in (({"weight": 0.5}, "Make it 0 or 1"), ({"images": ["a.png"]}, "more than text")):
        with pytest.raises(tk.ToolkitError, match=message):
            shown(reply(**entries))
    shown(reply(name="Ann"), tasks.chat_tokenizer())
    assert "'name', which is not read" in capsys.readouterr().err
    shown(reply(name="Ann"), tasks.chat_tokenizer(tasks.TURNS.replace("<end>", "{{ m.name }}<end>")))
    assert "not read" not in capsys.readouterr().err


def test_a_parts_text_is_found_under_any_usual_key():
    assert "user\nWhat follows 0?<end>" in shown(INPUTS / "parts-under-value.jsonl")[0]
    assert shown(reply(content=["A", {"type": "output_text", "text": "B"}]))[0].endswith("⟦AB<end>⟧")
    with pytest.raises(tk.ToolkitError, match=r"message 2 has content with the keys \['type', 'body'\]"):
        shown(reply(content=[{"type": "text", "body": "A"}]))


@pytest.mark.parametrize(
    ("kind", "setting", "more"),
    [
        (tk.ReplyEncoder, "prompt_column", {}),
        (tk.Seq2SeqEncoder, "source_column", {}),
        (tk.ClassificationEncoder, "text_column", {"label_column": "answer"}),
        (tk.PreferenceEncoder, "prompt_column", {"chosen_column": "answer"}),
    ],
)
def test_several_columns_make_one_input(kind, setting, more):
    rows = pd.read_csv(INPUTS / "context-question-answer.csv").assign(rejected="never")
    with pytest.raises(tk.ToolkitError, match=f"--{setting.replace('_', '-')} context,question"):
        tasks.encode(kind, tasks.chat_tokenizer(), rows, **more, **{setting: "question"})
    encoder, examples = tasks.encode(kind, tasks.chat_tokenizer(), rows, **more, **{setting: "context,question"})
    assert "The ferry leaves at nine.\n\nWhen does the ferry leave?" in encoder.show(examples[0])
    with pytest.raises(tk.ToolkitError, match="there is no column 'contxt,question'"):
        tasks.encode(kind, tasks.chat_tokenizer(), rows, **more, **{setting: "contxt,question"})


def test_several_columns_make_one_document():
    file = INPUTS / "context-question-answer.csv"
    corpus, _ = tk.load_corpora(
        tk.RecipeSettings(data=file, eval_only=True, text_column="question,answer", ignore_columns="*")
    )
    assert next(corpus.read({})).content == "When does the ferry leave?\n\nat nine"
