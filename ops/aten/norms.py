"""Batch, layer and group normalisation. Statistics are always at least float32."""

import math
from collections.abc import Sequence

import torch

from poptorch_like.ops.aten.reductions import average, exact_average
from poptorch_like.ops.ir import Builder, Value
from poptorch_like.ops.registry import Lowering, aten, compute_type, decomposes, lowers

Results = list[Value | None]


def _widen(g: Lowering, x: Value) -> Value:
    return g.cast(x, compute_type(x.dtype))


def _like(g: Lowering, value: Value, x: Value, shape: Sequence[int]) -> Value:
    return g.reshape(g.cast(value, x.dtype), shape)


def moments(g: Builder, x: Value, axes: list[int]) -> tuple[Value, Value]:
    """The mean and the variance. A norm divides the mean's error by as little as sqrt(eps)."""
    mean = exact_average(g, x, axes)
    return mean, exact_average(g, (x - mean) * (x - mean), axes)


def _inverse_deviation(g: Lowering, variance: Value, eps: float) -> Value:
    return 1 / g.apply("Sqrt", variance + eps)


def _affine(
    g: Lowering, x: Value, weight: Value | None, bias: Value | None, shape: Sequence[int]
) -> Value:
    x = x if weight is None else x * _like(g, weight, x, shape)
    return x if bias is None else x + _like(g, bias, x, shape)


def _normalise_backward(g: Lowering, grad: Value, normal: Value, axes: list[int]) -> Value:
    """The part of `grad` that a change of mean and variance does not cancel."""
    return grad - average(g, grad, axes) - normal * average(g, grad * normal, axes)


@lowers(aten.native_layer_norm.default)
def layer_norm(
    g: Lowering, x: Value, shape: list[int], weight: Value | None, bias: Value | None, eps: float
) -> Results:
    x = _widen(g, x)
    mean, variance = moments(g, x, list(range(x.rank - len(shape), x.rank)))
    scale = _inverse_deviation(g, variance, eps)
    return [_affine(g, (x - mean) * scale, weight, bias, shape), mean, scale]


@lowers(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    g: Lowering,
    grad: Value,
    x: Value,
    shape: list[int],
    mean: Value,
    scale: Value,
    weight: Value | None,
    *_: object,
) -> Results:
    grad, x, mean, scale = (_widen(g, value) for value in (grad, x, mean, scale))
    outer, inner = range(x.rank - len(shape)), list(range(x.rank - len(shape), x.rank))
    normal = (x - mean) * scale
    through = _normalise_backward(g, _affine(g, grad, weight, None, shape), normal, inner)
    return [through * scale, g.sum(grad * normal, outer), g.sum(grad, outer)]


def _per_channel(x: Value) -> tuple[list[int], list[int]]:
    """The shape of a per-channel value, and the other axes."""
    return [x.shape[1]] + [1] * (x.rank - 2), [0, *range(2, x.rank)]


@decomposes(
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
)
def batch_norm(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, *rest: object
) -> tuple[torch.Tensor, ...]:
    *running, training, momentum, eps = rest
    running_mean, running_var = running or (None, None)
    assert isinstance(momentum, float | int) and isinstance(eps, float | int)
    axes, shape = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    wide = x.to(compute_type(x.dtype))
    if training:
        # These are the `moments`. `var_mean` would take the squares in float64 too.
        mean = wide.mean(axes, dtype=torch.float64).to(wide.dtype)
        count = x.numel() // x.shape[1]
        variance = (wide - mean.view(shape)).square().sum(axes) / count
        if isinstance(running_mean, torch.Tensor) and isinstance(running_var, torch.Tensor):
            unbiased = variance * (count / (count - 1) if count > 1 else math.nan)
            for kept, seen in ((running_mean, mean), (running_var, unbiased)):
                kept.copy_(kept.to(seen.dtype) * (1 - momentum) + seen * momentum)
    else:
        assert isinstance(running_mean, torch.Tensor) and isinstance(running_var, torch.Tensor)
        mean, variance = running_mean.to(wide.dtype), running_var.to(wide.dtype)
    scale = torch.rsqrt(variance + eps)
    y = (wide - mean.view(shape)) * (scale if weight is None else scale * weight).view(shape)
    y = y if bias is None else y + bias.view(shape)
    saved = (mean, scale) if training else (mean.new_empty(0), mean.new_empty(0))
    return y.to(x.dtype), *saved


@lowers(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    g: Lowering,
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_var: Value,
    mean: Value,
    scale: Value,
    training: bool,
    eps: float,
    _wanted: list[bool],
) -> Results:
    grad, x = _widen(g, grad), _widen(g, x)
    shape, axes = _per_channel(x)
    if not training:
        mean, scale = running_mean, _inverse_deviation(g, g.cast(running_var, x.dtype), eps)
    scale = _like(g, scale, x, shape)
    normal = (x - _like(g, mean, x, shape)) * scale
    through = _normalise_backward(g, grad, normal, axes) if training else grad
    gain = _affine(g, scale, weight, None, shape)
    return [through * gain, g.sum(grad * normal, axes), g.sum(grad, axes)]


def _grouped(g: Lowering, x: Value, groups: int) -> tuple[Value, list[int], list[int]]:
    """`x` with its channels split into groups; a per-channel shape; the axes of one group."""
    split = [groups, x.shape[1] // groups]
    x = g.reshape(_widen(g, x), [x.shape[0], *split, *x.shape[2:]])
    return x, split + [1] * (x.rank - 3), list(range(2, x.rank))


@lowers(aten.native_group_norm.default)
def group_norm(
    g: Lowering,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    _batch: int,
    _channels: int,
    _area: int,
    groups: int,
    eps: float,
) -> Results:
    x, shape, axes = _grouped(g, x, groups)
    mean, variance = moments(g, x, axes)
    scale = _inverse_deviation(g, variance, eps)
    return [_affine(g, (x - mean) * scale, weight, bias, shape), mean, scale]


@lowers(aten.native_group_norm_backward.default)
def group_norm_backward(
    g: Lowering, grad: Value, x: Value, mean: Value, scale: Value, weight: Value | None, *_: object
) -> Results:
    groups = mean.shape[1]
    x, shape, axes = _grouped(g, x, groups)
    grad = _like(g, grad, x, x.shape)
    mean, scale = (_like(g, v, x, v.shape + (1,) * len(axes)) for v in (mean, scale))
    normal = (x - mean) * scale
    through = _normalise_backward(g, _affine(g, grad, weight, None, shape), normal, axes)
    others = [0, *range(3, x.rank)]
    return [through * scale, g.sum(grad * normal, others), g.sum(grad, others)]
