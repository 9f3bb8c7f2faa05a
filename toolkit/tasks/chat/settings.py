"""The flags of the tasks that read conversations."""

from dataclasses import dataclass
from typing import Literal

from toolkit.base.errors import ToolkitError
from toolkit.settings.fields import setting
from toolkit.settings.finetuning import FinetuneSettings


@dataclass(kw_only=True)
class ChatSettings(FinetuneSettings):
    messages_column: str | None = setting(None, "The column that holds conversations. Default: detected.")
    prompt_column: str | None = setting(None, "The column of prompts, or several to join: a,b. Default: detected.")
    as_chat: bool | None = setting(
        None, "Put plain prompts and replies through the chat template. Default: if the model has one.", kind="identity"
    )
    last_reply: Literal["continue", "drop"] | None = setting(
        None, "What to do with an assistant's message that ends a prompt. Default: continue it in a column of prompts."
    )
    drop_reasoning: bool = setting(False, "Train without the reasoning that the chat template leaves out.")
    chat_template: str | None = setting(None, "A Jinja file, or a model to take the template from.")
    max_new_tokens: int = setting(256, "Most tokens of a generated reply.", at_least=1)
    quantize: Literal["nf4"] | None = setting(None, "Keep the frozen weights in 4 bits (QLoRA).", kind="identity")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantize and not self.lora_rank and not self.eval_only:
            raise ToolkitError("Weights in 4 bits cannot be trained, so --quantize needs an adapter. Add --lora-rank.")
        if not self.eval_only and sum(map(bool, (self.messages_column, self.prompt_column, self.text_column))) > 1:
            raise ToolkitError("Give only one of --messages-column, --prompt-column and --text-column.")
