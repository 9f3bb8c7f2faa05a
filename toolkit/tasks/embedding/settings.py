"""The flags of `recipes/embed.py`."""

from dataclasses import dataclass

from toolkit.base.errors import ToolkitError
from toolkit.settings.fields import setting
from toolkit.settings.finetuning import FinetuneSettings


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
    scale: float = setting(20.0, "What cosines are multiplied by: one over the temperature.", kind="identity")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale <= 0:
            raise ToolkitError(f"--scale must be above 0, not {self.scale}.")
