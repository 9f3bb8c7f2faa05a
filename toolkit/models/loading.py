"""Loading tokenizers and models.

`SavedModel` is the only code that reads saved weights, whether they are to be trained, scored, or used as a teacher
or a reference. `load_model` uses it for pretraining, and `Pretrained` for fine-tuning.
"""

import copy
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError, StrictDataclassFieldValidationError
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import find_adapter_config_file

from toolkit.base import private
from toolkit.base.console import in_notebook, is_main_process, note
from toolkit.base.errors import ToolkitError, require_if_path
from toolkit.base.run_folder import checkpoint_paths
from toolkit.base.seeds import derive_seed, seeded
from toolkit.checkpoint.saved_settings import complete_settings
from toolkit.data.tokens import splitting_rules
from toolkit.models.blocks import has_own_head
from toolkit.models.induction import add_induction_circuit
from toolkit.models.merging import CONFIG_FOLDER, RENAMED, merge_adapter
from toolkit.models.presets import ZERO_INIT_FAMILIES, init_at_zero, preset_config
from toolkit.settings.fields import flag
from toolkit.settings.recipe import RecipeSettings, find_preset

Head = Literal[
    "causal",
    "masked",
    "seq2seq",
    "classification",
    "tagging",
    "encoder",
    "images",
    "image_text",
    "speech_seq2seq",
    "ctc",
    "speech",  # whichever of the last two suits the model
]
CLASS_SUFFIXES = {
    "causal": "ForCausalLM",
    "masked": "ForMaskedLM",
    "seq2seq": "ForSeq2SeqLM",
    "classification": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
    "encoder": "",  # no head: the output is the hidden states
    "images": "ForImageClassification",
    "image_text": "ForImageTextToText",
    "speech_seq2seq": "ForSpeechSeq2Seq",
    "ctc": "ForCTC",
}
PROCESSOR_HEADS = ("image_text", "speech_seq2seq", "ctc")
LABELLED_HEADS = ("classification", "tagging", "images")
WRAPPER_PREFIXES = {r"^(?:module\.|_orig_mod\.)+": "", r"\._orig_mod\.": "."}  # from DDP and torch.compile
TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")
DEFAULT_LENGTH = 1024


class SavedModel:
    """The model that `settings.model` names. If that is an adapter, `base` and `revision` locate the whole weights."""

    def __init__(self, settings: RecipeSettings, head: Head) -> None:
        self.settings = settings
        self.head = head
        self.base = settings.model
        self.revision = settings.revision
        self.adapter: Any = None
        with loading("--model", settings.model) as source:
            if Path(source).is_file() or not find_adapter_config_file(source, revision=settings.revision):
                return
            import peft

            self.adapter = peft.PeftConfig.from_pretrained(source, revision=settings.revision)
            self.base = self.adapter.base_model_name_or_path
            self.revision = self.adapter.revision

    def config(self) -> Any:
        """Read the config, and apply `--dropout`. An adapter's own config has its labels and its added tokens."""
        own = Path(self.settings.model).expanduser() / CONFIG_FOLDER
        config = self._read_config(str(own)) if self.adapter and own.is_dir() else self.base_config()
        _set_dropout(config.get_text_config(), self.settings.dropout)
        return config

    def base_config(self) -> Any:
        return self._read_config(self.base)

    def _read_config(self, name: str) -> Any:
        with loading("--model", name) as source:
            return transformers.AutoConfig.from_pretrained(source, revision=self.revision)

    def auto_class(self, config: Any) -> Any:
        """Return the transformers class that loads this config with the wanted head."""
        auto = getattr(transformers, f"AutoModel{CLASS_SUFFIXES[self.head]}")
        if not private.auto_class_takes(auto, config):
            raise ToolkitError(f"{self.settings.model} is a {config.model_type}, which has no {self.head} head.")
        better = auto
        if self.head == "causal" and self.settings.keeps_towers:  # the causal class would drop a vision tower
            better = transformers.AutoModelForImageTextToText
        elif self.head == "encoder" and (config.is_encoder_decoder or hasattr(config, "num_decoder_layers")):
            better = transformers.AutoModelForTextEncoding
        return better if private.auto_class_takes(better, config) else auto

    def outline(self, config: Any) -> Any:
        """Build the model without weights, to learn its shape."""
        with loading("--model", self.base):
            return _outline(self.auto_class(config), config, self.settings)

    def read(self, config: Any, *, keep_adapter: bool = False, **options: Any) -> tuple[Any, set[str]]:
        """Return the model, and the names of its layers that start at random. Only a new head may do that.

        An adapter is merged into the weights, unless it is to be kept. `options` go to `from_pretrained`.
        """
        if self.adapter and self.adapter.task_type == "CAUSAL_LM" and self.head in LABELLED_HEADS:
            raise ToolkitError(
                f"--model {self.settings.model} is a language model's adapter, which cannot take a {self.head} head. "
                "Merge it first, by adding --merge-adapter to the command that trained it."
            )
        saved = self.base_config()
        if self.adapter:  # its config counts the added tokens, and records how the base was quantised for training
            if hasattr(saved.get_text_config(), "vocab_size") and self.head != "ctc":  # only a CTC head has that size
                config.get_text_config().vocab_size = saved.get_text_config().vocab_size
            if not hasattr(saved, "quantization_config"):
                vars(config).pop("quantization_config", None)
        with loading("--model", self.base) as source:
            model, report = self.auto_class(config).from_pretrained(
                source,
                config=config,
                revision=self.revision,
                attn_implementation=self.settings.attention,
                use_kernels=False,
                key_mapping=WRAPPER_PREFIXES,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **options,
            )
        vars(model)[RENAMED] = private.forget_renamings(model, WRAPPER_PREFIXES)
        new_layers = self._new_layers(model, report, type(model).__name__ not in (saved.architectures or []))
        if self.adapter:
            return self._add_adapter(model, keep_adapter or getattr(model, "is_quantized", False)), set()
        # A classifier's score before training is a baseline. Nothing else has a use for a random head.
        is_baseline = self.head in LABELLED_HEADS and not getattr(self.settings, "predict", None)
        if new_layers and self.head != "encoder" and self.settings.eval_only and not is_baseline:
            raise ToolkitError(f"--model {self.base} has no trained {self.head} head. Name a run's export.")
        return model, new_layers

    def _new_layers(self, model: Any, report: dict[str, Any], is_new_head: bool) -> set[str]:
        """Return the layers whose weights were not loaded, and refuse any that are not part of a new head."""
        # Speech models are often saved without the vector that SpecAugment puts in place of a masked frame.
        missing = {name for name in report["missing_keys"] if not name.endswith("masked_spec_embed")}
        resized = {name for name, *_ in report["mismatched_keys"]}
        head = _head_weights(model)
        allowed = set()
        if is_new_head:
            allowed |= missing & head
        if self.head in LABELLED_HEADS:
            allowed |= resized & head
        if is_new_head or self.head == "encoder":
            allowed |= {name for name in missing | resized if "pooler" in name}
        lost = (missing | resized) - allowed
        if lost:
            raise ToolkitError(
                f"--model {self.base} lacks {len(lost):,} of the weights that its config describes, or has them in "
                f"another shape, such as {min(lost)}. Save the model again with save_pretrained."
            )
        return {name.rpartition(".")[0] for name in allowed}

    def processor(self, tokenizer: Any) -> Any:
        """Load the processor around `tokenizer`. An adapter that has no processor of its own gets its base's."""
        name, revision = self.settings.model, self.settings.revision
        with loading("--model", name) as source:
            if self.adapter and not private.file_if_any(source, "processor_config.json", revision):
                source, revision = self.base, self.revision
            processor = transformers.AutoProcessor.from_pretrained(source, revision=revision, tokenizer=tokenizer)
        if not hasattr(processor, "tokenizer"):
            raise ToolkitError(f"--model {name} has no processor. Save the model's processor in its folder.")
        return processor

    def _add_adapter(self, base: Any, keep: bool) -> Any:
        import peft

        name = self.settings.model
        revision = self.settings.revision
        tokenizer = None if self.head in ("images", "ctc") else read_tokenizer(name, revision)
        if tokenizer is not None:
            with seeded(0):
                extend_embeddings(base, tokenizer)
        with loading("--model", name) as source, warnings.catch_warnings():
            if private.file_if_any(source, "generation_config.json", revision):
                base.generation_config = transformers.GenerationConfig.from_pretrained(source, revision=revision)
            warnings.filterwarnings("error", ".*missing adapter keys")
            model = peft.PeftModel.from_pretrained(base, source, is_trainable=True, revision=revision)
        if keep:
            return model
        merged = merge_adapter(model).requires_grad_()
        vars(merged).pop("peft_config", None)
        return merged


def _head_weights(model: Any) -> set[str]:
    """Return the names of the weights outside the model's body."""
    weights = model.state_dict(keep_vars=True)
    if model.config.model_type == "timm_wrapper":  # its body is the whole model, and its last layer is the head
        last = next(reversed(weights)).rpartition(".")[0]
        return {name for name in weights if name.startswith(f"{last}.")}
    body = set(model.base_model.state_dict(keep_vars=True).values())
    return {name for name, weight in weights.items() if weight not in body}


def _outline(auto: Any, config: Any, settings: RecipeSettings) -> Any:
    with torch.device("meta"), seeded(0):
        return auto.from_config(copy.deepcopy(config), attn_implementation=settings.attention)


def _set_dropout(config: Any, rate: float | None) -> None:
    if rate is None:
        return
    entries = config.to_dict()
    names = [name for name in entries if "dropout" in name or "pdrop" in name]
    names = [name for name in names if type(entries[name]) in (float, int)]
    if rate == 0:
        names += [name for name in entries if "drop_path" in name and type(entries[name]) is float]
    elif not names:
        raise ToolkitError(f"{config.model_type} has no dropout to set. Leave out --dropout.")
    for name in names:
        setattr(config, name, rate)


# Models for pretraining


def load_model(settings: RecipeSettings, tokenizer: Any, *, masked: bool = False, pretrained: bool = False) -> Any:
    """Return a causal or masked language model in fp32. Unless it is `pretrained`, its weights come from the seed."""
    settings = complete_settings(settings, fixed=["precision"])
    preset = find_preset(settings.model)
    if preset:
        if pretrained:
            raise ToolkitError(f"--model {settings.model} is a preset, with no weights. Name a Hub id or a folder.")
        config = preset_config(preset, masked, settings.max_length)
        _set_dropout(config, settings.dropout)
        return _new_model(config, settings, tokenizer, masked)

    saved = SavedModel(settings, "masked" if masked else "causal")
    config = saved.config()
    saved.auto_class(config)  # refuses an architecture that lacks this head
    if tokenizer.name_or_path != config.name_or_path and tokenizer_for_model(tokenizer, settings) is not tokenizer:
        raise ToolkitError(
            f"transformers would change how this tokenizer splits text when it loads it beside a {config.model_type} "
            "model. Give a --tokenizer of that family, or pass yours through toolkit.tokenizer_for_model first."
        )
    if pretrained:
        require_positions(saved.outline(config), settings, "max_length")
        with seeded(derive_seed(settings.seed, "weights")):
            model, _ = saved.read(config, dtype=torch.float32)
            extend_embeddings(model, tokenizer)
        return model

    path = Path(settings.model).expanduser()
    has_weights = not path.exists() or any(file.suffix in (".safetensors", ".bin") for file in path.glob("*"))
    if has_weights and hasattr(settings, "pretrained") and settings.given().get("pretrained") is None:
        raise ToolkitError(
            f"--model {settings.model} has trained weights. Add --pretrained to go on from them, or --no-pretrained "
            "to train its architecture from random weights."
        )
    return _new_model(config, settings, tokenizer, masked)


def _new_model(config: Any, settings: RecipeSettings, tokenizer: Any, masked: bool) -> Any:
    """Build a model with random weights, sized for the tokenizer and for `--max-length`."""
    auto = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    starts_at_zero = getattr(settings, "init", None) == "zero" and config.model_type in ZERO_INIT_FAMILIES
    if starts_at_zero:
        config.tie_word_embeddings = False
    with loading("--model", settings.model):
        _fit_vocabulary(config.get_text_config(), tokenizer, masked)
        usable = usable_positions(_outline(auto, config, settings))
        if settings.max_length and usable and settings.max_length > usable:
            config.get_text_config().max_position_embeddings += settings.max_length - usable
        with seeded(derive_seed(settings.seed, "weights")):
            model = auto.from_config(config, dtype=torch.float32, attn_implementation=settings.attention)
            if starts_at_zero:
                init_at_zero(model)
                if find_preset(settings.model):
                    add_induction_circuit(model)
            return model


def _fit_vocabulary(config: Any, tokenizer: Any, masked: bool) -> None:
    size = vocabulary_size(tokenizer)
    config.vocab_size = size
    roles = ["bos", "eos", "pad", *(role for role in ("cls", "sep") if hasattr(config, f"{role}_token_id"))]
    ids = {role: getattr(tokenizer, f"{role}_token_id") for role in roles}
    if not masked and ids["pad"] in (ids["bos"], ids["eos"]):
        ids["pad"] = None  # a padding token's embedding is frozen at zero, and this token's has to learn
    for role, token in ids.items():
        try:
            setattr(config, f"{role}_token_id", token)
        except StrictDataclassFieldValidationError:  # the architecture needs an id that the tokenizer lacks
            setattr(config, f"{role}_token_id", size)
            config.vocab_size = size + 1


# Tokenizers and lengths


def load_tokenizer(settings: RecipeSettings) -> Any | None:
    """Load `--tokenizer`, or else the tokenizer of `--from-checkpoint` or of the model. It is None if there is none."""
    if settings.tokenizer:
        return require_tokenizer("--tokenizer", settings.tokenizer)
    if settings.from_checkpoint:
        # The branch's own copy comes first, because the checkpoint that it began from may be gone by now.
        own = [] if settings.overwrite else list(checkpoint_paths(Path(settings.output_dir).expanduser()).values())
        saved = (own[-1] if own else Path(settings.from_checkpoint).expanduser()) / "tokenizer"
        if saved.is_dir():
            return require_tokenizer("--from-checkpoint", str(saved))
    return read_tokenizer(settings.model, settings.revision)


def read_tokenizer(model: str, revision: str | None) -> Any | None:
    """Load a model's own tokenizer. Return None for a preset, or for a folder without one."""
    path = Path(model).expanduser()
    if find_preset(model) or (path.exists() and not any(any(path.glob(name)) for name in TOKENIZER_FILES)):
        return None
    return require_tokenizer("--model", model, revision)


def require_tokenizer(option: str, name: str, revision: str | None = None) -> Any:
    with loading(option, name) as source:
        # For a few architectures, AutoTokenizer would replace the saved splitting rules with its own.
        is_generic = get_tokenizer_config(source, revision=revision).get("tokenizer_class") == "TokenizersBackend"
        loader = transformers.PreTrainedTokenizerFast if is_generic else transformers.AutoTokenizer
        in_checkpoint = option == "--from-checkpoint" or (Path(source).parent / "manifest.json").exists()
        trust = False if in_checkpoint else None  # loading a checkpoint never runs code
        tokenizer = loader.from_pretrained(source, revision=revision, trust_remote_code=trust)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers makes an empty one from a bare config
        raise ToolkitError(f"{name} holds no tokenizer. Give --tokenizer a folder or a Hub id that has one.")
    return tokenizer


def tokenizer_for_model(tokenizer: Any, settings: RecipeSettings) -> Any:
    """Return the tokenizer as `AutoTokenizer` will load it from the export, so that training splits text the same way.

    Beside a few architectures, such as Qwen2, transformers replaces a saved tokenizer's splitting rules with its own.
    """
    if find_preset(settings.model) or not settings.splits_as_exported:
        return tokenizer
    config = SavedModel(settings, "causal").config()
    with tempfile.TemporaryDirectory() as folder, loading("--tokenizer", folder):
        tokenizer.save_pretrained(folder)
        reloaded = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    is_same = type(reloaded) is type(tokenizer) or splitting_rules(reloaded) == splitting_rules(tokenizer)
    return tokenizer if is_same else reloaded


def vocabulary_size(tokenizer: Any) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def extend_embeddings(model: Any, tokenizer: Any) -> None:
    """Give the model a row for each of the tokenizer's tokens that it lacks."""
    size = vocabulary_size(tokenizer)
    added = size - model.get_input_embeddings().weight.shape[0]
    if added > 0:
        note(f"the tokenizer has {added:,} more tokens than the model, whose embeddings were extended.")
        stated = getattr(model.config, "tie_word_embeddings", False)
        model.config.tie_word_embeddings = stated and not has_own_head(model)  # or resizing would replace that head
        model.resize_token_embeddings(size)
        model.config.tie_word_embeddings = stated


def usable_positions(model: Any) -> int | None:
    """Return the length of the longest input that the model takes, if it has a limit."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", getattr(config, "max_target_positions", None))
    if limit is None or limit <= 0:
        return None
    # Models like RoBERTa number their positions from the one after the padding id.
    tables = (module for name, module in model.named_modules() if name.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return limit if padding is None else limit - padding - 1


def default_max_length(model: Any, tokenizer: Any) -> int:
    """Return the length of the longest row that the model and its tokenizer take, up to 1,024 tokens."""
    return min(DEFAULT_LENGTH, usable_positions(model) or DEFAULT_LENGTH, tokenizer.model_max_length)


def require_positions(model: Any, settings: RecipeSettings, *names: str) -> None:
    """Refuse any of these settings that is longer than the model's longest input."""
    limit = usable_positions(model)
    for name in names:
        length = getattr(settings, name, None) or 0
        if limit and length > limit:
            raise ToolkitError(f"{flag(name)} {length} is more than the model's {limit} positions. Lower it.")


@contextmanager
def loading(option: str, name: str) -> Iterator[str]:
    """Yield the name in the form that transformers takes, and turn any error into one that names the option."""
    require_if_path(option, name)
    path = Path(name).expanduser()
    if any((path / "model").glob("*config.json")) and (path / "metrics.jsonl").exists():
        raise ToolkitError(f"{option} {name} is a run folder. Its model is in {path / 'model'}.")
    try:
        with quiet_transformers():
            yield str(path) if path.exists() else name
    except ToolkitError:
        raise
    except Exception as error:  # the Hub client, config validation and the weight readers raise many kinds
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        is_on_hub = isinstance(error.__cause__, GatedRepoError | RevisionNotFoundError) or "not appear to" in reason
        if isinstance(error, OSError) and not path.exists() and not is_on_hub:
            reason = "there is no such folder, preset or model on the Hub."
        if "PathLike object, not NoneType" in reason:  # wav2vec2's tokenizer opens a vocabulary that it did not find
            reason = "it has no tokenizer. Give --tokenizer a folder or a Hub id that has one."
        raise ToolkitError(f"Could not load {option} {name}: {reason}") from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' table of unused weights, and its progress bars except on the main process's screen."""
    logging = transformers.logging
    with ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if not (is_main_process() and (sys.stderr.isatty() or in_notebook())):
            previous = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
            undo.callback(logging.set_tqdm_hook, previous)
        yield
