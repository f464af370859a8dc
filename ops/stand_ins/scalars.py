"""Functions that want a number, and would read a 0-d tensor into Python to get one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.registry import stands_in_for


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad


@stands_in_for(torch.full, torch.full_like, Tensor.new_full)
def full(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    *others, fill = (*args, kwargs["fill_value"]) if "fill_value" in kwargs else args
    if not _is_number(fill):
        return function(*args, **kwargs)
    # The kind of number decides the dtype of `torch.full`.
    zero = 0.0 if fill.is_floating_point() else False if fill.dtype == torch.bool else 0
    result = function(*others, **kwargs | {"fill_value": zero})
    result.detach().copy_(fill)
    return result


@stands_in_for(torch.clamp, torch.clip, Tensor.clamp, Tensor.clip, Tensor.clamp_, Tensor.clip_)
def clamp(
    function: Callable[..., Any], input: Tensor, min: Any = None, max: Any = None, **out: Any
) -> Any:
    """Both bounds must be tensors, or both numbers."""
    bounds = (min, max)
    if not (any(map(_is_number, bounds)) and any(isinstance(x, int | float) for x in bounds)):
        return function(input, min, max, **out)
    return function(function(input, min=min), max=max, **out)
