"""Arithmetic, comparisons and logic."""

import functools
from collections.abc import Callable, Container
from typing import Any

import torch

from poptorch_like.ops.ir import Operand, Value
from poptorch_like.ops.ir.symints import to_torch
from poptorch_like.ops.registry import F, Lowering, aten, compute_type, lowers


def pointwise(*ops: Any, unrounded: Container[int] = ()) -> Callable[[F], F]:
    """Like `lowers`, with tensors and numbers cast to the dtype in which torch computes.

    Where the result is of a half type, torch rounds each operand to that type first. The exception
    is a single number at one of the `unrounded` positions, such as a factor.
    """

    def register(rule: F) -> F:
        @lowers(*ops)
        def promoted(g: Lowering, *args: Any) -> Value:
            def operand(position: int, x: Operand) -> Value:
                is_kept = position in unrounded and (not isinstance(x, Value) or x.numel == 1)
                return g.cast(x if is_kept else g.cast(x, g.out.dtype), compute_type(g.out.dtype))

            return rule(
                g, *(operand(i, x) if isinstance(x, Operand) else x for i, x in enumerate(args))
            )

        return rule

    return register


def common_type(a: Operand, b: Operand) -> torch.dtype:
    """torch's promotion of two operands, in which 0-d tensors and numbers count for less."""
    a_like, b_like = (
        torch.empty((0,) * min(x.rank, 1), dtype=x.dtype) if isinstance(x, Value) else to_torch(x)
        for x in (a, b)
    )
    return torch.result_type(a_like, b_like)


def _direct(op: str, g: Lowering, x: Value) -> Value:
    return g.apply(op, x)


for _name in (
    *("Neg", "Abs", "Sqrt", "Exp", "Log", "Tanh", "Erf", "Sin", "Cos", "Tan"),
    *("Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
):
    pointwise(getattr(aten, _name.lower()).default)(functools.partial(_direct, _name))


def _rounding(op: str, g: Lowering, x: Value) -> Value:
    return g.apply(op, x) if x.dtype.is_floating_point else x


for _name in ("Floor", "Ceil", "Round"):
    pointwise(getattr(aten, _name.lower()).default)(functools.partial(_rounding, _name))


@pointwise(aten.trunc.default)
def trunc(g: Lowering, x: Value) -> Value:
    return g.where(x < 0, _rounding("Ceil", g, x), _rounding("Floor", g, x))


@pointwise(aten.add.Tensor, aten.add.Scalar)
def add(g: Lowering, a: Value, b: Value, alpha: Value) -> Value:
    return a | (b & alpha) if a.dtype == torch.bool else a + b * alpha


@pointwise(aten.sub.Tensor, aten.sub.Scalar)
def sub(g: Lowering, a: Value, b: Value, alpha: Value) -> Value:
    return a - b * alpha


@pointwise(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(g: Lowering, a: Value, b: Value, alpha: Value) -> Value:
    return b - a * alpha


@pointwise(aten.mul.Tensor, aten.mul.Scalar, unrounded=(0, 1))
def mul(g: Lowering, a: Value, b: Value) -> Value:
    return a & b if a.dtype == torch.bool else a * b


def _safe_divisor(g: Lowering, b: Value) -> Value:
    """An integer divisor that cannot trap the processor. Callers deal with -1 themselves."""
    if b.number not in (None, 0, -1):
        return b
    g.check(b.eq(0), "An integer was divided by zero.", "Check the divisor, or divide floats.")
    return g.where(b.eq(0) | _is_minus_one(g, b), 1, b)


def _is_minus_one(g: Lowering, b: Value) -> Value:
    if b.number is not None or not b.dtype.is_signed:
        return g.scalar(b.number == -1, torch.bool)
    return b.eq(-1)


def _quotient(g: Lowering, a: Value, b: Value) -> Value:
    """Integer division toward zero."""
    return g.where(_is_minus_one(g, b), 0 - a, a / _safe_divisor(g, b))


@pointwise(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(g: Lowering, a: Value, b: Value) -> Value:
    if a.dtype.is_floating_point:
        return g.apply("Mod", a, b, fmod=1)
    return a - _quotient(g, a, b) * b


def _rounded_up(rest: Value, b: Value) -> Value:
    """Where division toward zero, which left `rest`, lies above division toward minus infinity."""
    return ~rest.eq(0) & ((rest < 0) ^ (b < 0))


@pointwise(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(g: Lowering, a: Value, b: Value) -> Value:
    rest = fmod(g, a, b)
    return g.where(_rounded_up(rest, b), rest + b, rest)


@pointwise(aten.floor_divide.default, aten.floor_divide.Scalar, unrounded=(1,))
def floor_divide(g: Lowering, a: Value, b: Value) -> Value:
    rest = fmod(g, a, b)
    excess = g.cast(_rounded_up(rest, b), a.dtype)
    if not a.dtype.is_floating_point:
        return _quotient(g, a, b) - excess
    # floor(a / b) is off by one where the quotient rounds up to a whole number.
    whole = g.apply("Round", (a - rest) / b) - excess
    # A zero has the sign of the true quotient.
    return g.where(b.eq(0), a / b, g.where(whole.eq(0), a / b * 0, whole))


@pointwise(
    aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode, unrounded=(0, 1)
)
def div(g: Lowering, a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(g, a, b)
    if rounding_mode is None:
        return a / b
    if not a.dtype.is_floating_point:
        return _quotient(g, a, b)
    # torch rounds a half quotient before it truncates, unless the divisor is a single number.
    return trunc(g, a / b if b.numel == 1 else g.cast(g.cast(a / b, g.out.dtype), a.dtype))


@pointwise(aten.reciprocal.default)
def reciprocal(g: Lowering, x: Value) -> Value:
    return 1 / x


@pointwise(aten.rsqrt.default)
def rsqrt(g: Lowering, x: Value) -> Value:
    return 1 / g.apply("Sqrt", x)


@pointwise(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(g: Lowering, x: Value, exponent: Value) -> Value:
    number = exponent.number
    if number in (0, 1, 2, 3, 4):
        return functools.reduce(
            functools.partial(mul, g), [x] * int(number), g.full(g.out.shape, 1, x.dtype)
        )
    if x.dtype.is_floating_point and number in (0.5, -0.5, -1, -2):
        positive = g.apply("Sqrt", x) if abs(number) < 1 else x if number == -1 else x * x
        return positive if number > 0 else 1 / positive
    return g.apply("Pow", x, exponent) if x.dtype.is_floating_point else _whole_power(x, exponent)


def _whole_power(x: Value, exponent: Value) -> Value:
    """By squaring, since ONNX Runtime's Pow takes integers through float64."""
    g, known = x.g, exponent.number
    if x.dtype == torch.bool:
        return x | ~exponent
    total, square = g.full(x.shape, 1, x.dtype), x
    for bit in range(int(known or torch.iinfo(x.dtype).max).bit_length()):
        if known is None:
            total = g.where((exponent & 2**bit).eq(0), total, total * square)
        elif int(known) & 2**bit:
            total = total * square
        square = square * square
    return g.where((exponent < 0) & ~g.apply("Abs", x).eq(1), 0, total)


@pointwise(aten.sign.default, aten.sgn.default)
def sign(g: Lowering, x: Value) -> Value:
    # Unlike ONNX's Sign, torch's gives 0 for NaN.
    return x if x.dtype == torch.bool else g.cast(x > 0, x.dtype) - g.cast(x < 0, x.dtype)


@pointwise(aten.maximum.default, aten.clamp_min.default, aten.clamp_min.Tensor)
def maximum(g: Lowering, a: Value, b: Value) -> Value:
    return a | b if a.dtype == torch.bool else g.apply("Max", a, b)


@pointwise(aten.minimum.default, aten.clamp_max.default, aten.clamp_max.Tensor)
def minimum(g: Lowering, a: Value, b: Value) -> Value:
    return a & b if a.dtype == torch.bool else g.apply("Min", a, b)


def _ignoring_nan(pick: Callable[..., Value], g: Lowering, a: Value, b: Value) -> Value:
    return g.where(is_nan(g, a), b, g.where(is_nan(g, b), a, pick(g, a, b)))


pointwise(aten.fmax.default)(functools.partial(_ignoring_nan, maximum))
pointwise(aten.fmin.default)(functools.partial(_ignoring_nan, minimum))


@pointwise(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
def clamp(g: Lowering, x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else maximum(g, x, low)
    return x if high is None else minimum(g, x, high)


@lowers(aten.where.self)
def where(g: Lowering, condition: Value, a: Value, b: Value) -> Value:
    dtype = g.out.dtype
    return g.where(g.cast(condition, torch.bool), g.cast(a, dtype), g.cast(b, dtype))


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(g: Lowering, x: Value, mask: Value, fill: Operand) -> Value:
    return g.where(mask, g.cast(fill, x.dtype), x)


def _compare(op: str, g: Lowering, a: Value, b: Operand) -> Value:
    dtype = common_type(a, b)
    dtype = torch.int32 if dtype == torch.bool else dtype
    return g.apply(op, g.cast(a, dtype), g.cast(b, dtype))


for _packet, _name in (
    (aten.eq, "Equal"),
    (aten.lt, "Less"),
    (aten.le, "LessOrEqual"),
    (aten.gt, "Greater"),
    (aten.ge, "GreaterOrEqual"),
):
    lowers(_packet.Tensor, _packet.Scalar)(functools.partial(_compare, _name))


@lowers(aten.ne.Tensor, aten.ne.Scalar)
def not_equal(g: Lowering, a: Value, b: Operand) -> Value:
    return ~_compare("Equal", g, a, b)


def _classify(op: str, g: Lowering, x: Value) -> Value:
    return g.apply(op, x) if x.dtype.is_floating_point else g.full(x.shape, False, torch.bool)


is_nan = lowers(aten.isnan.default)(functools.partial(_classify, "IsNaN"))
lowers(aten.isinf.default)(functools.partial(_classify, "IsInf"))


def _logic(op: str, g: Lowering, *operands: Value) -> Value:
    return g.apply(op if operands[0].dtype == torch.bool else f"Bitwise{op}", *operands)


for _name in ("And", "Or", "Xor", "Not"):
    pointwise(getattr(aten, f"logical_{_name.lower()}"), getattr(aten, f"bitwise_{_name.lower()}"))(
        functools.partial(_logic, _name)
    )
