"""Rows of tokens, with their padding and without."""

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
    row = {name: _integers(example[name]) for name in ("input_ids", "attention_mask", *optional) if name in example}
    for name, values in row.items():
        if values.ndim != 1:
            raise ToolkitError(f"An example's {name} has shape {list(values.shape)}. Give one flat sequence.")
        if len(values) != len(row["input_ids"]):
            raise ToolkitError(f"An example has {len(row['input_ids'])} input_ids but {len(values)} {name}.")
    mask = row.pop("attention_mask", None)
    return row if mask is None else {name: values[mask.bool()] for name, values in row.items()}


def pad(rows: Iterable[Any], value: int, side: str = "right") -> Tensor:
    """Return the rows as a new tensor of shape [batch, longest]."""
    return pad_sequence([_integers(row) for row in rows], batch_first=True, padding_value=value, padding_side=side)


def padded_inputs(rows: list[Any], pad_id: int, side: str = "right") -> dict[str, Tensor]:
    return {"input_ids": pad(rows, pad_id, side), "attention_mask": pad(([1] * len(row) for row in rows), 0, side)}


def _integers(values: Any) -> Tensor:
    return values.long() if isinstance(values, Tensor) else torch.tensor(values, dtype=torch.long)
