"""The flags of the fine-tuning recipes. Imports nothing heavy, so `--help` answers at once."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from toolkit.base.errors import ToolkitError
from toolkit.settings.fields import flag, setting
from toolkit.settings.recipe import RecipeSettings, data_sources

Task = Literal["single_label", "multi_label", "regression", "binary"]


@dataclass(kw_only=True)
class FinetuneSettings(RecipeSettings):
    """What every fine-tuning recipe takes."""

    learning_rate: float = setting(None, "The peak rate. Default: the recipe's, which is higher with LoRA.")
    lora_rank: int | None = setting(None, "Train a LoRA adapter of this rank.", kind="identity", at_least=1)
    lora_alpha: float | None = setting(None, "LoRA's scale. Default: twice the rank.", kind="identity", at_least=0)
    lora_targets: list[str] = setting([], "Layers to adapt. Default: all linear ones.", kind="identity")
    lora_dropout: float | None = setting(None, "Dropout before the adapter. Default: 0.", kind="identity", at_least=0)
    merge_adapter: bool = setting(False, "Export the whole model with the adapter merged in, and the adapter too.")
    adapter_only: bool = setting(False, "Export only the adapter, even where only peft can then load it correctly.")
    merge_dtype: Literal["fp32", "bf16", "fp16", "base"] = setting(
        "fp32", "Of the merged weights. base is what --model was saved in. 16 bits may round a small update away."
    )
    add_tokens: list[str] = setting([], "New tokens for the tokenizer and the model.", kind="identity")
    special_tokens: bool = setting(False, "Make those special, so that decoding can skip them.", kind="identity")
    trains_stop_tokens: bool = setting(
        True, "Whether LoRA trains the stop tokens that the model lacks.", kind="identity", has_flag=False
    )
    freeze: list[str] = setting([], "Parts not to train, by name or pattern: embeddings layer.[0-2]", kind="identity")
    metric: list[str] = setting([], "More scores: file.py:function, or `evaluate` modules as NAME:config,option=value.")
    predict: list[str] = setting([], "Write what --model makes of this unlabelled data, and train nothing.")
    predict_format: Literal["jsonl", "csv"] = setting("jsonl", "csv writes predictions.csv too.")
    preview: bool = setting(False, "Show examples as the model will see them, and exit.", kind="action")

    def defaults(self) -> dict[str, Any]:
        """A recipe's `learning_rate` and `epochs`, for where the user gives none."""
        return {"learning_rate": 5e-4 if self.lora_rank else 5e-5, "epochs": 1}

    def __post_init__(self) -> None:
        for name, value in self.defaults().items():
            if getattr(self, name) is None and not (name == "epochs" and self.steps is not None):
                setattr(self, name, value)
        self.predict = data_sources(self.predict)
        super().__post_init__()
        if self.predict and self.push_to_hub:
            raise ToolkitError("--predict exports nothing to upload. Leave out --push-to-hub.")
        self.eval_only |= bool(self.predict)
        self.lora_targets = _split(self.lora_targets)
        self.freeze = _split(self.freeze)
        for name in ("lora_alpha", "lora_targets", "lora_dropout"):
            if getattr(self, name) not in (None, []) and not self.lora_rank:
                raise ToolkitError(f"{flag(name)} does nothing without --lora-rank. Add that.")
        if self.adapter_only and self.merge_adapter:
            raise ToolkitError(
                "--adapter-only and --merge-adapter conflict. Add --no-merge-adapter or --no-adapter-only."
            )
        if self.lora_alpha == 0 or (self.lora_dropout or 0) >= 1:
            raise ToolkitError("With --lora-alpha 0 or --lora-dropout 1, the adapter cannot learn. Leave it out.")


@dataclass(kw_only=True)
class LabelSettings(FinetuneSettings):
    label_names: list[str] = setting([], "The labels in the order of their ids, where the data has only the ids.")
    class_weights: list[str] = setting(
        [], "balanced, a weight for each label in order, or some by name: spam=5.", kind="identity"
    )
    strict_labels: bool = setting(True, "Whether data that could be read in two ways is refused.", has_flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.label_names) == 1:
            self.label_names = [name.strip() for name in self.label_names[0].split(",")]
        if len({name.casefold() for name in self.label_names}) < len(self.label_names):
            raise ToolkitError("--label-names has a name twice. Give each once.")


@dataclass(kw_only=True)
class GenerationSettings(FinetuneSettings):
    answer_pattern: str | None = setting(
        None, "Score exact matches of what follows this marker, such as ####, or of what this regex finds."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            re.compile(self.answer_pattern or "")
        except re.error as error:
            raise ToolkitError(f"--answer-pattern is no regular expression: {error}. Escape it with \\.") from error


def _split(values: list[str]) -> list[str]:
    return [name.strip() for names in values for name in names.split(",") if name.strip()]
