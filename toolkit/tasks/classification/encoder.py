"""Examples with a label, several labels or a number: for any kind of input, and for texts."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.checkpoint.saved_settings import MEMO
from toolkit.data.columns import Columns, Row, as_structure, match
from toolkit.data.encoder import Encoded, Encoder, Tell, decode
from toolkit.data.long_texts import enough_of
from toolkit.settings.finetuning import Task
from toolkit.tasks.classification.label_column import FLAGS, MOST_LABELS, Cell, LabelColumn, Reading
from toolkit.tasks.classification.settings import ClassifySettings, ClassSettings
from toolkit.tasks.labels import Labels, label_key, label_text, require_trained

MISSING = "the label is missing. Fill it in, or leave such rows out with --drop-labels ''."
LABEL_NAMES = "label labels", "category class intent sentiment target topic emotion tags categories", "score rating"
TEXT_NAMES = "text", "sentence content body review comment comment_text message tweet utterance query document input"
PAIRS = [(f"{stem}1", f"{stem}2") for stem in ("sentence", "sentence_", "text", "text_", "question")]
PAIRS += [(f"{stem}_a", f"{stem}_b") for stem in ("sentence", "text")]
PAIRS += [("text", "text_pair"), ("premise", "hypothesis"), ("question", "sentence"), ("question", "passage")]


class ClassEncoder(Encoder):
    """Examples have a `label`: an id, a list of ids or a number. With class weights, `weights` has one for each id.

    After `load_examples`, `task` says which, and `labels` names the head's outputs. `known` are the model's own names.
    """

    settings: ClassSettings
    task: Task
    known: Sequence[str] | None

    def flag_columns(self, columns: Columns) -> dict[str, str | None]:
        """Return the columns of 0 and 1, if `--label-column` names one for each label."""
        given = self.settings.label_column
        if not given or "," not in given or match(given, columns.first.values) is not None:
            return {}
        return {f"label {name.strip()}": columns.find("--label-column", name) for name in given.split(",")}

    def prepare_for_inputs(self, rows: Iterable[Row]) -> None:
        self.labels = require_trained(self.known)
        self.task = self.settings.task or ("regression" if len(self.labels) == 1 else "single_label")

    def survey(self, rows: Iterable[Row]) -> dict[str, Any]:
        rows = iter(rows)
        first = next(rows)
        settings = self.settings
        cells: Counter[Cell] = Counter()
        for row in chain([first], rows):
            if not self.is_excluded(row):
                cells[_cell(row)] += 1
            if len(cells) > MOST_LABELS:
                break
        flagged = [part.removeprefix("label ") for part in first.columns if part.startswith("label ")]
        declared = settings.label_names or flagged or first.classes.get("label", [])
        known = self.known or []
        ids = map(str, range(len(declared or (known if settings.eval_only and len(known) > 1 else []))))
        column = LabelColumn(
            first.columns.get("label", ""), cells, settings, {*map(label_key, [*declared, *known, *ids])}
        )
        reading = column.read(settings.task or ("multi_label" if flagged else None), one_output=len(known) == 1)
        return {"reading": vars(reading), "declared": declared, "parts": list(first.columns), "rows": cells.total()}

    def adopt(self, facts: dict[str, Any]) -> None:
        settings = self.settings
        self._reading = reading = Reading(**facts["reading"])
        self._weights: list[float] | None = None
        self.task = reading.task
        self.labels = ["score"]
        if settings.eval_only and self.known and (len(self.known) == 1) != (self.task in ("regression", "binary")):
            raise ToolkitError(f"The model's head has {len(self.known)} outputs, so it cannot do --task {self.task}.")
        if self.task == "regression":
            if settings.class_weights:
                raise ToolkitError("The labels are read as numbers, which have no --class-weights. See --task.")
            say("Task    regression (--task overrides that)")
            return
        if self.task == "binary":
            self._labels = Labels(reading.counts, None, facts["declared"] or ["0", "1"], settings)
        else:
            self._labels = Labels(reading.counts, self.known, facts["declared"], settings)
            self.labels = self._labels.names
        count = len(self._labels.names)
        if count < 2 or (count > 2 and self.task == "binary"):
            raise ToolkitError(f"A classifier needs two labels or more (two if binary), and has {self._labels}.")
        apart = f", separated by {reading.separator!r}" if reading.separator else ""
        say(f"Task    {self.task} (--task overrides that), with {count:,} labels{apart}: {self._labels}")
        rows = facts["rows"] if self.task == "multi_label" else None
        self._weights = self._labels.weights(settings.class_weights, rows)

    def encode_label(self, row: Row, tell: Tell) -> tuple[dict[str, Any], list[str]] | None:
        """Return the example's entries and its classes, or None for a row that is to be left out."""
        if self.is_excluded(row):
            tell("records dropped by --drop-labels")
            return None
        label = self._label(row)
        if self.task == "regression":
            scaling = {"standardize": not self.settings.eval_only} if self.settings.standardize else {}
            return {"label": label} | scaling, []
        if label == [] and _cell(row) == "":
            tell("blank label cells, read as having none of the labels")
        classes = label if isinstance(label, list) else [label]
        weights = {"weights": [self._weights[number] for number in classes]} if self._weights else {}
        return {"label": label} | weights, list(map(str, classes))

    def is_excluded(self, row: Row) -> bool:
        dropped = self.settings.drop_labels
        if not dropped or "label" not in row.columns:
            return False
        return label_key(row.get("label")) in {"", *map(label_key, dropped)}

    def _label(self, row: Row) -> Any:
        cell = _cell(row)
        names = self._reading.names(cell)
        if self.task == "multi_label":
            return sorted({self._labels.number(name, row) for name in names})
        if len(names) > 1:
            raise row.error(f"{len(names)} labels, but the task takes one. Fix the row, or give --task multi_label.")
        if not any(names):
            raise row.error(MISSING)
        if self.task != "regression":
            return self._labels.number(names[0], row)
        number = self._reading.number(cell)
        if number is None or not math.isfinite(number):
            raise row.error(f"the label {names[0]!r} is not a number. See --drop-labels, --decimal-mark and --task.")
        return number

    def show_label(self, example: Mapping[str, Any]) -> str:
        ids = example["label"] if self.task == "multi_label" else [example["label"]]
        return f"⟦{ids[0] if self.task == 'regression' else ', '.join(self._labels.names[n] for n in ids)}⟧"


class ClassificationEncoder(ClassEncoder):
    """Examples also have the tokenizer's inputs, and their `text` and any `text_pair`."""

    settings: ClassifySettings

    def __init__(self, tokenizer: Any, settings: ClassifySettings, known: Sequence[str] | None = None) -> None:
        super().__init__(tokenizer, settings)
        self.known = known

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        text, pair = self._named_texts(columns)
        flags = self.flag_columns(columns)
        if flags:
            text = text or columns.require("--text-column", None, *TEXT_NAMES, beside=[pair, *flags.values()])
            return {"text": text, "text_pair": pair} | flags
        label = columns.find("--label-column", self.settings.label_column, *LABEL_NAMES, taken=[text, pair])
        text = text or columns.require("--text-column", None, *TEXT_NAMES, beside=[label, pair])
        label = label or columns.require("--label-column", None, beside=[text, pair])
        return {"text": text, "text_pair": pair, "label": label}

    def detect_input(self, columns: Columns) -> Mapping[str, str | None]:
        text, pair = self._named_texts(columns) if len(columns.others([])) > 1 else (None, None)
        pairs = self.tokenizer.init_kwargs.get(MEMO, {}).get("pairs")
        if pairs and pair is None:
            raise columns.unclear("the model was trained on pairs, and there is no second text", "--text-pair-column")
        if pairs is False and not self.settings.text_pair_column:
            pair = None
        return {
            "text": text or columns.sole("--text-column", self.settings.text_column, *TEXT_NAMES),
            "text_pair": pair,
        }

    def _named_texts(self, columns: Columns) -> tuple[str | None, str | None]:
        settings = self.settings
        text = columns.find("--text-column", settings.text_column) if settings.text_column else None
        pair = columns.find("--text-pair-column", settings.text_pair_column)
        usual = columns.named_pair(PAIRS) if pair is None else None
        return usual if usual and text in (None, usual[0]) else (text, pair)

    def adopt(self, facts: dict[str, Any]) -> None:
        super().adopt(facts)
        self._pairs = "text_pair" in facts["parts"]
        self.tokenizer.init_kwargs.get(MEMO, {})["pairs"] = self._pairs

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        labelled = self.encode_label(row, tell)
        if labelled and ("text_pair" in row.columns) != self._pairs:
            raise row.error("some of the data has pairs of texts, and some single ones. Give all of it one form.")
        inputs = self.encode_input(row, tell) if labelled else None
        if labelled and inputs:
            label, classes = labelled
            yield Encoded(inputs | _texts(row) | label, list(_texts(row).values()), classes)

    def encode_input(self, row: Row, tell: Tell) -> dict[str, Any] | None:
        texts = _texts(row).values()
        if not any(text.strip() for text in texts):
            tell("records dropped because they have no text")
            return None
        options = {"split_special_tokens": True, "return_attention_mask": False, "verbose": False}
        kept = [enough_of(text, self.tokenizer, self.max_length) for text in texts]
        inputs = self.tokenizer(*kept, **options)
        if len(inputs["input_ids"]) > self.max_length:
            tell(self.cut_event)
            inputs = self.tokenizer(*kept, truncation=True, max_length=self.max_length, **options)
        return dict(inputs)

    def show(self, example: Mapping[str, Any]) -> str:
        return f"{decode(self.tokenizer, example['input_ids'])} {self.show_label(example)}"


def _texts(row: Row) -> dict[str, str]:
    return {part: row.text(part) for part in ("text", "text_pair") if part in row.columns}


def _cell(row: Row) -> Cell:
    """Return the row's label as the data has it: a text, a number, or the names in its list."""
    if "label" not in row.columns:
        parts = (part for part in row.columns if part.startswith("label ") and _is_set(row, part))
        return tuple(part.removeprefix("label ") for part in parts)
    value = as_structure(row.get("label"))
    if value is None:
        raise row.error(MISSING)
    is_list = isinstance(value, list | tuple | set)
    if any(isinstance(as_structure(item), Mapping | list | tuple | set) for item in (value if is_list else [value])):
        raise row.error(f"the label is {str(value)[:60]}. Save the label alone, or a flat list of labels.")
    if is_list:
        return tuple(map(label_text, sorted(value, key=str) if isinstance(value, set) else value))
    return value if isinstance(value, float) and math.isfinite(value) else str(value).strip()


def _is_set(row: Row, part: str) -> bool:
    flag = label_key(row.get(part))
    if flag not in FLAGS:
        raise row.error(f"{row.columns[part]!r} must be 0 or 1, not {flag!r}. Fix the row.")
    return FLAGS[flag] == "1"
