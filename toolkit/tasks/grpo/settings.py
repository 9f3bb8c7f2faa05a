"""The flags of `recipes/grpo.py`."""

from dataclasses import dataclass

from toolkit.base.errors import ToolkitError
from toolkit.settings.fields import setting
from toolkit.settings.finetuning import GenerationSettings
from toolkit.tasks.chat.settings import ChatSettings

EXACT_MATCH = "exact_match"


@dataclass(kw_only=True)
class GRPOSettings(ChatSettings, GenerationSettings):
    UNUSED = ("metric", "drop_reasoning")  # the scores are the rewards, and no reply is read

    reward: list[str] = setting([], "Each is file.py:function or exact_match, and they add up.", kind="identity")
    reward_timeout: float = setting(60.0, "Seconds that one call of a reward may take; 0 for no limit.", at_least=0)
    answer_column: str | None = setting(None, "The true answers, for exact_match. Default: detected.")
    group_size: int = setting(8, "Completions sampled for each prompt.", kind="identity", at_least=2)
    max_new_tokens: int = setting(256, "Most tokens of a completion.", kind="identity", at_least=1)
    temperature: float = setting(1.0, "Sampling temperature. Evaluation is greedy.", kind="identity")
    clip: float = setting(0.2, "How far a token's probability may move on one rollout.", kind="identity", at_least=0)
    beta: float = setting(0.0, "The weight of the KL divergence from the reference.", kind="identity", at_least=0)
    reference_model: str | None = setting(None, "For --beta. Default: --model, as it is before training.")
    updates_per_rollout: int = setting(1, "Steps on each batch of completions.", kind="identity", at_least=1)
    generation_batch_size: int = setting(64, "Completions that a process samples at once.", at_least=1)
    samples: int = setting(3, "Completions to generate and print at the end.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature <= 0:
            raise ToolkitError(f"--temperature must be above 0, not {self.temperature}.")
        if self.reference_model and not self.beta:
            raise ToolkitError("--reference-model does nothing without --beta. Add that, or leave it out.")

    @property
    def rewards(self) -> list[str]:
        """Exact match is the default, and naming its column asks for it."""
        implied = EXACT_MATCH not in self.reward and (self.answer_column or not self.reward)
        return [*self.reward, *[EXACT_MATCH] * bool(implied)]
