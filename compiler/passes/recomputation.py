"""Has the backward pass compute again those activations that cost more to keep than to compute."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence, Set
from typing import NamedTuple

import torch

from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.opset import POINTWISE, VIEWS, source_of
from poptorch_like.ops.ir.size import hint
from poptorch_like.ops.registry import HALF_TYPES

_CHEAP = POINTWISE | {"Reshape", "Transpose"}
_MOST_BETWEEN = 24
"""The operators from the scores to their softmax."""
_LONG = 4
"""With this many keys for each feature of a head, the scores outweigh the other activations."""
_LARGE = 2**18
"""The elements from which an activation leaves the cache before the backward pass reads it."""
_MOST_OPERATORS = 24

_Activations = dict[Value, Sequence[Value]]
"""In running order, each with the others that it follows from element by element, if any."""


class _Expression(NamedTuple):
    """How a value follows, element by element, from activations that are kept anyway."""

    kept: frozenset[Value]
    operators: frozenset[Node] = frozenset()


def recompute_activations(graph: Graph, costly: Container[str]) -> Graph:
    """Afterwards the backward pass keeps the operands of an activation function, not its results.

    Of attention it keeps only the softmax, and for long sequences only the queries and keys.
    """
    forward = [node for node in graph.nodes if not node.origin.backward]
    if len(forward) == len(graph.nodes):
        return graph
    recomputed = set(_of_attention(forward))
    readers = (node for node in graph.nodes if node.origin.backward or node in recomputed)
    needed = {source_of(x) for node in readers for x in node.inputs}
    activations = _large_activations([node for node in forward if node not in recomputed])
    needed |= _shared_sources(activations, needed)
    recomputed.update(_pointwise(activations, needed, costly))
    return _with_copies(graph, recomputed) if recomputed else graph


def halves_activation(node: Node) -> bool:
    """Whether this casts a computed value to a half type, in which it is the cheapest to keep."""
    if node.op != "Cast" or node.output.dtype not in HALF_TYPES:
        return False
    return node.inputs[0].dtype == torch.float32 and source_of(node.inputs[0]).node is not None


def _of_attention(forward: Sequence[Node]) -> set[Node]:
    recomputed: set[Node] = set()
    kept: set[Value] = set()
    for node in forward:
        if node.op == "Softmax" and (chain := _scores_behind(node.inputs[0], set())):
            head_size, keys = chain[0].inputs[1].shape[-2:]
            if hint(keys) >= _LONG * hint(head_size):
                recomputed.update([*chain, node])
            else:
                kept.add(node.output)
        elif node.op in _CHEAP and any(x in kept or x.node in recomputed for x in node.inputs):
            recomputed.add(node)
    return recomputed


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


def _large_activations(forward: Sequence[Node]) -> _Activations:
    found: _Activations = {}
    for node in forward:
        if node.output.numel_hint < _LARGE or not node.inputs:
            continue
        if (node.op not in POINTWISE and node.op not in VIEWS) or halves_activation(node):
            found.update(dict.fromkeys(node.outputs, ()))
        # Without such operands it follows from weights, positions or small values, as a mask does.
        elif operands := [x for x in node.inputs if x in found]:
            found[node.output] = operands
    return found


def _shared_sources(activations: _Activations, needed: Set[Value]) -> set[Value]:
    """The values from each of which several needed ones follow. Each is kept in their place."""
    sources: dict[Value, Value] = {}
    for value, operands in activations.items():
        first, *others = {sources[x] for x in operands} or {value}
        sources[value] = value if others else first
    counts = Counter(sources[value] for value in needed & sources.keys())
    return {source for source, count in counts.items() if count > 1}


def _pointwise(
    activations: _Activations, needed: Set[Value], costly: Container[str]
) -> Iterator[Node]:
    """The nodes whose results follow, element by element, from earlier `needed` values."""
    expressions: dict[Value, _Expression] = {}
    for value, operands in activations.items():
        assert value.node is not None
        if operands and (found := _joined(value.node, [*map(expressions.get, operands)], costly)):
            expressions[value] = found
            if found.operators:
                yield value.node
        elif value in needed:
            expressions[value] = _Expression(frozenset([value]))


def _joined(
    node: Node, operands: Sequence[_Expression | None], costly: Container[str]
) -> _Expression | None:
    """The expression for the node's result, unless that is better kept."""
    known = [each for each in operands if each]
    if len(known) < len(operands):
        return None
    kept = frozenset[Value]().union(*(each.kept for each in known))
    operators = frozenset[Node]().union(*(each.operators for each in known))
    operators |= {node} if node.op in POINTWISE else set()
    # Reading two tensors in place of one pays only for a gated activation function.
    is_costly = any(each.op in costly for each in operators)
    if len(kept) > 1 + is_costly or len(operators) > _MOST_OPERATORS:
        return None
    return _Expression(kept, operators)


def _with_copies(graph: Graph, recomputed: Container[Node]) -> Graph:
    """The backward pass reads its own copies of these nodes, each made where it is first read."""
    operands: dict[Node, list[Value]] = {}
    copies: dict[Value, Value] = {}

    def again(g: Builder, node: Node) -> list[Value]:
        for old in node.inputs:
            if old.node and old.node in recomputed and old not in copies:
                copies[old] = g.copy(old.node, again(g, old.node))[0]
        return [copies.get(old, new) for old, new in zip(node.inputs, operands[node], strict=True)]

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        operands[node] = inputs
        if not node.origin.backward or not any(x.node in recomputed for x in node.inputs):
            return None
        g.origin = node.origin._replace(recomputed=True)
        inputs, g.origin = again(g, node), node.origin
        return g.copy(node, inputs)

    return Builder().rebuild(graph, rewrite)
