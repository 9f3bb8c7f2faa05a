"""Trials of an objective: whether an example's result depends on its micro-batch, and whether it needs `augment`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from enum import Enum
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError, is_out_of_memory
from toolkit.base.seeds import seeded
from toolkit.base.tensors import batch_to_device
from toolkit.base.wrappers import evaluation_mode, in_pass, modes_kept
from toolkit.distributed.ranks import on_all
from toolkit.loss import Loss, as_loss
from toolkit.models.blocks import blocks_of, has_experts
from toolkit.models.patching import forward_replaced
from toolkit.models.trial import TRIAL_ERRORS, in_fp32, settle, zeros_filled
from toolkit.reporting.compare import DEPENDS
from toolkit.run.batches import trial_examples
from toolkit.run.held import modules_for_the_device
from toolkit.run.objective import Objective, is_built_in
from toolkit.run.prepared import LossModule, Prepared
from toolkit.settings.run import Settings
from toolkit.window import BatchInfo

TOLERANCE = 1e-4
FLOOR = 2e-6  # a smaller gap is rounding, however small the values are
FLOOR_IN_NATS = 1e-3  # a cross-entropy is a difference of large logits, and keeps their rounding
MOST_TOKENS_WITH_LOGITS = 1024
PAIRS = 5
DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout}


class Cause(Enum):
    PADDING = "padding changes an example's loss. Mask it out, or use --micro-batch-size 1."
    MEAN = "the loss is a mean of means. Return each example's sum and count, or give Loss.from_mean its true count."
    OTHERS = "an example's loss depends on the others in its micro-batch. To compare them, use Objective.whole_batch."
    TRAIN_MODE = (
        "in train mode the model mixes a micro-batch's examples, as batch norm does. Put such layers in eval mode "
        "before the Run, or use group or layer norm."
    )
    PENALTY = "the loss has a penalty that is taken by micro-batch. For the whole batch's, use Objective.whole_batch."
    RANDOM = "the loss draws at random by micro-batch, even in evaluation. Draw in Objective.augment, from its seed."


def check_independence(prepared: Prepared, data: Any, *, training: bool = True) -> None:
    """Say what depends on the layout. An objective that `pads` runs each example alone if padding changes it."""
    if prepared.objective.whole_groups:  # Its micro-batches are the same in any layout.
        return
    models = [prepared.model, *modules_for_the_device(prepared.objective, prepared.model)]

    def find_cause() -> Cause | None:
        # The user's code may raise anything, or need options. If it fails in the first step too, that will show.
        with suppress(Exception), zeros_filled(prepared.model), in_fp32(*models):
            return _Trial(prepared, data).cause(training)
        return None

    with prepared.trial(), modes_kept(prepared.loss_module), torch.compiler.set_stance("force_eager"):
        cause = on_all(prepared.accelerator, find_cause)[0]
    if cause is Cause.PADDING and prepared.objective.pads:
        _forbid_padding(prepared.settings)
    elif cause is not None and (cause is not Cause.PADDING or prepared.settings.micro_batch_size != 1):
        note(f"{DEPENDS} {cause.value}")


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
    pairs = [pair for ids in alone.keys() & together.keys() for pair in zip(alone[ids], together[ids], strict=False)]
    gaps = ((own[: len(other)] - other[: len(own)], own) for own, other in pairs)
    return any(gap.norm() > _tolerance(model) * own.norm() + FLOOR for gap, own in gaps) if pairs else None


def _tolerance(model: nn.Module) -> float:
    """Even in fp32, rounding can send a token to another expert."""
    return 1e-2 if has_experts(model) else TOLERANCE


class _Generating(Exception):
    """Ends a generation, whose first token is enough for a trial."""


def _outputs_by_row(model: Any, work: Callable[[], Any]) -> dict[tuple[int, ...], list[Tensor]]:
    """Return the logits and the last block's result from `work`'s last call of the model, by each row's real ids."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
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

    with ExitStack() as hooks, forward_replaced({inner: watched}), suppress(_Generating):
        for block in blocks_of(inner)[-1:]:
            hooks.enter_context(block.register_forward_hook(lambda _block, _inputs, result: results.append(result)))
        in_pass(model, work)
    settle(model)
    return rows


class _Trial:
    def __init__(self, prepared: Prepared, data: Any) -> None:
        self.prepared = prepared
        objective = prepared.objective
        self.sample = sample = sorted(trial_examples(data, objective, 64), key=objective.length)
        self.short = objective.augment(next((item for item in sample if objective.length(item) > 1), sample[0]), 0)
        self.middle = objective.augment(sample[len(sample) // 2], 1)
        self.long = objective.augment(sample[-1], 2)
        # Where lengths do not tell examples apart, one pair may be alike by chance, as in its counts of targets.
        others = sample[1:PAIRS] if objective.length(sample[0]) == objective.length(sample[-1]) == 1 else []
        self.candidates = [self.short, *(objective.augment(example, 0) for example in others)]

    def cause(self, training: bool) -> Cause | None:
        module = self.prepared.loss_module
        module.eval()
        changes = _padding_changes_output(self.prepared.model, self.prepared.objective, self.sample, self._output)
        if changes:
            return Cause.PADDING
        if training:
            module.train()
            if self._is_independent():
                return None
        elif changes is not None:  # a built-in loss has no other fault, and might generate for a long time
            return None
        module.eval()
        if not self._is_independent():
            return self._cause_in_evaluation()
        module.train()
        return self._cause_in_training() if training else None

    def _output(self, examples: list[Any]) -> Any:
        objective: Any = self.prepared.objective
        batch = objective.collate([objective.augment(example, 0) for example in examples])
        return objective.model_output(self.prepared.model, batch_to_device(batch, self.prepared.accelerator.device))

    def _is_independent(self) -> bool:
        """If not, `short` is left as an example that shows it."""
        for short in self.candidates:
            self.short = short
            together = self._score([self.long, short])
            alone = self._alone()
            if alone is None or not self._agree(together, alone):
                return False
        return True

    def _alone(self) -> Tensor | None:
        """None if a lone example is refused, as by batch norm, or by a search for the hardest negative."""
        try:
            return self._score([self.long]) + self._score([self.short])
        except (ArithmeticError, *TRIAL_ERRORS) as error:
            if is_out_of_memory(error):
                raise
            return None

    def _cause_in_evaluation(self) -> Cause:
        if self._is_random():
            return Cause.RANDOM
        pair = self._score([self.long, self.short])
        alone = self._alone()
        if alone is None:
            return Cause.OTHERS
        if not self._agree(pair, torch.stack([pair[0], alone[1]])):
            return Cause.PENALTY
        # Beside the longest, the others are padded alike however many they are.
        more = self._score([self.long, self.short, self.middle]) + self._score([self.long])
        if self._agree(more, pair + self._score([self.long, self.middle])):
            return Cause.PADDING if self.prepared.objective.length(self.long) > 1 else Cause.OTHERS
        sums = self._loss([self.long, self.short]).sums
        is_one_value = sums[-1] in (sums[0], 0)
        is_mean = is_one_value and self._agree(self._score([self.long] * 2), 2 * self._score([self.long]))
        return Cause.MEAN if is_mean else Cause.OTHERS

    def _cause_in_training(self) -> Cause | None:
        """Draws in train mode, as of stochastic depth, count as dropout."""
        if self._is_random():
            parts = self.prepared.loss_module.modules()
            has_batch_norm = any(getattr(part, "track_running_stats", False) and part.training for part in parts)
            return Cause.TRAIN_MODE if has_batch_norm else None
        return Cause.PENALTY if self._score([self.long, self.short])[1] else Cause.TRAIN_MODE

    def _is_random(self) -> bool:
        examples = [self.long, self.short]
        first = self._score(examples)
        return not all(self._agree(first, self._score(examples, seed)) for seed in (1, 2))

    def _agree(self, first: Tensor, second: Tensor) -> bool:
        """Compare two results of `_score`."""
        floor = FLOOR_IN_NATS if is_built_in(self.prepared.objective) else FLOOR
        allowed = first.new_tensor([_tolerance(self.prepared.model), TOLERANCE]) * second.abs()
        allowed += first.new_tensor([floor, FLOOR])
        return not first.isfinite().all() or bool(((first - second).abs() <= allowed).all())

    def _score(self, examples: list[Any], seed: int = 0) -> Tensor:
        """The summed loss and the weighted penalty."""
        loss = self._loss(examples, seed)
        assert loss.counts is not None
        penalty = loss.counts.sum() * (0 if loss.penalty is None else loss.penalty)
        return torch.stack([loss.sums.sum(), penalty]).cpu()

    def _loss(self, examples: list[Any], seed: int = 0) -> Loss:
        prepared = self.prepared
        device = prepared.accelerator.device
        batch = batch_to_device(convert_to_fp32(prepared.objective.collate(examples)), device)
        with prepared.trial(), seeded(seed, device), _WithoutDropout():
            returned = LossModule.forward(prepared.loss_module, batch, _left_out)
        return as_loss(returned, batch, BatchInfo(rows=len(examples)))


def _left_out(_function: Callable[..., Tensor], *rows: Tensor) -> Tensor:
    """In place of `whole_batch`, which is exact if its rows are independent. They are compared by their beginnings,
    since what follows may be padding."""
    beginnings = (tensor[:, :1] if tensor.ndim > 1 else tensor for tensor in rows if tensor.is_floating_point())
    sizes = [part.float().abs().reshape(len(part), -1).sum(1) for part in beginnings]
    return sum(sizes, rows[0].new_ones(len(rows[0]), dtype=torch.float32))


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in DROPOUTS:
            return args[0]
        if function is F.scaled_dot_product_attention and len(args) <= 4:
            kwargs = kwargs | {"dropout_p": 0.0}
        return function(*args, **kwargs)


def evaluation_needs_augment(prepared: Prepared, data: Any) -> bool:
    """Whether `augment` gives a batch another form, as by adding the noise to be predicted, or cropping to one size."""
    objective = prepared.objective
    has_decided = type(objective).augment_for_evaluation is not Objective.augment_for_evaluation
    if has_decided or getattr(objective.augment, "__func__", None) is Objective.augment:
        return False
    with prepared.trial():
        examples = trial_examples(data, objective, 8)
        augmented = [objective.augment(example, 0) for example in examples]
        if type(augmented[0]).__module__.startswith("toolkit."):  # it hands on to MaskedLM's
            return True
        form = _form(objective.collate(augmented))
        with suppress(ToolkitError, *TRIAL_ERRORS):
            if _form(objective.collate(examples)) == form:
                return False
    note("augment runs in evaluation too, since batches have another form without it. See augment_for_evaluation.")
    return True


def _form(item: Any) -> Any:
    """Token ids may differ in length, but pixels and features may not."""
    if isinstance(item, Mapping):
        return {name: _form(value) for name, value in item.items()}
    if isinstance(item, list | tuple):
        return [_form(part) for part in item]
    if isinstance(item, Tensor):
        return item.dtype, item.shape if item.is_floating_point() else item.ndim
    return type(item)
