"""Micro-batches: choosing a size that fits in memory, and cutting a global batch into this rank's window."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from toolkit.base import private
from toolkit.base.console import note
from toolkit.base.errors import ToolkitError, is_out_of_memory
from toolkit.base.fingerprint import fingerprint
from toolkit.base.seeds import derive_seed, seeded
from toolkit.base.tensors import local
from toolkit.base.wrappers import find_ddp, shards_of
from toolkit.checkpoint.folder import Checkpoint
from toolkit.data.mixture import Picks, stored_lengths
from toolkit.data.order import by_key, cut, spread
from toolkit.distributed.launcher import usable_memory
from toolkit.distributed.ordered_sum import processes_planned_for
from toolkit.distributed.ranks import on_all
from toolkit.loaders import fetch
from toolkit.models.blocks import output_layer
from toolkit.models.flops import Flops
from toolkit.run.objective import Objective, has_users_code
from toolkit.run.preemption import ignore_signals
from toolkit.run.prepared import Prepared
from toolkit.settings.run import Settings
from toolkit.window import Window, deal, window_loader

# A CPU is saturated by a few thousand tokens, and slows down once the activations outgrow its caches.
CPU_TOKENS_PER_PASS = 2048
GPU_TOKENS_PER_PASS = 16384  # with fewer, casting the weights and launching the kernels begin to count
LARGE_VOCABULARY = 2**15  # whose logits take so much memory that a CPU is given half the tokens
# What one more pass costs: so many tokens for moving the weights and their gradients, and so many FLOPs for Python.
CPU_PASS_COST = 48, 1e9
GPU_PASS_COST = 512, 6e12
SKIPPED_PADDING = 24  # so many tokens of padding cost as much as one real token, where only attention sees them
EVALUATION_CHUNK = 1024  # examples sorted by length together
USABLE_SHARE = 0.85  # the rest is for libraries, and for fragmentation
PEAK_OVER_SAVED = 2  # the backward pass needs gradients of what was saved, the logits above all
WAY_OUT = "Lower --micro-batch-size or --max-length, or add --gradient-checkpointing."


def require_examples(data: Any, what: str) -> None:
    if isinstance(data, DataLoader):
        raise ToolkitError(f"The {what} is a DataLoader. A Run makes its own batches: pass loader.dataset.")
    if isinstance(data, IterableDataset | str | dict) or not (
        hasattr(data, "__len__") and hasattr(data, "__getitem__")
    ):
        raise ToolkitError(f"The {what} is a {type(data).__name__}. Pass a list, or a data set with len() and [index].")
    if not len(data):
        raise ToolkitError(f"The {what} is empty.")


def typical_length(data: Any, objective: Objective) -> float:
    with seeded(0):
        lengths = [objective.length(example) for example in fetch(data, list(spread(len(data), 64)))]
    return max(1.0, sum(lengths) / len(lengths))


def whole_groups(data: Any, objective: Objective) -> list[list[int]] | None:
    """Return the indices of each group, if the objective keeps groups whole. This reads every example."""
    key = objective.group_key
    if not objective.whole_groups:
        return None
    if key is None:
        raise ToolkitError("The objective sets whole_groups, so it needs a group_key(example).")
    with seeded(0):
        return by_key(fingerprint(key(data[index])) for index in range(len(data)))


def cut_examples(
    objective: Objective, examples: Any, lengths: list[int], size: int, pass_cost: int | None = None
) -> list[list[int]]:
    """Return micro-batches, as places in `examples`. Each holds one `group_key`, which is compared by value."""
    if objective.group_key is None:
        return cut(lengths, size, pass_cost)
    groups = by_key(map(fingerprint, map(objective.group_key, examples)))
    if objective.whole_groups:
        return groups
    parts = ((group, part) for group in groups for part in cut([lengths[at] for at in group], size, pass_cost))
    return [[group[at] for at in part] for group, part in parts]


def scored_chunks(data: Any, objective: Objective, limit: int | None) -> list[Sequence[int]]:
    """Return the indices to score, in chunks that are cut apart. A `limit` takes evenly spaced examples or groups."""
    groups = whole_groups(data, objective)
    if groups is None:
        indices = spread(len(data), limit)
        return [indices[start : start + EVALUATION_CHUNK] for start in range(0, len(indices), EVALUATION_CHUNK)]
    chosen = [groups[at] for at in spread(len(groups), limit and max(1, limit * len(groups) // len(data)))]
    count = max(1, EVALUATION_CHUNK * len(groups) // len(data))
    return [[*chain(*chosen[start : start + count])] for start in range(0, len(chosen), count)]


def trial_examples(data: Any, objective: Objective, count: int) -> list[Any]:
    """Return about `count` examples that may share a micro-batch, or one whole group."""
    groups = whole_groups(data, objective)
    examples = fetch(data, groups[0] if groups else list(spread(len(data), count)))
    if objective.group_key is None:
        return examples
    return [examples[at] for at in max(by_key(map(fingerprint, map(objective.group_key, examples))), key=len)]


def automatic_micro_batch_size(
    accelerator: Accelerator, model: Any, settings: Settings, length: float, most: float = math.inf, rows: int = 1
) -> int:
    """The largest even cut of a rank's share that stays within the device's tokens per pass, and `most`.

    Each of the batch's examples becomes so many `rows`.
    """
    vocabulary = getattr(output_layer(model), "out_features", 0)
    on_cpu = CPU_TOKENS_PER_PASS // (2 if vocabulary >= LARGE_VOCABULARY else 1)
    budget = on_cpu if accelerator.device.type == "cpu" else GPU_TOKENS_PER_PASS
    share = math.ceil(settings.batch_size * rows / processes_planned_for(accelerator, settings))
    return math.ceil(share / math.ceil(share / max(1, int(min(most, budget / length)))))


@dataclass
class Batcher:
    """Cuts batches the same way on every rank, and only then takes this rank's share."""

    objective: Objective
    micro_batch_size: int
    rank: int
    processes: int
    workers: int = 0
    pin_memory: bool = False
    pass_cost: int | None = None  # in tokens of padding
    skips_padding: bool = False
    augments_evaluation: bool = False
    augment: Callable[[Any, int], Any] | None = None  # by default, the objective's
    batch_size: int | None = None  # of `whole_batch` in an evaluation

    @staticmethod
    def create(prepared: Prepared) -> "Batcher":
        accelerator = prepared.accelerator
        settings = prepared.settings
        assert settings.micro_batch_size is not None
        batcher = Batcher(
            prepared.objective, settings.micro_batch_size, accelerator.process_index, accelerator.num_processes
        )
        batcher.batch_size = settings.batch_size
        batcher.workers = settings.workers
        batcher.pin_memory = accelerator.device.type == "cuda"
        batcher.skips_padding = prepared.fast_paths.unpadding is not None
        if prepared.objective.pads and settings.fast_paths:
            tokens, flops = CPU_PASS_COST if accelerator.device.type == "cpu" else GPU_PASS_COST
            batcher.pass_cost = tokens + int(flops / max(1, Flops.of(prepared.model, 0)(1, 1)))
        return batcher

    def evaluation(self, data: Any, limit: int | None) -> DataLoader[Window]:
        augment = self.objective.augment if self.augments_evaluation else self.objective.augment_for_evaluation
        batcher = replace(self, skips_padding=False, augment=augment)
        return self.loader(_Chunks(batcher, data, scored_chunks(data, self.objective, limit)))

    def window(self, data: Any, indices: Sequence[int], seed: int) -> Window:
        """Noise is seeded per example and dropout per micro-batch, so neither depends on the rank."""
        lengths = self._stored_lengths(data, indices)
        examples: Any = Picks()
        if lengths is None:
            with seeded(derive_seed(seed, "fetch")):
                examples = fetch(data, list(indices))
            lengths = [self.objective.length(example) for example in examples]
        else:
            examples.add(data, indices)
        cost = self.pass_cost and self.pass_cost * (SKIPPED_PADDING if self.skips_padding else 1)
        micro_batches = cut_examples(self.objective, examples, lengths, self.micro_batch_size, cost)
        augment = self.augment or self.objective.augment
        window = Window(tokens=sum(lengths))
        window.seed = seed
        for number, info in deal(range(len(micro_batches)), seed, self.rank, self.processes):
            places = micro_batches[number]
            with seeded(derive_seed(seed, "collate", number)):
                noised = [augment(examples[place], derive_seed(seed, "noise", place)) for place in places]
                window.append(self.objective.collate(noised))
            window.info.append(info._replace(rows=len(places), positions=[indices[place] for place in places]))
        return window

    def _stored_lengths(self, data: Any, indices: Sequence[int]) -> list[int] | None:
        """With these, a rank need not read the other ranks' examples to cut the batch."""
        must_read = has_users_code(self.objective, "length") or self.objective.group_key is not None
        lengths = None if must_read else stored_lengths(data, indices)
        return lengths if lengths and lengths[0] == self.objective.length(data[indices[0]]) else None

    def loader(self, source: Any) -> DataLoader[Window]:
        return window_loader(
            source, num_workers=self.workers, pin_memory=self.pin_memory, worker_init_fn=ignore_signals
        )


@dataclass
class _Chunks:
    """Seeded without the run's seed or step, so that all evaluations of a set see the same noise."""

    batcher: Batcher
    data: Any
    chunks: list[Sequence[int]]

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, chunk: int) -> Window:
        return self.batcher.window(self.data, self.chunks[chunk], derive_seed("evaluation", chunk))


@contextmanager
def explained(where: str, way_out: str = WAY_OUT) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise ToolkitError(f"Out of memory {where}. {way_out}") from error
        raise


def choose_micro_batch_size(prepared: Prepared, data: Any, newest: Checkpoint | None) -> int:
    """That of the checkpoint to be resumed if it fits, so that dropout draws as before. Otherwise a new one."""
    settings = prepared.settings
    if prepared.objective.whole_groups:  # Each is a micro-batch, whatever its size.
        return len(trial_examples(data, prepared.objective, 1))
    most = examples_that_fit(prepared, data)
    saved = newest.info["command"]["free"]["micro_batch_size"] if newest else None
    if saved and (saved <= most or settings.deterministic):
        return saved
    length = typical_length(data, prepared.objective)
    rows = prepared.objective.rows_per_example
    size_within = partial(automatic_micro_batch_size, prepared.accelerator, prepared.model, settings, length, rows=rows)
    size = size_within(most)
    if settings.deterministic and size < size_within(math.inf):
        note(f"memory limits the micro-batches. For the same bits on other processes, give --micro-batch-size {size}.")
    return size


def examples_that_fit(prepared: Prepared, data: Any) -> int:
    """How many long examples one pass can take on every rank, and at least 1.

    It goes by the device's whole memory, not by what is free just now, so that equal machines choose alike.
    """
    accelerator = prepared.accelerator
    objective = prepared.objective

    def measure() -> int:
        held = _held_bytes(accelerator, prepared.wrapped)
        sample = fetch(data, list(spread(len(data), 256)))
        longest = max(sample, key=objective.length)

        def saved_by(count: int) -> int:
            return _saved_bytes(prepared, objective.collate([objective.augment(longest, 0)] * count))

        try:
            # In the difference, casts of the weights cancel. But three long examples are more than a pass would take.
            is_long = accelerator.device.type == "cpu" and 2 * objective.length(longest) > CPU_TOKENS_PER_PASS
            saved = saved_by(1) if is_long else max(0, saved_by(3) - saved_by(2))  # batch norm refuses one alone
        except (RuntimeError, MemoryError) as error:
            if prepared.settings.shard or not is_out_of_memory(error):
                raise
            return 1
        count = max(1, int((USABLE_SHARE * _capacity(accelerator) - held) / (PEAK_OVER_SAVED * saved or 1)))
        if prepared.fast_paths.unpadding is None:
            return count
        lengths = [objective.length(example) for example in sample]
        batch_size = prepared.settings.batch_size * objective.rows_per_example
        return max(count, _examples_within(count * max(lengths), lengths, batch_size))

    with prepared.trial(), explained("on a trial batch"):
        return min(on_all(accelerator, measure))


def _examples_within(tokens: int, lengths: list[int], batch_size: int) -> int:
    """How many of a batch's longest examples have at most so many real tokens, in a heavy batch of such `lengths`.

    Heavy is taken as drawn from the longer half alone.
    """
    longer = sorted(lengths, reverse=True)[: math.ceil(len(lengths) / 2)]
    batch = (longer[place * len(longer) // batch_size] for place in range(batch_size))
    return sum(total <= tokens for total in accumulate(batch))


def _held_bytes(accelerator: Accelerator, module: nn.Module) -> int:
    """What this rank needs whatever the micro-batch size."""

    def whole(part: nn.Module) -> int:
        return sum(weight.numel() * weight.element_size() for weight in part.parameters())

    copies = 3 + (find_ddp(module) is not None)  # a gradient, two moments, and DDP's bucket
    held = sum(local(weight).nbytes * (1 + copies * weight.requires_grad) for weight in module.parameters())
    if accelerator.native_amp:  # the casts
        held += sum(2 * weight.numel() for weight in module.parameters() if weight.element_size() == 4)
    shards = shards_of(module)
    if shards is not None:  # what is gathered at once, and its gradients
        blocks = sorted(map(whole, shards.blocks))
        held += 2 * (whole(shards) - sum(blocks[:-2])) if shards.reshards else 2 * whole(shards)
    return held


def _capacity(accelerator: Accelerator) -> float:
    if accelerator.device.type in ("cuda", "xpu"):
        return torch.get_device_module(accelerator.device).get_device_properties(accelerator.device).total_memory
    return usable_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", accelerator.num_processes))


def _saved_bytes(prepared: Prepared, batch: Any) -> int:
    """What a forward pass keeps for the backward pass, less the weights."""
    sizes: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(private.viewed_tensor(tensor), nn.Parameter)
        if tensor.layout == torch.strided and not is_weight:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()  # the objective may take gradients of its own

    with torch.autograd.graph.saved_tensors_hooks(count, lambda kept: kept), torch.compiler.set_stance("force_eager"):
        prepared.trial_pass(batch)
    return sum(sizes.values())
