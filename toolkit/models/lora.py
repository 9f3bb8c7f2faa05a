"""Choosing what trains: adding a LoRA adapter through peft, `--freeze`, and the frozen 4-bit base of QLoRA.

peft is slow to import, so only the functions that need it import it.
"""

import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError, first_line, require_extra
from toolkit.base.private import HAS_ADAPTER
from toolkit.distributed.launcher import usable_memory
from toolkit.models.blocks import base_of, has_own_head, layers_in_4_bits, output_layer
from toolkit.precision import DTYPES, precision_of
from toolkit.settings.recipe import FinetuneSettings

ALL_LINEAR = "all-linear"
LARGE_SHARE = 0.05  # The user is told of a part that is not adapted if it has this share of the weights.
WRAPPERS = re.compile(r"\.(base_layer|token_adapter|weight$)")  # what follows a layer's name in that of its weight


def adapt(
    model: Any,
    settings: FinetuneSettings,
    task: str | None,
    new_modules: Sequence[str],
    new_tokens: list[int],
    revision: str | None,
) -> Any:
    """Return the model with a new adapter. `new_modules` and the embeddings of `new_tokens` train in full."""
    import peft

    # peft saves a module named "classifier" whole by itself, and cannot load one whose parts are listed too.
    in_full = sorted({"classifier" if name.startswith("classifier.") else name for name in new_modules})
    rows = dict.fromkeys(_embeddings_without_adapter(model, settings), new_tokens) if new_tokens else {}
    config = peft.LoraConfig(
        task_type=task,
        r=settings.lora_rank or 0,
        lora_alpha=settings.lora_alpha or 2 * (settings.lora_rank or 0),  # type: ignore[arg-type]
        lora_dropout=settings.lora_dropout or 0.0,
        exclude_modules=list(new_modules) or None,
        modules_to_save=in_full or None,
        trainable_token_indices=rows or None,
    )
    if model.name_or_path and Path(model.name_or_path).is_dir():  # so that the adapter loads from any folder
        model.name_or_path = str(Path(model.name_or_path).resolve())
    try:
        _set_targets(config, model, settings)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # GPT-2's transposed layers, which peft handles
            adapted = peft.get_peft_model(model, config, revision=revision)
    except (ValueError, TypeError) as error:
        raise ToolkitError(f"LoRA does not fit this model: {first_line(error)[:300]} See --lora-targets.") from error
    _print_coverage(adapted)
    return adapted


def _set_targets(config: Any, model: Any, settings: FinetuneSettings) -> None:
    """Put the full names of the layers and weights that `--lora-targets` selects in peft's config."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    # Where experts and routers used to be linear layers, as in Qwen3-MoE, peft still selects them as such.
    targets = _targets(settings)
    config.target_modules = ALL_LINEAR if ALL_LINEAR in targets else set(targets)
    convert_peft_config_for_transformers(config, model, None)
    selected = _select(model, settings, config.target_parameters or ())
    config.target_modules = selected & dict(model.named_modules()).keys()
    config.target_parameters = sorted(selected - config.target_modules) or None
    if not _named(selected, "gate_up_proj"):  # peft doubles the rank and alpha of these fused matrices
        config.rank_pattern, config.alpha_pattern = {}, {}
    if config.target_parameters and config.lora_dropout:
        raise ToolkitError(
            f"peft has no dropout for experts and routers, such as {config.target_parameters[0]}. Leave out "
            "--lora-dropout, or exclude them, as in --lora-targets '!experts' '!gate'."
        )


def _targets(settings: FinetuneSettings) -> list[str]:
    return [target for target in settings.lora_targets if not target.startswith("!")] or [ALL_LINEAR]


def _exclusions(settings: FinetuneSettings) -> list[str]:
    return [target[1:] for target in settings.lora_targets if target.startswith("!")]


def _select(model: Any, settings: FinetuneSettings, implied: Iterable[str] = ()) -> set[str]:
    """Return the names of the layers and weights that `--lora-targets` selects. `implied` names further weights."""
    from transformers.pytorch_utils import Conv1D

    layers = dict(model.named_modules())
    weights = dict(model.named_parameters(remove_duplicate=False))
    head = output_layer(model)
    linear = {name for name, layer in layers.items() if isinstance(layer, nn.Linear | Conv1D) and layer is not head}
    experts = _experts(model)
    scope = "" if settings.adapts_towers else _language_model(model)
    selected = _named(weights, *implied)
    for target in _targets(settings):
        if target == ALL_LINEAR:
            selected |= {name for name in linear if name.startswith(scope)}
            continue
        inside = _named([*linear, *experts], f"{target}.*")
        whole = {name for name in _named(layers, target) if not _named(inside, f"{name}.*")}
        found = inside | whole or _named(experts, target)
        if not found:
            kinds = ", ".join(sorted({name.rpartition(".")[2] for name in linear} | set(map(_kind, experts))))
            raise ToolkitError(f"--lora-targets: the model has no layer {target!r}. It has {kinds}.")
        selected |= found
    for pattern in _exclusions(settings):
        if not _containing(weights, pattern):
            raise ToolkitError(f"--lora-targets '!{pattern}' matches no weight. One is named {next(iter(weights))}.")
        selected -= _containing(selected, pattern)
    if not selected:
        raise ToolkitError("--lora-targets leaves nothing to adapt. Name more layers, or exclude fewer.")
    return selected


def _named(names: Iterable[str], *patterns: str) -> set[str]:
    """Return the dotted names whose last parts match one of the patterns, which may have shell wildcards."""
    return {name for name in names for pattern in patterns if fnmatchcase(f".{name}", f"*.{pattern}")}


def _containing(names: Iterable[str], pattern: str) -> set[str]:
    """Return the dotted names of which the pattern matches whole parts: `layer.1` does not match `layer.10`."""
    return _named(names, pattern.strip("."), f"{pattern.strip('.')}.*")


def _experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the experts' weights by name. Each stacks one matrix of every expert, and is not in a linear layer."""
    return {name: weight for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name}


def _language_model(model: Any) -> str:
    """Return the prefix of the names in a multimodal model's language model, or "" for any other model."""
    is_multimodal = hasattr(model.config, "text_config") and not model.config.is_encoder_decoder
    part = model.get_decoder() if is_multimodal else None
    return next((f"{name}." for name, layer in model.named_modules() if name and layer is part), "")


def _kind(name: str, scope: str = "") -> str:
    """Return the part that a layer belongs to: the experts, a tower outside `scope`, or a block's `mlp`, say."""
    if "experts" in name.split("."):
        return "experts"
    if not name.startswith(scope):
        return name.removeprefix("model.").partition(".")[0]
    in_block = re.match(r".*\.\d+\.(\w+)", name)
    return in_block[1] if in_block else name.rpartition(".")[2]


def _adapted_names(model: Any) -> set[str]:
    """Return the names that the adapted layers and experts' weights had before peft wrapped them."""
    names = set()
    for name, layer in base_of(model).named_modules():
        if hasattr(layer, "lora_A"):
            names.add(WRAPPERS.sub("", f"{name}.{getattr(layer, 'parameter_name', 'weight')}"))
    return names


def _print_coverage(model: Any) -> None:
    """Print the share of the base's weights that is adapted in each part, and the large parts that are not."""
    base = base_of(model)
    everything = dict(base.named_parameters(remove_duplicate=False))
    own = {name: weight for name, weight in everything.items() if model.peft_config.keys().isdisjoint(name.split("."))}
    weights = {WRAPPERS.sub("", name): weight for name, weight in own.items()}
    adapted = _adapted_names(model)
    if not adapted or adapted - weights.keys():  # It is not LoRA, or its base is packed in a form that has no count.
        return
    names = {weight: name for name, weight in reversed(weights.items())}
    names |= {weights[name]: name for name in sorted(adapted)}  # a tied weight counts once
    sizes = {name: math.prod((getattr(weight, "quant_state", None) or weight).shape) for weight, name in names.items()}
    total = sum(sizes.values())
    scope = _language_model(base)
    covered = Counter[str]()
    left_out = Counter[str]()
    layers = defaultdict[str, set[str]](set)
    for name, size in sizes.items():
        if name in adapted:
            covered[_kind(name, scope)] += size
            layers[_kind(name, scope)].add(name.rpartition(".")[2])
        # peft trains a whole copy of an original_module, and LoRA is not expected to adapt the vocabulary's tables.
        elif not re.search(r"original_module|embed|lm_head|\bwte\b", name):
            left_out[_kind(name, scope)] += size
    say(f"LoRA    adapts layers with {covered.total() / total:.2%} of the model's {total:,} weights")
    for kind, size in covered.most_common():
        say(f"{size / total:14.2%} in {kind}: {', '.join(sorted(layers[kind]))}")
    large = {kind: size / total for kind, size in left_out.most_common() if size / total >= LARGE_SHARE}
    if large:
        say(f"        Not adapted: {', '.join(f'{kind} ({share:.2%})' for kind, share in large.items())}")
        say(f"        To adapt a part, name it, as in --lora-targets {ALL_LINEAR} {next(iter(large))}")


def _embeddings_without_adapter(model: Any, settings: FinetuneSettings) -> dict[str, Any]:
    """Return the embeddings and any untied head by name, unless `--lora-targets` reaches their weight.

    peft can train single rows only of these layers. It follows a tie between the embeddings and the head by itself.
    """
    tables = [model.get_input_embeddings()]
    if has_own_head(model):
        tables.append(model.get_output_embeddings())
    selected = _select(model, settings)
    adapted = {getattr(layer, "weight", None) for name, layer in model.named_modules() if name in selected}
    return {name: layer for name, layer in model.named_modules() if layer in tables and layer.weight not in adapted}


def untrained_stops(model: Any, settings: FinetuneSettings, stop_ids: Sequence[int]) -> set[int]:
    """Return the `stop_ids` that the model's configs do not stop at, or whose row in the head is nearly zero."""
    if not stop_ids:
        return set()
    head = model.get_output_embeddings().weight
    if not any(table.weight is head for table in _embeddings_without_adapter(model, settings).values()):
        return set()  # the adapter is on the head's weight, so it trains every row
    known: list[int | None] = []
    for config in (model.config.get_text_config(), getattr(model, "generation_config", None)):
        own = getattr(config, "eos_token_id", None)
        known += own if isinstance(own, list) else [own]
    rows = head.detach()
    typical = rows[:: len(rows) // 1024 + 1].float().norm(dim=1).median()
    return {token for token in stop_ids if token not in known or rows[token].float().norm() < typical / 10}


def check_existing(model: Any, settings: FinetuneSettings) -> None:
    """Refuse an adapter that cannot be trained as it is, or settings that describe another adapter."""
    config = next(iter(model.peft_config.values()))
    was_wrapped = config.base_model_name_or_path and not getattr(model, HAS_ADAPTER, False)
    if was_wrapped and base_of(model) is model:
        raise ToolkitError(
            "The model holds an adapter's layers from earlier, without peft's wrapper. Load it anew; the run resumes."
        )
    if config.is_prompt_learning:
        raise ToolkitError("Prompt and prefix tuning move the tokens' positions, which is not supported. Use LoRA.")
    wanted = {"r": settings.lora_rank, "lora_alpha": settings.lora_alpha, "lora_dropout": settings.lora_dropout}
    differs = any(value not in (None, getattr(config, name, None)) for name, value in wanted.items())
    adapted = _adapted_names(model)
    differs |= not all(_containing(adapted, target) for target in _targets(settings) if target != ALL_LINEAR)
    differs |= any(_containing(adapted, pattern) for pattern in _exclusions(settings))
    if differs:
        raise ToolkitError("The model has an adapter already. Give the --lora flags the values in its config.")
    if not settings.eval_only:
        _print_coverage(model)


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """Freeze the weights that match the patterns."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matched = {weights[name] for name in _containing(weights, pattern)}
        if not matched:
            raise ToolkitError(f"--freeze {pattern} matches no weight. The first one is {next(iter(weights))}.")
        for weight in matched:
            weight.requires_grad_(False)
        say(f"Frozen  {pattern}: {sum(weight.numel() for weight in matched):,} weights")


# QLoRA


def nf4_options(accelerator: Accelerator) -> dict[str, Any]:
    """Return the options that make `from_pretrained` store each linear layer but the head in 4 bits.

    NF4 (Dettmers et al., 2023) rounds only the weights. int8 also scales by the batch's activations, so its results
    would depend on the micro-batch size.
    """
    import transformers

    require_extra("bitsandbytes", "bitsandbytes", "--quantize")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=DTYPES[precision_of(accelerator)],
    )
    return {"quantization_config": config, "device_map": {"": accelerator.device}}


def require_room_for_experts(outline: nn.Module, dtype: torch.dtype, accelerator: Accelerator) -> None:
    """Refuse to quantise a mixture of experts whose experts would not fit. bitsandbytes leaves them as they are."""
    size = sum(weight.numel() for weight in _experts(outline).values()) * dtype.itemsize
    capacity = usable_memory(accelerator.device, accelerator.num_processes)
    if size > capacity:
        raise ToolkitError(
            f"--quantize cannot shrink this model's experts. They alone take {size / 2**30:,.1f} GiB, and the device "
            f"has {capacity / 2**30:,.1f} GiB. Use a dense model, or --shard over several devices without --quantize."
        )


def keep_trainable_layout(model: nn.Module) -> None:
    """Keep bitsandbytes from repacking the weights in eval mode, for a CPU kernel that has no backward pass."""
    for layer in layers_in_4_bits(model).values():
        layer.support_avx512bf16_for_cpu = False


def release_weight_files(model: nn.Module) -> None:
    """Copy the CPU weights that were not quantised. They map their files, which would otherwise stay in memory."""
    for weight in model.parameters():
        if weight.is_cpu and weight.is_floating_point():
            weight.data = weight.data.clone()
