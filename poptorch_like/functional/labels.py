"""Label smoothing (Szegedy et al., 2016)."""

import torch
from torch import Tensor

from poptorch_like.functional.checks import check_range
from poptorch_like.ops.context import isRunningOnIpu
from poptorch_like.options.log import warn


def smooth_labels(logits: Tensor, target: Tensor, smoothing: float = 0.1) -> Tensor:
    """Dense targets, shaped like `logits`, with `smoothing` of the mass spread over all classes.

    `target` is dense or holds indices. Inside a compiled `forward`, their values are not checked.
    """
    if not isinstance(smoothing, Tensor):
        check_range(0, 1, smoothing=smoothing)
    if logits.dim() < 2 or target.shape not in (logits.shape, logits.shape[:1] + logits.shape[2:]):
        raise RuntimeError(
            f"For logits of shape {list(logits.shape)}, target must have that shape or lack only "
            f"its dimension 1, the classes. It has {list(target.shape)}."
        )
    classes = logits.shape[1]
    dense = target if target.shape == logits.shape else _one_hot(target, classes)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return dense.to(dtype) * (1 - smoothing) + smoothing / classes


def _one_hot(indices: Tensor, classes: int) -> Tensor:
    if indices.is_floating_point() or indices.is_complex():
        raise ValueError(f"Class indices must be integers, got {indices.dtype}. Use .long().")
    indices = indices.long()
    if not isRunningOnIpu():
        if (indices >= classes).any():
            raise ValueError(f"target holds {int(indices.max())}, but there are {classes} classes.")
        if (indices < 0).any():
            warn("target holds a negative index, which counts as no class at all.")
    ids = torch.arange(classes, device=indices.device).view(-1, *[1] * (indices.dim() - 1))
    return indices.unsqueeze(1) == ids
