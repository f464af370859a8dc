"""The calls whose results count as losses: torch's loss functions, and `identity_loss`."""

from collections.abc import Callable

import torch
from torch.nn import functional

from poptorch_like.ops import context
from poptorch_like.options.errors import Error
from poptorch_like.options.group import require

LOSS_FUNCTIONS = frozenset(
    getattr(functional, name)
    for name in dir(functional)
    if not name.startswith("_") and (name.endswith("_loss") or "cross_entropy" in name)
) | {functional.kl_div}

_REDUCTIONS: dict[str, Callable[..., torch.Tensor]]
_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "none": torch.clone}


def identity_loss(x: torch.Tensor, reduction: str) -> torch.Tensor:
    """Mark `x` as a loss, after reducing it by `"sum"`, `"mean"` or `"none"`."""
    if not isinstance(x, torch.Tensor):
        raise Error(f"identity_loss needs a torch.Tensor, got {type(x).__name__}.")
    is_known = isinstance(reduction, str) and reduction in _REDUCTIONS
    require(is_known, f"Unsupported reduction type {reduction!r}: use 'sum', 'mean' or 'none'")
    loss = _REDUCTIONS[reduction](x)
    if trace := context.current():
        trace.mark_loss(loss, explicit=True)
    return loss
