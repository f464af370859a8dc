"""Turns a graph into steps, and gives each kernel its tasks, stages and scratch memory."""

from collections.abc import Container
from dataclasses import dataclass, replace

from poptorch_like.compiler.codegen.fusibility import fusible, materialized_values
from poptorch_like.compiler.codegen.grouping import Step, Unit, group, stages_of
from poptorch_like.compiler.codegen.statements import Statement, statements_for
from poptorch_like.compiler.passes import in_place
from poptorch_like.ops.ir import Graph, Node, Origin, Value

_LINE = 64


@dataclass(frozen=True)
class Kernel:
    inputs: list[Value]
    outputs: list[Value]
    stages: list[list[Statement]]
    tasks: int
    workers: int
    scratch: dict[Value, int]
    """The byte offset of one task's share of each value that only later stages read."""
    scratch_bytes: int
    """For each of the `owners`."""
    stored: Container[Value]
    origin: Origin
    op: str
    """The op that does most of its work. Profiles show it, and `origin` is that op's."""
    allocates: int = 0
    """A program's first kernel makes the scratch of all as a last output, of this many bytes. The
    others take it as a last input: ONNX Runtime would keep an unread output to the end."""

    @property
    def owners(self) -> int:
        """The workers that run tasks, and so need scratch. The others help with products."""
        return min(self.workers, self.tasks)


def plan(graph: Graph, threads: int) -> list[Kernel | Node]:
    """Kernels, and the nodes that are left to ONNX Runtime, in running order."""
    stored = materialized_values(graph)
    units = [
        _unit(node, stored)
        for node in graph.nodes
        if node.op != "Constant" and node.output in stored
    ]
    by_value = {unit.node.output: unit for unit in units}
    writers = {
        by_value[graph.outputs[port]]: old for port, old in in_place.overwritten(graph).items()
    }
    for unit, old in writers.items():
        unit.overwrites = old
    units = in_place.place_writers(units, lambda u: u.reads, lambda u: u.node.outputs, writers)
    # For one thread every join would seem free, and one task would hold whole tensors.
    steps = group(units, max(threads, 2))
    shared = set(graph.outputs.values())
    for step in steps:
        own = {value for unit in step.units for value in unit.node.outputs}
        shared.update(value for unit in step.units for value in unit.reads if value not in own)
    kernels = [_kernel(step, shared, stored, threads) for step in steps if step.is_kernel]
    ready = iter(_with_one_scratch(kernels))
    return [next(ready) if step.is_kernel else step.units[0].node for step in steps]


def _with_one_scratch(kernels: list[Kernel]) -> list[Kernel]:
    """Each worker keeps to the same part in all kernels, so that it stays in that core's cache."""
    part = max((k.scratch_bytes for k in kernels if k.owners > 1), default=0)
    kernels = [replace(k, scratch_bytes=part) if k.owners > 1 else k for k in kernels]
    size = max([1, *(k.owners * k.scratch_bytes for k in kernels)])
    return [replace(first, allocates=size) for first in kernels[:1]] + kernels[1:]


def _unit(node: Node, stored: set[Value]) -> Unit:
    if not fusible(node):
        return Unit(node, [], [in_place.memory_of(value) for value in node.inputs])
    statements = list(statements_for(node))
    for statement in statements:
        statement.analyse(stored)
    return Unit(node, statements, [access.buffer for s in statements for access in s.loads])


def _kernel(step: Step, shared: set[Value], stored: set[Value], threads: int) -> Kernel:
    made = dict.fromkeys(unit.node.output for unit in step.units)
    inputs = dict.fromkeys(
        value for unit in step.units for value in unit.reads if value not in made
    )
    stages, tasks = stages_of(step), step.load.best(threads)[1]
    scratch, size = _scratch(stages, shared, tasks)
    heaviest = max(step.units, key=lambda unit: sum(s.cycles for s in unit.statements))
    return Kernel(
        inputs=list(inputs),
        outputs=[value for value in made if value in shared],
        stages=stages,
        tasks=tasks,
        workers=step.load.workers(tasks, threads),
        scratch=scratch,
        scratch_bytes=size,
        stored=stored,
        origin=heaviest.node.origin,
        op=heaviest.node.op.replace("PanelMatMul", "MatMul"),
    )


def _scratch(
    stages: list[list[Statement]], shared: set[Value], tasks: int
) -> tuple[dict[Value, int], int]:
    """First fit. A value that only its own stage reads needs no memory at all."""
    last = {a.buffer: i for i, stage in enumerate(stages) for s in stage for a in s.loads}
    offsets: dict[Value, int] = {}
    live: list[tuple[int, int, Value]] = []
    total = 0
    for i, stage in enumerate(stages):
        live = [block for block in live if last[block[2]] >= i]
        for value in (statement.target for statement in stage):
            if value in shared or value in offsets or last.get(value, i) == i:
                continue
            # The extra line keeps equal blocks from falling on the same cache sets.
            size, start = -(-value.nbytes // tasks // _LINE) * _LINE + _LINE, 0
            for begin, end, _ in sorted(live, key=lambda block: block[0]):
                if begin - start >= size:
                    break
                start = end
            live.append((start, start + size, value))
            offsets[value], total = start, max(total, start + size)
    return offsets, total
