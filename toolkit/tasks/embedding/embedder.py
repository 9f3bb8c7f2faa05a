"""What turns an encoder into an embedder: pooling and prompts, kept in the files of sentence-transformers."""

import json
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toolkit.base import private
from toolkit.base.errors import ToolkitError
from toolkit.models.loading import DEFAULT_LENGTH, loading
from toolkit.run.export import EXTRA_FILES
from toolkit.tasks.embedding.settings import EmbedSettings

SWITCHES = {  # each pooling mode's key, in the form that every version of the library reads
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
MODULES = ["Transformer", "Pooling", "Normalize"]
ENCODER_NAMES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
# A model's files may have the settings that are followed here or change no vector, and others at these values only.
FOLLOWED = {
    *("max_seq_length", "do_lower_case", "unpad_inputs", "backend", "__version__"),
    *("embedding_dimension", "word_embedding_dimension", "pooling_mode", *SWITCHES.values(), "include_prompt"),
    *("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim"),
}
ENCODER = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
ENCODER_OUTPUT = {"modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}}
NORMALIZE = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}


@dataclass
class Embedder:
    """By default, the mean over a text's tokens. The results of several `pooling` modes are joined."""

    pooling: list[str] = field(default_factory=lambda: ["mean"])
    pools_prompt: bool = True
    normalizes: bool = False  # of the export alone, since training compares cosines
    lowercases: bool = False
    max_length: int | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None

    @staticmethod
    def load(settings: EmbedSettings, model: Any = None) -> "Embedder":
        """Read the settings of `settings.model`, or of where `model` was loaded from. Flags override them.

        A model is refused if it has a module or a setting that would give other vectors in `SentenceTransformer`.
        """
        if model is not None:
            settings = replace(settings, model=getattr(model, "name_or_path", ""))
        modules = _read(settings, "modules.json")
        if not modules:
            return Embedder(max_length=settings.max_length, prompts=_prompts(settings, {}))
        kinds = [re.sub(r"^sentence_transformers\..*\.", "", module["type"]) for module in modules]
        if kinds not in (MODULES, MODULES[:2]) or modules[0]["path"]:
            raise ToolkitError(
                f"--model {settings.model} has the modules {', '.join(kinds)}. Use a model with only a Transformer in "
                "its top folder, a Pooling and perhaps a Normalize."
            )
        encoders = (_read(settings, f"sentence_{name}_config.json", ENCODER | ENCODER_OUTPUT) for name in ENCODER_NAMES)
        encoder: dict[str, Any] = next(filter(None, encoders), {})
        pooling, *normalize = (_read(settings, f"{module['path']}/config.json", NORMALIZE) for module in modules[1:])
        about = _read(settings, "config_sentence_transformers.json", {"model_type": "SentenceTransformer"})
        similarity = about.get("similarity_fn_name") or "cosine"
        is_cosine = similarity == "cosine" or (similarity == "dot" and normalize and not about.get("truncate_dim"))
        if not (is_cosine or settings.cosine or settings.predict):
            raise ToolkitError(
                f"--model {settings.model} compares vectors by {similarity!r}, but training and scoring use the "
                "cosine. To change the model to the cosine, pass --cosine."
            )
        modes = pooling.get("pooling_mode") or [mode for mode, key in SWITCHES.items() if pooling.get(key)] or "mean"
        modes = [modes] if isinstance(modes, str) else modes
        if not SWITCHES.keys() >= set(modes):
            raise ToolkitError(f"--model {settings.model} pools by {modes}, which is not supported. Use another model.")
        return Embedder(
            pooling=modes,
            pools_prompt=pooling.get("include_prompt", True),
            normalizes=bool(normalize),
            lowercases=encoder.get("do_lower_case", False),
            max_length=settings.max_length or encoder.get("max_seq_length") or _long_limit(settings),
            prompts=_prompts(settings, about),
            default_prompt_name=about.get("default_prompt_name"),
            truncate_dim=about.get("truncate_dim"),
        )

    def prompt(self, role: str) -> str:
        """Return the text that comes before a "query" or a "document"."""
        return self.prompts.get(role) or ""

    def pool(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """Return [texts, width] from [texts, length, width]. `mask` is true on a stretch of each text's tokens."""
        return torch.cat([_pool(mode, hidden.float(), mask) for mode in self.pooling], dim=1)

    def describe_in_exports(self, model: Any, max_length: int) -> None:
        """Have the model's exports load in `SentenceTransformer`."""
        pooling: dict[str, Any] = {"word_embedding_dimension": model.config.get_text_config().hidden_size}
        pooling |= {key: mode in self.pooling for mode, key in SWITCHES.items()}
        if len(self.pooling) > 1:
            pooling["pooling_mode"] = self.pooling  # for their order
        paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if self.normalizes else {})
        vars(model)[EXTRA_FILES] = {
            "modules.json": [
                {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for number, (kind, path) in enumerate(paths.items())
            ],
            "1_Pooling/config.json": pooling | {"include_prompt": self.pools_prompt},
            "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": self.lowercases},
            "config_sentence_transformers.json": {
                "prompts": self.prompts,
                "default_prompt_name": self.default_prompt_name,
                "similarity_fn_name": "cosine",
                "truncate_dim": self.truncate_dim,
            },
        }


def _pool(mode: str, hidden: Tensor, mask: Tensor) -> Tensor:
    if mode == "max":
        return hidden.masked_fill(~mask[..., None], -torch.inf).amax(1)
    weights = mask.float()
    if mode == "cls":
        weights = weights * (mask.cumsum(1) == 1)
    elif mode == "lasttoken":
        weights = weights * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    elif mode == "weightedmean":
        weights = weights * torch.arange(1, mask.shape[1] + 1, device=mask.device)
    total = weights.sum(1, keepdim=True).clamp(min=1)
    summed = (hidden.where(mask[..., None], 0) * weights[..., None]).sum(1)
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _prompts(settings: EmbedSettings, about: dict[str, Any]) -> dict[str, str]:
    """Return the model's prompts with those of the flags. Versions of the library differ on a role that has none."""
    prompts = dict(about.get("prompts") or {})
    default = {about.get("default_prompt_name")} - {"query", "document"}
    for role, others in {"query": default, "document": default | {"passage", "corpus"}}.items():
        given = getattr(settings, f"{role}_prompt")
        other = next((text for name, text in prompts.items() if text and name in others), None)
        if given is not None:
            prompts[role] = given
        elif other and not prompts.get(role):
            raise ToolkitError(
                f"--model {settings.model} has no {role} prompt, but has the prompt {other!r}. "
                f"Pass --{role}-prompt {other!r} to use that, or --{role}-prompt '' for none."
            )
    return prompts


def _long_limit(settings: EmbedSettings) -> int | None:
    """Return the length that the library takes from the tokenizer and the model, if it is above our default."""
    tokens = _read(settings, "tokenizer_config.json").get("model_max_length") or math.inf
    length = min(tokens, _read(settings, "config.json").get("max_position_embeddings") or math.inf)
    return int(length) if DEFAULT_LENGTH < length < 2**31 else None


def _read(settings: EmbedSettings, name: str, fixed: dict[str, Any] | None = None) -> Any:
    """Return the content of a model's JSON file, or {}. With `fixed`, refuse any setting that is not understood."""
    if not settings.model:
        return {}
    with loading("--model", settings.model) as source:
        path = private.file_if_any(source, name, settings.revision)
        content = json.loads(Path(path).read_bytes()) if path else {}
    for key, value in content.items() if fixed else ():
        if key not in FOLLOWED and value not in (None, False, {}, (fixed or {}).get(key)):
            raise ToolkitError(
                f"--model {settings.model} sets {key} to {value} in {name}, which is not supported. Use another model."
            )
    return content
