"""Distillation on the tokens of given replies (Hinton et al., 2015)."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from os.path import expanduser
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from toolkit.base.errors import ToolkitError
from toolkit.data.padding import IGNORED
from toolkit.loss import Loss, Scores
from toolkit.models.fast_paths import FastPaths
from toolkit.models.lm_loss import LazyLogits, Scored, at_places, target_places
from toolkit.settings.tasks import DistillSettings
from toolkit.tasks.causal_lm import forward_pass, frozen_paths, run_frozen
from toolkit.tasks.chat.generation import stop_generation_at, stop_ids_of
from toolkit.tasks.chat.template import ChatTemplate
from toolkit.tasks.replies import Replies
from toolkit.tasks.scorer import perplexity

LOGITS_PER_BLOCK = {"cpu": 2**23, "cuda": 2**27}


class Distillation(Replies):
    """For each target: `(1 - label_weight) * temperature**2 * KL + label_weight * cross-entropy`.

    The KL divergence is between the two models' distributions at the temperature; it is logged as `divergence`, and
    the cross-entropy as `label_loss`. Logits are made a block of targets at a time, and again in the backward pass.
    """

    def __init__(self, tokenizer: Any, stop_ids: Sequence[int], settings: DistillSettings, teacher: Any) -> None:
        super().__init__(tokenizer, stop_ids, settings.max_new_tokens, settings.metric, settings.answer_pattern)
        self.teacher = teacher
        self.is_reverse = settings.divergence == "reverse"
        self.temperature = settings.temperature
        self.label_weight = settings.label_weight
        self._teacher_paths = FastPaths()
        self.stop_ids += _teachers_stop_ids(teacher, settings.teacher)

    def check(self, model: nn.Module, data: Any) -> None:
        super().check(model, data)
        if hasattr(model, "generation_config"):
            stop_generation_at(model, self.stop_ids)  # the student learns to end a reply as its teacher does
        self._teacher_paths = frozen_paths(self.teacher, self.fast_paths)

    def loss_from_output(self, model: Any, batch: Mapping[str, Tensor], output: Any) -> Loss:
        return self._distilled(model, batch, LazyLogits.of(output))

    def _fast_loss(self, model: Any, batch: Mapping[str, Tensor], fast_paths: FastPaths) -> Loss:
        return self._distilled(model, batch, fast_paths.lazy_logits(forward_pass(model, batch, fast_paths)))

    def _distilled(self, model: Any, batch: Mapping[str, Tensor], student: LazyLogits) -> Loss:
        paths = self._teacher_paths
        teacher = run_frozen(
            self.teacher, paths, self.fast_paths, lambda: paths.lazy_logits(forward_pass(self.teacher, batch, paths))
        )
        targets = batch["shift_labels"]
        places, wanted = target_places(targets, student.vocabulary)
        size = max(1, LOGITS_PER_BLOCK.get(targets.device.type, 2**23) // student.vocabulary)
        columns = (student.rows.index_select(0, places), teacher.rows.index_select(0, places), wanted)
        blocks = [
            checkpoint(self._block, student, teacher, *block, use_reentrant=False, preserve_rng_state=False)
            for block in zip(*(column.split(size) for column in columns), strict=True)
        ]
        divergence, labels, right = (at_places(values, places, targets) for values in torch.cat(blocks, 1))
        mixed = (1 - self.label_weight) * self.temperature**2 * divergence + self.label_weight * labels
        correct = right.sum(1) if self._wants_accuracy(model) else None
        scored = Scored(student.output, mixed.sum(1), (targets != IGNORED).sum(1), correct, mixed)
        loss = self._loss(model, batch, scored)
        return loss._replace(terms={**(loss.terms or {}), "divergence": divergence.sum(1), "label_loss": labels.sum(1)})

    def _block(self, student: LazyLogits, teacher: LazyLogits, own: Tensor, taught: Tensor, wanted: Tensor) -> Tensor:
        """[3, targets]: the divergence, the cross-entropy, and whether the likeliest token is right."""
        logits = student.project(own)
        shared = min(student.vocabulary, teacher.vocabulary)  # models of one family pad their vocabulary differently
        log_q = (logits[:, :shared] / self.temperature).log_softmax(1)
        log_p = (teacher.project(taught)[:, :shared] / self.temperature).log_softmax(1)
        log_p, log_q = (log_q, log_p) if self.is_reverse else (log_p, log_q)
        divergence = (log_p.exp() * (log_p - log_q)).sum(1)
        return torch.stack([divergence, F.cross_entropy(logits, wanted, reduction="none"), logits.argmax(1) == wanted])

    def metrics(self, scores: Scores) -> dict[str, float]:
        return super().metrics(scores) | {"perplexity": perplexity(scores.terms["label_loss"])}


def _teachers_stop_ids(teacher: Any, source: str | None) -> list[int]:
    """Return the teacher's EOS ids, and its template's end-of-turn token, which some generation configs leave out."""
    ids = stop_ids_of(teacher)
    if teacher is not None and source:
        with suppress(OSError, ValueError, ToolkitError):  # it may have no tokenizer, or no template
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(expanduser(source))
            ids += [tokenizer.eos_token_id] * (tokenizer.eos_token_id is not None)
            ids.append(tokenizer.convert_tokens_to_ids(ChatTemplate(tokenizer).end_of_turn))
    return ids
