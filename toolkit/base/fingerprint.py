"""Digests of content. Saved runs hold these digests, so their values must never change."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from toolkit.base.tensors import local, strided


def fingerprint(*values: Any) -> str:
    """Return a digest of nested containers, tensors, arrays and plain values that is equal in every process.

    For a sharded tensor, the digest covers this process's rows.
    """
    digest = xxhash.xxh3_128()
    _feed(digest, values, depth=0)
    return digest.hexdigest()


def weights_sketch(weights: Iterable[torch.Tensor]) -> str:
    """Return a digest of a sample of each tensor, which tells two models apart quickly.

    The digest is the same in bf16 and fp32, and with or without sharding.
    """
    samples = (strided(weight, weight.numel() // 1024 | 1) for weight in weights)
    return fingerprint([sample.bfloat16() if sample.is_floating_point() else sample for sample in samples])


def file_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _feed(digest: xxhash.xxh3_128, value: Any, depth: int) -> None:
    if isinstance(value, torch.Tensor):
        dense = local(value).detach().cpu().to_dense()
        digest.update(f"{dense.dtype}{tuple(dense.shape)}".encode())
        digest.update(dense.flatten().contiguous().view(torch.uint8).numpy().data)
    elif hasattr(value, "__array_interface__"):  # Images have this too.
        array = np.asarray(value)
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    elif isinstance(value, Mapping):
        _feed(digest, sorted(value.items(), key=lambda item: str(item[0])), depth)
    elif isinstance(value, set | frozenset):
        _feed(digest, sorted(map(fingerprint, value)), depth)
    elif isinstance(value, list | tuple):
        digest.update(f"[{len(value)}".encode())
        if set(map(type, value)) <= {int, float}:  # Token ids are hashed in one call, for speed.
            digest.update(repr(list(value)).encode())
        else:
            for item in value:
                _feed(digest, item, depth)
    elif hasattr(value, "__dict__") and depth < 4:  # The limit ends reference cycles.
        _feed(digest, vars(value), depth + 1)
    else:
        text = repr(value)
        has_address = " at 0x" in text and not isinstance(value, str | bytes)
        digest.update((type(value).__name__ if has_address else text).encode())
