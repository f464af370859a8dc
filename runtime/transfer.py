"""Moves a call's inputs into their slots, and its results out of theirs."""

import ctypes
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from poptorch_like.compiler.executable import FAULT, Executable, Result, Task
from poptorch_like.runtime.engine import Engine, Run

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
    if kept.is_cpu and kept.numel() >= _THREADED:
        return lambda: _copy_alone(torch.empty_like(kept), kept)
    return kept.clone if kept.is_cpu else kept.cpu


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
        self._collectors = [collector(memory[x.slot], x) for x in executable.results]
        self._queues = [engine for engine in engines if engine.is_queued]
        self.fault = memory[FAULT]
        """Has the call's fault numbers after `finish`."""

    def feed(self, inputs: Sequence[Tensor]) -> None:
        for feed, given in zip(self._feeders, inputs, strict=True):
            feed(given.detach() if given.requires_grad else given)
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
            if len(rows) == 1 and rows.numel() >= _THREADED and not result.summed:
                move = redirect(result.slot)
                self._collectors[i] = (
                    _giver(memory, result.slot, move) if move else collector(rows, result)
                )

    def finish(self) -> None:
        """Return once the call's work is done."""

    def results(self) -> list[Tensor]:
        return [collect() for collect in self._collectors]
