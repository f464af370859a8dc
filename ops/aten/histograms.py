"""Histograms. Values outside the range, and NaN, are not counted."""

import torch
from torch import Tensor

from poptorch_like.ops.registry import aten, decomposes


def _counts(bins: Tensor, counted: Tensor, weights: Tensor, size: int) -> Tensor:
    slots = torch.where(counted, bins.clamp(0, size - 1), size)
    return weights.new_zeros(size + 1).index_add(0, slots.flatten(), weights.flatten())[:size]


def _range(x: Tensor, given: tuple[float, ...] | None) -> tuple[Tensor, Tensor]:
    low, high = x.aminmax() if given is None else (x.new_full((), end) for end in given)
    torch._assert_async(low.isfinite() & high.isfinite(), "The range of a histogram must be finite")
    return low, high


@decomposes(aten.histc.default)
def histc(x: Tensor, size: int, least: float, most: float) -> Tensor:
    low, high = _range(x, None if least == most and x.numel() else (least, most))
    margin = (low == high).to(x.dtype)
    low, high = low - margin, high + margin
    bins = ((x - low) * size / (high - low)).long()
    return _counts(bins, (x >= low) & (x <= high), torch.ones_like(x), size)
