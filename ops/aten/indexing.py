"""Reads and writes at indices that come from data. Every index is checked on every run."""

import math
from typing import Any

import torch

from poptorch_like.ops.ir import Operand, Value
from poptorch_like.ops.ir.graph import broadcast, inverse
from poptorch_like.ops.registry import Lowering, Unsupported, aten, lowers


def in_range(
    g: Lowering, index: Value, size: int, what: str = "An index", *, wrap: bool = False
) -> Value:
    """`index`, safe to use on an axis of `size`. One outside it fails the step."""
    index = g.cast(index, torch.int64)
    lowest = -size if wrap else 0
    distinct = node.inputs[0] if (node := index.made_by("Expand")) else index
    g.check(
        (distinct < lowest) | (distinct >= size),
        f"{what} is out of range: it must lie between {lowest} and {size - 1}.",
        "Check the batch's values against the size of the layer that receives them.",
        is_index=True,
    )
    return g.clamp(g.where(index < 0, index + size, index) if wrap else index, 0, size - 1)


def scatter_elements(
    g: Lowering, x: Value, axis: int, index: Value, source: Operand, reduction: str = "none"
) -> Value:
    """ONNX's operator. The indices must lie in range."""
    if index.numel == 0:
        return x
    operands = [x, index, g.full(index.shape, source, x.dtype)]
    return g.op("ScatterElements", operands, x.shape, axis=axis, reduction=reduction)


def at_least_1d(g: Lowering, x: Value) -> Value:
    return g.reshape(x, x.shape or (1,))


def gather_elements(g: Lowering, x: Value, positions: Value, axis: int) -> Value:
    """ONNX's operator. The positions must lie in range."""
    return g.op("GatherElements", [x, positions], positions.shape, axis=axis)


def index_add(g: Lowering, base: Value, index: Value, rows: Value) -> Value:
    """`base` with `rows[i]` added to its row `index[i]`. Repeated indices add up."""
    if index.numel == 0:
        return base
    table = g.reshape(base, (base.shape[0], -1))
    operands = [table, g.reshape(index, [-1]), g.reshape(rows, (index.numel, -1))]
    return g.reshape(g.op("IndexAdd", operands, table.shape), base.shape)


@lowers(aten.index_select.default)
def index_select(g: Lowering, x: Value, dim: int, index: Value) -> Value:
    x = at_least_1d(g, x)
    return g.gather(x, in_range(g, index, x.shape[dim]), dim % x.rank)


@lowers(aten.gather.default)
def gather(g: Lowering, x: Value, dim: int, index: Value, _sparse_grad: bool) -> Value:
    x, index = at_least_1d(g, x), at_least_1d(g, index)
    return gather_elements(g, x, in_range(g, index, x.shape[dim]), dim % x.rank)


@lowers(aten.take.default)
def take(g: Lowering, x: Value, index: Value) -> Value:
    return g.gather(g.reshape(x, [x.numel]), in_range(g, index, x.numel, wrap=True), 0)


class _Indexed:
    """`x[indices]` as rows of a table: the indexed axes come first, merged into one."""

    def __init__(self, g: Lowering, x: Value, indices: list[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            raise Unsupported("a boolean mask selects a number of elements that depends on data")
        axes = list(given)
        self.order = axes + [axis for axis in range(x.rank) if axis not in given]
        self.moved = g.transpose(x, self.order)
        rest = self.moved.shape[len(axes) :]
        self.table = g.reshape(self.moved, (math.prod(self.moved.shape[: len(axes)]), *rest))
        self.rows = g.full(broadcast(*(index.shape for index in given.values())), 0, torch.int64)
        for axis, index in given.items():
            self.rows = self.rows * x.shape[axis] + in_range(g, index, x.shape[axis], wrap=True)
        # The result has the indices' axes in place if they are neighbours, else in front.
        at = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        rank = self.rows.rank
        others = list(range(rank, rank + len(rest)))
        self.placement = [*others[:at], *range(rank), *others[at:]]
        self.selected = self.rows.shape + rest


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(g: Lowering, x: Value, indices: list[Value | None]) -> Value:
    at = _Indexed(g, x, indices)
    return g.transpose(g.gather(at.table, at.rows, 0), at.placement)


def running_count(g: Lowering, x: Value) -> Value:
    """The cumulative sum of the flattened `x`, in int64."""
    flat = g.reshape(g.cast(x, torch.int64), [x.numel])
    return g.op("CumSum", [flat, g.scalar(0, torch.int64)], flat.shape)


def _placed(g: Lowering, values: Value, mask: Value, rest: int) -> Value:
    """`values`, with their axis before the last `rest` spread over the true positions of `mask`."""
    axis = values.rank - rest - 1
    if axis < 0:
        return values
    count, shape = values.shape[axis], values.shape
    if count == 1:
        return g.reshape(values, shape[:axis] + (1,) * mask.rank + shape[axis + 1 :])
    g.check(
        ~g.sum(g.cast(mask, torch.int64), range(mask.rank)).eq(count),
        f"A mask does not select as many positions as the {count} values assigned to them.",
        "Use torch.where with values of the mask's shape.",
    )
    if count == 0:
        return g.scalar(0, values.dtype)
    return g.gather(
        values, g.reshape(g.clamp(running_count(g, mask) - 1, 0, count - 1), mask.shape), axis
    )


@lowers(aten.index_put.default, aten._unsafe_index_put.default, aten._index_put_impl.default)
def index_put(
    g: Lowering, x: Value, indices: list[Value | None], values: Value, accumulate: bool, *_: Any
) -> Value:
    values = g.cast(values, x.dtype)
    *skipped, mask = indices
    is_mask = mask is not None and mask.dtype == torch.bool and all(i is None for i in skipped)
    if mask is not None and is_mask:
        rest = x.rank - mask.rank - len(skipped)
        values = _placed(g, values, mask, rest)
        if accumulate:
            values = x | values if x.dtype == torch.bool else x + values
        return g.where(g.reshape(mask, mask.shape + (1,) * rest), values, x)
    at = _Indexed(g, x, indices)
    if at.rows.numel == 0:
        return x
    shape = [at.selected[axis] for axis in at.placement]
    values = g.reshape(values, values.shape[max(values.rank - len(shape), 0) :])
    values = g.transpose(g.expand(values, shape), inverse(at.placement))
    if accumulate:
        table = index_add(g, at.table, at.rows, values)
    else:
        table = g.reshape(at.table, (at.table.shape[0], -1))
        values = g.reshape(values, (at.rows.numel, -1))
        rows = g.expand(g.reshape(at.rows, (-1, 1)), values.shape)
        table = scatter_elements(g, table, 0, rows, values)
    return g.transpose(g.reshape(table, at.moved.shape), inverse(at.order))
