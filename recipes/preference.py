"""Tune a language model towards chosen replies and away from rejected ones, by DPO, IPO, SimPO or ORPO.

    accelerate launch recipes/preference.py --data pairs.jsonl
    accelerate launch recipes/preference.py --data pairs.jsonl --model runs/finetune/model --loss simpo

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import toolkit as tk

if TYPE_CHECKING:
    from torch import Tensor

# Each loss has its own beta, learning rate, and learning rate with LoRA.
DEFAULTS = {"dpo": (0.1, 2e-6, 2e-5), "ipo": (0.1, 1e-6, 1e-5), "simpo": (2.0, 1e-6, 1e-5), "orpo": (0.1, 8e-6, 8e-5)}
REFERENCE_FREE = ("simpo", "orpo")


@dataclass(kw_only=True)
class Settings(tk.PreferenceSettings):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output_dir: str = "runs/preference"
    dropout: float | None = 0.0  # Dropout would make the untrained model differ from its reference.
    batch_size: int = 16
    eval_every: int = 100
    eval_limit: int | None = 256
    save_every: int = 100
    loss: Literal["dpo", "ipo", "simpo", "orpo"] = tk.setting(
        "dpo", "Preference loss. simpo and orpo need no reference model.", kind="identity"
    )
    beta: float = tk.setting(None, "The loss's beta, which is ORPO's lambda. Default: 0.1, and 2 for simpo.")
    simpo_gamma: float = tk.setting(1.0, "Margin by which SimPO wants the chosen reward to lead.", kind="identity")

    def defaults(self) -> dict[str, Any]:
        beta, rate, lora_rate = DEFAULTS.get(str(self.loss).lower(), DEFAULTS["dpo"])  # A wrong name is refused later.
        return {"beta": beta, "learning_rate": lora_rate if self.lora_rank else rate, "epochs": 1}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss in REFERENCE_FREE and self.reference_model and not self.eval_only:
            raise tk.ToolkitError(f"--loss {self.loss} uses no reference model. Leave out --reference-model.")
        if self.loss != "simpo" and self.simpo_gamma != Settings.simpo_gamma and not self.eval_only:
            raise tk.ToolkitError("--simpo-gamma does nothing without --loss simpo. Leave it out.")


def loss(policy: "Tensor", reference: "Tensor | None", lengths: "Tensor", settings: Settings) -> "tk.Loss":
    """Return the loss of each pair.

    `policy` and `reference` are the replies' log-probabilities under the two models, and `lengths` their numbers of
    tokens. Each is [pairs, 2], with the chosen reply first. SimPO and ORPO have no `reference`.
    """
    import torch.nn.functional as F  # Importing torch at the top would slow down --help.

    def margin(values: "Tensor") -> "Tensor":
        return values[:, 0] - values[:, 1]

    beta = settings.beta
    means = policy / lengths
    if settings.loss == "simpo":  # Meng et al., 2024
        return tk.Loss(-F.logsigmoid(beta * margin(means) - settings.simpo_gamma))
    if settings.loss == "orpo":  # Hong et al., 2024
        log_odds = means - (-means.clamp(max=-1e-7).expm1()).log()  # A certain reply would have infinite odds.
        return tk.Loss(-means[:, 0] - beta * F.logsigmoid(margin(log_odds)))
    assert reference is not None
    if settings.loss == "ipo":  # Azar et al., 2023
        return tk.Loss((margin((policy - reference) / lengths) - 1 / (2 * beta)).square())
    return tk.Loss(-F.logsigmoid(margin(beta * (policy - reference))))  # Rafailov et al., 2023


def main(settings: Settings, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished. A given `model` is used as it is."""
    with tk.Job(settings, model) as job:
        base = tk.Pretrained(job.settings, "causal", model, tokenizer)
        settings, tokenizer = base.settings, base.tokenizer
        encoder = tk.PreferenceEncoder(tokenizer, settings)
        train, valid = job.load_examples(encoder)  # --preview ends here.

        # ORPO also fine-tunes, so a base model has to learn where a reply ends.
        model = base.load(job.accelerator, stop_ids=encoder.stop_ids if settings.loss == "orpo" else ())
        tk.stop_generation_at(model, encoder.stop_ids)
        replies = tk.Replies(tokenizer, encoder.stop_ids, settings.max_new_tokens)
        job.predict_if_asked(model, valid, replies)  # --predict ends here.

        reference_free = settings.loss in REFERENCE_FREE
        if not reference_free:
            reference = base.load_reference(job.accelerator) if settings.reference_model else model
            scored = partial(tk.with_reference, job.accelerator, reference, settings=settings)
            train = None if train is None else scored(train)
            valid = {name: scored(pairs) for name, pairs in valid.items()}
            del reference, scored
        formula = partial(loss, settings=settings)
        objective = tk.DPO(settings.beta, settings.metric, loss=formula, reference_free=reference_free)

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
