"""Says how an operator relates the rows of its result to those of its operands.

Where each row follows from the same row of some operands and from all of the others, a block of the
rows can be computed alone.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from poptorch_like.ops.ir import Node, Shape, Value
from poptorch_like.ops.ir.opset import POINTWISE, REDUCTIONS
from poptorch_like.ops.ir.size import divides, is_zero

_ALONG_AXES = {*REDUCTIONS, "Softmax", "LogSoftmax", "GatherElements"}
_ALONG_AXES |= {"ScatterElements", "Slice", "Concat", "Pad"}


class Rows(NamedTuple):
    """The middle axis of a value that is reshaped to `[before, size, -1]`."""

    before: int
    size: int

    @classmethod
    def along(cls, x: Value, axis: int) -> "Rows":
        return cls(math.prod(x.shape[:axis]), x.shape[axis])

    def split(self, x: Value) -> Shape:
        return self.before, self.size, x.numel // (self.before * self.size)

    def axes(self, x: Value) -> range | None:
        """The axes of `x` that make up the rows. None if those are only a part of some axis."""
        products = [math.prod(x.shape[:axis]) for axis in range(x.rank + 1)]
        starts = [i for i, size in enumerate(products) if size == self.before]
        ends = [i for i, size in enumerate(products) if size == self.before * self.size]
        return range(starts[-1], ends[0]) if starts and ends else None

    def block_shape(self, x: Value, count: int) -> Shape:
        """The shape of `count` of the rows, with the rank of `x` if that can be."""
        if (axes := self.axes(x)) is None:
            return self.before, count, self.split(x)[2]
        return *x.shape[: axes.start], *(1,) * (len(axes) - 1), count, *x.shape[axes.stop :]


def operand_rows(node: Node, rows: Rows) -> list[Rows | None] | None:
    """For these rows of the result, those of each operand, or None for one that is read whole.

    The list itself is None if a block of the result cannot be computed alone.
    """
    op, out = node.op, node.output
    if op in ("Reshape", "Identity", "Range"):
        return [rows] * len(node.inputs)
    is_broadcast = op in POINTWISE or op == "Expand"
    if (axes := rows.axes(out)) is None:
        is_flat = is_broadcast and all(x.shape in ((), out.shape) for x in node.inputs)
        return [rows if x.rank else None for x in node.inputs] if is_flat else None
    if op == "Transpose":
        sources = [node.attrs["perm"][axis] for axis in axes]
        is_kept = sources == list(range(sources[0], sources[0] + len(axes)))
        return (
            [rows._replace(before=math.prod(node.inputs[0].shape[: sources[0]]))]
            if is_kept
            else None
        )
    if op == "MatMul" and len(axes) == 1 and axes.start >= out.rank - 2:
        side = axes.start - (out.rank - 2)
        return [Rows.along(x, axes.start) if i == side else None for i, x in enumerate(node.inputs)]
    if not (is_broadcast or (op in _ALONG_AXES and _axes_of(node).isdisjoint(axes))):
        return None
    found: list[Rows | None] = []
    for x in node.inputs:
        shape = (1,) * (out.rank - x.rank) + x.shape
        part = shape[axes.start : axes.stop]
        if part == out.shape[axes.start : axes.stop]:
            found.append(rows._replace(before=math.prod(shape[: axes.start])))
        elif math.prod(part) == 1 and op != "ScatterElements":  # That broadcasts nothing.
            found.append(None)
        else:
            return None
    return found


def result_rows(node: Node, given: Mapping[int, Rows]) -> Rows | None:
    """The rows of the result that follow from these rows of the operands at these positions."""
    first, out = next(iter(given.values())), node.output
    befores = (first.before, *(math.prod(out.shape[:axis]) for axis in range(out.rank)))
    fitting = (Rows(x, first.size) for x in befores if divides(x * first.size, out.numel))
    return next((rows for rows in fitting if _agree(operand_rows(node, rows), given)), None)


def contracted_rows(node: Node, given: Mapping[int, Rows]) -> list[Rows] | None:
    """The rows of each operand, if the node sums over these rows of those at these positions."""
    found = None
    if node.op == "MatMul":
        left, right = node.inputs
        found = [Rows.along(left, left.rank - 1), Rows.along(right, right.rank - 2)]
    elif node.op == "ReduceSum" and (axes := given[0].axes(node.inputs[0])):
        summed = (axis for axis in axes if node.inputs[0].shape[axis] != 1)
        found = [given[0]] if _axes_of(node).issuperset(summed) else None
    return found if _agree(found, given) else None


def _agree(found: Sequence[Rows | None] | None, given: Mapping[int, Rows]) -> bool:
    return found is not None and all(rows == found[i] for i, rows in given.items())


def _axes_of(node: Node) -> set[int]:
    """The axes along which one of the `_ALONG_AXES` works."""
    if node.op == "Pad":
        return {axis for axis, pair in enumerate(node.attrs["pads"]) if not all(map(is_zero, pair))}
    axes = node.attrs["axes"] if node.op in REDUCTIONS else [node.attrs["axis"]]
    return {axis % node.output.rank for axis in axes}
