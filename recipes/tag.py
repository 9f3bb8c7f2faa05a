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
    """Returns the final scores, which are empty if the run is not finished. A `model` is taken as it is."""
    settings = tk.complete_settings(settings, fixed=["model"] if model else [])
    accelerator = tk.create_accelerator(settings.precision, threads=settings.threads)

    with tk.main_first(accelerator):  # the other processes then find everything in the cache
        base = tk.Pretrained(settings, "tagging", model, tokenizer)
        settings = base.settings
        tokenizer = base.tokenizer
        encoder = tk.TaggingEncoder(tokenizer, settings, known=base.labels)
        train, valid = tk.load_examples(encoder)
        if settings.preview or settings.prepare_only:
            return {}

    model = base.load(accelerator, encoder.labels)
    objective = tk.Tagging(tokenizer, encoder.labels, settings.metric)
    if settings.predict:
        return tk.predict(model, valid, objective, settings, accelerator=accelerator)
    if settings.eval_only:
        return tk.score_model(model, valid, objective, settings, accelerator=accelerator)

    run = tk.Run(model, train, objective, settings, valid=valid, tokenizer=tokenizer, accelerator=accelerator)
    for batch in run:
        run.step(batch)
        if run.every(settings.eval_every):
            run.evaluate()
        if run.every(settings.save_every):
            run.save()
    if run.finished:
        run.export(merge=settings.merge_adapter)
    return run.results


if __name__ == "__main__":
    tk.run_command(main, Settings)
