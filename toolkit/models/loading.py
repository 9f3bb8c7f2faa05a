"""What loading any model needs: its tokenizer, its limits, and transformers' errors in our words."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RevisionNotFoundError,
)
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from toolkit.base.console import in_notebook, is_main_process, note
from toolkit.base.errors import ToolkitError, similar_path
from toolkit.base.run_files import checkpoint_paths
from toolkit.settings.fields import flag
from toolkit.settings.presets import PRESETS, find_preset
from toolkit.settings.recipe import RecipeSettings

TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")
DEFAULT_LENGTH = 1024


def load_tokenizer(settings: RecipeSettings) -> Any | None:
    """Load `--tokenizer`, else that of the checkpoint branched from, else the model's. None if the model has none."""
    if settings.tokenizer:
        return require_tokenizer("--tokenizer", settings.tokenizer)
    if settings.from_checkpoint:
        # The branch's own copy comes first: the checkpoint that it began from may be gone by now.
        own = [] if settings.overwrite else list(checkpoint_paths(Path(settings.output_dir).expanduser()).values())
        saved = (own[-1] if own else Path(settings.from_checkpoint).expanduser()) / "tokenizer"
        if saved.is_dir():
            return require_tokenizer("--from-checkpoint", str(saved))
    return read_tokenizer(settings.model, settings.revision)


def read_tokenizer(model: str, revision: str | None) -> Any | None:
    """Load a model's own tokenizer. None for a preset, or for a folder without one."""
    path = Path(model).expanduser()
    if find_preset(model) or (path.exists() and not any(any(path.glob(name)) for name in TOKENIZER_FILES)):
        return None
    return require_tokenizer("--model", model, revision)


def require_tokenizer(option: str, name: str, revision: str | None = None) -> Any:
    with loading(option, name) as source:
        # For a few architectures, AutoTokenizer would put its own splitting rules in place of those that were saved.
        generic = get_tokenizer_config(source, revision=revision).get("tokenizer_class") == "TokenizersBackend"
        loader = transformers.PreTrainedTokenizerFast if generic else transformers.AutoTokenizer
        is_checkpoints = option == "--from-checkpoint" or (Path(source).parent / "manifest.json").exists()
        tokenizer = loader.from_pretrained(
            source, revision=revision, trust_remote_code=False if is_checkpoints else None
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers makes an empty one from a bare config
        raise ToolkitError(f"{name} holds no tokenizer. Name a folder or Hub id that does with --tokenizer.")
    return tokenizer


def extend_embeddings(model: Any, tokenizer: Any) -> None:
    added = vocabulary_size(tokenizer) - model.get_input_embeddings().weight.shape[0]
    if added > 0:
        note(f"the tokenizer has {added:,} more tokens than the model, whose embeddings were extended.")
        config = model.config
        stated = getattr(model.config, "tie_word_embeddings", False)
        config.tie_word_embeddings = stated and not has_own_head(model)  # or resizing would tie it, and lose it
        model.resize_token_embeddings(vocabulary_size(tokenizer))
        config.tie_word_embeddings = stated


def has_own_head(model: Any) -> bool:
    """Whether the output layer has other weights than the embeddings. Flan-T5's has, though its config says not."""
    head = model.get_output_embeddings()
    return head is not None and head.weight is not model.get_input_embeddings().weight


def default_max_length(model: Any, tokenizer: Any) -> int:
    """The longest row that the model and its tokenizer take, up to 1,024 tokens."""
    return min(DEFAULT_LENGTH, usable_positions(model) or DEFAULT_LENGTH, tokenizer.model_max_length)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Inside, transformers draws its progress bars only on the main process's terminal or notebook."""

    def hidden(factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return factory(*args, **kwargs | {"disable": True})

    if is_main_process() and (sys.stderr.isatty() or in_notebook()):
        yield
        return
    previous = transformers.logging.set_tqdm_hook(hidden)
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)


def require_positions(model: Any, settings: RecipeSettings, *names: str) -> None:
    """Refuse any of these settings that is longer than the model's longest input."""
    limit = usable_positions(model)
    for name in names:
        length = getattr(settings, name, None) or 0
        if limit and length > limit:
            raise ToolkitError(f"{flag(name)} {length} is more than the model's {limit} positions. Lower it.")


def usable_positions(model: Any) -> int | None:
    """The longest input that the model takes, if it has a limit."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is None or limit <= 0:
        return None
    # RoBERTa and its kin number their positions from the one after the padding id.
    tables = (module for name, module in model.named_modules() if name.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return limit if padding is None else limit - padding - 1


def started_at_zero(model: Any) -> Any:
    """Every block begins by adding nothing, and the head by predicting all tokens alike, so high rates are stable."""
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            torch.nn.init.zeros_(weight)
        elif weight.ndim == 2:
            torch.nn.init.normal_(weight, std=1.0 if "embed_tokens" in name else 0.5 / weight.shape[1] ** 0.5)
    return model


def vocabulary_size(tokenizer: Any) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def set_dropout(config: Any, rate: float | None) -> None:
    if rate is None:
        return
    entries = config.to_dict()
    names = [n for n in entries if ("dropout" in n or "pdrop" in n) and type(entries[n]) in (float, int)]
    names += [name for name in entries if not rate and "drop_path" in name and type(entries[name]) is float]
    if rate and not names:
        raise ToolkitError(f"{config.model_type} has no dropout to set. Leave out --dropout.")
    for name in names:
        setattr(config, name, rate)


@contextmanager
def loading(option: str, name: str) -> Iterator[str]:
    """Yields the name as transformers wants it, and turns its errors into ours."""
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
        if isinstance(error, OSError | HFValidationError) and not path.exists() and not _is_on_the_hub(error):
            presets = f", or one of the presets {', '.join(PRESETS)}" if option == "--model" else ""
            reason = f"there is no such folder, and the Hub gave no such model.{similar_path(name)}"
            reason += f" It must be a Hub id or a folder{presets}."
        raise ToolkitError(f"Could not load {option} {name}: {reason}") from error


def _is_on_the_hub(error: Exception) -> bool:
    """Then the Hub's own words say what is wrong: it is gated, or lacks the revision or a file."""
    return isinstance(error.__cause__, GatedRepoError | RevisionNotFoundError) or "does not appear to" in str(error)
