"""The settings of a `Run`, and the functions that interpret their values."""

import re
from dataclasses import MISSING, dataclass, field
from typing import Any, ClassVar, Literal, Self

from toolkit.base.errors import ToolkitError, require_local
from toolkit.settings.fields import Interval, as_json, check_limits, convert, default_of, describe, flag, setting

AFTER_TRAINING = {"output_dir", "eval_limit", "best_metric", "higher_is_better", "export", "keep_last", "keep_every"}
SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
SWITCHES: dict[str, str | bool] = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

# Words in the name of a score that tell whether more or less of it is better.
LOSSES = "loss|perplexity|bits_per_byte|error|mse|mae|wer|cer"
LOWER_IS_BETTER = (
    f"{LOSSES}|losses|ppl|bpb|bpc|cross_entropy|crossentropy|nll|kl|divergence|distance|errors|rmse|rmsle|mape|smape|"
    "brier|ece|ter|fid"
)
HIGHER_IS_BETTER = (
    "accuracy|acc|f1|precision|recall|mcc|pearson|spearman|correlation|r2|auc|bleu|sacrebleu|chrf|meteor|rouge1|"
    "rouge2|rougel|rougelsum|exact_match|reward|mrr|ndcg|iou"
)


@dataclass(kw_only=True)
class Settings:
    """The settings of a `Run`, as a dataclass. Each field is also a flag: `batch_size` is `--batch-size`.

    To add a setting or change a default, subclass it under `@dataclass(kw_only=True)`. `UNUSED` may list inherited
    settings that a subclass does not use. They are left out of `--help`, and any value but the default is refused.
    """

    UNUSED: ClassVar[tuple[str, ...]] = ()

    output_dir: str = setting(
        "runs/default", "Folder for the model, checkpoints and report. Running the same command again resumes."
    )
    seed: int = setting(0, "Seed for the example order, masking and dropout.", kind="identity", at_least=0)
    batch_size: int = setting(32, "Examples per training step, over all processes.", kind="identity", at_least=1)
    micro_batch_size: int | None = setting(
        None, "Maximum examples per forward pass. Lower it to save memory. Default: automatic.", at_least=1
    )
    steps: int | None = setting(
        None, "Length of the run in steps, as an alternative to --epochs.", kind="schedule", at_least=1
    )
    epochs: float | None = setting(None, "Length of the run in passes over the data.", kind="schedule", above=0)

    optimizer: Literal["adamw", "adamw8bit", "muon"] = setting(
        "adamw",
        "Optimizer. adamw8bit saves memory. muon trains matrices with Muon and the rest with AdamW.",
        kind="identity",
    )
    learning_rate: float = setting(1e-4, "Peak learning rate.", kind="schedule", at_least=0)
    schedule: Literal["wsd", "cosine", "linear", "constant"] = setting(
        "linear", "Learning rate schedule after the warm-up. wsd holds the peak rate and then decays.", kind="schedule"
    )
    decay_share: float = setting(
        0.2, "Fraction of the run over which the wsd schedule decays.", kind="schedule", at_least=0, at_most=1
    )
    embedding_lr_ratio: float = setting(
        1.0,
        "Multiplier for the embeddings' learning rate. It does not increase their weight decay.",
        kind="identity",
        above=0,
    )
    warmup: float = setting(
        0.05, "Number of warm-up steps. A value below 1 is a fraction of the run.", kind="schedule", at_least=0
    )
    min_lr_ratio: float = setting(
        0.0, "Final learning rate, as a fraction of the peak.", kind="schedule", at_least=0, at_most=1
    )
    weight_decay: float = setting(0.01, "Decoupled weight decay. Norms and biases are not decayed.", at_least=0)
    betas: tuple[float, float] = setting(
        (0.9, 0.999), "Decay rates of AdamW's two moving averages.", at_least=0, below=1
    )
    muon_momentum: float = setting(0.95, "Momentum of the Muon optimizer.", at_least=0, below=1)
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm. 0 turns clipping off.", at_least=0)
    max_skipped: int = setting(
        5, "Stop after this many steps in a row with a NaN or infinite loss or gradient.", at_least=1
    )
    whole_batch: bool = setting(
        True, "Compute a loss that compares examples, such as expert balancing, over the whole batch."
    )

    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "Precision of the forward pass. auto is bf16 where the device supports it."
    )
    shard: bool = setting(False, "Split the weights, gradients and optimizer state over the processes (FSDP2).")
    shard_group_size: int | None = setting(
        None, "Shard within groups of this many processes, and replicate across the groups.", at_least=2
    )
    gradient_checkpointing: bool = setting(False, "Save memory by recomputing activations in the backward pass.")
    fast_paths: bool = setting(True, "Save time and memory by skipping padding and computing the loss in chunks.")
    compile: bool | None = setting(None, "Use torch.compile. Default: on if the run is long enough to gain from it.")
    tf32: bool = setting(False, "On NVIDIA GPUs, speed up fp32 products by rounding their inputs to 11 bits.")
    deterministic: bool = setting(
        False, "Give bit-identical results on any number of processes, and after every resume."
    )
    hub_kernels: bool = setting(False, "Let transformers fetch kernels for the model's layers from the Hub.")
    threads: int | None = setting(
        None, "CPU threads per process. Default: an equal share of the cores, or 1 with --deterministic.", at_least=1
    )
    workers: int = setting(0, "Data loader workers per training process.", at_least=0)

    log_every: int = setting(10, "Write the loss to metrics.jsonl every N steps.", at_least=1)
    log_with: list[str] = setting([], "Accelerate trackers to log to, such as tensorboard or wandb.")
    profile: bool = setting(
        False, "Profile three steps, and write a summary and a trace to the run folder.", kind="action"
    )
    eval_every: Interval = setting(
        500, "Steps between evaluations, or 'epoch'. 0 evaluates only at the end.", at_least=0
    )
    eval_limit: int | None = setting(None, "Maximum examples per set in an evaluation during training.", at_least=1)
    final_eval_limit: int | None = setting(
        None, "Maximum examples per set in the final evaluation.", kind="action", at_least=1
    )
    best_metric: str = setting("eval_loss", "Name of the score that decides which checkpoint is the best.")
    higher_is_better: bool | None = setting(
        None, "Whether a higher --best-metric is better. Default: inferred from its name."
    )
    patience: int | None = setting(None, "Stop after this many evaluations without a new best score.", at_least=1)
    export: Literal["best", "last"] | None = setting(
        None, "Whether to export the best or the last weights. Default: best with --patience, otherwise last."
    )
    push_to_hub: str | bool = setting(
        False, "Upload the export to this Hub repository. With no name, the run folder's name is used.", kind="action"
    )

    save_every: Interval = setting(500, "Steps between checkpoints, or 'epoch'. 0 saves only at the end.", at_least=0)
    save_minutes: float = setting(
        15.0, "Also save after this many minutes without a checkpoint. 0 turns this off.", at_least=0
    )
    time_limit: str | None = setting(None, "Save and exit within this time, such as 90m, 2h or 1:30:00.")
    background_saves: bool = setting(True, "Write checkpoints from a copy in memory while training continues.")
    keep_last: int = setting(
        2,
        "Number of recent checkpoints to keep. The best one, and the last one before a wsd decay, are also kept.",
        at_least=1,
    )
    keep_every: int | None = setting(None, "Also save a checkpoint every N steps, and never delete it.", at_least=1)
    from_checkpoint: str | None = setting(None, "Start a new run from a checkpoint of another run.")
    stop_after: int | None = setting(None, "Save and exit after this step.", kind="action", at_least=1)
    allow_change: bool = setting(
        False,
        "Resume even though the length, the learning rate schedule or the files of --model have changed.",
        kind="action",
    )
    overwrite: bool = setting(False, "Delete the files that the run wrote, and start again.", kind="action")

    # The values that the user did not give. It is a field so that `dataclasses.replace` carries it along.
    _defaults: dict[str, Any] | None = field(default=None, repr=False, compare=False)

    def __new__(cls, *_: Any, **passed: Any) -> Self:
        # Only here can an argument that equals its default be told from one that was left out.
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
            check_limits(value, about, name)
            setattr(self, name, value)
            if name in self.UNUSED and value != default_of(type(self), name):
                raise ToolkitError(f"This recipe does not use {flag(name)}. Leave it out.")
        passed = vars(self).pop("_passed", ())
        if self._defaults is None:
            left = [name for name in describe(type(self)) if name not in passed]
            self._defaults = {name: as_json(getattr(self, name)) for name in left}
        if self.steps is not None and self.epochs is not None:
            raise ToolkitError("Give --steps or --epochs, not both.")
        if self.warmup > 1 and not self.warmup.is_integer():
            raise ToolkitError(f"--warmup is a whole number of steps or a share below 1, not {self.warmup}.")
        if self.time_limit is not None:
            seconds_in(self.time_limit)
        # `--push-to-hub false` must not create a repository named "false".
        self.push_to_hub = SWITCHES.get(str(self.push_to_hub).lower(), self.push_to_hub)
        if not self.output_dir:
            raise ToolkitError("--output-dir is empty. Name a folder.")
        for name in ("output_dir", "from_checkpoint", "cache_dir"):
            require_local(flag(name), getattr(self, name, None) or "")


def recipes_own(settings: Settings) -> set[str]:
    """Return the names of the settings that a recipe has added to the toolkit's."""
    base = next(cls for cls in type(settings).__mro__ if cls.__module__.startswith("toolkit.settings."))
    return describe(type(settings)).keys() - describe(base).keys()


def about_training(settings: Settings) -> set[str]:
    """Return the names of the settings that may say how steps are taken, and not how a model is scored or exported."""
    return {*describe(Settings), *recipes_own(settings), "attention", "generation_batch_size"} - set(AFTER_TRAINING)


def seconds_in(duration: str) -> float:
    """Parse a --time-limit. A bare number is refused: it means minutes to SLURM, and seconds to most other tools."""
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


def is_higher_better(metric: str, chosen: bool | None) -> bool:
    """Return the direction that the user has `chosen` for a score, or else the direction that its name suggests."""
    return not _has_word(metric, LOWER_IS_BETTER) if chosen is None else chosen


def is_direction_known(metric: str) -> bool:
    """Return whether a score's name suggests exactly one direction."""
    return _has_word(metric, LOWER_IS_BETTER) != _has_word(metric, HIGHER_IS_BETTER)


def direction_key(metric: str, chosen: bool | None) -> bool | None:
    """Return the direction as a checkpoint stores it. There, None means that lower is better only for `LOSSES`."""
    if chosen is None and _has_word(metric, LOWER_IS_BETTER) and not _has_word(metric, LOSSES):
        return False
    return chosen


def _has_word(metric: str, words: str) -> bool:
    spaced = re.sub(r"[^a-z0-9]", "_", f"_{metric.lower()}_")
    return re.search(f"_({words})_", spaced) is not None
