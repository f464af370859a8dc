"""Functions that read their data into Python, to check it or to size their result."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from poptorch_like.ops.registry import stands_in_for


@stands_in_for(functional.gaussian_nll_loss)
def gaussian_nll_loss(
    function: Callable[..., Any], mean: Tensor, target: Tensor, var: Tensor | float, **options: Any
) -> Any:
    if not isinstance(var, Tensor):
        return function(mean, target, var, **options)
    function(mean, target, 1.0, **options)  # torch checks the options.
    torch._assert_async(~(var < 0).any(), "The var of gaussian_nll_loss has negative entries")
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
    return losses if options["reduction"] == "none" else getattr(losses, options["reduction"])()


@stands_in_for(torch.bincount, torch.Tensor.bincount)
def bincount(
    function: Callable[..., Any], input: Tensor, weights: Tensor | None = None, minlength: int = 0
) -> Any:
    """`minlength` is taken for the size of the result, which every run checks."""
    if minlength <= 0 or input.ndim != 1 or input.is_floating_point():
        return function(input, weights, minlength)
    bins = input.long()
    message = f"A value given to bincount is out of range: minlength={minlength} must exceed it"
    torch._assert_async(((bins >= 0) & (bins < minlength)).all(), message)
    if weights is None or not len(bins):
        weights = torch.ones_like(bins)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(minlength).index_add(0, bins, weights)
