"""Next-token prediction, and the trials that find out what a decoder does."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from toolkit.base.errors import ToolkitError
from toolkit.base.tensors import on_host
from toolkit.base.wrappers import in_pass, unwrap
from toolkit.data.order import spread
from toolkit.data.padding import IGNORED, pad, unpadded
from toolkit.loss import Loss, Scores
from toolkit.models.attention import first_copies
from toolkit.models.fast_paths import FastPaths
from toolkit.models.lm_loss import Scored, score_logits
from toolkit.models.trial import depends, draws_in_training, precisely, trial, zeros_filled
from toolkit.models.unpadding import flash_bounds
from toolkit.run.objective import has_users_code
from toolkit.tasks.built_in import BuiltInObjective
from toolkit.tasks.scorer import perplexity

WORTH_SHARING = 0.05  # of a sample's tokens, from which common beginnings are run once
FIRST = (slice(None), slice(0, 4))
SECOND = (slice(None), slice(4, 8))  # the halves of a trial batch's rows
ROUTED = "routed_tokens"  # in a batch: how many of each row count in the balancing of experts
NEARLY_FULL = 0.98  # leaving out less padding than this costs more than it saves
OTHER_INPUTS = {"pixel_values", "pixel_values_videos", "input_features", "input_values", "inputs_embeds"}
T = TypeVar("T")


class LanguageObjective(BuiltInObjective):
    """An objective on token ids, which refuses a field that is meant for the model and would not reach it."""

    _model_inputs = OTHER_INPUTS  # `check` adds the arguments of the model's `forward`

    def check(self, model: Any, data: Any) -> None:
        inner = model.get_base_model() if hasattr(model, "get_base_model") else unwrap(model)
        self._model_inputs = OTHER_INPUTS | {*inspect.signature(type(inner).forward).parameters}

    def _fields(self, example: Any, *optional: str) -> dict[str, Tensor]:
        """Return the example's `input_ids` and those of `optional` that it has, without padding."""
        row = unpadded(example, *optional)
        for name in (self._model_inputs & example.keys()) - row.keys() - {"attention_mask"}:
            is_empty = example[name] is None or (name.endswith("type_ids") and not any(example[name]))
            is_handled = has_users_code(self, "collate") and has_users_code(self, "model_output", "__call__")
            if not is_empty and not is_handled:
                raise ToolkitError(
                    f"An example has {name}, which {type(self).__name__} does not pass to the model. Remove the field, "
                    "or pass it on in a subclass's collate and model_output."
                )
        return row


class CausalLM(LanguageObjective):
    """Cross-entropy of the next token, for a transformers model or any module from ids to logits.

    An example is a dict of sequences of one length:

    - `input_ids`.
    - `labels` (optional): the ids, with -100 where a token is not to be predicted. Or `shift_labels`: what each
      position is to predict.
    - `attention_mask` (optional): positions where it is 0 are padding, and are removed.
    - `position_ids` (optional): they restart at 0 where a packed document begins.
    - `bytes` (optional, a number): the size of its text, for bits per byte.
    """

    _experts_chosen: int | None = None  # for each token, if `check` has found a balancing loss that is known here

    def collate(self, examples: list[Any]) -> dict[str, Tensor]:
        rows = [self._row_of(example) for example in examples]
        # Padding comes after every real token, so a causal model needs no mask to ignore it. It repeats the last token,
        # since a padding token's embedding may be zero, where Gemma 3n takes a square root that has no finite gradient.
        ids = pad((row["input_ids"] for row in rows), -1)
        batch = {"input_ids": ids.where(ids != -1, torch.stack([row["input_ids"][-1:] for row in rows]))}
        batch["shift_labels"] = pad((row["shift_labels"] for row in rows), IGNORED)
        if any("position_ids" in row for row in rows):
            batch["position_ids"] = pad((row.get("position_ids", range(len(row["input_ids"]))) for row in rows), 0)
        if self._experts_chosen:
            batch[ROUTED] = torch.tensor([len(row["input_ids"]) for row in rows])
        if all("bytes" in example for example in examples):
            batch["bytes"] = torch.tensor([float(example["bytes"]) for example in examples])
        return batch

    def _row_of(self, example: Any) -> dict[str, Tensor]:
        """Return the example without padding, and with `shift_labels`."""
        row = self._fields(example, "labels", "shift_labels", "position_ids")
        if not len(row["input_ids"]):  # counts for nothing, but a model cannot run on nothing
            return {"input_ids": torch.tensor([0]), "shift_labels": torch.tensor([IGNORED])}
        if "shift_labels" not in row:
            row["shift_labels"] = row.get("labels", row["input_ids"]).roll(-1)
            row["shift_labels"][-1] = IGNORED
            if "position_ids" in row:  # a document's last token does not predict the next one's first
                row["shift_labels"][:-1][row["position_ids"].diff() != 1] = IGNORED
        return row

    def model_output(self, model: Any, batch: Mapping[str, Tensor], **options: Any) -> Any:
        return forward(model, batch["input_ids"], batch.get("position_ids"), **options)

    def loss_from_output(self, model: Any, batch: Mapping[str, Tensor], output: Any) -> Loss:
        return self._loss(model, batch, score_logits(output, _targets(batch), accuracy=self._wants_accuracy(model)))

    def _fast_loss(self, model: Any, batch: Mapping[str, Tensor], fast_paths: FastPaths) -> Loss:
        scored = score_next_tokens(model, batch, fast_paths, accuracy=self._wants_accuracy(model))
        return self._loss(model, batch, scored)

    def _wants_accuracy(self, model: nn.Module) -> bool:
        return False

    def _loss(self, model: Any, batch: Mapping[str, Any], scored: Scored) -> Loss:
        terms = {}
        if "bytes" in batch and not model.training:  # a row's share of its documents' is exact only over a whole set
            terms["bits_per_byte"] = (scored.sums / math.log(2), batch["bytes"])
        return Loss(scored.sums, scored.counts, terms, penalty=self._penalty(model, batch, scored))

    def _penalty(self, model: Any, batch: Mapping[str, Any], scored: Scored) -> Tensor | None:
        """The balancing loss of a mixture of experts. A row with no targets has no part in it."""
        own = getattr(scored.output, "aux_loss", None)
        if not isinstance(own, Tensor):
            return None
        if not self._experts_chosen or ROUTED not in batch:
            return own * balancing_weight(model)
        lengths = batch[ROUTED] * (scored.counts > 0)
        real = torch.arange(batch["input_ids"].shape[1], device=lengths.device) < lengths[:, None]
        routing = _routing(scored.output, real, self._experts_chosen)
        shares = self.whole_batch(balancing_loss, *routing, scored.counts)
        return shares.sum() / scored.counts.sum().clamp(min=1) * balancing_weight(model)

    def metrics(self, scores: Scores) -> dict[str, float]:
        return {"perplexity": perplexity(scores.loss)}

    def check(self, model: nn.Module, data: Any) -> None:
        super().check(model, data)
        rows = [self._row_of(data[index]) for index in spread(len(data), 8)]
        packed = any("position_ids" in row for row in rows)
        if sees_ahead(model):
            raise ToolkitError(
                f"{type(unwrap(model)).__name__} lets a token see later ones, so it would only learn to copy them. "
                "Use a causal model, or --objective mlm for an encoder."
            )
        if packed and not self.keeps_documents_apart(model):
            raise ToolkitError(
                f"{type(unwrap(model)).__name__} cannot keep packed documents apart by their position ids. "
                "Use --packing none for one document per row, or --packing joined to let them see one another."
            )
        self._experts_chosen = experts_chosen(model)
        fast_paths = self._paths_to_try(model)
        fast_paths.try_fused_loss(forward)
        is_ragged = len({len(row["input_ids"]) for row in rows}) > 1
        tokens = pad((row["input_ids"] for row in rows), -1)
        copies = first_copies(tokens, tokens >= 0)
        prefixes = not packed and 1 - len(copies.unique()) / len(copies) >= WORTH_SHARING
        is_worth_it = is_ragged or packed or prefixes or any(weight.is_cuda for weight in model.parameters())
        routed = {"output_router_logits": True} if balancing_weight(model) else {}
        if is_worth_it and fast_paths.model is not None and (self._experts_chosen or not routed):
            prefixes = prefixes and not draws_in_training(model, forward)
            fast_paths.try_unpadding(causal=True, packed=packed, prefixes=prefixes, **routed)

    @staticmethod
    def keeps_documents_apart(model: nn.Module) -> bool:
        """Return whether a document whose position ids restart at 0 gets the logits that it would get alone."""
        with trial(model) as (inner, ids), zeros_filled(inner):
            counted = torch.arange(8, device=ids.device).repeat(2, 1)

            def counts_from_zero(_tolerance: float) -> bool:
                """RoBERTa counts from 2 when left to itself, so it would get other positions than it was trained on."""
                told, own, shifted = (_logits(inner, ids, places) for places in (counted, None, counted.flip(1)))
                return bool((told - own).abs().max() <= (shifted - own).abs().max() / 10)

            leaks = depends(inner, ids, lambda: _logits(inner, ids, counted % 4)[SECOND], FIRST)
            return leaks is False and precisely(inner, counts_from_zero)


def score_next_tokens(model: Any, batch: Mapping[str, Tensor], fast_paths: FastPaths, **options: Any) -> Scored:
    """Of a batch from `CausalLM.collate`. `options` are those of `score_targets`."""
    targets = _targets(batch)
    return fast_paths.score_targets(forward_pass(model, batch, fast_paths), targets, **options)


def forward_pass(model: Any, batch: Mapping[str, Tensor], fast_paths: FastPaths) -> Callable[[], Any]:
    """What runs the model on such a batch, without its padding if it can."""
    unpadding = fast_paths.unpadding_now()
    if unpadding is None or (balancing_weight(model) and ROUTED not in batch):
        return partial(forward, model, batch["input_ids"], batch.get("position_ids"))
    # The output is valid up to each row's last target, or wherever experts are balanced.
    if ROUTED in batch:
        real = torch.arange(batch["input_ids"].shape[1]) < on_host(batch[ROUTED])[:, None]
    else:
        real = (on_host(batch["shift_labels"]) != IGNORED).flip(1).cumsum(1).flip(1) > 0
    real[:, 0] = True
    if real.float().mean() > NEARLY_FULL:
        real[:] = True
    return partial(unpadding.call, real, input_ids=batch["input_ids"], **_options(model, batch.get("position_ids")))


def _targets(batch: Mapping[str, Tensor]) -> Tensor:
    if "shift_labels" not in batch:
        raise ToolkitError("CausalLM scores batches of its own. Give the DataLoader collate_fn=objective.collate.")
    return batch["shift_labels"]


def forward(model: Any, input_ids: Tensor, position_ids: Tensor | None = None, **options: Any) -> Any:
    """The output of a transformers model, or of any module from ids to logits."""
    return model(input_ids, **_options(model, position_ids) | flash_bounds(unwrap(model), position_ids) | options)


def _options(model: Any, position_ids: Tensor | None) -> dict[str, Any]:
    inner = unwrap(model)
    options: dict[str, Any] = {}
    if hasattr(inner, "config") and hasattr(inner, "save_pretrained"):
        options["use_cache"] = False  # a cache, like a mask, stops transformers from seeing document boundaries
        if model.training and balancing_weight(model):
            options["output_router_logits"] = True
    if position_ids is not None and (options or "position_ids" in inspect.signature(type(inner).forward).parameters):
        options["position_ids"] = position_ids
    return options


def balancing_weight(model: Any) -> float:
    """What a mixture of experts multiplies its balancing loss by; 0 for other models."""
    inner = unwrap(model)
    config: Any = getattr(inner, "config", None)
    holders = [config.get_text_config() if hasattr(config, "get_text_config") else config, inner]
    weights = (getattr(holder, name, None) for holder in holders for name in ("router_aux_loss_coef", "aux_loss_coef"))
    return next((weight for weight in weights if weight is not None), 0.0)


def sees_ahead(model: nn.Module) -> bool:
    """Return whether a position's logits depend on later tokens."""
    with trial(model) as (inner, ids), zeros_filled(inner):
        found = depends(inner, ids, lambda: _logits(inner, ids)[FIRST], SECOND)
        if found is not None:
            return found

        def differs(tolerance: float) -> bool:
            own = _logits(inner, ids)[FIRST]
            other = _logits(inner, torch.cat([ids[FIRST], ids[SECOND].flip(0)], dim=1))[FIRST]
            return bool((own - other).norm() > tolerance / 10 * own.norm())

        return precisely(inner, differs)


def _logits(model: Any, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
    output = in_pass(model, partial(forward, model, input_ids, position_ids))
    return getattr(output, "logits", output).float().nan_to_num(0, 0, 0)  # a banned token's logit is infinite


def _routing(output: Any, real: Tensor, chosen: int) -> tuple[Tensor, Tensor]:
    """Return how often each expert was among the `chosen`, and its summed probability. Both are [batch, experts].

    The sums are over all layers, and over the tokens where `real`, [batch, length], is true.
    """
    assignments = []
    probabilities = []
    for logits in output.router_logits:
        layer = logits.view(*real.shape, -1).softmax(-1, dtype=torch.float32)
        is_chosen = torch.zeros_like(layer).scatter(-1, layer.topk(chosen).indices, 1.0)
        assignments.append(is_chosen.where(real[..., None], 0).sum(1))
        probabilities.append(layer.where(real[..., None], 0).sum(1))
    return torch.stack(assignments).sum(0), torch.stack(probabilities).sum(0)


def balancing_loss(assignments: Tensor, probabilities: Tensor, counts: Tensor) -> Tensor:
    """Return the balancing loss (Fedus et al., 2021) of all these rows, times each row's count of targets."""
    decisions = probabilities.detach().sum().clamp(min=1)  # tokens times layers
    return assignments.shape[1] * (assignments.sum(0) / decisions * probabilities.sum(0) / decisions).sum() * counts


def experts_chosen(model: nn.Module) -> int | None:
    """Return how many experts a token is sent to, if `balancing_loss` then gives the model's own on a trial batch."""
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

        def gap(chosen: int) -> float:
            return float((balancing_loss(*_routing(output, real, chosen), ids.new_ones(1)) / own - 1).abs())

        best = min(range(1, min(layers[0].shape[-1], 64) + 1), key=gap)
        return best if gap(best) < tolerance else None

    with trial(model) as (inner, ids):
        return precisely(inner, find)


def frozen_paths(model: nn.Module, like: FastPaths) -> FastPaths:
    """Freeze a teacher or a reference, and try on it the fast paths of the model that trains, which are `like`."""
    model.eval().requires_grad_(False)
    paths = FastPaths(None if like.model is None else model)
    paths.try_fused_loss(forward)
    if like.unpadding is not None:
        paths.try_unpadding(causal=True, prefixes=like.unpadding.shares_prefixes)
    return paths


def run_frozen(model: nn.Module, paths: FastPaths, like: FastPaths, work: Callable[[], T]) -> T:
    """Run `work` on such a frozen model, which skips padding whenever the model that trains does."""
    with torch.no_grad(), paths.in_training() if like.unpadding_now() else nullcontext():
        return in_pass(model, work)
