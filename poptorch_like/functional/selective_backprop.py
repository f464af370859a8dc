"""Selective backprop (Jiang et al., 2019): train on the samples with the larger losses."""

import inspect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from poptorch_like.functional.checks import check_count, check_positive, check_range
from poptorch_like.functional.wrappers import is_trainer

_INTERPOLATIONS = {3: "linear", 4: "bilinear", 5: "trilinear"}


def should_selective_backprop(
    current_duration: float,
    batch_idx: int,
    start: float = 0.5,
    end: float = 0.9,
    interrupt: int = 2,
) -> bool:
    """True from `start` to `end` of training, except for every `interrupt`-th batch."""
    check_count(0, interrupt=interrupt)
    is_interrupted = interrupt != 0 and (batch_idx + 1) % interrupt == 0
    return start <= current_duration < end and not is_interrupted


def select_using_loss(
    input: Tensor,
    target: Tensor,
    model: Callable[[Tensor], Tensor],
    loss_fun: Callable[..., Tensor],
    keep: float = 0.5,
    scale_factor: float = 1,
) -> tuple[Tensor, Tensor]:
    """Draw the share `keep` of the batch, favouring large losses.

    `model` scores the batch, shrunk by `scale_factor`. Beside a `trainingModel`, pass an
    `inferenceModel` of the same module, which has its current weights.
    """
    check_positive(keep=keep, scale_factor=scale_factor)
    check_range(0, 1, keep=keep, scale_factor=scale_factor)
    if scale_factor < 1 and input.dim() not in _INTERPOLATIONS:
        raise ValueError(f"Only an input of 3 to 5 dimensions can shrink, got {input.dim()}.")
    if not callable(loss_fun) or "reduction" not in inspect.signature(loss_fun).parameters:
        raise TypeError(
            "loss_fun must be a function with a `reduction` parameter, such as "
            f"torch.nn.functional.cross_entropy, got {loss_fun!r}."
        )
    if is_trainer(model):
        raise TypeError("Scoring with a trainingModel would train it. Pass inferenceModel(model).")
    count, small = len(input), input
    with torch.no_grad():
        if scale_factor < 1:
            mode = _INTERPOLATIONS[input.dim()]
            small = functional.interpolate(input, None, scale_factor, mode, align_corners=False)
        losses = loss_fun(model(small), target, reduction="none")
    if losses.shape[:1] != (count,):
        raise ValueError(f"loss_fun gave the shape {list(losses.shape)} for {count} samples.")
    weights = ((np.arange(count) + 0.5) / count) ** (1 / keep - 1)
    ranks = np.random.choice(count, int(keep * count), replace=False, p=weights / weights.sum())
    chosen = losses.reshape(count, -1).mean(1).argsort().cpu()[torch.from_numpy(ranks)]
    return input[chosen], target[chosen]
