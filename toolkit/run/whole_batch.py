"""Losses that compare all the examples of a batch, with the memory of one micro-batch.

1. Run each micro-batch, and keep only the rows that it hands to `Objective.whole_batch`.
2. Gather the rows of all processes. Compute the loss from them, and its gradient with respect to each.
3. Run each micro-batch again with the same seed, and send that gradient back through its rows.

Where each process has one micro-batch, the first run is the only one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import derive_seed, seeded
from toolkit.base.tensors import to_device
from toolkit.base.wrappers import reshard
from toolkit.distributed.ranks import step_group
from toolkit.precision import full_precision
from toolkit.window import Window


@dataclass
class _Solved:
    """The result of one call of `whole_batch`, for the whole batch."""

    values: Tensor  # one for each example, with a graph that leads to any weights that the function uses
    gradients: Sequence[Tensor | None]  # the gradient of the values' sum with respect to each argument
    places: Sequence[Tensor]  # where the examples of each of this process's micro-batches stand


class WholeBatch:
    """The loss function for one window. Call it on the window's micro-batches in order.

    `batch_size` cuts an evaluation's window into batches. `before_exchange` is called before the ranks communicate.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        window: Window,
        options: dict[str, Any] | None = None,
        *,
        batch_size: int | None = None,
        before_exchange: Callable[[], None] = lambda: None,
    ) -> None:
        self.accelerator = accelerator
        self.window = window
        self.options = options or {}
        self.batch_size = batch_size
        self.before_exchange = before_exchange
        self._number = -1  # the number of the micro-batch that is running
        self._calls = 0  # how often that micro-batch has called `whole_batch`
        self._is_recording = False
        self._recorded: list[list[list[Tensor]]] = []  # by micro-batch, call and argument
        self._solved: list[_Solved] = []
        self._weights: list[list[Tensor]] = []  # by call: what the objective has multiplied the values by

    def __call__(self, module: nn.Module, batch: Any) -> Any:
        self._number += 1
        if self._number > 0 or len(self.window) == 1:
            return self._run(module, batch)
        loss = self._record(module, 0)
        if not self._recorded[0]:  # The objective does not use `whole_batch`, so this was an ordinary pass.
            return loss
        del loss
        for number in range(1, len(self.window)):
            reshard([module])
            self._record(module, number)
        reshard([module])
        with seeded(self.window.drawn(self.window.info[0].seed), self.accelerator.device):
            return self._run(module, batch)

    def require_even_weights(self) -> None:
        """After the passes, check what each of them assumed: that the loss weights all examples' values alike."""
        for seen in self._weights:
            weights = torch.cat([torch.tensor([math.nan]), *seen]).double()
            ends = torch.stack([weights, -weights]).nan_to_num(-math.inf, -math.inf, -math.inf).amax(1)
            if self.accelerator.num_processes > 1:
                dist.all_reduce(ends, dist.ReduceOp.MAX, step_group(self.accelerator))
            if ends.sum() > 1e-2 * ends.abs().max():  # the largest less the smallest
                raise ToolkitError(
                    "What whole_batch returns has to enter the loss with one weight for all examples. Move any weights "
                    "or further functions into the function that it calls."
                )

    def _run(self, module: nn.Module, batch: Any) -> Any:
        self._calls = 0
        return module(batch, self._whole_batch, **self.options)

    def _record(self, module: nn.Module, number: int) -> Any:
        """Make a micro-batch's first run. Gradients stay on, because kernels and dropout may depend on that."""
        self._recorded.append([])
        self._is_recording = True
        try:
            seed = self.window.drawn(self.window.info[number].seed)
            with seeded(seed if number else None, self.accelerator.device):
                return self._run(module, self.window[number])
        finally:
            self._is_recording = False

    def _whole_batch(self, function: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        call = self._calls
        self._calls += 1
        if self._is_recording:
            self._recorded[-1].append([tensor.detach().clone() for tensor in rows])  # a view would keep more alive
            return rows[0].new_zeros(len(rows[0]), dtype=torch.float32).requires_grad_()
        if any(len(calls) <= call for calls in self._recorded) or (self._number and call >= len(self._solved)):
            raise ToolkitError("The objective calls whole_batch for some micro-batches only. Call it alike for all.")
        if self._number == 0:
            own = [calls[call] for calls in self._recorded] or [[tensor.detach() for tensor in rows]]
            self._solved.append(self._solve(function, own))
            self._weights.append([])
        return self._own_values(call, rows)

    def _solve(self, function: Callable[..., Tensor], own: list[list[Tensor]]) -> _Solved:
        self.before_exchange()
        arguments, places = _gather(self.accelerator, self.window, own)
        leaves = [tensor.requires_grad_() for tensor in arguments if tensor.is_floating_point()]
        batches = zip(*(tensor.split(self.batch_size or len(tensor)) for tensor in arguments), strict=True)
        with seeded(derive_seed(self.window.drawn(self.window.seed), "whole batch"), self.accelerator.device):
            values = torch.cat([evaluate_on(function, *batch) for batch in batches])
        gradients: dict[Tensor, Tensor] = {}
        if values.requires_grad and leaves:
            with full_precision():
                found = torch.autograd.grad(values.sum(), leaves, retain_graph=True, allow_unused=True)
            gradients = dict(zip(leaves, found, strict=True))
        return _Solved(values, [gradients.get(tensor) for tensor in arguments], places)

    def _own_values(self, call: int, rows: Sequence[Tensor]) -> Tensor:
        """Return this micro-batch's values, linked to its rows so that they get the whole batch's gradient."""
        solved = self._solved[call]
        places = solved.places[self._number]
        values = solved.values.detach()[places]
        link = values.new_zeros(())
        has_rows = values.new_zeros((), dtype=torch.bool)
        for tensor, gradient in zip(rows, solved.gradients, strict=True):
            if gradient is not None and tensor.requires_grad:
                has_rows |= tensor.any()
                link = link + (tensor * gradient[places][:, *map(slice, tensor.shape[1:])]).sum()
        if self._number == 0 and self.accelerator.is_main_process:
            link = link + solved.values.sum()  # Weights such as a temperature get their gradient only once.
        solved.values = solved.values.detach()
        linked = values + (link - link.detach()) / len(values)
        if linked.requires_grad and not self.window.info[self._number].is_filler:
            linked.register_hook(partial(self._note_weights, call, has_rows))
        return linked

    def _note_weights(self, call: int, has_rows: Tensor, weights: Tensor) -> None:
        """Send the values' weights to the host without waiting. If all rows are masked, the weights do not matter."""
        self._weights[call].append(weights.where(has_rows, math.nan).to("cpu", non_blocking=weights.is_cuda))


def evaluate_on(function: Callable[..., Tensor], *rows: Tensor) -> Tensor:
    """Apply `function` to these rows alone, in at least fp32."""
    with full_precision():
        values = function(*map(_upcast, rows))
    if not isinstance(values, Tensor) or values.shape != (len(rows[0]),):
        raise ToolkitError(f"whole_batch's function must return one value for each of its {len(rows[0])} examples.")
    return values


def _gather(accelerator: Accelerator, window: Window, own: list[list[Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
    """Return each argument's rows for the whole batch, in the data's order, and each own micro-batch's places."""
    for info, arguments in zip(window.info, own, strict=True):
        if any(not tensor.ndim or len(tensor) != len(info.positions or ()) for tensor in arguments):
            raise ToolkitError(f"Give whole_batch tensors with one row for each of the {info.rows} examples.")
    positions = [position for info in window.info for position in info.positions or ()]
    sizes = [_largest([tensor.shape for tensor in column]) for column in zip(*own, strict=True)]
    by_rank: list[Any] = [(positions, sizes)] * accelerator.num_processes
    if accelerator.num_processes > 1:
        dist.all_gather_object(by_rank, (positions, sizes), step_group(accelerator))
    most = max(len(theirs) for theirs, _ in by_rank)
    # A filler repeats the rows of another micro-batch, so each example is taken once.
    found = {
        position: rank * most + row for rank, (theirs, _) in enumerate(by_rank) for row, position in enumerate(theirs)
    }
    places = {position: place for place, position in enumerate(sorted(found))}

    def indices(numbers: list[int]) -> Tensor:
        return to_device(torch.tensor(numbers), accelerator.device)

    order = indices([found[position] for position in places])
    gathered = []
    for number, column in enumerate(zip(*own, strict=True)):
        shape = _largest([theirs[number] for _, theirs in by_rank])[1:]
        mine = torch.cat([_padded(_upcast(tensor), [len(tensor), *shape]) for tensor in column])
        gathered.append(accelerator.gather(_padded(mine, [most, *shape]))[order])
    return gathered, [indices([places[position] for position in info.positions or ()]) for info in window.info]


def _largest(shapes: list[Sequence[int]]) -> list[int]:
    return [max(sizes) for sizes in zip(*shapes, strict=True)]


def _padded(tensor: Tensor, shape: list[int]) -> Tensor:
    padding = []
    for own, wanted in zip(reversed(tensor.shape), reversed(shape), strict=True):
        padding += [0, wanted - own]
    return F.pad(tensor, padding)


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)) if tensor.is_floating_point() else tensor
