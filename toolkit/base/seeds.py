"""Random seeds that are derived from a position, so that a draw does not depend on the draws before it."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from toolkit.base.console import note

CPU = torch.device("cpu")


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed that depends on every part, and is the same on any machine and library version."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_all(seed: int, device: torch.device = CPU) -> None:
    """Seed Python, NumPy, and torch on the CPU and on `device`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class RandomState:
    """The generators that `seed_all` seeds, as an object that a checkpoint can hold."""

    def __init__(self, device: torch.device = CPU) -> None:
        self.device = device

    def state_dict(self) -> dict[str, Any]:
        name, keys, *rest = np.random.get_state()
        state = {
            "python": random.getstate(),
            "numpy": (name, torch.from_numpy(np.asarray(keys, dtype=np.int64)), *rest),
            "cpu": torch.get_rng_state(),
        }
        if self.device.type != "cpu":
            state[self.device.type] = torch.get_device_module(self.device).get_rng_state(self.device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        name, keys, *rest = state["numpy"]
        random.setstate(state["python"])
        np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
        torch.set_rng_state(state["cpu"])
        kind = self.device.type
        if kind == "cpu":
            return
        if kind in state:
            torch.get_device_module(kind).set_rng_state(state[kind], self.device)
            return
        note(f"the checkpoint was not saved on {kind}, so dropout draws differ from here on, and so does rounding.")
        torch.get_device_module(kind).manual_seed(derive_seed(state["cpu"].numpy().tobytes().hex()))


@contextmanager
def seeded(seed: int | None, device: torch.device = CPU) -> Iterator[None]:
    """Seed the generators inside the block, and restore them afterwards. A seed of None does nothing."""
    if seed is None:
        yield
        return
    generators = RandomState(device)
    before = generators.state_dict()
    seed_all(seed, device)
    try:
        yield
    finally:
        generators.load_state_dict(before)
