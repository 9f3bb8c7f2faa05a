"""A user's own `DataLoader`, cut into windows and shared among the processes in whole batches.

An epoch is read in three stages. Every process reads the whole sampler (`_order`), numbers the batches and takes its
share of each update (`_plan`), and loads only that share (`_load`). A batch's number seeds its loading and its forward
pass, so neither depends on the process count, the workers or a resume.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice, tee
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard, SeedableRandomSampler, SkipBatchSampler
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from toolkit.base import private
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.base.seeds import RandomState, derive_seed, seed_all, seeded
from toolkit.distributed.ranks import DIFFERENT_DATA, Call, on_all, on_main, roll_call
from toolkit.window import Window, WindowStream, deal, draw_seed, fetch, on_device, window_loader

WORKER_OPTIONS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
BATCHES_PER_SEED = 1024  # Seeding a sampler only this often keeps skipping cheap.
ENDED = object()  # This stands for a batch of a presplit stream that has run out.


@dataclass(eq=False)
class Windows(Iterator[Window]):
    """An iterator of windows that has a length, for schedulers and progress bars."""

    windows: Iterator[Window]
    length: Callable[[], int]

    def __next__(self) -> Window:
        return next(self.windows)

    def __len__(self) -> int:
        return self.length()

    def __bool__(self) -> bool:
        return True


def windows(
    accelerator: Accelerator,
    loader: DataLoader[Any],
    accumulation: int | None = None,
    *,
    batches_per_update: int | None = None,
    presplit: bool = False,
) -> Windows:
    """Return one epoch of `loader`, as lists of batches for `backward`. The last update may have fewer batches.

    An update has `batches_per_update` batches over all processes, or else `accumulation` (by default 1) on each.
    The epoch is the one that `set_epoch` has set, and moves on by one afterwards.
    `presplit` says that the loader is a stream which gives each process a part of its own, of any length.
    """
    shard = LoaderShard(accelerator, loader, accumulation, batches_per_update, presplit=presplit)

    def one_epoch() -> Iterator[Window]:
        cursor = Cursor(shard.current_epoch())
        try:
            cursor.seed, cursor.noise_seed = shard.draw_seeds()
            yield from on_device(accelerator, shard.read(cursor))
        finally:
            shard.set_epoch(cursor.epoch + 1)

    return Windows(one_epoch(), shard.windows_per_epoch)


@dataclass
class Cursor:
    """A place in a loader. It means the same on any number of processes."""

    epoch: int = 0
    windows: int = 0  # The number of windows handed out in this epoch.
    seed: int | None = None  # The seed of the order and the transforms.
    noise_seed: int | None = None  # The seed of the passes. With None, they draw from each process's generators.
    order: str | None = None  # A fingerprint of the epoch's first `order_length` batches.
    order_length: int = 1
    digest: int | None = None  # A digest of all indices in the windows that were handed out.


class LoaderShard:
    """This process's part of a loader, prepared or not. With `every_row`, each example is given exactly once."""

    def __init__(
        self,
        accelerator: Accelerator,
        loader: Any,
        accumulation: int | None,
        batches_per_update: int | None,
        *,
        presplit: bool,
        every_row: bool = False,
    ) -> None:
        sizes = [size for size in (accumulation, batches_per_update) if size is not None]
        if len(sizes) > 1 or min(sizes, default=1) < 1:
            raise ToolkitError("Pass either batches_per_update (over all processes) or accumulation, of at least 1.")
        processes = accelerator.num_processes
        self.accelerator = accelerator
        self.loader = loader
        self.every_row = every_row
        self.per_update = operator.index(batches_per_update or (accumulation or 1) * processes)
        self.cache: dict[Any, Any] = vars(loader).setdefault("_toolkit_cache", {})  # It lasts as long as the loader.

        dataset: Any = loader.dataset
        self.dataset: Any = dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset
        self.is_stream = isinstance(self.dataset, IterableDataset)
        self.is_batched = loader.batch_sampler is not None
        self.samplers = _samplers_of(loader, every_row)
        self.batch_size: int | None = getattr(self.samplers[0], "batch_size", None)
        self.drop_last = bool(getattr(self.samplers[0], "drop_last", False))

        if presplit and (not self.is_stream or self.per_update % processes):
            raise ToolkitError("presplit needs an IterableDataset, and as many batches per update on each process.")
        self.presplit = presplit and processes > 1

        self.pieces = 1  # Each of the loader's batches is cut into this many.
        self.multiple = 1  # An epoch's batches are rounded down to a multiple of this.
        self.follows_process_count = presplit
        if batches_per_update is None:  # Accelerate's `split_batches` and `drop_last` go by the process count.
            splits = any(getattr(part, "split_batches", False) for part in (loader, loader.batch_sampler))
            self.pieces = processes if splits and self.batch_size else 1
            self.multiple = processes if self.drop_last and not presplit else 1
            self.follows_process_count |= self.drop_last or splits
        elif not every_row:
            for scheduler in private.prepared(accelerator, "schedulers"):
                scheduler.split_batches = True  # Otherwise each `step()` would advance it once for every process.

    def windows_per_epoch(self) -> int:
        if not self.is_stream:
            batches = len(self.samplers[0]) * self.pieces
        elif hasattr(self.dataset, "__len__") and self.loader.num_workers <= 1 and not self.presplit:
            batches = len(self._stream_loader(self.dataset))
        else:
            raise TypeError("The number of a stream's windows is not known. Give progress.windows steps=.")
        return math.ceil((batches - batches % self.multiple) / self.per_update)

    def layout(self) -> dict[str, int | None]:
        """Return the values that a cursor in this loader depends on."""
        has_size = hasattr(self.dataset, "__len__") and not self.presplit
        return {
            "batch size": self.batch_size,
            "number of examples": len(self.dataset) if has_size else None,
            "split of each batch": self.pieces,
            "number of batches per update": self.per_update,
        }

    def current_epoch(self) -> int:
        """Return the epoch of the sampler or the data set, or else the one that Accelerate keeps in the loader."""
        for part in [*self.samplers, self.dataset]:
            if hasattr(part, "set_epoch") and isinstance(getattr(part, "epoch", None), int):
                return part.epoch
        return getattr(self.loader, "iteration", 0)

    def set_epoch(self, epoch: int) -> None:
        vars(self.loader)["iteration"] = epoch
        for part in [*self.samplers, self.dataset]:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def draw_seeds(self) -> tuple[int, int]:
        """Return seeds for the order and for the passes. The order follows the loader's own seed, if it has one."""
        roll_call(self.accelerator, Call.NEW_EPOCH)
        own = _own_seed(self.loader, self.samplers[-1])
        if self.loader.generator is not None:  # Otherwise a new loader with this generator would get the same seed.
            self.loader.generator.manual_seed(derive_seed(own or 0, "next"))
        own = on_main(self.accelerator, lambda: self.cache.setdefault("seed", own))
        seed = draw_seed(self.accelerator)
        return seed if own is None else own, seed

    def replay(self, cursor: Cursor) -> None:
        """Walk a custom sampler through the past epochs, since it may carry state from each to the next."""
        if all(type(part).__module__.startswith(("torch.", "accelerate.")) for part in self.samplers):
            return
        for epoch in range(cursor.epoch):
            self.set_epoch(epoch)
            for _ in self._order(Cursor(epoch, 0, cursor.seed, cursor.noise_seed), skipped=math.inf):
                pass

    def read(self, cursor: Cursor, *, is_stateful: bool = False) -> Iterator[Window]:
        """Skip to `cursor` now, and return the rest of its epoch. Each window moves the cursor on.

        `is_stateful` says that checkpoints hold the sampler's state. Such a sampler is never read ahead.
        """
        batches = self._order(cursor, skipped=cursor.windows * self.per_update // self.pieces)
        start = list(islice(batches, 1 if self.is_stream else cursor.order_length))
        batches = chain(start, batches)
        workers = None if self.is_stream else self._workers(cursor.epoch, is_stateful)
        if self.presplit:
            start = self._gather_starts(start)
            plans = self._plan(self._in_rounds(batches), cursor, spare=next(chain(*start), None))
        else:
            self._require_same_data(start, workers, cursor.epoch)
            plans = self._plan(batches, cursor)

        if cursor.windows:
            skipped = window_loader(WindowStream(islice(plans, cursor.windows)))
            last_digests = [plan.digest for plan in skip_first_batches(skipped, cursor.windows - 1)]
            is_same = fingerprint(start) == cursor.order and cursor.digest in (None, *last_digests)
            if not is_same and not is_stateful:
                raise ToolkitError(
                    "The loader's order is not the one that was saved, so skipping would repeat some examples and lose "
                    "others. Use the same data and sampler, and seed any generator of the sampler's own. If the "
                    "sampler reacts to training, give it state_dict and load_state_dict, and pass it in state=."
                )
        cursor.order = fingerprint(start if self.presplit else start[:1])
        cursor.order_length = 1
        return _load(plans, cursor, workers, read_ahead=not is_stateful)

    def _order(self, cursor: Cursor, skipped: float) -> Iterator[Any]:
        """Yield the batches of all processes: their indices or, for a stream, the batches themselves.

        After the first `skipped` batches, the sampler is read one update at a time, so that it can react to training.
        """
        seed = cursor.seed or 0
        epoch = cursor.epoch
        self._seed_generators(derive_seed(seed, "order", epoch), always=cursor.noise_seed is not None)
        if self.presplit:
            seed = derive_seed(seed, self.accelerator.process_index)
        with seeded(derive_seed(seed, "start", epoch)):
            source = self._start_stream(epoch) if self.is_stream else iter(self.samplers[0])

        # A sampler may draw from the global generators, so their state is kept for it from one read to the next.
        generators = RandomState()
        state: dict[str, Any] = {}
        per_seed = 1 if self.is_stream else BATCHES_PER_SEED
        per_update = self.per_update // self.pieces
        done = 0
        while True:
            wanted = max(skipped - done, per_update - done % per_update)
            size = int(min(wanted, per_seed - done % per_seed))
            with seeded(derive_seed(seed, "draw", epoch, done // per_seed)):
                if done % per_seed:
                    generators.load_state_dict(state)
                batches = list(islice(source, size))
                state = generators.state_dict()
            if not batches:
                return
            done += len(batches)
            yield from batches

    def _seed_generators(self, seed: int, always: bool) -> None:
        """Seed the generators of the samplers and the data set.

        On several processes, `prepare` gives a sampler a generator. For the same order on one process, one of PyTorch's
        samplers gets a generator here, and with `always` so does any other.
        """
        rows = self.samplers[-1]
        is_stock = type(self.samplers[0]) is BatchSampler and type(rows).__module__.startswith("torch.")
        if getattr(rows, "generator", False) is None and (is_stock or always):
            rows.generator = torch.Generator()
        for part in [*self.samplers, self.dataset]:
            if isinstance(getattr(part, "generator", None), torch.Generator):
                part.generator.manual_seed(seed)
            if isinstance(part, SeedableRandomSampler):
                part.initial_seed = seed

    def _plan(self, batches: Iterator[Any], cursor: Cursor, spare: Any = None) -> Iterator[Window]:
        """Yield this process's windows. The windows of an indexed data set hold jobs, which `_load` turns into batches.

        `spare` is the batch that a process runs as a filler once its presplit stream has ended.
        """
        rank = self.accelerator.process_index
        processes = self.accelerator.num_processes
        if self.pieces > 1 and self.batch_size and not self.is_stream:
            size = self.batch_size // self.pieces
            batches = (batch[start : start + size] for batch in batches for start in range(0, len(batch), size))
        noise_seed = None if cursor.noise_seed is None else derive_seed(cursor.noise_seed, "epoch", cursor.epoch)
        load_seed = derive_seed(cursor.seed or 0, "load", cursor.epoch)
        first_batches: list[Any] = []  # As in Accelerate, fillers repeat the epoch's first batches.
        seen: set[Any] = set()
        digest = 0
        for first in count(0, self.per_update):
            update = list(islice(batches, self.per_update))
            update = update[: len(update) - len(update) % self.multiple]
            if not update:
                return
            first_batches += update[: processes - len(first_batches)]
            if not self.is_stream:
                digest = derive_seed(digest, fingerprint(update))
                if self.every_row:
                    _require_unseen(chain(*update) if self.is_batched else update, seen)

            plan = Window(digest=digest)
            for number, info in deal(range(first, first + len(update)), noise_seed, rank, processes):
                batch = update[number - first]
                if batch is ENDED:
                    batch = spare
                    info = info._replace(real_rows=0)
                elif info.is_filler:
                    number = (rank - len(update)) % processes % len(first_batches)
                    batch = first_batches[number]
                if not self.is_stream:
                    info = info._replace(rows=len(batch) if self.is_batched else None)
                    batch = _Job(batch, derive_seed(load_seed, number), cursor.epoch)
                plan.append(batch)
                plan.info.append(info)
            yield plan

    def _require_same_data(self, start: list[Any], workers: Any, epoch: int) -> None:
        """Check that the epoch begins alike on all processes. `backward` and `evaluate` compare the later indices."""
        if self.accelerator.num_processes == 1:
            return
        roll_call(self.accelerator, Call.NEW_EPOCH)

        def describe() -> tuple[str, set[str]]:
            if self.is_stream or not start or self.cache.get("is_same"):
                return fingerprint(start), set()
            # The examples are loaded twice, because a transform with its own generator makes them incomparable.
            return fingerprint(start, self.layout()), set(_run_jobs(workers, [_Job(start[0], None, epoch)] * 2))

        orders, contents = zip(*on_all(self.accelerator, describe), strict=True)
        are_comparable = all(len(content) == 1 for content in contents)
        if len(set(orders)) > 1 or (are_comparable and len(set().union(*contents)) > 1):
            raise ToolkitError(DIFFERENT_DATA)
        self.cache["is_same"] = True

    def _gather_starts(self, start: list[Any]) -> list[Any]:
        """Return how every process's presplit stream begins, and refuse streams that all begin alike."""
        starts = on_all(self.accelerator, lambda: start)
        if start and len(set(map(fingerprint, starts))) == 1:
            raise ToolkitError("With presplit, every process would train on the same rows. Leave it out.")
        return starts

    def _in_rounds(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Repeat each batch of a presplit stream, so that `_plan` deals it to this process, until all streams end."""
        while True:
            own = next(batches, ENDED)
            call = Call.END_OF_STREAM if own is ENDED else Call.OWN_BATCH
            if Call.OWN_BATCH not in roll_call(self.accelerator, call, {Call.OWN_BATCH, Call.END_OF_STREAM}):
                return
            yield from [own] * self.accelerator.num_processes

    def _workers(self, epoch: int, is_stateful: bool) -> DataLoader[Any]:
        """Return a loader that runs jobs. Evaluation has its own, since it may come in the middle of an epoch."""
        # A stateful sampler starts this loader anew for every window.
        persistent = self.loader.persistent_workers or (is_stateful and self.loader.num_workers > 0)
        source = _Batches(self.dataset, self.loader.collate_fn, self.is_batched, epoch)
        loader = window_loader(source, sampler=WindowStream(()), persistent_workers=persistent, **self._options())
        return self.cache.setdefault(("workers", self.every_row), loader) if self.loader.persistent_workers else loader

    def _start_stream(self, epoch: int) -> Iterator[Any]:
        if not self.loader.persistent_workers:
            return iter(self._stream_loader(self.dataset))
        loader = self._stream_loader(_PersistentStream(self.dataset, epoch), persistent_workers=True)
        loader = self.cache.setdefault(("workers", self.every_row, self.pieces), loader)
        seed = torch.empty((), dtype=torch.int64).random_()  # A new loader would draw its workers' seed like this.
        loader.dataset.epoch_and_seed[:] = torch.tensor([epoch, seed])
        return iter(loader)

    def _stream_loader(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        batch_size = self.batch_size and self.batch_size // self.pieces
        options |= self._options()
        return DataLoader(dataset, batch_size, collate_fn=self.loader.collate_fn, drop_last=self.drop_last, **options)

    def _options(self) -> dict[str, Any]:
        options = {name: getattr(self.loader, name) for name in WORKER_OPTIONS}
        return options | {"worker_init_fn": partial(_start_worker, self.loader.worker_init_fn)}


def _samplers_of(loader: DataLoader[Any], every_row: bool) -> list[Any]:
    """Return the sampler of batches as it was before `prepare`, and any sampler of rows inside it."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if isinstance(sampler, SkipBatchSampler):
        raise ToolkitError("This loader already skips batches. Pass the whole one; toolkit.resume does the skipping.")
    if isinstance(sampler, BatchSamplerShard):
        sampler = sampler.batch_sampler
        if sampler is None:
            raise ToolkitError("accelerator.prepare loses the sampler when batch_size=None. Pass it unprepared.")
    rows: Any = getattr(sampler, "sampler", None)
    if any(isinstance(part, data.DistributedSampler) and part.num_replicas > 1 for part in (sampler, rows)):
        raise ToolkitError("The loader's DistributedSampler would split the data twice. Use shuffle=True instead.")
    if every_row and type(sampler) is BatchSampler:
        rows = _without_draws(rows)
        sampler = BatchSampler(rows, sampler.batch_size, drop_last=False)
    elif every_row:
        sampler = _without_draws(sampler)
        if getattr(sampler, "drop_last", False):
            sampler = copy(sampler)
            sampler.drop_last = False
        if isinstance(rows, data.WeightedRandomSampler | data.RandomSampler) and len(rows) < len(_without_draws(rows)):
            raise ToolkitError("The loader's sampler draws only some of the rows. Evaluate with no sampler.")
    return [part for part in (sampler, rows) if part is not None]


def _without_draws(sampler: Any) -> Any:
    """Return the rows that one of PyTorch's random samplers draws from, in order. Return any other sampler as it is."""
    if isinstance(sampler, data.WeightedRandomSampler):
        if not sampler.weights.all():
            raise ToolkitError("The loader's sampler gives some rows no weight. Evaluate with no sampler.")
        return range(len(sampler.weights))
    if isinstance(sampler, data.RandomSampler):
        return range(len(sampler.data_source))
    return sampler.indices if isinstance(sampler, data.SubsetRandomSampler) else sampler


def _require_unseen(indices: Iterable[Any], seen: set[Any]) -> None:
    for index in indices:
        is_number = hasattr(index, "__index__") and not getattr(index, "ndim", 0)
        key = int(index) if is_number else fingerprint(index)
        if key in seen:
            raise ToolkitError(f"The loader's sampler would have row {index} scored twice. Evaluate with no sampler.")
        seen.add(key)


def _own_seed(loader: DataLoader[Any], sampler: Any) -> int | None:
    """Return the seed that the user gave the loader or its sampler, if any."""
    if isinstance(sampler, SeedableRandomSampler):
        return sampler.initial_seed
    if loader.generator is not None:
        return loader.generator.initial_seed()
    generator = getattr(sampler, "generator", None)
    # On several processes, `prepare` gives the sampler a generator with a random 63-bit seed.
    if isinstance(generator, torch.Generator) and generator.initial_seed() < 2**32:
        return generator.initial_seed()
    return None


class _Job(NamedTuple):
    """A batch to load. With no `seed`, the result is the fingerprint of its examples."""

    indices: Any
    seed: int | None
    epoch: int


def _load(plans: Iterator[Window], cursor: Cursor, workers: Any, read_ahead: bool) -> Iterator[Window]:
    """Turn the jobs in each window into batches, and move the cursor on. A stream has no jobs and no `workers`."""
    loaded = None
    if workers is not None and read_ahead:
        plans, ahead = tee(plans)
        loaded = _run_jobs(workers, chain.from_iterable(ahead))
    for plan in plans:
        batches: Iterable[Any] = plan
        if workers is not None:
            batches = _run_jobs(workers, plan) if loaded is None else islice(loaded, len(plan))
        window = Window(batches, plan.info, digest=plan.digest)
        cursor.windows += 1
        cursor.digest = plan.digest
        yield window


def _run_jobs(workers: Any, jobs: Iterable[_Job]) -> Iterator[Any]:
    workers.sampler.windows = jobs
    return iter(workers)


def _start_worker(worker_init_fn: Any, worker: int) -> None:
    """Show the user's code its own data set in `get_worker_info()`."""
    info: Any = data.get_worker_info()
    if isinstance(info.dataset, _Batches | _PersistentStream):
        object.__setattr__(info, "dataset", info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker)


@dataclass
class _Batches(Dataset[Any]):
    """A data set that is indexed by jobs, and whose items are whole batches."""

    dataset: Any
    collate: Any
    is_batched: bool
    epoch: int

    def __getitem__(self, job: _Job) -> Any:
        if job.epoch != self.epoch and hasattr(self.dataset, "set_epoch"):  # A persistent worker has its own copy.
            self.dataset.set_epoch(job.epoch)
        self.epoch = job.epoch
        with seeded(job.seed or 0):
            examples = fetch(self.dataset, job.indices) if self.is_batched else self.dataset[job.indices]
            return fingerprint(examples) if job.seed is None else self.collate(examples)


class _PersistentStream(IterableDataset[Any]):
    """A stream in persistent workers, which get each epoch's number and seed through shared memory."""

    def __init__(self, dataset: Any, epoch: int) -> None:
        self.dataset = dataset
        self.epoch = epoch
        self.epoch_and_seed = torch.zeros(2, dtype=torch.int64).share_memory_()

    def __iter__(self) -> Iterator[Any]:
        epoch, seed = self.epoch_and_seed.tolist()
        if epoch != self.epoch and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        self.epoch = epoch
        seed_all(seed + getattr(data.get_worker_info(), "id", 0))
        return iter(self.dataset)
