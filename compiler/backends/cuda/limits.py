"""Keeps nodes within the ranks and sizes for which ONNX Runtime's own CUDA kernels are right."""

import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, Shape, Value
from poptorch_like.ops.ir.opset import POINTWISE, REDUCTIONS
from poptorch_like.ops.ir.size import varies
from poptorch_like.options.errors import Error

_MOST_AXES, _MOST_ELEMENTS = 8, 2**31 - 1
_THREADS = 256
_COUNTS_AXES = {
    *POINTWISE,
    *REDUCTIONS,
    *("Expand", "Pad", "Slice", "Transpose", "GatherElements", "ScatterElements"),
}
_COUNTS_IN_64_BITS = {"Reshape", "Identity", "MatMul", "Gemm", "com.microsoft::FusedMatMul"}
"""These are views, plain copies and calls of cuBLAS."""
_FIX = "Generated kernels have no such limit, and `python -m poptorch_like doctor` checks them."


def merge_axes(graph: Graph) -> Graph:
    """Afterwards a node of over 8 axes has merged the neighbouring ones that it treats alike."""
    if not any(map(_has_too_many_axes, graph.nodes)):
        return graph
    return Builder().rebuild(
        graph, lambda g, n, x: _merged(g, n, x) if _has_too_many_axes(n) else None
    )


def _has_too_many_axes(node: Node) -> bool:
    return node.op in _COUNTS_AXES and node.output.rank > _MOST_AXES


def _merged(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
    x, out, attrs = inputs[0], node.output, node.attrs
    axes = range(out.rank)
    if node.op in POINTWISE or node.op == "Expand":
        shapes = [(1,) * (out.rank - each.rank) + each.shape for each in inputs]
        runs = _runs(out.shape, [tuple(shape[i] == 1 for shape in shapes) for i in axes])
        operands = [g.reshape(v, _sizes(s, runs)) for v, s in zip(inputs, shapes, strict=True)]
        result = g.op(node.op, operands, _sizes(out.shape, runs), out.dtype, **attrs)
    elif node.op in REDUCTIONS:
        runs = _runs(x.shape, [i in attrs["axes"] for i in axes])
        reduced = [i for i, run in enumerate(runs) if run[0] in attrs["axes"]]
        result = g.reduce(node.op, g.reshape(x, _sizes(x.shape, runs)), reduced)
    elif node.op == "Pad":
        runs = _runs(out.shape, [i if any(attrs["pads"][i]) else None for i in axes])
        pads = [attrs["pads"][run[0]] for run in runs]
        result = g.pad(g.reshape(x, _sizes(x.shape, runs)), pads, inputs[1])
    elif node.op == "Slice":
        axis = attrs["axis"]
        x = g.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], -1))
        result = g.slice(x, 1, attrs["start"], attrs["count"], attrs["step"])
    elif node.op == "Transpose":
        result = _transposed_in_steps(g, x, attrs["perm"])
    else:
        return None
    return g.reshape(result, out.shape)


def _runs(shape: Shape, treatments: Sequence[Hashable]) -> list[list[int]]:
    """The axes that are longer than one, in runs of neighbours with the same treatment."""
    long = (axis for axis, size in enumerate(shape) if size != 1)
    return [list(run) for _, run in itertools.groupby(long, treatments.__getitem__)]


def _sizes(shape: Shape, runs: list[list[int]]) -> Shape:
    return tuple(math.prod(shape[axis] for axis in run) for run in runs)


def _transposed_in_steps(g: Builder, x: Value, perm: Sequence[int]) -> Value:
    """Each step brings one axis to its position, and sees only four axes."""
    order, shape = list(range(x.rank)), x.shape
    for position, axis in enumerate(perm):
        now = order.index(axis)
        parts = order[:position], order[position:now], [axis], order[now + 1 :]
        x = g.transpose(g.reshape(x, _sizes(shape, list(parts))), (0, 2, 1, 3))
        order.insert(position, order.pop(now))
    return x


def cover_tails(graph: Graph) -> Graph:
    """Afterwards no kernel leaves elements unwritten because it sizes its grid in float32."""
    ops = {"Gather", "Pad", "Transpose"}
    if not any(node.op in ops and _loses_tail(node.output.numel) for node in graph.nodes):
        return graph
    return rewritten(graph, ops, _in_covered_parts)


def _loses_tail(elements: int) -> bool:
    if varies(elements) and elements <= 2**24:
        return False
    return math.ceil(float(np.float32(elements)) / _THREADS) * _THREADS < elements


def _in_covered_parts(g: Builder, node: Node, inputs: list[Value]) -> Value:
    """The node's value, in halves along its longest axis until each is of a safe size."""
    out = node.output
    if not _loses_tail(out.numel):
        return g.copy(node, inputs)[0]
    if node.op == "Pad":
        return padded_by_concat(g, inputs[0], inputs[1], node.attrs["pads"])
    axis = out.shape.index(max(out.shape))
    operand, source_axis = _source_of(node, axis)
    halves = []
    for start, end in itertools.pairwise((0, out.shape[axis] // 2, out.shape[axis])):
        operands = list(inputs)
        operands[operand] = g.slice(inputs[operand], source_axis, start, end - start)
        shape = (*out.shape[:axis], end - start, *out.shape[axis + 1 :])
        half = g.op(node.op, operands, shape, out.dtype, **node.attrs).node
        assert half is not None
        halves.append(_in_covered_parts(g, half, operands))
    return g.concat(halves, axis)


def _source_of(node: Node, axis: int) -> tuple[int, int]:
    """The operand, and its axis, that an axis of a Gather's or a Transpose's result comes from."""
    if node.op == "Transpose":
        return 0, node.attrs["perm"][axis]
    first, indexed = node.attrs["axis"], node.inputs[1].rank
    if first <= axis < first + indexed:
        return 1, axis - first
    return 0, axis if axis < first else axis - indexed + 1


def padded_by_concat(g: Builder, x: Value, fill: Value, pads: Sequence[tuple[int, int]]) -> Value:
    for axis, sizes in enumerate(pads):
        before, after = (
            g.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), fill, x.dtype) for size in sizes
        )
        x = g.concat([before, x, after], axis)
    return x


def refuse_beyond_limits(graph: Graph) -> Graph:
    """Raises for a node that the provider's kernels would fail on, or silently get wrong."""
    for node in graph.nodes:
        values = (*node.inputs, *node.outputs)
        largest = max(values, key=lambda value: value.numel_hint)
        if node.op not in _COUNTS_IN_64_BITS and any(x.numel > _MOST_ELEMENTS for x in values):
            problem, fix = "2^31 elements or more", "Use smaller micro-batches."
        elif _has_too_many_axes(node):
            problem, fix = f"over {_MOST_AXES} axes", "Reshape it to fewer axes."
        else:
            continue
        raise Error(
            f"ONNX Runtime's CUDA kernel for {node.op} cannot take a tensor of shape "
            f"{list(largest.shape)}, which has {problem}.",
            node.origin.source,
            f"{fix} {_FIX}",
        )
    return graph
