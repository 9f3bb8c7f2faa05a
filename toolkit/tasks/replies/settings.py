"""The flags of `recipes/finetune.py`."""

from dataclasses import dataclass

from toolkit.settings.fields import setting
from toolkit.settings.finetuning import GenerationSettings
from toolkit.tasks.chat.settings import ChatSettings


@dataclass(kw_only=True)
class ReplySettings(ChatSettings, GenerationSettings):
    completion_column: str | None = setting(None, "The column that holds completions. Default: detected.")
    samples: int = setting(3, "Replies to generate and print at the end.", at_least=0)
