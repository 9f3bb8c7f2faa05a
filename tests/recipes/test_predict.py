"""`--predict` gives what the exported model gives when it is used plainly."""

import csv
import json
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import toolkit as tk
from recipes import classify, finetune, images
from tests.support import tasks
from tests.support.processes import launch

TEXTS = ["ka lo", "a much longer text, with more words in it", "mi", "=1+1", "naïve café"]


def trained(name, folder, **changes):
    """Settings with which to predict from a short run's export."""
    values = tasks.workplace(name, folder)
    tasks.run(name, values | {"steps": 1} | changes)
    kept = {key: values[key] for key in ("precision", "max_new_tokens") if key in values}
    return kept | {"model": folder / "run/model", "output_dir": folder / "out", "batch_size": 2}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return trained("classify", tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def classifier(export, tmp_path):
    """Settings with which to predict from an export that several tests share."""
    return export | {"output_dir": tmp_path / "out"}


def predicted(name, values, data, **changes):
    return tasks.read_jsonl(Path(tasks.run(name, values, predict=data, **changes)["path"]))


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_classes_come_by_name_in_the_inputs_order_with_its_other_columns(lora_rank, tmp_path):
    values = trained("classify", tmp_path, lora_rank=lora_rank)
    rows = [{"sku": f"00{n}", "text": text, "prediction": "old"} for n, text in enumerate([*TEXTS, " "])]
    lines = predicted("classify", values, tasks.write_jsonl(tmp_path / "new.jsonl", rows))
    assert [(line["sku"], line["text"], line["input_prediction"]) for line in lines] == [(*r.values(),) for r in rows]
    model = tasks.load("classify", values["model"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(values["model"])
    for line in lines[:-1]:
        expected = tasks.logits("classify", model, tokenizer.encode(line["text"]))[0].softmax(0)
        by_name = dict(zip(["maybe", "no", "yes"], expected.tolist(), strict=True))
        assert line["probabilities"] == pytest.approx(by_name, abs=1e-5)
        assert line["prediction"] == max(by_name, key=by_name.get)
    assert lines[-1]["prediction"] is None


def test_a_list_or_a_frame_gets_the_files_predictions_back_and_the_run_is_untouched(classifier):
    run = classifier["model"].parent
    expected = [line["probabilities"] for line in predicted("classify", classifier, [{"text": t} for t in TEXTS])]
    before = {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]}
    frame = pd.DataFrame({"text": TEXTS, "n": range(5)}, index=pd.MultiIndex.from_arrays([[*"bbaab"], [3, 3, 1, 0, 3]]))
    for source, data in [(run, TEXTS), (run / "model", frame.to_dict("records")), (run, frame["text"]), (run, frame)]:
        found = tk.predict_with(classify, source, data, batch_size=2, micro_batch_size=2)
        assert found["probabilities"].tolist() == expected
        assert found.index.equals(pd.RangeIndex(5) if isinstance(data, list) else frame.index)
    frame.iloc[1, 0] = None
    assert tk.predict_with(classify, run, frame)["prediction"].isna().tolist() == [False, True, False, False, False]
    with pytest.raises(tk.ToolkitError, match="row 3: 'text' should be text"):
        tk.predict_with(classify, run, frame.assign(text=["a", "b", {"c": 1}, "d", "e"]))
    for single in ("ka lo", [{"role": "user", "content": "ka lo"}]):
        with pytest.raises(tk.ToolkitError, match="Put a single input in a list"):
            tk.predict_with(classify, run, single)
    assert {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]} == before
    assert torch.is_grad_enabled()


def test_images_in_memory_are_predicted_as_their_files_are(tmp_path):
    values = trained("images", tmp_path)
    picture = Image.open(tmp_path / "valid/red/0.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was turned.
    picture.save(tmp_path / "valid/turned.jpg", exif=exif)
    picture.convert("CMYK").save(tmp_path / "valid/print.jpg")
    lines = predicted("images", values, tmp_path / "valid")
    paths = [tmp_path / "valid" / line["image"] for line in lines]
    for data in (paths, list(map(Image.open, paths))):
        found = tk.predict_with(images, tmp_path / "run", data, batch_size=2)
        assert found["probabilities"].tolist() == [line["probabilities"] for line in lines]


@pytest.mark.parametrize("label", [lambda n: ["a", "b", "c"][: n % 3 + 1], lambda n: n / 7])
def test_several_labels_and_numbers_are_predicted_as_they_were_scored(label, tmp_path):
    rows = [row | {"label": label(n)} for n, row in enumerate(tasks.records("classify", 12))]
    values = trained("classify", tmp_path, data=rows, eval_data=rows, allow_overlap=True)
    scored = tasks.read_jsonl(tmp_path / "run/predictions.jsonl")
    for line, expected in zip(predicted("classify", values, rows), scored, strict=True):
        assert line["prediction"] == pytest.approx(expected["prediction"], abs=1e-5)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("new.txt", "ka lo\n\nmi, ka\n"),
        ("new.csv", 'id,body\n1,ka lo\n2,\n3,"mi, ka"\n'),
        ("new.txt", "id\twords\n1\tka lo\n2\t\n3\tmi, ka\n"),
        ("new.json", '["ka lo", "", "mi, ka"]'),
    ],
)
def test_any_format_is_read_and_a_blank_row_keeps_its_place(file, content, classifier, tmp_path):
    (tmp_path / file).write_text(content)
    expected = predicted("classify", classifier, [{"text": text} for text in ("ka lo", "", "mi, ka")])
    found = predicted("classify", classifier, tmp_path / file)
    assert [line.get("probabilities") for line in found] == [line.get("probabilities") for line in expected]


def test_in_csv_a_formula_stays_text(classifier, tmp_path):
    values = classifier | {"predict_format": "csv"}
    rows = [{"text": text, "@note": note} for text, note in zip(TEXTS, ["-5", "+cmd", 'a,"b"\nc', -2, ""], strict=True)]
    lines = predicted("classify", values, rows)
    with (tmp_path / "out/predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert [row["text"] for row in table] == [*TEXTS[:3], "'=1+1", TEXTS[4]]
    assert [row["'@note"] for row in table] == ["-5", "'+cmd", 'a,"b"\nc', "-2", ""]
    assert [float(row["probabilities.yes"]) for row in table] == [line["probabilities"]["yes"] for line in lines]


def test_earlier_predictions_are_kept_unless_they_are_the_same_or_overwritten(classifier, tmp_path):
    values = classifier | {"predict_format": "csv"}
    out = tmp_path / "out"
    first, second = (tasks.write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name}]) for name in ("may", "june"))

    def names():
        return sorted(path.name for path in out.glob("*predictions*"))

    of_may = predicted("classify", values, first)
    predicted("classify", values, first)
    assert names() == ["predictions.csv", "predictions.jsonl"]
    (out / "predictions.csv").write_text("my corrections")
    of_june = predicted("classify", values, second, predict_format="jsonl")
    assert names() == ["may-predictions.csv", "may-predictions.jsonl", "predictions.jsonl"]
    assert tasks.read_jsonl(out / "may-predictions.jsonl") == of_may
    assert (out / "may-predictions.csv").read_text() == "my corrections"

    (tmp_path / "other").mkdir()
    other = trained("classify", tmp_path / "other", seed=1)["model"]
    assert predicted("classify", values, second, model=other) != of_june
    assert tasks.read_jsonl(out / "june-predictions.jsonl") == of_june

    (out / "predictions.jsonl").write_text("my corrections")
    before = names()
    assert predicted("classify", values, first, overwrite=True) == of_may
    assert names() == sorted([*before, "edited-predictions.jsonl"])
    assert (out / "edited-predictions.jsonl").read_text() == "my corrections"


def test_a_runs_own_predictions_and_the_input_are_never_replaced(tmp_path):
    values = trained("classify", tmp_path)
    before = {path: path.read_bytes() for path in (tmp_path / "run").glob("*.*")}
    results = tasks.run("classify", values, predict=[{"text": "ka"}], output_dir=tmp_path / "run", overwrite=True)
    assert results == {"path": str(tmp_path / "run/predict/predictions.jsonl"), "records": 1}
    assert {path: path.read_bytes() for path in before} == before
    with pytest.raises(tk.ToolkitError, match="which --predict needs"):
        tasks.run("classify", values, predict=results["path"], output_dir=tmp_path / "run")


@pytest.mark.parametrize("name", ["classify", "tag", "images"])
def test_a_model_with_no_trained_head_is_refused(name, tmp_path):
    values = tasks.workplace(name, tmp_path)
    with pytest.raises(tk.ToolkitError, match="no trained head"):
        tasks.run(name, values, predict=values["eval_data"])


def test_tags_become_spans_of_the_text_however_the_words_are_given(tmp_path):
    values = trained("tag", tmp_path)
    scored = tasks.read_jsonl(tmp_path / "run/predictions.jsonl")
    sentences = [line["tokens"] for line in scored]
    (tmp_path / "words.txt").write_text("".join("\n".join(words) + "\n\n" for words in sentences))
    listed = predicted("tag", values, [{"tokens": words} for words in sentences])
    assert [line["predicted_tags"] for line in listed] == [line["prediction"] for line in scored]
    assert predicted("tag", values, tmp_path / "words.txt") == listed
    for line in listed:
        tags = line["predicted_tags"]
        begins = [
            tag == "B-X" or (tag == "I-X" and before == "O") for before, tag in zip(["O", *tags], tags, strict=False)
        ]
        starts = [len(" ".join([*line["tokens"][:at], ""])) for at, flag in enumerate(begins) if flag]
        assert [span["start"] for span in line["prediction"]] == starts
    (tmp_path / "texts.txt").write_text("".join(f"  {'  '.join(words)}\n" for words in sentences))
    spans = [
        (line["text"], span) for line in predicted("tag", values, tmp_path / "texts.txt") for span in line["prediction"]
    ]
    assert spans
    assert all(text[span["start"] : span["end"]] == span["text"] == span["text"].strip() for text, span in spans)


@pytest.mark.parametrize("name", ["finetune", "preference", "distill", "grpo"])
def test_a_language_model_replies_as_it_does_to_its_chat_template(name, tmp_path):
    """The export remembers that it was trained on chats."""
    values = trained(name, tmp_path, as_chat=True) | {"max_new_tokens": 5}
    model = tasks.load(name, values["model"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(values["model"])
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    expected = []
    for chat in chats:
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        reply = model.generate(ids, do_sample=False, max_new_tokens=5)[0, ids.shape[1] :]
        expected.append(tokenizer.decode([t for t in reply if t not in model.generation_config.eos_token_id]).strip())
    answered = [{"messages": [*chat, {"role": "assistant", "content": "not shown"}]} for chat in chats]
    for data in ([{"question": text} for text in TEXTS], answered):
        assert [line["prediction"] for line in predicted(name, values, data)] == expected
    for data in (TEXTS, chats) if name == "finetune" else ():
        assert tk.predict_with(finetune, tmp_path / "run", data, max_new_tokens=5)["prediction"].tolist() == expected


def test_an_encoder_decoder_gets_the_prefix_that_it_was_trained_with(tmp_path):
    values = trained("seq2seq", tmp_path, prefix="say: ")
    scored = tasks.read_jsonl(tmp_path / "run/predictions.jsonl")
    (tmp_path / "new.en").write_text("".join(line["source"] + "\n" for line in scored))
    lines = predicted("seq2seq", values, tmp_path / "new.en")
    assert [line["prediction"] for line in lines] == [line["prediction"] for line in scored]


def test_vectors_are_those_of_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    values = trained("embed", tmp_path, query_prompt="q: ", document_prompt="d: ")
    model = SentenceTransformer(str(values["model"]), device="cpu")
    for column, encode in (("query", model.encode_query), ("text", model.encode_document)):
        lines = predicted("embed", values, [{column: text} for text in TEXTS])
        found = torch.tensor([line["prediction"] for line in lines])
        torch.testing.assert_close(found, encode(TEXTS, convert_to_tensor=True))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shard"), [("classify", False), ("finetune", True)])
def test_the_file_is_the_same_on_any_number_of_processes(name, shard, tmp_path):
    """It has more records than are held at once."""
    values = trained(name, tmp_path) | {"batch_size": 16} | ({"max_new_tokens": 2} if name == "finetune" else {})
    rows = [{"text": row["text"], "n": n} for n, row in enumerate(tasks.records("classify", 1030))]
    values["predict"] = tasks.write_jsonl(tmp_path / "new.jsonl", rows)
    tasks.run(name, values)
    launch(3, tasks.run, name, values, output_dir=tmp_path / "three", shard=shard)
    text = (tmp_path / "three/predictions.jsonl").read_text()
    assert text == (tmp_path / "out/predictions.jsonl").read_text()
    assert [json.loads(line)["n"] for line in text.splitlines()] == list(range(1030))


def test_the_columns_that_were_trained_on_are_the_ones_read(tmp_path):
    rows = [row | {"title": row["text"][::-1]} for row in tasks.records("classify", 9)]
    values = trained(
        "classify", tmp_path, data=rows, eval_data=rows, allow_overlap=True, text_column="title", ignore_columns="*"
    )
    expected = [line["probability"] for line in tasks.read_jsonl(tmp_path / "run/predictions.jsonl")]
    for data in (rows, [{"text": row["title"]} for row in rows]):
        found = [max(line["probabilities"].values()) for line in predicted("classify", values, data)]
        assert found == pytest.approx(expected, abs=1e-5)
    with pytest.raises(tk.ToolkitError, match="holds what --predict wrote"):
        tasks.run("classify", values, eval_data=rows, eval_only=True, ignore_columns="*")


def test_a_model_of_pairs_refuses_single_texts(tmp_path):
    rows = [row | {"text_pair": "ka"} for row in tasks.records("classify", 9)]
    values = trained("classify", tmp_path, data=rows, eval_data=rows, allow_overlap=True)
    with pytest.raises(tk.ToolkitError, match="trained on pairs"):
        predicted("classify", values, [{"text": "ka"}])


@pytest.mark.parametrize(
    ("labels", "changes", "scored", "unknown"),
    [
        (["no", "maybe", "yes"], {}, ["yes", "never"], "never"),
        ([0, 1, 2], {}, [2, 3], "3"),
        ([1, 2, 3], {}, [1, 0], "0"),
        ([1, 2, 3], {"label_names": ["1", "2", "3"]}, [1, 0], "0"),
        ([["a"], ["a", "b"], []], {}, [["b"], ["a", "c"]], "c"),
        ([0, 1, 1], {"task": "binary"}, [1, 2], "2"),
    ],
)
def test_scoring_refuses_a_label_that_the_export_lacks(labels, changes, scored, unknown, tmp_path):
    rows = [row | {"label": labels[n % 3]} for n, row in enumerate(tasks.records("classify", 12))]
    values = trained("classify", tmp_path, data=rows[:9], eval_data=rows[9:], **changes)
    rows = [{"text": text, "label": label} for text, label in zip(TEXTS, scored, strict=False)]
    file = tasks.write_jsonl(tmp_path / "new.jsonl", rows)
    for flag in ("data", "eval_data"):
        with pytest.raises(tk.ToolkitError, match=f"line 2: .* has no label '{unknown}'"):
            tasks.run("classify", values | {flag: file}, eval_only=True)
