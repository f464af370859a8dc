"""Views, slices and joins. Values have no strides here, so every view is a function."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from poptorch_like.ops.ir import Value
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.registry import Lowering, aten, axes_of, compute_type, lowers


@lowers(
    *(aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default),
    *(aten.squeeze, aten.unsqueeze.default),
    *(aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default),
    *(aten.view_copy.default, aten._reshape_copy.default, aten._reshape_alias_copy.default),
    aten.detach_copy.default,
)
def reshape(g: Lowering, x: Value, *_: Any) -> Value:
    return g.reshape(x, g.out.shape)


@lowers(aten.expand.default, aten.expand_copy.default)
def expand(g: Lowering, x: Value, *_: Any) -> Value:
    return g.expand(x, g.out.shape)


@lowers(aten.permute.default, aten.permute_copy.default)
def permute(g: Lowering, x: Value, dims: list[int]) -> Value:
    return g.transpose(x, axes_of(x, dims))


@lowers(aten.transpose.int, aten.t.default)
def transpose(g: Lowering, x: Value, first: int = 0, second: int = -1) -> Value:
    perm = list(range(x.rank))
    if perm:
        perm[first], perm[second] = perm[second], perm[first]
    return g.transpose(x, perm)


@lowers(aten.flip.default)
def flip(g: Lowering, x: Value, dims: list[int]) -> Value:
    return g.flip(x, axes_of(x, dims) if dims else [])


def _first(start: int | None, size: int) -> int:
    """Where an index points, or a slice begins that is not empty."""
    return 0 if start is None else max(start + size, 0) if start < 0 else start


@lowers(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(g: Lowering, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    return g.slice(x, dim % x.rank, _first(start, x.shape[dim]), g.out.shape[dim], step)


@lowers(aten.select.int, aten.select_copy.int)
def select(g: Lowering, x: Value, dim: int, index: int) -> Value:
    return g.slice(x, dim % x.rank, _first(index, x.shape[dim]), 1)


def _split(g: Lowering, x: Value, dim: int, sizes: list[int]) -> list[Value]:
    starts = itertools.accumulate(sizes, initial=0)
    return [g.slice(x, dim % x.rank, at, size) for at, size in zip(starts, sizes, strict=False)]


@lowers(
    *(aten.split.Tensor, aten.split_with_sizes.default),
    *(aten.split_copy.Tensor, aten.split_with_sizes_copy.default),
    *(aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default),
)
def split(g: Lowering, x: Value, _sizes: Any, dim: int) -> list[Value]:
    return _split(g, x, dim, [part.shape[dim] for part in g.results if part])


@lowers(aten.unbind.int, aten.unbind_copy.int)
def unbind(g: Lowering, x: Value, dim: int) -> list[Value]:
    return _split(g, x, dim, [1] * x.shape[dim])


@lowers(aten.cat.default)
def cat(g: Lowering, parts: list[Value], dim: int) -> Value:
    # Empty parts go first: torch lets an empty vector join tensors of any rank.
    parts = [g.cast(part, g.out.dtype) for part in parts if part.numel]
    return g.concat(parts, dim % parts[0].rank)


@lowers(aten.stack.default)
def stack(g: Lowering, parts: list[Value], dim: int) -> Value:
    axis = dim % len(g.out.shape)
    return cat(g, [g.unsqueeze(part, axis) for part in parts], axis)


@lowers(aten.repeat.default)
def repeat(g: Lowering, x: Value, repeats: list[int]) -> Value:
    shape = (1,) * (len(repeats) - x.rank) + x.shape
    spread = g.reshape(x, [n for size in shape for n in (1, size)])
    return g.expand(spread, [n for pair in zip(repeats, shape, strict=True) for n in pair])


@lowers(aten.roll.default)
def roll(g: Lowering, x: Value, shifts: list[int], dims: list[int]) -> Value:
    if not dims or x.rank == 0:
        x, dims = g.reshape(x, [x.numel]), [0]
    for shift, axis in zip(shifts, axes_of(x, dims), strict=True):
        split = -shift % x.shape[axis]
        x = g.concat(_split(g, x, axis, [split, x.shape[axis] - split])[::-1], axis)
    return x


def _above_diagonal(g: Lowering, x: Value) -> Value:
    return g.iota(x.shape[-1], torch.int32) - g.iota(x.shape[-2], torch.int32, trailing=1)


def _within_int32(diagonal: int) -> int:
    return max(-(2**31), min(diagonal, 2**31 - 1))


@lowers(aten.tril.default)
def tril(g: Lowering, x: Value, diagonal: int) -> Value:
    return g.where(_above_diagonal(g, x) <= _within_int32(diagonal), x, 0)


@lowers(aten.triu.default)
def triu(g: Lowering, x: Value, diagonal: int) -> Value:
    return g.where(_above_diagonal(g, x) >= _within_int32(diagonal), x, 0)


def _spread(g: Lowering, x: Value, axis: int, start: int, step: int, size: int) -> Value:
    """Zeros that are `size` long on `axis`, with `x` at each `step`-th position from `start`."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    rest = [(0, 0)] * len(after)
    if step > 1 and x.shape[axis] != 1:
        gaps = [(0, 0)] * (axis + 1) + [(0, step - 1)] + rest
        spaced = g.pad(g.unsqueeze(x, axis + 1), gaps)
        x = g.reshape(spaced, (*before, x.shape[axis] * step, *after))
    ends = (start, size - start - x.shape[axis])
    return g.pad(x, [(0, 0)] * axis + [ends] + rest)


@lowers(aten.slice_backward.default)
def slice_backward(
    g: Lowering, grad: Value, sizes: list[int], dim: int, start: int, end: int, step: int
) -> Value:
    return _spread(g, grad, dim % grad.rank, _first(start, sizes[dim]), step, sizes[dim])


@lowers(aten.select_backward.default)
def select_backward(g: Lowering, grad: Value, sizes: list[int], dim: int, index: int) -> Value:
    axis, index = dim % len(sizes), _first(index, sizes[dim])
    return _spread(g, g.unsqueeze(grad, axis), axis, index, 1, sizes[dim])


@lowers(aten.slice_scatter.default)
def slice_scatter(
    g: Lowering, x: Value, source: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    axis, size = dim % x.rank, x.shape[dim]
    start, source = _first(start, size), g.cast(source, x.dtype)
    if not source.numel:
        return x
    if step == 1:
        after = g.slice(x, axis, start + source.shape[axis], size - start - source.shape[axis])
        return g.concat([g.slice(x, axis, 0, start), source, after], axis)
    written = _spread(g, g.full(source.shape, True, torch.bool), axis, start, step, size)
    return g.where(written, _spread(g, source, axis, start, step, size), x)


@lowers(aten.select_scatter.default)
def select_scatter(g: Lowering, x: Value, source: Value, dim: int, index: int) -> Value:
    index = _first(index, x.shape[dim])
    return slice_scatter(g, x, g.unsqueeze(source, dim % x.rank), dim, index, index + 1, 1)


@lowers(aten.as_strided.default)
def as_strided(g: Lowering, x: Value, shape: list[int], strides: list[int], offset: int) -> Value:
    """The tracer passes the whole storage as `x`."""
    return g.strided(x, shape, strides, offset or 0)


@lowers(aten.as_strided_scatter.default)
def as_strided_scatter(
    g: Lowering, x: Value, source: Value, shape: list[int], strides: list[int], offset: int
) -> Value:
    placed = g.fold(g.cast(source, x.dtype), x.shape, strides, offset or 0)
    if source.numel == x.numel:
        return placed
    written = g.fold(g.full(shape, 1, torch.int32), x.shape, strides, offset or 0)
    return g.where(written > 0, placed, x)


def _diagonal_layout(shape: Sequence[int], offset: int, *dims: int) -> tuple[list[int], int]:
    """The strides and the offset of a diagonal of a contiguous tensor."""
    strides, axes = contiguous_strides(shape), [dim % len(shape) for dim in dims]
    down, across = (strides[axis] for axis in axes)
    others = [stride for axis, stride in enumerate(strides) if axis not in axes]
    return [*others, down + across], offset * across if offset >= 0 else -offset * down


def _window_strides(shape: Sequence[int], dim: int, _size: int, step: int) -> list[int]:
    """The strides of `unfold` over a contiguous tensor."""
    if not shape:
        return [1]
    strides = list(contiguous_strides(shape))
    within, strides[dim] = strides[dim], strides[dim] * step
    return [*strides, within]


@lowers(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(g: Lowering, x: Value, *which: int) -> Value:
    return g.strided(x, g.out.shape, *_diagonal_layout(x.shape, *which))


@lowers(aten.diagonal_backward.default)
def diagonal_backward(g: Lowering, grad: Value, sizes: list[int], *which: int) -> Value:
    return g.fold(grad, sizes, *_diagonal_layout(sizes, *which))


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(g: Lowering, x: Value, source: Value, *which: int) -> Value:
    return as_strided_scatter(g, x, source, list(source.shape), *_diagonal_layout(x.shape, *which))


@lowers(aten.unfold.default, aten.unfold_copy.default)
def unfold(g: Lowering, x: Value, *windows: int) -> Value:
    return g.strided(x, g.out.shape, _window_strides(x.shape, *windows), 0)


@lowers(aten.unfold_backward.default)
def unfold_backward(g: Lowering, grad: Value, sizes: list[int], *windows: int) -> Value:
    grad = g.cast(grad, compute_type(grad.dtype))
    # `istft` relies on this to broadcast.
    shape = [grad.shape[i] if i == windows[0] % len(sizes) else n for i, n in enumerate(sizes)]
    grad = g.expand(grad, (*shape, *grad.shape[len(sizes) :]))
    return g.fold(grad, sizes, _window_strides(sizes, *windows), 0)
