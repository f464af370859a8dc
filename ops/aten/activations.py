"""Activation functions."""

import math

import torch

from poptorch_like.ops.aten.indexing import at_least_1d
from poptorch_like.ops.aten.pointwise import pointwise
from poptorch_like.ops.ir import Value
from poptorch_like.ops.registry import Lowering, aten, axes_of, compute_type, lowers


@pointwise(aten.relu.default)
def relu(g: Lowering, x: Value) -> Value:
    return g.apply("Max", x, 0)


@pointwise(aten.threshold_backward.default, unrounded=(2,))
def threshold_backward(g: Lowering, grad: Value, x: Value, threshold: Value) -> Value:
    return g.where(x <= threshold, 0, grad)


# Since 2.14, torch rounds the width to the dtype of a half tensor.
@pointwise(aten.softshrink.default, unrounded=(1,) if torch.__version__ < "2.14" else ())
def softshrink(g: Lowering, x: Value, width: Value) -> Value:
    return g.where(x > width, x - width, g.where(x < -width, x + width, x * 0))


@pointwise(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def shrink_backward(g: Lowering, grad: Value, x: Value, width: Value) -> Value:
    return g.where(g.apply("Abs", x) <= width, 0, grad)


@pointwise(aten.sigmoid.default)
def sigmoid(g: Lowering, x: Value) -> Value:
    # ONNX Runtime's Sigmoid is a polynomial that returns 0 below -18.
    return 1 / (1 + g.apply("Exp", -x))


@pointwise(aten.sigmoid_backward.default)
def sigmoid_backward(g: Lowering, grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


@pointwise(aten.tanh_backward.default)
def tanh_backward(g: Lowering, grad: Value, y: Value) -> Value:
    return grad * (1 - y * y)


_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_gate(g: Lowering, x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return g.apply("Tanh", (x + x * x * x * _GELU_CUBIC) * _GELU_SCALE)
    return g.apply("Erf", x * math.sqrt(0.5))


@pointwise(aten.gelu.default)
def gelu(g: Lowering, x: Value, approximate: str) -> Value:
    return x * 0.5 * (1 + _gelu_gate(g, x, approximate))


@pointwise(aten.gelu_backward.default)
def gelu_backward(g: Lowering, grad: Value, x: Value, approximate: str) -> Value:
    gate = _gelu_gate(g, x, approximate)
    if approximate == "tanh":
        slope = (1 - gate * gate) * (1 + x * x * (3 * _GELU_CUBIC)) * (0.5 * _GELU_SCALE)
    else:
        slope = g.apply("Exp", x * x * -0.5) * (0.5 * _GELU_SCALE)
    return grad * ((1 + gate) * 0.5 + x * slope)


def _softmax(op: str, g: Lowering, x: Value, dim: int) -> Value:
    x = at_least_1d(g, g.cast(x, compute_type(g.out.dtype)))
    return g.op(op, [x], x.shape, axis=dim % x.rank)


@lowers(aten._softmax.default)
def softmax(g: Lowering, x: Value, dim: int, _half_to_float: bool) -> Value:
    return _softmax("Softmax", g, x, dim)


@lowers(aten._log_softmax.default)
def log_softmax(g: Lowering, x: Value, dim: int, _half_to_float: bool) -> Value:
    return _softmax("LogSoftmax", g, x, dim)


@lowers(aten._safe_softmax.default)
def safe_softmax(g: Lowering, x: Value, dim: int, _dtype: torch.dtype | None) -> Value:
    """Attention's softmax: a row that is wholly masked gives zeros."""
    masked = g.reduce("ReduceMax", x, axes_of(x, dim)).eq(-math.inf)
    return g.where(masked, 0, _softmax("Softmax", g, x, dim))


@lowers(aten._softmax_backward_data.default)
def softmax_backward(g: Lowering, grad: Value, y: Value, dim: int, _dtype: torch.dtype) -> Value:
    grad, y = (g.cast(v, compute_type(y.dtype)) for v in (grad, y))
    return y * (grad - g.sum(grad * y, axes_of(y, dim)))


@lowers(aten._log_softmax_backward_data.default)
def log_softmax_backward(g: Lowering, grad: Value, y: Value, dim: int, _: torch.dtype) -> Value:
    grad, y = (g.cast(v, compute_type(y.dtype)) for v in (grad, y))
    return grad - g.apply("Exp", y) * g.sum(grad, axes_of(y, dim))
