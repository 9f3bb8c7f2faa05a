"""Prompts, with whatever a reward needs to know of each."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from toolkit.data.columns import Columns, Row
from toolkit.data.encoder import ORIGIN, Encoded, Tell, decode
from toolkit.tasks.chat.conversations import is_conversation
from toolkit.tasks.chat.dialogue import DialogueEncoder, prompt_part
from toolkit.tasks.grpo.rewards import Rewards
from toolkit.tasks.grpo.settings import EXACT_MATCH, GRPOSettings

ANSWER_NAMES = "answer", "ground_truth final_answer", "solution target", "completion output response label"


class PromptEncoder(DialogueEncoder):
    """Examples have the prompt's `input_ids`, the `prompt` as a text or as messages, the record's other `columns`,
    and any true `answer`. A prompt that leaves no room in `max_length` for `max_new_tokens` is dropped."""

    plain = "lines"
    settings: GRPOSettings

    def __init__(self, tokenizer: Any, settings: GRPOSettings) -> None:
        super().__init__(tokenizer, settings)
        self._rewards = Rewards([] if settings.predict else settings.rewards, settings)

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        settings = self.settings
        parts = dict(self.detect_input(columns))
        if EXACT_MATCH in settings.rewards:
            answer = columns.find("--answer-column", settings.answer_column, *ANSWER_NAMES, taken=parts.values())
            if answer is None:
                raise columns.unclear("without a --reward function, there must be answers to match", "--answer-column")
            parts["answer"] = answer
        arguments = filter(self._rewards.reads, columns.others(parts.values()))
        return parts | {"the rewards' arguments": ",".join(arguments) or None}

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        settings = self.settings
        example = self.encode_input(row, tell)
        if example is None:
            return
        if len(example["input_ids"]) + settings.max_new_tokens > self.max_length:
            tell(f"prompts dropped since --max-new-tokens {settings.max_new_tokens} more would pass --max-length")
            return
        part = prompt_part(row)
        prompt = self.prompt_messages(row) if is_conversation(row.get(part)) else row.text(part)
        others = {name: value for name, value in row.record.values.items() if name != row.columns[part]}
        example |= {"prompt": prompt, "columns": others, ORIGIN: Path(row.record.where).name}
        if "answer" in row.columns:
            if not row.text("answer").strip():
                raise row.error(f"{row.columns['answer']!r} is empty. Fill it in, or remove the row.")
            example["answer"] = row.text("answer")
        self._rewards.check(example)
        yield Encoded(example, example["input_ids"])

    def show(self, example: Mapping[str, Any]) -> str:
        answer = f", to match {example['answer']!r}" if "answer" in example else ""
        return f"{decode(self.tokenizer, example['input_ids'])}⟦sampled{answer}⟧"
