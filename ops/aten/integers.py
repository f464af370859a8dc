"""Shifts and common divisors."""

import math

import torch

from poptorch_like import _torch
from poptorch_like.ops.aten.pointwise import pointwise
from poptorch_like.ops.ir import Builder, Value
from poptorch_like.ops.registry import aten


def _overloads(*packets: _torch.OpOverloadPacket) -> list[_torch.OpOverload]:
    names = ("Tensor", "Scalar", "Tensor_Scalar", "Scalar_Tensor")
    return [getattr(p, name) for p in packets for name in names if name in p.overloads()]


def _shifted(g: Builder, x: Value, count: Value, direction: str) -> Value:
    """A logical shift. A count that is negative or too large shifts every bit out."""
    width = 8 * x.dtype.itemsize
    unsigned = torch.uint64 if width == 64 else torch.uint32  # ONNX shifts no signed type.
    operands = g.cast(x, unsigned), g.cast(count & (width - 1), unsigned)
    moved = g.cast(g.apply("BitShift", *operands, direction=direction), x.dtype)
    return g.where((count < 0) | (count >= width), 0, moved)


@pointwise(*_overloads(aten.bitwise_left_shift, aten.__lshift__))
def shift_left(g: Builder, x: Value, count: Value) -> Value:
    return _shifted(g, x, count, "LEFT")


@pointwise(*_overloads(aten.bitwise_right_shift, aten.__rshift__))
def shift_right(g: Builder, x: Value, count: Value) -> Value:
    # Inverting a negative number before and after fills it with ones.
    sign = 0 - g.cast(x < 0, x.dtype)
    return _shifted(g, x ^ sign, count, "RIGHT") ^ sign


@pointwise(aten.gcd.default)
def gcd(g: Builder, a: Value, b: Value) -> Value:
    """Euclid's steps, as many as the worst pair needs: two neighbouring Fibonacci numbers."""
    a, b = g.apply("Abs", a), g.apply("Abs", b)
    for _ in range(math.ceil(math.log(torch.iinfo(a.dtype).max, (1 + math.sqrt(5)) / 2)) + 2):
        done = b.eq(0)
        divisor = g.where(done, 1, b)
        a, b = g.where(done, a, b), a - a / divisor * divisor
    return a
