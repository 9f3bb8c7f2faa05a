"""CoNLL columns: a word and its tags on each line, and a blank line after each sentence."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from toolkit.base.errors import ToolkitError
from toolkit.data.columns import Record
from toolkit.data.files import ReadOptions, format_suffix, read_lines

SAMPLED_LINES = 500
MOST_WORDS = 100_000
WORD_NAME = re.compile(r"words?|tokens?|form|text", re.IGNORECASE)
TAG_NAME = re.compile(r"(\w+[_ -])?(tags?|labels?)|ner|ne|bio|iob2?|entity", re.IGNORECASE)
SENTENCE_NAME = re.compile(r"sent(ence)?[_ -]?(#|id|idx|index|no|number)?", re.IGNORECASE)
METADATA = re.compile(r"#\s*[\w.:-]+ +=( |$)|# +(newdoc|newpar|id \S+)(\s|$)")
SPAN_TAG = re.compile(r"O|[BIESLU]-\S+")


@dataclass(frozen=True)
class _Layout:
    """How a file's lines split, and the index of each column. A space as `delimiter` stands for any run of them.

    `sentence` is a column of sentence numbers, which some files have in place of blank lines.
    """

    delimiter: str
    width: int
    word: int = 0
    tag: int = -1
    sentence: int | None = None
    header: list[str] | None = None
    conllu: bool = False


def is_word_per_line(path: Path, options: ReadOptions) -> bool:
    """Return whether a CSV or TSV is CoNLL, and not a table with a sentence in each row."""
    layout, rows = _detect(path, options, needs_tags=True)
    tags = [cells[layout.tag] for cells in rows if len(cells) == layout.width and cells != layout.header]
    return sum(bool(re.search(r"\s|^\[.+\]$", tag)) for tag in tags) <= len(tags) / 4


def holds_words(path: Path, options: ReadOptions) -> bool:
    """Return whether a file that may have no tags has a word on each line, and not a text."""
    layout, rows = _detect(path, options, needs_tags=False)
    regular = [cells for cells in rows if len(cells) == layout.width and " " not in cells[layout.word]]
    is_short = layout.header or layout.conllu or all(" " not in cell for cells in regular for cell in cells)
    has_gaps = not all(map(str.strip, islice(read_lines(path, options.encoding), len(rows))))
    return len(regular) > 0.9 * len(rows) and bool(is_short) and (has_gaps or layout.sentence is not None)


def read_conll(path: Path, options: ReadOptions, events: Counter[str], *, needs_tags: bool) -> Iterator[Record]:
    """Yield a record for each sentence, with its `tokens`, its `tags`, and every column by number."""
    layout, sample = _detect(path, options, needs_tags=needs_tags)
    if options.header is not None and sample:
        layout = replace(layout, header=sample[0] if options.header else None)
    words: dict[int, list[str]] = {}  # These are the cells of the current sentence's words, by line number.
    sentence = ""
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        cells = _split(line, layout.delimiter)
        is_gap = not cells or cells[0].startswith("-DOCSTART-") or cells == layout.header
        is_numbered = not is_gap and layout.sentence is not None and layout.sentence < len(cells)
        own_sentence = (cells[layout.sentence or 0] if is_numbered else "") or sentence
        if words and (is_gap or own_sentence != sentence):
            yield _record(path, words, layout)
            words = {}
        sentence = own_sentence
        if is_gap:
            continue
        if len(cells) == 1 < layout.width and SPAN_TAG.fullmatch(line.split()[-1]):
            cells = _split(line, " ")  # Spaces were typed in place of a tab.
        is_contraction = layout.conllu and re.fullmatch(r"\d+[-.]\d+", cells[0])
        if is_contraction or (not words and _is_comment(line, cells, layout)):
            continue
        if len(cells) != layout.width or not cells[layout.tag]:
            raise ToolkitError(f"{path}, line {number}: {_misfit(cells, layout)}")
        if len(words) >= MOST_WORDS:
            raise ToolkitError(
                f"{path}, line {min(words)}: a sentence of over {MOST_WORDS:,} words. Put a blank line after each one."
            )
        if cells[layout.word]:
            words[number] = cells
        else:
            events["words left out because they are blank"] += 1
    if words:
        yield _record(path, words, layout)


def _record(path: Path, words: dict[int, list[str]], layout: _Layout) -> Record:
    columns = [list(column) for column in zip(*words.values(), strict=True)]
    values = {"tokens": list(columns[layout.word])}
    if layout.width > 1:
        values |= {"tags": list(columns[layout.tag])} | {str(n): column for n, column in enumerate(columns, 1)}
    return Record(values, f"{path}, line {min(words)}", list(words))


def _misfit(cells: list[str], layout: _Layout) -> str:
    if len(cells) in (1, layout.width):
        return f"the word {cells[min(layout.word, len(cells) - 1)][:40]!r} has no tag. Add one, or remove the line."
    return f"{len(cells)} columns, but most lines have {layout.width}. Put one word and its tags on each line."


def _is_comment(line: str, cells: list[str], layout: _Layout) -> bool:
    """Return whether the line is a comment. `#` and `#topic` are words if the line has a word's columns."""
    if not line.startswith("#"):
        return False
    if (layout.word == 1 and layout.header is None) or METADATA.match(line):
        return True
    return len(cells) != layout.width and (" " in line.strip() or "=" in line or not line.strip("#\n"))


def _split(line: str, delimiter: str) -> list[str]:
    """Return the cells, without blank ones at the end. Whitespace other than spaces and tabs may be in a word."""
    if not line.strip():
        return []
    if delimiter == " ":
        return re.split(r"[ \t]+", line.strip(" \t\n"))
    cells = line.rstrip("\n").split(delimiter)
    if '"' in line:
        if delimiter == "\t":  # A quote is a word, unless it is doubled inside others.
            cells = [c[1:-1].replace('""', '"') if re.fullmatch(r'".*"".*"|"[,;]"', c) else c for c in cells]
        elif line.count('"') % 2 == 0:
            cells = next(csv.reader([line], delimiter=delimiter))
    elif delimiter != "\t" and cells[:2] == ["", ""] and any(cells):  # The word is the delimiter itself.
        cells[:2] = [delimiter]
    cells = [cell.strip(" ") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _detect(path: Path, options: ReadOptions, *, needs_tags: bool) -> tuple[_Layout, list[list[str]]]:
    """Return the file's layout, and the cells of its first lines."""
    filled = filter(str.strip, read_lines(path, options.encoding))
    lines = list(islice((line for line in filled if not line.startswith(("#", "-DOCSTART-"))), SAMPLED_LINES))
    marks = "\t,; " if format_suffix(path) == ".csv" else "\t ,;"
    common = (mark for mark in marks if sum(mark in line.strip("\n ") for line in lines) > len(lines) / 2)
    delimiter = options.delimiter or next(common, " ")
    rows = [_split(line, delimiter) for line in lines]
    if not needs_tags and sum(len(cells) == 1 for cells in rows) > len(rows) / 2:
        return _Layout("\t", width=1), [_split(line, "\t") for line in lines]
    return _layout(path, rows, delimiter), rows


def _layout(path: Path, rows: list[list[str]], delimiter: str) -> _Layout:
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    width = max(widths, key=widths.__getitem__, default=2)
    rows = [cells for cells in rows if len(cells) == width]
    word = _find(WORD_NAME, rows[0]) if rows else None
    tag = _find(TAG_NAME, rows[0]) if rows else None
    if word is not None and tag is not None:
        return _Layout(delimiter, width, word, tag, _find(SENTENCE_NAME, rows[0]), header=rows[0])
    numbered = width > 2 and rows[0][0] in ("0", "1", "1-2") and all(re.fullmatch(r"[\d.-]+", r[0]) for r in rows)
    if numbered and (width == 10 or format_suffix(path) == ".conllu") and width > 3:
        return _Layout(delimiter, width, word=1, tag=3, conllu=True)
    return _Layout(delimiter, width, word=int(numbered))


def _find(name: re.Pattern[str], header: list[str]) -> int | None:
    return max((index for index, cell in enumerate(header) if name.fullmatch(cell)), default=None)
