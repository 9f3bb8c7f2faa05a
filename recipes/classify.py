"""Fine-tune a classifier of texts or pairs of texts: one label, several labels, or a number.

    accelerate launch recipes/classify.py --data reviews.csv

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import toolkit as tk

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Settings(tk.ClassifySettings):
    model: str = "distilbert/distilbert-base-uncased"
    output_dir: str = "runs/classify"

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 5e-4 if self.lora_rank else 5e-5, "epochs": 3}


def loss(logits: "Tensor", labels: "Tensor", weights: "Tensor", task: str) -> "Tensor | tk.Loss":
    """Return each example's loss, [batch], or a `tk.Loss` of weighted losses and their weights.

    logits: [batch, classes]. A regression has [batch, 1], and a binary head's one output x arrives as (0, x).
    labels: [batch] class ids, [batch, classes] of 0 and 1, or [batch] numbers, which are standardised in training.
    weights: each label's `--class-weights`, in the shape of `labels`. They are 1 by default, and in evaluation.
    """
    import torch.nn.functional as F  # Importing torch at the top would slow down --help.

    if task == "regression":
        return (logits[:, 0] - labels).square()
    if task == "multi_label":
        return F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="none").mean(1)
    losses = F.cross_entropy(logits, labels, reduction="none")
    return tk.Loss(weights * losses, weights)


def main(settings: Settings, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished. A given `model` is used as it is."""
    with tk.Job(settings, model) as job:
        base = tk.Pretrained(job.settings, "classification", model, tokenizer)
        settings, tokenizer = base.settings, base.tokenizer
        encoder = tk.ClassificationEncoder(tokenizer, settings, known=base.labels)
        train, valid = job.load_examples(encoder)  # --preview ends here.

        model = base.load(job.accelerator, encoder.labels, encoder.task)
        objective = tk.Classification(tokenizer, encoder.labels, encoder.task, settings.metric, loss=loss)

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
