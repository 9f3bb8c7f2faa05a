"""The head of a classifier or tagger: its labels, its layers, and the scale of a regression's output."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from statistics import fmean, pstdev
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.settings.tasks import Task

PROBLEM_TYPES: dict[Task, str] = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
    "binary": "multi_label_classification",  # transformers then uses the sigmoid and binary cross-entropy.
}
ACTIVATIONS = {"regression": "torch.nn.modules.linear.Identity", "binary": "torch.nn.modules.activation.Sigmoid"}
UNSCALED = 0.0, 1.0  # A scale is a mean and a standard deviation.


def known_labels(config: Any, *, trained: bool) -> list[str] | None:
    """Return the names of a head's outputs. A `trained` head whose outputs have no names is known by their ids."""
    names = [config.id2label[number] for number in range(config.num_labels)]
    if any(not name.startswith("LABEL_") for name in names):
        return names
    return [str(number) for number in range(len(names))] if trained or len(names) == 1 else None


def known_task(config: Any) -> Task | None:
    """Return the task that the head was trained for, if the config says."""
    task = next((task for task, problem in PROBLEM_TYPES.items() if problem == config.problem_type), None)
    return "binary" if task == "multi_label" and config.num_labels == 1 else task


def same_labels(known: Sequence[str] | None, labels: Sequence[str]) -> bool:
    """Return whether a head fits `labels`. A lone output may have any name, and one tag may have been renamed to O."""
    if known is None or len(known) != len(labels):
        return False
    renamed = {new for old, new in zip(known, labels, strict=True) if new != old}
    return len(labels) == 1 or renamed <= {"O"} - set(known)


def name_outputs(config: Any, labels: Sequence[str], task: Task | None, pad_token_id: int | None) -> None:
    """Record the labels and the task in the config, so that the export describes itself."""
    config.id2label = dict(enumerate(labels))
    config.label2id = {name: number for number, name in enumerate(labels)}
    for name in ("label_names", "label_descriptions"):  # timm would save these in place of `id2label`.
        vars(config).pop(name, None)
    config.problem_type = task and PROBLEM_TYPES[task]
    if pad_token_id is not None:
        config.get_text_config().pad_token_id = pad_token_id  # A decoder needs this to find a text's last token.


def padding_side(model: Any) -> str:
    """Return "left" for a head that reads the last position, as XLNet's does, and otherwise "right"."""
    return "left" if getattr(getattr(model, "config", None), "summary_type", None) == "last" else "right"


def head_layers(model: Any) -> dict[str, nn.Linear]:
    """Return the linear layers outside the model's body, of which the last gives the logits."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    body = set(getattr(model, "base_model", model).modules())
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    layers = [(name, layer) for name, layer in layers if "original_module" not in name]  # peft keeps an unused copy.
    return {name: layer for name, layer in layers if layer not in body} or dict(layers[-1:])  # timm's is inside.


def possibly_new_layers(model: Any) -> dict[str, nn.Linear]:
    """Return the head and any pooler, which a checkpoint of another task may have lacked."""
    poolers = {name: part for name, part in model.named_modules() if isinstance(part, nn.Linear) and "pooler" in name}
    return poolers | head_layers(model)


def scaled_layer(model: Any) -> Any:
    """Return a regression's output layer, which from now on runs in fp32 and applies its `target_scale`."""
    layer: Any = list(head_layers(model).values())[-1]
    if not hasattr(layer, "target_scale"):
        layer.target_scale = UNSCALED
        layer.register_forward_hook(_in_label_units)
    return layer


def _in_label_units(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    mean, std = layer.target_scale
    with torch.autocast(output.device.type, enabled=False):  # bf16 cannot tell the year 2020 from 2016.
        bias = None if layer.bias is None else layer.bias.float()
        return F.linear(inputs[0].float(), layer.weight.float(), bias) * std + mean


def standardize(
    model: Any, labels: list[float], sample: list[Any], predict: Callable[[Any, Any], float]
) -> tuple[float, float]:
    """Make the output layer's weights work in standard units of `labels`, and return their mean and deviation.

    A new head starts near the labels' mean. A trained head keeps its predictions, unless they are in other units.
    `predict(model, example)` returns the model's output for one example of `sample`.
    """
    layer = scaled_layer(model)
    if layer.target_scale != UNSCALED:
        return layer.target_scale
    before = [predict(model, example) for example in sample]
    mean, std = _scale_of(labels, layer)
    layer.target_scale = mean, std
    is_last = math.isclose((predict(model, sample[0]) - mean) / std, before[0], rel_tol=0.01, abs_tol=0.05)
    if not is_last or 0 < pstdev(labels) < std / 20:
        raise ToolkitError(
            "The labels' mean and scale cannot be folded into this model's head, which needs a linear last layer "
            "and, for labels far from 0, a bias. Scale the labels yourself, and give --no-standardize."
        )
    # Always predicting the mean gives an error of 1.
    error = math.dist(before, [example["label"] for example in sample]) / math.sqrt(len(sample)) / std
    saved_as = getattr(getattr(model, "config", None), "architectures", None) or []
    if error > 0.8 and not any(name.endswith("Classification") for name in saved_as):
        return layer.target_scale  # The head is new, so its output is close to 0 already.
    if error > 3:
        say(f"The model's head predicts about {fmean(before):.4g}, so it is rescaled to the labels' units.")
        mean, std = _scale_of(before, layer)
        std = max(std, 1.0)
    with torch.no_grad():
        layer.weight.div_(std)
        if layer.bias is not None:
            layer.bias.sub_(mean).div_(std)
    return layer.target_scale


def _scale_of(values: list[float], layer: nn.Linear) -> tuple[float, float]:
    """Return the mean and the deviation from it. A decoder's head has no bias to hold a mean, so its mean is 0."""
    mean = 0.0 if layer.bias is None else fmean(values)
    return mean, math.sqrt(fmean((value - mean) ** 2 for value in values)) or 1.0


@contextmanager
def as_exported(model: Any, task: Task) -> Iterator[None]:
    """Fold any scale into the head's weights, and tell sentence-transformers what to do with a lone output."""
    with ExitStack() as undo:
        for layer in (part for part in model.modules() if "target_scale" in vars(part)):
            mean, std = layer.target_scale
            undo.enter_context(patch.object(layer, "target_scale", UNSCALED))
            for weight, shift in zip(layer.parameters(), (0, mean), strict=False):  # There may be no bias.
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data * std + shift
        if task in ACTIVATIONS and hasattr(model, "config"):
            entries = {"sentence_transformers": {"activation_fn": ACTIVATIONS[task]}}
            undo.enter_context(patch.dict(vars(model.config), entries))
            vars(model.config).pop("sbert_ce_default_activation_function", None)
        yield
