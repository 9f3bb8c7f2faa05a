"""Finding what an objective holds, such as a teacher or a queue, to place it or to restore it after a trial."""

import gc
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.base.private import BUFFERS, SUBMODULES
from toolkit.base.tensors import local
from toolkit.run.objective import Objective

LIBRARIES = {"toolkit", "torch", "accelerate", "transformers", "peft", "tokenizers", "datasets", "evaluate", "numpy"}
LIBRARIES |= {"pandas", "pyarrow", *sys.stdlib_module_names} - {"__main__"}
MODULE_INTERNALS = vars(nn.Module()).keys() - {BUFFERS, SUBMODULES}
MOST_ITEMS = 1000  # A longer container is taken to be data, and is not looked into.
MOST_BYTES = 2**30  # A larger tensor is taken to be data, and is not restored.


def reachable(roots: Iterable[Any], model: nn.Module) -> list[Any]:
    """Return the roots and what they lead to, through attributes, containers, closures and functions' globals.

    The search stays out of the model, and out of libraries' own objects other than modules.
    """
    seen = {id(item) for item in (*model.modules(), *model.parameters(), *model.buffers())}
    found = []
    pending = list(roots)
    while pending:
        item = pending.pop()
        if id(item) not in seen:
            seen.add(id(item))
            found.append(item)
            pending += _parts(item)
    return found


def modules_for_the_device(objective: Objective, model: nn.Module) -> list[nn.Module]:
    """Return the outermost modules that the objective holds, except those that it uses to make batches on the host."""
    used_on_host = []
    for name in ("collate", "_collate", "augment", "augment_for_evaluation", "length"):
        method = getattr(objective, name)
        function = getattr(method, "__func__", method)
        used_on_host.append(function)
        if isinstance(function, FunctionType):  # Add the objective's attributes that its code names.
            attributes = (getattr(objective, named, None) for named in function.__code__.co_names)
            used_on_host += [item for item in attributes if not isinstance(item, MethodType)]
    on_host = set(map(id, reachable(used_on_host, model)))
    held = reachable([objective], model)
    modules = [item for item in held if isinstance(item, nn.Module) and id(item) not in on_host]
    inner = {child for module in modules for child in module.children()}
    return [module for module in modules if module not in inner]


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, dict | list | tuple | deque):
        if len(item) > MOST_ITEMS:
            return ()
        return item.values() if isinstance(item, dict) else item
    if isinstance(item, partial):
        return item.func, item.args, item.keywords
    if isinstance(item, MethodType):
        return item.__self__, item.__func__
    if isinstance(item, CellType):
        return gc.get_referents(item)  # its content, unless it is empty
    if isinstance(item, FunctionType):
        return (*(item.__closure__ or ()), item.__defaults__, *_globals(item).values()) if _is_users(item) else ()
    if not _has_own_state(item):
        return ()
    methods = [part for kind in type(item).__mro__ if _is_users(kind) for part in vars(kind).values()]
    skipped = MODULE_INTERNALS if isinstance(item, nn.Module) else ()
    return [value for name, value in vars(item).items() if name not in skipped] + methods


def _globals(function: FunctionType) -> dict[str, Any]:
    return {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}


def _is_users(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in LIBRARIES


def _has_own_state(item: Any) -> bool:
    is_known = isinstance(item, Objective | nn.Module | SimpleNamespace)
    return is_known or (_is_users(type(item)) and isinstance(getattr(item, "__dict__", None), dict))


@contextmanager
def state_kept(items: Iterable[Any]) -> Iterator[None]:
    """Restore each of the items in place on exit."""
    with ExitStack() as undo:
        for item in items:
            if isinstance(item, dict | list | set | deque):
                undo.callback(_refill, item, dict(item) if isinstance(item, dict) else list(item))
            elif isinstance(item, Tensor) and item.layout == torch.strided and item.nbytes <= MOST_BYTES:
                undo.callback(_overwrite, local(item).detach(), local(item).detach().to("cpu", copy=True))
            elif isinstance(item, np.ndarray) and item.flags.writeable and item.nbytes <= MOST_BYTES:
                undo.callback(np.copyto, item, item.copy())
            elif isinstance(item, torch.Generator):
                undo.callback(item.set_state, item.get_state())
            elif isinstance(item, random.Random):
                undo.callback(item.setstate, item.getstate())
            elif isinstance(item, np.random.Generator):
                undo.callback(setattr, item.bit_generator, "state", item.bit_generator.state)
            elif isinstance(item, CellType) and gc.get_referents(item):
                undo.callback(setattr, item, "cell_contents", item.cell_contents)
            elif isinstance(item, FunctionType) and _is_users(item):
                undo.callback(item.__globals__.update, _globals(item))
            elif _has_own_state(item) and not _is_librarys_module(item):
                undo.callback(_refill, vars(item), vars(item).copy())
        yield


def _is_librarys_module(item: Any) -> bool:
    """Return whether a library manages the module's attributes, as transformers does to record its hooks."""
    return (
        isinstance(item, nn.Module)
        and not isinstance(item, Objective)
        and (not _is_users(type(item)) or hasattr(item, "save_pretrained"))
    )


def _refill(container: Any, contents: Any) -> None:
    if _identities(container) == _identities(contents):  # A container that was left alone may be read-only.
        return
    container.clear()
    if isinstance(container, dict | set):
        container.update(contents)
    else:
        container.extend(contents)


def _identities(container: Any) -> list[int]:
    return list(map(id, chain(container, container.values() if isinstance(container, dict) else ())))


def _overwrite(tensor: Tensor, before: Tensor) -> None:
    if not torch.equal(tensor.cpu(), before):  # A tensor that was left alone may be read-only.
        tensor.copy_(before)
