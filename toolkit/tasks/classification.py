"""One label, several labels or a number for each text: the examples, and their loss and scores."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.base.tensors import batch_to_device
from toolkit.base.wrappers import evaluation_mode, in_pass
from toolkit.checkpoint.saved_settings import MEMO
from toolkit.data.columns import Columns, Row, as_structure, match
from toolkit.data.examples import Encoded, Encoder, Tell, decode
from toolkit.data.order import spread
from toolkit.data.padding import pad, padded_inputs
from toolkit.loss import Loss, Scores
from toolkit.models import heads
from toolkit.models.trial import in_fp32, trial
from toolkit.settings.finetuning import Task
from toolkit.settings.tasks import ClassifySettings, ClassSettings
from toolkit.tasks.built_in import BuiltInObjective, tokenize_within
from toolkit.tasks.labels import (
    FLAGS,
    MOST_LABELS,
    Cell,
    LabelColumn,
    Labels,
    Reading,
    label_key,
    label_text,
    require_trained,
)
from toolkit.tasks.scorer import Scorer

MISSING = "the label is missing. Fill it in, or leave such rows out with --drop-labels ''."
LABEL_NAMES = "label labels", "category class intent sentiment target topic emotion tags categories", "score rating"
TEXT_NAMES = "text", "sentence content body review comment comment_text message tweet utterance query document input"
PAIRS = [(f"{stem}1", f"{stem}2") for stem in ("sentence", "sentence_", "text", "text_", "question")]
PAIRS += [(f"{stem}_a", f"{stem}_b") for stem in ("sentence", "text")]
PAIRS += [("text", "text_pair"), ("premise", "hypothesis"), ("question", "sentence"), ("question", "passage")]
PAIRS += [("query", "passage"), ("query", "document")]


class ClassEncoder(Encoder):
    """Examples have a `label`: an id, a list of ids or a number. With class weights, `weights` has one for each id.

    After `load_examples`, `task` says which, and `labels` names the head's outputs. `known` are the model's own names.
    """

    settings: ClassSettings
    task: Task
    known: Sequence[str] | None

    def label_columns(self, columns: Columns, *inputs: str | None) -> dict[str, str]:
        """Return the column of labels or, if `--label-column` names one for each label, the columns of 0 and 1."""
        given = self.settings.label_column
        if not given or "," not in given or match(given, columns.first.values) is not None:
            return {"label": columns.require("--label-column", given, *LABEL_NAMES, beside=inputs)}
        return {f"label {name.strip()}": columns.require("--label-column", name) for name in given.split(",")}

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
            if settings.class_weights or settings.label_names:
                raise ToolkitError("A regression takes no --class-weights or --label-names. See --task.")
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
        label = columns.find("--label-column", self.settings.label_column, *LABEL_NAMES, taken=[text, pair])
        text = text or columns.require("--text-column", None, *TEXT_NAMES, beside=[label, pair])
        return {"text": text, "text_pair": pair} | self.label_columns(columns, text, pair)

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
        if not any(map(str.strip, _texts(row).values())):
            tell("records dropped because they have no text")
            return None
        options = {"split_special_tokens": True, "return_attention_mask": False}
        inputs, is_cut = tokenize_within(self.tokenizer, self.max_length, _texts(row), **options)
        if is_cut:
            tell(self.cut_event)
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


class Classification(BuiltInObjective):
    """Cross-entropy, binary cross-entropy averaged over the labels, or squared error, as `task` says.

    An example has `input_ids`, any `token_type_ids`, and a `label`: an id, a list of ids or a number. Any
    `weights`, one for each of its ids, count in training. `metrics` get ids, rows of 0 and 1, or numbers.
    If the examples have `standardize`, the training loss is in units of the labels' variance. The model's output and
    all scores stay in the labels' own units.
    """

    pads_left = False  # `check` sets it, for a head that reads the last position
    _knows_padding = False
    _scale = 1.0  # of a regression's labels

    def __init__(self, tokenizer: Any, labels: Sequence[str], task: Task, metrics: Sequence[str] = ()) -> None:
        self.pad_id = getattr(tokenizer, "pad_token_id", 0)
        self._is_binary = task == "binary"
        self.labels = ["0", "1"] if self._is_binary else list(labels)
        self.task = "single_label" if self._is_binary else task
        self.scorer = Scorer(correlations if self.task == "regression" else class_scores, metrics)

    def collate(self, examples: list[Any]) -> dict[str, Tensor]:
        batch = self.collate_inputs(examples)
        if "weights" in examples[0]:
            batch["weights"] = torch.tensor([self._weights(example) for example in examples])
        targets = [self._target(example) for example in examples]
        return batch | {"targets": torch.tensor(targets, dtype=torch.float32 if self.task == "regression" else None)}

    def _target(self, example: Any) -> Any:
        label = example["label"]
        return [int(number in label) for number in range(len(self.labels))] if self.task == "multi_label" else label

    def collate_inputs(self, examples: list[Any]) -> dict[str, Tensor]:
        return self._padded(examples, left=self.pads_left)

    def _weights(self, example: Any) -> Any:
        if self.task == "single_label":
            return example["weights"][0]
        by_id = dict(zip(example["label"], example["weights"], strict=True))
        return [by_id.get(number, 1.0) for number in range(len(self.labels))]

    def _inputs(self, batch: Any) -> dict[str, Any]:
        return {name: value for name, value in batch.items() if name not in ("targets", "weights")}

    def loss_from_output(self, model: Any, batch: Mapping[str, Tensor], output: Any) -> Loss:
        targets = batch["targets"]
        logits = self._logits(output)
        weights = batch.get("weights") if model.training else None
        predictions = {"logits": logits, "targets": targets}
        if self.task == "single_label":
            losses = F.cross_entropy(logits, targets, reduction="none")
            return Loss(losses if weights is None else losses * weights, weights, predictions=predictions)
        if self.task == "multi_label":
            losses = F.binary_cross_entropy_with_logits(logits, targets.float(), weights, reduction="none").mean(1)
        else:
            losses = ((logits[:, 0] - targets) / (self._scale if model.training else 1)).square()
        return Loss(losses, predictions=predictions)

    def _logits(self, output: Any) -> Tensor:
        """Cross-entropy over the logits (0, x) is the binary cross-entropy of x, and their softmax is its sigmoid."""
        return F.pad(output.logits.float(), (1, 0)) if self._is_binary else output.logits.float()

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        if not self._knows_padding and len({*map(self.length, examples)}) > 1:
            self.pads_left = self._needs_left_padding(model, examples)
            self._knows_padding = True
        if self.task == "regression":
            heads.scaled_layer(model)
        batch = batch_to_device(self.collate_inputs(examples), model.device)
        return [self._outcome(logits) for logits in self._logits(self.model_output(model, batch)).cpu()]

    def _outcome(self, logits: Tensor) -> dict[str, Any]:
        if self.task == "regression":
            return {"prediction": logits.item()}
        if self.task == "single_label":
            probabilities = dict(zip(self.labels, logits.softmax(0).tolist(), strict=True))
            score = {"score": probabilities["1"]} if self._is_binary else {}
            return {"prediction": self.labels[logits.argmax()], "probabilities": probabilities} | score
        chosen = [name for name, logit in zip(self.labels, logits.tolist(), strict=True) if logit > 0]
        return {"prediction": chosen, "probabilities": dict(zip(self.labels, logits.sigmoid().tolist(), strict=True))}

    def metrics(self, scores: Scores) -> dict[str, float]:
        return self.scorer(*self._decisions(scores.predictions))

    def details(self, predictions: Any) -> dict[str, Any]:
        if self.task == "regression":
            return {}
        from sklearn.metrics import precision_recall_fscore_support

        predicted, true = self._decisions(predictions)
        with warnings.catch_warnings(action="ignore"):  # about sets with many classes
            columns = precision_recall_fscore_support(true, predicted, labels=range(len(self.labels)), zero_division=0)
        rows = zip(self.labels, *(column.tolist() for column in columns), strict=True)
        scores = {name: {"precision": p, "recall": r, "f1": f, "support": int(n)} for name, p, r, f, n in rows}
        return {"per_class": scores}

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        line = {name: example[name] for name in ("text", "text_pair", "image") if name in example}
        outcome = self._outcome(prediction["logits"])
        label = example["label"]
        if self.task == "single_label":
            highest = max(outcome.pop("probabilities").values())
            return line | {"label": self.labels[label]} | outcome | {"probability": highest}
        return line | {"label": label if self.task == "regression" else [self.labels[n] for n in label]} | outcome

    def check(self, model: nn.Module, data: Any) -> None:
        if self.pads:
            self.pads_left = self._needs_left_padding(model, data)
        if self.pads and not self.pads_left:
            self._paths_to_try(model).try_unpadding()
        sample = [data[place] for place in spread(len(data), 32)]
        self.scorer.rehearse([self._target(example) for example in sample])
        if sample[0].get("standardize"):
            labels = [data[place]["label"] for place in spread(len(data), 10_000)]
            self._scale = heads.standardize(model, labels, sample, self._output_alone)
        elif "standardize" in sample[0]:  # the model is only scored
            heads.scaled_layer(model)

    def _output_alone(self, model: Any, example: Any) -> float:
        batch = batch_to_device(self.collate_inputs([example]), next(model.parameters()).device)
        with evaluation_mode(model), torch.no_grad():
            return in_pass(model, lambda: self.model_output(model, batch)).logits[0, 0].item()

    def exporting(self, model: Any) -> AbstractContextManager[None]:
        return heads.as_exported(model, self.task if not self._is_binary else "binary")

    def _padded(self, examples: list[Any], *, left: bool) -> dict[str, Tensor]:
        side = "left" if left else "right"
        batch = padded_inputs([example["input_ids"] for example in examples], self.pad_id, side)
        if "token_type_ids" in examples[0]:
            batch["token_type_ids"] = pad((example["token_type_ids"] for example in examples), 0, side)
        return batch

    def _needs_left_padding(self, model: nn.Module, data: Any) -> bool:
        """Return whether padding on the right changes a short text's logits much more than padding on the left."""
        sample = sorted((data[place] for place in spread(len(data), 64)), key=self.length)

        def logits(examples: list[Any], left: bool) -> Tensor:
            inputs = batch_to_device(self._padded(examples, left=left), ids.device)
            return in_pass(model, lambda: model(**inputs)).logits[0].float()

        # A model that cannot be called so is a subclass's business.
        with suppress(ToolkitError), trial(model) as (_, ids), in_fp32(model):
            alone = logits(sample[:1], left=False)
            on_right = (logits([sample[0], sample[-1]], left=False) - alone).norm()
            if on_right > 1e-3 * alone.norm():
                return bool((logits([sample[0], sample[-1]], left=True) - alone).norm() < on_right / 10)
        return False

    def _decisions(self, predictions: Mapping[str, list[Tensor]]) -> tuple[list[Any], list[Any]]:
        logits = torch.stack(predictions["logits"])
        targets = torch.stack(predictions["targets"])
        decided = {"single_label": logits.argmax(1), "multi_label": (logits > 0).long(), "regression": logits[:, 0]}
        return decided[self.task].tolist(), targets.tolist()


def class_scores(predictions: Any, references: Any) -> dict[str, float]:
    """Score ids, or rows of 0 and 1. Macro F1 averages the labels that are present or predicted."""
    from sklearn import metrics

    predicted, true = np.array(predictions), np.array(references)
    is_multi = true.ndim == 2
    in_play = np.flatnonzero((predicted | true).any(0)).tolist() if is_multi else []
    f1 = partial(metrics.f1_score, true, predicted, zero_division=0)
    with warnings.catch_warnings(action="ignore"):  # about sets with one class, or with many
        return {
            "accuracy": metrics.accuracy_score(true, predicted),
            "macro_f1": f1(labels=in_play or None, average="macro"),
            **({"micro_f1": f1(average="micro")} if is_multi else {}),
            "mcc": metrics.matthews_corrcoef(true.ravel(), predicted.ravel()),
        }


def correlations(predictions: Any, references: Any) -> dict[str, float]:
    """Return Pearson's and Spearman's coefficients, which are NaN where either side is constant."""
    from scipy import stats

    varies = len({*predictions}) > 1 and len({*references}) > 1
    tests = {"pearson": stats.pearsonr, "spearman": stats.spearmanr}
    return {name: test(predictions, references).statistic if varies else math.nan for name, test in tests.items()}
