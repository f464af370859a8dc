"""Copies that address a tensor's storage, which only views do once it is traced."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.registry import overrides


@overrides(torch.as_strided_copy)
def as_strided_copy(_function: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    return torch.as_strided(*args, **kwargs).clone(memory_format=torch.contiguous_format)


@overrides(torch.as_strided_scatter, Tensor.as_strided_scatter)
def as_strided_scatter(
    function: Callable[..., Any],
    input: Tensor,
    src: Tensor,
    size: list[int],
    stride: list[int],
    storage_offset: int | None = None,
) -> Tensor:
    own = input.shape, input.stride(), input.storage_offset()
    storage = input.as_strided([input.untyped_storage().nbytes() // input.itemsize], [1], 0)
    offset = own[2] if storage_offset is None else storage_offset
    return function(storage, src, size, stride, offset).as_strided(*own)
