"""Sorting and order statistics. NaN sorts above infinity, and ties keep their order."""

import functools
import math
from typing import Any

import torch

from poptorch_like.ops.aten.cumulative import running_sum
from poptorch_like.ops.aten.indexing import at_least_1d, gather_elements, scatter_elements
from poptorch_like.ops.aten.pointwise import is_nan
from poptorch_like.ops.ir import TensorType, Value
from poptorch_like.ops.registry import Lowering, aten, lowers


def top_positions(g: Lowering, keys: Value, axis: int, count: int, largest: bool) -> Value:
    """Where the `count` largest or smallest keys are, in order. No key may be NaN."""
    shape = (*keys.shape[:axis], count, *keys.shape[axis + 1 :])
    if 0 in shape or keys.shape[axis] == 1:
        return g.full(shape, 0, torch.int64)
    results = [TensorType(keys.dtype, shape), TensorType(torch.int64, shape)]
    inputs = [keys, g.full((1,), count, torch.int64)]
    return g.emit("TopK", inputs, results, axis=axis, largest=int(largest), sorted=1)[1]


def _order(g: Lowering, x: Value, axis: int, count: int, largest: bool = False) -> Value:
    """The positions of the first `count` entries in sorted order. ONNX's TopK cannot order NaN."""
    if not x.dtype.is_floating_point:
        return top_positions(g, x, axis, count, largest)
    nan = g.apply("IsNaN", x)
    if x.dtype != torch.float64:
        # A wider type has room between the numbers and infinity.
        keys = g.apply("Min", g.cast(x, torch.float64), torch.finfo(torch.float64).max)
        return top_positions(g, g.where(nan, math.inf, keys), axis, count, largest)
    by_number = top_positions(g, g.where(nan, 0, x), axis, x.shape[axis], largest)
    nan = gather_elements(g, g.cast(nan, torch.int32), by_number, axis)
    return gather_elements(g, by_number, top_positions(g, nan, axis, count, largest), axis)


def _along(g: Lowering, x: Value, dim: int) -> tuple[Value, int]:
    return at_least_1d(g, x), dim % max(x.rank, 1)


@lowers(aten.topk.default)
def topk(g: Lowering, x: Value, count: int, dim: int, largest: bool, *_: Any) -> list[Value]:
    x, axis = _along(g, x, dim)
    positions = _order(g, x, axis, count if g.out.shape else 1, largest)
    return [gather_elements(g, x, positions, axis), positions]


@lowers(aten.sort.default, aten.sort.stable)
def sort(g: Lowering, x: Value, *options: Any) -> list[Value]:
    dim, descending = options[-2:]
    return topk(g, x, x.shape[dim] if x.rank else 1, dim, descending)


@lowers(aten.kthvalue.default)
def kthvalue(g: Lowering, x: Value, k: int, dim: int, _keep: bool) -> list[Value]:
    x, axis = _along(g, x, dim)
    position = g.slice(_order(g, x, axis, k), axis, k - 1, 1)
    return [gather_elements(g, x, position, axis), position]


def _median(skip_nan: bool, g: Lowering, x: Value, dim: int | None = None, *_: Any) -> list[Value]:
    if dim is None and x.numel == 0:
        return [g.scalar(math.nan if x.dtype.is_floating_point else 0, x.dtype)]
    x, axis = _along(g, g.reshape(x, [x.numel]), 0) if dim is None else _along(g, x, dim)
    numbers = g.sum(g.cast(~is_nan(g, x), torch.int64), [axis])
    middle = g.apply("Max", numbers - 1, 0) / 2
    if not skip_nan:
        middle = g.where(numbers < x.shape[axis], numbers, middle)
    position = gather_elements(g, _order(g, x, axis, x.shape[axis]), middle, axis)
    return [gather_elements(g, x, position, axis), position][: len(g.results)]


lowers(aten.median.default, aten.median.dim)(functools.partial(_median, False))
lowers(aten.nanmedian.default, aten.nanmedian.dim)(functools.partial(_median, True))


@lowers(aten.mode.default)
def mode(g: Lowering, x: Value, dim: int, _keep: bool) -> list[Value]:
    """The least of the most frequent values, and its last position."""
    x, axis = _along(g, x, dim)
    size = x.shape[axis]
    order = _order(g, x, axis, size)
    ordered = gather_elements(g, x, order, axis)
    previous = g.concat([g.slice(ordered, axis, 0, n) for n in (1, size - 1)], axis)
    starts = g.cast(~ordered.eq(previous), torch.int64)
    runs = running_sum(g, starts, axis)
    runs = runs - g.slice(runs, axis, 0, 1)
    by_run = scatter_elements(g, g.full(x.shape, 0, runs.dtype), axis, runs, 1, "add")
    lengths = gather_elements(g, by_run, runs, axis)
    first = top_positions(g, lengths, axis, 1, largest=True)
    last = first + g.reduce("ReduceMax", lengths, [axis]) - 1
    return [gather_elements(g, ordered, last, axis), gather_elements(g, order, last, axis)]
