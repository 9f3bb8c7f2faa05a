"""What `--help` says about a `Settings` class: the order of its flags, their headings and their defaults."""

import re
import typing
from contextlib import suppress
from dataclasses import MISSING
from typing import Any, Literal

from toolkit.settings.fields import default_of, describe, with_flags, without_none

COMMON = "data eval_data model output_dir epochs steps batch_size learning_rate lora_rank preview predict"
PLACEHOLDERS = {"data": "SOURCE", "predict": "SOURCE", "dir": "FOLDER", "checkpoint": "FOLDER", "every": "N|epoch"}
PLACEHOLDERS |= dict.fromkeys(["model", "tokenizer", "teacher", "column", "columns", "hub"], "NAME")
OWN = "Other flags of this recipe"
GROUPS = {
    "Reading the data": "data eval_data max_length where ignore_columns weights allow_overlap encoding delimiter "
    "header quoting cache_dir preview prepare_only",
    "The model": "model revision tokenizer dropout attention freeze add_tokens special_tokens",
    "LoRA": "lora_rank lora_alpha lora_targets lora_dropout quantize merge_adapter adapter_only merge_dtype",
    "Training": "epochs steps batch_size learning_rate seed optimizer schedule warmup decay_share min_lr_ratio "
    "embedding_lr_ratio weight_decay betas muon_momentum max_grad_norm max_skipped whole_batch",
    "Evaluating and predicting": "eval_every eval_limit final_eval_limit metric best_metric higher_is_better patience "
    "eval_only predict predict_format",
    "Saving and resuming": "output_dir overwrite allow_change from_checkpoint stop_after time_limit save_every "
    "save_minutes keep_last keep_every background_saves export push_to_hub",
    "Speed and memory": "micro_batch_size precision gradient_checkpointing shard shard_group_size compile fast_paths "
    "tf32 hub_kernels deterministic threads workers",
    "Logging": "log_every log_with profile",
}


def grouped_flags(cls: type, description: str = "") -> dict[str, dict[str, str]]:
    """Return each flag's help, by heading and by the setting's name.

    The first heading has the flags that most runs need: the `COMMON` ones, the required ones, and those that the
    examples in the `description` use. The second has the recipe's other flags, which are those in none of the `GROUPS`.
    """
    texts = flag_texts(cls)
    required = [name for name in texts if default_of(cls, name) is MISSING]
    in_examples = [name.replace("-", "_") for name in re.findall(r"--([\w-]+)", description)]
    groups = {heading: names.split() for heading, names in GROUPS.items()}
    own = [name for name in texts if not any(name in names for names in groups.values())]
    groups = {"Flags that most runs need": [*required, *COMMON.split(), *in_examples], OWN: own} | groups
    return {heading: {name: texts.pop(name) for name in names if name in texts} for heading, names in groups.items()}


def flag_texts(cls: type) -> dict[str, str]:
    """Return each flag's help, which ends with its default."""
    plain = _computed_defaults(cls)
    with_lora = _computed_defaults(cls, lora_rank=8)
    texts = {}
    for name, (hint, about) in with_flags(cls).items():
        text, _, described = about["help"].partition(" Default: ")
        default = default_of(cls, name)
        if default is MISSING:
            text += " Required."
        elif default not in (None, "", []) and (default is not False or hint == bool | None):
            text += f" Default: {_as_typed(default)}."
        elif described:
            text += f" Default: {described}"
        elif plain.get(name) is not None:
            other = with_lora.get(name, plain[name])
            text += f" Default: {_as_typed(plain[name])}"
            text += "." if other == plain[name] else f", or {_as_typed(other)} with --lora-rank."
        texts[name] = text.strip()
    return texts


def placeholder(name: str, hint: Any) -> str:
    """Return what stands for a flag's value: its choices, N for a whole number, X for any number, or a word."""
    hint = without_none(hint)
    if typing.get_origin(hint) in (list, tuple):
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is Literal:
        return "|".join(map(str, typing.get_args(hint)))
    word = name.rpartition("_")[2]
    return {int: "N", float: "X"}.get(hint) or PLACEHOLDERS.get(word, "VALUE")


def _computed_defaults(cls: type, **values: Any) -> dict[str, Any]:
    """Return what a recipe's `defaults` method gives. The class's own checks do not run."""
    settings: Any = object.__new__(cls)
    vars(settings).update({name: default_of(cls, name) for name in describe(cls)} | values)
    with suppress(Exception):  # The class may lack the method, or the method may need a required flag.
        return dict(settings.defaults())
    return {}


def _as_typed(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
