"""Training on Accelerate whose result depends on the settings, and not on the layout.

A name's module is imported when the name is first used, so `import toolkit` loads nothing heavy.
"""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toolkit.accelerator import create_accelerator as create_accelerator
    from toolkit.base.errors import ToolkitError as ToolkitError
    from toolkit.checkpoint.saved_settings import complete_settings as complete_settings
    from toolkit.cli.flags import check_command as check_command
    from toolkit.cli.flags import parse_settings as parse_settings
    from toolkit.cli.flags import run_command as run_command
    from toolkit.cli.job import Job as Job
    from toolkit.cli.launch import launch as launch
    from toolkit.data.examples import Encoded as Encoded
    from toolkit.data.examples import Encoder as Encoder
    from toolkit.data.media import open_file as open_file
    from toolkit.data.mixture import mix as mix
    from toolkit.data.packing import CausalRows as CausalRows
    from toolkit.data.packing import MaskedRows as MaskedRows
    from toolkit.data.pipeline import load_corpora as load_corpora
    from toolkit.data.pipeline import load_examples as load_examples
    from toolkit.data.stream import Stream as Stream
    from toolkit.data.tokens import tokenize as tokenize
    from toolkit.data.tokens import train_bpe as train_bpe
    from toolkit.distributed.ranks import main_first as main_first
    from toolkit.evaluation import evaluate as evaluate
    from toolkit.gradients import backward as backward
    from toolkit.gradients import update as update
    from toolkit.loaders import windows as windows
    from toolkit.loss import Loss as Loss
    from toolkit.loss import Scores as Scores
    from toolkit.models.fsdp import gathered as gathered
    from toolkit.models.fsdp import shard as shard
    from toolkit.models.loading import default_max_length as default_max_length
    from toolkit.models.loading import load_model as load_model
    from toolkit.models.loading import load_tokenizer as load_tokenizer
    from toolkit.models.loading import tokenizer_for_model as tokenizer_for_model
    from toolkit.models.placement import build_once as build_once
    from toolkit.models.presets import pretraining_defaults as pretraining_defaults
    from toolkit.models.pretrained import Pretrained as Pretrained
    from toolkit.precision import full_precision as full_precision
    from toolkit.precision import upcast_weights as upcast_weights
    from toolkit.reporting.report import history as history
    from toolkit.resumption import Progress as Progress
    from toolkit.resumption import resume as resume
    from toolkit.run.evaluate import score_model as score_model
    from toolkit.run.objective import Objective as Objective
    from toolkit.run.predict import predict as predict
    from toolkit.run.predict import predict_with as predict_with
    from toolkit.run.run import Run as Run
    from toolkit.settings.fields import setting as setting
    from toolkit.settings.recipe import PRESETS as PRESETS
    from toolkit.settings.recipe import FinetuneSettings as FinetuneSettings
    from toolkit.settings.recipe import RecipeSettings as RecipeSettings
    from toolkit.settings.recipe import find_preset as find_preset
    from toolkit.settings.run import Settings as Settings
    from toolkit.settings.tasks import ClassifySettings as ClassifySettings
    from toolkit.settings.tasks import DistillSettings as DistillSettings
    from toolkit.settings.tasks import EmbedSettings as EmbedSettings
    from toolkit.settings.tasks import GRPOSettings as GRPOSettings
    from toolkit.settings.tasks import ImageSettings as ImageSettings
    from toolkit.settings.tasks import PreferenceSettings as PreferenceSettings
    from toolkit.settings.tasks import ReplySettings as ReplySettings
    from toolkit.settings.tasks import RewardSettings as RewardSettings
    from toolkit.settings.tasks import Seq2SeqSettings as Seq2SeqSettings
    from toolkit.settings.tasks import TagSettings as TagSettings
    from toolkit.tasks.causal_lm import CausalLM as CausalLM
    from toolkit.tasks.classification import Classification as Classification
    from toolkit.tasks.classification import ClassificationEncoder as ClassificationEncoder
    from toolkit.tasks.distillation import Distillation as Distillation
    from toolkit.tasks.distillation import OnPolicyDistillation as OnPolicyDistillation
    from toolkit.tasks.distillation import OnPolicyEncoder as OnPolicyEncoder
    from toolkit.tasks.embedding import Embedder as Embedder
    from toolkit.tasks.embedding import EmbeddingEncoder as EmbeddingEncoder
    from toolkit.tasks.embedding import InBatchNegatives as InBatchNegatives
    from toolkit.tasks.generation import stop_generation_at as stop_generation_at
    from toolkit.tasks.grpo import GRPO as GRPO
    from toolkit.tasks.grpo import PromptEncoder as PromptEncoder
    from toolkit.tasks.grpo import Rollouts as Rollouts
    from toolkit.tasks.images import ImageClassification as ImageClassification
    from toolkit.tasks.images import ImageEncoder as ImageEncoder
    from toolkit.tasks.images import PretrainedVision as PretrainedVision
    from toolkit.tasks.images import read_image as read_image
    from toolkit.tasks.masked_lm import MaskedLM as MaskedLM
    from toolkit.tasks.preference import DPO as DPO
    from toolkit.tasks.preference import PreferenceEncoder as PreferenceEncoder
    from toolkit.tasks.preference import with_reference as with_reference
    from toolkit.tasks.replies import Replies as Replies
    from toolkit.tasks.replies import ReplyEncoder as ReplyEncoder
    from toolkit.tasks.reward import BradleyTerry as BradleyTerry
    from toolkit.tasks.reward import RewardEncoder as RewardEncoder
    from toolkit.tasks.scorer import Scorer as Scorer
    from toolkit.tasks.seq2seq import Seq2Seq as Seq2Seq
    from toolkit.tasks.seq2seq import Seq2SeqEncoder as Seq2SeqEncoder
    from toolkit.tasks.seq2seq import configure_seq2seq as configure_seq2seq
    from toolkit.tasks.tagging import Tagging as Tagging
    from toolkit.tasks.tagging import TaggingEncoder as TaggingEncoder

# The imports above are the one list of public names. Type checkers follow them, and this reads them.
_MODULES = {
    node.names[0].name: node.module
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom) and node.module and node.names[0].asname
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
