"""Conversations, prompts with completions, and plain text, for supervised fine-tuning."""

from collections.abc import Iterator, Mapping
from typing import Any

from toolkit.data.columns import Columns, Row
from toolkit.data.encoder import Encoded, Tell, decode, special_edges
from toolkit.data.long_texts import ids_by_piece
from toolkit.tasks.chat.conversations import is_conversation, prompt_of
from toolkit.tasks.chat.dialogue import (
    CONVERSATION_NAMES,
    PROMPT_NAMES,
    DialogueEncoder,
    Tokens,
    is_trained,
    prompt_part,
    prompt_parts,
)
from toolkit.tasks.chat.passages import joined, marked, token_ids, truncated
from toolkit.tasks.replies.settings import ReplySettings

COMPLETION_NAMES = "completion", "output response answer reply", "target solution"


class ReplyEncoder(DialogueEncoder):
    """Examples have `input_ids`, and `labels` that keep only the replies and their end-of-turn tokens.

    Plain text is trained on whole, in as many examples as it takes.
    """

    plain = "documents"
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
        return prompt_parts(columns, prompt, completion) | {"completion": completion}

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        if "text" in row.columns:
            yield from self._windows(row, tell)
            return
        group, rows = self._tokenize(row, tell)
        if not rows:
            tell("records dropped because they have no reply")
        for whole in rows:
            kept = truncated(whole, self.max_length)
            if kept is None:
                tell(f"examples dropped because --max-length {self.max_length} leaves none of the reply")
                continue
            if len(whole["input_ids"]) > self.max_length:
                tell(self.cut_event)
            yield Encoded(kept, group or kept["input_ids"])

    def _tokenize(self, row: Row, tell: Tell) -> tuple[Any, list[Tokens]]:
        """Return what precedes the last reply, and the row's examples before they are cut."""
        if "messages" in row.columns:
            if row.require("messages") != [] and not is_conversation(row.get("messages")):
                raise row.error(f"{row.columns['messages']!r} must be a list of messages with a role and content.")
            prompt: Any = []
            reply = prompt_of(row, "messages")
        else:
            row.require(prompt_part(row)), row.require("completion")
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

    def _windows(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        row.require("text")
        if not row.text("text").strip():
            tell("records dropped because they have no text")
            return
        text = joined(self._bos, "", row.text("text"), self.tokenizer.eos_token).text.removeprefix(self._bos)
        ids = special_edges(self.tokenizer)[0]
        for piece in ids_by_piece(text, lambda texts: token_ids(self.tokenizer, texts)):
            ids += piece
        for start in range(0, len(ids) - 1, self.max_length - 1):  # each begins with the last target of the one before
            window = ids[start : start + self.max_length]
            yield Encoded({"input_ids": window, "labels": window}, decode(self.tokenizer, window))

    def show(self, example: Mapping[str, Any]) -> str:
        return marked(self.tokenizer, example["input_ids"], example["labels"])
