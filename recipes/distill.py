"""Teach a language model to predict as a larger one does, on whatever finetune.py reads.

    accelerate launch recipes/distill.py --data chats.jsonl --teacher HuggingFaceTB/SmolLM2-1.7B-Instruct

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import toolkit as tk

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Settings(tk.DistillSettings):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output_dir: str = "runs/distill"
    batch_size: int = 16
    eval_every: int = 100
    eval_limit: int | None = 256
    save_every: int = 100

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 2e-4 if self.lora_rank else 5e-5, "epochs": 1}


def loss(student: "Tensor", teacher: "Tensor", targets: "Tensor", settings: Settings) -> dict[str, "Tensor"]:
    """Return each target's `loss`, and other values to log. Each is [targets], and is averaged over the whole batch.

    `student` and `teacher` are the logits for a block of targets, [targets, vocabulary]. The student's may be wider,
    where its vocabulary is padded further. `targets` holds the true ids.
    """
    import torch.nn.functional as F  # Importing torch at the top would slow down --help.

    log_q = (student[:, : teacher.shape[1]] / settings.temperature).log_softmax(1)
    log_p = (teacher / settings.temperature).log_softmax(1)
    if settings.divergence == "reverse":
        log_p, log_q = log_q, log_p
    divergence = (log_p.exp() * (log_p - log_q)).sum(1)
    label_loss = F.cross_entropy(student, targets, reduction="none")
    mixed = (1 - settings.label_weight) * settings.temperature**2 * divergence + settings.label_weight * label_loss
    return {"loss": mixed, "divergence": divergence, "label_loss": label_loss}


def main(settings: Settings, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished. A given `model` is used as it is."""
    with tk.Job(settings, model) as job:
        base = tk.Pretrained(job.settings, "causal", model, tokenizer)
        settings, tokenizer = base.settings, base.tokenizer
        teacher = None if settings.predict else base.teacher()
        encoder = tk.ReplyEncoder(tokenizer, settings)
        train, valid = job.load_examples(encoder)  # --preview ends here.

        model = base.load(job.accelerator, stop_ids=encoder.stop_ids)
        tk.stop_generation_at(model, encoder.stop_ids)
        frozen = teacher.load(job.accelerator) if teacher else None
        objective = tk.Distillation(
            tokenizer, encoder.stop_ids, settings, frozen, loss=partial(loss, settings=settings)
        )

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
            with job.accelerator.autocast():
                run.log_samples(objective.samples(model, next(iter(valid.values())), settings.samples))
    return job.results


if __name__ == "__main__":
    tk.run_command(main, Settings)
