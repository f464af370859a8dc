"""Binds an executable's slots once, then runs its schedule on each call."""

import functools
from collections.abc import Callable, Mapping, Sequence

import onnxruntime as ort
import torch
from torch import Tensor

from poptorch_like.compiler.executable import (
    FAULT,
    NEXT,
    POSITION,
    Executable,
    Place,
    Role,
    Task,
    Tuned,
)
from poptorch_like.options.errors import Error, IndexOutOfRangeError, RecoverableError
from poptorch_like.runtime import store, transfer
from poptorch_like.runtime.devices import Device

_OWN = (Role.INPUT, Role.OUTPUT, Role.SCRATCH, Role.HYPER)


class Runner:
    """Owns the sessions, and the memory of every slot that is not state."""

    def __init__(
        self, executable: Executable, programs: Mapping[str, Tuned], devices: Sequence[Device]
    ) -> None:
        device = devices[0]
        self._executable, self._programs, self._device = executable, programs, device
        self._sessions = {name: device.session(p) for name, p in programs.items() if p.outputs}
        with torch.inference_mode(False):
            self._memory = {
                name: torch.zeros(
                    (slot.rows, *slot.type.shape), dtype=slot.type.dtype, device=device.memory
                )
                for name, slot in executable.slots.items()
                if slot.role in _OWN
            }
        self._memory[POSITION].copy_(torch.arange(len(self._memory[POSITION])))
        self._inputs = [transfer.feeder(self._memory[name]) for name in executable.inputs]
        self._results = [transfer.collector(self._memory[r.slot], r) for r in executable.results]
        self._fault = self._memory[FAULT]
        self._numbers: Mapping[str, float] = {}
        self._runs: list[Callable[[], None]] = []
        self._residents: dict[str, store.Resident] = {}
        self._shadowed: list[store.Resident] = []
        self._written_shadows: list[store.Resident] = []
        self._written_hosts: list[Tensor] = []

    def bind(self, state: Mapping[str, Tensor]) -> None:
        """Point the programs at the host tensors of the weights, moments and private state."""
        self._residents = {
            k: store.resident(host, self._device.memory) for k, host in state.items()
        }
        ports = {port for program in self._programs.values() for port in program.outputs}
        written = [item for name, item in self._residents.items() if NEXT + name in ports]
        self._shadowed = [item for item in self._residents.values() if item.shadowed]
        self._written_shadows = [item for item in written if item.shadowed]
        self._written_hosts = [item.host for item in written if not item.shadowed]
        values: dict[tuple[Place, tuple[int, ...]], ort.OrtValue] = {}
        runs: dict[object, Callable[[], None]] = {}
        keys = [(task.program, *task.places.items()) for task in self._executable.schedule]
        for key, task in zip(keys, self._executable.schedule, strict=True):
            if key not in runs and self._programs[task.program].outputs:
                runs[key] = self._bound(task, values)
        self._runs = [runs[key] for key in keys if key in runs]
        self._values = values  # Bindings do not keep their memory alive.
        self.upload()

    def upload(self) -> None:
        """Copy the host's state to the device, whether or not it is known to have changed."""
        for item in self._shadowed:
            item.upload()

    def set_numbers(self, numbers: Mapping[str, float]) -> None:
        """Set the hyperparameter slots, by name. `numbers` must not change afterwards."""
        if numbers is self._numbers:
            return
        # Forgotten first, so that an interrupt cannot leave a slot other than it is believed.
        before, self._numbers = self._numbers, {}
        for name, number in numbers.items():
            if before.get(name) != number and name in self._memory:
                self._memory[name].fill_(number)
        self._numbers = numbers

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """One call. Whatever stops it, the state stands at its last whole update."""
        for item in self._shadowed:
            item.upload_if_changed()
        for feed, given in zip(self._inputs, inputs, strict=True):
            feed(given.detach() if given.requires_grad else given)
        self._device.synchronize()
        try:
            for run in self._runs:
                run()
        except RuntimeError as error:
            raise _translated(error) from error
        finally:
            store.note_writes(self._written_hosts)
            for item in self._written_shadows:
                item.download()
            fault = self._take_fault() if self._executable.checks else None
        if fault:
            raise fault
        for index, slot in self._executable.written_inputs.items():
            inputs[index].detach().copy_(transfer.joined(self._memory[slot]))
        return [collect() for collect in self._results]

    def _take_fault(self) -> Error | None:
        number = int(self._fault.item())
        if not number:
            return None
        self._fault.zero_()
        check = self._executable.checks[number - 1]
        kind = IndexOutOfRangeError if check.is_index else Error
        return kind(
            check.message, check.source, f"{check.fix} The model stands at its last whole update."
        )

    def _bound(
        self, task: Task, values: dict[tuple[Place, tuple[int, ...]], ort.OrtValue]
    ) -> Callable[[], None]:
        program, session = self._programs[task.program], self._sessions[task.program]
        binding = session.io_binding()
        sides = (
            (program.inputs, binding.bind_ortvalue_input),
            (program.outputs, binding.bind_ortvalue_output),
        )
        for ports, bind in sides:
            for port, kind in ports.items():
                name = port.removeprefix(NEXT)
                place = task.places.get(name) or Place(name)
                if (place, kind.shape) not in values:
                    state = self._residents.get(place.slot)
                    tensor = state.tensor if state else self._memory[place.slot][place.row]
                    values[place, kind.shape] = ort.OrtValue.from_dlpack(tensor.view(kind.shape))
                bind(port, values[place, kind.shape])
        return functools.partial(session.run_with_iobinding, binding)


def _translated(error: RuntimeError) -> Error:
    if "allocate" in str(error).lower() or "out of memory" in str(error).lower():
        return RecoverableError(
            f"The device ran out of memory: {error}",
            fix="Try a smaller micro-batch, with gradientAccumulation to keep the batch size.",
        )
    return Error(f"ONNX Runtime failed while running the model: {error}")
