"""The sheets of an Excel workbook. Numbers stay numbers, and a formula gives the value that was last saved."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from toolkit.base.errors import ToolkitError, first_line
from toolkit.data.compression import open_seekable
from toolkit.data.formats.header import SAMPLED_ROWS, Layout, filled, find_start, has_known_name, has_text, table_rows
from toolkit.data.records import Row, check_width, to_python
from toolkit.data.split_names import split_of

DESCRIPTION = re.compile(r"read ?me|notes?|about|cover|info|instructions|legend", re.IGNORECASE)


@dataclass(frozen=True)
class Sheet:
    """What `file@title` names: a sheet of a workbook, or a list in a JSON object."""

    path: Path
    title: str


def workbook_rows(path: Path, title: str | None, events: Counter[str], layout: Layout) -> Iterator[Row]:
    """Yield the rows of the sheet `title`. By default that is the only sheet with data, or the one for training."""
    with _opened(path) as sheets:
        if not sheets:
            return
        chosen = title or _choose(path, list(_with_data(sheets)), "train")
        sheet = next((sheet for sheet in sheets if sheet.title.strip().casefold() == chosen.strip().casefold()), None)
        if sheet is None:
            raise ToolkitError(f"{path} has no sheet {title!r} with rows. It has {[other.title for other in sheets]}.")
        name = f"{path}@{title}" if title else str(path)
        width = max(map(len, sheets[sheet]))
        sample = [_cells(row, width) for row in sheets[sheet]]
        at = find_start(sample, layout) or 0
        numbered = enumerate(sheet.iter_rows(min_row=at + 1, values_only=True), at + 1)
        rows = ((f"{name}, row {number}", _cells(row, width)) for number, row in numbered)
        for where, row in table_rows(sample, at, rows, layout, events):
            yield where, to_python(row, where, events)


def sheets_with_data(path: Path) -> list[Sheet]:
    with _opened(path) as sheets:
        return [Sheet(path, title) for title in _with_data(sheets)]


def sheet_to_score(path: Path, predicts: bool = False) -> Path | Sheet:
    """Return the workbook if one sheet has data, and otherwise the sheet for validation or testing."""
    titles = [sheet.title for sheet in sheets_with_data(path)]
    split = "validation" if "validation" in map(split_of, titles) else "test"
    return path if len(titles) < 2 else Sheet(path, _choose(path, titles, None if predicts else split))


def _choose(path: Path, titles: list[str], split: str | None) -> str:
    """Return the only title or, if every title names a split, the one that names `split`."""
    found = titles if len(titles) == 1 else [t for t in titles if split_of(t) == split and all(map(split_of, titles))]
    if len(found) != 1:
        raise ToolkitError(f"{path} has the sheets {titles}. Name one as '{path}@{titles[0]}', or all as '{path}@*'.")
    return found[0]


def _with_data(sheets: dict[Any, list[Any]]) -> list[str]:
    """Return the titles of the sheets, without those that are hidden or that only describe the others."""
    visible = {sheet: rows for sheet, rows in sheets.items() if sheet.sheet_state == "visible"} or sheets
    widths = {sheet: max(len(filled(row)) for row in rows) for sheet, rows in visible.items()}

    def describes(sheet: Any) -> bool:
        is_prose = widths[sheet] == 1 < max(widths.values()) and not split_of(sheet.title)
        has_names = has_known_name(visible[sheet][find_start(visible[sheet], Layout()) or 0], Layout())
        return not has_names and (is_prose or bool(DESCRIPTION.fullmatch(sheet.title.strip())))

    return [sheet.title for sheet in visible if not describes(sheet)] or [sheet.title for sheet in visible]


@contextmanager
def _opened(path: Path) -> Iterator[dict[Any, list[Any]]]:
    """Open the workbook, and give each sheet that has any rows, with its first rows."""
    import openpyxl  # slow to import

    with open_seekable(path) as stream:
        try:
            with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            samples: dict[Any, list[Any]] = {}
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs write a wrong size, which would cut the rows short
                for row in islice(sheet.iter_rows(values_only=True), SAMPLED_ROWS):
                    check_width(len(row), path)
                    samples.setdefault(sheet, []).append(row)
            yield {sheet: sample for sheet, sample in samples.items() if any(map(has_text, sample))}
        except ToolkitError:
            raise
        except Exception as error:  # the zip, XML and cell readers raise many kinds
            raise ToolkitError(f"{path} is not a readable workbook ({first_line(error)}). Save it again.") from error


def _cells(row: Any, width: int) -> list[Any]:
    """Pad the row to `width`, and restore the carriage returns that Excel spells out."""
    cells = [c.replace("_x000D_", "\r").replace("\r\n", "\n") if isinstance(c, str) else c for c in row]
    return cells + [None] * (width - len(cells))
