"""Which weights train: LoRA through peft, which is imported only where there is an adapter, and `--freeze`."""

import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import nn

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.private import HAS_ADAPTER
from toolkit.models.loading import has_own_head, vocabulary_size
from toolkit.settings.finetuning import FinetuneSettings


def adapt(
    model: Any,
    settings: FinetuneSettings,
    task: str | None,
    new_modules: Sequence[str],
    new_tokens: list[int],
    revision: str | None,
) -> Any:
    """The model with an adapter, beside which `new_modules` and the embeddings of `new_tokens` train in full."""
    import peft

    targets = [] if settings.lora_targets == ["all-linear"] else settings.lora_targets
    # peft saves a module named "classifier" whole by itself, and cannot load one whose parts are listed too.
    in_full = sorted({"classifier" if name.startswith("classifier.") else name for name in new_modules})
    rows = dict.fromkeys(tables_without_adapter(model, settings), new_tokens) if new_tokens else {}
    config = peft.LoraConfig(
        task_type=task,
        r=settings.lora_rank or 0,
        lora_alpha=settings.lora_alpha or 2 * (settings.lora_rank or 0),  # type: ignore[arg-type]
        lora_dropout=settings.lora_dropout or 0.0,
        target_modules=targets or "all-linear",
        exclude_modules=list(new_modules) or None,
        modules_to_save=in_full or None,
        trainable_token_indices=rows or None,
    )
    layers = [f".{name}" for name, _ in model.named_modules()]
    for target in targets:
        if not any(name.endswith(f".{target}") for name in layers):
            kinds = {name.rpartition(".")[2] for name, layer in model.named_modules() if _is_linear(layer)}
            raise ToolkitError(f"--lora-targets: the model has no layer {target!r}. It has {', '.join(sorted(kinds))}.")
    if model.name_or_path and Path(model.name_or_path).is_dir():  # so that the adapter loads from any folder
        model.name_or_path = str(Path(model.name_or_path).resolve())
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # GPT-2's transposed layers, which peft handles
            return peft.get_peft_model(model, config, revision=revision)
    except (ValueError, TypeError) as error:
        raise ToolkitError(f"LoRA does not fit this model: {first_line(error)[:300]} See --lora-targets.") from error


def tables_without_adapter(model: Any, settings: FinetuneSettings) -> dict[str, Any]:
    """Return the embeddings and any untied head, by name, less those whose weight `--lora-targets` reaches.

    peft can train single rows only of these. It follows a tie between the embeddings and the head by itself.
    """
    tables = [model.get_input_embeddings(), *([model.get_output_embeddings()] if has_own_head(model) else [])]
    targets = tuple(f".{target}" for target in settings.lora_targets)
    adapted = {getattr(layer, "weight", None) for name, layer in model.named_modules() if f".{name}".endswith(targets)}
    return {name: layer for name, layer in model.named_modules() if layer in tables and layer.weight not in adapted}


def untrained_stops(model: Any, stop_ids: Sequence[int]) -> list[int]:
    """Those that the model's configs do not stop at, or whose row in the head is next to zero."""
    if not stop_ids:
        return []
    known: list[int | None] = []
    for config in (model.config.get_text_config(), getattr(model, "generation_config", None)):
        own = getattr(config, "eos_token_id", None)
        known += own if isinstance(own, list) else [own]
    rows = model.get_output_embeddings().weight.detach()
    typical = rows[:: len(rows) // 1024 + 1].float().norm(dim=1).median()
    return [token for token in stop_ids if token not in known or rows[token].float().norm() < typical / 10]


def _is_linear(layer: Any) -> bool:
    return "Linear" in type(layer).__name__ or type(layer).__name__ == "Conv1D"


def check_existing(model: Any, settings: FinetuneSettings, tokenizer: Any) -> None:
    """An adapter that is already there is kept as it is, so settings that describe another cannot be honoured."""
    config = next(iter(model.peft_config.values()))
    was_wrapped = config.base_model_name_or_path and not getattr(model, HAS_ADAPTER, False)  # as opposed to injected
    if was_wrapped and not hasattr(model, "get_base_model"):
        raise ToolkitError(
            "The model holds an adapter's layers from earlier, without peft's wrapper. Load it anew; the run resumes."
        )
    if config.is_prompt_learning:
        raise ToolkitError("Prompt and prefix tuning move the tokens' positions, which is not supported. Use LoRA.")
    for name, own in (("rank", "r"), ("alpha", "lora_alpha"), ("dropout", "lora_dropout")):
        value = getattr(config, own, None)
        if getattr(settings, f"lora_{name}") not in (None, value):
            raise ToolkitError(f"The model has an adapter already, with --lora-{name} {value}. Keep to that.")
    if hasattr(tokenizer, "get_vocab") and vocabulary_size(tokenizer) > model.config.get_text_config().vocab_size:
        raise ToolkitError("The tokenizer has more tokens than the model. Resize its embeddings before adapting it.")
    adapted = [f".{name}" for name, layer in model.named_modules() if hasattr(layer, "base_layer")]
    for target in set(settings.lora_targets) - {"all-linear"}:
        if not any(name.endswith(f".{target}") for name in adapted):
            raise ToolkitError(
                f"The model has an adapter already, which leaves out {target}. Leave out --lora-targets."
            )


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """A pattern has shell wildcards, and matches whole parts of a weight's dotted name: `layer.1` is not `layer.10`."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matched = {weight for name, weight in weights.items() if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")}
        if not matched:
            names = list(weights)
            shown = ", ".join(dict.fromkeys([names[0], names[len(names) // 2], names[-1]]))
            raise ToolkitError(f"--freeze {pattern} matches no weight. Their names are such as {shown}.")
        for weight in matched:
            weight.requires_grad_(False)
        say(f"Frozen  {pattern}: {sum(weight.numel() for weight in matched):,} weights")
