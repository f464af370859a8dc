"""Other forms for the nodes whose kernels in ONNX Runtime are wrong on some values."""

import functools
import math
from collections.abc import Sequence

import torch

from poptorch_like.ops.ir import Builder, Node, Value
from poptorch_like.ops.ir.graph import REDUCTIONS

_NARROW_TYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32)
_LONGEST_SUM, _BLOCK = 2048, 256


def mended(g: Builder, node: Node, inputs: list[Value], provider: str) -> Value | None:
    """The node's value as torch computes it, or None if the kernel already does."""
    op, dtype = node.op, node.output.dtype
    if op in ("Max", "Min") and dtype == torch.int64:
        return _combined(op, *inputs)
    if op not in REDUCTIONS:
        return None
    x, axes = inputs[0], node.attrs["axes"]
    if not dtype.is_floating_point:
        if op == "ReduceSum":
            return _whole_sum(g, x, axes)
        if op == "ReduceProd" or dtype == torch.int64:
            return functools.reduce(functools.partial(_by_halves, REDUCTIONS[op]), axes, x)
    elif op in ("ReduceMax", "ReduceMin"):
        # The kernels drop a NaN unless it comes first.
        return g.where(g.any(g.apply("IsNaN", x), axes), math.nan, g.reduce(op, x, axes))
    elif op == "ReduceSum" and provider == "cpu" and x.numel > _LONGEST_SUM * node.output.numel:
        wide = g.cast(x, torch.promote_types(dtype, torch.float32))
        return g.cast(functools.reduce(_sum_in_blocks, reversed(axes), wide), dtype)
    return None


def _combined(op: str, a: Value, b: Value) -> Value:
    """The int64 Max and Min kernels compare the low 32 bits as if they had a sign."""
    return a * b if op == "Mul" else a.g.where(a > b if op == "Max" else a < b, a, b)


def _by_halves(op: str, x: Value, axis: int) -> Value:
    """Combines the two halves of an axis until one entry is left."""
    g = x.g
    while (size := x.shape[axis]) > 1:
        half = size // 2
        merged = _combined(op, g.slice(x, axis, 0, half), g.slice(x, axis, half, half))
        x = g.concat([merged, g.slice(x, axis, 2 * half, size % 2)], axis)
    return x


def _whole_sum(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    """The kernels add integers as float64 and saturate, so each half of an int64 goes alone."""
    wide, cast = g.cast(x, torch.int64), x.made_by("Cast")
    if (cast.inputs[0] if cast else x).dtype in _NARROW_TYPES:
        return g.cast(g.sum(wide, axes), x.dtype)
    high = wide / 2**32
    return g.cast(g.sum(high, axes) * 2**32 + g.sum(wide - high * 2**32, axes), x.dtype)


def _sum_in_blocks(x: Value, axis: int) -> Value:
    """The kernel keeps one running total, which drifts by 0.2% over two million terms."""
    g, size = x.g, x.shape[axis]
    if size <= _LONGEST_SUM:
        return g.sum(x, [axis])
    blocks, rest = divmod(size, _BLOCK)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    whole = g.reshape(g.slice(x, axis, 0, size - rest), (*before, blocks, _BLOCK, *after))
    sums = g.reshape(g.sum(whole, [axis + 1]), (*before, blocks, *after))
    return _sum_in_blocks(g.concat([sums, g.slice(x, axis, size - rest, rest)], axis), axis)
