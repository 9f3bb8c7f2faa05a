"""Next-token prediction, which every task for a decoder builds on."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.base.errors import ToolkitError
from toolkit.base.tensors import on_host
from toolkit.base.wrappers import in_pass, unwrap
from toolkit.data.order import evenly_spaced
from toolkit.data.padding import IGNORED, pad
from toolkit.loss import Loss
from toolkit.models.attention import flash_bounds, shared_prefix_indices
from toolkit.models.fast_paths import FastPaths
from toolkit.models.lm_loss import LazyLogits, Scored
from toolkit.models.trial import depends, fill_zero_weights, is_random_in_training, precisely, trial
from toolkit.run.objective import has_users_code
from toolkit.tasks.built_in import LanguageObjective, with_terms

WORTH_SHARING = 0.05  # Shared prefixes are run only once if they are at least this share of a sample's tokens.
NEARLY_FULL = 0.98  # In a batch that is fuller than this, removing the padding costs more than it saves.
ROUTED = "routed_tokens"  # This entry of a batch is the number of each row's tokens that the balancing loss covers.
FIRST_HALF = (slice(None), slice(0, 4))
SECOND_HALF = (slice(None), slice(4, 8))  # A trial batch has rows of eight tokens.


class CausalLM(LanguageObjective):
    """The cross-entropy of the next token, for a transformers model or any module from ids to logits.

    An example is a dict of sequences of one length:

    - `input_ids`.
    - `labels` (optional): the ids, with -100 where a token is not to be predicted. Or `shift_labels`: what each
      position is to predict.
    - `attention_mask` (optional): positions where it is 0 are padding, and are removed.
    - `position_ids` (optional): they restart at 0 where a packed document begins.
    - `bytes` (optional, a number): the size of its text, for bits per byte.

    `loss(cross_entropy, is_target)` replaces the formula. Both of its arguments are [batch, length].
    """

    _top_k: int | None = None  # `check` sets it for a mixture of experts whose balancing loss is the usual one.

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        rows = [self._shifted(example) for example in examples]
        # Padding comes after every real token, so a causal model needs no mask to ignore it. It repeats the last token,
        # since a padding token's embedding may be zero, where Gemma 3n takes a square root that has no finite gradient.
        ids = pad((row["input_ids"] for row in rows), -1)
        ids = ids.where(ids != -1, torch.stack([row["input_ids"][-1:] for row in rows]))
        batch: dict[str, Any] = {"input_ids": ids}
        batch["shift_labels"] = pad((row["shift_labels"] for row in rows), IGNORED)
        if any("position_ids" in row for row in rows):
            batch["position_ids"] = pad((row.get("position_ids", range(len(row["input_ids"]))) for row in rows), 0)
        if self._top_k:
            batch[ROUTED] = torch.tensor([len(row["input_ids"]) for row in rows])
        if all("bytes" in example for example in examples):
            batch["bytes"] = torch.tensor([float(example["bytes"]) for example in examples])
        if inputs := self.model_inputs(examples, batch["input_ids"]):
            batch["model_inputs"] = inputs
        return batch

    def model_inputs(self, examples: list[Any], input_ids: Tensor) -> dict[str, Tensor]:
        """Return the model's further inputs, such as `pixel_values`, for the examples with these padded ids."""
        return {}

    def _shifted(self, example: Any) -> dict[str, Tensor]:
        """Return the example without padding, and with `shift_labels`."""
        row = self._fields(example, "labels", "shift_labels", "position_ids")
        if not len(row["input_ids"]):  # A model cannot run on an empty row.
            return {"input_ids": torch.tensor([0]), "shift_labels": torch.tensor([IGNORED])}
        if "shift_labels" not in row:
            row["shift_labels"] = row.get("labels", row["input_ids"]).roll(-1)
            row["shift_labels"][-1] = IGNORED
            if "position_ids" in row:  # A document's last token does not predict the next document's first.
                row["shift_labels"][:-1][row["position_ids"].diff() != 1] = IGNORED
        return row

    @staticmethod
    def _forward(model: Any, batch: Mapping[str, Any], fast_paths: FastPaths, **options: Any) -> Any:
        """Run the model on a batch from `collate`, without the padding if the fast paths allow that."""
        unpadding = fast_paths.active_unpadding()
        if unpadding is None or (balancing_weight(model) and ROUTED not in batch):
            return forward(model, batch["input_ids"], batch.get("position_ids"), **options)
        # The output is needed up to each row's last target, or for every token that the balancing loss covers.
        if ROUTED in batch:
            real = torch.arange(batch["input_ids"].shape[1]) < on_host(batch[ROUTED])[:, None]
        else:
            real = (on_host(batch["shift_labels"]) != IGNORED).flip(1).cumsum(1).flip(1) > 0
        real[:, 0] = True
        if real.float().mean() > NEARLY_FULL:
            real[:] = True
        options = _options(model, batch.get("position_ids")) | options
        return unpadding.call(real, input_ids=batch["input_ids"], **options)

    def _loss(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths, run_model: Callable[[], Any]) -> Loss:
        scored = fast_paths.score_targets(run_model, batch["shift_labels"])
        loss = self._token_loss(model, scored, batch["shift_labels"])
        if "bytes" in batch and not model.training:  # A row's share of the bytes is exact only over a whole set.
            loss = with_terms(loss, {"bits_per_byte": scored.sums / math.log(2)}, batch["bytes"])
        return self._with_balancing(loss, model, batch, scored.output)

    def _with_balancing(self, loss: Loss, model: Any, batch: Mapping[str, Any], output: Any) -> Loss:
        """Add the balancing loss of a mixture of experts (Fedus et al., 2021), over the whole batch's real tokens.

        A model's own covers one micro-batch and its padding. A row with no targets has no part in this one.
        """
        balancing = getattr(output, "aux_loss", None)
        if not isinstance(balancing, Tensor):
            return loss
        if self._top_k and ROUTED in batch:
            counts = (batch["shift_labels"] != IGNORED).sum(1)
            lengths = batch[ROUTED] * (counts > 0)
            real = torch.arange(batch["input_ids"].shape[1], device=lengths.device) < lengths[:, None]
            shares = self.whole_batch(balancing_loss, *routing(output, real, self._top_k), counts)
            balancing = shares.sum() / counts.sum().clamp(min=1)
        penalty = balancing * balancing_weight(model)
        return loss._replace(penalty=penalty if loss.penalty is None else penalty + loss.penalty)

    def check(self, model: nn.Module, data: Any) -> None:
        super().check(model, data)
        rows = [self._shifted(data[index]) for index in evenly_spaced(len(data), 8)]
        packed = any("position_ids" in row for row in rows)
        if _sees_ahead(model):
            raise ToolkitError(
                f"{type(unwrap(model)).__name__} lets a token see later ones, so it would only learn to copy them. "
                "Use a causal model, or --objective mlm for an encoder."
            )
        if packed and not self.keeps_documents_apart(model):
            raise ToolkitError(
                f"{type(unwrap(model)).__name__} cannot keep packed documents apart by their position ids. "
                "Use --packing none for one document per row, or --packing joined to let them see one another."
            )
        self._top_k = experts_per_token(model)
        self._try_fast_paths(model, pad((row["input_ids"] for row in rows), -1), packed=packed)

    def _try_fast_paths(self, model: nn.Module, sample: Tensor, *, packed: bool) -> None:
        """Switch on the fast paths that are exact for this model, and that suit a `sample` of ids padded with -1."""
        fast_paths = self._paths_to_try(model)
        fast_paths.try_fused_loss(forward)
        if has_users_code(self, "model_inputs"):  # These would not fit the tokens once the padding is removed.
            return
        copies = shared_prefix_indices(sample, sample >= 0)
        prefixes = not packed and 1 - len(copies.unique()) / len(copies) >= WORTH_SHARING
        routed = {"output_router_logits": True} if balancing_weight(model) else {}
        if fast_paths.model is not None and (self._top_k or not routed):
            prefixes = prefixes and not is_random_in_training(model, forward)
            fast_paths.try_unpadding(causal=True, packed=packed, prefixes=prefixes, **routed)

    @staticmethod
    def keeps_documents_apart(model: nn.Module) -> bool:
        """Return whether a document whose position ids restart at 0 gets the logits that it would get alone."""
        with trial(model) as (inner, ids), fill_zero_weights(inner):
            counted = torch.arange(8, device=ids.device).repeat(2, 1)

            def counts_from_zero(_tolerance: float) -> bool:
                """RoBERTa counts from 2 when left to itself, so it would get other positions than it was trained on."""
                told, own, shifted = (_logits(inner, ids, places) for places in (counted, None, counted.flip(1)))
                return bool((told - own).abs().max() <= (shifted - own).abs().max() / 10)

            leaks = depends(inner, ids, lambda: _logits(inner, ids, counted % 4)[SECOND_HALF], FIRST_HALF)
            return leaks is False and precisely(inner, counts_from_zero)


def _sees_ahead(model: nn.Module) -> bool:
    """Return whether a position's logits depend on later tokens."""
    with trial(model) as (inner, ids), fill_zero_weights(inner):
        found = depends(inner, ids, lambda: _logits(inner, ids)[FIRST_HALF], SECOND_HALF)
        if found is not None:
            return found

        def differs(tolerance: float) -> bool:
            own = _logits(inner, ids)[FIRST_HALF]
            other = _logits(inner, torch.cat([ids[FIRST_HALF], ids[SECOND_HALF].flip(0)], dim=1))[FIRST_HALF]
            return bool((own - other).norm() > tolerance / 10 * own.norm())

        return precisely(inner, differs)


def _logits(model: Any, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
    output = in_pass(model, partial(forward, model, input_ids, position_ids))
    return getattr(output, "logits", output).float().nan_to_num(0, 0, 0)  # A banned token's logit is infinite.


def forward(model: Any, input_ids: Tensor, position_ids: Tensor | None = None, **options: Any) -> Any:
    """Return the output of a transformers model, or of any module from ids to logits."""
    return model(input_ids, **_options(model, position_ids) | flash_bounds(unwrap(model), position_ids) | options)


def _options(model: Any, position_ids: Tensor | None) -> dict[str, Any]:
    inner = unwrap(model)
    options: dict[str, Any] = {}
    if hasattr(inner, "config") and hasattr(inner, "save_pretrained"):
        options["use_cache"] = False  # A cache, like a mask, stops transformers from seeing document boundaries.
        if model.training and balancing_weight(model):
            options["output_router_logits"] = True
    if position_ids is not None and (options or "position_ids" in inspect.signature(type(inner).forward).parameters):
        options["position_ids"] = position_ids
    return options


class FrozenModel:
    """A teacher or a reference. It skips padding whenever the model that trains does, whose paths are `like`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.paths = FastPaths()

    def check(self, like: FastPaths) -> None:
        """Freeze the model, and try the fast paths on it."""
        self.model.eval().requires_grad_(False)
        self.paths = FastPaths(None if like.model is None else self.model)
        self.paths.try_fused_loss(forward)
        if like.unpadding is not None:
            self.paths.try_unpadding(causal=True, prefixes=like.unpadding.shares_prefixes)

    def logits(self, batch: Mapping[str, Any], like: FastPaths) -> LazyLogits:
        return self._run(self.paths.lazy_logits, batch, like)

    def score(self, batch: Mapping[str, Any], like: FastPaths, temperature: float) -> Scored:
        score = partial(self.paths.score_targets, targets=batch["shift_labels"], temperature=temperature)
        return self._run(score, batch, like)

    def _run(self, read: Callable[..., Any], batch: Mapping[str, Any], like: FastPaths) -> Any:
        run_model = partial(CausalLM._forward, self.model, batch, self.paths)  # noqa: SLF001
        with torch.no_grad(), self.paths.in_training() if like.active_unpadding() else nullcontext():
            return in_pass(self.model, lambda: read(run_model))


def balancing_weight(model: Any) -> float:
    """Return the weight that a mixture of experts gives its balancing loss, or 0 for any other model."""
    inner = unwrap(model)
    config: Any = getattr(inner, "config", None)
    holders = [config.get_text_config() if hasattr(config, "get_text_config") else config, inner]
    weights = (getattr(holder, name, None) for holder in holders for name in ("router_aux_loss_coef", "aux_loss_coef"))
    return next((weight for weight in weights if weight is not None), 0.0)


def routing(output: Any, real: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Return how often each expert was among the `top_k`, and its summed probability. Both are [batch, experts].

    The sums are over all layers, and over the tokens where `real`, [batch, length], is true.
    """
    assignments = []
    probabilities = []
    for logits in output.router_logits:
        layer = logits.view(*real.shape, -1).softmax(-1, dtype=torch.float32)
        is_chosen = torch.zeros_like(layer).scatter(-1, layer.topk(top_k).indices, 1.0)
        assignments.append(is_chosen.where(real[..., None], 0).sum(1))
        probabilities.append(layer.where(real[..., None], 0).sum(1))
    return torch.stack(assignments).sum(0), torch.stack(probabilities).sum(0)


def balancing_loss(assignments: Tensor, probabilities: Tensor, counts: Tensor) -> Tensor:
    """Return the balancing loss of all these rows together, times each row's count of targets."""
    decisions = probabilities.detach().sum().clamp(min=1)  # This is the number of tokens times the number of layers.
    return assignments.shape[1] * (assignments.sum(0) / decisions * probabilities.sum(0) / decisions).sum() * counts


def experts_per_token(model: nn.Module) -> int | None:
    """Return the `top_k` with which `balancing_loss` equals the model's own on a trial batch, if there is one."""
    if not balancing_weight(model):
        return None

    def find(tolerance: float) -> int | None:
        output = in_pass(inner, lambda: forward(inner, ids, output_router_logits=True))
        own = getattr(output, "aux_loss", None)
        layers = getattr(output, "router_logits", None) or [None]
        by_token = all(isinstance(logits, Tensor) and logits.shape[:-1].numel() == ids.numel() for logits in layers)
        if not isinstance(own, Tensor) or not by_token:
            return None
        real = torch.ones_like(ids, dtype=torch.bool)

        def gap(top_k: int) -> float:
            return float((balancing_loss(*routing(output, real, top_k), ids.new_ones(1)) / own - 1).abs())

        best = min(range(1, min(layers[0].shape[-1], 64) + 1), key=gap)
        return best if gap(best) < tolerance else None

    with trial(model) as (inner, ids):
        return precisely(inner, find)
