"""Merging an adapter into its base, and saving it alone.

An adapter may be inside peft's wrapper, or injected into the model. peft is slow to import, so only the functions that
need it import it.
"""

import copy
import os
import warnings
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from toolkit.base.errors import ToolkitError
from toolkit.base.private import HAS_ADAPTER
from toolkit.base.seeds import seeded
from toolkit.models.blocks import base_of, has_experts, layers_in_4_bits
from toolkit.settings.recipe import FinetuneSettings

CONFIG_FOLDER = "config"  # a config.json beside an adapter would make transformers look for whole weights there
PLAIN_INITS = (True, False, "gaussian")  # other values of peft's init_lora_weights may change the base
PREFIX = "base_model.model."  # peft puts this before each name in an adapter's file
RENAMED = "_toolkit_renamed"  # a model's attribute, which says that its saved weights had a prefix such as `module.`


def _adapted(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if hasattr(type(layer), "get_base_layer")]


def _adapted_and_tied(model: Any) -> list[nn.Module]:
    """Return the adapted layers that share their weight with another layer."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    owners = (layer.get_base_layer() for layer in _adapted(model))
    return [layer for layer in owners if uses[id(getattr(layer, "weight", None))] > 1]


def active_adapters(model: Any) -> list[str]:
    layers = _adapted(model)
    if layers:
        return layers[0].active_adapters
    return [] if base_of(model) is model else list(model.peft_config)


def _config_of(model: Any, name: str) -> Any:
    """Return a copy of an adapter's config that selects the same layers again.

    peft shortens a long list of layers to endings such as `down_proj`, which it later takes to mean the experts too.
    """
    config = copy.deepcopy(model.peft_config[name])
    if config.peft_type == "LORA" and has_experts(model):
        layers = {key: part for key, part in base_of(model).named_modules() if not hasattr(part, "parameter_name")}
        config.target_modules = {key for key, layer in layers.items() if name in getattr(layer, "lora_alpha", ())}
    return config


def can_merge(model: Any) -> bool:
    """Return whether a merge gives the model that was trained. Most quantisations would round the adapter away."""
    is_quantized = getattr(model, "is_quantized", False) and not layers_in_4_bits(model)
    return not is_quantized and (base_of(model) is model or hasattr(model, "merge_and_unload"))


def require_mergeable(model: Any) -> None:
    if not active_adapters(model):
        raise ToolkitError("--merge-adapter has no adapter to merge. Add --lora-rank.")
    if not can_merge(model):
        raise ToolkitError("peft cannot merge this adapter, or would round it away. Leave out --merge-adapter.")


def require_exportable(model: Any, settings: FinetuneSettings) -> None:
    """Refuse before training a model that could not be trained, or not be exported as the settings ask."""
    has_adapter = hasattr(model, "peft_config")
    if getattr(model, "is_quantized", False) and not has_adapter:
        raise ToolkitError("Quantised weights cannot be trained. Add --lora-rank.")
    if settings.merge_adapter:
        require_mergeable(model)
    if has_adapter and vars(base_of(model)).get(RENAMED) and (settings.adapter_only or not can_merge(model)):
        raise ToolkitError(
            "The base's saved weights have a prefix such as `module.`, so peft could not load an adapter on it. "
            "Leave out --adapter-only, or save the base without the prefix."
        )


def trained_base(model: Any, unfrozen: Collection[torch.Tensor] = ()) -> list[str]:
    """Return the names of the tensors outside the adapter that training may have changed."""
    base = base_of(model)
    trained = {*unfrozen, *(weight for weight in base.parameters() if weight.requires_grad)}
    for part in base.modules():
        if getattr(part, "track_running_stats", False):
            trained.update(part.buffers())
    tensors = base.state_dict(keep_vars=True)
    names = [name for name, tensor in tensors.items() if torch.is_tensor(tensor) and tensor in trained]
    return [name for name in names if model.peft_config.keys().isdisjoint(name.split("."))]


def reason_to_merge(model: Any, trained: list[str]) -> str | None:
    """Return why `from_pretrained` would not give the trained model from the adapter alone, or None if it would.

    That call takes the config, the generation config and all other weights from the base.
    """
    base = base_of(model)
    name, *others = active_adapters(model)
    config = model.peft_config[name]
    if getattr(config, "modules_to_save", None) or getattr(config, "trainable_token_indices", None) or trained:
        return "a head, token embeddings or other weights were trained beside the adapter"
    if others or _adapted_and_tied(model) or getattr(config, "init_lora_weights", True) not in PLAIN_INITS:
        return "the adapter is on tied embeddings, changed its base when it began, or is one of several"
    if type(base).__name__.endswith("ForCTC"):
        return "transformers cannot load a LoRA adapter on wav2vec2"  # its `load_adapter` is for another kind
    if not getattr(base, "name_or_path", ""):
        return None  # the script builds the base, and so it can load the adapter too
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig

    try:
        saved = type(base.config).from_pretrained(base.name_or_path, revision=config.revision)
    except (OSError, ValueError):
        return "the base cannot be found"
    try:
        generation = GenerationConfig.from_pretrained(base.name_or_path, revision=config.revision)
    except OSError:
        generation = GenerationConfig.from_model_config(saved)
    sizes = {getattr(own.get_text_config(), "vocab_size", None) for own in (saved, base.config)}
    text_only = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(saved), type(base)) if saved.sub_configs else type(base)
    differences = {
        "class for text generation": text_only is not type(base),  # its layers have other names
        "head": base.base_model is not base and type(base).__name__ not in (saved.architectures or ()),
        "weights' names": vars(base).get(RENAMED),
        "labels": saved.id2label != base.config.id2label,
        "vocabulary": len(sizes) > 1,
        "generation config": base.can_generate() and _entries(generation) != _entries(base.generation_config),
        # This is last, because it is the only reason that a host with too little memory may pass over.
        "quantisation": hasattr(saved, "quantization_config") != hasattr(base.config, "quantization_config"),
    }
    return next((f"the base differs in its {part}" for part, differs in differences.items() if differs), None)


def _entries(generation: Any) -> dict[str, Any]:
    """Return the entries of a generation config that change what is generated."""
    entries = generation.to_diff_dict() | dict.fromkeys(["transformers_version", "pad_token_id", "use_cache"])
    stops = generation.eos_token_id
    entries["eos_token_id"] = set(stops) if isinstance(stops, list) else {stops}
    return {name: value for name, value in entries.items() if not name.startswith("_")}


def merge_adapter(model: Any) -> Any:
    """Return a whole model that computes the same. An adapted layer that shared its weight gets its own copy."""
    for parent in list(model.modules()):  # peft would drop trained token rows that lie under an adapted layer
        for name, rows in parent.named_children():
            if "token_adapter" in dict(rows.named_children()):
                setattr(parent, name, rows.unload_and_optionally_merge_module(True, False, None))
    for layer in _adapted_and_tied(model):
        layer.weight = copy.deepcopy(layer.weight)
        if hasattr(model, "config"):
            model.config.tie_word_embeddings = False
    return model.merge_and_unload()


def merged_copy(model: Any, dtype: torch.dtype) -> Any:
    """Merge a copy on the CPU, since training may go on. The sum is taken in fp32, and rounded to `dtype` once."""
    require_mergeable(model)
    is_injected = base_of(model) is model
    if is_injected:
        model = _wrapped(_copy_in_fp32(model))
    if layers_in_4_bits(model):
        model = _dequantized_copy(model)
    elif not is_injected:
        model = _copy_in_fp32(model)
    merged = merge_adapter(model)
    vars(merged).pop(HAS_ADAPTER, None)
    return merged if dtype == torch.float32 else merged.to(dtype)


def _wrapped(model: Any) -> Any:
    """Put peft's wrapper around injected adapters, to merge them. It always adds a new adapter, which is deleted."""
    import peft

    active = active_adapters(model)
    spare = _config_of(model, active[0])
    spare.init_lora_weights = True  # some other initialisations change the base
    with seeded(0), warnings.catch_warnings(action="ignore"):
        wrapped: Any = peft.PeftModel(model, spare, "spare")
        wrapped.set_adapter(active[0])
        wrapped.base_model.set_adapter(active)
        wrapped.delete_adapter("spare")
    return wrapped


def _dequantized_copy(model: Any) -> Any:
    """Copy a peft model to the CPU, with its 4-bit weights turned into the fp32 values that they stand for."""
    import bitsandbytes
    import peft
    from transformers.initialization import no_init_weights

    base = model.get_base_model()
    config = copy.deepcopy(base.config)
    del config.quantization_config
    with seeded(0), no_init_weights(), torch.device("cpu"):
        plain = type(base)(config)
    plain.tie_weights()
    if base.can_generate():
        plain.generation_config = base.generation_config
    with seeded(0), warnings.catch_warnings(action="ignore"):
        plain = peft.get_peft_model(plain, _config_of(model, model.active_adapter), model.active_adapter)
    trained = model.state_dict()
    quantized = {f"{name}.weight": layer.weight for name, layer in layers_in_4_bits(model).items()}
    for name, target in plain.state_dict().items():
        value = trained[name]
        if name in quantized:
            value = bitsandbytes.functional.dequantize_4bit(value, quantized[name].quant_state)
            if not isinstance(plain.get_submodule(name.removesuffix(".weight")), nn.Linear):
                value = value.T  # GPT-2 stores its matrices transposed
        target.copy_(value)
    return plain


def _copy_in_fp32(model: Any) -> Any:
    replacements: dict[int, Any] = {}
    for weight in model.parameters():
        if type(weight) is nn.Parameter and weight.is_floating_point():
            values = weight.detach().to("cpu", torch.float32, copy=True)
            replacements[id(weight)] = nn.Parameter(values, weight.requires_grad)
    for layer in _adapted(model):
        if "kwargs" in vars(layer):  # in a tied layer they hold views, which cannot be copied
            replacements[id(layer.kwargs)] = {}
    return copy.deepcopy(model, replacements)


def export_adapter(model: Any, folder: Path, trained: list[str]) -> None:
    """Write the adapter in peft's format, with the `trained` tensors of the base, and the config, which has the labels.

    The active adapter goes in `folder`, and any other in a subfolder of its name.
    """
    import peft

    base = base_of(model)
    source = getattr(base, "name_or_path", "")
    for name in model.peft_config:
        config = _config_of(model, name)
        vars(config).update({key: sorted(value) for key, value in vars(config).items() if isinstance(value, set)})
        config.base_model_name_or_path = os.path.abspath(source) if os.path.isdir(source) else source or None
        config.inference_mode = True
        place = folder if name == active_adapters(model)[0] else folder / name
        kind = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        config.save_pretrained(place, auto_mapping_dict=None if config.task_type else kind)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting `save_embedding_layers`|Could not find a config file")
            embeddings: Any = False if type(base).__name__.endswith("ForCTC") else "auto"  # peft would seek in vain
            tensors = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=embeddings)
        if base is model:
            tensors = {PREFIX + key: value for key, value in tensors.items()}
        tensors |= {PREFIX + key: value for key, value in base.state_dict().items() if key in trained}
        save_tensors(tensors, place / "adapter_model.safetensors", {"format": "pt"})
    if hasattr(getattr(base, "config", None), "save_pretrained"):
        config = copy.deepcopy(base.config)
        config.architectures = [type(base).__name__]
        config.save_pretrained(folder / CONFIG_FOLDER)


def save_tensors(tensors: dict[str, Any], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Save copies, because safetensors refuses tied tensors, and strict loading wants both of their names."""
    copies = {name: item.to("cpu", copy=True).contiguous() for name, item in tensors.items() if torch.is_tensor(item)}
    safetensors.torch.save_file(copies, path, metadata)
