"""Max and average pooling over two or three axes, as reductions of sliding windows."""

import functools
import math
from dataclasses import replace
from typing import Any

import torch

from poptorch_like.ops.ir import Builder, Operand, Shape, Value
from poptorch_like.ops.ir.builder import neutral
from poptorch_like.ops.ir.size import always, hint, varies
from poptorch_like.ops.ir.windows import Windows, channels_first, channels_last, per_axis
from poptorch_like.ops.registry import Lowering, aten, compute_type, lowers

_NOWHERE = 2**31 - 1


def _maps(g: Lowering, x: Value, rank: int) -> Value:
    """`x` as a channels-last batch; torch also pools a single sample."""
    x = g.cast(x, compute_type(x.dtype))
    return channels_last(g, x if x.rank == rank + 2 else g.unsqueeze(x, 0))


class _Pooled(Windows):
    """Where a window is longer than the map, its taps are the map's entries, under a mask."""

    @property
    def _long_axes(self) -> list[int]:
        axes = enumerate(zip(self.sizes, self.kernel, self.dilations, strict=True))
        return [i for i, (size, taps, gap) in axes if hint((taps - 1) * gap) >= hint(size)]

    @property
    def _read(self) -> Windows:
        """With one window over the whole of each long axis."""
        ones, zeros = (1,) * len(self.sizes), (0,) * len(self.sizes)
        whole = Windows(self.sizes, ones, self.sizes, ones, zeros, ones)
        fields = {
            name: tuple(x if i in self._long_axes else own[i] for i, x in enumerate(numbers))
            for (name, numbers), own in zip(vars(whole).items(), vars(self).values(), strict=True)
        }
        return replace(whole, **fields)

    def _masked(self, g: Builder, taps: Value, fill: Operand) -> Value:
        rank = len(self.sizes)
        taps = g.expand(taps, (taps.shape[0], *self.counts, *self._read.kernel, taps.shape[-1]))
        for i in self._long_axes:
            size, count, gap = self.sizes[i], self.counts[i], self.dilations[i]
            last = (self.kernel[i] - 1) * gap
            starts_before = always((count - 1) * self.strides[i], self.padding[i])
            if gap == 1 and starts_before and always(size - 1 + self.padding[i], last):
                continue
            starts = g.iota(count, trailing=2 * rank - i) * self.strides[i] - self.padding[i]
            tap = g.iota(size, trailing=rank - i) - starts
            taps = g.where((tap >= 0) & (tap <= last) & (tap / gap * gap).eq(tap), taps, fill)
        return taps

    def unfold(self, g: Builder, x: Value, fill: Operand = 0) -> Value:
        return self._masked(g, self._read.unfold(g, x, fill), fill)

    def fold(self, g: Builder, taps: Value) -> Value:
        """`taps` may have one entry for all the taps of a window."""
        summed = g.sum(self._masked(g, taps, 0), [1 + i for i in self._long_axes])
        return self._read.fold(g, summed)


def _windows(
    rank: int, wide: Shape, narrow: Shape, kernel: Any, strides: Any, padding: Any, dilations: Any
) -> Windows:
    numbers = (per_axis(v, rank) for v in (kernel, strides or kernel, padding, dilations))
    return _Pooled(wide[-rank:], narrow[-rank:], *numbers)


def _positions(g: Lowering, windows: Windows) -> Value:
    """Each tap's position on the flattened map."""
    counted = g.iota(math.prod(windows.sizes), torch.int32)
    return windows.unfold(g, g.reshape(counted, (1, *windows.sizes, 1)), _NOWHERE)


def ranked(g: Lowering, taps: Value, best: Value, positions: Value) -> Value:
    """A number for each tap. The least in a window belongs to the tap that torch reports."""
    ranks = g.where(taps.eq(best), positions, _NOWHERE)
    if not taps.dtype.is_floating_point:
        return ranks
    # That is the first maximum but the last NaN, so NaNs rank below zero.
    return g.where(g.apply("IsNaN", taps), -1 - positions, ranks)


def position_of(g: Lowering, rank: Value) -> Value:
    return g.where(rank < 0, -1 - rank, rank)


def max_pool(rank: int, g: Lowering, x: Value, *geometry: Any) -> list[Value]:
    windows = _windows(rank, x.shape, g.out.shape, *geometry[:4])
    taps = windows.unfold(g, _maps(g, x, rank), neutral("Max", x.dtype))
    best, positions = windows.reduce(g, "ReduceMax", taps), _positions(g, windows)
    first = windows.reduce(g, "ReduceMin", ranked(g, taps, windows.spread(g, best), positions))
    return [channels_first(g, best), channels_first(g, position_of(g, first))]


def max_pool_backward(rank: int, g: Lowering, grad: Value, x: Value, *rest: Any) -> Value:
    windows = _windows(rank, x.shape, grad.shape, *rest[:4])
    chosen = windows.spread(g, _maps(g, g.cast(rest[-1], torch.int32), rank))
    taps = g.where(_positions(g, windows).eq(chosen), windows.spread(g, _maps(g, grad, rank)), 0)
    return channels_first(g, windows.fold(g, taps))


def _divisors(
    g: Lowering, windows: Windows, dtype: torch.dtype, count_padding: bool, override: int | None
) -> Value:
    """How many taps each window averages. The overhang of `ceil_mode` never counts."""
    if override:
        return g.scalar(override, dtype)
    if varies(windows.sizes):
        return g.cast(_counted_taps(g, windows, count_padding), dtype)
    taps = torch.ones((), dtype=torch.int64)
    for i, size in enumerate(windows.sizes):
        margin = windows.padding[i] if count_padding else 0
        starts = torch.arange(windows.counts[i]) * windows.strides[i] - windows.padding[i]
        ends = (starts + windows.kernel[i]).clamp(max=size + margin)
        taps = taps[..., None] * (ends - starts.clamp(min=-margin))
    uniform = taps.min() == taps.max()
    return g.constant((taps.max() if uniform else taps[..., None]).to(dtype))


def _counted_taps(g: Lowering, windows: Windows, count_padding: bool) -> Value:
    """As `_divisors`, but computed by the program, for sizes that vary."""
    taps = g.scalar(1, torch.int32)
    for i, (size, count) in enumerate(zip(windows.sizes, windows.counts, strict=True)):
        kernel, stride, padding = windows.kernel[i], windows.strides[i], windows.padding[i]
        margin = padding if count_padding else 0
        if margin == padding and always((count - 1) * stride + kernel, size + 2 * padding):
            taps = taps * kernel
        else:
            starts = g.iota(count, torch.int32, len(windows.sizes) - i) * stride - padding
            ends = g.apply("Min", starts + kernel, size + margin)
            taps = taps * (ends - g.apply("Max", starts, -margin))
    return taps


def _avg_pool(
    rank: int, g: Lowering, x: Value, kernel: Any, strides: Any, padding: Any, _: bool, *count: Any
) -> Value:
    windows = _windows(rank, x.shape, g.out.shape, kernel, strides, padding, 1)
    sums = windows.reduce(g, "ReduceSum", windows.unfold(g, _maps(g, x, rank)))
    return channels_first(g, sums / _divisors(g, windows, sums.dtype, *count))


def _avg_pool_backward(rank: int, g: Lowering, grad: Value, x: Value, *rest: Any) -> Value:
    kernel, strides, padding, _ceil_mode, *count = rest
    windows = _windows(rank, x.shape, grad.shape, kernel, strides, padding, 1)
    grad = _maps(g, grad, rank)
    shares = windows.spread(g, grad / _divisors(g, windows, grad.dtype, *count))
    return channels_first(g, windows.fold(g, shares))


for _rank in (2, 3):
    for _name, _rule in (
        (f"max_pool{_rank}d_with_indices", max_pool),
        (f"max_pool{_rank}d_with_indices_backward", max_pool_backward),
        (f"avg_pool{_rank}d", _avg_pool),
        (f"avg_pool{_rank}d_backward", _avg_pool_backward),
    ):
        lowers(getattr(aten, _name).default)(functools.partial(_rule, _rank))
