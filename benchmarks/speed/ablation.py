"""The toolkit less one fast path, to measure what that path gains. The product has only one switch, for them all."""

import math
from contextlib import nullcontext
from typing import Any
from unittest import mock

# For each path, a name in the toolkit and what takes its place.
WITHOUT: dict[str, tuple[str, Any]] = {
    "loss": ("toolkit.models.fast_paths.find_fused_loss", lambda *_, **__: None),
    "unpadding": ("toolkit.models.fast_paths.find_unpadding", lambda *_, **__: None),
    "sharing": ("toolkit.tasks.causal_lm.WORTH_SHARING", math.inf),
    "cuts": ("toolkit.run.sizing.CPU_PASS_COST", (10**9, 0)),
    "malloc": ("toolkit.run.run.freed_memory_kept", nullcontext),
}


def leave_out(path: str) -> None:
    """For the rest of this process."""
    mock.patch(*WITHOUT[path]).start()
