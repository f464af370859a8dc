"""Writes and reductions into the positions that an index or a mask names."""

import math
from typing import Any

import torch

from poptorch_like.ops.aten import indexing
from poptorch_like.ops.aten.indexing import at_least_1d, in_range, running_count, scatter_elements
from poptorch_like.ops.aten.pointwise import floor_divide
from poptorch_like.ops.ir import Operand, Value
from poptorch_like.ops.ir.builder import neutral
from poptorch_like.ops.registry import Lowering, aten, compute_type, lowers

_BINARY_OPS = {
    **dict.fromkeys(("add", "sum", "mean"), "Add"),
    **dict.fromkeys(("multiply", "prod"), "Mul"),
    "amax": "Max",
    "amin": "Min",
}


@lowers(
    *(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce),
    aten.scatter_reduce.two,
)
def scatter(
    g: Lowering,
    x: Value,
    dim: int,
    index: Value,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if index.numel == 0:
        return x
    x, index = at_least_1d(g, x), at_least_1d(g, index)
    axis, index, source = dim % x.rank, in_range(g, index, x.shape[dim]), g.cast(source, x.dtype)
    for other in range(source.rank):
        source = g.slice(source, other, 0, index.shape[other])
    if reduce is None:
        return scatter_elements(g, x, axis, index, source)
    op = _BINARY_OPS[reduce]
    x = g.cast(x, torch.int32 if x.dtype == torch.bool else compute_type(x.dtype))
    start = x if include_self else scatter_elements(g, x, axis, index, neutral(op, x.dtype))
    y = scatter_elements(g, start, axis, index, source, op.lower())

    def tally(counted: Operand) -> Value:
        return scatter_elements(g, g.full(x.shape, 0, torch.int32), axis, index, counted, "add")

    if reduce == "mean":
        count = g.cast(g.apply("Max", tally(1) + int(include_self), 1), x.dtype)
        return y / count if x.dtype.is_floating_point else floor_divide(g, y, count)
    if op in ("Max", "Min") and x.dtype.is_floating_point:
        # ONNX Runtime's extrema drop NaN.
        has_nan = (tally(g.apply("IsNaN", source)) > 0) | g.apply("IsNaN", start)
        return g.where(has_nan, math.nan, y)
    return y


@lowers(aten.scatter_add.default)
def scatter_add(g: Lowering, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(g, x, dim, index, source, "add")


@lowers(aten.index_reduce.default, aten.index_copy.default)
def scatter_slices(
    g: Lowering, x: Value, dim: int, index: Value, source: Operand, *reduction: Any
) -> Value:
    x = at_least_1d(g, x)
    axis = dim % x.rank
    shape = (*x.shape[:axis], index.numel, *x.shape[axis + 1 :])
    index = g.expand(g.reshape(index, [index.numel] + [1] * (x.rank - axis - 1)), shape)
    return scatter(g, x, axis, index, source, *reduction)


@lowers(aten.index_add.default)
def index_add(g: Lowering, x: Value, dim: int, index: Value, source: Value, alpha: float) -> Value:
    dtype = torch.int32 if x.dtype == torch.bool else compute_type(x.dtype)
    x, source = (at_least_1d(g, g.cast(v, dtype)) for v in (x, source))
    axis, index = dim % x.rank, in_range(g, index, x.shape[dim])
    table, rows = (g.move_axis(v, axis, 0) for v in (x, source * alpha))
    return g.move_axis(indexing.index_add(g, table, index, rows), 0, axis)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(g: Lowering, x: Value, dim: int, index: Value, fill: Operand) -> Value:
    x = at_least_1d(g, x)
    size, trailing = x.shape[dim], x.rank - dim % x.rank - 1
    index = in_range(g, at_least_1d(g, index), size, wrap=True)
    named = scatter_elements(g, g.full([size], False, torch.bool), 0, index, True)
    return g.where(g.reshape(named, [size] + [1] * trailing), g.cast(fill, x.dtype), x)


@lowers(aten.put.default)
def put(g: Lowering, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    x, index, source = (g.reshape(v, [v.numel]) for v in (x, index, source))
    index = in_range(g, index, x.numel, wrap=True)
    return scatter_elements(g, x, 0, index, source, "add" if accumulate else "none")


@lowers(aten.masked_scatter.default)
def masked_scatter(g: Lowering, x: Value, mask: Value, source: Value) -> Value:
    mask = g.expand(mask, g.out.shape)
    taken = running_count(g, mask)
    g.check(
        g.slice(taken, 0, taken.numel - 1, 1) > source.numel,
        f"The mask of masked_scatter selects more positions than its {source.numel} values fill.",
        "Pass at least one value for each true element of the mask.",
    )
    if source.numel == 0:
        return g.expand(x, mask.shape)
    positions = g.reshape(g.clamp(taken - 1, 0, source.numel - 1), mask.shape)
    return g.where(mask, g.gather(g.reshape(source, [-1]), positions, 0), x)


def _compacted(g: Lowering, x: Value, mask: Value, size: int, fill: Operand) -> Value:
    """The first `size` elements of `x` that `mask` selects, then `fill`."""
    x, mask = (g.reshape(v, [v.numel]) for v in (x, mask))
    # All the others go to one spare slot.
    slots = g.where(mask, g.apply("Min", running_count(g, mask) - 1, size), size)
    return g.slice(scatter_elements(g, g.full([size + 1], fill, x.dtype), 0, slots, x), 0, 0, size)


@lowers(aten.masked_scatter_backward.default)
def masked_scatter_backward(g: Lowering, grad: Value, mask: Value, sizes: list[int]) -> Value:
    return _compacted(g, grad, g.expand(mask, grad.shape), math.prod(sizes), 0)


@lowers(aten.nonzero_static.default)
def nonzero_static(g: Lowering, x: Value, size: int, fill: int) -> Value:
    if x.numel == 0:
        return g.full(g.out.shape, fill, torch.int64)
    found = g.unsqueeze(_compacted(g, g.iota(x.numel), g.cast(x, torch.bool), size, -1), 1)
    rest, coordinates = found, []
    for length in reversed(x.shape):
        coordinates.append(rest - rest / length * length)
        rest = rest / length
    return g.where(found < 0, fill, g.concat(coordinates[::-1], 1))
