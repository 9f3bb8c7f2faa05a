"""Training without padding: a transformer's blocks run on a batch's real tokens, end to end.

Only attention needs to know where a sequence ends, and it is told. Everything outside the blocks sees the batch as it
was. In a decoder, they can run once on a beginning that several rows share.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.base.console import note
from toolkit.base.private import FORWARD_HOOKS, tree_leaves, tree_map_only
from toolkit.base.tensors import on_host, to_device
from toolkit.base.wrappers import in_pass
from toolkit.models.blocks import attention_configs, attention_named, attention_of, blocks_of, is_stock, layerdrop_of
from toolkit.models.fast import attention
from toolkit.models.fast.attention import Sequences
from toolkit.models.patching import forward_replaced, is_compiled
from toolkit.models.trial import TRIAL_ERRORS, Hooks, depends, precisely, trial, zeros_filled

NO_MASK = "toolkit_no_mask"  # transformers builds none for a name that it does not know


class Unpadding:
    """How one model runs without padding."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.blocks = blocks_of(model)
        self.configs = attention_configs(model)
        self.first_token_layers: list[nn.Module] = []
        self.flash = False
        self.shares_prefixes = False
        self._any_hooks = Hooks(model.modules())  # one on the embeddings may treat equal rows differently
        self._rates = [
            (part, name) for part in model.modules() for name in ("p", "attention_dropout") if name in vars(part)
        ]
        self._skips_layers = bool(layerdrop_of(model))
        self._hooks = _hooks_after_embeddings(model)
        self._is_in_use = False
        self._block_attention = attention.NAME

    @staticmethod
    def if_exact(
        model: nn.Module, *, causal: bool = False, prefixes: bool = False, **options: Any
    ) -> "Unpadding | None":
        """Find out whether the model gives the same logits without its padding, and with `prefixes` run once.

        A causal model is called with no mask. `options` are `packed`, and arguments for the model.
        """
        if not blocks_of(model):
            return None
        why = _obstacle(model)
        if why is None:
            attention.register()
            unpadding = Unpadding(model)
            unpadding.shares_prefixes = prefixes and attention_of(model) == "sdpa"
            with trial(model) as (_, ids), zeros_filled(model), suppress(*TRIAL_ERRORS):
                if _passes_trial(unpadding, ids, causal, **options):
                    unpadding.flash = _flash_works(unpadding, ids.device)
                    return unpadding
            why = "a trial gave other logits, or let one example change another"
        note(f"{type(model).__name__} is run on padding too, and under a dense mask, which is slower, because {why}.")
        return None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside, `call` may be used. It has to span the backward pass, which may run the blocks again."""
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
        with attention_named(self.configs, self._block_attention), forward_replaced(forwards):
            self._is_in_use = True
            try:
                yield
            finally:
                self._is_in_use = False

    def applies(self) -> bool:
        """Not while anything reads the hidden states, which have to be those of the plain model."""
        return self._is_in_use and not self._hooks and not _returns_hidden_states(self.model)

    def call(self, real: Tensor, **inputs: Any) -> Any:
        """`model(**inputs)`, exact where `real` is true. That is on the host, and false only at the ends of rows."""
        device = inputs["input_ids"].device
        position_ids = on_host(inputs["position_ids"]) if "position_ids" in inputs else None
        shares = self.shares_prefixes and position_ids is None and not self._any_hooks and not self._drops()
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
        with attention_named(self.configs, attention.BANDS if self._block_attention == attention.NAME else NO_MASK):
            output = self.model(**inputs)
        if is_routed:
            output.router_logits = tuple(sequences.pad(held.flatten(0, -2)[None]) for held in output.router_logits)
        return output

    def _drops(self) -> bool:
        """The loop may have switched dropout on."""
        return any(vars(part)[name] for part, name in self._rates)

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
        with attention_named(self.configs, self._block_attention), forward_replaced(firsts):
            hidden = forward(hidden, *args, **kwargs)
        return sequences.pad(hidden) if pads_again else hidden


def _at_first_tokens(layer: nn.Module, sequences: Sequences, hidden: Tensor) -> Tensor:
    """Compute the layer for each sequence's first token, and give zeros for the others."""
    places = sequences.cu_seqlens[:-1].long()
    result = type(layer).forward(layer, hidden.index_select(1, places))
    return result.new_zeros(*hidden.shape[:2], result.shape[2]).index_copy_(1, places, result)


def read_at_first_tokens(block: nn.Module, logits: Callable[[], Tensor]) -> list[nn.Module]:
    """Return the block's linear layers whose result reaches the logits at each row's first token alone.

    For a classifier that reads only [CLS], those are five sixths of the last block.
    """
    results: list[tuple[nn.Module, Tensor]] = []

    def watch(layer: nn.Module, _inputs: Any, result: Tensor) -> Tensor:
        results.append((layer, result.requires_grad_()))
        return result.clone()

    with ExitStack() as hooks, torch.enable_grad():
        for layer in block.modules():
            if type(layer) is nn.Linear and "forward" not in vars(layer):
                hooks.enter_context(layer.register_forward_hook(watch))
        total = logits().square().sum()
    if not results or len(dict(results)) < len(results):
        return []
    gradients = torch.autograd.grad(total, [result for _, result in results], materialize_grads=True)
    read = {layer: gradient.any(-1) for layer, gradient in zip(dict(results), gradients, strict=True)}
    return [layer for layer, at in read.items() if at.ndim == 2 and at[:, 0].all() and not at[:, 1:].any()]


def _obstacle(model: nn.Module) -> str | None:
    own = attention_of(model)
    if own != "sdpa" and "flash" not in own:
        return "its attention is neither sdpa nor flash"
    if is_compiled(model) or any("forward" in vars(block) for block in blocks_of(model)):
        return "it has been compiled or wrapped"
    if any(map(_counts_positions, model.modules())):
        return "its blocks look at positions outside attention"
    if _hooks_after_embeddings(model) or _returns_hidden_states(model):
        return "a hook or its config asks for its hidden states"
    return None


def _hooks_after_embeddings(model: nn.Module) -> Hooks:
    return Hooks(part for part in model.modules() if not isinstance(part, nn.Embedding))


def _returns_hidden_states(model: Any) -> bool:
    return bool(getattr(model.config, "output_hidden_states", False))


def _passes_trial(unpadding: Unpadding, ids: Tensor, causal: bool, packed: bool = False, **options: Any) -> bool:
    model: Any = unpadding.model
    real = torch.ones(ids.shape, dtype=torch.bool)
    real[0, 5:] = False  # which moves the second row
    mask = real.to(ids.device)
    pad_id = getattr(model.config, "pad_token_id", None)
    if pad_id is not None:
        ids = ids.where(mask, max(0, pad_id))  # by which a decoder's classifier finds the last token
    if unpadding.shares_prefixes:
        ids[1, :2] = ids[0, :2]
    inputs: dict[str, Any] = {"input_ids": ids, **options}
    inputs |= {"use_cache": False} if causal else {"attention_mask": mask.long()}
    if packed:
        inputs["position_ids"] = torch.arange(8, device=ids.device).repeat(2, 1) % 3

    def logits(call: Callable[..., Any], rows: Any = slice(None)) -> Tensor:
        output = in_pass(model, partial(call, **inputs))
        found = (output.logits if hasattr(output, "logits") else output.last_hidden_state)[rows].float()
        return found[mask[rows]] if found.ndim == 3 else found

    def plain() -> Tensor:
        return logits(partial(model, **flash_bounds(model, inputs.get("position_ids"))))

    def agrees(tolerance: float) -> bool:
        expected = plain()
        with unpadding.in_use():
            gap = logits(partial(unpadding.call, real)) - expected
        return bool(gap.abs().max() < tolerance * expected.abs().max())  # logits of zero show nothing

    def leaks(row: int) -> bool | None:
        """Whether the row's logits depend on any token but its own. The rows may share their first two."""
        others = ~mask
        others[1 - row, 2:] = True
        with unpadding.in_use():
            return depends(model, ids, partial(logits, partial(unpadding.call, real), [row]), others)

    if is_stock(model) and not causal:  # other code may keep more of the last block's result than reaches the logits
        unpadding.first_token_layers = read_at_first_tokens(unpadding.blocks[-1], plain)
    return precisely(model, agrees) and not leaks(0) and not leaks(1)


def _flash_works(unpadding: Unpadding, device: torch.device) -> bool:
    if attention_of(unpadding.model) != "sdpa" or device.type != "cuda" or not torch.is_autocast_enabled("cuda"):
        return False
    failure = attention.flash_failure(device, torch.get_autocast_dtype("cuda"))
    if failure is not None:
        note(f"attention runs on padded rows, which is slower, because the flash kernel failed: {failure}")
    return failure is None


def _counts_positions(part: nn.Module) -> bool:
    """In ways that a trial may miss: a convolution can start at zero, Llama 4 scales only distant queries, and an
    expert may take only so many tokens."""
    names = ("attn_temperature_tuning", "expert_capacity", "capacity_factor")
    return isinstance(part, nn.Conv1d) or any(vars(part).get(name) for name in names)


def flash_bounds(model: nn.Module, position_ids: Tensor | None) -> dict[str, Any]:
    """For a plain call on packed rows, which transformers' flash attention detects only in a batch of one."""
    if position_ids is None or "flash" not in attention_of(model):
        return {}
    everything = torch.ones(position_ids.shape, dtype=torch.bool)
    return Sequences.of(everything, on_host(position_ids), position_ids.device).flash_arguments()
