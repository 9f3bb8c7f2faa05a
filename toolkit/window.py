"""A window is the list of batches that one process runs for one optimizer update."""

import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, SkipBatchSampler
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import derive_seed
from toolkit.base.tensors import batch_to_device
from toolkit.distributed.ranks import on_main

Seed = TypeVar("Seed", int, int | None)


class BatchInfo(NamedTuple):
    """How one batch of a window counts.

    real_rows: the number of leading rows that count, or None for all. A filler has 0, and only keeps processes in step.
    rows: the number of examples, if known.
    seed: the seed of its forward and backward pass. None leaves the generators alone.
    positions: the indices of its rows in their data, or None if the batches come in order.
    sources: for each source of a mixture, which rows are from it.
    """

    real_rows: int | None = None
    rows: int | None = None
    seed: int | None = None
    positions: Sequence[int] | None = None
    sources: Mapping[str, Sequence[bool]] | None = None

    @property
    def is_filler(self) -> bool:
        return self.real_rows == 0


class Window(list[Any]):
    """A list of batches that knows which of them are fillers. Every process's has the same length.

    To alter a batch, assign to its place, `window[i] = ...`: a new list would count the fillers as data.
    """

    def __init__(
        self, batches: Iterable[Any] = (), info: Iterable[BatchInfo] = (), tokens: int = 0, digest: int = 0
    ) -> None:
        super().__init__(batches)
        self.info = list(info)
        self.tokens = tokens  # The number of tokens on all processes, without padding.
        self.digest = digest  # A digest of the indices, which must be equal on all processes.
        self.draw = 0  # This numbers the noise of the next `backward`, which then adds 1.
        self.seed = 0  # A seed that is the same on all processes.
        self.is_repeat = False  # Whether the previous step had the same examples.

    def drawn(self, seed: Seed) -> Seed:
        """Return what the window's own seed, or the seed of one of its batches, becomes in the present draw."""
        return derive_seed(seed, self.draw) if self.draw and seed is not None else seed


def deal(numbers: range, seed: int | None, rank: int, processes: int) -> list[tuple[int, BatchInfo]]:
    """Share an update's batches among the processes, and return the number and info of each of this one's passes.

    A pass is seeded by its batch's number, whichever process makes it. A process that runs short gets a filler.
    """
    passes = []
    for place in range(rank, math.ceil(len(numbers) / processes) * processes, processes):
        number = numbers[min(place, len(numbers) - 1)]
        pass_seed = None if seed is None else derive_seed(seed, "pass", number)
        passes.append((number, BatchInfo(None if place < len(numbers) else 0, seed=pass_seed)))
    return passes


def draw_seed(accelerator: Accelerator) -> int:
    """Return a new seed that follows from the main process's `torch.manual_seed`.

    It comes from the generator's seed, which is then moved on. A number drawn from the generator would depend on the
    process count, since `prepare` draws from it only on several processes.
    """
    seed = torch.initial_seed()
    torch.default_generator.manual_seed(derive_seed(seed, "next"))
    return on_main(accelerator, lambda: derive_seed(seed, "drawn"))


def as_window(accelerator: Accelerator, batches: Sequence[Any]) -> Window:
    """Return the window for one call of `backward`. A plain list is taken to come from a prepared loader."""
    if not isinstance(batches, list) or not batches:
        raise ToolkitError("backward takes a list of batches. For a single one, pass [batch].")
    if not isinstance(batches, Window):
        numbers = range(len(batches) * accelerator.num_processes)
        passes = deal(numbers, draw_seed(accelerator), accelerator.process_index, accelerator.num_processes)
        window = Window(batches, [info for _, info in passes])
        window.info[-1] = window.info[-1]._replace(real_rows=_real_rows_now(accelerator))
        return window
    if len(batches) != len(batches.info):
        raise ToolkitError("Batches were added to the window or taken from it. Replace them in place only.")
    return batches


def _real_rows_now(accelerator: Accelerator) -> int | None:
    """Return how many rows of a prepared loader's current batch are not repeats, or None if none is repeated."""
    state = accelerator.gradient_state
    rank = accelerator.process_index
    processes = accelerator.num_processes
    if processes == 1 or not state.end_of_dataloader:
        return None
    loader = state.active_dataloader
    if isinstance(loader, DataLoaderDispatcher):
        return None if loader.drop_last else max(0, state.remainder - rank * math.ceil(state.remainder / processes))
    shard = loader.batch_sampler
    if isinstance(shard, SkipBatchSampler):
        shard = shard.batch_sampler
    if not isinstance(shard, BatchSamplerShard) or shard.drop_last or not shard.even_batches:
        return None
    if type(shard.batch_sampler) is not BatchSampler:
        return None if rank < (len(shard.batch_sampler) % processes or processes) else 0
    left = len(shard.batch_sampler.sampler) % loader.total_batch_size  # type: ignore[arg-type]
    return max(0, left - rank * loader.total_batch_size // processes) if left else None


def fetch(dataset: Any, indices: list[int]) -> list[Any]:
    """Read the examples at `indices`, in one call if the data set allows it."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


class WindowStream(IterableDataset[Window]):
    """An iterable that a `DataLoader` accepts as its data set or its sampler."""

    def __init__(self, windows: Iterable[Any]) -> None:
        self.windows = windows

    def __iter__(self) -> Iterator[Window]:
        return iter(self.windows)


def window_loader(source: Any, **options: Any) -> DataLoader[Window]:
    """Return a loader over a data set whose items are whole windows.

    It batches by one because `skip_first_batches` needs a batch size. It has its own generator because starting a
    loader otherwise draws from the global generator, which would shift a resumed run's dropout.
    """
    return DataLoader(source, batch_size=1, collate_fn=itemgetter(0), generator=torch.Generator(), **options)


def on_device(accelerator: Accelerator, windows: Iterable[Window]) -> Generator[Window, None, None]:
    for window in windows:
        if accelerator.device_placement:
            window[:] = batch_to_device(list(window), accelerator.device)
        yield window
