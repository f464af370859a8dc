"""Finds the part of an attention mask that is known when compiling, such as its causal part."""

import math

from poptorch_like.ops.ir import Value
from poptorch_like.ops.ir.opset import VIEWS

MOST_EVALUATED = 1 << 27
"""The elements of the largest mask that is computed when compiling."""


def constant_part(x: Value, constants: set[Value]) -> Value | None:
    """A constant bias or boolean mask of the shape of `x`, which hides only what `x` hides too."""
    g, node = x.g, x.node
    if x in constants or node is None:
        return x if node else None
    first, *others = node.inputs
    is_float = first.dtype.is_floating_point
    if (node.op == "Add" and is_float) or node.op == "And":
        parts = [part for y in node.inputs if (part := constant_part(y, constants)) is not None]
        both = g.apply(node.op, *parts) if len(parts) == 2 else next(iter(parts), None)
        return None if both is None else g.expand(both, x.shape)
    is_rounding = node.op == "Cast" and is_float and x.dtype.is_floating_point
    is_conversion = node.op == "Where" and [y.number for y in others] == [0, -math.inf]
    if node.op in VIEWS or is_rounding or is_conversion:
        inner = constant_part(first, constants)
        return None if inner is None else g.copy(node, [inner, *others])[0]
    return None
