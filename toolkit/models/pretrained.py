"""The model that fine-tuning starts from. Its tokenizer and config come first, and its weights only when needed."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import derive_seed, seeded
from toolkit.checkpoint.saved_settings import complete_settings, describe_in_export, read_export
from toolkit.distributed.ranks import main_first
from toolkit.models import heads, lora
from toolkit.models.adapters import require_mergeable
from toolkit.models.loading import (
    default_max_length,
    extend_embeddings,
    has_own_head,
    load_tokenizer,
    read_tokenizer,
    require_positions,
    vocabulary_size,
)
from toolkit.models.lora import freeze
from toolkit.models.quantization import keep_trainable_layout, nf4_options, release_weight_files
from toolkit.models.saved_model import SUFFIXES, Head, SavedModel
from toolkit.models.sharding import asks_to_shard, build_once
from toolkit.models.tokenizer import prepare_tokenizer
from toolkit.precision import DTYPES, precision_of
from toolkit.settings.fields import flag
from toolkit.settings.finetuning import FinetuneSettings, Task

PEFT_TASKS = {
    "causal": "CAUSAL_LM",
    "seq2seq": "SEQ_2_SEQ_LM",
    "classification": "SEQ_CLS",
    "tagging": "TOKEN_CLS",
    "encoder": "FEATURE_EXTRACTION",
}


class Pretrained:
    """`settings.model`, which may be an adapter; or the user's own `model`, which is taken as it is.

    `settings` is then a complete copy, and `labels` holds the names of a trained head's outputs, if any.
    """

    settings: Any

    def __init__(self, settings: FinetuneSettings, head: Head, model: Any = None, tokenizer: Any = None) -> None:
        self._peft_task = PEFT_TASKS.get(head)
        self._given = model
        if model is not None:
            settings = replace(settings, model=getattr(model, "name_or_path", None) or type(model).__name__)
        fixed = ["precision"] if model is None else ["precision", "model"]  # the Accelerator exists already
        self.settings = settings = replace(complete_settings(settings, fixed=fixed))
        self._may_stay_half = bool(settings.lora_rank)
        self._saved: Any = None
        if model is None:
            self._saved = SavedModel(settings, head)
        self._adapter = self._saved and self._saved.adapter
        self._source = self._saved.base if self._saved else settings.model
        self._revision = self._saved.revision if self._saved else settings.revision
        self.config, outline = self._outline(settings, head) if model is None else (model.config, model)
        suffix = SUFFIXES[head]
        saved_as = self.config.architectures or [suffix] * bool(heads.known_labels(self.config, trained=False))
        trained = model is None and bool(suffix) and any(name.endswith(suffix) for name in saved_as)
        self.labels = heads.known_labels(self.config, trained=trained) if trained or model is not None else None
        self.tokenizer: Any = self._load_tokenizer(settings) if tokenizer is None else tokenizer
        self._prepare_for_text(outline, head)
        if not settings.eval_only:
            describe_in_export(self.tokenizer, settings)
        if settings.merge_dtype == "base":
            saved_in = self.config.dtype if model is not None else self._saved.base_config().dtype
            self.settings.merge_dtype = next((name for name, dtype in DTYPES.items() if dtype == saved_in), "fp32")
        if hasattr(settings, "task") and head in ("classification", "images") and settings.eval_only and self.labels:
            self.settings.task = self.settings.task or heads.known_task(self.config)

    def _prepare_for_text(self, outline: Any, head: Head) -> None:
        settings = self.settings
        self._new_tokens = prepare_tokenizer(self.tokenizer, settings)
        settings.max_length = settings.max_length or default_max_length(outline, self.tokenizer)
        targets = ["max_target_length", "max_new_tokens"] if head == "seq2seq" else []
        require_positions(outline, settings, "max_length", *targets)

    def load(
        self,
        accelerator: Accelerator,
        labels: Sequence[str] | None = None,
        task: Task | None = None,
        *,
        stop_ids: Sequence[int] = (),
    ) -> Any:
        """The model, with a head for `labels`, embeddings for new tokens and, given a `lora_rank`, an adapter.

        Beside the adapter train the embeddings of those `stop_ids` that the model has not learnt to stop at.
        What is new is drawn from the settings' seed. Weights are fp32, except frozen ones that were saved in bf16.
        It comes on the device, and sharded if the settings say so. All ranks call this, outside `main_first`.
        """
        stop_ids = stop_ids if self.settings.trains_stop_tokens else ()
        return build_once(accelerator, self.settings, partial(self._build, accelerator, labels, task, stop_ids))

    def _build(
        self, accelerator: Accelerator, labels: Sequence[str] | None, task: Task | None, stop_ids: Sequence[int]
    ) -> Any:
        settings = self.settings
        with seeded(derive_seed(settings.seed, "weights")):
            model, in_full = self._read(accelerator, labels) if self._given is None else self._take(labels)
            if labels is not None:
                heads.name_outputs(model.config, labels, task, getattr(self.tokenizer, "pad_token_id", None))
            if hasattr(model, "peft_config"):
                lora.check_existing(model, settings, self.tokenizer)
            else:
                model = self._extend(model, in_full, stop_ids)
        if settings.dropout == 0 and not settings.lora_dropout:
            _switch_off_dropout(model)  # of a model or an adapter that was not built from the settings
        if not settings.eval_only and getattr(model, "is_quantized", False) and not hasattr(model, "peft_config"):
            raise ToolkitError("Quantised weights cannot be trained. Add --lora-rank.")
        if not settings.eval_only and settings.merge_adapter:
            require_mergeable(model)
        if not settings.eval_only:
            freeze(model, settings.freeze)
        keep_trainable_layout(model)
        return model

    def load_reference(self, accelerator: Accelerator) -> Any:
        """`settings.reference_model` or, without one, the model before training, for the same tokens as this model.

        None if that is the model with its new adapter switched off, which takes no more memory.
        """
        name = self.settings.reference_model
        is_new = self.settings.lora_rank and self._adapter is None and not hasattr(self._given, "peft_config")
        if name is None and is_new and not asks_to_shard(self.settings):
            return None
        if name is None and self._given is not None:
            return copy.deepcopy(self._given)
        # Where --model is a folder, a revision can only be that of the model which its run began from.
        unset = ["tokenizer", "chat_template", *["revision"] * (not os.path.isdir(self.settings.model))]
        own = dict.fromkeys(unset) if name else {}
        with main_first(accelerator):
            other = self._other("--reference-model", name or self.settings.model, **own)
        return other.load(accelerator)

    def teacher(self) -> "Pretrained":
        """`settings.teacher`, whose vocabulary is checked now. Its weights stay in bf16 if the run and they are."""
        if not self.settings.teacher:
            raise ToolkitError("There is no model to learn from. Give --teacher a Hub id or a folder.")
        unset = dict.fromkeys(["revision", "tokenizer", "chat_template", "quantize"])
        teacher = self._other("--teacher", self.settings.teacher, add_tokens=[], **unset)
        teacher._may_stay_half = True  # noqa: SLF001
        return teacher

    def _other(self, option: str, name: str, **changes: Any) -> "Pretrained":
        """Open a causal model that is only run. An adapter gets the quantised base that it was trained on."""
        changes["quantize"] = read_export(name, None).get("quantize") or changes.get("quantize", self.settings.quantize)
        changes |= {"output_dir": os.devnull, "predict": []}  # it is not the run's own model, even if it began as that
        changes |= dict.fromkeys(["from_checkpoint", "lora_rank", "lora_alpha", "lora_dropout"])
        changes |= {"model": name, "lora_targets": [], "merge_adapter": False, "push_to_hub": False, "eval_only": True}
        try:
            other = Pretrained(replace(self.settings, **changes, _defaults=None), "causal")
        except ToolkitError as error:
            raise ToolkitError(str(error).replace("--model", option).replace("the model's", f"{option}'s")) from error
        is_a_base = self.settings.eval_only and option != "--teacher"  # which gets the tokens that the run added
        added = self.tokenizer.get_added_vocab() if is_a_base else {}
        if added | other.tokenizer.get_vocab() != self.tokenizer.get_vocab():
            raise ToolkitError(f"{option} has another vocabulary than --model. Use one that shares it.")
        other.tokenizer = self.tokenizer
        return other

    def _extend(self, model: Any, in_full: list[str], stop_ids: Sequence[int]) -> Any:
        """Add embeddings for any new tokens, and then any adapter."""
        settings = self.settings
        appended = range(model.get_input_embeddings().weight.shape[0], vocabulary_size(self.tokenizer))
        with seeded(0):  # they are part of the frozen base, which a branch with another seed has to find again
            extend_embeddings(model, self.tokenizer)
        if not settings.lora_rank or settings.eval_only:
            return model
        if appended and has_own_head(model) and getattr(model.config, "tie_word_embeddings", False):
            raise ToolkitError("peft would lose this model's head on loading so many new tokens. Train without LoRA.")
        tables = lora.tables_without_adapter(model, settings).values()
        if stop_ids and not any(table.weight is model.get_output_embeddings().weight for table in tables):
            stop_ids = ()  # the adapter is on the head's weight, where peft cannot train single rows too
        untrained = sorted({*lora.untrained_stops(model, stop_ids)} - {*self._new_tokens, *appended})
        if untrained:
            names = ", ".join(self.tokenizer.convert_ids_to_tokens(untrained))
            note(f"the model does not stop at {names}, so those embeddings train beside the adapter.")
        tokens = sorted({*self._new_tokens, *appended, *untrained})
        return lora.adapt(model, settings, self._peft_task, in_full, tokens, self._revision)

    def _outline(self, settings: FinetuneSettings, head: Head) -> tuple[Any, Any]:
        """The config, and the model without weights."""
        config = self._saved.config()
        return config, self._saved.outline(config)

    def _load_tokenizer(self, settings: FinetuneSettings) -> Any:
        tokenizer = load_tokenizer(settings) or read_tokenizer(self._source, self._revision)
        if tokenizer is None:
            raise ToolkitError(f"--model {settings.model} has no tokenizer. Name a saved model, or give --tokenizer.")
        return tokenizer

    def _take(self, labels: Sequence[str] | None) -> tuple[Any, list[str]]:
        model = self._given
        for name in ("dropout", "attention", "revision", "quantize"):
            if getattr(self.settings, name, None):
                raise ToolkitError(f"{flag(name)} applies as a model is loaded. Leave it out, and set it on yours.")
        if labels is not None and len(labels) != model.config.num_labels:
            raise ToolkitError(
                f"The model's head has {model.config.num_labels} outputs, and the data {len(labels)} labels. "
                f"Load it with num_labels={len(labels)}."
            )
        return model, [] if labels is None else list(heads.possibly_new_layers(model))

    def _read(self, accelerator: Accelerator, labels: Sequence[str] | None) -> tuple[Any, list[str]]:
        """The model, and the names of its layers that are to train in full beside an adapter."""
        settings = self.settings
        config = copy.deepcopy(self.config)
        relabelled = labels is not None and not heads.same_labels(self.labels, labels)
        if relabelled and self._adapter and self.labels:
            raise ToolkitError(f"{settings.model} is an adapter for other labels. Start from its base, or its merge.")
        if labels is not None:
            config.num_labels = len(labels)
        stays_half = self._may_stay_half and precision_of(accelerator) == "bf16" and config.dtype == torch.bfloat16
        options = {"dtype": torch.bfloat16 if stays_half else torch.float32}
        if getattr(settings, "quantize", None):
            options |= nf4_options(accelerator)
        model, new = self._saved.read(config, keep_adapter=bool(settings.lora_rank), **options)
        if "quantization_config" in options:
            release_weight_files(model)
        if self._adapter:
            return model, []
        head = {} if labels is None else heads.head_layers(model)
        last = next(reversed(head), "")
        if relabelled and last not in new:  # as many outputs, with other meanings
            head[last].reset_parameters()
            new.add(last)
        if relabelled:
            model.config.architectures = None  # it no longer has a trained head
        if new:
            why = "the data's labels are not the model's, so " if relabelled and self.labels else ""
            shown = ", ".join(sorted(new)[:4]) + (f" and {len(new) - 4} more" if len(new) > 4 else "")
            note(f"{why}these layers start from random weights: {shown}.")
        return model, sorted({*new, *head})


def _switch_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        for name, rate in vars(module).items():
            if isinstance(rate, float) and ("dropout" in name or name == "drop_prob" or isinstance(module, nn.Dropout)):
                setattr(module, name, 0.0)
