"""Padding with a constant, a mirror image or the edge. Negative amounts crop."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from poptorch_like.ops.aten.taps import Taps
from poptorch_like.ops.ir import Operand, Value
from poptorch_like.ops.registry import Lowering, aten, compute_type, lowers

Source = Callable[[Tensor, int], Tensor]


def _pairs(x: Value, amounts: list[int]) -> list[tuple[int, int]]:
    """`(before, after)` for every axis. torch lists them from the last axis backward."""
    pads = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    return [(0, 0)] * (x.rank - len(pads)) + pads


@lowers(aten.constant_pad_nd.default)
def constant_pad(g: Lowering, x: Value, amounts: list[int], fill: Operand) -> Value:
    return g.pad(x, _pairs(x, amounts), fill)


def _mirrored(positions: Tensor, last: int) -> Tensor:
    return last - (last - positions.abs()).abs()


def _nearest_edge(positions: Tensor, last: int) -> Tensor:
    return positions.clamp(0, last)


SOURCES = {"reflect": _mirrored, "replicate": _nearest_edge}
"""For a mode of `pad`, the entry that each position reads, given the last entry."""


def _taps(source: Source, size: int, before: int, after: int) -> Taps:
    positions = source(torch.arange(-before, size + after), size - 1)[:, None]
    return Taps(size, positions, torch.ones(positions.shape))


def _pad(source: Source, g: Lowering, x: Value, amounts: list[int]) -> Value:
    for axis, (before, after) in reversed(list(enumerate(_pairs(x, amounts)))):
        if min(before, after) < 0:
            x = _taps(source, x.shape[axis], before, after).apply(g, x, axis)
        elif before or after:
            positions = _taps(source, x.shape[axis], before, after).positions[:, 0]
            ends = positions[:before], positions[len(positions) - after :]
            head, tail = (g.gather(x, g.constant(end), axis) for end in ends)
            x = g.concat([head, x, tail], axis)
    return x


def _unmirrored(g: Lowering, grad: Value, axis: int, size: int, before: int, after: int) -> Value:
    taps = _taps(_mirrored, size, before, after).adjoint()
    # Only the entries near the ends were read twice.
    head, tail = before + 1, after + 1
    if min(before, after) < 0 or head + tail >= size:
        return taps.apply(g, grad, axis)
    first, last = (
        Taps(taps.size, taps.positions[end], taps.weights[end]).apply(g, grad, axis)
        for end in (slice(head), slice(-tail, None))
    )
    return g.concat([first, g.slice(grad, axis, before + head, size - head - tail), last], axis)


def _unreplicated(g: Lowering, grad: Value, axis: int, size: int, before: int, _: int) -> Value:
    if size == 1:
        return g.sum(grad, [axis])
    length = grad.shape[axis]
    head, tail = (min(max(end, 0), length) for end in (before + 1, before + size - 1))
    first, last = (
        g.sum(g.slice(grad, axis, *end), [axis]) for end in ((0, head), (tail, length - tail))
    )
    pads = [(0, 0)] * grad.rank
    pads[axis] = (-before - 1, before + size - 1 - length)
    return g.concat([first, g.pad(grad, pads), last], axis)


def _pad_backward(
    along: Callable[..., Value], g: Lowering, grad: Value, x: Value, amounts: list[int]
) -> Value:
    grad = g.cast(grad, compute_type(grad.dtype))
    for axis, (before, after) in enumerate(_pairs(x, amounts)):
        if before or after:
            grad = along(g, grad, axis, x.shape[axis], before, after)
    return grad


for _mode, _source, _adjoint in (
    ("reflection", _mirrored, _unmirrored),
    ("replication", _nearest_edge, _unreplicated),
):
    for _name in (f"{_mode}_pad{rank}d" for rank in (1, 2, 3)):
        lowers(getattr(aten, _name).default)(functools.partial(_pad, _source))
        lowers(getattr(aten, f"{_name}_backward").default)(
            functools.partial(_pad_backward, _adjoint)
        )
