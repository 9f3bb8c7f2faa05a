"""Whether a command continues the run in a folder, or describes another one."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.utils.data import TensorDataset

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.base.run_files import checkpoint_paths
from toolkit.base.seeds import seeded
from toolkit.base.wrappers import shards_of, unwrap
from toolkit.checkpoint.folder import Checkpoint
from toolkit.data.mixture import Mixture, is_plain, parts_of
from toolkit.data.order import spread
from toolkit.distributed.ranks import on_all
from toolkit.loaders import fetch
from toolkit.run.folder import start_again
from toolkit.settings.fields import flag, values_of
from toolkit.settings.run import Settings

SAMPLED_EXAMPLES = 1024
CHUNK = 64
# Config entries that record where a model came from or how it is run, not what it is.
INCIDENTAL = {"transformers_version", "architectures", "dtype", "torch_dtype", "use_cache", "gradient_checkpointing"}
INCIDENTAL |= {"bnb_4bit_compute_dtype"}
# These are free to change on resume, but the result then differs from an unbroken run's.
SHAPES_THE_UPDATE = {"weight_decay", "betas", "max_grad_norm", "muon_momentum", "whole_batch"}
SHAPES_THE_RESULT = SHAPES_THE_UPDATE | {"micro_batch_size", "precision", "compile", "tf32", "deterministic"}
SHAPES_THE_RESULT |= {"hub_kernels", "fast_paths", "generation_batch_size"}


def data_fingerprint(data: Any, digests: dict[int, list[str]] | None = None) -> str:
    """By content. Data in memory or in Arrow is read whole. Other data sets, which may be costly to read, are known
    by their length and a sample, unless they have a `fingerprint` attribute. `digests` are of parts already read."""
    if _has_own(data):
        return data.fingerprint
    if isinstance(data, Mixture):
        parts = [(str(data.shares[name]), data_fingerprint(part, digests)) for name, part in data.sources.items()]
        return fingerprint(parts)
    if digests and id(data) in digests:
        return fingerprint(len(data), digests[id(data)])
    whole = isinstance(data, list | tuple | TensorDataset) or type(data).__module__.startswith("datasets.")
    indices = spread(len(data), None if whole else SAMPLED_EXAMPLES)
    with seeded(0):
        return fingerprint(len(data), [_digest(data, indices, start) for start in range(0, len(indices), CHUNK)])


def _has_own(data: Any) -> bool:
    return isinstance(getattr(data, "fingerprint", None), str)


def _digest(data: Any, indices: Sequence[int], start: int) -> str:
    return fingerprint(fetch(data, list(indices[start : start + CHUNK])))


def agreed_fingerprint(accelerator: Accelerator, data: Any, what: str) -> str:
    """The processes share the reading of plain data. They have to agree: two read each chunk, and all the first."""
    rank = accelerator.process_index
    processes = accelerator.num_processes
    differs = ToolkitError(
        f"The {what} differs between processes. Give each the whole data, and seed any random split: the Run shards it."
    )

    def shared_digests(part: Any) -> list[str]:
        starts = range(0, len(part), CHUNK)
        own = {*starts[:1], *starts[rank::processes], *starts[(rank + 1) % processes :: processes]}
        found = on_all(accelerator, lambda: {start: _digest(part, range(len(part)), start) for start in own})
        merged = {start: digest for digests in found for start, digest in digests.items()}
        if any(digests.items() - merged.items() for digests in found):
            raise differs
        return [merged.get(start, "") for start in starts]

    shared = {id(part): shared_digests(part) for part in parts_of(data) if is_plain(part) and not _has_own(part)}
    first, *others = on_all(accelerator, lambda: data_fingerprint(data, shared))
    if any(other != first for other in others):
        raise differs
    return first


def weights_fingerprint(accelerator: Accelerator, model: nn.Module) -> str:
    """Of every weight and buffer, in the present layout."""
    mine = accelerator.is_main_process or shards_of(model) is not None
    return "".join(on_all(accelerator, lambda: fingerprint(model.state_dict()) if mine else ""))


def describe_run(settings: Settings, model: nn.Module, data: str, tokenizer: Any, rates: list[float]) -> dict[str, Any]:
    """What a checkpoint remembers of the command, for `check_resume`."""
    config: Any = getattr(unwrap(model), "config", None)
    entries = config.to_dict() if hasattr(config, "to_dict") else {}
    for name, adapter in getattr(unwrap(model), "peft_config", {}).items():  # its scale is in none of its tensors
        entries[f"{name} adapter"] = {key: getattr(adapter, key, None) for key in ("lora_alpha", "use_rslora")}
    return {
        "identity": values_of(settings, "identity"),
        "schedule": values_of(settings, "schedule"),
        "free": {name: value for name, value in values_of(settings, "free").items() if name in SHAPES_THE_RESULT},
        "rates": rates,
        "data": data,
        "tokenizer": fingerprint(tokenizer.get_vocab()) if hasattr(tokenizer, "get_vocab") else None,
        "model": _essentials(entries),
    }


def _essentials(entries: dict[str, Any], prefix: str = "") -> dict[str, str]:
    found: dict[str, str] = {}
    for key, value in entries.items():
        if isinstance(value, dict):
            found |= _essentials(value, f"{prefix}{key}.")
        elif key not in INCIDENTAL and not str(key).startswith("_"):
            found[f"{prefix}{key}"] = json.dumps(value, default=str)
    return found


def check_resume(then: dict[str, Any], now: dict[str, Any], settings: Settings, *, finished: bool) -> None:
    """Refuse a changed identity, a changed schedule without --allow-change, and a change that no step would use."""
    refusal = f"{settings.output_dir} holds another run"
    way_out = start_again(settings)
    changes = _changed_flags(then, now, "identity")
    if changes:
        raise ToolkitError(f"{refusal}: {changes}. Change it back, {way_out}.")
    if then["data"] != now["data"]:
        raise ToolkitError(
            f"{refusal}: the training data (--data), its --weights or its --tokenizer has changed, or the rows that "
            f"--where selects or --eval-data excludes. Restore it, {way_out}."
        )
    _check_same_model(then, now, refusal, f"Change it back, {way_out}.")
    if then.get("weights") and now.get("weights") not in (None, then["weights"]) and not settings.allow_change:
        raise ToolkitError(
            f"{refusal}: it began from other weights than those that --model holds now. To go on from its checkpoint "
            f"all the same, add --allow-change. Otherwise put them back, {way_out}."
        )
    changes = _changed_flags(then, now, "schedule")
    if not changes and then["rates"] != now["rates"]:
        changes = f"the optimizer's learning rates were {then['rates']} and are now {now['rates']}"
    if changes and not settings.allow_change:
        raise ToolkitError(
            f"The schedule of {settings.output_dir} would change: {changes}. To go on with the new one, add "
            f"--allow-change. Otherwise change it back, {way_out}."
        )
    if finished:
        of_updates = {"free": {name: now["free"][name] for name in now["free"].keys() & SHAPES_THE_UPDATE}}
        unused = _changed_flags(then, of_updates, "free") or ("" if length_changed(then, now) else changes)
        if unused:
            raise ToolkitError(
                f"The run in {settings.output_dir} has finished, so no step would use this change: {unused}. "
                f"Change it back, give more --steps with --allow-change, {way_out}."
            )
        return
    changes = "; ".join(filter(None, [changes, _changed_flags(then, now, "free")]))
    if changes:
        note(f"resuming with changes: {changes}.")


def length_changed(then: dict[str, Any], now: dict[str, Any]) -> bool:
    return any(then["schedule"][name] != now["schedule"][name] for name in ("steps", "epochs"))


def branch_point(now: dict[str, Any], settings: Settings) -> Checkpoint:
    """The checkpoint that --from-checkpoint names. A branch may change anything but the model and its tokenizer."""
    path = Path(settings.from_checkpoint or "").expanduser()
    if not (path / "manifest.json").exists():
        steps = ", ".join(map(str, checkpoint_paths(path).values())) or "RUN/checkpoints/step-N"
        raise ToolkitError(f"--from-checkpoint {path} is not a checkpoint. Name one, such as {steps}.")
    if Path(settings.output_dir).expanduser().resolve() in path.resolve().parents:
        raise ToolkitError("--from-checkpoint lies inside --output-dir. Give the branch a folder of its own.")
    checkpoint = Checkpoint.read(path)
    if "command" not in checkpoint.info:
        raise ToolkitError(f"--from-checkpoint {path} was not written by a Run. Load it with toolkit.resume.")
    way_out = "Give the branch the same one, for example with the first run's config.json as --config."
    _check_same_model(checkpoint.info["command"], now, f"{path} holds another model", way_out, branch=True)
    return checkpoint


def check_source(source: list[Any] | None, settings: Settings) -> None:
    """On resume: refuse a --from-checkpoint other than `source`. One that has gone is no longer needed."""
    path = Path(settings.from_checkpoint or "").expanduser()
    if not settings.from_checkpoint or (source and not (path / "manifest.json").exists()):
        return
    if not source or source != source_of(Checkpoint.read(path)):
        began = f"branched from another checkpoint (at step {source[1]})" if source else "is no branch"
        raise ToolkitError(
            f"{settings.output_dir} holds a run that {began}, so --from-checkpoint {path} would be ignored. "
            f"Leave that out to resume, {start_again(settings)}."
        )


def source_of(checkpoint: Checkpoint) -> list[Any]:
    return [checkpoint.run_id, checkpoint.step]


def _check_same_model(
    then: dict[str, Any], now: dict[str, Any], refusal: str, way_out: str, *, branch: bool = False
) -> None:
    if then["tokenizer"] and now["tokenizer"] and then["tokenizer"] != now["tokenizer"]:
        raise ToolkitError(f"{refusal}: its --tokenizer has another vocabulary. {way_out}")
    # Only entries on both sides: a newer transformers may add some.
    for key in sorted(then["model"].keys() & now["model"].keys()):
        adjustable = branch and any(word in key for word in ("drop", "max_position_embeddings", "rope"))
        if then["model"][key] != now["model"][key] and not adjustable:
            raise ToolkitError(
                f"{refusal}: the model's {key} was {then['model'][key]} and is now {now['model'][key]}. {way_out}"
            )


def _changed_flags(then: dict[str, Any], now: dict[str, Any], kind: str) -> str:
    def shown(value: Any) -> str:
        return "unset" if value is None else str(value)

    changed = [name for name in now[kind] if name in then[kind] and then[kind][name] != now[kind][name]]
    changed = [name for name in changed if kind != "free" or now[kind][name] is not None]  # unset, it is kept
    return "; ".join(
        f"{flag(name)} was {shown(then[kind][name])} and is now {shown(now[kind][name])}" for name in changed
    )
