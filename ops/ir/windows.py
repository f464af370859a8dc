"""Sliding windows over channels-last maps: the geometry of convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from poptorch_like.ops.ir.builder import Builder, Operand
from poptorch_like.ops.ir.graph import Shape, Value, contiguous_strides
from poptorch_like.ops.ir.size import always, ceiling_divide, hint, larger, varies

Pads = list[tuple[int, int]]
_WASTEFUL = 4
"""Padding of so many times a size that varies is worth a guard on that size."""


def channels_last(g: Builder, x: Value) -> Value:
    return g.move_axis(x, 1, x.rank - 1)


def channels_first(g: Builder, x: Value) -> Value:
    return g.move_axis(x, x.rank - 1, 1)


def per_axis(values: int | Sequence[int], rank: int) -> Shape:
    """One number for each spatial axis; torch lets one stand for all."""
    values = [values] if isinstance(values, int) else values
    return tuple(values) * rank if len(values) == 1 else tuple(values)


def negated(pads: Pads) -> Pads:
    """The amounts that crop what `pads` adds."""
    return [(-before, -after) for before, after in pads]


def _outside(count: int, step: int, low: int, high: int) -> tuple[int, int]:
    """How many of `count` multiples of `step` lie below `low`, and from `high` on. One is kept."""
    first = min(max(ceiling_divide(low, step), 0), count - 1)
    return first, count - max(min(ceiling_divide(high, step), count), first + 1)


def _bounded(size: int) -> int:
    """A power of two that `size` does not exceed. A call in which it does compiles again."""
    bound = 1 << hint(size).bit_length()
    return bound if varies(size) and size <= bound else size


@dataclass(frozen=True)
class Windows:
    """`counts` windows of `kernel` taps over a map of `sizes`, one number for each spatial axis."""

    sizes: Shape
    counts: Shape
    kernel: Shape
    strides: Shape
    padding: Shape
    dilations: Shape

    @property
    def tap_axes(self) -> range:
        return range(1 + len(self.sizes), 1 + 2 * len(self.sizes))

    def on_the_map(self) -> tuple["Windows", Pads, Pads]:
        """These windows without the ones, and without the taps, that never touch the map.

        Also returns for each axis how many windows and taps were dropped before and after.
        """
        padding, windows, taps = [], [], []
        geometry = (self.sizes, self.counts, self.kernel, self.strides, self.padding)
        for size, count, kernel, stride, before, gap in zip(*geometry, self.dilations, strict=True):
            outer = inner = (0, 0)
            if not varies((size, count, kernel, stride, before, gap)):
                outer = _outside(count, stride, before - (kernel - 1) * gap, before + size)
                before, count = before - outer[0] * stride, count - sum(outer)
                inner = _outside(kernel, gap, before - (count - 1) * stride, before + size)
            elif not varies((kernel, stride, before, gap)) and before > _WASTEFUL * hint(size):
                size, count = _bounded(size), _bounded(count)
                inner = _outside(kernel, gap, before - (count - 1) * stride, before + size)
            padding.append(before - inner[0] * gap)
            windows.append(outer)
            taps.append(inner)
        counts, kernel = (
            tuple(n - sum(pair) for n, pair in zip(whole, dropped, strict=True))
            for whole, dropped in ((self.counts, windows), (self.kernel, taps))
        )
        return replace(self, counts=counts, kernel=kernel, padding=tuple(padding)), windows, taps

    @property
    def extents(self) -> Shape:
        """How much of each padded axis lies between the first tap and the last."""
        axes = zip(self.counts, self.strides, self.kernel, self.dilations, strict=True)
        return tuple(
            (count - 1) * stride + (taps - 1) * gap + 1 for count, stride, taps, gap in axes
        )

    @property
    def _pads(self) -> Pads:
        """What each axis of a map needs to hold every window. An unused end is kept."""
        pads = []
        for i, (size, extent) in enumerate(zip(self.sizes, self.extents, strict=True)):
            missing = extent - size - self.padding[i]
            # If that depends on a size that varies, a few entries too many do no harm.
            is_enough = varies(missing) and always(missing, self.padding[i])
            after = self.padding[i] if is_enough else missing
            pads.append((self.padding[i], larger(after, 0)))
        return [(0, 0), *pads, (0, 0)]

    def _view_strides(self, padded: Sequence[int]) -> Shape:
        batch, *spatial, channel = contiguous_strides(padded)
        between = (a * b for a, b in zip(spatial, self.strides, strict=True))
        within = (a * b for a, b in zip(spatial, self.dilations, strict=True))
        return (batch, *between, *within, channel)

    def unfold(self, g: Builder, x: Value, fill: Operand = 0) -> Value:
        """From `[batch, *sizes, channels]` to `[batch, *counts, *kernel, channels]`."""
        padded = g.pad(x, self._pads, fill)
        shape = (x.shape[0], *self.counts, *self.kernel, x.shape[-1])
        return g.strided(padded, shape, self._view_strides(padded.shape), 0)

    def fold(self, g: Builder, taps: Value) -> Value:
        """The adjoint of `unfold`: each tap is added to its position on the map."""
        plain = (taps.shape[0], *self.sizes, taps.shape[-1])
        padded = [size + sum(pair) for size, pair in zip(plain, self._pads, strict=True)]
        summed = g.fold(taps, padded, self._view_strides(padded), 0)
        return g.pad(summed, negated(self._pads))

    def spread(self, g: Builder, x: Value) -> Value:
        """One value for each window, shaped to broadcast over its taps."""
        return g.reshape(x, (*x.shape[:-1], *(1,) * len(self.kernel), x.shape[-1]))

    def reduce(self, g: Builder, op: str, taps: Value) -> Value:
        reduced = g.reduce(op, taps, self.tap_axes)
        return g.reshape(reduced, (taps.shape[0], *self.counts, taps.shape[-1]))
