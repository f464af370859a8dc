"""Plans a graph's kernels: their order, tasks, loop nests and scratch memory."""

import functools
import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

import torch

from poptorch_like.compiler.backends.cpu import attention, groups
from poptorch_like.compiler.backends.cpu.fusibility import fusible, materialized_values
from poptorch_like.compiler.backends.cpu.grouping import (
    Cost,
    FusionGroup,
    FusionNode,
    fuse_loop,
    fuse_nodes,
    loop_nests_of,
)
from poptorch_like.compiler.backends.cpu.statements import Analyser, Statement
from poptorch_like.compiler.passes import in_place
from poptorch_like.ops.ir import Graph, Node, Origin, TensorType, Value
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.ir.scan import CARRIED, OUTER, Scan
from poptorch_like.ops.ir.size import always, ceiling_divide, hint, upper_bound, varies

_LINE = 64
_BROADCAST_BYTES, _LEAST_READS = 64 << 10, 4
"""A value counts as broadcast if it is no larger, and each element is read so many times."""


@dataclass(frozen=True)
class Kernel:
    inputs: list[Value]
    outputs: list[Value]
    nests: list[list[Statement]]
    tasks: int
    workers: int
    scratch: dict[Value, int]
    """The byte offset of one task's partition of each value that only later nests read."""
    scratch_bytes: int
    """For each of the `owners`."""
    materialized: Container[Value]
    origin: Origin
    op: str
    """The op that does most of its work. Profiles show it, and `origin` is that op's."""
    allocates: int = 0
    """A program's first kernel makes the scratch of all as a last output, of this many bytes. The
    others take it as a last input: ONNX Runtime would keep an unread output to the end."""
    loop: Node | None = None
    """The `Scan` whose steps each task runs. The kernel's values are then those of its body."""
    routine: str = ""
    """The C that each task runs in place of loop nests."""
    written_to: Mapping[Value, Value] = field(default_factory=dict)
    """The outputs that go to the memory of an input, as `loop_sums` needs. Each is one element."""

    @functools.cached_property
    def stored(self) -> set[Value]:
        """The values that it writes to memory."""
        return {*self.outputs, *self.scratch}

    @property
    def operands(self) -> list[Value]:
        """What the program's graph has for each of the `inputs`."""
        if self.loop is None:
            return self.inputs
        scan = Scan.of(self.loop)
        given = {value: scan.operands[port] for port, value in scan.body.inputs.items()}
        return [given.get(value, value) for value in self.inputs]

    @property
    def results(self) -> list[Value]:
        """What the program's graph has for each of the `outputs`."""
        return list(self.loop.outputs) if self.loop else self.outputs

    @property
    def result_types(self) -> list[TensorType]:
        """After its results, a loop has a second buffer for each carried value."""
        carried = self.results[: len(Scan.of(self.loop).carried)] if self.loop else []
        scratch = [TensorType(torch.uint8, (self.allocates,))] if self.allocates else []
        shapes = ((x, () if x in self.written_to else x.shape) for x in self.results + carried)
        return [*(TensorType(x.dtype, shape) for x, shape in shapes), *scratch]

    def parts_of(self, nest: list[Statement]) -> int:
        """The parts of a loop nest that workers share out. Only a single task has several."""
        is_divided = self.tasks == 1 and self.workers > 1
        return Cost.of(nest).parts(self.workers) if is_divided else 1

    @property
    def owners(self) -> int:
        """The workers that run tasks, and so need scratch. The others only help."""
        return self.workers if varies(self.tasks) else min(self.workers, self.tasks)


def plan(graph: Graph, threads: int) -> list[Kernel | Node]:
    """Kernels, and the nodes that are left to ONNX Runtime, in running order."""
    materialized = materialized_values(graph)
    members = _with_broadcast_first(_members(graph, materialized), graph)
    by_value = {member.node.output: member for member in members}
    writers = {
        by_value[graph.outputs[port]]: old for port, old in in_place.overwritten(graph).items()
    }
    for member, old in writers.items():
        member.overwrites = old
        if in_place.scattered_onto(member.node) is old:
            del member.statements[:1]  # It would copy the slot onto itself.
    members = in_place.place_writers(members, lambda u: u.reads, lambda u: u.node.outputs, writers)
    # For one thread every join would seem free, and one task would hold whole tensors.
    fused = fuse_nodes(members, max(threads, 2))
    shared = set(graph.outputs.values())
    for group in fused:
        own = {value for member in group.members for value in member.node.outputs}
        shared.update(
            value for member in group.members for value in member.reads if value not in own
        )
    steps = [
        _kernel(group, shared, materialized, threads)
        if group.is_kernel
        else _whole_kernel(group.members[0].node, threads) or group.members[0].node
        for group in fused
    ]
    overwritten = in_place.overwritten(graph).items()
    sums = {graph.outputs[port]: old for port, old in overwritten if port.startswith(NEXT + OUTER)}
    kernels = [_writing_in_place(step, sums) for step in steps if isinstance(step, Kernel)]
    ready = iter(_with_one_scratch(kernels))
    return [next(ready) if isinstance(step, Kernel) else step for step in steps]


def _members(graph: Graph, materialized: set[Value]) -> list[FusionNode]:
    nodes = (node for node in graph.nodes if node.op != "Constant" and node.output in materialized)
    analyser = Analyser(materialized)
    return [_fusion_node(node, analyser) for node in nodes]


def _with_broadcast_first(members: list[FusionNode], graph: Graph) -> list[FusionNode]:
    """Moves to the front what is small, follows from the inputs, and is read by larger work.

    Each task reads all of such a value, a batch norm's scale say, so it would end a kernel.
    """
    ready, outputs = set(graph.inputs.values()), set(graph.outputs.values())
    # Moving a part of a recomputation would let the rest of it follow, and hold its memory longer.
    for member in (each for each in members if not each.node.origin.recomputed):
        out = member.node.output
        is_small = member.statements and hint(out.nbytes) <= _BROADCAST_BYTES and out not in outputs
        if is_small and all(x in ready or x.made_by("Constant") for x in member.reads):
            ready.add(out)
    first: set[Value] = set()
    for member in reversed(members):
        out = member.node.output
        size = math.inf if out in first else out.numel_hint
        first.update(x for x in member.reads if x in ready and x.numel_hint * _LEAST_READS <= size)
    return sorted(members, key=lambda member: member.node.output not in first)


def _whole_kernel(node: Node, threads: int) -> Kernel | None:
    """The kernel for a node that fuses with no other, unless ONNX Runtime runs it."""
    if node.op in attention.ROUTINES:
        source, tasks, scratch_bytes = attention.routine_call(node)
    elif groups.calls_routine(node):
        source, tasks, scratch_bytes = groups.routine_call(node, threads)
    else:
        return _loop_kernel(node, threads) if node.op == "Scan" else None
    return Kernel(
        inputs=list(node.inputs),
        outputs=list(node.outputs),
        nests=[],
        tasks=tasks,
        workers=threads,
        scratch={},
        scratch_bytes=scratch_bytes,
        materialized=(),
        origin=node.origin,
        op=node.op,
        routine=source,
    )


def _loop_kernel(node: Node, threads: int) -> Kernel | None:
    scan = Scan.of(node)
    materialized, outputs = materialized_values(scan.body), list(scan.body.outputs.values())
    carried = {value for port, value in scan.body.inputs.items() if port.startswith(CARRIED)}
    group = fuse_loop(_members(scan.body, materialized), carried, hint(scan.steps), max(threads, 2))
    if group is None:
        return None
    return replace(_kernel(group, set(outputs), materialized, threads), outputs=outputs, loop=node)


def _writing_in_place(kernel: Kernel, sums: Mapping[Value, Value]) -> Kernel:
    if not (own := {value: sums[value] for value in kernel.outputs if value in sums}):
        return kernel
    return replace(
        kernel, inputs=list(dict.fromkeys([*kernel.inputs, *own.values()])), written_to=own
    )


def _with_one_scratch(kernels: list[Kernel]) -> list[Kernel]:
    """Each worker keeps to the same part in all kernels, so that it stays in that core's cache."""
    part = upper_bound(k.scratch_bytes for k in kernels if k.owners > 1)
    kernels = [replace(k, scratch_bytes=part) if k.owners > 1 else k for k in kernels]
    size = upper_bound([1, *(k.owners * k.scratch_bytes for k in kernels)])
    return [replace(first, allocates=size) for first in kernels[:1]] + kernels[1:]


def _fusion_node(node: Node, analyser: Analyser) -> FusionNode:
    if not fusible(node):
        return FusionNode(node, [], [in_place.memory_of(value) for value in node.inputs])
    statements = analyser.statements_for(node)
    return FusionNode(node, statements, [access.buffer for s in statements for access in s.loads])


def _kernel(
    group: FusionGroup, shared: set[Value], materialized: set[Value], threads: int
) -> Kernel:
    made = dict.fromkeys(member.node.output for member in group.members)
    inputs = dict.fromkeys(
        value for member in group.members for value in member.reads if value not in made
    )
    nests, tasks = loop_nests_of(group), group.cost.best(threads)[1]
    scratch, size = _scratch(nests, shared, tasks)
    heaviest = max(group.members, key=lambda member: sum(s.cycles for s in member.statements))
    return Kernel(
        inputs=list(inputs),
        outputs=[value for value in made if value in shared],
        nests=nests,
        tasks=tasks,
        workers=group.cost.workers(tasks, threads),
        scratch=scratch,
        scratch_bytes=size,
        materialized=materialized,
        origin=heaviest.node.origin,
        op=heaviest.node.op.replace("PanelMatMul", "MatMul"),
    )


def _scratch(
    nests: list[list[Statement]], shared: set[Value], tasks: int
) -> tuple[dict[Value, int], int]:
    """First fit. A value that only its own nest reads needs no memory at all."""
    last = {a.buffer: i for i, nest in enumerate(nests) for s in nest for a in s.loads}
    offsets: dict[Value, int] = {}
    live: list[tuple[int, int, Value]] = []
    total = 0
    for i, nest in enumerate(nests):
        live = [block for block in live if last[block[2]] >= i]
        for value in (statement.target for statement in nest):
            if value in shared or value in offsets or last.get(value, i) == i:
                continue
            # The extra line keeps equal blocks from falling on the same cache sets.
            size, start = (ceiling_divide(value.nbytes // tasks, _LINE) + 1) * _LINE, 0
            before = 0
            while before < len(live) and not always(start + size, live[before][0]):
                start, before = live[before][1], before + 1
            live.insert(before, (start, start + size, value))
            offsets[value], total = start, upper_bound([total, start + size])
    return offsets, total
