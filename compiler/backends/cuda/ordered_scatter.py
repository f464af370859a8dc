"""Makes the scatters of ONNX Runtime's own CUDA kernels repeat bit for bit.

They add floats atomically, in an order that varies. So the indices are sorted first, and the terms
of each index are combined by a scan, which leaves the kernel one term for each element.
"""

import torch

from poptorch_like.compiler.backends.cuda.sort import bitonic_sort
from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, Value

_COMBINERS = {"add": ("Add", -0.0), "mul": ("Mul", 1.0)}
"""The op of each reduction that rounds, and the term that changes no bit of the result."""


def order_scatters(graph: Graph) -> Graph:
    """Afterwards no ScatterElements combines two floats other than neutral ones into an element."""
    return rewritten(graph, {"ScatterElements"}, _ordered)


def _ordered(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
    (base, indices, source), axis = inputs, node.attrs.get("axis", 0)
    count = source.shape[axis]
    if node.attrs.get("reduction") not in _COMBINERS or not base.dtype.is_floating_point:
        return None
    op, neutral = _COMBINERS[node.attrs["reduction"]]
    indices, order = _sorted_along(g, indices, axis, base.shape[axis])
    terms = g.op("GatherElements", [source, g.expand(order, source.shape)], source.shape, axis=axis)

    def shifted(x: Value, distance: int, fill: float) -> Value:
        return g.pad(
            x, [(distance, -distance) if i == axis else (0, 0) for i in range(x.rank)], fill
        )

    for distance in (1 << i for i in range((count - 1).bit_length())):
        is_same = indices.eq(shifted(indices, distance, -1))
        terms = g.apply(op, g.where(is_same, shifted(terms, distance, neutral), neutral), terms)
    terms = g.where(indices.eq(shifted(indices, -1, -1)), neutral, terms)
    return g.copy(node, [base, g.expand(indices, source.shape), terms])[0]


def _sorted_along(g: Builder, indices: Value, axis: int, size: int) -> list[Value]:
    """The indices in order, and where each came from. Axes that only repeat them keep size one."""
    rank, count = indices.rank, indices.shape[axis]
    if expand := indices.made_by("Expand"):
        shape = [1] * (rank - expand.inputs[0].rank) + list(expand.inputs[0].shape)
        indices = g.reshape(expand.inputs[0], shape)
        indices = g.expand(indices, (*shape[:axis], count, *shape[axis + 1 :]))
    moved = g.move_axis(g.cast(indices, torch.int64), axis, rank - 1)
    rows = g.reshape(g.where(moved < 0, moved + size, moved), (-1, count))
    results = bitonic_sort(g, rows, count, descending=False)
    return [g.move_axis(g.reshape(x, moved.shape), rank - 1, axis) for x in results]
