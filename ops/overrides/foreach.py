"""Functions of lists of tensors that torch runs in one opaque call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.registry import overrides

_OPERAND_NAMES = ("other", "scalar", "scalars", "src", "tensors1", "weight", "weights")


def _one_by_one(method: str) -> None:
    @overrides(getattr(torch, f"_foreach_{method}"))
    def call(
        _function: Callable[..., Any], tensors: list[Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        args += tuple(kwargs.pop(name) for name in _OPERAND_NAMES if name in kwargs)
        columns = [arg if isinstance(arg, list | tuple) else [arg] * len(tensors) for arg in args]
        rows = zip(tensors, *columns, strict=True)
        return tuple(getattr(tensor, method)(*rest, **kwargs) for tensor, *rest in rows)


# Those with which a model keeps a moving average of its weights.
for _method in ("add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_", "lerp_", "copy_"):
    _one_by_one(_method)
