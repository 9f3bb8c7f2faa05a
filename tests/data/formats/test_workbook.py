import datetime
from collections import Counter
from pathlib import Path

import openpyxl
import pytest

import toolkit as tk
from toolkit.data.documents import Reader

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
    """D9."""
    assert read(save(one=[*TABLE, [datetime.date(2031, 1, 2)]])) == [*ROWS, {"text": "2031-01-02", "label": None}]
    assert not read.events


def test_a_title_a_margin_and_blank_rows_change_nothing(read):
    rows = [[], [None, "Reviews"], [], [None, " text ", "label"], [None, "NA", 1], [], [None, "007", 0.5, None, "hm"]]
    assert read(save(one=rows)) == ROWS
    assert read.places == ["a.xlsx, row 5", "a.xlsx, row 7"]
    assert all(word in read.told for word in ("title", "blank", "no name"))


def test_the_sheet_with_the_data_is_read_and_the_others_are_named(read):
    assert read(save(cover=[["About this file"]], data=TABLE)) == ROWS
    assert "'cover'" in read.told
    assert read(save(test=[["text", "label"], ["x", 1]], Train=TABLE)) == ROWS
    assert "'test'" in read.told


def test_a_number_among_documents_is_text(read):
    path = Path(save(one=[["text"], ["a"], [1984]]))
    assert [document.content for document in Reader().read(path, "", Counter())] == ["a", "1984"]


def test_a_broken_workbook_is_named(read):
    with pytest.raises(tk.ToolkitError, match=r"a\.xlsx is not a readable workbook"):
        read("a.xlsx", "text,label")
