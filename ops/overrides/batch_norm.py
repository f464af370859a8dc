"""Batch norm calls whose behaviour depends on more than their ATen operator records."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from poptorch_like import _torch
from poptorch_like.ops.registry import overrides


class CumulativeMomentum(float):
    """Set as a layer's `momentum` while it is traced, so that the counter stays in the graph.

    With `momentum=None`, torch reads the counter into Python.
    """

    layer: torch.nn.Module

    @classmethod
    def of(cls, layer: torch.nn.Module) -> "CumulativeMomentum":
        momentum = cls(1.0)
        momentum.layer = layer
        return momentum


@overrides(functional.batch_norm)
def batch_norm(
    function: Callable[..., Any],
    x: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    **options: Any,
) -> Any:
    momentum = options.get("momentum")
    cumulative = isinstance(momentum, CumulativeMomentum) and options.get("training")
    if not cumulative or running_mean is None or running_var is None:
        return function(x, running_mean, running_var, **options)
    assert isinstance(momentum, CumulativeMomentum)
    # With a momentum of 1, these receive the batch's own statistics.
    seen = torch.zeros_like(running_mean), torch.zeros_like(running_var)
    y = function(x, *seen, **options)
    for kept, new in zip((running_mean, running_var), seen, strict=True):
        kept.data.add_((new - kept) / momentum.layer.get_buffer("num_batches_tracked"))
    return y


@overrides(torch.native_batch_norm, _torch.native_batch_norm_legit)
def native_batch_norm(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The gradient uses float32 statistics, but the caller gets them in the parameters' dtype."""
    y, *statistics = function(*args, **kwargs)
    given = (x.dtype for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
    dtype = functools.reduce(torch.promote_types, given)
    return y, *(each.to(dtype) for each in statistics)
