"""What is saved of a peft model. Nothing here imports peft, which is slow to load."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

CONFIG_FOLDER = "config"  # a config.json beside an adapter would make transformers look for whole weights there


def frozen_base(model: nn.Module, entries: dict[str, Any]) -> dict[str, Tensor]:
    """Those of the `state_dict(keep_vars=True)` entries that an adapter leaves alone; none if there is no adapter.

    They are the frozen weights and quantisation tables. Buffers that training can move, such as batch norm's, are not.
    """
    if not hasattr(model, "peft_config"):
        return {}
    moving = {buffer for buffer in model.buffers() if buffer.ndim < 2}
    tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    return {key: value for key, value in tensors.items() if not value.requires_grad and value not in moving}


def export_adapter(model: Any, folder: Path, *, merge: bool) -> None:
    """The adapter and the model's config, which has the label names; or, if `merge`, a whole model in fp32."""
    if merge:
        # A copy, since training may go on. In fp32, since bf16 would round most of a small update away.
        plain = (weight for weight in model.parameters() if type(weight) is nn.Parameter and weight.is_floating_point())
        copies = {id(w): nn.Parameter(w.detach().to("cpu", torch.float32, copy=True), w.requires_grad) for w in plain}
        copy.deepcopy(model, copies).merge_and_unload().save_pretrained(folder)
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
        model.save_pretrained(folder)
    base = model.get_base_model()
    if hasattr(getattr(base, "config", None), "save_pretrained"):
        config = copy.deepcopy(base.config)
        config.architectures = [type(base).__name__]
        config.save_pretrained(folder / CONFIG_FOLDER)
    if getattr(base, "generation_config", None) is not None:
        base.generation_config.save_pretrained(folder)
