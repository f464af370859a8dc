"""A complex value as its two parts, and the table of the rules that take and give such values.

Between two operators a complex tensor is laid out as `torch.view_as_real` shows it. The builder
cancels a join that is split again, so that costs nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from poptorch_like.ops.ir import Builder, TensorType, Value
from poptorch_like.ops.ir.graph import broadcast
from poptorch_like.ops.registry import F, compute_type, registers

COMPLEX_RULES: dict[Any, Callable[..., Any]] = {}


def lowers_complex(*ops: Any) -> Callable[[F], F]:
    """As `lowers`, for the calls that have a complex argument or result."""
    return registers(COMPLEX_RULES, ops)


class Complex:
    """Its operators take another `Complex`, or a real operand of the parts' dtype."""

    __slots__ = ("_pairs", "im", "re")

    def __init__(self, re: Value, im: Value | None = None) -> None:
        self.re, self.im = re, re.g.scalar(0, re.dtype) if im is None else im
        self._pairs: Value | None = None

    @classmethod
    def of(cls, g: Builder, x: Any, dtype: torch.dtype) -> Complex:
        """Any tensor or number, with parts of `dtype`."""
        if isinstance(x, Complex):
            return cls(g.cast(x.re, dtype), g.cast(x.im, dtype))
        if isinstance(x, complex):
            return cls(g.scalar(x.real, dtype), g.scalar(x.imag, dtype))
        return cls(g.cast(x, dtype))

    @classmethod
    def split(cls, pairs: Value) -> Complex:
        g, shape = pairs.g, pairs.shape[:-1]
        z = cls(*(g.reshape(g.slice(pairs, len(shape), i, 1), shape) for i in (0, 1)))
        z._pairs = pairs
        return z

    def joined(self) -> Value:
        if self._pairs is not None:
            return self._pairs
        g, shape = self.re.g, self.shape
        return g.concat([g.unsqueeze(x, len(shape)) for x in self.whole_parts()], len(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return broadcast(self.re.shape, self.im.shape)

    @property
    def type(self) -> TensorType:
        return TensorType(self.re.dtype.to_complex(), self.shape)

    @property
    def is_real(self) -> bool:
        return self.im.number == 0

    def whole_parts(self) -> list[Value]:
        """Both parts, each of the whole shape."""
        return [self.re.g.expand(x, self.shape) for x in (self.re, self.im)]

    def map(self, function: Callable[[Value], Value]) -> Complex:
        """A linear function of real values, applied to each part."""
        re, im = self.whole_parts()
        return Complex(function(re), None if self.is_real else function(im))

    def product(self, other: Complex, times: Callable[[Value, Value], Value]) -> Complex:
        """A bilinear function of real values, such as a matmul, applied to complex ones."""
        (a, b), (c, d) = self.whole_parts(), other.whole_parts()
        if other.is_real:
            return self.map(lambda x: times(x, c))
        if self.is_real:
            return Complex(times(a, c), times(a, d))
        return Complex(times(a, c) - times(b, d), times(a, d) + times(b, c))

    def conjugate(self) -> Complex:
        return self if self.is_real else Complex(self.re, -self.im)

    def _like(self, other: Any) -> Complex:
        return Complex.of(self.re.g, other, self.re.dtype)

    def __add__(self, other: Any) -> Complex:
        z = self._like(other)
        im = self.im if z.is_real else z.im if self.is_real else self.im + z.im
        return Complex(self.re + z.re, im)

    def __neg__(self) -> Complex:
        return self.map(Value.__neg__)

    def __sub__(self, other: Any) -> Complex:
        return self + -self._like(other)

    def __mul__(self, other: Any) -> Complex:
        return self.product(self._like(other), Value.__mul__)

    def __truediv__(self, other: Any) -> Complex:
        g, z = self.re.g, self._like(other)
        if z.is_real:
            return self.map(lambda x: x / z.re)
        # The divisor is scaled first, since its square may overflow or vanish.
        scale = g.apply("Max", g.apply("Abs", z.re), g.apply("Abs", z.im))
        is_zero = scale.eq(0)
        unit = Complex(g.where(is_zero, 1, z.re / scale), g.where(is_zero, 0, z.im / scale))
        norm = (unit.re * unit.re + unit.im * unit.im) * scale
        return (self * unit.conjugate()).map(lambda x: x / norm)


def part_type(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The dtype in which torch computes the parts of the widest of these."""
    reals = (x.to_real() for x in dtypes if x.is_complex or x.is_floating_point)
    return compute_type(max(reals, key=lambda x: x.itemsize))


def involves_complex(arguments: Iterable[Any], results: Iterable[TensorType | None]) -> bool:
    operands = (x for each in arguments for x in (each if isinstance(each, list) else [each]))
    return any(isinstance(x, Complex | complex) for x in operands) or any(
        result and result.dtype.is_complex for result in results
    )
