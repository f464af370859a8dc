"""Nodes that are not ONNX operators, each with its body in standard ones.

Lowering keeps them whole so that a back end can pick a better form without recognising them.
"""

import math
from collections.abc import Callable

import torch

from poptorch_like.ops.ir.builder import Builder
from poptorch_like.ops.ir.graph import Node, Shape, Value
from poptorch_like.ops.ir.opset import OPS, Body
from poptorch_like.ops.ir.size import always, divides
from poptorch_like.ops.ir.windows import Windows, channels_first, channels_last


def composite(op: str) -> Callable[[Body], Body]:
    """Give an operator of the table its `body(g, node, inputs)`, which may use other composites."""

    def register(body: Body) -> Body:
        OPS[op].body = body
        return body

    return register


def _middle(
    g: Builder, shape: Shape, strides: Shape, offset: int, total: int
) -> tuple[Shape, Value]:
    """A strided view as indices into the middle axis of `[lead, middle, trail]`.

    Leaving out the axes that the view takes whole keeps the indices few.
    """
    dims = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    lead = trail = 1
    if dims and dims[0][0] * dims[0][1] == total:
        last = offset + sum((size - 1) * stride for size, stride in dims[1:])
        if always(last + 1, dims[0][1]):
            lead = dims.pop(0)[0]
    if dims and dims[-1][1] == 1:
        starts = [total // lead, offset, *(stride for _, stride in dims[:-1])]
        if all(divides(dims[-1][0], start) for start in starts):
            trail = dims.pop()[0]
    index = g.scalar(offset // trail, torch.int64)
    for axis, (size, stride) in enumerate(dims):
        index = index + g.iota(size, trailing=len(dims) - axis - 1) * (stride // trail)
    return (lead, total // lead // trail, trail), g.reshape(index, [-1])


@composite("Strided")
def strided(g: Builder, node: Node, inputs: list[Value]) -> Value:
    shape, (x,) = node.output.shape, inputs
    table, index = _middle(g, shape, node.attrs["strides"], node.attrs["offset"], x.numel)
    return g.reshape(g.gather(g.reshape(x, table), index, 1), shape)


def _scatter_add(g: Builder, base: Value, index: Value, source: Value, axis: int) -> Value:
    # ScatterND would take whole rows, but its threads lose updates to a repeated index.
    index = g.expand(g.reshape(index, (-1, 1)), source.shape)
    return g.op("ScatterElements", [base, index, source], base.shape, axis=axis, reduction="add")


@composite("Fold")
def fold(g: Builder, node: Node, inputs: list[Value]) -> Value:
    out, (x,) = node.output, inputs
    table, index = _middle(g, x.shape, node.attrs["strides"], node.attrs["offset"], out.numel)
    source = g.reshape(x, (table[0], index.numel, table[2]))
    return g.reshape(_scatter_add(g, g.full(table, 0, x.dtype), index, source, 1), out.shape)


@composite("Unrounded")
def unrounded(g: Builder, node: Node, inputs: list[Value]) -> Value:
    """A half-precision matmul or convolution in float32: its sums, if the back end has those."""
    return g.cast(inputs[0], torch.float32)


@composite("IndexAdd")
def index_add(g: Builder, node: Node, inputs: list[Value]) -> Value:
    table, index, rows = inputs
    return _scatter_add(g, table, index, rows, 0)


@composite("IndexCopy")
def index_copy(g: Builder, node: Node, inputs: list[Value]) -> Value:
    """A table with some rows replaced. Rows of one index must be equal."""
    table, index, rows = inputs
    index = g.expand(g.reshape(index, (-1, 1)), rows.shape)
    return g.op("ScatterElements", [table, index, rows], table.shape, axis=0, reduction="none")


def conv_windows(node: Node, wide: Shape, narrow: Shape, weight: Shape) -> Windows:
    """The windows of a Conv, ConvTranspose or ConvWeightGrad node."""
    attrs = node.attrs
    padding = attrs["pads"][: len(weight) - 2]
    return Windows(wide[2:], narrow[2:], weight[2:], attrs["strides"], padding, attrs["dilations"])


@composite("ConvWeightGrad")
def conv_weight_gradient(g: Builder, node: Node, inputs: list[Value], parts: int = 1) -> Value:
    """Channels-last patches times the gradient, summed over `parts` parts of the batch."""
    wide, narrow = inputs
    groups, (filters, depth, *kernel) = node.attrs["group"], node.output.shape
    windows = conv_windows(node, wide.shape, narrow.shape, node.output.shape)
    taps = math.prod(kernel)
    patches = g.reshape(windows.unfold(g, channels_last(g, wide)), (parts, -1, taps, groups, depth))
    left = g.reshape(g.transpose(patches, (0, 3, 2, 4, 1)), (parts, groups, taps * depth, -1))
    right = g.reshape(channels_last(g, narrow), (parts, -1, groups, filters // groups))
    summed = g.sum(g.matmul(left, g.transpose(right, (0, 2, 1, 3))), [0])
    by_filter = g.move_axis(g.reshape(summed, (groups, taps * depth, -1)), 2, 1)
    return channels_first(g, g.reshape(by_filter, (filters, *kernel, depth)))
