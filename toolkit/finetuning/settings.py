"""The flags of the fine-tuning recipes. Imports nothing heavy, so `--help` answers at once."""

from dataclasses import dataclass
from typing import Any, Literal

from toolkit.errors import ToolkitError
from toolkit.settings import RecipeSettings, flag, setting

Task = Literal["single_label", "multi_label", "regression"]


@dataclass(kw_only=True)
class FinetuneSettings(RecipeSettings):
    """What every fine-tuning recipe takes."""

    learning_rate: float = setting(None, "The peak rate. Default: the recipe's, which is higher with LoRA.")
    lora_rank: int | None = setting(None, "Train a LoRA adapter of this rank.", kind="identity", at_least=1)
    lora_alpha: float | None = setting(None, "LoRA's scale. Default: twice the rank.", kind="identity", at_least=0)
    lora_targets: list[str] = setting([], "Layers to adapt. Default: all linear ones.", kind="identity")
    lora_dropout: float | None = setting(None, "Dropout before the adapter. Default: 0.", kind="identity", at_least=0)
    merge_adapter: bool = setting(False, "Export the whole model with the adapter merged in, not the adapter.")
    add_tokens: list[str] = setting([], "New tokens for the tokenizer and the model.", kind="identity")
    metric: list[str] = setting([], "More `evaluate` modules, as NAME or NAME:config,option=value.")
    preview: bool = setting(False, "Show examples as the model will see them, and exit.", kind="action")

    def defaults(self) -> dict[str, Any]:
        """A recipe's `learning_rate` and `epochs`, for where the user gives none."""
        return {"learning_rate": 5e-4 if self.lora_rank else 5e-5, "epochs": 1}

    def __post_init__(self) -> None:
        for name, value in self.defaults().items():
            if getattr(self, name) is None and not (name == "epochs" and self.steps is not None):
                setattr(self, name, value)
        super().__post_init__()
        self.lora_targets = [name.strip() for names in self.lora_targets for name in names.split(",") if name.strip()]
        for name in ("lora_alpha", "lora_targets", "lora_dropout"):
            if getattr(self, name) not in (None, []) and not self.lora_rank:
                raise ToolkitError(f"{flag(name)} does nothing without --lora-rank. Add that.")
        if self.lora_alpha == 0 or (self.lora_dropout or 0) >= 1:
            raise ToolkitError("With --lora-alpha 0 or --lora-dropout 1, the adapter cannot learn. Leave it out.")


@dataclass(kw_only=True)
class ChatSettings(FinetuneSettings):
    messages_column: str | None = setting(None, "The column that holds conversations. Default: detected.")
    prompt_column: str | None = setting(None, "The column that holds prompts. Default: detected.")
    as_chat: bool = setting(False, "Put plain prompts and replies through the chat template.", kind="identity")
    chat_template: str | None = setting(None, "A Jinja file, or a model to take the template from.")


@dataclass(kw_only=True)
class ReplySettings(ChatSettings):
    completion_column: str | None = setting(None, "The column that holds completions. Default: detected.")
    max_new_tokens: int = setting(256, "Most tokens of a generated reply.", at_least=1)
    samples: int = setting(3, "Replies to generate and print at the end.", at_least=0)


@dataclass(kw_only=True)
class PreferenceSettings(ChatSettings):
    chosen_column: str | None = setting(None, "The column of preferred replies. Default: detected.")
    rejected_column: str | None = setting(None, "The column of the other replies. Default: detected.")
    beta: float = setting(0.1, "The higher, the closer the model stays to its reference.", kind="identity")
    reference_model: str | None = setting(None, "Default: --model as it is before training.", kind="identity")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta <= 0:
            raise ToolkitError(f"--beta must be above 0, not {self.beta}.")
        if self.eval_only and not self.reference_model:
            raise ToolkitError("Rewards compare a model with its reference. Give --eval-only a --reference-model.")


@dataclass(kw_only=True)
class LabelSettings(FinetuneSettings):
    label_names: list[str] = setting([], "The labels in the order of their ids, where the data has only the ids.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.label_names) == 1:
            self.label_names = [name.strip() for name in self.label_names[0].split(",")]
        if len({name.casefold() for name in self.label_names}) < len(self.label_names):
            raise ToolkitError("--label-names has a name twice. Give each once.")


@dataclass(kw_only=True)
class TagSettings(LabelSettings):
    label_column: str | None = setting(None, "The column of tags; in CoNLL, its number. Default: detected.")


@dataclass(kw_only=True)
class ClassifySettings(LabelSettings):
    text_pair_column: str | None = setting(None, "The column of each pair's second text. Default: detected.")
    label_column: str | None = setting(None, "The column of labels, or several of 0 and 1: a,b,c. Default: detected.")
    label_separator: str | None = setting(None, "What separates several labels in one cell. Default: detected.")
    task: Task | None = setting(None, "Default: detected from the labels.", kind="identity")


@dataclass(kw_only=True)
class Seq2SeqSettings(FinetuneSettings):
    source_column: str | None = setting(None, "The column of sources. Default: detected.")
    target_column: str | None = setting(None, "The column of targets. Default: detected.")
    prefix: str = setting("", "Text to put before each source, such as 'summarize: '.", kind="identity")
    source_language: str | None = setting(None, "The source's code, for a multilingual model.", kind="identity")
    target_language: str | None = setting(None, "The target's code, for a multilingual model.", kind="identity")
    max_target_length: int | None = setting(None, "Default: --max-length.", kind="identity", at_least=4)
    max_new_tokens: int | None = setting(None, "Most tokens to generate. Default: --max-target-length.", at_least=1)
    num_beams: int = setting(1, "Beams in generation; 1 is greedy.", at_least=1)
