"""Prepares bfloat16 matmuls for the instruction that multiplies two pairs and adds them in float32.

Two elements along the depth become one word of 32 bits, so a matmul of pairs is laid out like one
of floats that is half as deep. Any two will do if both sides agree, and taking them half a block
apart keeps the loops that make the pairs contiguous.
"""

import torch

from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.size import ceiling_divide, divides, gcd, hint

LEAST_DEPTH = 8
_BLOCK = 64
_VIEWS = ("Reshape", "Transpose", "Expand", "Slice")


def pair_matmuls(graph: Graph) -> Graph:
    """Afterwards each matmul whose operands are exact in bfloat16 multiplies pairs."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        left, right = (in_bfloat16(g, x) for x in inputs)
        depth = inputs[0].shape[-1]
        if left is None or right is None or hint(depth) < LEAST_DEPTH:
            return None
        block = block_for(depth)
        pairs = paired(g, left, left.rank - 1, block), paired(g, right, right.rank - 2, block)
        return g.cast(g.matmul(*pairs), node.output.dtype)

    has_bfloat16 = any(value.dtype == torch.bfloat16 for value in graph.values())
    return rewritten(graph, {"MatMul"}, rewrite) if has_bfloat16 else graph


def in_bfloat16(g: Builder, x: Value) -> Value | None:
    """`x` in bfloat16, if it is that or has been widened from it."""
    node = x.node
    if x.dtype != torch.float32 or node is None:
        return x if x.dtype == torch.bfloat16 else None
    if node.op == "Cast":
        return node.inputs[0] if node.inputs[0].dtype == torch.bfloat16 else None
    source = in_bfloat16(g, node.inputs[0]) if node.op in _VIEWS else None
    return None if source is None else g.copy(node, [source])[0]


def block_for(depth: int) -> int:
    """The stretch of the depth whose two halves are paired. A half should fill a vector."""
    block = gcd(depth, _BLOCK)
    return block if block >= _BLOCK // 2 else 2 * ceiling_divide(depth, 2)


def paired(g: Builder, x: Value, axis: int, block: int) -> Value:
    """The pairs of `x` along `axis`, which is padded with a zero if its size is odd."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if node := x.made_by("Expand"):  # A matrix that a batch shares is paired once.
        source = g.reshape(
            node.inputs[0], (1,) * (x.rank - node.inputs[0].rank) + node.inputs[0].shape
        )
        if source.shape[axis] == size:
            shared = paired(g, source, axis, block)
            return g.expand(shared, (*before, shared.shape[axis], *after))
    if not divides(block, size):
        x = g.pad(x, [(0, block - size if i == axis else 0) for i in range(x.rank)])
    blocks = g.reshape(x, (*before, -1, 2, block // 2, *after))
    halves = [g.reshape(g.slice(blocks, axis + 1, i, 1), (*before, -1, *after)) for i in (0, 1)]
    return g.op("Pair", halves, halves[0].shape, torch.uint32)
