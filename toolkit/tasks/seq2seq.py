"""From a source text to a target, with an encoder-decoder."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from toolkit.base.errors import ToolkitError
from toolkit.base.transfers import batch_to_device
from toolkit.data.columns import Columns, Row, match
from toolkit.data.examples import Encoded, Encoder, Tell, decode
from toolkit.data.order import spread
from toolkit.data.padding import IGNORED, pad, padded_inputs
from toolkit.data.tokens import enough_of
from toolkit.distributed.gathering import gathered
from toolkit.distributed.shards import in_pass
from toolkit.loss import Loss, Scores
from toolkit.models.blocks import attention_of
from toolkit.models.cross_entropy import Scored, score_logits
from toolkit.models.fast.paths import FastPaths
from toolkit.models.trial import TRIAL_ERRORS, trial
from toolkit.settings.tasks import Seq2SeqSettings
from toolkit.tasks.built_in import BuiltInObjective
from toolkit.tasks.chat.generation import count_truncated, decode_reply, stop_ids_of
from toolkit.tasks.scorer import Scorer, perplexity

ARTICLES = "article document dialogue"
SOURCE_NAMES = "source src", "input input_text source_text prompt instruction", f"{ARTICLES} question", "text"
TARGET_NAMES = "target tgt trg", "output target_text completion", "summary highlights abstract answer response"
SUMMARY_NAMES = ("summary", "highlights", "abstract")
MOST_UNWRITABLE = 0.2  # the share of targets that may hold the unknown token
TOKENS = ["bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "bad_words_ids"]
TOKENS += ["forced_bos_token_id", "forced_eos_token_id"]


class Seq2SeqEncoder(Encoder):
    """Examples have `input_ids` and `labels`, and the uncut `source` and `target` to score generations against."""

    plain = "pairs"
    settings: Seq2SeqSettings

    def __init__(self, tokenizer: Any, settings: Seq2SeqSettings) -> None:
        super().__init__(tokenizer, settings)
        if settings.source_column and settings.text_column and not settings.eval_only:
            raise ToolkitError("--source-column and --text-column name the same input. Give only one.")
        self._given_source = settings.source_column or settings.text_column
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
        return {name: n for name, n in places.items() if self.tokenizer.convert_ids_to_tokens(n).strip("_") == code}

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        nested, columns = _unnested(columns)
        settings = self.settings
        target = columns.find("--target-column", settings.target_column, *TARGET_NAMES, taken=[settings.source_column])
        is_summary = target is not None and match(target, SUMMARY_NAMES)  # its "source" is the newspaper
        names = (ARTICLES, "text", *SOURCE_NAMES) if is_summary else SOURCE_NAMES
        source = columns.require("--source-column", self._given_source, *names, beside=[target])
        target = target or columns.require("--target-column", None, beside=[source])
        return {"pair": nested, "source": source, "target": target}

    def detect_input(self, columns: Columns) -> Mapping[str, str | None]:
        nested, columns = _unnested(columns)
        is_summary = columns.find("--source-column", None, ARTICLES)
        names = (ARTICLES,) if is_summary else SOURCE_NAMES
        return {"pair": nested, "source": columns.sole("--source-column", self._given_source, *names)}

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


class Seq2Seq(BuiltInObjective):
    """Cross-entropy of every target token. An example has `input_ids`, `labels`, and the `target` as text.

    Evaluation also generates, by the model's `generation_config`, and scores that against the uncut target.
    `metrics` are further `evaluate` modules, which get strings.
    """

    def __init__(self, tokenizer: Any, metrics: Sequence[str] = (), answer_pattern: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.scorer = Scorer("toolkit.tasks.metric:Overlap", metrics, answer_pattern)

    def length(self, example: Any) -> int:
        return len(example["input_ids"]) + len(example["labels"])

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        batch = padded_inputs([example["input_ids"] for example in examples], self.tokenizer.pad_token_id)
        labels = pad((example["labels"] for example in examples), IGNORED)
        return batch | {"labels": labels, "targets": [example["target"] for example in examples]}

    def model_output(self, model: Any, batch: Mapping[str, Any], **options: Any) -> Any:
        return _forward(model, batch["labels"], **_inputs(batch), **options)

    def loss_from_output(self, model: Any, batch: Mapping[str, Any], output: Any) -> Loss:
        return self._loss(model, batch, score_logits(output, batch["labels"]))

    def _fast_loss(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths) -> Loss:
        inputs = _inputs(batch)
        if fast_paths.ready_mask and model.training:
            inputs = _with_ready_mask(inputs)
        call = partial(_forward, model, batch["labels"], **inputs)
        return self._loss(model, batch, fast_paths.score_targets(call, batch["labels"]))

    def _loss(self, model: Any, batch: Mapping[str, Any], scored: Scored) -> Loss:
        if model.training:
            return Loss(scored.sums, scored.counts)
        with gathered(model):
            predictions = {"text": self._generate(model, batch), "target": batch["targets"]}
        return Loss(scored.sums, scored.counts, predictions=predictions)

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        batch = padded_inputs([example["input_ids"] for example in examples], self.tokenizer.pad_token_id)
        texts = self._generate(model, batch_to_device(batch, model.device))
        return [{"prediction": text} | self.scorer.describe(text) for text in texts]

    def _generate(self, model: Any, batch: Mapping[str, Any]) -> list[str]:
        config = model.generation_config
        rows = model.generate(**_inputs(batch))[:, 1:]  # without the decoder's start token, which may be EOS
        if config.forced_eos_token_id is not None and rows.shape[1] == config.max_new_tokens:
            rows = rows[:, :-1]  # an EOS that is forced at the limit does not mean that the text is complete
        stop_ids = stop_ids_of(model)
        return [decode_reply(self.tokenizer, ids, stop_ids, skip_special_tokens=True) for ids in rows.tolist()]

    def metrics(self, scores: Scores) -> dict[str, float]:
        texts = scores.predictions["text"]
        overlap = self.scorer(texts, scores.predictions["target"])
        return {"perplexity": perplexity(scores.loss), **overlap, "truncated": count_truncated(texts)}

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        line = {name: example[name] for name in ("source", "target") if name in example}
        return line | {"prediction": prediction["text"]} | self.scorer.describe(prediction["text"], example["target"])

    def check(self, model: nn.Module, data: Any) -> None:
        self.scorer.rehearse([data[place]["target"] for place in spread(len(data), 8)])
        fast_paths = self._paths_to_try(model)
        fast_paths.try_fused_loss(lambda model, ids: _forward(model, ids, input_ids=ids))
        if fast_paths.model is not None and any(weight.is_cuda for weight in model.parameters()):
            fast_paths.ready_mask = _try_ready_mask(model)


def _inputs(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}


def _with_ready_mask(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """In the shape that sdpa takes. transformers reads a flat one back from the device, to see if it can drop it."""
    return inputs | {"attention_mask": inputs["attention_mask"].bool()[:, None, None]}


def _try_ready_mask(model: nn.Module) -> bool:
    with trial(model) as (_, ids), torch.no_grad():
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids).tril(6)}
        expected = in_pass(model, partial(_forward, model, ids, **inputs)).logits
        with suppress(*TRIAL_ERRORS):
            found = in_pass(model, partial(_forward, model, ids, **_with_ready_mask(inputs))).logits
            return attention_of(model) == "sdpa" and torch.equal(found, expected)
    return False


def _forward(model: Any, labels: Tensor, **inputs: Any) -> Any:
    """Architectures start the decoder in different ways, so the model does the shifting."""
    shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    decoding = {"decoder_input_ids": shift(labels=labels)} if shift else {"labels": labels}
    return model(**inputs, **decoding, use_cache=False)


def configure_seq2seq(model: Any, settings: Seq2SeqSettings, **tokens: int) -> None:
    """Keep the model's special tokens, and drop the lengths and penalties that suited its earlier task.

    The settings go into the model's `generation_config`, so that its export generates as evaluation did.
    `tokens` replace special tokens by name, as those that choose a multilingual model's language do.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    options = {name: getattr(base.generation_config, name, None) for name in TOKENS} | tokens
    length = settings.max_new_tokens or settings.max_target_length or settings.max_length
    base.generation_config = transformers.GenerationConfig(
        **options, max_new_tokens=length, num_beams=settings.num_beams
    )
    if getattr(base.config, "task_specific_params", None):
        base.config.task_specific_params = None  # a pipeline would apply their prefix and lengths
