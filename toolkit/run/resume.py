"""Where a run starts: at step 0, at its own newest checkpoint, or at the checkpoint that it branches from.

Each checkpoint stores a description of the command that wrote it. A launch that describes another run is refused.
"""

import json
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.utils.data import TensorDataset

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.base.run_folder import require_checkpoint
from toolkit.base.seeds import seeded
from toolkit.base.wrappers import shards_of, unwrap
from toolkit.checkpoint.folder import Checkpoint
from toolkit.checkpoint.migrate import migrate_identity
from toolkit.checkpoint.state import State
from toolkit.data.cache import cache_root, content_key
from toolkit.data.mixture import Mixture, is_plain, parts_of
from toolkit.data.order import evenly_spaced
from toolkit.distributed.ranks import on_all, on_main
from toolkit.run.batches import Feed
from toolkit.run.folder import START_AGAIN, RunFolder, base_of_adapter
from toolkit.run.objective import Objective
from toolkit.run.optim import USE_SCHEDULE, Optimizers, exports_best
from toolkit.run.prepare import Prepared
from toolkit.settings.fields import flag, values_of
from toolkit.settings.recipe import RecipeSettings
from toolkit.settings.run import Settings, direction_key, is_direction_known, is_higher_better, recipes_own
from toolkit.window import fetch

SAMPLED_EXAMPLES = 1024
CHUNK = 64
WEIGHT_FILES = ("adapter_model.*", "model*.safetensors", "pytorch_model*.bin")  # The first kind that exists is read.
# These config entries record where a model came from or how it is run, and not what it is.
INCIDENTAL = {"transformers_version", "architectures", "dtype", "torch_dtype", "use_cache", "gradient_checkpointing"}
INCIDENTAL |= {"bnb_4bit_compute_dtype"}
# These settings are free to change on resume, but the result then differs from an unbroken run's.
SHAPES_THE_UPDATE = {"weight_decay", "betas", "max_grad_norm", "muon_momentum", "whole_batch"}
SHAPES_THE_RESULT = SHAPES_THE_UPDATE | {"micro_batch_size", "precision", "compile", "tf32", "deterministic"}
SHAPES_THE_RESULT |= {"hub_kernels", "fast_paths", "generation_batch_size"}


@dataclass
class Best:
    """The best evaluation so far. `basis` is a digest of what was measured, because only like scores compare."""

    basis: str | None = None
    step: int | None = None
    score: float | None = None
    evaluations_since: int = 0
    last_evaluated: int | None = None

    def observe(self, step: int, scores: dict[str, float], settings: Settings) -> float:
        """Record that step's scores, which may be a new best. Return the score that decides."""
        metric = settings.best_metric
        score = scores.get(metric, scores.get(f"eval_{metric}"))
        if score is None:
            raise ToolkitError(f"--best-metric {metric} is not among the scores: {', '.join(scores)}.")
        higher = is_higher_better(metric, settings.higher_is_better)
        self.last_evaluated = step
        self.evaluations_since += 1
        if math.isfinite(score) and (self.score is None or (score > self.score if higher else score < self.score)):
            self.step = step
            self.score = score
            self.evaluations_since = 0
        return score


@dataclass
class Record:
    """What a checkpoint remembers of the steps so far."""

    skipped: dict[str, int] = field(default_factory=dict)  # how many updates were skipped, by reason
    bad_in_a_row: int = 0  # how many of the latest steps were not finite
    idle_steps: int = 0  # the number of steps so far if none has changed a weight, and otherwise 0
    pinned: list[int] = field(default_factory=list)  # the steps whose checkpoints are never pruned
    source: list[Any] | None = None  # the run id and the step that the run branched from
    data_from: int = 0  # the step after which the data's first epoch began
    cursors: dict[str, Any] = field(default_factory=dict)  # where each stream stands, by its fingerprint

    def first_step(self) -> int:
        """Return the step at which the run began, which is 0 unless it is a branch."""
        return self.source[1] if self.source else 0

    def require_an_update(self, objective: Objective) -> None:
        if not self.idle_steps:
            return
        causes = [f"{count:,} were skipped ({reason})." for reason, count in self.skipped.items()]
        if without_gradient := max(0, self.idle_steps - sum(self.skipped.values())):
            causes.append(f"{without_gradient:,} had a gradient of zero. {objective.no_gradient_hint}".strip())
        raise ToolkitError(f"None of the {self.idle_steps:,} steps trained the model. {' '.join(causes)}")


@dataclass
class Start:
    """Where a launch begins. If it `resumes`, the checkpoint is the run's own. Otherwise the run branches from it."""

    checkpoint: Checkpoint | None = None
    resumes: bool = False
    step: int = 0
    total_steps: int = 0
    record: Record = field(default_factory=Record)
    best: Best = field(default_factory=Best)


def find_start(
    accelerator: Accelerator, settings: Settings, command: dict[str, Any], newest: Checkpoint | None, feed: Feed
) -> Start:
    """Return where this launch begins, and refuse a `command` that does not continue that checkpoint."""
    start = Start()
    if newest is not None:
        start = Start(newest, resumes=True, step=newest.step)
        start.record = Record(**newest.info["record"])
        start.best = Best(**newest.info["best"])
        path = Path(settings.from_checkpoint or "").expanduser()
        if settings.from_checkpoint and (not start.record.source or (path / "manifest.json").exists()):
            named = on_main(accelerator, lambda: _read_branch_point(command, settings))
            if start.record.source != [named.run_id, named.step]:
                raise ToolkitError(f"The run did not begin from {path}. Leave out --from-checkpoint, {START_AGAIN}.")
    elif settings.from_checkpoint:
        source = on_main(accelerator, lambda: _read_branch_point(command, settings))
        source.verify(accelerator, "Give another --from-checkpoint.")
        start = Start(source, step=source.step, record=_record_of_branch(source, command))

    batches = max(1, math.ceil(round((settings.epochs or 1) * (feed.steps_per_epoch // feed.reuse), 6)))
    start.total_steps = total = settings.steps or start.record.data_from + batches * feed.reuse
    if newest is not None:
        finished = start.step >= total or start.best.evaluations_since >= (settings.patience or math.inf)
        _check_resume(newest.info["command"], command, settings, finished=finished)
    if start.checkpoint and (start.step > total or (start.step == total and not start.resumes)):
        raise ToolkitError(
            f"{start.checkpoint.path} is at step {start.step}, and the run would end at step {total}. "
            "Give more --steps or --epochs: they include what has been trained already."
        )
    return start


def restore(prepared: Prepared, command: dict[str, Any], start: Start, state: State, optimizers: Optimizers) -> None:
    """Load the checkpoint that the launch starts from, if there is one."""
    if start.checkpoint is None:
        return
    saved = start.checkpoint.info["command"]
    if optimizers.schedulers and saved["rates"] != command["rates"]:
        raise ToolkitError(f"The learning rate cannot change here: the scheduler has saved it. {USE_SCHEDULE}")
    counts_new_epochs = not start.resumes and start.record.data_from == start.step and not prepared.settings.steps
    length_changed = _length_changed(saved, command) or counts_new_epochs
    optional = ["scaler"]
    if prepared.settings.allow_change or not start.resumes:  # The run may change over from a scheduler to --schedule.
        optional += [name for name, item in optimizers.state().items() if item is None]
    with optimizers.keeping_options(saved.get("options", {}), length_changed=length_changed):
        start.checkpoint.restore(prepared.accelerator, state, tuple(optional))


def best_so_far(accelerator: Accelerator, settings: Settings, start: Start, sets: dict[str, Any]) -> Best:
    """Return the checkpoint's best evaluation. If that measured something else, keep its step and start afresh."""
    if settings.higher_is_better is None and not is_direction_known(settings.best_metric) and not start.resumes:
        raise ToolkitError("This --best-metric needs --higher-is-better or --no-higher-is-better.")
    data = [agreed_fingerprint(accelerator, examples, "evaluation data") for examples in sets.values()]
    direction = direction_key(settings.best_metric, settings.higher_is_better)
    basis = fingerprint(data, settings.eval_limit, settings.best_metric, direction)
    if not sets or start.best.basis == basis:
        return start.best
    if start.best.step is not None:
        note("the evaluation data, limit or metric has changed, so the search for the best starts afresh.")
        start.record.pinned.append(start.best.step)
    return Best(basis)


def best_checkpoint(folder: RunFolder, best: Best, step: int) -> Checkpoint | None:
    """Verify and return the checkpoint to go back to if the run ended at `step`, or None if it keeps its weights."""
    if not exports_best(folder.settings) or best.step in (None, step):
        return None
    path = folder.path / "checkpoints" / f"step-{best.step}"
    remedy = "Put the best checkpoint back, or run again with --export last."
    if not on_main(folder.accelerator, (path / "manifest.json").exists):
        raise ToolkitError(f"{path} is missing, and held the weights to export. {remedy}")
    checkpoint = on_main(folder.accelerator, lambda: Checkpoint.read(path))
    checkpoint.verify(folder.accelerator, remedy)
    return checkpoint


# Comparing two commands


def _check_resume(then: dict[str, Any], now: dict[str, Any], settings: Settings, *, finished: bool) -> None:
    """Refuse a changed identity, a changed schedule without --allow-change, and a change that no step would use."""
    refusal = f"{settings.output_dir} holds another run"
    if changes := _changed_flags(migrate_identity(then["identity"]), now["identity"]):
        raise ToolkitError(f"{refusal}: {changes}. Change it back, {START_AGAIN}.")
    if then["data"] != now["data"]:
        raise ToolkitError(
            f"{refusal}: the training data (--data), its --weights or its --tokenizer has changed, or the rows that "
            f"--where selects or --eval-data excludes. Restore it, {START_AGAIN}."
        )
    if change := _changed_model(then, now):
        raise ToolkitError(f"{refusal}: {change}. Change it back, {START_AGAIN}.")
    if then.get("weights") and now["weights"] not in (None, then["weights"]) and not settings.allow_change:
        raise ToolkitError(
            f"{refusal}: the weights in --model have changed, or those of a teacher or a reward model. "
            f"Add --allow-change, {START_AGAIN}."
        )

    schedule = _changed_flags(then["schedule"], now["schedule"])
    if not schedule and then["rates"] != now["rates"]:
        schedule = f"the optimizer's learning rates were {then['rates']} and are now {now['rates']}"
    if schedule and not settings.allow_change:
        raise ToolkitError(f"The schedule would change: {schedule}. Change it back, add --allow-change, {START_AGAIN}.")

    free = {name: value for name, value in now["free"].items() if value is not None}  # An unset one keeps its value.
    if finished:
        unused = _changed_flags(then["free"], {name: free[name] for name in free.keys() & SHAPES_THE_UPDATE})
        unused = unused or ("" if _length_changed(then, now) else schedule)
        if unused:
            raise ToolkitError(
                f"The run in {settings.output_dir} has finished, so no step would use this change: {unused}. "
                f"Change it back, give more --steps with --allow-change, {START_AGAIN}."
            )
    elif changes := "; ".join(filter(None, [schedule, _changed_flags(then["free"], free)])):
        note(f"resuming with changes: {changes}.")


def _length_changed(then: dict[str, Any], now: dict[str, Any]) -> bool:
    return any(then["schedule"][name] != now["schedule"][name] for name in ("steps", "epochs"))


def _changed_flags(then: dict[str, Any], now: dict[str, Any]) -> str:
    """Describe the settings that differ, or return "" if none does."""
    changed = [name for name in now if name in then and then[name] != now[name]]
    return "; ".join(f"{flag(name)} was {then[name]} and is now {now[name]}" for name in changed)


def _changed_model(then: dict[str, Any], now: dict[str, Any], may_change: Sequence[str] = ()) -> str:
    """Describe the first difference in the tokenizer or config, other than in keys that contain `may_change`."""
    if then["tokenizer"] and now["tokenizer"] and then["tokenizer"] != now["tokenizer"]:
        return "its --tokenizer has another vocabulary"
    for key in sorted(then["model"].keys() & now["model"].keys()):  # A newer transformers may add keys.
        if then["model"][key] != now["model"][key] and not any(word in key for word in may_change):
            return f"the model's {key} was {then['model'][key]} and is now {now['model'][key]}"
    return ""


# Branching


def _read_branch_point(command: dict[str, Any], settings: Settings) -> Checkpoint:
    """Return the checkpoint that --from-checkpoint names. A branch may change all but the model and its tokenizer."""
    path = require_checkpoint(settings.from_checkpoint or "")
    if Path(settings.output_dir).expanduser().resolve() in path.resolve().parents:
        raise ToolkitError("--from-checkpoint lies inside --output-dir. Give the branch a folder of its own.")
    checkpoint = Checkpoint.read(path)
    if "command" not in checkpoint.info:
        raise ToolkitError(f"--from-checkpoint {path} was not written by a Run. Load it with toolkit.resume.")
    if change := _changed_model(checkpoint.info["command"], command, ("drop", "max_position_embeddings", "rope")):
        raise ToolkitError(f"{path} holds another model: {change}. Give the branch the same model.")
    return checkpoint


def _record_of_branch(source: Checkpoint, command: dict[str, Any]) -> Record:
    then = source.info["command"]
    before = Record(**source.info["record"])
    record = Record(source=[source.run_id, source.step], data_from=before.data_from, cursors=before.cursors)
    if then["data"] != command["data"] or then["identity"]["batch_size"] != command["identity"]["batch_size"]:
        record.data_from = source.step
    return record


# Describing a command


def describe_run(prepared: Prepared, feed: Feed, tokenizer: Any, optimizers: Optimizers) -> dict[str, Any]:
    """Return the description of this launch that its checkpoints store."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
    settings = prepared.settings
    model = unwrap(prepared.model)
    config: Any = getattr(model, "config", None)
    entries = config.to_dict() if hasattr(config, "to_dict") else {}
    for name, adapter in getattr(model, "peft_config", {}).items():  # An adapter's scale is in none of its tensors.
        entries[f"{name} adapter"] = {key: getattr(adapter, key, None) for key in ("lora_alpha", "use_rslora")}
    data = agreed_fingerprint(prepared.accelerator, feed.data, "training data")
    shapes_the_result = SHAPES_THE_RESULT | recipes_own(settings)
    return {
        "identity": values_of(settings, "identity"),
        "schedule": values_of(settings, "schedule"),
        "free": {name: value for name, value in values_of(settings, "free").items() if name in shapes_the_result},
        "rates": optimizers.peak_rates(),
        "data": data if feed.groups is None else fingerprint(data, feed.groups),
        "tokenizer": fingerprint(tokenizer.get_vocab()) if hasattr(tokenizer, "get_vocab") else None,
        "model": _flat_config(entries),
        "options": optimizers.option_digests(),
        "weights": on_main(prepared.accelerator, lambda: _weight_files_fingerprint(settings)),
    }


def _flat_config(entries: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in entries.items():
        if isinstance(value, dict):
            flat |= _flat_config(value, f"{prefix}{key}.")
        elif key not in INCIDENTAL and not str(key).startswith("_"):
            flat[f"{prefix}{key}"] = json.dumps(value, default=str)
    return flat


def data_fingerprint(data: Any, digests: dict[int, list[str]] | None = None) -> str:
    """Return a digest of the data's content. `digests` has the chunks of any parts that were read already, by `id`.

    Data in memory or in Arrow is read whole. Another data set may be costly to read, so it is known by its length and
    a sample, unless it has a `fingerprint` attribute.
    """
    if _has_fingerprint(data):
        return data.fingerprint
    if isinstance(data, Mixture):
        parts = [(str(data.shares[name]), data_fingerprint(part, digests)) for name, part in data.sources.items()]
        return fingerprint(parts)
    if digests and id(data) in digests:
        return fingerprint(len(data), digests[id(data)])
    whole = isinstance(data, list | tuple | TensorDataset) or type(data).__module__.startswith("datasets.")
    indices = evenly_spaced(len(data), None if whole else SAMPLED_EXAMPLES)
    with seeded(0):
        return fingerprint(len(data), [_digest(data, indices, start) for start in range(0, len(indices), CHUNK)])


def agreed_fingerprint(accelerator: Accelerator, data: Any, what: str) -> str:
    """Return `data_fingerprint(data)`, and refuse data that differs between the processes.

    The processes share the reading of plain data. Two of them read each chunk, and all of them read the first.
    """
    rank = accelerator.process_index
    processes = accelerator.num_processes
    differs = ToolkitError(
        f"The {what} differs between processes. Give each the whole data, and seed any random split: the Run shards it."
    )

    def shared_digests(part: Any) -> list[str]:
        starts = range(0, len(part), CHUNK)
        own = {*starts[:1], *starts[rank::processes], *starts[(rank + 1) % processes :: processes]}
        by_process = on_all(accelerator, lambda: {start: _digest(part, range(len(part)), start) for start in own})
        merged = {start: digest for digests in by_process for start, digest in digests.items()}
        if any(digests.items() - merged.items() for digests in by_process):
            raise differs
        return [merged.get(start, "") for start in starts]

    plain_parts = [part for part in parts_of(data) if is_plain(part) and not _has_fingerprint(part)]
    shared = {id(part): shared_digests(part) for part in plain_parts}
    first, *others = on_all(accelerator, lambda: data_fingerprint(data, shared))
    if any(other != first for other in others):
        raise differs
    return first


def _has_fingerprint(data: Any) -> bool:
    return isinstance(getattr(data, "fingerprint", None), str)


def _digest(data: Any, indices: Sequence[int], start: int) -> str:
    return fingerprint(fetch(data, list(indices[start : start + CHUNK])))


def weights_fingerprint(accelerator: Accelerator, model: nn.Module) -> str:
    """Return a digest of every weight and buffer. It depends on how the model is sharded."""
    takes_part = accelerator.is_main_process or shards_of(model) is not None
    return "".join(on_all(accelerator, lambda: fingerprint(model.state_dict()) if takes_part else ""))


def _weight_files_fingerprint(settings: Settings) -> str | None:
    """Return a digest of the weight files of --model, its base and any frozen models, or None if there are none."""
    if not isinstance(settings, RecipeSettings) or not getattr(settings, "pretrained", True):
        return None
    model = _local_folder(settings.model, settings.revision)
    base = _local_folder(base_of_adapter(model) if model else None)
    frozen = map(_local_folder, [getattr(settings, "teacher", None), *getattr(settings, "frozen_models", ())])
    keys = []
    for folder in filter(None, [model, base, *frozen]):
        files: list[Path] = next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHT_FILES)), [])
        keys += [content_key(cache_root(settings.cache_dir), file) for file in files]
    return fingerprint(keys) if keys else None


def _local_folder(name: str | None, revision: str | None = None) -> Path | None:
    """Return a model's own folder, or its folder in the Hub's cache."""
    import huggingface_hub

    if not name:
        return None
    if os.path.isdir(os.path.expanduser(name)):
        return Path(name).expanduser()
    for file in ("adapter_config.json", "config.json"):
        with suppress(ValueError):  # The name may be no Hub id.
            found = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
            if isinstance(found, str):
                return Path(found).parent
    return None
