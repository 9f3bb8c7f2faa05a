"""`evaluate` modules that need no network. Each leaves the arithmetic to the usual library for its job."""

import math
import re
import warnings
from typing import Any, ClassVar

import datasets
import evaluate
import numpy as np
import regex
from datasets import List, Value


class _Metric(evaluate.Metric):
    kind: ClassVar[Any]  # of one prediction, and of one reference

    def _info(self) -> Any:
        features = datasets.Features({"predictions": self.kind, "references": self.kind})
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)


class SingleLabel(_Metric):
    """Accuracy, Matthews correlation, and F1 averaged over the classes that are present or predicted."""

    kind = Value("int64")

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        from sklearn import metrics

        with warnings.catch_warnings(action="ignore"):  # about sets with one class, or with many
            return {
                "accuracy": metrics.accuracy_score(references, predictions),
                "macro_f1": metrics.f1_score(references, predictions, average="macro", zero_division=0),
                "mcc": metrics.matthews_corrcoef(references, predictions),
            }


class MultiLabel(_Metric):
    """Of rows of 0 and 1: the share that are wholly right, F1 over the labels in play, and MCC over all cells."""

    kind = List(Value("int64"))

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        from sklearn import metrics

        said, true = np.array(predictions), np.array(references)
        in_play = np.flatnonzero((said | true).any(0)).tolist() or None
        with warnings.catch_warnings(action="ignore"):
            return {
                "accuracy": metrics.accuracy_score(true, said),
                "macro_f1": metrics.f1_score(true, said, labels=in_play, average="macro", zero_division=0),
                "micro_f1": metrics.f1_score(true, said, average="micro", zero_division=0),
                "mcc": metrics.matthews_corrcoef(true.ravel(), said.ravel()),
            }


class Correlation(_Metric):
    """Pearson's and Spearman's, which are NaN where either side is constant."""

    kind = Value("float64")

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        from scipy import stats

        if len({*predictions}) < 2 or len({*references}) < 2:
            return {"pearson": math.nan, "spearman": math.nan}
        return {
            "pearson": stats.pearsonr(predictions, references).statistic,
            "spearman": stats.spearmanr(predictions, references).statistic,
        }


class Spans(_Metric):
    """Precision, recall and F1 of whole spans, as CoNLL's scorer counts them, also by type; and accuracy per word."""

    kind = List(Value("string"))

    def _compute(self, predictions: Any, references: Any) -> dict[str, Any]:
        from seqeval import metrics

        said, true = ([[_as_iobes(tag) for tag in tags] for tags in side] for side in (predictions, references))
        scores = {"precision": 0.0, "recall": 0.0, "f1": 0.0}
        by_type = {}
        if any(tag != "O" for tags in said + true for tag in tags):
            for name, row in metrics.classification_report(true, said, output_dict=True, zero_division=0).items():
                by_type[name] = dict(zip(scores, map(float, row.values()), strict=False)) | {
                    "support": int(row["support"])
                }
            scores = {name: by_type["micro avg"][name] for name in scores}
        per_class = {name: row for name, row in by_type.items() if not name.endswith(" avg")}
        return scores | {
            "accuracy": metrics.accuracy_score(list(references), list(predictions)),
            "per_class": per_class,
        }


def _as_iobes(tag: str) -> str:
    """BILOU's letters become IOBES's. A tag with no prefix, as in IO tagging, continues its neighbour's span."""
    if tag.upper() == "O":
        return "O"
    if prefixed := re.fullmatch(r"([BIESLUM])[-_](.+)", tag, re.IGNORECASE):
        return prefixed[1].upper().translate(str.maketrans("LUM", "ESI")) + "-" + prefixed[2]
    return tag.upper() + "-span" if tag.upper() in ("B", "I") else f"I-{tag}"


class Overlap(_Metric):
    """SacreBLEU's BLEU and chrF with their defaults, and the mean F-measure of ROUGE. All run from 0 to 100."""

    kind = Value("string")

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        import sacrebleu
        from rouge_score.rouge_scorer import RougeScorer

        said, true = list(predictions), list(references)
        scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=_Words())
        rows = [scorer.score(reference, prediction) for reference, prediction in zip(true, said, strict=True)]
        return {
            "bleu": sacrebleu.corpus_bleu(said, [true], force=True).score,
            "chrf": sacrebleu.corpus_chrf(said, [true]).score,
        } | {name: 100 * sum(row[name].fmeasure for row in rows) / len(rows) for name in rows[0]}


class _Words:
    """ROUGE's own tokenizer drops all but ASCII. This agrees with it there, and keeps other scripts."""

    def tokenize(self, text: str) -> list[str]:
        return regex.findall(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[[\p{L}\p{M}\p{N}]--\p{Han}]+", text.lower(), regex.V1)
