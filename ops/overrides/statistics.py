"""Statistics and draws that torch cannot trace without their values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops.registry import overrides


@overrides(torch.cov, torch.Tensor.cov)
def cov(
    function: Callable[..., Any],
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Any:
    given = [weights for weights in (fweights, aweights) if weights is not None]
    x = torch.atleast_2d(input)
    if not given or x.ndim > 2 or any(weights.numel() != x.shape[1] for weights in given):
        return function(input, correction=correction, fweights=fweights, aweights=aweights)
    for weights in given:
        _torch.assert_async((weights >= 0).all(), "The weights of cov cannot be negative")
    weights = given[0] * given[1] if len(given) == 2 else given[0]
    total = weights.sum()
    _torch.assert_async(total != 0, "The weights of cov add up to zero")
    centred = x - (x * weights).sum(1, keepdim=True) / total
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    return (centred @ (centred * weights).mH / (total - lost).clamp(min=0)).squeeze()


@overrides(torch.multinomial, Tensor.multinomial)
def multinomial(
    function: Callable[..., Any],
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    **options: Any,
) -> Any:
    """torch checks the number of weights only in its kernel, which a trace does not run."""
    needed = 1 if replacement else num_samples
    if input.ndim and input.shape[-1] < needed:
        raise RuntimeError(
            f"multinomial got {input.shape[-1]} weights, but needs at least {needed} for "
            f"num_samples={num_samples} and replacement={replacement}"
        )
    return function(input, num_samples, replacement, **options)


@overrides(_torch.sample_dirichlet)
def sample_dirichlet(_function: Callable[..., Any], concentration: Tensor, **options: Any) -> Any:
    # In float32 the draws for a small concentration would all underflow to the same number.
    drawn = _torch.standard_gamma(concentration.double(), **options)
    info = torch.finfo(concentration.dtype)
    shares = (drawn / drawn.sum(-1, keepdim=True)).clamp(info.tiny, 1 - info.eps / 2)
    return shares.to(concentration.dtype)
