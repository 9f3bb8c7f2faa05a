"""Scores of predictions: exact match of answers, and the user's `--metric` modules and functions."""

import inspect
import json
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from statistics import fmean
from typing import Any

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.base.functions import is_number, load_function, users_code
from toolkit.settings.tasks import EXACT_MATCH
from toolkit.tasks.chat.generation import Truncated

Measure = Callable[..., dict[str, Any]]  # from predictions and references to scores by name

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


class Scorer:
    """`built_in` gives a task's own scores. Each of `extra` is `exact_match`, `file.py:function`, or the Hub id
    or path of an `evaluate` module, with any `:config,option=value`. An `answer_pattern` implies `exact_match`.

    Modules keep their data in memory, so jobs that share a cache folder cannot collide on its files.
    """

    def __init__(self, built_in: Measure | None, extra: Sequence[str] = (), answer_pattern: str | None = None) -> None:
        self.built_in = built_in
        self.extra = [*extra, *[EXACT_MATCH] * bool(answer_pattern and EXACT_MATCH not in extra)]
        self.answer_pattern = answer_pattern or None
        self._loaded: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": {}}  # a loader's worker scores nothing

    def __call__(self, predictions: Sequence[Any], references: Sequence[Any], **options: Any) -> dict[str, float]:
        scores = _numbers(self.built_in(predictions, references, **options)) if self.built_in else {}
        for spec in self.extra:
            name, results = self._compute_extra(spec, predictions, references)
            for key, value in results.items():
                label = name if key == "score" else key if key.startswith(name) else f"{name}_{key}"
                while label in scores or label in ("loss", "count", "examples", "perplexity", "truncated"):
                    label = f"{name}_{label}"
                scores[label] = value
        return scores

    def describe(self, generated: str, true: str | None = None) -> dict[str, Any]:
        """Return a generation's entries in `predictions.jsonl`: whether it was cut off, and the pattern's answers."""
        line: dict[str, Any] = {"truncated": isinstance(generated, Truncated)}
        if self.answer_pattern:
            line["generated_answer"] = find_answer(generated, self.answer_pattern)
            line |= {} if true is None else {"true_answer": true_answer(true, self.answer_pattern)}
        return line

    def rehearse(self, references: Sequence[Any]) -> None:
        """Score the references against themselves, to find an unfit metric or pattern before training."""
        for spec in self.extra:
            self._compute_extra(spec, references, references)
        if pattern := self.answer_pattern:
            answers = [true_answer(text, pattern) for text in references]
            has_group = re.compile(NAMED_PATTERNS.get(pattern, pattern)).groups
            if len(set(references)) > 3 and len(set(answers)) == 1 and not has_group:  # every answer would be right
                raise ToolkitError(
                    f"--answer-pattern finds {answers[0][:40]!r} in every true text that was tried. Put the answer in "
                    "a group, as in 'answer is (.*)'."
                )
            say(f"Answers such as {', '.join(repr(answer[:40]) for answer in answers[:4])}")

    def _compute_extra(self, spec: str, predictions: Any, references: Any) -> tuple[str, dict[str, float]]:
        source, config, options = _parse(spec)
        if spec == EXACT_MATCH:
            pairs = zip(predictions, references, strict=True)
            return spec, {"score": fmean(is_exact(str(one), str(other), self.answer_pattern) for one, other in pairs)}
        if source.endswith(".py") and not (Path(source).is_file() and b"def _compute(" in Path(source).read_bytes()):
            name = config or ""
            results = self._call(f"{source}:{name}" if name else source, predictions, references, options)
        else:
            name = Path(source).name.removesuffix(".py")
            results = self._compute_module(spec, predictions, references)
        numbers = _numbers(results if isinstance(results, dict) else {"score": results})
        if not numbers:
            raise ToolkitError(f"--metric {source} returns no single numbers, so there is nothing to log. Use another.")
        return name, numbers

    def _call(self, spec: str, predictions: Any, references: Any, options: dict[str, Any]) -> Any:
        """Call a function by keyword, since libraries differ on which of the two arguments comes first."""
        function = self._loaded[spec] = self._loaded.get(spec) or load_function("--metric", spec)
        names = inspect.signature(function).parameters.keys()
        if not names >= {"predictions", "references"} and not names >= {"prediction", "reference"}:
            raise ToolkitError(
                f"--metric {spec} must name its arguments predictions and references, for the whole set, or "
                "prediction and reference, for one example."
            )
        with users_code(f"--metric {spec}"):
            if "predictions" in names:
                return function(predictions=list(predictions), references=list(references), **options)
            pairs = zip(predictions, references, strict=True)
            return fmean(function(prediction=one, reference=other, **options) for one, other in pairs)

    def _compute_module(self, spec: str, predictions: Any, references: Any) -> Any:
        source, config, options = _parse(spec)
        if spec not in self._loaded:
            import evaluate

            with users_code(f"Could not load --metric {source}: it"):
                self._loaded[spec] = evaluate.load(source, config, keep_in_memory=True, seed=0)
        way_out = f"Options go after its name, as in {source}:average=macro."
        with users_code(f"--metric {source} failed on predictions such as {str(predictions[0])[:60]}: it", way_out):
            return self._loaded[spec].compute(predictions=predictions, references=references, **options)


def _numbers(results: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in results.items() if is_number(value)}


def _parse(spec: str) -> tuple[str, str | None, dict[str, Any]]:
    source, colon, tail = spec.rpartition(":")
    if not colon or Path(spec).expanduser().exists():
        source = spec
        tail = ""
    items = [item.partition("=") for item in tail.split(",") if item]
    config = next((name for name, equals, _ in items if not equals), None)
    options = {name: _value(text) for name, equals, text in items if equals}
    path = Path(source).expanduser()
    return str(path) if path.exists() else source, config, options


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
