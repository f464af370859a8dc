"""Finds a micro-batch's stages, checks them, and splits its graph into their programs."""

import itertools
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from poptorch_like.compiler import names
from poptorch_like.compiler.executable import TaskKind
from poptorch_like.compiler.partition.splitter import split
from poptorch_like.ops.ir import Graph, Node, StageAssignment, Value
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Settings
from poptorch_like.options.strategies import Mode

_VIEWS = frozenset({"Reshape", "Transpose", "Expand"})


class Segment(NamedTuple):
    """A stretch of the forward pass that runs as one program, and its backward pass as another."""

    name: str
    assignments: tuple[StageAssignment, ...]


class Part(NamedTuple):
    """One of the programs that a graph was split into."""

    name: str
    graph: Graph
    segment: int
    is_forward: bool = False
    """Whether it is a stage's forward pass alone."""
    kind: TaskKind = TaskKind.COMPUTE


def assignments_of(graph: Graph) -> list[StageAssignment]:
    """The graph's stage assignments in running order, without those that compute nothing."""
    found = {node.origin.assignment for node in graph.nodes if node.origin.assignment}
    return sorted(found) or [StageAssignment()]


def segments_of(
    assignments: Sequence[StageAssignment], settings: Settings, devices: int
) -> list[Segment]:
    """The segments of the forward pass. Neighbours on one device merge, unless they are phased."""

    def key(assignment: StageAssignment) -> object:
        phased = settings.parallel.strategy.is_phased
        return (assignment.stage, assignment.ipu) if phased else assignment.ipu % devices

    segments: list[Segment] = []
    for _, run in itertools.groupby(assignments, key):
        members = tuple(run)
        name = "stage" + "+".join(map(str, dict.fromkeys(a.stage for a in members)))
        returns = sum(segment.name.partition(".")[0] == name for segment in segments)
        segments.append(Segment(f"{name}.{returns}" if returns else name, members))
    return segments


def check_pipeline(
    graph: Graph, assignments: Sequence[StageAssignment], settings: Settings
) -> None:
    """Data must flow from lower stages to higher ones. PopTorch also has rules on sizes."""
    if settings.parallel.strategy.mode != Mode.PIPELINED or len(assignments) == 1:
        return
    for node in (node for node in graph.nodes if not node.origin.backward):
        sources = (value.node.origin.assignment for value in node.inputs if value.node)
        for source in sources:
            if source and (own := node.origin.assignment) and own.stage < source.stage:
                raise Error(
                    f"Block {own.block!r} in stage {own.stage} uses a result of block "
                    f"{source.block!r} in stage {source.stage}, but a pipeline only runs forward.",
                    node.origin.source,
                    "To return to an IPU, open a new block there and use "
                    "PipelinedExecution(AutoStage.AutoIncrement).",
                )
    count = 1 + sum(a != b for a, b in itertools.pairwise([0, *(each.ipu for each in assignments)]))
    option, given, least = (
        ("gradientAccumulation", settings.gradient_accumulation, 2 * count - 1)
        if settings.training
        else ("deviceIterations", settings.device_iterations, count)
    )
    if given < least:
        settings.parallel.note_portability(
            f"A pipeline of {count} stages needs {option} of at least {least}, but it is {given}.",
            "Raise it to keep the stages busy.",
        )


def split_by_stage(
    graph: Graph, segments: Sequence[Segment], inputs: Container[str], training: bool
) -> list[Part]:
    """Every segment's forward pass, then the backward passes; the last segment's two are one.

    `inputs` names the slots that hold the batch.
    """
    last = len(segments) - 1
    number = {
        assignment: i for i, segment in enumerate(segments) for assignment in segment.assignments
    }

    def own_part(node: Node | None) -> int | None:
        if node is None or node.origin.assignment is None:
            return None
        segment = number[node.origin.assignment]
        return 2 * last - segment if training and node.origin.backward else segment

    repeated = _cheap_to_repeat(graph, inputs)
    nodes: dict[Node, int] = {}
    ready: dict[Value, int] = {}
    for node in graph.nodes:
        bounds = [ready[value] for value in node.inputs if value in ready]
        if node not in repeated and (own := own_part(node)) is not None:
            bounds.append(own)
        if bounds:
            ready.update(dict.fromkeys(node.outputs, max(bounds)))
            if node not in repeated:
                nodes[node] = max(bounds)
    outputs = {port: ready.get(v, own_part(v.node) or 0) for port, v in graph.outputs.items()}

    nodes = _with_unclaimed(graph, nodes, outputs, repeated)

    parts = []
    for index, program in split(graph, nodes, outputs, names.ACTIVATION).items():
        segment = min(index, 2 * last - index)
        direction = (
            "backward" if index > last else "both" if training and index == last else "forward"
        )
        parts.append(
            Part(f"{segments[segment].name}/{direction}", program, segment, direction == "forward")
        )
    return parts


def _with_unclaimed(
    graph: Graph, claimed: Mapping[Node, int], outputs: Mapping[str, int], repeated: Container[Node]
) -> dict[Node, int]:
    """What no stage has claimed, such as a buffer's choice of copy, goes to its first reader."""
    nodes, latest = dict(claimed), max(outputs.values())
    first_use = {value: outputs[port] for port, value in graph.outputs.items()}
    for node in reversed(graph.nodes):
        part = claimed.get(node, min(first_use.get(value, latest) for value in node.outputs))
        if node not in repeated:
            nodes[node] = part
        for value in node.inputs:
            first_use[value] = min(first_use.get(value, part), part)
    return nodes


def _cheap_to_repeat(graph: Graph, inputs: Container[str]) -> set[Node]:
    """Views, and what weights and constants alone lead to. Handing those on would be a waste."""
    varying = {v for k, v in graph.inputs.items() if k in inputs or NEXT + k in graph.outputs}
    counters = {value for slot, value in graph.inputs.items() if slot == names.POSITION}
    repeated = set()
    for node in graph.nodes:
        counts = not counters.isdisjoint(node.inputs)
        # A number that follows from the position is cheap, but a random tensor is not.
        varies = not varying.isdisjoint(node.inputs) or (counts and node.output.numel != 1)
        if varies:
            varying.update(node.outputs)
        elif counts:
            counters.update(node.outputs)
        if not varies or node.op in _VIEWS:
            repeated.add(node)
    return repeated
