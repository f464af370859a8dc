"""Moves a call's inputs into their slots, and its results out of theirs.

On the CPU it copies bytes itself. torch's copy is slow to start, and a large one leaves its threads
spinning for milliseconds on the cores that the programs need. On a device that
queues its work, inputs and results travel by pinned memory.
"""

import ctypes
import functools
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch_like._torch import empty_on_cpu
from poptorch_like.compiler.executable import FAULT, Executable, Result, SlotRef, Task
from poptorch_like.runtime.devices.engine import Engine, Move, Run

Bytes = Any
"""A ctypes array of bytes. Assigning to its `raw` copies."""
_WORTH_MOVING = 1 << 16
"""From this many bytes, pointing a program at the caller's tensor is quicker than a copy."""
_LEAST_BYTES = 1 << 20
"""Smaller micro-batches travel to a device several at a time."""


def joined(rows: Tensor) -> Tensor:
    """Rows concatenated on their first dimension. Several scalars make a vector."""
    return rows[0] if len(rows) == 1 else rows.flatten(0, min(rows.ndim - 1, 1))


def contiguous_address(tensor: Tensor) -> int:
    """Where the elements lie, if they can be copied byte by byte; else 0."""
    is_plain = (
        type(tensor) is Tensor and tensor.is_cpu and not (tensor.is_neg() or tensor.is_conj())
    )
    return tensor.data_ptr() if is_plain and tensor.is_contiguous() else 0


def span_of(tensor: Tensor) -> Bytes:
    """The bytes of a contiguous tensor on the CPU."""
    span = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    span.owner = tensor  # type: ignore[attr-defined]
    return span


class Feeder:
    """Gives the programs a batch of the joined shape and the dtype of `rows`."""

    def __init__(self, rows: Tensor, move: Move | None = None) -> None:
        """With `move`, they read a plain batch where it lies."""
        self._staged, self._move = joined(rows), move
        self.from_address = move or (_copier(span_of(rows)) if rows.is_cpu else None)
        """Takes a batch's `contiguous_address`."""

    def __call__(self, batch: Tensor) -> None:
        if self.from_address and (address := contiguous_address(batch)):
            return self.from_address(address)
        self._staged.copy_(batch.detach())
        if self._move:
            self._move(self._staged.data_ptr())


def _copier(target: Bytes) -> Callable[[int], None]:
    span_at = type(target).from_address

    def copy(address: int) -> None:
        target.raw = span_at(address)

    return copy


def returned(rows: Tensor, result: Result) -> Tensor:
    """What a call returns of these rows, on their device."""
    if result.summed:
        return joined(rows.unflatten(0, (-1, result.micro_batches)).sum(0, dtype=rows.dtype))
    return joined(rows[: result.micro_batches])


def _results_device(inputs: Sequence[Tensor]) -> torch.device | None:
    """Results go to the device of the first input that is not on the host, if there is one."""
    return next((tensor.device for tensor in inputs if not tensor.is_cpu), None)


def _layout(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def collector(rows: Tensor, result: Result) -> Callable[[], Tensor]:
    """Makes a fresh host tensor of a result."""
    if result.summed:
        return lambda: returned(rows, result).cpu()
    kept = returned(rows, result)
    if not (kept.is_cpu and kept.numel()):
        return lambda: kept.to("cpu", copy=True)
    span, layout = span_of(kept), _layout(kept)
    span_at = type(span).from_address

    def collect() -> Tensor:
        fresh = empty_on_cpu(*layout)
        span_at(fresh.data_ptr()).raw = span
        return fresh

    return collect


class _ZeroCopyOutput:
    """A result that its program writes straight into the tensor that the caller gets."""

    def __init__(self, like: Tensor, move: Move) -> None:
        self._layout, self._move = _layout(like), move
        self._given: list[Tensor] = []

    def make_room(self) -> None:
        self._given = [empty_on_cpu(*self._layout)]
        self._move(self._given[0].data_ptr())

    def take(self) -> Tensor:
        return self._given.pop()


class Transfer:
    """Copies that are done on return. `Staging` serves a device that queues its work."""

    def __init__(
        self, executable: Executable, memory: Mapping[str, Tensor], engines: Sequence[Engine]
    ) -> None:
        self._executable, self._memory = executable, memory
        self.feeders = [Feeder(memory[name]) for name in executable.inputs]
        self.collectors = [collector(memory[x.slot], x) for x in executable.results]
        self.room_makers: list[Callable[[], None]] = []
        """What must be called before each run."""
        self._queues = [engine for engine in engines if engine.is_queued]
        self.fault = memory[FAULT]
        """Has the call's fault numbers after `finish`."""
        self._device: torch.device | None = None

    def feed(self, inputs: Sequence[Tensor]) -> None:
        self._device = _results_device(inputs)
        for feed, given in zip(self.feeders, inputs, strict=True):
            feed(given)
        for make_room in self.room_makers:
            make_room()
        for engine in self._queues:
            engine.synchronize()

    def with_uploads(self, tasks: Sequence[Task], runs: list[Run]) -> list[Run]:
        """The tasks' runs, and between them what is left to do of feeding."""
        return runs

    def spare_copies(self, redirect: Callable[[str], Move | None], *, lends_inputs: bool) -> None:
        """Have the programs use the caller's tensors, for large slots that `redirect` can move."""
        executable, memory = self._executable, self._memory
        reads = Counter([*(x.slot for x in executable.results), *executable.inputs])
        reads.update(executable.written_inputs.values())

        def mover(slot: str) -> Move | None:
            is_large = len(memory[slot]) == 1 and memory[slot].nbytes >= _WORTH_MOVING
            return redirect(slot) if is_large and reads[slot] == 1 else None

        self.feeders = [
            Feeder(memory[x], mover(x) if lends_inputs else None) for x in executable.inputs
        ]
        self.collectors, self.room_makers = [], []
        for result in executable.results:
            rows, move = memory[result.slot], None if result.summed else mover(result.slot)
            if move:
                output = _ZeroCopyOutput(rows[0], move)
                self.room_makers.append(output.make_room)
            self.collectors.append(output.take if move else collector(rows, result))

    def finish(self) -> None:
        """Return once the call's work is done."""

    def results(self) -> list[Tensor]:
        results = [*map(operator.call, self.collectors)]
        return [result.to(self._device) for result in results] if self._device else results


class _Inbound:
    """One input's rows on their way to the device."""

    def __init__(self, engine: Engine, rows: Tensor) -> None:
        self._engine, self._rows, self._pinned = engine, rows, engine.pinned(rows)
        self.rows_at_a_time = max(_LEAST_BYTES // max(rows[0].nbytes, 1), 1)
        self.waiting: Tensor | None = None

    def offer(self, batch: Tensor) -> None:
        batch = batch.detach().reshape(self._rows.shape)
        self.waiting = batch if batch.is_cpu else None
        if self.waiting is None:
            self._rows.copy_(batch)

    def send(self, first: int) -> None:
        if self.waiting is not None:
            part = slice(first, first + self.rows_at_a_time)
            source = self.waiting[part]
            if not (source.is_pinned() and source.is_contiguous()):
                source = self._pinned[part].copy_(source)
            self._engine.send(self._rows[part], source)


class Staging(Transfer):
    """A micro-batch is sent while the one before it runs, and the host waits once, at the end."""

    def __init__(
        self, executable: Executable, memory: Mapping[str, Tensor], engines: Sequence[Engine]
    ) -> None:
        (engine,) = engines
        self._engine, self._device_fault = engine, memory[FAULT]
        self._inbound = {name: _Inbound(engine, memory[name]) for name in executable.inputs}
        self._sources = [functools.partial(returned, memory[x.slot], x) for x in executable.results]
        self._outbound = [engine.pinned(source()) for source in self._sources]
        self.fault = engine.pinned(memory[FAULT])
        self._device = None
        self._on_device: list[Tensor] = []

    def feed(self, inputs: Sequence[Tensor]) -> None:
        self._device = _results_device(inputs)
        for inbound, batch in zip(self._inbound.values(), inputs, strict=True):
            inbound.offer(batch)

    def with_uploads(self, tasks: Sequence[Task], runs: list[Run]) -> list[Run]:
        sent: set[SlotRef] = set()
        steps: list[Run] = []
        for task, run in zip(tasks, runs, strict=True):
            for name, inbound in self._inbound.items():
                row = task.slot_refs.get(name, SlotRef(name)).row
                start = SlotRef(name, row - row % inbound.rows_at_a_time)
                if start not in sent:
                    sent.add(start)
                    steps.append(functools.partial(inbound.send, start.row))
            steps.append(run)
        return steps

    def finish(self) -> None:
        if self._device:
            # These copies precede the wait, so the caller may use them on any stream.
            self._on_device = [source().to(self._device, copy=True) for source in self._sources]
        else:
            for pinned, source in zip(self._outbound, self._sources, strict=True):
                pinned.copy_(source(), non_blocking=True)
        self.fault.copy_(self._device_fault, non_blocking=True)
        self._engine.wait()
        for inbound in self._inbound.values():
            inbound.waiting = None

    def results(self) -> list[Tensor]:
        results, self._on_device = self._on_device, []
        return results if self._device else [torch.clone(pinned) for pinned in self._outbound]
