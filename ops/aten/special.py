"""The error, gamma and zeta functions, and the modified Bessel functions of order 0 and 1."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from poptorch_like.ops.aten.elementary import copysign, log1p
from poptorch_like.ops.aten.pointwise import pointwise
from poptorch_like.ops.ir import Builder, Value
from poptorch_like.ops.registry import aten, lowers

Curve = Callable[[Tensor], Tensor]

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""B2, B4, ...: the coefficients of the asymptotic series."""
_FAR = 9
"""From here on those series reach float64's precision. Recurrences bring arguments this far."""


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients start with the constant term."""
    total = x.g.scalar(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@functools.cache
def _coefficients(curve: Curve, dtype: torch.dtype) -> list[float]:
    points = np.polynomial.chebyshev.chebpts1(41)
    series = np.polynomial.chebyshev.chebfit(points, curve(torch.tensor(points)).numpy(), 40)
    needed = np.polynomial.chebyshev.chebtrim(series, max(torch.finfo(dtype).eps / 8, 1e-14))
    return list(map(float, np.polynomial.chebyshev.cheb2poly(needed)))


def _fitted(curve: Curve, t: Value) -> Value:
    """A polynomial that follows a smooth `curve` on [-1, 1] to the precision of `t`."""
    return _polynomial(t, _coefficients(curve, t.dtype))


# The error function


def _erfcx_curve(t: Tensor) -> Tensor:
    x = 4 * (1 + t) / (1 - t)
    return torch.special.erfcx(x) * (x + 0.5)


def _erfcx_of_size(g: Builder, x: Value) -> Value:
    size = g.apply("Abs", x)
    return _fitted(_erfcx_curve, 1 - 8 / (size + 4)) / (size + 0.5)


@pointwise(aten.special_erfcx.default)
def erfcx(g: Builder, x: Value) -> Value:
    tail = _erfcx_of_size(g, x)
    return g.where(x < 0, 2 * g.apply("Exp", x * x) - tail, tail)


@pointwise(aten.erfc.default)
def erfc(g: Builder, x: Value) -> Value:
    tail = _erfcx_of_size(g, x) * g.apply("Exp", -(x * x))
    return g.where(x < 0, 2 - tail, tail)


def erf(g: Builder, x: Value) -> Value:
    """For the dtypes that have no Erf kernel."""
    series = [
        2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(7)
    ]
    size = g.apply("Abs", x)
    return g.where(size < 0.125, x * _polynomial(x * x, series), copysign(g, 1 - erfc(g, size), x))


def _inverse_erf(g: Builder, y: Value, rest: Value) -> Value:
    """erfinv(y), given `rest` = 1 - |y| without rounding: Winitzki's guess, then Newton's steps."""
    log_rest = g.apply("Log", rest)
    spread = log_rest + g.apply("Log", 2 - rest)
    centre = 2 / (math.pi * 0.147) + spread * 0.5
    x = g.apply("Sqrt", g.apply("Sqrt", centre * centre - spread / 0.147) - centre)
    for _ in range(2):
        scaled = _erfcx_of_size(g, x)
        x = x + (g.apply("Log", scaled) - x * x - log_rest) * scaled * (math.sqrt(math.pi) / 2)
    near_zero = y * _polynomial(y * y * math.pi, (1, 1 / 12, 7 / 480)) * (math.sqrt(math.pi) / 2)
    return g.where(rest > 0.99, near_zero, copysign(g, g.where(rest.eq(0), math.inf, x), y))


@pointwise(aten.erfinv.default)
def erfinv(g: Builder, y: Value) -> Value:
    y = g.cast(y, torch.float64)
    return _inverse_erf(g, y, 1 - g.apply("Abs", y))


@pointwise(aten.special_ndtri.default)
def ndtri(g: Builder, p: Value) -> Value:
    p = g.cast(p, torch.float64)
    return _inverse_erf(g, 2 * p - 1, 2 * g.apply("Min", p, 1 - p)) * math.sqrt(2)


@pointwise(aten.special_log_ndtr.default)
def log_ndtr(g: Builder, x: Value) -> Value:
    t = x * math.sqrt(0.5)
    far_left = g.apply("Log", _erfcx_of_size(g, t) * 0.5) - t * t
    return g.where(x < -1, far_left, log1p(g, erfc(g, t) * -0.5))


# The gamma function and its derivatives, in float64, since their terms cancel


def _angle(g: Builder, x: Value) -> Value:
    """pi * x, less the nearest multiple of pi."""
    return (x - g.apply("Round", x)) * math.pi


@pointwise(aten.lgamma.default)
def lgamma(g: Builder, x: Value) -> Value:
    x = g.cast(x, torch.float64)
    z = g.where(x < 0, 1 - x, x)
    near = z < _FAR
    skipped = g.where(near, functools.reduce(Value.__mul__, (z + k for k in range(1, _FAR)), z), 1)
    w = g.where(near, z + _FAR, z)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, start=1)]
    stirling = (w - 0.5) * (g.apply("Log", w) - 1) + _polynomial(1 / (w * w), terms) / w
    y = stirling + (math.log(2 * math.pi) - 1) / 2 - g.apply("Log", skipped)
    sine = g.apply("Abs", g.apply("Sin", _angle(g, x)))
    y = g.where(x < 0, math.log(math.pi) - g.apply("Log", sine) - y, y)
    return g.where(g.apply("IsInf", x), math.inf, g.where(x.eq(1) | x.eq(2), 0, y))


@pointwise(aten.digamma.default)
def digamma(g: Builder, x: Value) -> Value:
    x = g.cast(x, torch.float64)
    z = g.where(x < 0, 1 - x, x)
    w = z + _FAR
    terms = [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, start=1))]
    y = g.apply("Log", w) - 0.5 / w - _polynomial(1 / (w * w), terms)
    for k in range(1, _FAR):
        y = y - 1 / (z + k)
    angle = _angle(g, x)
    reflection = g.where(
        angle.eq(0), math.nan, math.pi * g.apply("Cos", angle) / g.apply("Sin", angle)
    )
    return g.where(x < 0, y - 1 / z - reflection, y - 1 / x)


def _zeta_sum(g: Builder, s: Value, q: Value) -> Value:
    """The sum of (q + k)^-s over k, for q > 0, with its tail by Euler and Maclaurin."""
    w = q + _FAR
    factor = s / w
    tail = g.scalar(0.5, s.dtype)
    for k, b in enumerate(_BERNOULLI, start=1):
        tail = tail + factor * (b / math.factorial(2 * k))
        factor = factor * ((s + (2 * k - 1)) * (s + 2 * k)) / (w * w)
    total = tail * g.apply("Pow", w, -s) + g.apply("Pow", w, 1 - s) / (s - 1)
    for k in range(_FAR):
        total = total + g.apply("Pow", q + k, -s)
    return total


@pointwise(aten.special_zeta.default, aten.special_zeta.self_scalar, aten.special_zeta.other_scalar)
def zeta(g: Builder, s: Value, q: Value) -> Value:
    s, q = g.cast(s, torch.float64), g.cast(q, torch.float64)
    part = q - g.apply("Floor", q)
    # The terms below zero are the difference of two sums. Their sign is NaN unless s is whole.
    below = g.apply("Pow", -1, s) * (_zeta_sum(g, s, 1 - part) - _zeta_sum(g, s, 1 - q))
    y = _zeta_sum(g, s, g.where(q > 0, q, part)) + g.where(q > 0, 0, below)
    is_pole = s.eq(1) | ((q <= 0) & q.eq(g.apply("Floor", q)))
    return g.where(s < 1, math.nan, g.where(is_pole, math.inf, y))


@lowers(aten.polygamma.default)
def polygamma(g: Builder, order: int, x: Value) -> Value:
    if order == 0:
        return digamma(g, x)
    return zeta(g, g.scalar(order + 1, torch.float64), x) * -((-1) ** order * math.gamma(order + 1))


# Modified Bessel functions, in float64, since their polynomials cancel


def _bessel_curves(scaled: Curve, order: int) -> tuple[Curve, Curve]:
    """Smooth forms of I(x) / e^x for x up to 8, and beyond."""
    return (
        lambda t: scaled(4 * (t + 1)) / (4 * (t + 1)) ** order,
        lambda t: scaled(16 / (t + 1)) * (16 / (t + 1)).sqrt(),
    )


_BESSEL_CURVES = [_bessel_curves(torch.special.i0e, 0), _bessel_curves(torch.special.i1e, 1)]


def _scaled_bessel(order: int, g: Builder, x: Value) -> Value:
    x, (near, far) = g.cast(x, torch.float64), _BESSEL_CURVES[order]
    size = g.apply("Abs", x)
    inner = _fitted(near, size / 4 - 1) * (size if order else 1)
    y = g.where(size <= 8, inner, _fitted(far, 16 / size - 1) / g.apply("Sqrt", size))
    return copysign(g, y, x) if order else y


def _bessel(order: int, g: Builder, x: Value) -> Value:
    growth = g.apply("Exp", g.apply("Abs", x))
    return g.cast(_scaled_bessel(order, g, x), x.dtype) * growth


pointwise(aten.special_i0e.default)(functools.partial(_scaled_bessel, 0))
pointwise(aten.special_i1e.default)(functools.partial(_scaled_bessel, 1))
pointwise(aten.i0.default)(functools.partial(_bessel, 0))
pointwise(aten.special_i1.default)(functools.partial(_bessel, 1))
