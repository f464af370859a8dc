"""Gradient clipping, by the same rule in an eager loop and in a compiled step."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from poptorch_like.executor.executor import PoplarExecutor
from poptorch_like.functional.checks import NoEffectWarning
from poptorch_like.functional.wrappers import Model, compiled_update
from poptorch_like.ops.optim import clipping
from poptorch_like.optim.masters import master_for
from poptorch_like.options.log import warn


def apply_gradient_clipping(
    model: Model | Iterable[Tensor],
    clipping_type: str,
    clipping_threshold: float,
    fsdp_enabled: bool = False,
) -> None:
    """Clip by `"norm"`, by `"value"`, or by the `"adaptive"` rule of Brock et al. (2021).

    Given a module or parameters, it clips their `.grad` now. Given the executor from
    `trainingModel`, it makes every later step clip.
    """
    if fsdp_enabled:
        raise NotImplementedError("Sharded models are not supported. Pass fsdp_enabled=False.")
    clipping.check(clipping_type, clipping_threshold)
    if isinstance(model, PoplarExecutor):
        compiled_update(model).clip_with(clipping_type, clipping_threshold)
        return
    given = [model] if isinstance(model, Tensor) else model
    weights = map(master_for, given.parameters() if isinstance(given, nn.Module) else given)
    grads = {weight: weight.grad for weight in weights if weight.grad is not None}
    if not grads:
        warn(
            "Nothing was clipped: no parameter has a gradient. Call backward() first or, for a "
            "compiled model, pass the executor that trainingModel returned.",
            NoEffectWarning,
        )
        return
    with torch.no_grad():
        dense = [grad.to_dense() for grad in grads.values()]
        clipped = clipping.clip(clipping_type, dense, [*grads], clipping_threshold)
        for grad, new in zip(grads.values(), clipped, strict=True):
            grad.copy_(new.sparse_mask(grad.coalesce()) if grad.is_sparse else new)
