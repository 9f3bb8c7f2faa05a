import json
import os
import zipfile
from collections import Counter
from pathlib import Path

import datasets
import pytest

import toolkit as tk


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def read(spec, evaluation=False):
    """The documents that `spec` gives as --data or as --eval-data, with nothing held out."""
    sources = {"data": [{"text": "other"}], "eval_data": [spec]} if evaluation else {"data": [spec]}
    train, scored = tk.load_corpora(tk.RecipeSettings(**sources, eval_only=True, ignore_columns=["*"]))
    return [document.content for document in (scored[""] if evaluation else train).read(Counter())]


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def test_a_folder_gives_its_text_in_name_order_and_tells_what_it_left_out(capsys):
    write({"d/b.txt": "b", "d/a/z.py": "a", "d/c": "c", "d/.hidden": "no", "d/.git/x": "no"})
    write({"d/logo.png": "\x89PNG\0\0\0\rIHDR", "d/table.csv": "no"})
    Path("d/loop").symlink_to(".")
    Path("d/gone").symlink_to("nowhere")
    assert read("d") == ["a", "b", "c"]
    assert "3 (gone, logo.png, table.csv)" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["b.xls", "b.pdf", "b.arrow", "b.jsonl", "b.zip"])
def test_a_file_that_may_hold_data_is_not_passed_over_unless_it_was_converted(name):
    write({"d/a.txt": "a", f"d/{name}": "\0\0\0\0abc"})
    with pytest.raises(tk.ToolkitError, match=f"d/{name} is"):
        read("d")
    write({"d/b.txt": "b"})
    assert read("d") == ["a", "b"]


def test_a_table_or_an_archive_of_more_text_is_read_beside_text_files():
    write({"d/a.txt": "a", "d/b.txt": "b", "d/c.csv": "text\nc\n", "d/index.csv": "file,year\na.txt,1\n"})
    with zipfile.ZipFile("d/more.zip", "w") as archive:
        archive.writestr("a.txt", "more")
    assert read("d") == ["a", "b", "c", "more"]


def test_a_readme_is_text_among_text_and_a_description_among_records():
    write({"text/README.md": "r", "text/a.md": "a", "records/README.md": "r", "records/a.jsonl": lines("a")})
    assert (read("text"), read("records")) == (["r", "a"], ["a"])


def test_a_glob_gives_each_match_once():
    write({"me@home/a.txt": "a", "me@home/b.md": "b", "me@home/sub/c.txt": "c"})
    assert read("me@home/*.txt") == ["a"]
    assert read("*/**/*.txt") == ["a", "c"]
    assert read("me@home/**") == ["a", "b", "c"]


def test_a_file_whose_name_looks_like_a_pattern_or_a_home_is_that_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write({"a[1].txt": "literal", "a1.txt": "pattern", "~notes.txt": "notes"})
    assert read("a[1].txt") + read("~/a1.txt") + read("~notes.txt") == ["literal", "pattern", "notes"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("missing.txt", "no file or folder missing.txt"),
        ("./missing", "no file or folder"),
        ("~nobody-at-all/a", "no file or folder"),
        ("*.none", "no file or folder"),
        ("", "empty string"),
        ("a.xls", "Save it as .xlsx or .csv"),
        ("a.bin", "NUL bytes"),
        ("empty", "has no data files"),
        ("pipe", "a pipe"),
        ("someone/corpus", "could not be loaded as a data set"),
    ],
)
def test_a_source_that_cannot_be_read_is_refused_with_the_cause(spec, message):
    write({"a.xls": "old", "a.bin": "\0\0\0\0abc"})
    os.mkdir("empty")
    os.mkfifo("pipe")
    with pytest.raises(tk.ToolkitError, match=message):
        read(spec)


def saved(*texts):
    return datasets.Dataset.from_dict({"n": range(len(texts)), "text": texts})


def test_a_saved_data_set_gives_its_rows():
    saved("a", "b").save_to_disk("one")
    assert read("one") == ["a", "b"]
    with pytest.raises(tk.ToolkitError, match="saved with no split"):
        read("one@test")


def test_saved_ids_in_a_tensor_format_are_read_as_ids():
    rows = datasets.Dataset.from_dict({"input_ids": [[5, 6, 0]], "attention_mask": [[1, 1, 0]], "n": [1]})
    rows.with_format("torch", columns=["input_ids"]).save_to_disk("ids")
    assert read("ids") == [[5, 6]]


def test_training_takes_the_train_split_and_evaluation_never_falls_back_on_it():
    datasets.DatasetDict(train=saved("t"), test=saved("x"), validation=saved("v")).save_to_disk("all")
    datasets.DatasetDict(train=saved("t")).save_to_disk("lone")
    assert (read("all"), read("all", evaluation=True), read("all@test")) == (["t"], ["v"], ["x"])
    with pytest.raises(tk.ToolkitError, match="has the splits train"):
        read("lone", evaluation=True)


CARD = """---
configs:
- config_name: en
  default: true
  data_files: [{split: train, path: en/train.jsonl}, {split: validation, path: en/valid.jsonl}]
- config_name: fr
  data_files: [{split: train, path: fr/train.jsonl}]
---
"""


def test_a_hub_data_sets_config_split_and_slice_are_honoured():
    write({"set/README.md": CARD, "set/fr/train.jsonl": lines("un")})
    write({"set/en/train.jsonl": lines("a", "b", "c", "d"), "set/en/valid.jsonl": lines("v")})
    assert read("set@train") == ["a", "b", "c", "d"]
    assert read("set:en@train[:50%]") == ["a", "b"]
    assert read("set:fr") == ["un"]
    assert read("set:en", evaluation=True) == ["v"]
    with pytest.raises(tk.ToolkitError, match=r"'de' not found.*'fr'"):
        read("set:de")


@pytest.mark.parametrize("spec", ["saved", "set@train"])
def test_an_edited_data_set_has_another_key(spec):
    keys = []
    for number, text in enumerate(["one", "two", "two"]):
        if number < 2:
            saved(text).save_to_disk("saved")
            write({"set/train.jsonl": lines(text)})
        keys.append(tk.load_corpora(tk.RecipeSettings(data=spec, eval_only=True))[0].key)
        assert read(spec) == [text]
    assert keys[0] != keys[1] == keys[2]


def test_slices_of_one_split_have_their_own_keys():
    write({"set/train.jsonl": lines("a", "b")})
    train, scored = tk.load_corpora(tk.RecipeSettings(data="set@train[:1]", eval_data="set@train[1:]"))
    assert train.key != scored[""].key
    assert [item.content for part in (train, scored[""]) for item in part.read(Counter())] == ["a", "b"]


def test_a_folder_of_tables_is_read_and_the_archive_beside_its_files_is_not():
    write({"d/a.csv": "text\na\n", "d/b.tsv": "id\ttext\n1\tb\n", "d/README.md": "r", "e/a.txt": "a"})
    with zipfile.ZipFile("e/all.zip", "w") as archive:
        archive.writestr("a.txt", "a")
    assert (read("d"), read("e"), read("e/all.zip")) == (["a", "b"], ["a"], ["a"])


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("me/set#v1.0", (None, None, "v1.0")),
        ("me/set:en@train[:5%]#refs/pr/3", ("en", "train[:5%]", "refs/pr/3")),
        ("me/set@test", (None, "test", None)),
    ],
)
def test_a_hub_data_sets_revision_is_passed_on(spec, expected, monkeypatch):
    def load_dataset(name, config, *, split, revision, streaming):
        return datasets.Dataset.from_dict({"text": [repr((name, config, split, revision))]})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read(spec) == [repr(("me/set", *expected))]


def test_a_local_name_wins_over_a_revision_and_a_folder_takes_none():
    write({"notes#1": "text", "set/train.jsonl": lines("a")})
    assert read("notes#1") == ["text"]
    with pytest.raises(tk.ToolkitError, match="no revisions"):
        read("set#main")
