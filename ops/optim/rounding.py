"""Stochastic rounding to a half type."""

import torch

from poptorch_like.ops.aten import rng
from poptorch_like.ops.ir import Builder, Value


def round_stochastically(g: Builder, x: Value, dtype: torch.dtype, rng_stream: int) -> Value:
    """One of the two `dtype` neighbours of the float32 `x`, drawn so that the mean is `x`."""
    info = torch.finfo(dtype)
    nearest = g.cast(x, dtype)
    start = g.cast(nearest, x.dtype)
    error = x - start
    # Between 0.625 and 1.25 of the gap on either side, so it rounds to the very next number.
    distance = g.apply("Max", g.apply("Abs", start) * (0.625 * info.eps), info.tiny * info.eps)
    other = g.cast(start + g.where(error > 0, distance, -distance), dtype)
    chance = error / (g.cast(other, x.dtype) - start)
    return g.where(rng.uniform(g, x.shape, rng_stream) < chance, other, nearest)
