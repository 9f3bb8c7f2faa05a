"""The flags for models and data, which every recipe has."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from toolkit.base.errors import ToolkitError
from toolkit.base.run_files import MARKER
from toolkit.settings.fields import InMemory, setting
from toolkit.settings.presets import PRESETS
from toolkit.settings.run import Settings

DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " ", "pipe": "|"}


@dataclass(kw_only=True)
class RecipeSettings(Settings):
    """The flags for models and data, which mean the same in every recipe."""

    model: str = setting("", "Hub id or folder.", kind="identity")
    revision: str | None = setting(None, "The model's branch, tag or commit on the Hub.", kind="identity")
    tokenizer: str | None = setting(None, "Hub id or folder. Default: the model's.")
    dropout: float | None = setting(None, "Overrides every dropout rate of the model.", kind="identity", at_least=0)
    attention: str | None = setting(None, "Attention implementation, such as sdpa or eager.")
    data: list[str] = setting([], "Files, folders, globs or Hub data sets.")
    weights: list[float] = setting([], "Mix the sources of --data in these proportions, not by their sizes.")
    eval_data: list[str] = setting([], "Sets to score, each apart. Default: a held-out part of --data.")
    text_column: str | None = setting(None, "The column of text, or several to join: a,b. Default: detected.")
    where: list[str] = setting([], "Read only the rows in which COLUMN=VALUE.")
    ignore_columns: list[str] = setting([], "Columns to leave unused, by name or pattern; '*' for all the unused ones.")
    allow_overlap: bool = setting(
        False, "Also train on the inputs that the evaluation data has, to overfit on purpose."
    )
    held_out_by: Literal["text", "words", "tokens"] = setting(
        "tokens",
        "What two inputs must share to fall on one side of the held-out split.",
        kind="identity",
        has_flag=False,
    )
    scores_held_out: bool = setting(
        False, "Whether --eval-only scores the held-out part of a run's own data.", kind="action", has_flag=False
    )
    folders_have_splits: bool = setting(
        True, "Whether a folder's file names tell what to train on.", kind="identity", has_flag=False
    )
    splits_as_exported: bool = setting(
        True, "Whether text is split as AutoTokenizer will split it for the export.", kind="identity", has_flag=False
    )
    keeps_towers: bool = setting(True, "Whether a multimodal model is loaded whole.", kind="identity", has_flag=False)
    encoding: str | None = setting(None, "Encoding of the data files. Default: detected.")
    delimiter: str | None = setting(None, "What separates a table's columns, such as ; or tab. Default: detected.")
    header: bool | None = setting(None, "Whether a table's first row names its columns. Default: detected.")
    quoting: bool | None = setting(
        None, "Whether quote marks enclose a table's fields, or are text. Default: detected."
    )
    cache_dir: str | None = setting(None, "Where prepared data is kept. Default: toolkit/ under HF_HOME.")
    max_length: int | None = setting(None, "Tokens per example.", kind="identity", at_least=4)
    prepare_only: bool = setting(False, "Fill the data cache and exit.", kind="action")
    eval_only: bool = setting(False, "Score --model with its weights, and train nothing.", kind="action")

    def __post_init__(self) -> None:
        self.data = data_sources(self.data)
        self.eval_data = data_sources(self.eval_data)
        super().__post_init__()
        if self.delimiter is not None:
            self.delimiter = DELIMITER_NAMES.get(self.delimiter.lower(), self.delimiter)
            if len(self.delimiter) != 1 or self.delimiter in '"\r\n':
                raise ToolkitError(f"--delimiter is one character other than a quote, or tab, not {self.delimiter!r}.")
        if self.eval_only and self.push_to_hub:
            raise ToolkitError("--eval-only exports nothing to upload. Leave out --push-to-hub.")
        self.model = self.model.rstrip("/") or self.model
        is_a_run = os.path.exists(os.path.join(os.path.expanduser(self.model), MARKER))
        if self.model and is_a_run and self.model not in PRESETS:
            raise ToolkitError(f"--model {self.model} is a run's folder. Its export is {self.model}/model.")
        if any(weight <= 0 for weight in self.weights):
            raise ToolkitError("--weights must all be above 0. To drop a source, take it out of --data.")
        if self.dropout is not None and self.dropout >= 1:
            raise ToolkitError(f"--dropout must be below 1, not {self.dropout}.")


def data_sources(value: Any) -> Any:
    """Wraps each data set, DataFrame or list of records, and leaves names to `convert`."""

    def is_record(item: Any) -> bool:
        first = next(iter(item), None) if isinstance(item, list | tuple) else None
        is_turn = isinstance(first, Mapping) and ("role" in first or "from" in first)
        return type(item).__name__ != "DatasetDict" and (isinstance(item, Mapping) or is_turn or isinstance(first, int))

    if isinstance(value, list | tuple) and not (value and is_record(value[0])):
        return [InMemory.of(item) if _holds_rows(item) else item for item in value]
    return InMemory.of(value) if _holds_rows(value) else value


def _holds_rows(value: Any) -> bool:
    return not isinstance(value, str | bytes) and (hasattr(value, "__iter__") or hasattr(value, "__len__"))
