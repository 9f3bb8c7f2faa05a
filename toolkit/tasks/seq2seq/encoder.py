"""A source text and its target."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from toolkit.base.errors import ToolkitError
from toolkit.data.columns import Columns, Row, match
from toolkit.data.encoder import Encoded, Encoder, Tell, decode
from toolkit.data.long_texts import enough_of
from toolkit.tasks.seq2seq.settings import Seq2SeqSettings

SOURCE_NAMES = (
    "source src",
    "input input_text source_text prompt instruction",
    "article document dialogue question",
    "text",
)
TARGET_NAMES = "target tgt trg", "output target_text completion", "summary highlights abstract answer response"
SUMMARY_NAMES = ("summary", "highlights", "abstract")
MOST_UNWRITABLE = 0.2  # the share of targets that may hold the unknown token


class Seq2SeqEncoder(Encoder):
    """Examples have `input_ids` and `labels`, and the uncut `source` and `target` to score generations against."""

    plain = "pairs"
    settings: Seq2SeqSettings

    def __init__(self, tokenizer: Any, settings: Seq2SeqSettings) -> None:
        super().__init__(tokenizer, settings)
        if settings.source_column and settings.text_column and not settings.eval_only:
            raise ToolkitError("--source-column and --text-column name the same input. Give only one.")
        self.max_target_length = settings.max_target_length or self.max_length
        self.languages = settings.source_language, settings.target_language
        if hasattr(tokenizer, "src_lang") != all(self.languages) or any(self.languages) != all(self.languages):
            needs = "needs both" if hasattr(tokenizer, "src_lang") else "has no language codes. Use --prefix, without"
            raise ToolkitError(f"This tokenizer {needs} --source-language and --target-language.")
        if all(self.languages):
            codes = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_vocab()
            for code in self.languages:
                if code not in codes:
                    raise ToolkitError(f"The tokenizer has no language code {code!r}. Spell it as the model card does.")
            tokenizer.src_lang, tokenizer.tgt_lang = self.languages

    @property
    def generation_tokens(self) -> dict[str, int]:
        """How a multilingual model is told its target language: NLLB writes the code first, and mBART, whose labels
        end with it, is given it to start from."""
        ids = self.tokenizer(text_target="a")["input_ids"]
        code = self.languages[1]
        places = {"forced_bos_token_id": ids[0], "decoder_start_token_id": ids[-1]}
        return {
            name: n for name, n in places.items() if code and self.tokenizer.convert_ids_to_tokens(n).strip("_") == code
        }

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        nested, columns = _unnested(columns)
        target, names = self._target_and_source_names(columns)
        source = columns.require("--source-column", self._given_source, *names, beside=[target])
        target = target or columns.require("--target-column", None, beside=[source])
        return {"pair": nested, "source": source, "target": target}

    def detect_input(self, columns: Columns) -> Mapping[str, str | None]:
        nested, columns = _unnested(columns)
        is_summary = columns.find("--source-column", None, "article document dialogue")
        names = ("article document dialogue",) if is_summary else SOURCE_NAMES
        return {"pair": nested, "source": columns.sole("--source-column", self._given_source, *names)}

    @property
    def _given_source(self) -> str | None:
        return self.settings.source_column or self.settings.text_column

    def _target_and_source_names(self, columns: Columns) -> tuple[str | None, tuple[str, ...]]:
        settings = self.settings
        target = columns.find("--target-column", settings.target_column, *TARGET_NAMES, taken=[settings.source_column])
        is_summary = target is not None and match(target, SUMMARY_NAMES)  # its "source" is the newspaper
        return target, ("article document dialogue", "text", *SOURCE_NAMES) if is_summary else SOURCE_NAMES

    def survey(self, rows: Iterable[Row]) -> None:
        """Refuse a tokenizer that cannot write a large share of the first targets, as with another script."""
        if self.settings.allow_unknown_tokens or self.settings.eval_only:
            return
        sample = list(islice(rows, 1000))
        lost = [row for row in sample if self._is_unwritable(_inner(row).text("target"))]
        if len(lost) > MOST_UNWRITABLE * len(sample):
            raise lost[0].error(
                f"the tokenizer lacks a character of this target, and of {len(lost)} of the first {len(sample)} in "
                "all, so the model cannot write them. Give another --model, --add-tokens, or --allow-unknown-tokens."
            )

    def encode_input(self, row: Row, tell: Tell) -> dict[str, Any] | None:
        source = _inner(row).text("source")
        if not source.strip():
            tell("records left out because their source is empty")
            return None
        ids, is_cut = self._tokenize(self.max_length, text=self.settings.prefix + source)
        if is_cut:
            tell(self.cut_event)
        return {"input_ids": ids, "labels": []}

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        row = _inner(row)
        row.require("source"), row.require("target")
        source = row.text("source")
        target = row.text("target")
        if not source.strip() or not target.strip():
            tell("records dropped because their source or target is empty")
            return
        ids, source_cut = self._tokenize(self.max_length, text=self.settings.prefix + source)
        labels, target_cut = self._tokenize(self.max_target_length, text_target=target)
        if source_cut or target_cut:
            tell(self.cut_event)
        if self._is_unwritable(target):
            tell("targets with a character that the tokenizer lacks, so that the model cannot write them")
        yield Encoded({"input_ids": ids, "labels": labels, "source": source, "target": target}, source)

    def _is_unwritable(self, target: str) -> bool:
        text = enough_of(target, self.tokenizer, self.max_target_length)
        ids = self.tokenizer(text_target=text, add_special_tokens=False, verbose=False)["input_ids"]
        return self.tokenizer.unk_token_id in ids

    def _tokenize(self, limit: int, **text: str) -> tuple[list[int], bool]:
        text = {name: enough_of(whole, self.tokenizer, limit) for name, whole in text.items()}
        ids = self.tokenizer(verbose=False, **text)["input_ids"]
        if len(ids) <= limit:
            return ids, False
        return self.tokenizer(truncation=True, max_length=limit, **text)["input_ids"], True

    def length(self, example: Mapping[str, Any]) -> int:
        return len(example["input_ids"]) + len(example["labels"])

    def show(self, example: Mapping[str, Any]) -> str:
        return f"{decode(self.tokenizer, example['input_ids'])}\n⟦{decode(self.tokenizer, example['labels'])}⟧"


def _unnested(columns: Columns) -> tuple[str | None, Columns]:
    """The Hub's translation sets keep both languages in one column: its name, and the columns in it."""
    nested = columns.find("--source-column", None, "translation")
    inner = columns.first.values[nested] if nested else None
    if not isinstance(inner, Mapping):
        return None, columns
    return nested, Columns(columns.first._replace(values=dict(inner)))


def _inner(row: Row) -> Row:
    return Row(row.record._replace(values=dict(row.require("pair"))), row.columns) if "pair" in row.columns else row
