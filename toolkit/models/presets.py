"""A preset's architecture, its initialisation, and the defaults that it gives a pretraining run.

Settings use this module, so it imports transformers only inside the functions that need it.
"""

import math
from pathlib import Path
from typing import Any

from toolkit.base.errors import ToolkitError, first_line
from toolkit.settings.fields import convert, describe
from toolkit.settings.recipe import Preset, find_preset

ZERO_INIT_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # their blocks are like a preset's
DEFAULTS_BY_INIT: dict[str, dict[str, Any]] = {
    "stock": {
        "warmup": 0.05,
        "decay_share": 0.2,
        "embedding_lr_ratio": 1.0,
        "betas": (0.9, 0.95),
        "muon_momentum": 0.95,
    },
    "zero": {
        "warmup": 0.01,
        "decay_share": 0.7,
        "embedding_lr_ratio": 20.0,
        "betas": (0.3, 0.99),
        "muon_momentum": 0.9,
    },
}
SET_BY_INIT = ("init", "learning_rate", *DEFAULTS_BY_INIT["zero"])
# The learning rate for --init zero was tuned at this width, and with this many tokens in a step.
TUNED_RATE = 0.012
TUNED_WIDTH = 128
TUNED_TOKENS = 2048
MOST_TRIED_TOKENS = 8192


def pretraining_defaults(settings: Any) -> dict[str, Any]:
    """Return the values that pretraining chooses for settings that are None, such as the learning rate, by name."""
    hints = describe(type(settings))
    names = (*SET_BY_INIT, "objective", "optimizer", "pretrained", "batch_size", "max_length")
    given = {name: convert(getattr(settings, name), hints[name][0] | None, name) for name in names}
    preset = find_preset(str(settings.model))
    wants_zero = given["init"] == "zero" or (given["init"] is None and preset is not None)
    suits_zero = given["objective"] == "causal" and given["optimizer"] == "muon" and not given["pretrained"]
    width = _zero_init_width(settings, preset) if wants_zero and suits_zero else None
    if given["init"] == "zero" and width is None:
        if "init" not in settings.given():  # `dataclasses.replace` has carried over the defaults of other settings
            given |= {name: None for name in SET_BY_INIT if name not in settings.given()}
        elif not settings.eval_only:
            raise ToolkitError(
                "--init zero is for a new Llama, Mistral, Qwen2, Qwen3 or decoder preset that trains with Muon. "
                "Leave it out, and also any --config that holds it and its rates."
            )

    init = "zero" if width else "stock"
    defaults = DEFAULTS_BY_INIT[init] | {"init": init, "batch_size": 32}
    defaults["learning_rate"] = 1e-4 if given["pretrained"] else 1e-3
    if preset:
        defaults |= {name: getattr(preset, name) for name in ("batch_size", "learning_rate", "max_length")}
        defaults["steps"] = preset.steps if settings.epochs is None else None
    if width:
        batch_size: Any = given["batch_size"] or defaults["batch_size"]
        length = given["max_length"] or defaults.get("max_length", 1024)
        defaults["learning_rate"] = rate_for(width, max(1, batch_size * length))
    return {name: value for name, value in defaults.items() if given.get(name, getattr(settings, name)) is None}


def _zero_init_width(settings: Any, preset: Preset | None) -> int | None:
    """Return the model's width, or None if `--init zero` does not suit its architecture."""
    if preset:
        return preset.width
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(Path(settings.model).expanduser().as_posix(), revision=settings.revision)
    except (OSError, ValueError) as error:
        raise ToolkitError(f"Could not load --model {settings.model}: {first_line(error)}") from error
    return config.hidden_size if config.model_type in ZERO_INIT_FAMILIES else None


def rate_for(width: int, tokens_per_step: int) -> float:
    """Return the learning rate for `--init zero`, which is proportional to the root of the batch over the width."""
    batch = min(tokens_per_step, MOST_TRIED_TOKENS) / TUNED_TOKENS
    return float(f"{TUNED_RATE * math.sqrt(batch * TUNED_WIDTH / width):.2g}")


def preset_config(preset: Preset, masked: bool, max_length: int | None) -> Any:
    """Return a ModernBERT config, or a Qwen3 one, whose normalised queries and keys keep high learning rates stable."""
    import transformers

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


def init_at_zero(model: Any) -> Any:
    """Zero the head and the output of every block, which makes high learning rates stable. Return the model."""
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            weight.data.zero_()
        elif weight.ndim == 2:
            weight.data.normal_(std=1.0 if "embed_tokens" in name else 0.5 / weight.shape[1] ** 0.5)
    return model
