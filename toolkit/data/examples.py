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
from toolkit.base.console import ProgressBar, note, printable, say
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import file_fingerprint, fingerprint
from toolkit.data.cache import cache_root, cached, cached_value
from toolkit.data.columns import Columns, Row
from toolkit.data.mixture import Mixture, mix
from toolkit.data.order import spread
from toolkit.data.padding import IGNORED
from toolkit.data.sources import LEAKED, nothing_left, sets_to_score, source_groups
from toolkit.data.tables import DESELECTED, Plain, Selection, Table, UnusedColumns, load_tables
from toolkit.data.tokens import enough_of, splitting_rules
from toolkit.settings.fields import values_of
from toolkit.settings.finetuning import FinetuneSettings
from toolkit.settings.recipe import RecipeSettings
from toolkit.settings.run import Settings

Tell = Callable[[str], None]  # counts one thing dropped, cut or altered, under the words to tell the user
ORIGIN = "_origin"  # an example's entry, such as a file's path, that is no part of the data's identity
NOT_ABOUT_ENCODING = {"data", "eval_data", "allow_overlap", "cache_dir", "metric", "merge_adapter", "merge_dtype"}
NOT_ABOUT_ENCODING |= {"dropout", "attention", "predict", "predict_format", "freeze", "adapter_only", "answer_pattern"}
NOT_ABOUT_ENCODING |= {field.name for field in fields(Settings)}
HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 2000
PREVIEWED = 3
INPUT_HASHES = ("words", "seen")  # Two examples have the same input if they agree in either of these hashes.
ENTRY = np.dtype([(name, "<i8") for name in ("start", "end", "tokens", "group", *INPUT_HASHES)])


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
        """A user's encoder may count otherwise than the objective."""
        return self.entries["tokens"][list(indices)].tolist() if self.info["is_built_in"] else None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """From the file and not from its map, so that a whole pass leaves none of it in memory."""
        with (self.folder / "examples.jsonl").open("rb") as lines:
            for start in self.entries["start"]:
                lines.seek(start)
                yield json.loads(lines.readline())

    def __reduce__(self) -> tuple[Any, ...]:
        return Examples, (self.folder, self.chosen)  # a loader's worker maps the files; it is not sent a copy


def load_examples(encoder: Encoder) -> tuple[Any, dict[str, Examples]]:
    """The training examples, and the evaluation sets by name (a lone one's is ""), for the encoder's settings.

    Every record has been checked when this returns. With no evaluation data, a part is held out. With `weights`, the
    training examples are a mixture. They are None only under `eval_only`, or under `preview`, which prints some.
    Under `predict`, the sets are its records, for `toolkit.predict`.
    """
    settings = encoder.settings
    if settings.predict:
        return None, _load_inputs(encoder)
    if not settings.data and not (settings.eval_data and (settings.eval_only or settings.preview)):
        raise ToolkitError("There is no data. Give --data a file, a folder or a Hub data set.")
    groups = source_groups(settings, pairs=encoder.plain == "pairs")
    found = {name: encoder.tables(replace(settings, data=group)) for name, group in groups.items()}
    given = {source: tables for source, (tables, _) in found.items() if tables}
    to_score = sets_to_score(settings, {source: scored for source, (_, scored) in found.items()})
    sets = [*given.values(), *to_score.values()]
    readers = [_Reader(encoder, *pair) for pair in zip(sets, Selection.of(settings).fit(sets), strict=True)]
    encoder.adopt(_survey(encoder, readers[: len(given)] or readers))

    parts = {}
    valid = {}
    for source, reader in zip(given, readers, strict=False):
        if not found[source][1] and settings.eval_only and not settings.scores_held_out:
            valid[source] = reader.examples()
        elif not found[source][1]:
            whole = reader.examples()
            parts[source], valid[source] = _hold_out(whole, settings.held_out_by)
            say(f"Held out {len(valid[source]):,} of {len(whole):,} examples to score on.")
        elif not settings.eval_only:
            parts[source] = reader.examples()
    valid |= {name: reader.examples() for name, reader in zip(to_score, readers[len(given) :], strict=True)}
    if not settings.eval_data:
        valid = {name: valid[name] for name in [*groups, *valid] if name in valid}  # in the order of the sources
    if not settings.eval_only:
        parts = {source: _without_scored(part, valid, settings, source) for source, part in parts.items()}
    train = mix(parts, settings.weights) if len(parts) == len(found) else None
    if settings.preview:
        _preview(encoder, train, valid)
    return train, valid


def _load_inputs(encoder: Encoder) -> dict[str, Examples]:
    settings = encoder.settings
    inputs = Inputs(encoder)
    _, sets = encoder.tables(replace(settings, data=[], weights=[], eval_data=settings.predict))
    # With --data, this is a run's own command, whose conditions were written for the training data.
    fitted = Selection.of(settings).fit(list(sets.values()), is_optional=bool(settings.data))
    readers = {name: _Reader(inputs, sets[name], own) for name, own in zip(sets, fitted, strict=True)}
    encoder.prepare_for_inputs(row for reader in readers.values() for row in reader.rows(Counter(), []))
    encoded = {name: reader.examples() for name, reader in readers.items()}
    if settings.preview:
        _preview(inputs, None, encoded)
    return encoded


class _Reader:
    """Reads the selected rows of one set of tables, and encodes them."""

    def __init__(self, encoder: Encoder, tables: list[Table], selection: Selection) -> None:
        self.encoder = encoder
        self.tables = tables
        self.selection = selection
        self.name = tables[0].name + (f" and {len(tables) - 1} more" if len(tables) > 1 else "")
        self.key = [table.key for table in tables], selection.key

    def rows(self, events: Counter[str], layouts: list[str]) -> Iterator[Row]:
        """Columns are detected anew in each table. Each way of reading them is added to `layouts`."""
        for table in self.tables:
            columns = None
            whole = None
            for whole in table.read(events):
                if not self.selection.keeps(whole.values):
                    events[DESELECTED] += 1
                    continue
                record = whole._replace(values=self.selection.visible(whole.values))
                if columns is None:
                    found = Columns(record, partial(self.selection.names, table))
                    columns = {part: name for part, name in self.encoder.detect(found).items() if name is not None}
                    classes = {part: table.classes[name] for part, name in columns.items() if name in table.classes}
                    used = found.named(columns.values())
                    layout = ", ".join(f"{part} from {name!r}" for part, name in columns.items())
                    if unused := found.others(columns.values()):
                        layout += f" (not used: {', '.join(map(repr, unused[:12]))}{', ...' * (len(unused) > 12)})"
                    layouts.append(layout)
                yield Row(record, columns, classes, used, whole.values)
            if whole is None:
                raise ToolkitError(f"{table.name} holds no records.")

    def examples(self) -> Examples:
        root = cache_root(self.encoder.settings.cache_dir)
        examples = Examples(cached(root, "examples", fingerprint(self.encoder.key(), self.key), self._build))
        info = examples.info
        say(f"Read {self.name}: {info['records']:,} records, with {'; '.join(info['layouts'])}.")
        for event, count in info["events"].items():
            first = f" (first: {info['firsts'][event]})" if event in info["firsts"] else ""
            note(f"{self.name}: {event}: {count:,}{first}.")
        return examples

    def _build(self, folder: Path) -> None:
        encoder = self.encoder
        events: Counter[str] = Counter()
        firsts: dict[str, str] = {}
        layouts: list[str] = []
        keepers: dict[str, int] = {}  # for each label, the group that is last to be held out
        unused = UnusedColumns(self.selection)
        digest = xxhash.xxh3_128()
        records = 0
        dropped = 0
        with (
            closing(ProgressBar(f"Tokenising {self.name}: records", "record", brief=True)) as progress,
            (folder / "examples.jsonl").open("wb") as lines,
            (folder / "entries.bin").open("wb") as entries,
        ):

            def tell(event: str) -> None:
                events[event] += 1
                where = Path(row.record.where).name  # without the path, since the cache outlives a move
                firsts.setdefault(event, where if len(self.tables) > 1 else where.rpartition(", ")[2])

            for row in self.rows(events, layouts):
                before = lines.tell()
                for encoded in encoder.encode(row, tell):
                    given = {"id": row.get("id")} if isinstance(row.get("id"), str | int) else {}
                    example = {"index": records + events[DESELECTED]} | given | encoded.example
                    line = _line(example)
                    digest.update(_line(example | {ORIGIN: None}) if ORIGIN in example else line)
                    words = _words(encoded.group)
                    seen = encoder.input_tokens(encoded) if encoder.settings.held_out_by == "tokens" else words
                    hashes = [_hash(value) for value in (encoded.group, words, seen)]
                    place = [lines.tell(), lines.tell() + len(line)]
                    array("q", [*place, encoder.length(example), *hashes]).tofile(entries)
                    lines.write(line)
                    keepers |= {label: max(hashes[0], keepers.get(label, 0)) for label in encoded.labels}
                if lines.tell() == before:
                    dropped += not encoder.is_excluded(row)
                elif not isinstance(encoder, Inputs):
                    unused.add(row)
                records += 1
                progress.advance()
                if records == 1000:  # A large file need not be tokenised to its end to be refused.
                    unused.check(self.name)
            if not lines.tell():
                reasons = "; ".join(f"{event}: {count:,}" for event, count in events.items())
                reasons = reasons[:1].upper() + reasons[1:]
                raise ToolkitError(f"Nothing is left of the {records:,} records of {self.name}. {reasons}.")
        unused.check(self.name)
        info = {
            "fingerprint": digest.hexdigest(),
            "records": records,
            "dropped": dropped,
            "layouts": [*dict.fromkeys(layouts)],
        }
        info |= {"events": events, "firsts": firsts, "keep": [*keepers.values()]}
        atomic.write_json(folder / "info.json", info | {"is_built_in": type(encoder).__module__.startswith("toolkit.")})


def _survey(encoder: Encoder, readers: list[_Reader]) -> Any:
    rows = (row for reader in readers for row in reader.rows(Counter(), []))
    key = fingerprint(encoder.key(), [reader.key for reader in readers])
    return cached_value(cache_root(encoder.settings.cache_dir), "survey", key, lambda: encoder.survey(rows))


def _line(example: dict[str, Any]) -> bytes:
    return json.dumps(example, separators=(",", ":")).encode() + b"\n"


def _hash(group: Any) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(group).encode()) >> 1


def _words(group: Any) -> Any:
    """The input, whatever its spacing."""
    if isinstance(group, list | tuple):
        return [_words(item) for item in group]
    return " ".join(group.split()) if isinstance(group, str) else group


def _without_scored(part: Examples, valid: Mapping[str, Examples], settings: RecipeSettings, source: str) -> Examples:
    """The training examples whose input is in no evaluation set."""
    scored = np.concatenate([examples.entries for examples in valid.values()])
    shared = np.any([np.isin(part.entries[name], scored[name]) for name in INPUT_HASHES], axis=0)
    if not shared.any():
        return part
    # --allow-overlap is about evaluation data. A source that is split still avoids what the other sources hold out.
    is_split = part.chosen is not None and settings.held_out_by != "text"
    if settings.allow_overlap and (shared.all() or not is_split):
        note(f"{source or '--data'}: training examples whose input is also scored: {shared.sum():,}.")
        return part
    if shared.all():
        raise nothing_left(source or "--data")
    rest = Examples(part.folder, np.flatnonzero(~shared) if part.chosen is None else part.chosen[~shared])
    rest.events[LEAKED] = int(shared.sum())
    note(f"{source or '--data'}: {LEAKED}: {shared.sum():,}.")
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
