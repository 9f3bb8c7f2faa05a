"""Writing live objects to a checkpoint's files, and reading them back without running any code from the files.

Modules and optimizers become tensors for `torch.distributed.checkpoint`, keyed by parameter name, such as
`model/lm_head.weight` and `optimizer/model/lm_head.weight/exp_avg`. The rest goes into `state.pt`, and also into
`state-RANK.pt` on a rank whose state differs from the main process's. The frozen base under a peft adapter is left out,
and recognised by a digest.
"""

import io
import pickle
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from toolkit.base.errors import ToolkitError, first_line
from toolkit.base.fingerprint import fingerprint, weights_sketch
from toolkit.base.private import LOCAL_TENSOR
from toolkit.base.tensors import is_sharded, local
from toolkit.base.wrappers import optimized_weights, plain_name, unwrap, unwrap_optimizer, unwrap_scheduler
from toolkit.distributed.ranks import on_all, slow_group

BASE = "(frozen base)"  # This key holds the digest of the weights that are left out.
TRAINABLE = "(trainable)"  # This key holds the `requires_grad` flags that the loop has changed.


@dataclass
class Snapshot:
    """One rank's part of a checkpoint: its tensors, and the rest if this rank has to write that."""

    tensors: dict[str, Tensor]
    rest: bytes | None = None

    def write(self, accelerator: Accelerator, folder: Path) -> None:
        rank = accelerator.process_index
        write_tensors(folder, self.tensors, slow_group(accelerator))
        self.tensors = {}
        path = folder / (f"state-{rank}.pt" if rank else "state.pt")
        on_all(accelerator, lambda: self.rest and path.write_bytes(self.rest))


class State:
    """The named objects that a checkpoint holds. Each has `state_dict` and `load_state_dict`."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.others: dict[str, Any] = {}
        for name, item in objects.items():
            if isinstance(item, nn.Module):
                self.modules[name] = unwrap(item)
            elif isinstance(item, Optimizer):
                self.optimizers[name] = unwrap_optimizer(item)
            elif hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
                self.others[name] = unwrap_scheduler(item)
                _serialise({name: item.state_dict()})  # This fails now, and not at the first save.
            else:
                raise ToolkitError(
                    f"{name!r} cannot be saved. Give it state_dict() and load_state_dict(state) methods."
                )
        # A loop may freeze and unfreeze weights, and a resume starts from the objects as they are now.
        weights = [weight for module in self.modules.values() for weight in module.parameters()]
        self._frozen_at_first = {weight for weight in weights if not weight.requires_grad}
        self._optimized_at_first = set(optimized_weights(*self.optimizers.values()))
        self._loose_names: dict[Tensor, str] = {}  # A weight that no module owns keeps its first name.
        names = self._parameter_names()
        self._loose_names = {weight: key for weight, key in names.items() if key.startswith("#")}
        self._first_groups = {name: _group_names(item, names) for name, item in self.optimizers.items()}

    def snapshot(self, accelerator: Accelerator, *, copy: bool) -> Snapshot:
        """Return this rank's part of a checkpoint. With `copy`, it stays as it is while training goes on."""
        tensors, rest = self._collect()
        is_main = accelerator.is_main_process  # As in DDP, the main process's buffers are the true ones.
        snapshot = Snapshot({key: tensor for key, tensor in tensors.items() if is_main or is_sharded(tensor)})

        def collect_others() -> str:
            rest.update({name: item.state_dict() for name, item in self.others.items()})
            return fingerprint(rest)

        def finish() -> None:
            if copy:
                snapshot.tensors = {key: _copy_on_cpu(tensor) for key, tensor in snapshot.tensors.items()}
            if is_main or digests[accelerator.process_index] != digests[0]:
                snapshot.rest = _serialise(rest)

        digests = on_all(accelerator, collect_others)
        on_all(accelerator, finish)
        return snapshot

    def load(self, folder: Path, rank: int = 0, *, optional: tuple[str, ...] = ()) -> None:
        """Restore every object, and refuse any that does not fit. Either side may lack the `optional` ones."""
        own_file = folder / f"state-{rank}.pt"
        rest = _deserialise(own_file if own_file.exists() else folder / "state.pt")
        for name in sorted({*self.modules, *self.optimizers, *self.others}.symmetric_difference(rest) - {*optional}):
            problem = f"holds {name!r}, which this run lacks" if name in rest else f"has no {name!r}"
            raise ToolkitError(f"{folder} {problem}. Resume with the objects that were saved, or use another folder.")
        stored = describe_tensors(folder)
        names = self._parameter_names()
        self._load_modules(folder, stored, self.modules, rest)
        for name, module in self.modules.items():
            changed = rest[name].get(TRAINABLE, {})
            for key, weight in module.named_parameters():
                weight.requires_grad_(changed.get(plain_name(key), weight.requires_grad))
        for name, optimizer in self.optimizers.items():
            _regroup(folder, name, optimizer, names, rest[name])
        # Schedulers go first, because some of them set the optimizer's learning rate as they load.
        for name, item in self.others.items():
            if name in rest:
                item.load_state_dict(rest[name])
        for name, optimizer in self.optimizers.items():
            _load_optimizer(folder, name, optimizer, names, stored, rest[name])

    def load_weights(self, folder: Path, only: Collection[str]) -> None:
        """Restore only the modules with these names."""
        modules = {name: module for name, module in self.modules.items() if name in only}
        self._load_modules(folder, describe_tensors(folder), modules, _deserialise(folder / "state.pt"))

    def _load_modules(self, folder: Path, stored: dict[str, Tensor], modules: dict[str, nn.Module], rest: Any) -> None:
        for name, module in modules.items():
            entries, base = self._entries(module, _stored_weights(name, module, stored))
            now = {key: list(tensor.shape) for key, tensor in _module_tensors(name, entries).items()}
            then = {key: list(tensor.shape) for key, tensor in stored.items() if key.startswith(f"{name}/")}
            for key in sorted(now.keys() | then.keys()):
                if now.get(key) != then.get(key):
                    raise ToolkitError(
                        f"{folder} holds another model: {key} is {then.get(key, 'absent')} there and "
                        f"{now.get(key, 'absent')} here. Use the model that was saved, or another folder."
                    )
            if rest[name].get(BASE) != _base_digest(base):
                raise ToolkitError(
                    f"{folder} holds an adapter for other frozen weights than this model's. Load the base model that "
                    "it was trained on (--model, --revision), and seed any frozen part that starts at random."
                )
            if any(TRAINABLE in rest[other] for other in modules):  # An average of the model follows its dtypes.
                _upcast_as_stored(name, entries, stored)
            read_tensors(folder, _module_tensors(name, entries))
            # Reading in place is not enough if the state dict holds copies, or things other than tensors.
            loaded = {key: rest[name].get(plain_name(key), value) for key, value in entries.items()}
            module.load_state_dict(loaded, **{"strict": False} if base else {})

    def _parameter_names(self) -> dict[Tensor, str]:
        """Return each weight's key. A weight that no module owns is keyed by its place in its optimizer."""
        names = dict(self._loose_names)
        for name, module in self.modules.items():
            for key, weight in module.named_parameters():
                names.setdefault(weight, f"{name}/{plain_name(key)}")
        for optimizer in self.optimizers.values():
            for index, loose in enumerate(optimized_weights(optimizer)):
                names.setdefault(loose, f"#{index}")
        return names

    def _entries(self, module: nn.Module, trained: set[Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Split the module's state dict into the entries that are saved and the frozen base under any adapter.

        The base is the quantisation tables, and the weights that were frozen at first and are not `trained`. Buffers
        that training can change, such as batch norm's, are saved.
        """
        entries = module.state_dict(keep_vars=True)
        if not hasattr(module, "peft_config"):
            return entries, {}
        saved = {*trained, *(buffer for buffer in module.buffers() if buffer.ndim < 2)}
        saved |= set(module.parameters()) - self._frozen_at_first
        base = {key: value for key, value in entries.items() if isinstance(value, Tensor) and value not in saved}
        return {key: value for key, value in entries.items() if key not in base}, base

    def unfrozen(self) -> set[Tensor]:
        """Return the weights that were frozen at first, and are trainable now or have been trained."""
        optimizers = self.optimizers.values()
        trained = set(optimized_weights(*optimizers)) - self._optimized_at_first
        trained |= {weight for optimizer in optimizers for weight, slots in optimizer.state.items() if slots}
        return {weight for weight in self._frozen_at_first if weight.requires_grad or weight in trained}

    def _collect(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors of the modules and optimizers by key, and the rest of their state by name."""
        tensors: dict[str, Tensor] = {}
        rest: dict[str, Any] = {}
        unfrozen = self.unfrozen()
        for name, module in self.modules.items():
            entries, base = self._entries(module, unfrozen)
            tensors |= _module_tensors(name, entries)
            rest[name] = {plain_name(key): value for key, value in entries.items() if not isinstance(value, Tensor)}
            if base:
                rest[name][BASE] = _base_digest(base)
            for key, weight in module.named_parameters():
                if weight in unfrozen or not (weight.requires_grad or weight in self._frozen_at_first):
                    rest[name].setdefault(TRAINABLE, {})[plain_name(key)] = weight.requires_grad
        names = self._parameter_names()
        for name, optimizer in self.optimizers.items():
            own_tensors, rest[name] = _collect_optimizer(name, optimizer, names)
            tensors |= own_tensors
            if _group_names(optimizer, names) != self._first_groups[name]:
                rest[name]["first_groups"] = self._first_groups[name]
        return tensors, rest


def separate_states(folder: Path) -> set[str]:
    """Return the names of the objects whose state differs between the processes that saved them."""
    states = map(_deserialise, [folder / "state.pt", *folder.glob("state-*.pt")])
    digests = [{(name, fingerprint(value)) for name, value in state.items()} for state in states]
    return {name for name, _ in set.union(*digests) - set.intersection(*digests)}


def _copy_on_cpu(tensor: Any) -> Tensor:
    if not is_sharded(tensor):
        return tensor.to("cpu", copy=True)
    copy = tensor.detach()
    setattr(copy, LOCAL_TENSOR, local(tensor).to("cpu", copy=True))
    return copy


def _upcast_as_stored(name: str, entries: dict[str, Any], stored: dict[str, Tensor]) -> None:
    """Upcast the entries that are stored in fp32, as the loop did when it unfroze them."""
    for key, value in entries.items():
        like = stored.get(f"{name}/{plain_name(key)}")
        if like is not None and like.dtype == torch.float32 and value.dtype in (torch.bfloat16, torch.float16):
            value.data = value.data.float()


def _stored_weights(name: str, module: nn.Module, stored: dict[str, Tensor]) -> set[Tensor]:
    return {weight for key, weight in module.named_parameters() if f"{name}/{plain_name(key)}" in stored}


def _base_digest(base: dict[str, Tensor]) -> str | None:
    # peft keeps the original of a head that it trains a copy of. That may be random, and is never used.
    return weights_sketch(value for key, value in base.items() if "original_module" not in key) if base else None


def _module_tensors(name: str, entries: dict[str, Any]) -> dict[str, Tensor]:
    """Return a module's tensors by key. A tied tensor appears once, under its first name."""
    first: dict[Tensor, str] = {}
    for key, value in entries.items():
        if isinstance(value, Tensor):
            first.setdefault(value, f"{name}/{plain_name(key)}")
    return {key: tensor.detach() for tensor, key in first.items()}


def _group_names(optimizer: Optimizer, names: dict[Tensor, str]) -> list[list[str]]:
    return [[names[weight] for weight in group["params"]] for group in optimizer.param_groups]


def _collect_optimizer(name: str, optimizer: Optimizer, names: dict[Tensor, str]) -> tuple[dict[str, Tensor], Any]:
    """Return the optimizer's tensors, including any weights that no module owns, and the rest of its state."""
    saved = optimizer.state_dict()
    tensors = {}
    values = {}
    for index, weight in enumerate(optimized_weights(optimizer)):
        key = names[weight]
        if key.startswith("#"):
            tensors[f"{name}/{key}"] = weight.detach()
        slots = saved["state"].get(index)
        if slots:  # A weight that never had a gradient has no state.
            values[key] = {slot: value for slot, value in slots.items() if not isinstance(value, Tensor)}
            tensors |= {f"{name}/{key}/{slot}": value for slot, value in slots.items() if isinstance(value, Tensor)}
    keys = _group_names(optimizer, names)
    groups = [group | {"params": part} for group, part in zip(saved["param_groups"], keys, strict=True)]
    extra = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
    return tensors, {"class": type(optimizer).__name__, "groups": groups, "values": values, "extra": extra}


def _regroup(folder: Path, name: str, optimizer: Optimizer, names: dict[Tensor, str], rest: Any) -> None:
    """Give the optimizer the weights and groups that the loop had added by the time of the checkpoint."""
    weights = {key: weight for weight, key in names.items()}
    keys = [group["params"] for group in rest["groups"]]
    if set(chain(*keys)) - weights.keys() or _group_names(optimizer, names) not in (keys, rest.get("first_groups")):
        raise ToolkitError(f"{folder}: {name!r} trained other parameters, or grouped them differently.")
    if rest["class"] != type(optimizer).__name__:
        raise ToolkitError(f"{folder}: {name!r} was {rest['class']}, not {type(optimizer).__name__}.")
    optimizer.param_groups += [dict(group) for group in rest["groups"][len(optimizer.param_groups) :]]
    for group, saved in zip(optimizer.param_groups, rest["groups"], strict=True):
        group["params"] = [weights[key] for key in saved["params"]]


def _load_optimizer(
    folder: Path, name: str, optimizer: Optimizer, names: dict[Tensor, str], stored: dict[str, Tensor], rest: Any
) -> None:
    weights = {names[weight]: weight for weight in optimized_weights(optimizer)}
    slots = {key: dict(values) for key, values in rest["values"].items()}
    wanted = {f"{name}/{key}": weight.detach() for key, weight in weights.items() if key.startswith("#")}
    for full_key, like in stored.items():
        key, _, slot = full_key.removeprefix(f"{name}/").rpartition("/")
        if full_key.startswith(f"{name}/") and key in slots:
            # State shaped like its weight is laid out like it; a step count stays on the CPU.
            same = like.shape == weights[key].shape and slot != "step"
            empty = torch.empty_like(weights[key], dtype=like.dtype) if same else torch.empty_like(like, device="cpu")
            slots[key][slot] = empty
            wanted[full_key] = empty
    if wanted:
        read_tensors(folder, wanted)
    index = {key: position for position, key in enumerate(weights)}
    groups = [group | {"params": [index[key] for key in group["params"]]} for group in rest["groups"]]
    optimizer.load_state_dict(
        {"state": {index[key]: slots[key] for key in slots}, "param_groups": groups} | rest["extra"]
    )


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
# These are enough to rebuild numeric arrays and scalars, which schedulers and metrics often hold.
NUMPY_GLOBALS: list[Any] = [
    np.ndarray,
    np.dtype,
    np.zeros(1).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
]


def _serialise(states: dict[str, Any]) -> bytes:
    """Return the states as bytes. A state that `_deserialise` would refuse is refused now, by name."""
    buffer = io.BytesIO()
    try:
        torch.save(states, buffer)
        buffer.seek(0)
        _deserialise(buffer)
    except (ToolkitError, pickle.PicklingError, AttributeError, TypeError) as error:
        raise ToolkitError(
            f"The state of {' or '.join(map(repr, states))} could not be loaded without running code. Have "
            "state_dict() return only tensors, numeric arrays, numbers, strings, None, and containers of those."
        ) from error
    return buffer.getvalue()


def _deserialise(source: Path | io.BytesIO) -> dict[str, Any]:
    try:
        with torch.serialization.safe_globals(NUMPY_GLOBALS):
            return torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ToolkitError(f"{source} holds more than plain data, and was not loaded.") from error


def write_tensors(folder: Path, tensors: dict[str, Tensor], group: ProcessGroup | None) -> None:
    """Write each rank's `tensors`. Every rank must call this. `group` is None on one process."""
    with _plain_errors(f"Could not write {folder}"):
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # In a thread, that would use GPU 0.
        dcp.save(tensors, storage_writer=writer, process_group=group, no_dist=group is None)


def read_tensors(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Fill `tensors` in place. It needs no other rank, and any process count can read what another wrote."""
    with _plain_errors(f"Could not read {folder}"):
        dcp.load(tensors, storage_reader=_Reader(folder), no_dist=True)


def describe_tensors(folder: Path) -> dict[str, Tensor]:
    """Return the checkpoint's tensors on the meta device, with shapes and dtypes but no data."""
    entries = _Reader(folder).read_metadata().state_dict_metadata
    return {
        name: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta") for name, entry in entries.items()
    }


class _Reader(dcp.FileSystemReader):
    """A reader that restricts pickle. Torch's own reader would run any code in the metadata."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with (Path(self.path) / ".metadata").open("rb") as file:
            try:
                return _MetadataUnpickler(file).load()
            except (pickle.UnpicklingError, EOFError) as error:
                raise ToolkitError(f"{file.name} is not a checkpoint's index: {error}") from error


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return PurePath  # The path is only a label, and must not reach the file system.
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in METADATA_CLASSES.get(module, ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which was not run.")


@contextmanager
def _plain_errors(what: str) -> Iterator[None]:
    """Turn torch's checkpoint errors into a `ToolkitError` that begins with `what`."""
    # The filter stays, since `catch_warnings` is not safe in a thread.
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable).*single process")
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if not isinstance(cause, Exception):  # It is Ctrl-C.
            raise cause from None
        raise ToolkitError(f"{what}: {first_line(cause)}") from error
