"""Supervised fine-tuning: next-token prediction on the replies of conversations and prompts, or on plain text."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from toolkit.base.console import is_main_process
from toolkit.base.wrappers import evaluation_mode
from toolkit.data.columns import Columns, Row
from toolkit.data.examples import UNCUT, Encoded, Tell, decode, special_edges
from toolkit.data.order import evenly_spaced
from toolkit.data.padding import IGNORED, pad
from toolkit.data.sources import Plain
from toolkit.data.tokens import ids_by_chunk
from toolkit.loss import Loss, Scores
from toolkit.models.fast_paths import FastPaths
from toolkit.models.fsdp import gathered
from toolkit.models.loading import usable_positions
from toolkit.settings.tasks import ReplySettings
from toolkit.tasks.built_in import Formula, with_terms
from toolkit.tasks.causal_lm import CausalLM
from toolkit.tasks.chat import (
    CONVERSATION_NAMES,
    PROMPT_NAMES,
    ChatEncoder,
    is_conversation,
    is_trained,
    prompt_of,
    prompt_part,
)
from toolkit.tasks.generation import complete, count_truncated, decode_reply, stop_ids_of
from toolkit.tasks.scorer import Scorer

COMPLETION_NAMES = "completion", "output response answer reply", "target solution"


class ReplyEncoder(ChatEncoder):
    """Makes examples with `input_ids`, and `labels` that keep only the replies and their end-of-turn tokens.

    Plain text is trained on whole, in as many examples as it takes.
    """

    plain: ClassVar[Plain] = "documents"
    settings: ReplySettings

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        settings = self.settings
        values = columns.first.values
        named = settings.prompt_column or settings.completion_column
        if settings.completion_column and (settings.text_column or settings.messages_column):
            raise columns.unclear("--completion-column goes with a column of prompts", "--prompt-column")
        if settings.text_column and not named:
            return {"text": columns.find("--text-column", settings.text_column)}
        messages = columns.find("--messages-column", settings.messages_column, *CONVERSATION_NAMES)
        if messages is not None and not named:
            return {"messages": messages} | columns.present("system", "system_prompt", "tools")
        prompt = columns.find("--prompt-column", settings.prompt_column, *PROMPT_NAMES)
        completion = columns.find("--completion-column", settings.completion_column, *COMPLETION_NAMES, taken=[prompt])
        if prompt is None and completion is None:
            text = next(iter(values)) if len(values) == 1 else columns.find("--text-column", None, "text", "content")
            if text is None:
                flags = "--messages-column, --prompt-column and --completion-column, or --text-column"
                raise columns.unclear("cannot tell which columns to train on", flags)
            return {"messages" if is_conversation(values[text]) else "text": text}
        prompt = prompt or columns.require("--prompt-column", None, beside=[completion])
        completion = completion or columns.require("--completion-column", None, beside=[prompt])
        return self.prompt_columns(columns, prompt, completion) | {"completion": completion}

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        if "text" in row.columns:
            yield from self._chunks(row, tell)
            return
        group, rows = self._tokenize(row, tell)
        if not rows:
            tell("records dropped because they have no reply")
        for whole in rows:
            kept = self.truncated(whole)
            if kept is None:
                tell(f"examples dropped because --max-length {self.max_length} leaves none of the reply")
                continue
            if len(whole["input_ids"]) > self.max_length:
                tell(self.cut_event)
                rest = whole["labels"][len(kept["labels"]) :]
                kept[UNCUT] = list(takewhile(lambda label: label != IGNORED, rest))
            yield Encoded(kept, group or kept["input_ids"])

    def _tokenize(self, row: Row, tell: Tell) -> tuple[Any, list[dict[str, list[int]]]]:
        """Return what precedes the last reply, and the row's examples before they are cut."""
        if "messages" in row.columns:
            if row.require("messages") != [] and not is_conversation(row.get("messages")):
                raise row.error(f"{row.columns['messages']!r} must be a list of messages with a role and content.")
            prompt: Any = []
            reply = prompt_of(row, "messages")
        else:
            row.require(prompt_part(row))
            row.require("completion")
            reply = self.reply(row, "completion")
            is_answer = reply and reply[0]["role"] == "assistant"
            prompt = self.prompt(row) if is_answer else prompt_of(row, prompt_part(row))
        reply = [turn if turn["content"].strip() or "tool_calls" in turn else turn | {"weight": 0} for turn in reply]
        last = max((place for place, message in enumerate(reply) if is_trained(message)), default=None)
        if last is None:
            return None, []
        if isinstance(prompt, str):
            return prompt, [self.tokenize_text(row, prompt, reply)]
        return [message["content"] for message in prompt + reply[:last]], self.tokenize_chat(row, prompt, reply, tell)

    def _chunks(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        row.require("text")
        if not row.text("text").strip():
            tell("records dropped because they have no text")
            return
        end = self.tokenizer.eos_token
        text = row.text("text").removeprefix(self._bos).removesuffix(end) + end
        ids = special_edges(self.tokenizer)[0]
        for piece in ids_by_chunk(text, self.token_ids):
            ids += piece
        # Each chunk begins with the last target of the one before, so that every token is a target once.
        for start in range(0, len(ids) - 1, self.max_length - 1):
            chunk = ids[start : start + self.max_length]
            yield Encoded({"input_ids": chunk, "labels": chunk}, decode(self.tokenizer, chunk))


class Replies(CausalLM):
    """`CausalLM` on examples with `labels`, which also reports token accuracy and can generate.

    With `metrics` or an `answer_pattern`, evaluation generates each example's last reply greedily, and scores that
    against the true one, as strings. Generation ends at one of `stop_ids` or of the model's EOS ids. A generation that
    reaches `max_new_tokens` first is counted as `truncated`. `loss` is as for `CausalLM`.
    """

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Sequence[int],
        max_new_tokens: int = 256,
        metrics: Sequence[str] = (),
        answer_pattern: str | None = None,
        *,
        loss: Formula | None = None,
    ) -> None:
        super().__init__(loss=loss)
        self.tokenizer = tokenizer
        self.stop_ids = list(stop_ids)
        self.max_new_tokens = max_new_tokens
        self.scorer = Scorer(None, metrics, answer_pattern)
        self.generates_in_evaluation = bool(self.scorer.extra)

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        batch = super().collate(examples)
        if self.scorer.extra:
            pairs = [self._last_reply(example) for example in examples]
            batch["prompts"] = [prompt for prompt, _ in pairs]
            batch["replies"] = [reply for _, reply in pairs]
            batch["examples"] = examples if "model_inputs" in batch else []
        return batch

    def _loss(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths, run_model: Callable[[], Any]) -> Loss:
        if model.training:
            return super()._loss(model, batch, fast_paths, run_model)
        scored = fast_paths.score_targets(run_model, batch["shift_labels"], accuracy=True)
        loss = self._token_loss(model, scored, batch["shift_labels"])
        return self._with_predictions(loss, model, batch, scored.counts, scored.correct)

    def _with_predictions(self, loss: Loss, model: Any, batch: Mapping[str, Any], tokens: Tensor, correct: Any) -> Loss:
        """Add what evaluation reports. Each row has `tokens` targets, of which `correct` were the likeliest token."""
        counts = torch.ones_like(tokens) if loss.counts is None else loss.counts
        predictions: dict[str, Any] = {"loss": loss.sums / counts, "tokens": tokens, "correct": correct}
        if self.scorer.extra:
            with gathered(model):
                texts = self.generate(model, batch["prompts"], batch.get("examples", ()))
            predictions |= {"reply": batch["replies"], "text": texts}
        return with_terms(loss, {"token_accuracy": correct}, tokens)._replace(predictions=predictions)

    def metrics(self, scores: Scores) -> dict[str, float]:
        if not self.scorer.extra:
            return super().metrics(scores)
        texts, replies = scores.predictions["text"], scores.predictions["reply"]
        counts = {"truncated": count_truncated(texts), "truncated_references": count_truncated(replies)}
        return super().metrics(scores) | self.scorer(texts, replies) | counts

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        loss, tokens, correct = (prediction[name].item() for name in ("loss", "tokens", "correct"))
        prompt, reply = self._last_reply(example)
        line = {"prompt": self.tokenizer.decode(prompt), "true_reply": reply}
        if self.scorer.extra:
            line |= {"generated_reply": prediction["text"]} | self.scorer.describe(prediction["text"], reply)
        return line | {"loss": loss, "tokens": tokens, "token_accuracy": correct / tokens}

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        texts = self.generate(model, [example["input_ids"] for example in examples], examples)
        return [{"prediction": text} | self.scorer.describe(text) for text in texts]

    def check(self, model: nn.Module, data: Any) -> None:
        super().check(model, data)
        if self.scorer.extra:
            self.scorer.rehearse([self._last_reply(data[place])[1] for place in evenly_spaced(len(data), 8)])

    def generate(self, model: Any, prompts: list[list[int]], examples: Sequence[Any] = ()) -> list[str]:
        """Return each prompt's greedy reply. Its length limit does not depend on the other prompts in the batch.

        The prompts' `examples` are needed only for `model_inputs`.
        """
        limit = usable_positions(model) or sys.maxsize
        budgets = [min(self.max_new_tokens, limit - len(prompt)) for prompt in prompts]
        stop_ids = stop_ids_of(model, self.stop_ids)
        found: dict[int, list[int]] = {}
        for budget in sorted(set(budgets)):
            places = [place for place, own in enumerate(budgets) if own == budget]
            group = [prompts[place] for place in places]
            ids = pad(group, stop_ids[0], "left")
            inputs = self.model_inputs([examples[place] for place in places], ids) if examples else {}
            inputs = {name: value.to(model.device) for name, value in inputs.items()}
            found |= zip(places, complete(model, group, stop_ids, budget, **inputs), strict=True)
        return [decode_reply(self.tokenizer, found[place], stop_ids) for place in range(len(prompts))]

    def samples(self, model: Any, data: Any, count: int) -> list[dict[str, Any]]:
        """Return the model's replies to a few examples, for `run.log_samples`. Call it on every process."""
        found = []
        for place in evenly_spaced(len(data), count):
            prompt, reply = self._last_reply(data[place])
            with evaluation_mode(model), gathered(model), torch.no_grad():
                (text,) = self.generate(model, [prompt], [data[place]]) if is_main_process() else [""]
            shown = self.tokenizer.decode(prompt)
            texts = {"prompt": "..." * (len(shown) > 600) + shown[-600:], "expected": reply[:600], "sample": text}
            images = self.images_in(data[place]) if hasattr(self, "images_in") else []
            found.append({"images": images, **texts} if images else texts)
        return found

    def _last_reply(self, example: Any) -> tuple[list[int], str]:
        """Return the ids before the last reply, and that reply's text. In plain text, the reply is the second half."""
        ids = example["input_ids"]
        labels = example["labels"]
        start = max((place + 1 for place, label in enumerate(labels) if label == IGNORED), default=len(ids) // 2)
        return ids[:start], decode_reply(self.tokenizer, ids[start:] + example.get(UNCUT, []), self.stop_ids)
