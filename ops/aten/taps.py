"""Linear maps along one axis in which each result reads a few positions: resizing and its like."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from poptorch_like.ops.ir import Builder, Value

# Up to this many taps are read one by one, which spares a reduction over a short axis.
_FEW = 8


@dataclass(frozen=True)
class Taps:
    """Result `i` is the sum over `k` of `weights[i, k]` times entry `positions[i, k]` of `size`."""

    size: int
    positions: Tensor
    weights: Tensor

    def adjoint(self) -> "Taps":
        """The transposed map, which is the gradient. It reads too, so it needs no scatter."""
        results, taps = self.weights.nonzero(as_tuple=True)
        sources, order = self.positions[results, taps].sort(stable=True)
        slots = torch.arange(len(sources)) - torch.searchsorted(sources, sources)
        positions = torch.zeros(self.size, int(slots.max()) + 1, dtype=torch.int64)
        weights = torch.zeros_like(positions, dtype=self.weights.dtype)
        positions[sources, slots] = results[order]
        weights[sources, slots] = self.weights[results, taps][order]
        return Taps(len(self.positions), positions, weights)

    def apply(self, g: Builder, x: Value, axis: int) -> Value:
        count, taps = self.positions.shape
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        shape = (*before, count, *after)
        in_order = torch.arange(count * taps).view(count, taps)
        if count * taps == self.size and self.positions.equal(in_order):
            blocks = g.reshape(x, (*before, count, taps, *after))
        elif (
            taps == 1
            and count % self.size == 0
            and self.positions.equal(in_order // (count // self.size))
        ):
            copies = g.expand(
                g.unsqueeze(x, axis + 1), (*before, self.size, count // self.size, *after)
            )
            return _weighted(g, g.reshape(copies, shape), self.weights[:, 0], len(after))
        elif taps <= _FEW:
            terms = (
                _weighted(g, g.gather(x, g.constant(positions), axis), weights, len(after))
                for positions, weights in zip(self.positions.T, self.weights.T, strict=True)
            )
            return functools.reduce(Value.__add__, terms)
        else:
            blocks = g.gather(x, g.constant(self.positions), axis)
        return g.reshape(g.sum(_weighted(g, blocks, self.weights, len(after)), [axis + 1]), shape)


def _weighted(g: Builder, x: Value, weights: Tensor, trailing: int) -> Value:
    weights = weights.to(x.dtype).reshape(weights.shape + (1,) * trailing)
    if not weights.all():
        # A tap that only fills the table must not turn an infinity into NaN.
        x = g.where(g.constant(weights != 0), x, 0)
    uniform = weights.min() == weights.max()
    return x * g.constant(weights.max() if uniform else weights)


def apply_to_last_axes(g: Builder, x: Value, maps: list[Taps]) -> Value:
    """One map for each of the last axes. Rows are the cheaper read, so they get the large map."""
    axes = list(enumerate(maps, x.rank - len(maps)))
    grows = len(maps[-1].positions) > maps[-1].size
    for axis, taps in reversed(axes) if grows else axes:
        x = taps.apply(g, x, axis)
    return x
