"""Max pooling over windows that do not slide evenly, adaptive or fractional; and unpooling."""

import functools
import math
from typing import Any

import torch

from poptorch_like.ops.aten.indexing import gather_elements, in_range, scatter_elements
from poptorch_like.ops.aten.pooling import max_pool, max_pool_backward, position_of, ranked
from poptorch_like.ops.aten.resizing import adaptive_windows
from poptorch_like.ops.ir import Shape, Value
from poptorch_like.ops.registry import Lowering, aten, compute_type, lowers


def _planes(g: Lowering, x: Value, rank: int) -> Value:
    """`x` with one row for each map."""
    return g.reshape(x, (math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:])))


def _maxima(g: Lowering, x: Value, windows: list[Value]) -> list[Value]:
    """`windows` holds for each axis the positions `[planes or 1, count, taps]` that it reads."""
    rank, positions = len(windows), g.scalar(0, torch.int32)
    for axis, window in enumerate(windows):
        shape = [window.shape[0]] + [1] * (2 * rank)
        shape[1 + axis], shape[1 + rank + axis] = window.shape[1:]
        positions = positions * x.shape[axis - rank] + g.reshape(g.cast(window, torch.int32), shape)
    positions = g.reshape(
        positions, (positions.shape[0], math.prod(positions.shape[1 : 1 + rank]), -1)
    )
    planes = _planes(g, x, rank)
    if positions.shape[0] == 1:
        taps = g.gather(planes, g.reshape(positions, positions.shape[1:]), 1)
    else:
        taps = g.reshape(gather_elements(g, planes, _planes(g, positions, 2), 1), positions.shape)
    best = g.reduce("ReduceMax", taps, [2])
    return [best, position_of(g, g.reduce("ReduceMin", ranked(g, taps, best, positions), [2]))]


def _even_geometry(sizes: Shape, counts: Shape) -> tuple[Any, ...] | None:
    """The kernel, strides, padding and dilations of adaptive windows that do slide evenly."""
    pairs = list(zip(sizes, counts, strict=True))
    if any(not count or size % count for size, count in pairs):
        return None
    kernel = [size // count for size, count in pairs]
    return kernel, kernel, 0, 1


@lowers(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(g: Lowering, x: Value, counts: list[int]) -> list[Value]:
    if 0 in g.out.shape:
        return [x, x]
    rank = len(counts)
    if geometry := _even_geometry(x.shape[-rank:], tuple(counts)):
        return max_pool(rank, g, x, *geometry)
    windows = map(adaptive_windows, x.shape[-rank:], counts)
    return _maxima(g, x, [g.constant(taps.positions[None]) for taps in windows])


@lowers(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(
    g: Lowering, x: Value, kernel: list[int], counts: list[int], samples: Value
) -> list[Value]:
    if 0 in g.out.shape:
        return [x, x]
    rank, windows = len(counts), []
    samples = g.slice(g.reshape(samples, (-1, rank, 1)), 0, 0, math.prod(x.shape[:-rank]))
    for axis, (size, taps, count) in enumerate(zip(x.shape[-rank:], kernel, counts, strict=True)):
        # In two dimensions torch takes the width's sample first.
        sample = g.slice(samples, 1, 1 - axis if rank == 2 else axis, 1)
        step, results = (size - taps) / max(count - 1, 1), g.iota(count, x.dtype, trailing=1)
        start = g.cast((results + sample) * step, torch.int32) - g.cast(sample * step, torch.int32)
        start = g.where(results.eq(count - 1), size - taps, g.clamp(start, 0, size - taps))
        windows.append(start + g.iota(taps, torch.int32))
    return _maxima(g, x, windows)


def _scattered(g: Lowering, rank: int, x: Value, positions: Value, reduction: str) -> Value:
    """The call's result: zeros, with each entry of `x` at its position on its map."""
    x = _planes(g, g.cast(x, compute_type(x.dtype)), rank)
    blank = _planes(g, g.full(g.out.shape, 0, x.dtype), rank)
    return scatter_elements(g, blank, 1, _planes(g, positions, rank), x, reduction)


def _adaptive_backward(rank: int, g: Lowering, grad: Value, x: Value, positions: Value) -> Value:
    if geometry := _even_geometry(x.shape[-rank:], grad.shape[-rank:]):
        return max_pool_backward(rank, g, grad, x, *geometry, positions)
    return _scattered(g, rank, grad, positions, "add")


@lowers(aten.fractional_max_pool2d_backward.default)
def fractional_max_pool_backward(g: Lowering, grad: Value, *rest: Any) -> Value:
    return _scattered(g, 2, grad, rest[-1], "add")


def _max_unpool(rank: int, g: Lowering, x: Value, positions: Value, *_: Any) -> Value:
    positions = in_range(g, positions, math.prod(g.out.shape[-rank:]), "An unpooling index")
    return _scattered(g, rank, x, positions, "none")


for _rank in (2, 3):
    for _name, _rule in (
        (f"adaptive_max_pool{_rank}d_backward", _adaptive_backward),
        (f"max_unpool{_rank}d", _max_unpool),
    ):
        lowers(getattr(aten, _name).default)(functools.partial(_rule, _rank))
