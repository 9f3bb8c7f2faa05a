"""A saved run describes itself: a setting that the command does not give comes from the run or export in use.

A command takes its settings from one of four origins:

- It resumes the run in its `--output-dir`.
- It scores or predicts with the finished run in its `--output-dir`.
- It branches from a checkpoint of another run.
- Its `--model` is an export.

Nothing heavy is imported, so that a mistake in the flags is reported at once.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.base.run_folder import EXPORTS, MARKER, checkpoint_paths
from toolkit.checkpoint.migrate import migrate_run
from toolkit.settings.fields import as_json, default_of, describe, values_of, with_flags
from toolkit.settings.recipe import PRESETS
from toolkit.settings.run import Settings

S = TypeVar("S", bound=Settings)
Values = dict[str, Any]

MEMO = "trained_with"  # the entry that holds an export's settings, in the config of its tokenizer or image processor
# These describe a machine, so each launch chooses them. A resume keeps the last two wherever it can.
OF_THE_LAUNCH = {"output_dir", "cache_dir", "time_limit", "shard", "shard_group_size", "threads", "workers"}
OF_THE_LAUNCH |= {"micro_batch_size", "compile"}
# These describe particular files, so they do not carry over to other data.
OF_THE_FILES = {"data", "weights", "eval_data", "encoding", "delimiter", "header", "quoting", "where"}
OF_THE_FILES |= {"ignore_columns", "allow_overlap", "held_out_by", "folders_have_splits"}
OF_THE_FILES |= {"strict_labels", "strict_images"}
# An export keeps the next two kinds, and the names of columns. None of them is a path or can name code to run.
OF_THE_MODEL = {"max_length", "max_target_length", "as_chat", "prefix", "source_language", "target_language"}
OF_THE_MODEL |= {"quantize", "objective", "pixel_range"}
OF_THE_SCORES = {"answer_pattern", "max_new_tokens", "num_beams", "label_separator", "decimal_mark", "label_names"}
OF_THE_SCORES |= {"packing", "mask_probability", "batch_size", "scale", "divergence", "temperature", "label_weight"}
OF_THE_SCORES |= {"outside_tag", "keep_labels", "drop_labels", "label_folder", "beta"}
OF_THE_SCORES |= {"last_reply", "matches", "max_negatives", "loss", "simpo_gamma", "on_policy"}
# A command that gives one setting of such a group takes none of the others from a run.
ALTERNATIVES = [{"steps", "epochs"}, {"messages_column", "prompt_column", "source_column", "text_column"}]


@dataclass
class _Origin:
    """Describes the run or export that a command takes its settings from."""

    name: Path | str | None
    saved: Values
    has_same_files: bool = False  # whether the command reads the data that the run read
    changes: Values = field(default_factory=dict)  # values that replace even what the command gives


def complete_settings(settings: S, *, fixed: Collection[str] = ()) -> S:
    """Fill in the settings that the user did not give from the run being resumed, or the export being used.

    Return the completed settings. Those named in `fixed` stay as they are. `Job` and `Run` call this for you.
    """
    given = settings.given() | {name: getattr(settings, name) for name in fixed}
    saved = saved_values(type(settings), given, has_model="model" in fixed)
    return type(settings)(**given | saved) if saved else settings


def saved_values(cls: type[Settings], given: Values, *, has_model: bool = False) -> Values:
    """Return what the run or export in use adds to the `given` settings, and print whatever is not a default.

    To score or predict, a finished run's export replaces the model that it began from, unless the caller `has_model`.
    """
    values = {name: default_of(cls, name) for name in describe(cls)} | given
    if _trains(values):
        origin = _resumed_run(values, given) or _branched_run(values, given) or _export(values)
    else:
        origin = _scored_run(values, given, has_model) or _export(values)

    left_out = _left_out(origin, values, given) | set(cls.UNUSED)
    taken = {name: origin.saved[name] for name in values if name in origin.saved and name not in left_out}
    shown = [name for name in with_flags(cls) if name in taken and taken[name] != as_json(values[name])]
    if shown:
        say(f"Settings from {origin.name}: {', '.join(f'{name}={taken[name]!r}' for name in shown)}")

    changes = {name: new for name, new in origin.changes.items() if name in values and new != as_json(values[name])}
    if "model" in changes:
        say(f"Using the run's model, {changes['model']}")
    return taken | changes


def _trains(values: Values) -> bool:
    return not (values.get("eval_only") or values.get("predict"))


def _resumed_run(values: Values, given: Values) -> _Origin | None:
    """Return the run in `--output-dir`, if the command resumes it."""
    folder = Path(values["output_dir"]).expanduser()
    saved = {} if values["overwrite"] else read_run(folder)
    if not saved:
        return None
    only_reads_data = values.get("preview") or values.get("prepare_only")
    if only_reads_data and not _names_same_files(given, saved):
        return _Origin(folder, {})
    # The files may have moved. A resume compares their content later.
    return _Origin(folder, saved, has_same_files=True)


def _branched_run(values: Values, given: Values) -> _Origin | None:
    """Return the run of `--from-checkpoint`. A branch on the same training data may have other evaluation data."""
    if not values["from_checkpoint"]:
        return None
    checkpoint = Path(values["from_checkpoint"]).expanduser()
    saved = read_run(checkpoint.parent.parent, checkpoint)
    return _Origin(checkpoint, saved, _names_same_files(given, saved, ["data"]))


def _scored_run(values: Values, given: Values, has_model: bool) -> _Origin | None:
    """Return the run in `--output-dir`, unless the command scores or predicts with an unrelated `--model`."""
    folder = Path(values["output_dir"]).expanduser()
    saved = read_run(folder, if_begun=True)
    if not saved or ("model" in given and not _is_of_the_run(given["model"], folder, saved)):
        return None
    saved |= _only(read_export(f"{folder}/model", None), OF_THE_MODEL)
    has_same_files = not values.get("predict") and _names_same_files(given, saved)
    changes: Values = {"scores_held_out": has_same_files}
    if not has_model:
        changes |= _use_trained_model(folder, saved, given)
    return _Origin(folder, saved, has_same_files, changes)


def _export(values: Values) -> _Origin:
    """Return `--model` as the origin. It has no settings unless it is an export."""
    if values["from_checkpoint"]:
        raise ToolkitError("--from-checkpoint only starts a run. Leave it out, and give an export as --model.")
    model = as_json(values.get("model"))
    saved = read_export(model, values.get("revision"))
    is_of_this_recipe = saved.keys() <= values.keys()
    if _trains(values) or not is_of_this_recipe:
        saved = _only(saved, OF_THE_MODEL)
    return _Origin(model, saved)


def _left_out(origin: _Origin, values: Values, given: Values) -> set[str]:
    """Return the names of the settings that the command does not take from its origin."""
    names = set(OF_THE_LAUNCH)
    if origin.saved.get("deterministic"):  # The thread count then decides the bits.
        names.remove("threads")
    if not origin.has_same_files:
        names |= OF_THE_FILES
    if not _trains(values) and "*" not in origin.saved.get("ignore_columns", ()):
        names.discard("ignore_columns")  # The model never saw these columns, in any file.
    for alternatives in ALTERNATIVES:
        if any(given.get(name) is not None for name in alternatives):
            names |= alternatives
    return names | given.keys() | origin.changes.keys()


def _use_trained_model(folder: Path, saved: Values, given: Values) -> Values:
    """Return the changes that make a run's own command score its trained model, or predict with it."""
    step = read_object(folder / "results.json").get("step")
    is_exported = any((folder / "model").glob("*")) and read_object(folder / MARKER).get("exported_step", step) == step
    if step is None or not is_exported:
        raise ToolkitError(
            f"The run in {folder} has not finished, so it has no model to use yet. Run its command to finish it. "
            "To use another model, give --model and another --output-dir."
        )
    values = saved | given
    model = values["model"] if is_export_of(folder, values.get("model")) else str(folder / "model")
    # These helped to build the model, and the export now holds their results.
    changes: Values = dict.fromkeys(["revision", "tokenizer", "chat_template", "from_checkpoint"])
    if not (Path(model).expanduser() / "adapter_config.json").exists():
        changes["quantize"] = None
    if values.get("beta") and values.get("reference_model") in (None, saved["model"]):
        changes |= {"reference_model": saved["model"], "revision": saved.get("revision")}
    # A value that the command gives, and that differs from the run's, is meant for the export.
    changes = {name: value for name, value in changes.items() if values.get(name) == saved.get(name)}
    return changes | {"model": model}


def _is_of_the_run(model: str, folder: Path, saved: Values) -> bool:
    """Return whether `model` is one of the run's exports, or the model that the run began from."""
    base = Path(str(saved.get("model"))).expanduser()
    is_own = is_export_of(folder, model) or _paths(model) == _paths(base)
    if not is_own and Path(model).name == base.name and not base.exists():
        raise ToolkitError(
            f"The run in {folder} began from {base}, which may be the same as --model {model}. Leave out --model to "
            "use the run's trained model, or give another --output-dir to use that one."
        )
    return is_own


def is_export_of(folder: Path, model: Any) -> bool:
    return _paths(model)[0] in _paths([folder / name for name in EXPORTS])


def read_run(folder: Path, checkpoint: Path | None = None, *, if_begun: bool = False) -> Values:
    """Return a run's settings in today's terms, or none if the folder holds no run.

    A run counts once it has a checkpoint or an export. With `if_begun`, a log is enough.
    """
    command: Values = {}
    for path in [checkpoint] if checkpoint else checkpoint_paths(folder).values():
        with suppress(OSError, ValueError, KeyError, TypeError):  # A resume reports any damage.
            command = json.loads((path / "manifest.json").read_bytes())["info"]["command"]
    is_ours = (folder / MARKER).exists()
    has_outputs = any((folder / "model").glob("*")) or (if_begun and (folder / "metrics.jsonl").exists())
    if not command and not (is_ours and has_outputs):
        return {}
    saved = command.get("identity", {}) | command.get("schedule", {}) | command.get("free", {})
    if is_ours:
        saved |= read_object(folder / "config.json")
    return migrate_run(saved, command, read_object(folder / "about.json"))


def read_export(model: str | None, revision: str | None) -> Values:
    """Return the settings that an export was trained with. They are empty for any other model."""
    if not model or (model in PRESETS and not Path(model).exists()):
        return {}
    folder = Path(model).expanduser()
    saved = read_run(folder.resolve().parent) if folder.resolve().name in EXPORTS else {}
    holders = ("tokenizer_config.json", "preprocessor_config.json")
    if not folder.exists():
        import huggingface_hub

        for name in (*holders, "adapter_config.json"):
            with suppress(Exception):  # Loading the model reports whatever is wrong with it.
                folder = Path(huggingface_hub.hf_hub_download(model, name, revision=revision)).parent
    for name in holders:
        saved |= read_object(folder / name).get(MEMO, {})
    if not (folder / "adapter_config.json").exists():
        saved.pop("quantize", None)  # A merged model already holds the dequantised weights.
    return _exported(saved)


def describe_in_export(tokenizer: Any, settings: Settings) -> None:
    """Store the settings in the tokenizer or image processor, so that they go wherever the export goes."""
    getattr(tokenizer, "init_kwargs", vars(tokenizer))[MEMO] = _exported(values_of(settings, "identity", "free"))


def _exported(saved: Values) -> Values:
    """Return the settings that an export keeps."""
    kept = OF_THE_MODEL | OF_THE_SCORES
    values = {name: value for name, value in saved.items() if name in kept or name.endswith(("_column", "_columns"))}
    if saved.get("precision") == "fp32":  # The kind of half precision is left to the machine.
        values["precision"] = "fp32"
    if "exact_match" in saved.get("metric", ()):
        values["metric"] = ["exact_match"]
    return values


def read_object(path: Path) -> Values:
    """Return a JSON file's entries, or none if there is no file."""
    try:
        values = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError as error:
        raise ToolkitError(f"{path} is not valid JSON ({error}). Fix the file, or move it away.") from error
    return values if isinstance(values, dict) else {}


def _only(values: Values, names: Collection[str]) -> Values:
    return {name: value for name, value in values.items() if name in names}


def _names_same_files(given: Values, saved: Values, settings: Collection[str] = ("data", "eval_data")) -> bool:
    return all(_paths(given[name]) == _paths(saved.get(name)) for name in settings if name in given)


def _paths(names: Any) -> list[Path]:
    listed = names if isinstance(names, list | tuple) else [names]
    return [Path(str(name)).expanduser().resolve() for name in listed]
