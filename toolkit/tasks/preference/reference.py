"""The reference model's scores for DPO. They are computed once, so training holds no second model."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from toolkit.base import private
from toolkit.base.console import say
from toolkit.base.fingerprint import fingerprint, weights_sketch
from toolkit.data.cache import cache_root, cached
from toolkit.data.mixture import Mixture
from toolkit.data.picks import stored_lengths
from toolkit.distributed.determinism import fix_threads
from toolkit.distributed.ranks import on_main
from toolkit.distributed.shards import shards_of
from toolkit.loss import Loss
from toolkit.models.fast.paths import FastPaths
from toolkit.models.hub_kernels import choose_kernels
from toolkit.precision import precision_of, upcast_weights
from toolkit.reporting.saved_run import read_object
from toolkit.run.batches import CPU_TOKENS_PER_PASS, Batcher, typical_length
from toolkit.run.identity import data_fingerprint, weights_fingerprint
from toolkit.run.loss_module import LossModule
from toolkit.run.process_settings import deterministic_kernels
from toolkit.run.validation import score_set
from toolkit.settings.recipe import RecipeSettings
from toolkit.tasks.preference.objective import DPO

GPU_TOKENS_WITH_LOGITS = 8192  # fewer than in training, since all their logits are held


@dataclass
class WithReference:
    """Pairs, each with `reference`: the log-probabilities of its chosen and its rejected reply."""

    pairs: Any
    scores: list[list[float]]
    fingerprint: str  # of the pairs and the model; not of the scores, whose rounding depends on the hardware

    @property
    def events(self) -> dict[str, int]:
        return getattr(self.pairs, "events", {})

    @property
    def dropped(self) -> int:
        return getattr(self.pairs, "dropped", 0)

    def __len__(self) -> int:
        return len(self.pairs)

    def lengths(self, indices: Sequence[int]) -> list[int] | None:
        return stored_lengths(self.pairs, indices)

    def __getitem__(self, place: int) -> dict[str, Any]:
        return self.pairs[place] | {"reference": self.scores[place]}


def with_reference(accelerator: Accelerator, model: Any, pairs: Any, settings: RecipeSettings) -> Any:
    """Score `pairs` with `model` as it is now, or find the scores in the cache. Call it on every process."""
    if isinstance(pairs, Mixture):
        parts = {name: with_reference(accelerator, model, part, settings) for name, part in pairs.sources.items()}
        return Mixture(parts, list(pairs.shares.values()))
    earlier = {} if settings.overwrite else read_object(Path(settings.output_dir).expanduser() / "config.json")
    fix_threads(settings, earlier.get("threads"))
    precision = precision_of(accelerator)
    root = cache_root(settings.cache_dir)
    upcast_weights(model, frozen=precision == "fp32")
    data = on_main(accelerator, lambda: data_fingerprint(pairs))
    weights = weights_fingerprint(accelerator, model)
    # Quantised weights may be repacked by a first pass, which a later launch finds in the cache and does not make.
    sketch = weights_sketch(weight for weight in model.parameters() if weight.is_floating_point())
    options = [name for name in ("deterministic", "hub_kernels") if getattr(settings, name)]
    options += [f"{torch.get_num_threads()} threads"] * settings.deterministic
    key = fingerprint(data, weights, model.config.to_dict(), precision, accelerator.device.type, *options)
    folder = on_main(accelerator, lambda: _look_up(root, key))
    if folder is None:
        say(f"Scoring {len(pairs):,} pairs with the reference model")
        scores = _score(accelerator, model, pairs, settings)

        def build(draft: Path) -> None:
            (draft / "scores.json").write_text(json.dumps(scores))

        folder = on_main(accelerator, lambda: cached(root, "reference", key, build))
    saved = on_main(accelerator, lambda: json.loads((folder / "scores.json").read_text()))
    return WithReference(pairs, saved, fingerprint(data, sketch))


def _look_up(root: Path, key: str) -> Path | None:
    def decline(draft: Path) -> None:
        raise LookupError  # the main process cannot build the entry alone

    with suppress(LookupError):
        return cached(root, "reference", key, decline)
    return None


class _LogProbabilities(DPO):
    def _fast_loss(self, model: Any, batch: Mapping[str, torch.Tensor], fast_paths: FastPaths) -> Loss:
        scores = self.log_probabilities(model, batch)
        return Loss(-scores[:, 0], predictions=scores)


def _score(accelerator: Accelerator, model: Any, pairs: Any, settings: RecipeSettings) -> list[list[float]]:
    """In micro-batches that the layout has no say in, since padding changes the rounding."""
    objective = _LogProbabilities()
    budget = CPU_TOKENS_PER_PASS if accelerator.device.type == "cpu" else GPU_TOKENS_WITH_LOGITS
    size = max(1, int(budget / typical_length(pairs, objective)))
    batcher = Batcher(objective, size, accelerator.process_index, accelerator.num_processes)
    placed = not getattr(model, "is_quantized", False) and shards_of(model) is None
    loss_module = LossModule(model, objective, FastPaths())
    module = accelerator.prepare_model(loss_module, device_placement=placed, evaluation_mode=True)
    try:
        choose_kernels(model, wanted=settings.hub_kernels)
        with deterministic_kernels(settings.deterministic):
            return [row.tolist() for row in score_set(accelerator, module, batcher, pairs)[1]]
    finally:
        private.prepared(accelerator, "models").pop()  # or it would keep a separate reference model in memory
