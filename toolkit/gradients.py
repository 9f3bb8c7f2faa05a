"""The gradient of a window's mean loss, and the update that follows it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, TypedDict

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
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
    call_loss,
    find_ddp,
    optimized_weights,
    reshard,
    shards_of,
    unwrap_optimizer,
    unwrap_scheduler,
    weights_of,
)
from toolkit.distributed.launcher import asks_for_fsdp
from toolkit.distributed.ranks import Call, roll_call
from toolkit.loss import LossFunction, Scores, Totals, as_loss
from toolkit.precision import full_precision, require_fp32_weights, require_prepared_precision
from toolkit.window import Window, as_window


def backward(
    accelerator: Accelerator,
    model: nn.Module,
    window: Sequence[Any],
    loss_fn: LossFunction,
    *,
    ordered: bool = False,
    before_host_sync: Callable[[], None] | None = None,
) -> Scores:
    """Run forward and backward on each batch of a window, and add the gradient of the mean loss over all processes.

    `window` comes from `windows` or `Progress.windows`, or is a list of batches. `loss_fn(model, batch)` returns a
    `Loss`, or one loss per example. Each pass is seeded by its batch's position. Gradients are synchronised once, and
    the host waits for the device once, just after `before_host_sync`.

    If `ordered`, gradients are exchanged after every pass and added in the order of the batches, which gives the same
    bits on any number of processes.
    """
    roll_call(accelerator, Call.BACKWARD, digest=getattr(window, "digest", 0))
    _refuse_other_accumulation(accelerator, model)
    window = as_window(accelerator, window)
    shards = shards_of(model)
    if shards is not None:
        ordered = shards.before_backward(ordered)
    modules = all_modules(model)
    own_weights = weights_of(modules)
    require_fp32_weights(model, own_weights)
    require_prepared_precision(accelerator, modules)
    weights, unsynchronised = _find_weights(accelerator, model, modules, own_weights, ordered)

    # The count is known only after the last forward pass, so sums go backward and the gradients are divided.
    with _earlier_gradients_aside(accelerator, model, loss_fn, own_weights, weights):
        totals, fp16_divisor = _run_passes(accelerator, model, window, loss_fn, unsynchronised, ordered)
        window.draw += 1
        totals.reduce(accelerator, ordered=ordered)

        # An ordered sum adds up the processes' gradients, whereas DDP and FSDP average them.
        summed = [*unsynchronised, *shards.parameters()] if ordered and shards is not None else unsynchronised
        averaged = _trainable_outside(weights, summed)
        if before_host_sync is not None:
            before_host_sync()
        scores = totals.scores()
        if scores.count:
            divisor = scores.count / float(fp16_divisor)
            scale_gradients(summed, 1 / divisor)
            scale_gradients(averaged, accelerator.num_processes / divisor)
        else:
            _discard_gradients(accelerator, weights)
    return scores


def _run_passes(
    accelerator: Accelerator,
    model: nn.Module,
    window: Window,
    loss_fn: LossFunction,
    unsynchronised: list[Tensor],
    ordered: bool,
) -> tuple[Totals, Tensor | float]:
    """Backpropagate each batch's summed loss. Return this process's totals, and the divisor that fp16 needed."""
    ddp = find_ddp(model)
    shards = shards_of(model)
    ordered_sum = None
    if unsynchronised:  # In a plain step, DDP or FSDP exchanges every gradient.
        from toolkit.distributed.ordered_sum import OrderedSum

        ordered_sum = OrderedSum(accelerator, unsynchronised)
    totals = Totals()
    divisor: Tensor | float = 1.0
    for number, (batch, info) in enumerate(zip(window, window.info, strict=True), 1):
        is_last = number == len(window)
        if shards is not None:
            shards.set_requires_all_reduce(is_last or ordered)  # This matters only for hybrid sharding.
        with ExitStack() as contexts:
            contexts.enter_context(seeded(window.drawn(info.seed), accelerator.device))
            if ddp is not None and (ordered or not is_last):
                contexts.enter_context(accelerator.no_sync(ddp))
            torch.clear_autocast_cache()  # A user's long autocast region may hold stale casts that have no gradient.
            with nullcontext() if ddp is None else _must_call(model):
                loss = as_loss(call_loss(loss_fn, model, batch), batch, info)
            summed = totals.add(loss, info.real_rows)
            if not summed.requires_grad:
                raise ToolkitError("The loss depends on no trainable weight. Is it detached, or the model frozen?")
            if accelerator.scaler is not None:  # The gradient of a sum would overflow fp16.
                if number == 1:
                    divisor = _estimate_count(accelerator, window, totals.count, ordered)
                summed = summed / divisor
            with full_precision():  # The factor cancels Accelerate's own division.
                accelerator.backward(summed * accelerator.gradient_accumulation_steps)
        if ordered_sum is not None and (ordered or is_last):
            ordered_sum.add_round()

    if ordered_sum is not None:
        ordered_sum.finish()
    if shards is not None:
        shards.after_backward()
    reshard(other for other in private.prepared(accelerator, "models") if shards_of(other) is not shards)
    if ddp is not None:
        ddp.require_forward_param_sync = True  # `no_sync` postpones the broadcast of the buffers.
    return totals, divisor


def _estimate_count(accelerator: Accelerator, window: Window, first_count: Tensor, ordered: bool) -> Tensor:
    """Estimate the update's count from its first batches. If `ordered`, the estimate ignores the process count."""
    if ordered:
        batches = torch.full_like(first_count, sum(not info.is_filler for info in window.info))
        estimate = accelerator.reduce(torch.stack([first_count * accelerator.is_main_process, batches])).prod()
    else:
        estimate = accelerator.reduce(first_count) * len(window)
    return estimate.clamp(min=1).float()


def _discard_gradients(accelerator: Accelerator, weights: list[Tensor]) -> None:
    """Leave nothing for the optimizer to apply. With gradients of zero, momentum and decay would still move weights."""
    note_once("a batch had no targets on any process. Such batches change no weights.")
    for weight in weights:
        if weight.grad is not None:
            # A scaler rejects missing gradients, but skips the step if they are NaN.
            weight.grad = None if accelerator.scaler is None else weight.grad.fill_(math.nan)


def _refuse_other_accumulation(accelerator: Accelerator, model: nn.Module) -> None:
    """Refuse `accumulate` and `no_sync`. Each call divides by its own count, so several would give a sum of means."""
    accumulates = not accelerator.sync_gradients and accelerator.step > 0
    accelerator.sync_gradients = True  # This flag outlives the Accelerator, and would stop a later loop's optimizer.
    if accumulates or not getattr(find_ddp(model), "require_backward_grad_sync", True):
        accelerator.step = 0
        raise ToolkitError(
            "toolkit.backward accumulates by itself, and cannot run inside accelerator.accumulate or no_sync. Remove "
            "that line, and take the batches from windows(..., accumulation=N) or windows(..., batches_per_update=N)."
        )


@contextmanager
def _must_call(model: nn.Module) -> Iterator[None]:
    """Refuse a loss function that bypasses the DDP wrapper, which would silently skip the gradient exchange."""
    calls = []
    with model.register_forward_pre_hook(lambda *_: calls.append(True)):
        yield
    if not calls:
        raise ToolkitError(
            "The loss function did not call the model that it was given, so gradients would not be synchronised. "
            "Call model(...), not the unwrapped model or its parts."
        )


def _find_weights(
    accelerator: Accelerator, model: nn.Module, modules: list[nn.Module], own: list[Any], ordered: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Return every weight that may get a gradient, and those whose gradients neither DDP nor FSDP exchanges."""
    other_models = [other for other in private.prepared(accelerator, "models") if other not in modules]
    others: list[Any] = weights_of([module for other in other_models for module in all_modules(other)])
    optimized = optimized_weights(*private.prepared(accelerator, "optimizers"))
    weights = list({id(weight): weight for weight in own + others + optimized}.values())
    if accelerator.num_processes == 1:
        return weights, []

    ddp = find_ddp(model)
    if shards_of(model) is not None:
        wrapped = list(filter(is_sharded, own + others))
        synchronised = wrapped
    elif ddp is None:
        raise ToolkitError("Each process would train its own model. Pass the model that accelerator.prepare returned.")
    elif asks_for_fsdp():
        raise ToolkitError("The launcher asks for FSDP2, so call toolkit.shard in place of accelerator.prepare.")
    else:
        wrapped = own + others
        # DDP leaves out the layers that were unfrozen after it was created.
        synchronised = [] if ordered else private.reduced_weights(ddp) + others
    for weight in _trainable_outside(weights, wrapped):  # A learned temperature, for example, may start at random.
        weight.data.copy_(broadcast(weight.data.to(accelerator.device)))
    return weights, _trainable_outside(weights, synchronised)


def _trainable_outside(weights: list[Tensor], excluded: list[Tensor]) -> list[Tensor]:
    ids = set(map(id, excluded))
    return [weight for weight in weights if weight.requires_grad and id(weight) not in ids]


def scale_gradients(weights: Sequence[Tensor], factor: Tensor | float) -> None:
    gradients = [local(weight.grad) for weight in weights if weight.grad is not None]
    if gradients:
        private.foreach_mul_(gradients, factor)


@dataclass(frozen=True)
class Update:
    """The gradient's norm before clipping, and the reason if the update was skipped.

    `skipped` is None, "non-finite", "no targets" or "overflow". An overflow is routine: the fp16 scaler backs off.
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
    """Unscale, clip, step and clear the gradients. `scores` is what `backward` returned.

    If the loss or the gradient is not finite, every process skips the step. `scheduler` advances exactly once, even
    then. Several optimizers are clipped and skipped as one.
    """
    optimizers = [unwrap_optimizer(item) for item in (optimizer if isinstance(optimizer, Sequence) else [optimizer])]
    active = [item for item in optimizers if any(weight.grad is not None for weight in optimized_weights(item))]
    _mark_applied(*optimizers)
    if not active and scores.count:
        raise ToolkitError("None of the optimizer's weights has a gradient. Create it from this model's parameters.")

    scaler = accelerator.scaler
    if scaler is not None:
        for item in active:
            scaler.unscale_(item)
    weights = [weight for weight in optimized_weights(*active) if weight.grad is not None]
    gradients = [weight.grad.coalesce().values() if weight.grad.is_sparse else weight.grad for weight in weights]
    grad_norm = total_norm(gradients).item()

    # Gradients and scores are already the same on every process, so all decide alike without communicating.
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


def _reason_to_skip(scores: Scores, grad_norm: float, scaler: Any) -> str | None:
    if not scores.count:
        return "no targets"
    if not math.isfinite(scores.loss):
        return "non-finite"
    if not math.isfinite(grad_norm):
        return "overflow" if scaler is not None and scaler.get_scale() > 1 else "non-finite"
    return None


def _update_scale(accelerator: Accelerator) -> None:
    """Update the fp16 scale, and move the gradients that still wait for another optimizer to the new scale."""
    before = accelerator.scaler.get_scale()
    accelerator.scaler.update()
    after = accelerator.scaler.get_scale()
    if after != before:
        weights = {weight for model in private.prepared(accelerator, "models") for weight in model.parameters()}
        weights.update(optimized_weights(*private.prepared(accelerator, "optimizers")))
        scale_gradients(list(weights), after / before)


# The rest of this file concerns loops with several losses. In a GAN, the generator's loss leaves gradients in the
# critic, and the critic's update must not apply them. So each gradient lists the calls of `backward` that added to it.


class _Source(TypedDict):
    """One call of `backward`. It is plain data, so that it keeps no model alive and a gradient can still be saved."""

    model: int  # The id of the model.
    weights: set[int]  # The ids of that model's own weights.
    loss: tuple[int, str]  # The identity of the loss function.
    is_applied: bool  # Whether an optimizer has stepped on any of the call's gradients.


SOURCES = "_toolkit_sources"
_NUMBERS = count()
_LOSS_NUMBERS = WeakIdKeyDictionary()


@contextmanager
def _earlier_gradients_aside(
    accelerator: Accelerator, model: nn.Module, loss_fn: LossFunction, own: Sequence[Tensor], weights: list[Tensor]
) -> Iterator[None]:
    """Keep earlier gradients out of the division, and add them back afterwards unless they are left over."""
    _watch_optimizers()
    source = _Source(model=id(model), weights=set(map(id, own)), loss=_identify(loss_fn), is_applied=False)
    earlier = {weight: weight.grad for weight in weights if weight.grad is not None}
    earlier_sources = {weight: _sources_of(weight) for weight in earlier}
    left_over = _left_over(accelerator, source, list(earlier))
    is_overwritten = getattr(find_ddp(model), "gradient_as_bucket_view", False)
    for weight, gradient in earlier.items():
        earlier[weight] = gradient.clone() if is_overwritten else gradient
        weight.grad = None
    try:
        yield
    except BaseException:
        for weight in weights:  # These gradients are undivided, and must never reach an optimizer.
            weight.grad = earlier.get(weight)
        raise
    for weight in weights:
        if weight.grad is None:
            weight.grad = earlier.get(weight)
        elif weight in earlier and weight not in left_over:
            weight.grad.add_(earlier[weight])
            of_other_models = [other for other in earlier_sources[weight] if other["model"] != source["model"]]
            setattr(weight.grad, SOURCES, [*of_other_models, source])
        else:
            setattr(weight.grad, SOURCES, [source])


def _left_over(accelerator: Accelerator, source: _Source, weights: list[Tensor]) -> set[Tensor]:
    """Return the model's weights whose gradients come from another loss, and that loss's update is over."""
    trained = set(source["weights"])
    for optimizer in private.prepared(accelerator, "optimizers"):
        group = set(map(id, optimized_weights(optimizer)))
        if group & source["weights"]:
            trained |= group
    # A scaler may skip a step. That update is over too, once the loop has cleared the model's gradients.
    waiting = _models_to_update(weights)

    def is_left_over(weight: Tensor) -> bool:
        sources = _sources_of(weight)
        is_over = all(other["is_applied"] or other["model"] not in waiting for other in sources)
        is_foreign = any(other["model"] != source["model"] or other["loss"] != source["loss"] for other in sources)
        return is_over and is_foreign

    return {weight for weight in weights if id(weight) in trained and is_left_over(weight)}


def _mark_applied(*optimizers: Optimizer) -> None:
    """Record that the optimizers are about to step. Refuse a gradient that mixes in another model's loss."""
    weights = optimized_weights(*optimizers)
    if any(REPLACED in vars(weight) for weight in weights):
        raise ToolkitError("The optimizer holds the weights from before sharding. Pass it to toolkit.shard too.")
    updated = _models_to_update(weights)
    for weight in weights:
        sources = [] if weight.grad is None else vars(weight.grad).pop(SOURCES, [])
        models = {source["model"] for source in sources}
        if models & updated and models - updated:
            raise ToolkitError(
                "The optimizer's gradients come from its own model's loss and also from another model's. Update each "
                "model right after its own backward. To train on the sum, pass all optimizers to one toolkit.update."
            )
        for source in sources:
            source["is_applied"] = True


@cache
def _watch_optimizers() -> None:
    """Hook every optimizer, since a loop may call `step()` itself on an optimizer that it has not prepared."""
    register_optimizer_step_pre_hook(lambda optimizer, *_: _mark_applied(optimizer))


def _sources_of(weight: Tensor) -> list[_Source]:
    return getattr(weight.grad, SOURCES, [])


def _models_to_update(weights: list[Tensor]) -> set[int]:
    """Return the ids of the models that own some of `weights` and whose own loss has given those a gradient."""
    return {source["model"] for weight in weights for source in _sources_of(weight) if id(weight) in source["weights"]}


def _identify(loss_fn: Any) -> tuple[int, str]:
    """Return an identity for a function or a method. Its `id` will not do, since a freed lambda passes that on."""
    number = next(_NUMBERS)
    with suppress(TypeError):  # Some objects allow no weak references.
        number = _LOSS_NUMBERS.setdefault(getattr(loss_fn, "__self__", loss_fn), number)
    return number, getattr(loss_fn, "__name__", "")
