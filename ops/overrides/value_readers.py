"""Functions whose result torch sizes by reading the data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops.registry import overrides


@overrides(torch.bincount, torch.Tensor.bincount)
def bincount(
    function: Callable[..., Any], input: Tensor, weights: Tensor | None = None, minlength: int = 0
) -> Any:
    """`minlength` is taken for the size of the result, which every run checks."""
    if minlength <= 0 or input.ndim != 1 or input.is_floating_point():
        return function(input, weights, minlength)
    bins = input.long()
    message = f"A value given to bincount is out of range: minlength={minlength} must exceed it"
    _torch.assert_async(((bins >= 0) & (bins < minlength)).all(), message)
    return tallied(bins, weights, minlength)


def tallied(bins: Tensor, weights: Tensor | None, size: int) -> Tensor:
    """The total weight in each of `size` bins, in the dtype that `bincount` gives it."""
    if weights is None or (type(bins.shape[0]) is int and not bins.shape[0]):
        weights = torch.ones_like(bins, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(size).index_add(0, bins.long(), weights)


@overrides(torch.tensor_split, Tensor.tensor_split)
def tensor_split(function: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch would read a tensor of sections from its memory, unseen by the trace."""

    def read(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return list(map(int, value)) if value.ndim else int(value)

    if "tensor_indices_or_sections" in kwargs:
        args = (kwargs.pop("tensor_indices_or_sections"),)
    return function(input, *map(read, args), **kwargs)
