"""Functions that want numbers, and would read 0-d tensors into Python to get them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.registry import overrides

_ZEROS = {torch.bool: False, torch.int64: 0, torch.float64: 0.0, torch.complex128: 0j}


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad


@overrides(torch.full, torch.full_like, Tensor.new_full)
def full(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    *others, fill = (*args, kwargs["fill_value"]) if "fill_value" in kwargs else args
    if not _is_number(fill):
        return function(*args, **kwargs)
    # The type of the Python number decides the dtype of `torch.full`.
    zero = next(x for dtype, x in _ZEROS.items() if torch.can_cast(fill.dtype, dtype))
    result = function(*others, **kwargs | {"fill_value": zero})
    result.detach().copy_(fill)
    return result


@overrides(torch.clamp, torch.clip, Tensor.clamp, Tensor.clip, Tensor.clamp_, Tensor.clip_)
def clamp(
    function: Callable[..., Any], input: Tensor, min: Any = None, max: Any = None, **out: Any
) -> Any:
    """Beside a number, torch would read a tensor bound into Python, so each is applied alone."""
    bounds = (min, max)
    if not (any(map(_is_number, bounds)) and any(isinstance(x, int | float) for x in bounds)):
        return function(input, min, max, **out)
    return function(function(input, min=min), max=max, **out)


def _has_tensors(data: Any) -> bool:
    is_list = isinstance(data, list | tuple)
    return is_list and any(isinstance(item, Tensor) or _has_tensors(item) for item in data)


def _stacked(data: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Each item is converted to `dtype` directly, so that no number is rounded on the way."""
    if isinstance(data, Tensor):
        return data.detach().reshape(()).to(dtype or data.dtype)
    if not _has_tensors(data):
        return torch.tensor(data, dtype=dtype)
    return torch.stack([_stacked(item, dtype) for item in data])


@overrides(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
def from_scalars(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor([a, b])` would read `a` and `b` into Python."""
    args += (kwargs.pop("data"),) if "data" in kwargs else ()
    if not any(map(_has_tensors, args)):
        return function(*args, **kwargs)
    like = args[0] if isinstance(args[0], Tensor) else _stacked(args[0])
    dtype = kwargs.get("dtype") or like.dtype
    return _stacked(args[-1], dtype).requires_grad_(kwargs.get("requires_grad", False))
