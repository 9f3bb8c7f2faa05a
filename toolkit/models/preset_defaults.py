"""What a preset fills in of a pretraining run's settings, and how its weights start."""

import math
from typing import Any

from toolkit.base.errors import ToolkitError
from toolkit.settings.fields import convert, describe
from toolkit.settings.presets import find_preset

# The rate was tuned at this width, and with so many tokens in a step.
TUNED_RATE = 0.012
TUNED_WIDTH = 128
TUNED_TOKENS = 2048
MOST_TRIED_TOKENS = 8192
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # whose blocks are those of a preset
KINDS = "Llama, Mistral, Qwen2, Qwen3 or decoder preset"
STOCK = {"init": "stock", "warmup": 0.05, "decay_share": 0.2, "embedding_lr_ratio": 1.0}
STOCK |= {"betas": (0.9, 0.95), "muon_momentum": 0.95}
ZERO = {"init": "zero", "warmup": 0.01, "decay_share": 0.5, "embedding_lr_ratio": 20.0}
ZERO |= {"betas": (0.3, 0.95), "muon_momentum": 0.9}
READ = (*ZERO, "objective", "optimizer", "pretrained", "batch_size", "max_length", "learning_rate")


def pretraining_defaults(settings: Any) -> dict[str, Any]:
    """Return the values for those settings of `recipes/pretrain.py` that are None."""
    hints = describe(type(settings))
    given = {name: convert(getattr(settings, name), hints[name][0] | None, name) for name in READ}
    suits = (given["objective"], given["optimizer"]) == ("causal", "muon") and not given["pretrained"]
    if given["init"] == "zero" and "init" not in settings.given() and not (suits and _width_of(settings)):
        # `dataclasses.replace` has carried along the defaults that went with it.
        given |= {name: None for name in (*ZERO, "learning_rate") if name not in settings.given()}
    preset = find_preset(str(settings.model))
    defaults: dict[str, Any] = STOCK | {"batch_size": 32, "learning_rate": 1e-4 if given["pretrained"] else 1e-3}
    if preset:
        defaults |= {name: getattr(preset, name) for name in ("batch_size", "learning_rate", "max_length")}
        defaults["steps"] = preset.steps if settings.epochs is None else None
    length = given["max_length"] or defaults.get("max_length", 1024)
    tokens = max(1, (given["batch_size"] or defaults["batch_size"]) * length)

    is_wanted = given["init"] == "zero" or (given["init"] is None and preset)
    width = _width_of(settings) if is_wanted and suits else None
    if width:
        defaults |= ZERO | {"learning_rate": rate_for(width, tokens)}
    elif given["init"] == "zero" and not settings.eval_only:
        raise ToolkitError(
            f"--init zero is for a new {KINDS} that trains with Muon. Leave it out, and with it any --config that "
            "holds it and its rates."
        )
    return {name: value for name, value in defaults.items() if given.get(name, getattr(settings, name)) is None}


def _width_of(settings: Any) -> int | None:
    """None for an architecture that cannot start at zero."""
    preset = find_preset(str(settings.model))
    if preset:
        return preset.width
    from transformers import AutoConfig  # here, so that --help need not wait for it

    from toolkit.models.loading import loading

    with loading("--model", str(settings.model)) as source:
        config = AutoConfig.from_pretrained(source, revision=settings.revision)
    return config.hidden_size if config.model_type in FAMILIES else None


def rate_for(width: int, tokens_per_step: int) -> float:
    """It falls with the root of the width, and rises with the root of the batch as far as that has been tried."""
    batch = min(tokens_per_step, MOST_TRIED_TOKENS) / TUNED_TOKENS
    return float(f"{TUNED_RATE * math.sqrt(batch * TUNED_WIDTH / width):.2g}")
