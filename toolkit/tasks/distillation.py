"""Distillation on given replies (Hinton et al., 2015), or on the student's own samples (Agarwal et al., 2024)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from os.path import expanduser
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import derive_seed
from toolkit.data.columns import Columns, Row, match
from toolkit.data.examples import UNCUT, Encoded, Tell, decode
from toolkit.data.order import evenly_spaced
from toolkit.data.padding import IGNORED
from toolkit.loss import Loss
from toolkit.models.fast_paths import FastPaths
from toolkit.models.lm_loss import scatter_to_targets, target_indices
from toolkit.models.loading import vocabulary_size
from toolkit.run.prepare import deterministic_kernels
from toolkit.settings.tasks import DistillSettings
from toolkit.tasks.built_in import CROSS_ENTROPY, Formula
from toolkit.tasks.causal_lm import FrozenModel
from toolkit.tasks.chat import CONVERSATION_NAMES, is_trained, messages_of, prompt_part
from toolkit.tasks.chat_template import ChatTemplate
from toolkit.tasks.generation import stop_generation_at, stop_ids_of
from toolkit.tasks.replies import COMPLETION_NAMES, Replies, ReplyEncoder
from toolkit.tasks.sampling import leaves_room, sample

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
        self.settings = settings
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


class OnPolicyEncoder(ReplyEncoder):
    """Makes examples with a prompt's `input_ids` and, if the record has a reply to that prompt, its `reply_ids`.

    A conversation's prompt is all that comes before its last reply. Plain text has a prompt on each line.
    """

    plain = "lines"

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        parts = dict(self.detect_input(columns))
        given = self.settings.completion_column
        reply = columns.find("--completion-column", given, *COMPLETION_NAMES, taken=parts.values())
        return parts | {"completion": reply}

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        if self._ends_with_reply(row):
            row = replace(row, columns={**row.columns, "messages": row.columns["prompt"]})
        has_reply = "messages" in row.columns or row.get("completion") is not None
        rows = self._tokenize(row, tell)[1] if has_reply else []
        if rows and IGNORED in rows[-1]["labels"]:
            ids, labels = rows[-1]["input_ids"], rows[-1]["labels"]
            start = len(labels) - labels[::-1].index(IGNORED)
            example: dict[str, Any] | None = {"input_ids": ids[:start], "reply_ids": ids[start:]}
        else:
            example = self.encode_input(row, tell)
        if example is not None and leaves_room(self, example, tell):
            yield Encoded(example, example["input_ids"])

    def _ends_with_reply(self, row: Row) -> bool:
        """Return whether the prompt's column holds whole conversations, and this one ends with a reply."""
        column = row.columns[prompt_part(row)]
        is_whole = self.settings.messages_column or match(column, " ".join(CONVERSATION_NAMES).split())
        if not is_whole or "completion" in row.columns or self.settings.last_reply == "continue":
            return False
        return any(map(is_trained, messages_of(row, "prompt")[-1:]))

    def show(self, example: Mapping[str, Any]) -> str:
        return f"{decode(self.tokenizer, example['input_ids'])}⟦sampled⟧"


class OnPolicyDistillation(Distillation):
    """`Distillation` on what `rollouts` samples for the prompts of `OnPolicyEncoder`.

    Evaluation scores fixed replies, so that two evaluations differ only by the model. A prompt's reply is its
    `reply_ids`, or else what `write_replies` had the teacher say.
    """

    needs_cut = True
    _written: Mapping[tuple[int, ...], list[int]] = {}

    def rollouts(self, accelerator: Accelerator, model: Any, prompts: Sequence[Any], seed: int) -> list[Any]:
        """Return a row for `run.cut` with the student's reply to each prompt. Call it on every process."""
        ids = [prompt["input_ids"] for prompt in prompts]
        replies = self._sample(accelerator, model, ids, [derive_seed(seed, "sample", at) for at in range(len(ids))])
        return list(map(self._row, ids, replies))

    def write_replies(self, accelerator: Accelerator, sets: Mapping[str, Any]) -> None:
        """Have the teacher answer each prompt of the evaluation `sets` that has no reply. Call it on every process."""
        prompts = [example["input_ids"] for data in sets.values() for example in data if "reply_ids" not in example]
        if prompts:
            say(f"Sampling the teacher's replies to {len(prompts):,} prompts, to evaluate on")
            seeds = [derive_seed("evaluation", *ids) for ids in prompts]
            self.teacher.requires_grad_(False)  # Or the batches would leave room for its gradients and an optimizer.
            with deterministic_kernels(self.settings.deterministic):
                replies = self._sample(accelerator, self.teacher, prompts, seeds)
            self._written = {**self._written, **dict(zip(map(tuple, prompts), replies, strict=True))}

    def _sample(self, accelerator: Accelerator, model: Any, prompts: list[Any], seeds: list[int]) -> list[list[int]]:
        stop_ids = stop_ids_of(model, self.stop_ids)
        shared = vocabulary_size(self.tokenizer)  # Each model may have further rows, which the other cannot read.
        return sample(accelerator, model, prompts, seeds, stop_ids, self.settings, lambda _, ids, __: ids, shared)

    def _row(self, prompt: list[int], reply: list[int]) -> dict[str, list[int]]:
        ids = (prompt + reply)[: self.settings.max_length]
        labels = [IGNORED] * len(prompt) + ids[len(prompt) :]
        return {"input_ids": ids, "labels": labels, UNCUT: reply[len(ids) - len(prompt) :]}

    def length(self, example: Any) -> int:
        return len(example["input_ids"]) + (0 if "labels" in example else self.max_new_tokens)

    def augment(self, example: Any, seed: int) -> Any:
        """Give a bare prompt a stand-in reply, so that a run can measure the memory of a real one."""
        ids = example["input_ids"]
        return example if "labels" in example else self._row(ids, [*islice(cycle(ids), self.max_new_tokens)])

    def augment_for_evaluation(self, example: Any, seed: int) -> Any:
        if "labels" in example:
            return example
        reply = example.get("reply_ids") or self._written.get(tuple(example["input_ids"]))
        if reply is None:
            raise ToolkitError("A prompt has no reply to evaluate on. Call the objective's write_replies first.")
        return self._row(example["input_ids"], reply)

    def check(self, model: nn.Module, data: Any) -> None:
        prompts = [data[place] for place in evenly_spaced(len(data), 8)]
        rows = [self.augment_for_evaluation(own, 0) if "reply_ids" in own else self.augment(own, 0) for own in prompts]
        super().check(model, rows)

    def _last_reply(self, example: Any) -> tuple[list[int], str]:
        return super()._last_reply(self.augment_for_evaluation(example, 0))
