"""Makes the backward pass recompute attention's score matrices instead of keeping them."""

from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.ir.opset import POINTWISE

_CHEAP = POINTWISE | {"Reshape", "Transpose"}
_LONG = 4
"""With this many keys for each feature of a head, the scores outweigh the other activations."""


def afresh(g: Builder, x: Value) -> Value:
    """A view of `x` as it is, whose readers the builder cannot merge with readers of `x`."""
    return g.op("Strided", [x], x.shape, strides=contiguous_strides(x.shape), offset=0)


def _scores_behind(x: Value) -> list[Node]:
    """The nodes from a batched matmul to `x`, if only scaling and masking lie between."""
    node = x.node
    if node is None or (node.op == "MatMul" and x.rank > 2):
        return [node] if node else []
    if node.op in POINTWISE or node.op == "Reshape":
        for operand in node.inputs:
            if operand.numel == x.numel and (chain := _scores_behind(operand)):
                return [*chain, node]
    return []


def forget_scores(graph: Graph) -> Graph:
    """Afterwards the backward pass reads only the softmax of the scores, and recomputes dropout.

    For long sequences it recomputes the softmax too, from the queries and keys.
    """
    recomputed: set[Node] = set()
    starts: set[Node] = set()
    kept: set[Value] = set()
    for node in (node for node in graph.nodes if not node.origin.backward):
        if node.op == "Softmax" and (chain := _scores_behind(node.inputs[0])):
            head_size, keys = chain[0].inputs[1].shape[-2:]
            if keys >= _LONG * head_size:
                starts.add(chain[0])
                recomputed.update([*chain, node])
            else:
                kept.add(node.output)
        elif node.op in _CHEAP and any(x in kept or x.node in recomputed for x in node.inputs):
            recomputed.add(node)
    if not recomputed:
        return graph
    operands: dict[Node, list[Value]] = {}
    copies: dict[Value, Value] = {}

    def recompute(g: Builder, old: Value, new: Value) -> Value:
        node = old.node
        if node is None or node not in recomputed:
            return new
        if old not in copies:
            pairs = zip(node.inputs, operands[node], strict=True)
            inputs = [afresh(g, y) if x in kept else recompute(g, x, y) for x, y in pairs]
            if node in starts:
                inputs = [afresh(g, x) for x in inputs]
            copies[old] = g.copy(node, inputs)[0]
        return copies[old]

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> list[Value] | None:
        operands[node] = inputs
        if not node.origin.backward:
            return None
        return list(
            g.copy(node, [recompute(g, *pair) for pair in zip(node.inputs, inputs, strict=True)])
        )

    return Builder().rebuild(graph, rewrite)
