"""How much arithmetic training needs, and how fast the device can do it."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from toolkit.base.wrappers import unwrap
from toolkit.models.blocks import output_layer


@dataclass(frozen=True)
class Flops:
    """The cost of a model's matrix products, forward and backward. Padding and recomputation do not count."""

    per_token: float
    per_target: float

    @staticmethod
    def of(model: nn.Module, length: float) -> "Flops":
        """Count for examples of `length` tokens. Each use of a weight costs 6 FLOPs, or 4 if it is frozen."""
        inner: Any = unwrap(model)
        config = inner.config.get_text_config() if hasattr(getattr(inner, "config", None), "get_text_config") else None
        head = output_layer(inner)
        tables = {part.weight for part in inner.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)}
        last = set(head.parameters()) if head is not None else set()

        def cost(weight: nn.Parameter) -> float:
            return weight.numel() * (6 if weight.requires_grad else 4) if weight.ndim > 1 else 0

        per_token = 0.0
        for name, weight in inner.named_parameters():
            if weight not in tables and weight not in last:
                chosen = getattr(config, "num_experts_per_tok", None) if "experts" in name else None
                per_token += cost(weight) * (chosen / len(weight) if chosen and weight.ndim == 3 else 1)
        if getattr(config, "is_encoder_decoder", False):
            per_token /= 2  # a token goes through either the encoder or the decoder
        attention = 12 * getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0) * length
        return Flops(per_token + attention, sum(map(cost, last)))

    def __call__(self, tokens: float, targets: float) -> float:
        return self.per_token * tokens + self.per_target * targets


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float = 0.3) -> float:
    """Return the FLOP/s of the fastest of a few square matrix products. Utilisation is measured against this."""
    size = 1024 if device.type == "cpu" else 8192
    tile = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    matrix = tile.repeat(size // 1024, size // 1024)  # zeros would run faster than real data does
    result = torch.empty_like(matrix)
    times = list[float]()
    while len(times) < 3 or sum(times[1:]) < seconds:  # the first may load the kernel
        started = synchronised_time(device)
        torch.mm(matrix, matrix.T, out=result)
        times.append(synchronised_time(device) - started)
    return 2 * size**3 / min(times)


def synchronised_time(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()
