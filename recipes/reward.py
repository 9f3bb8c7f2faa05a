"""Train a reward model, which scores a conversation, on pairs of a chosen and a rejected reply.

    accelerate launch recipes/reward.py --data pairs.jsonl
    accelerate launch recipes/grpo.py --data prompts.jsonl --reward runs/reward/model

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import toolkit as tk

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Settings(tk.RewardSettings):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output_dir: str = "runs/reward"
    dropout: float | None = 0.0  # Dropout would add noise to the difference between two scores.
    batch_size: int = 16
    eval_every: int = 100
    eval_limit: int | None = 256
    save_every: int = 100

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 2e-4 if self.lora_rank else 2e-5, "epochs": 1}


def loss(rewards: "Tensor") -> "tk.Loss":
    """Return the Bradley-Terry loss of each pair. `rewards` is [pairs, 2], with the chosen reply's score first."""
    import torch.nn.functional as F  # Importing torch at the top would slow down --help.

    return tk.Loss(-F.logsigmoid(rewards[:, 0] - rewards[:, 1]))


def main(settings: Settings, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished. A given `model` is used as it is."""
    with tk.Job(settings, model) as job:
        base = tk.Pretrained(job.settings, "classification", model, tokenizer)
        settings, tokenizer = base.settings, base.tokenizer
        train, valid = job.load_examples(tk.RewardEncoder(tokenizer, settings))  # --preview ends here.

        model = base.load(job.accelerator, ["reward"], "regression")
        objective = tk.BradleyTerry(tokenizer, settings.metric, loss=loss)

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
    return job.results


if __name__ == "__main__":
    tk.run_command(main, Settings)
