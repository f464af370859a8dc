"""Functions whose result torch sizes by reading the data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.registry import overrides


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
