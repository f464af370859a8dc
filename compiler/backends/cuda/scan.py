"""Lowers CumSum to scans of short blocks, each then raised by the sum of the blocks before it.

That takes linear time. ONNX Runtime's own CUDA kernel adds up each prefix afresh.
"""

from collections.abc import Callable
from pathlib import Path

import torch

from poptorch_like.compiler.backends.cuda.kernels import HAND_WRITTEN, kernel_source
from poptorch_like.compiler.backends.cuda.tiling import (
    THREADS,
    WARP,
    ceil_div,
    likely,
    next_power_of_two,
    word_type,
)
from poptorch_like.compiler.codegen.expressions import value_type
from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.size import hint

_SCAN = Path(__file__).with_name("scan.cuh").read_text()

RowScan = Callable[[Builder, Value], Value]
"""The running sums of each row of a matrix."""


def call_scans(graph: Graph) -> Graph:
    """Afterwards each CumSum is made of calls of `scan.cuh`."""
    return _with_row_scan(graph, _by_warps, block=32 * WARP)


def shorten_scans(graph: Graph) -> Graph:
    """Afterwards each CumSum is so short that its quadratic cost does not matter."""
    return _with_row_scan(graph, _by_provider, block=64)


def _with_row_scan(graph: Graph, scan: RowScan, block: int) -> Graph:
    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        x, last = inputs[0], inputs[0].rank - 1
        if inputs[1].number is None or any(node.attrs.values()):
            return None  # A user's own node, reversed or exclusive.
        axis = int(inputs[1].number) % x.rank
        moved = g.move_axis(x, axis, last)
        rows = g.reshape(moved, (-1, x.shape[axis]))
        rows = g.cast(rows, word_type(rows.dtype))
        sums = g.reshape(_in_blocks(g, rows, scan, block), moved.shape)
        return g.cast(g.move_axis(sums, last, axis), x.dtype)

    return rewritten(graph, {"CumSum"}, rewrite)


def _in_blocks(g: Builder, x: Value, scan: RowScan, block: int) -> Value:
    rows, length = x.shape
    if hint(length) <= block:  # A scan is right for any length.
        return scan(g, x)
    padded = g.pad(x, [(0, 0), (0, ceil_div(length, block) * block - length)])
    sums = g.reshape(scan(g, g.reshape(padded, (-1, block))), (rows, -1, block))
    totals = g.reshape(g.slice(sums, 2, block - 1, 1), (rows, -1))
    # Shifted, not subtracted: an infinite total would give NaN.
    before = g.pad(_in_blocks(g, totals, scan, block), [(0, 0), (1, -1)])
    return g.slice(g.reshape(sums + g.unsqueeze(before, 2), (rows, -1)), 1, 0, length)


def _by_provider(g: Builder, x: Value) -> Value:
    return g.op("CumSum", [x, g.scalar(1, torch.int64)], x.shape)


def _by_warps(g: Builder, x: Value) -> Value:
    (rows, length), element = x.shape, value_type(x.dtype)
    lanes = min(next_power_of_two(likely(length)), WARP)
    pointers = ", ".join(f"global<{element}>(a.pointers[{i}])" for i in range(2))
    name, source = kernel_source(_SCAN, f"    scan_rows({pointers}, a.sizes);", 2, 3)
    grid = {"blocks": ceil_div(rows * lanes, THREADS), "threads": THREADS}
    return g.op(
        HAND_WRITTEN, [x], x.shape, name=name, source=source, sizes=(rows, length, lanes), **grid
    )
