"""Convolutions as matmuls over their patches, for a target that has no kernel for them."""

import math

from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.composites import conv_windows
from poptorch_like.ops.ir.windows import channels_first, channels_last
from poptorch_like.ops.registry import compute_type


def convolutions_as_matmuls(graph: Graph) -> Graph:
    """Afterwards there is no Conv or ConvTranspose. The result may hold composites."""
    return rewritten(graph, AS_MATMULS, lambda g, node, x: AS_MATMULS[node.op](g, node, x))


def _filters(g: Builder, node: Node, weight: Value) -> Value:
    """The weight as `[group, taps * channels, filter]`."""
    groups = node.attrs["group"]
    rows = g.reshape(channels_last(g, weight), (groups, weight.shape[0] // groups, -1))
    return g.transpose(rows, (0, 2, 1))


def _conv(g: Builder, node: Node, inputs: list[Value]) -> Value:
    (x, weight), shape, groups = inputs, node.output.shape, node.attrs["group"]
    patches = conv_windows(node, x.shape, shape, weight.shape).unfold(g, channels_last(g, x))
    patches = g.reshape(patches, (-1, math.prod(weight.shape[2:]), groups, weight.shape[1]))
    rows = g.reshape(g.move_axis(patches, 2, 0), (groups, patches.shape[0], -1))
    result = g.move_axis(g.matmul(rows, _filters(g, node, weight)), 0, 1)
    return channels_first(g, g.reshape(result, (shape[0], *shape[2:], shape[1])))


def _conv_transpose(g: Builder, node: Node, inputs: list[Value]) -> Value:
    shape, groups = node.output.shape, node.attrs["group"]
    # The taps are summed after the matmul, so its result must not be rounded to half precision.
    x, weight = (g.cast(each, compute_type(each.dtype)) for each in inputs)
    rows = g.move_axis(g.reshape(channels_last(g, x), (-1, groups, x.shape[1] // groups)), 1, 0)
    result = g.matmul(rows, g.transpose(_filters(g, node, weight), (0, 2, 1)))
    patches = g.move_axis(g.reshape(result, (*rows.shape[:2], -1, weight.shape[1])), 0, 2)
    taps = g.reshape(patches, (shape[0], *x.shape[2:], *weight.shape[2:], shape[1]))
    summed = conv_windows(node, shape, x.shape, weight.shape).fold(g, taps)
    return channels_first(g, g.cast(summed, node.output.dtype))


AS_MATMULS = {"Conv": _conv, "ConvTranspose": _conv_transpose}
