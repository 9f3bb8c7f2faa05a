"""Sampling completions that depend on their seeds, and not on their batch or process."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor

from toolkit.base.console import note_once
from toolkit.base.tensors import to_device
from toolkit.base.wrappers import evaluation_mode
from toolkit.data.examples import Tell
from toolkit.data.order import cut
from toolkit.distributed.ranks import on_all
from toolkit.models.fsdp import gathered
from toolkit.run.batches import explained
from toolkit.run.sizing import generation_size
from toolkit.settings.tasks import SamplingSettings
from toolkit.tasks.chat import ChatEncoder
from toolkit.tasks.generation import complete

T = TypeVar("T")
TOKENS_PER_DRAW = 32  # The noise for this many tokens goes to the device at once.


def leaves_room(encoder: ChatEncoder, prompt: Mapping[str, Any], tell: Tell) -> bool:
    """Return whether a whole completion fits after the prompt. If not, `tell` that the prompt is dropped."""
    most = encoder.settings.max_new_tokens
    fits = len(prompt["input_ids"]) + most <= encoder.max_length
    if not fits:
        tell(f"prompts dropped since --max-new-tokens {most} more would pass --max-length")
    return fits


def sample(
    accelerator: Accelerator,
    model: Any,
    prompts: Sequence[list[int]],
    seeds: Sequence[int],
    stop_ids: list[int],
    settings: SamplingSettings,
    finish: Callable[[int, list[int], list[float]], T],
    vocabulary: int | None = None,
) -> list[T]:
    """Sample a completion of each prompt, from the first `vocabulary` tokens. Call it on every process.

    The processes take turns at batches that do not depend on their number, unless memory limits them. The process that
    samples a completion calls `finish(place of the prompt, ids, log-probabilities)`, and every process gets all the
    results in order.
    """
    lengths = list(map(len, prompts))
    wanted = min(settings.generation_batch_size, len(prompts))
    tokens = max(lengths, default=0) + settings.max_new_tokens
    size = generation_size(accelerator, model, settings, wanted, tokens, training=True)
    if size < wanted:
        note_once("memory limits how many completions are sampled at once. Lower --max-new-tokens, or use LoRA.")
    batches = cut(lengths, max(1, size))

    def own_share() -> dict[int, T]:
        found = {}
        for places in batches[accelerator.process_index :: accelerator.num_processes]:
            sampler = _Sampler([seeds[at] for at in places], settings.temperature, vocabulary)
            batch = [prompts[at] for at in places]
            with explained("while sampling", "Lower --generation-batch-size or --max-new-tokens."):
                completions = complete(model, batch, stop_ids, settings.max_new_tokens, logits_processor=[sampler])
            log_probabilities = torch.cat(sampler.log_probabilities, 1).tolist()
            for at, ids, logs in zip(places, completions, log_probabilities, strict=True):
                found[at] = finish(at, ids, logs[: len(ids)])
        return found

    with gathered(model), evaluation_mode(model), torch.no_grad(), accelerator.autocast():
        found = {at: result for share in on_all(accelerator, own_share) for at, result in share.items()}
    return [found[at] for at in range(len(prompts))]


class _Sampler:
    """A logits processor that draws each row's token, and masks all others so that greedy search takes it.

    The token with the highest logit plus Gumbel noise is a true sample, and rounding changes it only in a near tie.
    A place in the cumulative distribution would move with every token before it. To need little noise, all drawn on
    the host, a block of the vocabulary is sampled first, and then a token in it.
    """

    def __init__(self, seeds: list[int], temperature: float, vocabulary: int | None) -> None:
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self.temperature = temperature
        self.vocabulary = vocabulary
        self.log_probabilities: list[Tensor] = []
        self._noise: list[Tensor] = []

    def __call__(self, _ids: Tensor, scores: Tensor) -> Tensor:
        logits = scores[:, : self.vocabulary] / self.temperature
        side = math.isqrt(logits.shape[1] - 1) + 1
        logits = F.pad(logits, (0, side**2 - logits.shape[1]), value=-math.inf)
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
