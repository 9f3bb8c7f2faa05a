"""An anchor, a text that matches it, and any that do not."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tokenizers import normalizers

from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import derive_seed
from toolkit.data.columns import Columns, Row, as_structure, as_text
from toolkit.data.encoder import Encoded, Encoder, Tell, decode
from toolkit.data.long_texts import enough_of
from toolkit.tasks.embedding.embedder import Embedder
from toolkit.tasks.embedding.settings import EmbedSettings

ANCHOR_NAMES = "anchor", "query question", "premise title prompt"
POSITIVE_NAMES = (
    "positive pos positives positive_passage positive_passages positive_text positive_document pos_doc pos_text",
    "answer answers passage document context",
    "text",
)
PAIRS = [(f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question")]
PAIRS += [("sent0", "sent1"), ("source", "target")]
NEGATIVE_NAME = re.compile(
    r"(hard[ _-]?)?neg(ative)?s?([ _-]?(passage|doc|document|text|sentence)s?)?([ _-]?\d+)?", re.IGNORECASE
)
VERDICT_NAMES = "label score labels is_duplicate similarity relevance"
MOST_NEGATIVES = 100  # of a record, unless --max-negatives is given
MOST_NEGATIVE_TOKENS = 4096


class EmbeddingEncoder(Encoder):
    """An example has `texts`, the anchor first and its positive second, and for each its `ids` and its `keys`.

    Equal texts have equal keys. `skipped` is how many tokens pooling leaves out at the start of each.
    """

    plain = "pairs"
    settings: EmbedSettings

    def __init__(self, tokenizer: Any, settings: EmbedSettings, embedder: Embedder) -> None:
        super().__init__(tokenizer, settings)
        if any(tokenizer("a").get("token_type_ids", [])) or (embedder.lowercases and not tokenizer.is_fast):
            raise ToolkitError("The model needs token types, or lower case from a slow tokenizer. Use another --model.")
        if embedder.lowercases:  # as the library does it, which leaves special tokens as they are
            self.tokenizer = copy.deepcopy(tokenizer)
            backend = self.tokenizer.backend_tokenizer
            own = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self.prompts = [embedder.prompt("query"), embedder.prompt("document")]
        alone = [self._ids(text) if text and not embedder.pools_prompt else [] for text in self.prompts]
        self.skipped = [len(ids) - (ids[-1] in tokenizer.all_special_ids) if ids else 0 for ids in alone]

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        settings = self.settings
        negatives = [columns.require("--negative-columns", name) for name in settings.negative_columns]
        negatives = negatives or _negative_columns(columns.first.values)
        verdicts = [name for name in columns.first.values if name.lower() in VERDICT_NAMES.split()]
        given = settings.anchor_column or settings.text_column
        anchor = columns.find("--anchor-column", given, *ANCHOR_NAMES, taken=[settings.positive_column])
        positive = columns.find("--positive-column", settings.positive_column, *POSITIVE_NAMES, taken=[anchor])
        if anchor is None and positive is None:
            anchor, positive = columns.named_pair([*PAIRS, ("1", "2")]) or (None, None)
        beside = [positive, *negatives, *verdicts] if positive else []
        anchor = anchor or columns.require("--anchor-column", None, beside=beside)
        positive = positive or columns.require("--positive-column", None, beside=[anchor, *negatives, *verdicts])
        matches = None if settings.matches in (None, "all", "first") else columns.find("--matches", settings.matches)
        parts = {"anchor": anchor, "positive": positive, "matches": matches}
        if negatives or isinstance(as_structure(columns.first.values.get(positive)), list):
            # These are a teacher's scores, which are not needed, or marks, which `_matches` asks about.
            parts |= {f"scores {n}": name for n, name in enumerate(_score_lists(columns.first.values), 1)}
        return parts | {f"negative {n}": name for n, name in enumerate(negatives, 1)}

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        """Yield an example for each of the record's positives."""
        row.require("anchor")
        anchor = row.text("anchor")
        # In JSON, the first record may lack some.
        parts = self.settings.negative_columns or _negative_columns(row.record.values)
        positives, negatives = self._matches(row)
        negatives += [text for part in parts for text in _texts(row, part) if text.strip()]
        if not anchor.strip() or not positives:
            tell("records dropped because their anchor or positive is empty")
            return
        most = self.settings.max_negatives
        if most is not None and len(negatives) > most:
            tell(f"lists of negatives cut to --max-negatives {most}")
        negative_ids = [self._cut(1, text, tell) for text in negatives[: MOST_NEGATIVES if most is None else most]]
        padded = len(negatives) * max(map(len, negative_ids), default=0)
        if most is None and (len(negatives) > MOST_NEGATIVES or padded > MOST_NEGATIVE_TOKENS):
            raise row.error(
                f"{len(negatives):,} negatives share one pass, with {padded:,} tokens after padding. The limits are "
                f"{MOST_NEGATIVES} and {MOST_NEGATIVE_TOKENS:,}. Pass --max-negatives N to keep the first N."
            )
        anchor_ids = self._cut(0, anchor, tell)
        for positive in positives:
            texts = [anchor, positive, *negatives[:most]]
            ids = [anchor_ids, self._cut(1, positive, tell), *negative_ids]
            example = {"ids": ids, "keys": [derive_seed(text.strip()) or 1 for text in texts], "texts": texts[:2]}
            yield Encoded(example | {"skipped": self.skipped + self.skipped[1:] * len(negative_ids)}, anchor)

    def _matches(self, row: Row) -> tuple[list[str], list[str]]:
        """Split the texts of the positive column into those that match and those that do not."""
        row.require("positive")
        texts = _texts(row, "positive")
        column = row.columns["positive"]
        chosen = self.settings.matches
        marks = [1] + [int(chosen != "first")] * (len(texts) - 1)
        if chosen is None and isinstance(as_structure(row.get("positive")), list):
            for name, size in _score_lists(row.whole or row.record.values).items():
                if size == len(texts) and not re.search("^(pos|neg)|(ids?|start|end)$", name.lower()):
                    raise row.error(
                        f"{name!r} scores each text in {column!r}, so some may not match. Pass --matches first if only "
                        f"the first does, --matches {name} if that marks them with 1 and 0, or --matches all."
                    )
        elif chosen not in (None, "all", "first"):
            marks = as_structure(row.get("matches"))
            if not isinstance(marks, list) or len(marks) != len(texts) or any(mark not in (0, 1) for mark in marks):
                raise row.error(f"{chosen!r} should have a 1 or a 0 for each text in {column!r}. See --matches.")
        marked = [(text, mark) for text, mark in zip(texts, marks, strict=False) if text.strip()]
        return [text for text, mark in marked if mark], [text for text, mark in marked if not mark]

    def detect_input(self, columns: Columns) -> Mapping[str, str | None]:
        """An anchor is embedded as a query, and any other text as a document."""
        settings = self.settings
        document = settings.positive_column or settings.text_column
        anchor = columns.find("--anchor-column", settings.anchor_column, *(() if document else ANCHOR_NAMES[:2]))
        if anchor is not None:
            return {"query": anchor}
        return {"document": columns.sole("--text-column", document, "text sentence content", *POSITIVE_NAMES)}

    def encode_input(self, row: Row, tell: Tell) -> dict[str, Any] | None:
        (part,) = row.columns
        role = ("query", "document").index(part)
        if not row.text(part).strip():
            tell("records left out because they have no text")
            return None
        return {"ids": [self._cut(role, row.text(part), tell)], "skipped": [self.skipped[role]]}

    def _cut(self, role: int, text: str, tell: Tell) -> list[int]:
        text = enough_of(self.prompts[role] + text, self.tokenizer, self.max_length)
        ids = self._ids(text)
        if len(ids) <= self.max_length:
            return ids
        tell(f"texts cut to --max-length {self.max_length}")
        return self._ids(text, truncation=True, max_length=self.max_length)

    def _ids(self, text: str, **options: Any) -> list[int]:
        return self.tokenizer(text, verbose=False, **options)["input_ids"]

    def input_tokens(self, encoded: Encoded) -> Any:
        return encoded.example["ids"][0]

    def length(self, example: Mapping[str, Any]) -> int:
        return sum(map(len, example["ids"]))

    def show(self, example: Mapping[str, Any]) -> str:
        anchor, positive, *negatives = (decode(self.tokenizer, ids) for ids in example["ids"])
        return "\n".join([anchor, f"⟦{positive}⟧", *(f"not: {text}" for text in negatives)])


def _negative_columns(names: Iterable[str]) -> list[str]:
    return [name for name in names if NEGATIVE_NAME.fullmatch(name.strip())]


def _score_lists(values: Mapping[str, Any]) -> dict[str, int]:
    """Return the length of each list that holds numbers or has a name such as `labels`, by column."""
    lists = {name: cell for name, value in values.items() if isinstance(cell := as_structure(value), list) and cell}
    return {n: len(c) for n, c in lists.items() if isinstance(c[0], int | float) or n.lower() in VERDICT_NAMES.split()}


def _texts(row: Row, part: str) -> list[str]:
    """Return the cell's text, or each text of its list."""
    cell = as_structure(row.get(part))
    is_list = isinstance(cell, list) and all(item is None or isinstance(item, str) for item in cell)
    return list(map(as_text, cell)) if is_list else [row.text(part)]
