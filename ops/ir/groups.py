"""Matmuls over consecutive groups of rows, as routed experts do them, in standard operators.

Each group is split into blocks of equal height, and the last block is filled with zeros. Blocks as
high as an average group at most double the work, however the rows are spread.
"""

import torch

from poptorch_like.ops.ir.builder import Builder
from poptorch_like.ops.ir.composites import composite
from poptorch_like.ops.ir.graph import Node, Value
from poptorch_like.ops.ir.size import varies


class _Blocks:
    """`ends` has the row at which each group ends. They ascend, and lie within the `rows`."""

    def __init__(self, g: Builder, rows: int, ends: Value) -> None:
        self._g, self._rows, self._ends, groups = g, rows, ends, ends.numel
        self._height = height = rows // groups + 1
        self._count = 2 * groups - 1 if varies(rows) else min(2 * groups - 1, rows)
        self._starts = g.pad(ends, [(1, -1)])
        needed = (ends - self._starts + (height - 1)) / height
        last_blocks = g.op("CumSum", [needed, g.scalar(0, torch.int64)], ends.shape)
        self._shifts = (last_blocks - needed) * height - self._starts
        """For each group, from the number of a row to its position in the blocks."""
        self.groups = self._group_of(self._count, last_blocks)
        """The group of each block."""

    def _group_of(self, count: int, ends: Value) -> Value:
        g = self._g
        ended = g.sum(g.cast(g.iota(count, trailing=1) >= ends, torch.int64), [1])
        return g.reshape(g.apply("Min", ended, ends.numel - 1), [count])

    def split(self, x: Value) -> Value:
        """From `[rows, columns]` to `[blocks, height, columns]`."""
        g, groups = self._g, self._g.unsqueeze(self.groups, 1)
        positions = g.reshape(g.iota(self._count * self._height), (self._count, self._height))
        rows = positions - g.gather(self._shifts, groups, 0)
        is_used = g.unsqueeze(rows < g.gather(self._ends, groups, 0), 2)
        return g.where(is_used, g.gather(x, g.clamp(rows, 0, self._rows - 1), 0), 0)

    def join(self, blocks: Value) -> Value:
        """The inverse of `split`. Rows after the last group are zero."""
        g, rows = self._g, self._g.iota(self._rows)
        positions = rows + g.gather(self._shifts, self._group_of(self._rows, self._ends), 0)
        flat = g.reshape(blocks, (-1, blocks.shape[-1]))
        joined = g.gather(flat, g.clamp(positions, 0, flat.shape[0] - 1), 0)
        return _up_to(g, joined, g.slice(self._ends, 0, self._ends.numel - 1, 1))


def _up_to(g: Builder, rows: Value, end: Value) -> Value:
    """`rows`, with zeros from row `end` on."""
    return g.where(g.iota(rows.shape[0], trailing=1) < end, rows, 0)


@composite("GroupedMatMul")
def grouped_matmul(g: Builder, node: Node, inputs: list[Value]) -> Value:
    x, weights, ends = inputs
    order = (0, 2, 1) if node.attrs["transposed"] else (0, 1, 2)
    if ends.numel == 1:
        matrix = g.transpose(g.reshape(weights, weights.shape[1:]), [i - 1 for i in order[1:]])
        return _up_to(g, g.matmul(x, matrix), ends)
    blocks = _Blocks(g, x.shape[0], ends)
    right = g.transpose(g.gather(weights, blocks.groups, 0), order)
    return blocks.join(g.matmul(blocks.split(x), right))


@composite("GroupedWeightGrad")
def grouped_weight_gradient(g: Builder, node: Node, inputs: list[Value]) -> Value:
    left, right, ends = inputs
    if ends.numel == 1:
        product = g.matmul(g.transpose(_up_to(g, left, ends), (1, 0)), _up_to(g, right, ends))
        return g.unsqueeze(product, 0)
    blocks, out = _Blocks(g, left.shape[0], ends), node.output
    # The blocks of a group are added up afterwards, so their products must not be rounded.
    dtype = torch.promote_types(out.dtype, torch.float32)
    left, right = (g.cast(blocks.split(x), dtype) for x in (left, right))
    products = g.reshape(g.matmul(g.transpose(left, (0, 2, 1)), right), (left.shape[0], -1))
    blank = g.full((ends.numel, products.shape[1]), 0, dtype)
    summed = g.op("IndexAdd", [blank, blocks.groups, products], blank.shape)
    return g.reshape(g.cast(summed, out.dtype), out.shape)
