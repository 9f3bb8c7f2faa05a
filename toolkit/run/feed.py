"""Each step's examples, from a data set, a stream or a mixture, as this rank's window."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import count, groupby, islice
from typing import Any

from accelerate import Accelerator, skip_first_batches

from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import derive_seed, seeded
from toolkit.data.mixture import Mixture, Picks, is_plain, is_streamed, parts_of, stored_lengths
from toolkit.data.order import step_examples
from toolkit.data.stream import Share
from toolkit.distributed.ranks import on_all
from toolkit.loaders import fetch
from toolkit.run.batches import Batcher
from toolkit.run.objective import Objective, has_users_code
from toolkit.run.position import Position
from toolkit.window import Window, WindowStream, on_device, window_loader


@dataclass
class Feed:
    """`feed[n]` is the window of step n + 1, unless the data has a stream in it."""

    batcher: Batcher
    data: Any
    position: Position
    groups: list[list[int]] | None = None  # the indices of each, if a step takes whole groups
    remake: Callable[[], Window] | None = None  # a stream's latest window, from the rows that it has drawn

    def windows(self, accelerator: Accelerator, done: int, cursors: dict[str, Any]) -> Generator[Window, None, None]:
        """Those after step `done`, which is where `cursors` stand."""
        if not is_streamed(self.data):
            loader = self.batcher.loader(self)  # a DataLoader, whose workers call __getitem__
            yield from on_device(accelerator, skip_first_batches(loader, done))
            return
        with closing(self._streamed(accelerator, done, dict(cursors))) as windows:
            yield from on_device(accelerator, window_loader(WindowStream(windows), pin_memory=self.batcher.pin_memory))

    def __len__(self) -> int:
        return self.position.total_steps

    def __getitem__(self, done: int) -> Window:
        step = done + 1
        if isinstance(self.data, Mixture):
            return self._mixed(self.data, step, *self._draw(self.data, step, {}, {}), {})
        window = self.batcher.window(self.data, self._indices(step), self.seed_of(step))
        window.is_repeat = self._is_repeat(step)
        return window

    def examples(self, step: int) -> list[Any]:
        """All of that step's, on every rank."""
        if is_streamed(self.data):
            raise ToolkitError("A stream's examples are read only once, so run.examples() cannot give them again.")
        if isinstance(self.data, Mixture):
            picks, _ = self._draw(self.data, step, {}, {})
            return fetch(picks, list(range(len(picks))))
        with seeded(derive_seed(self.seed_of(step), "fetch")):
            return fetch(self.data, self._indices(step))

    def seed_of(self, step: int) -> int:
        return derive_seed(self.position.settings.seed, "step", step)

    def _indices(self, step: int) -> list[int]:
        settings = self.position.settings
        size = len(self.groups or self.data)
        chosen = step_examples(self.position.batch_of(step), size, settings.batch_size, settings.seed)
        return chosen if self.groups is None else [index for group in chosen for index in self.groups[group]]

    def _is_repeat(self, step: int) -> bool:
        return self.position.batch_of(step) == self.position.batch_of(step - 1)

    def _streamed(self, accelerator: Accelerator, done: int, cursors: dict[str, Any]) -> Generator[Window, None, None]:
        mixture = self.data if isinstance(self.data, Mixture) else Mixture({"": self.data}, [1])
        seed = self.position.settings.seed
        share = Share(accelerator.process_index, accelerator.num_processes, partial(on_all, accelerator))
        with ExitStack() as streams:
            places = {
                name: streams.enter_context(closing(part.places(seed, cursors.get(part.fingerprint), share)))
                for name, part in mixture.sources.items()
                if is_streamed(part)
            }
            for step in count(done + 1):
                drawn = self._draw(mixture, step, places, cursors)
                self.remake = partial(self._mixed, mixture, step, *drawn, dict(cursors))
                yield self.remake()

    def _draw(
        self, mixture: Mixture, step: int, streams: dict[str, Iterator[Any]], cursors: dict[str, Any]
    ) -> tuple[Picks, list[str]]:
        """The step's examples, and each one's source. It moves `cursors` on."""
        settings = self.position.settings
        picks = Picks()
        names = []
        for name, places in mixture.turns(self.position.batch_of(step), settings.batch_size).items():
            source = mixture.sources[name]
            names += [name] * len(places)
            if name in streams:
                for _, run in groupby(islice(streams[name], len(places)), key=lambda drawn: id(drawn[0])):
                    buffers, indices, after = zip(*run, strict=True)
                    picks.add(buffers[0], indices)
                    cursors[source.fingerprint] = after[-1]
            elif places:
                chosen = mixture.indices(name, places, settings.seed)
                if stored_lengths(source, chosen[:1]) is None:  # the user's, which may draw at random
                    with seeded(derive_seed(self.seed_of(step), "fetch", len(picks))):
                        source = fetch(source, chosen)
                    chosen = list(range(len(chosen)))
                picks.add(source, chosen)
        return picks, names

    def _mixed(self, mixture: Mixture, step: int, examples: Picks, names: list[str], cursors: dict[str, Any]) -> Window:
        window = self.batcher.window(examples, range(len(examples)), self.seed_of(step))
        window.is_repeat = self._is_repeat(step)
        window.cursors = cursors
        if len(mixture.sources) > 1:
            for number, info in enumerate(window.info):
                sources = {name: [names[place] == name for place in info.positions or ()] for name in mixture.sources}
                window.info[number] = info._replace(sources=sources)
        return window

    def stream_events(self) -> dict[str, dict[str, int]]:
        """What each stream has dropped or altered so far."""
        streams = filter(is_streamed, parts_of(self.data))
        cursors = {stream.name: self.position.record.cursors.get(stream.fingerprint) for stream in streams}
        return {name: cursor["events"] for name, cursor in cursors.items() if cursor and cursor["events"]}


class Prefetcher:
    """A feed's windows. `prefetch` makes the next while a GPU finishes this one's passes, and keeps any error for then.

    No thread does it, since batches are drawn from the global generators. The host would be waiting anyway.
    """

    def __init__(self, accelerator: Accelerator, feed: Feed) -> None:
        self.accelerator = accelerator
        self.feed = feed
        is_useful = feed.position.settings.fast_paths and accelerator.device.type != "cpu"  # a CPU has no time to spare
        self._is_on = is_useful and _has_fixed_batches(feed.data, feed.batcher.objective)
        self._windows: Generator[Window, None, None] | None = None
        self._done = 0  # the step after which the next of those comes
        self._next: Future[Window] | None = None
        self._made_with: dict[str, Any] = {}

    def take(self, done: int, cursors: dict[str, Any]) -> Window:
        """The window after step `done`, which is where `cursors` stand."""
        attributes = vars(self.feed.batcher.objective)
        if self._next is not None and any(attributes.get(name) is not old for name, old in self._made_with.items()):
            self._drop_next()  # the loop changes the objective, say its mask probability
        if self._windows is None or done != self._done:
            self.close()
            self._windows = self.feed.windows(self.accelerator, done, cursors)
        prepared = self._next
        self._next = None
        self._done = done + 1
        return next(self._windows) if prepared is None else prepared.result()

    def _drop_next(self) -> None:
        """This rank may be alone in it, and a stream is read by all of them in step."""
        if self.feed.remake is None:
            self._is_on = False
            self.close()
        elif self._next is not None and self._next.exception() is None:
            self._next = Future()
            self._next.set_result(next(on_device(self.accelerator, [self.feed.remake()])))

    def prefetch(self) -> None:
        if not self._is_on or self._windows is None or self._next is not None or self._done >= len(self.feed):
            return
        self._next = Future()
        self._made_with = dict(vars(self.feed.batcher.objective))
        try:
            self._next.set_result(next(self._windows))
        except BaseException as error:
            self._next.set_exception(error)
            if not isinstance(error, Exception):  # Ctrl-C
                raise

    def close(self) -> None:
        if self._windows is not None:
            self._windows.close()
        self._windows = None
        self._next = None


def _has_fixed_batches(data: Any, objective: Objective) -> bool:
    """False if the user's code makes the batches, since that could read what the loop changes between two steps."""
    is_own = not has_users_code(objective, "length", "group_key", "augment", "collate", "_collate")
    return is_own and all(is_plain(part) or type(part).__module__.startswith("toolkit.") for part in parts_of(data))
