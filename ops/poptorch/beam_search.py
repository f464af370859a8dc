"""CTC prefix beam search, as one loop over the frames and one that follows the best paths back."""

import functools
import math

import torch
from torch import Tensor

from poptorch_like.ops import context
from poptorch_like.ops.loops import scan
from poptorch_like.ops.registry import compute_type

_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


def decode(
    probs: Tensor, lengths: Tensor, blank: int, width: int, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's `count` best paths: log probabilities, lengths and zero-padded labels."""
    frames, batch, classes = probs.shape
    upto = functools.partial(torch.arange, device=probs.device)
    dtype = compute_type(probs.dtype)
    # A certain blank changes no path, so it stands for the frames beyond a length, and one more.
    nothing = torch.where(upto(classes) == blank, 0, -math.inf).to(dtype).expand(1, batch, classes)
    is_given = upto(frames)[:, None, None] < lengths[:, None]
    table = torch.cat([probs.to(dtype).where(is_given, nothing), nothing])

    empty = torch.where(upto(width) == 0, 0, -math.inf).to(dtype).expand(batch, width)
    ones = torch.ones_like(empty, dtype=torch.int64)
    beams = [empty, torch.full_like(empty, -math.inf), ones * blank, ones, ones * 0]
    (closed, *_), choices = scan(functools.partial(_advance, blank), beams, [table])
    best = upto(count).expand(batch, count)
    (chosen,) = scan(_step_back, [best], choices, reverse=True)[1]

    scores, chosen = closed[:, :count], chosen.permute(1, 2, 0)
    is_label = (chosen != blank) & (scores != -math.inf)[..., None]
    positions = (is_label.cumsum(2) - 1).where(is_label, frames)
    labels = torch.zeros_like(chosen).scatter(2, positions, chosen)[..., :frames]
    return scores.to(probs.dtype), is_label.sum(2).int(), labels.int()


def _advance(
    blank: int, beams: list[Tensor], entries: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The best paths after one more frame, and for each its source and its new label or a blank.

    A path has two scores: `closed` if it ends in a blank, and `open_` if not. It is known by a hash
    of 64 bits, and so is its parent, which lacks the last label.
    """
    (closed, open_, last, own, parent), (frame,) = beams, entries
    width, classes = closed.shape[1], frame.shape[1]
    total, labels = closed.logaddexp(open_), torch.arange(classes, device=frame.device)
    # A repeat counts only after a blank.
    longer = torch.where(labels == last[..., None], closed[..., None], total[..., None])
    longer = (longer + frame[:, None]).where(labels != blank, -math.inf).flatten(1)
    closed, open_ = total + frame[:, blank, None], open_ + frame.gather(1, last)

    # A path that its parent also leads to takes over that score.
    is_alive = total != -math.inf
    is_parent = (parent[..., None] == own[:, None]) & is_alive[..., None] & is_alive[:, None]
    rows = torch.arange(width, device=frame.device).where(is_parent, -1).amax(2)
    duplicates = (rows * classes + last).where(rows >= 0, blank)
    open_ = open_.logaddexp(longer.gather(1, duplicates))
    longer = longer.scatter(1, duplicates, -math.inf)

    totals = torch.cat([closed.logaddexp(open_), longer], 1)
    scores, best = _highest(totals, width)
    stays = best < width
    source = best.where(stays, (best - width) // classes)
    label = ((best - width) % classes).where(~stays, blank)
    closed, open_, last, own, parent = (
        x.gather(1, source) for x in (closed, open_, last, own, parent)
    )
    kept = closed, open_, last, own, parent
    child = (own ^ (own >> 29)) * _HASH_MULTIPLIER + label
    grown = torch.full_like(scores, -math.inf), scores, label, child, own
    return [x.where(stays, y) for x, y in zip(kept, grown, strict=True)], [source, label]


def _highest(scores: Tensor, count: int) -> list[Tensor]:
    """Ties keep their order. A compiled `topk` sees to that, but torch's own does not."""
    if context.isRunningOnIpu():
        return list(scores.topk(count))
    return [x[:, :count] for x in scores.sort(dim=1, descending=True, stable=True)]


def _step_back(rows: list[Tensor], choices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    source, label = (x.gather(1, rows[0]) for x in choices)
    return [source], [label]
