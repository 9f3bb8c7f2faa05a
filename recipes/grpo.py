"""Tune a language model towards the completions that a reward prefers, by GRPO.

    accelerate launch recipes/grpo.py --data gsm8k.jsonl --answer-pattern '####'
    accelerate launch recipes/grpo.py --data prompts.jsonl --reward rewards.py:is_valid rewards.py:is_short
    accelerate launch recipes/grpo.py --data prompts.jsonl --reward runs/reward/model

Add --preview to see the prompts as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import toolkit as tk

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Settings(tk.GRPOSettings):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output_dir: str = "runs/grpo"
    dropout: float | None = 0.0  # The loss must see the probabilities that the samples were drawn with.
    batch_size: int = tk.setting(16, "Prompts in each update, over all processes.")
    compile: bool | None = False  # Most of the time goes to sampling.
    log_every: int = 1
    eval_every: int = 50
    eval_limit: int | None = 256
    best_metric: str = "eval_reward"
    save_every: int = 50

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 5e-5 if self.lora_rank else 5e-6, "epochs": 1}


def loss(
    policy: "Tensor",
    sampled: "Tensor",
    reference: "Tensor | None",
    advantages: "Tensor",
    mask: "Tensor",
    settings: Settings,
) -> "tk.Loss":
    """Return each completion's summed loss and its number of tokens, so that every token has the same weight.

    `policy`, `sampled` and `reference` are each token's log-probability now, when it was sampled, and under the
    reference model, which needs --beta. They and `mask` are [completions, tokens]. `advantages` is [completions, 1].
    """
    ratio = (policy - sampled).exp()
    plain = ratio * advantages
    clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip) * advantages
    losses = -plain.minimum(clipped)
    terms = {"clipped": ((clipped < plain) & mask).sum(1)}
    if reference is not None:
        gap = reference - policy
        divergence = ratio * (gap.exp() - gap - 1)  # This is Schulman's estimate of the KL divergence.
        losses = losses + settings.beta * divergence
        terms["kl"] = (divergence * mask).sum(1)
    return tk.Loss(sums=(losses * mask).sum(1), counts=mask.sum(1), terms=terms)


def main(settings: Settings, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished. A given `model` is used as it is."""
    with tk.Job(settings, model) as job:
        base = tk.Pretrained(job.settings, "causal", model, tokenizer)
        settings, tokenizer = base.settings, base.tokenizer
        encoder = tk.PromptEncoder(tokenizer, settings)
        train, valid = job.load_examples(encoder)  # --preview ends here.

        reference = base.load_reference(job.accelerator) if settings.beta and train is not None else None
        model = base.load(job.accelerator)
        tk.stop_generation_at(model, encoder.stop_ids)
        objective = tk.GRPO(tokenizer, encoder.stop_ids, settings, reference, loss=partial(loss, settings=settings))

        rollouts = tk.Rollouts(job.accelerator, model, objective)
        reuse: dict[str, Any] = {"reuse": settings.updates_per_rollout, "state": {"rollouts": rollouts}}
        # --predict and --eval-only end here.
        run = job.start(model, train, objective, valid=valid, tokenizer=tokenizer, **reuse)
        for batch in run:
            if not batch.is_repeat:
                rollouts.sample(run.examples(), batch.seed)
            run.step(run.cut(rollouts.examples))
            if run.every(settings.eval_every):
                run.evaluate()
            if run.every(settings.save_every):
                run.save()
        if run.finished:
            run.export(merge=settings.merge_adapter)
            with job.accelerator.autocast():
                run.log_samples(objective.samples(model, next(iter(valid.values())), settings.samples))
    return job.results


if __name__ == "__main__":
    tk.run_command(main, Settings)
