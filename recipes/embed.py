"""Fine-tune a text embedder on pairs that belong together. Every other text of the batch is a negative.

    accelerate launch recipes/embed.py --data pairs.jsonl --batch-size 256

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass, replace
from typing import Any

import toolkit as tk


@dataclass(kw_only=True)
class Settings(tk.EmbedSettings):
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    output_dir: str = "runs/embed"
    batch_size: int = tk.setting(64, "Pairs that compete in each update, over all processes.")

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 2e-4 if self.lora_rank else 2e-5, "epochs": 1}


def main(settings: Settings, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Returns the final scores, which are empty if the run is not finished. A `model` is taken as it is."""
    settings = tk.complete_settings(settings, fixed=["model"] if model else [])
    accelerator = tk.create_accelerator(settings.precision, threads=settings.threads)

    with tk.main_first(accelerator):  # the other processes then find everything in the cache
        embedder = tk.Embedder.load(settings, model)
        base = tk.Pretrained(replace(settings, max_length=embedder.max_length), "encoder", model, tokenizer)
        settings = base.settings
        tokenizer = base.tokenizer
        train, valid = tk.load_examples(tk.EmbeddingEncoder(tokenizer, settings, embedder))
        if settings.preview or settings.prepare_only:
            return {}

    model = base.load(accelerator)
    embedder.describe_in_exports(model, base.settings.max_length)
    objective = tk.InBatchNegatives(tokenizer, embedder, settings.scale, settings.metric)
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
