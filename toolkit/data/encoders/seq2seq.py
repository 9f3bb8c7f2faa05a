"""A source text and its target."""

from collections.abc import Iterator, Mapping
from typing import Any

from toolkit.data.columns import Columns, Row
from toolkit.data.encoders.encoder import Encoded, Encoder, Tell, decode
from toolkit.errors import ToolkitError
from toolkit.finetuning.settings import Seq2SeqSettings

SOURCE_NAMES = "source src", "input input_text source_text prompt", "article document dialogue question", "text"
TARGET_NAMES = "target tgt trg", "output target_text completion", "summary highlights abstract answer response"


class Seq2SeqEncoder(Encoder):
    """Examples have `input_ids` and `labels`, and the uncut `source` and `target` to score generations against."""

    plain = "pairs"
    settings: Seq2SeqSettings

    def __init__(self, tokenizer: Any, settings: Seq2SeqSettings) -> None:
        super().__init__(tokenizer, settings)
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
    def language_id(self) -> int | None:
        """The token that every target begins with, in a multilingual model that has one."""
        first = self.tokenizer(text_target="a")["input_ids"][0]
        return first if self.languages[1] and self.languages[1] in self.tokenizer.convert_ids_to_tokens(first) else None

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        settings = self.settings
        nested = columns.find("--source-column", None, "translation")
        if nested and isinstance(inner := columns.first.values[nested], Mapping):
            return {"pair": nested, **self.detect(Columns(columns.first._replace(values=dict(inner))))}
        target = columns.find("--target-column", settings.target_column, *TARGET_NAMES, taken=[settings.source_column])
        given = settings.source_column or settings.text_column
        source = columns.require("--source-column", given, *SOURCE_NAMES, beside=[target])
        return {"source": source, "target": target or columns.require("--target-column", None, beside=[source])}

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        if "pair" in row.columns:
            row = Row(row.record._replace(values=dict(row.require("pair"))), row.columns)
        row.require("source"), row.require("target")
        source, target = row.text("source"), row.text("target")
        if not source.strip() or not target.strip():
            tell("records dropped because their source or target is empty")
            return
        ids, source_cut = self._tokenize(self.max_length, text=self.settings.prefix + source)
        labels, target_cut = self._tokenize(self.max_target_length, text_target=target)
        if source_cut or target_cut:
            tell(self.cut_event)
        if self.tokenizer.unk_token_id in labels and self.tokenizer.unk_token_id != self.tokenizer.eos_token_id:
            tell("targets with characters that the tokenizer lacks, and the model so cannot write (see --add-tokens)")
        yield Encoded({"input_ids": ids, "labels": labels, "source": source, "target": target}, source)

    def _tokenize(self, limit: int, **text: str) -> tuple[list[int], bool]:
        ids = self.tokenizer(verbose=False, **text)["input_ids"]
        if len(ids) <= limit:
            return ids, False
        return self.tokenizer(truncation=True, max_length=limit, **text)["input_ids"], True

    def length(self, example: Mapping[str, Any]) -> int:
        return len(example["input_ids"]) + len(example["labels"])

    def show(self, example: Mapping[str, Any]) -> str:
        return f"{decode(self.tokenizer, example['input_ids'])}\n⟦{decode(self.tokenizer, example['labels'])}⟧"
