"""Moves the transposes that only reorder rows, as around attention's heads, out of fusion's way."""

import math

from poptorch_like.compiler.passes.in_place import memory_of
from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.opset import REDUCTIONS
from poptorch_like.ops.ir.size import divides, hint

_LEAST_ROW_BYTES = 32


def moves_whole_rows(transpose: Node) -> bool:
    """Whether the last axis stays, and is long enough to be read or written well in any order."""
    out = transpose.output
    is_long = hint(out.shape[-1]) * out.dtype.itemsize >= _LEAST_ROW_BYTES
    return bool(transpose.attrs["perm"][-1] == out.rank - 1 and is_long)


def reorder_rows_last(graph: Graph) -> Graph:
    """Afterwards rows are cast before they are reordered, and not reordered to be reduced.

    So both happen in the kernel that computes the rows, which can write them in any order.
    """

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        (x,), out = inputs, node.output
        transpose = memory_of(x).made_by("Transpose")
        if transpose is None or not moves_whole_rows(transpose):
            return None
        rows, perm = transpose.inputs[0], transpose.attrs["perm"]
        if node.op == "Cast":
            return g.reshape(g.transpose(g.cast(rows, out.dtype), perm), out.shape)
        moved = max(i for i, axis in enumerate(perm) if axis != i) + 1
        first_kept = next((i for i, n in enumerate(out.shape) if n != 1), x.rank)
        is_down_columns = node.attrs["axes"][-1] < first_kept
        if is_down_columns and divides(out.numel, math.prod(rows.shape[moved:])):
            return g.reduce(node.op, g.reshape(rows, x.shape), node.attrs["axes"])
        return None

    return rewritten(graph, {"Cast", *REDUCTIONS}, rewrite)
