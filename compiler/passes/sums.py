"""Replaces autograd's sums of gradients, taken term by term, with one operation where it can."""

from collections.abc import Callable, Sequence

from poptorch_like.compiler.passes.manager import sole_users
from poptorch_like.compiler.passes.matmul import swap_last
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.opset import source_of
from poptorch_like.ops.ir.size import always, hint
from poptorch_like.ops.registry import HALF_TYPES


def join_sums(graph: Graph) -> Graph:
    """Afterwards a sum of thin matmuls, as for an RNN's weights, is one matmul.

    A sum of zero-padded slices that do not overlap is a concatenation.
    """
    sole = sole_users(graph)
    terms: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        addends = _addends(node, sole)
        parts = [x.node for x in addends if x.node and x in sole and x.shape == node.output.shape]
        if len(parts) == 2:
            terms[node.output] = [t for part in parts for t in terms.pop(part.output, [part])]
    forms = {total: form for total, summed in terms.items() if (form := _form_for(summed, sole))}
    operands: dict[Node, list[Value]] = {}

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        operands[node] = inputs
        form = forms.get(node.output)
        return form(g, terms[node.output], operands) if form else None

    return Builder().rebuild(graph, rewrite) if forms else graph


def scatter_onto_sums(graph: Graph) -> Graph:
    """Afterwards a tied embedding's rows are added straight to its other gradient."""
    sole = sole_users(graph)
    scatters = {
        sole[node.output]: node
        for node in graph.nodes
        if node.op == "IndexAdd" and node.origin.backward and source_of(node.inputs[0]).number == 0
        if node.output in sole and sole[node.output].op == "Add"
        if all(x.shape == node.output.shape for x in sole[node.output].inputs)
    }

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        if node not in scatters:
            return None
        scattered, other = inputs if node.inputs[0].node is scatters[node] else inputs[::-1]
        assert scattered.node is not None
        return g.op("IndexAdd", [other, *scattered.node.inputs[1:]], other.shape)

    return Builder().rebuild(graph, rewrite) if scatters else graph


def _addends(node: Node, sole: dict[Value, Node]) -> Sequence[Value]:
    """The operands of an addition. One in half precision is a float32 Add between casts."""
    if node.op == "Cast" and node.inputs[0] in sole and (add := node.inputs[0].made_by("Add")):
        casts = (x.made_by("Cast") for x in add.inputs if x in sole)
        sources = (cast.inputs[0] for cast in casts if cast)
        return [x for x in sources if x.dtype == node.output.dtype and x.dtype in HALF_TYPES]
    return node.inputs if node.op == "Add" else ()


def _form_for(terms: list[Node], sole: dict[Value, Node]) -> Callable[..., Value | None] | None:
    if len(terms) > 2 and all(_is_thin_matmul(term, sole) for term in terms):
        return _one_matmul
    return _concatenated if all(t.op == "Pad" and t.inputs[1].number == 0 for t in terms) else None


def _is_thin_matmul(term: Node, sole: dict[Value, Node]) -> bool:
    if term.op == "Transpose" and term.inputs[0] in sole and term.inputs[0].node:
        term = term.inputs[0].node
    is_matrix = term.op == "MatMul" and term.output.rank == 2
    return is_matrix and hint(term.inputs[0].shape[1]) < min(map(hint, term.output.shape))


def _one_matmul(g: Builder, terms: list[Node], operands: dict[Node, list[Value]]) -> Value:
    lefts, rights = [], []
    # Autograd meets the terms last first; in forward order they match the forward pass's stacks.
    for term in reversed(terms):
        transposed = term.inputs[0].node if term.op == "Transpose" else None
        a, b = operands[transposed or term]
        lefts.append(b if transposed else swap_last(g, a))
        rights.append(swap_last(g, a) if transposed else b)
    return g.matmul(swap_last(g, _stacked(g, lefts)), _stacked(g, rights))


def _stacked(g: Builder, matrices: list[Value]) -> Value:
    """The matrices' rows, stacked as an RNN stacks its steps where possible, to share that work."""
    if len({matrix.shape for matrix in matrices}) > 1:
        return g.concat(matrices, 0)
    return g.reshape(g.concat([g.unsqueeze(x, 1) for x in matrices], 1), (-1, matrices[0].shape[1]))


def _concatenated(g: Builder, terms: list[Node], operands: dict[Node, list[Value]]) -> Value | None:
    axes = {axis for term in terms for axis, pad in enumerate(term.attrs["pads"]) if any(pad)}
    if len(axes) != 1:
        return None
    axis, parts, end = axes.pop(), [], 0
    for term in sorted(terms, key=lambda term: hint(term.attrs["pads"][axis][0])):
        start, part = term.attrs["pads"][axis][0], operands[term][0]
        if not always(end, start):
            return None
        gap = [start - end if i == axis else size for i, size in enumerate(part.shape)]
        parts += [g.full(gap, 0, part.dtype), part]
        end = start + part.shape[axis]
    joined = g.concat(parts, axis)
    rest = terms[0].output.shape[axis] - end
    return g.pad(joined, [(0, rest * (i == axis)) for i in range(joined.rank)])
