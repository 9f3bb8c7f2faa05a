"""Scoring each example exactly once."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from torch import nn
from torch.utils.data import DataLoader

from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import seeded
from toolkit.base.wrappers import call_loss, evaluation_mode
from toolkit.distributed.ranks import DIFFERENT_DATA, Call, roll_call
from toolkit.loaders import Cursor, LoaderShard
from toolkit.loss import LossFunction, Scores, Totals, as_loss
from toolkit.precision import require_prepared_precision
from toolkit.window import Window, WindowStream, on_device, window_loader


def evaluate(
    accelerator: Accelerator,
    model: nn.Module,
    loader: DataLoader[Any],
    loss_fn: LossFunction,
    *,
    presplit: bool = False,
) -> Scores:
    """Return the mean loss and terms over every example of `loader`, and the predictions in input order.

    Call it on every process, and each gets the same result. The loader may be prepared or not, indexed or a stream. Its
    random sampling and `drop_last` are ignored. Each batch draws the same noise in every evaluation. The model's mode
    and the random generators are restored afterwards.
    """
    roll_call(accelerator, Call.EVALUATE)
    shard = LoaderShard(accelerator, loader, None, accelerator.num_processes, every_row=True, presplit=presplit)
    windows = window_loader(WindowStream(shard.read(Cursor(seed=0, noise_seed=0))))
    totals, predictions = gather_totals(accelerator, model, windows, lambda _: loss_fn)
    return totals.scores(predictions)


def gather_totals(
    accelerator: Accelerator,
    model: nn.Module,
    windows: DataLoader[Window],
    loss_fn_for: Callable[[Window], LossFunction],
) -> tuple[Totals, Any]:
    """Run this process's windows, and gather the totals and predictions of all processes."""
    require_prepared_precision(accelerator, model.modules())
    # `gather_for_metrics` trims its result to the remainder of the innermost prepared loader, even a training loader.
    # This loader is already sharded and has no remainder, so nothing is trimmed inside it.
    loader = prepare_data_loader(windows, num_processes=1, process_index=0, dispatch_batches=False)
    local_totals = Totals()
    local_predictions = []
    gathered = None
    with evaluation_mode(model), torch.no_grad(), seeded(0, accelerator.device):
        for number, window in enumerate(on_device(accelerator, loader)):
            loss_fn = loss_fn_for(window)
            for batch, info in zip(window, window.info, strict=True):
                with seeded(info.seed, accelerator.device):
                    loss = as_loss(call_loss(loss_fn, model, batch), batch, info)
                local_totals.add(loss._replace(penalty=None), info.real_rows)
                if loss.predictions is not None and not info.is_filler:
                    rows = len(loss.sums)
                    places: Any = info.positions or [(number, accelerator.process_index, row) for row in range(rows)]
                    local_predictions.append((places, _columns(loss.predictions, rows)))
            if loader.end_of_dataloader:
                local = local_totals.on_cpu(), local_predictions, window.digest  # This awaits the predictions too.
                gathered = accelerator.gather_for_metrics([local], use_gather_object=True)
    if gathered is None:
        raise ToolkitError("The evaluation data is empty.")
    if len({digest for *_, digest in gathered}) > 1:
        raise ToolkitError(DIFFERENT_DATA)

    totals = Totals()
    for pairs, *_ in gathered:
        totals.merge(pairs)
    return totals, _in_order([batch for _, batches, _ in gathered for batch in batches])


def _columns(predictions: Any, rows: int) -> dict[str | None, Any]:
    """Start copying one batch's predictions to the CPU, and return them by name. A bare sequence is named None."""
    columns = dict(predictions) if isinstance(predictions, Mapping) else {None: predictions}
    for name, column in columns.items():
        sized = hasattr(column, "__len__") and getattr(column, "ndim", 1) > 0 and not isinstance(column, str)
        if not sized or len(column) != rows:
            label = "predictions" if name is None else f"predictions[{name!r}]"
            raise ToolkitError(f"The loss's {label} must hold one item for each of the batch's {rows} examples.")
    return recursively_apply(lambda tensor: tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True), columns)


def _in_order(batches: list[tuple[Any, dict[str | None, Any]]]) -> Any:
    """Join the predictions of all batches, sorted by their rows' places in the data."""
    if not batches:
        return None
    ordered = {}
    for name in batches[0][1]:
        placed = [pair for places, columns in batches for pair in zip(places, columns[name], strict=True)]
        ordered[name] = [item for _, item in sorted(placed, key=itemgetter(0))]
    return ordered.get(None, ordered)
