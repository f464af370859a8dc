"""The operators whose result's size depends on the data, each as others that are given that size.

They run below autograd. One that returns NotImplemented is recorded as it is.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.ir.symints import depends_on_data
from poptorch_like.ops.registry import F, aten, registers

SizeOf = Callable[..., Any]
"""`Counts.size`."""
_OPEN_END = 2**62
SELECTIONS: dict[Any, Callable[..., Any]] = {}


def _selects(*ops: Any) -> Callable[[F], F]:
    return registers(SELECTIONS, ops)


@_selects(aten.nonzero.default)
def nonzero(size_of: SizeOf, x: Tensor) -> Tensor:
    mask = x.bool()
    size = size_of(mask.sum(), bound=x.numel())
    return mask.nonzero_static(size=size) if x.ndim else x.new_zeros(size, 0, dtype=torch.int64)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8) and index.ndim > 0


def _positions(indices: Sequence[Any]) -> list[Tensor | None]:
    return [x for each in indices for x in (each.nonzero().unbind(1) if _is_mask(each) else [each])]


@_selects(aten.index.Tensor)
def index(_size_of: SizeOf, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return aten.index(x, _positions(indices)) if any(map(_is_mask, indices)) else NotImplemented


@_selects(aten.index_put.default, aten._index_put_impl.default)
def index_put(
    _size_of: SizeOf, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool, *_: Any
) -> Any:
    """A single mask needs no count, and has a rule of its own."""
    *others, last = indices
    is_single = all(each is None for each in others) and last.dtype == torch.bool
    if not any(map(_is_mask, indices)) or is_single:
        return NotImplemented
    return aten.index_put(x, _positions(indices), values, accumulate)


@_selects(aten.masked_select.default)
def masked_select(_size_of: SizeOf, x: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, mask.reshape(-1).nonzero().view(-1))


@_selects(aten.repeat_interleave.Tensor)
def repeat_interleave(size_of: SizeOf, repeats: Tensor, output_size: Any) -> Any:
    if output_size is not None:
        return NotImplemented
    size = size_of(repeats.sum(), unit=repeats.numel()) if repeats.numel() != 0 else 0
    return aten.repeat_interleave.Tensor(repeats, output_size=size)


@_selects(aten.bincount.default)
def bincount(size_of: SizeOf, x: Tensor, weights: Tensor | None, minlength: int) -> Tensor:
    if x.ndim != 1 or x.is_floating_point() or x.dtype == torch.bool:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is not None and weights.shape != x.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    ends = torch.cat([x.long() + 1, x.new_full([1], minlength, dtype=torch.int64)])
    return _tallied(x, weights, size_of(ends.max(), unit=ends.numel(), likely=minlength or None))


def _tallied(bins: Tensor, weights: Tensor | None, size: int) -> Tensor:
    """The total weight in each of `size` bins, in the dtype that `bincount` gives it."""
    if weights is None or (type(bins.shape[0]) is int and not bins.shape[0]):
        weights = torch.ones_like(bins, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(size).index_add(0, bins.long(), weights)


def _runs(x: Tensor, dim: int | None, *, sorts: bool) -> tuple[Tensor, ...]:
    """The first of each run of equal slices, the run of each slice, and the length of each run."""
    slices = x.reshape(-1) if dim is None else x.movedim(dim, 0)
    count = slices.shape[0]
    order = torch.arange(count)
    rows = slices.reshape(count, math.prod(slices.shape[1:]))
    for column in reversed(rows.unbind(1)) if sorts else ():
        order = order[column[order].sort(stable=True).indices]
    rows, at = rows[order], torch.arange(count)
    starts = (at == 0) | (rows != rows[(at - 1).clamp(min=0)]).any(1)
    firsts, runs = order[starts], starts.cumsum(0) - 1
    inverse = torch.empty_like(runs).scatter(0, order, runs)
    values, lengths = slices[firsts], _tallied(runs, None, firsts.shape[0])
    if dim is None:
        return values, inverse.view(x.shape), lengths
    return values.movedim(0, dim).contiguous(), inverse, lengths


@_selects(aten._unique2.default)
def unique(_size_of: SizeOf, x: Tensor, *_: bool) -> tuple[Tensor, ...]:
    return _runs(x, None, sorts=True)


@_selects(aten.unique_dim.default)
def unique_slices(_size_of: SizeOf, x: Tensor, dim: int, *_: bool) -> tuple[Tensor, ...]:
    return _runs(x, dim, sorts=True)


@_selects(aten.unique_consecutive.default)
def unique_consecutive(_size_of: SizeOf, x: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return _runs(x, options[-1], sorts=False)


@_selects(aten.slice.Tensor)
def guard_slice(_size_of: SizeOf, x: Tensor, dim: int, *bounds: Any) -> Any:
    """Whether a bound cuts the slice short is a guard. torch would make up another size."""
    size = x.shape[dim] if x.ndim else 0
    if depends_on_data(size, *bounds):
        for bound in bounds[:2]:
            if bound is not None and bound < _OPEN_END:
                bool(abs(bound) <= size)
    return NotImplemented


@_selects(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def guard_squeeze(_size_of: SizeOf, x: Tensor, dims: int | list[int] | None = None) -> Any:
    """torch would take a count for more than one, without a guard."""
    dims = [*range(x.ndim)] if dims is None else [dims] if isinstance(dims, int) else dims
    for size in (x.shape[dim] for dim in dims if x.ndim):
        if depends_on_data(size):
            bool(size == 1)
    return NotImplemented
