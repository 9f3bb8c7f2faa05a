"""Turns records into examples with a task's `Encoder`, and splits them into what is trained on and what is scored.

Examples are cached as memory-mapped JSON lines. A `datasets.Dataset` would not do, because examples need not share
one schema, and a run knows its data by a digest of these lines.
"""

import inspect
import json
import re
import uuid
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import xxhash

from toolkit.base import atomic
from toolkit.base.console import note, printable, say
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import file_fingerprint, fingerprint
from toolkit.base.progress_bar import ProgressBar
from toolkit.data.cache import cache_root, cached, cached_value
from toolkit.data.columns import Columns, Row, listed
from toolkit.data.mixture import Mixture, mix
from toolkit.data.order import spread
from toolkit.data.padding import IGNORED
from toolkit.data.sources import LEAKED, nothing_left
from toolkit.data.tables import DESELECTED, Plain, Selection, Table, UnusedColumns, load_tables, select, select_sets
from toolkit.data.tokens import enough_of, splitting_rules
from toolkit.settings.fields import values_of
from toolkit.settings.finetuning import FinetuneSettings
from toolkit.settings.recipe import RecipeSettings
from toolkit.settings.run import Settings

Tell = Callable[[str], None]  # counts one thing dropped, cut or altered, under the words to tell the user
ORIGIN = "_origin"  # an example's entry, such as a file's path, that is no part of the data's identity
UNCUT = "_uncut"  # the truth to score against, where an example could not hold all of it. The digest leaves it out
NOT_ABOUT_ENCODING = {"data", "eval_data", "allow_overlap", "cache_dir", "metric", "merge_adapter", "merge_dtype"}
NOT_ABOUT_ENCODING |= {"dropout", "attention", "predict", "predict_format", "freeze", "adapter_only", "answer_pattern"}
NOT_ABOUT_ENCODING |= {field.name for field in fields(Settings)}
HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 2000
PREVIEWED = 3
INPUT_HASHES = ("words", "seen")  # Two examples have the same input if they agree in either of these hashes.
ENTRY = np.dtype([(name, "<i8") for name in ("start", "end", "tokens", "group", *INPUT_HASHES)])


class Encoded(NamedTuple):
    """An `example` of plain JSON values, with what the held-out split needs to know about it.

    Examples with an equal `group`, which is their input, are never on both sides of the split. Each class in `labels`
    keeps at least one example in training.
    """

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
        """Return the tables of `settings.data`, and the tables of each set to score."""
        return load_tables(settings, self.plain_input if settings.predict else self.plain)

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
            texts = [enough_of(text, self.tokenizer, self.max_length) for text in parts]
            room = self.max_length - self.tokenizer.num_special_tokens_to_add()
            return [ids[:room] for ids in self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]]
        labels = example.get("labels")
        if isinstance(labels, list) and len(labels) == len(example["input_ids"]) and IGNORED in labels:
            return example["input_ids"][: len(labels) - labels[::-1].index(IGNORED)]  # all before the last reply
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


def _code_print(cls: type) -> Any:
    """Return a value that changes with the code. It is random for a class with no source file, as in a notebook."""
    try:
        files = {Path(inspect.getfile(base)) for base in cls.__mro__[:-1]}
        files |= {*Path(__file__).parents[1].rglob("*.py")}
        return cls.__name__, sorted(map(file_fingerprint, files))
    except (OSError, TypeError):
        return uuid.uuid4().hex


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

    `events` counts what was dropped or altered, and `dropped` the selected records that gave no example. A
    `held_out` part is drawn from the examples that are left, so it has neither.
    """

    def __init__(self, folder: Path, chosen: np.ndarray | None = None, *, held_out: bool = False) -> None:
        self.folder = folder
        self.chosen = chosen
        self.info = json.loads((folder / "info.json").read_text(encoding="utf-8"))
        self.events: dict[str, int] = {} if held_out else self.info["events"]
        self.dropped: int = 0 if held_out else self.info["dropped"]
        self._lines = np.memmap(folder / "examples.jsonl", np.uint8, "r")
        entries = np.memmap(folder / "entries.bin", ENTRY, "r")
        self.entries = entries if chosen is None else entries[chosen]
        self.fingerprint = fingerprint(self.info["fingerprint"], chosen)
        self.token_count = int(self.entries["tokens"].sum())

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, place: int) -> dict[str, Any]:
        entry = self.entries[place]
        return json.loads(self._lines[entry["start"] : entry["end"]].tobytes())

    def lengths(self, indices: Sequence[int]) -> list[int] | None:
        """Return the examples' numbers of tokens, or None for a user's encoder, which may count in another way."""
        return self.entries["tokens"][list(indices)].tolist() if self.info["is_built_in"] else None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Read from the file and not from its memory map, so that a whole pass leaves nothing in memory."""
        with (self.folder / "examples.jsonl").open("rb") as lines:
            for start in self.entries["start"]:
                lines.seek(start)
                yield json.loads(lines.readline())

    def __reduce__(self) -> tuple[Any, ...]:
        return Examples, (self.folder, self.chosen)  # a loader's worker maps the files; it is not sent a copy


def load_examples(encoder: Encoder) -> tuple[Any, dict[str, Examples]]:
    """Return the training examples, and the evaluation sets by name. A lone set is named "".

    Every record has been checked when this returns. With no evaluation data, a part is held out. With `weights`, the
    training examples are a mixture. They are None only under `eval_only`, or under `preview`, which prints some.
    Under `predict`, the sets are the records to predict, for `toolkit.predict`.
    """
    settings = encoder.settings
    if settings.predict:
        return None, _load_inputs(encoder)
    if not settings.data and not (settings.eval_data and (settings.eval_only or settings.preview)):
        raise ToolkitError("There is no data. Give --data a file, a folder or a Hub data set.")
    sources, scored, unscored = select_sets(settings, encoder.tables, pairs=encoder.plain == "pairs")
    surveyed = list((sources or scored).values())
    rows = (row for selection in surveyed for row in _rows(encoder, selection, Counter()))
    key = _key(encoder, surveyed)
    encoder.adopt(cached_value(cache_root(settings.cache_dir), "survey", key, lambda: encoder.survey(rows)))

    parts = {}
    valid = {}
    for name, selection in sources.items():
        if name in unscored and settings.eval_only and not settings.scores_held_out:
            valid[name] = _examples(encoder, selection)
        elif name in unscored:
            parts[name], valid[name] = _hold_out(_examples(encoder, selection), settings.held_out_by)
        elif not settings.eval_only:
            parts[name] = _examples(encoder, selection)
    valid |= {name: _examples(encoder, selection) for name, selection in scored.items()}
    if not settings.eval_data:
        valid = {name: valid[name] for name in [*sources, *valid] if name in valid}  # in the order of the sources
    if not settings.eval_only:
        parts = {name: _without_scored(part, valid, settings, name or "--data") for name, part in parts.items()}
    train = mix(parts, settings.weights) if parts and len(parts) == len(sources) else None
    if settings.preview:
        _preview(encoder, train, valid)
    return train, valid


def _load_inputs(encoder: Encoder) -> dict[str, Examples]:
    settings = encoder.settings
    inputs = Inputs(encoder)
    _, sets = encoder.tables(replace(settings, data=[], weights=[], eval_data=settings.predict))
    # With --data, this is a run's own command, whose conditions were written for the training data.
    selections = select(settings, list(sets.values()), is_optional=bool(settings.data))
    encoder.prepare_for_inputs(row for selection in selections for row in _rows(inputs, selection, Counter()))
    encoded = {name: _examples(inputs, selection) for name, selection in zip(sets, selections, strict=True)}
    if settings.preview:
        _preview(inputs, None, encoded)
    return encoded


def _rows(encoder: Encoder, selection: Selection, events: Counter[str]) -> Iterator[Row]:
    for table in selection.tables:
        row = None
        for row in selection.rows(table, encoder.detect, events):
            yield row
        if row is None and not any(table.read(Counter())):
            raise ToolkitError(f"{table.name} holds no records.")


def _key(encoder: Encoder, selections: list[Selection]) -> str:
    return fingerprint(encoder.key(), [([table.key for table in own.tables], own.key) for own in selections])


def _examples(encoder: Encoder, selection: Selection) -> Examples:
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


def _write_examples(encoder: Encoder, selection: Selection, name: str, folder: Path) -> None:
    events: Counter[str] = Counter()
    firsts: dict[str, str] = {}
    layouts: dict[tuple[Any, ...], str] = {}  # Columns are detected anew in each table.
    keepers: dict[str, int] = {}  # For each label, this is the group that is last to be held out.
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
        (folder / "examples.jsonl").open("wb") as lines,
        (folder / "entries.bin").open("wb") as entries,
    ):
        for records, row in enumerate(_rows(encoder, selection, events), 1):
            if (layout := tuple(row.columns.items())) not in layouts:
                layouts[layout] = _describe_columns(row)
            before = lines.tell()
            for encoded in encoder.encode(row, tell):
                given = {"id": row.get("id")} if isinstance(row.get("id"), str | int) else {}
                example = {"index": records - 1 + events[DESELECTED]} | given | encoded.example
                line = _line(example)
                known = {key: None if key == ORIGIN else example[key] for key in example if key != UNCUT}
                digest.update(_line(known) if example.keys() & {ORIGIN, UNCUT} else line)
                words = _words(encoded.group)
                seen = encoder.input_tokens(encoded) if encoder.settings.held_out_by == "tokens" else words
                hashes = [_hash(value) for value in (encoded.group, words, seen)]
                array("q", [lines.tell(), lines.tell() + len(line), encoder.length(example), *hashes]).tofile(entries)
                lines.write(line)
                keepers |= {label: max(hashes[0], keepers.get(label, 0)) for label in encoded.labels}
            if lines.tell() == before:
                dropped += not encoder.is_excluded(row)
            elif not isinstance(encoder, Inputs):
                unused.add(row)
            progress.advance()
            if records == 1000:  # A large file need not be tokenised to its end to be refused.
                unused.check(name)
        if not lines.tell():
            reasons = "".join(f" {event[:1].upper()}{event[1:]}: {count:,}." for event, count in events.items())
            raise ToolkitError(f"Nothing is left of the {records:,} records of {name}.{reasons}")
    unused.check(name)
    info = {"fingerprint": digest.hexdigest(), "records": records, "dropped": dropped, "layouts": [*layouts.values()]}
    info |= {"events": events, "firsts": firsts, "keep": [*keepers.values()]}
    atomic.write_json(folder / "info.json", info | {"is_built_in": type(encoder).__module__.startswith("toolkit.")})


def _describe_columns(row: Row) -> str:
    used = ", ".join(f"{part} from {name!r}" for part, name in row.columns.items())
    unused = Columns(row.record).others(row.columns.values())
    return f"{used} (not used: {listed(unused)})" if unused else used


def _line(example: dict[str, Any]) -> bytes:
    return json.dumps(example, separators=(",", ":")).encode() + b"\n"


def _hash(group: Any) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(group).encode()) >> 1


def _words(group: Any) -> Any:
    """Return the input with its spacing normalised."""
    if isinstance(group, list | tuple):
        return [_words(item) for item in group]
    return " ".join(group.split()) if isinstance(group, str) else group


def _without_scored(part: Examples, valid: Mapping[str, Examples], settings: RecipeSettings, source: str) -> Examples:
    """Return the training examples whose input is in no evaluation set."""
    scored = np.concatenate([examples.entries for examples in valid.values()])
    shared = np.any([np.isin(part.entries[name], scored[name]) for name in INPUT_HASHES], axis=0)
    if not shared.any():
        return part
    # --allow-overlap is about evaluation data. A source that is split still avoids what the other sources hold out.
    is_split = part.chosen is not None and settings.held_out_by != "text"
    if settings.allow_overlap and (shared.all() or not is_split):
        note(f"{source}: training examples whose input is also scored: {shared.sum():,}.")
        return part
    if shared.all():
        raise nothing_left(source)
    rest = Examples(part.folder, np.flatnonzero(~shared) if part.chosen is None else part.chosen[~shared])
    rest.events[LEAKED] = int(shared.sum())
    note(f"{source}: {LEAKED}: {shared.sum():,}.")
    return rest


def _hold_out(examples: Examples, held_out_by: str) -> tuple[Examples, Examples]:
    """Split by a hash of the input, so that neither seed nor order matters, and equal inputs fall on one side."""
    groups = examples.entries["group"]
    kept = np.isin(groups, examples.info["keep"])
    before = np.empty(0)
    while held_out_by != "text" and not np.array_equal(groups, before):  # Equal inputs share their least hash.
        before = groups
        for name in INPUT_HASHES:
            _, alike = np.unique(examples.entries[name], return_inverse=True)
            least = np.full(len(groups), np.iinfo(np.int64).max)
            np.minimum.at(least, alike, groups)
            groups = least[alike]
    distinct, sizes = np.unique(groups, return_counts=True)
    target = min(max(1, round(HELD_OUT_SHARE * len(groups))), MOST_HELD_OUT)
    free = ~np.isin(distinct, groups[kept]) & (sizes <= 2 * target) & (sizes < len(groups))
    if not free.any():
        raise ToolkitError("--data has too few distinct examples to hold some out. Give more, or --eval-data.")
    held = np.isin(groups, distinct[free][: np.searchsorted(sizes[free].cumsum(), target) + 1])
    say(f"Held out {held.sum():,} of {len(held):,} examples to score on.")
    folder = examples.folder
    return Examples(folder, np.flatnonzero(~held)), Examples(folder, np.flatnonzero(held), held_out=True)


def _preview(encoder: Encoder, train: Examples | Mixture | None, valid: Mapping[str, Examples]) -> None:
    """Print a few examples with what is trained on in ⟦brackets⟧, and each set's lengths and losses."""
    parts = train.sources if isinstance(train, Mixture) else {} if train is None else {"": train}
    sets = {f"Training {name}".strip(): examples for name, examples in parts.items()}
    sets |= {f"Evaluation {name}".strip(): examples for name, examples in valid.items()}
    first = next(iter(sets.values()))
    for place in spread(len(first), PREVIEWED):
        example = first[place]
        legend = "" if isinstance(encoder, Inputs) else " Trained on: ⟦what is in brackets⟧"
        say(f"\nRecord {example['index']}, {encoder.length(example):,} tokens.{legend}")
        say(printable(encoder.show(example)))
    say("")
    for name, examples in sets.items():
        marks = np.percentile(examples.entries["tokens"], [50, 90, 99, 100], method="inverted_cdf")
        lengths = "median {:,}, 90% {:,}, 99% {:,}, longest {:,}".format(*map(int, marks))
        say(f"{name}: {len(examples):,} examples. Tokens: {lengths}.")
        if all(examples is part or examples.folder != part.folder for part in parts.values()):
            cut = examples.info["events"].get(encoder.cut_event, 0)
            say(f"  Of {examples.info['records']:,} records read: {cut:,} cut, {examples.info['dropped']:,} dropped.")
