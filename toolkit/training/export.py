"""A model in the form that loads without this toolkit."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from toolkit.wrappers import plain_name, unwrap


def export_model(model: nn.Module, tokenizer: Any, folder: Path) -> None:
    """`save_pretrained` where the model has it; otherwise `model.safetensors`, for `load_state_dict`."""
    inner: Any = unwrap(model)
    weights = {plain_name(name): value for name, value in inner.state_dict().items()}
    if hasattr(inner, "save_pretrained"):
        inner.save_pretrained(folder, state_dict=weights)
    else:
        # Copies, because safetensors refuses tied tensors, and strict loading wants both of their names.
        copies = {
            name: value.to("cpu", copy=True).contiguous() for name, value in weights.items() if torch.is_tensor(value)
        }
        safetensors.torch.save_file(copies, folder / "model.safetensors")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
