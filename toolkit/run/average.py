"""A running average of the weights, which is what a run then evaluates and exports."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from toolkit.base.errors import ToolkitError
from toolkit.base.tensors import local
from toolkit.run.prepared import Prepared


class Average:
    """Of `model`, kept in `averaged`. With None, its methods do nothing."""

    def __init__(self, prepared: Prepared, averaged: AveragedModel | None) -> None:
        self.model = prepared.model
        self.averaged = averaged
        self._is_adopted = False
        if averaged is None:
            return
        if not isinstance(averaged, AveragedModel) or _shapes(averaged.module) != _shapes(self.model):
            raise ToolkitError("average= takes a torch.optim.swa_utils.AveragedModel of the run's model.")
        self._match_dtypes(averaged)
        if not prepared.settings.shard:
            averaged.module.to(prepared.accelerator.device)  # its count stays where reading it costs no wait

    def update(self) -> None:
        if self.averaged is not None:
            self._match_dtypes(self.averaged)
            self.averaged.update_parameters(self.model)

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Inside, the model has the averaged weights."""
        if self.averaged is None or self._is_adopted:
            yield
            return
        self._swap(self.averaged)
        try:
            yield
        finally:
            self._swap(self.averaged)

    def adopt(self) -> None:
        """When training is over: the model has them for good."""
        if self.averaged is not None:
            self._swap(self.averaged)
            self._is_adopted = True

    @torch.no_grad()
    def _swap(self, averaged: AveragedModel) -> None:
        self._match_dtypes(averaged)
        for own, average in zip(_tensors(self.model), _tensors(averaged.module), strict=True):
            before = local(own).clone()
            local(own).copy_(local(average))
            local(average).copy_(before)

    def _match_dtypes(self, averaged: AveragedModel) -> None:
        """A weight that the loop unfreezes is upcast."""
        for own, average in zip(_tensors(self.model), _tensors(averaged.module), strict=True):
            if average.dtype != own.dtype:
                average.data = average.data.to(own.dtype)


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _shapes(module: nn.Module) -> list[torch.Size]:
    return [tensor.shape for tensor in _tensors(module)]
