"""Moves a call's inputs into their slots, and its results out of theirs."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from poptorch_like.compiler.executable import Result

_THREADED = 1 << 15
"""From this many elements torch copies on its own threads. They then spin for milliseconds, on
the cores that the programs need."""


def joined(rows: Tensor) -> Tensor:
    """Rows concatenated on their first dimension. Several scalars make a vector."""
    return rows[0] if len(rows) == 1 else rows.flatten(0, min(rows.ndim - 1, 1))


def _copy_alone(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)` on this thread alone, where the bytes can be taken as they are."""
    is_plain = type(source) is Tensor and source.is_cpu and not source.is_neg()
    if is_plain and source.is_contiguous():
        ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)
        return target
    return target.copy_(source)


def feeder(rows: Tensor) -> Callable[[Tensor], object]:
    """Fills `rows` from a batch of their joined shape and their dtype."""
    staged = joined(rows)
    if staged.is_cpu and staged.numel() >= _THREADED:
        return lambda batch: _copy_alone(staged, batch)
    return staged.copy_


def collector(rows: Tensor, result: Result) -> Callable[[], Tensor]:
    """Makes a fresh host tensor of a result."""
    if result.summed:
        grouped = rows.unflatten(0, (-1, result.pieces))
        return lambda: joined(grouped.sum(0, dtype=rows.dtype)).cpu()
    kept = joined(rows[: result.pieces])
    if kept.is_cpu and kept.numel() >= _THREADED:
        return lambda: _copy_alone(torch.empty_like(kept), kept)
    return kept.clone if kept.is_cpu else kept.cpu
