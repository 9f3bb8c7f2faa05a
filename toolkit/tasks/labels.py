"""Labels: whether a column holds classes, lists of labels or numbers, and one numbering for the data and the model.

docs/labels.md states the contract. A column that could be read in two ways is refused, with the flag that decides.
"""

import math
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

import regex

from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError
from toolkit.data.columns import Row, as_text
from toolkit.settings.finetuning import Task
from toolkit.settings.tasks import ClassSettings

Cell = str | float | tuple[str, ...]

MOST_LABELS = 100_000  # distinct ones; bounds the memory
FLAGS = {"0": "0", "1": "1", "false": "0", "true": "1", "no": "0", "yes": "1"}
NUMBERS = {  # by the decimal mark
    mark: re.compile(
        rf"[+-]?(?=[{dot}]?\d)(\d*|[1-9]\d?\d?(?P<groups>[{group}'\u2019 ]\d{{3}})+)([{dot}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, dot, group in (("point", ".", ","), ("comma", ",", "."))
}
IDS = re.compile(r"(0|[1-9]\d*)(, ?(0|[1-9]\d*))*")
PLACEHOLDER = re.compile(r"#(n/a|nv|\w+(/0)?[!?])|n/?a|nan|null|<na>|\\N|\?+|-+|unlabell?ed|(?-i:None)", re.IGNORECASE)
VOTES = re.compile("responses|votes|annotator|rater", re.IGNORECASE)
BRACKETED = re.compile(r"c?[\[({<]((?:[^\[\]{}<>()]|\([^()]*\))*)[\])}>]")
JOINERS = (" ", "/", "&", " and ", " or ", "-", ":", "_", ".")  # these also occur inside ordinary names
COLLECTION = regex.compile(
    r"[,;|\n\t\u3001\uff0c\uff1b\u060c]"  # a list's punctuation
    r"|\w( ?)[^\w\s\p{Pd}\p{Ps}\p{Pe}/&:.'\u2019]+\1\w"  # any other symbol between two words
    r"|^\d+( \d+)+$"  # ids with spaces between them
    r"""|[\p{Pe}>'"]\W*[\p{Ps}<'"]|^[\[{].*\s.*[\]}]$"""  # several items in brackets or quotes
)
TRUTH = {"0": "false", "1": "true"}
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)


def visible(value: Any) -> str:
    """Return the text without differences that cannot be seen."""
    text = unicodedata.normalize("NFC", re.sub("[\u200b\u2060\ufeff]", "", as_text(value)))
    return " ".join(text.split()).replace("\u2212", "-")


def label_text(value: Any) -> str:
    """Return a label's name. `1.0` is `1`, as pandas writes it, but `007` stays `007`."""
    return re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", visible(value))


def label_key(value: Any) -> str:
    return label_text(value).casefold()


def as_number(text: str) -> float | None:
    """Parse a number with a decimal point or a decimal comma."""
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else None


def refuse_unclear(settings: Any, message: str) -> None:
    if settings.strict_labels:
        raise ToolkitError(message)


def require_trained(known: Sequence[str] | None) -> list[str]:
    """Return the labels of a head that is to predict."""
    if not known:
        raise ToolkitError("--model has no trained head for this task, so it cannot predict. Give a run's export.")
    return list(known)


class Labels:
    """The labels in `counts`, with spellings that differ only in case merged.

    They are numbered as a model's `known` labels are, if all are among those or if the model is only scored; else as
    they are `declared`; else in sorted order. Labels that are plain ids take their names from the declared ones.
    """

    def __init__(
        self, counts: Mapping[str, int], known: Sequence[str] | None, declared: Sequence[str], settings: Any
    ) -> None:
        self._counts = counts
        spellings: dict[str, list[str]] = {}
        for name, _ in Counter(dict(sorted(counts.items()))).most_common():
            spellings.setdefault(name.casefold(), []).append(name)
        both_ways = spellings.keys() <= {*TRUTH, *TRUTH.values()} and not spellings.keys().isdisjoint(TRUTH.values())
        for digit, word in TRUTH.items() if both_ways and not declared else []:
            if digit in spellings:
                spellings.setdefault(word, [word.capitalize()]).extend(spellings.pop(digit))
        for key, names in spellings.items() if not declared else ():
            if len(key) == 1 and key != "o" and len(names) > 1:  # as in a set of handwritten letters
                way_out = "If they are one class, list each class once in --label-names. Otherwise rename one."
                refuse_unclear(settings, f"The labels {names[0]!r} and {names[1]!r} differ only in case. {way_out}")
        merged = [" = ".join(names) for names in spellings.values() if len(names) > 1]
        if merged:
            note(f"labels that differ only in case or spelling were merged: {len(merged)} ({', '.join(merged[:5])}).")
        numeric = all(as_number(key) is not None for key in spellings)
        keys = sorted(spellings, key=lambda key: (as_number(key) if numeric else 0, key))
        self.names = list(declared) or [spellings[key][0] for key in keys]
        self._ids = _numbering(self.names, by_id=bool(declared))
        self._owner = "the training data"
        if known:
            self._follow(known, {label_key(self.names[self[key]]) if key in self else key for key in keys}, settings)
        if self._ids.keys() in (TRUTH.keys(), {*TRUTH.values()}):  # another file may spell them the other way
            self._ids |= {a: self._ids[b] for pair in TRUTH.items() for a, b in (pair, pair[::-1]) if b in self._ids}

    def _follow(self, known: Sequence[str], used: set[str], settings: Any) -> None:
        """Take the model's numbering, if its head is to be kept."""
        by_name = _numbering(known)
        ids = {str(number) for number in range(len(known))}
        as_ids = not by_name.keys() >= used and (ids == used or (settings.eval_only and ids >= used))
        if as_ids and not settings.label_names:
            refuse_unclear(
                settings,
                "The labels are ids, and the model's labels have names. Give --label-names with a name for each id, "
                f"from 0 up. If the model's order is right, that is --label-names {shlex.join(known[:40])}",
            )
        if as_ids or settings.eval_only or by_name.keys() >= used:
            names = {key: label_key(self.names[number]) for key, number in self._ids.items()}
            aliases = {key: by_name[name] for key, name in names.items() if name in by_name}
            self.names = list(known)
            self._ids = _numbering(known, by_id=as_ids) | aliases
            self._owner = "the model"

    def number(self, name: str, row: Row, word: int | None = None) -> int:
        if not name:
            raise row.error("the label is missing. Fill it in, or remove the row.", word)
        if name not in self:
            near = get_close_matches(name, self.names, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"It has {self}."
            raise row.error(f"{self._owner} has no label {name!r}. {hint}", word)
        return self[name]

    def weights(self, given: Sequence[str], rows: int | None = None) -> list[float] | None:
        """Return `--class-weights` by id. Pass the number of `rows` if each may have several labels."""
        if not given:
            return None
        items = given[0].split(",") if len(given) == 1 and given[0].count("=") != 1 else given
        weights = [1.0] * len(self.names)
        if [item.lower() for item in items] == ["balanced"]:
            by_id: Counter[int] = Counter()
            for name in filter(self.__contains__, self._counts):
                by_id += {self[name]: self._counts[name]}
            for at, count in by_id.items():  # with several labels, each one's presence is balanced against its absence
                weights[at] = by_id.total() / (len(by_id) * count) if rows is None else (rows - count) / count or 1.0
        elif all("=" in item for item in items):
            for name, _, value in (item.rpartition("=") for item in items):
                if label_text(name) not in self:
                    raise ToolkitError(f"--class-weights: there is no label {name!r}. There are {self}.")
                weights[self[label_text(name)]] = _weight(value)
        else:
            weights = [*map(_weight, items)]
        if len(weights) != len(self.names):
            raise ToolkitError(f"--class-weights has {len(weights)} values for {len(self.names)} labels: {self}.")
        if not any(weights):
            raise ToolkitError("--class-weights are all 0, which leaves nothing to train on.")
        shown = [f"{name} {weight:.3g}" for name, weight in zip(self.names, weights, strict=True)]
        say(f"Weights {', '.join(shown[:8])}{', ...' * (len(shown) > 8)}")
        return weights

    def __getitem__(self, name: str) -> int:
        return self._ids[name.casefold()]

    def __contains__(self, name: str) -> bool:
        return name.casefold() in self._ids

    def __str__(self) -> str:
        more = f" and {len(self.names) - 6:,} more" if len(self.names) > 6 else ""
        return ", ".join(map(repr, self.names[:6])) + more or "none"


def _numbering(names: Sequence[str], *, by_id: bool = False) -> dict[str, int]:
    ids = {str(number): number for number in range(len(names))} if by_id else {}
    return ids | {label_key(name): number for number, name in enumerate(names)}


def _weight(text: str) -> float:
    number = as_number(text.strip())
    if number is None or not 0 <= number < math.inf:
        raise ToolkitError(f"--class-weights takes balanced, numbers from 0 up, or name=number, and not {text!r}.")
    return number


@dataclass
class Reading:
    """How to read the cells. With `flags`, a list holds a 0 or 1 for each label. `counts` are rows by label."""

    task: Task
    separator: str | None = None
    in_brackets: bool = False
    flags: bool = False
    mark: str | None = None
    counts: dict[str, int] = field(default_factory=dict)

    def names(self, cell: Cell) -> list[str]:
        items = _items(cell, self.separator, in_brackets=self.in_brackets)
        if self.flags:
            return [str(number) for number, flag in enumerate(items) if FLAGS.get(flag.lower()) == "1"]
        return [FLAGS.get(item.lower(), item) for item in items] if self.task == "binary" else items

    def number(self, cell: Cell) -> float | None:
        if not isinstance(cell, str) or self.mark is None:
            return as_number(" ".join(self.names(cell)))
        text = visible(cell)
        separators = "[,'\u2019 ]" if self.mark == "point" else "[.'\u2019 ]"
        return as_number(re.sub(separators, "", text)) if NUMBERS[self.mark].fullmatch(text) else None


@dataclass
class LabelColumn:
    """`cells` counts the distinct cells. `declared` has the keys of the labels that the user, data or model names."""

    name: str
    cells: Counter[Cell]
    settings: ClassSettings
    declared: set[str]

    def read(self, task: Task | None, *, one_output: bool) -> Reading:
        """`task` is the user's choice, if any, and `one_output` says whether the model's head has a single output."""
        separator = self.settings.label_separator
        texts = [visible(cell) for cell in self.cells if isinstance(cell, str) and cell]
        has_lists = any(isinstance(cell, tuple) for cell in self.cells)
        are_declared = {*map(label_key, self.cells)} <= self.declared
        if task is None and one_output and self.settings.strict_labels:
            task = "binary" if all(label_key(cell) in FLAGS for cell in self.cells) else None
        if task is None and not separator and not has_lists:
            separator = self._separator_of_ids(texts)
        if task == "regression" or not (task or separator or has_lists or are_declared):
            numbers = Reading("regression", mark=self.settings.decimal_mark or self._decimal_mark(texts))
            if task or self._are_amounts(numbers, texts, one_output=one_output):
                self._refuse_placeholders(Counter({label_text(cell): n for cell, n in self.cells.items()}), numbers)
                return numbers
        if task is None and one_output:
            self._refuse(
                "classes other than 0 and 1, but the model's head has one output",
                "To keep the head, give --task binary --label-names NEGATIVE POSITIVE, with your two names. To replace "
                "the head, give --task single_label or multi_label.",
            )
        if task in (None, "multi_label") and not separator and not are_declared:
            separator = _usual_separator(texts, insist=bool(task))
        return self._read_classes(task, separator)

    def _read_classes(self, task: Task | None, separator: str | None) -> Reading:
        joined_cells = (cell for cell in self.cells if separator and isinstance(cell, str) and separator in cell)
        reading = Reading("single_label", separator, in_brackets=any(map(BRACKETED.fullmatch, joined_cells)))
        lists = [reading.names(cell) for cell in self.cells if isinstance(cell, tuple) or (separator and cell)]
        lengths = set(map(len, lists))
        items = {item for items in lists for item in items}
        has_flags = len(lengths) == 1 and max(lengths) > 1 and all(item.lower() in FLAGS for item in items)
        are_votes = VOTES.search(self.name) or (not has_flags and any(len({*part}) < len(part) for part in lists))
        if lists and ((task is None and are_votes) or self.name.endswith(".responses")):  # the second is Argilla's
            self._refuse(
                "lists that look like one vote from each annotator",
                "Combine the valid votes into one label for each row. If they are sets of labels, save them in a "
                "column named labels, and give --task multi_label.",
            )
        fractions = sorted(item for item in items - self.declared if not (as_number(item) or 0.0).is_integer())
        if fractions:
            self._refuse(f"lists of numbers such as {fractions[0]}", "Give lists of labels, or of 0 and 1.")

        reading.task = task or ("multi_label" if separator or lengths - {1} else "single_label")
        reading.flags = has_flags
        reading.counts = counts = Counter(dict.fromkeys(map(str, range(max(lengths))), 0) if has_flags else {})
        for cell, count in self.cells.items():
            counts.update(dict.fromkeys(filter(None, reading.names(cell)), count))
        if len(counts) > MOST_LABELS or (not task and not has_flags and len(counts) > max(20, counts.total() / 2)):
            raise ToolkitError(
                f"The column {self.name!r} has {len(counts):,} distinct values, such as {next(iter(counts))[:40]!r}, "
                "and few of them repeat. Name another --label-column, write numbers without units, or give --task "
                "single_label if they are classes."
            )
        # The items of real lists, and the pieces between the user's own separator, are names whatever they look like.
        listed = items if lengths - {1} and (self.settings.label_separator or not separator) else set()
        if task in (None, "multi_label") and (joined := self._find_collection(counts.keys() - listed)):
            self._refuse(
                f"{joined[:60]!r}, which looks like several labels",
                "Give --label-separator with the mark between them, or --task single_label if it is one class's name.",
            )
        self._refuse_placeholders(counts, reading)
        return reading

    def _separator_of_ids(self, texts: list[str]) -> str | None:
        """Return a comma for lists of ids. A cell such as `1,2` could also be a number."""
        joined = [text for text in texts if "," in text]
        if not joined or self.settings.decimal_mark or not all(map(IDS.fullmatch, texts)):
            return None
        if not all(map(_marks_of, joined)):
            return ","
        self._refuse(
            f"{joined[0]!r}, in which the comma could separate class ids, or mark thousands or decimals",
            "Give --label-separator , for ids, --decimal-mark point for thousands, or --decimal-mark comma.",
        )
        return None

    def _decimal_mark(self, texts: list[str]) -> str | None:
        """Return the decimal mark with which every number in the column can be read."""
        marks = {text: _marks_of(text) for text in texts}
        fitting = set(NUMBERS).intersection(*filter(None, marks.values()))
        if not fitting:
            self._refuse("both decimal points and decimal commas", "Write all numbers alike, or see --task.")
        if len(fitting) < 2:
            return min(fitting, default=None)
        either = [text for text in texts if marks[text] and re.search("[.,]", text)]  # such as 2.480 or 55,000
        beside_hundreds = any(re.fullmatch(r"[+-]?\d{3,}", text) for text in texts)
        are_round = all(text.endswith("00") for text in either) and any(len(text) > 5 for text in either)
        if either and (beside_hundreds or are_round or "," in "".join(either)):
            mark, other = ("point", "comma") if "." in either[0] else ("comma", "point")
            raise ToolkitError(
                f"The column {self.name!r} has {either[0]}, in which the {mark} could mark thousands or decimals. Give "
                f"--decimal-mark {other} for the first, or --decimal-mark {mark} for the second."
            )
        return "point"

    def _are_amounts(self, reading: Reading, texts: list[str], *, one_output: bool) -> bool:
        """A stray word among amounts does not make them classes. It is reported later, with its line."""
        numbers = {cell: number for cell in self.cells if (number := reading.number(cell)) is not None}
        if sum(self.cells[cell] for cell in numbers) <= self.cells.total() / 2:
            return bool(self.settings.decimal_mark)
        values = set(numbers.values())
        are_grouped = any(found["groups"] for found in map(NUMBERS[reading.mark or "point"].fullmatch, texts) if found)
        if one_output or are_grouped or self.settings.decimal_mark or not all(map(float.is_integer, values)):
            return True
        if len(values) > max(20, self.cells.total() / 2):
            return True
        if len(values) > 20 and not (min(values) <= 1 and max(values) < 2 * len(values)):  # ids start at 0 or 1
            self._refuse(
                f"{len(values):,} distinct whole numbers, which could be amounts or classes",
                "Give --task regression or --task single_label.",
            )
        return False

    def _find_collection(self, names: Collection[str]) -> str | None:
        """Return a name that looks like several labels, if there is one."""
        unknown = sorted(n for n in names if label_key(n) not in self.declared and not PLACEHOLDER.fullmatch(n))
        several_lines = (cell for cell in self.cells if re.search("[\n\t]", str(cell)) and label_text(cell) in names)
        found = next(filter(COLLECTION.search, [*unknown, *several_lines]), None)
        alone = {name.casefold() for name in names}
        for mark in () if found else JOINERS:
            split = {name: parts for name in unknown if len(parts := _items(name.casefold(), mark)) > 1}
            enough = any if mark in "/&" else all  # `very good` beside `good` is ordinary, unlike `a/b` beside `a`
            composite = [name for name, parts in split.items() if enough(part in alone for part in parts)]
            firsts = {part for parts in split.values() for part in parts[:-1]}
            lasts = {part for parts in split.values() for part in parts[1:]}
            if mark not in "_." and firsts & lasts and len(firsts | lasts) <= len(split):  # few parts, freely combined
                return next(iter(split))
            if composite and len(composite) >= len(split) / 2:
                return composite[0]
        return found

    def _refuse_placeholders(self, counts: Counter[str], reading: Reading) -> None:
        """Refuse labels that usually stand for a missing one. A region may be called NA, so the user decides."""
        found = [] if reading.task == "regression" else list(filter(PLACEHOLDER.fullmatch, counts))
        negative = [name for name in counts if (as_number(name) or 0) < 0]
        if len(negative) == 1 and re.fullmatch("-(1|100|9+)", negative[0]):
            rest = [counts[name] for name in ("0", "1")]
            is_scale = counts.keys() == {"-1", "0", "1"} and min(rest) / 2 <= counts["-1"] <= 2 * max(rest)
            found += [] if is_scale or counts.keys() == {"-1", "1"} else negative
        found = [
            name for name in found if name not in self.settings.keep_labels and label_key(name) not in self.declared
        ]
        if found:
            self._refuse(
                ", ".join(f"{name!r} ({counts[name]:,})" for name in found) + ", which may stand for a missing label",
                f"Give --drop-labels {shlex.join(found)} to leave out those rows, or --keep-labels to train on them.",
            )

    def _refuse(self, finding: str, remedy: str) -> None:
        refuse_unclear(self.settings, f"The column {self.name!r} has {finding}. {remedy}")


def _items(cell: Cell, separator: str | None, *, in_brackets: bool = False) -> list[str]:
    if isinstance(cell, tuple):
        return list(cell)
    if not separator or isinstance(cell, float):
        return [label_text(cell)] if cell != "" else []
    inside = in_brackets and BRACKETED.fullmatch(cell)
    pieces = (inside[1] if inside else cell).split(None if separator == " " else separator)
    return list(filter(None, (label_text(piece.strip(" '\"") if inside else piece) for piece in pieces)))


def _marks_of(text: str) -> set[str]:
    return {mark for mark, pattern in NUMBERS.items() if pattern.fullmatch(text)}


def _usual_separator(texts: list[str], *, insist: bool) -> str | None:
    """Return `|`, `;` or `,` if it stands outside brackets, and most labels beside it occur in several cells."""
    for mark in "|;,":
        if any(re.search(rf"""([\[({{]|^[<'"])[^\])}}]*[{mark}]""", text) for text in texts):
            return None
        pieces = Counter(piece for text in texts for piece in {*_items(text.casefold(), mark)})
        joined = {piece for text in texts if mark in text for piece in _items(text.casefold(), mark)}
        if joined and (insist or sum(pieces[piece] > 1 for piece in joined) > len(joined) / 2):
            return mark
    return None
