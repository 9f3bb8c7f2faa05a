"""Finding the parts of a model, and replacing their functions for the length of a pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from toolkit.base import private
from toolkit.base.wrappers import unwrap


def base_of(model: Any) -> Any:
    """Return the model inside peft's wrapper, or `model` if it has no wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the blocks of a transformers model, in order. Other models have none."""
    blocks = []
    for part in model.children():
        is_block = any(base.__name__ == "GradientCheckpointingLayer" for base in type(part).__mro__)
        blocks += [part] if is_block else blocks_of(part)
    return blocks


def output_layer(model: Any) -> nn.Module | None:
    """Return the layer that turns hidden states into logits over the vocabulary, if the model names one."""
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def has_own_head(model: Any) -> bool:
    """Return whether the output layer is not tied to the embeddings. Flan-T5's is not, whatever its config says."""
    head = model.get_output_embeddings()
    return head is not None and head.weight is not model.get_input_embeddings().weight


def layers_in_4_bits(model: nn.Module) -> dict[str, Any]:
    return {name: part for name, part in model.named_modules() if hasattr(part, "quant_storage")}


def has_experts(model: nn.Module) -> bool:
    return any("experts" in name for name, _ in model.named_modules())


def layerdrop_of(model: nn.Module) -> float:
    """Return the probability that a layer is skipped in training."""
    holders = [*model.modules(), getattr(model, "config", None)]  # wav2vec2 reads the rate from its config
    rates = (getattr(holder, "layerdrop", None) for holder in holders)
    return max((rate for rate in rates if isinstance(rate, float)), default=0.0)


def is_stock(module: nn.Module) -> bool:
    """Return whether the module runs only code from transformers, peft and torch."""
    libraries = ("transformers.", "peft.", "torch.")
    return all(type(part).__module__.startswith(libraries) and "forward" not in vars(part) for part in module.modules())


def is_compiled(model: nn.Module) -> bool:
    """Return whether `torch.compile` has been applied to the model or to a part of it."""
    return any(
        private.COMPILED_ORIGINAL in vars(part)[private.SUBMODULES] or private.is_compiled_in_place(part)
        for part in model.modules()
    )


def attention_of(model: Any) -> str:
    """Return transformers' name for the model's attention function, or "" if it has none."""
    return getattr(getattr(model, "config", None), private.ATTENTION, None) or ""


def attention_configs(model: nn.Module) -> list[Any]:
    """Return the configs of the model and of those parts that use the same attention function."""
    holders = (part for part in model.modules() if "config" in vars(part) and attention_of(part) == attention_of(model))
    return list({id(part.config): part.config for part in holders}.values())


@contextmanager
def use_attention(configs: list[Any], name: str) -> Iterator[None]:
    """Switch the configs to another of transformers' attention functions, and back on exit."""
    before = vars(configs[0])[private.ATTENTION]
    for config in configs:
        vars(config)[private.ATTENTION] = name
    try:
        yield
    finally:
        for config in configs:
            vars(config)[private.ATTENTION] = before


@contextmanager
def patch_forward(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Make each module run the given function in place of its `forward`. Its hooks run as before."""
    before = {module: vars(module)["forward"] for module in forwards if "forward" in vars(module)}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]
        for module, forward in before.items():
            vars(module)["forward"] = forward


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the model without wrappers around it or its parts, so that its weights have their plain names."""
    model = unwrap(model)
    tables = [vars(parent)[private.SUBMODULES] for parent in model.modules()]
    places = [(table, name, part) for table in tables for name, part in table.items() if part is not None]
    for table, name, part in places:
        table[name] = unwrap(part)
    try:
        yield model
    finally:
        for table, name, part in places:
            table[name] = part
