"""Chooses the products that generated kernels compute, and lays out their right-hand sides.

ONNX Runtime keeps the large plain ones. Kernels take those that gain from fusing with their
neighbours or from reading views in place: batched, small, and over a convolution's windows.
"""

import math

import torch

from poptorch_like.compiler.kernels.coverage import source_of
from poptorch_like.compiler.kernels.index import VIEWS, Index, Loop, source_position
from poptorch_like.compiler.kernels.statements import with_cuts
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.registry import HALF_TYPES

import os

_SMALL = int(os.environ.get("SMALL", 1 << 22))
"""Multiplications up to which a plain product is ours."""
_NEAR = 128
"""The longest step between the rows of a right-hand side that is read where it lies."""
_MAX_LOOPS = 12


def _strides(x: Value) -> list[tuple[Loop, int]] | None:
    """The loops over `x`, innermost first, with their steps in the memory behind its views."""

    def locate(index: Index) -> Index:
        value = x
        while value.node is not None and value.node.op in VIEWS:
            value, index = value.node.inputs[0], source_position(value.node, index)
        return index

    _, loops, index = with_cuts({x.numel, *contiguous_strides(x.shape)}, locate)
    steps = dict(index.terms)
    if len(loops) > _MAX_LOOPS or not set(steps) <= set(loops) or source_of(x).number is not None:
        return None
    return [(loop, steps.get(loop, 0)) for loop in reversed(loops)]


def _copied(g: Builder, x: Value) -> Value:
    return g.op("Identity", [x], x.shape)


def _is_windowed(x: Value) -> bool:
    while x.node is not None and x.node.op in VIEWS:
        if x.node.op == "Strided":
            return True
        x = x.node.inputs[0]
    return False


def _panels(g: Builder, right: Value, lanes: int) -> Value:
    """`[*batch, depth, columns]` as `[*batch, panels, depth, lanes]`, a view if that is as fast."""
    *batch, depth, columns = right.shape
    padded = g.pad(right, [(0, 0)] * (right.rank - 1) + [(0, -columns % lanes)])
    split = g.reshape(padded, (*batch, depth, -1, lanes))
    panels = g.move_axis(split, len(batch) + 1, len(batch))
    steps = _strides(padded)
    if steps is not None and len(steps) > 1:
        (across, along_row), (down, along_column) = steps[:2]
        is_matrix = (across.size, down.size) == (padded.shape[-1], depth)
        if is_matrix and along_row == 1 and 0 <= along_column <= _NEAR and _strides(panels):
            return panels
    return _copied(g, panels)


def choose_products(graph: Graph, lanes: int) -> Graph:
    """Afterwards each float product that a kernel should compute is a PanelProduct."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        out = node.output
        if node.op != "MatMul" or out.dtype not in (torch.float32, *HALF_TYPES):
            return None
        left, right = inputs
        is_batched = math.prod(out.shape[:-2]) > 1
        if not (is_batched or _is_windowed(left) or out.numel * left.shape[-1] <= _SMALL):
            return None
        left, right = g.cast(left, torch.float32), g.cast(right, torch.float32)
        # Laying out the right-hand side costs a pass over it, so the smaller side goes there.
        swap = [*range(out.rank - 2), out.rank - 1, out.rank - 2]
        turned = (
            not _is_windowed(left)
            and _cost(g, g.transpose(left, swap), lanes, out.shape[-1]) + out.numel
            < _cost(g, right, lanes, out.shape[-2]) / (1 + len(users[node.inputs[1]]) // 4) ** 2
        )
        if turned:
            left, right = g.transpose(right, swap), g.transpose(left, swap)
        left = left if _strides(left) is not None else _copied(g, left)
        shape = (*left.shape[:-1], right.shape[-1])
        product = g.op("PanelProduct", [left, _panels(g, right, lanes)], shape)
        return g.cast(g.transpose(product, swap) if turned else product, out.dtype)

    users = graph.users()
    return Builder().rebuild(graph, rewrite)


def _cost(g: Builder, right: Value, lanes: int, rows: int) -> float:
    """Rough cycles to lay `right` out, and to multiply the lanes that pad it."""
    steps = _strides(right)
    layout = right.numel * (0.25 if steps and steps[0][1] == 1 else 1)
    return layout + right.numel / right.shape[-1] * (-right.shape[-1] % lanes) * rows / 14
