"""CSV, TSV and Excel files: how they split into cells, where the header is, and which rows are data.

Every cell of a delimited file stays text. In a sheet, numbers stay numbers, and a formula gives its saved value.
`csv` parses the files, but `csv.Sniffer` is not used, because it misjudges the delimiter where cells hold other ones.
"""

import csv
import math
import re
import warnings
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

from toolkit.base.errors import ToolkitError, first_line
from toolkit.data.columns import Entry, check_width, match
from toolkit.data.files import LONGEST_LINE, ReadOptions, format_suffix, open_seekable, read_lines, split_of

SAMPLED_ROWS = 200
MOST_TITLE_ROWS = 10
USUAL_NAME = re.compile(
    r"id|(text|sentence|label|token|tag|word|message|conversation|question)s?_?\d?|content|document|body|code|category"
    r"|class|score|prompt|completion|instruction|input|output|answer|response|source|target|chosen|rejected|review"
    r"|sentiment|premise|hypothesis|summary|comment|tweet|utterance|query|problem|article|passage|anchor|positive"
    r"|src|chat|dialog(ue)?|image|path|file_?name|\w+_(text|path|id)",
    re.IGNORECASE,
)
TOTAL = re.compile(
    r"(((grand|sub)[ -]?)?totals?|sum|average|summe|gesamt(summe)?|totale|totaal|合计|合計):?", re.IGNORECASE
)
AMOUNT = re.compile(r"[\W\d]*")

DELIMITERS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "vertical bar"}
ONE_COLUMN = "\x1f"  # This delimiter splits nothing.
NUMBER = re.compile(r"-?\d+([.,]\d+)?")
QUOTED = re.compile(r'"(?:[^"]|"")*+"')
DESCRIPTION = re.compile(r"read ?me|notes?|about|cover|info|instructions|legend", re.IGNORECASE)

Cells = Sequence[Any]


def _cell_text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip().strip("\ufeff\u200b")


def _filled(row: Cells) -> list[str]:
    return list(filter(None, map(_cell_text, row)))


def _has_text(row: Cells) -> bool:
    return any(map(_cell_text, row))


def _is_misfit(row: Cells, width: int) -> bool:
    return len(row) != width and _has_text(row[width:] or row)


def _known_names(row: Cells, options: ReadOptions) -> int:
    """Count the cells that hold a usual name of a column, or a name that a flag gives."""
    return sum(bool(USUAL_NAME.fullmatch(cell) or match(cell, options.names)) for cell in _filled(row))


def _looks_like_names(names: list[str], endings: str) -> bool:
    return all(len(name) <= 60 and name[-1] not in endings and not name[0].isdigit() for name in names)


def _find_start(rows: Sequence[Cells], options: ReadOptions) -> int | None:
    """Return the index of the first row that is not blank or, if that row starts a title, of the header below it."""
    used = [index for index, row in enumerate(rows) if _has_text(row)][: MOST_TITLE_ROWS + 1]
    if used and options.header is not False and not _known_names(rows[used[0]], options):
        for count, index in enumerate(used[1:], 1):
            names = _filled(rows[index])
            known = _known_names(names, options)
            widest = max(len(_filled(rows[above])) for above in used[:count])
            is_set_apart = index - 1 not in used and index + 1 in used
            is_wider = widest < len(names) and (widest == 1 or is_set_apart or (known and count == 1))
            if (is_wider or (known and is_set_apart) or 1 < known == len(names)) and _looks_like_names(names, ".!"):
                return index
    return next(iter(used), None)


def _is_header(rows: Sequence[Cells], options: ReadOptions) -> bool | None:
    """Return whether the first of `rows` names the columns, or None if that is not clear."""
    first = {index: text for index, text in enumerate(map(_cell_text, rows[0])) if text}
    below = Counter(cell for row in rows[1:] if row != rows[0] for cell in enumerate(map(_cell_text, row)))
    # A value that comes again in its column is a label, even if it is a word such as "question".
    rest = [text for index, text in first.items() if below[index, text] < 2]
    if _known_names(rest, options) or all(text == str(index) for index, text in first.items()):
        return True  # pandas names columns 0, 1 and so on by default.
    sentences = all(text[-1] in ".!?" for text in rest) and any(text[-1] != "?" for text in rest)
    if len(rest) < len(first) or sentences or any(re.fullmatch(r"-?\d+[.,]\d+", text) for text in rest):
        return None if any(text.replace("_", "").isalpha() and text.isascii() for text in rest) else False
    # If these are not names, the recipe will find none of its columns. It does take a lone column of any name.
    return True if len(first) > 1 and _looks_like_names(rest, ".!?") else None


def _table_entries(
    sample: Sequence[Cells],
    at: int,
    rows: Iterator[Entry],
    options: ReadOptions,
    events: Counter[str],
    delimiter: str = "",
) -> Iterator[Entry]:
    """Yield the records of the table that starts at `sample[at]`, which is also the first of `rows`.

    The rows of a file with a `delimiter`, which is given by name, must have as many fields as the header.
    """
    where, first = next(rows)
    titles = sum(map(_has_text, sample[:at]))
    has_header = _is_header(sample[at:], options) if options.header is None else options.header
    if has_header is None or (titles and not has_header):
        raise ToolkitError(
            f"{where}: cannot tell whether {', '.join(_filled(first))[:80]!r} names the columns or is data. "
            "Pass --header or --no-header."
        )
    if titles:
        events["title lines skipped above the header"] += titles
    if has_header:
        return _records(rows, _columns(sample[at:]), first, events, delimiter)
    return _records(chain([(where, first)], rows), {str(n + 1): n for n in range(len(first))}, (), events, delimiter)


def _columns(sample: Sequence[Cells]) -> dict[str, int]:
    """Return the index of each column of the header `sample[0]`, without row numbers and empty columns."""
    names = [_cell_text(cell) for cell in sample[0]]
    while not names[-1]:
        names.pop()

    def values(index: int) -> list[str]:
        return [_cell_text(row[index]) if index < len(row) else "" for row in sample[1:]]

    places = defaultdict(list)
    for index, name in enumerate(names):
        places[name].append(index)
    differs = {name: len({tuple(values(index)) for index in found}) > 1 for name, found in places.items() if found[1:]}

    columns: dict[str, int] = {}
    for index, name in enumerate(names):
        if not name or re.fullmatch(r"Unnamed: \d+(\.\d+)?", name):
            found = _filled(values(index))
            if not found or (not columns and all(map(str.isdigit, found))):
                continue
            name = name or f"column {index + 1}"
        elif differs.get(name) or name in columns:
            # Where the columns differ, none keeps the plain name, so that none is chosen by accident.
            name = f"{name} ({bisect(places[name], index)})"
        columns[name] = index
    return columns


def _records(
    rows: Iterable[Entry], columns: dict[str, int], header: Cells, events: Counter[str], delimiter: str
) -> Iterator[Entry]:
    """Yield the `rows` below the header as records, without blank rows, repeats of the header and final totals."""
    indices = set(columns.values())
    first = min(indices, default=0)
    width = max(indices, default=0) + 1
    names = set(header)
    usual: set[tuple[int, str]] = set()  # These are the first rows' short cells, which include the labels.
    totals: list[Entry] = []
    inner_total = None
    for number, (where, cells) in enumerate(rows):
        if not _has_text(cells):
            continue
        if len(names) > 1 and names == set(cells):
            if cells != header:
                raise ToolkitError(f"{where}: the header comes again in another order. Split the table there.")
            continue
        if delimiter and _is_misfit(cells, width):
            advice = f"Quote text that holds a {delimiter}" if len(cells) > width else "Add what is missing"
            raise ToolkitError(f"{where}: {len(cells)} field{'s' * (len(cells) > 1)}, but expected {width}. {advice}.")
        if len(cells) > len(indices) and _has_text([c for i, c in enumerate(cells) if i > first and i not in indices]):
            events["rows with a value in a column that has no name, which is left out"] += 1
        row = {column: cells[index] for column, index in columns.items()}
        if _is_total(list(row.values()), usual):
            totals.append((where, row))
            continue
        if number < SAMPLED_ROWS:
            usual.update(cell for cell in enumerate(map(_cell_text, islice(row.values(), 100))) if len(cell[1]) < 20)
        if totals:  # A row that others follow may be an example, such as the word "total" in a list of words.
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
    if len(cells) < 2 or not TOTAL.fullmatch(next(filter(None, map(_cell_text, cells)), "")):
        return False
    unusual = [cell for cell in enumerate(map(_cell_text, cells)) if cell not in usual and not TOTAL.fullmatch(cell[1])]
    return bool(unusual) and all(map(AMOUNT.fullmatch, _filled(cells)[1:]))


@dataclass(frozen=True)
class _File:
    """A file and one way of splitting it.

    A `padded` file has spaces after each delimiter. `skipped` counts the lines above the header.
    """

    path: Path
    encoding: str | None
    delimiter: str = ONE_COLUMN
    quoted: bool = True
    padded: bool = False
    skipped: int = 0

    def lines(self) -> Iterator[str]:
        return islice(read_lines(self.path, self.encoding), self.skipped, None)

    def rows(self, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Yield each row with the line on which it starts."""
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        reader = csv.reader(
            self.lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=strict,
        )
        line = self.skipped + 1
        try:
            for cells in reader:
                yield line, cells
                line = self.skipped + reader.line_num + 1
        except csv.Error as error:
            raise ToolkitError(
                f"{self.path}, line {line}: a quote is not closed at the end of its field ({error}). Close it, and "
                'double any quote inside the text (""). If quote marks are part of the text, give --no-quoting.'
            ) from error

    def sample(self) -> list[tuple[int, list[str]]]:
        """Return the first rows, as far as they can be read in this way."""
        rows = []
        size = 0
        try:
            for row in islice(self.rows(strict=False), SAMPLED_ROWS):
                rows.append(row)
                size += sum(map(len, row[1])) + 50 * len(row[1])  # A cell costs memory even if it is short.
                if size > LONGEST_LINE:
                    break
        except ToolkitError as error:
            if not rows or not isinstance(error.__cause__, csv.Error):
                raise
        return rows


def read_delimited(path: Path, options: ReadOptions, events: Counter[str]) -> Iterator[Entry]:
    """Yield the rows of a CSV or TSV file, after finding its delimiter, its header and whether it is quoted."""
    quoted = options.quoting is not False
    file = _with_delimiter(_File(path, options.encoding, quoted=quoted), options)
    if file.delimiter == "\t" and next(file.lines(), "").count('"') % 2:
        file = replace(file, quoted=False)  # A stray quote in a title would hide the header.
    sample = file.sample()
    at = _find_start([cells for _, cells in sample], options)
    if at is None:
        if any(_has_text(cells) for _, cells in file.rows()):
            raise ToolkitError(f"{path} has no header in its first {SAMPLED_ROWS} lines. Remove the blank ones.")
        return
    check_width(len(sample[at][1]), path)
    file = replace(file, skipped=sample[at][0] - 1, quoted=quoted)
    is_seldom_quoted = file.delimiter == "\t" or (file.delimiter == ONE_COLUMN and format_suffix(path) != ".csv")
    if options.quoting is None and is_seldom_quoted and not _is_quoted(file):
        file = replace(file, quoted=False)
    file, trimmed = _with_padding(file)
    first = [cells for _, cells in sample[:at] + file.sample()]
    body = first[at + 1 :]

    def checked(line: int, cells: list[str]) -> tuple[str, list[str]]:
        if options.quoting is None and _holds_rows(cells, body, file.delimiter):
            raise ToolkitError(
                f"{path}, line {line}: a quote opens a field that holds what look like whole rows. If quote marks "
                "are part of the text, give --no-quoting. If the field is meant so, give --quoting."
            )
        return f"{path}, line {line}", [cell.rstrip(" ") for cell in cells] if trimmed else cells

    rows = starmap(checked, file.rows())
    yield from _table_entries(first, at, rows, options, events, DELIMITERS.get(file.delimiter, "delimiter"))


def _holds_rows(cells: list[str], sample: list[list[str]], delimiter: str) -> bool:
    """Return whether each line of a quoted field has a row's fields, with values like those of other rows."""
    if len(cells) < 2 or not any("\n" in cell for cell in cells):
        return False
    lines = [line.split(delimiter) for line in delimiter.join(cells).split("\n") if line]
    if len(lines) < 2 or any(len(line) != len(cells) for line in lines):
        return False
    for index in (index for index, cell in enumerate(cells) if "\n" not in cell):
        values = [line[index] for line in lines]
        usual = {row[index] for row in sample if len(row) == len(cells) and row[index]}
        if usual.issuperset(values) or (len(lines) > 2 and all(map(NUMBER.fullmatch, values))):
            return True
    return False


def _with_delimiter(file: _File, options: ReadOptions) -> _File:
    """Use the delimiter that is given, or that Excel's `sep=` line names, or that fits the first rows best."""
    named = re.fullmatch(r'"?sep=([^"\n])"?[,;\t ]*\n?', next(file.lines(), ""), re.IGNORECASE)
    if given := options.delimiter or (named and named[1]):
        return replace(file, delimiter=given, skipped=1 if named else 0)
    usual = {".csv": ",", ".tsv": "\t"}.get(format_suffix(file.path))
    tried = {mark: _fit(replace(file, delimiter=mark, padded=True), options) for mark in DELIMITERS}
    fits = {mark: fit for mark, fit in tried.items() if fit}
    best = [mark for mark in fits if fits[mark] == max(fits.values())]
    if len(best) > 1 and not (usual == "\t" and usual in best):
        marks = " or at each ".join(DELIMITERS[mark] for mark in best)
        raise ToolkitError(f"{file.path} could be split at each {marks}. Say which with --delimiter.")
    return replace(file, delimiter=usual if usual in best else best[0]) if best else file


def _fit(file: _File, options: ReadOptions) -> tuple[float, ...] | None:
    """Rate how well the delimiter fits the first rows, higher being better. Return None if it splits no header."""
    fits = []
    for way in [file, replace(file, quoted=False)] if file.delimiter == "\t" else [file]:
        rows = [cells for _, cells in way.sample()]
        at = _find_start(rows, options)
        if at is not None and len(rows[at]) > 1:
            agree = [len(row) == len(rows[at]) for row in rows[at + 1 :] if _has_text(row)] or [True]
            share = sum(agree) / len(agree)
            usual = _known_names(rows[at], options) > 0
            if share >= 0.5 or at == 0 or usual:
                needs_no_title = at == 0 and (usual or share == 1)
                fits.append((needs_no_title, share >= 0.5, usual, -at, share))
    return max(fits, default=None)


def _is_quoted(file: _File) -> bool:
    """Return whether a TSV is quoted, as by Excel and pandas. Most other programs write quote marks as text."""
    if not any(line.startswith('"') or '\t"' in line for line in file.lines()):
        return True
    bare = replace(file, quoted=False)
    as_quoted = _first_broken_line(file)
    as_bare = _first_broken_line(bare)
    return as_quoted > as_bare or (as_quoted == as_bare and _was_quoted(bare))


def _first_broken_line(file: _File) -> float:
    line = 0
    width = 0
    try:
        for line, cells in file.rows():
            width = width or len(cells)
            if _is_misfit(cells, width):
                return line
    except ToolkitError:
        return line + 1
    return math.inf


def _was_quoted(bare: _File) -> bool:
    """Return whether a file that can be read both ways has its quote marks where a quoting program puts them."""
    needed = True
    width = 0
    for line, cells in bare.rows():
        width = width or len(cells)
        if len(cells) > width and any(cell.startswith('"') for cell in cells):  # The quotes enclose a tab.
            return True
        for cell in cells:
            if QUOTED.fullmatch(cell):
                if line == bare.skipped + 1 or '""' in cell[1:-1]:
                    return True
                needed &= "," in cell or ";" in cell  # Excel quotes these in a TSV too.
            elif '"' in cell:
                needed = False
    return needed or bare.delimiter == ONE_COLUMN


def _with_padding(file: _File) -> tuple[_File, bool]:
    """Skip spaces after delimiters if all the first rows have them. Also return whether spaces come before too."""
    rows = [cells for _, cells in file.sample() if _has_text(cells)]
    rows = [cells for cells in rows if len(cells) == len(rows[0]) > 1]
    if not rows or not all(cell.startswith(" ") for cells in rows for cell in cells[1:] if cell):
        return file, False
    return replace(file, padded=True), all(cell.endswith(" ") for cells in rows for cell in cells[:-1] if cell)


def read_workbook(path: Path, title: str | None, options: ReadOptions, events: Counter[str]) -> Iterator[Entry]:
    """Yield the rows of the sheet `title`. By default that is the only sheet with data, or the one for training."""
    with _opened(path) as sheets:
        if not sheets:
            return
        chosen = title or _choose(path, _with_data(sheets), "train")
        sheet = next((sheet for sheet in sheets if sheet.title.strip().casefold() == chosen.strip().casefold()), None)
        if sheet is None:
            raise ToolkitError(f"{path} has no sheet {title!r} with rows. It has {[other.title for other in sheets]}.")
        name = f"{path}@{title}" if title else str(path)
        width = max(map(len, sheets[sheet]))
        sample = [_cells(row, width) for row in sheets[sheet]]
        at = _find_start(sample, options) or 0
        numbered = enumerate(sheet.iter_rows(min_row=at + 1, values_only=True), at + 1)
        rows = ((f"{name}, row {number}", _cells(row, width)) for number, row in numbered)
        yield from _table_entries(sample, at, rows, options, events)


def sheets_with_data(path: Path) -> list[str]:
    with _opened(path) as sheets:
        return _with_data(sheets)


def sheet_to_score(path: Path, predicts: bool) -> str | None:
    """Return the title of the sheet for validation or testing, or None if only one sheet has data."""
    titles = sheets_with_data(path)
    split = "validation" if "validation" in map(split_of, titles) else "test"
    return None if len(titles) < 2 else _choose(path, titles, None if predicts else split)


def _choose(path: Path, titles: list[str], split: str | None) -> str:
    """Return the only title or, if every title names a split, the one that names `split`."""
    found = titles if len(titles) == 1 else [t for t in titles if split_of(t) == split and all(map(split_of, titles))]
    if len(found) != 1:
        raise ToolkitError(f"{path} has the sheets {titles}. Name one as '{path}@{titles[0]}', or all as '{path}@*'.")
    return found[0]


def _with_data(sheets: dict[Any, list[Any]]) -> list[str]:
    """Return the titles of the sheets, without those that are hidden or that only describe the others."""
    visible = {sheet: rows for sheet, rows in sheets.items() if sheet.sheet_state == "visible"} or sheets
    widths = {sheet: max(len(_filled(row)) for row in rows) for sheet, rows in visible.items()}

    def describes(sheet: Any) -> bool:
        is_prose = widths[sheet] == 1 < max(widths.values()) and not split_of(sheet.title)
        has_names = _known_names(visible[sheet][_find_start(visible[sheet], ReadOptions()) or 0], ReadOptions())
        return not has_names and (is_prose or bool(DESCRIPTION.fullmatch(sheet.title.strip())))

    return [sheet.title for sheet in visible if not describes(sheet)] or [sheet.title for sheet in visible]


@contextmanager
def _opened(path: Path) -> Iterator[dict[Any, list[Any]]]:
    """Open the workbook, and give each sheet that has any rows, with its first rows."""
    import openpyxl  # This import is slow.

    with open_seekable(path) as stream:
        try:
            with warnings.catch_warnings(action="ignore"):  # They are about styles, which are not read.
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            samples: dict[Any, list[Any]] = {}
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the rows short.
                for row in islice(sheet.iter_rows(values_only=True), SAMPLED_ROWS):
                    check_width(len(row), path)
                    samples.setdefault(sheet, []).append(row)
            yield {sheet: sample for sheet, sample in samples.items() if any(map(_has_text, sample))}
        except ToolkitError:
            raise
        except Exception as error:  # The zip, XML and cell readers raise many kinds.
            raise ToolkitError(f"{path} is not a readable workbook ({first_line(error)}). Save it again.") from error


def _cells(row: Any, width: int) -> list[Any]:
    """Pad the row to `width`, and restore the carriage returns that Excel spells out."""
    cells = [c.replace("_x000D_", "\r").replace("\r\n", "\n") if isinstance(c, str) else c for c in row]
    return cells + [None] * (width - len(cells))
