"""What is trained on is the user's text, or it is refused."""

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


@pytest.mark.parametrize(("form", "thought"), [("field", "Add it"), ("inline", "Add it")])
@pytest.mark.parametrize("family", ["qwen3", "deepseek_r1_distill", "gemma4_v10", "llama3", "deepseekv3_v2"])
def test_reasoning_is_trained_on_or_refused(form, thought, family):
    file = INPUTS / f"reasoning-{form}.jsonl"
    is_shown = family != "deepseekv3_v2" and (family != "llama3" or form == "inline")
    assert (thought in trained(published(family), file, drop_reasoning=not is_shown)[0]) == is_shown
    if not is_shown:
        with pytest.raises(tk.ToolkitError, match=r"line 1: .*--drop-reasoning"):
            trained(published(family), file)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (INPUTS / "message-loss-flags.jsonl", '"weight": 0 leaves it out'),
        (reply(masked=True), "has 'masked'"),
        (reply(weight=0.5), "has 'weight'"),
        (reply(images=["a.png"]), "has 'images'"),
        (reply(function_call={"name": "f"}), "has 'function_call'"),
        (INPUTS / "parts-under-value.jsonl", "must hold a string, or parts"),
        (INPUTS / "reasoning-part.jsonl", "must hold a string, or parts"),
        (INPUTS / "arguments-encoded-twice.jsonl", "an object of arguments"),
    ],
)
def test_another_dialect_is_refused_with_the_expected_form(data, message):
    with pytest.raises(tk.ToolkitError, match=message):
        shown(data)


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
