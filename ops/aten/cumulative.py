"""Running sums, products and extrema."""

import functools
import math
from collections.abc import Callable

import torch

from poptorch_like.ops.aten.elementary import logaddexp
from poptorch_like.ops.aten.indexing import at_least_1d
from poptorch_like.ops.aten.reductions import accumulable, from_zero
from poptorch_like.ops.ir import Builder, Operand, Value
from poptorch_like.ops.ir.builder import neutral
from poptorch_like.ops.registry import Lowering, aten, lowers


def running_sum(g: Builder, x: Value, axis: int) -> Value:
    # torch adds floats up in float64; in float32 a long sum would drift.
    wide = g.cast(x, torch.float64) if x.dtype.is_floating_point else x
    return g.op("CumSum", [wide, g.scalar(axis, torch.int64)], x.shape)


def _scan(
    g: Builder, combine: Callable[[Value, Value], Value], x: Value, dim: int, fill: Operand
) -> Value:
    """Each round combines every entry with one twice as far back. `fill` lies before the start."""
    axis, distance = dim % max(x.rank, 1), 1
    while x.rank and distance < x.shape[axis]:
        pads = [(distance, -distance) if i == axis else (0, 0) for i in range(x.rank)]
        x, distance = combine(g.pad(x, pads, fill), x), 2 * distance
    return x


@lowers(aten.cumsum.default)
def cumsum(g: Lowering, x: Value, dim: int, _dtype: torch.dtype | None) -> Value:
    x = accumulable(g, x)
    return running_sum(g, from_zero(g, x), dim % x.rank) if x.rank else x


@lowers(aten.cumprod.default)
def cumprod(g: Lowering, x: Value, dim: int, _dtype: torch.dtype | None) -> Value:
    x = accumulable(g, x)
    wide = g.cast(x, torch.float64) if x.dtype.is_floating_point else x
    return _scan(g, Value.__mul__, wide, dim, 1)


@lowers(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(g: Lowering, x: Value, dim: int) -> Value:
    return _scan(g, functools.partial(logaddexp, g), accumulable(g, x), dim, -math.inf)


def _running_extremum(op: str, g: Lowering, x: Value, dim: int) -> list[Value]:
    """The extreme value so far and its last position. NaN beats every number."""
    x = at_least_1d(g, accumulable(g, x))
    axis = dim % x.rank
    best = _scan(g, functools.partial(g.apply, op), x, axis, neutral(op, x.dtype))
    hit = x.eq(best) | g.apply("IsNaN", x) if x.dtype.is_floating_point else x.eq(best)
    positions = g.iota(x.shape[axis], torch.int32, trailing=x.rank - axis - 1)
    return [best, _scan(g, functools.partial(g.apply, "Max"), g.where(hit, positions, 0), axis, 0)]


lowers(aten.cummax.default)(functools.partial(_running_extremum, "Max"))
lowers(aten.cummin.default)(functools.partial(_running_extremum, "Min"))
