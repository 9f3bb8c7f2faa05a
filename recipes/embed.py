"""Fine-tune a text embedder on pairs that belong together. Every other text of the batch is a negative.

    accelerate launch recipes/embed.py --data pairs.jsonl --batch-size 256

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import toolkit as tk

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Settings(tk.EmbedSettings):
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    output_dir: str = "runs/embed"
    batch_size: int = tk.setting(64, "Pairs that compete in each update, over all processes.")

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 2e-4 if self.lora_rank else 2e-5, "epochs": 1}


def loss(similarities: "Tensor", scale: float) -> "Tensor":
    """Return each anchor's loss, [batch]: the cross-entropy of picking its positive from all the candidates.

    similarities: [batch, candidates] cosines, for the whole batch over all processes. The candidates are the positives
        in the anchors' order, so the diagonal holds the matches, and then any negatives. A candidate that must not
        count against an anchor, such as a copy of its positive, has -inf.
    """
    return -(scale * similarities).log_softmax(1).diagonal()


def main(settings: Settings, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished. A given `model` is used as it is."""
    with tk.Job(settings, model) as job:
        embedder = tk.Embedder.load(job.settings, model)
        base = tk.Pretrained(replace(job.settings, max_length=embedder.max_length), "encoder", model, tokenizer)
        settings, tokenizer = base.settings, base.tokenizer
        train, valid = job.load_examples(tk.EmbeddingEncoder(tokenizer, settings, embedder))  # --preview ends here.

        model = base.load(job.accelerator)
        embedder.describe_in_exports(model, base.settings.max_length)
        objective = tk.InBatchNegatives(tokenizer, embedder, settings.scale, settings.metric, loss=loss)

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
