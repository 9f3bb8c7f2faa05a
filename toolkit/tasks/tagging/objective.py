"""A tag for each word."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from toolkit.base.transfers import batch_to_device
from toolkit.data.order import spread
from toolkit.data.padding import IGNORED, pad, padded_inputs
from toolkit.loss import Loss, Scores
from toolkit.models.cross_entropy import token_losses
from toolkit.models.fast.paths import FastPaths
from toolkit.tasks.built_in import BuiltInObjective
from toolkit.tasks.scorer import Scorer
from toolkit.tasks.tagging.spans import as_spans, marks_spans, tag_names


class Tagging(BuiltInObjective):
    """Cross-entropy on each word's first piece, for `TaggingEncoder`'s examples. A sentence is scored whole, however
    many windows it takes. `metrics` are further `evaluate` modules, which get each sentence's list of tag names."""

    def __init__(self, tokenizer: Any, labels: Sequence[str], metrics: Sequence[str] = ()) -> None:
        self.pad_id = tokenizer.pad_token_id
        self.labels = list(labels)
        self.scorer = Scorer("toolkit.tasks.tagging.metrics:Spans", metrics)
        self._marks_spans = marks_spans(self.labels)

    def length(self, example: Any) -> int:
        return sum(len(window["input_ids"]) for window in example["windows"])

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        """`places` is [sentence, word]: where the word's first piece is, among all the windows' tokens end to end.

        If a sentence has a tag that the head lacks, `names` has each sentence's tags by name.
        """
        batch: dict[str, Any] = self._windows(examples)
        if any("unknown" in example for example in examples):
            batch["names"] = [self._true_names(example) for example in examples]
        if "weights" in examples[0]:
            batch["weights"] = pad_sequence([torch.tensor(e["weights"]) for e in examples], batch_first=True)
        return batch | {"tags": pad((example["tags"] for example in examples), IGNORED)}

    def _windows(self, examples: list[Any]) -> dict[str, Tensor]:
        batch = padded_inputs([window["input_ids"] for e in examples for window in e["windows"]], self.pad_id)
        starts = iter(range(0, batch["input_ids"].numel(), batch["input_ids"].shape[1]))
        places = [
            [start + place for window, start in zip(e["windows"], starts, strict=False) for place in window["places"]]
            for e in examples
        ]
        return batch | {"places": pad(places, 0)}

    def model_output(self, model: Any, batch: Mapping[str, Tensor], **options: Any) -> Any:
        return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], **options)

    def _fast_loss(self, model: Any, batch: Mapping[str, Tensor], fast_paths: FastPaths) -> Loss:
        output = fast_paths.call_encoder(model, input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
        return self.loss_from_output(model, batch, output)

    def loss_from_output(self, model: Any, batch: Mapping[str, Tensor], output: Any) -> Loss:
        words = F.embedding(batch["places"], output.logits.flatten(0, 1))
        predictions: Any = torch.stack([words.argmax(-1), batch["tags"]], 1)
        if "names" in batch:
            predictions = list(zip(predictions[:, 0].tolist(), batch["names"], strict=True))
        losses = token_losses(words, batch["tags"])
        weights = batch["weights"] if model.training and "weights" in batch else batch["tags"] != IGNORED
        return Loss((losses * weights).sum(1), weights.sum(1), predictions=predictions)

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        batch = batch_to_device(self._windows(examples), model.device)
        best = self.model_output(model, batch).logits.argmax(-1).flatten()[batch["places"]].tolist()
        lines = []
        for example, ids in zip(examples, best, strict=True):
            tags = [self.labels[number] for number in ids[: len(example["bounds"])]]
            spans = as_spans(example["text"], example["bounds"], tags, self.labels)
            lines.append({"prediction": spans} | ({"predicted_tags": tags} if example["is_list"] else {}))
        return lines

    def metrics(self, scores: Scores) -> dict[str, float]:
        found = self.scorer(*self._sentences(scores.predictions))
        if all(name.isdigit() for name in self.labels):  # "outside" would count as an entity
            return {name: value for name, value in found.items() if name not in ("precision", "recall", "f1")}
        return found

    def details(self, predictions: Any) -> dict[str, Any]:
        return {"per_class": self.scorer.own(*self._sentences(predictions))["per_class"]}

    def describe(self, example: Any, prediction: Tensor) -> dict[str, Any]:
        predicted, true = self._names(prediction)
        line = {"tokens": example["words"], "tags": true, "prediction": predicted}
        if "text" not in example:
            return line
        spans = as_spans(example["text"], example["bounds"], predicted, self.labels)
        return line | {"text": example["text"], "predicted_spans": spans}

    def check(self, model: nn.Module, data: Any) -> None:
        self._paths_to_try(model).try_unpadding()
        self.scorer.rehearse([self._true_names(data[place]) for place in spread(len(data), 64)])

    def _true_names(self, example: Any) -> list[str]:
        return tag_names(example["tags"], self.labels, example.get("unknown", []))

    def _names(self, prediction: Any) -> list[list[str]]:
        """The predicted tags, and the true ones."""
        if not isinstance(prediction, Tensor):
            predicted, true = prediction
            return [[self.labels[tag] for tag in predicted[: len(true)]], true]
        return [[self.labels[tag] for tag in side] for side in prediction[:, prediction[1] != IGNORED].tolist()]

    def _sentences(self, predictions: list[Tensor]) -> list[list[list[str]]]:
        prefix = "" if self._marks_spans else "B-"
        pairs = [self._names(prediction) for prediction in predictions]
        return [[[prefix + tag for tag in pair[side]] for pair in pairs] for side in (0, 1)]
