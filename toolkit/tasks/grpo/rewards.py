"""The user's reward functions, and exact match."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from inspect import Parameter
from typing import Any

from toolkit.base.errors import ToolkitError
from toolkit.base.functions import is_number, load_function, time_limit, users_code
from toolkit.data.encoder import ORIGIN
from toolkit.tasks.answers import is_exact
from toolkit.tasks.grpo.settings import EXACT_MATCH, GRPOSettings

LARGEST = 1e30  # so that fp32 can hold a sum of rewards


class Rewards:
    """Each of `given` is `exact_match`, `file.py:function`, or a function.

    A function's arguments are passed by name: `completion`, `prompt` and the record's other columns. A column called
    `prompt` or `completion` comes as `prompt_column` or `completion_column`.
    """

    def __init__(self, given: Sequence[str | Callable[..., float]], settings: GRPOSettings) -> None:
        self.answer_pattern = settings.answer_pattern or None
        self.timeout = settings.reward_timeout
        self.functions: dict[str, Any] = {}
        for item in given:
            name = item.rpartition(":")[2] if isinstance(item, str) else getattr(item, "__name__", type(item).__name__)
            if name in self.functions:
                raise ToolkitError(f"Two rewards are called {name}, under which both would be logged. Rename one.")
            is_built_in = item == EXACT_MATCH
            self.functions[name] = None if is_built_in else item if callable(item) else load_function("--reward", item)
        self.parameters = {name: [*inspect.signature(f).parameters.values()] for name, f in self.functions.items() if f}

    def __call__(self, example: Mapping[str, Any], completion: str) -> dict[str, float]:
        """Return each reward by its name, for an example of `PromptEncoder`."""
        return {name: self._score(name, example, str(completion)) for name in self.functions}

    def reads(self, column: str) -> bool:
        return any(_takes(parameters, _argument_name(column)) for parameters in self.parameters.values())

    def check(self, example: Mapping[str, Any]) -> None:
        """Refuse a function that has a parameter for which the example has no value, or that takes no completion."""
        offered = [*_offered(example, "")]
        for name, parameters in self.parameters.items():
            spare = [key for key in offered if key not in (parameter.name for parameter in parameters)]
            problems = [
                f"takes {parameter.name!r}, which matches nothing"
                for parameter in parameters
                if parameter.name not in offered
                and parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
                and (parameter.default is Parameter.empty or difflib.get_close_matches(parameter.name, spare, 1, 0.85))
            ]
            for problem in problems + ["has no parameter 'completion'"] * (not _takes(parameters, "completion")):
                raise ToolkitError(f"{_subject(name, example)} {problem}. Name its parameters from {offered}.")

    def _score(self, name: str, example: Mapping[str, Any], completion: str) -> float:
        function = self.functions[name]
        if function is None:
            return float(is_exact(completion, example["answer"], self.answer_pattern))
        parameters = self.parameters[name]
        given = {key: deepcopy(cell) for key, cell in _offered(example, completion).items() if _takes(parameters, key)}
        by_place = [given.pop(item.name, item.default) for item in parameters if item.kind is Parameter.POSITIONAL_ONLY]
        subject = _subject(name, example)
        case = f"The prompt was {example['prompt']!r:.200}, and the completion {completion!r:.200}."
        late = f"{subject} did not return within --reward-timeout {self.timeout:g} seconds. {case}"
        with time_limit(self.timeout, late), users_code(subject, case):
            value = function(*by_place, **given)
        if not is_number(value) or isinstance(value, complex) or not abs(float(value)) < LARGEST:
            raise ToolkitError(f"{subject} returned {value!r:.60}, which is not a finite number. {case}")
        return float(value)


def _offered(example: Mapping[str, Any], completion: str) -> dict[str, Any]:
    columns = {_argument_name(name): cell for name, cell in example.get("columns", {}).items()}
    return {"prompt": example["prompt"], "completion": completion} | columns


def _argument_name(column: str) -> str:
    return f"{column}_column" if column in ("prompt", "completion") else column


def _takes(parameters: list[Parameter], name: str) -> bool:
    return any(parameter.name == name or parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)


def _subject(name: str, example: Mapping[str, Any]) -> str:
    return f"{example.get(ORIGIN, 'An example')}: the reward {name}"
