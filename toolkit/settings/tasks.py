"""The settings of each fine-tuning task."""

import re
from dataclasses import dataclass
from typing import Literal

from toolkit.base.errors import ToolkitError
from toolkit.settings.fields import setting
from toolkit.settings.recipe import FinetuneSettings

Task = Literal["single_label", "multi_label", "regression", "binary"]
EXACT_MATCH = "exact_match"


@dataclass(kw_only=True)
class LabelSettings(FinetuneSettings):
    label_names: list[str] = setting([], "Label names in the order of their ids, for data that has only ids.")
    class_weights: list[str] = setting(
        [],
        "Weigh the classes in the loss. Give 'balanced', a number for each label, or pairs such as spam=5.",
        kind="identity",
    )
    strict_labels: bool = setting(True, "Refuse labels that could be read in two ways.", has_flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.label_names) == 1:
            self.label_names = [name.strip() for name in self.label_names[0].split(",")]
        if len({name.casefold() for name in self.label_names}) < len(self.label_names):
            raise ToolkitError("--label-names has a name twice. Give each once.")


@dataclass(kw_only=True)
class ClassSettings(LabelSettings):
    """Adds the settings of any task that gives an input one label, several labels or a number."""

    label_column: str | None = setting(None, "Label column, or several 0/1 columns as a,b,c. Default: detected.")
    label_separator: str | None = setting(None, "Separator between several labels in one cell. Default: detected.")
    decimal_mark: Literal["point", "comma"] | None = setting(None, "Decimal mark in numeric labels. Default: detected.")
    drop_labels: list[str] = setting(
        [], "Drop rows that have one of these labels or no label. '' drops only rows with no label."
    )
    keep_labels: list[str] = setting([], "Labels such as NA or -1 that are real classes, not missing values.")
    task: Task | None = setting(
        None, "Kind of task. binary has one output, as a reranker does. Default: detected.", kind="identity"
    )
    standardize: bool = setting(
        True, "Scale a regression's targets to mean 0 and variance 1 for training.", kind="identity"
    )
    detects_rerankers: bool = setting(True, "Detect a reranker's pairs and its binary task.", has_flag=False)


@dataclass(kw_only=True)
class ClassifySettings(ClassSettings):
    """The settings of `recipes/classify.py`."""

    text_pair_column: str | None = setting(None, "Column of each pair's second text. Default: detected.")


@dataclass(kw_only=True)
class TagSettings(LabelSettings):
    """The settings of `recipes/tag.py`."""

    label_column: str | None = setting(None, "Tag column, or its number in a CoNLL file. Default: detected.")
    outside_tag: list[str] = setting(
        [], "Tags that mark words outside any entity. Give O to confirm that all other tags are entities."
    )


@dataclass(kw_only=True)
class ImageSettings(ClassSettings):
    """The settings of `recipes/images.py`."""

    UNUSED = ("max_length", "tokenizer", "add_tokens", "special_tokens", "text_column")

    image_column: str | None = setting(None, "Column of images or their paths in a table. Default: detected.")
    label_folder: Literal["outer", "inner"] | None = setting(
        None, "Whether the outer or the inner of nested folders names an image's class."
    )
    pixel_range: tuple[float, float] | None = setting(
        None, "Values of black and white in images of more than 8 bits, such as 0 4095.", kind="identity"
    )
    augment: list[Literal["crop", "flip", "none"]] = setting(
        ["crop"], "Random changes to each training image. flip mirrors the image.", kind="identity"
    )
    train_batch_norm: bool = setting(
        False, "Update batch norm's statistics. The result then depends on the layout.", kind="identity"
    )
    skip_broken: bool = setting(False, "Skip and count images that cannot be read.")
    strict_images: bool = setting(True, "Refuse images that would lose most of their content.", has_flag=False)


@dataclass(kw_only=True)
class GenerationSettings(FinetuneSettings):
    answer_pattern: str | None = setting(
        None, "Score the final answer in each generated text. Give a marker such as ####, a regex, or 'boxed'."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            re.compile(self.answer_pattern or "")
        except re.error as error:
            raise ToolkitError(f"--answer-pattern is not a valid regular expression: {error}.") from error


@dataclass(kw_only=True)
class ChatSettings(FinetuneSettings):
    messages_column: str | None = setting(None, "Column of conversations. Default: detected.")
    prompt_column: str | None = setting(None, "Prompt column, or several to join as a,b. Default: detected.")
    as_chat: bool | None = setting(
        None,
        "Apply the chat template to plain prompts and replies. Default: on if the model has a template.",
        kind="identity",
    )
    last_reply: Literal["continue", "drop"] | None = setting(
        None,
        "Whether to continue or drop an assistant message that ends a prompt. Default: continue in a prompt column.",
    )
    drop_reasoning: bool = setting(False, "Allow training when the chat template leaves out the replies' reasoning.")
    chat_template: str | None = setting(None, "Jinja file of the chat template, or a model to take it from.")
    max_new_tokens: int = setting(256, "Maximum tokens in a generated reply.", at_least=1)
    quantize: Literal["nf4"] | None = setting(None, "Keep the frozen weights in 4 bits (QLoRA).", kind="identity")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantize and not self.lora_rank and not self.eval_only:
            raise ToolkitError("Weights in 4 bits cannot be trained, so --quantize needs an adapter. Add --lora-rank.")
        if not self.eval_only and sum(map(bool, (self.messages_column, self.prompt_column, self.text_column))) > 1:
            raise ToolkitError("Give only one of --messages-column, --prompt-column and --text-column.")


@dataclass(kw_only=True)
class ReplySettings(ChatSettings, GenerationSettings):
    """The settings of `recipes/finetune.py`."""

    completion_column: str | None = setting(None, "Completion column. Default: detected.")
    samples: int = setting(3, "Number of replies to generate and print at the end.", at_least=0)


@dataclass(kw_only=True)
class SamplingSettings(ChatSettings):
    temperature: float = setting(1.0, "Sampling temperature. Evaluation is greedy.", kind="identity", above=0)
    generation_batch_size: int = setting(64, "Completions that a process samples at once.", at_least=1)


@dataclass(kw_only=True)
class DistillSettings(ReplySettings, SamplingSettings):
    """The settings of `recipes/distill.py`."""

    teacher: str | None = setting(None, "Teacher model. It must have the vocabulary of --model.")
    divergence: Literal["forward", "reverse"] = setting(
        "forward",
        "Direction of the KL divergence. forward covers all of the teacher's outputs, and reverse its likeliest.",
        kind="identity",
    )
    temperature: float = setting(1.0, "Softmax temperature of both models, and of any sampling.")
    label_weight: float = setting(0.1, "Share of the true labels' loss.", kind="identity", at_least=0, at_most=1)


@dataclass(kw_only=True)
class PairSettings(ChatSettings):
    chosen_column: str | None = setting(None, "Column of preferred replies. Default: detected.")
    rejected_column: str | None = setting(None, "Column of rejected replies. Default: detected.")


@dataclass(kw_only=True)
class RewardSettings(PairSettings):
    """The settings of `recipes/reward.py`."""

    UNUSED = ("text_column", "as_chat", "max_new_tokens")

    as_chat: bool | None = True  # A reward model always scores a conversation.
    completion_column: str | None = setting(None, "Column of the replies to score with --predict. Default: detected.")


@dataclass(kw_only=True)
class PreferenceSettings(PairSettings):
    """The settings of `recipes/preference.py`."""

    UNUSED = ("text_column",)

    beta: float = setting(0.1, "DPO's beta. Higher values stay closer to the reference.", kind="identity", above=0)
    reference_model: str | None = setting(None, "Reference model. Default: the initial --model.", kind="identity")


@dataclass(kw_only=True)
class GRPOSettings(SamplingSettings, GenerationSettings):
    """The settings of `recipes/grpo.py`."""

    UNUSED = ("metric", "drop_reasoning")  # The scores are the rewards, and no reply is read from the data.

    reward: list[str] = setting(
        [], "Rewards to add up, each file.py:function, exact_match or a reward model.", kind="identity"
    )
    reward_timeout: float = setting(60.0, "Seconds allowed for one call of a reward. 0 means no limit.", at_least=0)
    answer_column: str | None = setting(None, "Column of true answers for exact_match. Default: detected.")
    group_size: int = setting(8, "Completions sampled for each prompt.", kind="identity", at_least=2)
    max_new_tokens: int = setting(256, "Maximum tokens in a completion.", kind="identity", at_least=1)
    clip: float = setting(
        0.2, "Clip each token's ratio of new to old probability to 1 plus or minus this.", kind="identity", at_least=0
    )
    beta: float = setting(
        0.0, "Weight of the KL penalty that keeps the model close to the reference model.", kind="identity", at_least=0
    )
    reference_model: str | None = setting(None, "Reference for --beta. Default: the initial --model.", kind="identity")
    answer_pattern: str | None = setting(
        None,
        "Reward a correct final answer. Give the marker before it, such as ####, a regex, or 'boxed'.",
        kind="identity",
    )
    updates_per_rollout: int = setting(
        1, "Training steps to take on each batch of sampled completions.", kind="identity", at_least=1
    )
    samples: int = setting(3, "Number of completions to generate and print at the end.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reference_model and not self.beta:
            raise ToolkitError("--reference-model does nothing without --beta. Add --beta, or leave it out.")
        if self.answer_pattern and EXACT_MATCH not in self.rewards and not self.eval_only:
            raise ToolkitError(
                "The answer pattern is unused. Add exact_match to --reward, or give --answer-pattern none."
            )

    @property
    def rewards(self) -> list[str]:
        """Return the rewards to use. Exact match is the default, and --answer-column also asks for it."""
        is_implied = EXACT_MATCH not in self.reward and (self.answer_column or not self.reward)
        return [*self.reward, EXACT_MATCH] if is_implied else list(self.reward)

    @property
    def frozen_models(self) -> list[str]:
        """Return the names that may be of further models. A resume refuses other weights in those models."""
        return self.reward


@dataclass(kw_only=True)
class Seq2SeqSettings(GenerationSettings):
    """The settings of `recipes/seq2seq.py`."""

    source_column: str | None = setting(None, "Source column, or several to join as a,b. Default: detected.")
    target_column: str | None = setting(None, "Target column. Default: detected.")
    prefix: str = setting("", "Text to put before each source, such as 'summarize: '.", kind="identity")
    source_language: str | None = setting(None, "Source language code of a multilingual model.", kind="identity")
    target_language: str | None = setting(None, "Target language code of a multilingual model.", kind="identity")
    allow_unknown_tokens: bool = setting(False, "Train even if many targets contain unknown tokens.")
    max_target_length: int | None = setting(
        None, "Maximum tokens per target. Default: --max-length.", kind="identity", at_least=4
    )
    max_new_tokens: int | None = setting(None, "Maximum tokens to generate. Default: --max-target-length.", at_least=1)
    num_beams: int = setting(1, "Number of beams in generation. 1 is greedy.", at_least=1)


@dataclass(kw_only=True)
class EmbedSettings(FinetuneSettings):
    """The settings of `recipes/embed.py`."""

    anchor_column: str | None = setting(None, "Query column, or several to join as a,b. Default: detected.")
    positive_column: str | None = setting(None, "Column of texts that match the queries. Default: detected.")
    negative_columns: list[str] = setting([], "Columns of negative texts, or of lists of them. Default: detected.")
    matches: str | None = setting(
        None,
        "Which texts in a list match the query: all, first, or those with a 1 in this column. The rest are negatives.",
    )
    max_negatives: int | None = setting(None, "Keep the first N negatives of each record.", at_least=0)
    query_prompt: str | None = setting(None, "Prefix for queries. Default: the model's prompt.", kind="identity")
    document_prompt: str | None = setting(None, "Prefix for documents. Default: the model's prompt.", kind="identity")
    cosine: bool = setting(False, "Use cosine similarity, even if the model names another function.")
    strict_prompts: bool = setting(True, "Refuse a model on whose prompts libraries disagree.", has_flag=False)
    scale: float = setting(20.0, "Multiplier for similarities (1 / temperature).", kind="identity", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.anchor_column and self.text_column and not self.eval_only:
            raise ToolkitError("--anchor-column and --text-column name the same input. Give only one.")
