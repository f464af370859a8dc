"""Random numbers as a hash of the seed, the step, the micro-batch, the stream and the index.

ONNX's own random ops keep hidden state, so they could not be replayed, saved or recomputed.
"""

import math

import torch

from poptorch_like.ops.ir import Builder, Shape, Value
from poptorch_like.ops.ir.loop_builder import LoopBuilder

RANDOM = "random"
"""The input that holds the seed and the number of steps taken."""
POSITION = "position"
"""The input that numbers a micro-batch among those of its step."""

_GOLDEN = 0x9E3779B9


def random_state(g: Builder) -> Value:
    return g.input(RANDOM, torch.int64, (2,))


def _mix(x: Value) -> Value:
    """The lowbias32 hash."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


def key_of(g: Builder, rng_stream: int) -> tuple[Value, Value]:
    """The two uint32 words from which all of a stream's numbers follow, here and now."""
    seed, step = (g.reshape(g.slice(random_state(g), 0, i, 1), ()) for i in range(2))
    key = g.scalar(_GOLDEN, torch.uint32)
    for word in (seed / 2**32, seed, step, g.input(POSITION, torch.int64)):
        key = _mix(key + g.cast(word, torch.uint32))
    for number in g.step_numbers() if isinstance(g, LoopBuilder) else ():
        key = _mix(key + g.cast(number, torch.uint32))
    offset = _mix(key + rng_stream)
    return offset, _mix((offset ^ g.cast(seed, torch.uint32)) + _GOLDEN)


def hashed(g: Builder, shape: Shape, key: tuple[Value, Value]) -> Value:
    """Uniform uint32 values. The high bits are the better ones. The offset may broadcast."""
    (offset, mask), numbers = key, g.iota(math.prod(shape), torch.uint32)
    x = ((g.reshape(numbers, shape) if offset.rank else numbers) + offset) * _GOLDEN
    x = (x ^ (x >> 16) ^ mask) * 0x7FEB352D
    return g.reshape((x ^ (x >> 15)) * 0x846CA68B, shape)


def to_unit(g: Builder, words: Value) -> Value:
    """Uniform uint32 values as float32 ones in [0, 1), in steps of 2^-24."""
    return g.cast(g.cast(words >> 8, torch.int32), torch.float32) * 2.0**-24


def bits(g: Builder, shape: Shape, rng_stream: int) -> Value:
    return hashed(g, shape, key_of(g, rng_stream))


def uniform(g: Builder, shape: Shape, rng_stream: int) -> Value:
    return to_unit(g, bits(g, shape, rng_stream))
