"""Moves a call's inputs into their slots, and its results out of theirs.

On the CPU it copies bytes itself. torch's copy is slow to start, and a large one leaves its threads
spinning for milliseconds on the cores that the programs need.
"""

import ctypes
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch_like.compiler.executable import FAULT, Executable, Result, Task
from poptorch_like.runtime.engine import Engine, Run
from poptorch_like.runtime.internals import empty_on_cpu

Span = Any
"""A ctypes array of bytes. Assigning to its `raw` copies."""
_WORTH_GIVING = 1 << 15
"""From this many elements, a result's memory is handed over instead of copied."""


def joined(rows: Tensor) -> Tensor:
    """Rows concatenated on their first dimension. Several scalars make a vector."""
    return rows[0] if len(rows) == 1 else rows.flatten(0, min(rows.ndim - 1, 1))


def bare_address(tensor: Tensor) -> int:
    """Where the elements lie, if they can be copied byte by byte; else 0."""
    is_plain = type(tensor) is Tensor and tensor.is_cpu and not tensor.is_neg()
    return tensor.data_ptr() if is_plain and tensor.is_contiguous() else 0


def span_of(tensor: Tensor) -> Span:
    """The bytes of a contiguous tensor on the CPU."""
    span = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    span.owner = tensor  # type: ignore[attr-defined]
    return span


def feeder(rows: Tensor) -> Callable[[Tensor], object]:
    """Fills `rows` from a batch of their joined shape and their dtype."""
    staged, span = joined(rows), span_of(rows) if rows.is_cpu else None

    def feed(batch: Tensor) -> None:
        if span and (address := bare_address(batch)):
            span.raw = type(span).from_address(address)
        else:
            staged.copy_(batch.detach())

    return feed


def returned(rows: Tensor, result: Result) -> Tensor:
    """What a call returns of these rows, on their device."""
    if result.summed:
        return joined(rows.unflatten(0, (-1, result.pieces)).sum(0, dtype=rows.dtype))
    return joined(rows[: result.pieces])


def collector(rows: Tensor, result: Result) -> Callable[[], Tensor]:
    """Makes a fresh host tensor of a result."""
    if result.summed:
        return lambda: returned(rows, result).cpu()
    kept = returned(rows, result)
    if not (kept.is_cpu and kept.numel()):
        return lambda: kept.to("cpu", copy=True)
    span, layout = span_of(kept), (tuple(kept.shape), kept.stride(), kept.dtype)
    span_at = type(span).from_address

    def collect() -> Tensor:
        fresh = empty_on_cpu(*layout)
        span_at(fresh.data_ptr()).raw = span
        return fresh

    return collect


def _giver(
    memory: dict[str, Tensor], slot: str, move: Callable[[Tensor], None]
) -> Callable[[], Tensor]:
    """Hands over a result's own memory, and gives the program new memory for its next run."""

    def give() -> Tensor:
        filled = memory[slot]
        with torch.inference_mode(False):
            fresh = torch.empty_like(filled)
            try:
                memory[slot] = fresh
                move(fresh)
            except BaseException:
                move(memory[slot])  # An interrupt must not leave the program on other memory.
                raise
            return filled[0].detach()

    return give


class Transfer:
    """Copies that are done on return. `staging` has the way for a device that queues its work."""

    def __init__(
        self, executable: Executable, memory: Mapping[str, Tensor], engines: Sequence[Engine]
    ) -> None:
        self._feeders = [feeder(memory[name]) for name in executable.inputs]
        self.collectors = [collector(memory[x.slot], x) for x in executable.results]
        self._queues = [engine for engine in engines if engine.is_queued]
        self.fault = memory[FAULT]
        """Has the call's fault numbers after `finish`."""

    def feed(self, inputs: Sequence[Tensor]) -> None:
        for feed, given in zip(self._feeders, inputs, strict=True):
            feed(given)
        for engine in self._queues:
            engine.synchronize()

    def with_uploads(self, tasks: Sequence[Task], runs: list[Run]) -> list[Run]:
        """The tasks' runs, and between them what is left to do of feeding."""
        return runs

    def give_large_results(
        self,
        results: Sequence[Result],
        memory: dict[str, Tensor],
        redirect: Callable[[str], Callable[[Tensor], None] | None],
    ) -> None:
        """Spare the copy of each large result whose slot `redirect` can move."""
        for i, result in enumerate(results):
            rows = memory[result.slot]
            if len(rows) == 1 and rows.numel() >= _WORTH_GIVING and not result.summed:
                move = redirect(result.slot)
                self.collectors[i] = (
                    _giver(memory, result.slot, move) if move else collector(rows, result)
                )

    def finish(self) -> None:
        """Return once the call's work is done."""

    def results(self) -> list[Tensor]:
        return [*map(operator.call, self.collectors)]
