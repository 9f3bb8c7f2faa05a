"""Tune a language model towards chosen replies and away from rejected ones, by DPO.

    accelerate launch recipes/preference.py --data pairs.jsonl
    accelerate launch recipes/preference.py --data pairs.jsonl --model runs/finetune/model

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass
from typing import Any

import toolkit as tk


@dataclass(kw_only=True)
class Settings(tk.PreferenceSettings):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output_dir: str = "runs/preference"
    dropout: float | None = 0.0  # it would make the model differ from its reference before it has learnt anything
    batch_size: int = 16
    eval_every: int = 100
    eval_limit: int | None = 256
    save_every: int = 100

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 2e-5 if self.lora_rank else 2e-6, "epochs": 1}


def main(settings: Settings, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Returns the final scores, which are empty if the run is not finished. A `model` is taken as it is."""
    settings = tk.complete_settings(settings, fixed=["model"] if model else [])  # from the run or export in use
    accelerator = tk.create_accelerator(settings.precision, threads=settings.threads)

    with tk.main_first(accelerator):  # the other processes then find everything in the cache
        base = tk.Pretrained(settings, "causal", model, tokenizer)
        settings = base.settings
        tokenizer = base.tokenizer
        encoder = tk.PreferenceEncoder(tokenizer, settings)
        train, held_out = tk.load_examples(encoder)
        if settings.preview or settings.prepare_only:
            return {}

    model = base.load(accelerator)
    tk.stop_generation_at(model, encoder.stop_ids)
    if settings.predict:
        replies = tk.Replies(tokenizer, encoder.stop_ids, settings.max_new_tokens)
        return tk.predict(model, held_out, replies, settings, accelerator=accelerator)

    reference = base.load_reference(accelerator) if settings.reference_model else model
    scored = None if settings.eval_only else tk.with_reference(accelerator, reference, train, settings)
    valid = {name: tk.with_reference(accelerator, reference, pairs, settings) for name, pairs in held_out.items()}
    del reference

    objective = tk.DPO(settings.beta, settings.metric)
    if settings.eval_only:
        return tk.score_model(model, valid, objective, settings, accelerator=accelerator)

    run = tk.Run(model, scored, objective, settings, valid=valid, tokenizer=tokenizer, accelerator=accelerator)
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
