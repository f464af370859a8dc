"""The private parts of torch that make a call cheap. torch.compile's guards are built on them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_guards: Any = torch._C._dynamo.guards

dict_version: Callable[[dict[Any, Any]], int] = _guards.dict_version
"""A number that changes with each write to a dict."""
empty_on_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
empty_on_cpu = _guards._empty_strided_cpu
"""From a shape, strides and a dtype, without torch's dispatcher."""


def likeness_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells in one call if as many tensors have these classes, devices, layouts and flags.

    It may also say no without reason: to a tensor given twice, or in another of torch's modes.
    """
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
