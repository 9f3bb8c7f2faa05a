"""Rows are selected with --where, and a column of verdicts or of text is used, ignored or refused."""

from collections import Counter

import datasets
import pandas as pd
import pytest

import toolkit as tk
from tests.support import tasks

ROWS = {
    "classify": lambda n: {"text": f"text {n}", "label": ["a", "b", "c"][n % 3]},
    "finetune": lambda n: {"prompt": f"Where is kettle {n}?", "completion": f"In room {n}."},
    "seq2seq": lambda n: {"source": f"text {n}", "target": f"Text {n}"},
    "preference": lambda n: {"prompt": f"text {n}", "chosen": "yes", "rejected": "no"},
    "tag": lambda n: {"tokens": ["text", str(n)], "tags": ["O", "B-X"]},
    "embed": lambda n: {"question1": f"text {n}", "question2": f"other {n}"},
    "pretrain": lambda n: {"text": f"text {n}"},
}
ENCODERS = {"classify": tk.ClassificationEncoder, "finetune": tk.ReplyEncoder, "seq2seq": tk.Seq2SeqEncoder}
ENCODERS |= {"preference": tk.PreferenceEncoder, "tag": tk.TaggingEncoder}
PASSAGE = "The kettle is kept in the attic, behind the ladder."


def table(name, **columns):
    """Six rows, in which each further column goes round its values."""
    return [ROWS[name](n) | {key: cells[n % len(cells)] for key, cells in columns.items()} for n in range(6)]


def selected(name, data, streaming=False, **changes):
    """The numbers of the rows that are read."""
    if name == "pretrain":
        settings = tk.RecipeSettings(data=data, eval_only=True, **changes)
        documents = tk.load_corpora(settings, streaming=streaming)[1][""].read(Counter())
        return sorted(int(document.content.split()[-1]) for document in documents)
    return [example["index"] for example in tasks.encode(ENCODERS[name], tasks.chat_tokenizer(), data, **changes)[1]]


@pytest.mark.parametrize("name", [*ENCODERS, "pretrain"])
def test_rejected_rows_stop_every_recipe_until_they_are_selected_or_ignored(name):
    rows = table(name, review=["accept", "accept", "accept", "accept", "reject", "ignore"])
    with pytest.raises(tk.ToolkitError, match=r"(?s)--where review=accept.*--ignore-columns review"):
        selected(name, rows)
    assert selected(name, rows, where=["review=accept"]) == [0, 1, 2, 3]
    for pattern in ("review", "rev*", "*", "other,Review"):
        assert len(selected(name, rows, ignore_columns=[pattern])) == 6


@pytest.mark.parametrize("name", ["finetune", "pretrain"])
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (["flag=TRUE"], [0, 1, 2]),
        (["Flag=1.0", "lang=en"], [0, 2]),
        (["flag=0", "flag="], [3, 4, 5]),
        (["meta.zip=007"], [1, 3, 5]),
    ],
)
def test_values_are_compared_by_what_they_mean(name, where, expected):
    flags = [True, "1", 1.0, "False", 0, None]
    rows = table(name, flag=flags, lang=[" EN", "de"], meta=[{"zip": 7}, {"zip": "007"}])
    assert selected(name, rows, where=where, ignore_columns=["*"]) == expected


@pytest.mark.parametrize("value", ["odd", "1"])
def test_a_class_is_selected_by_name_or_id_in_every_kind_of_source(tmp_path, value):
    data = datasets.Dataset.from_list(table("pretrain", kind=[0, 1]))
    data = data.cast_column("kind", datasets.ClassLabel(names=["even", "odd"]))
    data.to_parquet(tmp_path / "a.parquet")
    where = [f"kind={value}"]
    for source in (data, tmp_path / "a.parquet"):
        assert selected("finetune", source, where=where) == selected("pretrain", source, where=where) == [1, 3, 5]
    for source in (data, tmp_path / "a.parquet", data.to_iterable_dataset(2)):
        assert selected("pretrain", source, streaming=True, where=where) == [1, 3, 5]


@pytest.mark.parametrize("name", ["classify", "pretrain"])
@pytest.mark.parametrize(
    ("where", "message"),
    [
        (["language=en"], "no column 'language'.*'lang'"),
        (["lang=en", "lang=fr"], "No row.*lang=fr"),
        (["lang=de", "text=text 0"], "No row"),
        (["lang"], "COLUMN=VALUE"),
        (["lang!=en"], "COLUMN=VALUE"),
    ],
)
def test_a_condition_that_selects_nothing_is_an_error(name, where, message):
    with pytest.raises(tk.ToolkitError, match=message):
        selected(name, table(name, lang=["en", "de"]), where=where)


def test_a_file_to_score_or_predict_is_selected_from_if_it_has_the_column():
    data = table("finetune", lang=["en", "de"])
    for other, expected in ((table("finetune"), 6), (data, 3)):
        changes = {"where": ["lang=en"], "allow_overlap": True, "data": data, "max_length": 99}
        for use in ("eval_data", "predict"):
            settings = tk.ReplySettings(**changes | {use: [*other]})
            assert len(tk.load_examples(tk.ReplyEncoder(tasks.chat_tokenizer(), settings))[1][""]) == expected
    with pytest.raises(tk.ToolkitError, match="no column 'lang'"):
        tk.load_corpora(tk.RecipeSettings(data=[data, table("finetune")], where=["lang=en"]))


@pytest.mark.parametrize(
    ("name", "column", "cells"),
    [
        ("finetune", "kto_tag", [1, 1, 1, 1, 1, 0]),
        ("finetune", "label", [False]),
        ("finetune", "desirable", ["Yes", "No"]),
        ("finetune", "y", ["yes", "no"]),
        ("finetune", "rating", [5, 1, 3]),
        ("finetune", "userFeedback", ["thumbs_up", "thumbs_down"]),
        ("finetune", "meta", [{"is_correct": True}, {"is_correct": False}]),
        ("seq2seq", "status", ["Approved", "Rejected"]),
        ("preference", "label", [0, 1]),
        ("classify", "is_deleted", [0, 0, 1]),
        ("classify", "label_correct", [True, False]),
        ("finetune", "quality", ["high", "low"]),
        ("classify", "split", ["train", "train", "test"]),
        ("pretrain", "keep", [True, False]),
    ],
)
def test_a_verdict_is_known_by_its_name_or_its_values(tmp_path, name, column, cells):
    rows = table(name, **{column: cells})
    pd.json_normalize(rows).to_csv(tmp_path / "a.csv", index=False)
    for data in (rows, tmp_path / "a.csv"):
        with pytest.raises(tk.ToolkitError, match=f"'{column}.*verdict"):
            selected(name, data)


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("is_duplicate", [0, 1]),
        ("label", ["entailment", "neutral"]),
        ("score", [0.2, 4.5]),
        ("kind", ["positive", "hard_negative"]),
    ],
)
def test_embedding_takes_no_graded_pair_for_a_match(tmp_path, column, cells):
    data = tasks.write_jsonl(tmp_path / "pairs.jsonl", table("embed", **{column: cells}))
    values = tasks.workplace("embed", tmp_path) | {"data": data, "prepare_only": True}
    with pytest.raises(tk.ToolkitError, match="--where"):
        tasks.run("embed", values)


@pytest.mark.parametrize("name", [*ENCODERS, "pretrain"])
def test_ordinary_metadata_is_not_refused(name):
    columns = {
        "id": [0, 1],
        "url": ["https://example.org/a b"],
        "when": ["Mon Jan 5 10:00:00 UTC 2020"],
        "source_name": ["The Journal of the Society of Kettle Makers"],
        "category": ["Home and garden", "Tools"],
        "subject": ["high school biology"],
        "status": ["accept"],
        "is_valid": [True],
        "score": [0.5],
        "meta": [{"page": 1, "language": "en"}],
    }
    assert len(selected(name, table(name, **columns))) == 6


def test_the_usual_layouts_of_the_hub_are_not_refused():
    def chat(row, reply):
        return [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": reply}]

    rows = table("finetune")
    graded = {"score_chosen": [8, 9], "score_rejected": [1, 2]}
    layouts = [
        ("finetune", [row | {"text": f"Ask: {row['prompt']}\nReply: {row['completion']}"} for row in rows]),
        ("finetune", [{"prompt": row["prompt"], "messages": chat(row, PASSAGE)} for row in rows]),
        ("preference", [row | {"messages": chat(row, "yes")} for row in table("preference", **graded)]),
        ("classify", table("classify", label_text=["entailment", "neutral", "contradiction"], rating=[1, 5])),
        ("pretrain", table("pretrain", label=[0, 1], score=[2.5, 3.5], title=["Kettle", "History of tea"])),
    ]
    for name, data in layouts:
        assert len(selected(name, data)) == 6


@pytest.mark.parametrize(
    ("name", "flag", "own"),
    [("finetune", "prompt", "prompt"), ("classify", "text", "text"), ("seq2seq", "source", "source")],
)
@pytest.mark.parametrize(("column", "cell"), [("context", "the attic"), ("story", PASSAGE), ("facts", [PASSAGE])])
def test_text_that_only_a_later_record_has_is_joined_or_refused(name, flag, own, column, cell):
    rows = table(name)
    rows[4][column] = cell
    with pytest.raises(tk.ToolkitError, match=f"(?s)row 5.*--{flag}-column {column},{own}.*--ignore-columns {column}"):
        selected(name, rows)
    tokenizer = tasks.chat_tokenizer()
    _, examples = tasks.encode(ENCODERS[name], tokenizer, rows, **{f"{flag}_column": f"{column},{own}"})
    assert ["attic" in tokenizer.decode(example["input_ids"]) for example in examples] == [n == 4 for n in range(6)]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("passage", [PASSAGE, "水壶放在阁楼里的梯子后面"])
def test_pretraining_refuses_unused_text_too(streaming, passage):
    rows = table("pretrain")[:1] + table("pretrain", abstract=[passage])[1:]
    with pytest.raises(tk.ToolkitError, match="no column 'abstrct,text'"):
        selected("pretrain", rows, streaming, text_column="abstrct,text", ignore_columns=["*"])
    with pytest.raises(tk.ToolkitError, match="--text-column abstract,text"):
        selected("pretrain", rows, streaming)
    assert len(selected("pretrain", rows, streaming, text_column="abstract,text")) == 6


def test_a_column_that_is_ignored_by_name_is_not_read_but_predictions_keep_it():
    rows = [{"instruction": "Say it.", "input": "secret", "output": "It.", "story": PASSAGE, "keep": 0}]
    tokenizer = tasks.chat_tokenizer()
    for ignored, is_read in ((["*"], True), (["input", "*"], False)):
        _, (example,) = tasks.encode(tk.ReplyEncoder, tokenizer, rows, ignore_columns=ignored)
        assert ("secret" in tokenizer.decode(example["input_ids"])) == is_read
    settings = tk.ReplySettings(predict=rows, ignore_columns=["input"], max_length=99)
    assert tk.load_examples(tk.ReplyEncoder(tokenizer, settings))[1][""][0]["record"] == rows[0]


def test_predicting_needs_every_column_that_training_joined():
    settings = tk.ReplySettings(predict=[{"question": "Where?"}], prompt_column="context,question", max_length=99)
    with pytest.raises(tk.ToolkitError, match="no column 'context,question'"):
        tk.load_examples(tk.ReplyEncoder(tasks.chat_tokenizer(), settings))
