"""Layout propagation: keeps tensors in the order that they already have in memory.

A convolution's result is a transposed view of a channels-last map. The pass moves such
transposes past the nodes that follow, until they cancel against the next convolution's.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from poptorch_like.compiler.passes.manager import rewritten, sole_users
from poptorch_like.ops.ir import Builder, Graph, Node, Operand, Shape, TensorType, Value
from poptorch_like.ops.ir.graph import broadcast, contiguous_strides, inverse
from poptorch_like.ops.ir.size import by_magnitude, divides


def transposed_order(x: Value) -> Shape | None:
    """The permutation of a transposed view whose innermost axis is not that of its memory."""
    node = x.made_by("Transpose")
    if node is None:
        return None
    perm: Shape = node.attrs["perm"]
    real = [axis for axis, size in zip(perm, x.shape, strict=True) if size != 1]
    return perm if real[-1] != max(real) else None


def keep_layouts(graph: Graph) -> Graph:
    """Afterwards transposes come as late as they can, but a Concat is written in the order read."""
    if not any(node.op == "Transpose" for node in graph.nodes):
        return graph
    sole = sole_users(graph)
    operands: dict[Node, list[Value]] = {}

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        if node.op == "Concat":
            operands[node] = inputs
            return None
        # Each transpose counts as new, so that the builder looks at what reads it.
        joined = concat_in_order(g, node) if node.inputs[0] in sole else None
        return g.transpose(inputs[0], node.attrs["perm"]) if joined is None else joined

    def concat_in_order(g: Builder, node: Node) -> Value | None:
        source = node.inputs[0]
        inner = reshape.inputs[0] if (reshape := source.made_by("Reshape")) else source
        concat = inner.made_by("Concat")
        axis = _same_axis(inner.shape, concat.attrs["axis"], source.shape) if concat else None
        if concat is None or axis is None or inner not in sole:
            return None
        perm = node.attrs["perm"]
        # A Concat on the outermost axis cannot be split among tasks.
        if math.prod(source.shape[:axis]) != 1 or perm[-1] != source.rank - 1:
            return None
        shape = (*source.shape[:axis], -1, *source.shape[axis + 1 :])
        parts = [g.transpose(g.reshape(part, shape), perm) for part in operands[concat]]
        return Builder.concat(g, parts, perm.index(axis))

    return rewritten(graph, ("Transpose", "Concat"), rewrite, _LayoutBuilder)


def _same_axis(shape: Shape, axis: int, reshaped: Shape) -> int | None:
    """The axis of `reshaped` that is `axis` of `shape`, if the reshape keeps that one whole."""
    wanted = (shape[axis], contiguous_strides(shape)[axis])
    dims = list(zip(reshaped, contiguous_strides(reshaped), strict=True))
    return dims.index(wanted) if wanted in dims else None


class _LayoutBuilder(Builder):
    def _pointwise(
        self, op: str, values: list[Value], result_type: TensorType, attrs: dict[str, Any]
    ) -> Value:
        perms = [transposed_order(x) for x in values if x.shape == result_type.shape]
        perm = max(filter(None, perms), key=perms.count, default=None)
        if perm is None or perms.count(None) > perms.count(perm):
            return super()._pointwise(op, values, result_type, attrs)
        stored = [
            self.reshape(x, ()) if x.numel == 1 else self._untransposed(x, perm) for x in values
        ]
        result_type = result_type._replace(shape=broadcast(*(x.shape for x in stored)))
        return self.transpose(super()._pointwise(op, stored, result_type, attrs), perm)

    def _untransposed(self, x: Value, perm: Shape) -> Value:
        return self.transpose(self.reshape(x, (1,) * (len(perm) - x.rank) + x.shape), inverse(perm))

    def reduce(self, op: str, x: Value, axes: Iterable[int]) -> Value:
        if perm := transposed_order(x):
            reduced = super().reduce(op, self._untransposed(x, perm), [perm[axis] for axis in axes])
            return self.transpose(reduced, perm)
        return super().reduce(op, x, axes)

    def slice(self, x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
        if perm := transposed_order(x):
            part = super().slice(self._untransposed(x, perm), perm[axis], start, count, step)
            return self.transpose(part, perm)
        return super().slice(x, axis, start, count, step)

    def pad(self, x: Value, pads: Sequence[tuple[int, int]], fill: Operand = 0) -> Value:
        if perm := transposed_order(x):
            moved = [pads[axis] for axis in inverse(perm)]
            return self.transpose(super().pad(self._untransposed(x, perm), moved, fill), perm)
        return super().pad(x, pads, fill)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        perms = [transposed_order(part) for part in parts]
        if perm := max(perms, key=perms.count):
            joined = super().concat([self._untransposed(part, perm) for part in parts], perm[axis])
            return self.transpose(joined, perm)
        return super().concat(parts, axis)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        plain = super().reshape(x, shape)
        node = plain.made_by("Reshape")
        transpose = node.inputs[0].made_by("Transpose") if node else None
        if transpose is None:
            return plain
        memory = transpose.inputs[0]
        dense = contiguous_strides(memory.shape)
        dims = [(memory.shape[axis], dense[axis]) for axis in transpose.attrs["perm"]]
        strides = _view_strides(dims, plain.shape)
        if strides is None:
            return plain
        order = sorted(
            range(plain.rank), key=lambda axis: by_magnitude(strides[axis]), reverse=True
        )
        inner = super().reshape(memory, [plain.shape[axis] for axis in order])
        return self.transpose(inner, inverse(order))


def _view_strides(dims: list[tuple[int, int]], shape: Shape) -> list[int] | None:
    """The strides of `shape` over memory of these (size, stride) pairs, if it needs no copy."""
    dims = [dim for dim in dims if dim[0] != 1]
    strides, left, step = [], 1, dims[-1][1]
    for size in reversed(shape):
        if left == 1 and size != 1:
            left, step = dims.pop()
        while not divides(size, left) and dims and dims[-1][1] == left * step:
            left *= dims.pop()[0]
        if not divides(size, left):
            return None
        strides.append(step)
        left, step = left // size, step * size
    return strides[::-1]
