"""Lowers convolutions to matmuls over channels-last windows, which kernels read in place.

Each is the direct sum. Winograd's algorithm needs fewer multiplications, but it subtracts pixels
from each other, so an infinite one gives NaN, and one under a zero weight leaks into the result.
"""

import math
from collections.abc import Callable

import torch

from poptorch_like.compiler.backends.cpu import pairs
from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.composites import conv_weight_gradient, conv_windows
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.ir.size import divides, hint
from poptorch_like.ops.ir.windows import channels_first, channels_last

_MIN_DEPTH = 256
"""A partition of the batch that has fewer pixels is not worth a partial weight gradient."""
_MAX_PARTS = 32
_SHALLOW = 9
"""Up to so many taps on one channel, a plain sum over whole vectors beats a matmul's tiles."""


def as_matmuls(graph: Graph, multiplies_pairs: bool = False) -> Graph:
    """Afterwards no float32 or half convolution is left. Half types sum in float32."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        out, form = node.output, _FORMS[node.op]
        if out.dtype == torch.float64 or len(inputs) != 2:
            return None
        operands = _in_pairs(g, node, inputs) if multiplies_pairs else None
        operands = operands or [g.cast(x, torch.float32) for x in inputs]
        return g.cast(form(g, node, *operands), out.dtype)

    return rewritten(graph, _FORMS, rewrite)


def _in_pairs(g: Builder, node: Node, inputs: list[Value]) -> list[Value] | None:
    """The operands paired along an axis that is summed: the channels, or else the batch."""
    first, second = (pairs.in_bfloat16(g, x) for x in inputs)
    if first is None or second is None:
        return None
    if node.op == "ConvWeightGrad":
        is_worthwhile = divides(2, first.shape[0]) and not _is_depthwise(node, node.output)
        return [pairs.paired(g, x, 0, 2) for x in (first, second)] if is_worthwhile else None
    depth = first.shape[1] // node.attrs["group"]
    if not divides(2, depth) or hint(depth) < pairs.LEAST_DEPTH:
        return None
    block, axis = pairs.block_for(depth), int(node.op == "Conv")
    return [pairs.paired(g, first, 1, block), pairs.paired(g, second, axis, block)]


def _is_depthwise(node: Node, weight: Value) -> bool:
    return bool(node.attrs["group"] == weight.shape[0] > 1 and weight.shape[1] == 1)


def _taps(g: Builder, weight: Value) -> Value:
    """A weight of depth one as `[*kernel, channels]`, copied so that channels are neighbours."""
    moved = g.move_axis(g.reshape(weight, (weight.shape[0], *weight.shape[2:])), 0, weight.rank - 2)
    return g.op("Identity", [moved], moved.shape)


def _by_group(g: Builder, x: Value, groups: int, depth: int) -> Value:
    """`[..., taps, groups * depth]` as `[groups, rows, taps * depth]`; `x` has rank 3."""
    rows, taps, _ = x.shape
    split = g.move_axis(g.reshape(x, (rows, taps, groups, depth)), 2, 0)
    return g.reshape(split, (groups, rows, taps * depth))


def _filters(g: Builder, weight: Value, groups: int) -> Value:
    """`[groups, filters, taps * depth]`."""
    return g.reshape(channels_last(g, weight), (groups, weight.shape[0] // groups, -1))


def _forward(g: Builder, node: Node, x: Value, weight: Value) -> Value:
    out, groups, taps = node.output, node.attrs["group"], math.prod(weight.shape[2:])
    windows = conv_windows(node, x.shape, out.shape, weight.shape)
    patches = windows.unfold(g, channels_last(g, x))
    is_shallow = x.shape[1] == 1 and taps <= _SHALLOW and weight.shape[0] % 8 == 0
    if is_shallow or _is_depthwise(node, weight):
        return channels_first(g, windows.reduce(g, "ReduceSum", patches * _taps(g, weight)))
    left = _by_group(g, g.reshape(patches, (-1, taps, x.shape[1])), groups, weight.shape[1])
    product = g.matmul(left, g.transpose(_filters(g, weight, groups), (0, 2, 1)))
    shape = (out.shape[0], *out.shape[2:], out.shape[1])
    return channels_first(g, g.reshape(g.move_axis(product, 0, 1), shape))


def _transposed(g: Builder, node: Node, x: Value, weight: Value) -> Value:
    """Each pixel's taps are computed once and added where they fall, so no zero is multiplied."""
    out, groups, taps = node.output, node.attrs["group"], math.prod(weight.shape[2:])
    windows = conv_windows(node, out.shape, x.shape, weight.shape)
    pixels = channels_last(g, x)
    if _is_depthwise(node, weight):
        spread = windows.spread(g, pixels) * _taps(g, weight)
    else:
        left = _by_group(g, g.reshape(pixels, (-1, 1, x.shape[1])), groups, x.shape[1] // groups)
        product = g.matmul(left, _filters(g, weight, groups))
        split = g.move_axis(g.reshape(product, (groups, -1, taps, weight.shape[1])), 0, 2)
        spread = g.reshape(split, (*pixels.shape[:-1], *weight.shape[2:], out.shape[1]))
    return channels_first(g, windows.fold(g, spread))


def _afresh(g: Builder, x: Value) -> Value:
    """A view of `x` as it is, whose readers the builder cannot merge with readers of `x`."""
    return g.op("Strided", [x], x.shape, strides=contiguous_strides(x.shape), offset=0)


def _weight_gradient(g: Builder, node: Node, wide: Value, narrow: Value) -> Value:
    out = node.output
    if any(node.attrs["pads"]):
        # Padding the input again costs less than keeping the forward pass's copy.
        wide = channels_first(g, _afresh(g, channels_last(g, wide)))
    if _is_depthwise(node, out):
        windows = conv_windows(node, wide.shape, narrow.shape, out.shape)
        grad = windows.spread(g, channels_last(g, narrow))
        summed = g.sum(windows.unfold(g, channels_last(g, wide)) * grad, range(wide.rank - 1))
        return g.reshape(g.move_axis(summed, summed.rank - 1, 0), out.shape)
    # Partial sums over partitions of the batch let each task keep to its own images.
    batch, pixels = wide.shape[0], narrow.numel // narrow.shape[1]
    room = 2 * (wide.numel_hint + narrow.numel_hint) // out.numel_hint
    most = min(_MAX_PARTS, hint(pixels) // _MIN_DEPTH, room)
    parts = max(n for n in range(1, max(most, 1) + 1) if divides(n, batch))
    return conv_weight_gradient(g, node, [wide, narrow], parts)  # type: ignore[return-value]


_FORMS: dict[str, Callable[[Builder, Node, Value, Value], Value]] = {
    "Conv": _forward,
    "ConvTranspose": _transposed,
    "ConvWeightGrad": _weight_gradient,
}
