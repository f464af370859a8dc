"""`grid_sample` in two and three dimensions, as weighted reads of channels-last rows."""

import itertools
import math

import torch
from torch import Tensor

from poptorch_like.ops.aten.pullback import pullback
from poptorch_like.ops.registry import aten, compute_type, decomposes

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


def _bounded(position: Tensor, size: int, padding: int, corners: bool) -> Tensor:
    if padding == REFLECTION and size > 1:
        low, span = (0, size - 1) if corners else (-0.5, size)
        phase = (position - low).abs().fmod(2 * span)
        position = torch.where(phase < span, phase, 2 * span - phase) + low
    if padding == ZEROS:
        return position
    # Unlike `clamp`, this passes no gradient on the border itself.
    return torch.where(position > 0, torch.where(position < size - 1, position, size - 1), 0)


def _taps(
    coordinate: Tensor, size: int, method: int, padding: int, corners: bool
) -> list[tuple[Tensor, Tensor | int]]:
    """The positions that one axis reads, and their weights."""
    half = (size - 1) / 2 if corners else size / 2
    position = (coordinate + 1) * half if corners else (coordinate + 1) * half - 0.5
    if method != CUBIC:
        position = _bounded(position, size, padding, corners)
    if method == NEAREST:
        return [(position.detach().round(), 1)]
    floor = position.detach().floor()
    t = position - floor
    if method == LINEAR:
        return [(floor, 1 - t), (floor + 1, t)]
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]
    far = [((-0.75 * d + 3.75) * d - 6) * d + 3 for d in (t + 1, 2 - t)]
    weights = enumerate([far[0], *near, far[1]], -1)
    return [(_bounded(floor + k, size, padding, corners), weight) for k, weight in weights]


@decomposes(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Tensor, grid: Tensor, method: int, padding: int, corners: bool) -> Tensor:
    batch, channels, *sizes = x.shape
    dtype = compute_type(x.dtype)
    rows = x.to(dtype).movedim(1, -1).flatten(0, -2)
    points = grid.to(dtype).flatten(1, -2).unbind(-1)[::-1]
    axes = [_taps(p, size, method, padding, corners) for p, size in zip(points, sizes, strict=True)]
    total = rows.new_zeros(())
    for corner in itertools.product(*axes):
        row, inside = torch.arange(batch)[:, None], torch.ones((), dtype=torch.bool)
        for (position, _), size in zip(corner, sizes, strict=True):
            fits = (position >= 0) & (position < size)
            row, inside = row * size + torch.where(fits, position, 0).long(), inside & fits
        read = torch.where(inside.view(-1, 1), rows.index_select(0, row.flatten()), 0)
        weight = math.prod(weight for _, weight in corner)
        total = total + (read * weight.reshape(-1, 1) if isinstance(weight, Tensor) else read)
    return total.view(*grid.shape[:-1], channels).movedim(-1, 1).to(x.dtype)


@decomposes(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(
    grad: Tensor, x: Tensor, grid: Tensor, method: int, padding: int, corners: bool, _: list[bool]
) -> tuple[Tensor, ...]:
    return pullback(lambda x, grid: grid_sample(x, grid, method, padding, corners), grad, x, grid)
