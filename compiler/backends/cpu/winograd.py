"""3 x 3 convolutions by Winograd's F(2, 3): 16 multiplications for a 2 x 2 tile instead of 36.

Rounding errors stay within a small factor of the direct sum's. An infinite input may give NaN
where the direct sum gives infinity.
"""

import math
from collections.abc import Callable, Sequence

from poptorch_like.compiler.passes.matmul import swap_last
from poptorch_like.compiler.passes.reductions import even_parts
from poptorch_like.ops.ir import Builder, Node, Shape, Value
from poptorch_like.ops.ir.windows import Windows, channels_first, channels_last

Transform = Callable[..., list[Value]]
_FEWEST = (32, 128)
"""Channels and tiles, below which the transforms cost more than they save."""
_FEWEST_IF_READ_ONLY = (16, 9)
"""For a weight that is transformed once, ahead of the calls."""
_TILES_PER_TASK = 48


def _of_input(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    return [a - c, b + c, c - b, b - d]


def _of_weight(a: Value, b: Value, c: Value) -> list[Value]:
    return [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c]


def _to_output(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    return [a + b + c, b - c - d]


def _of_output_gradient(a: Value, b: Value) -> list[Value]:
    return [a, a + b, a - b, -b]


def _to_weight_gradient(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    return [a + (b + c) * 0.5, (b - c) * 0.5, (b + c) * 0.5 + d]


def _transformed(g: Builder, x: Value, axis: int, transform: Transform) -> Value:
    """Apply `transform` down and across the squares that lie flattened on `axis`."""
    side = math.isqrt(x.shape[axis])
    square = [[g.slice(x, axis, i * side + j, 1) for j in range(side)] for i in range(side)]
    columns = [transform(*column) for column in zip(*square, strict=True)]
    return g.concat([y for row in zip(*columns, strict=True) for y in transform(*row)], axis)


def suits(node: Node, weight: Shape, narrow: Shape, is_read_only: bool = False) -> bool:
    attrs = node.attrs
    is_plain = attrs["group"] == 1 and attrs["strides"] == attrs["dilations"] == (1, 1)
    tiles = narrow[0] * math.prod(size // 2 for size in narrow[2:])
    fewest_channels, fewest_tiles = _FEWEST_IF_READ_ONLY if is_read_only else _FEWEST
    is_large = min(weight[:2]) >= fewest_channels and tiles >= fewest_tiles
    return is_plain and weight[2:] == (3, 3) and is_large


def _tiles(g: Builder, x: Value, side: int, padding: Sequence[int], narrow: Shape) -> Value:
    """`[batch, tile rows, tile columns, side * side, channels]`."""
    counts = tuple((size + 1) // 2 for size in narrow[2:])
    windows = Windows(x.shape[2:], counts, (side, side), (2, 2), tuple(padding[:2]), (1, 1))
    tiles = windows.unfold(g, channels_last(g, x))
    return g.reshape(tiles, (x.shape[0], *counts, side * side, x.shape[1]))


def _matrices(g: Builder, tiles: Value, parts: int) -> Value:
    """`[parts, 16, tiles, channels]`."""
    return g.move_axis(g.reshape(tiles, (parts, -1, *tiles.shape[3:])), 2, 1)


def convolve(g: Builder, node: Node, x: Value, weight: Value) -> Value:
    shape = node.output.shape
    tiles = _transformed(g, _tiles(g, x, 4, node.attrs["pads"], shape), 3, _of_input)
    batch, down, across = tiles.shape[:3]
    parts = even_parts((batch, down), batch * down * across // _TILES_PER_TASK)
    taps = g.transpose(weight, (2, 3, 1, 0))
    taps = g.reshape(g.op("Identity", [taps], taps.shape), (9, *taps.shape[2:]))
    filters = _transformed(g, taps, 0, _of_weight)
    products = g.matmul(_matrices(g, tiles, parts), g.expand(filters, (parts, *filters.shape)))
    squares = _transformed(g, g.move_axis(products, 1, 2), 2, _to_output)
    rows = g.move_axis(g.reshape(squares, (batch, down, across, 2, 2, shape[1])), 3, 2)
    whole = g.reshape(rows, (batch, 2 * down, 2 * across, shape[1]))
    cropped = g.slice(g.slice(whole, 1, 0, shape[2]), 2, 0, shape[3])
    return channels_first(g, cropped)


def weight_gradient(g: Builder, node: Node, wide: Value, narrow: Value) -> Value:
    out = node.output
    patches = _tiles(g, wide, 4, node.attrs["pads"], narrow.shape)
    tiles = _transformed(g, patches, 3, _of_input)
    grads = _transformed(g, _tiles(g, narrow, 2, (0, 0), narrow.shape), 3, _of_output_gradient)
    batch, down, across = grads.shape[:3]
    room = (wide.numel + narrow.numel) // out.numel
    parts = even_parts((batch, down), min(batch * down * across // (2 * _TILES_PER_TASK), room))
    left = _matrices(g, tiles, parts)
    summed = g.sum(g.matmul(swap_last(g, left), _matrices(g, grads, parts)), [0])
    taps = _transformed(g, summed, 1, _to_weight_gradient)
    return g.transpose(g.reshape(taps, (3, 3, *summed.shape[2:])), (3, 2, 0, 1))
