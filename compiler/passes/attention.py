"""Attention as matmuls and a softmax: which composites expand, and which scores are recomputed."""

from collections.abc import Callable, Hashable

from poptorch_like.compiler.passes.legalize import expand_composites
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.attention import ATTENTION, ATTENTION_GRAD, Attention
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.ir.opset import POINTWISE
from poptorch_like.ops.ir.size import hint

_CHEAP = POINTWISE | {"Reshape", "Transpose"}
_MOST_BETWEEN = 24
"""The operators from the scores to their softmax."""
_LONG = 4
"""With this many keys for each feature of a head, the scores outweigh the other activations."""


def expand_attention(graph: Graph, is_fused: Callable[[Node], bool] = lambda node: False) -> Graph:
    """Afterwards attention is in matmuls and a softmax, except for the nodes that will be fused.

    A fused kernel draws a dropout mask of its own. So the passes of one attention, with their
    recomputed copies, stay whole only if all of them can, and if nothing else draws their mask.
    """
    nodes = {n: Attention.of(n) for n in graph.nodes if n.op in (ATTENTION, ATTENTION_GRAD)}
    if not nodes:
        return graph

    def family(each: Attention) -> Hashable:
        return each.query.shape[:3], each.key.shape[2], each.query.dtype, each.dropout

    users, expanded = graph.users(), set()
    for node, each in nodes.items():
        # The mask's hash applies the key's second word to every element.
        is_drawn = any(
            user not in nodes and user.output.numel > 2 for user in users[each.rng_key[1]]
        )
        if family(each) not in expanded and ((each.dropout and is_drawn) or not is_fused(node)):
            expanded.add(family(each))

    def stays(node: Node) -> bool:
        is_attention = node.op in (ATTENTION, ATTENTION_GRAD)
        return not is_attention or family(Attention.of(node)) not in expanded

    return expand_composites(graph, stays)


def afresh(g: Builder, x: Value) -> Value:
    """A view of `x` as it is, whose readers the builder cannot merge with readers of `x`."""
    return g.op("Strided", [x], x.shape, strides=contiguous_strides(x.shape), offset=0)


def _scores_behind(x: Value, seen: set[Value], room: int = _MOST_BETWEEN) -> list[Node]:
    """The nodes from a batched matmul to `x`, if only scaling and masking lie between."""
    node = x.node
    if node is None or x in seen or not room:
        return []
    seen.add(x)
    if node.op == "MatMul" and x.rank > 2:
        return [node]
    if node.op in POINTWISE or node.op == "Reshape":
        for operand in node.inputs:
            if operand.numel == x.numel and (chain := _scores_behind(operand, seen, room - 1)):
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
        if node.op == "Softmax" and (chain := _scores_behind(node.inputs[0], set())):
            head_size, keys = chain[0].inputs[1].shape[-2:]
            if hint(keys) >= _LONG * hint(head_size):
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
