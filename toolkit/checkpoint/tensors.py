"""A checkpoint's files, which load without running code: tensors on `torch.distributed.checkpoint`, and plain data."""

import io
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed import ProcessGroup

from toolkit.base.errors import ToolkitError, first_line

METADATA_CLASSES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}
# Enough to rebuild numeric arrays and scalars, which schedulers and metrics often hold.
NUMPY_GLOBALS: list[Any] = [
    np.ndarray,
    np.dtype,
    np.zeros(1).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
]


def serialise(states: dict[str, Any]) -> bytes:
    """Refuses at saving time what `deserialise` would refuse at loading time."""
    buffer = io.BytesIO()
    try:
        torch.save(states, buffer)
        buffer.seek(0)
        deserialise(buffer)
    except (ToolkitError, pickle.PicklingError, AttributeError, TypeError) as error:
        if len(states) > 1:
            for name, state in states.items():
                serialise({name: state})
        raise ToolkitError(
            f"The state of {next(iter(states))!r} could not be loaded without running code. Have its state_dict() "
            "return only tensors, numeric arrays, numbers, strings, None, and lists, tuples and dicts of those."
        ) from error
    return buffer.getvalue()


def deserialise(source: Path | io.BytesIO) -> dict[str, Any]:
    try:
        with torch.serialization.safe_globals(NUMPY_GLOBALS):
            return torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ToolkitError(f"{source} holds more than plain data, and was not loaded.") from error


def write_tensors(folder: Path, tensors: dict[str, Tensor], group: ProcessGroup | None) -> None:
    """Every rank calls this, with the tensors that it is to write. `group` is None on one process."""
    with _plain_errors(f"Could not write {folder}"):
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # which, in a thread, would use GPU 0
        dcp.save(tensors, storage_writer=writer, process_group=group, no_dist=group is None)


def read_tensors(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Fill `tensors` in place. It needs no other rank, and any process count can read what another wrote."""
    with _plain_errors(f"Could not read {folder}"):
        dcp.load(tensors, storage_reader=_Reader(folder), no_dist=True)


def describe_tensors(folder: Path) -> dict[str, Tensor]:
    """What the checkpoint holds, as tensors with a shape and dtype but no data."""
    entries = _Reader(folder).read_metadata().state_dict_metadata
    return {
        name: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta") for name, entry in entries.items()
    }


class _Reader(dcp.FileSystemReader):
    """Torch reads the metadata, and any entry that is not a tensor, with unrestricted pickle."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with (Path(self.path) / ".metadata").open("rb") as file:
            try:
                return _MetadataUnpickler(file).load()
            except (pickle.UnpicklingError, EOFError) as error:
                raise ToolkitError(f"{file.name} is not a checkpoint's index: {error}") from error


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return PurePath  # where it was written: a label, and no way to the file system
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in METADATA_CLASSES.get(module, ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which was not run.")


@contextmanager
def _plain_errors(what: str) -> Iterator[None]:
    # For good, since catch_warnings is not safe in a thread.
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable).*single process")
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if not isinstance(cause, Exception):  # Ctrl-C
            raise cause from None
        raise ToolkitError(f"{what}: {first_line(cause)}") from error
