"""The base of the built-in `evaluate` modules, and the scores of generated text. This module is slow to import."""

from typing import Any, ClassVar

import datasets
import evaluate
import regex
from datasets import Value


class OfflineMetric(evaluate.Metric):
    kind: ClassVar[Any]  # of one prediction, and of one reference

    def _info(self) -> Any:
        features = datasets.Features({"predictions": self.kind, "references": self.kind})
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)


class Overlap(OfflineMetric):
    """SacreBLEU's BLEU and chrF with their defaults, and the mean F-measure of ROUGE. All run from 0 to 100."""

    kind = Value("string")

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        import sacrebleu
        from rouge_score.rouge_scorer import RougeScorer

        predicted = list(predictions)
        true = list(references)
        scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=_Words())
        rows = [scorer.score(reference, prediction) for reference, prediction in zip(true, predicted, strict=True)]
        return {
            "bleu": sacrebleu.corpus_bleu(predicted, [true], force=True).score,
            "chrf": sacrebleu.corpus_chrf(predicted, [true]).score,
        } | {name: 100 * sum(row[name].fmeasure for row in rows) / len(rows) for name in rows[0]}


class _Words:
    """ROUGE's own tokenizer drops all but ASCII. This agrees with it there, and keeps other scripts."""

    def tokenize(self, text: str) -> list[str]:
        return regex.findall(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[[\p{L}\p{M}\p{N}]--\p{Han}]+", text.lower(), regex.V1)
