"""A call's inputs and results on a device that queues its work: they travel by pinned memory."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from poptorch_like.compiler.executable import FAULT, Executable, Place, Task
from poptorch_like.runtime.engine import Engine, Run
from poptorch_like.runtime.transfer import Transfer, returned

_LEAST_BYTES = 1 << 20
"""Smaller micro-batches travel several at a time."""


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

    def feed(self, inputs: Sequence[Tensor]) -> None:
        for inbound, batch in zip(self._inbound.values(), inputs, strict=True):
            inbound.offer(batch)

    def with_uploads(self, tasks: Sequence[Task], runs: list[Run]) -> list[Run]:
        sent: set[Place] = set()
        steps: list[Run] = []
        for task, run in zip(tasks, runs, strict=True):
            for name, inbound in self._inbound.items():
                row = task.places.get(name, Place(name)).row
                start = Place(name, row - row % inbound.rows_at_a_time)
                if start not in sent:
                    sent.add(start)
                    steps.append(functools.partial(inbound.send, start.row))
            steps.append(run)
        return steps

    def finish(self) -> None:
        for pinned, source in zip(self._outbound, self._sources, strict=True):
            pinned.copy_(source(), non_blocking=True)
        self.fault.copy_(self._device_fault, non_blocking=True)
        self._engine.wait()
        for inbound in self._inbound.values():
            inbound.waiting = None

    def results(self) -> list[Tensor]:
        return [torch.clone(pinned) for pinned in self._outbound]
