"""The model that fine-tuning starts from. Its tokenizer and config come first, and its weights only when needed."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from accelerate import Accelerator
from torch import nn

from toolkit.adapters import CONFIG_FOLDER
from toolkit.console import note
from toolkit.errors import ToolkitError
from toolkit.finetuning import lora
from toolkit.finetuning.settings import FinetuneSettings
from toolkit.finetuning.tokenizer import prepare_tokenizer
from toolkit.models import default_max_length, extend_embeddings, load_tokenizer, loading, set_dropout, usable_positions
from toolkit.precision import precision_of
from toolkit.seeds import derive_seed, seeded
from toolkit.settings import flag

Head = Literal["causal", "seq2seq", "classification", "tagging"]
HEADS = {  # the class's suffix in transformers, and the task's name in peft
    "causal": ("ForCausalLM", "CAUSAL_LM"),
    "seq2seq": ("ForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    "classification": ("ForSequenceClassification", "SEQ_CLS"),
    "tagging": ("ForTokenClassification", "TOKEN_CLS"),
}
PROBLEMS = {"single_label": "single_label_classification", "multi_label": "multi_label_classification"}


class Pretrained:
    """`settings.model`, which may be an adapter; or the user's own `model`, which is taken as it is.

    `settings` is then a copy with `max_length` resolved, and `labels` the names of a trained head's outputs, if any.
    """

    def __init__(self, settings: FinetuneSettings, head: Head, model: Any = None, tokenizer: Any = None) -> None:
        self._given, (suffix, self._peft_task) = model, HEADS[head]
        self._auto = getattr(transformers, f"AutoModel{suffix}")
        if model is None:
            self._adapter = lora.find_adapter(settings)
            self._source = self._adapter.base_model_name_or_path if self._adapter else settings.model
            self._revision = self._adapter.revision if self._adapter else settings.revision
            self.config, outline = self._outline(settings, head)
        else:
            settings = replace(settings, model=getattr(model, "name_or_path", None) or type(model).__name__)
            self.config, outline, self._revision = model.config, model, None

        self.tokenizer = tokenizer or load_tokenizer(settings)
        if self.tokenizer is None and model is None and self._adapter:
            self.tokenizer = load_tokenizer(replace(settings, model=self._source, revision=self._revision))
        if self.tokenizer is None:
            raise ToolkitError(f"--model {settings.model} has no tokenizer. Name a saved model, or give --tokenizer.")
        self._new_tokens = prepare_tokenizer(self.tokenizer, settings)

        self.positions = usable_positions(outline)
        self.settings: Any = replace(
            settings, max_length=settings.max_length or default_max_length(outline, self.tokenizer)
        )
        for name in ("max_length", "max_target_length", "max_new_tokens" if head == "seq2seq" else ""):
            if self.positions and (length := getattr(settings, name, None) or 0) > self.positions:
                raise ToolkitError(
                    f"{flag(name)} {length} is more than the model's {self.positions} positions. Lower it."
                )
        names = [self.config.id2label[number] for number in range(self.config.num_labels)]
        trained = model is None and any(name.endswith(suffix) for name in self.config.architectures or [])
        named = any(not name.startswith("LABEL_") for name in names)
        self.labels = (
            (names if named else list(map(str, range(len(names)))))
            if trained or (named and model is not None)
            else None
        )

    def load(self, accelerator: Accelerator, labels: Sequence[str] | None = None, task: str | None = None) -> Any:
        """The model, with a head for `labels`, embeddings for new tokens and, given a `lora_rank`, an adapter.

        What is new is drawn from the settings' seed. Weights are fp32, except frozen ones that were saved in bf16.
        """
        settings = self.settings
        with seeded(derive_seed(settings.seed, "weights")):
            model, new_modules = self._take(labels) if self._given is not None else self._read(accelerator, labels)
            config = model.config
            if labels is not None:
                config.id2label, config.label2id = dict(enumerate(labels)), {name: n for n, name in enumerate(labels)}
                config.problem_type = PROBLEMS.get(task or "", task)
                config.get_text_config().pad_token_id = (
                    self.tokenizer.pad_token_id
                )  # a decoder finds its last token by it
            if not hasattr(model, "peft_config"):
                extend_embeddings(model, self.tokenizer)
            if (settings.lora_rank and not settings.eval_only) or hasattr(model, "peft_config"):
                model = lora.adapt(model, settings, self._peft_task, new_modules, self._new_tokens, self._revision)
        if settings.merge_adapter and not hasattr(model, "merge_and_unload") and not settings.eval_only:
            raise ToolkitError("--merge-adapter has no adapter to merge. Add --lora-rank.")
        return model

    def load_reference(self, accelerator: Accelerator) -> Any:
        """`settings.reference_model`, for the same tokens as this model."""
        plain = {"revision": None, "tokenizer": None, "from_checkpoint": None, "merge_adapter": False}
        plain |= {"lora_rank": None, "lora_alpha": None, "lora_targets": [], "lora_dropout": None}
        other = Pretrained(replace(self.settings, model=self.settings.reference_model, **plain), "causal")
        if other.tokenizer.get_vocab() != self.tokenizer.get_vocab():
            raise ToolkitError("--reference-model has another vocabulary than --model. Use one that shares it.")
        return other.load(accelerator)

    def _outline(self, settings: FinetuneSettings, head: Head) -> tuple[Any, Any]:
        """The config, and the model without weights."""
        own = Path(settings.model).expanduser() / CONFIG_FOLDER
        with loading("--model", str(own) if self._adapter and own.is_dir() else self._source) as source:
            config = transformers.AutoConfig.from_pretrained(source, revision=self._revision)
            if type(config) not in self._auto._model_mapping:
                raise ToolkitError(
                    f"--model {settings.model} is a {config.model_type}, which has no {head} head. Use another."
                )
            set_dropout(config.get_text_config(), settings.dropout)
            with torch.device("meta"), seeded(0):
                return config, self._auto.from_config(copy.deepcopy(config), attn_implementation=settings.attention)

    def _take(self, labels: Sequence[str] | None) -> tuple[Any, list[str]]:
        model = self._given
        for name in ("dropout", "attention", "revision"):
            if getattr(self.settings, name):
                raise ToolkitError(f"{flag(name)} applies as a model is loaded. Leave it out, and set it on yours.")
        if self.settings.dropout == 0:
            for module in model.modules():
                if isinstance(module, nn.Dropout):
                    module.p = 0.0
        if labels is not None and len(labels) != model.config.num_labels:
            raise ToolkitError(
                f"The model's head has {model.config.num_labels} outputs, and the data {len(labels)} labels. "
                f"Load it with num_labels={len(labels)}."
            )
        return model, [] if labels is None or hasattr(model, "peft_config") else list(_head_layers(model))

    def _read(self, accelerator: Accelerator, labels: Sequence[str] | None) -> tuple[Any, list[str]]:
        """The model, and the names of its layers that are to train in full beside an adapter."""
        settings, config = self.settings, copy.deepcopy(self.config)
        renewed = labels is not None and not (
            self.labels and (len(labels) == len(self.labels) == 1 or [*labels] == self.labels)
        )
        if renewed and self._adapter:
            raise ToolkitError(
                f"--model {settings.model} is an adapter for other labels. Start from its base, or merge it."
            )
        if labels is not None:
            config.num_labels = len(labels)
        stays_half = settings.lora_rank and precision_of(accelerator) == "bf16" and config.dtype == torch.bfloat16
        options = {"dtype": torch.bfloat16 if stays_half else torch.float32, "attn_implementation": settings.attention}
        options |= {"revision": self._revision, "ignore_mismatched_sizes": True, "output_loading_info": True}
        with loading("--model", self._source) as source, _without_load_report():
            if self._adapter:  # its config counts any added tokens, which the base lacks
                base = transformers.AutoConfig.from_pretrained(source, revision=self._revision)
                config.get_text_config().vocab_size = base.get_text_config().vocab_size
            model, report = self._auto.from_pretrained(source, config=config, **options)
        if self._adapter:
            extend_embeddings(model, self.tokenizer)
            return lora.load_adapter(model, settings), []

        missing = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        new = {key.rpartition(".")[0] for key in missing}
        head = _head_layers(model) if labels is not None else {}
        if renewed and self.labels and (last := list(head)[-1]) not in new:  # as many outputs, with other meanings
            head[last].reset_parameters()
            new.add(last)
        if new:
            why = "the data's labels are not the model's, so " if renewed and self.labels else ""
            shown = ", ".join(sorted(new)[:4]) + (f" and {len(new) - 4} more" if len(new) > 4 else "")
            note(f"{why}these layers start from random weights: {shown}.")
        return model, sorted({*new, *head})


def _head_layers(model: Any) -> dict[str, nn.Linear]:
    body = set(model.base_model.modules())
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and layer not in body}


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers prints a table of every unused and new weight, on every process. One note says what matters."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)
