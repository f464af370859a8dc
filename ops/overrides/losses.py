"""Losses whose own kernels, or those of their gradients, cannot be traced."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from poptorch_like import _torch
from poptorch_like.ops.registry import overrides


def _reduced(losses: Tensor, options: dict[str, Any]) -> Tensor:
    legacy = options.get("size_average"), options.get("reduce")
    reduction = options["reduction"]
    if legacy != (None, None):
        reduction = "none" if legacy[1] is False else "sum" if legacy[0] is False else "mean"
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


@overrides(functional.multi_margin_loss)
def multi_margin_loss(
    function: Callable[..., Any], x: Tensor, target: Tensor, **options: Any
) -> Tensor:
    # torch checks the arguments and gives the shape. Its result is dropped from the trace.
    shape = function(x, target.long(), **options).shape
    scores, labels = torch.atleast_2d(x), target.long().reshape(-1, 1)
    excess = (options["margin"] - scores.gather(1, labels) + scores).relu() ** options["p"]
    losses = excess.where(torch.arange(scores.shape[1]) != labels, 0).mean(1)
    if options["weight"] is not None:
        losses = losses * options["weight"].reshape(-1).index_select(0, labels[:, 0])
    return _reduced(losses, options).reshape(shape)


@overrides(functional.multilabel_margin_loss)
def multilabel_margin_loss(
    function: Callable[..., Any], x: Tensor, target: Tensor, **options: Any
) -> Tensor:
    function(x, target.long(), **options)
    scores, labels = torch.atleast_2d(x), torch.atleast_2d(target.long())
    classes = scores.shape[1]
    message = f"A label of multilabel_margin_loss must lie between -1 and {classes - 1}"
    _torch.assert_async(((labels >= -1) & (labels < classes)).all(), message)
    listed = (labels < 0).cumsum(1) == 0
    labels = labels.where(listed, 0)
    is_other = torch.zeros_like(labels).scatter_add(1, labels, listed.long()) == 0
    excess = (1 - scores.gather(1, labels)[:, :, None] + scores[:, None]).relu()
    losses = excess.where(listed[:, :, None] & is_other[:, None], 0).sum((1, 2)) / classes
    return _reduced(losses.reshape(x.shape[:-1]), options)


@overrides(functional.gaussian_nll_loss)
def gaussian_nll_loss(
    function: Callable[..., Any], mean: Tensor, target: Tensor, var: Tensor | float, **options: Any
) -> Any:
    if not isinstance(var, Tensor):
        return function(mean, target, var, **options)
    function(mean, target, 1.0, **options)  # torch checks the options.
    _torch.assert_async(~(var < 0).any(), "The var of gaussian_nll_loss has negative entries")
    if var.shape == mean.shape[:-1] != mean.shape:
        var = var[..., None]
    differing = sum(b for a, b in zip(mean.shape, var.shape, strict=False) if a != b)
    if var.shape != mean.shape and (var.ndim != mean.ndim or differing != 1):
        raise ValueError(f"var of shape {list(var.shape)} does not fit {list(mean.shape)}")
    var = var.clone()
    with torch.no_grad():
        var.clamp_(min=options["eps"])
    constant = math.log(2 * math.pi) if options["full"] else 0
    losses = (var.log() + (mean - target).square() / var + constant) / 2
    return _reduced(losses, options)


if hasattr(functional, "linear_cross_entropy"):  # Older versions of torch lack it.

    @overrides(functional.linear_cross_entropy)
    def linear_cross_entropy(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Its options only trade speed for memory, in an opaque operator."""
        return function(*args, **options | {"options": None})
