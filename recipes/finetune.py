"""Fine-tune a language model on conversations, on prompts with completions, or on plain text.

    accelerate launch recipes/finetune.py --data chats.jsonl
    accelerate launch recipes/finetune.py --data chats.jsonl --model Qwen/Qwen3-0.6B --lora-rank 16

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import toolkit as tk

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Settings(tk.ReplySettings):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output_dir: str = "runs/finetune"
    batch_size: int = 16
    eval_every: int = 100
    eval_limit: int | None = 256
    save_every: int = 100

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 2e-4 if self.lora_rank else 2e-5, "epochs": 1}


def loss(cross_entropy: "Tensor", is_target: "Tensor") -> "tk.Loss":
    """Return each example's summed loss and its number of targets. A target is a token of a reply or a text.

    Both arguments are [batch, length]. The run divides once, by the number of targets in the whole batch.
    """
    return tk.Loss(sums=(cross_entropy * is_target).sum(1), counts=is_target.sum(1))


def main(settings: Settings, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished. A given `model` is used as it is."""
    with tk.Job(settings, model) as job:
        base = tk.Pretrained(job.settings, "causal", model, tokenizer)
        settings, tokenizer = base.settings, base.tokenizer
        encoder = tk.ReplyEncoder(tokenizer, settings)
        train, valid = job.load_examples(encoder)  # --preview ends here.

        stop_ids = encoder.stop_ids
        model = base.load(job.accelerator, stop_ids=stop_ids)
        tk.stop_generation_at(model, stop_ids)
        objective = tk.Replies(
            tokenizer, stop_ids, settings.max_new_tokens, settings.metric, settings.answer_pattern, loss=loss
        )

        # --predict and --eval-only end here.
        run = job.start(model, train, objective, valid=valid, tokenizer=tokenizer)
        for batch in run:
            run.step(batch)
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
