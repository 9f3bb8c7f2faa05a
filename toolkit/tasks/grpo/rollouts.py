"""Completions, their rewards and their advantages: the same on any number of processes."""

import json
import math
from collections.abc import Sequence
from itertools import product
from statistics import fmean, stdev
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor

from toolkit.base.console import note_once
from toolkit.base.modes import evaluation_mode
from toolkit.base.seeds import derive_seed, seeded
from toolkit.base.transfers import to_device
from toolkit.data.order import cut
from toolkit.distributed.gathering import gathered
from toolkit.distributed.ranks import on_all
from toolkit.run.memory import explained
from toolkit.tasks.chat.generation import complete, decode_reply, stop_ids_of
from toolkit.tasks.grpo.objective import GRPO

LEAST_SPREAD = 1e-4  # added to a group's standard deviation
ROUNDING = 1e-12  # a smaller deviation comes from adding floats, as in 0.1 + 0.2 against 0.3
TOKENS_PER_DRAW = 32  # the noise for this many tokens goes to the device at once


class Rollouts:
    """`examples` are the latest completions, as `GRPO` trains on them. In a `Run`'s `state`, they outlast a kill."""

    def __init__(self, accelerator: Accelerator, model: Any, objective: GRPO) -> None:
        self.accelerator = accelerator
        self.model = model
        self.objective = objective
        self.examples: list[dict[str, Any]] = []

    def sample(self, prompts: Sequence[Any], seed: int) -> None:
        """A group for each prompt. All processes call it alike, take fixed batches in turn, and end up with all."""
        accelerator = self.accelerator
        settings = self.objective.settings
        size = settings.group_size
        rows = [prompt for prompt in prompts for _ in range(size)]
        seeds = [derive_seed(seed, "sample", *place) for place in product(range(len(prompts)), range(size))]
        batches = cut([len(row["input_ids"]) for row in rows], settings.generation_batch_size)
        if len(batches) < accelerator.num_processes and len(prompts) == settings.batch_size:
            note_once(f"only {len(batches)} of the processes sample. Lower --generation-batch-size to use them all.")

        def own_share() -> dict[int, dict[str, Any]]:
            found: dict[int, dict[str, Any]] = {}
            for places in batches[accelerator.process_index :: accelerator.num_processes]:
                completed = self._complete([rows[at] for at in places], [seeds[at] for at in places])
                found |= zip(places, completed, strict=True)
            return found

        with gathered(self.model), evaluation_mode(self.model), torch.no_grad(), accelerator.autocast():
            found = {at: example for share in on_all(accelerator, own_share) for at, example in share.items()}
        is_untrained = all("beta" in example for example in self.examples)
        self.examples = [found[at] for at in range(len(rows))]
        for first in range(0, len(rows), size):
            _add_advantages(self.examples[first : first + size])
        if is_untrained and not any(example["advantage"] for example in self.examples):
            # Until a reward has differed, the KL term is left out too, so that the gradient is exactly zero.
            self.examples = [example | {"beta": 0.0} for example in self.examples]

    def _complete(self, prompts: list[Any], seeds: list[int]) -> list[dict[str, Any]]:
        objective = self.objective
        settings = objective.settings
        ids = [prompt["input_ids"] for prompt in prompts]
        stop_ids = stop_ids_of(self.model, objective.stop_ids)
        sampler = _Sampler(seeds, settings.temperature)
        with explained("while sampling", "Lower --generation-batch-size or --max-new-tokens."):
            completions = complete(self.model, ids, stop_ids, settings.max_new_tokens, logits_processor=[sampler])
        log_probabilities = torch.cat(sampler.log_probabilities, 1).tolist()
        examples = []
        for prompt, seed, completion, logs in zip(prompts, seeds, completions, log_probabilities, strict=True):
            with seeded(seed):  # for a reward that draws at random
                rewards = objective.rewards(prompt, decode_reply(objective.tokenizer, completion, stop_ids))
            example = {"prompt_ids": prompt["input_ids"], "completion_ids": completion, "rewards": rewards}
            examples.append(
                example | ({"sampled": logs[: len(completion)]} if settings.updates_per_rollout > 1 else {})
            )
        return examples

    def state_dict(self) -> dict[str, Any]:
        return {"examples": json.dumps(self.examples)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.examples = json.loads(state["examples"])


def _add_advantages(group: list[dict[str, Any]]) -> None:
    totals = [sum(example["rewards"].values()) for example in group]
    mean = fmean(totals)
    spread = stdev(totals)
    for example, total in zip(group, totals, strict=True):
        example["advantage"] = (total - mean) / (spread + LEAST_SPREAD) if spread > ROUNDING else 0.0


class _Sampler:
    """Draws each row's token, and leaves greedy search no other.

    The token with the highest logit plus Gumbel noise is a true sample, and rounding changes it only in a near tie.
    A place in the cumulative distribution would move with every token before it. To need little noise, all drawn on
    the host, a block of the vocabulary is sampled first, and then a token in it.
    """

    def __init__(self, seeds: list[int], temperature: float) -> None:
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self.temperature = temperature
        self.log_probabilities: list[Tensor] = []
        self._noise: list[Tensor] = []

    def __call__(self, _ids: Tensor, scores: Tensor) -> Tensor:
        side = math.isqrt(scores.shape[1] - 1) + 1
        logits = F.pad(scores / self.temperature, (0, side**2 - scores.shape[1]), value=-math.inf)
        blocks = logits.unflatten(1, (side, side))
        totals = blocks.logsumexp(2)
        noise = self._next_noise(side, scores.device)
        block = (totals + noise[:, :side]).argmax(1, keepdim=True)
        within = blocks.take_along_dim(block[..., None], 1)[:, 0]
        token = block * side + (within + noise[:, side:]).argmax(1, keepdim=True)
        self.log_probabilities.append(logits.gather(1, token) - totals.logsumexp(1, keepdim=True))
        return torch.full_like(scores, -math.inf).scatter_(1, token, 0.0)

    def _next_noise(self, side: int, device: torch.device) -> Tensor:
        if not self._noise:
            shape = (TOKENS_PER_DRAW, 2 * side)
            uniform = torch.stack([torch.rand(shape, generator=own, dtype=torch.float64) for own in self.generators], 1)
            self._noise = list(to_device(-(-uniform.log()).log().float(), device))
        return self._noise.pop()
