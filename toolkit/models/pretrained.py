"""The model that fine-tuning starts from, with its new tokens, its new head and its adapter."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from tokenizers import AddedToken
from torch import nn
from transformers import GenerationConfig

from toolkit.base import private
from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.private import BLOCK_CLASSES
from toolkit.base.seeds import derive_seed, seeded
from toolkit.checkpoint.saved_settings import complete_settings, describe_in_export, read_export
from toolkit.data.files import read_lines
from toolkit.distributed.ranks import main_first
from toolkit.models import heads, lora, merging
from toolkit.models.blocks import base_of, has_own_head
from toolkit.models.loading import (
    CLASS_SUFFIXES,
    PROCESSOR_HEADS,
    Head,
    SavedModel,
    default_max_length,
    extend_embeddings,
    load_tokenizer,
    loading,
    read_tokenizer,
    require_positions,
    require_tokenizer,
    vocabulary_size,
)
from toolkit.models.placement import asks_to_shard, build_once, import_bitsandbytes
from toolkit.precision import DTYPES, precision_of
from toolkit.settings.fields import flag
from toolkit.settings.recipe import FinetuneSettings
from toolkit.settings.tasks import Task

PEFT_TASKS = {
    "causal": "CAUSAL_LM",
    "seq2seq": "SEQ_2_SEQ_LM",
    "classification": "SEQ_CLS",
    "tagging": "TOKEN_CLS",
    "encoder": "FEATURE_EXTRACTION",
}
LONGEST_TEMPLATE_LINE = 1 << 20


class Pretrained:
    """The model that `settings.model` names, which may be an adapter, or the caller's own `model`.

    `head` is the kind of output to load it with, such as "causal", "seq2seq", "classification" or "tagging".
    The constructor reads only the `config` and the `tokenizer`, and `load` reads the weights. `settings` is a completed
    copy of the given ones. `labels` holds the names of a trained head's outputs, if there is one.

    A model for images or speech also has a `processor`, which holds the tokenizer. Give it to the `Run` as `tokenizer`,
    so that it is exported. A caller's own processor is passed here as `tokenizer` too.
    """

    settings: Any
    processor: Any = None

    def __init__(self, settings: FinetuneSettings, head: Head, model: Any = None, tokenizer: Any = None) -> None:
        fixed = ["precision"]  # the Accelerator exists already
        if model is not None:
            settings = replace(settings, model=getattr(model, "name_or_path", None) or type(model).__name__)
            fixed.append("model")
        settings = replace(complete_settings(settings, fixed=fixed))
        self.settings = settings
        self._given = model
        self._may_stay_half = bool(settings.lora_rank)
        if model is None:
            self._saved = SavedModel(settings, head)
            self._source, self._revision = self._saved.base, self._saved.revision
            self.config = self._saved.config()
            head = self._saved.head = _exact_head(head, self.config)
            self.labels = _trained_labels(self.config, head)
            outline = self._saved.outline(self.config)
        else:
            self._source, self._revision = settings.model, settings.revision
            self.config = model.config
            head = _exact_head(head, self.config)
            self.labels = heads.known_labels(self.config, trained=False)
            outline = model
        self._head = head
        self.tokenizer: Any = self._load_tokenizer(settings) if tokenizer is None else tokenizer
        if head in PROCESSOR_HEADS:
            self._load_processor()
        self._prepare_for_text(outline, head)
        if not settings.eval_only:
            describe_in_export(self.tokenizer, settings)
        if settings.merge_dtype == "base":
            saved_in = (self._saved.base_config() if model is None else self.config).dtype
            self.settings.merge_dtype = next((name for name, dtype in DTYPES.items() if dtype == saved_in), "fp32")
        if hasattr(settings, "task") and head in ("classification", "images") and settings.eval_only and self.labels:
            self.settings.task = self.settings.task or heads.known_task(self.config)

    def _load_tokenizer(self, settings: FinetuneSettings) -> Any:
        tokenizer = load_tokenizer(settings) or read_tokenizer(self._source, self._revision)
        if tokenizer is None:
            raise ToolkitError(f"--model {settings.model} has no tokenizer. Name a saved model, or give --tokenizer.")
        return tokenizer

    def _load_processor(self) -> None:
        self.processor = self.tokenizer
        if not hasattr(self.processor, "tokenizer"):
            self.processor = SavedModel(self.settings, self._head).processor(self.tokenizer)
        self.tokenizer = self.processor.tokenizer
        self.tokenizer.chat_template = self.processor.chat_template or self.tokenizer.chat_template

    def _prepare_for_text(self, outline: Any, head: Head) -> None:
        settings = self.settings
        self._new_tokens = _prepare_tokenizer(self.tokenizer, settings)
        if self.processor is not None:
            self.processor.chat_template = self.tokenizer.chat_template
        settings.max_length = settings.max_length or default_max_length(outline, self.tokenizer)
        targets = ["max_target_length", "max_new_tokens"] if head == "seq2seq" else []
        require_positions(outline, settings, "max_length", *targets)

    def generation_config(self) -> Any:
        """Return the model's generation config, without reading its weights."""
        if self._given is not None:
            return self._given.generation_config
        with loading("--model", self.settings.model) as source:
            if private.file_if_any(source, "generation_config.json", self.settings.revision):
                return GenerationConfig.from_pretrained(source, revision=self.settings.revision)
            return GenerationConfig.from_pretrained(self._source, revision=self._revision)

    def load(
        self,
        accelerator: Accelerator,
        labels: Sequence[str] | None = None,
        task: Task | None = None,
        *,
        stop_ids: Sequence[int] = (),
    ) -> Any:
        """Return the model with a head for `labels`, embeddings for new tokens and, given a `lora_rank`, an adapter.

        If the model has not learnt to stop at some of the `stop_ids`, their embeddings train beside the adapter. New
        weights are drawn from the settings' seed. Weights are fp32, except frozen ones that were saved in bf16. The
        model is on the device, and sharded if the settings say so. All processes call this, outside `main_first`.
        """
        has_adapter = self.settings.lora_rank or (self._given is None and self._saved.adapter)
        if has_adapter or getattr(self.settings, "quantize", None):
            import_bitsandbytes()
        stop_ids = stop_ids if self.settings.trains_stop_tokens else ()
        return build_once(accelerator, self.settings, partial(self._build, accelerator, labels, task, stop_ids))

    def _build(
        self, accelerator: Accelerator, labels: Sequence[str] | None, task: Task | None, stop_ids: Sequence[int]
    ) -> Any:
        settings = self.settings
        with seeded(derive_seed(settings.seed, "weights")):
            model, in_full = self._read(accelerator, labels) if self._given is None else self._take_given(labels)
            if labels is not None:
                heads.name_outputs(model.config, labels, task, getattr(self.tokenizer, "pad_token_id", None))
            if hasattr(model, "peft_config"):
                lora.check_existing(model, settings)
                is_text = self._head not in ("images", "ctc")
                if is_text and vocabulary_size(self.tokenizer) > model.config.get_text_config().vocab_size:
                    raise ToolkitError("The tokenizer has more tokens than the adapted model. Resize the model first.")
            else:
                model = self._extend(model, in_full, stop_ids)
        if settings.dropout == 0 and not settings.lora_dropout:
            _switch_off_dropout(model)  # a given model or a saved adapter was not built from the settings
        if not settings.eval_only:
            merging.require_exportable(model, settings)
            lora.freeze(model, settings.freeze)
        lora.keep_trainable_layout(model)
        if self._head == "image_text":
            _shard_only_decoder_by_block(base_of(model))
        return model

    def _read(self, accelerator: Accelerator, labels: Sequence[str] | None) -> tuple[Any, list[str]]:
        """Return the saved model, and the names of the layers that train in full beside an adapter."""
        settings = self.settings
        config = copy.deepcopy(self.config)
        relabelled = labels is not None and not heads.same_labels(self.labels, labels)
        if relabelled and self._saved.adapter and self.labels:
            raise ToolkitError(f"{settings.model} is an adapter for other labels. Start from its base, or its merge.")
        if labels is not None:
            config.num_labels = len(labels)
        stays_half = self._may_stay_half and precision_of(accelerator) == "bf16" and config.dtype == torch.bfloat16
        dtype = torch.bfloat16 if stays_half else torch.float32
        quantization = lora.nf4_options(accelerator) if getattr(settings, "quantize", None) else {}
        if quantization:
            lora.require_room_for_experts(self._saved.outline(config), dtype, accelerator)
        model, new = self._saved.read(config, keep_adapter=bool(settings.lora_rank), dtype=dtype, **quantization)
        if quantization:
            lora.release_weight_files(model)
        if self._saved.adapter:
            return model, []
        head = {} if labels is None else heads.head_layers(model)
        if relabelled:
            model.config.architectures = None  # it no longer has a trained head
            last = next(reversed(head))
            if last not in new:  # it has as many outputs as before, with other meanings
                head[last].reset_parameters()
                new.add(last)
        if new and (self.labels or settings.eval_only):  # A base model is expected to get a new head.
            note(f"these layers start from random weights: {', '.join(sorted(new))}.")
        return model, sorted({*new, *head})

    def _take_given(self, labels: Sequence[str] | None) -> tuple[Any, list[str]]:
        """Return the same as `_read`, for the caller's own model."""
        model = self._given
        for name in ("dropout", "attention", "revision", "quantize"):
            if getattr(self.settings, name, None):
                raise ToolkitError(f"{flag(name)} applies only as a model is loaded. Set it on your own model.")
        if labels is None:
            return model, []
        if len(labels) != model.config.num_labels:
            raise ToolkitError(f"The model's head does not fit the labels. Load it with num_labels={len(labels)}.")
        return model, list(heads.possibly_new_layers(model))

    def _extend(self, model: Any, in_full: list[str], stop_ids: Sequence[int]) -> Any:
        """Add embeddings for any new tokens, and then any adapter."""
        settings = self.settings
        if self._head == "ctc":  # It has no embeddings.
            adapts = settings.lora_rank and not settings.eval_only
            return lora.adapt(model, settings, None, in_full, [], self._revision) if adapts else model
        appended = range(model.get_input_embeddings().weight.shape[0], vocabulary_size(self.tokenizer))
        with seeded(0):  # the new rows are part of the frozen base, which a branch with another seed has to find again
            extend_embeddings(model, self.tokenizer)
        if not settings.lora_rank or settings.eval_only:
            return model
        if appended and has_own_head(model) and getattr(model.config, "tie_word_embeddings", False):
            raise ToolkitError("peft cannot load this model's head with more tokens. Train without --lora-rank.")
        tokens = {*self._new_tokens, *appended}
        tokens |= lora.untrained_stops(model, settings, stop_ids)
        return lora.adapt(model, settings, PEFT_TASKS.get(self._head), in_full, sorted(tokens), self._revision)

    def load_reference(self, accelerator: Accelerator) -> Any:
        """Return `settings.reference_model` or, without one, the model as it is before training.

        The result is None if switching off a new adapter gives that model, which takes no more memory.
        """
        settings = self.settings
        if settings.reference_model:
            changes = dict.fromkeys(["tokenizer", "chat_template"])
            if not os.path.isdir(settings.model):  # a folder's revision can only be that of the model it began from
                changes["revision"] = None
        else:
            has_adapter = self._saved.adapter if self._given is None else hasattr(self._given, "peft_config")
            if settings.lora_rank and not has_adapter and not asks_to_shard(settings):
                return None
            if self._given is not None:
                return copy.deepcopy(self._given)
            changes = {}
        with main_first(accelerator):
            reference = self._open_frozen("--reference-model", settings.reference_model or settings.model, **changes)
        return reference.load(accelerator)

    def teacher(self) -> "Pretrained":
        """Open `settings.teacher`, and check its vocabulary. In a bf16 run, weights that were saved in bf16 stay so."""
        if not self.settings.teacher:
            raise ToolkitError("There is no model to learn from. Give --teacher a Hub id or a folder.")
        unset = dict.fromkeys(["revision", "tokenizer", "chat_template", "quantize"])
        teacher = self._open_frozen("--teacher", self.settings.teacher, add_tokens=[], **unset)
        teacher._may_stay_half = True  # noqa: SLF001
        return teacher

    def _open_frozen(self, option: str, name: str, **changes: Any) -> "Pretrained":
        """Open a causal model that is never trained, and that shares this model's tokenizer."""
        # An adapter gets the quantised base that it was trained on.
        changes["quantize"] = read_export(name, None).get("quantize") or changes.get("quantize", self.settings.quantize)
        changes |= {"output_dir": os.devnull, "predict": []}  # or the settings would lead to the run's own export
        changes |= dict.fromkeys(["from_checkpoint", "lora_rank", "lora_alpha", "lora_dropout"])
        changes |= {"model": name, "lora_targets": [], "merge_adapter": False, "push_to_hub": False, "eval_only": True}
        try:
            other = Pretrained(replace(self.settings, **changes, _defaults=None), "causal")
        except ToolkitError as error:
            raise ToolkitError(str(error).replace("--model", option).replace("the model's", f"{option}'s")) from error
        vocabulary = other.tokenizer.get_vocab()
        if self.settings.eval_only and option != "--teacher":  # an export's reference lacks the tokens that it added
            vocabulary = self.tokenizer.get_added_vocab() | vocabulary
        if vocabulary != self.tokenizer.get_vocab():
            raise ToolkitError(f"{option} has another vocabulary than --model. Use a model with the same vocabulary.")
        other.tokenizer = self.tokenizer
        return other


def _exact_head(head: Head, config: Any) -> Head:
    if head != "speech":
        return head
    return "speech_seq2seq" if config.is_encoder_decoder else "ctc"


def _trained_labels(config: Any, head: Head) -> list[str] | None:
    """Return the names of a saved head's outputs, or None if the model was not saved with this kind of head."""
    suffix = CLASS_SUFFIXES[head]
    if not suffix:
        return None
    if not config.architectures:
        return heads.known_labels(config, trained=False)
    is_trained = any(name.endswith(suffix) for name in config.architectures)
    return heads.known_labels(config, trained=True) if is_trained else None


def _shard_only_decoder_by_block(model: Any) -> None:
    """Every process has to run each block of a sharded model, and one that has no image skips the vision tower."""
    classes = {type(part).__name__ for part in model.get_decoder().modules()}
    for part in model.modules():
        if getattr(part, BLOCK_CLASSES, None):
            setattr(part, BLOCK_CLASSES, classes.intersection(getattr(part, BLOCK_CLASSES)))


def _switch_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        for name, rate in vars(module).items():
            if isinstance(rate, float) and ("dropout" in name or name == "drop_prob" or isinstance(module, nn.Dropout)):
                setattr(module, name, 0.0)


def _prepare_tokenizer(tokenizer: Any, settings: FinetuneSettings) -> list[int]:
    """Add the settings' tokens and chat template, and a pad token. Return the ids whose embeddings have to train."""
    tokens = [AddedToken(token, normalized=True) for token in settings.add_tokens]
    _add_tokens(tokenizer, tokens)
    if settings.special_tokens:
        make_special(tokenizer, settings.add_tokens)
    source = getattr(settings, "chat_template", None)
    if source:
        tokenizer.chat_template, used = _read_template(source)
        _add_tokens(tokenizer, used)
        make_special(tokenizer, [token.content for token in used if token.special])
        tokens += used
    if tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise ToolkitError("The tokenizer has neither a pad nor an EOS token. Give another --tokenizer.")
        tokenizer.pad_token = tokenizer.eos_token  # this is safe, since no mask is made from the pad token's id
    return sorted({*tokenizer.convert_tokens_to_ids([token.content for token in tokens])})


def _add_tokens(tokenizer: Any, tokens: list[AddedToken]) -> None:
    known = tokenizer.get_added_vocab()  # adding a special token again would make it an ordinary one
    tokenizer.add_tokens([token for token in tokens if token.content not in known])


def make_special(tokenizer: Any, tokens: list[str]) -> None:
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    tokenizer.add_tokens([token for token in tokens if token not in special], special_tokens=True)


def _read_template(source: str) -> tuple[str, list[AddedToken]]:
    """Return the chat template in a file or of a model, and those of the model's added tokens that it uses."""
    path = Path(source).expanduser()
    if path.is_file():
        return "".join(read_lines(path, None, LONGEST_TEMPLATE_LINE)), []
    other = require_tokenizer("--chat-template", source)
    if not other.chat_template:
        raise ToolkitError(f"--chat-template {source} has no chat template. Name an instruction-tuned model.")
    template = other.get_chat_template()
    used = [
        token for token in other.added_tokens_decoder.values() if token.content.strip() and token.content in template
    ]
    return template, [AddedToken(token.content, normalized=False, special=token.special) for token in used]
