"""Random draws."""

import math
from typing import Any

import torch

from poptorch_like.ops import generator
from poptorch_like.ops.ir import Operand, Value
from poptorch_like.ops.registry import Lowering, aten, compute_type, lowers


@lowers(aten.rand, aten.rand_like)
def rand(g: Lowering, *_: Any) -> Value:
    drawn = generator.uniform(g, g.out.shape, g.draw)
    # Rounding to a half type must not reach 1.
    below_one = 1 - torch.finfo(g.out.dtype).eps / 2
    return g.apply("Min", drawn, below_one) if g.out.dtype.itemsize == 2 else drawn


@lowers(aten.uniform.default)
def uniform(g: Lowering, x: Value, low: float, high: float, _generator: Any) -> Value:
    return g.cast(rand(g), compute_type(x.dtype)) * (high - low) + low


@lowers(aten.randn, aten.randn_like)
def randn(g: Lowering, *_: Any) -> Value:
    radius, angle = (generator.uniform(g, g.out.shape, g.draw + i) for i in range(2))
    length = g.apply("Sqrt", g.apply("Log", 1 - radius) * -2)
    return length * g.apply("Cos", angle * (2 * math.pi))


@lowers(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(g: Lowering, _like: Value, probability: Operand, _generator: Any) -> Value:
    return generator.uniform(g, g.out.shape, g.draw) < g.cast(probability, torch.float32)


@lowers(aten.bernoulli.default)
def bernoulli_of(g: Lowering, probability: Value, _generator: Any) -> Value:
    return bernoulli(g, probability, probability, None)
