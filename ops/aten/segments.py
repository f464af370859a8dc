"""`segment_reduce`: reductions over runs whose lengths are data."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from poptorch_like import _torch
from poptorch_like.ops.aten.pullback import pullback
from poptorch_like.ops.registry import aten, compute_type, decomposes

_REDUCTIONS = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


class _Segments:
    """Each element's segment. Those that belong to none get a spare one after the last."""

    def __init__(self, data: Tensor, lengths: Tensor | None, offsets: Tensor | None) -> None:
        if offsets is None:
            assert lengths is not None
            offsets = functional.pad(lengths.cumsum(-1), (1, 0))
        self.axis, self.count = offsets.ndim - 1, offsets.shape[-1] - 1
        positions = torch.arange(data.shape[self.axis]).expand(data.shape[: offsets.ndim])
        ids = torch.searchsorted(offsets, positions, right=True) - 1
        trailing = (..., *[None] * (data.ndim - offsets.ndim))
        self.ids = torch.where(ids < 0, self.count, ids)[trailing].expand(data.shape)
        self.lengths = offsets.diff()[trailing]

    def reduce(self, data: Tensor, reduction: str, initial: float | None = None) -> Tensor:
        name, neutral = _REDUCTIONS[reduction]
        shape = (*data.shape[: self.axis], self.count + 1, *data.shape[self.axis + 1 :])
        start = data.new_full(shape, neutral if initial is None else initial)
        y = start.scatter_reduce(self.axis, self.ids, data, name).narrow(self.axis, 0, self.count)
        if reduction != "mean":
            return y
        return y / (self.lengths if initial is None else self.lengths.clamp(min=1))

    def spread(self, values: Tensor) -> Tensor:
        spare = [0, 0] * (values.ndim - self.axis - 1) + [0, 1]
        return functional.pad(values, spare).gather(self.axis, self.ids)


@decomposes(aten.segment_reduce.default)
def segment_reduce(
    data: Tensor,
    reduction: str,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    unsafe: bool = False,
    initial: float | None = None,
    **_: Any,
) -> Tensor:
    if lengths is not None and not unsafe:
        fits = (lengths >= 0).all() & (lengths.sum(-1) == data.shape[lengths.ndim - 1]).all()
        _torch.assert_async(fits, "The lengths of segment_reduce must add up to the axis's size")
    segments = _Segments(data, lengths, offsets)
    return segments.reduce(data.to(compute_type(data.dtype)), reduction, initial)


@decomposes(aten._segment_reduce_backward.default)
def segment_reduce_backward(
    grad: Tensor,
    y: Tensor,
    data: Tensor,
    reduction: str,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    initial: float | None = None,
    **_: Any,
) -> Tensor:
    segments = _Segments(data, lengths, offsets)
    if reduction in ("sum", "mean"):
        return segments.spread(grad / segments.lengths if reduction == "mean" else grad)
    if reduction == "prod":
        return pullback(lambda data: segments.reduce(data, reduction, initial), grad, data)[0]
    chosen = (data == segments.spread(y)) | data.isnan()
    ties = segments.reduce(chosen.to(grad.dtype), "sum")
    # torch shares a gradient between ties only if it is positive.
    return torch.where(chosen, segments.spread(torch.where(grad > 0, grad / ties, grad)), 0)
