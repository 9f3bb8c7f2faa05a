"""Exporting a model in a form that `from_pretrained` and `pipeline` load, with its card, and uploading it."""

import json
import os
import re
import shutil
import textwrap
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from toolkit.base import atomic, private
from toolkit.base.console import note_once, say
from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.run_folder import CARD, sealed
from toolkit.distributed.launcher import usable_memory
from toolkit.distributed.ranks import on_main
from toolkit.models import merging
from toolkit.models.blocks import base_of, uncompiled
from toolkit.models.fsdp import whole_on_main
from toolkit.precision import DTYPES
from toolkit.reporting.report import SavedRun
from toolkit.run.folder import Output, RunFolder
from toolkit.run.prepare import Prepared
from toolkit.settings.recipe import RecipeSettings
from toolkit.settings.run import Settings

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
EXTRA_FILES = "_toolkit_extra_files"  # A model may have this attribute, with more JSON files to export by name.
# For a file of an export, the file of another kind of export that transformers would load in its place or on top of it.
SHADOWED_BY = {
    "config.json": "adapter_config.json",
    "adapter_config.json": "config.json",
    "model.safetensors.index.json": "model.safetensors",
}


def export(
    folder: RunFolder, prepared: Prepared, tokenizer: Any, step: int, unfrozen: Collection[torch.Tensor], *, merge: bool
) -> Path:
    """Put the weights of `step` in the run's `model/`, and then upload that. Every process calls this.

    An adapter is merged if `merge` says so, or if it would not load as the trained model. Once it has been merged,
    the run keeps both forms. `unfrozen` has the frozen weights that were trained for a part of the run.
    """
    settings = folder.settings
    model = prepared.model
    with uncompiled(model) as plain:
        has_adapter = _has_adapter(plain)
        trained = merging.trained_base(plain, unfrozen) if has_adapter else []
    whole = whole_on_main(folder.accelerator, model)
    output = Output(folder.path, "model")
    adapter = Output(folder.path, "adapter")
    merged_output = Output(folder.path, "merged")

    def write(plain: Any, merged: bool, draft: Path) -> None:
        if merged:
            dtype = DTYPES.get(getattr(settings, "merge_dtype", "fp32"), torch.float32)
            plain = merging.merged_copy(plain, dtype)
        _save(plain, draft, trained if has_adapter and not merged else None)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        _copy_processor(base_of(plain), settings, draft)
        for name, content in vars(model).get(EXTRA_FILES, {}).items():
            (draft / name).parent.mkdir(exist_ok=True)
            atomic.write_json(draft / name, content)
        _write_card(draft, SavedRun(folder.path), step)

    def write_all() -> Path:
        with prepared.objective.exporting(whole), uncompiled(whole) as plain:
            reason = _reason_to_merge(plain, settings, trained)
            merged = has_adapter and bool(merge or reason)
            if reason and not merge:
                say(f"Merging the adapter, since {reason}.")
            if merged or (has_adapter and adapter.is_written()):
                say(f"Exported the adapter to {adapter.publish(partial(write, plain, False))}")
                if not merged or merged_output.is_written():
                    say(f"Exported the merged model to {merged_output.publish(partial(write, plain, True))}")
            output.publish(partial(write, plain, merged))
        output.marker.update(exported_step=step)
        return output.path

    with folder.locked():
        path = on_main(folder.accelerator, write_all)
        say(f"Exported the model to {path}")
        if settings.push_to_hub:
            say(f"Uploaded it to {on_main(folder.accelerator, lambda: _upload(output, settings, step))}")
    return path


def check_export(model: Any, settings: Settings) -> None:
    """Refuse a merge or an upload that would fail after the training. This uses no network."""
    size = _size_if_too_large_to_merge(model)
    if size and isinstance(settings, RecipeSettings) and (reason := _reason_to_merge(model, settings, [])):
        raise ToolkitError(
            f"The export would merge the adapter, since {reason}. That takes {size / 2**30:,.0f} GiB, which is more "
            "memory than this machine has. Pass --adapter-only, and load the adapter with peft."
        )
    if not settings.push_to_hub:
        return
    import huggingface_hub

    try:
        huggingface_hub.utils.validate_repo_id(_repository(settings))
    except ValueError as error:
        raise ToolkitError(f"--push-to-hub needs a name such as user/model. {first_line(error)}") from error
    if huggingface_hub.get_token() is None:
        raise ToolkitError("--push-to-hub needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")


def _reason_to_merge(model: Any, settings: Settings, trained: list[str]) -> str | None:
    may_merge = _has_adapter(model) and merging.can_merge(model) and not getattr(settings, "adapter_only", False)
    reason = merging.reason_to_merge(model, trained) if may_merge else None
    is_optional = "quantisation" in (reason or "") and not getattr(settings, "merge_adapter", False)
    if is_optional and _size_if_too_large_to_merge(model):
        note_once("this machine lacks the memory to merge the adapter, so it is exported alone. Load its base in NF4.")
        return None
    return reason


def _size_if_too_large_to_merge(model: Any) -> int | None:
    """Return the bytes that a merge takes, if the host has fewer: the model in fp32, and a quarter more."""
    size = 5 * model.num_parameters() if hasattr(model, "num_parameters") else 0
    memory = usable_memory(torch.device("cpu"), 1) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return size if size > memory else None


def _has_adapter(model: Any) -> bool:
    """Return whether the model has an adapter that can be exported alone. One in a plain module cannot."""
    is_adapted = hasattr(model, "save_pretrained") and bool(merging.active_adapters(model))
    if is_adapted and not hasattr(model, "peft_config") and type(model).__module__.startswith("transformers."):
        raise ToolkitError("A part of the model has an adapter, which no export could load. Adapt the whole model.")
    return is_adapted and hasattr(model, "peft_config")


def _save(model: Any, folder: Path, trained: list[str] | None) -> None:
    """Write the whole model or, given the names of the base's `trained` weights, those and the adapter."""
    if not hasattr(model, "save_pretrained"):
        merging.save_tensors(model.state_dict(), folder / "model.safetensors")
        return
    from toolkit.models.loading import quiet_transformers  # A plain module's run needs no transformers.

    base = base_of(model)
    generation = getattr(base, "generation_config", None)
    with quiet_transformers(), ExitStack() as undo:
        if generation is not None:  # transformers refuses to save some that it loads, so it gets a blank one.
            path = folder / "generation_config.json"
            undo.callback(generation.to_json_file, path, use_diff=True, keys_to_pop=["compile_config"])
            undo.callback(setattr, base, "generation_config", generation)
            base.generation_config = type(generation)()
        if trained is None:
            model.save_pretrained(folder)
        else:
            merging.export_adapter(model, folder, trained)


def _copy_processor(base: Any, settings: Settings, folder: Path) -> None:
    """Copy the files of a multimodal base's processor, without which the model cannot be loaded whole."""
    if not getattr(getattr(base, "config", None), "sub_configs", None) or any(folder.glob("*processor_config.json")):
        return
    source = getattr(base, "name_or_path", "")
    revision = getattr(settings, "revision", None) if getattr(settings, "model", "") == source else None
    names = list(PROCESSOR_FILES)
    if not (folder / "chat_template.jinja").exists():
        names.append("chat_template.json")
    for name in names:
        path = None
        with suppress(OSError, ValueError):  # A model that was built from a config has no source.
            path = private.file_if_any(source, name, revision)
        if path:
            shutil.copyfile(path, folder / name)


def _write_card(export: Path, run: SavedRun, step: int) -> None:
    """Describe the weights of `step`. A local path is cut to its last part."""
    settings = run.settings
    libraries = {"adapter_config.json": "peft", "config.json": "transformers"}
    data = settings.get("data")
    metadata = {
        "library_name": next((name for file, name in libraries.items() if (export / file).exists()), None),
        "base_model": _hub_id(settings.get("model")) if settings.get("pretrained", True) else None,
        "datasets": list(filter(None, map(_hub_id, data))) if isinstance(data, list) else None,
        "tags": ["accelerate-toolkit"],
    }
    header = yaml.safe_dump({name: value for name, value in metadata.items() if value})
    shown = {name: value for name, value in settings.items() if name not in ("output_dir", "cache_dir")}
    facts = {"step": step, "data size": run.journal.lines.get("Data", "").splitlines(), "settings": shown}
    facts = _without_folders(facts, _local_folders(shown))
    if run.results.get("step") == step:
        facts |= {"scores": run.scores, "layout": run.results["layout"], "versions": run.results["versions"]}
    block = textwrap.indent(yaml.safe_dump(facts), "    ")  # In a code block, no text is read as Markdown or HTML.
    text = f"---\n{header}---\n\nThese weights were trained with accelerate-toolkit.\n\n{block}\n"
    atomic.write_text(export / CARD, sealed(text, "Once this card is edited, exports leave it as it is."))


def _local_folders(settings: dict[str, Any]) -> list[str]:
    """Return the folder of each local path in the settings, also of one after `option=`. The longest come first."""
    values = (item for value in settings.values() for item in (value if isinstance(value, list) else [value]))
    found = set()
    for value in map(str, values):
        for text in (value, *re.findall(r"=([^,]+)", value)):
            folder = os.path.dirname(text.rstrip("/"))
            path = Path(os.path.expanduser(folder))
            if path.name and not _hub_id(text) and os.path.isdir(Path(*path.parts[: 1 + path.is_absolute()])):
                found |= {folder, str(path), os.path.abspath(path)}
    return sorted(found, key=len, reverse=True)


def _without_folders(value: Any, folders: list[str]) -> Any:
    if isinstance(value, dict):
        return {name: _without_folders(item, folders) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item, folders) for item in value]
    for folder in folders if isinstance(value, str) else ():
        value = re.sub(rf"(?<![\w/.-]){re.escape(folder)}/", "", value)
    return value


def _hub_id(name: Any) -> str | None:
    """Return the repository in a name such as `user/model@split`, or None if it is a local path."""
    found = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)([:@#].*)?", str(name), re.ASCII)
    return found[1] if found and not os.path.exists(found[1]) else None


def _upload(export: Output, settings: Settings, step: int) -> str:
    """Upload the files that the export wrote, and return the repository's address. A new repository is private.

    The run's marker records the Hub's id of each uploaded file. Only a file that still has that id is ever deleted.
    """
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile

    def listing(revision: str | None = None) -> dict[str, str]:
        found = api.list_repo_tree(address.repo_id, recursive=True, revision=revision)
        return {file.path: file.blob_id for file in found if isinstance(file, RepoFile)}

    names = export.files()
    try:
        api = HfApi()
        address = api.create_repo(_repository(settings), private=True, exist_ok=True)
        uploaded = export.marker.read().get("uploads", {}).get(str(address), {})
        others = {name: blob for name, blob in listing().items() if name not in names}
        stale = [name for name, blob in others.items() if uploaded.get(name) == blob]
        for shadow in {SHADOWED_BY.get(name) for name in names} & (others.keys() - stale):
            raise ToolkitError(
                f"it holds a {shadow} that this run did not upload, and that would be loaded with the new weights. "
                "Delete that file there, or give --push-to-hub another name"
            )
        changes: list[Any] = [CommitOperationAdd(name, _content(export.path / name)) for name in names]
        changes += map(CommitOperationDelete, stale)
        commit = api.create_commit(address.repo_id, changes, commit_message=f"Upload the weights of step {step}")
        export.marker.put("uploads", str(address), {n: blob for n, blob in listing(commit.oid).items() if n in names})
    except Exception as error:  # The Hub's client passes on the errors of several libraries.
        again = "the same command without --overwrite" if settings.overwrite else "the same command"
        raise ToolkitError(
            f"Could not upload to {_repository(settings)}: {' '.join(str(error).split()).rstrip('.')}. "
            f"The model is whole in {export.path}. To try again, run {again}: it repeats no training."
        ) from error
    return str(address)


def _content(path: Path) -> Path | bytes:
    """Return the file, or a copy of a config in which each local path is null."""

    def is_local(key: str, value: Any) -> bool:
        if not isinstance(value, str) or key.isdigit():  # a label's name has a number as its key
            return False
        if key.endswith("name_or_path"):
            return os.path.exists(value) or ("/" in value and not _hub_id(value))
        return os.path.isabs(value) and value.count("/") > 1 and (key.endswith("_file") or os.path.exists(value))

    def cleaned(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: None if is_local(key, value) else value for key, value in entries.items()}

    if not path.name.endswith("config.json"):
        return path
    config = json.loads(path.read_bytes(), object_hook=cleaned)
    return path if config == json.loads(path.read_bytes()) else json.dumps(config, indent=2).encode()


def _repository(settings: Settings) -> str:
    given = settings.push_to_hub
    return given if isinstance(given, str) else Path(settings.output_dir).expanduser().resolve().name
