"""Interpolation and adaptive average pooling: each is one map of taps for each spatial axis."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.aten.taps import Taps, apply_to_last_axes
from poptorch_like.ops.ir import Value
from poptorch_like.ops.ir.symints import from_torch
from poptorch_like.ops.registry import Lowering, Unsupported, aten, compute_type, lowers

_SMALL_IMAGE = 128
"""Up to this height plus width of the result, torch uses another kernel for nearest neighbours."""


class Axis:
    """`size` entries that become `count`. Positions are rounded as torch rounds them."""

    def __init__(
        self, size: int, count: int, dtype: torch.dtype, corners: bool, factor: float | None
    ) -> None:
        self.size, self.count, self.corners = size, count, corners
        self.results = torch.arange(count, dtype=dtype)[:, None]
        if corners:
            span = torch.full((), size - 1 if count > 1 else 0, dtype=dtype)
            self.step = span / max(count - 1, 1)
        elif factor:
            self.step = torch.tensor(1 / factor, dtype=dtype)
        else:
            self.step = torch.full((), size, dtype=dtype) / count

    @property
    def centres(self) -> Tensor:
        return self.step * self.results if self.corners else self.step * (self.results + 0.5) - 0.5

    def taps(self, positions: Tensor, weights: Tensor | None = None) -> Taps:
        weights = torch.ones_like(self.results) if weights is None else weights
        return Taps(self.size, positions.long().clamp(0, self.size - 1), weights)


def _nearest(axis: Axis) -> Taps:
    return axis.taps((axis.results * axis.step).float())


def _nearest_snapped(axis: Axis) -> Taps:
    """torch's gradients, and its small images, drop the factor if the size stays or doubles."""
    if axis.count in (axis.size, 2 * axis.size):
        return axis.taps(axis.results // (axis.count // axis.size))
    return _nearest(axis)


def _nearest_exact(axis: Axis) -> Taps:
    return axis.taps(((axis.results + 0.5) * axis.step).float())


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp(min=0)


def _cubic(distance: Tensor, a: float) -> Tensor:
    d = distance.abs()
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return torch.where(d < 1, near, torch.where(d < 2, far, 0))


def _lanczos(distance: Tensor) -> Tensor:
    return torch.where(distance.abs() < 3, distance.sinc() * (distance / 3).sinc(), 0)


def _linear(axis: Axis) -> Taps:
    if from_torch(axis.count) == from_torch(axis.size):
        return axis.taps(axis.results)
    centres = axis.centres.clamp(min=0)
    positions = centres.floor() + torch.arange(2)
    return axis.taps(positions, _triangle(positions - centres))


def _bicubic(axis: Axis) -> Taps:
    positions = axis.centres.floor() + torch.arange(-1, 3)
    return axis.taps(positions, _cubic(positions - axis.centres, -0.75))


def _antialiased(kernel: Callable[[Tensor], Tensor], radius: int, axis: Axis) -> Taps:
    if axis.count == axis.size:
        return axis.taps(axis.results)
    stretch, centres = axis.step.clamp(min=1), axis.step * (axis.results + 0.5)
    first = (centres - radius * stretch + 0.5).floor().clamp(min=0)
    end = (centres + radius * stretch + 0.5).floor().clamp(max=axis.size)
    positions = first + torch.arange(int((end - first).max()))
    weights = torch.where(positions < end, kernel((positions - centres + 0.5) / stretch), 0)
    total = weights.sum(1, keepdim=True)
    return axis.taps(positions, weights / torch.where(total == 0, 1, total))


Method = Callable[[Axis], Taps]


def _maps(
    method: Method, x: Value, sizes: Any, counts: Any, options: tuple[Any, ...]
) -> list[Taps]:
    """`options` are `align_corners`, where the operator has it, and a factor for each axis."""
    corners, factors = len(options) > len(counts) and options[0], options[-len(counts) :]
    dtype = torch.promote_types(x.dtype, torch.float32)
    axes = zip(sizes[2:], counts, factors, strict=True)
    return [method(Axis(size, count, dtype, corners, factor)) for size, count, factor in axes]


def _resize(method: Method, g: Lowering, x: Value, counts: list[int], *options: Any) -> Value:
    if not x.dtype.is_floating_point and method not in (_nearest, _nearest_exact):
        raise Unsupported("torch interpolates integers in fixed point; convert the image to float")
    if method is _nearest and len(counts) == 2 and sum(counts) <= _SMALL_IMAGE:
        method = _nearest_snapped
    maps = _maps(method, x, x.shape, counts, options)
    return apply_to_last_axes(g, g.cast(x, compute_type(x.dtype)), maps)


def _resize_backward(
    method: Method, g: Lowering, grad: Value, counts: list[int], sizes: list[int], *options: Any
) -> Value:
    method = _nearest_snapped if method is _nearest else method
    maps = [taps.adjoint() for taps in _maps(method, grad, sizes, counts, options)]
    return apply_to_last_axes(g, g.cast(grad, compute_type(grad.dtype)), maps)


METHODS: dict[str, Method] = {
    **{f"upsample_nearest{rank}d": _nearest for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _nearest_exact for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _linear),
    "upsample_bicubic2d": _bicubic,
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, _triangle, 1),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, lambda d: _cubic(d, -0.5), 2),
    "_upsample_lanczos2d_aa": functools.partial(_antialiased, _lanczos, 3),
}
for _name, _method in METHODS.items():
    if hasattr(aten, _name):  # Older versions of torch have no Lanczos filter.
        lowers(getattr(aten, _name).default)(functools.partial(_resize, _method))
        lowers(getattr(aten, f"{_name}_backward").default)(
            functools.partial(_resize_backward, _method)
        )


def adaptive_windows(size: int, count: int) -> Taps:
    """The means of `count` windows that cover `size` entries. Short ones repeat their last."""
    results = torch.arange(count)[:, None]
    first, end = results * size // count, -(-(results + 1) * size // count)
    positions = first + torch.arange(int((end - first).max()))
    return Taps(size, positions.minimum(end - 1), (positions < end).double() / (end - first))


@lowers(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(g: Lowering, x: Value, counts: list[int]) -> Value:
    if x.numel == 0:
        return g.full(g.out.shape, math.nan, x.dtype)
    maps = list(map(adaptive_windows, x.shape[-len(counts) :], counts))
    return apply_to_last_axes(g, g.cast(x, compute_type(x.dtype)), maps)


@lowers(aten._adaptive_avg_pool2d_backward.default, aten._adaptive_avg_pool3d_backward.default)
def adaptive_avg_pool_backward(g: Lowering, grad: Value, x: Value) -> Value:
    if grad.numel == 0:
        return g.full(x.shape, 0, x.dtype)
    # The map of an axis that is not pooled is the identity, which adds no node.
    axes = zip(x.shape[-3:], grad.shape[-3:], strict=True)
    maps = [adaptive_windows(size, count).adjoint() for size, count in axes]
    return apply_to_last_axes(g, g.cast(grad, compute_type(grad.dtype)), maps)
