"""A recipe that is right, until --fault plants one in it."""

import random
from dataclasses import dataclass

import torch

import toolkit as tk


@dataclass(kw_only=True)
class Settings(tk.Settings):
    fault: str = ""
    batch_size: int = 7
    learning_rate: float = 0.05


class Targets(tk.Objective):
    """Each example has from one to four targets. The model has dropout, and the settings no --dropout."""

    def __init__(self, fault):
        self.fault, self.scale, self.errors = fault, 1.0, []

    def __call__(self, model, batch):
        x, y, real = batch
        squares = (model(x) - y).square() * real * self.scale
        if not model.training:
            self.errors += squares.sum(1).tolist()
        if self.fault == "mean of means":
            return tk.Loss((squares.sum() / real.sum()).expand(len(x)), predictions=squares.sum(1))
        noise = torch.rand(len(x)) if self.fault == "sampled score" and not model.training else 0
        return tk.Loss(squares.sum(1), real.sum(1), predictions=squares.sum(1) + noise)

    def metrics(self, scores):
        errors, self.errors = self.errors if self.fault == "per-rank score" else scores.predictions, []
        return {"error": sum(errors) / len(errors)}

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


def main(settings):
    fault = settings.fault
    has_own_size = settings.micro_batch_size is not None
    torch.manual_seed(settings.seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 4))
    average = torch.optim.swa_utils.AveragedModel(model)
    rows = [(torch.randn(3), torch.randn(4), torch.arange(4) <= number % 4) for number in range(40)]
    train, valid = rows[:23], rows[23:]
    random.Random(None if fault == "unseeded shuffle" else settings.seed).shuffle(train)

    objective = Targets(fault)
    state = {name: item for name, item in {"scale": objective, "average": average}.items() if fault != f"lost {name}"}
    run = tk.Run(model, train, objective, settings, valid=valid, state=state)
    for batch in run:
        run.step(batch)
        objective.scale *= 0.9
        average.update_parameters(model)
        if fault == "follows the process count" and not has_own_size:
            objective.scale *= run.accelerator.num_processes
        if fault == "rounding":
            objective.scale *= 1 + 2e-7 * run.accelerator.num_processes
        if fault == "hang" and run.accelerator.is_main_process:
            run.accelerator.wait_for_everyone()
        if run.every(settings.eval_every):
            run.evaluate()
        if run.every(settings.save_every):
            run.save()
    model.load_state_dict(average.module.state_dict())
    run.export()


if __name__ == "__main__":
    tk.run_command(main, Settings)
