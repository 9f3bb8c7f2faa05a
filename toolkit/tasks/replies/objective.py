"""Supervised fine-tuning: next-token prediction on the replies alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from toolkit.base.console import is_main_process
from toolkit.base.modes import evaluation_mode
from toolkit.data.order import spread
from toolkit.data.padding import IGNORED
from toolkit.distributed.gathering import gathered
from toolkit.loss import Loss, Scores
from toolkit.models.cross_entropy import Scored
from toolkit.models.loading import usable_positions
from toolkit.reporting.saved_run import EARLIER_NAMES
from toolkit.tasks.causal_lm.objective import CausalLM
from toolkit.tasks.chat.generation import complete, count_truncated, decode_reply, stop_ids_of
from toolkit.tasks.scorer import Scorer


class Replies(CausalLM):
    """`CausalLM` on examples with `labels`, which also reports token accuracy and can generate.

    With `metrics` or an `answer_pattern`, evaluation generates each example's last reply greedily, and scores that
    against the true one, as strings. Generation ends at one of `stop_ids` or of the model's EOS ids. A generation that
    reaches `max_new_tokens` first is counted as `truncated`.
    """

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Sequence[int],
        max_new_tokens: int = 256,
        metrics: Sequence[str] = (),
        answer_pattern: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = list(stop_ids)
        self.max_new_tokens = max_new_tokens
        self.scorer = Scorer(None, metrics, answer_pattern)

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        batch: dict[str, Any] = super().collate(examples)
        if self.scorer.extra:
            batch["prompts"], batch["replies"] = map(list, zip(*map(self._last_reply, examples), strict=True))
        return batch

    def _wants_accuracy(self, model: nn.Module) -> bool:
        return not model.training

    def _loss(self, model: Any, batch: Mapping[str, Any], scored: Scored) -> Loss:
        loss = super()._loss(model, batch, scored)
        if scored.correct is None:
            return loss
        predictions: dict[str, Any] = {"sum": loss.sums, "count": loss.counts, "right": scored.correct}
        if self.scorer.extra:
            with gathered(model):
                predictions |= {"reply": batch["replies"], "text": self.generate(model, batch["prompts"])}
        return loss._replace(terms={"token_accuracy": scored.correct}, predictions=predictions)

    def metrics(self, scores: Scores) -> dict[str, float]:
        if not self.scorer.extra:
            return super().metrics(scores)
        texts, replies = scores.predictions["text"], scores.predictions["reply"]
        counts = {"truncated": count_truncated(texts), "truncated_references": count_truncated(replies)}
        return super().metrics(scores) | self.scorer(texts, replies) | counts

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        total, count, right = (prediction[name].item() for name in ("sum", "count", "right"))
        prompt, reply = self._last_reply(example)
        line = {"prompt": self.tokenizer.decode(prompt), "true_reply": reply}
        if self.scorer.extra:
            line |= {"generated_reply": prediction["text"]} | self.scorer.describe(prediction["text"], reply)
        line |= {"loss": total / count, "tokens": count, "token_accuracy": right / count}
        return line | {old: line[new] for old, new in EARLIER_NAMES.items() if new in line}

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        texts = self.generate(model, [example["input_ids"] for example in examples])
        return [{"prediction": text} | self.scorer.describe(text) for text in texts]

    def check(self, model: nn.Module, data: Any) -> None:
        super().check(model, data)
        if self.scorer.extra:
            self.scorer.rehearse([self._last_reply(data[place])[1] for place in spread(len(data), 8)])

    def generate(self, model: Any, prompts: list[list[int]]) -> list[str]:
        """Each prompt's greedy reply. How far one may run does not depend on the others in its batch."""
        limit = usable_positions(model)
        budgets = [
            min(self.max_new_tokens, limit - len(prompt)) if limit else self.max_new_tokens for prompt in prompts
        ]
        stop_ids = stop_ids_of(model, self.stop_ids)
        found: dict[int, list[int]] = {}
        for budget in sorted(set(budgets)):
            places = [place for place, own in enumerate(budgets) if own == budget]
            found |= zip(places, complete(model, [prompts[place] for place in places], stop_ids, budget), strict=True)
        return [decode_reply(self.tokenizer, found[place], stop_ids) for place in range(len(prompts))]

    def samples(self, model: Any, data: Any, count: int) -> list[dict[str, str]]:
        """The model's replies to a few of the examples, for `run.log_samples`. All ranks call it; the first replies."""
        found = []
        for place in spread(len(data), count):
            prompt, reply = self._last_reply(data[place])
            with evaluation_mode(model), gathered(model), torch.no_grad():
                (text,) = self.generate(model, [prompt]) if is_main_process() else [""]
            shown = self.tokenizer.decode(prompt)
            found.append({"prompt": "..." * (len(shown) > 600) + shown[-600:], "expected": reply[:600], "sample": text})
        return found

    def _last_reply(self, example: Any) -> tuple[list[int], str]:
        """The ids before the example's last reply, and its text. In plain text, the second half stands in."""
        ids = example["input_ids"]
        labels = example["labels"]
        start = max((place + 1 for place, label in enumerate(labels) if label == IGNORED), default=len(ids) // 2)
        return ids[:start], self.text_of(ids[start:])

    def text_of(self, ids: list[int]) -> str:
        """Decode a reply up to its stop token."""
        return decode_reply(self.tokenizer, ids, self.stop_ids)
