"""Training on Accelerate whose result depends on the settings, and not on the layout.

A name's module is imported when the name is first used, so `import toolkit` loads nothing heavy.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toolkit.accelerator import create_accelerator
    from toolkit.command_line import parse_settings, run_command
    from toolkit.data.bpe import train_bpe
    from toolkit.data.corpus import load_corpora
    from toolkit.data.packing import CausalRows, MaskedRows
    from toolkit.data.tokens import tokenize
    from toolkit.errors import ToolkitError
    from toolkit.evaluation import evaluate
    from toolkit.gradients import Update, backward, update
    from toolkit.loaders import windows
    from toolkit.loss import Loss, Scores
    from toolkit.models import default_max_length, load_model, load_tokenizer
    from toolkit.objectives.causal_lm import CausalLM
    from toolkit.objectives.masked_lm import MaskedLM
    from toolkit.objectives.objective import Objective
    from toolkit.precision import full_precision, upcast_weights
    from toolkit.presets import PRESETS
    from toolkit.ranks import main_first
    from toolkit.reporting.compare import compare_runs
    from toolkit.resumption import Progress, resume
    from toolkit.settings import RecipeSettings, Settings, setting
    from toolkit.training.eval_only import score_model
    from toolkit.training.run import Run

_MODULES = {
    "accelerator": ["create_accelerator"],
    "command_line": ["parse_settings", "run_command"],
    "data.bpe": ["train_bpe"],
    "data.corpus": ["load_corpora"],
    "data.packing": ["CausalRows", "MaskedRows"],
    "data.tokens": ["tokenize"],
    "errors": ["ToolkitError"],
    "evaluation": ["evaluate"],
    "gradients": ["Update", "backward", "update"],
    "loaders": ["windows"],
    "loss": ["Loss", "Scores"],
    "models": ["default_max_length", "load_model", "load_tokenizer"],
    "objectives.causal_lm": ["CausalLM"],
    "objectives.masked_lm": ["MaskedLM"],
    "objectives.objective": ["Objective"],
    "precision": ["full_precision", "upcast_weights"],
    "presets": ["PRESETS"],
    "ranks": ["main_first"],
    "reporting.compare": ["compare_runs"],
    "resumption": ["Progress", "resume"],
    "settings": ["RecipeSettings", "Settings", "setting"],
    "training.eval_only": ["score_model"],
    "training.run": ["Run"],
}

__all__ = [
    "PRESETS",
    "CausalLM",
    "CausalRows",
    "Loss",
    "MaskedLM",
    "MaskedRows",
    "Objective",
    "Progress",
    "RecipeSettings",
    "Run",
    "Scores",
    "Settings",
    "ToolkitError",
    "Update",
    "backward",
    "compare_runs",
    "create_accelerator",
    "default_max_length",
    "evaluate",
    "full_precision",
    "load_corpora",
    "load_model",
    "load_tokenizer",
    "main_first",
    "parse_settings",
    "resume",
    "run_command",
    "score_model",
    "setting",
    "tokenize",
    "train_bpe",
    "upcast_weights",
    "update",
    "windows",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"toolkit.{module}"), name)
    raise AttributeError(f"module 'toolkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
