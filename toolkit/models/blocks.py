"""The parts of a transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from toolkit.base.private import ATTENTION


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Its transformer blocks, in order. Other models have none."""

    def is_block(part: nn.Module) -> bool:
        return any(base.__name__ == "GradientCheckpointingLayer" for base in type(part).__mro__)

    return [block for part in model.children() for block in ([part] if is_block(part) else blocks_of(part))]


def output_layer(model: Any) -> nn.Module | None:
    """What turns hidden states into logits over the vocabulary, if the model names it."""
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def attention_of(model: Any) -> str:
    """The name of its attention function in transformers, or "" if it has none."""
    return getattr(getattr(model, "config", None), ATTENTION, None) or ""


def attention_configs(model: nn.Module) -> list[Any]:
    """Return the configs of the model and of those parts that use the same attention function."""
    holders = (part for part in model.modules() if "config" in vars(part) and attention_of(part) == attention_of(model))
    return list({id(part.config): part.config for part in holders}.values())


@contextmanager
def attention_named(configs: list[Any], name: str) -> Iterator[None]:
    """Use another of transformers' attention functions for a while."""
    before = vars(configs[0])[ATTENTION]
    for config in configs:
        vars(config)[ATTENTION] = name
    try:
        yield
    finally:
        for config in configs:
            vars(config)[ATTENTION] = before


def has_experts(model: nn.Module) -> bool:
    return any("experts" in name for name, _ in model.named_modules())


def layerdrop_of(model: nn.Module) -> float:
    """The probability that a layer is skipped in training."""
    rates = (getattr(part, "layerdrop", None) for part in model.modules())
    return max((rate for rate in rates if isinstance(rate, float)), default=0.0)


def is_stock(module: nn.Module) -> bool:
    """Whether all its code is that of transformers, peft and torch."""
    libraries = ("transformers.", "peft.", "torch.")
    return all(type(part).__module__.startswith(libraries) and "forward" not in vars(part) for part in module.modules())
