"""A loss is a sum and a count for each example. It is divided once, after everything has been added up."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor

from toolkit.base.errors import ToolkitError
from toolkit.base.tensors import leaves, to_device
from toolkit.window import BatchInfo

WHAT_TO_RETURN = (
    "Return one loss per example, shape [batch], for example with reduction='none'; or, where examples have "
    "different numbers of targets, toolkit.Loss(sums, counts), both of shape [batch]; or a batch's mean and what it "
    "is the mean over, as toolkit.Loss.from_mean(loss, count)."
)
RESERVED_NAMES = ("loss", "count", "examples", "penalty", "step", "learning_rate", "grad_norm", "skipped")


class Loss(NamedTuple):
    """What a loss function returns for one batch. Tensors have shape [batch] unless noted.

    sums: each example's loss, summed over its targets.
    counts: each example's number of targets, or its weight. By default 1.
    terms: other things to report, by name. A tensor is divided by `counts`, a (sums, counts) pair by its own.
    predictions: one item per example (a tensor's rows, ragged tensors, strings), or a dict of such sequences.
    penalty: a scalar that is not a sum over examples, such as an MoE balancing loss. It is trained on with the
        weight of its batch's count, reported as the term "penalty", and left out of the reported loss.
    """

    sums: Tensor
    counts: Tensor | None = None
    terms: Mapping[str, Tensor | tuple[Tensor, Tensor]] | None = None
    predictions: Any = None
    penalty: Tensor | None = None

    @staticmethod
    def from_mean(mean: Tensor, count: Tensor | float, *, predictions: Any = None) -> "Loss":
        """Convert a model's own loss, which is a mean over the batch's `count` examples or targets."""
        count = torch.as_tensor(count)
        if not isinstance(mean, Tensor) or mean.ndim or count.ndim:
            raise ToolkitError(f"from_mean takes two scalars, not {_describe(mean)} and {_describe(count)}.")
        if count.is_cpu:
            count = to_device(count, mean.device)
        mean = mean.to(torch.promote_types(mean.dtype, torch.float32))
        total = (mean * count).where(count > 0, 0)  # A mean over nothing is NaN.
        return _BatchLoss(total, count, predictions=predictions)


class _BatchLoss(Loss):
    """A loss whose sum and count are scalars that cover a whole batch."""


LossFunction = Callable[[Any, Any], Loss | Tensor | tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Scores:
    """What `backward` and `evaluate` return. It covers all processes' examples, and is the same on each process.

    loss: the sum of the losses divided by `count`. It is NaN if `count` is 0.
    count: the number of targets, which is the sum of `Loss.counts`.
    examples: the number of examples.
    terms: the mean of each of `Loss.terms`, by name.
    predictions: after `evaluate`, all of `Loss.predictions` in the order of the data.
    """

    loss: float
    count: float
    examples: int
    terms: dict[str, float] = field(default_factory=dict)
    predictions: Any = field(default=None, repr=False)

    def __float__(self) -> float:
        return self.loss


class Totals:
    """Each batch's [sum, count], by name. The values stay on the device, so the host does not wait to add a batch."""

    def __init__(self) -> None:
        self.pairs: dict[str, list[Tensor]] = {}

    @property
    def count(self) -> Tensor:
        return torch.stack(self.pairs["loss"])[:, 1].sum()

    def add(self, loss: Loss, rows: int | None) -> Tensor:
        """Add the first `rows` examples, or all if None. Return their differentiable sum, including any penalty."""
        assert loss.counts is not None
        sums = loss.sums[:rows]
        counts = loss.counts[:rows]
        ones = torch.ones_like(counts)
        pairs = {"loss": (sums, counts), "examples": (ones, ones)}
        for name, term in (loss.terms or {}).items():
            pairs[name] = (term[0][:rows], term[1][:rows]) if isinstance(term, tuple) else (term[:rows], counts)
        trained = sums.sum()
        if loss.penalty is not None:
            pairs["penalty"] = (loss.penalty * counts, counts)
            trained = trained + loss.penalty * counts.sum()
        dtype = torch.float32 if sums.device.type == "mps" else torch.float64
        for name, pair in pairs.items():
            self.merge({name: [torch.stack([part.detach().sum(dtype=dtype) for part in pair])]})
        return trained

    def merge(self, pairs: Mapping[str, Iterable[Tensor]]) -> None:
        for name, batches in pairs.items():
            self.pairs.setdefault(name, []).extend(batches)

    def reduce(self, accelerator: Accelerator, *, ordered: bool = False) -> None:
        """Include the totals of all processes. If `ordered`, each batch's values are kept apart."""
        names = sorted(self.pairs)
        if ordered:
            by_batch = torch.stack([torch.stack(self.pairs[name]) for name in names], dim=1)
            combined = accelerator.gather(by_batch)
        else:
            combined = accelerator.reduce(torch.stack([torch.stack(self.pairs[name]).sum(0) for name in names]))[None]
        self.pairs = {name: list(combined[:, place]) for place, name in enumerate(names)}

    def on_cpu(self) -> dict[str, Tensor]:
        """Return a tensor of shape [batches, 2] for each name. The host waits for the device once."""
        joined = torch.stack([pair for batches in self.pairs.values() for pair in batches]).cpu()
        return dict(zip(self.pairs, joined.split([*map(len, self.pairs.values())]), strict=True))

    def scores(self, predictions: Any = None) -> Scores:
        # The values are sorted, so that the sum does not depend on which process had which batch.
        pairs = {name: [sum(sorted(part)) for part in batches.T.tolist()] for name, batches in self.on_cpu().items()}
        examples = round(pairs.pop("examples")[0])
        means = {name: total / count if count else math.nan for name, (total, count) in pairs.items()}
        return Scores(means.pop("loss"), pairs["loss"][1], examples, means, predictions)


def as_loss(returned: Any, batch: Any, info: BatchInfo) -> Loss:
    """Check what a loss function returned for `batch`, and convert it to one value per example, in at least fp32."""
    if isinstance(returned, _BatchLoss):
        return _checked(_in_first_row(returned, batch, info))
    if isinstance(returned, Tensor):
        if returned.ndim == 1 and info.rows not in (None, len(returned)):
            raise ToolkitError(
                f"The loss function returned {len(returned)} values for {info.rows} examples. {WHAT_TO_RETURN}"
            )
        returned = Loss(returned)
    elif type(returned) is tuple and len(returned) == 2:
        returned = Loss(*returned)
    if not isinstance(returned, Loss):
        raise ToolkitError(f"The loss function returned a {type(returned).__name__}. {WHAT_TO_RETURN}")
    return _with_source_terms(_checked(returned), info.sources or {})


def _in_first_row(loss: _BatchLoss, batch: Any, info: BatchInfo) -> Loss:
    """Put a whole batch's sum and count in the first row. The other rows hold zeros, and count as examples."""
    assert loss.counts is not None
    rows = info.rows or next((len(leaf) for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim), 1)
    if 0 < (info.real_rows or 0) < rows:
        raise ToolkitError(
            "The prepared loader has filled its last batch with repeated rows, which a mean cannot leave out. Take the "
            "batches from toolkit.windows or progress.windows."
        )
    sums = F.pad(loss.sums[None], (0, rows - 1))
    counts = F.pad(loss.counts[None], (0, rows - 1))
    return Loss(sums, counts, loss.terms, loss.predictions, loss.penalty)


def _checked(loss: Loss) -> Loss:
    sums = loss.sums
    if not isinstance(sums, Tensor) or sums.ndim != 1:
        raise ToolkitError(f"The loss function returned {_describe(sums)}. {WHAT_TO_RETURN}")

    def vector(name: str, value: Any) -> Tensor:
        if not isinstance(value, Tensor) or value.shape != sums.shape:
            raise ToolkitError(f"The loss's {name} is {_describe(value)}. Give one value per example: [{len(sums)}].")
        return value.to(sums.device, torch.promote_types(value.dtype, torch.float32))

    terms: dict[str, Tensor | tuple[Tensor, Tensor]] = {}
    for name, term in (loss.terms or {}).items():
        if name in RESERVED_NAMES:
            raise ToolkitError(f"A term cannot be named {name!r}, which the toolkit reports itself. Rename it.")
        label = f"term {name!r}"
        if isinstance(term, tuple):
            terms[name] = vector(label, term[0]), vector(label, term[1])
        else:
            terms[name] = vector(label, term)
    if loss.penalty is not None and (not isinstance(loss.penalty, Tensor) or loss.penalty.ndim):
        raise ToolkitError(f"The loss's penalty is {_describe(loss.penalty)}. Give a scalar tensor.")
    counts = torch.ones_like(sums) if loss.counts is None else loss.counts
    return loss._replace(sums=vector("sums", sums), counts=vector("counts", counts), terms=terms)


def _with_source_terms(loss: Loss, sources: Mapping[str, Sequence[bool]]) -> Loss:
    """Add a term `loss_<name>` over the rows of each source of a mixture."""
    terms = dict(loss.terms or {})
    for name, rows in sources.items():
        if loss.counts is None or len(rows) != len(loss.sums):
            raise ToolkitError(
                f"To tell a mixture's sources apart, the loss needs one row for each of {len(rows)} examples."
            )
        chosen = to_device(torch.tensor(rows), loss.sums.device)
        terms[f"loss_{name}"] = loss.sums.where(chosen, 0), loss.counts.where(chosen, 0)
    return loss._replace(terms=terms)


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"a tensor of shape {list(value.shape)}" if value.ndim else "a scalar"
