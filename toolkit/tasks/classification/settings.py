"""The flags of `recipes/classify.py`."""

from dataclasses import dataclass
from typing import Literal

from toolkit.settings.fields import setting
from toolkit.settings.finetuning import LabelSettings, Task


@dataclass(kw_only=True)
class ClassSettings(LabelSettings):
    """The settings of any task that gives an input one label, several labels or a number."""

    label_column: str | None = setting(None, "The column of labels, or several of 0 and 1: a,b,c. Default: detected.")
    label_separator: str | None = setting(None, "What separates several labels in one cell. Default: detected.")
    decimal_mark: Literal["point", "comma"] | None = setting(None, "The mark before decimals. Default: detected.")
    drop_labels: list[str] = setting(
        [], "Leave out the rows that have one of these labels, or none; '' for only those."
    )
    keep_labels: list[str] = setting([], "Labels such as NA or -1 that are real, and do not stand for a missing one.")
    task: Task | None = setting(None, "binary has one output, as a reranker has. Default: detected.", kind="identity")
    standardize: bool = setting(True, "Train a regression on targets of mean 0 and variance 1.", kind="identity")
    strict_labels: bool = setting(True, "Whether data that could be read in two ways is refused.", has_flag=False)


@dataclass(kw_only=True)
class ClassifySettings(ClassSettings):
    text_pair_column: str | None = setting(None, "The column of each pair's second text. Default: detected.")
