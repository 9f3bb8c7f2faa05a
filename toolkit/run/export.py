"""Exporting a model in a form that `from_pretrained` and `pipeline` load, with its card, and uploading it."""

import copy
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import yaml
from torch import nn

from toolkit.base import atomic, private_run, run_files
from toolkit.base.console import say
from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.run_files import CARD, EXPORTS
from toolkit.checkpoint.saved_settings import read_object
from toolkit.distributed.ranks import on_main
from toolkit.models import lora
from toolkit.models.blocks import base_of, uncompiled
from toolkit.models.fsdp import whole_on_main
from toolkit.precision import DTYPES
from toolkit.reporting.log import shown_scores
from toolkit.reporting.report import SavedRun
from toolkit.run.folder import RunFolder
from toolkit.run.objective import Objective
from toolkit.run.outputs import Output
from toolkit.settings.recipe import RecipeSettings
from toolkit.settings.run import Settings

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
EXTRA_FILES = "_toolkit_extra_files"  # A model may have this attribute, with more JSON files to export by name.
ABOUT_THE_MACHINE = ("output_dir", "cache_dir")
# For a file of an export, the file of another kind of export that transformers would load in its place or on top of it.
SHADOWED_BY = {
    "config.json": "adapter_config.json",
    "adapter_config.json": "config.json",
    "model.safetensors.index.json": "model.safetensors",
}


def export(
    folder: RunFolder,
    model: nn.Module,
    objective: Objective,
    tokenizer: Any,
    step: int,
    *,
    merge: bool,
    unfrozen: Collection[torch.Tensor] = (),
) -> Path:
    """Put the weights of `step` in the run's `model/`, and then upload that. Every process calls this.

    An adapter is merged if `merge` says so, or if it would not load as the trained model. Once it has been merged,
    the run keeps both forms. `unfrozen` has the frozen weights that were trained for a part of the run.
    """
    settings = folder.settings
    with uncompiled(model) as plain:
        has_adapter = _has_adapter(plain)
        trained = lora.trained_base(plain, unfrozen) if has_adapter else []
    whole = whole_on_main(folder.accelerator, model)
    outputs = {name: Output(folder.path, name) for name in EXPORTS}

    def write(plain: Any, merged: bool, draft: Path) -> None:
        if merged:
            dtype = DTYPES.get(getattr(settings, "merge_dtype", "fp32"), torch.float32)
            plain = lora.merged_copy(plain, dtype)
        with _saving(plain, tokenizer, settings, draft):
            if has_adapter and not merged:
                lora.export_adapter(plain, draft, trained)
            elif hasattr(plain, "save_pretrained"):
                plain.save_pretrained(draft)
            else:
                lora.save_tensors(plain.state_dict(), draft / "model.safetensors")
        for name, content in vars(model).get(EXTRA_FILES, {}).items():
            (draft / name).parent.mkdir(exist_ok=True)
            atomic.write_json(draft / name, content)
        _write_card(draft, SavedRun(folder.path), step)

    def write_all() -> Path:
        with objective.exporting(whole), uncompiled(whole) as plain:
            reason = _reason_to_merge(plain, settings, trained)
            merged = has_adapter and bool(merge or reason)
            if reason and not merge:
                say(f"Merging the adapter, since {reason}.")
            if merged or (has_adapter and outputs["adapter"].is_written()):
                say(f"Exported the adapter to {outputs['adapter'].publish(partial(write, plain, False))}")
                if not merged or outputs["merged"].is_written():
                    say(f"Exported the merged model to {outputs['merged'].publish(partial(write, plain, True))}")
            return outputs["model"].publish(partial(write, plain, merged))

    with folder.locked():
        path = on_main(folder.accelerator, write_all)
        say(f"Exported the model to {path}")
        if settings.push_to_hub:
            say(f"Uploaded it to {on_main(folder.accelerator, lambda: _upload(outputs['model'], settings, step))}")
    return path


def rehearse_export(model: Any, tokenizer: Any, settings: Settings) -> None:
    """Write all but the weights, to refuse now what would fail after the training. Only a recipe is sure to export."""
    if not isinstance(settings, RecipeSettings):
        return
    try:
        with tempfile.TemporaryDirectory() as folder, _saving(model, tokenizer, settings, Path(folder)):
            if hasattr(getattr(model, "config", None), "save_pretrained"):
                copy.deepcopy(model.config).save_pretrained(folder)
    except Exception as error:  # validation and serialising raise many kinds
        problem = f"The model's config or tokenizer cannot be saved, so the export would fail: {first_line(error)}"
        raise ToolkitError(problem) from error
    size = 4 * model.num_parameters() if hasattr(model, "num_parameters") else 0
    reason = _reason_to_merge(model, settings, [])
    if reason and size > psutil.virtual_memory().total:
        raise ToolkitError(
            f"The export would merge the adapter, since {reason}. That takes {size / 2**30:,.0f} GiB, which is more "
            "memory than this machine has. Pass --adapter-only, and load the adapter with peft."
        )


def _has_adapter(model: Any) -> bool:
    """Return whether the model has an adapter that can be exported alone. One in a plain module cannot."""
    is_adapted = hasattr(model, "save_pretrained") and bool(lora.active_adapters(model))
    if is_adapted and not hasattr(model, "peft_config") and type(model).__module__.startswith("transformers."):
        raise ToolkitError("A part of the model has an adapter, which no export could load. Adapt the whole model.")
    return is_adapted and hasattr(model, "peft_config")


def _reason_to_merge(model: Any, settings: Settings, trained: list[str]) -> str | None:
    may_merge = _has_adapter(model) and lora.can_merge(model) and not getattr(settings, "adapter_only", False)
    return lora.reason_to_merge(model, trained) if may_merge else None


@contextmanager
def _saving(model: Any, tokenizer: Any, settings: Settings, folder: Path) -> Iterator[None]:
    """Write the files that go beside the weights, which the caller writes inside this context."""
    base = base_of(model)
    generation = getattr(base, "generation_config", None) if hasattr(base, "save_pretrained") else None
    with ExitStack() as undo:
        if hasattr(model, "save_pretrained"):
            from toolkit.models.loading import quiet_transformers  # A plain module's run needs no transformers.

            undo.enter_context(quiet_transformers())
        if generation is not None:  # transformers refuses to save some that it loads, so it gets a blank one.
            undo.callback(setattr, base, "generation_config", generation)
            base.generation_config = type(generation)()
        yield
    if generation is not None:
        generation.to_json_file(folder / "generation_config.json", use_diff=True, keys_to_pop=["compile_config"])
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    is_multimodal = getattr(getattr(base, "config", None), "sub_configs", None)
    if is_multimodal and not any(folder.glob("*processor_config.json")):
        _copy_processor(getattr(base, "name_or_path", ""), settings, folder)


def _copy_processor(source: str, settings: Settings, folder: Path) -> None:
    """Copy the files of the base model's processor, without which a multimodal model cannot be loaded whole."""
    revision = getattr(settings, "revision", None) if getattr(settings, "model", "") == source else None
    names = list(PROCESSOR_FILES)
    if not (folder / "chat_template.jinja").exists():
        names.append("chat_template.json")
    paths = {}
    with suppress(OSError, ValueError):  # A model that was built from a config has no source.
        paths = {name: private_run.file_if_any(source, name, revision) for name in names}
    for name, path in paths.items():
        if path:
            shutil.copyfile(path, folder / name)


# The model card


def _write_card(export: Path, run: SavedRun, step: int) -> None:
    """Describe the files in `export`, which hold the weights of `step`. Local files are named without their folders."""
    settings = {name: value for name, value in run.settings.items() if name not in ABOUT_THE_MACHINE}
    settings, lines, events = _without_folders([settings, run.journal.lines, run.journal.events], _folders(settings))
    total = run.journal.total_steps or step
    parts = [f"---\n{_yaml(_metadata(export, run.settings))}---", f"# {_code(run.name)}"]
    parts.append(f"The weights of step {step:,} of {total:,}. {_loading(export)}")
    scores = shown_scores(run.scores)
    if scores and run.results.get("step") == step:
        rows = "".join(f"\n| {_code(name, in_table=True)} | {value} |" for name, value in scores.items())
        parts += ["## Scores", f"| On {run.scores['eval_examples']:,} examples | Score |\n|---|---|{rows}"]
    data = {"trained on": settings.get("data"), "size": lines.get("Data")}
    data |= {"scored on": settings.get("eval_data"), "dropped or altered": events}
    parts += ["## Data", _block({name: value for name, value in data.items() if value})]
    training = {label.lower(): text for label, text in lines.items() if label != "Data"}
    parts += ["## Training", _block(training | ({"versions": run.results["versions"]} if run.results else {}))]
    parts += ["## Settings", _block({name: value for name, value in settings.items() if value not in (None, [], "")})]
    text = run_files.sealed("\n\n".join(parts) + "\n\n", "Once this card is edited, exports leave it as it is.")
    atomic.write_text(export / CARD, text)


def _metadata(export: Path, settings: dict[str, Any]) -> dict[str, Any]:
    libraries = {"adapter_config.json": "peft", "config.json": "transformers"}
    data = settings.get("data")
    found = {
        "library_name": next((name for file, name in libraries.items() if (export / file).exists()), None),
        "base_model": _hub_id(settings.get("model")) if settings.get("pretrained", True) else None,
        "datasets": list(filter(None, map(_hub_id, data))) if isinstance(data, list) else None,
        "tags": ["accelerate-toolkit"],
    }
    return {name: value for name, value in found.items() if value}


def _loading(export: Path) -> str:
    if (export / "adapter_config.json").exists():
        return "They are an adapter, which peft loads on top of its base."
    classes = read_object(export / "config.json").get("architectures")
    if classes:
        return f"Load them with {_code(f'{classes[0]}.from_pretrained')}."
    return "Load them into the model that was trained, with `safetensors.torch.load_file` and `load_state_dict`."


def _folders(settings: dict[str, Any]) -> list[str]:
    """Return the folders of the local paths among the settings, in each spelling, longest first."""
    found = set()
    for value in (item for given in settings.values() for item in (given if isinstance(given, list) else [given])):
        folder = os.path.dirname(str(value).rstrip("/"))
        path = Path(os.path.expanduser(folder))
        if path.name and not _hub_id(value) and os.path.isdir(Path(*path.parts[: 1 + path.is_absolute()])):
            found |= {folder, str(path), os.path.abspath(path), os.path.realpath(path)}
    return sorted(found, key=len, reverse=True)


def _without_folders(value: Any, folders: list[str]) -> Any:
    if isinstance(value, dict):
        return {_without_folders(key, folders): _without_folders(item, folders) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item, folders) for item in value]
    for folder in folders if isinstance(value, str) else ():
        value = re.sub(rf"(?<![\w/.-]){re.escape(folder)}/", "", value)
    return value


def _yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, allow_unicode=True, sort_keys=False, width=120)


def _block(values: dict[str, Any]) -> str:
    text = _yaml(values)
    fence = _fence(text, at_least=3)
    return f"{fence}yaml\n{text}{fence}"


def _code(text: str, *, in_table: bool = False) -> str:
    """Return inline code, in which Markdown and HTML are only text."""
    fence = _fence(text, at_least=1)
    text = " ".join(text.replace("|", "\\|" if in_table else "|").split())
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _fence(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


# Uploading to the Hugging Face Hub


def _hub_id(name: Any) -> str | None:
    """Return the repository in a name such as `user/model@split`, or None if it is a local path."""
    found = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)([:@#].*)?", str(name), re.ASCII)
    return found[1] if found and not os.path.exists(found[1]) else None


def require_upload(settings: Settings) -> None:
    """Refuse an upload that would fail after the training. This uses no network, which a job may not yet have."""
    if not settings.push_to_hub:
        return
    import huggingface_hub

    try:
        huggingface_hub.utils.validate_repo_id(_repository(settings))
    except ValueError as error:
        raise ToolkitError(f"--push-to-hub needs a name such as user/model. {first_line(error)}") from error
    if huggingface_hub.get_token() is None:
        raise ToolkitError("--push-to-hub needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")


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
