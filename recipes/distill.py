"""Teach a language model to predict as a larger one does, on whatever finetune.py reads or on its own samples.

    accelerate launch recipes/distill.py --data chats.jsonl --teacher HuggingFaceTB/SmolLM2-1.7B-Instruct
    accelerate launch recipes/distill.py --data prompts.jsonl --teacher HuggingFaceTB/SmolLM2-1.7B-Instruct --on-policy

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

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
    on_policy: bool = tk.setting(False, "Train on replies that the student samples itself.", kind="identity")
    divergence: Literal["forward", "reverse"] = tk.setting(
        None, "Direction of the KL divergence. Default: forward, and reverse with --on-policy."
    )
    label_weight: float = tk.setting(None, "Share of the true labels' loss. Default: 0.1, and 0 with --on-policy.")
    # --max-new-tokens may change on resume, except where it limits the samples that are trained on.
    on_policy_max_new_tokens: int | None = tk.setting(None, kind="identity", has_flag=False)

    def defaults(self) -> dict[str, Any]:
        shared = {"learning_rate": 2e-4 if self.lora_rank else 5e-5, "epochs": 1}
        if self.on_policy:  # Most of the time goes to sampling, which compiling does not speed up.
            return shared | {"divergence": "reverse", "label_weight": 0.0, "compile": False}
        return shared | {"divergence": "forward", "label_weight": 0.1}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.on_policy_max_new_tokens = self.max_new_tokens if self.on_policy else None
        if self.on_policy and self.label_weight and not self.eval_only:
            raise tk.ToolkitError("The samples of --on-policy have no true labels. Give --label-weight 0.")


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
        encoder = (tk.OnPolicyEncoder if settings.on_policy else tk.ReplyEncoder)(tokenizer, settings)
        train, valid = job.load_examples(encoder)  # --preview ends here.

        model = base.load(job.accelerator, stop_ids=encoder.stop_ids)
        tk.stop_generation_at(model, encoder.stop_ids)
        frozen = teacher.load(job.accelerator) if teacher else None
        kind: Any = tk.OnPolicyDistillation if settings.on_policy else tk.Distillation
        objective = kind(tokenizer, encoder.stop_ids, settings, frozen, loss=partial(loss, settings=settings))
        job.predict_if_asked(model, valid, objective)  # --predict ends here.
        if settings.on_policy:
            objective.write_replies(job.accelerator, valid)

        # --eval-only ends here.
        run = job.start(model, train, objective, valid=valid, tokenizer=tokenizer)
        for batch in run:
            if settings.on_policy:
                batch = run.cut(objective.rollouts(job.accelerator, model, run.examples(), batch.seed))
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
