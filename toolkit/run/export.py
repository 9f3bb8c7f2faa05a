"""A model in the form that loads without this toolkit."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from toolkit.base import atomic
from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.wrappers import uncompiled
from toolkit.distributed.gathering import whole_on_main
from toolkit.distributed.ranks import on_main
from toolkit.models.adapters import export_adapter, merged_copy
from toolkit.precision import DTYPES
from toolkit.reporting.model_card import write_card
from toolkit.reporting.saved_run import SavedRun
from toolkit.run.folder import RunFolder
from toolkit.run.hub import upload
from toolkit.run.objective import Objective
from toolkit.settings.recipe import RecipeSettings
from toolkit.settings.run import Settings

EXTRA_FILES = "_toolkit_extra_files"  # of a model: more JSON files for its export, by name


def export(
    folder: RunFolder, model: nn.Module, objective: Objective, tokenizer: Any, step: int, *, merge: bool
) -> Path:
    """Put the weights of `step` in the run's `model/`, and only then upload it. Every rank calls this.

    Of an adapter that has been merged, now or earlier, the other form is kept beside that.
    """
    accelerator = folder.accelerator
    settings = folder.settings
    whole = whole_on_main(accelerator, model)
    dtype = DTYPES.get(getattr(settings, "merge_dtype", "fp32"), torch.float32)

    def write(merged: bool, draft: Path) -> None:
        with objective.exporting(whole):
            export_model(whole, tokenizer, draft, merge_as=dtype if merged else None)
        for name, content in vars(model).get(EXTRA_FILES, {}).items():
            (draft / name).parent.mkdir(exist_ok=True)
            atomic.write_json(draft / name, content)
        write_card(draft, SavedRun(folder.path), step)

    def write_all() -> Path:
        exports = folder.exports
        was_merged = exports["adapter"].is_written()
        if hasattr(whole, "get_base_model") and (merge or was_merged):
            say(f"Exported the adapter to {exports['adapter'].write(partial(write, False))}")
            if not merge or exports["merged"].is_written():
                say(f"Exported the merged model to {exports['merged'].write(partial(write, True))}")
        return exports["model"].write(partial(write, merge))

    with folder.locked():
        path = on_main(accelerator, write_all)
        say(f"Exported the model to {path}")
        if settings.push_to_hub:
            say(f"Uploaded it to {on_main(accelerator, lambda: upload(path, settings, step))}")
    return path


def rehearse_export(model: Any, tokenizer: Any, settings: Settings) -> None:
    """Write all but the weights, to find what would fail after the training. A recipe, which exports, is refused."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            if hasattr(model, "save_pretrained"):
                with _own_generation_config(model, Path(folder)):
                    if hasattr(getattr(model, "config", None), "save_pretrained"):
                        copy.deepcopy(model.config).save_pretrained(folder)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
    except Exception as error:  # validation and serialising raise many kinds
        problem = f"model's config or tokenizer cannot be saved, so the export would fail: {first_line(error)}"
        if isinstance(settings, RecipeSettings):
            raise ToolkitError(f"The {problem}") from error
        note(f"the {problem}")


def export_model(model: nn.Module, tokenizer: Any, folder: Path, *, merge_as: torch.dtype | None = None) -> None:
    """`save_pretrained` where the model has it; otherwise `model.safetensors`, for `load_state_dict`."""
    with uncompiled(model) as plain:
        if hasattr(plain, "save_pretrained"):
            from toolkit.models.loading import quiet_transformers  # a plain module's run never imports transformers

            saved: Any = merged_copy(plain, merge_as) if merge_as and hasattr(plain, "get_base_model") else plain
            with quiet_transformers(), _own_generation_config(saved, folder):
                if hasattr(saved, "get_base_model"):
                    export_adapter(saved, folder)
                else:
                    saved.save_pretrained(folder)
        else:
            # Copies, because safetensors refuses tied tensors, and strict loading wants both of their names.
            tensors = {name: value for name, value in plain.state_dict().items() if torch.is_tensor(value)}
            copies = {name: value.to("cpu", copy=True).contiguous() for name, value in tensors.items()}
            safetensors.torch.save_file(copies, folder / "model.safetensors")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


@contextmanager
def _own_generation_config(model: Any, folder: Path) -> Iterator[None]:
    """transformers loads generation configs that it refuses to save. So it saves a blank one, which is replaced."""
    owner = model.get_base_model() if hasattr(model, "get_base_model") else model
    generation = getattr(owner, "generation_config", None)
    if generation is None:
        yield
        return
    owner.generation_config = type(generation)()
    try:
        yield
    finally:
        owner.generation_config = generation
    generation.to_json_file(folder / "generation_config.json", use_diff=True, keys_to_pop=["compile_config"])
