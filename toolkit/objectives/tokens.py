"""What objectives over tokens share."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100


def pad(rows: Iterable[Any], value: int) -> Tensor:
    """[batch, longest], padded on the right, in memory of its own."""
    tensors = [row.long() if isinstance(row, Tensor) else torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value)


def token_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's summed cross-entropy, in fp32, and its number of targets. Nothing is shifted here."""
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="none")
    return losses.view_as(targets).sum(1), (targets != IGNORED).sum(1)


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
