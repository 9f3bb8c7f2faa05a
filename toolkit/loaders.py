"""A user's own `DataLoader`, cut into windows and shared among the processes in whole batches.

Every process reads the whole sampler, numbers its batches, and only then takes its share. A batch's number seeds its
loading and its forward pass, so neither depends on the process count, the workers or a resume.
"""

import math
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
from toolkit.window import Window, WindowStream, deal, draw_seed, on_device, window_loader

WORKER_OPTIONS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
BATCHES_PER_SEED = 1024  # of a sampler. Seeding once for this many keeps skipping cheap
ENDED = object()  # stands for a batch of a presplit stream that has run out


class Windows(Iterator[Window]):
    """Windows that have a length, for schedulers and progress bars. Those of a stream of unknown size have none."""

    def __init__(self, windows: Iterator[Window], length: Callable[[], int]) -> None:
        self._windows = windows
        self._length = length

    def __next__(self) -> Window:
        return next(self._windows)

    def __len__(self) -> int:
        return self._length()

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
    windows: int = 0  # handed out in this epoch
    seed: int | None = None  # of the order and the transforms
    noise_seed: int | None = None  # of the passes. None leaves them to each process's own generators
    order: str | None = None  # a fingerprint of the epoch's first `order_length` batches
    order_length: int = 1
    digest: int | None = None  # of all indices in those windows


class _Job(NamedTuple):
    """A batch to load. With no `seed`, the result is the fingerprint of its examples."""

    indices: Any
    seed: int | None
    epoch: int


class LoaderShard:
    """This process's part of a loader, prepared or not. With `every_row`, it gives each example exactly once."""

    def __init__(
        self,
        accelerator: Accelerator,
        loader: Any,
        accumulation: int | None = None,
        batches_per_update: int | None = None,
        *,
        every_row: bool = False,
        presplit: bool = False,
    ) -> None:
        processes = accelerator.num_processes
        if not isinstance(loader, DataLoader):
            raise ToolkitError(f"Expected a torch DataLoader, not a {type(loader).__name__}. Wrap the data in one.")
        if accumulation is not None and batches_per_update is not None:
            raise ToolkitError("Pass batches_per_update (over all processes) or accumulation (on each), not both.")
        for name, value in (("accumulation", accumulation), ("batches_per_update", batches_per_update)):
            if value is not None and not (hasattr(value, "__index__") and value >= 1):
                raise ToolkitError(f"{name} must be a whole number of at least 1, not {value!r}.")
        self.accelerator = accelerator
        self.loader = loader
        self.every_row = every_row
        self.per_update = int(batches_per_update or (accumulation or 1) * processes)
        dataset: Any = loader.dataset
        self.dataset: Any = dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset
        self.is_stream = isinstance(self.dataset, IterableDataset)
        if presplit and not self.is_stream:
            raise ToolkitError("presplit is for an IterableDataset. Give every process the whole of an indexed one.")
        if presplit and self.per_update % processes:
            raise ToolkitError(f"With presplit, batches_per_update must be a multiple of the {processes} processes.")
        self.presplit = presplit and processes > 1
        self.is_batched = loader.batch_sampler is not None
        self.samplers = _samplers_of(loader, every_row)
        self.batch_size: int | None = getattr(self.samplers[0], "batch_size", None)
        self.drop_last = bool(getattr(self.samplers[0], "drop_last", False))
        # Accelerate's `split_batches` and `drop_last` go by the process count, which `batches_per_update` must not.
        self.round = 1 if batches_per_update or self.presplit or not self.drop_last else processes
        splits = any(getattr(part, "split_batches", False) for part in (loader, loader.batch_sampler))
        self.pieces = processes if splits and self.batch_size and not batches_per_update else 1
        self.follows_process_count = presplit or (not batches_per_update and (self.drop_last or splits))
        if batches_per_update and not every_row:
            for scheduler in private.prepared(accelerator, "schedulers"):
                scheduler.split_batches = True  # Or each `step()` would advance it once for every process.
        self.kept: dict[Any, Any] = vars(loader).setdefault("_toolkit_kept", {})  # from one call to the next

    def read(self, cursor: Cursor, *, is_stateful: bool = False) -> Iterator[Window]:
        """Skip to `cursor` now, and return the rest of its epoch. Each window moves the cursor on.

        A sampler that `is_stateful` is never read ahead, and may give other batches as it is skipped than it once did.
        """
        batches = self._global_batches(cursor, at_once=cursor.windows * self.per_update // self.pieces)
        start = list(islice(batches, 1 if self.is_stream else cursor.order_length))
        batches = chain(start, batches)
        workers = None if self.is_stream else self._workers(cursor.epoch, is_stateful)
        filler = None
        if self.presplit:
            own = start
            start = on_all(self.accelerator, lambda: own)
            if own and len(set(map(fingerprint, start))) == 1:
                raise ToolkitError("With presplit, every process would train on the same rows. Leave it out.")
            filler = next(chain(*start), None)
            batches = self._in_rounds(batches)
        elif self.accelerator.num_processes > 1:
            self._require_same_data(start, workers, cursor.epoch)
        plans = self._plan(batches, cursor, filler)
        if cursor.windows:
            skipped = window_loader(WindowStream(islice(plans, cursor.windows)))
            digests = [plan.digest for plan in skip_first_batches(skipped, cursor.windows - 1)]
            is_same = fingerprint(start) == cursor.order and cursor.digest in (None, *digests)
            if not is_same and not is_stateful:
                raise ToolkitError(
                    "The loader's order is not the one that was saved, so skipping would repeat some examples and lose "
                    "others. Use the same data and sampler, and seed any generator of the sampler's own. If the "
                    "sampler reacts to training, give it state_dict and load_state_dict, and pass it in state=."
                )
        cursor.order, cursor.order_length = fingerprint(start if self.presplit else start[:1]), 1
        return self._load(plans, cursor, workers, is_stateful)

    def windows_per_epoch(self) -> int:
        if self.presplit or (self.is_stream and (self.loader.num_workers > 1 or not hasattr(self.dataset, "__len__"))):
            raise TypeError("The number of a stream's windows is not known. Give progress.windows steps=.")
        batches = len(self._stream_loader(self.dataset)) if self.is_stream else len(self.samplers[0]) * self.pieces
        return math.ceil((batches - batches % self.round) / self.per_update)

    def layout(self) -> dict[str, int | None]:
        """Return what a cursor in this loader depends on."""
        size = len(self.dataset) if hasattr(self.dataset, "__len__") and not self.presplit else None
        layout = {"batch size": self.batch_size, "number of examples": size, "split of each batch": self.pieces}
        return layout | {"number of batches per update": self.per_update}

    def current_epoch(self) -> int:
        """The sampler's or the data set's, if it tells. Otherwise the loader's `iteration`, as Accelerate keeps it."""
        told = (getattr(part, "epoch", None) for part in [*self.samplers, self.dataset] if hasattr(part, "set_epoch"))
        return next((epoch for epoch in told if isinstance(epoch, int)), getattr(self.loader, "iteration", 0))

    def set_epoch(self, epoch: int) -> None:
        vars(self.loader)["iteration"] = epoch
        for part in [*self.samplers, self.dataset]:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def draw_seeds(self) -> tuple[int, int]:
        """Return seeds for the order and for the passes. The order follows the loader's own seed, if it has one."""
        roll_call(self.accelerator, Call.NEW_EPOCH)
        sampler = self.samplers[-1]
        generator = self.loader.generator or getattr(sampler, "generator", None)
        own = generator.initial_seed() if isinstance(generator, torch.Generator) else None
        if isinstance(sampler, SeedableRandomSampler):
            own = sampler.initial_seed
        elif own is not None and own >= 2**32 and generator is not self.loader.generator:
            own = None  # `prepare` makes such a generator, with a random 63-bit seed, but only on several processes
        if self.loader.generator is not None:  # Or a new loader with this generator would get the same seed.
            self.loader.generator.manual_seed(derive_seed(own or 0, "next"))
        own = on_main(self.accelerator, lambda: self.kept.setdefault("seed", own))
        seed = draw_seed(self.accelerator)
        return seed if own is None else own, seed

    def replay(self, cursor: Cursor) -> None:
        """Walk a custom sampler through the past epochs, since it may carry state from each to the next."""
        if any(not type(part).__module__.startswith(("torch.", "accelerate.")) for part in self.samplers):
            for epoch in range(cursor.epoch):
                self.set_epoch(epoch)
                for _ in self._global_batches(Cursor(epoch, 0, cursor.seed, cursor.noise_seed), at_once=math.inf):
                    pass

    def _global_batches(self, cursor: Cursor, at_once: float) -> Iterator[Any]:
        """Yield every process's batches: their indices or, for a stream, the batches themselves.

        After the first `at_once`, the sampler is read one update at a time, so it can react to training.
        """
        seed, epoch, rows = cursor.seed or 0, cursor.epoch, self.samplers[-1]
        is_stock = type(self.samplers[0]) is BatchSampler and type(rows).__module__.startswith("torch.")
        if getattr(rows, "generator", False) is None and (is_stock or cursor.noise_seed is not None):
            rows.generator = torch.Generator()  # as `prepare` does on several processes
        for part in [*self.samplers, self.dataset]:
            if isinstance(getattr(part, "generator", None), torch.Generator):
                part.generator.manual_seed(derive_seed(seed, "order", epoch))
            if isinstance(part, SeedableRandomSampler):
                part.initial_seed = derive_seed(seed, "order", epoch)
        if self.presplit:
            seed = derive_seed(seed, self.accelerator.process_index)
        with seeded(derive_seed(seed, "start", epoch)):
            source = self._start_stream(epoch) if self.is_stream else iter(self.samplers[0])
        per_seed = 1 if self.is_stream else BATCHES_PER_SEED
        per_update = self.per_update // self.pieces
        generators, done = RandomState(), 0
        state: dict[str, Any] = {}
        while True:
            end = min(done - done % per_seed + per_seed, max(at_once, done - done % per_update + per_update))
            with seeded(derive_seed(seed, "draw", epoch, done // per_seed)):
                if done % per_seed:
                    generators.load_state_dict(state)
                batches = list(islice(source, int(end) - done))
                state = generators.state_dict()
            if not batches:
                return
            done += len(batches)
            yield from batches

    def _in_rounds(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield each batch of a presplit stream once for every process, until all the streams have run out."""
        while True:
            own = next(batches, ENDED)
            call = Call.END_OF_STREAM if own is ENDED else Call.OWN_BATCH
            if Call.OWN_BATCH not in roll_call(self.accelerator, call, {Call.OWN_BATCH, Call.END_OF_STREAM}):
                return
            yield from [own] * self.accelerator.num_processes

    def _plan(self, batches: Iterator[Any], cursor: Cursor, filler: Any) -> Iterator[Window]:
        """Yield this process's windows. Those of an indexed data set hold jobs, which `_load` turns into batches."""
        rank, processes = self.accelerator.process_index, self.accelerator.num_processes
        if self.pieces > 1 and self.batch_size and not self.is_stream:
            size = self.batch_size // self.pieces
            batches = (batch[start : start + size] for batch in batches for start in range(0, len(batch), size))
        seed = None if cursor.noise_seed is None else derive_seed(cursor.noise_seed, "epoch", cursor.epoch)
        load_seed = derive_seed(cursor.seed or 0, "load", cursor.epoch)
        fillers: list[tuple[int, Any]] = []  # the epoch's first batches
        seen: set[Any] = set()
        digest = 0
        for first in count(0, self.per_update):
            group = list(islice(batches, self.per_update))
            del group[len(group) - len(group) % self.round :]
            if not group:
                return
            fillers += islice(enumerate(group, first), processes - len(fillers))
            if not self.is_stream:
                digest = derive_seed(digest, fingerprint(group))
                if self.every_row:
                    _require_unseen(chain(*group) if self.is_batched else group, seen)
            plan = Window(digest=digest)
            for number, info in deal(range(first, first + len(group)), seed, rank, processes):
                batch = group[number - first]
                if batch is ENDED:
                    batch, info = filler, info._replace(real_rows=0)
                elif info.is_filler:
                    number, batch = fillers[(rank - len(group)) % processes % len(fillers)]
                plan.append(batch if self.is_stream else _Job(batch, derive_seed(load_seed, number), cursor.epoch))
                plan.info.append(info._replace(rows=len(batch)) if self.is_batched and not self.is_stream else info)
            yield plan

    def _load(self, plans: Iterator[Window], cursor: Cursor, workers: Any, is_stateful: bool) -> Iterator[Window]:
        if workers is not None and not is_stateful:
            plans, ahead = tee(plans)
            loaded = _run_jobs(workers, chain.from_iterable(ahead))
        for plan in plans:
            if workers is None or is_stateful:
                loaded = iter(plan) if workers is None else _run_jobs(workers, plan)
            window = Window(islice(loaded, len(plan)), plan.info, digest=plan.digest)
            cursor.windows, cursor.digest = cursor.windows + 1, plan.digest
            yield window

    def _require_same_data(self, start: list[Any], workers: Any, epoch: int) -> None:
        """Compare how the epoch begins. `backward` and `evaluate` compare the indices that follow."""
        roll_call(self.accelerator, Call.NEW_EPOCH)

        def describe() -> tuple[str, set[str]]:
            if self.is_stream or not start or self.kept.get("is_same"):
                return fingerprint(start), set()
            return fingerprint(start, self.layout()), set(_run_jobs(workers, [_Job(start[0], None, epoch)] * 2))

        orders, contents = zip(*on_all(self.accelerator, describe), strict=True)
        repeatable = all(len(content) == 1 for content in contents)  # not so under a transform's own generator
        if len(set(orders)) > 1 or (repeatable and len(set().union(*contents)) > 1):
            raise ToolkitError(DIFFERENT_DATA)
        self.kept["is_same"] = True

    def _workers(self, epoch: int, is_stateful: bool) -> DataLoader[Any]:
        """Return a loader of jobs. Evaluation has its own, since it may come in the middle of an epoch."""
        stays = self.loader.persistent_workers or (is_stateful and self.loader.num_workers > 0)
        source = _Batches(self.dataset, self.loader.collate_fn, self.is_batched, epoch)
        loader = window_loader(source, sampler=WindowStream(()), persistent_workers=stays, **self._worker_options())
        return self.kept.setdefault(("workers", self.every_row), loader) if self.loader.persistent_workers else loader

    def _start_stream(self, epoch: int) -> Iterator[Any]:
        if not self.loader.persistent_workers:
            return iter(self._stream_loader(self.dataset))
        fresh = self._stream_loader(_Restarts(self.dataset, epoch), persistent_workers=True)
        loader = self.kept.setdefault(("workers", self.every_row, self.pieces), fresh)
        loader.dataset.start[:] = torch.tensor([epoch, torch.empty((), dtype=torch.int64).random_()])
        return iter(loader)

    def _stream_loader(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        options |= self._worker_options() | {"collate_fn": self.loader.collate_fn, "drop_last": self.drop_last}
        return DataLoader(dataset, self.batch_size and self.batch_size // self.pieces, **options)

    def _worker_options(self) -> dict[str, Any]:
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
    return [part for part in (sampler, rows) if part is not None]


def _without_draws(sampler: Any) -> Any:
    """Return the rows that one of PyTorch's random samplers draws from, in order. Any other is returned as it is."""
    if isinstance(sampler, data.WeightedRandomSampler):
        if not sampler.weights.all():
            raise ToolkitError(
                "The loader's WeightedRandomSampler gives some rows no weight, so it is unclear whether to score them. "
                "Evaluate on a loader with no sampler, over the data set or a Subset of it."
            )
        return range(len(sampler.weights))
    if isinstance(sampler, data.RandomSampler):
        return range(len(sampler.data_source))
    return sampler.indices if isinstance(sampler, data.SubsetRandomSampler) else sampler


def _require_unseen(indices: Iterable[Any], seen: set[Any]) -> None:
    for index in indices:
        key = int(index) if hasattr(index, "__index__") and not getattr(index, "ndim", 0) else fingerprint(index)
        if key in seen:
            raise ToolkitError(f"The loader's sampler would have row {index} scored twice. Evaluate with no sampler.")
        seen.add(key)


def _run_jobs(workers: Any, jobs: Iterable[_Job]) -> Iterator[Any]:
    workers.sampler.windows = jobs
    return iter(workers)


def _start_worker(worker_init_fn: Any, worker: int) -> None:
    """Show the user's code its own data set in `get_worker_info()`."""
    info: Any = data.get_worker_info()
    if isinstance(info.dataset, _Batches | _Restarts):
        object.__setattr__(info, "dataset", info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker)


@dataclass
class _Batches(Dataset[Any]):
    dataset: Any
    collate: Any
    is_batched: bool
    epoch: int

    def __getitem__(self, job: _Job) -> Any:
        if job.epoch != self.epoch and hasattr(self.dataset, "set_epoch"):  # in a persistent worker
            self.dataset.set_epoch(job.epoch)
        self.epoch = job.epoch
        with seeded(job.seed or 0):
            examples = fetch(self.dataset, job.indices) if self.is_batched else self.dataset[job.indices]
            return fingerprint(examples) if job.seed is None else self.collate(examples)


class _Restarts(IterableDataset[Any]):
    """A stream in persistent workers, which get each epoch's number and seed through shared memory."""

    def __init__(self, dataset: Any, epoch: int) -> None:
        self.dataset = dataset
        self.epoch = epoch
        self.start = torch.zeros(2, dtype=torch.int64).share_memory_()

    def __iter__(self) -> Iterator[Any]:
        epoch, seed = self.start.tolist()
        if epoch != self.epoch and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        self.epoch = epoch
        seed_all(seed + getattr(data.get_worker_info(), "id", 0))
        return iter(self.dataset)


def fetch(dataset: Any, indices: list[int]) -> list[Any]:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]
