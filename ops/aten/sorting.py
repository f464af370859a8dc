"""Sorting, order statistics and searching. NaN sorts above infinity, and ties keep their order."""

import functools
import math
from typing import Any

import torch

from poptorch_like.ops.aten.indexing import in_range, running_count
from poptorch_like.ops.aten.pointwise import common_type
from poptorch_like.ops.aten.scatter import scatter_elements
from poptorch_like.ops.ir import Operand, TensorType, Value
from poptorch_like.ops.registry import Lowering, aten, lowers


def _at(g: Lowering, x: Value, places: Value, axis: int) -> Value:
    return g.op("GatherElements", [x, places], places.shape, axis=axis)


def _is_nan(g: Lowering, x: Value) -> Value:
    return g.apply("IsNaN", x) if x.dtype.is_floating_point else g.full(x.shape, False, torch.bool)


def _top(g: Lowering, keys: Value, axis: int, count: int, largest: bool) -> Value:
    shape = (*keys.shape[:axis], count, *keys.shape[axis + 1 :])
    if 0 in shape or keys.shape[axis] == 1:
        return g.full(shape, 0, torch.int64)
    results = [TensorType(keys.dtype, shape), TensorType(torch.int64, shape)]
    inputs = [keys, g.constant(torch.tensor([count]))]
    return g.emit("TopK", inputs, results, axis=axis, largest=int(largest), sorted=1)[1]


def _order(g: Lowering, x: Value, axis: int, count: int, largest: bool = False) -> Value:
    """The places of the first `count` entries in sorted order. ONNX's TopK cannot order NaN."""
    if not x.dtype.is_floating_point:
        return _top(g, x, axis, count, largest)
    nan = g.apply("IsNaN", x)
    if x.dtype != torch.float64:
        # A wider type has room between the numbers and infinity.
        keys = g.apply("Min", g.cast(x, torch.float64), torch.finfo(torch.float64).max)
        return _top(g, g.where(nan, math.inf, keys), axis, count, largest)
    by_number = _top(g, g.where(nan, 0, x), axis, x.shape[axis], largest)
    by_kind = _top(g, _at(g, g.cast(nan, torch.int32), by_number, axis), axis, count, largest)
    return _at(g, by_number, by_kind, axis)


def _along(g: Lowering, x: Value, dim: int) -> tuple[Value, int]:
    return g.reshape(x, x.shape or (1,)), dim % max(x.rank, 1)


@lowers(aten.topk.default)
def topk(g: Lowering, x: Value, count: int, dim: int, largest: bool, *_: Any) -> list[Value]:
    x, axis = _along(g, x, dim)
    places = _order(g, x, axis, count if g.out.shape else 1, largest)
    return [_at(g, x, places, axis), places]


@lowers(aten.sort.default, aten.sort.stable)
def sort(g: Lowering, x: Value, *options: Any) -> list[Value]:
    dim, descending = options[-2:]
    return topk(g, x, x.shape[dim] if x.rank else 1, dim, descending)


@lowers(aten.kthvalue.default)
def kthvalue(g: Lowering, x: Value, k: int, dim: int, _keep: bool) -> list[Value]:
    x, axis = _along(g, x, dim)
    place = g.slice(_order(g, x, axis, k), axis, k - 1, 1)
    return [_at(g, x, place, axis), place]


def _median(skip_nan: bool, g: Lowering, x: Value, dim: int | None = None, *_: Any) -> list[Value]:
    if dim is None and x.numel == 0:
        return [g.scalar(math.nan if x.dtype.is_floating_point else 0, x.dtype)]
    x, axis = _along(g, g.reshape(x, [x.numel]), 0) if dim is None else _along(g, x, dim)
    numbers = g.sum(g.cast(~_is_nan(g, x), torch.int64), [axis])
    middle = g.apply("Max", numbers - 1, 0) / 2
    if not skip_nan:
        middle = g.where(numbers < x.shape[axis], numbers, middle)
    place = _at(g, _order(g, x, axis, x.shape[axis]), middle, axis)
    return [_at(g, x, place, axis), place][: len(g.results)]


lowers(aten.median.default, aten.median.dim)(functools.partial(_median, False))
lowers(aten.nanmedian.default, aten.nanmedian.dim)(functools.partial(_median, True))


@lowers(aten.mode.default)
def mode(g: Lowering, x: Value, dim: int, _keep: bool) -> list[Value]:
    """The least of the most frequent values, and its last place."""
    x, axis = _along(g, x, dim)
    size = x.shape[axis]
    order = _order(g, x, axis, size)
    ordered = _at(g, x, order, axis)
    previous = g.concat([g.slice(ordered, axis, 0, n) for n in (1, size - 1)], axis)
    starts = g.cast(~ordered.eq(previous), torch.int64)
    runs = g.op("CumSum", [starts, g.scalar(axis, torch.int64)], x.shape)
    runs = runs - g.slice(runs, axis, 0, 1)
    lengths = _at(
        g, scatter_elements(g, g.full(x.shape, 0, runs.dtype), axis, runs, 1, "add"), runs, axis
    )
    last = _top(g, lengths, axis, 1, largest=True) + g.reduce("ReduceMax", lengths, [axis]) - 1
    return [_at(g, ordered, last, axis), _at(g, order, last, axis)]


def _bisect(g: Lowering, rows: Value, values: Value, right: bool) -> Value:
    """Where each row of `values` would go in its sorted row."""
    size = rows.shape[1]
    low, high = (g.full(values.shape, end, torch.int64) for end in (0, size))
    for _ in range(size.bit_length()):
        middle = (low + high) / 2
        found = _at(g, rows, g.apply("Min", middle, size - 1), 1)
        beyond = ~(found > values if right else found >= values) & (low < high)
        low, high = g.where(beyond, middle + 1, low), g.where(beyond, high, middle)
    return low


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    g: Lowering,
    ordered: Value,
    values: Operand,
    _int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    if sorter is not None:
        sorter = in_range(g, sorter, ordered.shape[-1], "An index of the sorter")
        ordered = _at(g, ordered, sorter, ordered.rank - 1)
    dtype, count = common_type(ordered, values), math.prod(ordered.shape[:-1])
    rows, wanted = (g.reshape(g.cast(v, dtype), (count, -1)) for v in (ordered, values))
    return _bisect(g, rows, wanted, right or side == "right")


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(g: Lowering, values: Operand, edges: Value, int32: bool, right: bool) -> Value:
    return searchsorted(g, edges, values, int32, right)


@lowers(aten.repeat_interleave.Tensor)
def repeat_interleave(g: Lowering, repeats: Value, size: int) -> Value:
    """For each result, the entry that it repeats."""
    ends = running_count(g, repeats)
    g.check(
        (repeats < 0) | ~g.slice(ends, 0, ends.numel - 1, 1).eq(size),
        f"The repeats of repeat_interleave are negative or do not add up to {size}.",
        "Set output_size to their sum.",
    )
    return g.apply("Min", searchsorted(g, ends, g.iota(size), False, True), ends.numel - 1)
