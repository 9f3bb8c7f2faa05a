"""A run's optimizers, of which there is usually one, and the weights that they train."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.base.dtensors import is_sharded
from toolkit.base.errors import ToolkitError
from toolkit.base.wrappers import optimized_weights, unwrap_optimizer, unwrap_scheduler
from toolkit.precision import DTYPES, HALF, upcast_weights
from toolkit.run.held import modules_for_the_device
from toolkit.run.objective import Objective
from toolkit.run.optim import create_optimizer, parameter_groups
from toolkit.run.prepared import Prepared
from toolkit.run.schedule import ScheduledOptimizer


class Optimizers:
    """`optimizers` and `schedulers` are the user's, by name. With no optimizer, the settings describe one."""

    def __init__(self, prepared: Prepared, optimizers: dict[str, Optimizer], schedulers: dict[str, Any]) -> None:
        settings = prepared.settings
        model = prepared.model
        self.model = model
        if not any(weight.requires_grad for weight in model.parameters()):
            raise ToolkitError("The model has no trainable weights. Set requires_grad on those to train.")
        for name, scheduler in schedulers.items():
            own = getattr(unwrap_scheduler(scheduler), "optimizer", optimizers.get(name))
            if name not in optimizers or unwrap_optimizer(own) is not unwrap_optimizer(optimizers[name]):
                raise ToolkitError(
                    "A scheduler needs its own optimizer. Pass that too, as optimizer=, by the same name."
                )

        self.all = [ScheduledOptimizer(name, item, schedulers.get(name)) for name, item in optimizers.items()]
        if not optimizers:
            group = torch.distributed.group.WORLD if prepared.accelerator.num_processes > 1 else None
            optimizer = create_optimizer(model, settings, DTYPES[settings.precision], group)
            self.all = [ScheduledOptimizer("", optimizer, None, partial(parameter_groups, model, settings))]
        for item in self.all:
            prepared.accelerator.prepare_optimizer(item.optimizer)  # moves any state; `update` does the stepping
        _require_trained(prepared.objective, {*model.parameters(), *self.weights()})
        self._frozen = [weight for weight in model.parameters() if not weight.requires_grad]
        self._held = modules_for_the_device(prepared.objective, model)

    def named(self, name: str | None) -> list[ScheduledOptimizer]:
        """That one, or all."""
        found = [item for item in self.all if name in (None, item.name)]
        if not found:
            raise ToolkitError(f"The run has no optimizer {name!r}. Give it a dict of them by name, as optimizer=.")
        return found

    def weights(self) -> list[Tensor]:
        return optimized_weights(*(item.optimizer for item in self.all))

    def peak_rates(self) -> list[float]:
        return [rate for item in self.all for rate in item.peak_rates()]

    def options(self) -> dict[str, list[dict[str, str]]]:
        return {item.name: item.options() for item in self.all}

    def state(self) -> dict[str, Any]:
        """By their names in checkpoints."""
        objects = {item.optimizer_key: item.optimizer for item in self.all}
        return objects | {item.scheduler_key: item.scheduler for item in self.all}

    @property
    def follow_the_settings(self) -> bool:
        """Whether the settings' schedule sets any rate."""
        return any(item.scheduler is None for item in self.all)

    def require_all_trained(self) -> None:
        """After a backward pass, refuse a module in the objective, such as a projection, that nothing trains."""
        for module in self._held:
            with_gradients = {weight for weight in module.parameters() if weight.grad is not None}
            if with_gradients - {*self.weights(), *self.model.parameters()}:
                raise _never_trained(type(module).__name__)

    def adopt_unfrozen(self, *, exports_best: bool) -> None:
        """Have the weights that the loop has unfrozen trained too, in fp32."""
        unfrozen = [weight for weight in self._frozen if weight.requires_grad]
        if not unfrozen:
            return
        if any(is_sharded(weight) and weight.dtype in HALF for weight in unfrozen):
            raise ToolkitError("A sharded weight cannot be unfrozen in half precision. Load the model in fp32.")
        if exports_best and hasattr(self.model, "peft_config"):
            raise ToolkitError(
                "An adapter's checkpoints leave out frozen weights, so the run could not go back to one from before "
                "they were unfrozen. Use --export last."
            )
        upcast_weights(self.model)
        trained = set(self.weights())
        new = [weight for weight in unfrozen if weight not in trained]
        if new and len(self.all) > 1:
            raise ToolkitError("An unfrozen weight is in none of the optimizers. Add it to one with add_param_group.")
        if new:
            self.all[0].add(new)
        self._frozen = [weight for weight in self._frozen if not weight.requires_grad]


def _require_trained(objective: Objective, known: set[Tensor]) -> None:
    """Refuse an objective that is a module with trainable weights which nothing would train."""
    for part in (objective, vars(objective).get("_loss_fn")):
        for name, weight in part.named_parameters() if isinstance(part, nn.Module) else ():
            if weight.requires_grad and weight not in known:
                raise _never_trained(f"weight {name!r}")


def _never_trained(what: str) -> ToolkitError:
    return ToolkitError(
        f"The objective's {what} would never be trained. Make it part of the model, add it to an optimizer= of your "
        "own, or freeze it with requires_grad_(False)."
    )
