"""Group relative policy optimisation (Shao et al., 2024), with every token of the batch weighed alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import derive_seed, seeded
from toolkit.data.order import spread
from toolkit.data.padding import IGNORED
from toolkit.distributed.gathering import gathered
from toolkit.loss import Loss, Scores
from toolkit.models.cross_entropy import Scored, score_logits
from toolkit.models.fast.paths import FastPaths
from toolkit.tasks.answers import show_answers
from toolkit.tasks.causal_lm.frozen import frozen_paths, run_frozen
from toolkit.tasks.causal_lm.objective import score_next_tokens
from toolkit.tasks.chat.generation import count_truncated
from toolkit.tasks.grpo.rewards import Rewards
from toolkit.tasks.grpo.settings import GRPOSettings
from toolkit.tasks.replies.objective import Replies

ROUNDING = 1e-5  # nats. A smaller gap is rounding, which Adam would magnify into a whole step


class GRPO(Replies):
    """It trains on the examples of `Rollouts`. For each token, with r its probability over that at sampling, the loss
    is `-min(r * advantage, clip(r) * advantage) + beta * r * KL`, where KL is Schulman's estimate.

    Evaluation takes the prompts of `PromptEncoder` and completes them greedily. Its loss is minus the reward.
    `reference` is for `beta`; without one, it is the model with its adapter off. `rewards` replace the settings'.
    """

    no_gradient_hint = (
        "No group's rewards differed, so no completion was better than another. Look at the completions and their "
        "rewards with --eval-only. Then fix --reward or --answer-pattern, or raise --max-new-tokens or --group-size."
    )

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Sequence[int],
        settings: GRPOSettings,
        reference: Any = None,
        rewards: Sequence[str | Callable[..., float]] = (),
    ) -> None:
        super().__init__(tokenizer, stop_ids, settings.max_new_tokens)
        self.scorer.answer_pattern = settings.answer_pattern or None
        self.settings = settings
        self.rows_per_example = settings.group_size
        self.rewards = Rewards([] if settings.predict else rewards or settings.rewards, settings)
        self.reference = reference
        self._reference_paths = FastPaths()
        self._failure = (
            ""  # a reward's first error in evaluation. `metrics` raises it, where every process learns of it
        )

    def check(self, model: nn.Module, data: Any) -> None:
        has_reference = self.reference is not None or hasattr(model, "disable_adapter")
        if self.settings.beta and not has_reference and not self.settings.eval_only:
            raise ToolkitError("--beta needs a reference model, or an adapter to switch off.")
        self._failure = ""
        prompts = [data[place] for place in spread(len(data), 4)]
        for prompt in prompts:
            self.rewards.check(prompt)
        super().check(model, [self._row(self._stand_in(prompt, length)) for prompt in prompts for length in (4, 8)])
        if self.scorer.answer_pattern and "answer" in data[0]:
            show_answers([data[place]["answer"] for place in spread(len(data), 64)], self.scorer.answer_pattern)
        if self.reference is not None:
            self._reference_paths = frozen_paths(self.reference, self.fast_paths)

    def length(self, example: Any) -> int:
        if "advantage" in example:
            return len(self._row(example)["input_ids"])
        return len(example["input_ids"]) + self.max_new_tokens

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        """Prompts get stand-in completions, by which a run's trials judge the memory that real ones will take."""
        are_prompts = "advantage" not in examples[0]
        rollouts = [self._stand_in(example, self.max_new_tokens) for example in examples] if are_prompts else examples
        batch = super().collate([self._row(rollout) for rollout in rollouts])
        batch["advantages"] = torch.tensor([rollout["advantage"] for rollout in rollouts])
        batch["betas"] = torch.tensor([rollout.get("beta", self.settings.beta) for rollout in rollouts])
        batch["tokens"] = torch.tensor([float(len(rollout["completion_ids"])) for rollout in rollouts])
        batch["rewards"] = torch.tensor([[*rollout["rewards"].values()] for rollout in rollouts])
        if "sampled" in rollouts[0]:
            rows = [torch.tensor([0.0] * (len(one["prompt_ids"]) - 1) + one["sampled"] + [0.0]) for one in rollouts]
            batch["sampled"] = pad_sequence(rows, batch_first=True)[:, : batch["input_ids"].shape[1]]
        return batch | ({"prompts": examples} if are_prompts else {})

    def _stand_in(self, prompt: Any, length: int) -> dict[str, Any]:
        ids = prompt["input_ids"]
        rewards = dict.fromkeys(self.rewards.functions, 0.0)
        completion = [*islice(cycle(ids), length)]
        return {"prompt_ids": ids, "completion_ids": completion, "advantage": 1.0, "rewards": rewards}

    def _row(self, rollout: Any) -> dict[str, list[int]]:
        """With no advantage and no KL term, a completion has no loss and no gradient. It is counted, but not run."""
        ids = rollout["prompt_ids"] + rollout["completion_ids"]
        if not rollout["advantage"] and not self.settings.beta:
            return {"input_ids": ids[:2], "labels": ids[:2]}
        return {"input_ids": ids, "labels": [IGNORED] * len(rollout["prompt_ids"]) + rollout["completion_ids"]}

    def loss_from_output(self, model: Any, batch: Mapping[str, Any], output: Any) -> Loss:
        if "prompts" in batch and not model.training:
            return self._evaluated(model, batch)
        reference = self._reference_losses(model, batch, FastPaths())
        scored = score_logits(output, batch["shift_labels"], temperature=self.settings.temperature)
        return self._policy_loss(batch, scored, reference)

    def _fast_loss(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths) -> Loss:
        if "prompts" in batch and not model.training:
            return self._evaluated(model, batch)
        reference = self._reference_losses(model, batch, fast_paths)
        scored = score_next_tokens(model, batch, fast_paths, temperature=self.settings.temperature)
        return self._policy_loss(batch, scored, reference)

    def _policy_loss(self, batch: Mapping[str, Any], scored: Scored, reference_losses: Tensor | None) -> Loss:
        settings = self.settings
        is_target = batch["shift_labels"] != IGNORED
        log_p = -scored.losses
        ratio = (log_p - batch.get("sampled", log_p.detach())).exp()
        advantages = batch["advantages"][:, None]
        plain = ratio * advantages
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip) * advantages
        losses = -torch.minimum(plain, clipped)
        terms: dict[str, Any] = self._reward_terms(batch["rewards"])
        terms["completion_length"] = batch["tokens"], torch.ones_like(batch["tokens"])
        terms["clipped"] = ((clipped < plain) & is_target).sum(1)
        if reference_losses is not None:
            gap = -reference_losses - log_p
            gap = gap.where(gap.abs() > ROUNDING, 0)
            divergence = ratio * (gap.exp() - gap - 1)
            losses = losses + batch["betas"][:, None] * divergence
            terms["kl"] = (divergence * is_target).sum(1)
        return Loss((losses * is_target).sum(1), batch["tokens"], terms)

    def _reference_losses(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths) -> Tensor | None:
        if not self.settings.beta:
            return None
        score = partial(score_next_tokens, batch=batch, temperature=self.settings.temperature)
        if self.reference is not None:
            paths = self._reference_paths
            return run_frozen(
                self.reference, paths, fast_paths, partial(score, self.reference, fast_paths=paths)
            ).losses
        with torch.no_grad(), _adapter_off(model):
            return score(model, fast_paths=fast_paths).losses

    def _evaluated(self, model: Any, batch: Mapping[str, Any]) -> Loss:
        with gathered(model):
            texts = self.generate(model, [prompt["input_ids"] for prompt in batch["prompts"]])
        rewards = torch.zeros_like(batch["rewards"])
        try:
            for row, (prompt, text) in enumerate([] if self._failure else zip(batch["prompts"], texts, strict=True)):
                with seeded(derive_seed("evaluation", *prompt["input_ids"])):
                    rewards[row] = torch.tensor([*self.rewards(prompt, text).values()])
        except ToolkitError as error:
            self._failure = str(error)
        predictions = {"text": texts, "rewards": rewards, "failure": [self._failure] * len(texts)}
        return Loss(-rewards.sum(1), terms=self._reward_terms(rewards), predictions=predictions)

    def _reward_terms(self, rewards: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Means over completions, of `rewards`, [completions, functions]."""
        parts = {f"reward_{name}": column for name, column in zip(self.rewards.functions, rewards.T, strict=True)}
        ones = rewards.new_ones(len(rewards))
        return {name: (values, ones) for name, values in ({"reward": rewards.sum(1)} | parts).items()}

    def metrics(self, scores: Scores) -> dict[str, float]:
        for failure in filter(None, scores.predictions["failure"]):
            raise ToolkitError(failure)
        return {"truncated": count_truncated(scores.predictions["text"])}

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        line = {"prompt": example["prompt"], "generated_reply": prediction["text"]}
        line |= {"true_reply": example["answer"]} if "answer" in example else {}
        line |= self.scorer.describe(prediction["text"], example.get("answer"))
        terms = self._reward_terms(prediction["rewards"][None])
        return line | {name: values.item() for name, (values, _) in terms.items()}

    def _last_reply(self, example: Any) -> tuple[list[int], str]:
        return example["input_ids"], example.get("answer", "")


@contextmanager
def _adapter_off(model: Any) -> Iterator[None]:
    """peft would leave the whole adapter trainable afterwards, whatever was frozen."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    with model.disable_adapter():
        yield
    for weight in frozen:
        weight.requires_grad_(False)
