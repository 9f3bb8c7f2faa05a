"""Models and tokenizers from a recipe's settings: a preset, a Hub id, a folder or a config file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from toolkit.checkpoint.folder import checkpoint_paths
from toolkit.console import is_main_process, note
from toolkit.errors import ToolkitError, first_line
from toolkit.presets import PRESETS, Preset
from toolkit.seeds import derive_seed, seeded
from toolkit.settings import RecipeSettings

TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")
DEFAULT_LENGTH = 1024


def load_tokenizer(settings: RecipeSettings) -> Any | None:
    """`--tokenizer`, else that of the checkpoint branched from, else the model's. None if the model has none."""
    name, revision = settings.tokenizer, None
    if name is None and settings.from_checkpoint:
        # The branch's own copy comes first: the checkpoint that it began from may be gone by now.
        own = [] if settings.overwrite else list(checkpoint_paths(Path(settings.output_dir).expanduser()).values())
        saved = (own[-1] if own else Path(settings.from_checkpoint).expanduser()) / "tokenizer"
        name = str(saved) if saved.is_dir() else None
    if name is None:
        path = Path(settings.model).expanduser()
        has_files = any(any(path.glob(pattern)) for pattern in TOKENIZER_FILES)
        if settings.model in PRESETS or (path.exists() and not has_files):
            return None
        name, revision = settings.model, settings.revision
    with _loading("--tokenizer" if settings.tokenizer else "--model", name) as source:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, revision=revision)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers makes an empty one from a bare config
        raise ToolkitError(f"{name} holds no tokenizer. Name a folder or Hub id that does with --tokenizer.")
    return tokenizer


def load_model(settings: RecipeSettings, tokenizer: Any, *, masked: bool = False, pretrained: bool = False) -> Any:
    """A causal or masked language model in fp32. Whatever is not `pretrained` is drawn from the settings' seed."""
    auto = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    if settings.model in PRESETS:
        if pretrained:
            raise ToolkitError(f"--model {settings.model} is a preset, with no weights. Name a Hub id or a folder.")
        config = _preset_config(PRESETS[settings.model], masked, settings.max_length)
    else:
        with _loading("--model", settings.model) as source:
            config = transformers.AutoConfig.from_pretrained(source, revision=settings.revision)
    if type(config) not in auto._model_mapping:
        way_out = "For a decoder, use --objective causal." if masked else "For an encoder, use --objective mlm."
        raise ToolkitError(f"{config.model_type} has no {'masked' if masked else 'causal'} language model. {way_out}")
    text = config.get_text_config()
    _set_dropout(text, settings.dropout)
    _fit_length(text, tokenizer, settings.max_length, masked, pretrained)

    options = {"dtype": torch.float32, "attn_implementation": settings.attention}
    with seeded(derive_seed(settings.seed, "weights")), _loading("--model", settings.model) as source:
        if not pretrained:
            _fit_vocabulary(text, tokenizer, masked)
            return auto.from_config(config, **options)
        model = auto.from_pretrained(source, config=config, revision=settings.revision, **options)
        if (added := _vocabulary_size(tokenizer) - model.get_input_embeddings().num_embeddings) > 0:
            note(f"the tokenizer has {added:,} more tokens than the model, whose embeddings were extended.")
            model.resize_token_embeddings(_vocabulary_size(tokenizer))
        return model


def default_max_length(model: Any, tokenizer: Any) -> int:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or DEFAULT_LENGTH
    return min(DEFAULT_LENGTH, limit if limit > 0 else DEFAULT_LENGTH, tokenizer.model_max_length)


def _preset_config(preset: Preset, masked: bool, max_length: int | None) -> Any:
    """Qwen3 for its normalised queries and keys, which keep high learning rates stable; ModernBERT for encoders."""
    heads = preset.width // preset.head_size
    shape = {
        "num_hidden_layers": preset.layers,
        "hidden_size": preset.width,
        "intermediate_size": 3 * preset.width,
        "num_attention_heads": heads,
        "max_position_embeddings": max_length or preset.max_length,
        "tie_word_embeddings": True,
    }
    if masked:
        return transformers.ModernBertConfig(**shape)
    return transformers.Qwen3Config(**shape, num_key_value_heads=heads, head_dim=preset.head_size)


def _vocabulary_size(tokenizer: Any) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def _fit_vocabulary(config: Any, tokenizer: Any, masked: bool) -> None:
    config.vocab_size = _vocabulary_size(tokenizer)
    for role in ("bos", "eos", "pad", "cls", "sep"):
        if role in ("bos", "eos", "pad") or hasattr(config, f"{role}_token_id"):
            setattr(config, f"{role}_token_id", getattr(tokenizer, f"{role}_token_id"))
    if not masked and config.pad_token_id in (config.bos_token_id, config.eos_token_id):
        config.pad_token_id = None  # the padding token's embedding is frozen at zero, and this one has to learn


def _fit_length(config: Any, tokenizer: Any, max_length: int | None, masked: bool, pretrained: bool) -> None:
    limit = getattr(config, "max_position_embeddings", None)
    if max_length is None or limit is None or limit <= 0:
        return
    # RoBERTa and its kin number their positions from 2, which only their tokenizers admit.
    usable = min(limit, tokenizer.model_max_length) if masked else limit
    if max_length > usable:
        if pretrained:
            raise ToolkitError(f"--max-length {max_length} is more than the model's {usable} positions. Lower it.")
        config.max_position_embeddings = max_length + min(limit - usable, 2)


def _set_dropout(config: Any, rate: float | None) -> None:
    if rate is None:
        return
    entries = config.to_dict()
    names = [n for n in entries if ("dropout" in n or "pdrop" in n) and type(entries[n]) in (float, int)]
    if rate and not names:
        raise ToolkitError(f"{config.model_type} has no dropout to set. Leave out --dropout.")
    for name in names:
        setattr(config, name, rate)


@contextmanager
def _loading(flag: str, name: str) -> Iterator[str]:
    """Yields the name as transformers wants it, and turns its errors into ours."""
    if not is_main_process():
        transformers.logging.disable_progress_bar()
    path = Path(name).expanduser()
    if (path / "model" / "config.json").exists() and (path / "metrics.jsonl").exists():
        raise ToolkitError(f"{flag} {name} is a run folder. Its model is in {path / 'model'}.")
    try:
        yield str(path) if path.exists() else name
    except (OSError, ValueError, ImportError, KeyError) as error:
        hint = "" if path.exists() or name in PRESETS else " It must be a Hub id or a folder"
        hint += f", or one of the presets {', '.join(PRESETS)}." if hint and flag == "--model" else "." * bool(hint)
        raise ToolkitError(f"Could not load {flag} {name}: {first_line(error)}{hint}") from error
