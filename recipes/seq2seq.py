"""Fine-tune an encoder-decoder to translate, summarise or otherwise rewrite text.

    accelerate launch recipes/seq2seq.py --data articles.jsonl
    accelerate launch recipes/seq2seq.py --data train.en train.de --prefix "translate English to German: "

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass
from typing import Any

import toolkit as tk


@dataclass(kw_only=True)
class Settings(tk.Seq2SeqSettings):
    model: str = "google-t5/t5-small"
    output_dir: str = "runs/seq2seq"
    batch_size: int = 16
    eval_limit: int | None = 256  # generating is slow

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 1e-3 if self.lora_rank else 3e-4, "epochs": 3}


def main(settings: Settings, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Returns the final scores, which are empty if the run is not finished. A `model` is taken as it is."""
    settings = tk.complete_settings(settings, fixed=["model"] if model else [])  # from the run or export in use
    accelerator = tk.create_accelerator(settings.precision, threads=settings.threads)

    with tk.main_first(accelerator):  # the other processes then find everything in the cache
        base = tk.Pretrained(settings, "seq2seq", model, tokenizer)
        settings = base.settings
        tokenizer = base.tokenizer
        encoder = tk.Seq2SeqEncoder(tokenizer, settings)
        train, valid = tk.load_examples(encoder)
        if settings.preview or settings.prepare_only:
            return {}

    model = base.load(accelerator)
    tk.configure_seq2seq(model, settings, **encoder.generation_tokens)
    objective = tk.Seq2Seq(tokenizer, settings.metric, settings.answer_pattern)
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
