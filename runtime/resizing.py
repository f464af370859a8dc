"""Fits a runner's memory and sessions to the sizes of a call, if its programs have symbolic ones.

Tensors are resized in place, so that whatever is bound to them stays bound. Their memory only
grows: all sizes share that of the largest so far.
"""

import math
from collections.abc import Mapping, Sequence, Set

import torch
from torch import Tensor

from poptorch_like.compiler.executable import Executable, OptimizedProgram, SlotRef
from poptorch_like.ops.ir.size import varies
from poptorch_like.runtime.binding import Sessions
from poptorch_like.runtime.devices.device import Device
from poptorch_like.runtime.devices.transfer import Layout


class Resizer:
    def __init__(
        self,
        executable: Executable,
        programs: Mapping[str, OptimizedProgram],
        sessions: Sessions,
        devices: Sequence[Device],
        memory: Mapping[str, Tensor],
    ) -> None:
        assert executable.variables is not None
        slots = {name: slot for name, slot in executable.slots.items() if varies(slot.type.shape)}
        self._memory = {name: memory[name] for name in slots}
        self._rows: dict[SlotRef, Tensor] = {}
        self.layouts: dict[str, Layout] = {}
        """The present shape and strides of a row of each slot that varies."""
        sessions = {key: loaded for key, loaded in sessions.items() if programs[key[0]].varies}
        started = [(loaded, programs[name]) for (name, _), loaded in sessions.items()]
        self._ports = [(loaded, [*_varying_ports(program)]) for loaded, program in started]
        needs = {key: programs[key[0]].activation_bytes for key in sessions}
        needs = {key: nbytes for key, nbytes in needs.items() if varies(nbytes)}
        self._pools = [(devices[key[1]].engine.pool, sessions[key]) for key in needs]
        sizes: list[object] = []
        for _, program in started:
            for each in program.size_inputs.values():
                sizes += each if isinstance(each, tuple) else [each]
        table = torch.zeros(len(sizes), dtype=torch.int64, device="cpu")
        self._table = table.numpy()
        for loaded, program in started:
            counts = [len(x) if type(x) is tuple else 1 for x in program.size_inputs.values()]
            *parts, table = table.split([*counts, len(table) - sum(counts)])
            loaded.sizes = dict(zip(program.size_inputs, parts, strict=True))
        layouts = [_layout(slot.type.shape) for slot in slots.values()]
        port_shapes = [[*_varying_ports(program).values()] for _, program in started]
        variables = executable.variables
        values = tuple(map(variables.variable, range(len(variables.hints))))
        wanted = layouts, port_shapes, sizes, [*needs.values()], values
        self._evaluate = variables.evaluator(wanted)

    def row(self, slot_ref: SlotRef) -> Tensor | None:
        """A row of a slot that varies, as a tensor that follows its size. None for other slots."""
        if slot_ref.slot in self._memory and slot_ref not in self._rows:
            with torch.inference_mode(False):
                self._rows[slot_ref] = self._memory[slot_ref.slot][slot_ref.row].detach()
        return self._rows.get(slot_ref)

    def resize(
        self,
        symbols: Sequence[int],
        mirrors: Mapping[tuple[SlotRef, int], Tensor],
        spared: Set[str],
    ) -> Set[str]:
        """Resize all the slots that vary, except the `spared`, and return their names.

        `mirrors` has the copies of rows on other devices.
        """
        layouts, port_shapes, self._table[:], needs, values = self._evaluate(*symbols)
        self.layouts.update(zip(self._memory, layouts, strict=True))
        for (pool, loaded), nbytes in zip(self._pools, needs, strict=True):
            pool.reserve(loaded, nbytes)
        resized = self._memory.keys() - spared
        for slot in resized:
            tensor = self._memory[slot]
            tensor.resize_(tensor.shape[0], *self.layouts[slot][0])
        for (slot, row), tensor in self._rows.items():
            if slot in resized:
                tensor.data = self._memory[slot][row]
        for (slot_ref, _), mirror in mirrors.items():
            if slot_ref in self._rows:
                mirror.resize_as_(self._rows[slot_ref])
        for (loaded, ports), shapes in zip(self._ports, port_shapes, strict=True):
            loaded.resize(dict(zip(ports, shapes, strict=True)), values)
        return resized


def _layout(shape: tuple[int, ...]) -> Layout:
    return shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def _varying_ports(program: OptimizedProgram) -> dict[str, tuple[int, ...]]:
    ports = {**program.inputs, **program.outputs}
    return {port: shape for port, (_, shape) in ports.items() if varies(shape)}
