"""Turns the rows of a delimited file or a sheet into records: finds the header, and leaves out what is not data."""

import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from toolkit.base.errors import ToolkitError
from toolkit.data.columns import match
from toolkit.data.records import Row
from toolkit.settings.recipe import RecipeSettings

SAMPLED_ROWS = 200
MOST_TITLE_ROWS = 10
USUAL_NAME = re.compile(
    r"id|(text|sentence|label|token|tag|word|message|conversation|question)s?_?\d?|content|document|body|code|category"
    r"|class|score|prompt|completion|instruction|input|output|answer|response|source|target|chosen|rejected|review"
    r"|sentiment|premise|hypothesis|summary|comment|tweet|utterance|query|problem|article|passage|anchor|positive"
    r"|src|image|path|file_?name|\w+_(text|path|id)",
    re.IGNORECASE,
)
TOTAL = re.compile(
    r"(((grand|sub)[ -]?)?totals?|sum|average|summe|gesamt(summe)?|totale|totaal|合计|合計):?", re.IGNORECASE
)
AMOUNT = re.compile(r"[\W\d]*")

Cells = Sequence[Any]


class Layout(NamedTuple):
    """What the user has said about a table. None means detect it. `names` are the columns that flags name."""

    header: bool | None = None
    quoting: bool | None = None
    names: frozenset[str] = frozenset()

    @staticmethod
    def of(settings: RecipeSettings) -> "Layout":
        given = [value for name, value in vars(settings).items() if name.endswith("_column") and isinstance(value, str)]
        names = {name for value in given for name in (value, *value.split(",")) if not name.isdigit()}
        return Layout(settings.header, settings.quoting, frozenset(names))

    @property
    def key(self) -> tuple[Any, ...]:
        """Its part in a digest, which is empty where the user has said nothing."""
        return () if self.header is None and self.quoting is None else (self.header, self.quoting)

    def knows(self, cell: str) -> bool:
        return bool(USUAL_NAME.fullmatch(cell)) or match(cell, self.names) is not None


DETECTED = Layout()


def cell_text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip().strip("\ufeff\u200b")


def filled(row: Cells) -> list[str]:
    return list(filter(None, map(cell_text, row)))


def has_text(row: Cells) -> bool:
    return any(map(cell_text, row))


def is_misfit(row: Cells, width: int) -> bool:
    return len(row) != width and has_text(row[width:] or row)


def has_known_name(row: Cells, layout: Layout) -> bool:
    return any(map(layout.knows, filled(row)))


def _looks_like_names(names: list[str], endings: str) -> bool:
    return all(len(name) <= 60 and name[-1] not in endings and not name[0].isdigit() for name in names)


def find_start(rows: Sequence[Cells], layout: Layout) -> int | None:
    """Return the index of the first row that is not blank or, if that row starts a title, of the header below it."""
    used = [index for index, row in enumerate(rows) if has_text(row)][: MOST_TITLE_ROWS + 1]
    if used and layout.header is not False and not has_known_name(rows[used[0]], layout):
        for count, index in enumerate(used[1:], 1):
            names = filled(rows[index])
            known = sum(map(layout.knows, names))
            widest = max(len(filled(rows[above])) for above in used[:count])
            is_set_apart = index - 1 not in used and index + 1 in used
            is_wider = widest < len(names) and (widest == 1 or is_set_apart or (known and count == 1))
            if (is_wider or (known and is_set_apart) or 1 < known == len(names)) and _looks_like_names(names, ".!"):
                return index
    return next(iter(used), None)


def _is_header(rows: Sequence[Cells], layout: Layout) -> bool | None:
    """Return whether the first of `rows` names the columns, or None if that is not clear."""
    first = {index: text for index, text in enumerate(map(cell_text, rows[0])) if text}
    below = Counter(cell for row in rows[1:] if row != rows[0] for cell in enumerate(map(cell_text, row)))
    # A value that comes again in its column is a label, even if it is a word such as "question".
    rest = [text for index, text in first.items() if below[index, text] < 2]
    if any(map(layout.knows, rest)) or all(text == str(index) for index, text in first.items()):  # or pandas' 0, 1
        return True
    sentences = all(text[-1] in ".!?" for text in rest) and any(text[-1] != "?" for text in rest)
    if len(rest) < len(first) or sentences or any(re.fullmatch(r"-?\d+[.,]\d+", text) for text in rest):
        return None if any(text.replace("_", "").isalpha() and text.isascii() for text in rest) else False
    # If these are not names, the recipe will find none of its columns. It does take a lone column of any name.
    return True if len(first) > 1 and _looks_like_names(rest, ".!?") else None


def table_rows(
    sample: Sequence[Cells], at: int, rows: Iterator[Row], layout: Layout, events: Counter[str], delimiter: str = ""
) -> Iterator[Row]:
    """Yield the records of the table that starts at `sample[at]`, which is also the first of `rows`.

    The rows of a file with a `delimiter`, which is given by name, must have as many fields as the header.
    """
    where, first = next(rows)
    titles = sum(map(has_text, sample[:at]))
    has_header = _is_header(sample[at:], layout) if layout.header is None else layout.header
    if has_header is None or (titles and not has_header):
        raise ToolkitError(
            f"{where}: cannot tell whether {', '.join(filled(first))[:80]!r} names the columns or is data. "
            "Pass --header or --no-header."
        )
    if titles:
        events["title lines skipped above the header"] += titles
    if has_header:
        return _records(rows, _columns(sample[at:]), first, events, delimiter)
    return _records(chain([(where, first)], rows), {str(n + 1): n for n in range(len(first))}, (), events, delimiter)


def _columns(sample: Sequence[Cells]) -> dict[str, int]:
    """Return the index of each column of the header `sample[0]`, without row numbers and empty columns."""
    names = [cell_text(cell) for cell in sample[0]]
    while not names[-1]:
        names.pop()

    def values(index: int) -> list[str]:
        return [cell_text(row[index]) if index < len(row) else "" for row in sample[1:]]

    places = defaultdict(list)
    for index, name in enumerate(names):
        places[name].append(index)
    differs = {name: len({tuple(values(index)) for index in found}) > 1 for name, found in places.items() if found[1:]}

    columns: dict[str, int] = {}
    for index, name in enumerate(names):
        if not name or re.fullmatch(r"Unnamed: \d+(\.\d+)?", name):
            found = filled(values(index))
            if not found or (not columns and all(map(str.isdigit, found))):
                continue
            name = name or f"column {index + 1}"
        elif differs.get(name) or name in columns:
            # Where the columns differ, none keeps the plain name, so that none is chosen by accident.
            name = f"{name} ({bisect(places[name], index)})"
        columns[name] = index
    return columns


def _records(
    rows: Iterable[Row], columns: dict[str, int], header: Cells, events: Counter[str], delimiter: str
) -> Iterator[Row]:
    """Yield the `rows` below the header as records, without blank rows, repeats of the header and final totals."""
    indices = set(columns.values())
    first = min(indices, default=0)
    width = max(indices, default=0) + 1
    names = set(header)
    usual: set[tuple[int, str]] = set()  # the first rows' short cells, among which are the labels
    totals: list[Row] = []
    inner_total = None
    for number, (where, cells) in enumerate(rows):
        if not has_text(cells):
            events["blank rows skipped"] += 1
            continue
        if len(names) > 1 and names == set(cells):
            if cells != header:
                raise ToolkitError(f"{where}: the header comes again in another order. Split the table there.")
            events["repeats of the header skipped"] += 1
            continue
        if delimiter and is_misfit(cells, width):
            advice = f"Quote text that holds a {delimiter}" if len(cells) > width else "Add what is missing"
            raise ToolkitError(f"{where}: {len(cells)} field{'s' * (len(cells) > 1)}, but expected {width}. {advice}.")
        if len(cells) > len(indices) and has_text([c for i, c in enumerate(cells) if i > first and i not in indices]):
            events["rows with a value in a column that has no name, which is left out"] += 1
        row = {column: cells[index] for column, index in columns.items()}
        if _is_total(list(row.values()), usual):
            totals.append((where, row))
            continue
        if number < SAMPLED_ROWS:
            usual.update(cell for cell in enumerate(map(cell_text, islice(row.values(), 100))) if len(cell[1]) < 20)
        if totals:  # a row that others follow may be an example, such as the word "total" in a list of words
            inner_total = inner_total or totals[0][0]
            yield from totals
            totals = []
        yield where, row
    if totals and inner_total:
        raise ToolkitError(f"{inner_total}: this row looks like a total, as the last row does. Remove the totals.")
    if totals:
        events["rows of totals left out at the table's end"] += len(totals)


def _is_total(cells: Cells, usual: set[tuple[int, str]]) -> bool:
    """Return whether the row has a word such as Total and then only numbers, not all of which other rows have."""
    if len(cells) < 2 or not TOTAL.fullmatch(next(filter(None, map(cell_text, cells)), "")):
        return False
    unusual = [cell for cell in enumerate(map(cell_text, cells)) if cell not in usual and not TOTAL.fullmatch(cell[1])]
    return bool(unusual) and all(map(AMOUNT.fullmatch, filled(cells)[1:]))
