"""A tagger's scores, as an `evaluate` module."""

from typing import Any

from datasets import List, Value

from toolkit.tasks.metric import OfflineMetric
from toolkit.tasks.tagging.spans import as_iobes, scheme_of


class Spans(OfflineMetric):
    """Precision, recall and F1 of whole spans, as CoNLL's scorer counts them, also by type; and accuracy per word."""

    kind = List(Value("string"))

    def _compute(self, predictions: Any, references: Any) -> dict[str, Any]:
        from seqeval import metrics

        sides = predictions, references
        scheme = scheme_of(tag for side in sides for tags in side for tag in tags)
        predicted, true = ([[as_iobes(tag, scheme) for tag in tags] for tags in side] for side in sides)
        scores = {"precision": 0.0, "recall": 0.0, "f1": 0.0}
        by_type = {}
        if any(tag != "O" for tags in predicted + true for tag in tags):
            for name, row in metrics.classification_report(true, predicted, output_dict=True, zero_division=0).items():
                by_type[name] = dict(zip(scores, map(float, row.values()), strict=False)) | {
                    "support": int(row["support"])
                }
            scores = {name: by_type["micro avg"][name] for name in scores}
        per_class = {name: row for name, row in by_type.items() if not name.endswith(" avg")}
        return scores | {
            "accuracy": metrics.accuracy_score(list(references), list(predictions)),
            "per_class": per_class,
        }
