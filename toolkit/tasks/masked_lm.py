"""Masked-token prediction, for encoders."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.base.errors import ToolkitError
from toolkit.data.padding import IGNORED, pad, padded_inputs
from toolkit.loss import Loss
from toolkit.models.fast_paths import FastPaths
from toolkit.tasks.built_in import Formula, LanguageObjective, with_terms


class _Masked(dict[str, Tensor]):
    """An example that `augment` has masked, so that `collate` does not mask it again."""


class MaskedLM(LanguageObjective):
    """BERT's objective on examples with `input_ids`, and optionally an `attention_mask` and `token_type_ids`.

    Each token that is not special becomes a target with the given `probability`. Of the targets, 80% are masked,
    10% replaced by a random token and 10% left alone. An example whose `labels` differ from its ids is taken as
    masked already. `loss` is as for `CausalLM`.
    """

    def __init__(self, tokenizer: Any, probability: float = 0.15, *, loss: Formula | None = None) -> None:
        super().__init__(loss=loss)
        if tokenizer.mask_token_id is None:
            raise ToolkitError("The tokenizer has no mask token. Use an encoder's tokenizer, or --objective causal.")
        if not 0 < probability <= 1:
            raise ToolkitError(f"--mask-probability must be above 0 and at most 1, not {probability}.")
        self.probability = probability
        self.mask_id = tokenizer.mask_token_id
        self.pad_id = tokenizer.pad_token_id or 0
        self.special = torch.tensor(tokenizer.all_special_ids)
        vocabulary = torch.arange(len(tokenizer))
        self.ordinary = vocabulary[~torch.isin(vocabulary, self.special)]

    def augment(self, example: Any, seed: int) -> dict[str, Tensor]:
        row = self._fields(example, "labels", "token_type_ids")
        ids = row["input_ids"]
        if not torch.equal(row.get("labels", ids), ids):
            return _Masked(row)
        generator = torch.Generator().manual_seed(seed)
        draws, treatment = torch.rand(2, len(ids), generator=generator)
        chosen = (draws < self.probability) & ~torch.isin(ids, self.special)
        random = self.ordinary[torch.randint(len(self.ordinary), ids.shape, generator=generator)]
        noised = torch.where(treatment < 0.8, self.mask_id, torch.where(treatment < 0.9, random, ids))
        return _Masked(row, input_ids=torch.where(chosen, noised, ids), labels=torch.where(chosen, ids, IGNORED))

    def augment_for_evaluation(self, example: Any, seed: int) -> dict[str, Tensor]:
        return self.augment(example, seed)

    def collate(self, examples: list[Any]) -> dict[str, Tensor]:
        # A Run has masked the examples already. As a DataLoader's collate_fn, this draws from torch's generator.
        rows = [e if isinstance(e, _Masked) else self.augment(e, int(torch.randint(2**62, ()))) for e in examples]
        batch = padded_inputs([row["input_ids"] for row in rows], self.pad_id)
        types = pad((row.get("token_type_ids", 0 * row["input_ids"]) for row in rows), 0)
        batch["labels"] = pad((row["labels"] for row in rows), IGNORED)
        return batch | ({"token_type_ids": types} if types.any() else {})

    def _forward(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths, **options: Any) -> Any:
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "token_type_ids") if name in batch}
        return fast_paths.call_encoder(model, **inputs, **options)

    def _loss(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths, run_model: Callable[[], Any]) -> Loss:
        scored = fast_paths.score_targets(run_model, batch["labels"], accuracy=True)
        loss = self._token_loss(model, scored, batch["labels"])
        return with_terms(loss, {"accuracy": scored.correct}, scored.counts)

    def check(self, model: nn.Module, data: Any) -> None:
        super().check(model, data)
        fast_paths = self._paths_to_try(model)
        fast_paths.try_unpadding()
        fast_paths.try_fused_loss(lambda model, ids: model(input_ids=ids, attention_mask=torch.ones_like(ids)))
