"""Trials of an objective: whether an example's result depends on its micro-batch, and whether it needs `augment`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial, wraps
from typing import Any, Literal

import torch
from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError, is_out_of_memory
from toolkit.base.seeds import seeded
from toolkit.base.tensors import batch_to_device
from toolkit.base.wrappers import evaluation_mode, in_pass, modes_kept, reshard
from toolkit.distributed.ranks import on_all
from toolkit.loss import as_loss
from toolkit.models.blocks import base_of, blocks_of, has_experts, patch_forward
from toolkit.models.trial import TRIAL_ERRORS, fill_zero_weights, in_fp32, without_dropout
from toolkit.run.batches import trial_examples
from toolkit.run.held import modules_for_the_device
from toolkit.run.objective import LossModule, Objective, is_built_in
from toolkit.run.prepare import Prepared
from toolkit.settings.run import Settings
from toolkit.window import BatchInfo

TOLERANCE = 1e-4
TOLERANCE_WITH_EXPERTS = 1e-2  # even in fp32, rounding can send a token to another expert
FLOOR = 2e-6  # a smaller gap is rounding, however small the values are
FLOOR_IN_NATS = 1e-3  # a cross-entropy is a difference of large logits, and keeps their rounding
MOST_TOKENS_WITH_LOGITS = 1024


def check_independence(prepared: Prepared, data: Any, *, training: bool = True) -> None:
    """Tell the user if an example's loss depends on its micro-batch. If padding is the cause, do without padding."""
    if prepared.objective.whole_groups:  # its micro-batches are the same in any layout
        return
    models = [prepared.model, *modules_for_the_device(prepared.objective, prepared.model)]

    def find_cause() -> str | None:
        # The user's code may raise anything, or need options. If it fails in the first step too, that will show.
        with suppress(Exception), fill_zero_weights(prepared.model), in_fp32(*models), without_dropout():
            return _find_cause(prepared, data, training)
        return None

    with prepared.trial(), modes_kept(prepared.loss_module), torch.compiler.set_stance("force_eager"):
        cause = on_all(prepared.accelerator, find_cause)[0]
    if cause == "padding" and prepared.objective.pads:
        _forbid_padding(prepared.settings)
    elif cause:
        note(
            "the result depends on the micro-batch size, because the loss of two examples together is not the sum of "
            "their losses alone. Mask out padding, put batch norm in eval mode, compare examples or take a penalty in "
            "Objective.whole_batch, and draw noise in Objective.augment."
        )


def check_predictions(
    accelerator: Accelerator, model: nn.Module, objective: Objective, settings: Settings, inputs: list[Any]
) -> None:
    """Have each example predicted alone if padding changes the model's output for these `inputs`."""

    def changes() -> bool | None:
        with suppress(*TRIAL_ERRORS), evaluation_mode(model), in_fp32(model):
            return _padding_changes_output(model, objective, inputs, partial(objective.predict, model))
        return None

    if on_all(accelerator, changes)[0]:
        _forbid_padding(settings)


def _forbid_padding(settings: Settings) -> None:
    if settings.micro_batch_size is None:
        note("padding changes this model's results, so each example runs by itself, which is slower.")
        settings.micro_batch_size = 1
    elif settings.micro_batch_size > 1:
        raise ToolkitError(
            f"Padding changes this model's results, so the micro-batch size cannot be {settings.micro_batch_size}. "
            "Pass --micro-batch-size 1, which also replaces a size that comes from a config."
        )


def _find_cause(prepared: Prepared, data: Any, training: bool) -> Literal["padding", "other"] | None:
    """Return why an example's result is not the one that it would get alone, or None if it is."""
    objective: Any = prepared.objective
    module = prepared.loss_module.eval()
    sample = sorted(trial_examples(data, objective, 64), key=objective.length)

    def model_output(examples: list[Any]) -> Any:
        batch = objective.collate([objective.augment(example, 0) for example in examples])
        return objective.model_output(prepared.model, batch_to_device(batch, prepared.accelerator.device))

    changes = _padding_changes_output(prepared.model, objective, sample, model_output)
    if changes:
        return "padding"
    if changes is False and not training:  # a built-in loss has no other fault, and might generate for a long time
        return None

    module.train(training)
    if any(getattr(part, "track_running_stats", False) and part.training for part in module.modules()):
        return "other"
    # Where examples have no lengths, one pair may be alike by chance, as in its counts of targets.
    shorts = [example for example in sample if objective.length(example) > 1][:1] or sample[:5]
    chosen = [sample[-1], sample[len(sample) // 2], *shorts]
    long, middle, *shorts = (objective.augment(example, seed) for seed, example in enumerate(chosen))
    pair = [long, shorts[0]]
    score = partial(_score, prepared)

    def losses_add_up() -> bool:
        return all(_agree(prepared, score([long, short]), score([long]) + score([short])) for short in shorts)

    score(pair)  # A loss that fails here too is left to fail in the first step.
    try:
        if losses_add_up():
            return None
    except TRIAL_ERRORS as error:  # It needs other examples beside each one.
        return None if is_out_of_memory(error) else "other"
    is_random = not all(_agree(prepared, score(pair), score(pair, seed)) for seed in (1, 2))
    module.eval()
    if losses_add_up():
        return None if is_random else "other"  # noise such as stochastic depth counts as dropout
    # Beside the longest example, the others are padded alike. If their losses then add up, padding is the cause.
    together = score([*pair, middle]) + score([long])
    return "padding" if _agree(prepared, together, score(pair) + score([long, middle])) else "other"


def _score(prepared: Prepared, examples: list[Any], seed: int = 0) -> Tensor:
    """Return the summed loss of one micro-batch, and its penalty times its count."""
    device = prepared.accelerator.device
    batch = batch_to_device(convert_to_fp32(prepared.objective.collate(examples)), device)
    with prepared.trial(), seeded(seed, device):
        returned = LossModule.forward(prepared.loss_module, batch, _row_sizes)
    loss = as_loss(returned, batch, BatchInfo(rows=len(examples)))
    assert loss.counts is not None
    penalty = loss.counts.sum() * (0 if loss.penalty is None else loss.penalty)
    return torch.stack([loss.sums.sum(), penalty]).cpu()


def _agree(prepared: Prepared, first: Tensor, second: Tensor) -> bool:
    """Return whether two results of `_score` differ only by rounding."""
    relative = first.new_tensor([_tolerance(prepared.model), TOLERANCE])
    absolute = first.new_tensor([FLOOR_IN_NATS if is_built_in(prepared.objective) else FLOOR, FLOOR])
    return not first.isfinite().all() or bool(((first - second).abs() <= relative * second.abs() + absolute).all())


def _tolerance(model: nn.Module) -> float:
    return TOLERANCE_WITH_EXPERTS if has_experts(model) else TOLERANCE


def _row_sizes(_function: Callable[..., Tensor], *rows: Tensor) -> Tensor:
    """Stand in for `whole_batch`, which is exact if its rows are independent, with a number from each row.

    Only a row's beginning counts, since what follows may be padding.
    """
    beginnings = (tensor[:, :1] if tensor.ndim > 1 else tensor for tensor in rows if tensor.is_floating_point())
    sizes = [part.float().abs().reshape(len(part), -1).sum(1) for part in beginnings]
    return sum(sizes, rows[0].new_ones(len(rows[0]), dtype=torch.float32))


def _padding_changes_output(
    model: Any, objective: Objective, examples: list[Any], run: Callable[[list[Any]], Any]
) -> bool | None:
    """Return whether a short example's output changes beside a longer one, or None if that cannot be tried.

    The last block's result at every token shows what an untrained head would hide from the loss.
    """
    by_length = {objective.length(example): example for example in examples}
    lengths = sorted(length for length in by_length if 1 < length <= MOST_TOKENS_WITH_LOGITS)
    if not is_built_in(objective) or len(lengths) < 2:
        return None
    short = by_length[lengths[0]]
    longer = by_length[lengths[len(lengths) // 2]]
    alone = _outputs_by_row(model, partial(run, [short]))
    together = _outputs_by_row(model, partial(run, [short, longer]))
    rows = alone.keys() & together.keys()
    for row in rows:
        for own, padded in zip(alone[row], together[row], strict=False):
            gap = own[: len(padded)] - padded[: len(own)]
            if gap.norm() > _tolerance(model) * own.norm() + FLOOR:
                return True
    return False if rows else None


class _Generating(Exception):
    """Ends a generation, whose first token is enough for a trial."""


def _outputs_by_row(model: Any, work: Callable[[], Any]) -> dict[tuple[int, ...], list[Tensor]]:
    """Return the logits and the last block's result from `work`'s last call of the model, by each row's real ids."""
    inner = base_of(model)
    forward = inner.forward
    results: list[Any] = []
    rows: dict[tuple[int, ...], list[Tensor]] = {}

    @wraps(forward)
    def watched(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        ids: Any = kwargs.get("input_ids", args[0] if args else None)
        mask = kwargs.get("attention_mask")
        logits, *hidden = (item if isinstance(item, Tensor) else item[0] for item in (output, *results[-1:]))
        rows.clear()
        for row, tokens in enumerate(() if ids is None else ids):
            real = torch.ones_like(tokens).bool() if mask is None else mask[row].bool()
            key = tokens[real].tolist()
            while mask is None and key[-2:-1] == key[-1:]:  # CausalLM pads by repeating the last token
                key.pop()
            values = [logits[row], *(item[row] for item in hidden if item.shape[:2] == ids.shape)]
            values = [item[real] if item.ndim > 1 and len(item) == len(real) else item for item in values]
            rows.setdefault(tuple(key), [item.nan_to_num(0, 0, 0) for item in values])
        if kwargs.get("use_cache"):
            raise _Generating
        return output

    with ExitStack() as hooks, patch_forward({inner: watched}), suppress(_Generating):
        for block in blocks_of(inner)[-1:]:
            hooks.enter_context(block.register_forward_hook(lambda _block, _inputs, result: results.append(result)))
        in_pass(model, work)
    reshard([model])
    return rows


def evaluation_needs_augment(prepared: Prepared, data: Any) -> bool:
    """Return whether `augment` changes a batch's form, as by adding the noise to predict, or cropping to one size."""
    objective = prepared.objective
    has_decided = type(objective).augment_for_evaluation is not Objective.augment_for_evaluation
    if has_decided or getattr(objective.augment, "__func__", None) is Objective.augment:
        return False
    with prepared.trial():
        examples = trial_examples(data, objective, 8)
        augmented = [objective.augment(example, 0) for example in examples]
        if type(augmented[0]).__module__.startswith("toolkit."):  # the user's augment calls MaskedLM's
            return True
        form = _form(objective.collate(augmented))
        with suppress(ToolkitError, *TRIAL_ERRORS):
            if _form(objective.collate(examples)) == form:
                return False
    note("augment runs in evaluation too, since batches have another form without it. See augment_for_evaluation.")
    return True


def _form(item: Any) -> Any:
    """Describe a batch's structure. Token ids may differ in length, but pixels and features may not."""
    if isinstance(item, Mapping):
        return {name: _form(value) for name, value in item.items()}
    if isinstance(item, list | tuple):
        return [_form(part) for part in item]
    if isinstance(item, Tensor):
        return item.dtype, item.shape if item.is_floating_point() else item.ndim
    return type(item)
