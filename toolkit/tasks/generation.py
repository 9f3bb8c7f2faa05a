"""Generating a reply up to its stop token, and comparing its answer with the true one."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from toolkit.data.padding import padded_inputs

GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
NAMED_PATTERNS = {"boxed": r"(?s)(?:boxed|fbox)\s*\{(.*?)\}"}
MARKER_ENDS = (":", "#", "=")
BRACE = re.compile(r"\\.|[{}]")  # An escaped character matches too, so that an escaped brace is skipped.
THOUSANDS = r"\{,\}|,\\!|,"  # Plain text and LaTeX write the comma in these ways.
# A number has no leading zero, and is no part of a word or of a version such as 1.2.3.
NUMBER = re.compile(
    rf"(?<![\w.])[-+\u2212]?(?:(?:[1-9]\d{{0,2}}(?:(?:{THOUSANDS})\d{{3}})+|[1-9]\d*|0)(?:\.\d+)?|\.\d+)"
    r"(?:[eE][-+]?\d{1,3})?(?!\w|\.\d)"
)


class Truncated(str):
    """A text that reached its length limit before a stop token."""


def stop_ids_of(model: Any, stop_ids: Iterable[int] = ()) -> list[int]:
    """Return `stop_ids`, followed by every EOS id in the model's generation config."""
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return list(dict.fromkeys([*stop_ids, *([own] if isinstance(own, int) else own or [])]))


def stop_generation_at(model: Any, stop_ids: Sequence[int]) -> None:
    """Add `stop_ids` to the model's generation config, so that its export generates as evaluation did."""
    ids = stop_ids_of(model, stop_ids)
    model.generation_config.eos_token_id = ids if len(ids) > 1 else ids[0]


def complete(model: Any, prompts: list[list[int]], stop_ids: list[int], most: int, **options: Any) -> list[list[int]]:
    """Return each prompt's greedy completion of at most `most` tokens, up to and including its stop token."""
    inputs = {name: rows.to(model.device) for name, rows in padded_inputs(prompts, stop_ids[0], "left").items()}
    ends = {"eos_token_id": stop_ids, "pad_token_id": stop_ids[0], "max_new_tokens": most}
    output = model.generate(**inputs, **ends, **GREEDY, use_cache=True, **options)
    return [ids[: _stop_in(ids, stop_ids) + 1] for ids in output[:, inputs["input_ids"].shape[1] :].tolist()]


def decode_reply(tokenizer: Any, ids: list[int], stop_ids: Sequence[int], **options: Any) -> str:
    """Decode `ids` up to the first stop token. If there is none, the text is `Truncated`."""
    end = _stop_in(ids, stop_ids)
    text = tokenizer.decode(ids[:end], **options or {"clean_up_tokenization_spaces": False}).strip()
    return text if end < len(ids) else Truncated(text)


def count_truncated(texts: Iterable[str]) -> int:
    return sum(isinstance(text, Truncated) for text in texts)


def _stop_in(ids: list[int], stop_ids: Sequence[int]) -> int:
    return next((place for place, token in enumerate(ids) if token in stop_ids), len(ids))


def find_answer(text: str, pattern: str) -> str | None:
    """Return the answer at the pattern's last match: its group, the rest of a marker's line, or the whole match."""
    matches = [found for found in re.finditer(NAMED_PATTERNS.get(pattern, pattern), text) if found[0]]
    if not matches:
        return None
    last = matches[-1]
    is_marker = last[0].rstrip().endswith(MARKER_ENDS) or last[0].strip() == pattern.replace("\\", "").strip()
    if is_marker and not last.re.groups:
        return _trimmed(text[last.end() :].lstrip().partition("\n")[0])
    group = next((number for number, found in enumerate(last.groups(), 1) if found is not None), 0)
    answer = _completed(text, *last.span(group)) if group or not last.re.groups else ""
    return answer and _trimmed(answer)


def true_answer(text: str, pattern: str) -> str:
    """Return the answer in a true text. If the pattern finds nothing, the whole text is the answer."""
    return find_answer(text, pattern) or _trimmed(text)


def is_exact(generated: str, true: str, pattern: str | None) -> bool:
    """Return whether two replies, or the answers that `pattern` finds in them, are the same text or number."""
    if pattern is None:
        return _as_number(generated) == _as_number(true)
    answer = find_answer(generated, pattern)
    return answer is not None and _as_number(answer) == _as_number(true_answer(true, pattern))


def _completed(text: str, start: int, end: int) -> str | None:
    """Extend a match between braces to the balancing brace, if there is one, and a part of a number to the number."""
    if text[:start].rstrip().endswith("{") and text[end:].lstrip().startswith("}"):
        depth = 1
        for brace in BRACE.finditer(text, start):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                return text[start : brace.start()]
        return None
    around = (found[0] for found in NUMBER.finditer(text) if found.start() <= start < end <= found.end())
    return next(around, text[start:end])


def _trimmed(answer: str) -> str:
    return answer.strip().removesuffix(".")


def _as_number(answer: str) -> Decimal | str:
    """Return a number's exact value, or any other text without the spaces around it."""
    number = NUMBER.fullmatch(_trimmed(answer))
    return Decimal(re.sub(THOUSANDS, "", number[0]).replace("\u2212", "-")) if number else answer.strip()
