"""A model in the form that loads without this toolkit."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from toolkit.adapters import export_adapter
from toolkit.wrappers import uncompiled


def export_model(model: nn.Module, tokenizer: Any, folder: Path, *, merge: bool = False) -> None:
    """`save_pretrained` where the model has it; otherwise `model.safetensors`, for `load_state_dict`."""
    with uncompiled(model) as plain:
        if save_pretrained := getattr(plain, "save_pretrained", None):
            from toolkit.models import quiet_transformers  # a plain module's run never imports transformers

            with quiet_transformers():
                if hasattr(plain, "get_base_model"):
                    export_adapter(plain, folder, merge=merge)
                else:
                    save_pretrained(folder)
        else:
            # Copies, because safetensors refuses tied tensors, and strict loading wants both of their names.
            tensors = {name: value for name, value in plain.state_dict().items() if torch.is_tensor(value)}
            copies = {name: value.to("cpu", copy=True).contiguous() for name, value in tensors.items()}
            safetensors.torch.save_file(copies, folder / "model.safetensors")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
