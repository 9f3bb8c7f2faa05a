"""The gradient of a window's mean loss, and the update that follows it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from toolkit.base import private
from toolkit.base.console import note_once
from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import seeded
from toolkit.base.tensors import is_sharded, local, total_norm
from toolkit.base.wrappers import (
    REPLACED,
    all_modules,
    find_ddp,
    in_own_pass,
    optimized_weights,
    settle_all,
    shards_of,
    unwrap_optimizer,
    unwrap_scheduler,
    weights_of,
)
from toolkit.distributed.ddp import average_gradients, broadcast_weights, must_call
from toolkit.distributed.launcher import launcher_sharding
from toolkit.distributed.ranks import Call, roll_call
from toolkit.loss import LossFunction, Scores, Totals, as_loss
from toolkit.precision import full_precision, require_fp32_weights, require_prepared_precision
from toolkit.window import Window, as_window

# Of a gradient: for each model, the latest call of `backward` that has added to it, and whether the weight is that
# model's. It is plain data, so that it keeps no model alive and a gradient can still be saved.
SOURCES = "_toolkit_sources"
_NUMBERS = count()
_LOSS_NUMBERS = WeakIdKeyDictionary()


def backward(
    accelerator: Accelerator,
    model: nn.Module,
    window: Sequence[Any],
    loss_fn: LossFunction,
    *,
    ordered: bool = False,
    before_host_sync: Callable[[], None] | None = None,
) -> Scores:
    """Add the gradient of (summed loss / summed count), both taken over every process's window.

    `window` comes from `windows` or `Progress.windows`, or is a list of batches. `loss_fn(model, batch)` returns a
    `Loss`, or one loss per example. Gradients are synchronised once, and the host waits for the device once, just
    after `before_host_sync`. A window with no targets is reported, and leaves nothing for the optimizer to apply.

    Each pass is seeded by its batch's position. Gradients that another loss left in `model`, and that its update has
    passed over, are replaced: a critic does not keep those of the generator's loss.

    If `ordered`, batches are added up one by one, round by round and rank by rank, so that the same batches give the
    same bits on any number of processes. Gradients are then exchanged after every pass.
    """
    roll_call(accelerator, Call.BACKWARD, digest=getattr(window, "digest", 0))
    _refuse_other_accumulation(accelerator, model)
    window = as_window(accelerator, window)
    shards = shards_of(model)
    if shards is not None:
        ordered = shards.before_backward(ordered)
    weights, unsynchronised = _find_weights(accelerator, model, ordered)

    # The count is known only after the last forward pass, so sums go backward and the gradients are divided.
    with _earlier_gradients_aside(accelerator, model, loss_fn, weights):
        ordered_sum = None
        if ordered:
            from toolkit.distributed.ordered_sum import OrderedSum

            ordered_sum = OrderedSum(accelerator, unsynchronised)
        totals, fp16_divisor = _backward_sums(accelerator, model, window, loss_fn, ordered_sum)
        if ordered_sum is None:
            average_gradients(accelerator, unsynchronised)
        else:
            ordered_sum.finish()
            scale_gradients(_sharded_apart(weights, shards), accelerator.num_processes)
        totals.reduce(accelerator, ordered=ordered)
        if before_host_sync is not None:
            before_host_sync()
        scores = totals.scores()
        if scores.count:
            averaged_over = 1 if ordered else accelerator.num_processes  # by DDP or FSDP, where a sum is wanted
            scale_gradients(weights, averaged_over / (scores.count / float(fp16_divisor)))
        else:
            _discard_gradients(accelerator, weights)
    return scores


def _refuse_other_accumulation(accelerator: Accelerator, model: nn.Module) -> None:
    """Each call divides by its own count, so the gradients of several would add up to a sum of means."""
    accumulates = not accelerator.sync_gradients and accelerator.step > 0
    accelerator.sync_gradients = True  # It outlasts the Accelerator, and would stop the mended loop's optimizer.
    if accumulates or not getattr(find_ddp(model), "require_backward_grad_sync", True):
        accelerator.step = 0
        raise ToolkitError(
            "toolkit.backward accumulates by itself, and cannot run inside accelerator.accumulate or no_sync. Remove "
            "that line, and take the batches from windows(..., accumulation=N) or windows(..., batches_per_update=N)."
        )


def _backward_sums(
    accelerator: Accelerator, model: nn.Module, window: Window, loss_fn: LossFunction, ordered_sum: Any
) -> tuple[Totals, Tensor | float]:
    """Backpropagate each micro-batch's summed loss. Returns this process's totals, and what fp16 had to divide by."""
    ddp = find_ddp(model)
    shards = shards_of(model)
    totals = Totals()
    divisor: Tensor | float = 1.0
    for number, (batch, info) in enumerate(zip(window, window.info, strict=True), 1):
        is_last = number == len(window)
        if shards is not None:  # between replicas of the shards
            shards.set_requires_all_reduce(is_last or ordered_sum is not None)
        with ExitStack() as in_pass:
            in_pass.enter_context(seeded(info.seed, accelerator.device))
            if ddp is not None and (ordered_sum is not None or not is_last):
                in_pass.enter_context(accelerator.no_sync(ddp))
            torch.clear_autocast_cache()  # a user's long autocast region may hold stale, gradient-free casts
            with nullcontext() if ddp is None else must_call(model):
                loss = as_loss(in_own_pass(model, loss_fn, batch), batch, info)
            summed = totals.add(loss, info.real_rows)
            if not summed.requires_grad:
                raise ToolkitError("The loss depends on no trainable weight. Is it detached, or the model frozen?")
            if accelerator.scaler is not None:  # fp16 cannot hold the gradient of a sum: divide by an estimate
                if number == 1:
                    divisor = _estimate_count(accelerator, window, totals.count, ordered_sum is not None)
                summed = summed / divisor
            with full_precision():  # `accelerator.backward` divides by its accumulation steps, which this cancels
                accelerator.backward(summed * accelerator.gradient_accumulation_steps)
        if ordered_sum is not None:
            ordered_sum.add_round()
    if shards is not None:
        shards.after_backward()
    settle_all(other for other in private.prepared(accelerator, "models") if shards_of(other) is not shards)
    if ddp is not None:
        ddp.require_forward_param_sync = True  # of its buffers, which `no_sync` puts off
    return totals, divisor


def _estimate_count(accelerator: Accelerator, window: Window, first: Tensor, ordered: bool) -> Tensor:
    """Of all the windows, from this process's `first` batch. If `ordered`, it is the same on any process count."""
    if not ordered:
        return (accelerator.reduce(first) * len(window)).clamp(min=1).float()
    batches = torch.full_like(first, sum(not info.is_filler for info in window.info))
    return accelerator.reduce(torch.stack([first * accelerator.is_main_process, batches])).prod().clamp(min=1).float()


@dataclass(frozen=True)
class Update:
    """The gradient's norm before clipping, and why the update was skipped, if it was.

    `skipped` is "non-finite", "no targets", "overflow" (an fp16 scaler backing off, which is routine) or None.
    """

    grad_norm: float
    skipped: str | None = None


def update(
    accelerator: Accelerator,
    optimizer: Optimizer | Sequence[Optimizer],
    scores: Scores,
    *,
    max_grad_norm: float | None = None,
    scheduler: Any = None,
) -> Update:
    """Unscale, clip, step and clear the gradients; `scores` is what `backward` returned.

    If the loss or the gradient is not finite, every rank skips the step, and weights and optimizer state stay
    as they were. `scheduler` advances exactly once, skipped or not. Several optimizers are clipped and skipped as one.
    """
    optimizers = [unwrap_optimizer(item) for item in (optimizer if isinstance(optimizer, Sequence) else [optimizer])]
    active = [item for item in optimizers if any(weight.grad is not None for weight in optimized_weights(item))]
    _use_gradients(*optimizers)
    if not active and scores.count:
        raise ToolkitError("None of the optimizer's weights has a gradient. Create it from this model's parameters.")
    if scheduler is None:
        _note_idle_schedulers(accelerator, optimizers)

    scaler = accelerator.scaler
    if scaler is not None:
        for item in active:
            scaler.unscale_(item)
    weights = [weight for weight in optimized_weights(*active) if weight.grad is not None]
    gradients = [weight.grad.coalesce().values() if weight.grad.is_sparse else weight.grad for weight in weights]
    grad_norm = total_norm(gradients).item()

    # Gradients and scores are already the same on every rank, so the ranks decide alike without talking.
    skipped = _reason_to_skip(scores, grad_norm, scaler)
    if skipped is None:
        if max_grad_norm and grad_norm > max_grad_norm:
            scale_gradients(weights, max_grad_norm / (grad_norm + 1e-6))
        for item in active:
            if scaler is None:
                item.step()
            else:
                scaler.step(item)
    for item in optimizers:
        item.zero_grad()
    if scaler is not None and active:
        _update_scale(accelerator)
    if scheduler is not None:
        unwrap_scheduler(scheduler).step()
    return Update(grad_norm, skipped)


def scale_gradients(weights: Sequence[Tensor], factor: Tensor | float) -> None:
    gradients = [local(weight.grad) for weight in weights if weight.grad is not None]
    if gradients:
        private.foreach_mul_(gradients, factor)


def _reason_to_skip(scores: Scores, grad_norm: float, scaler: Any) -> str | None:
    if not scores.count:
        return "no targets"
    if not math.isfinite(scores.loss):
        return "non-finite"
    if not math.isfinite(grad_norm):
        return "overflow" if scaler is not None and scaler.get_scale() > 1 else "non-finite"
    return None


def _note_idle_schedulers(accelerator: Accelerator, optimizers: list[Optimizer]) -> None:
    for scheduler in map(unwrap_scheduler, private.prepared(accelerator, "schedulers")):
        optimizer = unwrap_optimizer(getattr(scheduler, "optimizer", None))
        if optimizer in optimizers and private.has_stepped(optimizer) and getattr(scheduler, "last_epoch", 1) == 0:
            note_once(
                "a prepared scheduler has not stepped yet. Unless you step it yourself, say once an epoch, pass it as "
                "toolkit.update(..., scheduler=scheduler)."
            )


def _find_weights(accelerator: Accelerator, model: nn.Module, ordered: bool) -> tuple[list[Tensor], list[Tensor]]:
    """Every weight that may get a gradient, and those of them that neither DDP nor FSDP averages over the ranks."""
    modules = all_modules(model)
    own: list[Any] = weights_of(modules)
    require_fp32_weights(model, own)
    require_prepared_precision(accelerator, modules)
    other_models = [other for other in private.prepared(accelerator, "models") if other not in modules]
    others: list[Any] = weights_of([module for other in other_models for module in all_modules(other)])
    optimized = optimized_weights(*private.prepared(accelerator, "optimizers"))
    weights = list({id(weight): weight for weight in own + others + optimized}.values())
    if accelerator.num_processes == 1:
        return weights, []

    ddp = find_ddp(model)
    if shards_of(model) is not None:
        equal = list(filter(is_sharded, own + others))
        synchronised = equal
    elif ddp is None:
        raise ToolkitError("Each process would train its own model. Pass the model that accelerator.prepare returned.")
    elif launcher_sharding().asked:
        raise ToolkitError("The launcher asks for FSDP2, so call toolkit.shard in place of accelerator.prepare.")
    else:
        equal = own + others
        # DDP leaves out a layer that was unfrozen later.
        synchronised = [] if ordered else private.reduced_weights(ddp) + others
    broadcast_weights(accelerator, _trainable_outside(weights, equal))  # such as a temperature that began at random
    return weights, _trainable_outside(weights, synchronised)


def _sharded_apart(weights: list[Tensor], shards: nn.Module | None) -> list[Tensor]:
    """Those of another sharded model, whose gradients FSDP averages as usual."""
    return [] if shards is None else _trainable_outside([*filter(is_sharded, weights)], [*shards.parameters()])


def _trainable_outside(weights: list[Tensor], excluded: list[Tensor]) -> list[Tensor]:
    ids = set(map(id, excluded))
    return [weight for weight in weights if weight.requires_grad and id(weight) not in ids]


@contextmanager
def _earlier_gradients_aside(
    accelerator: Accelerator, model: nn.Module, loss_fn: LossFunction, weights: list[Tensor]
) -> Iterator[None]:
    """Keep earlier gradients out of the division. Afterwards, add back those that are not left over."""
    _watch_optimizers()
    ddp = find_ddp(model)
    earlier = {weight: weight.grad for weight in weights if weight.grad is not None}
    sources = {weight: getattr(gradient, SOURCES, {}) for weight, gradient in earlier.items()}
    own = set(weights_of(all_modules(model)))
    call = {"loss": (id(model), _identify(loss_fn)), "is_used": False}  # Used, once an optimizer has taken any of it.
    left_over = _left_over(accelerator, own, call, sources) if earlier else set()
    for weight, gradient in earlier.items():
        if ddp is not None and ddp.gradient_as_bucket_view:  # DDP is about to write over it
            earlier[weight] = gradient.clone()
        weight.grad = None
    try:
        yield
    except BaseException:
        for weight in weights:  # undivided: they must never reach an optimizer
            weight.grad = None
        raise
    finally:
        for weight in weights:
            source = {id(model): (call, weight in own)}
            if weight.grad is None:
                weight.grad = earlier.get(weight)
            elif weight in earlier and weight not in left_over:
                setattr(weight.grad.add_(earlier[weight]), SOURCES, sources[weight] | source)
            else:
                setattr(weight.grad, SOURCES, source)


def _identify(loss_fn: Any) -> tuple[int, str]:
    """Unlike its `id`, this is not passed on to the next function when a lambda is freed."""
    number = next(_NUMBERS)
    with suppress(TypeError):  # It takes no weak reference.
        number = _LOSS_NUMBERS.setdefault(getattr(loss_fn, "__self__", loss_fn), number)
    return number, getattr(loss_fn, "__name__", "")


def _left_over(accelerator: Accelerator, own: set[Any], call: Any, sources: dict[Tensor, Any]) -> set[Tensor]:
    """Return the weights of the model and its optimizers whose gradients another loss's update has passed over."""
    groups = map(optimized_weights, private.prepared(accelerator, "optimizers"))
    own = own.union(*(group for group in groups if not own.isdisjoint(group)))
    pending = _models_among(sources.values())  # The others' gradients were cleared, if only after a skipped step.
    return {
        weight
        for weight in own & sources.keys()
        if all(other["is_used"] or model not in pending for model, (other, _) in sources[weight].items())
        and any(other["loss"] != call["loss"] for other, _ in sources[weight].values())
    }


def _use_gradients(*optimizers: Optimizer) -> None:
    """Record that these optimizers take their gradients. Refuse a sum of their own model's and another's."""
    weights = optimized_weights(*optimizers)
    if any(REPLACED in vars(weight) for weight in weights):
        raise ToolkitError("The optimizer holds the weights from before sharding. Pass it to toolkit.shard too.")
    sources = [vars(weight.grad).pop(SOURCES, {}) for weight in weights if weight.grad is not None]
    models = _models_among(sources)
    if any(found.keys() & models and found.keys() - models for found in sources):
        raise ToolkitError(
            "The optimizer's gradients come from its own model's loss and also from another model's. Update each "
            "model right after its own backward. To train on the sum, pass all optimizers to one toolkit.update."
        )
    for found in sources:
        for call, _ in found.values():
            call["is_used"] = True


def _models_among(sources: Iterable[Any]) -> set[int]:
    """Return the models whose own weights have these gradients."""
    return {model for found in sources for model, (_, is_own) in found.items() if is_own}


@cache
def _watch_optimizers() -> None:
    """A loop may call `optimizer.step()` itself, on an optimizer that no Accelerator knows."""
    register_optimizer_step_pre_hook(lambda optimizer, *_: _use_gradients(optimizer))


def _discard_gradients(accelerator: Accelerator, weights: list[Tensor]) -> None:
    """Zeros would still let momentum and decay move a weight. A scaler rejects a missing gradient, but skips a NaN."""
    note_once("a batch had no targets on any process. Such batches change no weights.")
    for weight in weights:
        if weight.grad is not None:
            weight.grad = None if accelerator.scaler is None else weight.grad.fill_(math.nan)


def _update_scale(accelerator: Accelerator) -> None:
    """Gradients that still wait for another optimizer move to the new scale, by which it will unscale them."""
    before = accelerator.scaler.get_scale()
    accelerator.scaler.update()
    after = accelerator.scaler.get_scale()
    if after != before:
        weights = {weight for model in private.prepared(accelerator, "models") for weight in model.parameters()}
        weights.update(optimized_weights(*private.prepared(accelerator, "optimizers")))
        scale_gradients(list(weights), after / before)
