"""One label, several labels or a number for each text."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.base.errors import ToolkitError
from toolkit.base.modes import evaluation_mode
from toolkit.base.transfers import batch_to_device
from toolkit.data.order import spread
from toolkit.data.padding import pad, padded_inputs
from toolkit.distributed.shards import in_pass
from toolkit.loss import Loss, Scores
from toolkit.models import heads
from toolkit.models.fast.paths import FastPaths
from toolkit.models.trial import in_fp32, trial
from toolkit.settings.finetuning import Task
from toolkit.tasks.built_in import BuiltInObjective
from toolkit.tasks.scorer import Scorer

BUILT_IN = {"single_label": "SingleLabel", "multi_label": "MultiLabel", "regression": "Correlation"}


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
        self.scorer = Scorer(f"toolkit.tasks.classification.metrics:{BUILT_IN[self.task]}", metrics)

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

    def model_output(self, model: Any, batch: Mapping[str, Tensor], **options: Any) -> Any:
        return model(**_inputs(batch), **options)

    def _fast_loss(self, model: Any, batch: Mapping[str, Tensor], fast_paths: FastPaths) -> Loss:
        return self.loss_from_output(model, batch, fast_paths.call_encoder(model, **_inputs(batch)))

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
        return {
            "per_class": {name: {"precision": p, "recall": r, "f1": f, "support": int(n)} for name, p, r, f, n in rows}
        }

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


def _inputs(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for name, value in batch.items() if name not in ("targets", "weights")}
