"""Fine-tune a tagger of words, for named entities, chunks or parts of speech.

    accelerate launch recipes/tag.py --data train.conll --eval-data dev.conll

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass
from typing import Any

import toolkit as tk


@dataclass(kw_only=True)
class Settings(tk.TagSettings):
    model: str = "distilbert/distilbert-base-uncased"
    output_dir: str = "runs/tag"

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 1e-3 if self.lora_rank else 1e-4, "epochs": 3}


def main(settings: Settings, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished. A given `model` is used as it is."""
    with tk.Job(settings, model) as job:
        base = tk.Pretrained(job.settings, "tagging", model, tokenizer)
        settings, tokenizer = base.settings, base.tokenizer
        encoder = tk.TaggingEncoder(tokenizer, settings, known=base.labels)
        train, valid = job.load_examples(encoder)  # --preview ends here.

        model = base.load(job.accelerator, encoder.labels)
        objective = tk.Tagging(tokenizer, encoder.labels, settings.metric)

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
