"""The settings of a `Run`."""

import re
from dataclasses import MISSING, dataclass, field
from typing import Any, ClassVar, Literal, Self

from toolkit.base.errors import ToolkitError, require_local
from toolkit.settings.fields import Interval, as_json, convert, default_of, describe, flag, setting

SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
SWITCHES: dict[str, str | bool] = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(kw_only=True)
class Settings:
    """Everything that a `Run` needs to know. Subclass it to add a recipe's own."""

    UNUSED: ClassVar[tuple[str, ...]] = ()  # inherited settings that this recipe has no use for, and so refuses

    output_dir: str = setting("runs/default", "The run folder. Running the same command again resumes.")
    seed: int = setting(0, "Seeds the order of examples, masking and dropout.", kind="identity", at_least=0)
    batch_size: int = setting(32, "Examples per update, over all processes.", kind="identity", at_least=1)
    micro_batch_size: int | None = setting(None, "Most examples per forward pass. Default: automatic.", at_least=1)
    steps: int | None = setting(None, "Length of the run in updates.", kind="schedule", at_least=1)
    epochs: float | None = setting(None, "Length of the run in passes over the data.", kind="schedule", at_least=0)

    optimizer: Literal["adamw", "adamw8bit", "muon"] = setting(
        "adamw", "adamw8bit keeps its moments in 8 bits. Muon leaves non-matrices to AdamW.", kind="identity"
    )
    learning_rate: float = setting(1e-4, "The peak learning rate.", kind="schedule", at_least=0)
    schedule: Literal["wsd", "cosine", "linear", "constant"] = setting(
        "linear", "What follows the warm-up. wsd holds the peak, then decays.", kind="schedule"
    )
    decay_share: float = setting(0.2, "The share of the run over which wsd decays.", kind="schedule", at_least=0)
    embedding_lr_ratio: float = setting(
        1.0, "The embeddings' rate, over the other weights'. They decay no faster for it.", kind="identity"
    )
    warmup: float = setting(0.05, "Warm-up in steps or, below 1, as a share of the run.", kind="schedule", at_least=0)
    min_lr_ratio: float = setting(0.0, "Where the decay ends, as a share of the peak.", kind="schedule", at_least=0)
    weight_decay: float = setting(0.01, "Decoupled decay. Spares norms and biases.", at_least=0)
    betas: tuple[float, float] = setting((0.9, 0.999), "AdamW's two betas.")
    muon_momentum: float = setting(0.95, "The momentum of Muon.", at_least=0)
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm; 0 for never.", at_least=0)
    max_skipped: int = setting(5, "Stop after this many non-finite steps in a row.", at_least=1)
    whole_batch: bool = setting(
        True, "Compare examples, and balance experts, over the whole batch. Without, by micro-batch, in one pass."
    )

    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting("auto", "Precision of the forward pass.")
    shard: bool = setting(False, "Split the weights, gradients and optimizer state over the processes (FSDP2).")
    shard_group_size: int | None = setting(
        None, "Shard within groups of so many processes, such as a machine's, and replicate across them.", at_least=2
    )
    gradient_checkpointing: bool = setting(False, "Recompute activations to save memory.")
    fast_paths: bool = setting(True, "Fuse the loss, skip padding and so on. Without, the model runs the plain way.")
    compile: bool | None = setting(None, "Use torch.compile. Default: if the run is long enough to repay it.")
    tf32: bool = setting(False, "On NVIDIA GPUs, speed up fp32 products by rounding their inputs to 11 bits.")
    deterministic: bool = setting(False, "Give the same bits on any number of processes, and on every resume.")
    hub_kernels: bool = setting(False, "Let transformers fetch kernels for the model's layers from the Hub.")
    threads: int | None = setting(
        None, "CPU threads per process. Default: its share of the cores; 1 if --deterministic.", at_least=1
    )
    workers: int = setting(0, "Processes that load and collate batches, per training process.", at_least=0)

    log_every: int = setting(10, "Steps between rows of metrics.jsonl.", at_least=1)
    log_with: list[str] = setting([], "Accelerate trackers, such as tensorboard or wandb.")
    profile: bool = setting(False, "Write a trace of three steps, and print where their time went.", kind="action")
    eval_every: Interval = setting(500, "Steps between evaluations, or epoch; 0 for only at the end.", at_least=0)
    eval_limit: int | None = setting(None, "Most examples of each set in a mid-run evaluation.", at_least=1)
    final_eval_limit: int | None = setting(None, "The same for the last, in a quick trial.", kind="action", at_least=1)
    best_metric: str = setting("eval_loss", "The score that picks the best checkpoint.")
    higher_is_better: bool | None = setting(None, "Direction of --best-metric. Default: judged by its name.")
    patience: int | None = setting(None, "Stop after this many evaluations without a new best.", at_least=1)
    export: Literal["best", "last"] | None = setting(None, "Weights to export. Default: best with --patience.")
    push_to_hub: str | bool = setting(
        False, "Upload the export to this repository, or to one named as the run folder.", kind="action"
    )

    save_every: Interval = setting(500, "Steps between checkpoints, or epoch; 0 for only at the end.", at_least=0)
    save_minutes: float = setting(15.0, "Also save after this long without a checkpoint; 0 for never.", at_least=0)
    time_limit: str | None = setting(None, "Save and exit before the process is this old, as in 90m, 2h or 1:30:00.")
    background_saves: bool = setting(True, "Write checkpoints while training goes on, from a copy in memory.")
    keep_last: int = setting(2, "Newest checkpoints to keep, beside the best and the last before a decay.", at_least=1)
    keep_every: int | None = setting(None, "Also keep a checkpoint at each multiple of this step.", at_least=1)
    from_checkpoint: str | None = setting(None, "Branch a new run from this checkpoint folder.")
    stop_after: int | None = setting(None, "Save and exit after this step.", kind="action", at_least=1)
    allow_change: bool = setting(False, "Resume although the length or learning rate changed.", kind="action")
    overwrite: bool = setting(False, "Start again, removing what the toolkit wrote in the folder.", kind="action")

    # The values that the user did not give. It is a field so that `dataclasses.replace` carries it along.
    _defaults: dict[str, Any] | None = field(default=None, repr=False, compare=False)

    def __new__(cls, *_: Any, **passed: Any) -> Self:
        settings = super().__new__(cls)
        vars(settings)["_passed"] = list(passed)
        return settings

    def given(self) -> dict[str, Any]:
        """Return the settings that the user has passed or changed, even those that equal their defaults."""
        defaults = self._defaults or {}
        values = {name: getattr(self, name) for name in describe(type(self))}
        return {name: value for name, value in values.items() if as_json(value) != defaults.get(name, MISSING)}

    def __post_init__(self) -> None:
        for name, (hint, about) in describe(type(self)).items():
            value = convert(getattr(self, name), hint, name)
            if isinstance(value, int | float) and "at_least" in about and value < about["at_least"]:
                raise ToolkitError(f"{flag(name)} must be at least {about['at_least']}, not {value}.")
            setattr(self, name, value)
            if name in self.UNUSED and value != default_of(type(self), name):
                raise ToolkitError(f"This recipe has no use for {flag(name)}. Leave it out.")
        passed = vars(self).pop("_passed", ())
        if self._defaults is None:
            left = [name for name in describe(type(self)) if name not in passed]
            self._defaults = {name: as_json(getattr(self, name)) for name in left}
        if self.muon_momentum >= 1:
            raise ToolkitError(f"--muon-momentum must be below 1, not {self.muon_momentum}.")
        if self.decay_share > 1:
            raise ToolkitError(f"--decay-share must be at most 1, not {self.decay_share}.")
        if self.embedding_lr_ratio <= 0:
            raise ToolkitError(f"--embedding-lr-ratio must be above 0, not {self.embedding_lr_ratio}.")
        if self.steps is not None and self.epochs is not None:
            raise ToolkitError("Give --steps or --epochs, not both.")
        if self.epochs == 0:
            raise ToolkitError("--epochs must be more than 0.")
        if self.warmup > 1 and not self.warmup.is_integer():
            raise ToolkitError(f"--warmup is a whole number of steps or a share below 1, not {self.warmup}.")
        if self.min_lr_ratio > 1:
            raise ToolkitError(f"--min-lr-ratio is a share of the peak, at most 1, not {self.min_lr_ratio}.")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ToolkitError(f"--betas must each be at least 0 and below 1, not {self.betas}.")
        if self.time_limit is not None:
            seconds_in(self.time_limit)
        self.push_to_hub = SWITCHES.get(str(self.push_to_hub).lower(), self.push_to_hub)  # not a repository "False"
        if not isinstance(self.push_to_hub, str | bool | None):
            raise ToolkitError(f"--push-to-hub takes a repository's name, or true, not {self.push_to_hub!r}.")
        if not self.output_dir:
            raise ToolkitError("--output-dir is empty. Name a folder.")
        for name in ("output_dir", "from_checkpoint", "cache_dir"):
            require_local(flag(name), getattr(self, name, None) or "")


def is_about_training(name: str) -> bool:
    """Return whether a setting says how the steps are taken, as opposed to how their result is scored or exported."""
    after_training = (
        "output_dir",
        "eval_limit",
        "best_metric",
        "higher_is_better",
        "export",
        "keep_last",
        "keep_every",
    )
    return (name in describe(Settings) and name not in after_training) or name in ("attention", "generation_batch_size")


def seconds_in(duration: str) -> float:
    """A bare number is refused: it means minutes to SLURM, and seconds to most others."""
    text = duration.lower().replace(" ", "")
    seconds = 0.0
    clock = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text)
    if clock:
        seconds = sum(int(part or 0) * size for part, size in zip(clock.groups(), SECONDS.values(), strict=True))
    elif re.fullmatch(r"(\d+(\.\d+)?[dhms])+", text):
        seconds = sum(float(number) * SECONDS[unit] for number, unit in re.findall(r"([\d.]+)(\D)", text))
    if not seconds:
        raise ToolkitError(f"--time-limit must be a time such as 90m, 1h30m or 1:30:00, not {duration!r}.")
    return seconds
