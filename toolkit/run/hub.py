"""Uploading an export to the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from toolkit.base.errors import ToolkitError, first_line
from toolkit.run.outputs import Output
from toolkit.settings.run import Settings

# For a file of an export, the file of another kind of export that transformers would load in its place or on top of it.
SHADOWED_BY = {
    "config.json": "adapter_config.json",
    "adapter_config.json": "config.json",
    "model.safetensors.index.json": "model.safetensors",
}


def hub_id(name: Any) -> str | None:
    found = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)([:@#].*)?", str(name), re.ASCII)
    return found[1] if found and not os.path.exists(found[1]) else None


def require_upload(settings: Settings) -> None:
    """Refuse now what would fail after the training. It needs no network, which a job may not have until then."""
    if not settings.push_to_hub:
        return
    import huggingface_hub

    try:
        huggingface_hub.utils.validate_repo_id(_repository(settings))
    except ValueError as error:
        raise ToolkitError(f"--push-to-hub needs a name such as user/model. {first_line(error)}") from error
    if huggingface_hub.get_token() is None:
        raise ToolkitError("--push-to-hub needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")


def upload(export: Output, settings: Settings, step: int) -> str:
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
    except Exception as error:  # the Hub's client passes on those of several libraries
        again = "the same command" + " without --overwrite" * settings.overwrite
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
            return os.path.exists(value) or ("/" in value and not hub_id(value))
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
