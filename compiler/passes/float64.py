"""Computes in float64, from other ops, those for which ONNX Runtime has only float32 kernels."""

import math
from collections.abc import Callable

import torch

from poptorch_like.compiler.passes.convolution import AS_MATMULS
from poptorch_like.ops.aten.elementary import copysign, expm1, log1p
from poptorch_like.ops.aten.special import erf
from poptorch_like.ops.ir import Builder, Node, Value

_HUGE = 1e150
"""A number near the largest whose square is finite."""


def _tan(g: Builder, x: Value) -> Value:
    return g.apply("Sin", x) / g.apply("Cos", x)


def _atan(g: Builder, x: Value) -> Value:
    """The float32 arctangent, corrected by the tangent of its error."""
    x = g.clamp(x, -_HUGE, _HUGE)
    rough = g.cast(g.apply("Atan", g.cast(x, torch.float32)), x.dtype)
    sine, cosine = g.apply("Sin", rough), g.apply("Cos", rough)
    return rough + (x * cosine - sine) / (cosine + x * sine)


def _asin(g: Builder, x: Value) -> Value:
    return _atan(g, x / g.apply("Sqrt", (1 - x) * (1 + x)))


def _acos(g: Builder, x: Value) -> Value:
    return 2 * _atan(g, g.apply("Sqrt", (1 - x) / (1 + x)))


def _sinh(g: Builder, x: Value) -> Value:
    return (expm1(g, x * 0.5) - expm1(g, x * -0.5)) * _cosh(g, x * 0.5)


def _cosh(g: Builder, x: Value) -> Value:
    root = g.apply("Exp", g.apply("Abs", x) * 0.5)  # e^x overflows a little before cosh does.
    return root * 0.5 * root + 0.5 / (root * root)


def _asinh(g: Builder, x: Value) -> Value:
    size = g.apply("Abs", x)
    near = log1p(g, size + x * x / (1 + g.apply("Sqrt", 1 + x * x)))
    return copysign(g, g.where(size > _HUGE, g.apply("Log", size) + math.log(2), near), x)


def _acosh(g: Builder, x: Value) -> Value:
    near = log1p(g, x - 1 + g.apply("Sqrt", x - 1) * g.apply("Sqrt", x + 1))
    return g.where(x > _HUGE, g.apply("Log", x) + math.log(2), near)


def _atanh(g: Builder, x: Value) -> Value:
    return (log1p(g, x) - log1p(g, -x)) * 0.5


Form = Callable[[Builder, Node, list[Value]], Value]


def _unary(function: Callable[[Builder, Value], Value]) -> Form:
    return lambda g, _node, inputs: function(g, inputs[0])


DOUBLE_FORMS: dict[str, Form] = {
    "Tan": _unary(_tan),
    "Atan": _unary(_atan),
    "Asin": _unary(_asin),
    "Acos": _unary(_acos),
    "Sinh": _unary(_sinh),
    "Cosh": _unary(_cosh),
    "Asinh": _unary(_asinh),
    "Acosh": _unary(_acosh),
    "Atanh": _unary(_atanh),
    "Erf": _unary(erf),
    **AS_MATMULS,
}
"""For each op, the function that builds it in float64. It may use composites."""
