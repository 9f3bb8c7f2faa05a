"""How a dataclass field becomes a setting: its flag, its type, its limits, and what a change on resume means."""

import inspect
import math
import operator
import os
import types
import typing
from collections.abc import Container, Mapping
from dataclasses import MISSING, field, fields, is_dataclass
from functools import cache
from typing import Any, Literal

from toolkit.base.errors import ToolkitError

Kind = Literal["identity", "schedule", "free", "action"]
Interval = int | Literal["epoch"]  # a number of steps, or one pass over the data
LIMITS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


def setting(default: Any, help: str = "", *, kind: Kind | None = None, has_flag: bool = True, **limits: float) -> Any:
    """Declare a field of a `Settings` class, with the `help` that its flag shows.

    For example, `gamma: float = tk.setting(2.0, "Focal loss exponent.", kind="identity", at_least=0)` adds `--gamma`.
    A field that overrides another inherits whatever is left out here.

    The `kind` says what a resume allows. An "identity" setting must not change, a "schedule" setting changes only with
    --allow-change, and a "free" setting (the default) may always change. An "action" is for one launch, and not saved.

    A setting without a flag is a fact that a run stores about itself, such as the rule for its held-out part.
    The `limits` on a number are `at_least`, `above`, `at_most` and `below`.
    """
    for name in limits.keys() - LIMITS.keys():
        raise TypeError(f"setting() got an unexpected keyword argument {name!r}")
    given = {"help": help or None, "kind": kind, "has_flag": None if has_flag else False, **limits}
    metadata = {key: value for key, value in given.items() if value is not None}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class InMemory(str):
    """Holds data that was given as a Python object. As a string, it describes the data in messages and config.json."""

    ENDING = ", given from Python>"
    rows: Any

    @classmethod
    def of(cls, rows: Any) -> "InMemory":
        sized = hasattr(rows, "__len__") and not isinstance(rows, Mapping)
        size = f" of {len(rows):,} row{'s' * (len(rows) != 1)}" if sized else ""
        given = cls(f"<{type(rows).__name__}{size}{cls.ENDING}")
        given.rows = rows
        return given

    def __eq__(self, other: object) -> bool:
        return self.rows is other.rows if isinstance(other, InMemory) else str(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def describe(cls: type) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Return each field's type, with the options that `setting` gave it in this class or in a base class."""
    return dict(_describe(cls))


@cache
def _describe(cls: type) -> dict[str, tuple[Any, dict[str, Any]]]:
    hints = typing.get_type_hints(cls)
    # A recipe that declares `eval_every: int = 100` still accepts "epoch".
    hints |= {name: Interval for name in ("eval_every", "save_every") if hints.get(name) is int}
    about: dict[str, dict[str, Any]] = {item.name: {"kind": "free", "help": ""} for item in fields(cls)}
    for base in reversed(cls.__mro__):
        _require_fields(base, about)
        for name, item in vars(base).get("__dataclass_fields__", {}).items():
            about.get(name, {}).update(item.metadata)
    return {name: (hints[name], about[name]) for name in about if not name.startswith("_")}


def default_of(cls: Any, name: str) -> Any:
    """Return a field's default, which is `MISSING` if the field is required."""
    item = cls.__dataclass_fields__[name]
    return item.default if item.default_factory is MISSING else item.default_factory()


def with_flags(cls: type) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Return the part of `describe(cls)` that the command line offers."""
    unused = getattr(cls, "UNUSED", ())
    return {name: item for name, item in describe(cls).items() if item[1].get("has_flag", True) and name not in unused}


def _require_fields(cls: type, inherited: Container[str]) -> None:
    """Refuse a new default that is not a dataclass field, because Python would silently keep the old default."""
    annotated = [name for name, hint in inspect.get_annotations(cls).items() if "ClassVar" not in str(hint)]
    if annotated and "__dataclass_fields__" not in vars(cls) and is_dataclass(cls):
        raise ToolkitError(
            f"{cls.__name__}.{annotated[0]} would be ignored. Put @dataclass(kw_only=True) on the class."
        )
    for name in vars(cls):
        if name in inherited and name not in annotated:
            raise ToolkitError(f"{cls.__name__}.{name} would be ignored. Give it a type, as in `{name}: ... = ...`.")


def values_of(settings: Any, *kinds: Kind) -> dict[str, Any]:
    """Return the settings of the given kinds, as JSON would hold them."""
    names = [name for name, (_, about) in describe(type(settings)).items() if about["kind"] in kinds]
    return {name: as_json(getattr(settings, name)) for name in names}


def as_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return str(value) if isinstance(value, InMemory) else value


def without_none(hint: Any) -> Any:
    """Return `T` for the type `T | None`, and `Any` for a union of several types."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        kept = [option for option in typing.get_args(hint) if option is not type(None)]
        return kept[0] if len(kept) == 1 else Any
    return hint


def convert(value: Any, hint: Any, name: str) -> Any:
    """Convert a value from a flag, a config file or Python to the field's type."""
    wanted = without_none(hint)
    origin = typing.get_origin(wanted)
    parts = typing.get_args(wanted)
    if value is None and wanted is not hint:
        return None
    if hint == Interval:
        is_word = str(value).strip().lower() == "epoch"
        return "epoch" if is_word else _number(value, int, name, "whole number or epoch")
    if origin is list:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return [convert(item, parts[0], name) for item in items]
    if origin is tuple:
        items = " ".join(map(str, value if isinstance(value, list | tuple) else [value])).replace(",", " ").split()
        parts = parts[:1] * len(items) if parts[-1] is Ellipsis else parts
        if len(items) != len(parts):
            raise ToolkitError(f"{flag(name)} takes {len(parts)} values, not {len(items)}.")
        return tuple(convert(item, part, name) for item, part in zip(items, parts, strict=True))
    if origin is Literal:
        for choice in parts:
            if str(value).strip().lower() == str(choice).lower():
                return choice
        raise ToolkitError(f"{flag(name)} must be one of {', '.join(map(str, parts))}, not {value!r}.")
    if wanted in (int, float):
        return _number(value, wanted, name, "whole number" if wanted is int else "number")
    if wanted is bool and not isinstance(value, bool):
        raise ToolkitError(f"{flag(name)} must be true or false, not {value!r}.")
    if wanted is str and not isinstance(value, InMemory):
        if value is None or isinstance(value, bool | list | tuple | Mapping):
            raise ToolkitError(f"{flag(name)} must be a string, not {value!r}.")
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    return value


def _number(value: Any, wanted: type, name: str, words: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number) or (wanted is int and not number.is_integer()):
        raise ToolkitError(f"{flag(name)} must be a {words}, not {value!r}.")
    if wanted is int and str(value).isdigit():
        return int(value)  # A float would round a seed above 2**53.
    return wanted(number)


def check_limits(value: Any, about: Mapping[str, Any], name: str) -> None:
    """Refuse a number, or any number in a list, that is outside the limits of its setting."""
    for number in value if isinstance(value, list | tuple) else [value]:
        for limit, holds in LIMITS.items():
            if limit in about and isinstance(number, int | float) and not holds(number, about[limit]):
                raise ToolkitError(f"{flag(name)} must be {limit.replace('_', ' ')} {about[limit]}, not {number}.")
