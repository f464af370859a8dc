"""Gives every reduction one of the two forms that generated kernels compute.

`RowReduce` takes `[rows, columns]` and combines each `span` columns of a row. `ColumnReduce` takes
`[batch, rows, columns]` and combines each `span` rows of a column. A reduction with too few results
to fill the device has a short span, and a second one combines its partial results. No sum is
atomic, so each comes out the same in every run.
"""

import itertools
import math
from collections.abc import Collection

import torch

from poptorch_like.compiler.backends.cuda import tiling
from poptorch_like.compiler.backends.cuda.tiling import ceil_div, likely
from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.compiler.passes.reductions import unrolled
from poptorch_like.ops.ir import Builder, Graph, Node, Shape, Value
from poptorch_like.ops.ir.opset import REDUCTIONS
from poptorch_like.ops.ir.size import always, hint, varies

SQUARED_DEVIATIONS = "SquaredDeviations"
"""A way to combine: the sum of the squared distances of a span's elements from their own mean."""

_FEW_TERMS = 9
"""Up to so many terms are unrolled as pointwise operations."""
_LONG_ROW = 4096
"""A part of a row is a multiple of this."""
_SHORT_COLUMN = 64
_LEAST_SPAN, _LEAST_SPAN_OF_WHOLE_ROWS = 32, 4
"""The partial results of shorter spans would be a large share of the traffic."""


def tile_reductions(graph: Graph) -> Graph:
    """Afterwards each reduction is a RowReduce or a ColumnReduce, or is unrolled."""
    shapes = (
        _merged(n.inputs[0].shape, n.attrs["axes"]) for n in graph.nodes if n.op in REDUCTIONS
    )
    row_shapes = {shape for shape in shapes if len(shape) == 2 and not _is_few(shape[1])}

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value:
        x, axes, reducer = inputs[0], node.attrs["axes"], _Reducer(g, node.op, row_shapes)
        x = g.cast(x, tiling.word_type(x.dtype))
        result = reducer.variance(x, axes) if _is_variance(node) else None
        result = reducer.reduce(x, axes) if result is None else result
        return g.cast(g.reshape(result, node.output.shape), node.output.dtype)

    return rewritten(graph, REDUCTIONS, rewrite)


def _is_few(terms: int) -> bool:
    return not varies(terms) and terms <= _FEW_TERMS


def _merged(shape: Shape, axes: Collection[int]) -> Shape:
    """The shape with like neighbours merged: kept and reduced axes alternate, a kept one first."""
    flags = [(False, 1), *((axis in axes, size) for axis, size in enumerate(shape) if size != 1)]
    runs = itertools.groupby(flags, key=lambda pair: pair[0])
    return tuple(math.prod(size for _, size in run) for _, run in runs)


def source_through(x: Value, *ops: str) -> Value:
    """Where a walk back through the first operands of these ops ends."""
    while x.node is not None and x.node.op in ops:
        x = x.node.inputs[0]
    return x


def _deviations(summed: Value) -> Node | None:
    """The `x - mean` whose squares these are, also if they are cast to float64 to be summed."""
    if summed.dtype == torch.float64 and (cast := summed.made_by("Cast")):
        summed = cast.inputs[0]
    square = summed.made_by("Mul")
    if square is None or square.inputs[0] is not square.inputs[1]:
        return None
    return square.inputs[0].made_by("Sub")


def _is_variance(node: Node) -> bool:
    """Whether the node sums `(x - mean) * (x - mean)`, with a mean of `x` over the same axes."""
    difference = _deviations(node.inputs[0]) if node.op == "ReduceSum" else None
    if difference is None:
        return False
    x, mean = difference.inputs
    total = source_through(mean, "Reshape", "Cast", "Div").made_by("ReduceSum")
    fits = (1,) * (x.rank - mean.rank) + mean.shape == node.output.shape
    source = source_through(x, "Cast")
    same = total is not None and source_through(total.inputs[0], "Cast") is source
    return same and fits and x.dtype in (torch.float32, torch.float64)


class _Reducer:
    def __init__(self, g: Builder, op: str, row_shapes: Collection[Shape]) -> None:
        """`row_shapes` are the matrices whose rows are reduced somewhere in the graph."""
        self._g, self._op, self._row_shapes = g, op, row_shapes

    def reduce(self, x: Value, axes: tuple[int, ...]) -> Value:
        """The result's elements in order, in any shape."""
        g = self._g
        if _is_few(math.prod(x.shape[axis] for axis in axes)):
            return unrolled(g, self._op, x, axes)
        x = g.reshape(x, _merged(x.shape, axes))
        kept, reduced = list(range(0, x.rank, 2)), list(range(1, x.rank, 2))
        if x.rank == 2:
            return self._rows(x)
        if x.rank == 3:
            partial = self._columns(x, REDUCTIONS[self._op])
            return self.reduce(g.transpose(partial, (0, 2, 1)), (2,))
        if x.rank % 2 == 0 and not _is_few(x.shape[-1]):
            rows = self._rows(g.reshape(x, (-1, x.shape[-1])))
            return self.reduce(g.reshape(rows, x.shape[:-1]), tuple(reduced[:-1]))
        last = [kept.pop()] if x.rank % 2 else []
        together = range(len(kept), len(kept) + len(reduced))
        return self.reduce(g.transpose(x, kept + reduced + last), tuple(together))

    def variance(self, squares: Value, axes: tuple[int, ...]) -> Value | None:
        """A sum of squared deviations down columns, in the pass over `x` that finds its mean.

        The spans are combined as Chan, Golub and LeVeque do it, so nothing cancels.
        """
        g, shape = self._g, _merged(squares.shape, axes)
        difference = _deviations(squares)
        if difference is None or len(shape) != 3 or always(shape[1], _SHORT_COLUMN):
            return None
        x, mean = difference.inputs
        sums = self._columns(g.reshape(g.cast(x, torch.float64), shape), "Add")
        within = self._columns(g.reshape(x, shape), SQUARED_DEVIATIONS)
        span = self._span(*shape)
        counts = g.cast(g.apply("Min", shape[1] - g.iota(sums.shape[1]) * span, span), x.dtype)
        means = g.cast(g.transpose(sums, (0, 2, 1)) / g.cast(counts, torch.float64), x.dtype)
        apart = means - g.reshape(mean, (shape[0], shape[2], 1))
        return self.reduce(g.transpose(within, (0, 2, 1)) + apart * apart * counts, (2,))

    def _rows(self, x: Value) -> Value:
        (rows, columns), combine = x.shape, REDUCTIONS[self._op]
        span = columns
        if hint(rows) < tiling.SMALL_GRID // 2 and hint(columns) >= 2 * _LONG_ROW:
            span = ceil_div(hint(columns * rows), tiling.FULL_GRID * _LONG_ROW) * _LONG_ROW
        shape = (rows, ceil_div(columns, span))
        return self.reduce(self._g.op("RowReduce", [x], shape, combine=combine, span=span), (1,))

    def _columns(self, x: Value, combine: str) -> Value:
        (batch, rows, columns), span = x.shape, self._span(*x.shape)
        shape = (batch, ceil_div(rows, span), columns)
        return self._g.op("ColumnReduce", [x], shape, combine=combine, span=span)

    def _span(self, batch: int, rows: int, columns: int) -> int:
        if (batch * rows, columns) in self._row_shapes and tiling.lanes_to_hold(columns):
            # As in a layer norm's gradient, one block may have to reduce the rows too.
            blocks, least = ceil_div(tiling.SMALL_GRID, hint(batch)), _LEAST_SPAN_OF_WHOLE_ROWS
        elif always(rows, _SHORT_COLUMN):
            return rows
        else:
            tiles = hint(batch) * ceil_div(likely(columns), tiling.NARROW_TILE)
            blocks, least = ceil_div(tiling.FULL_GRID, tiles), _LEAST_SPAN
            least *= max(tiling.NARROW_TILE // tiling.next_power_of_two(likely(columns)), 1)
        span = ceil_div(hint(rows), blocks * least) * least
        return rows if always(rows, span) else span
