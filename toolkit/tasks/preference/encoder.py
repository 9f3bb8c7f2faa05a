"""A prompt with a chosen and a rejected reply."""

import re
from collections.abc import Iterator, Mapping
from os.path import commonprefix
from typing import Any

from toolkit.base.errors import ToolkitError
from toolkit.data.columns import Columns, Row
from toolkit.data.encoder import Encoded, Tell
from toolkit.tasks.chat.conversations import Message, is_conversation, prompt_of
from toolkit.tasks.chat.dialogue import (
    CONVERSATION_NAMES,
    PROMPT_NAMES,
    DialogueEncoder,
    Tokens,
    prompt_part,
    prompt_parts,
)
from toolkit.tasks.chat.passages import marked, truncated
from toolkit.tasks.chat.template import turns
from toolkit.tasks.labels import as_number
from toolkit.tasks.preference.settings import PreferenceSettings

SIDES = ("chosen", "rejected")
REJECTED_NAMES = "rejected", "rejected_response non_preferred_output"


class PreferenceEncoder(DialogueEncoder):
    """An example's `chosen` and `rejected` each have `input_ids`, and `labels` that keep only the reply. `texts`
    is for `predictions.jsonl`.

    Where there is no prompt column, or the two sides repeat it, the prompt is what they begin with alike.
    """

    settings: PreferenceSettings

    def __init__(self, tokenizer: Any, settings: PreferenceSettings) -> None:
        super().__init__(tokenizer, settings)
        if settings.eval_only and not settings.predict and not settings.reference_model:  # after the run's are added
            raise ToolkitError("Rewards compare a model with its reference. Give --eval-only a --reference-model.")

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        settings = self.settings
        chosen = columns.require(
            "--chosen-column", settings.chosen_column, "chosen", "chosen_response preferred_output"
        )
        rejected = columns.require("--rejected-column", settings.rejected_column, *REJECTED_NAMES)
        given = settings.prompt_column or settings.messages_column
        prompt = columns.find("--prompt-column", given, *PROMPT_NAMES, *CONVERSATION_NAMES, taken=[chosen, rejected])
        values = columns.first.values
        others = columns.others([chosen, rejected, *prompt_parts(columns, None).values()])
        texts = [name for name in others if isinstance(values[name], str) and as_number(values[name].strip()) is None]
        if prompt is None and texts and not is_conversation(values[chosen]):
            prompt = columns.require("--prompt-column", None, beside=[name for name in values if name not in texts])
        return prompt_parts(columns, prompt, chosen, rejected) | {"chosen": chosen, "rejected": rejected}

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        for part in row.columns.keys() & {"prompt", "instruction", *SIDES}:
            row.require(part)
        one, other = (self.reply(row, side) for side in SIDES)
        if one == other or not one or not other:
            tell("pairs dropped because a reply is empty, or both are the same")
            return
        prompt, wholes = self._tokenize(row, [one, other], tell)
        chosen, rejected = (truncated(whole, self.max_length) for whole in wholes)
        if chosen is None or rejected is None or chosen == rejected:
            tell(f"pairs dropped because --max-length {self.max_length} leaves nothing that tells the replies apart")
            return
        if any(len(whole["input_ids"]) > self.max_length for whole in wholes):
            tell(self.cut_event)
        texts = {"prompt": prompt, "chosen": one[-1]["content"], "rejected": other[-1]["content"]}
        yield Encoded({"chosen": chosen, "rejected": rejected, "texts": texts}, prompt)

    def _tokenize(self, row: Row, replies: list[list[Message]], tell: Tell) -> tuple[Any, list[Tokens]]:
        """Return the pair's prompt, and both sides before they are cut."""
        if all(reply[0]["role"] != "assistant" for reply in replies):
            return self._tokenize_chats(row, [prompt_of(row, side) for side in SIDES], tell)
        prompt = self.prompt(row)
        if not isinstance(prompt, str):
            return self._tokenize_chats(row, [prompt + reply for reply in replies], tell)
        if prompt_part(row) not in row.columns:
            prompt = re.sub(r"\s*\S*\Z", "", commonprefix([*map(row.text, SIDES)]), count=1)  # whole words only
            replies = [turns(assistant=row.text(side)[len(prompt) :]) for side in SIDES]
        return prompt, [self.tokenize_text(row, prompt, reply) for reply in replies]

    def _tokenize_chats(self, row: Row, conversations: list[list[Message]], tell: Tell) -> tuple[Any, list[Tokens]]:
        shared = next((n for n, (a, b) in enumerate(zip(*conversations, strict=False)) if a != b), None)
        if shared is None or any(messages[shared]["role"] != "assistant" for messages in conversations):
            raise row.error("chosen and rejected must share their prompt, and differ first in a reply. Fix them.")
        sides = [self.tokenize_chat(row, messages[:shared], messages[shared:], tell) for messages in conversations]
        if not all(sides):
            raise row.error("every reply of one side is marked not to be learnt. Fix or remove the pair.")
        if max(map(len, sides)) > 1:
            raise row.error("this chat template rewrites earlier turns, so a pair can differ in one reply only.")
        return [message["content"] for message in conversations[0][:shared]], [side[0] for side in sides]

    def length(self, example: Mapping[str, Any]) -> int:
        if "input_ids" in example:  # a prompt alone
            return len(example["input_ids"])
        return sum(len(example[side]["input_ids"]) for side in SIDES)

    def show(self, example: Mapping[str, Any]) -> str:
        rows = ((side, example[side]) for side in SIDES)
        return "\n".join(f"{side}:\n{marked(self.tokenizer, row['input_ids'], row['labels'])}" for side, row in rows)
