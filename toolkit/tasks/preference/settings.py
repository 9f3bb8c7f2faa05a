"""The flags of `recipes/preference.py`."""

from dataclasses import dataclass

from toolkit.base.errors import ToolkitError
from toolkit.settings.fields import setting
from toolkit.tasks.chat.settings import ChatSettings


@dataclass(kw_only=True)
class PreferenceSettings(ChatSettings):
    UNUSED = ("text_column",)

    chosen_column: str | None = setting(None, "The column of preferred replies. Default: detected.")
    rejected_column: str | None = setting(None, "The column of the other replies. Default: detected.")
    beta: float = setting(0.1, "The higher, the closer the model stays to its reference.", kind="identity")
    reference_model: str | None = setting(None, "Default: --model as it is before training.", kind="identity")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta <= 0:
            raise ToolkitError(f"--beta must be above 0, not {self.beta}.")
