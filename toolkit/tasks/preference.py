"""Prompts with a chosen and a rejected reply, and direct preference optimisation (Rafailov et al., 2023) on them.

The reference model's scores are computed once, so training holds no second model.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

from toolkit.base import private
from toolkit.base.console import say
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint, weights_sketch
from toolkit.base.wrappers import shards_of
from toolkit.checkpoint.saved_settings import read_object
from toolkit.data.cache import cache_root, cached_value
from toolkit.data.columns import Columns, Row
from toolkit.data.examples import Encoded, Tell
from toolkit.data.mixture import Mixture, stored_lengths
from toolkit.data.order import evenly_spaced
from toolkit.distributed.ranks import on_main
from toolkit.loss import Loss, Scores
from toolkit.models.fast_paths import FastPaths
from toolkit.models.placement import choose_kernels, fix_threads
from toolkit.precision import precision_of, upcast_weights
from toolkit.run.batches import Batcher, typical_length
from toolkit.run.evaluate import score_set
from toolkit.run.objective import LossModule, Objective
from toolkit.run.prepare import deterministic_kernels
from toolkit.run.resume import data_fingerprint, weights_fingerprint
from toolkit.run.sizing import CPU_TOKENS_PER_PASS
from toolkit.settings.recipe import RecipeSettings
from toolkit.settings.tasks import PairSettings
from toolkit.tasks.built_in import Formula, with_terms
from toolkit.tasks.causal_lm import CausalLM
from toolkit.tasks.chat import (
    CONVERSATION_NAMES,
    PROMPT_NAMES,
    ChatEncoder,
    Tokens,
    is_conversation,
    prompt_of,
    prompt_part,
)
from toolkit.tasks.chat_template import Message, turns
from toolkit.tasks.labels import as_number
from toolkit.tasks.scorer import Scorer

SIDES = ("chosen", "rejected")
CHOSEN_NAMES = "chosen", "chosen_response preferred_output"
REJECTED_NAMES = "rejected", "rejected_response non_preferred_output"
TIE = 1e-3  # A margin of fewer nats may be only rounding, whose sign depends on the layout.
GPU_TOKENS_WITH_LOGITS = 8192  # This is fewer than in training, since all their logits are held.


class PreferenceEncoder(ChatEncoder):
    """Makes examples whose `chosen` and `rejected` each have `input_ids`, and `labels` that keep only the reply.

    If there is no prompt column, or the two sides repeat it, the prompt is their common prefix.
    """

    settings: PairSettings
    _too_long = "leaves nothing that tells the replies apart"

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        settings = self.settings
        chosen = columns.require("--chosen-column", settings.chosen_column, *CHOSEN_NAMES)
        rejected = columns.require("--rejected-column", settings.rejected_column, *REJECTED_NAMES)
        given = settings.prompt_column or settings.messages_column
        prompt = columns.find("--prompt-column", given, *PROMPT_NAMES, *CONVERSATION_NAMES, taken=[chosen, rejected])
        values = columns.first.values
        others = columns.others([chosen, rejected, *self.prompt_columns(columns, None).values()])
        texts = [name for name in others if isinstance(values[name], str) and as_number(values[name].strip()) is None]
        if prompt is None and texts and not is_conversation(values[chosen]):
            prompt = columns.require("--prompt-column", None, beside=[name for name in values if name not in texts])
        return self.prompt_columns(columns, prompt, chosen, rejected) | {"chosen": chosen, "rejected": rejected}

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        for part in row.columns.keys() & {"prompt", "instruction", *SIDES}:
            row.require(part)
        one, other = (self.reply(row, side) for side in SIDES)
        if one == other or not one or not other:
            tell("pairs dropped because a reply is empty, or both are the same")
            return
        prompt, wholes = self._tokenize(row, [one, other], tell)
        chosen, rejected = (self.truncated(whole) for whole in wholes)
        if chosen is None or rejected is None or chosen == rejected:
            tell(f"pairs dropped because --max-length {self.max_length} {self._too_long}")
            return
        if any(len(whole["input_ids"]) > self.max_length for whole in wholes):
            tell(self.cut_event)
        texts = {"prompt": prompt, "chosen": one[-1]["content"], "rejected": other[-1]["content"]}
        yield Encoded({"chosen": chosen, "rejected": rejected, "texts": texts}, prompt)

    def _tokenize(self, row: Row, replies: list[list[Message]], tell: Tell) -> tuple[Any, list[Tokens]]:
        """Return the pair's prompt, and both sides before they are cut."""
        if all(reply[0]["role"] != "assistant" for reply in replies):
            return self._tokenize_chats(row, [prompt_of(row, side) for side in SIDES], tell)
        prompt = self.prompt(row)
        if not isinstance(prompt, str):
            return self._tokenize_chats(row, [prompt + reply for reply in replies], tell)
        if prompt_part(row) not in row.columns:
            prompt = re.sub(r"\s*\S*\Z", "", commonprefix([*map(row.text, SIDES)]), count=1)  # Keep whole words.
            replies = [turns(assistant=row.text(side)[len(prompt) :]) for side in SIDES]
        return prompt, [self.tokenize_text(row, prompt, reply) for reply in replies]

    def _tokenize_chats(self, row: Row, conversations: list[list[Message]], tell: Tell) -> tuple[Any, list[Tokens]]:
        shared = next((n for n, (a, b) in enumerate(zip(*conversations, strict=False)) if a != b), None)
        if shared is None or any(messages[shared]["role"] != "assistant" for messages in conversations):
            raise row.error("chosen and rejected must share their prompt, and differ first in a reply. Fix them.")
        sides = [self.tokenize_chat(row, messages[:shared], messages[shared:], tell) for messages in conversations]
        if not all(sides):
            raise row.error("every reply of one side is marked not to be trained on. Fix or remove the pair.")
        if max(map(len, sides)) > 1:
            raise row.error("this chat template rewrites earlier turns, so a pair can differ in one reply only.")
        return [message["content"] for message in conversations[0][:shared]], [side[0] for side in sides]

    def length(self, example: Mapping[str, Any]) -> int:
        return _length(example)

    def show(self, example: Mapping[str, Any]) -> str:
        return "\n".join(f"{side}:\n{ChatEncoder.show(self, example[side])}" for side in SIDES)


def _length(example: Mapping[str, Any]) -> int:
    if "input_ids" in example:  # With --predict, an example is no pair.
        return len(example["input_ids"])
    return sum(len(example[side]["input_ids"]) for side in SIDES)


class Ranking(Objective):
    """Reports how a model's rewards rank pairs. In a batch, each pair's chosen row is followed by its rejected row.

    The `scorer`'s metrics get 1 for each pair that is ranked right, else 0, against all 1s.
    """

    scorer: Scorer
    _tie = TIE

    def length(self, example: Any) -> int:
        return _length(example)

    def _with_rewards(self, loss: Loss | Tensor, rewards: Tensor) -> Loss:
        """Add what is reported of the `rewards`, which are [pairs, 2]."""
        margin = rewards[:, 0] - rewards[:, 1]
        terms = {"reward_accuracy": margin > self._tie, "reward_margin": margin}
        terms |= {"chosen_reward": rewards[:, 0], "rejected_reward": rewards[:, 1]}
        return with_terms(loss, terms)._replace(predictions=rewards)

    def metrics(self, scores: Scores) -> dict[str, float]:
        right = [int(chosen - rejected > self._tie) for chosen, rejected in scores.predictions]
        return self.scorer(right, [1] * len(right))

    def describe(self, example: Any, prediction: Tensor) -> dict[str, Any]:
        chosen, rejected = prediction.tolist()
        return example.get("texts", {}) | {"chosen_reward": chosen, "rejected_reward": rejected}


def dpo_loss(policy: Tensor, reference: Tensor, lengths: Tensor, beta: float) -> Loss:
    """Return minus the log-sigmoid of each pair's margin. This is the default formula of `DPO`."""
    rewards = beta * (policy - reference)
    return Loss(-F.logsigmoid(rewards[:, 0] - rewards[:, 1]))


class DPO(Ranking, CausalLM):
    """Trains on the margin between the rewards of a chosen and a rejected reply.

    A reward is `beta` times how much more likely the model finds the reply than its reference does, in nats. An example
    has `chosen` and `rejected` rows as `CausalLM` takes them, and the `reference` that `with_reference` adds.
    `metrics` are further `evaluate` modules, which get 1 for each pair that is ranked right, else 0, against all 1s.

    `loss(policy, reference, lengths)` replaces the formula. It gets the replies' log-probabilities under both models,
    and their numbers of tokens. Each is [pairs, 2], with the chosen reply first. A `reference_free` loss gets None as
    its reference, and a reward is then `beta` times the mean log-probability of the reply's tokens.
    """

    def __init__(
        self,
        beta: float = 0.1,
        metrics: Sequence[str] = (),
        *,
        loss: Formula | None = None,
        reference_free: bool = False,
    ) -> None:
        if reference_free and loss is None:
            raise ToolkitError("DPO's own loss needs a reference. With reference_free, pass a loss that needs none.")
        self.beta = beta
        self.reference_free = reference_free
        self.scorer = Scorer(None, metrics)
        self._pair_loss = loss
        self._tie = beta * TIE

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        batch = super().collate([example[side] for example in examples for side in SIDES])
        if "reference" in examples[0]:
            batch["reference"] = torch.tensor([example["reference"] for example in examples])
        return batch

    def _loss(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths, run_model: Callable[[], Any]) -> Loss:
        scored = fast_paths.score_targets(run_model, batch["shift_labels"])
        policy = -scored.sums.view(-1, 2)
        lengths = scored.counts.view(-1, 2)
        reference = None if self.reference_free else batch["reference"]
        formula: Formula = self._pair_loss or partial(dpo_loss, beta=self.beta)
        rewards = self.beta * (policy / lengths if reference is None else policy - reference)
        return self._with_rewards(formula(policy, reference, lengths), rewards)

    def check(self, model: nn.Module, data: Any) -> None:
        if not self.reference_free and "reference" not in data[0]:
            raise ToolkitError("The pairs have no reference scores. Add them with toolkit.with_reference.")
        super().check(model, [data[place][side] for side in SIDES for place in evenly_spaced(len(data), 4)])
        self.scorer.rehearse([1, 1])


@dataclass
class WithReference:
    """A data set of pairs that adds `reference`: the log-probabilities of the chosen and the rejected reply."""

    pairs: Any
    scores: list[list[float]]
    fingerprint: str  # It covers the pairs and the model, but not the scores, whose rounding depends on the hardware.

    def __getattr__(self, name: str) -> Any:
        if name not in ("events", "dropped"):  # These count the records that were left out.
            raise AttributeError(name)
        return getattr(self.pairs, name)

    def __len__(self) -> int:
        return len(self.pairs)

    def lengths(self, indices: Sequence[int]) -> list[int] | None:
        return stored_lengths(self.pairs, indices)

    def __getitem__(self, place: int) -> dict[str, Any]:
        return self.pairs[place] | {"reference": self.scores[place]}


def with_reference(accelerator: Accelerator, model: Any, pairs: Any, settings: RecipeSettings) -> Any:
    """Score `pairs` with `model` as it is now, or find the scores in the cache. Call it on every process."""
    if settings.eval_only and not getattr(settings, "reference_model", True):
        raise ToolkitError("Rewards compare a model with its reference. Give --eval-only a --reference-model.")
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
    options += [f"{torch.get_num_threads()} threads, {settings.micro_batch_size} pairs"] * settings.deterministic
    key = fingerprint(data, weights, model.config.to_dict(), precision, accelerator.device.type, *options)
    fresh: dict[str, Any] = {}

    def read() -> Any:
        with suppress(KeyError):  # The main process cannot fill the cache alone.
            return cached_value(root, "reference-scores", key, lambda: fresh["scores"])

    if on_main(accelerator, read) is None:
        say(f"Scoring {len(pairs):,} pairs with the reference model")
        fresh["scores"] = _score(accelerator, model, WithReference(pairs, [[0.0, 0.0]] * len(pairs), data), settings)
    return WithReference(pairs, on_main(accelerator, read), fingerprint(data, sketch))


def _score(accelerator: Accelerator, model: Any, pairs: Any, settings: RecipeSettings) -> list[list[float]]:
    """Score in micro-batches that do not depend on the process count, since padding changes the rounding."""
    objective = DPO(beta=1.0)  # Against a reference of 0, its rewards are the log-probabilities.
    budget = CPU_TOKENS_PER_PASS if accelerator.device.type == "cpu" else GPU_TOKENS_WITH_LOGITS
    size = max(1, int(budget / typical_length(pairs, objective)))
    size = min(size, settings.micro_batch_size or size)
    batcher = Batcher(objective, size, accelerator.process_index, accelerator.num_processes)
    placed = not getattr(model, "is_quantized", False) and shards_of(model) is None
    loss_module = LossModule(model, objective, FastPaths())
    module = accelerator.prepare_model(loss_module, device_placement=placed, evaluation_mode=True)
    try:
        choose_kernels(model, wanted=settings.hub_kernels)
        with deterministic_kernels(settings.deterministic):
            return [row.tolist() for row in score_set(accelerator, module, batcher, pairs)[1]]
    finally:
        private.prepared(accelerator, "models").pop()  # The accelerator would keep the reference model in memory.
