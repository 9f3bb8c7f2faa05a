"""Exact match of the answers in generated and true replies."""

import re
from collections.abc import Sequence
from decimal import Decimal

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError

NAMED_PATTERNS = {"boxed": r"(?s)(?:boxed|fbox)\s*\{(.*?)\}"}
MARKER_ENDS = (":", "#", "=")
BRACE = re.compile(r"\\.|[{}]")  # an escaped brace is passed over
THOUSANDS = r"\{,\}|,\\!|,"  # as plain text and LaTeX write the comma
# A number has no leading zero, and is no part of a word or of a version such as 1.2.3.
NUMBER = re.compile(
    rf"(?<![\w.])[-+\u2212]?(?:(?:[1-9]\d{{0,2}}(?:(?:{THOUSANDS})\d{{3}})+|[1-9]\d*|0)(?:\.\d+)?|\.\d+)"
    r"(?:[eE][-+]?\d{1,3})?(?!\w|\.\d)"
)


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
    """A text in which the pattern finds nothing is the answer itself."""
    return find_answer(text, pattern) or _trimmed(text)


def is_exact(generated: str, true: str, pattern: str | None) -> bool:
    """Return whether two replies, or the answers that `pattern` finds in them, are the same text or number."""
    if pattern is None:
        return _value(generated) == _value(true)
    answer = find_answer(generated, pattern)
    return answer is not None and _value(answer) == _value(true_answer(true, pattern))


def show_answers(true: Sequence[str], pattern: str) -> None:
    """Print some answers, and refuse a pattern that finds only a marker, since every answer would then be right."""
    answers = [true_answer(text, pattern) for text in true]
    if len(set(true)) > 3 and len(set(answers)) == 1 and not re.compile(NAMED_PATTERNS.get(pattern, pattern)).groups:
        raise ToolkitError(
            f"--answer-pattern finds {answers[0][:40]!r} in every true text that was tried. Put the answer in a group, "
            "as in 'answer is (.*)'."
        )
    say(f"Answers such as {', '.join(repr(answer[:40]) for answer in answers[:4])}")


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


def _value(answer: str) -> Decimal | str:
    """Return a number's exact value, or any other text without the spaces around it."""
    number = NUMBER.fullmatch(_trimmed(answer))
    return Decimal(re.sub(THOUSANDS, "", number[0]).replace("\u2212", "-")) if number else answer.strip()
