"""Fake quantisation, for which torch has no shape rule. Gradients pass where nothing is clipped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.registry import compute_type, overrides


@overrides(torch.fake_quantize_per_tensor_affine)
def per_tensor(
    _function: Callable[..., Any],
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int,
    quant_min: int,
    quant_max: int,
) -> Tensor:
    scale = torch.as_tensor(scale, dtype=torch.float32).detach()
    x = input.detach().to(compute_type(input.dtype))
    levels = (x * (1 / scale)).round() + zero_point
    kept = levels.clamp(quant_min, quant_max)
    passing = input.where(levels == kept, 0)
    return ((kept - zero_point) * scale).to(input.dtype) + (passing - passing.detach())


@overrides(torch.fake_quantize_per_channel_affine)
def per_channel(
    function: Callable[..., Any],
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
) -> Tensor:
    if zero_point.is_floating_point():  # torch rounds these in another way.
        return function(input, scale, zero_point, axis, quant_min, quant_max)
    shape = [input.shape[axis]] + [1] * (input.ndim - axis - 1)
    return per_tensor(
        function, input, scale.view(shape), zero_point.view(shape), quant_min, quant_max
    )
