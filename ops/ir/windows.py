"""Sliding windows over channels-last maps: the geometry of convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass

from poptorch_like.ops.ir.builder import Builder, Operand
from poptorch_like.ops.ir.graph import Shape, Value, contiguous_strides
from poptorch_like.ops.ir.size import always, larger, varies


def channels_last(g: Builder, x: Value) -> Value:
    return g.move_axis(x, 1, x.rank - 1)


def channels_first(g: Builder, x: Value) -> Value:
    return g.move_axis(x, x.rank - 1, 1)


def per_axis(values: int | Sequence[int], rank: int) -> Shape:
    """One number for each spatial axis; torch lets one stand for all."""
    values = [values] if isinstance(values, int) else values
    return tuple(values) * rank if len(values) == 1 else tuple(values)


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

    @property
    def _pads(self) -> list[tuple[int, int]]:
        """What each axis of a map needs to hold every window. An unused end is kept."""
        pads = []
        for i, size in enumerate(self.sizes):
            last = (self.counts[i] - 1) * self.strides[i] + (self.kernel[i] - 1) * self.dilations[i]
            missing = last + 1 - size - self.padding[i]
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
        return g.pad(summed, [(-before, -after) for before, after in self._pads])

    def spread(self, g: Builder, x: Value) -> Value:
        """One value for each window, shaped to broadcast over its taps."""
        return g.reshape(x, (*x.shape[:-1], *(1,) * len(self.kernel), x.shape[-1]))

    def reduce(self, g: Builder, op: str, taps: Value) -> Value:
        reduced = g.reduce(op, taps, self.tap_axes)
        return g.reshape(reduced, (taps.shape[0], *self.counts, taps.shape[-1]))
