"""Lowers the ops that write to computed positions, so that no two threads write the same element.

Atomic additions of floats would make results differ from run to run.
"""

import functools
import operator
from pathlib import Path

from poptorch_like.compiler.backends.cuda import tiling
from poptorch_like.compiler.backends.cuda.kernels import HAND_WRITTEN, kernel_source
from poptorch_like.compiler.backends.cuda.printer import CUDA_C
from poptorch_like.compiler.backends.cuda.tiling import WARP, ceil_div
from poptorch_like.compiler.codegen.expressions import memory_type, value_type
from poptorch_like.compiler.codegen.statements import COMBINERS
from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.composites import fold
from poptorch_like.ops.ir.opset import source_of
from poptorch_like.ops.ir.size import always, gcd, hint, varies

_SCATTER = Path(__file__).with_name("scatter.cuh").read_text()
_WARPS = tiling.FULL_GRID * tiling.THREADS // WARP
_LEAST_PART = 32
"""The fewest indices that are worth a partial result."""
_MOST_OVERLAPS = 64
"""The most terms of one element for which a Fold is written out."""


def overlap_and_add(graph: Graph) -> Graph:
    """Afterwards a Fold is a sum of padded slices, in which each element gathers its own terms."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value:
        (x,), out, strides = inputs, node.output, node.attrs["strides"]
        order = sorted(range(x.rank), key=lambda axis: -hint(strides[axis]))
        dims = [(x.shape[axis], strides[axis]) for axis in order if x.shape[axis] != 1]
        if not all(stride > 0 for _, stride in dims) or _overlaps(dims) > _MOST_OVERLAPS:
            return fold(g, node, inputs)  # type: ignore[return-value]
        # The last axis is a run of the result's elements. It takes in one more axis at a time.
        x = g.reshape(g.transpose(x, order), [*(size for size, _ in dims), 1])
        for _, stride in reversed(dims):
            x = _merged_with_run(g, x, stride)
        offset = node.attrs["offset"]
        return g.reshape(g.pad(x, [(offset, out.numel - offset - x.numel)]), out.shape)

    return rewritten(graph, {"Fold"}, rewrite)


def _overlaps(dims: list[tuple[int, int]]) -> int:
    terms, length = 1, 1
    for size, stride in reversed(dims):
        terms *= min(ceil_div(hint(length), hint(stride)), hint(size))
        length += (size - 1) * stride
    return terms


def _merged_with_run(g: Builder, x: Value, stride: int) -> Value:
    """`[..., count, length]` as `[..., total]`: the sum of `count` runs, `stride` apart."""
    *outer, count, length = x.shape
    total, chunks = (count - 1) * stride + length, ceil_div(hint(length), hint(stride))
    unpadded = [(0, 0)] * len(outer)
    if always(count, chunks):
        runs = (g.reshape(g.slice(x, len(outer), i, 1), (*outer, length)) for i in range(count))
        terms = [
            g.pad(run, [*unpadded, (i * stride, total - length - i * stride)])
            for i, run in enumerate(runs)
        ]
        return functools.reduce(operator.add, terms)
    # The same chunk of each run overlaps no other. `max` guards that the chunks cover a run.
    x = g.pad(x, [*unpadded, (0, 0), (0, max(chunks * stride - length, 0))])
    slices = (g.slice(x, x.rank - 1, i * stride, stride) for i in range(chunks))
    terms = [
        g.pad(chunk, [*unpadded, (i, chunks - 1 - i), (0, 0)]) for i, chunk in enumerate(slices)
    ]
    return g.slice(
        g.reshape(functools.reduce(operator.add, terms), (*outer, -1)), len(outer), 0, total
    )


def call_scatters(graph: Graph) -> Graph:
    """Afterwards each IndexAdd, IndexCopy and ScatterElements is a call of `scatter.cuh`."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value:
        (base, indices, source), out = inputs, node.output
        wide = out.dtype if node.op == "IndexCopy" else tiling.word_type(out.dtype)
        base, source = g.cast(base, wide), g.cast(source, wide)
        axis = node.attrs.get("axis", 0)
        indices = g.where(indices < 0, indices + out.shape[axis], indices)
        if node.op != "ScatterElements":
            op = "Add" if node.op == "IndexAdd" else "Replace"
            batch = (g.unsqueeze(x, 0) for x in (base, indices, source))
            return g.cast(g.reshape(_scattered(g, op, *batch), out.shape), out.dtype)
        # The indices may cover only a corner of the other axes. The kernel skips those of -1.
        pads = [
            (0, (n - m) * (i != axis))
            for i, (n, m) in enumerate(zip(out.shape, indices.shape, strict=True))
        ]
        moved = [
            g.move_axis(x, axis, out.rank - 1)
            for x in (base, g.pad(indices, pads, -1), g.pad(source, pads))
        ]
        base, indices, source = (g.reshape(x, (-1, x.shape[-1], 1)) for x in moved)
        op = COMBINERS[node.attrs.get("reduction", "none")] or "Replace"
        result = g.reshape(_scattered(g, op, base, indices, source), moved[0].shape)
        return g.cast(g.move_axis(result, out.rank - 1, axis), out.dtype)

    return rewritten(graph, {"IndexAdd", "IndexCopy", "ScatterElements"}, rewrite)


def _scattered(g: Builder, op: str, base: Value, indices: Value, source: Value) -> Value:
    """`source[batch, count, columns]` combined into `base[batch, rows, columns]`."""
    (batch, rows, columns), count = base.shape, source.shape[1]
    lanes = gcd(columns, 16 // base.dtype.itemsize)
    across = batch * ceil_div(columns, WARP * lanes)
    # A small table has too few rows to share out, so the source is shared out too.
    parts = min(_WARPS // 4 // hint(across * rows), hint(count) // max(_LEAST_PART, 4 * hint(rows)))
    if op == "Add" and batch == 1 and parts > 1 and not varies(rows):
        extra = [(0, 0), (0, ceil_div(count, parts) * parts - count)]
        indices = g.reshape(g.pad(g.reshape(indices, (1, count)), extra, -1), (parts, -1))
        source = g.reshape(g.pad(source, [*extra, (0, 0)]), (parts, -1, columns))
        zeros = g.full((parts, rows, columns), 0, base.dtype)
        return base + g.sum(_scattered(g, op, zeros, indices, source), [0])
    down = ceil_div(_WARPS, hint(across))
    if not varies(rows):
        down = min(down, ceil_div(rows * hint(columns), WARP))
    span = ceil_div(rows, down)
    fill, element = source_of(base).number, memory_type(base.dtype)
    inputs = [indices, source] if fill is not None else [indices, source, base]
    index = value_type(indices.dtype)
    arguments = (
        "nullptr" if fill is not None else f"global<{element}>(a.pointers[2])",
        CUDA_C.literal(fill or 0, base.dtype),
        f"global<{index}>(a.pointers[0])",
        f"global<{element}>(a.pointers[1])",
        f"global<{element}>(a.pointers[{len(inputs)}])",
    )
    sizes = (batch, rows, count, columns, span)
    call = f"    scatter<{op}, {element}, {index}, {lanes}>({', '.join(arguments)}, a.sizes);"
    name, text = kernel_source(_SCATTER, call, len(inputs) + 1, len(sizes))
    blocks = ceil_div(across * ceil_div(rows, span) * WARP, tiling.THREADS)
    attrs = {"name": name, "source": text, "blocks": blocks, "threads": tiling.THREADS}
    attrs |= {"scatters_onto": 2} if fill is None else {}
    return g.op(HAND_WRITTEN, inputs, base.shape, base.dtype, sizes=sizes, **attrs)
