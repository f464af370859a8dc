"""Loss kernels that need more than torch's decomposition gives."""

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops.aten.indexing import gather_elements, in_range
from poptorch_like.ops.ir import Value
from poptorch_like.ops.registry import Lowering, aten, compute_type, decomposes, lowers
from poptorch_like.options.errors import Error

NO_REDUCTION, MEAN = 0, 1


def _labels(
    g: Lowering, x: Value, target: Value, weight: Value | None, ignored: int
) -> tuple[int, Value, Value, Value]:
    """The class axis, and three values of size one on it.

    Those are the labels, whether each is counted rather than ignored, and their weights.
    """
    if target.dtype not in (torch.int64, torch.int32, torch.uint8):
        message = f"Class labels must be int64, int32 or uint8, but got {target.dtype}."
        raise Error(message, g.origin.source, "Convert them with labels.long().")
    axis = min(x.rank - 1, 1)
    target = g.reshape(g.cast(target, torch.int64), (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    counted = ~target.eq(ignored)
    labels = in_range(g, g.where(counted, target, 0), x.shape[axis], "A class label")
    dtype = compute_type(x.dtype)
    weights = g.scalar(1, dtype) if weight is None else g.gather(g.cast(weight, dtype), labels, 0)
    return axis, labels, counted, g.where(counted, weights, 0)


@lowers(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    g: Lowering, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> list[Value]:
    axis, labels, counted, weights = _labels(g, x, target, weight, ignored)
    picked = gather_elements(g, x, labels, axis)
    losses = g.where(counted, -g.cast(picked, weights.dtype) * weights, 0)
    if reduction == NO_REDUCTION and x.rank > 1:
        return [losses, g.scalar(0, x.dtype)]
    loss, total = g.sum(losses, range(x.rank)), g.sum(weights, range(x.rank))
    return [loss / total if reduction == MEAN else loss, total]


@lowers(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    g: Lowering,
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    total: Value,
) -> Value:
    axis, labels, counted, weights = _labels(g, x, target, weight, ignored)
    grad = g.reshape(g.cast(grad, weights.dtype), labels.shape if grad.numel > 1 else ())
    if reduction == MEAN:
        grad = grad / g.cast(total, weights.dtype)
    classes = g.iota(x.shape[axis], torch.int32, trailing=x.rank - axis - 1)
    return g.where(classes.eq(g.cast(labels, torch.int32)), g.where(counted, -grad * weights, 0), 0)


@decomposes(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    x, target = x.to(compute_type(x.dtype)), target.to(compute_type(x.dtype))
    for name, odds in (("input", x), ("target", target)):
        message = f"All elements of binary_cross_entropy's {name} must lie between 0 and 1"
        _torch.assert_async(((odds >= 0) & (odds <= 1)).all(), message)
    losses = (target - 1) * (-x).log1p().clamp(min=-100) - target * x.log().clamp(min=-100)
    losses = losses if weight is None else losses * weight
    if reduction == NO_REDUCTION:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()
