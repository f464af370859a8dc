"""Gradient clipping as pure functions. The same code clips eagerly and is traced into the graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from poptorch_like.ops.optim.updates import Number, clip_factor
from poptorch_like.ops.registry import compute_type

KINDS = ("norm", "value", "adaptive")


def check(kind: str, threshold: float) -> None:
    if kind not in KINDS:
        raise ValueError(f"Unknown clipping type {kind!r}. Use one of {', '.join(KINDS)}.")
    if not threshold >= 0:
        raise ValueError(f"The clipping threshold must be 0 or more, got {threshold}.")


def clip(
    kind: str, grads: Sequence[Tensor], weights: Sequence[Tensor], threshold: float
) -> list[Tensor]:
    """The clipped gradients, computed in float32 or wider and returned in their own dtypes."""
    check(kind, threshold)
    wide = [grad.to(compute_type(grad.dtype)) for grad in grads]
    if kind == "norm":
        factor = clip_factor(torch.nn.utils.get_total_norm(wide), threshold)
        clipped = [grad * factor for grad in wide]
    else:
        clipped = [clip_alone(kind, *pair, threshold) for pair in zip(wide, weights, strict=True)]
    return [new.to(grad.dtype) for new, grad in zip(clipped, grads, strict=True)]


def clip_alone(kind: str, grad: Tensor, weight: Tensor, threshold: Number) -> Tensor:
    """Clip by `"value"` or `"adaptive"`, which need no other gradient."""
    if kind == "value":
        return grad.clamp(-threshold, threshold)
    allowed, length = threshold * _unit_norms(weight.to(grad.dtype)), _unit_norms(grad)
    return grad * torch.where(length > allowed, allowed / length, 1.0)


def _unit_norms(x: Tensor) -> Tensor:
    """A unit is a slice along dimension 0, or the whole of a tensor under two dimensions."""
    squares = x * x
    return (squares.sum(list(range(1, x.dim())), True) if x.dim() > 1 else squares.sum()).sqrt()
