"""Fine-tune an image classifier, on a folder for each class or on a table of images and labels.

    accelerate launch recipes/images.py --data photos/
    accelerate launch recipes/images.py --data labels.csv --model timm/resnet18.a1_in1k

Add --preview to see which label each file gets. Running the same command again resumes.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import toolkit as tk

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Settings(tk.ImageSettings):
    model: str = "microsoft/resnet-50"
    output_dir: str = "runs/images"

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 1e-3 if self.lora_rank else 1e-4, "epochs": 3}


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


def main(settings: Settings, model: Any = None, processor: Any = None) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished. A given `model` is used as it is."""
    with tk.Job(settings, model) as job:
        base = tk.PretrainedVision(job.settings, model, processor)
        settings, processor = base.settings, base.processor
        encoder = tk.ImageEncoder(settings, known=base.labels)
        train, valid = job.load_examples(encoder)  # --preview ends here.

        model = base.load(job.accelerator, encoder.labels, encoder.task)
        objective = tk.ImageClassification(
            processor, encoder.labels, encoder.task, settings.metric, settings.augment, loss=loss
        )

        # --predict and --eval-only end here.
        run = job.start(model, train, objective, valid=valid, tokenizer=processor)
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
