"""The one way to read a saved model: to train it, score it, predict with it, or use it as a teacher or a reference."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers.utils import find_adapter_config_file

from toolkit.base import private
from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import seeded
from toolkit.models.adapters import CONFIG_FOLDER, RENAMED, merge_adapter
from toolkit.models.loading import extend_embeddings, loading, read_tokenizer, set_dropout
from toolkit.settings.finetuning import FinetuneSettings
from toolkit.settings.recipe import RecipeSettings

Head = Literal["causal", "masked", "seq2seq", "classification", "tagging", "encoder", "images"]
SUFFIXES = {  # of the classes in transformers
    "causal": "ForCausalLM",
    "masked": "ForMaskedLM",
    "seq2seq": "ForSeq2SeqLM",
    "classification": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
    "encoder": "",  # no head: the output is the hidden states
    "images": "ForImageClassification",
}
LABELLED = ("classification", "tagging", "images")
WRAPPERS = {r"^(?:module\.|_orig_mod\.)+": "", r"\._orig_mod\.": "."}  # what DDP and torch.compile add to a name


class SavedModel:
    """`settings.model`, which may be an adapter. `base` and `revision` say where the whole weights are."""

    def __init__(self, settings: RecipeSettings, head: Head) -> None:
        self.settings = settings
        self.head = head
        self.adapter: Any = None
        with loading("--model", settings.model) as source:
            if not Path(source).is_file() and find_adapter_config_file(source, revision=settings.revision):
                import peft

                self.adapter = peft.PeftConfig.from_pretrained(source, revision=settings.revision)
        if self.adapter and not self.adapter.base_model_name_or_path:
            raise ToolkitError(
                f"--model {settings.model} is an adapter that names no base. Set base_model_name_or_path in its "
                "adapter_config.json."
            )
        self.base = self.adapter.base_model_name_or_path if self.adapter else settings.model
        self.revision = self.adapter.revision if self.adapter else settings.revision

    def config(self) -> Any:
        """Read the config. An adapter's own has its labels and counts its added tokens."""
        own = Path(self.settings.model).expanduser() / CONFIG_FOLDER
        config = self.base_config(str(own) if self.adapter and own.is_dir() else self.base)
        set_dropout(config.get_text_config(), self.settings.dropout)
        return config

    def base_config(self, name: str | None = None) -> Any:
        with loading("--model", name or self.base) as source:
            return transformers.AutoConfig.from_pretrained(source, revision=self.revision)

    def outline(self, config: Any) -> Any:
        """Build the model without weights, to learn its shape."""
        with loading("--model", self.base), torch.device("meta"), seeded(0):
            auto = self.auto_class(config)
            return auto.from_config(copy.deepcopy(config), attn_implementation=self.settings.attention)

    def auto_class(self, config: Any) -> Any:
        auto = getattr(transformers, f"AutoModel{SUFFIXES[self.head]}")
        if not private.auto_class_takes(auto, config):
            other = {"causal": "mlm", "masked": "causal"}.get(self.head)
            is_pretraining = other and not isinstance(self.settings, FinetuneSettings)
            advice = f"Give --objective {other}, or another --model." if is_pretraining else "Give another --model."
            raise ToolkitError(
                f"{self.settings.model} is a {config.model_type}, which has no {self.head} head. {advice}"
            )
        whole = {"causal": transformers.AutoModelForImageTextToText, "encoder": transformers.AutoModelForTextEncoding}
        is_partial = self.head == "causal" and self.settings.keeps_towers  # the causal class would drop a vision tower
        is_partial |= self.head == "encoder" and (config.is_encoder_decoder or hasattr(config, "num_decoder_layers"))
        return whole[self.head] if is_partial and private.auto_class_takes(whole[self.head], config) else auto

    def read(self, config: Any, *, keep_adapter: bool = False, **options: Any) -> tuple[Any, set[str]]:
        """Return the model, and the names of its layers that start at random. Only a new head may do that.

        An adapter is merged into the weights, unless it is to be kept. `options` go to `from_pretrained`.
        """
        options |= {"revision": self.revision, "attn_implementation": self.settings.attention, "use_kernels": False}
        options |= {"key_mapping": WRAPPERS, "ignore_mismatched_sizes": True, "output_loading_info": True}
        saved = self.base_config()
        if self.adapter:
            _as_in_base(config, saved)
        with loading("--model", self.base) as source, _without_load_report():
            model, report = self.auto_class(config).from_pretrained(source, config=config, **options)
        vars(model)[RENAMED] = private.forget_renamings(model, WRAPPERS)
        missing = set(report["missing_keys"])
        resized = {name for name, *_ in report["mismatched_keys"]}
        outside = _outside_the_body(model)
        has_labels = self.head in LABELLED
        is_new_head = type(model).__name__ not in (saved.architectures or [])
        lost = (missing - outside if is_new_head else missing) | (resized - outside if has_labels else resized)
        lost = {name for name in lost if "pooler" not in name or not (is_new_head or self.head == "encoder")}
        if lost:
            others = ", ".join(sorted(report["unexpected_keys"])[:2])
            raise ToolkitError(
                f"--model {self.base} lacks {len(lost):,} of the weights that its config describes, or has them in "
                f"another shape, such as {min(lost)}.{f' It has other names, such as {others}.' * bool(others)} "
                "Save the model again with save_pretrained."
            )
        if self.adapter:
            return self._with_adapter(model, keep_adapter or getattr(model, "is_quantized", False)), set()
        new = {name.rpartition(".")[0] for name in missing | resized}
        # A classifier's score before training is a baseline. Nothing else has a use for a random head.
        is_baseline = has_labels and not getattr(self.settings, "predict", None)
        if new and self.head != "encoder" and self.settings.eval_only and not is_baseline:
            raise ToolkitError(
                f"--model {self.base} has no trained {self.head} head. Train it first, or name an export."
            )
        return model, new

    def _with_adapter(self, base: Any, keep: bool) -> Any:
        import peft

        settings = self.settings
        tokenizer = None if self.head == "images" else read_tokenizer(settings.model, settings.revision)
        if tokenizer is not None:
            with seeded(0):
                extend_embeddings(base, tokenizer)
        with loading("--model", settings.model) as source, warnings.catch_warnings():
            if private.file_if_any(source, "generation_config.json", settings.revision):
                base.generation_config = transformers.GenerationConfig.from_pretrained(
                    source, revision=settings.revision
                )
            warnings.filterwarnings("error", ".*missing adapter keys")
            model = peft.PeftModel.from_pretrained(base, source, is_trainable=True, revision=settings.revision)
        if keep:
            return model
        merged = merge_adapter(model).requires_grad_()
        vars(merged).pop("peft_config", None)
        return merged


def _outside_the_body(model: Any) -> set[str]:
    """Return the names of the head's weights. Where the body is the whole model, as in timm, that is its last layer."""
    body = set(model.base_model.state_dict(keep_vars=True).values())
    weights = model.state_dict(keep_vars=True)
    last = next(reversed(weights)).rpartition(".")[0] + "." if model.config.model_type == "timm_wrapper" else None
    return {name for name, weight in weights.items() if weight not in body or (last and name.startswith(last))}


def _as_in_base(config: Any, base: Any) -> None:
    """An adapter's config counts any added tokens, and tells how the base was quantised as it was loaded."""
    if hasattr(base.get_text_config(), "vocab_size"):
        config.get_text_config().vocab_size = base.get_text_config().vocab_size
    if hasattr(config, "quantization_config") and not hasattr(base, "quantization_config"):
        del config.quantization_config


@contextmanager
def _without_load_report() -> Iterator[None]:
    """Hide the table of unused and new weights that transformers prints on every process."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)
