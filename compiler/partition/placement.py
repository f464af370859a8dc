"""Spreads an executable over stages, devices and processes. `place` is the entry point."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence

import torch

from poptorch_like.compiler import names
from poptorch_like.compiler.executable import (
    ALL_GATHER,
    ALL_REDUCE,
    GRADIENT_HOOKS,
    OPTIMIZER_STEP,
    PROCESS,
    SUM_SHARDS,
    Executable,
    HostStep,
    PlacedStage,
    Processes,
    Role,
    Slot,
    SlotKind,
    Task,
    TaskKind,
)
from poptorch_like.compiler.lower.schedule import UPDATE
from poptorch_like.compiler.partition import device_groups, sharding, stages
from poptorch_like.compiler.partition.host import around_host_steps
from poptorch_like.compiler.partition.ordering import concurrent_schedule
from poptorch_like.compiler.partition.plan import Plan, written_by
from poptorch_like.compiler.partition.recompute import recompute
from poptorch_like.compiler.partition.stages import Part, Segment
from poptorch_like.compiler.partition.updates import split_update
from poptorch_like.ops.ir import Builder, Graph, TensorType
from poptorch_like.ops.registry import Check
from poptorch_like.options.enums import ReductionType
from poptorch_like.options.errors import Error
from poptorch_like.options.log import warn
from poptorch_like.options.settings import Settings

_FAULT_ELSEWHERE = Check("Another process found bad data.", "See its error.", None, False)
_SEED_STRIDE = 0x1E3779B97F4A7C15
"""Keeps the seeds of processes far apart."""


def place(executable: Executable, settings: Settings, devices: int) -> Executable:
    """Afterwards the executable gives the same results on that many devices.

    It must have one program for a micro-batch and at most one more, on one device.
    """
    name = executable.schedule[0].program
    graph = recompute(executable.programs[name])
    if graph is not executable.programs[name]:
        executable = dataclasses.replace(executable, programs={**executable.programs, name: graph})
    executable = _with_input_groups(executable, settings)
    host_calls = [x for x in executable.host_steps if x not in (GRADIENT_HOOKS, OPTIMIZER_STEP)]
    if settings.training and settings.parallel.processes > 1 and UPDATE in executable.programs:
        if host_calls:
            raise Error(
                "A model that uses poptorch.CPU cannot train in several processes.",
                fix="Return what that call needs, and make it after the step.",
            )
        executable = _among_processes(executable, name, settings)
        if (fewest := settings.sharded_from) is not None:
            executable = sharding.shard_state(executable, settings.parallel.processes, fewest)
    assignments = stages.assignments_of(graph)
    stages.check_pipeline(graph, assignments, settings)
    segments = stages.segments_of(assignments, settings, devices)
    groups = device_groups.DeviceGroups(
        settings.replication_factor, max(s.ipu for s in assignments) + 1, devices
    )
    is_spread = len(segments) > 1 or groups.size > 1 or assignments[0].ipu % devices
    if host_calls:
        if is_spread:
            warn("A model that uses poptorch.CPU runs all its stages and replicas on one device.")
        return around_host_steps(executable, name, host_calls)
    if graph.outputs and (is_spread or executable.processes):
        executable = _spread(executable, name, settings, segments, groups)
    if any(assignment.block_index for assignment in assignments):
        executable = dataclasses.replace(executable, stages=_described(segments, executable))
    return executable


def _with_input_groups(executable: Executable, settings: Settings) -> Executable:
    """Afterwards the replicas of a group read the same rows."""
    replicas = settings.replication_factor
    groups = settings.parallel.input_groups(replicas)
    count = max(groups) + 1
    if count == replicas:
        return executable
    fed = {*executable.inputs, *executable.written_inputs.values()}

    def regrouped(task: Task) -> Task:
        moved = {
            port: at._replace(row=at.row // replicas * count + groups[at.row % replicas])
            for port, at in task.slot_refs.items()
            if port in fed
        }
        return task._replace(slot_refs={**task.slot_refs, **moved})

    rows = settings.micro_batches_per_call // replicas * count
    slots = {
        k: slot._replace(rows=rows) if k in fed else slot for k, slot in executable.slots.items()
    }
    schedule = list(map(regrouped, executable.schedule))
    return dataclasses.replace(executable, slots=slots, schedule=schedule)


def _among_processes(executable: Executable, name: str, settings: Settings) -> Executable:
    """Afterwards a host step reduces the gradients, and each process has its own seed."""
    graph, update = executable.programs[name], executable.programs[UPDATE]
    if executable.slots_of(SlotKind.SPARSE_GRADIENT):
        raise Error(
            "This executable has sparse gradients, which it cannot share with other processes.",
            fix="Wrap its model with trainingModel, to compile it for several processes.",
        )
    g = Builder()
    inputs = {slot: g.input(slot, value.dtype, value.shape) for slot, value in graph.inputs.items()}
    if names.RANDOM in inputs:
        inputs[names.RANDOM] += g.input(PROCESS, torch.int64) * _SEED_STRIDE * (1 - g.iota(2))
    gradients = executable.slots_of(SlotKind.GRADIENT)
    reduced = (names.FAULT, *(slot for slot in update.inputs if slot in gradients))
    terms = (
        sorted((slot, str(TensorType.of(value))) for slot, value in update.inputs.items()),
        sorted((k, str(s.type)) for k, s in executable.slots.items() if s.role == Role.WEIGHT),
        [node.op for node in update.nodes],
        (reduced, settings.micro_batches, settings.reduction.name, settings.sharded_from),
    )
    return dataclasses.replace(
        executable,
        programs={**executable.programs, name: g.finish(g.inline(graph, inputs))},
        slots={**executable.slots, PROCESS: Slot(Role.SCRATCH, TensorType(torch.int64, ()))},
        checks=[*executable.checks, _FAULT_ELSEWHERE],
        host_steps={**executable.host_steps, ALL_REDUCE: HostStep(reduced, reduced)},
        processes=Processes(
            settings.parallel.processes,
            settings.parallel.timeout,
            averages=settings.reduction == ReductionType.Mean,
            signature=int.from_bytes(hashlib.sha256(repr(terms).encode()).digest()[:7]),
        ),
    )


def _spread(
    executable: Executable,
    name: str,
    settings: Settings,
    segments: Sequence[Segment],
    groups: device_groups.DeviceGroups,
) -> Executable:
    graph, means = executable.programs[name], set[str]()
    gradients = executable.slots_of(SlotKind.GRADIENT)
    if groups.size > 1:
        graph, means = device_groups.counting_local_steps(graph, gradients)
    parts = [Part(name, graph, 0)]
    if len(segments) > 1:
        parts = stages.split_by_stage(graph, segments, executable.inputs, settings.training)
    owners = {
        device_groups.of_device_group(slot, group): part.segment
        for part in parts
        for slot in written_by(part.graph)
        for group in range(groups.size)
        if slot != names.FAULT
    }
    closing: list[Part | str] = []
    commits: set[str] = set()
    if update := executable.programs.get(UPDATE):
        if executable.processes is None:
            update = device_groups.reading_all_device_groups(update, groups, gradients, means)
        elif groups.size > 1:
            reduced = {
                slot: update.inputs[slot] for slot in executable.host_steps[ALL_REDUCE].inputs
            }
            joining = device_groups.reading_all_device_groups(
                device_groups.unchanged(reduced), groups, gradients, means
            )
            closing += split_update(joining, "join", owners, segments)
        updates = _update_parts(update, UPDATE, owners, segments)
        if executable.processes:
            work: list[Part | str] = [ALL_REDUCE]
            if sums := executable.programs.get(sharding.PARTIAL_SUMS):
                work += [*_update_parts(sums, sharding.PARTIAL_SUMS, owners, segments), SUM_SHARDS]
            work += [*updates, ALL_GATHER] if ALL_GATHER in executable.host_steps else updates
            # Once the others have this process's gradients they update, and so must it.
            closing, commits = closing + work, {x if isinstance(x, str) else x.name for x in work}
        else:
            commits = {p.name for p in updates if p.graph.outputs.keys() & update.outputs.keys()}
            closing += updates
        closing += [OPTIMIZER_STEP] if OPTIMIZER_STEP in executable.host_steps else []
    plan = Plan(settings, groups, segments, parts, closing, commits, executable)
    jobs = list(plan.jobs([task.slot_refs for task in executable.schedule if task.program == name]))
    return dataclasses.replace(
        executable,
        programs={p.name: p.graph for p in (*parts, *closing) if isinstance(p, Part)},
        slots=plan.slots(jobs),
        schedule=concurrent_schedule(jobs),
    )


def _update_parts(
    graph: Graph, name: str, owners: Mapping[str, int], segments: Sequence[Segment]
) -> list[Part]:
    parts = split_update(graph, name, owners, segments)
    return [part._replace(kind=TaskKind.UPDATE) for part in parts]


def _described(segments: Sequence[Segment], executable: Executable) -> tuple[PlacedStage, ...]:
    return tuple(
        PlacedStage(
            segment.name,
            tuple(dict.fromkeys(a.block for a in segment.assignments if a.block_index)),
            tuple(dict.fromkeys(a.ipu for a in segment.assignments)),
            tuple(
                p
                for p in executable.programs
                if len(segments) == 1 or p.startswith(f"{segment.name}/")
            ),
        )
        for segment in segments
    )
