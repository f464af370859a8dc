"""Binary search in sorted rows, and what rests on it."""

import math

import torch

from poptorch_like.ops.aten.indexing import gather_elements, in_range, index_add, running_count
from poptorch_like.ops.aten.pointwise import common_type
from poptorch_like.ops.ir import Operand, Value
from poptorch_like.ops.registry import Lowering, aten, lowers


def _bisect(g: Lowering, rows: Value, values: Value, right: bool) -> Value:
    """Where each row of `values` would go in its sorted row."""
    size = rows.shape[1]
    low, high = (g.full(values.shape, end, torch.int64) for end in (0, size))
    for _ in range(int(size).bit_length()):
        middle = (low + high) / 2
        found = gather_elements(g, rows, g.apply("Min", middle, size - 1), 1)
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
        ordered = gather_elements(g, ordered, sorter, ordered.rank - 1)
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
    # A result repeats the entry after all those that have ended by then.
    ones = g.full(ends.shape, 1, torch.int64)
    ended = index_add(g, g.full([size + 1], 0, torch.int64), g.clamp(ends, 0, size), ones)
    return g.apply("Min", g.slice(running_count(g, ended), 0, 0, size), ends.numel - 1)
