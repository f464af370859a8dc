"""Chooses the matmuls that generated kernels compute, and lays out their right-hand sides.

ONNX Runtime keeps the large plain ones, whose operands it packs on each run, unless ours is the
quicker on this processor. Kernels take those whose weight can be packed once, and those that gain
from fusing with their neighbours or from reading views in place: batched, small, and over a
convolution's windows.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from poptorch_like.compiler.backends.cpu.prepack import read_only_values
from poptorch_like.compiler.codegen.index import Index, Loop, source_position, with_splits
from poptorch_like.compiler.passes.in_place import memory_of
from poptorch_like.compiler.passes.layout import transposed_order
from poptorch_like.compiler.passes.manager import rewritten, sole_users
from poptorch_like.compiler.passes.matmul import swap_last, widened
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.ir.opset import VIEWS, source_of
from poptorch_like.ops.ir.scan import CARRIED, OUTER, invariant_values
from poptorch_like.ops.ir.size import always, ceiling_divide, divides, hint, varies
from poptorch_like.ops.registry import HALF_TYPES

_SMALL = 1 << 22
"""Multiplications up to which a plain matmul is ours."""
_FEW_ROWS = 128
"""With no more rows than this, ONNX Runtime spends a large share on packing a transposed weight."""
_REUSED = 4
"""A weight in so many matmuls, as in an RNN, is packed once for all of them."""
_NEAR = 128
"""The longest step between the rows of a right-hand side that is read where it lies."""
_TRANSPOSED_BY_COPY = 1 << 14
"""The elements from which a result is transposed back in blocks, so that its readers vectorise."""
_MAX_LOOPS = 12
_AVX2_LANES, _ROWS_PER_THREAD, _LEAST_SIDE = 16, 128, 256
_TALL, _LEAST_NARROW_SIDE = 512, 16


class Target(NamedTuple):
    lanes: int
    """The columns of a panel."""
    read_only: Collection[str]
    """The weights that can be packed once, ahead of the calls."""
    takes_large: bool = False
    """Whether kernels take the large plain matmuls too, since they run on other threads."""
    multiplies_pairs: bool = False
    """Whether the processor has an instruction for bfloat16."""
    threads: int = 1


def _strides(x: Value) -> list[tuple[Loop, int]] | None:
    """The loops over `x`, innermost first, with their steps in the memory behind its views."""

    def locate(index: Index) -> Index:
        value = x
        while value.node is not None and value.node.op in VIEWS:
            index, value = source_position(value.node, index), value.node.inputs[0]
        return index

    _, loops, index = with_splits({x.numel, *contiguous_strides(x.shape)}, locate)
    steps = dict(index.terms)
    if len(loops) > _MAX_LOOPS or not set(steps) <= set(loops) or source_of(x).number is not None:
        return None
    return [(loop, steps.get(loop, 0)) for loop in reversed(loops)]


def _copied(g: Builder, x: Value) -> Value:
    return g.op("Identity", [x], x.shape)


def _readable(g: Builder, left: Value) -> Value:
    """`left`, or a copy if it has no strides, or if a cache line holds one element of a matrix."""
    steps, matrix = _strides(left), hint(math.prod(left.shape[-2:]))
    if steps is None or any(step == 1 and hint(loop.stride) >= matrix > 1 for loop, step in steps):
        return _copied(g, left)
    return left


def _is_windowed(x: Value) -> bool:
    while x.node is not None and x.node.op in VIEWS:
        if x.node.op == "Strided" and x.shape != x.node.inputs[0].shape:
            return True
        x = x.node.inputs[0]
    return False


def _panels(g: Builder, right: Value, lanes: int, *, must_copy: bool = False) -> Value:
    """`[*batch, depth, columns]` as `[*batch, panels, depth, lanes]`, a view if that may do."""
    if (node := right.made_by("Expand")) and node.inputs[0].shape[-2:] == right.shape[-2:]:
        shared = _panels(g, node.inputs[0], lanes, must_copy=must_copy)
        return g.expand(shared, right.shape[:-2] + shared.shape[-3:])
    *batch, depth, columns = right.shape
    lanes = lanes // 2 if always(columns, lanes // 2) else lanes
    padded = g.pad(
        right, [(0, 0)] * (right.rank - 1) + [(0, ceiling_divide(columns, lanes) * lanes - columns)]
    )
    split = g.reshape(padded, (*batch, depth, -1, lanes))
    panels = g.move_axis(split, len(batch) + 1, len(batch))
    steps = _strides(padded)
    if steps is not None and len(steps) > 1 and not must_copy:
        (across, along_row), (down, along_column) = steps[:2]
        is_matrix = (across.size, down.size) == (padded.shape[-1], depth)
        if is_matrix and along_row == 1 and 0 <= hint(along_column) <= _NEAR and _strides(panels):
            return panels
    return _copied(g, panels)


def _layout_cycles(right: Value, lanes: int, rows: int) -> float:
    """Roughly what it costs to lay `right` out, and to multiply the lanes that pad it."""
    steps = _strides(right)
    distinct = min(right.numel_hint, source_of(right).numel_hint)
    copying = distinct * (0.25 if steps and steps[0][1] == 1 else 0.6)
    columns = hint(right.shape[-1])
    # A size that varies is padded by half a vector on average.
    padding = lanes // 4 if varies(right.shape[-1]) else -columns % (lanes // 2)
    return copying + right.numel_hint / columns * padding * rows / 14


def _is_ours_quicker(sides: Sequence[int], target: Target) -> bool:
    """With AVX2 or AVX-512 ours is 6 to 20% quicker if it has rows enough to repay the packing.

    The packed copy must be no larger than a tensor that the matmul handles anyway.
    """
    rows, depth, columns = sides
    # Threads cannot share out few columns, so a narrow matmul needs rows that split evenly.
    is_tall = hint(rows) >= _TALL and divides(target.threads, rows)
    least = _LEAST_NARROW_SIDE if is_tall and target.lanes > _AVX2_LANES else _LEAST_SIDE
    rows, depth, columns = map(hint, sides)
    has_rows = rows >= max(_ROWS_PER_THREAD * target.threads, min(depth, columns))
    return target.lanes >= _AVX2_LANES and has_rows and min(rows, depth, columns) >= least


def _by_panels(
    g: Builder, left: Value, right: Value, lanes: int, *, must_copy: bool = False
) -> Value:
    """The matmul in a kernel. With `must_copy`, the right-hand side is packed for many uses."""
    left = _readable(g, left)
    shape = (*left.shape[:-1], right.shape[-1])
    panels = _panels(g, right, lanes, must_copy=must_copy)
    return g.op("PanelMatMul", [left, panels], shape, torch.float32)


def _by_transposed_panels(g: Builder, left: Value, right: Value, lanes: int) -> Value:
    """The same, where the kernel computes the transpose of the result."""
    result = swap_last(g, _by_panels(g, swap_last(g, right), swap_last(g, left), lanes))
    is_copied = result.rank == 2 and result.numel_hint >= _TRANSPOSED_BY_COPY
    return _copied(g, result) if is_copied else result


def _copies_less_transposed(g: Builder, left: Value, right: Value, lanes: int, uses: int) -> bool:
    """The left-hand side is read where it lies, so a large weight is better off there."""
    rows, columns = hint(left.shape[-2]), hint(right.shape[-1])
    straight = _layout_cycles(right, lanes, rows) / uses**2
    result = hint(math.prod(left.shape[:-1]) * right.shape[-1])
    transposing = _layout_cycles(swap_last(g, left), lanes, columns) + result
    return transposing < straight and not _is_windowed(left)


def choose_matmuls(graph: Graph, target: Target) -> Graph:
    """Afterwards each float matmul that a kernel should compute is a PanelMatMul."""
    users, read_only, lanes = graph.users(), read_only_values(graph, target.read_only), target.lanes
    invariant = invariant_values(graph) if any(x.startswith(OUTER) for x in graph.inputs) else ()
    carried = {value for port, value in graph.inputs.items() if port.startswith(CARRIED)}

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        out, weight = node.output, node.inputs[1]
        if out.dtype not in (torch.float32, *HALF_TYPES):
            return None
        has_pairs = node.op == "PairMatMul"
        # The backward pass widens half operands again, so that it is those that are kept.
        g.origin = node.origin._replace(recomputed=node.origin.recomputed or node.origin.backward)
        left, right = inputs if has_pairs else (widened(g, x) for x in inputs)
        g.origin = node.origin
        *batch, rows, columns = map(hint, out.shape)

        is_large = min(rows, columns) >= _LEAST_SIDE and right.numel_hint > _SMALL
        if weight in invariant and is_large and weight.dtype == torch.float32:
            return None  # A packed copy for the whole loop would cost memory, and save little time.
        is_reused = len(users[weight]) >= _REUSED and rows <= _FEW_ROWS and not batch
        if read_only.get(weight) or is_reused or weight in invariant:
            return g.cast(_by_panels(g, left, right, lanes, must_copy=True), out.dtype)

        transpose = _copies_less_transposed(g, left, right, lanes, len(users[weight]))
        in_kernel = _by_transposed_panels if transpose else _by_panels
        if has_pairs or math.prod(batch) > 1 or _is_windowed(left):
            return g.cast(in_kernel(g, left, right, lanes), out.dtype)
        if rows < 4 and right.numel_hint > _SMALL // 64:
            return None  # So few rows would not repay packing the right-hand side.

        sides = (left.shape[-2], *right.shape[-2:])
        is_quicker = target.takes_large or _is_ours_quicker(sides, target)
        if not (is_quicker or batch) and _is_ours_quicker(sides[::-1], target):
            return g.cast(_by_transposed_panels(g, left, right, lanes), out.dtype)
        is_small = hint(out.numel * left.shape[-1]) <= _SMALL
        spares_packing = transpose and rows <= _FEW_ROWS and transposed_order(right) is not None
        # A kernel adds each part of its result to a loop's sum, so the result never exists whole.
        is_summed = any(x in carried for user in users[out] for x in user.inputs)
        if is_quicker or is_small or spares_packing or is_summed:
            return g.cast(in_kernel(g, left, right, lanes), out.dtype)
        return None

    return rewritten(graph, {"MatMul", "PairMatMul"}, rewrite)


def fold_biases(graph: Graph) -> Graph:
    """Afterwards a PanelMatMul adds its own bias, so it may write straight to where that goes."""
    sole = sole_users(graph)

    def can_fold(node: Node, side: int) -> bool:
        x, bias, columns = node.inputs[side], node.inputs[1 - side], node.output.shape[-1:]
        matmul = memory_of(x).made_by("PanelMatMul")
        if not matmul or len(matmul.inputs) > 2 or not {x, matmul.output} <= sole.keys():
            return False
        is_row = bias.shape[-1:] == (bias.numel,) == columns == matmul.output.shape[-1:]
        # Anything else is computed later than the matmul, or is worth no memory of its own.
        return is_row and x.shape == node.output.shape and memory_of(bias).node is None

    sides = {n: i for n in graph.nodes if n.op == "Add" for i in (0, 1) if can_fold(n, i)}

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        if node not in sides:
            return None
        matmul, bias = memory_of(inputs[sides[node]]), memory_of(inputs[1 - sides[node]])
        assert matmul.node is not None
        g.origin = matmul.node.origin
        biased = g.op("PanelMatMul", [*matmul.node.inputs, bias], matmul.shape, matmul.dtype)
        return g.reshape(biased, node.output.shape)

    return rewritten(graph, {node.op for node in sides}, rewrite)
