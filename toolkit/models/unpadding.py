"""Training without padding: a transformer's blocks run on a batch's real tokens, laid end to end.

Only attention needs to know where a sequence ends. Everything outside the blocks sees the padded batch. A decoder's
blocks can also run only once on a prefix that several rows share.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.base.private import tree_leaves, tree_map_only
from toolkit.base.private_run import FORWARD_HOOKS
from toolkit.base.tensors import on_host, to_device
from toolkit.models import attention
from toolkit.models.attention import Sequences
from toolkit.models.blocks import (
    attention_configs,
    attention_of,
    blocks_of,
    forward_replaced,
    layerdrop_of,
    use_attention,
)
from toolkit.models.trial import Hooks

NO_MASK = "toolkit_no_mask"  # transformers builds no mask for an attention function that it does not know


class Unpadding:
    """Runs one model without padding. `fast_paths.py` finds out whether the model allows that."""

    def __init__(self, model: Any, *, shares_prefixes: bool) -> None:
        self.model = model
        self.blocks = blocks_of(model)
        self.configs = attention_configs(model)
        self.shares_prefixes = shares_prefixes
        self.flash = False  # whether attention may use PyTorch's variable-length kernel
        self.first_token_layers: list[nn.Module] = []  # those of the last block that run on first tokens alone
        self._any_hooks = Hooks(model.modules())  # a hook on the embeddings may treat equal rows differently
        self._dropout_rates = [
            (part, name) for part in model.modules() for name in ("p", "attention_dropout") if name in vars(part)
        ]
        self._skips_layers = bool(layerdrop_of(model))
        self._hooks = Hooks(part for part in model.modules() if not isinstance(part, nn.Embedding))
        self._is_in_use = False
        self._block_attention = attention.NAME
        attention.register()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Patch the blocks for `call`. The context has to span the backward pass, which may run them again."""
        has_hooks = any(vars(block)[kind] for block in self.blocks for kind in FORWARD_HOOKS)  # such as FSDP's
        pads_again = has_hooks or self._skips_layers
        *others, last = self.blocks
        forwards = {block: partial(self._run_block, block.forward, [], pads_again) for block in others}
        forwards[last] = partial(self._run_block, last.forward, [], True)
        runs_twice = getattr(last, "gradient_checkpointing", False)  # and the second run would differ
        if self.first_token_layers and not runs_twice:
            forwards[last] = partial(self._run_block, partial(type(last).forward, last), self.first_token_layers, True)
        own = attention_of(self.model)
        self._block_attention = own if "flash" in own else attention.NAME
        with use_attention(self.configs, self._block_attention), forward_replaced(forwards):
            self._is_in_use = True
            try:
                yield
            finally:
                self._is_in_use = False

    def applies(self) -> bool:
        return self._is_in_use and not self.is_observed()

    def is_observed(self) -> bool:
        """Return whether a user's hook or the config asks for hidden states, which have to be the plain model's."""
        return bool(self._hooks or getattr(self.model.config, "output_hidden_states", False))

    def call(self, real: Tensor, **inputs: Any) -> Any:
        """Return `model(**inputs)`, which is valid where `real` is true.

        `real` is a [batch, length] tensor on the host, and may be false only at the ends of rows.
        """
        device = inputs["input_ids"].device
        position_ids = on_host(inputs["position_ids"]) if "position_ids" in inputs else None
        shares = self.shares_prefixes and position_ids is None and not self._any_hooks and not self._has_dropout()
        sequences = Sequences.of(real, position_ids, device, on_host(inputs["input_ids"]) if shares else None)
        is_dense = sequences.places is None and not sequences.is_packed and not shares
        if device.type == "cpu" and is_dense and not self.first_token_layers:
            return self.model(**inputs)
        inputs[attention.NAME] = sequences
        is_routed = inputs.get("output_router_logits", getattr(self.model.config, "output_router_logits", False))
        if is_routed:  # the model's own balancing loss takes a mask for the tokens that its routers got
            inputs["attention_mask"] = sequences.unpad(to_device(real, device))
        elif "attention_mask" not in inputs:  # without one, transformers would read the position ids from the device
            inputs["attention_mask"] = to_device(real, device)
        with use_attention(self.configs, attention.BANDS if self._block_attention == attention.NAME else NO_MASK):
            output = self.model(**inputs)
        if is_routed:
            output.router_logits = tuple(sequences.pad(held.flatten(0, -2)[None]) for held in output.router_logits)
        return output

    def _has_dropout(self) -> bool:
        """Read the dropout rates anew, since the user's loop may change them."""
        return any(vars(part)[name] for part, name in self._dropout_rates)

    def _run_block(
        self,
        forward: Callable[..., Any],
        first_token_layers: list[nn.Module],
        pads_again: bool,
        hidden: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        sequences = kwargs.get(attention.NAME)
        if sequences is None:
            return forward(hidden, *args, **kwargs)
        if hidden.shape[:2] == sequences.ids.shape:
            hidden = sequences.unpad(hidden)
        names = [name for name in ("position_ids", "position_embeddings") if kwargs.get(name) is not None]
        positions = tree_map_only(Tensor, sequences.unpad_shared, {name: kwargs[name] for name in names})
        sequences.mark_varying(hidden, *tree_leaves(positions))
        kwargs |= positions
        if self._block_attention == attention.NAME:
            kwargs[attention.FLASH] = self.flash
        else:
            kwargs |= sequences.flash_arguments()
        firsts = {layer: partial(_at_first_tokens, layer, sequences) for layer in first_token_layers}
        with use_attention(self.configs, self._block_attention), forward_replaced(firsts):
            hidden = forward(hidden, *args, **kwargs)
        return sequences.pad(hidden) if pads_again else hidden


def _at_first_tokens(layer: nn.Module, sequences: Sequences, hidden: Tensor) -> Tensor:
    """Compute the layer for each sequence's first token, and give zeros for the others."""
    places = sequences.cu_seqlens[:-1].long()
    result = type(layer).forward(layer, hidden.index_select(1, places))
    return result.new_zeros(*hidden.shape[:2], result.shape[2]).index_copy_(1, places, result)


def flash_bounds(model: nn.Module, position_ids: Tensor | None) -> dict[str, Any]:
    """Return the bounds of packed rows for transformers' flash attention, which finds them only in a batch of one."""
    if position_ids is None or "flash" not in attention_of(model):
        return {}
    everything = torch.ones(position_ids.shape, dtype=torch.bool)
    return Sequences.of(everything, on_host(position_ids), position_ids.device).flash_arguments()
