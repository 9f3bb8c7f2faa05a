"""What `load_examples` asks of a task."""

import inspect
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import file_fingerprint, fingerprint
from toolkit.data.columns import Columns, Row
from toolkit.data.long_texts import enough_of
from toolkit.data.padding import IGNORED
from toolkit.data.tables import Plain, Table, load_tables
from toolkit.data.tokens import splitting_rules
from toolkit.settings.fields import values_of
from toolkit.settings.finetuning import FinetuneSettings
from toolkit.settings.run import Settings

Tell = Callable[[str], None]  # counts one thing dropped, cut or altered, under the words to tell the user
ORIGIN = "_origin"  # an example's entry, such as a file's path, that is no part of the data's identity
NOT_ABOUT_ENCODING = {"data", "eval_data", "allow_overlap", "cache_dir", "metric", "merge_adapter", "merge_dtype"}
NOT_ABOUT_ENCODING |= {"dropout", "attention", "predict", "predict_format", "freeze", "adapter_only", "answer_pattern"}
NOT_ABOUT_ENCODING |= {field.name for field in fields(Settings)}


class Encoded(NamedTuple):
    """example: plain JSON values. group: its input; equal ones are never on both sides of the held-out split.
    labels: its classes, each of which keeps at least one example in training."""

    example: dict[str, Any]
    group: Any
    labels: Sequence[str] = ()


class Encoder:
    """Turns records into examples. `settings.max_length` must be set, as it is in a `Pretrained`'s settings."""

    plain: ClassVar[Plain] = "table"  # what a file is whose suffix does not say
    plain_input: ClassVar[Plain] = "lines"  # the same for `--predict`

    def __init__(self, tokenizer: Any, settings: FinetuneSettings) -> None:
        if settings.max_length is None:
            raise ToolkitError("An encoder needs max_length. Set it, or pass the settings of a Pretrained.")
        self.tokenizer = tokenizer
        self.settings = settings
        self.max_length = settings.max_length
        self.cut_event = f"examples cut to --max-length {self.max_length}"

    def tables(self, settings: FinetuneSettings) -> tuple[list[Table], dict[str, list[Table]]]:
        """Those of `settings.data`, and those of each set to score."""
        return load_tables(settings, self.plain_input if settings.predict else self.plain)

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        """The column of each part that `encode` reads."""
        raise NotImplementedError

    def survey(self, rows: Iterable[Row]) -> Any:
        """What has to be known of all the training rows before one is encoded, as JSON values. It is cached."""
        return None

    def adopt(self, facts: Any) -> None:
        """Take in what `survey` found."""

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        """Any number of examples. Raise `row.error(...)` for a broken row, and `tell` why one is dropped."""
        raise NotImplementedError

    def is_excluded(self, row: Row) -> bool:
        """Whether the user left out this row, which gave no example, on purpose. If not, it counts as dropped."""
        return False

    def input_tokens(self, encoded: Encoded) -> Any:
        """The input as the model sees it. Two examples with equal values are never both trained on and scored."""
        example, group, _ = encoded
        parts = list(group) if isinstance(group, list | tuple) else [group]
        if self.tokenizer is None or not parts or not all(isinstance(part, str) for part in parts):
            return group
        if "input_ids" not in example:
            texts = [enough_of(text, self.tokenizer, self.max_length) for text in parts]
            room = self.max_length - self.tokenizer.num_special_tokens_to_add()
            return [ids[:room] for ids in self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]]
        labels = example.get("labels")
        if isinstance(labels, list) and len(labels) == len(example["input_ids"]) and IGNORED in labels:
            return example["input_ids"][: len(labels) - labels[::-1].index(IGNORED)]  # all before the last reply
        return example["input_ids"]

    def detect_input(self, columns: Columns) -> Mapping[str, str | None]:
        """For `--predict`: the column of each part that `encode_input` reads."""
        raise ToolkitError(f"{type(self).__name__} reads no unlabelled data. Define detect_input and encode_input.")

    def prepare_for_inputs(self, rows: Iterable[Row]) -> None:
        """What `survey` and `adopt` are to training."""

    def encode_input(self, row: Row, tell: Tell) -> dict[str, Any] | None:
        """What the objective's `predict` takes, as JSON values. For a row that has no input, `tell` why."""
        raise NotImplementedError

    def length(self, example: Mapping[str, Any]) -> int:
        return len(example["input_ids"])

    def show(self, example: Mapping[str, Any]) -> str:
        """The example decoded, with what is trained on in ⟦brackets⟧."""
        raise NotImplementedError

    def key(self) -> str:
        """Changes with the code, the settings, the tokenizer and the attributes: with whatever `encode` can use."""
        settings = values_of(self.settings, "identity", "schedule", "free")
        attributes = {name: value for name, value in vars(self).items() if name not in ("tokenizer", "settings")}
        chosen = {name: value for name, value in settings.items() if name not in NOT_ABOUT_ENCODING}
        return fingerprint(_code_print(type(self)), _tokenizer_print(self.tokenizer), chosen, attributes)


class Inputs(Encoder):
    """Each record gives exactly one example: the `record` as it was read, and the task's `input`, which may be None."""

    def __init__(self, task: Encoder) -> None:
        self.task = task
        self.settings = task.settings
        self.tokenizer = None
        self.cut_event = task.cut_event

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        return self.task.detect_input(columns)

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        found = self.task.encode_input(row, lambda event: tell(re.sub("dropped|left out", "given null", event)))
        yield Encoded({"record": row.whole, "input": found}, None)

    def length(self, example: Mapping[str, Any]) -> int:
        return self.task.length(example["input"]) if example["input"] else 0

    def show(self, example: Mapping[str, Any]) -> str:
        ids = (example["input"] or {}).get("input_ids")
        return decode(self.task.tokenizer, ids) if ids else str(example["record"])

    def key(self) -> str:
        return fingerprint("inputs", self.task.key())


def _tokenizer_print(tokenizer: Any) -> Any:
    if tokenizer is None:
        return None
    edges = tokenizer("a", "b")["input_ids"], tokenizer.special_tokens_map, tokenizer.chat_template
    return splitting_rules(tokenizer), edges


def _code_print(cls: type) -> Any:
    """A class whose source cannot be found, as in a notebook, may have changed at any time."""
    try:
        files = {Path(inspect.getfile(base)) for base in cls.__mro__[:-1]}
        files |= {*Path(__file__).parents[1].rglob("*.py")}
        return cls.__name__, sorted(map(file_fingerprint, files))
    except (OSError, TypeError):
        return uuid.uuid4().hex


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def special_edges(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text and after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids = encoded["input_ids"]
    special = encoded["special_tokens_mask"]
    return ids[: special.index(0)], ids[len(ids) - special[::-1].index(0) :]
