"""CSV and TSV. Every cell stays text."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, starmap
from pathlib import Path

from toolkit.base.errors import ToolkitError
from toolkit.data.compression import format_suffix
from toolkit.data.decoding import whole_lines
from toolkit.data.formats import header
from toolkit.data.records import LONGEST_TEXT, Row, check_width

DELIMITERS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "vertical bar"}
ONE_COLUMN = "\x1f"  # a delimiter that splits nothing
NUMBER = re.compile(r"-?\d+([.,]\d+)?")
QUOTED = re.compile(r'"(?:[^"]|"")*+"')


@dataclass(frozen=True)
class _File:
    """A file and one way of splitting it."""

    path: Path
    encoding: str | None
    delimiter: str = ONE_COLUMN
    quoted: bool = True
    padded: bool = False  # with spaces after each delimiter
    skipped: int = 0  # lines above the header

    def lines(self, events: Counter[str] | None = None) -> Iterator[str]:
        lines = whole_lines(self.path, self.encoding, Counter() if events is None else events)
        return islice(lines, self.skipped, None)

    def rows(self, events: Counter[str] | None = None, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Each row, with the line on which it starts."""
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_TEXT))
        reader = csv.reader(
            self.lines(events),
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
            problem = f"is not closed within {LONGEST_TEXT:,} characters" if "limit" in str(error) else "is not closed"
            if "expected after" in str(error):
                problem += " at the end of its field"
            raise ToolkitError(
                f'{self.path}, line {line}: a quote {problem}. Close it, and double any quote inside the text (""). '
                "If quote marks are part of the text, give --no-quoting."
            ) from error

    def sample(self) -> list[tuple[int, list[str]]]:
        """The first rows, as far as they can be read this way."""
        rows = []
        size = 0
        try:
            for row in islice(self.rows(strict=False), header.SAMPLED_ROWS):
                rows.append(row)
                size = size + sum(map(len, row[1])) + 50 * len(row[1])  # a cell costs memory even if it is short
                if size > LONGEST_TEXT:
                    break
        except ToolkitError as error:
            if not rows or not isinstance(error.__cause__, csv.Error):
                raise
        return rows


def delimited_rows(
    path: Path, encoding: str | None, delimiter: str | None, events: Counter[str], layout: header.Layout
) -> Iterator[Row]:
    quoted = layout.quoting is not False
    file = _with_delimiter(_File(path, encoding, quoted=quoted), delimiter, layout)
    if file.delimiter == "\t" and next(file.lines(), "").count('"') % 2:  # a title's stray quote would hide the header
        file = replace(file, quoted=False)
    sample = file.sample()
    at = header.find_start([cells for _, cells in sample], layout)
    if at is None:
        if any(header.has_text(cells) for _, cells in file.rows()):
            raise ToolkitError(f"{path} has no header in its first {header.SAMPLED_ROWS} lines. Remove the blank ones.")
        return
    check_width(len(sample[at][1]), path)
    file = replace(file, skipped=sample[at][0] - 1, quoted=quoted)
    is_seldom_quoted = file.delimiter == "\t" or (file.delimiter == ONE_COLUMN and format_suffix(path) != ".csv")
    if layout.quoting is None and is_seldom_quoted and not _is_quoted(file):
        file = replace(file, quoted=False)
    file, trimmed = _with_padding(file)
    first = [cells for _, cells in sample[:at] + file.sample()]
    body = first[at + 1 :]
    name = str(path)

    def checked(line: int, cells: list[str]) -> tuple[str, list[str]]:
        if layout.quoting is None and _holds_rows(cells, body, file.delimiter):
            raise ToolkitError(
                f"{path}, line {line}: a quote opens a field that holds what look like whole rows. If quote marks "
                "are part of the text, give --no-quoting. If the field is meant so, give --quoting."
            )
        return f"{name}, line {line}", [cell.rstrip(" ") for cell in cells] if trimmed else cells

    rows = starmap(checked, file.rows(events))
    yield from header.table_rows(first, at, rows, layout, events, DELIMITERS.get(file.delimiter, "delimiter"))


def _holds_rows(cells: list[str], sample: list[list[str]], delimiter: str) -> bool:
    """Whether a quoted field's lines each have a row's fields, and another column's kind of values."""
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


def _with_delimiter(file: _File, given: str | None, layout: header.Layout) -> _File:
    """The delimiter that is given, or that Excel's `sep=` line names, or that splits the header and the rows alike."""
    named = re.fullmatch(r'"?sep=([^"\n])"?[,;\t ]*\n?', next(file.lines(), ""), re.IGNORECASE)
    if named:
        return replace(file, delimiter=given or named[1], skipped=1)
    if given:
        return replace(file, delimiter=given)
    usual = {".csv": ",", ".tsv": "\t"}.get(format_suffix(file.path))
    tried = {mark: _fit(replace(file, delimiter=mark, padded=True), layout) for mark in DELIMITERS}
    fits = {mark: fit for mark, fit in tried.items() if fit}
    best = [mark for mark in fits if fits[mark] == max(fits.values())]
    if len(best) > 1 and not usual == "\t" in best:
        marks = " or at each ".join(DELIMITERS[mark] for mark in best)
        raise ToolkitError(f"{file.path} could be split at each {marks}. Say which with --delimiter.")
    return replace(file, delimiter=usual if usual in best else best[0]) if best else file


def _fit(file: _File, layout: header.Layout) -> tuple[float, ...] | None:
    """How well this delimiter explains the first rows; higher is better. None if it leaves the header whole."""
    fits = []
    for way in [file, replace(file, quoted=False)] if file.delimiter == "\t" else [file]:
        rows = [cells for _, cells in way.sample()]
        at = header.find_start(rows, layout)
        if at is not None and len(rows[at]) > 1:
            agree = [len(row) == len(rows[at]) for row in rows[at + 1 :] if header.has_text(row)] or [True]
            share = sum(agree) / len(agree)
            usual = header.has_known_name(rows[at], layout)
            if share >= 0.5 or at == 0 or usual:
                needs_no_title = at == 0 and (usual or share == 1)
                fits.append((needs_no_title, share >= 0.5, usual, -at, share))
    return max(fits, default=None)


def _is_quoted(file: _File) -> bool:
    """Excel and pandas quote a TSV as they do a CSV. Most other programs write quote marks as they come."""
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
            if header.is_misfit(cells, width):
                return line
    except ToolkitError:
        return line + 1
    return math.inf


def _was_quoted(bare: _File) -> bool:
    """For a file that can be read both ways: whether its quote marks are where a quoting program would put them."""
    needed = True
    width = 0
    for line, cells in bare.rows():
        width = width or len(cells)
        if len(cells) > width and any(cell.startswith('"') for cell in cells):  # a quoted tab, then an empty field
            return True
        for cell in cells:
            if QUOTED.fullmatch(cell):
                if line == bare.skipped + 1 or '""' in cell[1:-1]:
                    return True
                needed &= "," in cell or ";" in cell  # Excel quotes these in a TSV too
            elif '"' in cell:
                needed = False
    return needed or bare.delimiter == ONE_COLUMN


def _with_padding(file: _File) -> tuple[_File, bool]:
    """Spaces belong to the delimiter if the header and the first rows all have them. Also: do some come before it?"""
    rows = [cells for _, cells in file.sample() if header.has_text(cells)]
    rows = [cells for cells in rows if len(cells) == len(rows[0]) > 1]
    if not rows or not all(cell.startswith(" ") for cells in rows for cell in cells[1:] if cell):
        return file, False
    return replace(file, padded=True), all(cell.endswith(" ") for cells in rows for cell in cells[:-1] if cell)
