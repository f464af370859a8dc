"""Gives the grouped matmuls of routed experts to `c/groups.c`, which reads each group in place."""

import torch

from poptorch_like.compiler.backends.cpu.panels import Target
from poptorch_like.compiler.backends.cpu.routines import RoutineCall
from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.opset import GROUPED
from poptorch_like.ops.ir.size import ceiling_divide, hint
from poptorch_like.ops.registry import compute_type

_CHUNK = 128
"""How many rows of a group are multiplied at a time. It is a whole number of panels."""
_TASKS_PER_THREAD = 4
"""Groups differ in size, so there must be tasks left for a thread that has had small ones."""
_LEAST_PART = 96


def calls_routine(node: Node) -> bool:
    return node.op in GROUPED and node.output.dtype == torch.float32


def lay_out_groups(graph: Graph, target: Target) -> Graph:
    """Afterwards half types compute in float32, and a weight gradient's right side is in panels."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        out, lanes = node.output, target.lanes
        if compute_type(out.dtype) != torch.float32:
            return None
        left, right = (g.cast(x, torch.float32) for x in inputs[:2])
        if node.op == "GroupedWeightGrad":
            rows, columns = right.shape
            padded = g.pad(right, [(0, 0), (0, ceiling_divide(columns, lanes) * lanes - columns)])
            right = g.transpose(g.reshape(padded, (rows, -1, lanes)), (1, 0, 2))
        return g.cast(g.op(node.op, [left, right, inputs[2]], out.shape, **node.attrs), out.dtype)

    return rewritten(graph, GROUPED, rewrite)


def routine_call(node: Node, threads: int) -> RoutineCall:
    """A task takes one group, and one part of the rows of its matrix as that is multiplied."""
    (left, _, ends), out = node.inputs, node.output
    (rows, depth), groups, width = left.shape, ends.numel, out.shape[1]
    wanted = ceiling_divide(_TASKS_PER_THREAD * threads, hint(groups)) if threads > 1 else 1
    parts = max(min(wanted, hint(width) // _LEAST_PART), 1)
    part = ceiling_divide(width, parts)
    if node.op == "GroupedWeightGrad":
        routine, depth, scratch = "grouped_weight_gradient", out.shape[2], 0
    else:
        routine, scratch = "grouped_matmul", 4 * _CHUNK * (depth + part)
    fields = (groups, parts, rows, depth, width, part, _CHUNK, node.attrs.get("transposed", 0))
    shape = f"const GroupedShape shape = {{{', '.join(map(str, fields))}}};"
    return RoutineCall(f"{shape}\n{routine}(&shape, t, p);", groups * parts, scratch)
