"""CTC loss, sized by the padded targets, so that the lengths may change from batch to batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from poptorch_like import _torch
from poptorch_like.ops.loops import scan
from poptorch_like.ops.registry import aten, overrides
from poptorch_like.options.errors import Error

Lengths = Tensor | Sequence[int] | int
_REDUCTIONS = ("none", "mean", "sum")


def _log(allowed: Tensor, like: Tensor) -> Tensor:
    return torch.where(allowed, like.new_zeros(()), -math.inf)


def _arrivals(emitted: Tensor, labels: Tensor, entries: Tensor) -> Tensor:
    """For each `[time, sample, state]`, the log probability of all that is emitted before it."""
    # A path stays, takes the next state, or skips a blank that stands between unequal labels.
    skips = _log(labels != functional.pad(labels, (2, 0))[:, :-2], emitted)

    def step(carried: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        before = functional.pad(carried[0], (2, 0), value=-math.inf)
        ways = before[:, :-2] + skips, before[:, 1:-1], carried[0]
        arrived = _log(rows[1], emitted).maximum(_log_sum_exp(*ways))
        return [arrived + rows[0]], [arrived]

    return scan(step, [emitted.new_full(emitted.shape[1:], -math.inf)], [emitted, entries])[1][0]


def _log_sum_exp(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Element by element, which vectorizes along the states as a reduction over three would not."""
    most = a.maximum(b).maximum(c)
    most = most.where(most != -math.inf, 0)
    return ((a - most).exp() + (b - most).exp() + (c - most).exp()).log() + most


class _Loss(torch.autograd.Function):
    """One loss for each sample. `labels` has a blank before, between and after the targets."""

    @staticmethod
    def forward(
        ctx: Any,
        scores: Tensor,
        labels: Tensor,
        frames: Tensor,
        counts: Tensor,
        zero_infinity: bool,
    ) -> Tensor:
        time, state = torch.arange(len(scores))[:, None, None], torch.arange(labels.shape[1])
        end, last = frames[:, None], 2 * counts[:, None]
        emitted = scores.gather(2, labels.expand(len(scores), -1, -1))
        emitted = emitted.where((time < end) & (state <= last), -math.inf)
        exits = (time == end - 1) & (state >= last - 1) & (state <= last)
        paths = _arrivals(emitted, labels, ((time == 0) & (state < 2))) + emitted
        losses = -paths.where(exits, -math.inf).logsumexp((0, 2))
        losses = losses.where((frames > 0) | (counts > 0), 0)
        zeroed = (losses == math.inf) & zero_infinity
        has_gradient = (time < end) & ~zeroed[:, None]
        ctx.save_for_backward(scores, labels, emitted, exits, paths, losses[:, None], has_gradient)
        return losses.where(~zeroed, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        scores, labels, emitted, exits, paths, losses, has_gradient = ctx.saved_tensors
        onward = _arrivals(emitted.flip(0, 2), labels.flip(1), exits.flip(0, 2)).flip(0, 2)
        posteriors = (paths + onward + losses).exp()
        by_class = torch.zeros_like(scores).scatter_add(2, labels.expand_as(posteriors), posteriors)
        # Like torch, this is the gradient at the logits, which log_softmax then passes unchanged.
        slope = (scores.exp() - by_class).where(losses != math.inf, math.nan)
        return (slope * grad[:, None]).where(has_gradient, 0), None, None, None, None


def _as_tensor(lengths: Lengths) -> Tensor:
    return (lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)).long().reshape(-1)


def _padded(targets: Tensor, counts: Tensor, width: int) -> Tensor:
    """One row for each sample, from targets that are joined end to end."""
    message = "The target lengths of ctc_loss must add up to the number of targets"
    _torch.assert_async(counts.sum() == len(targets), message)
    positions = (counts.cumsum(0) - counts)[:, None] + torch.arange(width)
    return targets[positions.clamp(0, len(targets) - 1)]


@overrides(functional.ctc_loss)
def ctc_loss(
    _function: Callable[..., Any],
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    scores = log_probs[:, None] if log_probs.ndim == 2 else log_probs
    frames, counts = _as_tensor(input_lengths), _as_tensor(target_lengths)
    if (
        scores.ndim != 3
        or not len(frames) == len(counts) == scores.shape[1]
        or not 0 <= blank < scores.shape[2]
        or reduction not in _REDUCTIONS
    ):
        raise Error(
            f"ctc_loss got log_probs {list(log_probs.shape)}, {len(frames)} input lengths, "
            f"{len(counts)} target lengths, blank={blank} and reduction={reduction!r}.",
            fix="Pass log_probs as [time, batch, classes], two lengths for each sample, "
            "a blank that is a class, and the reduction none, mean or sum.",
        )
    if targets.ndim == 1 and log_probs.ndim == 2:
        targets = targets[None]
    elif targets.ndim == 1:
        width = max(target_lengths) if isinstance(target_lengths, Sequence) else len(targets)
        targets = _padded(targets, counts, width)
    for name, lengths, limit in (
        ("input", frames, len(scores)),
        ("target", counts, targets.shape[1]),
    ):
        message = f"The {name} lengths of ctc_loss must lie between 0 and {limit}"
        _torch.assert_async(((lengths >= 0) & (lengths <= limit)).all(), message)
    targets = targets.long().where(torch.arange(targets.shape[1]) < counts[:, None], blank)
    labels = functional.pad(targets[..., None], (1, 0), value=blank).flatten(1)
    labels = functional.pad(labels, (0, 1), value=blank)
    losses: Tensor = _Loss.apply(scores, labels, frames, counts, zero_infinity)
    if reduction == "mean":
        return (losses / counts.clamp(min=1)).mean()
    return losses.sum() if reduction == "sum" else losses.reshape(log_probs.shape[1:-1])


@overrides(torch.ctc_loss, aten.ctc_loss)
def numbered_ctc_loss(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    """The same, with the reduction given by its number."""
    kwargs.update(zip(("blank", "reduction", "zero_infinity"), args[4:], strict=False))
    kwargs["reduction"] = _REDUCTIONS[kwargs.get("reduction", 1)]
    return ctc_loss(function, *args[:4], **kwargs)
