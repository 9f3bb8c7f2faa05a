"""Batches: which examples a step has, and how they are cut into micro-batches and shared among the processes.

Every process cuts a batch in the same way, and only then takes its share, so the process count does not matter.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple, cast

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from toolkit.base import private
from toolkit.base.errors import ToolkitError, is_out_of_memory
from toolkit.base.fingerprint import fingerprint
from toolkit.base.seeds import derive_seed, seeded
from toolkit.base.tensors import leaves
from toolkit.base.wrappers import find_ddp
from toolkit.data.mixture import Mixture, Picks, is_plain, is_streamed, parts_of, sample_of, stored_lengths
from toolkit.data.order import by_key, cut, evenly_spaced, step_examples, steps_per_epoch
from toolkit.data.stream import Share
from toolkit.distributed.ranks import Call, on_all, roll_call
from toolkit.run.objective import Objective, has_users_code
from toolkit.run.signals import ignore_signals
from toolkit.settings.run import Settings
from toolkit.window import Window, deal, fetch, on_device

USE_LESS_MEMORY = "Lower --micro-batch-size or --max-length, or add --gradient-checkpointing."


@dataclass
class Batcher:
    """Cuts examples into micro-batches, and collates those that belong to this process."""

    objective: Objective
    micro_batch_size: int
    rank: int
    processes: int
    workers: int = 0
    pin_memory: bool = False
    pass_cost: int | None = None  # A further cut is made where it saves this many tokens of padding.
    skips_padding: bool = False  # whether the model leaves out the padding in training
    augments_evaluation: bool = False  # whether evaluation uses the objective's `augment`

    def window(self, data: Any, indices: Sequence[int], seed: int, *, training: bool = True) -> Window:
        """Return this process's micro-batches of the examples at `indices`.

        Noise is seeded for each example, and dropout for each micro-batch, so neither depends on the process.
        """
        objective = self.objective
        examples, lengths = self._read(data, indices, seed)
        pass_cost = None if training and self.skips_padding else self.pass_cost
        micro_batches = cut_examples(objective, examples, lengths, self.micro_batch_size, pass_cost)

        augment = objective.augment if training or self.augments_evaluation else objective.augment_for_evaluation
        window = Window(tokens=sum(lengths))
        window.seed = seed
        for number, info in deal(range(len(micro_batches)), seed, self.rank, self.processes):
            places = micro_batches[number]
            with seeded(derive_seed(seed, "collate", number)):
                noised = [augment(examples[place], derive_seed(seed, "noise", place)) for place in places]
                window.append(objective.collate(noised))
            window.info.append(info._replace(rows=len(places), positions=[indices[place] for place in places]))
        return window

    def _read(self, data: Any, indices: Sequence[int], seed: int) -> tuple[Any, list[int]]:
        """Return the examples and their lengths. If the data stores lengths, an example is read only when used."""
        objective = self.objective
        must_read = has_users_code(objective, "length") or objective.group_key is not None
        lengths = None if must_read else stored_lengths(data, indices)
        if lengths and lengths[0] == objective.length(data[indices[0]]):
            picks = Picks()
            picks.add(data, indices)
            return picks, lengths
        with seeded(derive_seed(seed, "fetch")):
            examples = fetch(data, list(indices))
        return examples, [objective.length(example) for example in examples]

    def load(
        self, make: Callable[[Any], Window], keys: Sequence[Any], *, use_workers: bool = True
    ) -> DataLoader[Window]:
        """Return a loader that yields `make(key)` for each key, and leaves the global generator alone."""
        return DataLoader(
            cast(Any, keys),
            batch_size=None,
            collate_fn=make,
            generator=torch.Generator(),
            num_workers=self.workers if use_workers else 0,
            pin_memory=self.pin_memory,
            worker_init_fn=ignore_signals,
        )


def cut_examples(
    objective: Objective, examples: Any, lengths: list[int], size: int, pass_cost: int | None = None
) -> list[list[int]]:
    """Return micro-batches, as lists of places in `examples`. Each holds examples of only one `group_key`."""
    if objective.group_key is None:
        return cut(lengths, size, pass_cost)
    groups = by_key(fingerprint(objective.group_key(example)) for example in examples)
    if objective.whole_groups:
        return groups
    micro_batches = []
    for group in groups:
        for part in cut([lengths[place] for place in group], size, pass_cost):
            micro_batches.append([group[number] for number in part])
    return micro_batches


# Training


class _Draw(NamedTuple):
    """One step's examples from a mixture or a stream, the name of each one's source, and the cursors afterwards."""

    examples: Picks
    sources: list[str]
    cursors: dict[str, Any]


class Feed:
    """The training data, step by step. Steps count from 1.

    Indexed data can give any step at any time. A stream gives its steps in order, and only inside `reading`.
    """

    def __init__(self, batcher: Batcher, data: Any, settings: Settings, reuse: int) -> None:
        self.batcher = batcher
        self.data = data
        self.settings = settings
        self.reuse = reuse
        # The run sets these two once it knows where it starts.
        self.data_from = 0  # the step after which the first epoch begins, which is later in a branch on other data
        self.total_steps = 0
        self.is_streamed = is_streamed(data)
        self._mixture = data if isinstance(data, Mixture) else Mixture({"": data}, [1]) if self.is_streamed else None
        if batcher.objective.whole_groups and self._mixture is not None:
            raise ToolkitError("whole_groups needs one indexed data set, not a stream or a mixture.")
        if reuse < 1 or (reuse > 1 and self.is_streamed):
            raise ToolkitError(f"reuse must be at least 1, and 1 for a stream, not {reuse}.")
        if self.is_streamed and (not settings.steps or "epoch" in (settings.eval_every, settings.save_every)):
            raise ToolkitError("A stream has no known length. Give --steps, and give intervals in steps.")
        self.groups = whole_groups(data, batcher.objective)
        self.steps_per_epoch = steps_per_epoch(len(self.groups or sample_of(data)), settings.batch_size) * reuse
        self._streams: dict[str, Iterator[Any]] = {}
        self._cursors: dict[str, Any] = {}  # where each stream stands, by its fingerprint
        self._draws: dict[int, _Draw] = {}  # A stream cannot be read twice, so the last two steps' draws are kept.

    def window(self, step: int, examples: Sequence[Any] | None = None) -> Window:
        """Return this process's micro-batches for that step. `examples` take the place of the step's own."""
        seed = derive_seed(self.settings.seed, "step", step)
        if examples is not None:
            return self.batcher.window(examples, range(len(examples)), seed)
        if self._mixture is None:
            window = self.batcher.window(self.data, self._indices(step), seed)
        else:
            draw = self._draw(self._mixture, step)
            window = self.batcher.window(draw.examples, range(len(draw.examples)), seed)
            names = self._mixture.sources
            for number, info in enumerate(window.info if len(names) > 1 else ()):  # Each source's loss is logged.
                masks = {name: [draw.sources[place] == name for place in info.positions or ()] for name in names}
                window.info[number] = info._replace(sources=masks)
        window.is_repeat = self._batch_number(step) == self._batch_number(step - 1)
        return window

    def examples(self, step: int) -> list[Any]:
        if self.is_streamed:
            raise ToolkitError("A stream's examples are read only once, so run.examples() cannot give them again.")
        if self._mixture is not None:
            picks = self._draw(self._mixture, step).examples
            return fetch(picks, list(range(len(picks))))
        with seeded(derive_seed(derive_seed(self.settings.seed, "step", step), "fetch")):
            return fetch(self.data, self._indices(step))

    def _batch_number(self, step: int) -> int:
        return (step - self.data_from - 1) // self.reuse + 1

    def _indices(self, step: int) -> list[int]:
        size = len(self.groups or self.data)
        chosen = step_examples(self._batch_number(step), size, self.settings.batch_size, self.settings.seed)
        return chosen if self.groups is None else [index for group in chosen for index in self.groups[group]]

    def _draw(self, mixture: Mixture, step: int) -> _Draw:
        if step in self._draws:
            return self._draws[step]
        seed = self.settings.seed
        picks = Picks()
        sources = []
        for name, places in mixture.turns(self._batch_number(step), self.settings.batch_size).items():
            source = mixture.sources[name]
            sources += [name] * len(places)
            if is_streamed(source):
                rows = islice(self._streams[name], len(places))
                for _, from_one_buffer in groupby(rows, key=lambda row: id(row[0])):
                    buffers, indices, cursors = zip(*from_one_buffer, strict=True)
                    picks.add(buffers[0], indices)
                    self._cursors[source.fingerprint] = cursors[-1]
            elif places:
                chosen = mixture.indices(name, places, seed)
                if stored_lengths(source, chosen[:1]) is None:  # The user's own data set may draw at random.
                    with seeded(derive_seed(derive_seed(seed, "step", step), "fetch", len(picks))):
                        source = fetch(source, chosen)
                    chosen = list(range(len(chosen)))
                picks.add(source, chosen)
        draw = _Draw(picks, sources, dict(self._cursors))
        if self.is_streamed:
            self._draws[step] = draw
            self._draws.pop(step - 2, None)
        return draw

    @contextmanager
    def reading(self, accelerator: Accelerator, cursors: dict[str, Any]) -> Iterator[None]:
        """Open any streams at these cursors. The processes read a stream together, so all must ask for each step."""
        self._cursors = dict(cursors)
        self._draws = {}
        share = Share(accelerator.process_index, accelerator.num_processes, partial(on_all, accelerator))
        with ExitStack() as streams:
            for name, source in self._mixture.sources.items() if self._mixture is not None else ():
                if is_streamed(source):
                    places = source.places(self.settings.seed, cursors.get(source.fingerprint), share)
                    self._streams[name] = streams.enter_context(closing(places))
            yield

    def cursors_after(self, step: int) -> dict[str, Any]:
        return self._draws[step].cursors if self.is_streamed else {}

    def stream_events(self, cursors: dict[str, Any]) -> dict[str, dict[str, int]]:
        """Return the counts of what each stream has dropped or altered up to these cursors."""
        by_name = {part.name: cursors.get(part.fingerprint) for part in parts_of(self.data) if is_streamed(part)}
        return {name: cursor["events"] for name, cursor in by_name.items() if cursor and cursor["events"]}


class Prefetcher:
    """Takes a feed's windows to the device. `prefetch` makes the next window while a GPU finishes the present one.

    It uses no thread, because batches draw from the global generators. The host would be waiting at that time anyway.
    """

    def __init__(self, accelerator: Accelerator, feed: Feed) -> None:
        self.accelerator = accelerator
        self.feed = feed
        # A CPU has no time to spare. And the user's code could read something that the loop changes between steps.
        is_useful = feed.settings.fast_paths and accelerator.device.type != "cpu"
        is_known = all(is_plain(part) or type(part).__module__.startswith("toolkit.") for part in parts_of(feed.data))
        runs_users = has_users_code(feed.batcher.objective, "length", "group_key", "augment", "collate", "_collate")
        self.is_on = is_useful and is_known and not runs_users
        self._windows: Generator[Window, None, None] | None = None
        self._step = 0  # that of the window that was taken last
        self._next: Window | Exception | None = None
        self._attributes: dict[str, Any] = {}  # the objective's, when the next window was made

    def take(self, step: int) -> Window:
        """Return that step's window, or raise the error that prefetching it met."""
        if isinstance(self._next, Exception):
            raise self._next
        attributes = vars(self.feed.batcher.objective)
        if self._next is not None and any(attributes.get(name) is not old for name, old in self._attributes.items()):
            # The loop has changed the objective, such as its mask probability. With a stream, this process has to go
            # on prefetching, because the others may not have seen a change.
            self.is_on = self.feed.is_streamed
            self.close()
        if self._windows is None or step != self._step + 1:
            self.close()
            steps = range(step, self.feed.total_steps + 1)
            loader = self.feed.batcher.load(self.feed.window, steps, use_workers=not self.feed.is_streamed)
            self._windows = on_device(self.accelerator, loader)
        window = next(self._windows) if self._next is None else self._next
        self._next = None
        self._step = step
        return window

    def prefetch(self) -> None:
        if self.is_on and self._windows is not None and self._next is None:
            self._attributes = dict(vars(self.feed.batcher.objective))
            try:
                self._next = next(self._windows, None)
            except Exception as error:  # The present step has to finish first.
                self._next = error

    def close(self) -> None:
        """Drop any window that was made ahead, and end the loader's workers."""
        if self._windows is not None:
            self._windows.close()
        self._windows = None
        self._next = None


# Looking at the data


def require_examples(data: Any, what: str) -> None:
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not is_indexed or isinstance(data, IterableDataset | str | dict):
        raise ToolkitError(f"The {what} is a {type(data).__name__}. Pass a list, or a data set with len() and [index].")
    if not len(data):
        raise ToolkitError(f"The {what} is empty.")


def typical_length(data: Any, objective: Objective) -> float:
    """Return the mean number of tokens in a sample of the examples."""
    with seeded(0):
        lengths = [objective.length(example) for example in fetch(data, list(evenly_spaced(len(data), 64)))]
    return max(1.0, sum(lengths) / len(lengths))


def whole_groups(data: Any, objective: Objective) -> list[list[int]] | None:
    """Return the indices of each group, if the objective keeps groups whole. This reads every example."""
    if not objective.whole_groups:
        return None
    if objective.group_key is None:
        raise ToolkitError("The objective sets whole_groups, so it needs a group_key(example).")
    with seeded(0):
        return by_key(fingerprint(objective.group_key(data[index])) for index in range(len(data)))


def trial_examples(data: Any, objective: Objective, count: int) -> list[Any]:
    """Return about `count` examples that may share a micro-batch, or one whole group."""
    groups = whole_groups(data, objective)
    examples = fetch(data, groups[0] if groups else list(evenly_spaced(len(data), count)))
    if objective.group_key is None:
        return examples
    largest_group = max(by_key(fingerprint(objective.group_key(example)) for example in examples), key=len)
    return [examples[place] for place in largest_group]


# Running out of memory


@contextmanager
def explained(where: str, remedy: str = USE_LESS_MEMORY) -> Iterator[None]:
    """Turn a lack of memory into an error that names the flags to change."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise ToolkitError(f"Out of memory {where}. {remedy}") from error
        raise


class OutOfMemoryGuard:
    """Makes all processes leave a step's passes together if one runs out of memory, so that the step can be redone.

    That is possible only until gradients are exchanged. So under DDP, the processes compare notes just before the last
    backward pass, and before any other exchange.
    """

    def __init__(self, accelerator: Accelerator, model: nn.Module, settings: Settings, passes: int) -> None:
        self.accelerator = accelerator
        self.ddp = find_ddp(model)
        self.passes_left = passes
        self._calls: set[Call] = set()  # what the processes reported last
        # Shards are exchanged from the start, and under fp16 the processes exchange counts after their first pass.
        exchanges_early = settings.shard or (self.ddp is not None and accelerator.scaler is not None)
        self.can_redo = not exchanges_early and not settings.deterministic

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Leave the block without an error if any process runs out of memory and the step can be redone."""
        with explained(f"on process {self.accelerator.process_index}, in a pass that cannot be redone"):
            try:
                yield
                return
            except (RuntimeError, MemoryError) as error:
                if not self.can_redo or not is_out_of_memory(error):
                    raise
                if Call.OUT_OF_MEMORY not in self._calls:
                    allowed = {Call.WHOLE_BATCH, Call.LAST_BACKWARD, Call.OUT_OF_MEMORY}
                    roll_call(self.accelerator, Call.OUT_OF_MEMORY, allowed)
        if self.ddp is not None:  # DDP's state follows the last pass, and the processes got to different passes.
            private.reset_reducer(self.ddp)
            self.ddp.require_forward_param_sync = True

    def compare_notes(self, own: Call = Call.WHOLE_BATCH) -> None:
        self._calls = roll_call(self.accelerator, own, {own, Call.OUT_OF_MEMORY})
        if Call.OUT_OF_MEMORY in self._calls:
            raise torch.OutOfMemoryError("Another process is out of memory.")

    def after_forward(self) -> None:
        self.passes_left -= 1
        if self.ddp is not None and self.can_redo and not self.passes_left:
            self.compare_notes(Call.LAST_BACKWARD)
            self.can_redo = False


def versions_of(window: Window) -> list[tuple[Any, int]]:
    """Return each tensor with its count of in-place writes. A window that the loop has changed cannot be cut again."""
    return [(leaf, private.write_count(leaf)) for leaf in leaves(window)]
