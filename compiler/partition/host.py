"""Splits a micro-batch's program where the model calls Python."""

import dataclasses

from poptorch_like.compiler import names
from poptorch_like.compiler.executable import Executable, Role, Slot, SlotKind, Task, TaskKind
from poptorch_like.compiler.partition.splitter import split
from poptorch_like.ops.ir import Graph, Node, TensorType
from poptorch_like.ops.ir.graph import NEXT


def around_host_steps(executable: Executable, name: str, steps: list[str]) -> Executable:
    """Afterwards each task of the program `name` is a run of programs and host `steps` in turn."""
    graph = executable.programs[name]
    sent = {NEXT + k: i for i, step in enumerate(steps) for k in executable.host_steps[step].inputs}
    outputs = {port: sent.get(port, len(steps)) for port in graph.outputs}
    parts = split(graph, _first_needed(graph, outputs), outputs, names.ACTIVATION)
    programs = {f"{name}/{i}": part for i, part in parts.items()}
    order = [work for i in range(len(steps) + 1) for work in (f"{name}/{i}", *steps[i : i + 1])]
    order = [work for work in order if work in programs or work in steps]
    handed_on = {
        port.removeprefix(NEXT): Slot(Role.SCRATCH, TensorType.of(value), kind=SlotKind.ACTIVATION)
        for part in parts.values()
        for port, value in part.outputs.items()
    }

    def expanded(task: Task) -> list[Task]:
        if task.program != name:
            return [task]
        kinds = (TaskKind.HOST_STEP if work in steps else task.kind for work in order)
        return [task._replace(program=w, kind=k) for w, k in zip(order, kinds, strict=True)]

    return dataclasses.replace(
        executable,
        programs=programs | {k: other for k, other in executable.programs.items() if k != name},
        slots={**handed_on, **executable.slots},
        schedule=[each for task in executable.schedule for each in expanded(task)],
    )


def _first_needed(graph: Graph, outputs: dict[str, int]) -> dict[Node, int]:
    """Each node runs in the first part that needs it. Constants are repeated."""
    needed = {
        graph.outputs[port]: outputs[port] for port in sorted(outputs, key=lambda p: -outputs[p])
    }
    parts = {}
    for node in reversed(graph.nodes):
        if node.inputs:
            part = parts[node] = min(needed[value] for value in node.outputs if value in needed)
            needed |= {value: min(needed.get(value, part), part) for value in node.inputs}
    return dict(reversed(parts.items()))
