"""Arithmetic, elementary functions and matmuls of complex tensors."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from poptorch_like.ops.aten.elementary import atan2, copysign, hypot
from poptorch_like.ops.aten.random import randn
from poptorch_like.ops.complex.pairs import Complex, lowers_complex, part_type
from poptorch_like.ops.ir import Operand, Value
from poptorch_like.ops.registry import F, Lowering, aten, lowers

_LARGEST_MULTIPLIED = 4
"""Powers up to this one are products, which are exact at zero."""


def _promoted(*ops: Any) -> Callable[[F], F]:
    """Like `lowers_complex`, with each operand a `Complex` of the dtype in which torch computes."""

    def register(rule: F) -> F:
        @lowers_complex(*ops)
        def promoted(g: Lowering, *args: Any) -> Any:
            tensors = [x.re if isinstance(x, Complex) else x for x in args]
            given = [x.dtype for x in tensors if isinstance(x, Value)]
            dtype = part_type([g.out.dtype] if g.out.dtype.is_complex else [*given, torch.float32])
            is_operand = (isinstance(x, Operand | Complex | complex) for x in args)
            operands = zip(args, is_operand, strict=True)
            return rule(g, *(Complex.of(g, x, dtype) if wanted else x for x, wanted in operands))

        return rule

    return register


@lowers_complex(aten.view_as_real.default)
def view_as_real(_g: Lowering, z: Complex) -> Value:
    return z.joined()


@lowers_complex(aten.view_as_complex.default)
def view_as_complex(_g: Lowering, x: Value) -> Complex:
    return Complex.split(x)


@lowers(aten._neg_view.default)
def negative_view(_g: Lowering, x: Value) -> Value:
    """torch gives the imaginary part of a conjugate as such a view."""
    return -x


@_promoted(aten.polar.default)
def polar(g: Lowering, length: Complex, angle: Complex) -> Complex:
    return _rotation(g, angle.re) * length


def _rotation(g: Lowering, angle: Value) -> Complex:
    return Complex(g.apply("Cos", angle), g.apply("Sin", angle))


def _length(g: Lowering, z: Complex) -> Value:
    return hypot(g, z.re, z.im)


def _exp(g: Lowering, z: Complex) -> Complex:
    return _rotation(g, z.im) * g.apply("Exp", z.re)


def _log(g: Lowering, z: Complex) -> Complex:
    return Complex(g.apply("Log", _length(g, z)), atan2(g, z.im, z.re))


def _sqrt(g: Lowering, z: Complex) -> Complex:
    """The larger part comes from a sum, and the other from that, so nothing cancels."""
    large = g.apply("Sqrt", (g.apply("Abs", z.re) + _length(g, z)) * 0.5)
    small = g.where(large.eq(0), 0, g.apply("Abs", z.im) / (2 * large))
    im = copysign(g, g.where(z.re < 0, large, small), z.im)
    return Complex(g.where(z.re < 0, small, large), im)


def _sign(g: Lowering, z: Complex) -> Complex:
    length = _length(g, z)
    return z / g.where(length.eq(0), 1, length)


def _times_i(z: Complex) -> Complex:
    return Complex(-z.im, z.re)


def _cosh(g: Lowering, z: Complex) -> Complex:
    rotation = _rotation(g, z.im)
    return Complex(g.apply("Cosh", z.re) * rotation.re, g.apply("Sinh", z.re) * rotation.im)


def _sinh(g: Lowering, z: Complex) -> Complex:
    rotation = _rotation(g, z.im)
    return Complex(g.apply("Sinh", z.re) * rotation.re, g.apply("Cosh", z.re) * rotation.im)


def _tanh(g: Lowering, z: Complex) -> Complex:
    """By the addition theorem, in which nothing overflows."""
    a, b = g.apply("Tanh", z.re), g.apply("Tan", z.im)
    return Complex(a, b) / Complex(g.scalar(1, a.dtype), a * b)


def _reciprocal(g: Lowering, z: Complex) -> Complex:
    return Complex.of(g, 1, z.re.dtype) / z


def _equal(_g: Lowering, a: Complex, b: Complex) -> Value:
    return a.re.eq(b.re) & a.im.eq(b.im)


_FUNCTIONS: dict[str, Callable[..., Complex | Value]] = {
    "complex": lambda g, re, im: Complex(re.re, im.re),
    "add": lambda g, a, b, alpha: a + b * alpha,
    "sub": lambda g, a, b, alpha: a - b * alpha,
    "rsub": lambda g, a, b, alpha: b - a * alpha,
    "mul": lambda g, a, b: a * b,
    "div": lambda g, a, b, *_: a / b,
    "reciprocal": _reciprocal,
    "_conj": lambda g, z: z.conjugate(),
    "_conj_physical": lambda g, z: z.conjugate(),
    "_neg_view": lambda g, z: -z,
    "abs": _length,
    "angle": lambda g, z: atan2(g, z.im, z.re),
    "sgn": _sign,
    "exp": _exp,
    "exp2": lambda g, z: _exp(g, z * math.log(2)),
    "log": _log,
    "log2": lambda g, z: _log(g, z) / math.log(2),
    "log10": lambda g, z: _log(g, z) / math.log(10),
    "sqrt": _sqrt,
    "rsqrt": lambda g, z: _reciprocal(g, _sqrt(g, z)),
    "sigmoid": lambda g, z: (_tanh(g, z * 0.5) + 1) * 0.5,
    "sigmoid_backward": lambda g, grad, y: grad * (y - y * y).conjugate(),
    "cosh": _cosh,
    "sinh": _sinh,
    "tanh": _tanh,
    "tanh_backward": lambda g, grad, y: grad - grad * (y * y).conjugate(),
    "cos": lambda g, z: _cosh(g, _times_i(z)),
    "sin": lambda g, z: -_times_i(_sinh(g, _times_i(z))),
    "tan": lambda g, z: -_times_i(_tanh(g, _times_i(z))),
    "eq": _equal,
    "ne": lambda g, a, b: ~_equal(g, a, b),
    "isnan": lambda g, z: g.apply("IsNaN", z.re) | g.apply("IsNaN", z.im),
    "isinf": lambda g, z: g.apply("IsInf", z.re) | g.apply("IsInf", z.im),
}
for _name, _function in _FUNCTIONS.items():
    _promoted(getattr(aten, _name))(_function)


@_promoted(aten.pow)
def power(g: Lowering, z: Complex, exponent: Complex) -> Complex:
    number = exponent.re.number if exponent.is_real else None
    if number is not None and number in range(-_LARGEST_MULTIPLIED, _LARGEST_MULTIPLIED + 1):
        one = Complex(g.full(z.shape, 1, z.re.dtype))
        product = functools.reduce(Complex.__mul__, [z] * int(abs(number)), one)
        return one / product if number < 0 else product
    y = _sqrt(g, z) if number == 0.5 else _exp(g, _log(g, z) * exponent)
    vanishes = z.re.eq(0) & z.im.eq(0) & (exponent.re > 0)
    return y.map(lambda x: g.where(vanishes, 0, x))


@_promoted(aten.mm.default, aten.bmm.default)
def matmul(g: Lowering, a: Complex, b: Complex) -> Complex:
    return a.product(b, g.matmul)


@_promoted(aten.addmm.default, aten.baddbmm.default)
def addmm(
    g: Lowering, bias: Complex, a: Complex, b: Complex, beta: Complex, alpha: Complex
) -> Complex:
    product = matmul(g, a, b) * alpha
    return product if beta.is_real and beta.re.number == 0 else product + bias * beta


@lowers_complex(aten.randn, aten.randn_like)
def normal(g: Lowering, *_: Any) -> Value:
    """Each part has half of the variance."""
    variance = 0.5 if g.out.dtype.is_complex else 1
    g.results = (g.out.as_reals,)
    return randn(g) * math.sqrt(variance)
