"""Training on Accelerate whose result depends on the settings, and not on the layout.

A name's module is imported when the name is first used, so `import toolkit` loads nothing heavy.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toolkit.accelerator import create_accelerator
    from toolkit.base.errors import ToolkitError
    from toolkit.checkpoint.saved_settings import complete_settings
    from toolkit.cli.flags import parse_settings, run_command
    from toolkit.cli.launch import launch
    from toolkit.data.bpe import train_bpe
    from toolkit.data.corpora import load_corpora
    from toolkit.data.encoder import Encoded, Encoder
    from toolkit.data.examples import load_examples
    from toolkit.data.mixture import mix
    from toolkit.data.packing import CausalRows, MaskedRows
    from toolkit.data.stream import Stream
    from toolkit.data.tokens import tokenize
    from toolkit.distributed.gathering import gathered
    from toolkit.distributed.ranks import main_first
    from toolkit.evaluation import evaluate
    from toolkit.gradients import backward, update
    from toolkit.loaders import windows
    from toolkit.loss import Loss, Scores
    from toolkit.models.loading import default_max_length, load_tokenizer
    from toolkit.models.preset_defaults import pretraining_defaults
    from toolkit.models.pretrained import Pretrained
    from toolkit.models.pretraining import load_model, tokenizer_for_model
    from toolkit.models.sharding import build_once
    from toolkit.precision import full_precision, upcast_weights
    from toolkit.reporting.saved_run import history
    from toolkit.resumption import Progress, resume
    from toolkit.run.eval_only import score_model
    from toolkit.run.objective import Objective
    from toolkit.run.predict import predict
    from toolkit.run.run import Run
    from toolkit.settings.fields import setting
    from toolkit.settings.finetuning import FinetuneSettings
    from toolkit.settings.presets import PRESETS, find_preset
    from toolkit.settings.recipe import RecipeSettings
    from toolkit.settings.run import Settings
    from toolkit.tasks.causal_lm.objective import CausalLM
    from toolkit.tasks.chat.generation import stop_generation_at
    from toolkit.tasks.classification.encoder import ClassificationEncoder
    from toolkit.tasks.classification.objective import Classification
    from toolkit.tasks.classification.settings import ClassifySettings
    from toolkit.tasks.distillation.objective import Distillation
    from toolkit.tasks.distillation.settings import DistillSettings
    from toolkit.tasks.embedding.embedder import Embedder
    from toolkit.tasks.embedding.encoder import EmbeddingEncoder
    from toolkit.tasks.embedding.objective import InBatchNegatives
    from toolkit.tasks.embedding.settings import EmbedSettings
    from toolkit.tasks.grpo.encoder import PromptEncoder
    from toolkit.tasks.grpo.objective import GRPO
    from toolkit.tasks.grpo.rollouts import Rollouts
    from toolkit.tasks.grpo.settings import GRPOSettings
    from toolkit.tasks.images.encoder import ImageEncoder
    from toolkit.tasks.images.objective import ImageClassification
    from toolkit.tasks.images.pretrained import PretrainedVision
    from toolkit.tasks.images.settings import ImageSettings
    from toolkit.tasks.masked_lm import MaskedLM
    from toolkit.tasks.preference.encoder import PreferenceEncoder
    from toolkit.tasks.preference.objective import DPO
    from toolkit.tasks.preference.reference import with_reference
    from toolkit.tasks.preference.settings import PreferenceSettings
    from toolkit.tasks.replies.encoder import ReplyEncoder
    from toolkit.tasks.replies.objective import Replies
    from toolkit.tasks.replies.settings import ReplySettings
    from toolkit.tasks.seq2seq.encoder import Seq2SeqEncoder
    from toolkit.tasks.seq2seq.generation import configure_seq2seq
    from toolkit.tasks.seq2seq.objective import Seq2Seq
    from toolkit.tasks.seq2seq.settings import Seq2SeqSettings
    from toolkit.tasks.tagging.encoder import TaggingEncoder
    from toolkit.tasks.tagging.objective import Tagging
    from toolkit.tasks.tagging.settings import TagSettings

_MODULES = {
    "accelerator": ["create_accelerator"],
    "base.errors": ["ToolkitError"],
    "checkpoint.saved_settings": ["complete_settings"],
    "cli.flags": ["parse_settings", "run_command"],
    "cli.launch": ["launch"],
    "data.bpe": ["train_bpe"],
    "data.corpora": ["load_corpora"],
    "data.encoder": ["Encoded", "Encoder"],
    "data.examples": ["load_examples"],
    "data.mixture": ["mix"],
    "data.packing": ["CausalRows", "MaskedRows"],
    "data.stream": ["Stream"],
    "data.tokens": ["tokenize"],
    "distributed.gathering": ["gathered"],
    "distributed.ranks": ["main_first"],
    "evaluation": ["evaluate"],
    "gradients": ["backward", "update"],
    "loaders": ["windows"],
    "loss": ["Loss", "Scores"],
    "models.loading": ["default_max_length", "load_tokenizer"],
    "models.pretraining": ["load_model", "tokenizer_for_model"],
    "models.preset_defaults": ["pretraining_defaults"],
    "models.pretrained": ["Pretrained"],
    "models.sharding": ["build_once"],
    "precision": ["full_precision", "upcast_weights"],
    "reporting.saved_run": ["history"],
    "resumption": ["Progress", "resume"],
    "run.eval_only": ["score_model"],
    "run.objective": ["Objective"],
    "run.predict": ["predict"],
    "run.run": ["Run"],
    "settings.fields": ["setting"],
    "settings.finetuning": ["FinetuneSettings"],
    "settings.presets": ["PRESETS", "find_preset"],
    "settings.recipe": ["RecipeSettings"],
    "settings.run": ["Settings"],
    "tasks.causal_lm.objective": ["CausalLM"],
    "tasks.chat.generation": ["stop_generation_at"],
    "tasks.classification.encoder": ["ClassificationEncoder"],
    "tasks.classification.objective": ["Classification"],
    "tasks.classification.settings": ["ClassifySettings"],
    "tasks.distillation.objective": ["Distillation"],
    "tasks.distillation.settings": ["DistillSettings"],
    "tasks.embedding.embedder": ["Embedder"],
    "tasks.embedding.encoder": ["EmbeddingEncoder"],
    "tasks.embedding.objective": ["InBatchNegatives"],
    "tasks.embedding.settings": ["EmbedSettings"],
    "tasks.grpo.encoder": ["PromptEncoder"],
    "tasks.grpo.objective": ["GRPO"],
    "tasks.grpo.rollouts": ["Rollouts"],
    "tasks.grpo.settings": ["GRPOSettings"],
    "tasks.images.encoder": ["ImageEncoder"],
    "tasks.images.objective": ["ImageClassification"],
    "tasks.images.pretrained": ["PretrainedVision"],
    "tasks.images.settings": ["ImageSettings"],
    "tasks.masked_lm": ["MaskedLM"],
    "tasks.preference.encoder": ["PreferenceEncoder"],
    "tasks.preference.objective": ["DPO"],
    "tasks.preference.reference": ["with_reference"],
    "tasks.preference.settings": ["PreferenceSettings"],
    "tasks.replies.encoder": ["ReplyEncoder"],
    "tasks.replies.objective": ["Replies"],
    "tasks.replies.settings": ["ReplySettings"],
    "tasks.seq2seq.encoder": ["Seq2SeqEncoder"],
    "tasks.seq2seq.generation": ["configure_seq2seq"],
    "tasks.seq2seq.objective": ["Seq2Seq"],
    "tasks.seq2seq.settings": ["Seq2SeqSettings"],
    "tasks.tagging.encoder": ["TaggingEncoder"],
    "tasks.tagging.objective": ["Tagging"],
    "tasks.tagging.settings": ["TagSettings"],
}

__all__ = [
    "DPO",
    "GRPO",
    "PRESETS",
    "CausalLM",
    "CausalRows",
    "Classification",
    "ClassificationEncoder",
    "ClassifySettings",
    "DistillSettings",
    "Distillation",
    "EmbedSettings",
    "Embedder",
    "EmbeddingEncoder",
    "Encoded",
    "Encoder",
    "FinetuneSettings",
    "GRPOSettings",
    "ImageClassification",
    "ImageEncoder",
    "ImageSettings",
    "InBatchNegatives",
    "Loss",
    "MaskedLM",
    "MaskedRows",
    "Objective",
    "PreferenceEncoder",
    "PreferenceSettings",
    "Pretrained",
    "PretrainedVision",
    "Progress",
    "PromptEncoder",
    "RecipeSettings",
    "Replies",
    "ReplyEncoder",
    "ReplySettings",
    "Rollouts",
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
    "complete_settings",
    "configure_seq2seq",
    "create_accelerator",
    "default_max_length",
    "evaluate",
    "find_preset",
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
    "predict",
    "pretraining_defaults",
    "resume",
    "run_command",
    "score_model",
    "setting",
    "stop_generation_at",
    "tokenize",
    "tokenizer_for_model",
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
