"""Tune a language model towards chosen replies and away from rejected ones, by DPO.

    accelerate launch recipes/preference.py --data pairs.jsonl
    accelerate launch recipes/preference.py --data pairs.jsonl --model runs/finetune/model

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import toolkit as tk

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Settings(tk.PreferenceSettings):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output_dir: str = "runs/preference"
    dropout: float | None = 0.0  # Dropout would make the untrained model differ from its reference.
    batch_size: int = 16
    eval_every: int = 100
    eval_limit: int | None = 256
    save_every: int = 100

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 2e-5 if self.lora_rank else 2e-6, "epochs": 1}


def loss(policy: "Tensor", reference: "Tensor", lengths: "Tensor", settings: Settings) -> "tk.Loss":
    """Return the DPO loss of each pair.

    `policy` and `reference` are the replies' log-probabilities under the two models, and `lengths` their numbers of
    tokens, which IPO and SimPO divide by. Each is [pairs, 2], with the chosen reply first.
    """
    import torch.nn.functional as F  # Importing torch at the top would slow down --help.

    rewards = settings.beta * (policy - reference)
    return tk.Loss(-F.logsigmoid(rewards[:, 0] - rewards[:, 1]))


def main(settings: Settings, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished. A given `model` is used as it is."""
    with tk.Job(settings, model) as job:
        base = tk.Pretrained(job.settings, "causal", model, tokenizer)
        settings, tokenizer = base.settings, base.tokenizer
        encoder = tk.PreferenceEncoder(tokenizer, settings)
        train, valid = job.load_examples(encoder)  # --preview ends here.

        model = base.load(job.accelerator)
        tk.stop_generation_at(model, encoder.stop_ids)
        replies = tk.Replies(tokenizer, encoder.stop_ids, settings.max_new_tokens)
        job.predict_if_asked(model, valid, replies)  # --predict ends here.

        reference = base.load_reference(job.accelerator) if settings.reference_model else model
        train = None if train is None else tk.with_reference(job.accelerator, reference, train, settings)
        valid = {name: tk.with_reference(job.accelerator, reference, pairs, settings) for name, pairs in valid.items()}
        del reference
        objective = tk.DPO(settings.beta, settings.metric, loss=partial(loss, settings=settings))

        # --eval-only ends here.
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
