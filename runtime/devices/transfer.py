"""Moves a call's inputs into their slots, and its results out of theirs.

On the CPU it copies bytes itself. torch's copy is slow to start, and a large one leaves its threads
spinning for milliseconds on the cores that the programs need. On a device that queues its work,
inputs and results travel by pinned memory.
"""

import ctypes
import functools
import operator
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch_like._torch import empty_on_cpu
from poptorch_like.compiler.executable import FAULT, Executable, Result, SlotRef, Task
from poptorch_like.runtime.devices.engine import Engine, Move, Run

Bytes = Any
"""A ctypes array of bytes. Assigning to its `raw` copies."""
Layout = tuple[tuple[int, ...], tuple[int, ...]]
"""A shape and its strides."""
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

    def __init__(self, rows: Tensor) -> None:
        self._staged = joined(rows)
        self.from_address = _copier(span_of(rows)) if rows.is_cpu else None
        """Takes a batch's `contiguous_address`."""

    def __call__(self, batch: Tensor) -> None:
        if self.from_address and (address := contiguous_address(batch)):
            return self.from_address(address)
        self._staged.copy_(batch.detach())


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


def _layout(tensor: Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride()


def collector(rows: Tensor, result: Result) -> Callable[[], Tensor]:
    """Makes a fresh host tensor of a result."""
    if result.summed:
        return lambda: returned(rows, result).cpu()
    kept = returned(rows, result)
    if not (kept.is_cpu and kept.numel()):
        return lambda: kept.to("cpu", copy=True)
    span, layout = span_of(kept), (*_layout(kept), kept.dtype)
    span_at = type(span).from_address

    def collect() -> Tensor:
        fresh = empty_on_cpu(*layout)
        span_at(fresh.data_ptr()).raw = span
        return fresh

    return collect


class _LentInput:
    """An input that its program reads where it lies, unless it has to be made plain first."""

    def __init__(self, dtype: torch.dtype, move: Move) -> None:
        self._dtype, self.from_address = dtype, move
        self._copy: Tensor | None = None

    def __call__(self, batch: Tensor) -> None:
        self._copy = None
        if not (address := contiguous_address(batch)):
            self._copy = torch.empty(batch.shape, dtype=self._dtype, device="cpu")
            address = self._copy.copy_(batch.detach()).data_ptr()
        self.from_address(address)


class _ZeroCopyOutput:
    """A result that its program writes straight into the tensor that the caller gets."""

    def __init__(self, layout: Callable[[], Layout], dtype: torch.dtype, move: Move) -> None:
        self._layout, self._dtype, self._move = layout, dtype, move
        self._given: list[Tensor] = []

    def make_room(self) -> None:
        self._given = [empty_on_cpu(*self._layout(), self._dtype)]
        self._move(self._given[0].data_ptr())

    def take(self) -> Tensor:
        return self._given.pop()


class Transfer:
    """Copies that are done on return. `Staging` serves a device that queues its work."""

    def __init__(
        self, executable: Executable, memory: Mapping[str, Tensor], engines: Sequence[Engine]
    ) -> None:
        self._executable, self._memory = executable, memory
        self.feeders: list[Feeder | _LentInput] = [Feeder(memory[x]) for x in executable.inputs]
        self.collectors = [collector(memory[x.slot], x) for x in executable.results]
        self.room_makers: list[Callable[[], None]] = []
        """What must be called before each run."""
        self.spared: set[str] = set()
        """The slots whose own memory is not used."""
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

    def spare_copies(
        self,
        redirect: Callable[[str], Move | None],
        layouts: Mapping[str, Layout],
        *,
        lends_inputs: bool,
    ) -> None:
        """Have the programs use the caller's tensors, for the slots that `redirect` can move.

        That pays for large slots, and for those that vary, whose present `layouts` are given.
        """
        executable, memory = self._executable, self._memory
        reads = Counter([*(x.slot for x in executable.results), *executable.inputs])
        reads.update(executable.written_inputs.values())

        def mover(slot: str) -> Move | None:
            pays = memory[slot].nbytes >= (1 if slot in layouts else _WORTH_MOVING)
            move = redirect(slot) if pays and len(memory[slot]) == reads[slot] == 1 else None
            self.spared.update([slot] if move else [])
            return move

        for i, slot in enumerate(executable.inputs if lends_inputs else ()):
            if move := mover(slot):
                self.feeders[i] = _LentInput(memory[slot].dtype, move)
        for i, (slot, result) in enumerate((x.slot, x) for x in executable.results):
            if not result.summed and (move := mover(slot)):
                table = layouts if slot in layouts else {slot: _layout(memory[slot][0])}
                layout = functools.partial(table.__getitem__, slot)
                output = _ZeroCopyOutput(layout, memory[slot].dtype, move)
                self.room_makers.append(output.make_room)
                self.collectors[i] = output.take

    def resize(self, slots: Container[str]) -> None:
        """Follow the memory of these slots, which has been resized."""
        memory = self._memory
        for i, slot in enumerate(self._executable.inputs):
            if slot in slots:
                self.feeders[i] = Feeder(memory[slot])
        for i, result in enumerate(self._executable.results):
            if result.slot in slots:
                self.collectors[i] = collector(memory[result.slot], result)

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
        self._executable, self._memory = executable, memory
        self._engine, self._device_fault = engine, memory[FAULT]
        self.fault, self.spared = engine.pinned(memory[FAULT]), set()
        self._device = None
        self._on_device: list[Tensor] = []
        self.resize(memory)

    def resize(self, slots: Container[str]) -> None:
        executable, memory, engine = self._executable, self._memory, self._engine
        self._inbound = {name: _Inbound(engine, memory[name]) for name in executable.inputs}
        self._sources = [functools.partial(returned, memory[x.slot], x) for x in executable.results]
        self._outbound = [engine.pinned(source()) for source in self._sources]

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
