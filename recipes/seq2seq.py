"""Fine-tune an encoder-decoder to translate, summarise or otherwise rewrite text.

    accelerate launch recipes/seq2seq.py --data articles.jsonl
    accelerate launch recipes/seq2seq.py --data train.en train.de --prefix "translate English to German: "

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import toolkit as tk

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Settings(tk.Seq2SeqSettings):
    model: str = "google-t5/t5-small"
    output_dir: str = "runs/seq2seq"
    batch_size: int = 16
    eval_limit: int | None = 256  # Generating is slow.

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 1e-3 if self.lora_rank else 3e-4, "epochs": 3}


def loss(cross_entropy: "Tensor", is_target: "Tensor") -> "tk.Loss":
    """Return each example's summed loss and its number of targets. Padding is not a target.

    Both arguments are [batch, length]. The run divides once, by the number of targets in the whole batch.
    """
    return tk.Loss(sums=(cross_entropy * is_target).sum(1), counts=is_target.sum(1))


def main(settings: Settings, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished. A given `model` is used as it is."""
    with tk.Job(settings, model) as job:
        base = tk.Pretrained(job.settings, "seq2seq", model, tokenizer)
        settings, tokenizer = base.settings, base.tokenizer
        encoder = tk.Seq2SeqEncoder(tokenizer, settings)
        train, valid = job.load_examples(encoder)  # --preview ends here.

        model = base.load(job.accelerator)
        tk.configure_seq2seq(model, settings, **encoder.generation_tokens)
        objective = tk.Seq2Seq(tokenizer, settings.metric, settings.answer_pattern, loss=loss)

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
