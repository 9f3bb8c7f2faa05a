"""The flags of each fine-tuning task. Nothing heavy is imported, so `--help` answers at once."""

from dataclasses import dataclass
from typing import Literal

from toolkit.base.errors import ToolkitError
from toolkit.settings.fields import setting
from toolkit.settings.finetuning import FinetuneSettings, GenerationSettings, LabelSettings, Task

EXACT_MATCH = "exact_match"
TINY = 1e-6  # the least value of a setting that must be above 0


@dataclass(kw_only=True)
class ClassSettings(LabelSettings):
    """The settings of any task that gives an input one label, several labels or a number."""

    label_column: str | None = setting(None, "The column of labels, or several of 0 and 1: a,b,c. Default: detected.")
    label_separator: str | None = setting(None, "What separates several labels in one cell. Default: detected.")
    decimal_mark: Literal["point", "comma"] | None = setting(None, "The mark before decimals. Default: detected.")
    drop_labels: list[str] = setting([], "Leave out rows with one of these labels, or with none; '' for only those.")
    keep_labels: list[str] = setting([], "Labels such as NA or -1 that are real, and do not stand for a missing one.")
    task: Task | None = setting(None, "binary has one output, as a reranker has. Default: detected.", kind="identity")
    standardize: bool = setting(True, "Train a regression on targets of mean 0 and variance 1.", kind="identity")


@dataclass(kw_only=True)
class ClassifySettings(ClassSettings):
    text_pair_column: str | None = setting(None, "The column of each pair's second text. Default: detected.")


@dataclass(kw_only=True)
class TagSettings(LabelSettings):
    label_column: str | None = setting(None, "The column of tags; in CoNLL, its number. Default: detected.")
    outside_tag: list[str] = setting([], "Tags of words in no span, to read as O. Add O if the rest are entities.")


@dataclass(kw_only=True)
class ImageSettings(ClassSettings):
    UNUSED = ("max_length", "tokenizer", "add_tokens", "special_tokens", "text_column")

    image_column: str | None = setting(None, "In a table, the column of paths. Default: detected.")
    label_folder: Literal["outer", "inner"] | None = setting(None, "Which of an image's folders names its class.")
    pixel_range: tuple[float, float] | None = setting(
        None, "The values of black and white in images of more than 8 bits, such as 0 4095.", kind="identity"
    )
    augment: list[Literal["crop", "flip", "none"]] = setting(
        ["crop"], "What is done to each training image at random. flip mirrors it.", kind="identity"
    )
    train_batch_norm: bool = setting(
        False, "Update batch norm's statistics, by micro-batch: the result then depends on the layout.", kind="identity"
    )
    skip_broken: bool = setting(False, "Leave out images that cannot be read, and count them.")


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


@dataclass(kw_only=True)
class ReplySettings(ChatSettings, GenerationSettings):
    completion_column: str | None = setting(None, "The column that holds completions. Default: detected.")
    samples: int = setting(3, "Replies to generate and print at the end.", at_least=0)


@dataclass(kw_only=True)
class DistillSettings(ReplySettings):
    teacher: str | None = setting(None, "The model to learn from. It must have the vocabulary of --model.")
    divergence: Literal["forward", "reverse"] = setting(
        "forward", "forward covers all that the teacher may say; reverse keeps to the likeliest.", kind="identity"
    )
    temperature: float = setting(1.0, "Both models' logits are divided by this.", kind="identity", at_least=TINY)
    label_weight: float = setting(0.1, "The share of the true labels' loss, from 0 to 1.", kind="identity", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_weight > 1:
            raise ToolkitError(f"--label-weight must be at most 1, not {self.label_weight}.")


@dataclass(kw_only=True)
class PreferenceSettings(ChatSettings):
    UNUSED = ("text_column",)

    chosen_column: str | None = setting(None, "The column of preferred replies. Default: detected.")
    rejected_column: str | None = setting(None, "The column of the other replies. Default: detected.")
    beta: float = setting(0.1, "Higher keeps the model closer to its reference.", kind="identity", at_least=TINY)
    reference_model: str | None = setting(None, "Default: --model as it is before training.", kind="identity")


@dataclass(kw_only=True)
class GRPOSettings(ChatSettings, GenerationSettings):
    UNUSED = ("metric", "drop_reasoning")  # the scores are the rewards, and no reply is read

    reward: list[str] = setting([], "Each is file.py:function or exact_match, and they add up.", kind="identity")
    reward_timeout: float = setting(60.0, "Seconds that one call of a reward may take; 0 for no limit.", at_least=0)
    answer_column: str | None = setting(None, "The true answers, for exact_match. Default: detected.")
    group_size: int = setting(8, "Completions sampled for each prompt.", kind="identity", at_least=2)
    max_new_tokens: int = setting(256, "Most tokens of a completion.", kind="identity", at_least=1)
    temperature: float = setting(1.0, "Sampling temperature. Evaluation is greedy.", kind="identity", at_least=TINY)
    clip: float = setting(0.2, "How far a token's probability may move on one rollout.", kind="identity", at_least=0)
    beta: float = setting(0.0, "The weight of the KL divergence from the reference.", kind="identity", at_least=0)
    reference_model: str | None = setting(None, "For --beta. Default: --model, as it is before training.")
    updates_per_rollout: int = setting(1, "Steps on each batch of completions.", kind="identity", at_least=1)
    generation_batch_size: int = setting(64, "Completions that a process samples at once.", at_least=1)
    samples: int = setting(3, "Completions to generate and print at the end.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reference_model and not self.beta:
            raise ToolkitError("--reference-model does nothing without --beta. Add that, or leave it out.")
        if self.answer_pattern and EXACT_MATCH not in self.rewards and not self.eval_only:
            raise ToolkitError("The pattern is unused. Add exact_match to --reward, or give --answer-pattern none.")

    @property
    def rewards(self) -> list[str]:
        """Exact match is the default, and naming its column asks for it."""
        implied = EXACT_MATCH not in self.reward and (self.answer_column or not self.reward)
        return [*self.reward, *[EXACT_MATCH] * bool(implied)]


@dataclass(kw_only=True)
class Seq2SeqSettings(GenerationSettings):
    source_column: str | None = setting(None, "The column of sources, or several to join: a,b. Default: detected.")
    target_column: str | None = setting(None, "The column of targets. Default: detected.")
    prefix: str = setting("", "Text to put before each source, such as 'summarize: '.", kind="identity")
    source_language: str | None = setting(None, "The source's code, for a multilingual model.", kind="identity")
    target_language: str | None = setting(None, "The target's code, for a multilingual model.", kind="identity")
    allow_unknown_tokens: bool = setting(False, "Train although the tokenizer cannot write many of the targets.")
    max_target_length: int | None = setting(None, "Default: --max-length.", kind="identity", at_least=4)
    max_new_tokens: int | None = setting(None, "Most tokens to generate. Default: --max-target-length.", at_least=1)
    num_beams: int = setting(1, "Beams in generation; 1 is greedy.", at_least=1)


@dataclass(kw_only=True)
class EmbedSettings(FinetuneSettings):
    anchor_column: str | None = setting(None, "The column of queries, or several to join: a,b. Default: detected.")
    positive_column: str | None = setting(None, "The column of texts that match them. Default: detected.")
    negative_columns: list[str] = setting([], "Columns of texts, or lists of texts, that do not. Default: detected.")
    matches: str | None = setting(
        None, "Which texts of a list of positives match: all, first, or a column of 1s and 0s. The rest are negatives."
    )
    max_negatives: int | None = setting(None, "Keep the first N negatives of each record.", at_least=0)
    query_prompt: str | None = setting(None, "Text before each anchor. Default: the model's.", kind="identity")
    document_prompt: str | None = setting(None, "Text before the others. Default: the model's.", kind="identity")
    cosine: bool = setting(False, "Use the cosine, although the model asks for another similarity function.")
    scale: float = setting(20.0, "What cosines are multiplied by: 1 / temperature.", kind="identity", at_least=TINY)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.anchor_column and self.text_column and not self.eval_only:
            raise ToolkitError("--anchor-column and --text-column name the same input. Give only one.")
