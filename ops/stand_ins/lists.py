"""Functions of lists of tensors that torch runs in one opaque call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.registry import stands_in_for


def _has_tensors(data: Any) -> bool:
    is_list = isinstance(data, list | tuple)
    return is_list and any(isinstance(item, Tensor) or _has_tensors(item) for item in data)


def _stacked(data: Any) -> Tensor:
    if isinstance(data, Tensor):
        return data.reshape(())
    return torch.stack([*map(_stacked, data)]) if _has_tensors(data) else torch.tensor(data)


@stands_in_for(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
def from_scalars(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor([a, b])` would read `a` and `b` into Python."""
    args += (kwargs.pop("data"),) if "data" in kwargs else ()
    if not any(map(_has_tensors, args)):
        return function(*args, **kwargs)
    stacked = [_stacked(arg).detach() if _has_tensors(arg) else arg for arg in args]
    dtype = kwargs.get("dtype") or stacked[0].dtype
    return stacked[-1].to(dtype).requires_grad_(kwargs.get("requires_grad", False))


def _one_by_one(method: str) -> None:
    @stands_in_for(getattr(torch, f"_foreach_{method}"))
    def call(
        _function: Callable[..., Any], tensors: list[Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        columns = [arg if isinstance(arg, list | tuple) else [arg] * len(tensors) for arg in args]
        rows = zip(tensors, *columns, strict=True)
        return tuple(getattr(tensor, method)(*rest, **kwargs) for tensor, *rest in rows)


# Those with which a model keeps a moving average of its weights.
for _method in ("add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_", "lerp_", "copy_"):
    _one_by_one(_method)
