"""Tagging: a tag for each word, read from lists of words or from character spans, and scored by whole spans."""

import re
import shlex
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import regex
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.base.tensors import batch_to_device
from toolkit.data.columns import Columns, Row, as_structure, as_text, listed, match
from toolkit.data.examples import UNCUT, Encoded, Encoder, Tell, decode, special_edges
from toolkit.data.order import evenly_spaced
from toolkit.data.padding import IGNORED, pad, padded_inputs
from toolkit.loss import Loss, Scores
from toolkit.settings.tasks import TagSettings
from toolkit.tasks.built_in import BuiltInObjective, Formula
from toolkit.tasks.labels import Labels, label_text, refuse_unclear, require_trained
from toolkit.tasks.scorer import Scorer

WORD_NAMES = "tokens", "words word token", "text sentence", "data"
TEXT_NAMES = "text sentence", *WORD_NAMES
TAG_NAMES = "tags", "ner_tags ner", "labels label tag", "upos pos_tags"
SPAN_NAMES = "spans", "entities ents", "annotations"
SPAN_KEYS = ("start", "start_offset", "begin"), ("end", "end_offset"), ("label", "labels", "type", "tag", "entity")

PREFIXED = re.compile(r"(?P<place>[BIESLUM])[-_](?P<type>.+)", re.IGNORECASE)
SUFFIXED = re.compile(r"(?P<type>.+)[-_](?P<place>[BIESLUM])", re.IGNORECASE)
OUTSIDE = re.compile(r"0|_|-|out(side)?|others?|none|n/?a|no(t|n)?[-_ ]?(ent(ity)?|tag|ne)", re.IGNORECASE)
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = regex.compile(rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]+|(?!\s)\X", regex.V1)

WITH_OFFSETS = {"add_special_tokens": False, "split_special_tokens": True, "return_offsets_mapping": True}
CHARACTERS_PER_CALL = 500_000  # These three limits bound the tokenizer's memory.
WORDS_PER_CALL = 100_000
LONGEST_WORD = 100_000

Bounds = list[list[int]]  # Each word's start and end in its text.
Pieces = list[list[int]]  # Each word's token ids.


class Span(NamedTuple):
    start: int
    end: int
    label: str


class Sentence(NamedTuple):
    """A record's words and their tags. A text with character spans also gives the last two fields."""

    words: list[str]
    tags: list[str]
    pieces: Pieces | None = None
    entries: Mapping[str, Any] = {}  # These are added to the example.


class TaggingEncoder(Encoder):
    """Makes an example of each sentence, with its `words`, their `tags` as ids, and one or more `windows`.

    A window has `input_ids`, and the `places` of the first tokens of the words that it scores. Windows overlap, so that
    words near an edge have context, but each word is scored only once. `known` holds the tags of the model's head.
    A tag that the head lacks has the id -100, and its name is in `unknown`. Class weights are in `weights`, by word.
    An example that was read from character spans also has its `text`, and the `bounds` of its words.
    """

    plain = "conll"
    plain_input = "words"
    settings: TagSettings

    def __init__(self, tokenizer: Any, settings: TagSettings, known: Sequence[str] | None = None) -> None:
        super().__init__(tokenizer, settings)
        if not tokenizer.is_fast:
            raise ToolkitError("Tagging needs a tokenizer that tells where each token came from. Use a fast one.")
        self.known = known and [self._renamed(tag) for tag in known]
        self._before, self._after = special_edges(tokenizer)

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        settings = self.settings
        if spans := self._span_column(columns):
            return {"words": columns.require("--text-column", settings.text_column, *TEXT_NAMES), "tags": spans}
        words = columns.require("--text-column", settings.text_column, *WORD_NAMES)
        tags = columns.require("--label-column", settings.label_column, *TAG_NAMES, beside=[words])
        return {"words": words, "tags": tags}

    def _span_column(self, columns: Columns) -> str | None:
        """Return the column of character spans, or None if the data has a tag for each word."""
        given = self.settings.label_column
        values = columns.first.values
        if not given and columns.find("--label-column", None, *TAG_NAMES[:2]):
            return None
        # Prodigy and Label Studio leave the key out if a text has no spans.
        has_lists = any(isinstance(as_structure(values[name]), list) for name in values if name != "tokens")
        if "_input_hash" in values and match(given or "spans", values) is None:
            return given or "spans"
        if {"annotator", "id"} <= values.keys() and not has_lists and match(given or "label", values) is None:
            return given or "label"
        column = columns.find("--label-column", given, *SPAN_NAMES)
        return column if column and (not values.get(column) or _holds_spans(values[column])) else None

    def survey(self, rows: Iterable[Row]) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        declared = self.settings.label_names
        has_spans = False
        for row in rows:
            has_spans |= _holds_spans(row.get("tags"))
            counts.update(tag for tag in self._read(row, lambda _: None, expects_spans=True).tags if tag)
            declared = declared or row.classes.get("tags", [])
        return {"counts": counts, "declared": [self._renamed(tag) for tag in declared], "spans": has_spans}

    def adopt(self, facts: dict[str, Any]) -> None:
        counts = facts["counts"]
        self._has_spans = facts["spans"]
        self._tags = Labels(counts, self.known, facts["declared"], self.settings)
        self.labels = self._tags.names
        if len(self.labels) < 2:
            raise ToolkitError(f"A tagger needs two tags or more, and the data has {self._tags}.")
        if self.settings.outside_tag not in ([], ["O"]) and "O" not in self._tags:
            raise ToolkitError(f"--outside-tag names none of the tags, which are {self._tags}.")
        self._require_clear_outside(self.labels, counts)
        entities = counts.keys() - {"O"}
        if entities and not any(tag in self._tags for tag in entities):
            raise ToolkitError(f"The model has none of the data's tags. It has {self._tags}.")
        say(f"Task    tagging, with {len(self.labels):,} tags: {self._tags.first()}")
        self._weights = self._tags.weights(self.settings.class_weights)

    def _renamed(self, tag: str) -> str:
        """Return O for a tag that `--outside-tag` names, even if it has a prefix, as `B-Other` does."""
        spellings = {tag.casefold(), re.sub("^[biesu][-_]|[-_][biesu]$", "", tag.casefold())}
        return "O" if any(name.casefold() in spellings for name in self.settings.outside_tag) else tag

    def _require_clear_outside(self, tags: list[str], counts: Mapping[str, int]) -> None:
        unclear = [] if "O" in self.settings.outside_tag else _possible_outside_tags(tags, counts)
        if unclear:
            refuse_unclear(
                self.settings,
                f"Every tag but O is scored as an entity, including {listed(unclear)}. Name the tags of words outside "
                f"any span, as in --outside-tag {shlex.quote(unclear[0])}, and add O if the rest are entities.",
            )

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        words, tags, pieces, entries = self._read(row, tell, expects_spans=self._has_spans)
        if not words:
            return
        ids = []
        unknown = []
        for word, tag in enumerate(tags):
            # A blank tag, an id that is too high, and a tag that --label-names does not list are mistakes.
            if tag in self._tags or not tag or tag.isdigit() or self.settings.label_names:
                ids.append(self._tags.id_in(row, tag, word))
            else:
                ids.append(IGNORED)
                unknown.append(tag)
        for tag in dict.fromkeys(unknown):
            self._require_clear_outside([*self.labels, tag], {})
            tell(f"sentences with the tag {tag[:40]!r}, which the model lacks, so that it counts as missed")
        windows = self._windows(pieces or _tokenize_words(self.tokenizer, words), tell)
        example = {"words": words, "tags": ids, "windows": windows, **entries}
        if unknown:
            example["unknown"] = unknown
        if self._weights:
            example["weights"] = [0.0 if number == IGNORED else self._weights[number] for number in ids]
        yield Encoded(example, words, list(map(str, set(ids))))

    def is_excluded(self, row: Row) -> bool:
        return True  # A row that gives no example has no annotated word, so no score is missing anything.

    def _read(self, row: Row, tell: Tell, *, expects_spans: bool) -> Sentence:
        """Read a row. With `expects_spans`, a text with no tags is a text with no spans."""
        is_plain_text = expects_spans and not as_structure(row.get("tags")) and _text(row) is not None
        if not is_plain_text and not _holds_spans(row.get("tags")):
            cells = [as_structure(row.require(part)) for part in ("words", "tags")]
            words, tags = (cell if isinstance(cell, list | tuple) else as_text(cell).split() for cell in cells)
            if len(words) != len(tags):
                raise row.error(f"{len(words)} words, but {len(tags)} tags. Give each word one tag.")
            sentence = Sentence([as_text(word) for word in words], [label_text(tag) for tag in tags])
        elif (text := _text(row)) is None:
            raise row.error("the spans count characters, but the text is a list of words. Name it with --text-column.")
        elif (spans := _spans(row, text, tell)) is None:
            return Sentence([], [])
        else:
            bounds, pieces = _tokenize_text(self.tokenizer, text)
            tags, missed = _spans_to_tags(bounds, [span for span in spans if self._renamed(span.label) != "O"], tell)
            entries = {"text": text, "bounds": bounds} | ({UNCUT: missed} if missed else {})
            sentence = Sentence([text[start:end] for start, end in bounds], tags, pieces, entries)
        if not sentence.words:
            tell("records dropped because they have no words")
        return sentence._replace(tags=[self._renamed(tag) for tag in sentence.tags])

    def _windows(self, pieces: Pieces, tell: Tell) -> list[dict[str, list[int]]]:
        """Cut a sentence into overlapping windows. A word with no tokens is scored at the unknown token."""
        room = self.max_length - len(self._before) - len(self._after)
        for word in pieces:
            if not word:
                word.append(self.tokenizer.unk_token_id or self.tokenizer.pad_token_id or 0)
            if len(word) > room:
                tell(self.cut_event)
                del word[room:]
        starts = [0, *accumulate(map(len, pieces))]  # Each word's position in tokens.
        margin = room // 4
        windows = []
        first = 0
        while first < len(pieces):  # A window reads the words from `left` to `right`, and scores `first` to `last`.
            left = bisect_left(starts, max(starts[first] - margin, starts[first + 1] - room))
            right = bisect_right(starts, starts[left] + room) - 1
            last = right if right == len(pieces) else max(first + 1, bisect_right(starts, starts[right] - margin) - 1)
            ids = [*self._before, *chain(*pieces[left:right]), *self._after]
            places = [len(self._before) + start - starts[left] for start in starts[first:last]]
            windows.append({"input_ids": ids, "places": places})
            first = last
        return windows

    def detect_input(self, columns: Columns) -> Mapping[str, str | None]:
        return {"words": columns.sole("--text-column", self.settings.text_column, *TEXT_NAMES)}

    def prepare_for_inputs(self, rows: Iterable[Row]) -> None:
        self.labels = require_trained(self.known)
        self._require_clear_outside(self.labels, {})

    def encode_input(self, row: Row, tell: Tell) -> dict[str, Any] | None:
        text = _text(row)
        is_list = text is None
        if text is None:  # The predicted spans refer to the words joined by spaces.
            words = [as_text(word) for word in as_structure(row.get("words"))]
            text = " ".join(words)
            starts = accumulate((len(word) + 1 for word in words), initial=0)
            bounds = [[start, start + len(word)] for word, start in zip(words, starts, strict=False)]
            pieces = _tokenize_words(self.tokenizer, words)
        else:
            bounds, pieces = _tokenize_text(self.tokenizer, text)
        if not bounds:
            tell("records dropped because they have no words")
            return None
        return {"text": text, "bounds": bounds, "windows": self._windows(pieces, tell), "is_list": is_list}

    def length(self, example: Mapping[str, Any]) -> int:
        return sum(len(window["input_ids"]) for window in example["windows"])

    def show(self, example: Mapping[str, Any]) -> str:
        tags = iter(_true_tags(example, self.labels))
        lines = []
        for window in example["windows"]:
            tokens = [decode(self.tokenizer, [token]).strip() for token in window["input_ids"]]
            for place in window["places"]:
                tokens[place] += f"⟦{next(tags)}⟧"
            lines.append(" ".join(tokens))
        return "\n".join(lines)


def _true_tags(example: Mapping[str, Any], labels: Sequence[str]) -> list[str]:
    """Return the names of an example's tags, including those that the head lacks."""
    unknown = iter(example.get("unknown", []))
    return [next(unknown) if number == IGNORED else labels[number] for number in example["tags"]]


def _text(row: Row) -> str | None:
    """Return the row's text, or None if it has a list of words."""
    cell = row.get("words")
    if isinstance(cell, Mapping):  # Label Studio keeps the text inside `data`.
        texts = [cell["text"]] if "text" in cell else [value for value in cell.values() if isinstance(value, str)]
        if len(texts) != 1:
            raise row.error(f"cannot tell which of {listed(cell)} is the text. Export as JSON-MIN.")
        return str(texts[0])
    return None if isinstance(as_structure(cell), list | tuple) else row.text("words")


def _holds_spans(cell: Any) -> bool:
    items = as_structure(cell)
    return isinstance(items, list | tuple) and any(isinstance(item, list | tuple | Mapping) for item in items)


def _spans(row: Row, text: str, tell: Tell) -> list[Span] | None:
    """Return the row's character spans, or None if its text was not annotated."""
    items = as_structure(row.get("tags")) or []
    if "_input_hash" in row.record.values and row.get("answer") in ("reject", "ignore"):  # Prodigy's format.
        tell("records dropped because they were rejected or ignored in annotation")
        return None
    if not isinstance(row.get("words"), Mapping):
        return [_parse_span(row, text, item, tell) for item in items]
    annotations = []  # Label Studio's full export has one for each annotator.
    for item in items:
        if isinstance(item, Mapping) and not item.get("was_cancelled"):
            values = [result.get("value") or {} for result in item.get("result", [])]
            annotations.append([_parse_span(row, text, value, tell) for value in values if "start" in value])
    if not annotations:
        tell("records dropped because they have not been annotated")
        return None
    if len(set(map(frozenset, annotations))) > 1:
        raise row.error(f"its {len(annotations)} annotations differ. Keep one of them, and export again.")
    return annotations[0]


def _parse_span(row: Row, text: str, item: Any, tell: Tell) -> Span:
    """Parse `[start, end, label]`, or an object with such keys. If the object quotes its text, check the offsets."""
    start = end = label = quoted = None
    if isinstance(item, Mapping):
        start, end, label = (next((item[k] for k in keys if item.get(k) is not None), None) for keys in SPAN_KEYS)
        quoted = item.get("text")
    elif isinstance(item, list | tuple) and len(item) >= 3:
        start, end, label = item[:3]
    if isinstance(label, list) and len(label) == 1:
        label = label[0]
    if type(start) is not int or type(end) is not int or not isinstance(label, str | int) or not label_text(label):
        raise row.error(f"a span must have a start, an end and one label, but is {str(item)[:80]}. Fix the row.")
    if isinstance(quoted, str):
        spellings = quoted.split(), quoted.replace("\\n", "\n").split()
        if text[start:end].split() not in spellings:
            problem = f"the span {quoted[:40]!r} is not at {start} to {end}, where {text[start:end][:40]!r} is."
            units = text.encode("utf-16-le")  # Tools that run in a browser count UTF-16 units.
            start, end = (len(units[: 2 * offset].decode("utf-16-le", "ignore")) for offset in (start, end))
            if text[start:end].split() not in spellings:
                raise row.error(problem)
            tell("spans whose offsets were read as counting UTF-16 units")
    if not 0 <= start < end <= len(text):
        raise row.error(f"the span from {start} to {end} is not within the text's {len(text)} characters. Fix the row.")
    return Span(start, end, label_text(label))


def _tokenize_words(tokenizer: Any, words: list[str]) -> Pieces:
    """Return each word's tokens when the words are joined by spaces, because a pipeline tokenises running text."""
    pieces: Pieces = [[] for _ in words]
    for first in range(0, len(words), WORDS_PER_CALL):
        part = [word[:LONGEST_WORD] for word in words[first : first + WORDS_PER_CALL]]
        space = " " if first else ""
        encoded = tokenizer(space + " ".join(part), verbose=False, **WITH_OFFSETS)
        ends = [len(space) + end - 1 for end in accumulate(len(word) + 1 for word in part)]
        for token, (_, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            pieces[first + bisect_left(ends, end)].append(token)  # A space belongs to the word after it.
    return pieces


def _tokenize_text(tokenizer: Any, text: str) -> tuple[Bounds, Pieces]:
    """Split a text into words, and return their bounds and tokens. Words that share a token are merged."""
    starts = {word.start() for word in WORD.finditer(text)}
    bounds: Bounds = []
    pieces: Pieces = []
    spaces: list[int] = []  # Tokens of white space belong to the word after them.
    for offset in range(0, len(text), CHARACTERS_PER_CALL):
        part = text[offset : offset + CHARACTERS_PER_CALL]
        encoded = tokenizer(part, verbose=False, **WITH_OFFSETS)
        for token, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            first = offset + end - len(part[start:end].lstrip())
            last = offset + start + len(part[start:end].rstrip())
            if first >= last:
                spaces.append(token)
                continue
            if not bounds or first > bounds[-1][1] or (first == bounds[-1][1] and first in starts):
                bounds.append([first, last])
                pieces.append([])
            bounds[-1][1] = max(last, bounds[-1][1])
            pieces[-1] += [*spaces, token]
            spaces = []
    return bounds, pieces


def _spans_to_tags(bounds: Bounds, spans: list[Span], tell: Tell) -> tuple[list[str], list[str]]:
    """Return each word's tag, and the first tag of each span that is left out.

    A span includes every word that it touches. A word has one tag, so the longest of overlapping spans is kept.
    """
    tags = ["O"] * len(bounds)
    missed = []
    for start, end, label in sorted(set(spans), key=lambda span: (span.start - span.end, span)):
        first = bisect_right(bounds, start, key=lambda word: word[1])
        last = bisect_left(bounds, end, key=lambda word: word[0])
        if set(tags[first:last]) != {"O"}:
            tell("spans that count as missed because they overlap a longer one, or hold no word")
            missed.append(f"B-{label}")
            continue
        if bounds[first][0] < start or bounds[last - 1][1] > end:
            tell("spans widened to whole words")
        tags[first:last] = [f"B-{label}"] + [f"I-{label}"] * (last - first - 1)
    return tags, missed


def default_loss(logits: Tensor, tags: Tensor, weights: Tensor) -> Loss:
    """Return each sentence's summed loss and its weight. `recipes/tag.py` shows the same function, with the shapes."""
    losses = F.cross_entropy(logits.flatten(0, 1), tags.flatten(), reduction="none").view_as(tags)
    return Loss((weights * losses).sum(1), weights.sum(1))


class Tagging(BuiltInObjective):
    """Trains a tagger with `loss(logits, tags, weights)` on each word's first token, and scores and predicts with it.

    The examples are those of `TaggingEncoder`. A sentence is scored whole, however many windows it takes.
    `metrics` are further scores, which get each sentence's list of tag names.
    """

    def __init__(
        self, tokenizer: Any, labels: Sequence[str], metrics: Sequence[str] = (), *, loss: Formula = default_loss
    ) -> None:
        self.pad_id = tokenizer.pad_token_id
        self.labels = list(labels)
        self.scorer = Scorer(span_scores, metrics)
        self._formula = loss

    def check(self, model: nn.Module, data: Any) -> None:
        self._paths_to_try(model).try_unpadding()
        self.scorer.rehearse([_true_tags(data[place], self.labels) for place in evenly_spaced(len(data), 64)])

    def length(self, example: Any) -> int:
        return sum(len(window["input_ids"]) for window in example["windows"])

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        batch: dict[str, Any] = self.collate_inputs(examples)
        batch["tags"] = pad((example["tags"] for example in examples), IGNORED)
        batch["names"] = [_true_tags(example, self.labels) for example in examples]
        batch["missed"] = [example.get(UNCUT, []) for example in examples]
        if "weights" in examples[0]:
            batch["weights"] = pad_sequence([torch.tensor(e["weights"]) for e in examples], batch_first=True)
        return batch

    def collate_inputs(self, examples: list[Any]) -> dict[str, Tensor]:
        """Make each window a row. `places`, [sentences, words], finds each word's first token in the flattened rows."""
        batch = padded_inputs([window["input_ids"] for e in examples for window in e["windows"]], self.pad_id)
        row_start = 0
        places: list[list[int]] = []
        for example in examples:
            places.append([])
            for window in example["windows"]:
                places[-1] += [row_start + place for place in window["places"]]
                row_start += batch["input_ids"].shape[1]
        return batch | {"places": pad(places, 0)}

    def loss_from_output(self, model: Any, batch: Mapping[str, Tensor], output: Any) -> Loss:
        logits = F.embedding(batch["places"], output.logits.flatten(0, 1)).float()
        weights = batch["weights"] if model.training and "weights" in batch else (batch["tags"] != IGNORED).float()
        loss = self._formula(logits, batch["tags"], weights)
        predictions = {"ids": logits.argmax(-1), "true": batch["names"], "missed": batch["missed"]}
        return (loss if isinstance(loss, Loss) else Loss(loss))._replace(predictions=predictions)

    def metrics(self, scores: Scores) -> dict[str, float]:
        found = self.scorer(**self._to_score(scores.predictions))
        if all(map(str.isdigit, self.labels)):  # Bare ids do not tell which words are outside any span.
            return {name: value for name, value in found.items() if name not in ("precision", "recall", "f1")}
        return found

    def details(self, predictions: Any) -> dict[str, Any]:
        return {"per_class": span_scores(**self._to_score(predictions))["per_class"]}

    def _to_score(self, predictions: Mapping[str, list[Any]]) -> dict[str, Any]:
        """Return the arguments of `span_scores`. If the tags mark single words, each of them begins a span."""
        prefix = "" if _marks_spans(self.labels) else "B-"
        predicted = map(self._names, predictions["ids"], map(len, predictions["true"]))
        return {
            "predictions": [[prefix + tag for tag in tags] for tags in predicted],
            "references": [[prefix + tag for tag in tags] for tags in predictions["true"]],
            "missed": list(chain(*predictions["missed"])),
        }

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        predicted = self._names(prediction["ids"], len(example["words"]))
        line = {"tokens": example["words"], "tags": prediction["true"], "prediction": predicted}
        if "text" in example:
            line |= {"text": example["text"], "predicted_spans": self._tags_to_spans(example, predicted)}
        return line

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        batch = batch_to_device(self.collate_inputs(examples), model.device)
        best = self.model_output(model, batch).logits.argmax(-1).flatten()[batch["places"]].cpu()
        lines = []
        for example, ids in zip(examples, best, strict=True):
            tags = self._names(ids, len(example["bounds"]))
            spans = self._tags_to_spans(example, tags)
            lines.append({"prediction": spans} | ({"predicted_tags": tags} if example["is_list"] else {}))
        return lines

    def _names(self, ids: Tensor, words: int) -> list[str]:
        return [self.labels[number] for number in ids[:words].tolist()]

    def _tags_to_spans(self, example: Any, tags: list[str]) -> list[dict[str, Any]]:
        """Return the character spans that the tags mark, counted as they are in the scores."""
        from seqeval.metrics.sequence_labeling import get_entities

        scheme = _scheme(self.labels)
        marked = [_as_iobes(tag, scheme) for tag in tags] if _marks_spans(self.labels) else [f"S-{tag}" for tag in tags]
        bounds = example["bounds"]
        spans = [Span(bounds[first][0], bounds[last][1], label) for label, first, last in get_entities(marked)]
        return [span._asdict() | {"text": example["text"][span.start : span.end]} for span in spans]


def span_scores(predictions: Any, references: Any, missed: Sequence[str] = ()) -> dict[str, Any]:
    """Return precision, recall and F1 of whole spans, as CoNLL's scorer counts them, and the accuracy of words.

    `missed` has the first tag of each further true span, which the references could not hold.
    """
    from seqeval.metrics import accuracy_score, classification_report

    predicted = [*predictions, *[["O"]] * len(missed)]
    true = [*references, *([tag] for tag in missed)]
    scheme = _scheme(chain(*predicted, *true))
    predicted = [[_as_iobes(tag, scheme) for tag in tags] for tags in predicted]
    true = [[_as_iobes(tag, scheme) for tag in tags] for tags in true]
    report = {"micro avg": {"precision": 0, "recall": 0, "f1-score": 0, "support": 0}}
    if any(tag != "O" for tag in chain(*predicted, *true)):
        report = classification_report(true, predicted, output_dict=True, zero_division=0)

    def scores(row: Mapping[str, Any]) -> dict[str, Any]:
        return {"precision": float(row["precision"]), "recall": float(row["recall"]), "f1": float(row["f1-score"])}

    classes = {name: row for name, row in report.items() if not name.endswith(" avg")}
    per_class = {name: scores(row) | {"support": int(row["support"])} for name, row in classes.items()}
    return scores(report["micro avg"]) | {"accuracy": accuracy_score(references, predictions), "per_class": per_class}


def _scheme(tags: Iterable[str]) -> re.Pattern[str]:
    """Return the pattern of `B-PER`, or of `PER-B` if most tags are written that way."""
    entities = {tag for tag in tags if tag.upper() != "O"}
    prefixed = sum(bool(PREFIXED.fullmatch(tag)) for tag in entities)
    suffixed = sum(bool(SUFFIXED.fullmatch(tag)) for tag in entities)
    return SUFFIXED if suffixed > max(prefixed, len(entities) / 2) else PREFIXED


def _marks_spans(tags: list[str]) -> bool:
    """Return whether the tags mark spans. Tags with no O, B or I, such as parts of speech, mark single words."""
    has_prefixes = any(re.fullmatch(r"O|[BI][-_].+", tag, re.IGNORECASE) for tag in tags)
    return has_prefixes or ("B" in tags and ("I" in tags or "E" in tags)) or _scheme(tags) is SUFFIXED


def _as_iobes(tag: str, scheme: re.Pattern[str]) -> str:
    """Return the tag in the IOBES scheme. A tag with no prefix, as in IO tagging, continues its neighbour's span."""
    if tag.upper() == "O":
        return "O"
    if found := scheme.fullmatch(tag):
        return found["place"].upper().translate(str.maketrans("LUM", "ESI")) + "-" + found["type"]
    return tag.upper() + "-span" if tag.upper() in ("B", "I") else f"I-{tag}"


def _possible_outside_tags(tags: Collection[str], counts: Mapping[str, int]) -> list[str]:
    """Return the tags other than O that may stand for words outside any span. They would be scored as entities."""
    others = [tag for tag in tags if tag.upper() != "O"]
    has_outside = len(others) < len(tags)
    scheme = _scheme(others)
    bare = [tag for tag in others if not scheme.fullmatch(tag) and tag.upper() not in set("BIESLUM")]
    if _marks_spans(others) and len(bare) < len(others):
        return bare if bare or has_outside else [max(others, key=lambda tag: counts.get(tag, 0))]
    if has_outside or all(map(str.isdigit, tags)):
        return []
    return [tag for tag in tags if OUTSIDE.fullmatch(tag) or counts.get(tag, 0) > 2 / 3 * sum(counts.values())]
