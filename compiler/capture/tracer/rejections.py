"""Raises the errors that eager PyTorch finds in its kernels, which fake tensors never reach."""

import math
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.compiler.capture.tracer import schemas
from poptorch_like.ops import context
from poptorch_like.ops.registry import HALF_TYPES

_MASK_TYPES = (torch.bool, torch.uint8)
_RANGE_ERRORS = ("without overflow", "is out of bounds for")
"""What torch says of a number that a dtype cannot hold."""


def checked_arguments(op: Any, named: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an ATen call that the model makes, if eager PyTorch would take them."""
    if context.current() is None or op.namespace != "aten":
        return named
    if isinstance(named.get("indices"), list | tuple) and "self" in named:
        _check_masks(named["self"].shape, named["indices"])
    numbers = {name: x for name, x in named.items() if type(x) in (int, float) and not 0 <= x < 128}
    if not numbers:
        return named
    dtypes = {x.dtype for x in named.values() if isinstance(x, Tensor)}
    given = named.get("dtype") or torch.get_default_dtype()
    # A schema gives its default dtype, which is int64 wherever there is one, as a number.
    dtypes.add(given if isinstance(given, torch.dtype) else torch.int64)
    if all(_holds(dtype, x) for dtype in dtypes for x in numbers.values()):
        return named
    if (error := _range_error(op, named)) is None:
        return named
    halves = dtypes.intersection(HALF_TYPES)
    if halves and context.has_downcast() and "alpha" not in numbers:
        # The model has this tensor in float32, where a fill such as -1e9 fits and is finite.
        limit = min(torch.finfo(dtype).max for dtype in halves)
        return named | {name: _saturated(x, limit) for name, x in numbers.items()}
    raise error


def check_write(target: Tensor, value: Tensor) -> None:
    """An operation in place must not broadcast the tensor that it writes to."""
    if value.numel() != target.numel():
        raise RuntimeError(
            f"output with shape {list(target.shape)} doesn't match the broadcast shape "
            f"{list(value.shape)}"
        )


def _check_masks(shape: torch.Size, indices: Any) -> None:
    axis = 0
    for index in indices:
        is_mask = index is not None and index.dtype in _MASK_TYPES
        if is_mask and index.shape != shape[axis : axis + index.ndim]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the "
                f"indexed tensor {list(shape)} at index {axis}"
            )
        axis += index.ndim if is_mask else 1


def _holds(dtype: torch.dtype, number: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(number) < math.inf
    return dtype == torch.bool or torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def _range_error(op: Any, named: dict[str, Any]) -> RuntimeError | None:
    """Run `op` on zeros: each operator and each release of torch has its own rule for numbers."""

    def zeros(x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.zeros((), dtype=x.dtype).expand(x.shape)
        return [zeros(item) for item in x] if isinstance(x, list | tuple) else x

    try:
        with _torch.real_tensors():
            schemas.call(op, {name: zeros(x) for name, x in named.items()})
    except (RuntimeError, IndexError) as error:
        if isinstance(error, RuntimeError) and any(text in str(error) for text in _RANGE_ERRORS):
            return None if "dimension" in str(error) else error
    return None


def _saturated(number: float, limit: float) -> float:
    return math.copysign(limit, number) if limit < abs(number) < math.inf else number
