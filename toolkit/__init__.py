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
    from toolkit.data.encoders.classification import ClassificationEncoder
    from toolkit.data.encoders.encoder import Encoded, Encoder
    from toolkit.data.encoders.preferences import PreferenceEncoder
    from toolkit.data.encoders.replies import ReplyEncoder
    from toolkit.data.encoders.seq2seq import Seq2SeqEncoder
    from toolkit.data.encoders.tagging import TaggingEncoder
    from toolkit.data.examples import load_examples
    from toolkit.data.mixture import mix
    from toolkit.data.packing import CausalRows, MaskedRows
    from toolkit.data.stream import Stream
    from toolkit.data.tokens import tokenize
    from toolkit.errors import ToolkitError
    from toolkit.evaluation import evaluate
    from toolkit.finetuning.generation import configure_seq2seq, stop_generation_at
    from toolkit.finetuning.pretrained import Pretrained
    from toolkit.finetuning.reference import with_reference
    from toolkit.finetuning.settings import (
        ClassifySettings,
        FinetuneSettings,
        PreferenceSettings,
        ReplySettings,
        Seq2SeqSettings,
        TagSettings,
    )
    from toolkit.gradients import backward, update
    from toolkit.loaders import windows
    from toolkit.loss import Loss, Scores
    from toolkit.models import default_max_length, load_model, load_tokenizer
    from toolkit.objectives.causal_lm import CausalLM
    from toolkit.objectives.classification import Classification
    from toolkit.objectives.masked_lm import MaskedLM
    from toolkit.objectives.objective import Objective
    from toolkit.objectives.preference import DPO
    from toolkit.objectives.replies import Replies
    from toolkit.objectives.seq2seq import Seq2Seq
    from toolkit.objectives.tagging import Tagging
    from toolkit.precision import full_precision, upcast_weights
    from toolkit.presets import PRESETS
    from toolkit.processes.functions import launch
    from toolkit.ranks import main_first
    from toolkit.reporting.saved_run import history
    from toolkit.resumption import Progress, resume
    from toolkit.settings import RecipeSettings, Settings, setting
    from toolkit.sharding.copies import build_once, gathered
    from toolkit.training.eval_only import score_model
    from toolkit.training.run import Run

_MODULES = {
    "accelerator": ["create_accelerator"],
    "command_line": ["parse_settings", "run_command"],
    "data.bpe": ["train_bpe"],
    "data.corpus": ["load_corpora"],
    "data.encoders.classification": ["ClassificationEncoder"],
    "data.encoders.encoder": ["Encoded", "Encoder"],
    "data.encoders.preferences": ["PreferenceEncoder"],
    "data.encoders.replies": ["ReplyEncoder"],
    "data.encoders.seq2seq": ["Seq2SeqEncoder"],
    "data.encoders.tagging": ["TaggingEncoder"],
    "data.examples": ["load_examples"],
    "data.mixture": ["mix"],
    "data.packing": ["CausalRows", "MaskedRows"],
    "data.stream": ["Stream"],
    "data.tokens": ["tokenize"],
    "errors": ["ToolkitError"],
    "evaluation": ["evaluate"],
    "finetuning.generation": ["configure_seq2seq", "stop_generation_at"],
    "finetuning.pretrained": ["Pretrained"],
    "finetuning.reference": ["with_reference"],
    "finetuning.settings": [
        "ClassifySettings",
        "FinetuneSettings",
        "PreferenceSettings",
        "ReplySettings",
        "Seq2SeqSettings",
        "TagSettings",
    ],
    "gradients": ["backward", "update"],
    "loaders": ["windows"],
    "loss": ["Loss", "Scores"],
    "models": ["default_max_length", "load_model", "load_tokenizer"],
    "objectives.causal_lm": ["CausalLM"],
    "objectives.classification": ["Classification"],
    "objectives.masked_lm": ["MaskedLM"],
    "objectives.objective": ["Objective"],
    "objectives.preference": ["DPO"],
    "objectives.replies": ["Replies"],
    "objectives.seq2seq": ["Seq2Seq"],
    "objectives.tagging": ["Tagging"],
    "precision": ["full_precision", "upcast_weights"],
    "presets": ["PRESETS"],
    "processes.functions": ["launch"],
    "ranks": ["main_first"],
    "reporting.saved_run": ["history"],
    "resumption": ["Progress", "resume"],
    "settings": ["RecipeSettings", "Settings", "setting"],
    "sharding.copies": ["build_once", "gathered"],
    "training.eval_only": ["score_model"],
    "training.run": ["Run"],
}

__all__ = [
    "DPO",
    "PRESETS",
    "CausalLM",
    "CausalRows",
    "Classification",
    "ClassificationEncoder",
    "ClassifySettings",
    "Encoded",
    "Encoder",
    "FinetuneSettings",
    "Loss",
    "MaskedLM",
    "MaskedRows",
    "Objective",
    "PreferenceEncoder",
    "PreferenceSettings",
    "Pretrained",
    "Progress",
    "RecipeSettings",
    "Replies",
    "ReplyEncoder",
    "ReplySettings",
    "Run",
    "Scores",
    "Seq2Seq",
    "Seq2SeqEncoder",
    "Seq2SeqSettings",
    "Settings",
    "Stream",
    "TagSettings",
    "Tagging",
    "TaggingEncoder",
    "ToolkitError",
    "backward",
    "build_once",
    "configure_seq2seq",
    "create_accelerator",
    "default_max_length",
    "evaluate",
    "full_precision",
    "gathered",
    "history",
    "launch",
    "load_corpora",
    "load_examples",
    "load_model",
    "load_tokenizer",
    "main_first",
    "mix",
    "parse_settings",
    "resume",
    "run_command",
    "score_model",
    "setting",
    "stop_generation_at",
    "tokenize",
    "train_bpe",
    "upcast_weights",
    "update",
    "windows",
    "with_reference",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"toolkit.{module}"), name)
    raise AttributeError(f"module 'toolkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
