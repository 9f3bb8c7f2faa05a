"""The cross-entropy of each row's targets, from the logits."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.base.errors import ToolkitError
from toolkit.base.tensors import on_host, to_device
from toolkit.data.padding import IGNORED


class Scored(NamedTuple):
    """Each row's summed loss, its targets and, if asked for, how many of them were the likeliest token."""

    output: Any  # the model's, whose logits a fused loss leaves empty
    sums: Tensor
    counts: Tensor
    correct: Tensor | None
    losses: Tensor  # of each target, [batch, length], with 0 where there is none


def score_logits(output: Any, targets: Tensor, *, accuracy: bool = False, temperature: float = 1.0) -> Scored:
    """`output` is or has the logits, with one row for each of `targets`, [batch, length]."""
    logits = getattr(output, "logits", output)
    correct = (logits.argmax(-1) == targets).sum(1) if accuracy else None
    losses = token_losses(logits if temperature == 1 else logits.float() / temperature, targets)
    return Scored(output, losses.sum(1), (targets != IGNORED).sum(1), correct, losses)


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Each target's cross-entropy, in fp32. Nothing is shifted here."""
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="none")
    return losses.view_as(targets)


def target_places(targets: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Where the flattened `targets` have one, and which it is. They are found on the host."""
    labels = on_host(targets).flatten()
    places = (labels != IGNORED).nonzero()[:, 0]
    wanted = labels[places]
    unknown = wanted[(wanted < 0) | (wanted >= vocabulary)]
    if len(unknown):
        raise ToolkitError(f"A label is {int(unknown[0])}, but the model has {vocabulary:,} tokens.")
    places, wanted = to_device(torch.stack([places, wanted]), targets.device)
    return places, wanted


def at_places(values: Tensor, places: Tensor, targets: Tensor) -> Tensor:
    """[batch, length] from a value for each of `places`, with zeros elsewhere."""
    return values.new_zeros(targets.numel()).index_copy(0, places, values).view(targets.shape)
