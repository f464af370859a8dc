"""Moving a model or a loss to the CPU for the length of a `with` block."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class ModelOnCPU:
    """Yields the model on the CPU, and returns it to its first parameter's device."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __enter__(self) -> nn.Module:
        tensors = (*self.model.parameters(), *self.model.buffers())
        self.device = tensors[0].device if tensors else "cpu"
        return self.model.cpu()

    def __exit__(self, *exception: object) -> None:
        self.model.to(self.device)


class NoneReduceOnCPU:
    """Yields the loss without its reduction, and with its class weights on the CPU."""

    def __init__(self, loss_func: Callable[..., Tensor]) -> None:
        self.loss_func = loss_func

    def __enter__(self) -> Callable[..., Tensor]:
        loss, changes = self.loss_func, dict[str, Any]()
        if isinstance(weight := getattr(loss, "weight", None), Tensor) and not weight.is_cpu:
            moved = weight.cpu()
            is_parameter = isinstance(weight, nn.Parameter)
            changes["weight"] = nn.Parameter(moved, weight.requires_grad) if is_parameter else moved
        if hasattr(loss, "reduction"):
            changes["reduction"] = "none"
        self._before = {name: getattr(loss, name) for name in changes}
        self._assign(changes)
        return loss if "reduction" in changes else functools.partial(loss, reduction="none")

    def __exit__(self, *exception: object) -> None:
        self._assign(self._before)

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self.loss_func, name, value)
