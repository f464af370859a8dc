"""Loss kernels that need more than torch's decomposition gives."""

import torch
from torch import Tensor

from poptorch_like.ops.aten.indexing import in_range
from poptorch_like.ops.ir import Value
from poptorch_like.ops.pullback import pullback
from poptorch_like.ops.registry import Lowering, aten, compute_type, decomposes, lowers

NO_REDUCTION, MEAN = 0, 1


def _labels(
    g: Lowering, x: Value, target: Value, weight: Value | None, ignored: int
) -> tuple[int, Value, Value, Value]:
    """The class axis; and, with size one on it, the labels, which count, and their weights."""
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
    picked = g.op("GatherElements", [x, labels], labels.shape, axis=axis)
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


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == NO_REDUCTION:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


@decomposes(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    x, target = x.to(compute_type(x.dtype)), target.to(compute_type(x.dtype))
    for name, odds in (("input", x), ("target", target)):
        message = f"All elements of binary_cross_entropy's {name} must lie between 0 and 1"
        torch._assert_async(((odds >= 0) & (odds <= 1)).all(), message)
    losses = (target - 1) * (-x).log1p().clamp(min=-100) - target * x.log().clamp(min=-100)
    return _reduced(losses if weight is None else losses * weight, reduction)


@decomposes(aten.multi_margin_loss.default)
def multi_margin_loss(
    x: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    scores, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    excess = (margin - scores.gather(1, labels) + scores).relu()
    others = torch.arange(scores.shape[1]) != labels
    losses = torch.where(others, excess if p == 1 else excess * excess, 0).mean(1)
    if weight is not None:
        losses = losses * weight.reshape(-1).index_select(0, labels[:, 0])
    return _reduced(losses, reduction)


@decomposes(aten.multi_margin_loss_backward.default)
def multi_margin_loss_backward(grad: Tensor, x: Tensor, *rest: object) -> Tensor:
    return pullback(lambda x: aten.multi_margin_loss(x, *rest).reshape(grad.shape), grad, x)[0]


@decomposes(aten.multilabel_margin_loss_forward.default)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    scores, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    classes = scores.shape[1]
    message = f"A label of multilabel_margin_loss must lie between -1 and {classes - 1}"
    torch._assert_async(((labels >= -1) & (labels < classes)).all(), message)
    listed = (labels < 0).cumsum(1) == 0
    labels = torch.where(listed, labels, 0)
    is_target = torch.zeros_like(labels).scatter_add(1, labels, listed.long()) > 0
    excess = (1 - scores.gather(1, labels)[:, :, None] + scores[:, None]).relu()
    losses = torch.where(listed[:, :, None] & ~is_target[:, None], excess, 0).sum((1, 2))
    return _reduced(losses / classes, reduction), is_target


@decomposes(aten.multilabel_margin_loss_backward.default)
def multilabel_margin_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, _is_target: Tensor
) -> Tensor:
    def loss(x: Tensor) -> Tensor:
        return multilabel_margin_loss(x, target, reduction)[0].reshape(grad.shape)

    return pullback(loss, grad, x)[0]
