"""A tag for each word, from lists of words or from character spans: the examples, and their loss and scores."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.base.transfers import batch_to_device
from toolkit.data.columns import Columns, Row, as_structure, as_text, match
from toolkit.data.examples import Encoded, Encoder, Tell, decode, special_edges
from toolkit.data.order import spread
from toolkit.data.padding import IGNORED, pad, padded_inputs
from toolkit.loss import Loss, Scores
from toolkit.models.cross_entropy import token_losses
from toolkit.models.fast.paths import FastPaths
from toolkit.settings.tasks import TagSettings
from toolkit.tasks.built_in import BuiltInObjective
from toolkit.tasks.labels import Labels, label_text, refuse_unclear, require_trained
from toolkit.tasks.scorer import Scorer
from toolkit.tasks.spans import (
    as_spans,
    as_tags,
    has_spans,
    marks_spans,
    spans_of,
    split_text,
    tag_names,
    text_of,
    unclear_outside,
)

WORD_NAMES = "tokens", "words word token", "text sentence", "data"
TAG_NAMES = "tags", "ner_tags ner", "labels label tag", "upos pos_tags"
SPAN_NAMES = "spans", "entities ents", "annotations"
TEXT_FIRST = "text sentence", *WORD_NAMES
WORDS_PER_CALL = 100_000  # these two bound the tokenizer's memory
LONGEST_WORD = 100_000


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
            words, tags = [text[start:end] for start, end in bounds], as_tags(bounds, spans, tell)
            in_text = {"text": text, "bounds": bounds, "pieces": pieces}
        if not words:
            tell("records dropped because they have no words")
        return words, [*map(self._renamed, tags)], in_text

    def _pieces(self, words: list[str]) -> list[list[int]]:
        """Return each word's tokens in the running text, which is what a pipeline will give the model."""
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        pieces: list[list[int]] = [[] for _ in words]
        for first in range(0, len(words), WORDS_PER_CALL):
            part = [word[:LONGEST_WORD] for word in words[first : first + WORDS_PER_CALL]]
            space = " " if first else ""
            encoded = self.tokenizer(space + " ".join(part), return_offsets_mapping=True, **options)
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


class Tagging(BuiltInObjective):
    """Cross-entropy on each word's first piece, for `TaggingEncoder`'s examples. A sentence is scored whole, however
    many windows it takes. `metrics` are further `evaluate` modules, which get each sentence's list of tag names."""

    def __init__(self, tokenizer: Any, labels: Sequence[str], metrics: Sequence[str] = ()) -> None:
        self.pad_id = tokenizer.pad_token_id
        self.labels = list(labels)
        self.scorer = Scorer("toolkit.tasks.label_metrics:Spans", metrics)

    def length(self, example: Any) -> int:
        return sum(len(window["input_ids"]) for window in example["windows"])

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        """`places` is [sentence, word]: where the word's first piece is, among all the windows' tokens end to end."""
        batch: dict[str, Any] = self._windows(examples)
        if "weights" in examples[0]:
            batch["weights"] = pad_sequence([torch.tensor(e["weights"]) for e in examples], batch_first=True)
        names = [tag_names(example, self.labels) for example in examples]  # the head may lack some of them
        return batch | {"tags": pad((example["tags"] for example in examples), IGNORED), "names": names}

    def _windows(self, examples: list[Any]) -> dict[str, Tensor]:
        batch = padded_inputs([window["input_ids"] for e in examples for window in e["windows"]], self.pad_id)
        starts = iter(range(0, batch["input_ids"].numel(), batch["input_ids"].shape[1]))
        places = [
            [start + place for window, start in zip(e["windows"], starts, strict=False) for place in window["places"]]
            for e in examples
        ]
        return batch | {"places": pad(places, 0)}

    def model_output(self, model: Any, batch: Mapping[str, Tensor], **options: Any) -> Any:
        return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], **options)

    def _fast_loss(self, model: Any, batch: Mapping[str, Tensor], fast_paths: FastPaths) -> Loss:
        output = fast_paths.call_encoder(model, input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
        return self.loss_from_output(model, batch, output)

    def loss_from_output(self, model: Any, batch: Mapping[str, Tensor], output: Any) -> Loss:
        words = F.embedding(batch["places"], output.logits.flatten(0, 1))
        predictions = {"ids": words.argmax(-1), "true": batch["names"]}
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
        found = self.scorer(*self._sentences(scores.predictions))
        if all(name.isdigit() for name in self.labels):  # "outside" would count as an entity
            return {name: value for name, value in found.items() if name not in ("precision", "recall", "f1")}
        return found

    def details(self, predictions: Any) -> dict[str, Any]:
        return {"per_class": self.scorer.own(*self._sentences(predictions))["per_class"]}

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

    def _sentences(self, predictions: Mapping[str, list[Any]]) -> list[list[list[str]]]:
        """Return the predicted tags and the true ones. Tags that mark no spans each begin one."""
        prefix = "" if marks_spans(self.labels) else "B-"
        sides = map(self._names, predictions["ids"], predictions["true"]), predictions["true"]
        return [[[prefix + tag for tag in tags] for tags in side] for side in sides]
