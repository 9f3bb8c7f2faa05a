"""Sends each step, evaluation and sample to the console or notebook, the run folder and the trackers."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError
from toolkit.base.progress_bar import ProgressBar
from toolkit.base.run_files import PROFILES
from toolkit.gradients import Update
from toolkit.loss import Scores
from toolkit.models.flops import Flops, product_rate, synchronised_time
from toolkit.precision import DTYPES
from toolkit.reporting import page
from toolkit.reporting.live import LiveCurve, can_show_panels
from toolkit.reporting.metrics_log import MetricsLog, Row, format_scores
from toolkit.reporting.saved_run import Journal, SavedRun
from toolkit.reporting.trackers import PATIENCE_SECONDS, Tracker, require_trackers, tell_of_failure
from toolkit.settings.run import Settings

SKIPPED = 2  # steps before --profile records
RECORDED = 3
OPERATORS = 8
SPLIT, TRACE = PROFILES


def write_report(run_folder: Path, journal: Journal, *, with_page: bool = True) -> None:
    """Write `about.json` and, if `with_page`, the report. A failure does not end the run."""
    try:
        journal.write(run_folder)
        if with_page:
            run = SavedRun(run_folder)
            run.is_running = False  # the lock may still be ours
            page.write_page([run], run_folder / page.FILE)
    except Exception as error:
        note(f"the run's report is not up to date: {error}")


def show_samples(samples: Iterable[str | Mapping[str, Any]]) -> list[dict[str, str]]:
    """Print the samples, and return them as the journal keeps them."""
    samples = [samples] if isinstance(samples, str | Mapping) else samples
    given = [sample if isinstance(sample, Mapping) else {"sample": sample} for sample in samples]
    kept = [{str(name): str(text) for name, text in parts.items()} for parts in given]
    for parts in kept:
        say("".join(f"\n{name.capitalize() + ':':9} {text}" for name, text in parts.items()))
    return kept


class Reporter:
    def __init__(
        self, accelerator: Accelerator, settings: Settings, run_folder: Path, total_steps: int, flops: Flops
    ) -> None:
        require_trackers(settings.log_with)
        self.accelerator = accelerator
        self.settings = settings
        self.total_steps = total_steps
        self._folder = run_folder
        self.log = MetricsLog(run_folder / "metrics.jsonl")
        self.is_training = False
        self._has_trained = False
        self.profile = Profile(
            accelerator.device, run_folder if settings.profile and accelerator.is_main_process else None
        )
        self._journal = Journal()
        self._bar: ProgressBar | LiveCurve | None = None
        self._trackers: list[Tracker] = []
        self._given_up: list[Any] = []  # of the trackers that the user started on the accelerator
        self._restart_clock()
        self._flops = flops
        self._peak = 0.0
        if accelerator.is_main_process and (accelerator.device.type != "cpu" or settings.profile):
            self._peak = accelerator.num_processes * product_rate(accelerator.device, DTYPES[settings.precision])
        self._halved: Row = {}
        self._told: set[str] = {"no targets"}  # `backward` reports that one itself

    def open(self, step: int, lines: dict[str, str], events: dict[str, dict[str, int]]) -> None:
        """On the main process: forget what came after `step`, and record what this launch says of the run.

        With no `lines`, as where nothing is left to train, the earlier launch's stay.
        """
        self.log.cut_after(step)
        earlier = Journal.read(self._folder)
        self._journal = replace(earlier, total_steps=self.total_steps, lines=lines or earlier.lines, events=events)
        self._journal.cut_after(step)
        self._report(with_page=False)

    @contextmanager
    def training(self, steps_done: int, *, finished: bool) -> Iterator[None]:
        self._start_trackers(steps_done)
        if not finished:
            self._journal.starts.append(steps_done)
            self._report(with_page=False)
            if self.accelerator.is_main_process and can_show_panels():
                self._bar = LiveCurve(self.total_steps, steps_done, SavedRun(self._folder).curves)
            else:
                self._bar = ProgressBar("step", "step", self.total_steps, steps_done)
        self.is_training = True
        self._restart_clock()
        try:
            yield
        finally:
            self.is_training = False
            self._has_trained = True
            self.close_bar()
            self._finish_trackers()
            self._report(with_page=True)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time spent inside does not count against the throughput."""
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    def step(self, step: int, scores: Scores, update: Update, learning_rate: float, tokens: int) -> None:
        """A row holds its own step's loss, not a running mean, so it does not depend on where the run resumed."""
        self._tokens += tokens
        self._work += self._flops(tokens, scores.count)
        now = time.perf_counter()
        speed = self._tokens / (now - self._since)
        at_an_end = step in (1, self.total_steps)
        if at_an_end or step % self.settings.log_every == 0 or update.skipped or self._halved:
            row: Row = {"step": step, "loss": scores.loss, "learning_rate": learning_rate}
            row |= {"grad_norm": update.grad_norm, "tokens_per_second": round(speed, 1)}
            row |= {"mfu": round(self._work / (now - self._since) / self._peak, 4)} if self._peak else {}
            row = row | scores.terms | self._halved
            self._halved = {}
            self._write(row | ({"skipped": update.skipped} if update.skipped else {}))
            self._restart_clock()
        if update.skipped and update.skipped not in self._told:
            self._told.add(update.skipped)
            note(f"step {step} was skipped ({update.skipped}). Any others are marked in metrics.jsonl.")
        self._plot({"step": step, "loss": scores.loss})
        if self._bar is not None:
            reward = f"  reward {scores.terms['reward']:.4f}" if "reward" in scores.terms else ""
            status = f"loss {scores.loss:.4f}{reward}  lr {learning_rate:.2e}  {speed:,.0f} tokens/s"
            self._bar.advance(1, status, always=at_an_end)

    def halved(self, step: int, size: int) -> None:
        self._halved = {"micro_batch_size": size}
        note(f"step {step:,} ran out of memory, so the micro-batch size is now {size}. That changes the dropout draws.")

    def evaluation(self, step: int, scores: Mapping[str, float]) -> None:
        """Trackers that this starts before the loop stay open for it. After the loop, nothing else would end them."""
        self._start_trackers(step)
        self._write({"step": step, **scores})
        self._plot({"step": step, **scores})
        if self._has_trained and not self.is_training:
            self._finish_trackers()
            self._report(with_page=True)
        say(f"step {step:,}  {format_scores(scores)}")

    def samples(self, step: int, samples: Iterable[str | Mapping[str, Any]]) -> None:
        self._journal.samples[str(step)] = show_samples(samples)
        self._report(with_page=not self.is_training)

    def stream_events(self, events: dict[str, dict[str, int]]) -> None:
        """What streams have dropped or altered so far, which grows as they are read."""
        if events:
            self._journal.events |= events
            self._report(with_page=False)

    def _restart_clock(self) -> None:
        self._tokens, self._work, self._since = 0, 0.0, time.perf_counter()

    def _plot(self, row: Row) -> None:
        if isinstance(self._bar, LiveCurve):
            self._bar.curves.add(row)

    def _report(self, *, with_page: bool) -> None:
        if self.accelerator.is_main_process:
            write_report(self._folder, self._journal, with_page=with_page)

    def _start_trackers(self, steps_done: int) -> None:
        if self.accelerator.is_main_process and not self._trackers:
            names = dict.fromkeys(self.settings.log_with)
            self._trackers = [Tracker(name, self.settings, self._folder, steps_done) for name in names]

    def _finish_trackers(self) -> None:
        while self._trackers:
            self._trackers.pop().finish()

    def _write(self, row: Row) -> None:
        if self.accelerator.is_main_process:
            try:
                self.log.add(row)
            except OSError as error:
                raise ToolkitError(f"Could not write {self.log.path}: {error}. The checkpoints are intact.") from error
            values = {name: value for name, value in row.items() if name != "step"}
            values |= {"skipped": 1} if "skipped" in row else {}
            # The user's own trackers stay on this thread, because MLflow's active run belongs to a thread.
            for tracker in [*self._trackers, *(own for own in self.accelerator.trackers if own not in self._given_up)]:
                started = time.monotonic()
                try:
                    tracker.log(values, step=row["step"])
                except Exception as error:  # each tracker has its own kinds
                    tell_of_failure(tracker.name, f"could not log ({type(error).__name__})")
                    self._given_up += [tracker] * (time.monotonic() - started > PATIENCE_SECONDS / 10)


class Profile:
    """Records a launch's third to fifth step, or its last ones if it has fewer. Without a folder, it does nothing."""

    def __init__(self, device: torch.device, folder: Path | None) -> None:
        self.device = device
        self.folder = folder
        self._steps = range(0)
        self._started = 0.0
        self._recorder: Any = None
        self._seconds: dict[str, float] = defaultdict(float)
        self._done: list[int] = []

    @contextmanager
    def over(self, steps: range) -> Iterator[None]:
        """Around the loop, which is to take `steps`."""
        self._steps = steps[: SKIPPED + RECORDED][-RECORDED:] if self.folder else range(0)
        try:
            yield
        finally:
            if self._steps and self._recorder is None:
                note(f"the loop ended before step {self._steps[0]:,}, so there is no profile.")
            self._finish()

    def before(self, step: int) -> None:
        if step not in self._steps:
            self._finish()
            return
        if self._recorder is None:
            self._recorder = torch.profiler.profile(acc_events=True)
            self._recorder.start()
            self._started = synchronised_time(self.device)
        self._done.append(step)

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        if self._recorder is None:
            yield
            return
        started = synchronised_time(self.device)
        with torch.profiler.record_function(name):
            yield
        self._seconds[name] += synchronised_time(self.device) - started

    def _finish(self) -> None:
        if self._recorder is None or self.folder is None:
            return
        whole = synchronised_time(self.device) - self._started
        recorder = self._recorder
        recorder.stop()
        text = self._split(whole, recorder.key_averages())
        self._steps = range(0)
        self._recorder = None
        self._seconds = defaultdict(float)
        self._done = []
        try:
            (self.folder / SPLIT).write_text(text + "\n", encoding="utf-8")
            recorder.export_chrome_trace(str(self.folder / TRACE))
        except (OSError, RuntimeError) as error:
            raise ToolkitError(f"Could not write the profile to {self.folder}: {error}") from error
        say(f"{text}\nThe trace is {self.folder / TRACE}")

    def _split(self, whole: float, events: Any) -> str:
        spent = self._seconds
        count = len(self._done)
        parts = {name: spent[name] for name in ("data", "forward")}
        parts |= {"backward and gradient sync": spent["passes"] - spent["forward"], "update": spent["update"]}
        parts["the rest of the loop"] = whole - sum(parts.values())
        own = "self_cpu_time_total" if self.device.type == "cpu" else "self_device_time_total"
        operators = {event.key: getattr(event, own) / 1e6 for event in events if event.key not in spent}
        slowest = sorted(operators.items(), key=lambda item: -item[1])[:OPERATORS]

        def line(name: str, seconds: float) -> str:
            return f"  {1000 * seconds / count:9,.1f} ms  {seconds / whole:4.0%}  {name[:80]}"

        title = f"Steps {self._done[0]:,} to {self._done[-1]:,} took {1000 * whole / count:,.1f} ms each:"
        lines = [title, *(line(*part) for part in parts.items()), "The slowest operators:"]
        return "\n".join(lines + [line(*operator) for operator in slowest])
