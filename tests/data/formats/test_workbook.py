import datetime
from collections import Counter
from pathlib import Path

import openpyxl
import pytest

import toolkit as tk
from tests.support.tasks import INPUTS
from toolkit.data.sources import load_tables

TABLE = [["text", "label"], ["NA", 1], ["007", 0.5]]
ROWS = [{"text": "NA", "label": 1}, {"text": "007", "label": 0.5}]


def save(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")
    return "a.xlsx"


def test_cells_keep_their_types_and_dates_become_text(read):
    assert read(save(one=[*TABLE, [datetime.date(2031, 1, 2)]])) == [*ROWS, {"text": "2031-01-02", "label": None}]
    assert not read.events


def test_a_title_a_margin_and_blank_rows_change_nothing(read):
    rows = [[], [None, "Reviews"], [], [None, " text ", "label"], [None, "NA", 1], [], [None, "007", 0.5, None, "hm"]]
    assert read(save(one=rows)) == ROWS
    assert read.places == ["a.xlsx, row 5", "a.xlsx, row 7"]


def test_a_sheet_of_notes_or_for_another_split_is_left_out(read):
    assert read(save(first=[["About this file"]], data=TABLE, Notes=[["made by", "me"]])) == ROWS
    assert read(save(test=[["text", "label"], ["x", 1]], Train=TABLE)) == ROWS


@pytest.mark.parametrize("flag", ["data", "eval_data", "predict"])
def test_rows_on_several_sheets_are_refused_until_the_sheets_are_named(tmp_path, flag):
    file = INPUTS / "month-sheets.xlsx"

    def texts(spec):
        changes = {flag: spec} | ({"eval_data": spec} if flag == "predict" else {})
        train, scored = load_tables(tk.FinetuneSettings(cache_dir=tmp_path, **changes), "table")
        return [record.values["text"] for table in train or scored[""] for record in table.read(Counter())]

    with pytest.raises(tk.ToolkitError, match=r"xlsx@Jan', or all as .*xlsx@\*"):
        texts(file)
    assert texts(f"{file}@*") == [f"{month} ticket {n}" for month in ("Jan", "Feb", "Mar") for n in range(20)]
    assert texts(f"{file}@feb") == [f"Feb ticket {n}" for n in range(20)]


@pytest.mark.parametrize("sheets", [{"one": TABLE, "two": [["more", 1]]}, {"train": TABLE, "extra": TABLE}])
def test_a_further_sheet_that_may_hold_rows_is_never_passed_over(read, sheets):
    with pytest.raises(tk.ToolkitError, match="has the sheets"):
        read(save(**sheets))


def test_predicting_does_not_pick_the_test_sheet(read):
    file = save(train=TABLE, test=TABLE)
    with pytest.raises(tk.ToolkitError, match="has the sheets"):
        load_tables(tk.FinetuneSettings(predict=file, eval_data=file, cache_dir="cache"), "lines")


def test_a_number_among_documents_is_text(read):
    path = Path(save(one=[["text"], ["a"], [1984]]))
    corpus, _ = tk.load_corpora(tk.RecipeSettings(data=path, eval_only=True))
    assert [document.content for document in corpus.read(Counter())] == ["a", "1984"]


def test_a_broken_workbook_is_named(read):
    with pytest.raises(tk.ToolkitError, match=r"a\.xlsx is not a readable workbook"):
        read("a.xlsx", "text,label")
