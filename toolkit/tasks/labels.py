"""Labels for classifiers and taggers: what a column of labels means, and which id each label gets.

A column that could be read in two ways is refused, with the flag that decides.
"""

import math
import re
import shlex
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import regex

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.data.columns import Row, as_structure, as_text, listed
from toolkit.settings.tasks import ClassSettings, LabelSettings, Task

Cell = str | float | tuple[str, ...]  # A label as the data has it: a text, a number, or the names in a list.

MOST_LABELS = 100_000  # This bounds the memory that distinct labels take.
MISSING = "the label is missing. Fill it in, or leave such rows out with --drop-labels ''."
BOOLEANS = {"0": "0", "1": "1", "false": "0", "true": "1", "no": "0", "yes": "1"}
TRUTH_WORDS = {"0": "false", "1": "true"}

NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
NUMBER_BY_MARK = {  # These also allow a mark between thousands.
    mark: re.compile(
        rf"[+-]?(?=[{dot}]?\d)(\d*|[1-9]\d?\d?(?P<groups>[{group}'\u2019 ]\d{{3}})+)([{dot}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, dot, group in (("point", ".", ","), ("comma", ",", "."))
}
IDS = re.compile(r"(0|[1-9]\d*)(, ?(0|[1-9]\d*))*")
PLACEHOLDER = re.compile(r"#(n/a|nv|\w+(/0)?[!?])|n/?a|nan|null|<na>|\\N|\?+|-+|unlabell?ed|(?-i:None)", re.IGNORECASE)
VOTES = re.compile("responses|votes|annotator|rater", re.IGNORECASE)
BRACKETED = re.compile(r"c?[\[({<]((?:[^\[\]{}<>()]|\([^()]*\))*)[\])}>]")
JOINERS = (" ", "/", "&", " and ", " or ", "-", ":", "_", ".")  # These also occur inside ordinary names.
COLLECTION = regex.compile(
    r"[,;|\n\t\u3001\uff0c\uff1b\u060c]"  # a list's punctuation
    r"|\w( ?)[^\w\s\p{Pd}\p{Ps}\p{Pe}/&:.'\u2019]+\1\w"  # any other symbol between two words
    r"|^\d+( \d+)+$"  # ids with spaces between them
    r"""|[\p{Pe}>'"]\W*[\p{Ps}<'"]|^[\[{].*\s.*[\]}]$"""  # several items in brackets or quotes
)


def label_text(value: Any) -> str:
    """Return a label's name. `1.0` becomes `1`, because pandas writes ids that way, but `007` stays `007`."""
    return re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", _normalized(value))


def label_key(value: Any) -> str:
    """Return the form in which labels are compared."""
    return label_text(value).casefold()


def _normalized(value: Any) -> str:
    """Return the text without differences that cannot be seen."""
    text = unicodedata.normalize("NFC", re.sub("[\u200b\u2060\ufeff]", "", as_text(value)))
    return " ".join(text.split()).replace("\u2212", "-")


def as_number(text: str) -> float | None:
    """Parse a number with a decimal point or a decimal comma."""
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else None


def refuse_unclear(settings: LabelSettings, message: str) -> None:
    """Refuse labels that could be read in two ways, unless a saved run has already read them."""
    if settings.strict_labels:
        raise ToolkitError(message)


def require_trained(known: Sequence[str] | None) -> list[str]:
    if not known:
        raise ToolkitError("--model has no trained head for this task, so it cannot predict. Give a run's export.")
    return list(known)


class Labels:
    """Numbers the labels in `counts`, which holds how often each occurs in the training data.

    The model's `known` labels set the order if they include all of the data's, or if the model is only scored.
    Otherwise the `declared` names do, and the data may then hold their ids. With neither, the labels are sorted.
    """

    def __init__(
        self, counts: Mapping[str, int], known: Sequence[str] | None, declared: Sequence[str], settings: LabelSettings
    ) -> None:
        self._counts = counts
        self.names = list(declared) or _sorted_names(counts, settings)
        self._ids = _ids_of(self.names, by_position=bool(declared))
        if known:
            used = [self.names[self[name]] if name in self else name for name in (counts if declared else self.names)]
            self._follow_model(known, set(map(label_key, used)), settings)
        for spelling in (TRUTH_WORDS, {word: digit for digit, word in TRUTH_WORDS.items()}):
            if self._ids.keys() == spelling.keys():  # Another file may write True where this one has 1.
                self._ids |= {other: self._ids[key] for key, other in spelling.items()}

    def _follow_model(self, known: Sequence[str], used: set[str], settings: LabelSettings) -> None:
        """Take the model's numbering if its head is to be kept."""
        by_name = _ids_of(known)
        positions = {str(number) for number in range(len(known))}
        are_names = used <= by_name.keys()
        are_ids = not are_names and (used == positions or (settings.eval_only and used <= positions))
        are_ids = are_ids and not _has_misleading_numbers(known)
        if are_ids and not settings.label_names:
            refuse_unclear(
                settings,
                "The labels are ids, and the model's labels have names. Give --label-names with a name for each id, "
                f"from 0 up. If the model's order is right, that is --label-names {shlex.join(known[:40])}",
            )
        if are_names or are_ids or settings.eval_only:
            names = {key: label_key(self.names[number]) for key, number in self._ids.items()}
            self._ids = _ids_of(known, by_position=are_ids)
            self._ids |= {key: by_name[name] for key, name in names.items() if name in by_name}
            self.names = list(known)

    def __getitem__(self, name: str) -> int:
        return self._ids[name.casefold()]

    def __contains__(self, name: str) -> bool:
        return name.casefold() in self._ids

    def __str__(self) -> str:
        return listed(self.names) or "none"

    def first(self) -> str:
        """Return as many of the names as fit in a run's summary."""
        return textwrap.shorten(str(self), 60, placeholder=" ...")

    def id_in(self, row: Row, name: str, word: int | None = None) -> int:
        """Return the id of a label in `row`, or raise an error that names the row, and the line of its `word`."""
        if name not in self:
            raise row.error(f"the model has no label {name!r}. It has {self}.", word)
        return self[name]

    def weights(self, given: Sequence[str], rows: int | None = None) -> list[float] | None:
        """Return `--class-weights` by id. Pass the number of `rows` if each row may have several labels."""
        if not given:
            return None
        items = given[0].split(",") if len(given) == 1 and given[0].count("=") != 1 else given
        weights = [1.0] * len(self.names)
        if [item.lower() for item in items] == ["balanced"]:
            counts: Counter[int] = Counter()
            for name, count in self._counts.items():
                if name in self and count:
                    counts[self[name]] += count
            for number, count in counts.items():
                if rows is None:
                    weights[number] = counts.total() / (len(counts) * count)
                else:  # The rows that have the label are balanced against the rows that do not.
                    weights[number] = (rows - count) / count or 1.0
        elif all("=" in item for item in items):
            for name, _, value in (item.rpartition("=") for item in items):
                if label_text(name) not in self:
                    raise ToolkitError(f"--class-weights: there is no label {name!r}. There are {self}.")
                weights[self[label_text(name)]] = _parse_weight(value)
        else:
            weights = [_parse_weight(item) for item in items]
        if len(weights) != len(self.names) or not any(weights):
            raise ToolkitError(f"--class-weights has {len(weights)} values for {len(self.names)} labels, or is all 0.")
        return weights


def _sorted_names(counts: Mapping[str, int], settings: LabelSettings) -> list[str]:
    """Return each label's most common spelling, in sorted order. Case is ignored, and `1` is `True` beside `False`."""
    spellings: dict[str, list[str]] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spellings.setdefault(name.casefold(), []).append(name)
    words = spellings.keys() - TRUTH_WORDS.keys()
    if words and words <= set(TRUTH_WORDS.values()):
        for digit, word in TRUTH_WORDS.items():
            if digit in spellings:
                spellings.setdefault(word, [word.capitalize()]).extend(spellings.pop(digit))
    merged = {key: " = ".join(names) for key, names in spellings.items() if len(names) > 1}
    letters = [names for key, names in merged.items() if len(key) == 1 and key != "o"]
    if letters:  # They may be the classes of handwritten letters.
        refuse_unclear(
            settings,
            f"The labels {letters[0]} differ only in case. If they are one class, list each class once in "
            "--label-names. Otherwise rename one.",
        )
    if merged:
        note(f"labels that differ only in case or spelling were merged: {len(merged)} ({listed(merged.values())}).")
    are_numbers = all(as_number(key) is not None for key in spellings)
    keys = sorted(spellings, key=lambda key: (as_number(key) if are_numbers else 0, key))
    return [spellings[key][0] for key in keys]


def _ids_of(names: Sequence[str], *, by_position: bool = False) -> dict[str, int]:
    """Return each name's id. With `by_position`, a label may also be written as its id."""
    ids = {label_key(name): number for number, name in enumerate(names)}
    if by_position and not _has_misleading_numbers(names):
        ids |= {str(number): number for number in range(len(names))}
    return ids


def _has_misleading_numbers(names: Sequence[str]) -> bool:
    """Return whether one label's name is another label's id, as with the ratings 1 to 5. Ids cannot be used then."""
    positions = {str(number): number for number in range(len(names))}
    return any(positions.get(label_key(name), number) != number for number, name in enumerate(names))


def _parse_weight(text: str) -> float:
    number = as_number(text.strip())
    if number is None or not 0 <= number < math.inf:
        raise ToolkitError(f"--class-weights takes balanced, numbers from 0 up, or name=number, and not {text!r}.")
    return number


def label_cell(row: Row) -> Cell:
    """Return the row's label or list of labels, from its one column or from a column of 0 and 1 for each label."""
    if "label" not in row.columns:
        values = {name: label_key(row.get(part)) for part in row.columns if (name := part.partition("label ")[2])}
        if not BOOLEANS.keys() >= set(values.values()):
            raise row.error(f"each label's column must hold 0 or 1, but they hold {values}. Fix the row.")
        return tuple(name for name, value in values.items() if BOOLEANS[value] == "1")
    cell = as_structure(row.get("label"))
    if cell is None:
        raise row.error(MISSING)
    is_list = isinstance(cell, list | tuple | set)
    if any(isinstance(as_structure(item), Mapping | list | tuple | set) for item in (cell if is_list else [cell])):
        raise row.error(f"the label is {str(cell)[:60]}. Save the label alone, or a flat list of labels.")
    if is_list:
        return tuple(map(label_text, sorted(cell, key=str) if isinstance(cell, set) else cell))
    return cell if isinstance(cell, float) and math.isfinite(cell) else str(cell).strip()


@dataclass
class LabelFormat:
    """Says how to read the cells of a column of labels. `counts` holds the number of rows with each label."""

    task: Task
    separator: str | None = None
    in_brackets: bool = False  # Joined labels look like `[a, b]`.
    multi_hot: bool = False  # A list holds a 0 or a 1 for each label.
    decimal_mark: str | None = None
    counts: dict[str, int] = field(default_factory=dict)

    def names(self, cell: Cell) -> list[str]:
        """Return the labels in a cell."""
        items = _split(cell, self.separator, in_brackets=self.in_brackets)
        if self.multi_hot:
            return [str(number) for number, item in enumerate(items) if BOOLEANS.get(item.lower()) == "1"]
        return [BOOLEANS.get(item.lower(), item) for item in items] if self.task == "binary" else items

    def number(self, cell: Cell) -> float | None:
        """Return the number in a cell, or None if it holds anything else."""
        if not isinstance(cell, str) or self.decimal_mark is None:
            return as_number(" ".join(self.names(cell)))
        text = _normalized(cell)
        thousands = "[,'\u2019 ]" if self.decimal_mark == "point" else "[.'\u2019 ]"
        return as_number(re.sub(thousands, "", text)) if self.decimal_mark in _decimal_marks(text) else None


class LabelColumn:
    """Detects a column's `LabelFormat` from its cells.

    `declared` holds the labels that the user, the data set or the model names. Each of them is always one class.
    """

    def __init__(self, name: str, cells: Iterable[Cell], declared: Collection[str], settings: ClassSettings) -> None:
        self.name = name
        self.cells: Counter[Cell] = Counter()
        for cell in cells:
            self.cells[cell] += 1
            if len(self.cells) > MOST_LABELS:
                break
        self.texts = [_normalized(cell) for cell in self.cells if isinstance(cell, str) and cell]
        self.declared = set(map(label_key, declared))
        self.settings = settings

    def detect(self, task: Task | None, *, one_output: bool) -> LabelFormat:
        """Return the format. `task` is the user's choice, and `one_output` says whether the model's head has one."""
        keys = set(map(label_key, self.cells))
        if task is None and one_output and self.settings.detects_rerankers and keys <= BOOLEANS.keys():
            task = "binary"
        separator = self.settings.label_separator
        is_open = not (task or separator or any(isinstance(cell, tuple) for cell in self.cells))
        if is_open and self._has_lists_of_ids():
            separator = ","
        elif task == "regression" or (is_open and not keys <= self.declared):
            numbers = LabelFormat("regression", decimal_mark=self.settings.decimal_mark or self._decimal_mark())
            if task or self._has_amounts(numbers, one_output=one_output):
                self._refuse_placeholders(Counter({label_text(cell): n for cell, n in self.cells.items()}), numbers)
                return numbers
        if task is None and one_output:
            self._refuse(
                "classes other than 0 and 1, but the model's head has one output",
                "To keep the head, give --task binary --label-names NEGATIVE POSITIVE, with your two names. To replace "
                "the head, give --task single_label or multi_label.",
            )
        if task in (None, "multi_label") and not separator and not keys <= self.declared:
            separator = self._usual_separator(is_expected=bool(task))
        return self._detect_classes(task, separator)

    def _has_lists_of_ids(self) -> bool:
        """Return whether the cells are ids with commas between them, such as `1,8,27`, that cannot be numbers."""
        joined = [text for text in self.texts if "," in text]
        if not joined or self.settings.decimal_mark or not all(map(IDS.fullmatch, self.texts)):
            return False
        could_be_numbers = all(map(_decimal_marks, joined))
        if could_be_numbers:
            self._refuse(
                f"{joined[0]!r}, in which the comma could separate class ids, or mark thousands or decimals",
                "Give --label-separator , for ids, --decimal-mark point for thousands, or --decimal-mark comma.",
            )
        return not could_be_numbers

    def _decimal_mark(self) -> str | None:
        """Return the decimal mark with which every number in the column can be read."""
        numbers = [text for text in self.texts if _decimal_marks(text)]
        fitting = set(NUMBER_BY_MARK).intersection(*map(_decimal_marks, numbers))
        if not fitting:
            self._refuse("both decimal points and decimal commas", "Write all numbers alike, or see --task.")
        if len(fitting) < 2:
            return min(fitting, default=None)
        marked = [text for text in numbers if re.search("[.,]", text)]  # These are like 2.480 or 55,000.
        has_hundreds = any(re.fullmatch(r"[+-]?\d{3,}", text) for text in numbers)
        are_round = all(text.endswith("00") for text in marked) and any(len(text) > 5 for text in marked)
        if marked and (has_hundreds or are_round or "," in "".join(marked)):
            mark, other = ("point", "comma") if "." in marked[0] else ("comma", "point")
            raise ToolkitError(
                f"The column {self.name!r} has {marked[0]}, in which the {mark} could mark thousands or decimals. Give "
                f"--decimal-mark {other} for the first, or --decimal-mark {mark} for the second."
            )
        return "point"

    def _has_amounts(self, found: LabelFormat, *, one_output: bool) -> bool:
        """Return whether most cells are amounts. A stray word among them is reported later, with its line."""
        numbers = {cell: number for cell in self.cells if (number := found.number(cell)) is not None}
        half = self.cells.total() / 2
        if self.settings.decimal_mark or sum(self.cells[cell] for cell in numbers) <= half:
            return bool(self.settings.decimal_mark)
        values = set(numbers.values())
        matches = filter(None, map(NUMBER_BY_MARK[found.decimal_mark or "point"].fullmatch, self.texts))
        has_thousands = any(match["groups"] for match in matches)
        if one_output or has_thousands or not all(map(float.is_integer, values)) or len(values) > max(20, half):
            return True
        could_be_ids = min(values) <= 1 and max(values) < 2 * len(values)
        if len(values) > 20 and not could_be_ids:
            self._refuse(
                f"{len(values):,} distinct whole numbers, which could be amounts or classes",
                "Give --task regression or --task single_label.",
            )
        return False

    def _usual_separator(self, *, is_expected: bool) -> str | None:
        """Return `|`, `;` or `,` if it stands outside brackets, and most labels beside it occur in several cells."""
        for mark in "|;,":
            if any(re.search(rf"""([\[({{]|^[<'"])[^\])}}]*[{mark}]""", text) for text in self.texts):
                return None
            cells = Counter(item for text in self.texts for item in set(_split(text.casefold(), mark)))
            joined = {item for text in self.texts if mark in text for item in _split(text.casefold(), mark)}
            if joined and (is_expected or sum(cells[item] > 1 for item in joined) > len(joined) / 2):
                return mark
        return None

    def _detect_classes(self, task: Task | None, separator: str | None) -> LabelFormat:
        joined = [cell for cell in self.cells if separator and isinstance(cell, str) and separator in cell]
        found = LabelFormat("single_label", separator, in_brackets=any(map(BRACKETED.fullmatch, joined)))
        lists = [found.names(cell) for cell in self.cells if isinstance(cell, tuple) or (separator and cell)]
        lengths = set(map(len, lists))
        items = {item for names in lists for item in names}
        found.multi_hot = len(lengths) == 1 and max(lengths) > 1 and all(item.lower() in BOOLEANS for item in items)
        found.task = task or ("multi_label" if separator or lengths - {1} else "single_label")

        has_repeats = not found.multi_hot and any(len(set(names)) < len(names) for names in lists)
        is_argillas = self.name.endswith(".responses")
        if lists and (is_argillas or (task is None and (has_repeats or VOTES.search(self.name)))):
            self._refuse(
                "lists that look like one vote from each annotator",
                "Combine the valid votes into one label for each row. If they are sets of labels, save them in a "
                "column named labels, and give --task multi_label.",
            )
        fractions = [item for item in items - self.declared if not (as_number(item) or 0.0).is_integer()]
        if fractions:
            self._refuse(f"lists of numbers such as {min(fractions)}", "Give lists of labels, or of 0 and 1.")

        counts = Counter({str(number): 0 for number in range(max(lengths))} if found.multi_hot else {})
        for cell, count in self.cells.items():
            counts.update({name: count for name in found.names(cell) if name})
        seldom_repeat = not task and not found.multi_hot and len(counts) > max(20, counts.total() / 2)
        if seldom_repeat or len(counts) > MOST_LABELS:
            raise ToolkitError(
                f"The column {self.name!r} has {len(counts):,} distinct values, such as {next(iter(counts))[:40]!r}, "
                "and few of them repeat. Name another --label-column, write numbers without units, or give --task "
                "single_label if they are classes."
            )
        # The items of real lists, and the pieces between the user's own separator, are names whatever they look like.
        certain = items if lengths - {1} and (self.settings.label_separator or not separator) else set()
        if task in (None, "multi_label") and (name := self._find_collection(counts.keys() - certain)):
            self._refuse(
                f"{name[:60]!r}, which looks like several labels",
                "Give --label-separator with the mark between them, or --task single_label if it is one class's name.",
            )
        self._refuse_placeholders(counts, found)
        found.counts = counts
        return found

    def _find_collection(self, names: Collection[str]) -> str | None:
        """Return one of the names that looks like several labels, if any does."""
        suspects = sorted(n for n in names if label_key(n) not in self.declared and not PLACEHOLDER.fullmatch(n))
        multiline = [str(cell) for cell in self.cells if re.search("[\n\t]", str(cell)) and label_text(cell) in names]
        if found := next(filter(COLLECTION.search, suspects + multiline), None):
            return found
        keys = {name.casefold() for name in names}
        for mark in JOINERS:
            split = {name: parts for name in suspects if len(parts := _split(name.casefold(), mark)) > 1}
            firsts = {part for parts in split.values() for part in parts[:-1]}
            lasts = {part for parts in split.values() for part in parts[1:]}
            if mark not in "_." and firsts & lasts and len(firsts | lasts) <= len(split):
                return next(iter(split))  # A few parts are combined freely.
            enough = any if mark in "/&" else all  # `very good` beside `good` is ordinary, unlike `a/b` beside `a`.
            composite = [name for name, parts in split.items() if enough(part in keys for part in parts)]
            if composite and len(composite) >= len(split) / 2:
                return composite[0]
        return None

    def _refuse_placeholders(self, counts: Counter[str], found: LabelFormat) -> None:
        """Refuse labels that usually stand for a missing one. A region may be called NA, so the user decides."""
        names = [] if found.task == "regression" else list(filter(PLACEHOLDER.fullmatch, counts))
        negative = [name for name in counts if (as_number(name) or 0) < 0]
        others = counts["0"], counts["1"]
        is_balanced = counts.keys() == {"-1", "0", "1"} and min(others) / 2 <= counts["-1"] <= 2 * max(others)
        is_scale = is_balanced or counts.keys() == {"-1", "1"}
        if len(negative) == 1 and re.fullmatch("-(1|100|9+)", negative[0]) and not is_scale:
            names += negative
        names = [n for n in names if n not in self.settings.keep_labels and label_key(n) not in self.declared]
        if names:
            self._refuse(
                ", ".join(f"{name!r} ({counts[name]:,})" for name in names) + ", which may stand for a missing label",
                f"Give --drop-labels {shlex.join(names)} to leave out those rows, or --keep-labels to train on them.",
            )

    def _refuse(self, finding: str, remedy: str) -> None:
        refuse_unclear(self.settings, f"The column {self.name!r} has {finding}. {remedy}")


def _split(cell: Cell, separator: str | None, *, in_brackets: bool = False) -> list[str]:
    if isinstance(cell, tuple):
        return list(cell)
    if not separator or isinstance(cell, float):
        return [label_text(cell)] if cell != "" else []
    inside = in_brackets and BRACKETED.fullmatch(cell)
    pieces = (inside[1] if inside else cell).split(None if separator == " " else separator)
    names = [label_text(piece.strip(" '\"") if inside else piece) for piece in pieces]
    return [name for name in names if name]


def _decimal_marks(text: str) -> set[str]:
    """Return the decimal marks with which the text is a number."""
    return {mark for mark, pattern in NUMBER_BY_MARK.items() if pattern.fullmatch(text)}
