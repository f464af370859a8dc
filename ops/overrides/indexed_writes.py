"""Writes by index or mask, whose gradient torch sizes by reading the data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops.ir.symints import depends_on_data
from poptorch_like.ops.registry import overrides


def _result(function: Callable[..., Any], x: Tensor, changed: Tensor) -> Tensor:
    return x.copy_(changed) if function.__name__.endswith("_") else changed


@overrides(torch.index_fill, Tensor.index_fill, Tensor.index_fill_)
def index_fill(
    function: Callable[..., Any], input: Tensor, dim: int, index: Tensor, value: Any
) -> Any:
    """The gradient of a tensor `value` would look for the distinct indices."""
    index = index.long() if index.dtype == torch.int32 else index
    if not (isinstance(value, Tensor) and value.requires_grad):
        return function(input, dim, index, value)
    named = torch.zeros_like(input, dtype=torch.bool).index_fill(dim, index, True)
    return _result(function, input, value.to(input.dtype).where(named, input))


def _with_boolean_masks(parts: Any) -> tuple[Any, ...]:
    """A tensor of uint8 is a mask too."""
    return tuple(x.bool() if isinstance(x, Tensor) and x.dtype == torch.uint8 else x for x in parts)


def _is_masked_write(key: Any, values: Any) -> bool:
    """Whether the gradient of `values` would select by a mask, whose count is data."""
    if not (isinstance(values, Tensor) and values.requires_grad and len(key) == 1):
        return False
    is_mask = isinstance(key[0], Tensor) and key[0].dtype == torch.bool
    return is_mask and not depends_on_data(*values.shape)


def _masked_write(x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    rest = x.shape[mask.ndim :]
    if x.shape[: mask.ndim] != mask.shape:
        raise IndexError(f"A mask of shape {list(mask.shape)} does not fit {list(x.shape)}")
    count, values = values.shape[: max(values.ndim - len(rest), 0)].numel(), values.to(x.dtype)
    wide = mask.reshape(mask.shape + (1,) * len(rest))
    if count == 1:
        return values.reshape(values.shape[max(values.ndim - len(rest), 0) :]).where(wide, x)
    message = f"A mask does not select as many positions as the {count} values assigned to them"
    _torch.assert_async(mask.sum() == count, message)
    return x.masked_scatter(wide, values.expand(count, *rest))


@overrides(torch.index_put, torch.index_put_, Tensor.index_put, Tensor.index_put_)
def index_put(
    function: Callable[..., Any],
    input: Tensor,
    indices: Any,
    values: Tensor,
    accumulate: bool = False,
) -> Any:
    indices = _with_boolean_masks(indices)
    if not _is_masked_write(indices, values):
        return function(input, indices, values, accumulate)
    changed = _masked_write(torch.zeros_like(input) if accumulate else input, indices[0], values)
    return _result(function, input, input + changed if accumulate else changed)


def _is_whole(part: slice) -> bool:
    return part.start is part.stop is part.step is None


@overrides(Tensor.__setitem__)
def set_item(function: Callable[..., Any], x: Tensor, key: Any, values: Any) -> None:
    parts = _with_boolean_masks(key if isinstance(key, tuple) else (key,))
    key = parts if isinstance(key, tuple) else parts[0]
    while parts and (parts[-1] is Ellipsis or (type(parts[-1]) is slice and _is_whole(parts[-1]))):
        parts = parts[:-1]
    if _is_masked_write(parts, values):
        x.copy_(_masked_write(x, parts[0], values))
    else:
        function(x, key, values)
