"""Decides which nodes the CPU's kernels can compute, and which values are materialized."""

from collections.abc import Hashable

import torch

from poptorch_like.compiler.codegen.body import INLINABLE
from poptorch_like.compiler.passes.in_place import memory_of, scatters_in_place
from poptorch_like.compiler.passes.layout import transposed_order
from poptorch_like.compiler.passes.recomputation import halves_activation
from poptorch_like.ops.ir import Graph, Node, Value
from poptorch_like.ops.ir.opset import POINTWISE, VIEWS, OpClass, ops_of, source_of
from poptorch_like.ops.registry import HALF_TYPES

_ACCUMULATING = ops_of(OpClass.REDUCTION, OpClass.SCATTER)
_ASSEMBLED = ops_of(OpClass.COPY) | {"PanelMatMul"}
SCALAR_ONLY = frozenset(
    {"Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"}
    | {"Pow", "Mod"}
)
COSTLY = SCALAR_ONLY | {"Exp", "Log", "Tanh", "Erf", "Sqrt"}

_MAX_REPEATS = 6
"""How often a cheap value may be computed again to save its memory."""
_MAX_REDONE = 5
"""The longest chain of operations that counts as cheap."""
_MAX_DEPTH = 60
_LARGE_TRANSPOSE = 1 << 16
"""The elements from which a transpose is a copy of its own."""


def fusible(node: Node) -> bool:
    dtype = node.output.dtype
    if any(value.numel == 0 for value in (*node.inputs, *node.outputs)):
        return False
    if node.op in _ACCUMULATING:
        plain = node.attrs.get("reduction") == "none"
        return plain or dtype not in (*HALF_TYPES, torch.bool)
    if node.op in ("Sin", "Cos"):
        # ONNX Runtime has these in vector form, and the C library does not.
        return node.output.numel_hint < 4096
    return node.op in INLINABLE or node.op in _ASSEMBLED


def materialized_values(graph: Graph) -> set[Value]:
    """The values that are written to memory. The others are computed wherever they are needed.

    Walking back from the outputs, each value learns how often it would be computed. A `demand`
    maps each distinct way that it is reached to the number of elements asked for that way.
    """
    generated, in_place = _generated(graph), scatters_in_place(graph)
    materialized = {*graph.inputs.values(), *graph.outputs.values()}
    demands: dict[Value, dict[Hashable, int]] = {value: {} for value in graph.values()}
    depth: dict[Value, int] = dict.fromkeys(demands, 0)
    redone: dict[Value, int] = dict.fromkeys(demands, 0)
    for node in reversed(graph.nodes):
        out = node.output
        if not fusible(node):
            materialized.update(value for value in node.outputs if value.number is None)
            materialized.update(x for x in map(memory_of, node.inputs) if x.number is None)
            continue
        if node.op == "PanelMatMul" or node in in_place:
            materialized.update(map(source_of, node.inputs))
        if node.op == "Identity" and "port" in node.attrs:
            # A write in place is a plain copy, so that it reads no state that others overwrite.
            materialized.update(
                x for x in map(memory_of, node.inputs) if source_of(x).number is None
            )
        if (
            transposed_order(out)
            and (inner := memory_of(node.inputs[0]).node)
            and inner.op in POINTWISE
        ):
            # Under such a view every operand would be read against the order of its memory.
            # A plain copy is transposed in blocks, which repays a second pass once it is large.
            is_large = out.numel_hint >= _LARGE_TRANSPOSE and out.dtype.itemsize == 4
            if out not in generated and (is_large or not _is_cheap(inner, generated)):
                materialized.update(inner.outputs)
        repeats = sum(demands[out].values()) / out.numel_hint
        # A Reshape is its input's memory (`memory_of`), so a long chain is split at that input.
        if node.op not in INLINABLE or (depth[out] > _MAX_DEPTH and node.op != "Reshape"):
            materialized.add(out)
        elif repeats > 1 and not _is_free(node):
            cheap = out in generated or (_is_cheap(node, generated) and redone[out] < _MAX_REDONE)
            if not cheap or repeats > _MAX_REPEATS:
                materialized.add(out)
        if out in materialized:
            count = max(x.numel_hint for x in (out, *node.inputs[: node.op in _ACCUMULATING]))
            demands[out], depth[out], redone[out], repeats = {out: count}, 0, 0, 1
        for position, x in enumerate(node.inputs):
            in_step = x.numel == out.numel and (node.op in POINTWISE or node.op == "Reshape")
            for way, count in demands[out].items():
                asked = count if node.op in INLINABLE else x.numel_hint
                demands[x][way if in_step else (way, node, position)] = asked
            depth[x] = max(depth[x], depth[out] + 1)
            redone[x] = max(redone[x], redone[out] + (repeats > 1 and node.op not in VIEWS))
        del demands[out]
    return materialized


def _is_free(node: Node) -> bool:
    """Views and positions cost nothing beyond the address arithmetic that a load needs too."""
    source = node.inputs[0].node if node.op == "Cast" else node
    return node.op in VIEWS or (source is not None and source.op in ("Range", "Size"))


def _generated(graph: Graph) -> set[Value]:
    """Values made from positions and scalars alone, such as a dropout mask."""
    found: set[Value] = set()
    for node in graph.nodes:
        simple = node.op in INLINABLE and node.op not in COSTLY and node.output.numel != 1
        if simple and all(x in found or x.numel == 1 for x in node.inputs):
            found.add(node.output)
    return found


def _is_cheap(node: Node, generated: set[Value]) -> bool:
    """Whether computing it again reads no more memory than loading it would."""
    large = {x for x in node.inputs if x.numel == node.output.numel and x not in generated}
    if halves_activation(node):
        return False
    divides = node.op == "Div" and node.inputs[1].number is None
    return node.op in POINTWISE and node.op not in COSTLY and not divides and len(large) <= 1
