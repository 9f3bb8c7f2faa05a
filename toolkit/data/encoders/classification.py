"""A text, or a pair of them, with a label, several labels or a number."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from toolkit.console import say
from toolkit.data.columns import Columns, Row, as_structure, match
from toolkit.data.encoders.encoder import Encoded, Encoder, Tell, decode
from toolkit.data.encoders.labels import Labels, as_number, label_text
from toolkit.errors import ToolkitError
from toolkit.finetuning.settings import ClassifySettings, Task

TEXT_NAMES = "text", "sentence content body review comment comment_text message tweet utterance query document input"
LABEL_NAMES = "label labels", "category class intent sentiment target topic emotion tags categories", "score rating"
PAIRS = [(f"{stem}1", f"{stem}2") for stem in ("sentence", "sentence_", "text", "text_", "question")]
PAIRS += [(f"{stem}_a", f"{stem}_b") for stem in ("sentence", "text")]
PAIRS += [("text", "text_pair"), ("premise", "hypothesis"), ("question", "sentence"), ("question", "passage")]
MOST_LABELS = 100_000  # distinct ones; bounds the survey's memory


class ClassificationEncoder(Encoder):
    """Examples have the tokenizer's inputs, their `text`, and a `label`: an id, a list of ids or a number.

    After `load_examples`, `task` says which, and `labels` holds the names. `known` are those of the model's head.
    """

    settings: ClassifySettings
    task: Task

    def __init__(self, tokenizer: Any, settings: ClassifySettings, known: Sequence[str] | None = None) -> None:
        super().__init__(tokenizer, settings)
        self.known = known

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        settings = self.settings
        text = columns.find("--text-column", settings.text_column) if settings.text_column else None
        pair = columns.find("--text-pair-column", settings.text_pair_column)
        if text is None and pair is None:
            text, pair = columns.named_pair(PAIRS) or (None, None)
        given = settings.label_column
        if given and "," in given and match(given, columns.first.values) is None:  # a column of 0 and 1 for each label
            flags = {f"label {name.strip()}": columns.find("--label-column", name) for name in given.split(",")}
            text = text or columns.require("--text-column", None, *TEXT_NAMES, beside=[pair, *flags.values()])
            return {"text": text, "text_pair": pair} | flags
        label = columns.find("--label-column", given, *LABEL_NAMES, taken=[text, pair])
        text = text or columns.require("--text-column", None, *TEXT_NAMES, beside=[label, pair])
        label = label or columns.require("--label-column", None, beside=[text, pair])
        return {"text": text, "text_pair": pair, "label": label}

    def survey(self, rows: Iterable[Row]) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        listed, total = False, 0
        for row in rows:
            value, total = _cell(row), total + 1
            listed |= isinstance(value, list)
            counts.update(value if isinstance(value, list) else [value])
            if len(counts) > MOST_LABELS:
                break
        counts.pop("", None)
        numbers = [number for name in counts if (number := as_number(name)) is not None]
        separator = self.settings.label_separator
        task = self.settings.task or ("multi_label" if listed or separator else None)
        if task is None and len(numbers) > 0.9 * len(counts):  # a stray word among numbers is a mistake, not a class
            continuous = not all(map(float.is_integer, numbers)) or len(numbers) > max(20, total / 2)
            task = "regression" if continuous or (self.known and len(self.known) == 1) else "single_label"
        if task == "regression":
            return {"task": task, "separator": None, "counts": {}}
        if task != "single_label" and not listed and (separator := separator or _separator(counts, insist=bool(task))):
            task = "multi_label"
        if len(counts) > MOST_LABELS:
            raise ToolkitError(f"There are over {MOST_LABELS:,} distinct labels. Is --label-column the right one?")
        pieces: Counter[str] = Counter()
        for name, count in counts.items():
            pieces.update(dict.fromkeys(_split(name, separator), count))
        return {"task": task or "single_label", "separator": separator, "counts": pieces}

    def adopt(self, facts: dict[str, Any]) -> None:
        self.task, self._separator = facts["task"], facts["separator"]
        if self.task == "regression":
            self.labels = ["score"]
            say("Task    regression (--task overrides that)")
            return
        self._labels = Labels(facts["counts"], self.known, insist=self.settings.eval_only)
        self.labels = self._labels.names
        if len(self.labels) < 2:
            raise ToolkitError(f"A classifier needs two labels or more, and the data has {self._labels or 'none'}.")
        apart = f", separated by {self._separator!r}" if self._separator else ""
        say(f"Task    {self.task.replace('_', '-')}, with {len(self.labels):,} labels{apart}: {self._labels}")

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        label = self._label(row)
        texts = {part: row.text(part) for part in ("text", "text_pair") if part in row.columns}
        options = {"split_special_tokens": True, "return_attention_mask": False, "verbose": False}
        if not any(text.strip() for text in texts.values()):
            tell("records dropped because they have no text")
            return
        inputs = self.tokenizer(*texts.values(), **options)
        if len(inputs["input_ids"]) > self.max_length:
            tell(self.cut_event)
            inputs = self.tokenizer(*texts.values(), truncation=True, max_length=self.max_length, **options)
        classes = [] if self.task == "regression" else label if isinstance(label, list) else [label]
        yield Encoded({**inputs, **texts, "label": label}, list(texts.values()), list(map(str, classes)))

    def _label(self, row: Row) -> Any:
        value = _cell(row)
        if self.task == "multi_label":
            names = value if isinstance(value, list) else _split(value, self._separator)
            return sorted({self._labels.number(name, row) for name in names})
        if isinstance(value, list):
            raise row.error("the label is a list, but the task takes one. Mend it, or give --task multi_label.")
        if self.task == "single_label":
            return self._labels.number(value, row)
        if (number := as_number(value)) is None or not math.isfinite(number):
            problem = f"{value!r} is not a number" if value else "is missing"
            raise row.error(f"the label {problem}. Mend it or, if the labels are classes, give --task single_label.")
        return number

    def show(self, example: Mapping[str, Any]) -> str:
        ids = example["label"] if self.task == "multi_label" else [example["label"]]
        label = example["label"] if self.task == "regression" else ", ".join(self.labels[number] for number in ids)
        return f"{decode(self.tokenizer, example['input_ids'])} ⟦{label}⟧"


def _cell(row: Row) -> str | list[str]:
    """The row's label as text, or the names in its list."""
    if "label" not in row.columns:
        return [part.removeprefix("label ") for part in row.columns if part.startswith("label ") and _is_set(row, part)]
    value = as_structure(row.get("label"))
    if value is None:
        raise row.error("the label is missing. Fill it in, or remove the row.")
    if not isinstance(value, list | tuple):
        return label_text(row.text("label"))
    names = [label_text(item) for item in value]
    if len(names) > 2 and {*names} <= {"0", "1"}:  # one flag for each label
        return [str(number) for number, flag in enumerate(names) if flag == "1"]
    return names


def _is_set(row: Row, part: str) -> bool:
    flag = label_text(row.get(part)).lower()
    if flag not in ("0", "1", "false", "true", "no", "yes"):
        raise row.error(f"{row.columns[part]!r} must be 0 or 1, not {flag!r}. Mend it.")
    return flag in ("1", "true", "yes")


def _split(cell: str, separator: str | None) -> list[str]:
    return [name for piece in (cell.split(separator) if separator else [cell]) if (name := label_text(piece))]


def _separator(cells: Iterable[str], *, insist: bool) -> str | None:
    """A mark between labels, not inside them: the pieces that it leaves turn up in more than one kind of cell."""
    for mark in "|;,":
        pieces = Counter(piece for cell in cells for piece in {*_split(cell.casefold(), mark)})
        joined = {piece for cell in cells if mark in cell for piece in _split(cell.casefold(), mark)}
        if joined and (insist or sum(pieces[piece] > 1 for piece in joined) > len(joined) / 2):
            return mark
    return None
