"""Classification: one label, several labels or a number for each text or pair of texts. Images build on this."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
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
from toolkit.data.columns import Columns, Row, match
from toolkit.data.examples import Encoded, Encoder, Tell, decode
from toolkit.data.order import evenly_spaced
from toolkit.data.padding import pad, padded_inputs
from toolkit.loss import Loss, Scores
from toolkit.models import heads
from toolkit.settings.tasks import ClassifySettings, ClassSettings, Task
from toolkit.tasks.built_in import BuiltInObjective, Formula, tokenize_within
from toolkit.tasks.labels import MISSING, LabelColumn, LabelFormat, Labels, label_cell, label_key, require_trained
from toolkit.tasks.scorer import Scorer

LABEL_NAMES = "label labels", "category class intent sentiment target topic emotion tags categories", "score rating"
TEXT_NAMES = "text", "sentence content body review comment comment_text message tweet utterance query document input"
PAIRS = [(f"{stem}1", f"{stem}2") for stem in ("sentence", "sentence_", "text", "text_", "question")]
PAIRS += [(f"{stem}_a", f"{stem}_b") for stem in ("sentence", "text")]
PAIRS += [("text", "text_pair"), ("premise", "hypothesis"), ("question", "sentence"), ("question", "passage")]
RERANKING_PAIRS = [("query", "passage"), ("query", "document")]


class LabelEncoder(Encoder):
    """Gives each example a `label`: an id, a list of ids or a number. A subclass reads the text or image.

    With class weights, an example also has `weights`, one for each of its ids. `known` holds the labels of the model's
    head. After `load_examples`, `task` says which kind of label the data has, and `labels` names the head's outputs.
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

    def survey(self, rows: Iterable[Row]) -> dict[str, Any]:
        settings = self.settings
        rows = iter(rows)
        first = next(rows)
        cells = (label_cell(row) for row in chain([first], rows) if not self.is_excluded(row))
        by_column = [part.removeprefix("label ") for part in first.columns if part.startswith("label ")]
        declared = settings.label_names or by_column or first.classes.get("label", [])
        known = self.known or []
        numbered = declared or (known if settings.eval_only and len(known) > 1 else [])
        names = [*declared, *known, *map(str, range(len(numbered)))]
        column = LabelColumn(first.columns.get("label", ""), cells, names, settings)
        found = column.detect(settings.task or ("multi_label" if by_column else None), one_output=len(known) == 1)
        return {"format": vars(found), "declared": declared, "parts": list(first.columns), "rows": column.cells.total()}

    def adopt(self, facts: dict[str, Any]) -> None:
        settings = self.settings
        self._format = LabelFormat(**facts["format"])
        self.task = self._format.task
        self.labels = ["score"]
        if settings.eval_only and self.known and (len(self.known) == 1) != (self.task in ("regression", "binary")):
            raise ToolkitError(f"The model's head has {len(self.known)} outputs, so it cannot do --task {self.task}.")
        if self.task == "regression":
            if settings.class_weights or settings.label_names:
                raise ToolkitError("A regression takes no --class-weights or --label-names. See --task.")
            say("Task    regression (--task overrides that)")
            return
        if self.task == "binary":
            self._classes = Labels(self._format.counts, None, facts["declared"] or ["0", "1"], settings)
        else:
            self._classes = Labels(self._format.counts, self.known, facts["declared"], settings)
            self.labels = self._classes.names
        count = len(self._classes.names)
        if count < 2 or (count > 2 and self.task == "binary"):
            raise ToolkitError(f"A classifier needs two labels or more (two if binary), and has {self._classes}.")
        separated = f", separated by {self._format.separator!r}" if self._format.separator else ""
        say(f"Task    {self.task} (--task overrides that), with {count:,} labels{separated}: {self._classes.first()}")
        rows = facts["rows"] if self.task == "multi_label" else None
        self._weights = self._classes.weights(settings.class_weights, rows)

    def is_excluded(self, row: Row) -> bool:
        dropped = self.settings.drop_labels
        if not dropped or "label" not in row.columns:
            return False
        return label_key(row.get("label")) in {"", *map(label_key, dropped)}

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        if self.is_excluded(row):
            tell("records dropped by --drop-labels")
            return
        label = self._label(row, tell)
        entries = {"label": label}
        ids: list[int] = []
        if self.task != "regression":
            ids = label if self.task == "multi_label" else [label]
            if self._weights:
                entries["weights"] = [self._weights[number] for number in ids]
        elif self.settings.standardize:  # The objective has no settings, so it learns this from the examples.
            entries["standardize"] = not self.settings.eval_only
        if found := self.without_label(row, tell):
            yield Encoded(found.example | entries, found.group, list(map(str, ids)))

    def without_label(self, row: Row, tell: Tell) -> Encoded | None:
        """Return the rest of a labelled row's example, or None if the row is dropped."""
        raise NotImplementedError

    def _label(self, row: Row, tell: Tell) -> Any:
        cell = label_cell(row)
        names = self._format.names(cell)
        if self.task == "multi_label":
            if cell == "":
                tell("blank label cells, read as having none of the labels")
            dropped = set(map(label_key, self.settings.drop_labels)).intersection(map(label_key, names))
            if dropped and self.settings.strict_labels:
                raise row.error(f"--drop-labels cannot drop {min(dropped)!r} from among several labels. Fix the row.")
            return sorted({self._classes.id_in(row, name) for name in names})
        if len(names) > 1:
            raise row.error(f"{len(names)} labels, but the task takes one. Fix the row, or give --task multi_label.")
        if not any(names):
            raise row.error(MISSING)
        if self.task != "regression":
            return self._classes.id_in(row, names[0])
        number = self._format.number(cell)
        if number is None or not math.isfinite(number):
            raise row.error(f"the label {names[0]!r} is not a number. See --drop-labels, --decimal-mark and --task.")
        return number

    def prepare_for_inputs(self, rows: Iterable[Row]) -> None:
        self.labels = require_trained(self.known)
        self.task = self.settings.task or ("regression" if len(self.labels) == 1 else "single_label")

    def show_label(self, example: Mapping[str, Any]) -> str:
        if self.task == "regression":
            return f"⟦{example['label']}⟧"
        ids = example["label"] if self.task == "multi_label" else [example["label"]]
        return f"⟦{', '.join(self._classes.names[number] for number in ids)}⟧"


class ClassificationEncoder(LabelEncoder):
    """Makes examples that have the tokenizer's inputs, their `text` and any `text_pair`, and a `label`."""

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
        trained_on_pairs = self.tokenizer.init_kwargs.get(MEMO, {}).get("pairs")  # Only an export records this.
        if trained_on_pairs and pair is None:
            raise columns.unclear("the model was trained on pairs, and there is no second text", "--text-pair-column")
        if trained_on_pairs is False and not self.settings.text_pair_column:
            pair = None
        text = text or columns.sole("--text-column", self.settings.text_column, *TEXT_NAMES)
        return {"text": text, "text_pair": pair}

    def _named_texts(self, columns: Columns) -> tuple[str | None, str | None]:
        """Return the columns of the two texts, as far as the flags or the usual names of pairs tell."""
        text = columns.find("--text-column", self.settings.text_column)
        pair = columns.find("--text-pair-column", self.settings.text_pair_column)
        pairs = PAIRS + RERANKING_PAIRS if self.settings.detects_rerankers else PAIRS
        usual = columns.named_pair(pairs) if pair is None else None
        return usual if usual and text in (None, usual[0]) else (text, pair)

    def adopt(self, facts: dict[str, Any]) -> None:
        super().adopt(facts)
        self._has_pairs = "text_pair" in facts["parts"]
        self.tokenizer.init_kwargs.get(MEMO, {})["pairs"] = self._has_pairs

    def without_label(self, row: Row, tell: Tell) -> Encoded | None:
        texts = _texts(row)
        if ("text_pair" in texts) != self._has_pairs:
            raise row.error("some of the data has pairs of texts, and some single ones. Give all of it one form.")
        inputs = self.encode_input(row, tell)
        return Encoded(inputs | texts, list(texts.values())) if inputs else None

    def encode_input(self, row: Row, tell: Tell) -> dict[str, Any] | None:
        texts = _texts(row)
        if not any(text.strip() for text in texts.values()):
            tell("records dropped because they have no text")
            return None
        options = {"split_special_tokens": True, "return_attention_mask": False}
        inputs, is_cut = tokenize_within(self.tokenizer, self.max_length, texts, **options)
        if is_cut:
            tell(self.cut_event)
        return dict(inputs)

    def show(self, example: Mapping[str, Any]) -> str:
        return f"{decode(self.tokenizer, example['input_ids'])} {self.show_label(example)}"


def _texts(row: Row) -> dict[str, str]:
    return {part: row.text(part) for part in ("text", "text_pair") if part in row.columns}


def default_loss(logits: Tensor, labels: Tensor, weights: Tensor, task: str) -> Tensor | Loss:
    """Return each example's loss. `recipes/classify.py` shows the same function, with the shapes."""
    if task == "regression":
        return (logits[:, 0] - labels).square()
    if task == "multi_label":
        return F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="none").mean(1)
    return Loss(weights * F.cross_entropy(logits, labels, reduction="none"), weights)


class Classification(BuiltInObjective):
    """Trains a classifier with `loss(logits, labels, weights, task)`, and scores and predicts with it.

    An example has `input_ids`, any `token_type_ids`, and a `label`: an id, a list of ids or a number. It may have
    `weights`, one for each of its ids, which count only in training. If the examples have `standardize`, the training
    loss gets standardised numbers, while the model's output and all scores stay in the labels' own units.
    `metrics` are further scores, which get ids, rows of 0 and 1, or numbers.
    """

    def __init__(
        self,
        tokenizer: Any,
        labels: Sequence[str],
        task: Task,
        metrics: Sequence[str] = (),
        *,
        loss: Formula = default_loss,
    ) -> None:
        self.pad_id = getattr(tokenizer, "pad_token_id", 0)
        self._is_binary = task == "binary"
        self.labels = ["0", "1"] if self._is_binary else list(labels)
        self.task: Task = "single_label" if self._is_binary else task
        self.scorer = Scorer(correlations if task == "regression" else class_scores, metrics)
        self._formula = loss
        self._padding_side = "right"
        self._label_scale = heads.UNSCALED

    def check(self, model: nn.Module, data: Any) -> None:
        self._padding_side = heads.padding_side(model)
        if self.pads and self._padding_side == "right":
            self._paths_to_try(model).try_unpadding()
        sample = [data[place] for place in evenly_spaced(len(data), 32)]
        self.scorer.rehearse([self._target(example) for example in sample])
        if sample[0].get("standardize"):
            labels = [data[place]["label"] for place in evenly_spaced(len(data), 10_000)]
            self._label_scale = heads.standardize(model, labels, sample, self._first_output)
        elif "standardize" in sample[0]:  # The model is only scored.
            heads.scaled_layer(model)

    def _first_output(self, model: Any, example: Any) -> float:
        batch = batch_to_device(self.collate_inputs([example]), next(model.parameters()).device)
        with evaluation_mode(model), torch.no_grad():
            return in_pass(model, lambda: self.model_output(model, batch)).logits[0, 0].item()

    def collate(self, examples: list[Any]) -> dict[str, Tensor]:
        batch = self.collate_inputs(examples)
        dtype = torch.long if self.task == "single_label" else torch.float32
        batch["targets"] = torch.tensor([self._target(example) for example in examples], dtype=dtype)
        if "weights" in examples[0]:
            batch["weights"] = torch.tensor([self._weights(example) for example in examples])
        return batch

    def collate_inputs(self, examples: list[Any]) -> dict[str, Tensor]:
        batch = padded_inputs([example["input_ids"] for example in examples], self.pad_id, self._padding_side)
        if "token_type_ids" in examples[0]:
            batch["token_type_ids"] = pad((example["token_type_ids"] for example in examples), 0, self._padding_side)
        return batch

    def _target(self, example: Any) -> Any:
        label = example["label"]
        return [int(number in label) for number in range(len(self.labels))] if self.task == "multi_label" else label

    def _weights(self, example: Any) -> Any:
        if self.task == "single_label":
            return example["weights"][0]
        by_id = dict(zip(example["label"], example["weights"], strict=True))
        return [by_id.get(number, 1.0) for number in range(len(self.labels))]

    def _inputs(self, batch: Any) -> dict[str, Any]:
        return {name: value for name, value in batch.items() if name not in ("targets", "weights")}

    def _logits(self, output: Any) -> Tensor:
        """Return [batch, labels]. A binary head's output x becomes (0, x), whose softmax is the sigmoid of x."""
        return F.pad(output.logits.float(), (1, 0)) if self._is_binary else output.logits.float()

    def loss_from_output(self, model: Any, batch: Mapping[str, Tensor], output: Any) -> Loss:
        logits = self._logits(output)
        targets = batch["targets"]
        predictions = {"logits": logits, "targets": targets}
        is_weighted = model.training and "weights" in batch
        weights = batch["weights"] if is_weighted else torch.ones_like(targets, dtype=torch.float32)
        if model.training and self.task == "regression":
            mean, std = self._label_scale
            logits = (logits - mean) / std
            targets = (targets - mean) / std
        loss = self._formula(logits, targets, weights, self.task)
        return (loss if isinstance(loss, Loss) else Loss(loss))._replace(predictions=predictions)

    def metrics(self, scores: Scores) -> dict[str, float]:
        return self.scorer(*self._predicted_and_true(scores.predictions))

    def details(self, predictions: Any) -> dict[str, Any]:
        if self.task == "regression":
            return {}
        from sklearn.metrics import precision_recall_fscore_support

        predicted, true = self._predicted_and_true(predictions)
        with warnings.catch_warnings(action="ignore"):  # sklearn warns about sets with many classes.
            columns = precision_recall_fscore_support(true, predicted, labels=range(len(self.labels)), zero_division=0)
        rows = zip(self.labels, *(column.tolist() for column in columns), strict=True)
        scores = {name: {"precision": p, "recall": r, "f1": f, "support": int(n)} for name, p, r, f, n in rows}
        return {"per_class": scores}

    def _predicted_and_true(self, predictions: Mapping[str, list[Tensor]]) -> tuple[list[Any], list[Any]]:
        logits = torch.stack(predictions["logits"])
        targets = torch.stack(predictions["targets"])
        if self.task == "regression":
            return logits[:, 0].tolist(), targets.tolist()
        predicted = logits > 0 if self.task == "multi_label" else logits.argmax(1)
        return predicted.long().tolist(), targets.long().tolist()

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        line = {name: example[name] for name in ("text", "text_pair", "image") if name in example}
        label = example["label"]
        predicted = self._prediction(prediction["logits"])
        if self.task == "single_label":
            label = self.labels[label]
            predicted["probability"] = max(predicted.pop("probabilities").values())
        elif self.task == "multi_label":
            label = [self.labels[number] for number in label]
        return line | {"label": label} | predicted

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        self._padding_side = heads.padding_side(model)
        if self.task == "regression":
            heads.scaled_layer(model)
        batch = batch_to_device(self.collate_inputs(examples), model.device)
        return [self._prediction(logits) for logits in self._logits(self.model_output(model, batch)).cpu()]

    def _prediction(self, logits: Tensor) -> dict[str, Any]:
        if self.task == "regression":
            return {"prediction": logits.item()}
        if self.task == "single_label":
            probabilities = dict(zip(self.labels, logits.softmax(0).tolist(), strict=True))
            score = {"score": probabilities["1"]} if self._is_binary else {}
            return {"prediction": self.labels[logits.argmax()], "probabilities": probabilities} | score
        chosen = [name for name, logit in zip(self.labels, logits.tolist(), strict=True) if logit > 0]
        return {"prediction": chosen, "probabilities": dict(zip(self.labels, logits.sigmoid().tolist(), strict=True))}

    def exporting(self, model: Any) -> AbstractContextManager[None]:
        return heads.as_exported(model, "binary" if self._is_binary else self.task)


def class_scores(predictions: Any, references: Any) -> dict[str, float]:
    """Score ids, or rows of 0 and 1. Macro F1 averages the labels that are present or predicted."""
    from sklearn import metrics

    predicted, true = np.array(predictions), np.array(references)
    is_multi_label = true.ndim == 2
    used = np.flatnonzero((predicted | true).any(0)).tolist() if is_multi_label else []
    with warnings.catch_warnings(action="ignore"):  # sklearn warns about sets with one class, or with many.
        scores = {"accuracy": metrics.accuracy_score(true, predicted)}
        scores["macro_f1"] = metrics.f1_score(true, predicted, labels=used or None, average="macro", zero_division=0)
        if is_multi_label:
            scores["micro_f1"] = metrics.f1_score(true, predicted, average="micro", zero_division=0)
        return scores | {"mcc": metrics.matthews_corrcoef(true.ravel(), predicted.ravel())}


def correlations(predictions: Any, references: Any) -> dict[str, float]:
    """Return Pearson's and Spearman's coefficients, which are NaN if either side is constant."""
    from scipy import stats

    varies = len(set(predictions)) > 1 and len(set(references)) > 1
    tests = {"pearson": stats.pearsonr, "spearman": stats.spearmanr}
    return {name: test(predictions, references).statistic if varies else math.nan for name, test in tests.items()}
