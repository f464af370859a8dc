"""Chooses the attention that is expanded into matmuls and a softmax, and that which stays whole."""

from collections.abc import Callable, Hashable

from poptorch_like.compiler.passes.legalize import expand_composites
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.attention import ATTENTION, ATTENTION_GRAD, Attention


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


def unrepeated(g: Builder, x: Value) -> Value | None:
    """One head for each group, if `x` is `repeat_interleave` of those, or a cast of that."""
    source = cast.inputs[0] if (cast := x.made_by("Cast")) else x
    merge = source.made_by("Reshape")
    repeat = merge.inputs[0].made_by("Expand") if merge else None
    if repeat is None or repeat.output.rank != 5:
        return None
    batch, heads, *rest = x.shape
    groups = repeat.output.shape[1]
    if (
        repeat.inputs[0].shape != (batch, groups, 1, *rest)
        or heads != groups * repeat.output.shape[2]
    ):
        return None
    return g.cast(g.reshape(repeat.inputs[0], (batch, groups, *rest)), x.dtype)
