"""The files that a run reads: it deletes none of them, and notices when its model's have been replaced."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from toolkit.base.fingerprint import fingerprint
from toolkit.base.run_files import EXPORTS, FILES, PROFILES, without_runs_files
from toolkit.data.cache import cache_root, content_key
from toolkit.reporting.saved_run import read_object
from toolkit.settings.fields import flag, values_of
from toolkit.settings.recipe import RecipeSettings
from toolkit.settings.run import Settings

WEIGHT_FILES = ("adapter_model.*", "model*.safetensors", "pytorch_model*.bin")  # the first kind that is there is read


def input_at_risk(settings: Settings, model_name: str = "", *, overwrite: bool) -> str | None:
    """An input that this run would delete or replace, in words. `model_name` is where the model was loaded from."""
    folder = Path(settings.output_dir).expanduser()
    names = [*FILES, *PROFILES, "predictions.csv"]
    if overwrite:
        names += ["checkpoints", *EXPORTS]
    elif isinstance(settings, RecipeSettings) and not settings.eval_only:
        names += ["adapter"]
    replaced = [(folder / name).resolve() for name in names]
    for words, path in _inputs(settings, model_name):
        holds_the_run = overwrite and words.startswith(("--model", "--tokenizer")) and path == folder.resolve()
        if holds_the_run or any(map(path.is_relative_to, replaced)):
            return words
    return None


def _inputs(settings: Settings, model_name: str) -> Iterator[tuple[str, Path]]:
    """Whatever a setting names that exists, the base of any adapter among that, and what a pattern matches alone."""
    given = [("the model's source,", model_name)]
    for name, value in values_of(settings, "identity", "free").items():
        if name not in ("output_dir", "cache_dir") and value != getattr(Settings, name, None):
            given += [(flag(name), item) for item in (value if isinstance(value, list) else [value])]
    for label, name in reversed(given):
        if isinstance(name, str) and name:
            pattern = os.path.expanduser(name)
            is_pattern = label in ("--data", "--eval-data", "--predict") and not os.path.exists(pattern)
            matches = [Path(match) for match in glob.glob(pattern, recursive=True)] if is_pattern else [Path(pattern)]
            for path in without_runs_files([match for match in matches if os.path.exists(match)]):
                yield f"{label} {name}", path.resolve()
                base = _base_of(path)
                if base and os.path.exists(base):
                    yield f"{base}, the base of {label} {name}", Path(base).resolve()


def _base_of(adapter: Path) -> str | None:
    return read_object(adapter / "adapter_config.json").get("base_model_name_or_path") if adapter.is_dir() else None


def weights_key(settings: Settings) -> str | None:
    """A digest of the weight files of `--model`, of its base, and of any teacher. None if none were read."""
    if not isinstance(settings, RecipeSettings) or not getattr(settings, "pretrained", True):
        return None
    keys = []
    folder = _local_copy(settings.model, settings.revision)
    base = _base_of(folder) if folder else None
    teacher = _local_copy(getattr(settings, "teacher", None), None)
    for source in filter(None, [folder, _local_copy(base, None), teacher]):
        files: list[Path] = next(filter(None, (sorted(source.glob(pattern)) for pattern in WEIGHT_FILES)), [])
        keys += [content_key(cache_root(settings.cache_dir), file) for file in files]
    return fingerprint(keys) if keys else None


def _local_copy(name: str | None, revision: str | None) -> Path | None:
    """A model's folder, or its place in the Hub's cache."""
    import huggingface_hub

    if not name or os.path.isdir(os.path.expanduser(name)):
        return Path(name).expanduser() if name else None
    for file in ("adapter_config.json", "config.json"):
        try:
            found = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
        except ValueError:  # no Hub id
            return None
        if isinstance(found, str):
            return Path(found).parent
    return None
