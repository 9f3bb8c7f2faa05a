"""Scores of predictions: a task's own, and the user's modules and functions."""

import inspect
import json
import re
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from numbers import Number
from pathlib import Path
from statistics import fmean
from typing import Any

from toolkit.base.errors import ToolkitError
from toolkit.settings.tasks import EXACT_MATCH
from toolkit.tasks.generation import NAMED_PATTERNS, Truncated, find_answer, is_exact, true_answer

Measure = Callable[..., dict[str, Any]]  # It takes predictions and references, and returns scores by name.


class Scorer:
    """Computes a task's `built_in` scores and the user's `extra` metrics.

    Each extra metric is `exact_match`, `file.py:function`, or the Hub id or path of an `evaluate` module, with any
    `:config,option=value`. An `answer_pattern` implies `exact_match`.

    Modules keep their data in memory, so jobs that share a cache folder cannot collide on its files.
    """

    def __init__(self, built_in: Measure | None, extra: Sequence[str] = (), answer_pattern: str | None = None) -> None:
        self.built_in = built_in
        self.extra = list(extra)
        if answer_pattern and EXACT_MATCH not in extra:
            self.extra.append(EXACT_MATCH)
        self.answer_pattern = answer_pattern or None
        self._loaded: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": {}}  # Loaded modules cannot be pickled, and a worker needs none.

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
            if true is not None:
                line["true_answer"] = true_answer(true, self.answer_pattern)
        return line

    def rehearse(self, references: Sequence[Any]) -> None:
        """Score the references against themselves, to find an unfit metric or pattern before training."""
        for spec in self.extra:
            self._compute_extra(spec, references, references)
        if pattern := self.answer_pattern:
            answers = [true_answer(text, pattern) for text in references]
            has_group = re.compile(NAMED_PATTERNS.get(pattern, pattern)).groups
            if len(set(references)) > 3 and len(set(answers)) == 1 and not has_group:  # Any answer would be right.
                raise ToolkitError(
                    f"--answer-pattern finds {answers[0][:40]!r} in every true text that was tried. Put the answer in "
                    "a group, as in 'answer is (.*)'."
                )

    def _compute_extra(self, spec: str, predictions: Any, references: Any) -> tuple[str, dict[str, float]]:
        """Return an extra metric's name and its scores."""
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
    """Split `source:config,option=value` into its three parts."""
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


def load_function(option: str, spec: str) -> Callable[..., Any]:
    """Return the function. Its file is run once, and may import its neighbours. `option` is the flag, for messages."""
    source, _, name = spec.rpartition(":")
    path = Path(source).expanduser().resolve()
    if not source.endswith(".py") or not path.is_file():
        raise ToolkitError(f"{option} {spec} does not name a function in a file. Write it as file.py:function.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    with users_code(f"{option}: loading {source}"):
        names = _run_file(path, path.read_bytes())
    if not callable(names.get(name)):
        raise ToolkitError(f"{option}: {source} has no function {name!r}.")
    return names[name]


@lru_cache(16)
def _run_file(path: Path, _content: bytes) -> dict[str, Any]:
    return runpy.run_path(str(path), run_name=f"_{path.stem}")


def is_number(value: Any) -> bool:
    """Return whether `value` is one number, of Python, NumPy or torch."""
    return isinstance(value, Number) or (getattr(value, "ndim", 1) == 0 and not isinstance(value, str))


@contextmanager
def users_code(subject: str, way_out: str = "") -> Iterator[None]:
    """Turn whatever the block raises into a `ToolkitError` about `subject`. That includes `sys.exit`, even with 0."""
    try:
        yield
    except (Exception, SystemExit) as error:
        problem = " ".join(f"{type(error).__name__}: {error}".split())[:400].rstrip(".")
        raise ToolkitError(f"{subject} raised {problem}. {way_out}".strip()) from error
