"""Label names: one numbering for every split, and for the model."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from toolkit.console import note
from toolkit.data.columns import Row, as_text

NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)


def label_text(value: Any) -> str:
    """Without spaces around it. `1.0` is `1`, as pandas writes it, but `007` stays `007`."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", as_text(value).strip())


def as_number(text: str) -> float | None:
    """With a decimal point or a decimal comma."""
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else None


class Labels:
    """The labels that `counts` has, with spellings that differ only in case merged.

    They take the numbering of a model's `known` labels if all are among those. So do plain ids that cover them.
    """

    def __init__(self, counts: Mapping[str, int], known: Sequence[str] | None, *, insist: bool = False) -> None:
        spellings: dict[str, list[str]] = {}
        for name, _ in Counter(dict(sorted(counts.items()))).most_common():
            spellings.setdefault(name.casefold(), []).append(name)
        if merged := [" = ".join(names) for names in spellings.values() if len(names) > 1]:
            note(f"labels that differ only in case were merged: {len(merged)} ({', '.join(merged[:5])}).")
        numeric = all(as_number(key) is not None for key in spellings)
        keys = sorted(spellings, key=lambda key: (as_number(key) if numeric else 0, key))
        self.names, self._ids = [spellings[key][0] for key in keys], {key: n for n, key in enumerate(keys)}
        self._owner = "the training data"
        if known is None:
            return
        by_name = {name.casefold(): number for number, name in enumerate(known)}
        by_id = {str(number): number for number in range(len(known))}
        if not by_name.keys() >= {*keys} and (by_id.keys() == {*keys} or (insist and by_id.keys() >= {*keys})):
            note(f"the labels are taken as the model's ids: {', '.join(f'{n} = {known[int(n)]}' for n in keys[:5])}.")
            self.names, self._ids, self._owner = list(known), by_id | by_name, "the model"
        elif by_name.keys() >= {*keys} or insist:
            self.names, self._ids, self._owner = list(known), by_name, "the model"

    def number(self, name: str, row: Row, word: int | None = None) -> int:
        if not name:
            raise row.error("the label is missing. Fill it in, or remove the row.", word)
        if name.casefold() not in self._ids:
            near = get_close_matches(name, self.names, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"It has {self}."
            raise row.error(f"{self._owner} has no label {name!r}. {hint}", word)
        return self._ids[name.casefold()]

    def __str__(self) -> str:
        return ", ".join(self.names[:8]) + (f" and {len(self.names) - 8:,} more" if len(self.names) > 8 else "")
