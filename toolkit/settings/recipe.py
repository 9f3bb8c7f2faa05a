"""The settings that recipes share: the model and its presets, the data, and fine-tuning."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from toolkit.base.errors import ToolkitError
from toolkit.base.run_folder import MARKER
from toolkit.settings.fields import InMemory, flag, setting
from toolkit.settings.run import Settings

DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " ", "pipe": "|"}


@dataclass(frozen=True)
class Preset:
    """Names an architecture to pretrain, with the training settings that suit it."""

    layers: int
    width: int
    head_size: int
    vocab_size: int
    max_length: int
    batch_size: int
    learning_rate: float  # for --init stock
    steps: int | None = None  # None means one epoch


PRESETS = {
    "tiny": Preset(4, 128, 32, 4096, 256, 8, 5e-3, steps=350),
    "15m": Preset(6, 384, 64, 8192, 512, 32, 3e-3),
    "50m": Preset(12, 512, 64, 16384, 1024, 64, 2e-3),
    "125m": Preset(13, 768, 64, 32768, 1024, 256, 1.5e-3),
    "350m": Preset(24, 1024, 64, 32768, 2048, 256, 1e-3),
    "1b": Preset(18, 2048, 128, 32768, 2048, 512, 6e-4),
}


def find_preset(name: str) -> Preset | None:
    """Return the entry of `PRESETS` with this name. Return None if there is none, or a model's folder has the name."""
    has_config = any(os.path.exists(os.path.join(name, file)) for file in ("config.json", "adapter_config.json"))
    return None if has_config and not os.path.exists(os.path.join(name, MARKER)) else PRESETS.get(name)


@dataclass(kw_only=True)
class RecipeSettings(Settings):
    """`Settings` with the flags for a model and its data, such as `--model` and `--data`. Every recipe has them."""

    model: str = setting("", "Hub id or folder of the model.", kind="identity")
    revision: str | None = setting(None, "Branch, tag or commit of the model on the Hub.", kind="identity")
    tokenizer: str | None = setting(None, "Hub id or folder of the tokenizer. Default: the model's tokenizer.")
    dropout: float | None = setting(
        None,
        "Set every dropout rate of the model to this. Default: the model's rates.",
        kind="identity",
        at_least=0,
        below=1,
    )
    attention: str | None = setting(None, "Attention implementation, such as sdpa or eager.")
    data: list[str] = setting([], "Files, folders, patterns or Hub data sets to train on.")
    weights: list[float] = setting(
        [], "Proportions in which to mix the sources of --data, such as 3 1. Default: their sizes.", above=0
    )
    eval_data: list[str] = setting(
        [], "Data to evaluate on. Several sources are also scored one by one. Default: a held-out part of --data."
    )
    text_column: str | None = setting(None, "Text column, or several to join as a,b. Default: detected.")
    where: list[str] = setting([], "Read only the rows that match a condition such as language=en.")
    ignore_columns: list[str] = setting([], "Names or patterns of columns to ignore. '*' ignores every unused column.")
    allow_overlap: bool = setting(False, "Also train on inputs that are in the evaluation data, to overfit on purpose.")
    encoding: str | None = setting(None, "Encoding of the data files. Default: detected.")
    delimiter: str | None = setting(None, "Column delimiter of a table, such as ; or tab. Default: detected.")
    header: bool | None = setting(None, "Whether a table's first row names its columns. Default: detected.")
    quoting: bool | None = setting(None, "Whether quotation marks in a table enclose its fields. Default: detected.")
    cache_dir: str | None = setting(None, "Folder for prepared data. Default: toolkit/ under HF_HOME.")
    max_length: int | None = setting(
        None, "Maximum tokens per example. Default: the model's limit, up to 1,024.", kind="identity", at_least=4
    )
    prepare_only: bool = setting(False, "Read and tokenise the data into the cache, and exit.", kind="action")
    eval_only: bool = setting(
        False, "Score --model, or the finished run in --output-dir, without training.", kind="action"
    )

    # These have no flags. They are set from the saved run that a command uses.
    held_out_by: Literal["text", "words", "tokens"] = setting(
        "tokens", "What keeps two inputs on one side of the held-out split.", kind="identity", has_flag=False
    )
    scores_held_out: bool = setting(False, "Score only the run's held-out part.", kind="action", has_flag=False)
    folders_have_splits: bool = setting(True, "Read splits from the names of files.", kind="identity", has_flag=False)
    splits_as_exported: bool = setting(True, "Split text as AutoTokenizer will.", kind="identity", has_flag=False)
    keeps_towers: bool = setting(True, "Load all parts of a multimodal model.", kind="identity", has_flag=False)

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


@dataclass(kw_only=True)
class FinetuneSettings(RecipeSettings):
    """`RecipeSettings` with the flags of every fine-tuning recipe, such as `--lora-rank` and `--predict`."""

    learning_rate: float = setting(None, "Peak learning rate.")
    lora_rank: int | None = setting(
        None, "Train a LoRA adapter of this rank, such as 16, which needs less memory.", kind="identity", at_least=1
    )
    lora_alpha: float | None = setting(
        None,
        "Scale the adapter's output by this value divided by the rank. Default: twice the rank.",
        kind="identity",
        above=0,
    )
    lora_targets: list[str] = setting(
        [], "Parts to adapt, such as q_proj or experts. '!NAME' excludes a part. Default: all-linear.", kind="identity"
    )
    adapts_towers: bool = setting(False, "Let all-linear reach vision towers.", kind="identity", has_flag=False)
    lora_dropout: float | None = setting(
        None, "Dropout rate of the adapter's input. Default: 0.", kind="identity", at_least=0, below=1
    )
    merge_adapter: bool = setting(False, "Export the merged model as well as the adapter.")
    adapter_only: bool = setting(False, "Export only the adapter, even if peft is then needed to load it.")
    merge_dtype: Literal["fp32", "bf16", "fp16", "base"] = setting(
        "fp32", "Precision of the merged model. base keeps that of --model. 16 bits may lose small updates."
    )
    add_tokens: list[str] = setting([], "Tokens to add to the tokenizer and the model.", kind="identity")
    special_tokens: bool = setting(False, "Mark --add-tokens as special, so that decoding skips them.", kind="identity")
    trains_stop_tokens: bool = setting(True, "With LoRA, also train new stop tokens.", kind="identity", has_flag=False)
    freeze: list[str] = setting([], "Names or patterns of parts to freeze, such as 'layer.[0-2]'.", kind="identity")
    metric: list[str] = setting(
        [], "Extra scores to compute. Each is file.py:function, or an `evaluate` module as NAME:config,option=value."
    )
    predict: list[str] = setting(
        [], "Write predictions for this data, using --model or the finished run in --output-dir."
    )
    predict_format: Literal["jsonl", "csv"] = setting(
        "jsonl", "Format of the predictions. csv writes a CSV file as well as the JSONL file."
    )
    returns_predictions: bool = setting(False, "Return predictions, and write none.", kind="action", has_flag=False)
    preview: bool = setting(False, "Show examples as the model will see them, and exit.", kind="action")

    def defaults(self) -> dict[str, Any]:
        """Return the `learning_rate` and `epochs` to use if the user gives none. A recipe overrides this."""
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
                raise ToolkitError(f"{flag(name)} does nothing without --lora-rank. Add --lora-rank.")
        if self.adapter_only and self.merge_adapter:
            raise ToolkitError(
                "--adapter-only and --merge-adapter conflict. Add --no-merge-adapter or --no-adapter-only."
            )


def data_sources(value: Any) -> Any:
    """Wrap each data set, DataFrame or list of records in `InMemory`. Names of files stay as they are."""
    if isinstance(value, list | tuple) and not (value and _is_record(value[0])):
        return [_wrapped(source) for source in value]
    return _wrapped(value)


def _wrapped(source: Any) -> Any:
    holds_rows = not isinstance(source, str | bytes) and (hasattr(source, "__iter__") or hasattr(source, "__len__"))
    return InMemory.of(source) if holds_rows else source


def _is_record(item: Any) -> bool:
    """Return whether `item` is one row of data: a dict, a conversation or a list of token ids."""
    if isinstance(item, Mapping):
        return type(item).__name__ != "DatasetDict"
    first = item[0] if isinstance(item, list | tuple) and item else None
    is_message = isinstance(first, Mapping) and ("role" in first or "from" in first)
    return is_message or isinstance(first, int)


def _split(values: list[str]) -> list[str]:
    return [name.strip() for names in values for name in names.split(",") if name.strip()]
