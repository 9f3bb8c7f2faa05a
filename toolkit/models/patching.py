"""Replacing a model's forward functions for a while, and seeing through what `torch.compile` has replaced."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from toolkit.base import private
from toolkit.base.private import COMPILED_ORIGINAL, SUBMODULES
from toolkit.base.wrappers import unwrap


def is_compiled(model: nn.Module) -> bool:
    """Whether `torch.compile` has been applied to the model or to a part of it."""
    parts = model.modules()
    return any(COMPILED_ORIGINAL in vars(part)[SUBMODULES] or private.is_compiled_in_place(part) for part in parts)


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[nn.Module]:
    """The model with no wrapper around it or any of its parts, for code that goes by their names."""
    model = unwrap(model)
    tables = [vars(parent)[SUBMODULES] for parent in model.modules()]
    places = [(table, name, part) for table in tables for name, part in table.items() if part is not None]
    for table, name, part in places:
        table[name] = unwrap(part)
    try:
        yield model
    finally:
        for table, name, part in places:
            table[name] = part


@contextmanager
def forward_replaced(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Inside, each module runs the given function in place of its `forward`. Its hooks run as before."""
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
