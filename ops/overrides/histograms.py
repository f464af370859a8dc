"""Histograms, for most of which torch has no shape rule. What lies outside the bins is left out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops.registry import aten, decomposes, overrides

Span = Sequence[float] | None


def _counts(bins: Tensor, counted: Tensor, weights: Tensor, size: int) -> Tensor:
    slots = torch.where(counted, bins.clamp(0, size - 1), size)
    return weights.new_zeros(size + 1).index_add(0, slots.flatten(), weights.flatten())[:size]


def _ends(x: Tensor, span: Span, margin: float) -> tuple[Tensor, Tensor]:
    """`span`, or else that of the data. One without width gets `margin` on both sides."""
    low, high = (x.new_full((), end) for end in span) if span else (x.amin(), x.amax())
    usable = low.isfinite() & high.isfinite() & (low <= high)
    _torch.assert_async(usable, "The range of a histogram must be finite and rising")
    widening = (low == high) * margin
    return low - widening, high + widening


@decomposes(aten.histc.default)
def histc(x: Tensor, size: int, least: float, most: float) -> Tensor:
    low, high = _ends(x, None if least == most and x.numel() else (least, most), 1)
    bins = ((x - low) * size / (high - low)).long()
    return _counts(bins, (x >= low) & (x <= high), torch.ones_like(x), size)


def _edges(x: Tensor, bins: int | Tensor, span: Span) -> Tensor:
    if isinstance(bins, Tensor):
        return bins.clone()
    low, high = _ends(x, span or (None if len(x) else (0, 1)), 0.5)
    # Counting from the nearer end makes both ends exact.
    steps, width = torch.arange(bins + 1), (high - low) / bins
    return torch.where(steps < (bins + 1) // 2, low + steps * width, high - (bins - steps) * width)


@overrides(torch.histogramdd)
def histogramdd(
    _function: Callable[..., Any],
    input: Tensor,
    bins: Any,
    range: Span = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Any:
    columns = input.detach().flatten(0, -2).unbind(1)
    bins = [bins] * len(columns) if isinstance(bins, int) else bins
    position, counted, volumes = torch.tensor(0), torch.tensor(True), input.new_ones(())
    all_edges = []
    for i, (x, own) in enumerate(zip(columns, bins, strict=True)):
        edges = _edges(x, own, range and range[2 * i : 2 * i + 2])
        position = position * (len(edges) - 1) + torch.searchsorted(edges[1:-1], x, right=True)
        counted = counted & (x >= edges[0]) & (x <= edges[-1])
        volumes = volumes[..., None] * edges.diff()
        all_edges.append(edges)
    weight = torch.ones_like(columns[0]) if weight is None else weight
    counts = _counts(position, counted, weight, math.prod(volumes.shape)).view(volumes.shape)
    counts = counts / counts.sum() / volumes if density else counts
    return torch.return_types.histogramdd((counts, tuple(all_edges)))


@overrides(torch.histogram, torch.Tensor.histogram)
def histogram(function: Callable[..., Any], input: Tensor, bins: Any = 100, **options: Any) -> Any:
    counts, (edges,) = histogramdd(function, input.reshape(-1, 1), [bins], **options)
    return torch.return_types.histogram((counts, edges))
