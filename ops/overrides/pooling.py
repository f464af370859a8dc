"""Fractional max pooling in three dimensions, for whose gradient torch has no shape rule."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from poptorch_like.ops.registry import overrides


@overrides(functional.fractional_max_pool3d, functional.fractional_max_pool3d_with_indices)
def fractional_max_pool3d(
    function: Callable[..., Any], x: Tensor, *args: Any, **options: Any
) -> Any:
    _, positions = functional.fractional_max_pool3d_with_indices(x.detach(), *args, **options)
    y = x.flatten(-3).gather(-1, positions.flatten(-3)).view(positions.shape)
    return y if function is functional.fractional_max_pool3d else (y, positions)
