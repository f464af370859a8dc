"""Turns a schedule's tasks into callables that are bound to memory."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptorch_like.compiler.executable import (
    HOST,
    NEXT,
    OPTIMIZER_STEP,
    Executable,
    OptimizedProgram,
    SlotRef,
    Task,
)
from poptorch_like.runtime.devices.device import Device
from poptorch_like.runtime.devices.engine import Loaded, Move, Run
from poptorch_like.runtime.state import store

HostCall = Callable[[Mapping[str, Tensor]], None]
"""Does a host step: gets the tensors of its slots by name, and writes its outputs in place."""
Sessions = Mapping[tuple[str, int], Loaded]
"""By program and device."""


class _Port(NamedTuple):
    name: str
    slot_ref: SlotRef
    is_output: bool


class Binder:
    """Binds tasks in the order of the schedule."""

    def __init__(
        self,
        executable: Executable,
        programs: Mapping[str, OptimizedProgram],
        sessions: Sessions,
        devices: Sequence[Device],
        tensor_at: Callable[[SlotRef], Tensor],
    ) -> None:
        self._slots, self._host_steps = executable.slots, executable.host_steps
        self._programs, self._sessions, self._devices = programs, sessions, devices
        self._tensor_at = tensor_at
        self._forced = store.device_copies_forced()
        self._runs: dict[tuple[Any, ...], tuple[Run, list[_Port]]] = {}
        self._users: dict[str, list[tuple[Task, Run, _Port]]] = defaultdict(list)
        """For each slot, the ports that are bound to it."""
        self.mirrors: dict[tuple[SlotRef, int], Tensor] = {}
        """Copies, on other devices, of the slots that tasks use from there."""
        self._fresh: dict[SlotRef, set[int]] = defaultdict(set)
        """The devices whose mirror is up to date at this point of a call."""
        self.written: set[str] = set()

    def host_step(self, task: Task, call: HostCall) -> Run:
        step = self._host_steps[task.program]
        slot_refs = {
            slot: task.slot_refs.get(slot) or SlotRef(slot) for side in step for slot in side
        }
        tensors = {slot: self._tensor_at(slot_ref) for slot, slot_ref in slot_refs.items()}
        for slot in step.outputs:
            self._note_write(slot_refs[slot])
        if task.program == OPTIMIZER_STEP:
            self._fresh.clear()  # It may write any weight.

        def run() -> None:
            call(tensors)
            for device in self._devices:
                device.engine.synchronize()

        return run

    def program(self, task: Task) -> Run:
        key = (task.program, task.device, *task.slot_refs.items())
        if key not in self._runs:
            ports = self._ports(task)
            self._runs[key] = self._bound(task, ports), ports
            for port in ports:
                self._users[port.slot_ref.slot].append((task, self._runs[key][0], port))
        run, ports = self._runs[key]
        fetches, returns = [], []
        for port in ports:
            mirror = self.mirrors.get((port.slot_ref, task.device)) if self.mirrors else None
            if port.is_output:
                self._note_write(port.slot_ref)
            if mirror is not None:
                home = self._tensor_at(port.slot_ref)
                if port.is_output:
                    returns.append((home, mirror))
                elif task.device not in self._fresh[port.slot_ref]:
                    fetches.append((mirror, home))
                self._fresh[port.slot_ref].add(task.device)
        if not fetches and not returns:
            return run
        return functools.partial(_between_copies, self._devices[task.device], fetches, run, returns)

    def redirect(self, slot: str) -> Move | None:
        """A function that moves a slot, if it has only one port, of a plain run on the CPU."""
        users = self._users[slot]
        if len(users) != 1 or self.mirrors or self._host_steps or self._slots[slot].device:
            return None
        task, run, port = users[0]
        return self._sessions[task.program, task.device].redirect(run, port.name, port.is_output)

    def _note_write(self, slot_ref: SlotRef) -> None:
        self.written.add(slot_ref.slot)
        self._fresh.pop(slot_ref, None)

    def _ports(self, task: Task) -> list[_Port]:
        program = self._programs[task.program]
        return [
            _Port(name, task.slot_refs.get(slot) or SlotRef(slot), side is program.outputs)
            for side in (program.inputs, program.outputs)
            for name in side
            for slot in [name.removeprefix(NEXT)]
        ]

    def _bound(self, task: Task, ports: Sequence[_Port]) -> Run:
        session, device = self._sessions[task.program, task.device], self._devices[task.device]
        on_device, on_host = {}, []
        for port in ports:
            home = self._slots[port.slot_ref.slot].device
            is_away = home != task.device and not self._reaches(device, port.slot_ref)
            if is_away and home == HOST:
                on_host.append((port, self._tensor_at(port.slot_ref)))
            elif is_away:
                on_device[port.name] = self._mirror(port.slot_ref, task.device)
            else:
                on_device[port.name] = self._tensor_at(port.slot_ref)
        if on_host:
            return functools.partial(_with_host_tensors, session, device, on_device, on_host)
        return session.bind(
            on_device, {x.name for x in ports if self._slots[x.slot_ref.slot].rows > 1}
        )

    def _reaches(self, device: Device, slot_ref: SlotRef) -> bool:
        """CPU devices share their memory, unless a test asks them to act as GPUs do."""
        tensor = self._tensor_at(slot_ref)
        return tensor.device == device.memory and tensor.is_contiguous() and not self._forced

    def _mirror(self, slot_ref: SlotRef, device: int) -> Tensor:
        if (slot_ref, device) not in self.mirrors:
            self.mirrors[slot_ref, device] = _empty_like(
                self._tensor_at(slot_ref), self._devices[device]
            )
        return self.mirrors[slot_ref, device]


def _empty_like(tensor: Tensor, device: Device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device.memory)


def _between_copies(
    device: Device,
    fetches: Sequence[tuple[Tensor, Tensor]],
    run: Run,
    returns: Sequence[tuple[Tensor, Tensor]],
) -> None:
    for target, source in fetches:
        target.copy_(source)
    device.engine.synchronize()
    run()
    for target, source in returns:
        target.copy_(source)
    device.engine.synchronize()


def _with_host_tensors(
    session: Loaded,
    device: Device,
    on_device: Mapping[str, Tensor],
    on_host: Sequence[tuple[_Port, Tensor]],
) -> None:
    """Run with copies of the host's tensors, which are on the device for this run alone."""
    copies = {port.slot_ref: _empty_like(host, device) for port, host in on_host}
    _between_copies(
        device,
        [(copies[port.slot_ref], host) for port, host in on_host if not port.is_output],
        session.bind({**on_device, **{port.name: copies[port.slot_ref] for port, _ in on_host}}),
        [(host, copies[port.slot_ref]) for port, host in on_host if port.is_output],
    )
