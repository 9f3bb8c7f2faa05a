"""Character spans, as annotation tools export them."""

import json
from types import SimpleNamespace

import pytest
import torch

import toolkit as tk
from tests.support import tasks

TEXT = "Ada Byron saw Paris, twice."
PLAIN = "No one came."
SPANS = [(0, 9, "PER"), (14, 19, "LOC")]
TAGGED = [
    ("Ada", "B-PER"),
    ("Byron", "I-PER"),
    ("saw", "O"),
    ("Paris", "B-LOC"),
    (",", "O"),
    ("twice", "O"),
    (".", "O"),
]


def studio(text, spans):
    return [{"start": start, "end": end, "text": text[start:end], "labels": [label]} for start, end, label in spans]


def named(spans, *keys):
    return [dict(zip(keys, span, strict=True)) for span in spans]


FORMS = {
    "doccano": lambda text, spans: {"id": 1, "text": text, "label": spans, "Comments": []},
    "doccano with relations": lambda text, spans: {
        "text": text,
        "entities": named(spans, "start_offset", "end_offset", "label"),
        "relations": [],
    },
    "spaCy's pairs": lambda text, spans: [text, {"entities": spans}],
    "spaCy's documents": lambda text, spans: {
        "text": text,
        "ents": named(spans, "start", "end", "label"),
        "tokens": [{"id": 0, "start": 0, "end": 2}],
    },
    "Prodigy": lambda text, spans: (
        {"text": text, "_input_hash": 1, "tokens": [{"text": "a"}], "answer": "accept"}
        | ({"spans": named(spans, "start", "end", "label")} if spans else {})
    ),
    "Label Studio, short": lambda text, spans: (
        {"text": text, "id": 1, "annotator": 1} | ({"label": studio(text, spans)} if spans else {})
    ),
    "Label Studio": lambda text, spans: {
        "id": 1,
        "annotations": [{"result": [{"type": "labels", "value": value} for value in studio(text, spans)]}],
        "data": {"sentence": text},
    },
}


def tagged(data):
    encoder, examples = tasks.encode(tk.TaggingEncoder, tasks.tokenizer("<s> $A </s>"), data)
    return [[(w, encoder.labels[t]) for w, t in zip(e["words"], e["tags"], strict=True)] for e in examples], examples


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("order", [1, -1])
def test_each_tools_export_gives_the_same_tags(form, order, tmp_path):
    rows = [FORMS[form](TEXT, SPANS), FORMS[form](PLAIN, [])][::order]
    (tmp_path / "export.json").write_text(json.dumps(rows))
    found, examples = tagged(tmp_path / "export.json")
    assert found[::order] == [TAGGED, [(word, "O") for word in ("No", "one", "came", ".")]]
    assert bytes(examples[::order][0]["windows"][0]["input_ids"][1:-1]).decode() == TEXT


def test_spans_in_a_csv_cell_are_read(tmp_path):
    (tmp_path / "export.csv").write_text(f'text,label\n"{TEXT}","{SPANS}"\n')
    assert tagged(tmp_path / "export.csv")[0] == [TAGGED]


def test_what_is_widened_overlapped_or_rejected_is_counted(capsys):
    spans = named([(0, 9, "PER"), (4, 9, "LOC"), (14, 17, "LOC")], "start", "end", "label")
    rows = [{"text": TEXT, "spans": spans, "_input_hash": 1, "answer": answer} for answer in ("accept", "reject")]
    assert tagged(rows)[0] == [TAGGED]
    notes = capsys.readouterr().err
    assert all(words in notes for words in ("whole words: 1", "hold no word: 1", "in annotation: 1"))


def test_a_span_inside_a_longer_one_counts_as_missed():
    rows = [{"text": "Bank of Chad opens", "label": [[0, 12, "ORG"], [8, 12, "LOC"]]}]
    encoder, examples = tasks.encode(tk.TaggingEncoder, tasks.tokenizer("<s> $A </s>"), rows)
    objective = tk.Tagging(encoder.tokenizer, encoder.labels)
    batch = objective.collate(examples)
    logits = torch.zeros(1, batch["input_ids"].shape[1], len(encoder.labels))
    logits[0, batch["places"][0], batch["tags"][0]] = 1
    loss = objective.loss_from_output(torch.nn.Module(), batch, SimpleNamespace(logits=logits))
    assert objective.metrics(loss) == pytest.approx({"precision": 1, "recall": 1 / 2, "f1": 2 / 3, "accuracy": 1})
    assert objective.details(loss.predictions)["per_class"]["LOC"]["support"] == 1


def test_several_annotations_of_a_text_must_agree():
    row = FORMS["Label Studio"](TEXT, SPANS)
    assert tagged([row | {"annotations": row["annotations"] * 2}])[0] == [TAGGED]
    other = FORMS["Label Studio"](TEXT, SPANS[:1])["annotations"]
    with pytest.raises(tk.ToolkitError, match="2 annotations differ"):
        tagged([row | {"annotations": other + row["annotations"]}])


def test_offsets_in_utf_16_and_text_without_spaces_are_read():
    rows = [{"text": "😀 Ada ran", "label": [{"start": 3, "end": 6, "text": "Ada", "labels": ["PER"]}]}]
    rows += [{"text": "我在北京", "label": [[2, 4, "LOC"]]}]
    assert tagged(rows)[0] == [
        [("😀", "O"), ("Ada", "B-PER"), ("ran", "O")],
        [("我", "O"), ("在", "O"), ("北", "B-LOC"), ("京", "I-LOC")],
    ]


@pytest.mark.parametrize(
    ("span", "message"),
    [
        ([20, 40, "X"], "not within the text's 27 characters"),
        ([0, 3], "must have a start, an end and one label"),
        ({"start": 0, "end": 2, "text": "Ada", "label": "X"}, "'Ada' is not at 0 to 2"),
    ],
)
def test_a_span_that_does_not_fit_is_named_with_its_line(span, message, tmp_path):
    rows = [{"text": TEXT, "label": SPANS}, {"text": TEXT, "label": [span]}]
    with pytest.raises(tk.ToolkitError, match=f"line 2: .*{message}"):
        tagged(tasks.write_jsonl(tmp_path / "export.jsonl", rows))
