"""A tag for each word, from lists of words or from character spans: the examples, and their loss and scores."""

import re
import shlex
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import regex
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.base.tensors import batch_to_device
from toolkit.data.columns import Columns, Row, as_structure, as_text, match
from toolkit.data.examples import UNCUT, Encoded, Encoder, Tell, decode, special_edges
from toolkit.data.order import spread
from toolkit.data.padding import IGNORED, pad, padded_inputs
from toolkit.loss import Loss, Scores
from toolkit.models.lm_loss import token_losses
from toolkit.settings.tasks import TagSettings
from toolkit.tasks.built_in import BuiltInObjective
from toolkit.tasks.labels import Labels, label_text, refuse_unclear, require_trained
from toolkit.tasks.scorer import Scorer

WORD_NAMES = "tokens", "words word token", "text sentence", "data"
TAG_NAMES = "tags", "ner_tags ner", "labels label tag", "upos pos_tags"
SPAN_NAMES = "spans", "entities ents", "annotations"
TEXT_FIRST = "text sentence", *WORD_NAMES
PREFIXED = re.compile(r"(?P<place>[BIESLUM])[-_](?P<type>.+)", re.IGNORECASE)
SUFFIXED = re.compile(r"(?P<type>.+)[-_](?P<place>[BIESLUM])", re.IGNORECASE)
OUTSIDE = re.compile(r"0|_|-|out(side)?|others?|none|n/?a|no(t|n)?[-_ ]?(ent(ity)?|tag|ne)", re.IGNORECASE)
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = regex.compile(rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]+|(?!\s)\X", regex.V1)
CHARACTERS_PER_CALL = 500_000  # these three bound the tokenizer's memory
WORDS_PER_CALL = 100_000
LONGEST_WORD = 100_000
RUNNING_TEXT = {"add_special_tokens": False, "split_special_tokens": True, "return_offsets_mapping": True}

Bounds = list[list[int]]  # each word's start and end in its text


class Span(NamedTuple):
    start: int
    end: int
    label: str


class TaggingEncoder(Encoder):
    """An example is a whole sentence: its `words`, their `tags` as ids, and one or more `windows`.

    A window has `input_ids`, and the `places` of the first pieces of the words that it scores. Windows overlap, so that
    words near an edge have context, but each word is scored in one alone. `known` are the tags of the model's head.
    A tag that the head will lack is -100, and has its name in `unknown`. Class weights are in `weights`, by word.
    One that was read from character spans also has its `text`, and the `bounds` of its words in that.
    """

    plain = "conll"
    plain_input = "words"
    settings: TagSettings

    def __init__(self, tokenizer: Any, settings: TagSettings, known: Sequence[str] | None = None) -> None:
        super().__init__(tokenizer, settings)
        if not tokenizer.is_fast:
            raise ToolkitError("Tagging needs a tokenizer that tells where each token came from. Use a fast one.")
        self.known = known and [*map(self._renamed, known)]
        self._before, self._after = special_edges(tokenizer)

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        settings = self.settings
        values = columns.first.values
        # These tools leave the key out where a text has no spans.
        absent = "spans" if "_input_hash" in values else "label" if {"annotator", "id"} <= values.keys() else None
        has_none = not any(isinstance(as_structure(values[name]), list) for name in values if name != "tokens")
        if absent and (has_none or absent == "spans") and match(settings.label_column or absent, values) is None:
            spans: str | None = settings.label_column or absent
        else:
            spans = columns.find("--label-column", settings.label_column, *SPAN_NAMES)
        tagged = settings.label_column or not columns.find("--label-column", None, *TAG_NAMES[:2])
        if spans and tagged and (has_spans(Row(columns.first, {"tags": spans})) or not values.get(spans)):
            return {"words": columns.require("--text-column", settings.text_column, *TEXT_FIRST), "tags": spans}
        words = columns.require("--text-column", settings.text_column, *WORD_NAMES)
        tags = columns.require("--label-column", settings.label_column, *TAG_NAMES, beside=[words])
        return {"words": words, "tags": tags}

    def detect_input(self, columns: Columns) -> Mapping[str, str | None]:
        return {"words": columns.sole("--text-column", self.settings.text_column, *TEXT_FIRST)}

    def prepare_for_inputs(self, rows: Iterable[Row]) -> None:
        self.labels = require_trained(self.known)
        self._require_outside(self.labels, {})

    def survey(self, rows: Iterable[Row]) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        declared = self.settings.label_names
        any_spans = False
        for row in rows:
            any_spans |= has_spans(row)
            _, names, _ = self._read(row, lambda _: None, any_spans=True)
            counts.update(filter(None, names))
            declared = declared or row.classes.get("tags", [])
        return {"counts": counts, "declared": [*map(self._renamed, declared)], "spans": any_spans}

    def adopt(self, facts: dict[str, Any]) -> None:
        counts = facts["counts"]
        self._labels = Labels(counts, self.known, facts["declared"], self.settings)
        self.labels = self._labels.names
        self._any_spans = facts["spans"]
        if len(self.labels) < 2:
            raise ToolkitError(f"A tagger needs two tags or more, and the data has {self._labels}.")
        if self.settings.outside_tag not in ([], ["O"]) and "O" not in self._labels:
            raise ToolkitError(f"--outside-tag names none of the tags, which are {self._labels}.")
        self._require_outside(self.labels, counts)
        given = counts.keys() - {"O"}
        if given and not any(name in self._labels for name in given):
            raise ToolkitError(f"The model has none of the data's tags. It has {self._labels}.")
        say(f"Task    tagging, with {len(self.labels):,} tags: {self._labels}")
        if all(map(str.isdigit, self.labels)):
            say("Tags that are ids are scored by accuracy alone. To score spans, give --label-names.")
        self._weights = self._labels.weights(self.settings.class_weights)

    def _renamed(self, tag: str) -> str:
        """Return O for the tags of `--outside-tag`, also where they have a prefix, as in `B-Other`."""
        spellings = {tag.casefold(), re.sub("^[biesu][-_]|[-_][biesu]$", "", tag.casefold())}
        return "O" if any(name.casefold() in spellings for name in self.settings.outside_tag) else tag

    def _require_outside(self, tags: list[str], counts: Mapping[str, int]) -> None:
        unclear = [] if "O" in self.settings.outside_tag else unclear_outside(tags, counts)
        if unclear:
            refuse_unclear(
                self.settings,
                f"Every tag but O is scored as an entity, including {', '.join(map(repr, unclear[:5]))}. Name the "
                f"tags of words outside any span, as in --outside-tag {shlex.quote(unclear[0])}, and add "
                "O to that flag if the rest are entities.",
            )

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        words, names, in_text = self._read(row, tell, any_spans=self._any_spans)
        if not words:
            return
        unknown = {place: name for place, name in enumerate(names) if name and name not in self._labels}
        if self.settings.label_names or any(map(str.isdigit, unknown.values())):
            unknown = {}  # a tag beyond those that the user has listed is a mistake
        tags = [IGNORED if at in unknown else self._labels.number(name, row, at) for at, name in enumerate(names)]
        for name in dict.fromkeys(unknown.values()):
            self._require_outside([*self.labels, name], {})
            tell(f"sentences with the tag {name[:40]!r}, which the model lacks, so that it counts as missed")
        pieces = in_text.pop("pieces", None) or self._pieces(words)
        example = {"words": words, "tags": tags, "windows": self._windows(pieces, tell)} | in_text
        if unknown:
            example["unknown"] = list(unknown.values())
        if self._weights:
            example["weights"] = [0.0 if tag == IGNORED else self._weights[tag] for tag in tags]
        yield Encoded(example, words, list(map(str, set(tags))))

    def is_excluded(self, row: Row) -> bool:
        return True  # a row with no example has no annotated word to score

    def encode_input(self, row: Row, tell: Tell) -> dict[str, Any] | None:
        """A list of words stands for the text that they make, with a space between each two."""
        text = text_of(row)
        is_list = text is None
        if text is None:
            words = [as_text(word) for word in as_structure(row.get("words"))]
            text = " ".join(words)
            ends = accumulate(len(word) + 1 for word in words)
            bounds = [[end - len(word) - 1, end - 1] for word, end in zip(words, ends, strict=True)]
            pieces = self._pieces(words)
        else:
            bounds, pieces = split_text(self.tokenizer, text)
        if not bounds:
            tell("records dropped because they have no words")
            return None
        return {"text": text, "bounds": bounds, "windows": self._windows(pieces, tell), "is_list": is_list}

    def _read(self, row: Row, tell: Tell, *, any_spans: bool) -> tuple[list[str], list[str], dict[str, Any]]:
        """Return the words, their tags and, from spans, where the words are in the text and its tokens."""
        in_text: dict[str, Any] = {}
        if not has_spans(row) and not (any_spans and not as_structure(row.get("tags")) and text_of(row) is not None):
            words, tags = _sentence(row)
        elif (text := text_of(row)) is None:
            raise row.error("the spans count characters, but the text is a list of words. Name it with --text-column.")
        elif (spans := spans_of(row, text, tell)) is None:
            return [], [], {}
        else:
            bounds, pieces = split_text(self.tokenizer, text)
            words = [text[start:end] for start, end in bounds]
            tags, covered = as_tags(bounds, [span for span in spans if self._renamed(span.label) != "O"], tell)
            in_text = {"text": text, "bounds": bounds, "pieces": pieces} | ({UNCUT: covered} if covered else {})
        if not words:
            tell("records dropped because they have no words")
        return words, [*map(self._renamed, tags)], in_text

    def _pieces(self, words: list[str]) -> list[list[int]]:
        """Return each word's tokens in the running text, which is what a pipeline will give the model."""
        pieces: list[list[int]] = [[] for _ in words]
        for first in range(0, len(words), WORDS_PER_CALL):
            part = [word[:LONGEST_WORD] for word in words[first : first + WORDS_PER_CALL]]
            space = " " if first else ""
            encoded = self.tokenizer(space + " ".join(part), verbose=False, **RUNNING_TEXT)
            ends = np.cumsum([len(word) + 1 for word in part]) - 1 + len(space)  # a space belongs to the word after it
            for token, (_, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
                pieces[first + np.searchsorted(ends, end)].append(token)
        return pieces

    def _windows(self, pieces: list[list[int]], tell: Tell) -> list[dict[str, list[int]]]:
        """Cut a sentence into overlapping windows. Each word has at least one token, and at most as many as fit."""
        room = self.max_length - len(self._before) - len(self._after)
        for word in pieces:
            if not word:
                tell("words with no tokens, given the unknown token so that they are still scored")
                word.append(self.tokenizer.unk_token_id or self.tokenizer.pad_token_id or 0)
            if len(word) > room:
                tell(self.cut_event)
                del word[room:]
        windows = []
        starts = np.array([0, *accumulate(map(len, pieces))])  # of each word, in tokens
        first = 0
        margin = room // 4
        while first < len(pieces):
            left = int(np.searchsorted(starts, max(starts[first] - margin, starts[first + 1] - room)))
            right = int(np.searchsorted(starts, starts[left] + room, "right")) - 1
            last = int(np.searchsorted(starts, starts[right] - margin, "right")) - 1
            last = right if right == len(pieces) else max(first + 1, last)
            ids = [token for word in pieces[left:right] for token in word]
            places = starts[first:last] - starts[left] + len(self._before)
            windows.append({"input_ids": self._before + ids + self._after, "places": places.tolist()})
            first = last
        if len(windows) > 1:
            tell(f"sentences read in several windows of --max-length {self.max_length}")
        return windows

    def length(self, example: Mapping[str, Any]) -> int:
        return sum(len(window["input_ids"]) for window in example["windows"])

    def show(self, example: Mapping[str, Any]) -> str:
        tags = iter(tag_names(example, self.labels))
        lines = []
        for window in example["windows"]:
            tokens = [decode(self.tokenizer, [token]).strip() for token in window["input_ids"]]
            for place in window["places"]:
                tokens[place] += f"⟦{next(tags)}⟧"
            lines.append(" ".join(tokens))
        return "\n".join(lines)


def _sentence(row: Row) -> tuple[list[str], list[str]]:
    """Return the words and the tags, each from a list or from text with spaces between them."""
    cells = [as_structure(row.require(part)) for part in ("words", "tags")]
    words, tags = (cell if isinstance(cell, list | tuple) else as_text(cell).split() for cell in cells)
    if len(words) != len(tags):
        raise row.error(f"{len(words)} words, but {len(tags)} tags. Give each word one tag.")
    return [as_text(word) for word in words], [label_text(tag) for tag in tags]


def scheme_of(tags: Iterable[str]) -> re.Pattern[str]:
    """Return the pattern of `B-PER`, or of `PER-B` if most tags are written that way."""
    spans = {tag for tag in tags if tag.upper() != "O"}
    prefixed, suffixed = (sum(bool(scheme.fullmatch(tag)) for tag in spans) for scheme in (PREFIXED, SUFFIXED))
    return SUFFIXED if suffixed > max(prefixed, len(spans) / 2) else PREFIXED


def marks_spans(tags: list[str]) -> bool:
    """Tags with no outside and no beginning or inside, such as parts of speech, mark single words."""
    has_prefixes = any(re.fullmatch(r"O|[BI][-_].+", tag, re.IGNORECASE) for tag in tags)
    return has_prefixes or ("B" in tags and not {"I", "E"}.isdisjoint(tags)) or scheme_of(tags) is SUFFIXED


def as_iobes(tag: str, scheme: re.Pattern[str]) -> str:
    """BILOU's letters become IOBES's. A tag with no place, as in IO tagging, continues its neighbour's span."""
    if tag.upper() == "O":
        return "O"
    found = scheme.fullmatch(tag)
    if found:
        return found["place"].upper().translate(str.maketrans("LUM", "ESI")) + "-" + found["type"]
    return tag.upper() + "-span" if tag.upper() in ("B", "I") else f"I-{tag}"


def tag_names(example: Mapping[str, Any], labels: Sequence[str]) -> list[str]:
    """Return an example's true tags. Each negative id stands for the next of its `unknown` tags."""
    unknown = iter(example.get("unknown", []))
    return [labels[number] if number >= 0 else next(unknown) for number in example["tags"]]


def unclear_outside(tags: Collection[str], counts: Mapping[str, int]) -> list[str]:
    """Return the tags that may stand for no span although they are not O. They would be scored as entities."""
    others = [tag for tag in tags if tag.upper() != "O"]
    has_outside = len(others) < len(tags)
    scheme = scheme_of(others)
    bare = [tag for tag in others if not scheme.fullmatch(tag) and tag.upper() not in {*"BIESLUM"}]
    if marks_spans(others) and len(bare) < len(others):
        return bare or ([] if has_outside else [max(others, key=lambda tag: counts.get(tag, 0))])
    if has_outside or all(map(str.isdigit, tags)):
        return []
    return [tag for tag in tags if OUTSIDE.fullmatch(tag) or counts.get(tag, 0) > 2 / 3 * sum(counts.values())]


def text_of(row: Row) -> str | None:
    """Return the running text, or None for a list of words. Label Studio keeps it inside `data`."""
    cell = row.get("words")
    if isinstance(cell, Mapping):
        texts = [value for value in cell.values() if isinstance(value, str)]
        if "text" not in cell and len(texts) != 1:
            raise row.error(f"cannot tell which of {list(cell)[:8]} is the text. Export as JSON-MIN.")
        return str(cell["text"]) if "text" in cell else texts[0]
    return None if isinstance(as_structure(cell), list | tuple) else row.text("words")


def has_spans(row: Row) -> bool:
    cell = as_structure(row.get("tags"))
    return isinstance(cell, list | tuple) and any(isinstance(item, list | tuple | Mapping) for item in cell)


def spans_of(row: Row, text: str, tell: Tell) -> list[Span] | None:
    """Return the row's spans, or None for a text that was not annotated."""
    items = as_structure(row.get("tags")) or []
    if "_input_hash" in row.record.values and row.get("answer") in ("reject", "ignore"):  # Prodigy's
        tell("records dropped because they were rejected or ignored in annotation")
        return None
    if isinstance(row.get("words"), Mapping):  # Label Studio's
        done = [item for item in items if isinstance(item, Mapping) and not item.get("was_cancelled")]
        if not done:
            tell("records dropped because they have not been annotated")
            return None
        values = ([result.get("value") or {} for result in one.get("result", [])] for one in done)
        *others, last = ([_span(row, text, value, tell) for value in one if "start" in value] for one in values)
        if any(set(other) != set(last) for other in others):
            raise row.error(f"its {len(done)} annotations differ. Keep one of them, and export again.")
        return last
    if not isinstance(items, list | tuple):
        raise row.error(f"other records have spans, but this has {str(items)[:60]!r}. Give all one form.")
    return [_span(row, text, item, tell) for item in items]


def _span(row: Row, text: str, item: Any, tell: Tell) -> Span:
    quoted = None
    parts = item
    if isinstance(item, Mapping):
        names = ("start", "start_offset", "begin"), ("end", "end_offset"), ("label", "labels", "type", "tag", "entity")
        parts = [next((item[name] for name in group if item.get(name) is not None), None) for group in names]
        quoted = item.get("text")
    start, end, label, *_ = [*parts, None, None, None] if isinstance(parts, list | tuple) else [None] * 3
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    if type(start) is not int or type(end) is not int or not isinstance(label, str | int) or not label_text(label):
        raise row.error(f"a span must have a start, an end and one label, but is {str(item)[:80]}. Fix the row.")
    if isinstance(quoted, str) and not _reads(text[start:end], quoted):
        units = text.encode("utf-16-le")  # in which a browser counts
        moved = [len(units[: 2 * at].decode("utf-16-le", "ignore")) for at in (start, end)]
        if not _reads(text[moved[0] : moved[1]], quoted):
            raise row.error(f"the span {quoted[:40]!r} is not at {start} to {end}, where {text[start:end][:40]!r} is.")
        tell("spans whose offsets were read as counting UTF-16 units")
        start, end = moved
    if not 0 <= start < end <= len(text):
        raise row.error(f"the span from {start} to {end} is not within the text's {len(text)} characters. Fix the row.")
    return Span(start, end, label_text(label))


def _reads(found: str, quoted: str) -> bool:
    return found.split() in (quoted.split(), quoted.replace("\\n", "\n").split())


def split_text(tokenizer: Any, text: str) -> tuple[Bounds, list[list[int]]]:
    """Return the words' bounds, and each word's tokens in the text as it is. Words that share a token are merged."""
    starts = {word.start() for word in WORD.finditer(text)}
    bounds: Bounds = []
    pieces: list[list[int]] = []
    spaces: list[int] = []  # they belong to the word after them
    for offset in range(0, len(text), CHARACTERS_PER_CALL):
        part = text[offset : offset + CHARACTERS_PER_CALL]
        encoded = tokenizer(part, verbose=False, **RUNNING_TEXT)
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


def as_tags(bounds: Bounds, spans: list[Span], tell: Tell) -> tuple[list[str], list[str]]:
    """A span takes in the words that it touches. Of spans that overlap, the longest stays.

    Returns each word's tag, and the first tag of each span that found no room.
    """
    tags = ["O"] * len(bounds)
    covered = []
    for start, end, label in sorted(set(spans), key=lambda span: (span.start - span.end, span)):
        first = bisect_right(bounds, start, key=lambda word: word[1])
        last = bisect_left(bounds, end, key=lambda word: word[0])
        if first >= last or set(tags[first:last]) != {"O"}:
            tell("spans that count as missed because they overlap a longer one, or hold no word")
            covered.append(f"B-{label}")
            continue
        if bounds[first][0] < start or bounds[last - 1][1] > end:
            tell("spans widened to whole words")
        tags[first:last] = [f"B-{label}", *[f"I-{label}"] * (last - first - 1)]
    return tags, covered


def as_spans(text: str, bounds: Bounds, tags: Sequence[str], labels: list[str]) -> list[dict[str, Any]]:
    """Return the spans that `tags` mark, as they are scored. `labels` are all the model's tags."""
    from seqeval.metrics.sequence_labeling import get_entities

    scheme = scheme_of(labels)
    marked = [as_iobes(tag, scheme) for tag in tags] if marks_spans(labels) else [f"S-{tag}" for tag in tags]
    spans = (Span(bounds[first][0], bounds[last][1], label) for label, first, last in get_entities(marked))
    return [span._asdict() | {"text": text[span.start : span.end]} for span in spans]


def span_scores(predictions: Any, references: Any, missed: Sequence[str] = ()) -> dict[str, Any]:
    """Return precision, recall and F1 of whole spans, as CoNLL's scorer counts them, and accuracy per word.

    `missed` has a tag for each further true span, which the references had no room for.
    """
    from seqeval.metrics import accuracy_score, classification_report

    sides = [*predictions, *[["O"]] * len(missed)], [*references, *([tag] for tag in missed)]
    scheme = scheme_of(tag for side in sides for tags in side for tag in tags)
    predicted, true = ([[as_iobes(tag, scheme) for tag in tags] for tags in side] for side in sides)
    report = {"micro avg": {"precision": 0, "recall": 0, "f1-score": 0}}
    if any(tag != "O" for tags in predicted + true for tag in tags):
        report = classification_report(true, predicted, output_dict=True, zero_division=0)
    rows = {name: {key.removesuffix("-score"): float(n) for key, n in row.items()} for name, row in report.items()}
    per_class = {name: row | {"support": int(row["support"])} for name, row in rows.items() if name[-4:] != " avg"}
    scores = {name: rows["micro avg"][name] for name in ("precision", "recall", "f1")}
    return scores | {"accuracy": accuracy_score(references, predictions), "per_class": per_class}


class Tagging(BuiltInObjective):
    """Cross-entropy on each word's first piece, for `TaggingEncoder`'s examples. A sentence is scored whole, however
    many windows it takes. `metrics` are further `evaluate` modules, which get each sentence's list of tag names."""

    def __init__(self, tokenizer: Any, labels: Sequence[str], metrics: Sequence[str] = ()) -> None:
        self.pad_id = tokenizer.pad_token_id
        self.labels = list(labels)
        self.scorer = Scorer(span_scores, metrics)

    def length(self, example: Any) -> int:
        return sum(len(window["input_ids"]) for window in example["windows"])

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        """`places` is [sentence, word]: where the word's first piece is, among all the windows' tokens end to end."""
        batch: dict[str, Any] = self._windows(examples)
        if "weights" in examples[0]:
            batch["weights"] = pad_sequence([torch.tensor(e["weights"]) for e in examples], batch_first=True)
        batch["names"] = [tag_names(example, self.labels) for example in examples]  # the head may lack some of them
        batch["covered"] = [example.get(UNCUT, []) for example in examples]
        return batch | {"tags": pad((example["tags"] for example in examples), IGNORED)}

    def _windows(self, examples: list[Any]) -> dict[str, Tensor]:
        batch = padded_inputs([window["input_ids"] for e in examples for window in e["windows"]], self.pad_id)
        starts = iter(range(0, batch["input_ids"].numel(), batch["input_ids"].shape[1]))
        places = [
            [start + place for window, start in zip(e["windows"], starts, strict=False) for place in window["places"]]
            for e in examples
        ]
        return batch | {"places": pad(places, 0)}

    def loss_from_output(self, model: Any, batch: Mapping[str, Tensor], output: Any) -> Loss:
        words = F.embedding(batch["places"], output.logits.flatten(0, 1))
        predictions = {"ids": words.argmax(-1), "true": batch["names"], "covered": batch["covered"]}
        losses = token_losses(words, batch["tags"])
        weights = batch["weights"] if model.training and "weights" in batch else batch["tags"] != IGNORED
        return Loss((losses * weights).sum(1), weights.sum(1), predictions=predictions)

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        batch = batch_to_device(self._windows(examples), model.device)
        best = self.model_output(model, batch).logits.argmax(-1).flatten()[batch["places"]].cpu()
        lines = []
        for example, ids in zip(examples, best, strict=True):
            tags = self._names(ids, example["bounds"])
            spans = as_spans(example["text"], example["bounds"], tags, self.labels)
            lines.append({"prediction": spans} | ({"predicted_tags": tags} if example["is_list"] else {}))
        return lines

    def metrics(self, scores: Scores) -> dict[str, float]:
        found = self.scorer(**self._sentences(scores.predictions))
        if all(name.isdigit() for name in self.labels):  # "outside" would count as an entity
            return {name: value for name, value in found.items() if name not in ("precision", "recall", "f1")}
        return found

    def details(self, predictions: Any) -> dict[str, Any]:
        return {"per_class": span_scores(**self._sentences(predictions))["per_class"]}

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        predicted = self._names(prediction["ids"], prediction["true"])
        line = {"tokens": example["words"], "tags": prediction["true"], "prediction": predicted}
        if "text" not in example:
            return line
        spans = as_spans(example["text"], example["bounds"], predicted, self.labels)
        return line | {"text": example["text"], "predicted_spans": spans}

    def check(self, model: nn.Module, data: Any) -> None:
        self._paths_to_try(model).try_unpadding()
        self.scorer.rehearse([tag_names(data[place], self.labels) for place in spread(len(data), 64)])

    def _names(self, ids: Tensor, words: Sequence[Any]) -> list[str]:
        return [self.labels[number] for number in ids[: len(words)].tolist()]

    def _sentences(self, predictions: Mapping[str, list[Any]]) -> dict[str, Any]:
        """Return the arguments of `span_scores`. Tags that mark no spans each begin one."""
        prefix = "" if marks_spans(self.labels) else "B-"
        sides = map(self._names, predictions["ids"], predictions["true"]), predictions["true"]
        said, true = ([[prefix + tag for tag in tags] for tags in side] for side in sides)
        return {"predictions": said, "references": true, "missed": [*chain(*predictions["covered"])]}
