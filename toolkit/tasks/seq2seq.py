"""Writing a target text for a source text, with an encoder-decoder."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

import regex
import torch
import transformers
from torch import Tensor, nn

from toolkit.base.errors import ToolkitError
from toolkit.base.tensors import batch_to_device
from toolkit.base.wrappers import in_pass
from toolkit.data.columns import Columns, Row, match
from toolkit.data.examples import Encoded, Encoder, Tell, decode
from toolkit.data.order import evenly_spaced
from toolkit.data.padding import IGNORED, pad, padded_inputs
from toolkit.loss import Loss, Scores
from toolkit.models.blocks import attention_of
from toolkit.models.fast_paths import FastPaths
from toolkit.models.fsdp import gathered
from toolkit.models.trial import TRIAL_ERRORS, trial
from toolkit.settings.tasks import Seq2SeqSettings
from toolkit.tasks.built_in import Formula, LanguageObjective, tokenize_within
from toolkit.tasks.generation import count_truncated, decode_reply, stop_ids_of
from toolkit.tasks.scorer import Scorer

ARTICLES = "article document dialogue"
SOURCE_NAMES = "source src", "input input_text source_text prompt instruction", f"{ARTICLES} question", "text"
TARGET_NAMES = "target tgt trg", "output target_text completion", "summary highlights abstract answer response"
SUMMARY_NAMES = ("summary", "highlights", "abstract")
MOST_UNWRITABLE = 0.2  # At most this share of the targets may hold the unknown token.
# ROUGE's own tokenizer drops all but ASCII. This agrees with it there, and keeps other scripts.
WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[[\p{L}\p{M}\p{N}]--\p{Han}]+", regex.V1)
KEPT_OPTIONS = ("_token_id", "bad_words_ids")  # A generation config keeps the entries whose names end like this.


class Seq2SeqEncoder(Encoder):
    """Makes examples with `input_ids` and `labels`, and the whole `source` and `target` as text."""

    plain = "pairs"
    settings: Seq2SeqSettings

    def __init__(self, tokenizer: Any, settings: Seq2SeqSettings) -> None:
        super().__init__(tokenizer, settings)
        if settings.source_column and settings.text_column and not settings.eval_only:
            raise ToolkitError("--source-column and --text-column name the same input. Give only one.")
        self._given_source = settings.source_column or settings.text_column
        self.max_target_length = settings.max_target_length or self.max_length
        self.languages = settings.source_language, settings.target_language
        if not hasattr(tokenizer, "src_lang") and any(self.languages):
            raise ToolkitError("This tokenizer has no language codes. Use --prefix instead of the language flags.")
        if hasattr(tokenizer, "src_lang"):
            codes = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_vocab()
            if not all(code in codes for code in self.languages):
                raise ToolkitError("Give --source-language and --target-language, as the model card spells the codes.")
            tokenizer.src_lang, tokenizer.tgt_lang = self.languages

    @property
    def generation_tokens(self) -> dict[str, int]:
        """The entries of a generation config that tell a multilingual model its target language.

        NLLB writes the language code first. mBART's labels end with the code, and its decoder starts from it.
        """
        ids = self.tokenizer(text_target="a")["input_ids"]
        code = self.languages[1]
        places = {"forced_bos_token_id": ids[0], "decoder_start_token_id": ids[-1]}
        return {name: n for name, n in places.items() if self.tokenizer.convert_ids_to_tokens(n).strip("_") == code}

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        nested, columns = _unnested(columns)
        settings = self.settings
        target = columns.find("--target-column", settings.target_column, *TARGET_NAMES, taken=[settings.source_column])
        is_summary = target is not None and match(target, SUMMARY_NAMES)  # There, "source" is the newspaper.
        names = (ARTICLES, "text", *SOURCE_NAMES) if is_summary else SOURCE_NAMES
        source = columns.require("--source-column", self._given_source, *names, beside=[target])
        target = target or columns.require("--target-column", None, beside=[source])
        return {"pair": nested, "source": source, "target": target}

    def detect_input(self, columns: Columns) -> Mapping[str, str | None]:
        nested, columns = _unnested(columns)
        return {"pair": nested, "source": columns.sole("--source-column", self._given_source, ARTICLES, *SOURCE_NAMES)}

    def survey(self, rows: Iterable[Row]) -> None:
        """Refuse a tokenizer that cannot write a large share of the first targets, as with another script."""
        if self.settings.allow_unknown_tokens or self.settings.eval_only:
            return
        sample = list(islice(rows, 1000))
        lost = [row for row in sample if self.tokenizer.unk_token_id in self._target(_inner(row))[0][:-1]]
        if len(lost) > MOST_UNWRITABLE * len(sample):
            raise lost[0].error(
                f"the tokenizer lacks a character of this target, and of {len(lost)} of the first {len(sample)} in "
                "all, so the model cannot write them. Give another --model, --add-tokens, or --allow-unknown-tokens."
            )

    def encode_input(self, row: Row, tell: Tell) -> dict[str, Any] | None:
        source = _inner(row).text("source")
        if not source.strip():
            tell("records dropped because their source is empty")
            return None
        inputs, is_cut = tokenize_within(self.tokenizer, self.max_length, {"text": self.settings.prefix + source})
        if is_cut:
            tell(self.cut_event)
        return {"input_ids": inputs["input_ids"], "labels": []}

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        inner = _inner(row)
        inner.require("source")
        inner.require("target")
        texts = {part: inner.text(part) for part in ("source", "target")}
        if not texts["target"].strip():
            tell("records dropped because their target is empty")
        elif inputs := self.encode_input(row, tell):
            labels, is_cut = self._target(inner)
            if is_cut:
                tell(f"targets cut to --max-target-length {self.max_target_length}")
            if self.tokenizer.unk_token_id in labels[:-1]:  # Some tokenizers end every text with that token.
                tell("targets with a character that the tokenizer lacks, so that the model cannot write them")
            yield Encoded(inputs | {"labels": labels} | texts, texts["source"])

    def _target(self, row: Row) -> tuple[list[int], bool]:
        found, is_cut = tokenize_within(self.tokenizer, self.max_target_length, {"text_target": row.text("target")})
        return found["input_ids"], is_cut

    def length(self, example: Mapping[str, Any]) -> int:
        return len(example["input_ids"]) + len(example["labels"])

    def show(self, example: Mapping[str, Any]) -> str:
        return f"{decode(self.tokenizer, example['input_ids'])}\n⟦{decode(self.tokenizer, example['labels'])}⟧"


def _unnested(columns: Columns) -> tuple[str | None, Columns]:
    """Return the name of the column in which the Hub's translation sets nest their languages, and its columns."""
    nested = columns.find("--source-column", None, "translation")
    inner = columns.first.values[nested] if nested else None
    if not isinstance(inner, Mapping):
        return None, columns
    return nested, Columns(columns.first._replace(values=dict(inner)))


def _inner(row: Row) -> Row:
    return Row(row.record._replace(values=dict(row.require("pair"))), row.columns) if "pair" in row.columns else row


class Seq2Seq(LanguageObjective):
    """The cross-entropy of every target token. An example has `input_ids`, `labels`, and the `target` as text.

    Evaluation also generates, by the model's `generation_config`, and scores that against the uncut target.
    `metrics` are further `evaluate` modules, which get strings. `loss` is as for `CausalLM`.
    """

    def __init__(
        self,
        tokenizer: Any,
        metrics: Sequence[str] = (),
        answer_pattern: str | None = None,
        *,
        loss: Formula | None = None,
    ) -> None:
        super().__init__(loss=loss)
        self.tokenizer = tokenizer
        self.scorer = Scorer(overlap_scores, metrics, answer_pattern)

    def length(self, example: Any) -> int:
        return len(example["input_ids"]) + len(example["labels"])

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        batch = padded_inputs([example["input_ids"] for example in examples], self.tokenizer.pad_token_id)
        labels = pad((example["labels"] for example in examples), IGNORED)
        return batch | {"labels": labels, "targets": [example.get("target") for example in examples]}

    def _forward(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths, **options: Any) -> Any:
        inputs = self._inputs(batch)
        if fast_paths.ready_mask and model.training:
            inputs = _with_ready_mask(inputs)
        return _forward(model, batch["labels"], **inputs, **options)

    def _loss(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths, run_model: Callable[[], Any]) -> Loss:
        loss = self._token_loss(model, fast_paths.score_targets(run_model, batch["labels"]), batch["labels"])
        if model.training:
            return loss
        with gathered(model):
            return loss._replace(predictions={"text": self._generate(model, batch), "target": batch["targets"]})

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        texts = self._generate(model, batch_to_device(self.collate(examples), model.device))
        return [{"prediction": text} | self.scorer.describe(text) for text in texts]

    def _generate(self, model: Any, batch: Mapping[str, Any]) -> list[str]:
        config = model.generation_config
        rows = model.generate(**self._inputs(batch))[:, 1:]  # The decoder's start token may be EOS, so it is dropped.
        if config.forced_eos_token_id is not None and rows.shape[1] == config.max_new_tokens:
            rows = rows[:, :-1]  # An EOS that is forced at the limit does not mean that the text is complete.
        stop_ids = stop_ids_of(model)
        return [decode_reply(self.tokenizer, ids, stop_ids, skip_special_tokens=True) for ids in rows.tolist()]

    def metrics(self, scores: Scores) -> dict[str, float]:
        texts = scores.predictions["text"]
        overlap = self.scorer(texts, scores.predictions["target"])
        return super().metrics(scores) | overlap | {"truncated": count_truncated(texts)}

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        line = {name: example[name] for name in ("source", "target") if name in example}
        return line | {"prediction": prediction["text"]} | self.scorer.describe(prediction["text"], example["target"])

    def check(self, model: nn.Module, data: Any) -> None:
        self.scorer.rehearse([data[place]["target"] for place in evenly_spaced(len(data), 8)])
        fast_paths = self._paths_to_try(model)
        fast_paths.try_fused_loss(lambda model, ids: _forward(model, ids, input_ids=ids))
        if fast_paths.model is not None and any(weight.is_cuda for weight in model.parameters()):
            fast_paths.ready_mask = _try_ready_mask(model)


def overlap_scores(predictions: list[str], references: list[str]) -> dict[str, float]:
    """Return SacreBLEU's BLEU and chrF with their defaults, and the mean F-measure of ROUGE. All run from 0 to 100."""
    import sacrebleu
    from rouge_score.rouge_scorer import RougeScorer

    words = SimpleNamespace(tokenize=lambda text: WORD.findall(text.lower()))
    rows = list(map(RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=words).score, references, predictions))
    return {
        "bleu": sacrebleu.corpus_bleu(predictions, [references], force=True).score,
        "chrf": sacrebleu.corpus_chrf(predictions, [references]).score,
    } | {name: 100 * sum(row[name].fmeasure for row in rows) / len(rows) for name in rows[0]}


def _with_ready_mask(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give the mask the shape that sdpa takes. transformers would read a flat mask back from the device."""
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
    """Run the model. It shifts the labels itself, since architectures start the decoder in different ways."""
    shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    decoding = {"decoder_input_ids": shift(labels=labels)} if shift else {"labels": labels}
    return model(**inputs, **decoding, use_cache=False)


def configure_seq2seq(model: Any, settings: Seq2SeqSettings, **tokens: int) -> None:
    """Keep the model's special tokens, and drop the lengths and penalties that suited its earlier task.

    The settings go into the model's `generation_config`, so that its export generates as evaluation did.
    `tokens` replace special tokens by name, as those that choose a multilingual model's language do.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    options = {name: value for name, value in vars(base.generation_config).items() if name.endswith(KEPT_OPTIONS)}
    length = settings.max_new_tokens or settings.max_target_length or settings.max_length
    base.generation_config = transformers.GenerationConfig(
        **options | tokens, max_new_tokens=length, num_beams=settings.num_beams
    )
    if getattr(base.config, "task_specific_params", None):
        base.config.task_specific_params = None  # A pipeline would apply their prefix and lengths.
