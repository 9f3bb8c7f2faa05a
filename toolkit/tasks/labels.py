"""Label names: one numbering for every split and for the model, and a weight for each label."""

import math
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError
from toolkit.data.columns import Row, as_text

TRUTH = {"0": "false", "1": "true"}
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)


def visible(value: Any) -> str:
    """Return the text without differences that cannot be seen."""
    text = unicodedata.normalize("NFC", re.sub("[\u200b\u2060\ufeff]", "", as_text(value)))
    return " ".join(text.split()).replace("\u2212", "-")


def label_text(value: Any) -> str:
    """Return a label's name. `1.0` is `1`, as pandas writes it, but `007` stays `007`."""
    return re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", visible(value))


def label_key(value: Any) -> str:
    return label_text(value).casefold()


def as_number(text: str) -> float | None:
    """Parse a number with a decimal point or a decimal comma."""
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else None


def refuse_unclear(settings: Any, message: str) -> None:
    if settings.strict_labels:
        raise ToolkitError(message)


def require_trained(known: Sequence[str] | None) -> list[str]:
    """Return the labels of a head that is to predict."""
    if not known:
        raise ToolkitError("--model has no trained head for this task, so it cannot predict. Give a run's export.")
    return list(known)


class Labels:
    """The labels in `counts`, with spellings that differ only in case merged.

    They are numbered as a model's `known` labels are, if all are among those or if the model is only scored; else as
    they are `declared`; else in sorted order. Labels that are plain ids take their names from the declared ones.
    """

    def __init__(
        self, counts: Mapping[str, int], known: Sequence[str] | None, declared: Sequence[str], settings: Any
    ) -> None:
        self._counts = counts
        spellings: dict[str, list[str]] = {}
        for name, _ in Counter(dict(sorted(counts.items()))).most_common():
            spellings.setdefault(name.casefold(), []).append(name)
        both_ways = spellings.keys() <= {*TRUTH, *TRUTH.values()} and not spellings.keys().isdisjoint(TRUTH.values())
        for digit, word in TRUTH.items() if both_ways and not declared else []:
            if digit in spellings:
                spellings.setdefault(word, [word.capitalize()]).extend(spellings.pop(digit))
        merged = [" = ".join(names) for names in spellings.values() if len(names) > 1]
        if merged:
            note(f"labels that differ only in case or spelling were merged: {len(merged)} ({', '.join(merged[:5])}).")
        numeric = all(as_number(key) is not None for key in spellings)
        keys = sorted(spellings, key=lambda key: (as_number(key) if numeric else 0, key))
        self.names = list(declared) or [spellings[key][0] for key in keys]
        self._ids = _numbering(self.names, by_id=bool(declared))
        self._owner = "the training data"
        if known:
            self._follow(known, {label_key(self.names[self[key]]) if key in self else key for key in keys}, settings)
        if self._ids.keys() in (TRUTH.keys(), {*TRUTH.values()}):  # another file may spell them the other way
            self._ids |= {a: self._ids[b] for pair in TRUTH.items() for a, b in (pair, pair[::-1]) if b in self._ids}

    def _follow(self, known: Sequence[str], used: set[str], settings: Any) -> None:
        """Take the model's numbering, if its head is to be kept."""
        by_name = _numbering(known)
        ids = {str(number) for number in range(len(known))}
        as_ids = not by_name.keys() >= used and (ids == used or (settings.eval_only and ids >= used))
        if as_ids and not settings.label_names:
            refuse_unclear(
                settings,
                "The labels are ids, and the model's labels have names. Give --label-names with a name for each id, "
                f"from 0 up. If the model's order is right, that is --label-names {shlex.join(known[:40])}",
            )
        if as_ids or settings.eval_only or by_name.keys() >= used:
            names = {key: label_key(self.names[number]) for key, number in self._ids.items()}
            aliases = {key: by_name[name] for key, name in names.items() if name in by_name}
            self.names = list(known)
            self._ids = _numbering(known, by_id=as_ids) | aliases
            self._owner = "the model"

    def number(self, name: str, row: Row, word: int | None = None) -> int:
        if not name:
            raise row.error("the label is missing. Fill it in, or remove the row.", word)
        if name not in self:
            near = get_close_matches(name, self.names, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"It has {self}."
            raise row.error(f"{self._owner} has no label {name!r}. {hint}", word)
        return self[name]

    def weights(self, given: Sequence[str], rows: int | None = None) -> list[float] | None:
        """Return `--class-weights` by id. Pass the number of `rows` if each may have several labels."""
        if not given:
            return None
        items = given[0].split(",") if len(given) == 1 and given[0].count("=") != 1 else given
        weights = [1.0] * len(self.names)
        if [item.lower() for item in items] == ["balanced"]:
            by_id: Counter[int] = Counter()
            for name in filter(self.__contains__, self._counts):
                by_id += {self[name]: self._counts[name]}
            for at, count in by_id.items():  # with several labels, each one's presence is balanced against its absence
                weights[at] = by_id.total() / (len(by_id) * count) if rows is None else (rows - count) / count or 1.0
        elif all("=" in item for item in items):
            for name, _, value in (item.rpartition("=") for item in items):
                if label_text(name) not in self:
                    raise ToolkitError(f"--class-weights: there is no label {name!r}. There are {self}.")
                weights[self[label_text(name)]] = _weight(value)
        else:
            weights = [*map(_weight, items)]
        if len(weights) != len(self.names):
            raise ToolkitError(f"--class-weights has {len(weights)} values for {len(self.names)} labels: {self}.")
        if not any(weights):
            raise ToolkitError("--class-weights are all 0, which leaves nothing to train on.")
        shown = [f"{name} {weight:.3g}" for name, weight in zip(self.names, weights, strict=True)]
        say(f"Weights {', '.join(shown[:8])}{', ...' * (len(shown) > 8)}")
        return weights

    def __getitem__(self, name: str) -> int:
        return self._ids[name.casefold()]

    def __contains__(self, name: str) -> bool:
        return name.casefold() in self._ids

    def __str__(self) -> str:
        more = f" and {len(self.names) - 6:,} more" if len(self.names) > 6 else ""
        return ", ".join(map(repr, self.names[:6])) + more or "none"


def _numbering(names: Sequence[str], *, by_id: bool = False) -> dict[str, int]:
    ids = {str(number): number for number in range(len(names))} if by_id else {}
    return ids | {label_key(name): number for number, name in enumerate(names)}


def _weight(text: str) -> float:
    number = as_number(text.strip())
    if number is None or not 0 <= number < math.inf:
        raise ToolkitError(f"--class-weights takes balanced, numbers from 0 up, or name=number, and not {text!r}.")
    return number
