"""Random draws. Each follows torch's distribution, from a stream of its own."""

import math
from typing import Any

import torch

from poptorch_like.ops.aten import rng
from poptorch_like.ops.aten.cumulative import running_sum
from poptorch_like.ops.aten.indexing import gather_elements
from poptorch_like.ops.aten.sorting import top_positions
from poptorch_like.ops.ir import Operand, Shape, Value
from poptorch_like.ops.registry import Lowering, aten, compute_type, lowers

_GAMMA_TRIES = 8
"""Each is accepted 19 times in 20 or more, so all of them fail once in 10^10 draws at most."""


def _unit(g: Lowering, shape: Shape, dtype: torch.dtype) -> Value:
    """Fresh values in [0, 1), in the dtype that torch computes `dtype` in."""
    drawn = rng.uniform(g, shape, g.next_rng_stream())
    if dtype != torch.float64:
        return drawn
    finer = rng.uniform(g, shape, g.next_rng_stream())
    return g.cast(drawn, dtype) + g.cast(finer, dtype) * 2.0**-24


def _exponential(g: Lowering, shape: Shape, dtype: torch.dtype) -> Value:
    """Never zero, since callers divide by it or take its logarithm."""
    least = torch.finfo(compute_type(dtype)).eps / 2
    return -g.apply("Log", 1 - g.apply("Max", _unit(g, shape, dtype), least))


def _words(g: Lowering, shape: Shape) -> Value:
    """Fresh int64 values, uniform over all 64 bits."""
    high, low = (g.cast(rng.bits(g, shape, g.next_rng_stream()), torch.int64) for _ in range(2))
    # The low bits of each are the poorer ones, so its high bits are folded into them.
    return (high ^ (high / 2**16)) * 2**32 + (low ^ (low / 2**16))


# Continuous


@lowers(aten.rand, aten.rand_like)
def rand(g: Lowering, *_: Any) -> Value:
    drawn = _unit(g, g.out.shape, g.out.dtype)
    # Rounding to a half type must not reach 1.
    below_one = 1 - torch.finfo(g.out.dtype).eps / 2
    return g.apply("Min", drawn, below_one) if g.out.dtype.itemsize == 2 else drawn


@lowers(aten.uniform.default)
def uniform(g: Lowering, _like: Value, low: float, high: float, *_: Any) -> Value:
    return rand(g) * (high - low) + low


@lowers(aten.randn, aten.randn_like)
def randn(g: Lowering, *_: Any) -> Value:
    radius, angle = (_unit(g, g.out.shape, g.out.dtype) for _ in range(2))
    length = g.apply("Sqrt", g.apply("Log", 1 - radius) * -2)
    return length * g.apply("Cos", angle * (2 * math.pi))


@lowers(aten.normal.Tensor_float, aten.normal.float_Tensor)
@lowers(aten.normal.Tensor_Tensor, aten.normal.float_float)
def normal(g: Lowering, mean: Operand, std: Operand, *_: Any) -> Value:
    drawn = randn(g)
    if isinstance(std, Value):
        g.check(~(std >= 0), "normal needs a std of 0 or more.", "Check how the std is computed.")
    return drawn * g.cast(std, drawn.dtype) + g.cast(mean, drawn.dtype)


@lowers(aten.normal_functional.default)
def normal_like(g: Lowering, _like: Value, mean: float, std: float, *_: Any) -> Value:
    return normal(g, mean, std)


@lowers(aten.log_normal.default)
def log_normal(g: Lowering, _like: Value, mean: float, std: float, *_: Any) -> Value:
    return g.apply("Exp", normal(g, mean, std))


@lowers(aten.exponential.default)
def exponential(g: Lowering, like: Value, rate: float, *_: Any) -> Value:
    return _exponential(g, like.shape, like.dtype) / rate


@lowers(aten.cauchy.default)
def cauchy(g: Lowering, like: Value, median: float, sigma: float, *_: Any) -> Value:
    return g.apply("Tan", (_unit(g, like.shape, like.dtype) - 0.5) * math.pi) * sigma + median


@lowers(aten._standard_gamma.default)
def standard_gamma(g: Lowering, shape: Value, *_: Any) -> Value:
    """Marsaglia and Tsang's rejection method at `shape` + 1, scaled back to `shape`."""
    dtype = compute_type(shape.dtype)
    d = g.cast(shape, dtype) + 2 / 3
    accepted = g.scalar(1, dtype)
    for _try in range(_GAMMA_TRIES):
        x = randn(g)
        root = 1 + x / g.apply("Sqrt", 9 * d)
        cube = root * root * root
        bound = x * x * 0.5 + d * (1 - cube + g.apply("Log", cube))
        accepted = g.where(-_exponential(g, x.shape, dtype) < bound, cube, accepted)
    scale = g.apply("Exp", -_exponential(g, shape.shape, dtype) / g.cast(shape, dtype))
    return g.apply("Max", d * accepted * scale, torch.finfo(shape.dtype).tiny)


# Discrete


@lowers(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(g: Lowering, _like: Value, probability: Operand, *_: Any) -> Value:
    if isinstance(probability, Value):
        is_valid = (probability >= 0) & (probability <= 1)
        g.check(
            ~is_valid, "bernoulli needs probabilities in [0, 1].", "Clamp them, or use sigmoid."
        )
    return _unit(g, g.out.shape, torch.float32) < g.cast(probability, torch.float32)


@lowers(aten.bernoulli.default)
def bernoulli_of(g: Lowering, probability: Value, *_: Any) -> Value:
    return bernoulli(g, probability, probability)


@lowers(aten.geometric.default)
def geometric(g: Lowering, like: Value, p: float, *_: Any) -> Value:
    return g.apply("Ceil", _exponential(g, like.shape, torch.float64) / -math.log1p(-p))


@lowers(aten.randint.low, aten.randint.low_generator)
def randint(g: Lowering, low: int, high: int, *_: Any) -> Value:
    words, span = _words(g, g.out.shape), high - low
    if span >= 2**63:
        spare = g.cast(words, torch.uint64)
        return words if span == 2**64 else g.cast(spare - spare / span * span, torch.int64) + low
    words = words & (2**63 - 1)
    return words - words / span * span + low


@lowers(aten.randint.default, aten.randint.generator)
def randint_below(g: Lowering, high: int, *_: Any) -> Value:
    return randint(g, 0, high)


@lowers(aten.randint_like.default, aten.random.to)
def randint_below_like(g: Lowering, _like: Value, high: int, *_: Any) -> Value:
    return randint(g, 0, high)


@lowers(aten.randint_like.low_dtype, getattr(aten.random, "from"), aten.random.default)
def randint_like(
    g: Lowering, like: Value, low: int | None, high: int | None = None, *_: Any
) -> Value:
    """Without `high`, up to the last integer that the dtype counts to."""
    if high is None and like.dtype.is_floating_point:
        high = int(2 / torch.finfo(like.dtype).eps) + 1
    elif high is None:
        high = 2 if like.dtype == torch.bool else torch.iinfo(like.dtype).max + 1
    return randint(g, low or 0, high)


@lowers(aten.randperm.default, aten.randperm.generator)
def randperm(g: Lowering, count: int, *_: Any) -> Value:
    return top_positions(g, _unit(g, (count,), torch.float64), 0, count, largest=True)


@lowers(aten.multinomial.default)
def multinomial(g: Lowering, weights: Value, count: int, replacement: bool, *_: Any) -> Value:
    weights, axis = g.cast(weights, compute_type(weights.dtype)), weights.rank - 1
    is_valid = (weights >= 0) & (weights < math.inf) & (g.sum(weights, [axis]) > 0)
    g.check(
        ~is_valid,
        "multinomial needs finite weights that are not negative, and not all zero.",
        "Pass probabilities, such as the softmax of scores.",
    )
    if not replacement or count == 1:
        keys = weights / _exponential(g, weights.shape, weights.dtype)
        return top_positions(g, keys, axis, count, largest=True)
    # A binary search for how many of the running sums each draw has passed.
    sums, last = running_sum(g, weights, axis), weights.shape[axis] - 1
    drawn = _unit(g, g.out.shape, sums.dtype) * g.slice(sums, axis, last, 1)
    passed = g.full(g.out.shape, 0, torch.int64)
    for bit in reversed(range(last.bit_length())):
        trial = g.apply("Min", passed + 2**bit, last)
        edge = gather_elements(g, sums, trial - 1, axis)
        passed = g.where(edge <= drawn, trial, passed)
    return passed


# Layers


@lowers(aten.native_dropout.default)
def dropout(g: Lowering, x: Value, p: float, train: bool | None) -> list[Value]:
    if train is False:
        return [x, g.full(x.shape, True, torch.bool)]
    x, kept = g.cast(x, compute_type(x.dtype)), bernoulli(g, x, 1 - p)
    return [x * g.cast(kept, x.dtype) * (1 / (1 - p) if p < 1 else 0), kept]


@lowers(aten.rrelu_with_noise_functional.default)
def rrelu(
    g: Lowering, x: Value, noise: Value, lower: float, upper: float, training: bool, *_: Any
) -> list[Value]:
    x = g.cast(x, compute_type(x.dtype))
    slope = uniform(g, x, lower, upper) if training else g.scalar((lower + upper) / 2, x.dtype)
    factor = g.where(x <= 0, slope, 1)
    return [x * factor, factor if training else noise]
