"""A table is read right, or refused with the flag that settles it."""

import csv
from collections import Counter

import openpyxl
import pytest

import toolkit as tk
from tests.support import tasks
from tests.support.tasks import INPUTS


def read(data, **changes):
    encoder, examples = tasks.encode(tk.ClassificationEncoder, tasks.tokenizer(), data, **changes)
    return encoder, examples


def labels(data, **changes):
    encoder, examples = read(data, **changes)
    found = [example["label"] for example in examples]
    return [encoder.labels[number] for number in found] if encoder.task == "single_label" else found


def rows(*cells):
    return [{"text": f"row {number}", "label": cell} for number, cell in enumerate(cells)]


@pytest.mark.parametrize(("name", "delimiter", "mark"), [("point", ";", "comma"), ("comma", ",", "point")])
def test_a_mark_that_may_be_for_thousands_is_asked_about(name, delimiter, mark):
    file = INPUTS / f"thousands-{name}.csv"
    with pytest.raises(tk.ToolkitError, match=f"Give --decimal-mark {mark} for the first"):
        read(file)
    written = [row["score"] for row in csv.DictReader(file.read_text().splitlines(), delimiter=delimiter)]
    assert labels(file, decimal_mark=mark) == [int(text.replace(".", "").replace(",", "")) for text in written]
    assert labels(file, decimal_mark=name) == [float(text.replace(",", ".")) for text in written]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234,000", "55,000", "7"], [1234000, 55000, 7]),
        (["1.234,5", "2.480", "0,5"], [1234.5, 2480, 0.5]),
        (["55\u202f000", "1'200", "2,5"], [55000, 1200, 2.5]),
        (["3.800", "5.000", "1.250"], [3.8, 5, 1.25]),
        (["2.480", "0.125", "520"], [2.48, 0.125, 520]),
        ([2.481, 520], [2.481, 520]),
    ],
)
def test_numbers_whose_marks_are_clear_are_read(cells, expected):
    assert labels(rows(*cells)) == expected


@pytest.mark.parametrize(
    "data",
    [
        INPUTS / "multi-hot-booleans.jsonl",
        INPUTS / "multi-hot-floats.csv",
        rows("[ True False False]", "[False  True  True]"),
    ],
)
def test_flags_of_any_type_are_several_labels(data):
    assert labels(data)[:2] == [[0], [1, 2]]


def test_marks_for_a_missing_label_are_named_and_can_be_dropped(capsys):
    file = INPUTS / "missing-labels.csv"
    with pytest.raises(tk.ToolkitError, match="--drop-labels '#N/A' NA nan"):
        read(file)
    assert Counter(labels(file, drop_labels=["#N/A", "nan"], keep_labels=["NA"])).keys() == {"pos", "neg", "NA"}
    assert "records dropped by --drop-labels: 20" in capsys.readouterr().err

    with pytest.raises(tk.ToolkitError, match="--drop-labels -1"):
        read(INPUTS / "label-minus-one.jsonl")
    assert tk.parse_settings(tk.ClassifySettings, ["--drop-labels", "-1"]).drop_labels == ["-1"]
    assert "-1" not in labels(INPUTS / "label-minus-one.jsonl", drop_labels=["-1"])

    with pytest.raises(tk.ToolkitError, match=r"row 2: the label is missing.*--drop-labels ''"):
        read(rows("a", None, "b"))
    assert labels(rows(None, "a", " ", "b"), drop_labels=[""]) == ["a", "b"]
    assert labels(rows("0.5", "#N/A", "1.5"), drop_labels=["#N/A"]) == [0.5, 1.5]


def test_true_is_one():
    assert labels(INPUTS / "true-and-one.csv")[:4] == ["True", "False", "True", "False"]
    _, (_, valid) = read(rows(True, False), eval_data=rows(0, 1))
    assert [example["label"] for example in valid] == [0, 1]


def test_a_stray_quote_swallows_no_rows(tmp_path):
    file = INPUTS / "stray-quote.csv"
    with pytest.raises(tk.ToolkitError, match=r"line 5: a quote opens .* --no-quoting"):
        read(file)
    assert len(labels(file, quoting=False)) == 40
    assert len(labels(file, quoting=True)) == 13
    (tmp_path / "poem.csv").write_text('text,label\n"Red, they are\nBlue, too\nSweet",a\nPlain,b\n')
    assert labels(tmp_path / "poem.csv") == ["a", "b"]


def test_totals_under_a_table_are_no_examples(tmp_path, capsys):
    table = [["text", "score"], ["Good", 0.5], ["total eclipse", 1.5], ["Total:", 2], ["Average", None]]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(table)
    book = openpyxl.Workbook()
    for row in table:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    for name in ("a.csv", "a.xlsx"):
        assert labels(tmp_path / name) == [0.5, 1.5]
        assert "rows of totals left out at the table's end: 2" in capsys.readouterr().err


def test_a_flag_says_whether_there_is_a_header(tmp_path):
    file = INPUTS / "header-is-a-label.csv"
    with pytest.raises(tk.ToolkitError, match="--header or --no-header"):
        read(file)
    assert len(labels(file, text_column="sms")) == 30
    (tmp_path / "bare.csv").write_text("text,a\nmore,b\n")
    assert labels(tmp_path / "bare.csv", header=False, text_column="1") == ["a", "b"]


def test_the_sheet_to_score_is_the_test_sheet_or_one_that_is_named(tmp_path):
    file = INPUTS / "train-and-test-sheets.xlsx"
    book = openpyxl.load_workbook(file)
    test_sheet, train_sheet = book.worksheets
    train, test = (
        [row[0] for row in sheet.iter_rows(min_row=2, values_only=True)] for sheet in (train_sheet, test_sheet)
    )
    _, both = read(file, eval_data=file)
    assert [[example["text"] for example in part] for part in both] == [train, test]
    assert [example["text"] for example in read(f"{file}@{train_sheet.title}")[1]] == train
    with pytest.raises(tk.ToolkitError, match="has no sheet 'other' with rows"):
        read(f"{file}@other")

    test_sheet.title = "2024"
    book.save(tmp_path / "unclear.xlsx")
    with pytest.raises(tk.ToolkitError, match=r"Name one as .*unclear.xlsx@2024"):
        read(tmp_path / "unclear.xlsx")
