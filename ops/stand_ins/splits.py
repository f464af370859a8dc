"""Splits at places that a tensor holds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.registry import stands_in_for


@stands_in_for(torch.tensor_split, torch.Tensor.tensor_split)
def tensor_split(function: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch would read the places from memory. `int` gets constants, and refuses data."""
    places = kwargs.pop("tensor_indices_or_sections", None)
    args = args if places is None else (places, *args)
    if args and isinstance(args[0], Tensor):
        args = ([int(place) for place in args[0]] if args[0].ndim else int(args[0]), *args[1:])
    return function(input, *args, **kwargs)
