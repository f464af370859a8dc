"""Gives the grouped matmuls of routed experts to `c/groups.c`, which reads each group in place."""

import torch

from poptorch_like.compiler.backends.cpu import pairs
from poptorch_like.compiler.backends.cpu.panels import Target
from poptorch_like.compiler.backends.cpu.routines import RoutineCall
from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.opset import GROUPED
from poptorch_like.ops.ir.size import ceiling_divide, hint
from poptorch_like.ops.registry import compute_type

_CHUNK = 128
"""How many rows of a group are multiplied at a time. It is a whole number of panels."""
_PAIRED_CHUNK = 512
"""How many are paired at a time for a weight's gradient."""
_TASKS_PER_THREAD = 4
"""Groups differ in size, so there must be tasks left for a thread that has had small ones."""
_LEAST_PART = 96


def calls_routine(node: Node) -> bool:
    return node.op in GROUPED and node.output.dtype == torch.float32


def lay_out_groups(graph: Graph, target: Target) -> Graph:
    """Afterwards half types sum in float32, and a weight gradient's right side is in panels."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        out, lanes = node.output, target.lanes
        if compute_type(out.dtype) != torch.float32:
            return None
        left, right, ends = inputs
        in_pairs = target.multiplies_pairs and out.dtype == torch.bfloat16
        if node.op == "GroupedWeightGrad":
            left, right = g.cast(left, torch.float32), g.cast(right, torch.float32)
            rows, columns = right.shape
            padded = g.pad(right, [(0, 0), (0, ceiling_divide(columns, lanes) * lanes - columns)])
            right = g.transpose(g.reshape(padded, (rows, -1, lanes)), (1, 0, 2))
        elif in_pairs:
            block, axis = pairs.block_for(left.shape[1]), 1 + node.attrs["transposed"]
            left, right = pairs.paired(g, left, 1, block), pairs.paired(g, right, axis, block)
        else:
            left, right = g.cast(left, torch.float32), g.cast(right, torch.float32)
        attrs = {**node.attrs, "in_pairs": in_pairs}
        sums = g.op(node.op, [left, right, ends], out.shape, torch.float32, **attrs)
        return g.cast(sums, out.dtype)

    return rewritten(graph, GROUPED, rewrite)


def routine_call(node: Node, threads: int) -> RoutineCall:
    """A task takes one group, and one part of the rows of its matrix as that is multiplied."""
    (left, right, ends), out = node.inputs, node.output
    (rows, depth), groups, width = left.shape, ends.numel, out.shape[1]
    wanted = ceiling_divide(_TASKS_PER_THREAD * threads, hint(groups)) if threads > 1 else 1
    parts = max(min(wanted, hint(width) // _LEAST_PART), 1)
    part = ceiling_divide(width, parts)
    in_pairs = node.attrs["in_pairs"]
    if node.op == "GroupedWeightGrad":
        routine, chunk, depth = "grouped_weight_gradient", _PAIRED_CHUNK, out.shape[2]
        scratch = 2 * chunk * (width + right.shape[0] * right.shape[2]) * in_pairs
    else:
        routine, chunk, scratch = "grouped_matmul", _CHUNK, 4 * _CHUNK * (depth + part)
    routine = "paired_" * in_pairs + routine
    fields = (groups, parts, rows, depth, width, part, chunk, node.attrs.get("transposed", 0))
    shape = f"const GroupedShape shape = {{{', '.join(map(str, fields))}}};"
    return RoutineCall(f"{shape}\n{routine}(&shape, t, p);", groups * parts, scratch)
