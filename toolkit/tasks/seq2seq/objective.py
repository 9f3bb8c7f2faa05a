"""From a source text to a target, with an encoder-decoder."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.base.transfers import batch_to_device
from toolkit.data.order import spread
from toolkit.data.padding import IGNORED, pad, padded_inputs
from toolkit.distributed.gathering import gathered
from toolkit.distributed.shards import in_pass
from toolkit.loss import Loss, Scores
from toolkit.models.blocks import attention_of
from toolkit.models.cross_entropy import Scored, score_logits
from toolkit.models.fast.paths import FastPaths
from toolkit.models.trial import TRIAL_ERRORS, trial
from toolkit.tasks.built_in import BuiltInObjective
from toolkit.tasks.chat.generation import count_truncated, decode_reply, stop_ids_of
from toolkit.tasks.scorer import Scorer, perplexity


class Seq2Seq(BuiltInObjective):
    """Cross-entropy of every target token. An example has `input_ids`, `labels`, and the `target` as text.

    Evaluation also generates, by the model's `generation_config`, and scores that against the uncut target.
    `metrics` are further `evaluate` modules, which get strings.
    """

    def __init__(self, tokenizer: Any, metrics: Sequence[str] = (), answer_pattern: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.scorer = Scorer("toolkit.tasks.seq2seq.metrics:Overlap", metrics, answer_pattern)

    def length(self, example: Any) -> int:
        return len(example["input_ids"]) + len(example["labels"])

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        batch = padded_inputs([example["input_ids"] for example in examples], self.tokenizer.pad_token_id)
        labels = pad((example["labels"] for example in examples), IGNORED)
        return batch | {"labels": labels, "targets": [example["target"] for example in examples]}

    def model_output(self, model: Any, batch: Mapping[str, Any], **options: Any) -> Any:
        return _forward(model, batch["labels"], **_inputs(batch), **options)

    def loss_from_output(self, model: Any, batch: Mapping[str, Any], output: Any) -> Loss:
        return self._loss(model, batch, score_logits(output, batch["labels"]))

    def _fast_loss(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths) -> Loss:
        inputs = _inputs(batch)
        if fast_paths.ready_mask and model.training:
            inputs = _with_ready_mask(inputs)
        call = partial(_forward, model, batch["labels"], **inputs)
        return self._loss(model, batch, fast_paths.score_targets(call, batch["labels"]))

    def _loss(self, model: Any, batch: Mapping[str, Any], scored: Scored) -> Loss:
        if model.training:
            return Loss(scored.sums, scored.counts)
        with gathered(model):
            predictions = {"text": self._generate(model, batch), "target": batch["targets"]}
        return Loss(scored.sums, scored.counts, predictions=predictions)

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        batch = padded_inputs([example["input_ids"] for example in examples], self.tokenizer.pad_token_id)
        texts = self._generate(model, batch_to_device(batch, model.device))
        return [{"prediction": text} | self.scorer.describe(text) for text in texts]

    def _generate(self, model: Any, batch: Mapping[str, Any]) -> list[str]:
        config = model.generation_config
        rows = model.generate(**_inputs(batch))[:, 1:]  # without the decoder's start token, which may be EOS
        if config.forced_eos_token_id is not None and rows.shape[1] == config.max_new_tokens:
            rows = rows[:, :-1]  # an EOS that is forced at the limit does not mean that the text is complete
        stop_ids = stop_ids_of(model)
        return [decode_reply(self.tokenizer, ids, stop_ids, skip_special_tokens=True) for ids in rows.tolist()]

    def metrics(self, scores: Scores) -> dict[str, float]:
        texts = scores.predictions["text"]
        overlap = self.scorer(texts, scores.predictions["target"])
        return {"perplexity": perplexity(scores.loss), **overlap, "truncated": count_truncated(texts)}

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        line = {name: example[name] for name in ("source", "target") if name in example}
        return line | {"prediction": prediction["text"]} | self.scorer.describe(prediction["text"], example["target"])

    def check(self, model: nn.Module, data: Any) -> None:
        self.scorer.rehearse([data[place]["target"] for place in spread(len(data), 8)])
        fast_paths = self._paths_to_try(model)
        fast_paths.try_fused_loss(lambda model, ids: _forward(model, ids, input_ids=ids))
        if fast_paths.model is not None and any(weight.is_cuda for weight in model.parameters()):
            fast_paths.ready_mask = _try_ready_mask(model)


def _inputs(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}


def _with_ready_mask(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """In the shape that sdpa takes. transformers reads a flat one back from the device, to see if it can drop it."""
    return inputs | {"attention_mask": inputs["attention_mask"].bool()[:, None, None]}


def _try_ready_mask(model: nn.Module) -> bool:
    with trial(model) as (_, ids), torch.no_grad():
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids).tril(6)}
        expected = in_pass(model, partial(_forward, model, ids, **inputs)).logits
        with suppress(*TRIAL_ERRORS):
            found = in_pass(model, partial(_forward, model, ids, **_with_ready_mask(inputs))).logits
            return attention_of(model) == "sdpa" and torch.equal(found, expected)
    return False


def _forward(model: Any, labels: Tensor, **inputs: Any) -> Any:
    """Architectures start the decoder in different ways, so the model does the shifting."""
    shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    decoding = {"decoder_input_ids": shift(labels=labels)} if shift else {"labels": labels}
    return model(**inputs, **decoding, use_cache=False)
