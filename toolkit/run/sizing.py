"""Choosing sizes of micro-batch that are fast and fit in memory, and the rest of how a run's batches are cut."""

import gc
import math
from itertools import accumulate
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from toolkit.base import private
from toolkit.base.console import note
from toolkit.base.errors import ToolkitError, is_out_of_memory
from toolkit.base.tensors import is_sharded, local
from toolkit.base.wrappers import find_ddp, shards_of
from toolkit.checkpoint.folder import Checkpoint
from toolkit.data.order import evenly_spaced
from toolkit.distributed.launcher import usable_memory
from toolkit.distributed.ranks import on_all
from toolkit.models.blocks import output_layer
from toolkit.models.flops import Flops
from toolkit.models.placement import processes_planned_for
from toolkit.run.batches import USE_LESS_MEMORY, Batcher, explained, trial_examples, typical_length
from toolkit.run.held import modules_for_the_device
from toolkit.run.prepare import Prepared, enable_gradient_checkpointing
from toolkit.run.probes import check_independence, evaluation_needs_augment
from toolkit.settings.run import Settings
from toolkit.window import fetch

# A few thousand tokens saturate a CPU, and it slows down once the activations outgrow its caches.
CPU_TOKENS_PER_PASS = 2048
GPU_TOKENS_PER_PASS = 16384  # With fewer, casting the weights and launching the kernels begin to count.
LARGE_VOCABULARY = 2**15  # From this size, fp32 logits take so much memory that a CPU gets half the tokens.
# The cost of one more pass: tokens for moving the weights and their gradients, and FLOPs for Python.
CPU_PASS_COST = 48, 1e9
GPU_PASS_COST = 512, 6e12
USABLE_SHARE = 0.85  # The rest of the memory is for libraries, and for fragmentation.
PEAK_OVER_SAVED = 2  # The backward pass needs gradients of the saved activations, above all of the logits.
BLOCK_ACTIVATIONS = 32  # Without gradients, one block holds about this many times the model's width for each token.
GENERATION_SHARE = 0.5  # A growing cache fragments the memory, and a reference model may be there too.


def create_batcher(prepared: Prepared, data: Any, *, training: bool, newest: Checkpoint | None = None) -> Batcher:
    """Try the objective on `data`, fill in `settings.micro_batch_size`, and return the batcher for these settings."""
    accelerator = prepared.accelerator
    settings = prepared.settings
    check_independence(prepared, data, training=training)
    if settings.micro_batch_size is None:
        settings.micro_batch_size = _training_size(prepared, data, newest) if training else _fast_size(prepared, data)
        # Without logits or a teacher, scoring an example takes less memory than generating from it.
        fused_loss = prepared.fast_paths.fused_loss
        is_light = (
            fused_loss and fused_loss.applies() and not modules_for_the_device(prepared.objective, prepared.model)
        )
        if is_light and not settings.deterministic:
            prepared.generated_at_once = settings.batch_size

    pass_cost = None
    if prepared.objective.pads and settings.fast_paths:
        tokens, flops = CPU_PASS_COST if accelerator.device.type == "cpu" else GPU_PASS_COST
        flops_per_token = Flops.of(prepared.model, 0)(1, 1)
        pass_cost = tokens + int(flops / max(1, flops_per_token))
    return Batcher(
        prepared.objective,
        settings.micro_batch_size,
        accelerator.process_index,
        accelerator.num_processes,
        workers=settings.workers,
        pin_memory=accelerator.device.type == "cuda",
        pass_cost=pass_cost,
        skips_padding=prepared.fast_paths.unpadding is not None,
        augments_evaluation=evaluation_needs_augment(prepared, data),
    )


def use_less_memory(prepared: Prepared, size: int, step: int) -> int:
    """Return the micro-batch size to try after running out of memory at `size`, and free what the pass has left.

    If the size cannot be halved, this turns on gradient checkpointing instead.
    """
    if prepared.settings.deterministic:
        raise ToolkitError(f"Out of memory in step {step}, where --deterministic keeps the size. {USE_LESS_MEMORY}")
    gc.collect()
    if prepared.accelerator.device.type != "cpu":
        torch.get_device_module(prepared.accelerator.device).empty_cache()
    if size > 1 and not prepared.objective.whole_groups:
        return (size + 1) // 2
    if _start_checkpointing(prepared):
        return size
    if prepared.objective.whole_groups:
        raise ToolkitError(f"Out of memory in step {step}, on a group that is kept whole. Use smaller groups.")
    raise ToolkitError(f"Out of memory in step {step}, on a single example. {USE_LESS_MEMORY}")


def generation_size(
    accelerator: Accelerator, model: Any, settings: Settings, wanted: int, tokens: int, *, training: bool
) -> int:
    """Return how many of the `wanted` rows to generate at once. Each has up to `tokens`, prompt and reply together."""
    if settings.deterministic:  # Memory depends on the layout, and another size would round differently.
        return wanted
    config = model.config.get_text_config()
    shape = vars(config)  # A config refuses to give an attribute that differs between its layers.
    width = key_width = getattr(config, "hidden_size", 1)
    if isinstance(shape.get("num_key_value_heads"), int):
        key_width = shape["num_key_value_heads"] * (shape.get("head_dim") or width // config.num_attention_heads)
    cache = 2 * getattr(config, "num_hidden_layers", 0) * key_width
    per_row = tokens * (cache + BLOCK_ACTIVATIONS * width) * model.dtype.itemsize
    gathered = sum(weight.numel() * weight.element_size() for weight in model.parameters() if is_sharded(weight))
    free = _free_bytes(accelerator, model, copies=2 if training else 0) - gathered  # The two moments stay.
    return max(1, min(wanted, *on_all(accelerator, lambda: int(GENERATION_SHARE * free / per_row))))


def _start_checkpointing(prepared: Prepared) -> bool:
    """Turn on gradient checkpointing. Return False if it is on already, or the model does not offer it."""
    if prepared.settings.gradient_checkpointing or not enable_gradient_checkpointing(prepared.model):
        return False
    note("the smallest micro-batch does not fit in memory, so gradient checkpointing is on. The result is the same.")
    prepared.settings.gradient_checkpointing = True
    return True


def _training_size(prepared: Prepared, data: Any, newest: Checkpoint | None) -> int:
    """Return the size of the checkpoint to be resumed if it fits, so that dropout draws as before, or a new size."""
    settings = prepared.settings
    if prepared.objective.whole_groups:  # Each group is a micro-batch, whatever its size.
        return len(trial_examples(data, prepared.objective, 1))

    def fit() -> int:
        with prepared.trial(), explained("on a trial batch"):
            return min(on_all(prepared.accelerator, lambda: _examples_that_fit(prepared, data)))

    most = fit()
    if not most and _start_checkpointing(prepared):
        most = fit()
    most = max(1, most)
    saved = newest.info["command"]["free"]["micro_batch_size"] if newest else None
    if saved and (saved <= most or settings.deterministic):
        return saved
    rows = prepared.objective.rows_per_example
    size = _fast_size(prepared, data, rows, most)
    if settings.deterministic and size < _fast_size(prepared, data, rows):
        note(f"memory limits the micro-batches. For the same bits on other processes, give --micro-batch-size {size}.")
    return size


def _fast_size(prepared: Prepared, data: Any, rows_per_example: int = 1, most: float = math.inf) -> int:
    """Return the largest even cut of a process's share that stays within the device's tokens per pass, and `most`."""
    accelerator = prepared.accelerator
    settings = prepared.settings
    tokens = CPU_TOKENS_PER_PASS if accelerator.device.type == "cpu" else GPU_TOKENS_PER_PASS
    vocabulary = getattr(output_layer(prepared.model), "out_features", 0)
    if accelerator.device.type == "cpu" and not accelerator.native_amp and vocabulary >= LARGE_VOCABULARY:
        tokens //= 2
    largest = max(1, int(min(most, tokens / typical_length(data, prepared.objective))))
    share = math.ceil(settings.batch_size * rows_per_example / processes_planned_for(accelerator, settings))
    passes = math.ceil(share / largest)
    return math.ceil(share / passes)


def _examples_that_fit(prepared: Prepared, data: Any) -> int:
    """Return how many long examples one pass can take on this process."""
    accelerator = prepared.accelerator
    objective = prepared.objective
    sample = fetch(data, list(evenly_spaced(len(data), 256)))
    longest = max(sample, key=objective.length)

    def saved_by(count: int) -> float:
        try:
            return _saved_bytes(prepared, objective.collate([objective.augment(longest, 0)] * count))
        except (RuntimeError, MemoryError) as error:
            if prepared.settings.shard or not is_out_of_memory(error):
                raise
            return math.inf

    # Batch norm would refuse a single example. On a CPU, three long ones are more than any pass would take.
    is_long = accelerator.device.type == "cpu" and 3 * objective.length(longest) > CPU_TOKENS_PER_PASS
    three = None if is_long else saved_by(3)
    if three is None or three == math.inf:
        per_example, per_pass = saved_by(1), 0.0
    else:  # What does not grow with the examples is casts of weights, or experts with an adapter added to them.
        per_example = max(0, three - saved_by(2))
        per_pass = three - 3 * per_example
    copies = 3 if find_ddp(prepared.wrapped) is None else 4  # a gradient, two moments, and DDP's bucket
    free = _free_bytes(accelerator, prepared.wrapped, copies, per_pass)
    count = max(0, int(free / (PEAK_OVER_SAVED * per_example or 1)))
    if three == math.inf:
        count = min(count, 1)
    if prepared.fast_paths.unpadding is None or not count:
        return count

    # Where padding is skipped, only real tokens count. Assume a batch that is drawn from the longer half of the data.
    lengths = sorted(map(objective.length, sample), reverse=True)[: math.ceil(len(sample) / 2)]
    rows = prepared.settings.batch_size * objective.rows_per_example
    batch = [lengths[row * len(lengths) // rows] for row in range(rows)]
    return max(count, sum(tokens <= count * lengths[0] for tokens in accumulate(batch)))


def _free_bytes(accelerator: Accelerator, module: nn.Module, copies: int, per_pass: float = 0) -> float:
    """Return the memory that this process has for examples, if a pass keeps `per_pass` bytes whatever its size.

    Each trainable weight has `copies` further tensors of its size. This goes by the device's whole memory, and not by
    what is free just now, so that equal machines choose alike.
    """

    def unsharded(part: nn.Module) -> int:
        return sum(weight.numel() * weight.element_size() for weight in part.parameters())

    trainable = [weight for weight in module.parameters() if weight.requires_grad]
    total = sum(local(weight).nbytes for weight in module.parameters())
    total += sum(copies * local(weight).nbytes for weight in trainable)
    # Autocast caches its casts of the trainable matrices. They are among the `per_pass` bytes unless checkpointed.
    cached = sum(2 * weight.numel() for weight in trainable if weight.ndim == 2 and accelerator.native_amp)
    shards = shards_of(module)
    if shards is not None:  # The weights that are gathered at one time have gradients too.
        gathered = unsharded(shards)
        if shards.reshards:  # Then only two blocks are gathered at a time.
            gathered -= sum(sorted(map(unsharded, shards.blocks))[:-2])
        total += 2 * gathered
    return USABLE_SHARE * usable_memory(accelerator.device, accelerator.num_processes) - total - max(cached, per_pass)


def _saved_bytes(prepared: Prepared, batch: Any) -> int:
    """Return the size of the activations that a forward pass keeps for the backward pass."""
    storages: set[torch.UntypedStorage] = set()

    def count(tensor: Tensor) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(private.viewed_tensor(tensor), nn.Parameter)
        if tensor.layout == torch.strided and not is_weight:
            storages.add(tensor.untyped_storage())
        return tensor.detach()  # The tensor is kept, because the objective may take gradients of its own.

    with torch.autograd.graph.saved_tensors_hooks(count, lambda kept: kept), torch.compiler.set_stance("force_eager"):
        prepared.trial_pass(batch)
    return sum(storage.nbytes() for storage in storages)
