"""Fine-tune a tagger of words, for named entities, chunks or parts of speech.

    accelerate launch recipes/tag.py --data train.conll --eval-data dev.conll

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import toolkit as tk

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Settings(tk.TagSettings):
    model: str = "distilbert/distilbert-base-uncased"
    output_dir: str = "runs/tag"

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 1e-3 if self.lora_rank else 1e-4, "epochs": 3}


def loss(logits: "Tensor", tags: "Tensor", weights: "Tensor") -> "tk.Loss":
    """Return each sentence's summed loss and its summed weights, both [batch]. The run divides by the batch's total.

    logits: [batch, words, classes], from each word's first token.
    tags: [batch, words] class ids. Padding, and a tag that the model lacks, are -100.
    weights: [batch, words]. They are 0 where the tag is -100, and otherwise 1 or, in training, the `--class-weights`.
    """
    import torch.nn.functional as F  # Importing torch at the top would slow down --help.

    losses = F.cross_entropy(logits.flatten(0, 1), tags.flatten(), reduction="none").view_as(tags)
    return tk.Loss((weights * losses).sum(1), weights.sum(1))


def main(settings: Settings, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished. A given `model` is used as it is."""
    with tk.Job(settings, model) as job:
        base = tk.Pretrained(job.settings, "tagging", model, tokenizer)
        settings, tokenizer = base.settings, base.tokenizer
        encoder = tk.TaggingEncoder(tokenizer, settings, known=base.labels)
        train, valid = job.load_examples(encoder)  # --preview ends here.

        model = base.load(job.accelerator, encoder.labels)
        objective = tk.Tagging(tokenizer, encoder.labels, settings.metric, loss=loss)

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
