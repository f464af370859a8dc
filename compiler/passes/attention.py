"""Lets the backward pass compute attention's score matrices again instead of keeping them."""

from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.graph import POINTWISE, contiguous_strides

_CHEAP = POINTWISE | {"Reshape", "Transpose"}
_LONG = 4
"""With this many keys for each feature of a head, the scores outweigh the other activations."""


def afresh(g: Builder, x: Value) -> Value:
    """A view that changes nothing, but keeps what is computed from it apart from earlier work."""
    return g.op("Strided", [x], x.shape, strides=contiguous_strides(x.shape), offset=0)


def _scores_behind(x: Value) -> list[Node]:
    """The nodes from a batched product to `x`, if only scaling and masking lie between."""
    node = x.node
    if node is None or (node.op == "MatMul" and x.rank > 2):
        return [node] if node else []
    if node.op in POINTWISE or node.op == "Reshape":
        for operand in node.inputs:
            if operand.numel == x.numel and (chain := _scores_behind(operand)):
                return [*chain, node]
    return []


def forget_scores(graph: Graph) -> Graph:
    """Afterwards the backward pass keeps one matrix for each softmax of scores, not its dropout
    too; and for long sequences only the queries and keys."""
    redone: set[Node] = set()
    starts: set[Node] = set()
    kept: set[Value] = set()
    for node in (node for node in graph.nodes if not node.origin.backward):
        if node.op == "Softmax" and (chain := _scores_behind(node.inputs[0])):
            depth, keys = chain[0].inputs[1].shape[-2:]
            if keys >= _LONG * depth:
                starts.add(chain[0])
                redone.update([*chain, node])
            else:
                kept.add(node.output)
        elif node.op in _CHEAP and any(x in kept or x.node in redone for x in node.inputs):
            redone.add(node)
    if not redone:
        return graph
    operands: dict[Node, list[Value]] = {}
    second: dict[Value, Value] = {}

    def again(g: Builder, old: Value, new: Value) -> Value:
        node = old.node
        if node is None or node not in redone:
            return new
        if old not in second:
            pairs = zip(node.inputs, operands[node], strict=True)
            inputs = [afresh(g, y) if x in kept else again(g, x, y) for x, y in pairs]
            if node in starts:
                inputs = [afresh(g, x) for x in inputs]
            second[old] = g.copy(node, inputs)[0]
        return second[old]

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> list[Value] | None:
        operands[node] = inputs
        if not node.origin.backward:
            return None
        return list(
            g.copy(node, [again(g, *pair) for pair in zip(node.inputs, inputs, strict=True)])
        )

    return Builder().rebuild(graph, rewrite)
