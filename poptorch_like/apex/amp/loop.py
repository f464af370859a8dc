"""The parts of an eager training loop: the scaled backward pass, and the parameters to clip."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch_like._executors import is_compiled
from poptorch_like.apex.amp import frontend
from poptorch_like.ops.autocast.casting import casting_disabled, recomputing_alike
from poptorch_like.optim.masters import unscaled
from poptorch_like.optim.mixed import MixedStep, mixed_step_of
from poptorch_like.optim.recipes import innermost, parameters_of
from poptorch_like.optim.scaler import LossScaler


def master_params(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    """The parameters that the optimizer updates: under O2, the float32 masters. Clip these."""
    yield from parameters_of(optimizer)


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: object = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yields the scaled loss, to call `backward` on. Outside the block gradients are unscaled.

    After an overflow, the next `step()` of each of the optimizers does nothing.
    """
    given = optimizers if isinstance(optimizers, list | tuple) else [optimizers]
    optimizers = [*map(innermost, given)]
    steps = [step for step in map(mixed_step_of, optimizers) if step]
    if not steps and all(optimizer in frontend.disabled for optimizer in optimizers):
        yield loss
        return
    if len(steps) < len(optimizers):
        raise RuntimeError("scale_loss needs optimizers that were passed to amp.initialize first.")
    if any(map(is_compiled, optimizers)):
        raise RuntimeError(
            "This optimizer belongs to a trainingModel, whose step scales the loss, runs backward "
            "and updates by itself. Remove the scale_loss block, and just call the wrapped model. "
            "To go on eagerly, delete the executor first."
        )
    if not 0 <= loss_id < len(steps[0].scalers):
        raise RuntimeError(f"For loss_id={loss_id}, pass num_losses={loss_id + 1} to initialize.")
    scaler = steps[0].scalers[loss_id]
    for step in steps:
        step.complete_masters()
    _set_aside(steps)
    try:
        with recomputing_alike():
            yield loss.float() * scaler.scale
    except BaseException:
        _take_back(steps)
        raise
    if delay_unscale:
        return
    with torch.no_grad(), casting_disabled():
        overflow = _unscale(steps, scaler)
    if not delay_overflow_check:
        scaler.update(overflow)
        for step in steps:
            step.skips_next |= overflow
        if overflow and steps[0].verbose:
            print(
                f"Gradient overflow: skipping a step; loss scaler {loss_id} is now {scaler.scale}"
            )


def _set_aside(steps: Sequence[MixedStep]) -> None:
    fresh = [step for step in steps if step.aside is None]
    stashes = [{weight: weight.grad for weight, _ in step.pairs()} for step in fresh]
    for step, stash in zip(fresh, stashes, strict=True):
        step.aside = stash
        for weight in stash:
            weight.grad = None


def _take_back(steps: Sequence[MixedStep]) -> dict[Tensor, Tensor]:
    """Restore the gradients that were set aside, and return the scaled ones."""
    stashes = {weight: grad for step in steps for weight, grad in (step.aside or {}).items()}
    scaled = {weight: weight.grad for weight in stashes if weight.grad is not None}
    for weight, grad in stashes.items():
        weight.grad = grad
    for step in steps:
        step.aside = None
    return scaled


def _unscale(steps: Sequence[MixedStep], scaler: LossScaler) -> bool:
    """Add the new gradients to the earlier ones, on the masters if any. True after an overflow."""
    target_of = dict(pair for step in steps for pair in step.pairs())
    overflow = False
    for weight, scaled in _take_back(steps).items():
        target = target_of[weight]
        grad = unscaled(scaled, scaler.scale).to(target.dtype)
        overflow = overflow or scaler.overflows([grad])
        earlier, target.grad = target.grad, grad
        if earlier is not None:
            target.grad = grad + earlier if earlier.is_sparse else earlier + grad
    return overflow
