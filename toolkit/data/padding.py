"""Padding sequences of tokens to one length, and removing that padding."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from toolkit.base.errors import ToolkitError

IGNORED = -100


def unpadded(example: Any, *optional: str) -> dict[str, Tensor]:
    """Return the example's `input_ids` and its `optional` fields, without the positions that are masked out."""
    if not isinstance(example, Mapping):
        raise ToolkitError(f"An example must be a dict with input_ids, not a {type(example).__name__}.")
    if "input_ids" not in example:
        raise ToolkitError(f"An example has {', '.join(map(str, example))} but no input_ids. Tokenise the data first.")
    fields = {name: _integers(example[name]) for name in ("input_ids", "attention_mask", *optional) if name in example}
    for name, values in fields.items():
        if values.ndim != 1:
            raise ToolkitError(f"An example's {name} has shape {list(values.shape)}. Give one flat sequence.")
        if len(values) != len(fields["input_ids"]):
            raise ToolkitError(f"An example has {len(fields['input_ids'])} input_ids but {len(values)} {name}.")
    mask = fields.pop("attention_mask", None)
    return fields if mask is None else {name: values[mask.bool()] for name, values in fields.items()}


def pad(sequences: Iterable[Any], value: int, side: str = "right") -> Tensor:
    """Return the sequences as a new tensor of shape [batch, longest]."""
    return pad_sequence([_integers(ids) for ids in sequences], batch_first=True, padding_value=value, padding_side=side)


def padded_inputs(sequences: list[Any], pad_id: int, side: str = "right") -> dict[str, Tensor]:
    """Return the padded `input_ids` and their `attention_mask`."""
    mask = pad(([1] * len(ids) for ids in sequences), 0, side)
    return {"input_ids": pad(sequences, pad_id, side), "attention_mask": mask}


def _integers(values: Any) -> Tensor:
    return values.long() if isinstance(values, Tensor) else torch.tensor(values, dtype=torch.long)
