"""Writes the slots and the tasks of a call whose programs are split among stages and devices."""

import functools
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from poptorch_like.compiler import names
from poptorch_like.compiler.executable import (
    GRADIENT_HOOKS,
    HOST,
    Executable,
    Role,
    Slot,
    SlotKind,
    SlotRef,
    Task,
    TaskKind,
)
from poptorch_like.compiler.partition.device_groups import (
    LOCAL_STEP,
    DeviceGroups,
    of_device_group,
)
from poptorch_like.compiler.partition.ordering import Job
from poptorch_like.compiler.partition.stages import Part, Segment
from poptorch_like.ops.ir import Graph, TensorType
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.options.enums import Liveness
from poptorch_like.options.settings import Settings
from poptorch_like.options.strategies import Mode


def written_by(graph: Graph) -> list[str]:
    return [port.removeprefix(NEXT) for port in graph.outputs]


def _token(group: int, index: int) -> SlotRef:
    """A slot without memory, which only orders the tasks that claim to use it."""
    return SlotRef(f"token/{group}", index)


@dataclass(frozen=True)
class Plan:
    """The programs of a call, and the devices that they are spread over."""

    settings: Settings
    groups: DeviceGroups
    segments: Sequence[Segment]
    parts: Sequence[Part]
    """A micro-batch's programs."""
    closing: Sequence[Part | str]
    """What follows a step's last micro-batch: programs, and the names of host steps."""
    commits: Container[str]
    """Those of `closing` that must all run once any has begun."""
    executable: Executable
    """As it was before its programs were split."""

    def jobs(self, micro_batches: Sequence[Mapping[str, SlotRef]]) -> Iterator[Job]:
        """The call's work, one task at a time, given the slot references of each micro-batch."""
        settings, local_steps = self.settings, [0] * self.groups.size
        for number, slot_refs in enumerate(micro_batches):
            group = self.groups.of(number % settings.replication_factor)
            step = number // settings.micro_batches + 1
            # Without an update between them, device iterations flow through the stages together.
            yield from self._micro_batch(
                slot_refs, step if self.closing else 0, group, local_steps[group]
            )
            local_steps[group] += 1
            if (number + 1) % settings.micro_batches == 0:
                yield from map(self._alone, self._closing(step))

    def slots(self, jobs: Sequence[Job]) -> dict[str, Slot]:
        """The old and the new slots, each on the device that first writes it, or else reads it."""
        slots = dict(self.executable.slots)
        slots[names.FAULT] = slots[names.FAULT]._replace(rows=self.groups.size)
        for part in (*self.parts, *self.closing):
            for port, value in () if isinstance(part, str) else part.graph.outputs.items():
                slot = port.removeprefix(NEXT)
                kind = SlotKind.ACTIVATION if slot in self._spans else SlotKind.OTHER
                new = Slot(Role.SCRATCH, TensorType.of(value), self._rings.get(slot, 1), kind=kind)
                if slot in self._gradients:
                    new = slots[slot]
                for group in range(self.groups.size if self._is_per_group(slot) else 1):
                    slots.setdefault(of_device_group(slot, group), new)
        homes = {p.slot: job.task.device for job in reversed(jobs) for p in job.reads}
        homes |= {p.slot: job.task.device for job in reversed(jobs) for p in job.writes}
        homes |= dict.fromkeys(self._kept_on_host(slots), HOST)
        return {name: slot._replace(device=homes.get(name, 0)) for name, slot in slots.items()}

    def _micro_batch(
        self, shared: Mapping[str, SlotRef], step: int, group: int, local_step: int
    ) -> Iterator[Job]:
        per_step = self.settings.gradient_accumulation * self.groups.members(group)
        slot_refs = dict(shared)
        slot_refs[names.FAULT] = SlotRef(names.FAULT, group)
        slot_refs[LOCAL_STEP] = SlotRef(names.POSITION, local_step % per_step)
        for index, part in enumerate(self.parts):
            for slot in filter(self._is_per_group, written_by(part.graph)):
                slot_refs[slot] = SlotRef(
                    of_device_group(slot, group), local_step % self._rings.get(slot, 1)
                )
            # One forward, one backward: a stage takes a new micro-batch every other tick.
            job = self._job(part, group, slot_refs, 0, (step, 0, 2 * local_step + index, index))
            job = self._serialized(job, index, group, local_step)
            yield job
        if GRADIENT_HOOKS in self.executable.host_steps:
            yield self._hooks(job, {**slot_refs, names.POSITION: slot_refs[LOCAL_STEP]})

    def _hooks(self, last: Job, slot_refs: Mapping[str, SlotRef]) -> Job:
        """The gradient hooks that follow a micro-batch's `last` job. A token keeps them apart."""
        step = self.executable.host_steps[GRADIENT_HOOKS]
        own = {slot: slot_refs[slot] for slot in step.inputs}
        task = Task(GRADIENT_HOOKS, last.task.device, own, kind=TaskKind.HOST_STEP)
        writes = [*(own[slot] for slot in step.outputs), SlotRef("token/hooks")]
        return Job(task, list(own.values()), writes, last.priority)

    def _serialized(self, job: Job, index: int, group: int, local_step: int) -> Job:
        """Unless it is pipelined, a task waits for the tokens of the phase before its own."""
        if self.settings.parallel.strategy.mode == Mode.PIPELINED:
            return job
        numbers = self._phase_numbers
        previous = (numbers[index] - 1) % (numbers[-1] + 1)  # The first follows the last.
        before = (i for i, number in enumerate(numbers) if number == previous != numbers[index])
        waits = [_token(group, i) for i in before]
        writes = [*job.writes, _token(group, index)]
        return Job(job.task, [*job.reads, *waits], writes, (*job.priority[:2], local_step, index))

    def _alone(self, job: Job) -> Job:
        """Where stages run one after another, so do their updates."""
        if self.settings.parallel.strategy.mode in (Mode.PIPELINED, Mode.PARALLEL_PHASES):
            return job
        tokens = [_token(0, index) for index in range(len(self.parts))]
        return job._replace(writes=[*job.writes, *tokens])

    def _closing(self, step: int) -> Iterator[Job]:
        faults = {
            of_device_group(names.FAULT, n): SlotRef(names.FAULT, n)
            for n in range(self.groups.size)
        }
        for index, part in enumerate(self.closing):
            name = part if isinstance(part, str) else part.name
            commit = step if name in self.commits else 0
            if isinstance(part, str):
                reads, writes = ([*map(SlotRef, side)] for side in self.executable.host_steps[name])
                task = Task(name, self._device(0, 0), {}, commit=commit, kind=TaskKind.HOST_STEP)
                yield Job(task, reads, writes, (step, 1, index))
            else:
                yield self._job(part, 0, faults, commit, (step, 1, index))

    def _job(
        self,
        part: Part,
        group: int,
        slot_refs: Mapping[str, SlotRef],
        commit: int,
        priority: tuple[int, ...],
    ) -> Job:
        ports = [*part.graph.inputs, *written_by(part.graph)]
        found = [slot_refs.get(port) or SlotRef(port) for port in ports]
        moved = {port: at for port, at in zip(ports, found, strict=True) if at != (port, 0)}
        task = Task(part.name, self._device(group, part.segment), moved, (), commit, part.kind)
        return Job(task, found[: len(part.graph.inputs)], found[len(part.graph.inputs) :], priority)

    def _device(self, group: int, segment: int) -> int:
        return self.groups.device(group, self.segments[segment].assignments[0].ipu)

    def _is_per_group(self, slot: str) -> bool:
        return slot in self._gradients or slot in self._spans

    @functools.cached_property
    def _gradients(self) -> set[str]:
        return self.executable.slots_of(SlotKind.GRADIENT)

    @functools.cached_property
    def _phase_numbers(self) -> list[int]:
        """Numbers the programs so that those of a parallel phase are equal."""
        if self.settings.parallel.strategy.mode != Mode.PARALLEL_PHASES:
            return list(range(len(self.parts)))
        phases = [self.segments[part.segment].assignments[0].phase for part in self.parts]
        numbers = [0]
        for before, phase in itertools.pairwise(phases):
            numbers.append(numbers[-1] + (phase != before))
        return numbers

    @functools.cached_property
    def _spans(self) -> dict[str, Sequence[Part]]:
        """For each activation, the programs from its writer to its last reader."""
        last = {slot: i for i, part in enumerate(self.parts) for slot in part.graph.inputs}
        return {
            slot: self.parts[i : last.get(slot, i) + 1]
            for i, part in enumerate(self.parts)
            for slot in written_by(part.graph)
            if slot not in self.executable.slots
        }

    @functools.cached_property
    def _rings(self) -> dict[str, int]:
        """An activation has a row for each stage that can be at work while it waits."""
        if self.settings.parallel.strategy.mode != Mode.PIPELINED:
            return {}
        return {slot: len({part.segment for part in span}) for slot, span in self._spans.items()}

    def _kept_on_host(self, slots: Mapping[str, Slot]) -> Iterator[str]:
        strategy = self.settings.parallel.strategy
        if not strategy.is_phased:
            return
        yield from (k for k, slot in slots.items() if slot.role in (Role.WEIGHT, Role.MOMENT))
        moved = list(self._gradients)
        for slot, span in self._spans.items():
            waits_for_backward = span[-1].segment <= span[0].segment
            if strategy.liveness == Liveness.OffChipAfterEachPhase or (
                strategy.liveness != Liveness.AlwaysLive
                and waits_for_backward
                and span[0].is_forward
            ):
                moved.append(slot)
        yield from (
            of_device_group(slot, group) for slot in moved for group in range(self.groups.size)
        )
