"""A LoRA layer that makes fewer passes over its activations than peft's.

peft casts the input to fp32, which autocast then undoes, and scales and adds the adapter's output in two more passes.
Here the second matrix product adds its scaled result in place. Compiled blocks do not need this.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.base import private
from toolkit.models.blocks import is_compiled


def fused_forwards(model: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """Return a `forward` for each linear layer that has plain LoRA. DoRA and 4-bit layers keep their own."""
    if not hasattr(model, "peft_config") or is_compiled(model):
        return {}
    layers = filter(_is_plain_lora, model.modules())
    return {layer: partial(_forward, layer, private.hook_tables([*layer.modules()][1:])) for layer in layers}


def _is_plain_lora(layer: Any) -> bool:
    from peft.tuners.lora import Linear

    if type(layer) is not Linear or type(layer.base_layer) is not nn.Linear or layer.lora_variant:
        return False
    return not any(layer.lora_bias.values()) and not any("forward" in vars(part) for part in layer.modules())


def _forward(layer: Any, hooks: list[dict[int, Any]], inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run the layer. `hooks` are those on its parts, which have to see what peft's own `forward` gives them."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if args or kwargs or any(hooks) or not names or layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, inputs, *args, **kwargs)
    device = inputs.device.type
    rows = inputs.reshape(-1, inputs.shape[-1])
    if torch.is_autocast_enabled(device):
        rows = rows.to(torch.get_autocast_dtype(device))
    elif rows.dtype != layer.lora_A[names[0]].weight.dtype:
        return type(layer).forward(layer, inputs)
    result = layer.base_layer(rows)
    for name in names:
        reduced = layer.lora_A[name](layer.lora_dropout[name](rows))
        result.addmm_(reduced, layer.lora_B[name].weight.to(result.dtype).T, alpha=layer.scaling[name])
    return result.view(*inputs.shape[:-1], result.shape[1])
