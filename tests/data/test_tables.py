import datetime
import gzip
import json
import os
import zipfile
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

import toolkit as tk
from toolkit.data import columns
from toolkit.data.sources import load_tables

ROWS = [{"text": "a", "label": "x"}, {"text": "NA", "label": "y"}]
CSV = "text,label\na,x\nNA,y\n"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode())


def values(tables):
    return [record.values for table in tables for record in table.read(Counter())]


def load(data, plain="table", **flags):
    return load_tables(tk.RecipeSettings(data=data, cache_dir="cache", **flags), plain)


def read(data, plain="table", **flags):
    return values(load(data, plain, **flags)[0])


def names(data, plain="table", **flags):
    train, scored = load(data, plain, **flags)
    return [table.name for table in train], {name: [table.name for table in found] for name, found in scored.items()}


def key(data, **flags):
    return load(data, **flags)[0][0].key


def test_no_data_gives_no_tables():
    assert load([]) == ([], {})


def test_every_format_gives_the_same_records_and_documents():
    frame = pd.DataFrame(ROWS, index=[7, 3])
    frame.to_csv("a.csv")
    frame.to_csv("a.tsv.xz", sep="\t")
    frame.to_csv("a.csv.zip")
    frame.to_json("a.json")
    frame.to_json("a.jsonl.bz2", orient="records", lines=True)
    frame.to_parquet("a.parquet")
    frame.to_excel("a.xlsx")
    Path("a.parquet.gz").write_bytes(gzip.compress(Path("a.parquet").read_bytes()))
    datasets.Dataset.from_list(ROWS).save_to_disk("saved")
    given = [ROWS, frame, frame.to_dict("list"), datasets.Dataset.from_list(ROWS).with_format("numpy")]
    for data in [*map(str, Path().glob("a.*")), "saved", *given]:
        tables, _ = load(data)
        assert values(tables) == values(tables) == ROWS, data
        corpus, _ = tk.load_corpora(tk.RecipeSettings(data=data, eval_data=[{"text": "v"}]))
        assert [document.content for document in corpus.read(Counter())] == ["a", "NA"], data


@pytest.mark.parametrize("way", ["csv", "parquet", "json", "xlsx"])
def test_a_table_with_too_many_columns_is_refused(way, monkeypatch):
    frame = pd.DataFrame(ROWS)
    getattr(frame, f"to_{way.replace('xlsx', 'excel')}")(f"a.{way}")
    monkeypatch.setattr(columns, "MOST_COLUMNS", 1)
    with pytest.raises(tk.ToolkitError, match="columns, but the limit is 1"):
        read(f"a.{way}")


def test_a_zip_is_read_if_it_holds_one_data_file():
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in ("set/rows.csv", "README.md", "__MACOSX/._rows.csv"):
            archive.writestr(name, CSV)
    assert read("a.zip") == ROWS
    with zipfile.ZipFile("a.zip", "a") as archive:
        archive.writestr("more.csv", CSV)
    with pytest.raises(tk.ToolkitError, match=r"set/rows\.csv, more\.csv\. Unpack it"):
        read("a.zip")


def test_a_frames_values_become_plain_python():
    frame = pd.DataFrame(
        {
            " n": pd.array([1, None], dtype="Int64"),
            "x": [np.float32(0.5), np.nan],
            "day": [datetime.datetime(2031, 1, 2), None],
            "ids": [np.array([1, 2]), [np.str_("a"), np.bool_(True)]],
        }
    )
    expected = [
        {"n": 1, "x": 0.5, "day": "2031-01-02", "ids": [1, 2]},
        dict.fromkeys(["n", "x", "day"]) | {"ids": ["a", True]},
    ]
    assert repr(read(frame)) == repr(expected)


def test_class_numbers_become_their_names():
    classes = datasets.ClassLabel(names=["no", "yes"])
    features = datasets.Features({"label": classes, "tags": datasets.Sequence(classes)})
    rows = datasets.Dataset.from_dict({"label": [1, -1], "tags": [[0, 1], [-1]]}, features)
    rows.to_parquet("a.parquet")
    assert read(rows) == read("a.parquet") == [{"label": "yes", "tags": ["no", "yes"]}, {"label": None, "tags": [None]}]


def test_a_data_set_supplies_its_validation_split_and_says_so(capsys):
    splits = datasets.DatasetDict({n: datasets.Dataset.from_dict({"text": [n]}) for n in ("train", "test", "dev")})
    splits.save_to_disk("saved")
    for data in (splits, "saved"):
        train, scored = load(data)
        assert (values(train), values(scored[""])) == ([{"text": "train"}], [{"text": "dev"}])
        assert "@dev" in capsys.readouterr().out
    assert load("saved@train")[1] == {}
    assert values(load("saved", eval_data="saved@test")[1][""]) == [{"text": "test"}]


def test_a_stream_and_the_placeholder_of_a_config_file_are_refused():
    with pytest.raises(tk.ToolkitError, match="is a stream"):
        load(row for row in ROWS)
    with pytest.raises(tk.ToolkitError, match="no file or folder"):
        load(json.loads(json.dumps(tk.RecipeSettings(data=ROWS).data)))


def test_sets_given_from_python_are_told_apart():
    train, scored = load(ROWS, eval_data=[pd.DataFrame(ROWS[:1]), pd.DataFrame(ROWS[1:])])
    assert values(train) == ROWS
    assert {name: values(found) for name, found in scored.items()} == {"set_1": ROWS[:1], "set_2": ROWS[1:]}


def test_a_folder_named_by_split_trains_on_train_and_scores_validation_else_test(capsys):
    write({"d/train.csv": CSV, "d/test.csv": CSV, "d/categories.json": '["x"]', "d/README.md": "about"})
    assert names("d") == (["d/train.csv"], {"": ["d/test.csv"]})
    assert "scoring on test.csv" in capsys.readouterr().out
    write({"d/set17train.csv": CSV, "d/val/0.csv": CSV, "other.csv": CSV})
    assert names("d") == names("d", eval_data="d") == (["d/set17train.csv", "d/train.csv"], {"": ["d/val/0.csv"]})
    assert names("d", eval_data="other.csv") == (["d/set17train.csv", "d/train.csv"], {"": ["other.csv"]})


def test_a_folder_with_other_names_is_read_whole():
    write({"d/night_train.txt": "a", "d/constraints.txt": "b", "d/contest.txt": "c"})
    assert read("d", "documents") == [{"text": "b"}, {"text": "c"}, {"text": "a"}]


def test_a_file_that_is_scored_is_not_trained_on():
    write({"d/a.csv": CSV, "d/b.csv": CSV, "c.csv": CSV})
    assert names("d", eval_data=["d/b.csv", "c.csv"]) == (["d/a.csv"], {"b": ["d/b.csv"], "c": ["c.csv"]})
    assert names("c.csv", eval_data="c.csv", allow_overlap=True) == (
        ["c.csv"],
        {"": ["c.csv"]},
    )  # unless there is no other


def test_a_key_follows_the_content_and_the_options_but_not_the_path_or_date():
    write({"a.csv": CSV, "b.csv": CSV, "c.csv": CSV.replace("NA", "NB")})
    os.utime("b.csv", (0, 0))
    assert key("a.csv") == key("b.csv")
    assert key(ROWS) == key(json.loads(json.dumps(ROWS)))
    keys = [key("a.csv"), key("c.csv"), key("a.csv", delimiter=";"), key("a.csv", encoding="cp1251")]
    keys += [key(kind(rows)) for kind in (pd.DataFrame, datasets.Dataset.from_list) for rows in (ROWS, ROWS[::-1])]
    assert len(set(keys)) == len(keys)


def test_two_files_are_paired_by_line_feeds_alone():
    write({"t.en": "a\tb\r\nc\u2028d\re\r\n\r\nf", "t.de": "A\nC\n\nF\n\n", "v.en": "v\n", "v.de": "V\n"})
    train, scored = load(["t.en", "t.de"], "pairs", eval_data=["v.en", "v.de"])
    assert [tuple(row.values()) for row in values(train)] == [("a\tb", "A"), ("c\u2028d\re", "C"), ("f", "F")]
    assert {name: values(found) for name, found in scored.items()} == {"": [{"source": "v", "target": "V"}]}
    assert list(load([], "pairs", eval_data=["v.en", "v.de", "t.en", "t.de"])[1]) == ["v", "t"]
    assert load(["t.de", "t.en"], "pairs")[0][0].key != train[0].key


def test_a_folder_of_pairs_is_read_where_the_suffixes_give_the_direction():
    write({"d/train.tgt": "T\n", "d/train.src": "t\n", "d/dev.tgt": "V\n", "d/dev.src": "v\n"})
    assert names("d", "pairs") == (["d/train.src and d/train.tgt"], {"": ["d/dev.src and d/dev.tgt"]})


def test_a_lone_file_is_tried_as_a_table():
    write({"a.txt": "source\ttarget\na\tb\n"})
    assert read("a.txt", "pairs") == [{"source": "a", "target": "b"}]


@pytest.mark.parametrize(
    ("data", "eval_data", "message"),
    [
        (["d/train.en", "v.de"], [], r"d/train\.en has 3 lines, but v\.de has 1"),
        ("d", [], "Cannot pair"),
        ("d/train.*", [], "Cannot pair"),
        ("d/train.en", [], "name the source file and then the target file"),
        (["d/train.en", "d/train.de", "v.en"], [], "Cannot pair"),
        (["d/train.en", "v.en", "d/train.de", "v.de"], [], "Cannot pair"),
        (["d/train.en", "d/train.de"], ["v.de", "v.en"], "Cannot pair"),
    ],
)
def test_files_that_cannot_be_paired_for_certain_are_refused(data, eval_data, message):
    write({"d/train.en": "So, it is.\nYes, it is.\nNo.\n", "d/train.de": "A\nB\nC\n", "v.en": "v\n", "v.de": "V\n"})
    with pytest.raises(tk.ToolkitError, match=message):
        read(data, "pairs", eval_data=eval_data)
