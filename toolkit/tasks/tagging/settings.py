"""The flags of `recipes/tag.py`."""

from dataclasses import dataclass

from toolkit.settings.fields import setting
from toolkit.settings.finetuning import LabelSettings


@dataclass(kw_only=True)
class TagSettings(LabelSettings):
    label_column: str | None = setting(None, "The column of tags; in CoNLL, its number. Default: detected.")
    outside_tag: list[str] = setting(
        [], "Tags of words outside any span, to read as O. Add O if the rest are entities."
    )
    strict_labels: bool = setting(True, "Whether data that could be read in two ways is refused.", has_flag=False)
