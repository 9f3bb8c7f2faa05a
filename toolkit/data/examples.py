"""A task's `Encoder` turns records into examples for fine-tuning, which are cached as a `datasets.Dataset`."""

import inspect
import json
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import xxhash

from toolkit.base import atomic
from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import file_fingerprint, fingerprint
from toolkit.base.progress_bar import ProgressBar
from toolkit.data.cache import cache_root, cached, cached_value
from toolkit.data.columns import Columns, Row, as_structure, listed
from toolkit.data.media import LOCATION, files_key, find_file, locate, path_in
from toolkit.data.padding import IGNORED
from toolkit.data.selection import DESELECTED, Selection, UnusedColumns
from toolkit.data.sources import Plain, Table, load_tables
from toolkit.data.tokens import pretruncate, splitting_rules
from toolkit.settings.fields import values_of
from toolkit.settings.recipe import FinetuneSettings
from toolkit.settings.run import Settings

Tell = Callable[[str], None]  # It counts one record as dropped or cut, under the words to tell the user.
# The data's digest leaves out the values of these two entries of an example.
ORIGIN = "_origin"  # This says where the example came from, such as an image's path.
UNCUT = "_uncut"  # This is the truth to score against, where the example could not hold all of it.
NOT_ABOUT_ENCODING = {"data", "eval_data", "allow_overlap", "cache_dir", "metric", "merge_adapter", "merge_dtype"}
NOT_ABOUT_ENCODING |= {"dropout", "attention", "predict", "predict_format", "freeze", "adapter_only", "answer_pattern"}
NOT_ABOUT_ENCODING |= {field.name for field in fields(Settings)}
INPUT_HASHES = ("words", "seen")  # Two examples have the same input if they agree in either of these hashes.
EXAMPLES_PER_BATCH = 100  # This many are held in memory while they are written.


class Encoded(NamedTuple):
    """An `example` of plain JSON values, with what the held-out split needs to know about it.

    Examples with an equal `group`, which is their input, are never on both sides of the split. Each class in `labels`
    keeps at least one example in training.
    """

    example: dict[str, Any]
    group: Any
    labels: Sequence[str] = ()


class Encoder:
    """Turns the records of a data file into examples. `load_examples` calls it, and caches the result.

    A subclass writes `detect`, which picks the columns, and `encode`, which reads them from each row. The other
    methods are optional. Pass the `settings` of a `Pretrained`, in which `max_length` is set.

    `plain` says what a file holds when its suffix does not tell, and `plain_input` says the same for `--predict`.
    `file_parts` names the parts whose cells are files, such as images, or lists of files.
    """

    plain: ClassVar[Plain] = "table"
    plain_input: ClassVar[Plain] = "lines"
    file_parts: Sequence[str] = ()

    def __init__(self, tokenizer: Any, settings: FinetuneSettings) -> None:
        assert settings.max_length, "Set max_length, or pass the settings of a Pretrained."
        self.tokenizer = tokenizer
        self.settings = settings
        self.max_length = settings.max_length
        self.cut_event = f"examples cut to --max-length {self.max_length}"

    def tables(self, settings: FinetuneSettings) -> tuple[list[Table], dict[str, list[Table]]]:
        """Return the tables of `settings.data`, and the tables of each set to score."""
        return load_tables(settings, self.plain_input if settings.predict else self.plain, files=bool(self.file_parts))

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        """Return the column of each part that `encode` reads."""
        raise NotImplementedError

    def survey(self, rows: Iterable[Row]) -> Any:
        """Return what must be known of all the training rows before one is encoded, as JSON values. It is cached."""
        return None

    def adopt(self, facts: Any) -> None:
        """Take in the facts that `survey` returned."""

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        """Yield any number of examples. Raise `row.error(...)` for a broken row, and `tell` why a row is dropped."""
        raise NotImplementedError

    def files(self, row: Row) -> list[dict[str, str]]:
        """Return the row's files, each with a `name` and a `digest`. Put them in the example, for `open_file`."""
        try:
            return [find_file(row.record.where, cell) for cell in self.file_cells(row)]
        except OSError as error:
            raise row.error(f"cannot read {error.filename}: {error.strerror}. Fix or remove the row.") from error

    def file_cells(self, row: Row) -> list[Any]:
        """Return the values that name or hold the row's files. The cache follows the files that they name."""
        cells = (as_structure(row.get(part)) for part in self.file_parts)
        return [item for cell in cells for item in (cell if isinstance(cell, list) else [cell]) if item]

    def is_excluded(self, row: Row) -> bool:
        """Return whether the user left out this row on purpose. If not, a row with no example counts as dropped."""
        return False

    def input_tokens(self, encoded: Encoded) -> Any:
        """Return the input as the model sees it. Examples with equal values are never both trained on and scored."""
        example, group, _ = encoded
        parts = list(group) if isinstance(group, list | tuple) else [group]
        if self.tokenizer is None or not parts or not all(isinstance(part, str) for part in parts):
            return group
        if "input_ids" not in example:
            texts = [pretruncate(text, self.tokenizer, self.max_length) for text in parts]
            room = self.max_length - self.tokenizer.num_special_tokens_to_add()
            return [ids[:room] for ids in self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]]
        labels = example.get("labels")
        if isinstance(labels, list) and len(labels) == len(example["input_ids"]) and IGNORED in labels:
            last_reply = len(labels) - labels[::-1].index(IGNORED)
            return example["input_ids"][:last_reply]
        return example["input_ids"]

    def detect_input(self, columns: Columns) -> Mapping[str, str | None]:
        """Return the column of each part that `encode_input` reads, for `--predict`."""
        raise ToolkitError(f"{type(self).__name__} reads no unlabelled data. Define detect_input and encode_input.")

    def prepare_for_inputs(self, rows: Iterable[Row]) -> None:
        """Look at all the rows to predict before one is encoded, as `survey` and `adopt` do for training."""

    def encode_input(self, row: Row, tell: Tell) -> dict[str, Any] | None:
        """Return what the objective's `predict` takes, as JSON values. If the row has no input, `tell` why."""
        raise NotImplementedError

    def length(self, example: Mapping[str, Any]) -> int:
        """Return the example's number of tokens."""
        return len(example["input_ids"])

    def show(self, example: Mapping[str, Any]) -> str:
        """Return the decoded example, with what is trained on in ⟦brackets⟧."""
        raise NotImplementedError

    def key(self) -> str:
        """Return a digest of all that `encode` can use: the code, the settings, the tokenizer and the attributes."""
        settings = values_of(self.settings, "identity", "schedule", "free")
        attributes = {name: value for name, value in vars(self).items() if name not in ("tokenizer", "settings")}
        chosen = {name: value for name, value in settings.items() if name not in NOT_ABOUT_ENCODING}
        if (tokenizer := self.tokenizer) is not None:
            edges = tokenizer("a", "b")["input_ids"], tokenizer.special_tokens_map, tokenizer.chat_template
            chosen["tokenizer"] = splitting_rules(tokenizer), edges
        return fingerprint(_code_print(type(self)), chosen, attributes)


class InputEncoder(Encoder):
    """For `--predict`, each record gives one example: the `record` as read, and the task's `input` or None."""

    def __init__(self, task: Encoder) -> None:
        self.task = task
        self.settings = task.settings
        self.tokenizer = None
        self.cut_event = task.cut_event
        self.file_parts = task.file_parts

    def file_cells(self, row: Row) -> list[Any]:
        return self.task.file_cells(row)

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


def _code_print(cls: type) -> Any:
    """Return a value that changes with the code. It is random for a class with no source file, as in a notebook."""
    try:
        files = {Path(inspect.getfile(base)) for base in cls.__mro__[:-1]}
        return cls.__name__, sorted(map(file_fingerprint, files)), _toolkit_print()
    except (OSError, TypeError):
        return uuid.uuid4().hex


@cache
def _toolkit_print() -> list[str]:
    return sorted(map(file_fingerprint, Path(__file__).parents[1].rglob("*.py")))


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def special_edges(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the special tokens that the tokenizer puts before a text and after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids = encoded["input_ids"]
    special = encoded["special_tokens_mask"]
    return ids[: special.index(0)], ids[len(ids) - special[::-1].index(0) :]


class Examples:
    """An indexed data set of dicts. Each has the `index` of its record, counted from 0, and its `id` if it has one.

    `chosen` lists the stored examples that belong to the set, or is None for all. `events` counts what was dropped or
    altered, and `dropped` the selected records that gave no example. A `held_out` part is drawn from the examples that
    are left, so it has neither.
    """

    def __init__(self, folder: Path, chosen: np.ndarray | None = None, held_out: bool = False) -> None:
        import datasets  # This import is slow.

        self.folder = folder
        self.chosen = chosen
        self.held_out = held_out
        self.info = json.loads((folder / "info.json").read_text(encoding="utf-8"))
        self.events: dict[str, int] = {} if held_out else self.info["events"]
        self.dropped: int = 0 if held_out else self.info["dropped"]
        self.fingerprint = fingerprint(self.info["fingerprint"], chosen)
        # Indexing the memory-mapped table is ten times as fast as indexing the Dataset.
        self._table = datasets.Dataset.from_file(str(folder / "examples.arrow")).data
        self._examples = self._table["example"]
        self._places = np.arange(len(self._table)) if chosen is None else chosen
        self._lengths = self.column("tokens")
        self.token_count = int(self._lengths.sum())

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return json.loads(self._examples[self._places[index]].as_py())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        # A loader's worker maps the file, and is not sent a copy.
        return Examples, (self.folder, self.chosen, self.held_out)

    def column(self, name: str) -> np.ndarray:
        """Return each example's number of "tokens", or a hash of its input: "group", or one of `INPUT_HASHES`."""
        return self._table[name].to_numpy()[self._places]

    def lengths(self, indices: Sequence[int]) -> list[int] | None:
        """Return the examples' numbers of tokens, or None for a user's encoder, which may count in another way."""
        return self._lengths[list(indices)].tolist() if self.info["is_built_in"] else None

    def subset(self, mask: np.ndarray, *, held_out: bool = False) -> "Examples":
        return Examples(self.folder, self._places[mask], held_out)


def selected_rows(encoder: Encoder, selections: Iterable[Selection], events: Counter[str]) -> Iterator[Row]:
    """Yield the selected rows of every table, with the columns that the encoder detects in that table."""
    for selection in selections:
        for table in selection.tables:
            row = None
            for row in selection.rows(table, encoder.detect, events):
                yield row
            if row is None and not any(table.read(Counter())):
                raise ToolkitError(f"{table.name} holds no records.")


def survey(encoder: Encoder, selections: list[Selection]) -> None:
    """Have the encoder learn what it needs from all the rows, such as the labels, or take that from the cache."""
    rows = selected_rows(encoder, selections, Counter())
    cache = cache_root(encoder.settings.cache_dir)
    encoder.adopt(cached_value(cache, "survey", _key(encoder, selections), lambda: encoder.survey(rows)))


def prepare_examples(encoder: Encoder, selection: Selection) -> Examples:
    """Return a set's examples from the cache, and tell the user how they were read."""
    first, *more = selection.tables
    name = first.name + (f" and {len(more)} more" if more else "")
    build = partial(_write_examples, encoder, selection, name)
    examples = Examples(cached(cache_root(encoder.settings.cache_dir), "examples", _key(encoder, [selection]), build))
    info = examples.info
    say(f"Read {name}: {info['records']:,} records, with {'; '.join(info['layouts'])}.")
    for event, count in info["events"].items():
        place = f" (first: {info['firsts'][event]})" if event in info["firsts"] else ""
        note(f"{name}: {event}: {count:,}{place}.")
    return examples


def _key(encoder: Encoder, selections: list[Selection]) -> str:
    """Return a key that changes with the encoder, the tables, and any files that the rows name by their paths."""
    key = fingerprint(encoder.key(), [([table.key for table in own.tables], own.key) for own in selections])
    if not encoder.file_parts:
        return key

    def paths() -> list[tuple[str, str]]:
        rows = selected_rows(encoder, selections, Counter())
        return [(row.record.where, path) for row in rows for path in map(path_in, encoder.file_cells(row)) if path]

    names = [table.name for own in selections for table in own.tables]
    named = cached_value(cache_root(encoder.settings.cache_dir), "paths", fingerprint(key, names), paths)
    return fingerprint(key, files_key(locate(where, path) for where, path in named))


def _write_examples(encoder: Encoder, selection: Selection, name: str, folder: Path) -> None:
    from datasets import Features, Value  # This import is slow.
    from datasets.arrow_writer import ArrowWriter

    # Examples need not share a schema, so each is JSON in a string. The type `datasets.Json` would round their floats.
    numbers = dict.fromkeys(["tokens", "group", *INPUT_HASHES], Value("int64"))
    features = Features(example=Value("large_string"), **numbers)
    events: Counter[str] = Counter()
    firsts: dict[str, str] = {}
    layouts: dict[tuple[Any, ...], str] = {}  # Columns are detected anew in each table.
    keep: dict[str, int] = {}  # For each label, this is a group that is never held out.
    unused = UnusedColumns(selection)
    digest = xxhash.xxh3_128()
    records = 0
    dropped = 0

    def tell(event: str) -> None:
        events[event] += 1
        where = Path(row.record.where).name  # The path is left out, because the cache outlives a move.
        firsts.setdefault(event, where if len(selection.tables) > 1 else where.rpartition(", ")[2])

    with (
        closing(ProgressBar(f"Tokenising {name}: records", "record", brief=True)) as progress,
        (folder / "examples.arrow").open("wb") as file,
        ArrowWriter(features=features, stream=file, writer_batch_size=EXAMPLES_PER_BATCH) as writer,
    ):
        for records, row in enumerate(selected_rows(encoder, [selection], events), 1):
            if (layout := tuple(row.columns.items())) not in layouts:
                layouts[layout] = _describe_columns(row)
            encoded = None
            for encoded in encoder.encode(row, tell):
                given = {"id": row.get("id")} if isinstance(row.get("id"), str | int) else {}
                example = {"index": records - 1 + events[DESELECTED]} | given | encoded.example
                text = _as_json(example)
                digest.update(_digested(example, text).encode() + b"\n")
                hashes = _input_hashes(encoder, encoded)
                writer.write({"example": text, "tokens": encoder.length(example), **hashes})
                keep |= {label: max(hashes["group"], keep.get(label, 0)) for label in encoded.labels}
            if encoded is None:
                dropped += not encoder.is_excluded(row)
            elif not isinstance(encoder, InputEncoder):
                unused.add(row)
            progress.advance()
            if records == 1000:  # A large file need not be tokenised to its end to be refused.
                unused.check(name)
        written, _ = writer.finalize(close_stream=False)
    if not written:
        reasons = "".join(f" {event[:1].upper()}{event[1:]}: {count:,}." for event, count in events.items())
        raise ToolkitError(f"Nothing is left of the {records:,} records of {name}.{reasons}")
    unused.check(name)
    info = {"fingerprint": digest.hexdigest(), "records": records, "dropped": dropped, "layouts": [*layouts.values()]}
    info |= {"events": events, "firsts": firsts, "keep": [*keep.values()]}
    atomic.write_json(folder / "info.json", info | {"is_built_in": type(encoder).__module__.startswith("toolkit.")})


def _describe_columns(row: Row) -> str:
    used = ", ".join(f"{part} from {name!r}" for part, name in row.columns.items())
    unused = Columns(row.record).others(row.columns.values())
    return f"{used} (not used: {listed(unused)})" if unused else used


def _as_json(example: dict[str, Any]) -> str:
    return json.dumps(example, separators=(",", ":"))


def _digested(example: dict[str, Any], text: str) -> str:
    """Return the example's JSON `text` without what the data's digest leaves out."""
    if example.keys() & {ORIGIN, UNCUT}:
        text = _as_json({key: None if key == ORIGIN else example[key] for key in example if key != UNCUT})
    if f'"{LOCATION}":' in text:
        text = _as_json(json.loads(text, object_hook=lambda entries: entries | {LOCATION: None}))
    return text


def _input_hashes(encoder: Encoder, encoded: Encoded) -> dict[str, int]:
    """Return hashes of the example's input as it is given, as words, and as the tokens that the model sees."""
    words = _words(encoded.group)
    seen = encoder.input_tokens(encoded) if encoder.settings.held_out_by == "tokens" else words
    forms = {"group": encoded.group, "words": words, "seen": seen}
    return {name: xxhash.xxh3_64_intdigest(json.dumps(form).encode()) >> 1 for name, form in forms.items()}


def _words(group: Any) -> Any:
    """Return the input with its spacing normalised."""
    if isinstance(group, list | tuple):
        return [_words(item) for item in group]
    return " ".join(group.split()) if isinstance(group, str) else group
