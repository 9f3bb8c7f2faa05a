"""The scores of classifiers and taggers, as `evaluate` modules. This module is slow to import."""

import math
import warnings
from typing import Any

import numpy as np
import seqeval.metrics
from datasets import List, Value
from scipy import stats
from sklearn import metrics

from toolkit.tasks.metric import OfflineMetric
from toolkit.tasks.spans import as_iobes, scheme_of


class SingleLabel(OfflineMetric):
    """Accuracy, Matthews correlation, and F1 averaged over the classes that are present or predicted."""

    kind = Value("int64")

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        with warnings.catch_warnings(action="ignore"):  # about sets with one class, or with many
            return {
                "accuracy": metrics.accuracy_score(references, predictions),
                "macro_f1": metrics.f1_score(references, predictions, average="macro", zero_division=0),
                "mcc": metrics.matthews_corrcoef(references, predictions),
            }


class MultiLabel(OfflineMetric):
    """Of rows of 0 and 1: the share that are wholly right, F1 over the labels in play, and MCC over all cells."""

    kind = List(Value("int64"))

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        predicted = np.array(predictions)
        true = np.array(references)
        in_play = np.flatnonzero((predicted | true).any(0)).tolist() or None
        with warnings.catch_warnings(action="ignore"):
            return {
                "accuracy": metrics.accuracy_score(true, predicted),
                "macro_f1": metrics.f1_score(true, predicted, labels=in_play, average="macro", zero_division=0),
                "micro_f1": metrics.f1_score(true, predicted, average="micro", zero_division=0),
                "mcc": metrics.matthews_corrcoef(true.ravel(), predicted.ravel()),
            }


class Correlation(OfflineMetric):
    """Pearson's and Spearman's, which are NaN where either side is constant."""

    kind = Value("float64")

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        if len({*predictions}) < 2 or len({*references}) < 2:
            return {"pearson": math.nan, "spearman": math.nan}
        return {
            "pearson": stats.pearsonr(predictions, references).statistic,
            "spearman": stats.spearmanr(predictions, references).statistic,
        }


class Spans(OfflineMetric):
    """Precision, recall and F1 of whole spans, as CoNLL's scorer counts them, also by type; and accuracy per word."""

    kind = List(Value("string"))

    def _compute(self, predictions: Any, references: Any) -> dict[str, Any]:
        sides = predictions, references
        scheme = scheme_of(tag for side in sides for tags in side for tag in tags)
        predicted, true = ([[as_iobes(tag, scheme) for tag in tags] for tags in side] for side in sides)
        report = {"micro avg": {"precision": 0, "recall": 0, "f1-score": 0}}
        if any(tag != "O" for tags in predicted + true for tag in tags):
            report = seqeval.metrics.classification_report(true, predicted, output_dict=True, zero_division=0)
        rows = {name: {key.removesuffix("-score"): float(n) for key, n in row.items()} for name, row in report.items()}
        per_class = {name: row | {"support": int(row["support"])} for name, row in rows.items() if name[-4:] != " avg"}
        scores = {name: rows["micro avg"][name] for name in ("precision", "recall", "f1")}
        accuracy = seqeval.metrics.accuracy_score(list(references), list(predictions))
        return scores | {"accuracy": accuracy, "per_class": per_class}
