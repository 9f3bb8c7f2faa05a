"""Distillation on the tokens of given replies (Hinton et al., 2015)."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from os.path import expanduser
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from toolkit.base.errors import ToolkitError
from toolkit.data.padding import IGNORED
from toolkit.loss import Loss
from toolkit.models.fast_paths import FastPaths
from toolkit.models.lm_loss import scatter_to_targets, target_indices
from toolkit.settings.tasks import DistillSettings
from toolkit.tasks.built_in import CROSS_ENTROPY, Formula
from toolkit.tasks.causal_lm import FrozenModel
from toolkit.tasks.chat_template import ChatTemplate
from toolkit.tasks.generation import stop_generation_at, stop_ids_of
from toolkit.tasks.replies import Replies

LOGITS_PER_BLOCK = {"cpu": 2**23, "cuda": 2**27}


def distillation_loss(student: Tensor, teacher: Tensor, targets: Tensor, settings: Any) -> dict[str, Tensor]:
    """Return each target's `loss`, and its two parts. This is the default formula of `Distillation`."""
    log_q = (student[:, : teacher.shape[1]] / settings.temperature).log_softmax(1)
    log_p = (teacher / settings.temperature).log_softmax(1)
    if settings.divergence == "reverse":
        log_p, log_q = log_q, log_p
    divergence = (log_p.exp() * (log_p - log_q)).sum(1)
    label_loss = F.cross_entropy(student, targets, reduction="none")
    mixed = (1 - settings.label_weight) * settings.temperature**2 * divergence + settings.label_weight * label_loss
    return {"loss": mixed, "divergence": divergence, "label_loss": label_loss}


class Distillation(Replies):
    """Trains a student on its divergence from a teacher, and on the true labels.

    `loss(student, teacher, targets)` replaces the formula. It gets both models' logits for a block of targets, as
    [targets, vocabulary], and is called again in the backward pass. The teacher's may be narrower, since models of one
    family pad their vocabulary differently. It returns a dict of [targets] tensors: `loss`, and any others to log.
    """

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Sequence[int],
        settings: DistillSettings,
        teacher: Any,
        *,
        loss: Formula | None = None,
    ) -> None:
        super().__init__(tokenizer, stop_ids, settings.max_new_tokens, settings.metric, settings.answer_pattern)
        self.teacher = teacher  # A `Run` places the modules that its objective holds on the device.
        self._frozen = FrozenModel(teacher)
        self.stop_ids += _teachers_stop_ids(teacher, settings.teacher)
        self._block_loss = loss or partial(distillation_loss, settings=settings)

    def check(self, model: nn.Module, data: Any) -> None:
        super().check(model, data)
        if hasattr(model, "generation_config"):
            stop_generation_at(model, self.stop_ids)  # The student learns to end a reply as its teacher does.
        self._frozen.check(self.fast_paths)

    def _loss(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths, run_model: Callable[[], Any]) -> Loss:
        student = fast_paths.lazy_logits(run_model)
        teacher = self._frozen.logits(batch, self.fast_paths)
        is_training = model.training

        def score_block(student_rows: Tensor, teacher_rows: Tensor, wanted: Tensor) -> dict[str, Tensor]:
            logits = student.project(student_rows)
            values = self._block_loss(logits, teacher.project(teacher_rows)[:, : student.vocabulary], wanted)
            if is_training:
                return values
            cross_entropy = F.cross_entropy(logits, wanted, reduction="none")
            return values | {CROSS_ENTROPY: cross_entropy, "correct": logits.argmax(1) == wanted}

        targets = batch["shift_labels"]
        places, wanted = target_indices(targets, student.vocabulary)
        size = max(1, LOGITS_PER_BLOCK.get(targets.device.type, 2**23) // student.vocabulary)
        columns = (student.rows.index_select(0, places), teacher.rows.index_select(0, places), wanted)
        blocks = [
            checkpoint(score_block, *block, use_reentrant=False, preserve_rng_state=False)
            for block in zip(*(column.split(size) for column in columns), strict=True)
        ]
        sums = {
            name: scatter_to_targets(torch.cat([b[name] for b in blocks]), places, targets).sum(1) for name in blocks[0]
        }
        terms = {name: values for name, values in sums.items() if name not in ("loss", "correct")}
        counts = (targets != IGNORED).sum(1)
        loss = self._with_balancing(Loss(sums["loss"], counts, terms), model, batch, student.output)
        return loss if is_training else self._with_predictions(loss, model, batch, counts, sums["correct"])


def _teachers_stop_ids(teacher: Any, source: str | None) -> list[int]:
    """Return the teacher's EOS ids, and its template's end-of-turn token, which some generation configs leave out."""
    ids = stop_ids_of(teacher)
    if teacher is not None and source:
        with suppress(OSError, ValueError, ToolkitError):  # The teacher may have no tokenizer, or no template.
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(expanduser(source))
            if tokenizer.eos_token_id is not None:
                ids.append(tokenizer.eos_token_id)
            ids.append(tokenizer.convert_tokens_to_ids(ChatTemplate(tokenizer).end_of_turn))
    return ids
