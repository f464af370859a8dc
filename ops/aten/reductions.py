"""Sums, extrema and their positions."""

import functools
import math
from typing import Any

import torch

from poptorch_like.ops.ir import Builder, Value
from poptorch_like.ops.ir.size import may_exceed, varies
from poptorch_like.ops.registry import (
    Lowering,
    aten,
    axes_of,
    compute_type,
    is_in_forward,
    lowers,
)

Dims = int | list[int] | None
_SHORT_SUM = 64
"""A float32 sum of up to so many terms is about as exact as torch's, in whatever order."""


def accumulable(g: Lowering, x: Value) -> Value:
    """`x` in the result's dtype, then in the one that torch accumulates that in."""
    dtype = torch.int32 if g.out.dtype == torch.bool else compute_type(g.out.dtype)
    return g.cast(g.cast(x, g.out.dtype), dtype)


def from_zero(g: Builder, total: Value) -> Value:
    """torch's sums start at 0.0, so none of them is -0.0."""
    return total + 0 if is_in_forward(g.origin) else total


def _would_drift(g: Lowering, x: Value) -> bool:
    """Whether a running float32 total of `x` would be less exact than torch's pairwise sum."""
    terms = x.numel // (math.prod(g.out.shape) or 1)
    return g.out.dtype == torch.float32 and may_exceed(terms, _SHORT_SUM)


def _along(op: str, g: Lowering, x: Value, dims: Dims, *_: Any) -> Value:
    x, axes = accumulable(g, x), axes_of(x, dims)
    if op != "ReduceSum":
        return g.reduce(op, x, axes)
    is_wide = _would_drift(g, x) and is_in_forward(g.origin)
    return from_zero(g, g.sum(g.cast(x, torch.float64) if is_wide else x, axes))


def _whole(op: str, g: Lowering, x: Value, *_: Any) -> Value:
    return _along(op, g, x, None)


for _op, _with_dims, _without in (
    ("ReduceSum", aten.sum.dim_IntList, aten.sum.default),
    ("ReduceProd", aten.prod.dim_int, aten.prod.default),
    ("ReduceMax", aten.amax.default, aten.max.default),
    ("ReduceMin", aten.amin.default, aten.min.default),
):
    lowers(_with_dims)(functools.partial(_along, _op))
    lowers(_without)(functools.partial(_whole, _op))


def average(g: Builder, x: Value, axes: list[int]) -> Value:
    return g.sum(x, axes) / math.prod(x.shape[axis] for axis in axes)


def exact_average(g: Builder, x: Value, axes: list[int]) -> Value:
    """An average that is summed in float64, so that equal float32 terms give that very number.

    A generated kernel reads `x` once all the same, and only its accumulator is wider.
    """
    return g.cast(average(g, g.cast(x, torch.float64), axes), x.dtype)


@lowers(aten.mean.dim, aten.mean.default)
def mean(g: Lowering, x: Value, dims: Dims | torch.dtype, *_: Any) -> Value:
    x, axes = accumulable(g, x), axes_of(x, None if isinstance(dims, torch.dtype) else dims)
    return (exact_average if _would_drift(g, x) else average)(g, x, axes)


@lowers(aten.var_mean.correction, aten.var.correction)
def var_mean(g: Lowering, x: Value, dims: Dims, correction: float | None, _: bool) -> list[Value]:
    """In float64 as in torch, where the squares of float32 numbers cannot overflow or vanish."""
    wide, axes = g.cast(x, torch.float64), axes_of(x, dims)
    centre = average(g, wide, axes)
    if x.dtype == torch.float64:
        # No type is wider, so the mean's rounding error is measured and taken out.
        error = average(g, wide - centre, axes)
        centre = g.where(g.apply("IsNaN", error), centre, centre + error)
    freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    divisor = g.apply("Max", g.cast(freedom, wide.dtype), 0) if varies(freedom) else max(freedom, 0)
    variance = g.sum((wide - centre) * (wide - centre), axes) / divisor
    return [variance, centre][: len(g.results)]


@lowers(aten.std_mean.correction, aten.std.correction)
def std_mean(g: Lowering, *arguments: Any) -> list[Value]:
    """The root is taken before the variance is rounded, since that may not fit the dtype."""
    variance, *centre = var_mean(g, *arguments)
    return [g.apply("Sqrt", variance), *centre]


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def any_(g: Lowering, x: Value, dims: Dims = None, *_: Any) -> Value:
    return g.any(g.cast(x, torch.bool), [] if dims == [] else axes_of(x, dims))


@lowers(aten.all.default, aten.all.dim, aten.all.dims)
def all_(g: Lowering, x: Value, dims: Dims = None, *_: Any) -> Value:
    return ~any_(g, ~g.cast(x, torch.bool), dims)


def _extremum(op: str, g: Lowering, x: Value, dim: int | None, _keep: bool) -> list[Value]:
    """The extreme value and its first position. NaN beats every number."""
    if dim is None or x.rank == 0:
        x, dim = g.reshape(x, [x.numel]), 0
    axis = dim % x.rank
    x = g.cast(x, torch.int32) if x.dtype == torch.bool else x
    best = g.reduce(op, x, [axis])
    hit = x.eq(best) | g.apply("IsNaN", x) if x.dtype.is_floating_point else x.eq(best)
    positions = g.iota(x.shape[axis], torch.int32, trailing=x.rank - axis - 1)
    first = g.reduce("ReduceMin", g.where(hit, positions, x.shape[axis]), [axis])
    return [best, first][-len(g.results) :]


lowers(aten.max.dim, aten.argmax.default)(functools.partial(_extremum, "ReduceMax"))
lowers(aten.min.dim, aten.argmin.default)(functools.partial(_extremum, "ReduceMin"))
