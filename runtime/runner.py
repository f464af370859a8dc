"""Binds an executable's slots once, then runs its schedule on each call."""

import dataclasses
import functools
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptorch_like.compiler.executable import (
    ALL_GATHER,
    ALL_REDUCE,
    FAULT,
    GRADIENT_HOOKS,
    HOST,
    OPTIMIZER_STEP,
    POSITION,
    PREPACK,
    PROCESS,
    SUM_SHARDS,
    Executable,
    OptimizedProgram,
    Role,
    Slot,
    SlotKind,
    SlotRef,
    Task,
    TaskKind,
)
from poptorch_like.ops.ir.size import hint
from poptorch_like.options.errors import Error
from poptorch_like.runtime import failures
from poptorch_like.runtime.binding import Binder, HostCall, Sessions
from poptorch_like.runtime.collectives import Peers
from poptorch_like.runtime.devices import transfer
from poptorch_like.runtime.devices.device import Device
from poptorch_like.runtime.devices.engine import Loaded, Move, Run, all_working, unwrapped
from poptorch_like.runtime.devices.transfer import Staging
from poptorch_like.runtime.interrupts import DeferredInterrupt
from poptorch_like.runtime.resizing import Resizer
from poptorch_like.runtime.state import lazy_sync
from poptorch_like.runtime.state.prepack import PrepackCache, Prepacker
from poptorch_like.runtime.state.store import BoundState
from poptorch_like.runtime.state.zeros import Zeros
from poptorch_like.runtime.workers import Span, Workers, queues_of, run_between_steps

_OWN = (Role.INPUT, Role.OUTPUT, Role.SCRATCH, Role.HYPER)
_PREPACKING = Task(PREPACK, 0, {})


class FastPathSteps(NamedTuple):
    """The parts of a call, which the fast path runs without going through `Runner.run`."""

    feeders: list[Move]
    """Each takes the address of an input."""
    runs: list[Run]
    take_fault: Callable[[], Error | None] | None
    collectors: list[Callable[[], Tensor]]


class Runner:
    """Owns the sessions, and the memory of every slot that is not state."""

    @failures.translating("starting the model")
    def __init__(
        self,
        executable: Executable,
        programs: Mapping[str, OptimizedProgram],
        devices: Sequence[Device],
        host_calls: Mapping[str, HostCall],
        prepack_cache: PrepackCache,
        shared: MutableMapping[Hashable, Any],
        zeros: Zeros,
    ) -> None:
        """`host_calls` has a callable for each host step other than the collectives.

        Runners that never run at the same time keep in `shared` what they have in common: gradient
        buffers, and the sessions of an update.
        """
        packed_types = programs[PREPACK].outputs if PREPACK in programs else {}
        prepacked = {name: Slot(Role.PREPACKED, each) for name, each in packed_types.items()}
        executable = dataclasses.replace(executable, slots={**executable.slots, **prepacked})
        self._executable, self._programs, self._devices = executable, programs, devices
        tasks = executable.schedule
        used = [devices[i] for i in sorted({task.device for task in tasks})] or devices[:1]
        if any(device.provider != devices[0].provider for device in used):
            raise Error("One model cannot run on CPUs and GPUs at once.", fix="List one kind.")
        is_spread = any(task.device or task.commit for task in tasks)
        self._queues = queues_of(tasks) if is_spread else []
        engines = [device.engine for device in used]
        self._queued = [engine for engine in engines if engine.is_queued]
        # One thread queues all the work, on memory that stays put.
        in_line = not is_spread and all(x.device != HOST for x in executable.slots.values())
        self._is_plain = in_line and not engines[0].is_queued
        self._sessions = _started(tasks, programs, devices, in_line, shared)
        self._host_calls = dict(host_calls)
        self._peers = None
        if executable.processes:
            self._peers = Peers(executable.processes, devices[0], len(executable.checks))
            self._host_calls |= {
                ALL_REDUCE: self._peers.all_reduce,
                SUM_SHARDS: self._peers.sum_shards,
                ALL_GATHER: self._peers.all_gather,
            }
        self._interrupt = DeferredInterrupt() if OPTIMIZER_STEP in executable.host_steps else None
        self.fed_at = self.ran_at = 0.0
        """When the latest call had taken its inputs, and had run, by `time.perf_counter`."""
        self.timeline: Sequence[Span] = ()
        """Of the latest call, if it had several stages or devices."""
        with torch.inference_mode(False):
            self._memory = {
                name: self._allocated(name, shared, zeros)
                for name, slot in executable.slots.items()
                if slot.role in _OWN
            }
            transfer_type = Staging if in_line and self._queued else transfer.Transfer
            self._new_transfer = functools.partial(transfer_type, executable, self._memory, engines)
            self._transfer = self._new_transfer()
        self._memory |= {name: prepack_cache.memory(name, slot) for name, slot in prepacked.items()}
        self._prepack_cache = prepack_cache
        self._resizer: Resizer | None = None
        self._symbols: Sequence[int] = ()
        """The values for which the memory is sized."""
        self._binder: Binder | None = None
        self._runs: list[Run] = []
        self._bound: tuple[list[Task], list[Run]] = [], []
        if variables := executable.variables:
            self._resizer = Resizer(executable, programs, self._sessions, devices, self._memory)
            self.resize(variables.symbol_hints)
        self._prepacker: Prepacker | None = None
        self._memory[POSITION].copy_(torch.arange(len(self._memory[POSITION]), device="cpu"))
        self._hyperparameters: Mapping[str, float] = {}
        self._dry_runs: list[Run] | None = None
        """The update's runs until their dry run is done, and then empty."""
        self._unjoined: Mapping[str, Tensor] = {}
        self._state = BoundState({}, {})
        self._stale_hosts: list[Tensor] = []
        # Without this, the device copies would stay on the device until their tensors are read.
        weakref.finalize(self, lazy_sync.fetch, self._stale_hosts).atexit = False

    def bind(self, hosts: Mapping[str, Tensor]) -> None:
        """Point the programs at the host tensors of the weights, moments and private state."""
        executable, slots = self._executable, self._executable.slots
        homes = {name: self._home(name) for name in hosts if slots[name].device != HOST}
        state = BoundState(hosts, homes)
        if self._transfer.spared:
            self._stop_sparing()
        # `tensor_at` must not refer to the runner, or only the garbage collector could free that.
        tensors, memory, resizer = state.tensors, self._memory, self._resizer

        def tensor_at(slot_ref: SlotRef) -> Tensor:
            if slot_ref.slot in tensors:
                return tensors[slot_ref.slot]
            row = resizer.row(slot_ref) if resizer else None
            return memory[slot_ref.slot][slot_ref.row] if row is None else row

        def new_binder() -> Binder:
            return Binder(executable, self._programs, self._sessions, self._devices, tensor_at)

        if PREPACK in self._programs:
            sources = {name: state.device_buffers[name] for name in self._programs[PREPACK].inputs}
            self._prepacker = Prepacker(
                new_binder().program(_PREPACKING), sources, self._prepack_cache
            )
        binder = new_binder()
        work = executable.host_steps
        tasks = [x for x in executable.schedule if x.program in work or x[:2] in self._sessions]
        calls = dict(self._host_calls)
        if self._interrupt:
            step = calls[OPTIMIZER_STEP]
            calls[OPTIMIZER_STEP] = functools.partial(_on_host_state, state, step, self._interrupt)
            if not self._queues:  # Other threads' programs may be using the state.
                hooks = calls[GRADIENT_HOOKS]
                calls[GRADIENT_HOOKS] = functools.partial(_on_host_state, state, hooks, None)
        runs = [
            binder.host_step(task, calls[task.program])
            if task.program in work
            else binder.program(task)
            for task in tasks
        ]
        # Only forward writes to a weight without a gradient, and its trace knows what overlaps.
        gradients = (SlotKind.GRADIENT, SlotKind.SPARSE_GRADIENT)
        trained = {slot.weight for slot in slots.values() if slot.kind in gradients}
        untrained = {
            k for k, x in slots.items() if x.role is Role.WEIGHT and x.weight not in trained
        }
        self._stale_hosts[:] = state.expect_writes(binder.written, untrained)
        # A dry run's fault flag would not reach the copies on other devices.
        if self._dry_runs != [] and not binder.mirrors:
            self._dry_runs = _update_runs(zip(tasks, runs, strict=True))
        self._binder, self._bound, self._state = binder, (tasks, runs), state
        self._runs = self._transfer.with_uploads(tasks, runs)
        if self._is_plain:
            layouts = resizer.layouts if resizer else {}
            # An input may lie in the memory of a weight, so it is lent only if none is written.
            lends_inputs = state.only_reads_host_memory
            self._transfer.spare_copies(binder.redirect, layouts, lends_inputs=lends_inputs)
        self._unjoined = hosts if self._peers else {}
        self.upload()

    def resize(self, symbols: Sequence[int]) -> None:
        """Make ready for calls in which the executable's symbols have these values."""
        if self._resizer and symbols != self._symbols:
            self._symbols = ()  # In case of an interrupt.
            with failures.translating("making room for the batch"), torch.inference_mode(False):
                mirrors = self._binder.mirrors if self._binder else {}
                self._transfer.resize(self._resizer.resize(symbols, mirrors, self._transfer.spared))
            self._runs = self._transfer.with_uploads(*self._bound)
            self._symbols = symbols

    def _stop_sparing(self) -> None:
        """Afterwards every slot has its own memory again, at its present size."""
        with torch.inference_mode(False):
            self._transfer = self._new_transfer()
        symbols, self._symbols = self._symbols, ()
        self.resize(symbols)

    def upload(self) -> None:
        """Copy the host's state to the device, whether or not it is known to have changed."""
        self._state.upload()
        if self._prepacker:
            self._prepacker.forget()

    def notes(self) -> list[str]:
        """For a summary: how the device runs each program, if there is more than one way."""
        notes = {name: loaded.note for (name, _), loaded in self._sessions.items() if loaded.note}
        return [f"CUDA: {name} is {note}" for name, note in notes.items()]

    def end_profiles(self) -> list[str]:
        """Write each session's profile, and return the paths."""
        return [loaded.session.end_profiling() for loaded in self._sessions.values()]

    def set_hyperparameters(self, values: Mapping[str, float]) -> None:
        """Set the hyperparameter slots, by name. `values` must not change afterwards."""
        if values is self._hyperparameters:
            return
        # Forgotten first, so that an interrupt cannot leave a slot other than it is believed.
        before, self._hyperparameters = self._hyperparameters, {}
        for name, value in values.items():
            if before.get(name) != value and name in self._memory:
                self._memory[name].fill_(value)
        self._hyperparameters = values

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """One call. Whatever stops it, the state stands at its last whole update."""
        if self._unjoined and self._peers:
            self._memory[PROCESS].fill_(self._peers.join(self._unjoined))
            self._unjoined = {}
        self._state.before_call()
        if not self._queued:
            return self._call(inputs)
        with all_working(self._queued):
            return self._call(inputs)

    def fast_path_steps(self) -> FastPathSteps | None:
        """None unless a call runs on this thread alone, and changes nothing but its results."""
        executable = self._executable
        has_effects = executable.host_steps or executable.written_inputs
        if has_effects or not (self._is_plain and self._state.only_reads_host_memory):
            return None
        runs = [*self._transfer.room_makers, *map(unwrapped, self._runs)]
        return FastPathSteps(
            [feeder.from_address for feeder in self._transfer.feeders if feeder.from_address],
            [self._prepacker.refresh, *runs] if self._prepacker else runs,
            self._take_fault if executable.checks else None,
            self._transfer.collectors,
        )

    def results(self) -> list[Tensor]:
        """Of the latest call that ran to its end, even if a check failed."""
        return self._transfer.results()

    def _call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._transfer.feed(inputs)
        self.fed_at = time.perf_counter()
        try:
            if self._prepacker:
                self._prepacker.refresh()
            if self._dry_runs:
                _dry_run(self._dry_runs, self._memory[FAULT])
            if self._interrupt:
                with self._interrupt:
                    self._run_with_optimizer_steps()
            elif self._queues:
                self.timeline = Workers(self._executable.schedule, self._runs).run(self._queues)
            else:
                for run in self._runs:
                    run()
        except (RuntimeError, MemoryError) as error:
            if failures.is_from_user(error):
                raise
            raise failures.translated(error) from error
        finally:
            try:
                self._transfer.finish()
            finally:
                self._state.after_call()
            fault = self._take_fault() if self._executable.checks else None
        self.ran_at = time.perf_counter()
        if fault:
            raise fault
        for index, slot in self._executable.written_inputs.items():
            inputs[index].detach().copy_(transfer.joined(self._memory[slot]))
        return self._transfer.results()

    def _run_with_optimizer_steps(self) -> None:
        if self._queues:
            self.timeline = run_between_steps(self._executable.schedule, self._runs)
        else:
            for run in self._runs:
                run()

    def _take_fault(self) -> Error | None:
        number = next(filter(None, self._transfer.fault.tolist()), 0)
        if not number:
            return None
        self._memory[FAULT].zero_()
        checks, variables = self._executable.checks, self._executable.variables
        if not 0 < number <= len(checks):
            problem = "A program reports a failed check that its executable does not list."
            return Error(problem, fix="If it was loaded from a file, save that file again.")
        values = variables.values(self._symbols) if variables else ()
        outcome = "The model stands at its last whole update."
        return failures.of_check(checks[number - 1], values, outcome)

    def _allocated(self, name: str, shared: MutableMapping[Hashable, Any], zeros: Zeros) -> Tensor:
        slot, home = self._executable.slots[name], self._home(name)
        shape, key = (slot.rows, *map(hint, slot.type.shape)), (name, slot, home)
        if (found := shared.get(key)) is None:
            found = zeros.take(slot.type.dtype, shape, home)
            if slot.kind is SlotKind.GRADIENT:
                shared[key] = found
        return found

    def _home(self, slot: str) -> torch.device:
        device = self._executable.slots[slot].device
        return torch.device("cpu") if device == HOST else self._devices[device].memory


def _on_host_state(
    state: BoundState,
    call: HostCall,
    interrupt: DeferredInterrupt | None,
    tensors: Mapping[str, Tensor],
) -> None:
    """Do a host step that uses the user's own tensors, as Python does between two calls."""
    state.after_call()
    try:
        call(tensors)
    finally:
        state.before_call()
    if interrupt:
        interrupt.deliver()


def _started(
    tasks: Sequence[Task],
    programs: Mapping[str, OptimizedProgram],
    devices: Sequence[Device],
    in_line: bool,
    shared: MutableMapping[Hashable, Any],
) -> Sessions:
    wanted = dict.fromkeys(task[:2] for task in (*tasks, _PREPACKING))
    keys = [(name, i) for name, i in wanted if name in programs and programs[name].outputs]
    is_alone = in_line and len([name for name, _ in keys if name != PREPACK]) == 1
    updates = {task.program for task in tasks if task.kind is TaskKind.UPDATE}

    def started(name: str, i: int) -> Loaded:
        # Profiles are named by the millisecond, in which several devices may start one program.
        profile = programs[name].profile and f"{programs[name].profile}_{i}"
        spins = is_alone and name != PREPACK
        owns_memory = name in updates or name == PREPACK
        program = dataclasses.replace(
            programs[name], spins=spins, profile=profile, owns_memory=owns_memory
        )
        key = program.model, program.library, id(program.launches), devices[i], in_line
        is_shared = name in updates and not (profile or program.varies)
        if (loaded := shared.get(key) if is_shared else None) is None:
            loaded = devices[i].engine.load(program, devices[i].threads, replayed=in_line)
            if is_shared:
                shared[key] = loaded
        return loaded

    return {key: started(*key) for key in keys}


def _update_runs(bound: Iterable[tuple[Task, Run]]) -> list[Run]:
    """One run of each part of the update, in order: `update`, or `stage0/update-check`, say."""
    parts = {task[:2]: run for task, run in bound if task.kind is TaskKind.UPDATE}
    return list(parts.values())


def _dry_run(runs: list[Run], fault: Tensor) -> None:
    """Run the update with the fault flag set, so that it writes the old values. Empties `runs`.

    Its session allocates as it goes, between its writes, and keeps that memory for its later runs.
    After a dry run, a lack of memory therefore cannot stop an update halfway.
    """
    fault.fill_(1)
    try:
        for run in runs:
            run()
    finally:
        fault.zero_()
    runs.clear()  # Last, so that an interrupt cannot leave the flag set for a real run.
