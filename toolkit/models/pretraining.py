"""The model that pretraining starts from: a preset, another architecture with fresh weights, or a trained model."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import (
    StrictDataclassFieldValidationError,
)

from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import derive_seed, seeded
from toolkit.checkpoint.saved_settings import complete_settings
from toolkit.data.tokens import splitting_rules
from toolkit.models.loading import (
    extend_embeddings,
    loading,
    require_positions,
    set_dropout,
    started_at_zero,
    usable_positions,
    vocabulary_size,
)
from toolkit.models.preset_defaults import FAMILIES
from toolkit.models.saved_model import SavedModel
from toolkit.settings.presets import Preset, find_preset
from toolkit.settings.recipe import RecipeSettings


def load_model(settings: RecipeSettings, tokenizer: Any, *, masked: bool = False, pretrained: bool = False) -> Any:
    """Return a causal or masked language model in fp32. Whatever is not `pretrained` is drawn from the seed."""
    settings = complete_settings(settings, fixed=["precision"])
    preset = find_preset(settings.model)
    if preset and pretrained:
        raise ToolkitError(f"--model {settings.model} is a preset, with no weights. Name a Hub id or a folder.")
    if preset:
        config = _preset_config(preset, masked, settings.max_length)
        set_dropout(config, settings.dropout)
        return _with_fresh_weights(config, settings, tokenizer, masked)
    saved = SavedModel(settings, "masked" if masked else "causal")
    config = saved.config()
    saved.auto_class(config)
    if tokenizer.name_or_path != config.name_or_path and tokenizer_for_model(tokenizer, settings) is not tokenizer:
        raise ToolkitError(
            f"transformers would change how this tokenizer splits text when it loads it beside a {config.model_type} "
            "model. Give a --tokenizer of that family, or pass yours through toolkit.tokenizer_for_model first."
        )
    if not pretrained:
        _require_choice(settings)
        return _with_fresh_weights(config, settings, tokenizer, masked)
    require_positions(saved.outline(config), settings, "max_length")
    with seeded(derive_seed(settings.seed, "weights")):
        model, _ = saved.read(config, dtype=torch.float32)
        extend_embeddings(model, tokenizer)
    return model


def _require_choice(settings: RecipeSettings) -> None:
    """Refuse to discard trained weights unless the user has said so."""
    path = Path(settings.model).expanduser()
    has_weights = not path.exists() or any(file.suffix in (".safetensors", ".bin") for file in path.glob("*"))
    if has_weights and hasattr(settings, "pretrained") and settings.given().get("pretrained") is None:
        raise ToolkitError(
            f"--model {settings.model} has trained weights. Add --pretrained to go on from them, or --no-pretrained "
            "to train its architecture from random weights."
        )


def _with_fresh_weights(config: Any, settings: RecipeSettings, tokenizer: Any, masked: bool) -> Any:
    auto = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    options = {"dtype": torch.float32, "attn_implementation": settings.attention}
    starts_at_zero = getattr(settings, "init", None) == "zero" and config.model_type in FAMILIES
    if starts_at_zero:
        config.tie_word_embeddings = False
    text = config.get_text_config()
    with loading("--model", settings.model):
        _fit_vocabulary(text, tokenizer, masked)
        with torch.device("meta"), seeded(0):
            usable = usable_positions(auto.from_config(copy.deepcopy(config), **options))
        if settings.max_length and usable and settings.max_length > usable:
            text.max_position_embeddings += settings.max_length - usable
        with seeded(derive_seed(settings.seed, "weights")):
            model = auto.from_config(config, **options)
            return started_at_zero(model) if starts_at_zero else model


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


def _fit_vocabulary(config: Any, tokenizer: Any, masked: bool) -> None:
    config.vocab_size = vocabulary_size(tokenizer)
    roles = ["bos", "eos", "pad", *(role for role in ("cls", "sep") if hasattr(config, f"{role}_token_id"))]
    ids = {role: getattr(tokenizer, f"{role}_token_id") for role in roles}
    if not masked and ids["pad"] in (ids["bos"], ids["eos"]):
        ids["pad"] = None  # the padding token's embedding is frozen at zero, and this one has to learn
    spare = config.vocab_size
    for role, token in ids.items():
        try:
            setattr(config, f"{role}_token_id", token)
        except StrictDataclassFieldValidationError:  # the architecture wants an id that the tokenizer lacks
            setattr(config, f"{role}_token_id", spare)
            config.vocab_size = spare + 1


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
