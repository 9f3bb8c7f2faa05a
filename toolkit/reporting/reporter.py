"""Sends what a run does to the console or notebook, the run folder and the trackers."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from toolkit.base import atomic
from toolkit.base.console import note, note_once, say
from toolkit.base.errors import ToolkitError
from toolkit.base.progress_bar import ProgressBar
from toolkit.base.run_folder import PROFILES
from toolkit.base.wrappers import unwrap
from toolkit.data.mixture import Mixture, is_streamed
from toolkit.gradients import Update
from toolkit.loss import Scores
from toolkit.models.flops import Flops, matmul_rate
from toolkit.precision import DTYPES
from toolkit.reporting.live import LiveCurve, can_show_panels
from toolkit.reporting.log import JOURNAL, Journal, LogRow, MetricsLog, format_scores
from toolkit.reporting.report import REPORT, SavedRun, write_page
from toolkit.reporting.samples import show_samples
from toolkit.reporting.trackers import Trackers
from toolkit.settings.run import Settings


class Reporter:
    """Reports a run's steps, evaluations and samples. Every process calls it, and only the main process writes."""

    def __init__(
        self, accelerator: Accelerator, settings: Settings, run_folder: Path, total_steps: int, flops: Flops
    ) -> None:
        is_main = accelerator.is_main_process
        self.accelerator = accelerator
        self.settings = settings
        self.total_steps = total_steps
        self.log = MetricsLog(run_folder / "metrics.jsonl")
        self.is_training = False
        self._has_trained = False
        self._folder = run_folder
        self._journal = Journal()
        self._trackers = Trackers(accelerator, settings, run_folder)
        self._profiler: torch.profiler.profile | None = None
        self._bar: ProgressBar | LiveCurve | None = None
        self._halved_to: int | None = None  # a new micro-batch size that the next row has to record
        self._flops = flops
        self._peak_flops = 0.0
        if is_main and (accelerator.device.type != "cpu" or settings.profile):
            self._peak_flops = accelerator.num_processes * matmul_rate(accelerator.device, DTYPES[settings.precision])
        self._restart_clock()

    def open(self, step: int, lines: dict[str, str], events: dict[str, dict[str, int]]) -> None:
        """Forget what was recorded after `step`, and record this launch. Only the main process calls this.

        If there are no `lines`, as when nothing is left to train, the earlier launch's lines stay.
        """
        self.log.cut_after(step)
        earlier = Journal.read(self._folder)
        samples = {at: kept for at, kept in earlier.samples.items() if int(at) <= step}
        starts = [start for start in earlier.starts if start <= step]
        self._journal = Journal(self.total_steps, lines or earlier.lines, events, starts, samples)
        self._report(with_page=False)

    @contextmanager
    def training(self, steps_done: int, *, finished: bool) -> Iterator[None]:
        """Wrap the training loop in a progress bar and trackers, and write the report when it ends."""
        self._trackers.start(steps_done)
        if not finished:
            self._journal.starts.append(steps_done)
            self._report(with_page=False)
            if self.settings.profile and self.accelerator.is_main_process:
                self._profiler = _start_profiler(self.accelerator.device, self._folder)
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
            if self._profiler is not None:
                self._profiler.stop()
            self._profiler = None
            self._trackers.finish()
            self._report(with_page=True)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time spent in this block out of the throughput."""
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    def step(self, step: int, scores: Scores, update: Update, learning_rate: float, tokens: int) -> None:
        """Report a step. A row holds the step's own loss, because a running mean would depend on resumes."""
        self._tokens += tokens
        self._work += self._flops(tokens, scores.count)
        seconds = time.perf_counter() - self._since
        speed = self._tokens / seconds
        is_first_or_last = step in (1, self.total_steps)
        if is_first_or_last or step % self.settings.log_every == 0 or update.skipped or self._halved_to:
            row: LogRow = {"step": step, "loss": scores.loss, "learning_rate": learning_rate}
            row |= {"grad_norm": update.grad_norm, "tokens_per_second": round(speed, 1)}
            if self._peak_flops:
                row["mfu"] = round(self._work / seconds / self._peak_flops, 4)
            row |= scores.terms
            if self._halved_to:
                row["micro_batch_size"] = self._halved_to
            if update.skipped:
                row["skipped"] = update.skipped
            self._write(row)
            self._halved_to = None
            self._restart_clock()
        if update.skipped and update.skipped != "no targets":  # `backward` notes that reason itself.
            note_once(f"a step was skipped ({update.skipped}). Skipped steps are marked in metrics.jsonl.")
        self._plot({"step": step, "loss": scores.loss})
        if self._bar is not None:
            reward = f"  reward {scores.terms['reward']:.4f}" if "reward" in scores.terms else ""
            unit = "examples" if tokens == scores.examples else "tokens"  # An example with no tokens counts as one.
            status = f"loss {scores.loss:.4f}{reward}  lr {learning_rate:.2e}  {speed:,.0f} {unit}/s"
            self._bar.advance(1, status, always=is_first_or_last)
        if self._profiler is not None:
            self._profiler.step()

    def halved(self, step: int, size: int) -> None:
        """Report that a step ran out of memory, and goes on with a smaller micro-batch `size`."""
        self._halved_to = size
        note(f"step {step:,} ran out of memory, so the micro-batch size is now {size}. That changes the dropout draws.")

    def evaluation(self, step: int, scores: Mapping[str, float], *, printed: bool = True) -> None:
        """Report an evaluation, which may come before, during or after the loop."""
        self._trackers.start(step)
        self._write({"step": step, **scores})
        self._plot({"step": step, **scores})
        if self._has_trained and not self.is_training:  # The end of the loop will not do these again.
            self._trackers.finish()
            self._report(with_page=True)
        if printed:
            say(f"step {step:,}  {format_scores(scores)}")

    def samples(self, step: int, samples: Iterable[str | Mapping[str, Any]]) -> None:
        self._journal.samples[str(step)] = show_samples(samples)
        self._report(with_page=not self.is_training)

    def stream_events(self, events: dict[str, dict[str, int]]) -> None:
        """Record what the streams have dropped or altered so far."""
        if events:
            self._journal.events |= events
            self._report(with_page=False)

    def _restart_clock(self) -> None:
        self._tokens = 0
        self._work = 0.0
        self._since = time.perf_counter()

    def _plot(self, row: LogRow) -> None:
        if isinstance(self._bar, LiveCurve):
            self._bar.curves.add(row)

    def _report(self, *, with_page: bool) -> None:
        if self.accelerator.is_main_process:
            write_report(self._folder, self._journal, with_page=with_page)

    def _write(self, row: LogRow) -> None:
        if self.accelerator.is_main_process:
            try:
                self.log.add(row)
            except OSError as error:
                raise ToolkitError(f"Could not write {self.log.path}: {error}. The checkpoints are intact.") from error
            self._trackers.log(row)


def _start_profiler(device: torch.device, run_folder: Path) -> torch.profiler.profile:
    """Return a profiler that records the third to fifth step from now, and then writes its table and trace."""

    def write(profiler: torch.profiler.profile) -> None:
        summary, trace = (run_folder / name for name in PROFILES)
        column = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
        table = profiler.key_averages().table(sort_by=column, row_limit=15)
        summary.write_text(table, encoding="utf-8")
        profiler.export_chrome_trace(str(trace))
        say(f"{table}\nThe trace is {trace}")

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
    profiler = torch.profiler.profile(schedule=schedule, on_trace_ready=write, acc_events=True)
    profiler.start()
    say("Profiling the third to fifth step from here.")
    return profiler


def write_report(run_folder: Path, journal: Journal, *, with_page: bool = True) -> None:
    """Write `about.json` and, if `with_page`, the report. A failure does not end the run."""
    try:
        atomic.write_json(run_folder / JOURNAL, vars(journal))
        if with_page:
            run = SavedRun(run_folder)
            run.is_running = False  # This process may still hold the lock.
            write_page([run], run_folder / REPORT)
    except Exception as error:
        note(f"the run's report is not up to date: {error}")


def announce(
    accelerator: Accelerator,
    settings: Settings,
    model: nn.Module,
    optimizers: list[torch.optim.Optimizer],
    data: Any,
    steps: int,
    has_groups: bool,
) -> dict[str, str]:
    """Print a run's device, model, data and batch, and return those lines by their labels."""
    micro_batch_size = 1 if has_groups else min(settings.micro_batch_size or 1, settings.batch_size)
    batch = f"{settings.batch_size:,} {'groups' if has_groups else 'examples'} per step"
    if not has_groups and micro_batch_size < settings.batch_size:
        batch += f", in micro-batches of up to {micro_batch_size:,}"
    device = accelerator.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    processes = f"{accelerator.num_processes} process{'es' * (accelerator.num_processes > 1)}"
    options = [word for word, is_on in {"sharded": settings.shard, "compiled": settings.compile}.items() if is_on]
    lines = {
        "Device": ", ".join([name, processes, settings.precision, *options]),
        "Model": f"{describe_model(model)}, {' and '.join(type(optimizer).__name__ for optimizer in optimizers)}",
        "Data": _describe_data(data),
        "Batch": f"{batch}, for {steps:,} steps",
    }
    for label, text in lines.items():
        for line in text.splitlines():
            say(f"{label:8}{line}")

    if settings.tf32 and device.type != "cuda":
        note("--tf32 is for NVIDIA GPUs, and has no effect here.")
    if settings.batch_size <= micro_batch_size * (accelerator.num_processes - 1):
        note("some processes have no work in each step. Lower --micro-batch-size, or raise --batch-size.")
    return lines


def describe_model(model: nn.Module) -> str:
    total = sum(weight.numel() for weight in model.parameters())
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    frozen = f" ({trainable:,} trainable)" if trainable != total else ""
    return f"{type(unwrap(model)).__name__}, {total:,} parameters{frozen}"


def _describe_data(data: Any) -> str:
    """Describe the size of the data. A mixture has one line for each source."""
    if isinstance(data, Mixture):
        return "\n".join(
            f"{name}: {float(data.shares[name]):.1%} of the examples, from {_describe_data(part)}"
            for name, part in data.sources.items()
        )
    if is_streamed(data):
        return "a stream"
    tokens = getattr(data, "token_count", None)
    has_tokens = isinstance(tokens, int) and tokens > len(data)
    return f"{len(data):,} examples, {tokens:,} tokens" if has_tokens else f"{len(data):,} examples"
