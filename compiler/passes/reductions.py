"""Rewrites reductions into forms that fuse, vectorise and split among threads."""

import functools
import itertools
import math

import torch

from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.opset import REDUCTIONS
from poptorch_like.ops.ir.size import always, divides, hint, may_exceed
from poptorch_like.ops.registry import compute_type

_UNROLLED = 9
_LARGE = 8192
_LONGEST = 2048
_PARTS, _PART_SIZE = 32, 1 << 16


def open_softmax(graph: Graph) -> Graph:
    """Afterwards a softmax is written as its reductions, so that its neighbours fuse with them."""
    return rewritten(graph, ("Softmax", "LogSoftmax"), _opened)


def reshape_reductions(graph: Graph) -> Graph:
    """Afterwards a reduction of a few terms is unrolled, and one down the rows is split."""
    return rewritten(graph, REDUCTIONS, _reshaped)


def _opened(g: Builder, node: Node, inputs: list[Value]) -> Value:
    x = g.cast(inputs[0], compute_type(inputs[0].dtype))
    axes = [node.attrs["axis"] % node.output.rank]
    shifted = x - g.reduce("ReduceMax", x, axes)
    powers = g.apply("Exp", shifted)
    total = g.sum(powers, axes)
    result = powers * (1 / total) if node.op == "Softmax" else shifted - g.apply("Log", total)
    return g.cast(result, node.output.dtype)


def _reshaped(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
    if node.output.dtype.itemsize < 4:
        return None
    x, axes = inputs[0], node.attrs["axes"]
    if always(math.prod(x.shape[axis] for axis in axes), _UNROLLED):
        return unrolled(g, node.op, x, axes)
    leading = len(list(itertools.takewhile(lambda size: size == 1, node.output.shape)))
    rows, rest = math.prod(x.shape[:leading]), x.shape[leading:]
    parts = _even_parts(
        x.shape[:leading], min(max(_PARTS, x.numel_hint // _PART_SIZE), hint(rows) // 8)
    )
    if x.numel_hint < _LARGE or parts == 1:
        return _without_drift(g, node.op, x, axes)
    inner = (1, *(axis - leading + 2 for axis in axes if axis >= leading))
    partial = _without_drift(g, node.op, g.reshape(x, (parts, rows // parts, *rest)), inner)
    combine = unrolled if always(parts, _UNROLLED) else _without_drift
    return g.reshape(combine(g, node.op, partial, (0,)), node.output.shape)


def _without_drift(g: Builder, op: str, x: Value, axes: tuple[int, ...]) -> Value:
    """A long float32 sum runs in double. Along rows it is spread over a vector's lanes."""
    terms = math.prod(x.shape[axis] for axis in axes)
    is_along_rows = x.rank - 1 in axes and hint(x.shape[-1]) >= 8
    if (
        op == "ReduceSum"
        and x.dtype == torch.float32
        and may_exceed(terms, _LONGEST * (1 + 7 * is_along_rows))
    ):
        return g.cast(g.sum(g.cast(x, torch.float64), axes), x.dtype)
    return g.reduce(op, x, axes)


def unrolled(g: Builder, op: str, x: Value, axes: tuple[int, ...]) -> Value:
    """The reduction as pointwise operations on slices."""
    terms = [x]
    for axis in axes:
        terms = [g.slice(term, axis, i, 1) for term in terms for i in range(x.shape[axis])]
    return functools.reduce(functools.partial(g.apply, REDUCTIONS[op]), terms)


def _even_parts(sizes: tuple[int, ...], most: int) -> int:
    """The most parts, up to `most`, whose borders respect those of the axes."""
    parts = 1
    for size in sizes:
        if hint(parts * size) > most:
            fitting = (n for n in range(1, most // hint(parts) + 1) if divides(n, size))
            return parts * max(fitting, default=1)
        parts *= size
    return parts
