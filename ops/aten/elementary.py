"""Elementary functions that ONNX lacks, and those that take floats apart."""

import functools
import math

import torch

from poptorch_like.ops.aten.pointwise import pointwise, trunc
from poptorch_like.ops.ir import Builder, Value
from poptorch_like.ops.registry import Lowering, aten, compute_type, lowers


@pointwise(aten.log1p.default)
def log1p(g: Builder, x: Value) -> Value:
    # The second factor undoes the rounding of 1 + x.
    y = 1 + x
    return g.where(y.eq(1) | x.eq(math.inf), x, g.apply("Log", y) * (x / (y - 1)))


@pointwise(aten.expm1.default)
def expm1(g: Builder, x: Value) -> Value:
    y = g.apply("Exp", x)
    near_zero = g.where(y.eq(1), x, (y - 1) * (x / g.apply("Log", y)))
    return g.where(g.apply("Abs", x) < 0.5, near_zero, y - 1)


@pointwise(aten.exp2.default)
def exp2(g: Builder, x: Value) -> Value:
    return g.apply("Pow", 2, x)


def _logarithm(base: int, g: Builder, x: Value) -> Value:
    """Exact at the powers of `base`, since callers round the result up or down."""
    y = g.apply("Log", g.cast(x, torch.float64)) / math.log(base)
    if x.dtype != torch.float64:
        return y
    whole = g.apply("Round", y)
    return g.where(g.apply("Pow", base, whole).eq(x), whole, y)


pointwise(aten.log2.default)(functools.partial(_logarithm, 2))
pointwise(aten.log10.default)(functools.partial(_logarithm, 10))


def _log_of_sum(base: float, g: Builder, a: Value, b: Value) -> Value:
    gap = g.where(a.eq(b), 0, g.apply("Abs", a - b))  # Equal infinities have no difference.
    return g.apply("Max", a, b) + log1p(g, g.apply("Exp", -gap * math.log(base))) / math.log(base)


logaddexp = pointwise(aten.logaddexp.default)(functools.partial(_log_of_sum, math.e))
pointwise(aten.logaddexp2.default)(functools.partial(_log_of_sum, 2))


@lowers(aten.signbit.default)
def signbit(g: Builder, x: Value) -> Value:
    """Arithmetic cannot see the sign of a NaN, so each counts as positive."""
    if x.dtype.is_floating_point:
        return (x < 0) | (1 / x < 0)
    return x < 0 if x.dtype.is_signed else g.full(x.shape, False, torch.bool)


@pointwise(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(g: Builder, x: Value, sign: Value) -> Value:
    return g.apply("Abs", x) * g.where(signbit(g, sign), g.scalar(-1, x.dtype), 1)


@pointwise(aten.atan2.default)
def atan2(g: Builder, y: Value, x: Value) -> Value:
    rise, run = g.apply("Abs", y), g.apply("Abs", x)
    # 0 / 0 and inf / inf have angles too.
    slope = g.where(rise.eq(run), g.cast(rise > 0, x.dtype), rise / run)
    angle = g.apply("Atan", slope)
    return copysign(g, g.where(signbit(g, x), math.pi - angle, angle), y)


@pointwise(aten.angle.default)
def angle(g: Builder, x: Value) -> Value:
    return g.where(g.apply("IsNaN", x), x, g.cast(x < 0, x.dtype) * math.pi)


@pointwise(aten.hypot.default)
def hypot(g: Builder, a: Value, b: Value) -> Value:
    a, b = g.apply("Abs", a), g.apply("Abs", b)
    longer = g.apply("Max", a, b)
    ratio = g.where(longer.eq(0), 0, g.apply("Min", a, b) / longer)
    length = longer * g.apply("Sqrt", 1 + ratio * ratio)
    return g.where(a.eq(math.inf) | b.eq(math.inf), math.inf, length)


@pointwise(aten.frac.default)
def frac(g: Lowering, x: Value) -> Value:
    return x - trunc(g, x)


@lowers(aten.round.decimals)
def round_to(g: Builder, x: Value, decimals: int) -> Value:
    x, scale = g.cast(x, compute_type(x.dtype)), 10.0 ** abs(decimals)
    if decimals < 0:
        return g.apply("Round", x / scale) * scale
    return g.apply("Round", x * scale) / scale


def _scaled(g: Builder, x: Value, exponent: Value) -> Value:
    """x * 2^exponent, in two steps, since the power alone may overflow."""
    half = g.apply("Floor", exponent * 0.5)
    return x * exp2(g, half) * exp2(g, exponent - half)


@lowers(aten.frexp.Tensor)
def frexp(g: Builder, x: Value) -> list[Value]:
    x = g.cast(x, torch.float64)
    size = g.apply("Abs", x)
    guess = g.apply("Round", g.apply("Log", size) / math.log(2))
    exponent = guess + g.cast(_scaled(g, size, -guess) >= 1, x.dtype)
    exponent = g.where((size > 0) & (size < math.inf), exponent, 0)
    return [_scaled(g, x, -exponent), exponent]


@lowers(aten.nextafter.default)
def nextafter(g: Lowering, x: Value, target: Value) -> Value:
    info = torch.finfo(g.out.dtype)
    x, target = (g.cast(g.cast(v, g.out.dtype), torch.float64) for v in (x, target))
    mantissa, exponent = frexp(g, x)
    inward = (target < x) ^ (x < 0)
    # Below a power of two the numbers lie twice as close.
    closer = g.cast(inward & g.apply("Abs", mantissa).eq(0.5), x.dtype)
    gap = g.where(x.eq(0), 0, exp2(g, exponent - closer - 1) * info.eps)
    gap = g.apply("Max", gap, info.smallest_normal * info.eps)
    stepped = g.where(target < x, x - gap, x + gap)
    stepped = g.where(g.apply("IsInf", x), g.clamp(x, info.min, info.max), stepped)
    return g.where(x.eq(target) | g.apply("IsNaN", target), target, stepped)
